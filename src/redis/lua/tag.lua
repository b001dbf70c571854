-- `invalidate_tag`: raises the tag's record to a new counter, and tells every instance.
-- ARGV[2]: the channel. ARGV[3]: the sender. ARGV[4]: the tag.
-- With no metadata there is no valid entry, so nothing to record. Replies with the counter.
if intact then
  prune(4)
  counter = math.max(counter + 1, now)
  redis.call('ZADD', key, -counter, 'counter', counter, '#' .. ARGV[4])
else
  counter = now
end
redis.call('PUBLISH', ARGV[2], 'tag ' .. ARGV[3] .. ' ' .. string.format('%.0f', counter) .. ' ' .. ARGV[4])
if intact then keep_receipt() end
return counter
