-- The part of a grant that the fast path and the slow path share.

local schema = require('schema')

-- A bitmap with a bit for the hash of each key that has been granted since Redis was last empty, and
-- a sentinel bit to show that it is that old. If an ACL denies its commands, every key counts as granted.
local BITMAP = schema.STATE .. ':granted'

local function get_key_bit(key)
  return tonumber(redis.sha1hex(key):sub(1, 5), 16)
end

local function mark_granted(key)
  redis.pcall('SETBIT', BITMAP, get_key_bit(key), '1')
end

-- Return `json`, a StoredHolder (store/messages.py), with the fields of its grant. They are joined
-- as text: on an uncontended key, parsing would cost as much as all the rest.
local function encode_holder(json, fence, since, epoch, expires)
  -- stylua: ignore
  json = json:sub(1, -2) .. ',"fence":"' .. fence .. '","since":' .. since .. ',"epoch":"' .. epoch
    .. '","expires":' .. expires .. '}'
  if json:find('"listed":', 1, true) then require('external_leases').add_lease(cjson.decode(json)) end
  if json:find('"tag":', 1, true) then
    local entry = schema.format_unacked_entry(cjson.decode(json), fence)
    json = json:sub(1, -2) .. ',"unacked":' .. cjson.encode(entry) .. '}'
  end
  return json
end

return {
  BITMAP = BITMAP,
  SENTINEL_BIT = 0x100000,
  get_key_bit = get_key_bit,
  mark_granted = mark_granted,
  encode_holder = encode_holder,
}
