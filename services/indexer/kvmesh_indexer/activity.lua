-- The conversations that were used lately. Like the index it is a hint, and expires.
--
-- KEYS[1]        set of worker ids
-- KEYS[1]:ID     sorted set: the conversations whose last turn that worker served, by its time in milliseconds
--
-- ARGV: how long a conversation counts; optionally one that has changed, and its worker or '' if it is gone.
local workers, keep_ms, conversation, worker = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

if conversation and worker ~= '' then
  redis.call('SADD', workers, worker)
  redis.call('ZADD', workers .. ':' .. worker, now, conversation)
  redis.call('PEXPIRE', workers, keep_ms)
  redis.call('PEXPIRE', workers .. ':' .. worker, keep_ms)
end

local counts = {}
for _, id in ipairs(redis.call('SMEMBERS', workers)) do
  local key = workers .. ':' .. id
  if conversation and id ~= worker then redis.call('ZREM', key, conversation) end
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now - keep_ms)
  local count = redis.call('ZCARD', key)
  if count == 0 then redis.call('SREM', workers, id) else counts[#counts + 1] = {id, count} end
end
return counts
