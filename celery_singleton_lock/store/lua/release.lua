-- Release the keys of one lease, and notify the next waiters.
--
-- ARGV:   'new' on a new connection; a ReleaseRequest. If the grant had an expected record, also
--         that and the keys.
-- Reply:  0.
-- Repeat: finds no live lease with the token, so it releases nothing, and a cooldown stays.

-- The fast path: each key record still equals the expected record, so nobody else has used the key.
local expected_record, fields = ARGV[3], {}
for i = 4, #ARGV do
  fields[i - 3] = 'k:' .. ARGV[i]
end
for _, record in ipairs(fields[1] and redis.call('HMGET', KEYS[1], unpack(fields)) or {}) do
  if record ~= expected_record then expected_record = nil end
end
if expected_record then
  redis.call('HDEL', KEYS[1], unpack(fields))
  redis.call('ZREM', KEYS[3], unpack(fields))
  if expected_record:find('"listed":', 1, true) then
    require('external_leases').remove_lease(cjson.decode(expected_record).holders[1])
  end
  return 0
end

local holders = require('holders')
local metadata = require('metadata')
local notifications = require('notifications')
local records = require('records')

records.allow_when_full()
metadata.check_server()
holders.release(cjson.decode(ARGV[2]))
notifications.commit_changes()
return 0
