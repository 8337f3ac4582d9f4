-- A watchdog renews some of its leases, or releases some for holders that could not.
--
-- ARGV:   'new' on a new connection; {renewals} or {releases}; a StoredHolder for each renewal.
-- Reply:  {epoch, lost}. `lost` has, by token, why a body must stop.
-- Repeat: renews again from the current time. A lease is reclaimed or released only once.

local context = require('context')
local holders = require('holders')
local metadata = require('metadata')
local notifications = require('notifications')
local records = require('records')
local requests = require('requests')

local now = context.now
local page = cjson.decode(ARGV[2])
local holders_by_token = {} -- for each key, which may have a thousand holders

local function get_holder(key, token)
  if not holders_by_token[key] then
    holders_by_token[key] = {}
    for _, holder in ipairs(holders.get_record(key).holders) do
      holders_by_token[key][holder.token] = holder
    end
  end
  return holders_by_token[key][token]
end

-- Only what the store has lost can be reclaimed: through a loss of data, or through damage. This is
-- not admission: the body is already running, so the quiet period and the wait queue yield to it.
local function may_reclaim(key, request, grant)
  if not grant then return false end
  if get_holder(key, 'damaged') then return true end
  if grant.epoch == metadata.epoch then return false end
  if metadata.get_quiet_time() > 0 or get_holder(key, request.workflow or '') then return true end
  return require('permits').create_counter(key)(request)
end

local function reclaim_key(key, request, grant, json)
  holders.release({ keys = { key }, token = request.token, ending = 'unstarted' }) -- a cooldown from a snapshot
  local holder, placeholder = holders.add_holder(key, request, json, grant), get_holder(key, 'damaged')
  holder.revoked = placeholder and placeholder.revoked
  if placeholder and holder.limit == 1 and not request.workflow and not request.within then -- the only holder
    holders.release({ keys = { key }, token = 'damaged' })
  end
  holders_by_token[key][request.token] = holder
end

-- Return why the body must stop, if it must. A revoked lease is renewed until the body has stopped.
local function renew_lease(request, grant, json)
  local lost_keys, cause = {}, nil
  for _, key in ipairs(request.keys) do
    if not records.filter_live(get_holder(key, request.token)) then
      if not may_reclaim(key, request, grant) then return 'gone' end
      table.insert(lost_keys, key)
    end
  end
  for _, key in ipairs(lost_keys) do
    reclaim_key(key, request, grant, json)
  end
  if request.workflow and grant and grant.epoch ~= metadata.epoch then
    require('members').reclaim_workflow(request, grant)
  end
  for _, key in ipairs(request.keys) do
    local holder = get_holder(key, request.token)
    if holder.listed and holder.epoch ~= metadata.epoch then require('external_leases').add_lease(holder) end
    holder.expires, holder.epoch, holder.spared = now + request.ttl, metadata.epoch, nil
    cause = cause or (holder.revoked and (holder.why or 'revoked'))
    holders.mark_changed(key)
  end
  return cause or nil
end

records.allow_when_full()
metadata.check_server()
for _, release in ipairs(page.releases or {}) do
  holders.release(release)
end
local lost = {}
for i, renewal in ipairs(page.renewals or {}) do
  lost[renewal.request.token] = renew_lease(requests.inherit_spec(renewal.request), renewal.grant, ARGV[i + 2])
end
notifications.commit_changes()
return cjson.encode({ epoch = metadata.epoch, lost = lost })
