-- A sender registers its call before it publishes, unless it can merge into an equivalent call.
--
-- ARGV:   'new' on a new connection; a SendRequest.
-- Reply:  JSON for a SendReply.
-- Repeat: finds the call registered, and returns the same ticket. A merge is decided again. A request
--         without keys gets '{}' if the first run deleted its `earlier` call, and stays registered.

local context = require('context')
local holders = require('holders')
local metadata = require('metadata')
local notifications = require('notifications')
local pointers = require('pointers')
local records = require('records')
local requests = require('requests')
local waiters = require('waiters')

local now = context.now
local request = requests.inherit_spec(cjson.decode(ARGV[2]))
request.due_in = requests.to_milliseconds(request.due_in)
request.expires_in = requests.to_milliseconds(request.expires_in)

-- Whether `call` starts no later than the request, expires no earlier, and stores a result if needed.
local function satisfies_request(call)
  local deadline = request.expires_in and now + request.expires_in or math.huge
  return call.due <= now + (request.due_in or 0)
    and (call.running or (call.deadline or math.huge) >= deadline)
    and (request.ignores_result or not call.ignores_result)
end

-- Merge the request into `waiter`, if that is a registered call. Return false if it is not equivalent.
local function merge_into(waiter)
  if not (waiter and waiter.call) then return true end
  if not satisfies_request(waiter.call) then return false end
  waiter.call.merged = waiter.call.merged or not request.ignores_result
  waiters.save(waiter)
  return true
end

-- Return the reply if the request merges into a queued or a running call.
local function merge_request()
  local claim, claimant = pointers.read('u:', request.job)
  local is_queued = records.filter_live(claim) and (not claim.attempt or (claimant and not claimant.call.running))
  if is_queued and claim.id ~= request.id and claim.id ~= request.has_ended and merge_into(claimant) then
    return { merged_into = claim.id }
  end
  for _, holder in ipairs(request.while_running and holders.get_record(request.keys[1]).holders or {}) do
    -- A body may send its own next run.
    local is_other_run = holder.job == request.job and holder.id and holder.id ~= request.parent
    local is_running = holder.id ~= request.has_ended and holder.expires > now and not holder.revoked
    if is_other_run and is_running and merge_into(holder.attempt and waiters.read(holder.attempt)) then
      return { merged_into = holder.id, is_workflow = holder.workflow and true }
    end
  end
end

-- The sender must confirm its publish if the call then has another to supersede or to preempt.
local function describe_registration(waiter)
  local pointer = waiter.call.is_unpublished and pointers.read('v:', request.job)
  local is_held = request.preempts and not request.due_in and #holders.get_record(request.keys[1]).holders > 0
  local must_confirm = (pointer and pointer.attempt ~= waiter.id) or is_held or false
  local due_in = request.max_debounce and math.max(waiter.call.due - now, 0) / 1000
  return { job = waiter.job, ticket = waiter.ticket, sent_at = now, must_confirm = must_confirm, due_in = due_in }
end

-- Return the record whose queue position this call takes. An ordered call needs one on the same keys.
local function find_earlier()
  local earlier = request.earlier and waiters.read(request.earlier)
  if not (earlier and request.ordered) then return earlier end
  local has_same_keys = table.concat(earlier.keys, '\0') == table.concat(request.keys, '\0')
  return waiters.is_ordered(earlier) and has_same_keys and earlier or nil
end

local function is_another_call(stored, earlier)
  if request.call_token then return request.call_token ~= (stored.call or {}).token end
  return stored.call and earlier and earlier.call and earlier.ticket ~= stored.ticket
end

local function confirm_publish()
  local waiter = waiters.read_calls({ request.attempt })[1]
  if waiter and waiter.ticket == request.published then require('newest').confirm_published(waiter) end
  if request.preempts and not request.due_in then require('newest').preempt(request, tonumber(request.published)) end
  return { job = request.job, ticket = request.published, sent_at = now, must_confirm = false }
end

local function register_request(earlier)
  local registration, is_retry = require('registration'), earlier and earlier.call
  records.delete('c:' .. request.attempt) -- from an earlier use of this task id
  records.delete('n:' .. request.attempt)
  if request.max_debounce and not is_retry then request.due_in = require('newest').limit_debounce(request) end
  local waiter = registration.create_call(request, is_retry and earlier.ticket, earlier)
  if request.supersedes then
    waiter.call.is_unpublished = not is_retry or nil
    local pointer = pointers.read('v:', request.job)
    if is_retry or not (pointer and pointer.attempt) then require('newest').supersede(waiter) end
  end
  registration.register_call(waiter)
  if is_retry and not earlier.call.running then require('wait_queue').delete_waiter(earlier) end
  if request.claims then
    local claim, claimant = pointers.read('u:', request.job)
    local claim_due = records.filter_live(claim) and claimant and claimant.call.due
    local starts_later = claim_due and claim_due > now and claim_due < waiter.call.due
    if not starts_later or claim.id == request.has_ended then pointers.write('u:', waiter) end
  end
  return describe_registration(waiter)
end

local function handle_request()
  if not request.keys[1] then -- a retry whose key function has failed in its sender
    local earlier = waiters.read_calls({ request.earlier })[1]
    if not earlier then return {} end
    request.keys, request.limits, request.job = earlier.keys, earlier.limits, earlier.job
  end
  if request.published then return confirm_publish() end
  local stored, earlier = waiters.read(request.attempt), find_earlier()
  if stored and is_another_call(stored, earlier) then return { in_use = true } end
  if stored and stored.call then return describe_registration(stored) end -- a repeat
  return request.may_merge and merge_request() or register_request(earlier)
end

metadata.check_server()
local reply = handle_request()
notifications.commit_changes()
return cjson.encode(reply)
