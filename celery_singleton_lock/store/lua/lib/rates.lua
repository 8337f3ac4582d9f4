-- Rate limits: at most `count` starts on a key in any window of `period`. `rates` in a key record has:
--   windows   by period, the starts within it: their `total`, and at most about BUCKET_COUNT `buckets`.
--             A bucket counts until its last start has left the window, so the error is on the safe side.
--   rules     by task name, the rates with which it last started. They bind the key's other users too.
-- `rates` in a request or a waiter is a list of {key, count, period}.

local now = require('context').now

local BUCKET_COUNT = 100
-- Buckets are fixed-width text, oldest first, because JSON for 200 numbers would cost more than a grant.
local BUCKET_FORMAT, TIME_WIDTH, BUCKET_WIDTH = '%013.0f%010.0f', 13, 23
local M = {}

-- Return for how long a start counts. The margin covers the varying delay from a grant to its body.
local function get_retention(period)
  return period + math.min(math.ceil(period / 50), 1000)
end

-- Return the time of the last start in the bucket at `offset` of `window`, and its number of starts.
local function read_bucket(window, offset)
  local bucket = window.buckets:sub(offset + 1, offset + BUCKET_WIDTH)
  return tonumber(bucket:sub(1, TIME_WIDTH)), tonumber(bucket:sub(TIME_WIDTH + 1))
end

local function write_bucket(window, offset, time, count)
  local before, after = window.buckets:sub(1, offset), window.buckets:sub(offset + BUCKET_WIDTH + 1)
  window.buckets = before .. BUCKET_FORMAT:format(time, count) .. after
end

-- Return the window of `period` in `record`, if any, without its expired buckets.
local function get_window(record, period)
  local window, offset = record.rates and record.rates.windows[string.format('%.0f', period)], 0
  while window and offset < #window.buckets do
    local time, count = read_bucket(window, offset)
    if time + get_retention(period) > now then break end
    window.total, offset = window.total - count, offset + BUCKET_WIDTH
  end
  if offset > 0 then window.buckets = window.buckets:sub(offset + 1) end
  return window
end

-- Return the {count, period} pairs that `request` sets on `key`, and the name of its rule.
local function get_own_rates(request, key)
  local rates, name = {}, ''
  for _, rate in ipairs(request.rates or {}) do
    if rate[1] == key then
      rates[#rates + 1], name = { rate[2], rate[3] }, string.format('%s %.0f/%.0f', name, rate[2], rate[3])
    end
  end
  return rates, request.task or name
end

-- Return the {count, period} pairs that bind `request` on `key`.
local function list_rates(record, request, key)
  local rates, own_name = get_own_rates(request, key)
  for name, rule in pairs(record.rates and record.rates.rules or {}) do
    for _, rate in ipairs(name ~= own_name and rule.expires > now and rule.rates or {}) do
      rates[#rates + 1] = rate
    end
  end
  return rates
end

-- Return the time until `start_count` more starts fit in `rate`, or 0 if they do now.
local function compute_delay(record, rate, start_count)
  local count, period = unpack(rate)
  local window, offset, time = get_window(record, period), 0, nil
  local excess = (window and window.total or 0) + start_count - count
  if excess <= 0 then return 0 end
  if start_count > count then return get_retention(period) end -- at least
  while excess > 0 do
    local bucket_count
    time, bucket_count = read_bucket(window, offset)
    excess, offset = excess - bucket_count, offset + BUCKET_WIDTH
  end
  return time + get_retention(period) - now
end

-- Return nil if `request` may start on `key` after `earlier_count` others have. Otherwise return a
-- denial with the rate that blocks it for longest.
function M.find_denial(record, request, key, earlier_count)
  local denial
  for _, rate in ipairs(list_rates(record, request, key)) do
    local delay = compute_delay(record, rate, earlier_count + 1)
    if delay > (denial and denial.blocked_for or 0) then
      denial = { outcome = 'rate_limited', key = key, rate = rate, blocked_for = delay }
    end
  end
  return denial
end

function M.record_start(record, request, key)
  local rates, name = get_own_rates(request, key)
  local state, retention = record.rates or { windows = {}, rules = {} }, 0
  for _, rate in ipairs(rates) do
    local period = string.format('%.0f', rate[2])
    state.windows[period] = state.windows[period] or { total = 0, buckets = '' }
    retention = math.max(retention, get_retention(rate[2]))
  end
  record.rates, state.rules[name] = state, rates[1] and { rates = rates, expires = now + retention }
  for period, window in pairs(state.windows) do
    local offset, count = #window.buckets, 0
    if offset > 0 and now < window.opened_at + tonumber(period) / BUCKET_COUNT then
      offset = offset - BUCKET_WIDTH
      count = select(2, read_bucket(window, offset))
    else
      window.opened_at = now
    end
    window.total = window.total + 1
    write_bucket(window, offset, now, count + 1)
  end
end

-- Refund the start that was recorded at `granted_at`, because its body did not run.
function M.cancel_start(record, granted_at)
  for _, window in pairs(record.rates.windows) do
    for offset = 0, #window.buckets - 1, BUCKET_WIDTH do
      local time, count = read_bucket(window, offset)
      -- A later bucket stands for other starts, once that of this one has expired.
      if time >= granted_at then
        if count > 0 and (offset > 0 or time == granted_at) then
          window.total = window.total - 1
          write_bucket(window, offset, time, count - 1)
        end
        break
      end
    end
  end
end

-- Remove what has expired from `record`. Return when all the rest has, or nil if nothing remains.
function M.prune(record)
  local state, expires = record.rates, nil
  for name, rule in pairs(state.rules) do
    if rule.expires <= now then state.rules[name] = nil end
  end
  for period, window in pairs(state.windows) do
    if get_window(record, tonumber(period)).buckets == '' then
      state.windows[period] = nil
    else
      local time = read_bucket(window, #window.buckets - BUCKET_WIDTH)
      expires = math.max(expires or 0, time + get_retention(tonumber(period)))
    end
  end
  if not expires then record.rates = nil end
  return expires
end

-- flow_control.get_state() describes the result.
function M.list_usage(record)
  local usage = {}
  for _, rate in ipairs(list_rates(record, {})) do
    local window, delay = get_window(record, rate[2]), compute_delay(record, rate, 1)
    local used = window and window.total or 0
    usage[#usage + 1] = { count = rate[1], period = rate[2], used = used, blocked_for = delay > 0 and delay or nil }
  end
  return usage[1] and usage
end

-- Make everything in `record` older by `duration`, for testing.advance_clock.
function M.shift_times(record, duration)
  for _, rule in pairs(record.rates.rules) do
    rule.expires = rule.expires - duration
  end
  for _, window in pairs(record.rates.windows) do
    window.opened_at = window.opened_at - duration
    for offset = 0, #window.buckets - 1, BUCKET_WIDTH do
      local time, count = read_bucket(window, offset)
      write_bucket(window, offset, time - duration, count)
    end
  end
end

return M
