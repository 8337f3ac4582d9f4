-- Issue a ticket for a periodic call that beat is about to send.
--
-- ARGV:   'new' on a new connection.
-- Reply:  the ticket.
-- Repeat: issues a later ticket. The first is never used.

local records = require('records')

records.allow_when_full()
return records.increment_counter()
