-- Moves a lease's deadline on.
-- ARGV: the token; the new deadline; the lease's length in ms.
-- Replies 1 if renewed, 0 if the lease is no longer ours.
if field(TOKEN) ~= ARGV[1] then return 0 end
patch(DEADLINE, ARGV[2], ARGV[3])
return 1
