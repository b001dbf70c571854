-- Makes the metadata if it is lost, prunes it, and keeps it from expiring.
-- ARGV[1]: a new generation, used only if there is none. ARGV[2]: the metadata's expiry in ms.
-- ARGV[3]: a counter that the caller has seen. Metadata whose counter is lower counts as lost.
-- Replies with the generation and the counter.
if intact and counter >= tonumber(ARGV[3]) then
  prune(10000, MAX_RECORDS)
  redis.call('PEXPIRE', key, ARGV[2], 'GT')
else
  start(ARGV[1], ARGV[2])
end
return { generation, counter }
