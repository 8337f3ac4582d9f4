-- Counting the permits of one key: its holders, then the waiters that fit, under the strictest limit
-- and the key's rates.

local holders = require('holders')
local requests = require('requests')

local M = {}

-- Return `limit`, which `claimant` sets on the key of `record`, or the override that replaces it.
local function apply_override(record, claimant, limit)
  if not record.limit_override then return limit end
  local call = claimant.call
  local is_serial = claimant.serial or (call and (call.ordered or call.supersedes))
  return is_serial and limit == 1 and 1 or record.limit_override
end

-- `claimant` is a request or a waiter. A waiter's limit is as old as its last attempt in the pool, so
-- it is expected to change like that of the last waiter that was granted the key.
local function get_limit(record, claimant, key)
  local limit, change = requests.get_limit(claimant, key), record.limit_change
  if change and not claimant.spec and claimant.task == change.task and limit == change.from then limit = change.to end
  return apply_override(record, claimant, limit)
end

-- Record whether the limits of `request`, which are current, are above those of its `waiter`.
function M.record_limit_change(request, waiter)
  for _, key in ipairs(request.keys) do
    local record, from, to = holders.get_record(key), requests.get_limit(waiter, key), requests.get_limit(request, key)
    local change = record.limit_change
    if to > from then
      record.limit_change = { task = request.task, from = from, to = to }
    elseif change and change.task == request.task and change.from == to then
      record.limit_change = nil
    end
  end
end

-- Count the holders of `key`, but for those whose token is in the set `ignored`. Return three functions:
--   has_permit_for(claimant)    whether a permit is free; with no claimant, under any limit
--   find_rate_denial(claimant)  a denial if the key's rates do not allow one more start
--   take_permit(claimant)       counts one more permit as used
function M.create_counter(key, ignored)
  local record = holders.get_record(key)
  local permit_count, start_count, strictest, is_counted = 0, 0, math.huge, {}
  for _, holder in ipairs(record.holders) do
    if not (ignored and ignored[holder.token]) and not is_counted[holder.workflow] then
      if holder.workflow then is_counted[holder.workflow] = true end
      permit_count, strictest = permit_count + 1, math.min(strictest, apply_override(record, holder, holder.limit))
    end
  end
  local function has_permit_for(claimant)
    return permit_count < strictest and (not claimant or permit_count < get_limit(record, claimant, key))
  end
  local function find_rate_denial(claimant)
    return (record.rates or claimant.rates) and require('rates').find_denial(record, claimant, key, start_count)
  end
  local function take_permit(claimant)
    permit_count, start_count = permit_count + 1, start_count + 1
    strictest = math.min(strictest, get_limit(record, claimant, key))
  end
  return has_permit_for, find_rate_denial, take_permit
end

return M
