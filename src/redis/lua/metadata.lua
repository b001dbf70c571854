-- Precedes the scripts that handle a cache's metadata. KEYS[1] is the metadata.
--
-- The metadata is a sorted set. `generation`, `counter` and `floor` have negated scores, and each
-- invalidated tag is a member `#<tag>` with the counter of its last invalidation. The counter
-- follows Redis's clock in microseconds and never goes back.
local key = KEYS[1]
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

local scores = redis.pcall('ZMSCORE', key, 'generation', 'counter', 'floor')
local intact = scores[1] and scores[2] and scores[3]
local generation, counter = intact and -scores[1], intact and -scores[2]

-- Records are dropped by number and never by age: no instance knows how long the others' entries live.
local MAX_RECORDS = 100000

-- Drops up to `most` of the oldest records beyond `keep`. The floor rises over them, so that a
-- tagged entry which they might have invalidated is a miss.
local function prune(most, keep)
  local beyond = redis.call('ZRANGE', key, -keep - 1, -keep - 1, 'WITHSCORES')[2]
  local old = redis.call('ZRANGE', key, 1, beyond or 0, 'BYSCORE', 'LIMIT', 0, most, 'WITHSCORES')
  local last = old[#old]
  -- This runs even with nothing to remove: once a script has written, a full Redis lets it finish.
  redis.call('ZREMRANGEBYSCORE', key, 1, last or 0)
  if last then redis.call('ZADD', key, -last, 'floor') end
end

-- Replaces whatever the key holds with metadata that has no records.
local function start(new_generation, ms)
  generation, counter = tonumber(new_generation), now
  redis.call('DEL', key)
  redis.call('ZADD', key, -generation, 'generation', -counter, 'counter', -1, 'floor')
  redis.call('PEXPIRE', key, ms)
end
