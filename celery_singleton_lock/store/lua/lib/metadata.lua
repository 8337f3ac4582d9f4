-- Owns the store metadata, which shows that Redis may have lost locks. That starts a new epoch, with
-- a quiet period in which nothing is granted, so that holders can reclaim their locks.
-- Call check_server() first. It sets the read-only fields `epoch` and `epoch_started_at`.

local context = require('context')
local records = require('records')
local schema = require('schema')
local settings = require('settings')

local STATE, INDEX, now, heap = schema.STATE, schema.INDEX, context.now, context.heap
local INDEX_SENTINEL = '!'
local M = {}
local metadata

local function save_metadata()
  redis.call('HSET', STATE, 'marker', cjson.encode(metadata))
  -- While this field exists, any version may take the fast path without reading the metadata.
  redis.call('HDEL', STATE, 'open')
end

-- Return whether the store has metadata, even if that is unreadable.
local function load_metadata()
  local json, used_at = unpack(redis.call('HMGET', STATE, 'marker', 'used'))
  metadata = json and records.decode_object(json)
  if metadata and (tonumber(metadata.format) or 0) > schema.FORMAT then
    error('the locks are in a newer format: upgrade this process')
  end
  if metadata and not (metadata.quiet_until and metadata.awaited) then metadata = nil end
  if metadata and context.is_after_silence(used_at) then
    metadata.unsure_until = now + settings.MIN_QUIET_PERIOD
    metadata.quiet_until = math.min(metadata.quiet_until, metadata.unsure_until)
    save_metadata()
  end
  if context.is_after_silence(used_at, context.MAX_SILENCE / 5) then redis.call('HSET', STATE, 'used', now) end
  return json
end

local function add_index_sentinel()
  records.add_entry(INDEX_SENTINEL)
  metadata.has_sentinel = true
  save_metadata()
end

local function start_epoch(run_id, heap_changes)
  metadata = { format = schema.FORMAT, run = run_id, heap = heap, heap_changes = heap_changes, awaited = {} }
  metadata.epoch, metadata.since = records.increment_counter(), now
  metadata.quiet_until = now + settings.MIN_QUIET_PERIOD
  for process, lease in pairs(require('watchdogs').read_registry()) do -- from a snapshot or a replica
    if records.filter_live(records.read('p:' .. process)) then metadata.awaited[process] = now + lease end
  end
  records.remove_prefix('h') -- reclaiming adds the live external leases again
  add_index_sentinel()
end

-- Start an epoch if this is another server. Return what identifies it: 'run_id', 'heap' or 'none'.
local function identify_server()
  local info = redis.pcall('INFO', 'server')
  local offset = type(info) == 'string' and info:find('run_id:', 1, true)
  local run_id = offset and info:sub(offset + 7, offset + 46) or nil
  if run_id and not run_id:find('%X') then
    if not metadata or metadata.run ~= run_id then
      start_epoch(run_id)
    elseif metadata.heap ~= heap then
      metadata.heap = heap
      save_metadata()
    end
    return 'run_id'
  end
  -- Managed services hide the run id. A server with many interpreters has no single heap, which
  -- shows within one quiet period.
  local heap_changes = metadata and metadata.heap_changes or 0
  if heap_changes >= 3 then return 'none' end
  if not metadata or metadata.heap ~= heap then
    start_epoch(run_id, metadata and metadata.quiet_until > now and heap_changes + 1 or 0)
  end
  return 'heap'
end

-- Load the metadata, and start an epoch if data may be lost. With `must_identify`, return what
-- identifies the server.
function M.check_server(must_identify)
  if not load_metadata() then
    redis.call('UNLINK', INDEX, schema.DUE)
    local grants = require('grants')
    redis.pcall('SETBIT', grants.BITMAP, grants.SENTINEL_BIT, 1)
  end
  if metadata and not metadata.has_sentinel then
    add_index_sentinel()
  elseif metadata and not redis.call('ZSCORE', INDEX, INDEX_SENTINEL) then -- the index alone was evicted
    start_epoch(metadata.run, metadata.heap_changes)
  end
  local is_known_server = metadata and metadata.heap == heap and not context.is_new_connection
  local identified_by = (must_identify or not is_known_server) and identify_server() or nil
  M.epoch, M.epoch_started_at = metadata.epoch, metadata.since
  return identified_by
end

-- Return the milliseconds that remain of the quiet period, or 0.
function M.get_quiet_time()
  local ends_at = metadata.quiet_until
  for _, deadline in pairs(metadata.awaited) do
    ends_at = math.max(ends_at, deadline)
  end
  return math.max(ends_at - now, 0)
end

function M.enable_fast_path()
  if M.get_quiet_time() == 0 and metadata.heap == heap then redis.call('HSET', STATE, 'open', M.epoch .. heap) end
end

-- A silence is indistinguishable from a jump of Redis's clock, after which live leases look expired. So
-- extend the expired `holder` once, for long enough to be renewed. Return whether it was extended.
function M.extend_after_silence(holder)
  if now >= (metadata.unsure_until or 0) or holder.spared then return false end
  holder.spared, holder.expires = true, metadata.unsure_until
  if metadata.quiet_until < holder.expires then -- so that even a caller that does not wait retries
    metadata.quiet_until = holder.expires
    save_metadata()
  end
  return true
end

-- Return until when the quiet period waits for the watchdog `process`, or nil.
function M.get_awaited_until(process)
  return metadata.awaited[process]
end

-- Extend the quiet period until each watchdog in `deadlines` has checked in, or its deadline has passed.
function M.await_watchdogs(deadlines)
  for process, deadline in pairs(deadlines) do
    metadata.awaited[process] = math.max(deadline, metadata.awaited[process] or 0)
  end
  save_metadata()
end

-- A watchdog has seen `epoch`. The latest one before the current epoch is kept.
function M.record_seen_epoch(epoch)
  if epoch == metadata.epoch or tonumber(epoch) <= M.get_previous_epoch() then return end
  metadata.previous_epoch = epoch
  save_metadata()
end

-- Return when the previous epoch started, in microseconds, or 0 if no watchdog has seen one.
function M.get_previous_epoch()
  return tonumber(metadata.previous_epoch) or 0
end

function M.stop_awaiting(process)
  if not metadata.awaited[process] then return end
  metadata.awaited[process] = nil
  save_metadata()
end

return M
