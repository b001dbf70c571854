-- Asks a lease's holder to publish when it is done.
-- ARGV: the holder's token.
-- Replies 1 if it still holds the lease, 0 if there is nothing to wait for.
if field(TOKEN) ~= ARGV[1] then return 0 end
if not has_waiters() then redis.call('SETRANGE', key, WAITERS, '\1') end
return 1
