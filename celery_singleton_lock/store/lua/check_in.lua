-- A watchdog checks in, reports who used the store before a loss of data, and sweeps what is due.
--
-- ARGV:   'new' on a new connection; a CheckIn, without its renewals and releases.
-- Reply:  JSON for a CheckInReply.
-- Repeat: writes the same registration with a later expiry, raises the counter, and sweeps the next
--         page. The reply describes the current state, so a lost one loses nothing.

local context = require('context')
local metadata = require('metadata')
local records = require('records')
local requests = require('requests')
local schema = require('schema')
local settings = require('settings')
local watchdogs = require('watchdogs')

local now = context.now
local PAGE_SIZE = 100 -- records swept
local MAX_EXTERNAL_LEASES = 5000 -- in one reply
local request = cjson.decode(ARGV[2])

-- Whatever the watchdogs in `registry` held before the loss of data has ended one lease after it.
local function await_registry(registry)
  local deadlines = {}
  for _, entry in ipairs(registry) do
    local process, lease = unpack(entry)
    local deadline = metadata.epoch_started_at + lease
    if deadline > now and not watchdogs.has_checked_in(process, metadata.epoch) then
      deadlines[process] = math.max(deadline, deadlines[process] or 0)
      if not records.read('p:' .. process) then -- in case Redis loses its data again
        records.write('p:' .. process, { lease = lease, expires = deadline })
        watchdogs.register(process, lease)
      end
    end
  end
  metadata.await_watchdogs(deadlines)
end

local function check_in(process, lease)
  local previous = records.read('p:' .. process)
  local record = { lease = lease, expires = now + lease, epoch = request.reclaimed_epoch }
  -- The record outlives the process, so that no watchdog that remembers the process awaits it.
  if request.leaving then
    record.epoch, record.expires = metadata.epoch, now + 2 * settings.GRACE_PERIOD
  end
  local has_reclaimed = record.epoch == metadata.epoch
  local is_awaited = not has_reclaimed and metadata.get_awaited_until(process)
  local is_registered = not request.leaving and (request.in_worker or is_awaited)
  if previous and (previous.lease ~= lease or not is_registered) then watchdogs.unregister(process, previous.lease) end
  if is_registered then watchdogs.register(process, lease) end
  records.write('p:' .. process, record)
  if has_reclaimed then metadata.stop_awaiting(process) end
end

-- Return whether more may be due.
local function sweep_page()
  local fields = redis.call('ZRANGEBYSCORE', schema.DUE, '-inf', now, 'LIMIT', 0, PAGE_SIZE)
  if not fields[1] then return false end
  for _, field in ipairs(fields) do
    require('sweep').sweep_field(field)
  end
  require('notifications').commit_changes()
  return #fields == PAGE_SIZE or require('wait_queue').is_budget_exhausted()
end

records.allow_when_full()
metadata.check_server()
if tonumber(request.reclaimed_epoch) then metadata.record_seen_epoch(request.reclaimed_epoch) end
if request.remembered then await_registry(request.remembered) end
local counter = records.increment_counter(request.counter) -- a new primary's clock may be behind
check_in(request.process, requests.to_milliseconds(request.lease))
local has_more = sweep_page()

local version, damaged, sequence = unpack(redis.call('HMGET', schema.STATE, 'roster', 'damaged', 'controls'))
local controls, page_end
if request.in_worker and sequence and sequence ~= request.control_sequence then
  local is_same_epoch = request.known_epoch == metadata.epoch
  controls, page_end = require('controls').list_changes(is_same_epoch and request.control_sequence or nil, PAGE_SIZE)
end
version, damaged = version or '0', records.decode(damaged)
local upper_bound = string.format('(h%d', now - settings.REMEMBERED_AFTER)
return cjson.encode({
  epoch = metadata.epoch,
  counter = counter,
  quiet_for = metadata.get_quiet_time(),
  damaged = damaged and damaged.key,
  more = has_more or page_end ~= nil,
  now = now,
  controls = controls,
  control_sequence = page_end or sequence or nil,
  roster_version = version,
  roster = version ~= request.roster_version and watchdogs.read_registry() or nil,
  listed = redis.call('ZRANGEBYLEX', schema.INDEX, '[h', upper_bound, 'LIMIT', 0, MAX_EXTERNAL_LEASES),
})
