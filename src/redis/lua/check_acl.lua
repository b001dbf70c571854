-- Finds what the ACL forbids of all that a cache does. KEYS[1]: the metadata.
-- ARGV: a key like the entries' keys; the channel.
-- Replies with the first forbidden command or an empty string, and 1 if values can be staged.
local entry, metadata = ARGV[1], KEYS[1]
for _, command in ipairs({
  { 'PUBLISH', ARGV[2], '' },
  { 'EVALSHA', '', 1, entry },
  { 'GET', entry },
  { 'MGET', entry },
  { 'SET', entry, '', 'NX', 'GET' },
  { 'GETRANGE', entry, 0, 0 },
  { 'SETRANGE', entry, 0, '' },
  { 'PEXPIRE', entry, 1 },
  { 'DEL', entry },
  { 'ZMSCORE', metadata, '' },
  { 'ZRANGE', metadata, 0, 0 },
  { 'ZADD', metadata, 0, '' },
  { 'ZREMRANGEBYSCORE', metadata, 0, 0 },
}) do
  if not redis.acl_check_cmd(unpack(command)) then return { command[1], 0 } end
end
-- A server may have been configured without it.
local known, allowed = pcall(redis.acl_check_cmd, 'RENAME', entry, entry)
return { '', known and allowed and 1 or 0 }
