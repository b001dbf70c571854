-- `set` and `invalidate`: replaces or deletes KEYS[1], and tells every instance.
-- ARGV: the channel; the notice; for a `set`, a deadline in ms, an expiry in ms and the envelope.
-- A `set` that runs past its deadline may be overtaking a later write, so it only deletes.
-- So does one that finds Redis full. Replies 1.
local stored = false
if ARGV[3] then
  local now = redis.call('TIME')
  stored = now[1] * 1000 + now[2] / 1000 < tonumber(ARGV[3]) and store(ARGV[4]).ok
end
if not stored then
  discard()
  redis.call('DEL', KEYS[1])
end
redis.call('PUBLISH', ARGV[1], ARGV[2])
return 1
