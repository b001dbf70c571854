-- `clear`: changes the generation, and tells every instance. The tag records stay, since freeing
-- them all would block Redis, and no entry of the new generation is older than they are.
-- ARGV[2]: a new generation. ARGV[3]: the metadata's expiry in ms. ARGV[4]: the channel.
-- ARGV[5]: the notice. Replies with the counter.
if intact then
  prune(4)
  counter = math.max(counter + 1, now)
  redis.call('ZADD', key, -counter, 'counter', -ARGV[2], 'generation')
else
  start(ARGV[2], ARGV[3])
end
redis.call('PUBLISH', ARGV[4], ARGV[5])
keep_receipt()
return counter
