-- What is constant during one run of a script: the time, the server and the connection.

local MAX_SILENCE = 1500 -- between two scripts, while any watchdog is alive

local time = redis.call('TIME')
local microseconds = time[1] * 1000000 + time[2]
local now = (microseconds - microseconds % 1000) / 1000

-- Return the fencing token, ticket or epoch after `last`. The clock keeps them rising across a loss
-- of data. They are strings, because cjson keeps only 14 digits of a number.
local function compute_next_number(last)
  return string.format('%d', math.max((tonumber(last) or 0) + 1, microseconds))
end

-- Whether `used_at`, when a script last ran, is further than `maximum` from now in either direction.
local function is_after_silence(used_at, maximum)
  return math.abs(now - (tonumber(used_at) or 0)) > (maximum or MAX_SILENCE)
end

return {
  DAY = 86400000,
  FOREVER = 9999999999999, -- a time that never comes
  REDELIVERY_WINDOW = 60000, -- how long after a call has ended a lost acknowledgement may redeliver it
  RESUME_WINDOW = 7 * 86400000, -- how long after it was missing a call or a workflow may still resume
  MAX_SILENCE = MAX_SILENCE,
  now = now,
  heap = tostring(redis.call), -- the interpreter's address: cheap to read, and differs between servers
  is_new_connection = ARGV[1] == 'new', -- which may be to another server
  compute_next_number = compute_next_number,
  is_after_silence = is_after_silence,
}
