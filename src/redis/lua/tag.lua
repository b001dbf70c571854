-- `invalidate_tag`: raises the tag's record to a new counter, and tells every instance.
-- ARGV[1]: the channel. ARGV[2]: the sender. ARGV[3]: the tag.
-- With no metadata there is no valid entry, so nothing to record. Replies with the counter.
if intact then
  -- One short of the bound, to make room.
  prune(4, MAX_RECORDS - 1)
  counter = math.max(counter + 1, now)
  redis.call('ZADD', key, -counter, 'counter', counter, '#' .. ARGV[3])
else
  counter = now
end
redis.call('PUBLISH', ARGV[1], 'tag ' .. ARGV[2] .. ' ' .. string.format('%.0f', counter) .. ' ' .. ARGV[3])
if intact then keep_receipt() end
return counter
