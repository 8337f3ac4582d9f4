-- The sort key of a waiter that has a priority or a group. Any other waiter's is its ticket.
-- It is the same on all the waiter's keys, so the first waiter is first on all of them: no deadlock.
--
-- Waiters sort by priority. Within one, only the first waiter of a group has a `turn`: a ticket that
-- it gets on becoming the first. The rest of the group sort behind all turns and tickets. So groups
-- take turns, and use the permits that nobody else needs. A position depends only on the ticket, the
-- priority and the group, so a message that is republished with its ticket keeps it.

local holders = require('holders')
local records = require('records')
local schema = require('schema')
local waiters = require('waiters')

local DIGITS = '0123456789abcdefghijklmnopqrstuvwxyz'
local LAST_TICKET = '4500000000000000' -- fits in 13 hexadecimal digits
local MAX_STALE_ENTRIES = 20 -- removed from a group at once
local M = {}

-- A position is as long as a ticket, which is all that version 0.2 needs to read an index entry.
-- One that starts with '0' sorts before every ticket, and one with '9' after.
local function format_position(priority, has_turn, ticket)
  local rank = -2 * (priority or 0) + (has_turn and 0 or 1)
  if rank == 0 then return ticket end
  local high, low = math.floor(rank / 36) + 19, rank % 36 + 1
  local number = tonumber(ticket)
  local hexadecimal = string.format('%06x%07x', math.floor(number / 2 ^ 28), number % 2 ^ 28)
  return (rank < 0 and '0' or '9') .. DIGITS:sub(high, high) .. DIGITS:sub(low, low) .. hexadecimal
end

local function format_group_prefix(waiter)
  return schema.format_prefix('a', waiter.group .. ':' .. (waiter.priority or 0))
end

local function format_group_entry(waiter)
  return format_group_prefix(waiter) .. waiter.ticket .. waiter.id
end

-- Return the first `count` waiters of the group of `member`. Version 0.2 leaves stale entries.
local function list_first_members(member, count)
  local prefix, members, after = format_group_prefix(member), {}, nil
  for _ = 1, count + MAX_STALE_ENTRIES do
    after = #members < count and records.list_entries(prefix, 1, after)[1]
    if not after then break end
    local waiter = waiters.read_by_entry(after)
    if waiter and waiter.group and format_group_entry(waiter) == prefix .. after then
      members[#members + 1] = waiter
    else
      records.remove_entries(prefix .. after)
    end
  end
  return members
end

-- Return the position of `request` if it waits with `ticket`, or with a new one, and its turn.
-- `previous` is its stored waiter, if any.
function M.compute_position(request, ticket, previous)
  ticket = ticket or LAST_TICKET
  local first = request.group and list_first_members(request, 1)[1]
  local turn = not (first and tonumber(first.ticket) < tonumber(ticket)) and (previous and previous.turn or ticket)
  return format_position(request.priority, turn, turn or ticket), request.group and turn or nil
end

-- Move the enqueued `waiter` to `turn`, or with nil behind all turns.
local function set_turn(waiter, turn)
  local position = format_position(waiter.priority, turn, turn or waiter.ticket)
  local moved = { position = position, id = waiter.id }
  for _, key in ipairs(waiter.keys) do
    if records.remove_entries(waiters.format_queue_entry(key, waiter)) == 1 then
      records.add_entry(waiters.format_queue_entry(key, moved))
      holders.mark_changed(key)
    end
  end
  waiter.turn, waiter.position = turn, position
  waiters.save(waiter)
end

-- Set the position of `waiter`, which is about to be enqueued, and add it to its group.
function M.assign_position(waiter)
  waiter.position, waiter.turn = M.compute_position(waiter, waiter.ticket, waiter)
  local is_new = waiter.group and redis.call('ZSCORE', schema.INDEX, format_group_entry(waiter)) == false
  if not is_new then return end
  local displaced = waiter.turn and list_first_members(waiter, 1)[1]
  if displaced then set_turn(displaced, nil) end
  records.add_entry(format_group_entry(waiter))
end

-- Remove `waiter` from its group, and give the next waiter there a turn.
function M.leave_group(waiter)
  if records.remove_entries(format_group_entry(waiter)) == 0 then return end
  local first = list_first_members(waiter, 1)[1]
  if first and not first.turn then set_turn(first, records.increment_counter()) end
end

return M
