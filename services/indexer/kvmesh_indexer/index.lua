-- The whole index, as one script so that each call is atomic and one round trip.
--
-- KEYS[1]              hash: worker id -> its serialized Member
-- KEYS[1]:lease:ID     the epoch that holds the lease; expires with it
-- KEYS[1]:1|2|3:ID     sets of chunk names: stored, resident, computing; expire with the lease
--
-- KEYS[1] has a hash tag, so on Redis Cluster all of these are in its slot.
local members = KEYS[1]
local NAME = 16

local function lease_key(id) return members .. ':lease:' .. id end
local function set_key(tier, id) return members .. ':' .. tier .. ':' .. id end

local function forget(id)
  redis.call('UNLINK', lease_key(id), set_key('1', id), set_key('2', id), set_key('3', id))
  redis.call('HDEL', members, id)
end

-- A set holds whole prefixes, so the longest one is found by bisection.
local function leading(key, names)
  local function holds(count)
    return redis.call('SISMEMBER', key, string.sub(names, (count - 1) * NAME + 1, count * NAME)) == 1
  end
  local low, high = 1, #names / NAME
  if high == 0 or not holds(1) then return 0 end
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if holds(middle) then low = middle else high = middle - 1 end
  end
  return low
end

-- For each live worker: its Member, then the leading chunks that it holds in each tier.
local function lookup(names)
  local rows, all = {}, redis.call('HGETALL', members)
  for i = 1, #all, 2 do
    local id = all[i]
    if redis.call('EXISTS', lease_key(id)) == 1 then
      rows[#rows + 1] = {
        all[i + 1],
        leading(set_key('1', id), names), leading(set_key('2', id), names), leading(set_key('3', id), names),
      }
    else
      forget(id)
    end
  end
  return rows
end

local function edit(command, key, names)
  local batch = {}
  for at = 1, #names, NAME do
    batch[#batch + 1] = string.sub(names, at, at + NAME - 1)
    -- Lua's stack bounds what unpack can take.
    if #batch == 1000 or at + NAME > #names then
      redis.call(command, key, unpack(batch))
      batch = {}
    end
  end
end

local function publish(id, epoch, member, lease_ms, reset, names)
  local holder = redis.call('GET', lease_key(id))
  if holder and tonumber(holder) > tonumber(epoch) then return false end
  if holder ~= epoch or reset == '1' then forget(id) end
  redis.call('SET', lease_key(id), epoch, 'PX', lease_ms)
  redis.call('HSET', members, id, member)
  local counts = {}
  for tier = 1, 3 do
    local key = set_key(tier, id)
    edit('SADD', key, ARGV[6 + 2 * tier])
    edit('SREM', key, ARGV[7 + 2 * tier])
    redis.call('PEXPIRE', key, lease_ms)
    counts[tier] = redis.call('SCARD', key)
  end
  return {counts, lookup(names)}
end

if ARGV[1] == 'lookup' then
  return lookup(ARGV[2])
elseif ARGV[1] == 'publish' then
  return publish(unpack(ARGV, 2, 7))
elseif redis.call('GET', lease_key(ARGV[2])) == ARGV[3] then
  forget(ARGV[2])
end
