-- Stores a loaded value, if nothing has removed the lease under which it was loaded.
-- ARGV: the token; the channel; a notice; 'always' to publish it even with no waiters;
--       the envelope and its expiry in ms, or neither to store nothing.
-- Replies 1 if committed, 0 if refused.
if field(TOKEN) ~= ARGV[1] then return 0 end
if ARGV[5] then
  redis.call('SET', key, ARGV[5], 'PX', ARGV[6])
else
  redis.call('DEL', key)
end
if has_waiters() or ARGV[4] == 'always' then redis.pcall('PUBLISH', ARGV[2], ARGV[3]) end
return 1
