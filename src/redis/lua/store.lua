-- Precedes the scripts that store an envelope, their last argument, under KEYS[1].
-- Lua would copy and hash a large one, so that is staged: a plain SET has just put it under
-- KEYS[2], and the argument is empty. If it cannot be used, the script fails having done nothing.
local staged = KEYS[2]

-- On a server that has become a replica this fails, which must not hide a refusal.
local function discard()
  if staged then redis.pcall('DEL', staged) end
end

if staged then
  if not redis.acl_check_cmd('RENAME', staged, KEYS[1]) or redis.call('GETRANGE', staged, 0, 0) == '' then
    discard()
    return redis.error_reply('UNSTAGED send the envelope as an argument')
  end
end

-- Returns Redis's reply, with `ok` or `err`.
local function store(ms)
  if not staged then return redis.pcall('SET', KEYS[1], ARGV[#ARGV], 'PX', ms) end
  local reply = redis.call('RENAME', staged, KEYS[1])
  redis.call('PEXPIRE', KEYS[1], ms)
  return reply
end
