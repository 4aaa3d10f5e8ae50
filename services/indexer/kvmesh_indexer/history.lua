-- One conversation, as one script so that each call is atomic and one round trip.
--
-- KEYS[1]               hash: the whole conversation (docs/conversations.md has its format); never expires
-- KEYS[1]:queue         list of tickets. Only the first may store a turn, which fences off one that was thought dead
-- KEYS[1]:ticket:ID     'live' while its lease lasts, and then for a while how it ended
-- KEYS[1]:grace:ID      set once its lease has run out and been extended unasked
--
-- KEYS[1] has a hash tag, so on Redis Cluster all of these are in its slot.
local conversation, queue = KEYS[1], KEYS[1] .. ':queue'
local VERSION = '1'
-- Longer than a router goes on repeating a call.
local ENDED_MS = 60000
local QUEUE_MS = 3600000

local function ticket_key(id) return conversation .. ':ticket:' .. id end
local function grace_key(id) return conversation .. ':grace:' .. id end
local function close(id, how) redis.call('SET', ticket_key(id), how, 'PX', ENDED_MS) end
local function runs(id) return redis.call('LINDEX', queue, 0) == id end
local function aborted(id) return {redis.call('GET', ticket_key(id)) == 'reset' and 'reset' or 'overtaken'} end

local function lease(id, lease_ms)
  redis.call('SET', ticket_key(id), 'live', 'PX', lease_ms)
  redis.call('DEL', grace_key(id))
  redis.call('PEXPIRE', queue, QUEUE_MS)
end

-- Leases also run out while Redis or the indexer is down, so a silent turn gets one more before it is dropped.
local function drop_silent(lease_ms)
  for _, id in ipairs(redis.call('LRANGE', queue, 0, -1)) do
    if redis.call('EXISTS', ticket_key(id)) == 0 then
      if redis.call('SET', grace_key(id), '', 'NX', 'PX', QUEUE_MS) then
        redis.call('SET', ticket_key(id), 'live', 'PX', lease_ms)
      else
        redis.call('LREM', queue, 0, id)
      end
    end
  end
end

local function contents(whole)
  local system, window, count, mark = unpack(redis.call('HMGET', conversation, 'system', 'window', 'turns', 'mark'))
  local turns = {}
  for number = whole and 0 or tonumber(window or 0), tonumber(count or 0) - 1 do
    turns[#turns + 1] = redis.call('HGET', conversation, number)
  end
  return {system, window or 0, mark or '', turns}
end

local calls = {}

function calls.begin(id, lease_ms)
  if (redis.call('GET', ticket_key(id)) or 'live') ~= 'live' then return aborted(id) end
  if not redis.call('LPOS', queue, id) then redis.call('RPUSH', queue, id) end
  lease(id, lease_ms)
  if redis.call('EXISTS', ticket_key(redis.call('LINDEX', queue, 0))) == 0 then drop_silent(lease_ms) end
  local ahead = redis.call('LPOS', queue, id)
  return {'ok', ahead, ahead == 0 and contents(false)}
end

function calls.renew(id, lease_ms)
  if not runs(id) then return aborted(id) end
  lease(id, lease_ms)
  return {'ok'}
end

function calls.leave(id)
  redis.call('LREM', queue, 0, id)
  close(id, 'left')
  return {'ok'}
end

function calls.store(id, turn, system, window, mark)
  if redis.call('GET', ticket_key(id)) == 'stored' then return {'ok'} end
  if not runs(id) then return aborted(id) end
  local count = tonumber(redis.call('HGET', conversation, 'turns') or 0)
  system = redis.call('HGET', conversation, 'system') or system
  redis.call(
    'HSET', conversation,
    'version', VERSION, 'system', system, 'window', window, 'mark', mark, 'turns', count + 1, count, turn
  )
  redis.call('LPOP', queue)
  close(id, 'stored')
  return {'ok'}
end

function calls.read() return {'ok', contents(true)} end

function calls.reset()
  local tickets = redis.call('LRANGE', queue, 0, -1)
  -- First, since a Redis that is out of memory lets a script go on only if it began by freeing some.
  redis.call('UNLINK', conversation, queue)
  for _, id in ipairs(tickets) do close(id, 'reset') end
  return {'ok'}
end

if redis.call('EXISTS', conversation) == 1 then
  local version = redis.pcall('HGET', conversation, 'version')
  if version ~= VERSION then return {'unreadable', type(version) == 'string' and version or 'unknown'} end
end
return calls[ARGV[1]](unpack(ARGV, 2))
