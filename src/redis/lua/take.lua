-- Takes the lease on an entry that has not changed since it was read.
-- ARGV: the header as read, up to the waiters' flag; a lease record; its length in ms;
--       'keep' to leave the value readable, or 'replace'.
-- Replies 1 if taken, 0 if the entry has changed.
if string.sub(head, 1, WAITERS) ~= ARGV[1] then return 0 end
if ARGV[4] == 'keep' then
  patch(TOKEN, string.sub(ARGV[2], TOKEN + 1, WAITERS + 1), ARGV[3])
else
  redis.call('SET', key, ARGV[2], 'PX', ARGV[3])
end
return 1
