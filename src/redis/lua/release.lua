-- Gives a lease up, and leaves any old value in place.
-- ARGV: the token; the channel; the notice that wakes waiters.
-- Replies 1 if released, 0 if the lease was no longer ours.
if field(TOKEN) ~= ARGV[1] then return 0 end
if field(FILL) == NONE then
  redis.call('DEL', key)
else
  patch(TOKEN, NONE .. NONE .. '\0', 1)
end
if has_waiters() then redis.pcall('PUBLISH', ARGV[2], ARGV[3]) end
return 1
