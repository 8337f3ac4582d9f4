-- Read the waiters of each Celery queue.
--
-- ARGV:   'new' on a new connection.
-- Reply:  JSON: a QueueLoad for each live worker and queue.
-- Repeat: it only reads, and removes stale index entries.

require('records').allow_when_full()
require('metadata').check_server()
return cjson.encode(require('capacity').list_loads())
