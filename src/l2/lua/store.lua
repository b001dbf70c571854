-- Precedes the scripts that store an envelope, their last argument, under KEYS[1].
-- Lua would copy and hash a large one, so that is staged: a plain SET has just put it under
-- KEYS[2], and the argument is empty. If it cannot be used, the script fails having done nothing.
local staged = KEYS[2]

local function discard()
  if staged then redis.call('DEL', staged) end
end

if staged then
  local known, allowed = pcall(redis.acl_check_cmd, 'RENAME', staged, KEYS[1])
  if not (known and allowed) or redis.call('GETRANGE', staged, 0, 0) == '' then
    discard()
    return redis.error_reply('UNSTAGED send the envelope as an argument')
  end
end

-- Returns Redis's reply, with `ok` or `err`.
local function store(ms)
  if not staged then return redis.pcall('SET', KEYS[1], ARGV[#ARGV], 'PX', ms) end
  redis.call('PEXPIRE', staged, ms)
  return redis.call('RENAME', staged, KEYS[1])
end
