-- The stored format, version 1. Other versions share the store, so a name or a layout may be added
-- here but never changed. Times are milliseconds on Redis's clock.
--
-- Fields of STATE. Each record is JSON, and all but `marker` and `k:` have `expires`.
--   marker, open        store metadata; its epoch and heap, while the fast path is allowed
--   counter, used       the last ticket or fencing token; about when a script last ran
--   roster, damaged     the watchdog registry's version; a key whose record was unreadable
--   k:KEY               key record: holders         m:KEY          missing tickets of ordered calls
--   w:MESSAGE_ID        waiter or registered call   u:, v:DEDUP_KEY  claim; newest call
--   c:MESSAGE_ID        the message has a duplicate n:MESSAGE_ID   execution record
--   r:SUBSCRIBER_ID     notification subscriber     b:SUBSCRIBER_ID  worker heartbeat
--   y:SUBSCRIBER_ID     messages being restored     p:PROCESS      watchdog
--   f:WORKFLOW_ID       workflow                    e:TOKEN        member whose process died
--   o:TASK_ID           lost call, merged into      t:DIGEST       last run of a periodic call
--   j:MESSAGE_ID        tombstone of a cancelled waiter
--   i:<app>QUEUE        the last two idle workers   l:SUBSCRIBER_ID  a worker's waiters, by queue
--   q:ROUTE_ID          route progress              s:TASK         task history
--   x:KEY, controls     pause and limit override; the sequence of the last change to any
--   z:DEDUP_KEY         the start of a debounce period
--
-- Entries of INDEX, by first character. <x> is x with its length, as format_prefix() writes it.
--   l<key> position message_id                 wait queue; a position is a ticket, or as in positions.lua
--   a<group:priority> ticket message_id        waiters of a group
--   x sequence key                             control records, in order of change
--   t<key> j<dedup_key> ticket message_id      waiters counted for lock_max_waiting
--   u<key> dedup_key                           claims
--   m<subscriber_id> ticket <tag> message_id   unacknowledged messages of a Redis broker
--   b<broker> alive_until subscriber_id        workers of a Redis broker
--   w subscriber_id                            workers that have waiters
--   p process:lease                            watchdog registry
--   h since:process:lease:token                external leases
--   f<workflow_id> <member> label              outstanding members
--   g<workflow_id> subscriber_id member        members that a worker has fetched
--   o<task> task_id, d<task> message_id        lost calls; executions that died
--   q due route_id, s task, !                  scheduled probes; histories; the index's sentinel
--
-- Names in records, requests and replies that differ from the standard term:
--   attempt; a waiter's id   message_id                 delivery       delivery_id
--   job                      dedup_key                  handed_back    is_requeued
--   noted                    is registered              outcome        a denial's reason
--   refusals                 denial_count               room           subscriber_id
--   called                   is_notified                life           retention_ms
--   level                    blocking_limit             pace           mean_grant_interval_ms
--   is_wanted                is_contended               copied         has_duplicate
--   once                     at_most_once               listed         an external lease's duration
--   anchor                   is a workflow holder       roster         watchdog registry
--   tick                     a periodic call's ticket   covered_by     coalesced_into
--   why                      the cause of a revocation

-- Return the index prefix of `name`. The length keeps one name from being the prefix of another.
local function format_prefix(kind, name)
  return kind .. #name .. ':' .. name
end

-- Return the index entry by which another worker can restore the message of `request`, if any can.
local function format_unacked_entry(request, ticket)
  if not request.tag then return nil end
  return format_prefix('m', request.subscriber) .. ticket .. format_prefix('', request.tag) .. request.attempt
end

return {
  FORMAT = 1,
  STATE = KEYS[1], -- hash of records: one Redis key, so eviction takes all of them or none
  INDEX = KEYS[2], -- sorted set, read by prefix
  DUE = KEYS[3], -- sorted set of STATE's fields, by when each must next be swept
  NUMBER_DIGITS = 16, -- of a ticket, a fencing token or an epoch
  TIME_DIGITS = 13,
  format_prefix = format_prefix,
  format_unacked_entry = format_unacked_entry,
}
