-- `clear`: changes the generation, and tells every instance. The tag records stay, since freeing
-- them all would block Redis, and no entry of the new generation is older than they are.
-- ARGV[1]: a new generation. ARGV[2]: the metadata's expiry in ms. ARGV[3]: the channel.
-- ARGV[4]: the notice. Replies with the counter.
if intact then
  prune(4, MAX_RECORDS)
  counter = math.max(counter + 1, now)
  redis.call('ZADD', key, -counter, 'counter', -ARGV[1], 'generation')
else
  start(ARGV[1], ARGV[2])
end
redis.call('PUBLISH', ARGV[3], ARGV[4])
keep_receipt()
return counter
