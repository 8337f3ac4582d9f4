-- One record (`s:`) for each task name. A worker adds its pending stats to it, and operators read it.
--
-- ARGV:   'new' on a new connection; {worker, number, lasts, pending_stats} to add, or {after} to read a page.
-- Reply:  '{}', or a page as {tasks, quiet_for, after}.
-- Repeat: adds nothing for `lasts` seconds, for which the record keeps the worker's report `number`.

local context = require('context')
local metadata = require('metadata')
local records = require('records')
local requests = require('requests')

local now = context.now
local RETENTION = 35 * context.DAY -- longer than between two runs of a monthly task
local PAGE_SIZE = 50
local request = cjson.decode(ARGV[2])

local function read_history(task)
  local history = records.read('s:' .. task)
  if not history or type(history.workers) ~= 'table' then return nil end
  if type(history.counts) ~= 'table' or type(history.last) ~= 'table' then return nil end
  for name, worker in pairs(history.workers) do
    if worker.expires <= now then history.workers[name] = nil end
  end
  return history
end

local function add_stats(stats)
  local history = read_history(stats.task) or { counts = {}, last = {}, workers = {} }
  local worker = history.workers[request.worker]
  if worker and worker.number >= request.number then return end -- a repeat
  for name, count in pairs(stats.counts) do
    history.counts[name] = (history.counts[name] or 0) + count
  end
  for name, event in pairs(stats.last) do
    if not history.last[name] or history.last[name][1] <= event[1] then history.last[name] = event end
  end
  local expires = now + requests.to_milliseconds(request.lasts)
  history.workers[request.worker] = { number = request.number, load = stats.load, expires = expires }
  history.expires = now + RETENTION
  records.write('s:' .. stats.task, history)
  records.add_entry('s' .. stats.task)
end

records.allow_when_full()
metadata.check_server()
if request.pending_stats then
  for _, stats in ipairs(request.pending_stats) do
    add_stats(stats)
  end
  return '{}'
end

local page = records.list_entries('s', PAGE_SIZE, request.after)
local reply = { tasks = {}, quiet_for = metadata.get_quiet_time(), after = page[PAGE_SIZE] or false }
for _, task in ipairs(page) do
  reply.tasks[task] = read_history(task)
  if not reply.tasks[task] then records.remove_entries('s' .. task) end
end
return cjson.encode(reply)
