-- Adds and amends records. ARGV: the most to keep, how many are added, then key and record of each; an added one is
-- followed by its time and its share of each total.
local order, records, totals = KEYS[1], KEYS[2], KEYS[3]
local SUMS = {'prompt_tokens', 'reused_tokens', 'generated_tokens', 'saved_seconds'}

local at = 3
for _ = 1, tonumber(ARGV[2]) do
  if redis.call('ZADD', order, 'NX', ARGV[at + 2], ARGV[at]) == 1 then
    redis.call('HSET', records, ARGV[at], ARGV[at + 1])
    redis.call('HINCRBY', totals, 'requests', 1)
    for i, name in ipairs(SUMS) do redis.call('HINCRBYFLOAT', totals, name, ARGV[at + 2 + i]) end
  end
  at = at + 3 + #SUMS
end
for i = at, #ARGV, 2 do
  if redis.call('HEXISTS', records, ARGV[i]) == 1 then redis.call('HSET', records, ARGV[i], ARGV[i + 1]) end
end
for _, key in ipairs(redis.call('ZRANGE', order, 0, -1 - tonumber(ARGV[1]))) do
  redis.call('ZREM', order, key)
  redis.call('HDEL', records, key)
end
