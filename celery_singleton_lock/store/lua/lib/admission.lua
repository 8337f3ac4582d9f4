-- Whether a body may start on its keys now. Acquiring, enqueueing, notifying a waiter and starting
-- a workflow's member all call find_denial(), so a new condition for starting belongs there.
--
-- Two paths do not call it. The fast path in acquire.lua takes only keys that have no record, so a
-- condition on one key must keep that key's record alive. renew.lua reclaims for bodies that have
-- already started.

local holders = require('holders')
local metadata = require('metadata')
local permits = require('permits')
local requests = require('requests')
local wait_queue = require('wait_queue')

local M = {}

-- Return a denial unless `key` has a permit for `request`. Waiters before `position` count as holders,
-- with their limits, so that nobody overtakes them.
local function find_key_denial(key, request, position, enclosing)
  local has_permit_for, find_rate_denial, take_permit = permits.create_counter(key, enclosing)
  -- The wait queue is waiting for the enclosing block to end, and the rates have counted that block.
  if enclosing then return not has_permit_for(request) and { outcome = 'busy', key = key } end
  local next_waiter = wait_queue.iterate_waiters(key)
  while true do
    local denial = find_rate_denial(request) or (not has_permit_for(request) and { outcome = 'busy', key = key })
    local waiter = not denial and next_waiter()
    if not waiter or (position and (waiter.position or waiter.ticket) >= position) then return denial end
    take_permit(waiter)
  end
end

-- Return the set of tokens of the blocks around `request` that hold `key`, or nil if none does.
local function find_enclosing_tokens(key, request)
  local tokens
  for _, token in ipairs(request.within or {}) do
    if holders.find_holder(key, token) then
      tokens = tokens or {}
      tokens[token] = true
    end
  end
  return tokens
end

-- Return nil if `request`, an AcquireRequest or a waiter, may start. Otherwise return a denial: its
-- reason in `outcome`, and either the blocking `key`, or in `quiet_for` the time until a retry. That
-- key is a paused one, or else the one with the strictest limit. For a pause with a duration and for
-- a `rate`, `blocked_for` is the time that it lasts at least.
-- `ticket` is that of `request`, if it has one. `free_key` is known to have a permit.
function M.find_denial(request, ticket, free_key)
  local quiet_time = metadata.get_quiet_time()
  if quiet_time > 0 then return { outcome = 'quiet', quiet_for = quiet_time } end
  if request.member and request.member ~= 'root' then return nil end -- it shares its workflow's permit
  for _, key in ipairs(request.keys) do
    local record = holders.get_record(key)
    if record.paused_until and not find_enclosing_tokens(key, request) then
      return require('flow_control').build_pause_denial(key, record)
    end
  end
  local denial
  for _, key in ipairs(request.keys) do
    local is_stricter = not denial or requests.get_limit(request, key) < requests.get_limit(request, denial.key)
    if is_stricter and key ~= free_key then
      local enclosing = request.within and find_enclosing_tokens(key, request)
      denial = find_key_denial(key, request, request.position or ticket, enclosing) or denial
    end
  end
  return denial
end

return M
