-- Commits a load that gave the value which the entry has already: only the stamps and deadlines
-- change. The key's expiry is never shortened, since a dependant may have extended it.
-- ARGV: the token; the channel; the notice that wakes waiters; an expiry in ms; the envelope from
--       its fill id to its deadlines.
-- Replies 1 if committed, 0 if refused.
if field(TOKEN) ~= ARGV[1] then return 0 end
patch(FILL, ARGV[5], ARGV[4])
if has_waiters() then redis.pcall('PUBLISH', ARGV[2], ARGV[3]) end
return 1
