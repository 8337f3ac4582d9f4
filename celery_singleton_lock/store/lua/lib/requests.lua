-- Reading a request (store/messages.py). A field at its default is absent.

local M = {}

-- Requests give durations in seconds, and 0 for none.
function M.to_milliseconds(seconds)
  return seconds and seconds > 0 and math.floor(seconds * 1000 + 0.5) or nil
end

-- Make the fields of the LockSpec of `request` readable as its own, and return it.
function M.inherit_spec(request)
  local spec = request.spec
  -- A shorter lease could expire in a jump of the clock that is too small to detect.
  spec.ttl = math.max(M.to_milliseconds(spec.ttl), require('settings').MIN_QUIET_PERIOD)
  spec.min_hold, spec.missing_after = M.to_milliseconds(spec.min_hold), M.to_milliseconds(spec.missing_after)
  return setmetatable(request, { __index = spec })
end

-- Return the limit that `request`, or a waiter, sets on `key`. `limits` is parallel to `keys`.
function M.get_limit(request, key)
  if not request.limits then return request.limit end
  for i, limit in ipairs(request.limits) do
    if request.keys[i] == key then return limit end
  end
  return request.limit
end

-- Return the lowest limit of `request`, or nil if it has one limit for all its keys.
function M.get_strictest_limit(request)
  return request.limits and math.min(unpack(request.limits))
end

return M
