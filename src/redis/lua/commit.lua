-- Stores a loaded value, if nothing has removed the lease under which it was loaded.
-- ARGV: the token; the channel; a notice; 'always' to publish it even with no waiters;
--       an expiry in ms and the envelope, or neither to store nothing.
-- Replies 1 if committed, 0 if refused.
if field(TOKEN) ~= ARGV[1] then
  discard()
  return 0
end
if ARGV[5] then
  local reply = store(ARGV[5])
  if reply.err then return reply end
else
  redis.call('DEL', key)
end
if ARGV[4] == 'always' then
  -- A reload is a write, so it has failed unless peers are told.
  redis.call('PUBLISH', ARGV[2], ARGV[3])
elseif has_waiters() then
  redis.pcall('PUBLISH', ARGV[2], ARGV[3])
end
return 1
