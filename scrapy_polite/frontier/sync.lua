-- One worker's whole exchange with the shared frontier, as one atomic step.
-- ARGV[1] is the message in JSON, and the rest are each pushed request and its fingerprint.
-- The reply is JSON too, followed by the requests that it names. `call` and `had_room_for` come
-- from the prelude in stores/redis.py.
--
-- Keys, after the prefix:
--   meta            hash   format, born, last id, last sync, the count of requests, whether any
--                          were lost, whether any were set aside, whose fingerprints the set of
--                          seen requests holds, and for each worker its last message that queued one
--   requests        hash   id -> serialized request, until it is done
--   places          hash   id -> "rank key"
--   queue:KEY       zset   id by rank; ids sort in crawl order
--   free            zset   key by its best rank, in turn
--   waiting         zset   key by its next free time
--   given_up        set    the waiting keys that are given up
--   probes          hash   key -> where in its queue to take the next request from
--   delayed         zset   id by the time it is due
--   workers         zset   worker by the end of its lease
--   leased:WORKER   set    ids
--   reply:WORKER    hash   the last reply and its number, so that a repeated message is harmless
--   deaths          hash   id -> how many workers died holding it
--   suspects        list   ids that each worker takes only one of at a time
--   set_aside       hash   id -> serialized request
--   ended           text   when a queue was born that has since been finished and cleared

local FORMAT = 3
local SUSPECT_AT, SET_ASIDE_AT = 2, 3 -- deaths
local MOST_AT_ONCE = 500
-- Among the free keys, a rank and a turn share one 53-bit score.
local TURNS, MOST_RANK = 2 ^ 31, 2 ^ 21 - 1

local message = cjson.decode(ARGV[1])
local P, me = KEYS[1], message.worker

-- A script that is refused halfway leaves its work half done, so all rights are checked first.
local COMMANDS = [[DEL EXISTS GET HDEL HEXISTS HGET HINCRBY HLEN HMGET HSCAN HSET LLEN LPOP LRANGE
  LREM RPUSH SADD SCARD SET SISMEMBER SMEMBERS SREM TYPE UNLINK ZADD ZCARD ZCOUNT ZPOPMIN ZRANGE
  ZRANGEBYSCORE ZREM ZREVRANGE ZSCORE]]
if message.number == 1 and redis.acl_check_cmd then
  local key, missing = P .. 'meta', {}
  for command in string.gmatch(COMMANDS, '%S+') do
    if not redis.acl_check_cmd(command, key, key, key, key) then
      missing[#missing + 1] = '+' .. string.lower(command)
    end
  end
  if missing[1] then
    return redis.error_reply('ERR its ACL must allow ' .. table.concat(missing, ' ') .. ' on ' .. P .. '*')
  end
end

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local meta = call('HMGET', P .. 'meta', 'format', 'born', 'id', 'synced', 'count', 'lost', 'mending',
  'pushed:' .. me, 'has_set_aside', 'fingerprints')
if meta[1] == '1' then -- it kept no count, and knew only scrapy-redis's fingerprints
  meta[10] = 'scrapy-redis'
elseif meta[1] == '2' and meta[6] == 'set_aside' then -- it had one field for both
  meta[6], meta[9] = false, '1'
elseif meta[1] and meta[1] ~= '2' and tonumber(meta[1]) ~= FORMAT then
  return {cjson.encode({format = meta[1]})}
end
-- Redis has fallen back to older data. The worker sends again what it had queued since.
if message.born and meta[2] == message.born and (tonumber(meta[8]) or 0) < message.pushed then
  return {cjson.encode({rolled_back_to = tonumber(meta[8]) or 0})}
end
-- Ids follow the clock, so that none comes twice even if Redis restarts from older data.
local last_id = math.max(tonumber(meta[3]) or 0, clock[1] * 1e6 + clock[2])
local reply = {born = meta[2] or clock[1] .. '.' .. clock[2], leased = {}, dropped = {}, set_aside = {}}
reply.fingerprints = meta[10] or message.fingerprints

-- Every other key can be built again from the requests, so only their loss is final.
local was_emptied = message.born and message.born ~= reply.born
  and message.born ~= call('GET', P .. 'ended')
local has_set_aside = meta[9]
local is_lost = meta[6] or message.is_lost or was_emptied
  or call('HLEN', P .. 'requests') < (tonumber(meta[5]) or call('HLEN', P .. 'places'))

local function respond(json)
  local told, result = cjson.decode(json), {json}
  for _, entry in ipairs(told.leased) do
    result[#result + 1] = call('HGET', P .. 'requests', entry[1]) or ''
  end
  for _, id in ipairs(told.set_aside) do
    result[#result + 1] = call('HGET', P .. 'set_aside', id) or ''
  end
  return result
end

local previous = call('HMGET', P .. 'reply:' .. me, 'number', 'json')
local previous_number = tonumber(previous[1]) or 0
if previous_number >= message.number then
  return respond(previous[2])
end

local function next_number()
  last_id = last_id + 1
  return last_id
end

local function offer(key)
  local head = call('ZRANGE', P .. 'queue:' .. key, 0, 0, 'WITHSCORES')
  if head[1] then
    local rank = math.max(-MOST_RANK, math.min(tonumber(head[2]), MOST_RANK))
    local floor, score = rank * TURNS, tonumber(call('ZSCORE', P .. 'free', key))
    if not score or score >= floor + TURNS then
      call('ZADD', P .. 'free', floor + call('HINCRBY', P .. 'meta', 'turn', 1) % TURNS, key)
    end
  end
end

local function place_of(id)
  local place = call('HGET', P .. 'places', id)
  -- Without its place, a request joins those that wait for no key. The gate still paces it.
  if not place and call('HEXISTS', P .. 'requests', id) == 1 then return '0', '' end
  return string.match(place or '', '^(%S+) (.*)$')
end

local function enqueue(id)
  local rank, key = place_of(id)
  if rank then
    call('ZADD', P .. 'queue:' .. key, rank, id)
    if not call('ZSCORE', P .. 'waiting', key) then offer(key) end
  end
end

local function remove(id)
  for _, name in ipairs({'requests', 'places', 'deaths'}) do call('HDEL', P .. name, id) end
end

local function set_aside(id)
  call('HSET', P .. 'set_aside', id, call('HGET', P .. 'requests', id) or '')
  remove(id)
  has_set_aside = true
end

local function stop_waiting(key)
  call('ZREM', P .. 'waiting', key)
  call('SREM', P .. 'given_up', key)
  offer(key)
end

-- Its worker will not report on the key. If the key is not free after all, the next one will.
local function give_back(id)
  local _, key = place_of(id)
  enqueue(id)
  if key then stop_waiting(key) end
end

local function dismiss(worker)
  call('ZREM', P .. 'workers', worker)
  call('DEL', P .. 'leased:' .. worker, P .. 'reply:' .. worker)
end

local function clear()
  for _, name in ipairs({'free', 'waiting'}) do
    for _, key in ipairs(call('ZRANGE', P .. name, 0, -1)) do call('UNLINK', P .. 'queue:' .. key) end
  end
  for _, worker in ipairs(call('ZRANGE', P .. 'workers', 0, -1)) do
    call('UNLINK', P .. 'leased:' .. worker)
    call('HDEL', P .. 'meta', 'pushed:' .. worker) -- so one that is running queues its requests again
  end
  for name in string.gmatch('requests places free waiting given_up probes delayed deaths suspects', '%S+') do
    call('UNLINK', P .. name)
  end
  call('UNLINK', KEYS[2], KEYS[3])
  reply.cleared, is_lost, has_set_aside = true, false, false
  reply.fingerprints = message.fingerprints
  call('HDEL', P .. 'meta', 'mending')
end

local function live_peers()
  local mine = tonumber(call('ZSCORE', P .. 'workers', me)) or 0
  return call('ZCOUNT', P .. 'workers', now, '+inf') - (mine >= now and 1 or 0)
end

local function join()
  local is_left_over = meta[1] and live_peers() == 0 and call('EXISTS', P .. 'requests', KEYS[2]) == 0
  if message.flush or (is_left_over and not message.persist) then clear() end
  -- A new run probes for itself: it was probably started because the sites are back.
  for _, key in ipairs(call('SMEMBERS', P .. 'given_up')) do stop_waiting(key) end
end

-- Our messages were lost in a restart, or we were taken for dead.
local function return_forgotten_leases()
  local held = {}
  for _, id in ipairs(message.held) do held[id] = true end
  for _, id in ipairs(call('SMEMBERS', P .. 'leased:' .. me)) do
    if not held[id] then
      call('SREM', P .. 'leased:' .. me, id)
      give_back(id)
    end
  end
end

local function is_new(push, request, fingerprint)
  if push.inherited == 'zset' then return call('ZREM', KEYS[2], request) == 1 end
  if push.inherited == 'list' then return call('LREM', KEYS[2], -1, request) == 1 end
  return fingerprint == '' or call('SADD', KEYS[3], fingerprint) == 1
end

local function is_seen(fingerprint)
  return fingerprint ~= '' and call('SISMEMBER', KEYS[3], fingerprint) == 1
end

local function take_pushes(has_room)
  for n, push in ipairs(message.pushes) do
    local request = ARGV[2 * n]
    if not (has_room or push.inherited or request == '' or is_seen(ARGV[2 * n + 1])) then
      reply.no_room = reply.no_room or {}
      reply.no_room[#reply.no_room + 1] = n - 1
    elseif not is_new(push, request, ARGV[2 * n + 1]) then
      reply.dropped[#reply.dropped + 1] = n - 1
    elseif request ~= '' then
      local id = string.format('%016.0f', message.lifo and 2 ^ 53 - next_number() or next_number())
      call('HSET', P .. 'requests', id, request)
      call('HSET', P .. 'places', id, push.rank .. ' ' .. push.key)
      call('HSET', P .. 'meta', 'pushed:' .. me, message.number)
      if push.unreadable then
        set_aside(id)
      elseif push.delay then
        call('ZADD', P .. 'delayed', now + push.delay, id)
      else
        enqueue(id)
      end
    end
  end
end

local function end_leases()
  -- A request whose links found no room is not done. The worker knows which those can be.
  for _, id in ipairs(reply.no_room and {} or message.done) do
    if call('SREM', P .. 'leased:' .. me, id) == 1 then remove(id) end
  end
  for _, id in ipairs(message.unreadable) do
    if call('SREM', P .. 'leased:' .. me, id) == 1 then set_aside(id) end
  end
  for _, id in ipairs(message.returned) do
    if call('SREM', P .. 'leased:' .. me, id) == 1 then give_back(id) end
  end
end

local function take_reports()
  for key, report in pairs(message.reports) do
    if report.probe then
      call('HSET', P .. 'probes', key, report.probe)
    else
      call('HDEL', P .. 'probes', key)
    end
    call('ZREM', P .. 'free', key)
    call('ZADD', P .. 'waiting', now + report.free_in, key)
    call(report.given_up and 'SADD' or 'SREM', P .. 'given_up', key)
  end
end

local function bury_dead_workers()
  -- If no one got through for a while then Redis was away, and silence is no sign of death.
  local was_away = now - (tonumber(meta[4]) or now) > message.lease / 2
  local silent_by = was_away and now + message.lease or now
  for _, worker in ipairs(call('ZRANGEBYSCORE', P .. 'workers', '-inf', silent_by)) do
    if was_away then
      call('ZADD', P .. 'workers', silent_by, worker)
    else
      for _, id in ipairs(call('SMEMBERS', P .. 'leased:' .. worker)) do
        local deaths = call('HINCRBY', P .. 'deaths', id, 1)
        reply.reclaimed = (reply.reclaimed or 0) + 1
        if deaths >= SET_ASIDE_AT then
          set_aside(id)
          reply.set_aside[#reply.set_aside + 1] = id
        elseif deaths >= SUSPECT_AT then
          call('RPUSH', P .. 'suspects', id)
        else
          give_back(id)
        end
      end
      dismiss(worker)
      call('HSET', P .. 'meta', 'buried', 1)
    end
  end
end

local function release_what_is_due()
  for _, id in ipairs(call('ZRANGEBYSCORE', P .. 'delayed', '-inf', now, 'LIMIT', 0, MOST_AT_ONCE)) do
    call('ZREM', P .. 'delayed', id)
    enqueue(id)
    reply.found_due = true
  end
  for _, key in ipairs(call('ZRANGEBYSCORE', P .. 'waiting', '-inf', now, 'LIMIT', 0, MOST_AT_ONCE)) do
    stop_waiting(key)
    reply.found_due = true
  end
end

-- Whether some requests are in no queue, as happens when Redis evicts one of our keys.
local function has_strays()
  local waiting = call('ZCARD', P .. 'waiting')
  local is_cheap = waiting <= MOST_AT_ONCE or waiting <= call('SCARD', P .. 'given_up')
  if not is_cheap or call('EXISTS', P .. 'free') == 1 then return false end
  local placed = call('ZCARD', P .. 'delayed') + call('LLEN', P .. 'suspects')
  for _, key in ipairs(call('ZRANGE', P .. 'waiting', 0, -1)) do
    placed = placed + call('ZCARD', P .. 'queue:' .. key)
  end
  for _, worker in ipairs(call('ZRANGE', P .. 'workers', 0, -1)) do
    placed = placed + call('SCARD', P .. 'leased:' .. worker)
  end
  return placed < call('HLEN', P .. 'requests')
end

-- Goes through the requests a few at a time. Queueing one that is in its queue changes nothing.
local function mend(cursor)
  local is_out = {}
  for _, id in ipairs(call('LRANGE', P .. 'suspects', 0, -1)) do is_out[id] = true end
  for _, worker in ipairs(call('ZRANGE', P .. 'workers', 0, -1)) do
    for _, id in ipairs(call('SMEMBERS', P .. 'leased:' .. worker)) do is_out[id] = true end
  end
  local found = call('HSCAN', P .. 'requests', cursor, 'COUNT', MOST_AT_ONCE)
  for n = 1, #found[2], 2 do
    local id = found[2][n]
    if not (is_out[id] or call('ZSCORE', P .. 'delayed', id)) then enqueue(id) end
  end
  if found[1] == '0' then
    call('HDEL', P .. 'meta', 'mending')
  else
    call('HSET', P .. 'meta', 'mending', found[1])
  end
  reply.is_mending = true
end

local function lease(id, key, is_suspect)
  if call('HEXISTS', P .. 'requests', id) == 0 then return remove(id) end
  call('SADD', P .. 'leased:' .. me, id)
  reply.leased[#reply.leased + 1] = {id, key, is_suspect}
end

local function take_from(key)
  local queue, index = P .. 'queue:' .. key, 0
  local position = tonumber(call('HGET', P .. 'probes', key))
  if position then
    -- Retries have a lower priority, so the best rank stands for the fewest tries.
    local rank = call('ZRANGE', queue, 0, 0, 'WITHSCORES')[2]
    index = math.floor(position * call('ZCOUNT', queue, rank, rank))
    call('HDEL', P .. 'probes', key)
  end
  local id = call('ZRANGE', queue, index, index)[1]
  call('ZREM', queue, id)
  return id
end

local function hand_out()
  local suspect = message.takes_suspect and message.want > 0 and call('LPOP', P .. 'suspects')
  if suspect then lease(suspect, select(2, place_of(suspect)) or '', true) end
  for _ = 1, MOST_AT_ONCE do
    local key = #reply.leased < message.want and call('ZPOPMIN', P .. 'free')[1]
    if not key then break end
    local leases = #reply.leased
    if call('EXISTS', P .. 'queue:' .. key) == 1 then lease(take_from(key), key, false) end
    if key == '' or #reply.leased == leases then
      offer(key)
    else
      -- The key is ours until we report when it is next free, or fall silent.
      call('ZADD', P .. 'waiting', now + message.lease, key)
    end
  end
end

local function leave()
  message.held = {}
  return_forgotten_leases()
  if not message.persist and live_peers() == 0 then
    -- A worker that was taken for dead may wake up, and must not take this for a loss.
    local is_whole = not (is_lost or has_set_aside)
    if is_whole and call('HEXISTS', P .. 'meta', 'buried') > call('EXISTS', P .. 'requests') then
      call('SET', P .. 'ended', reply.born, 'EX', 86400)
    end
    clear()
    call('DEL', P .. 'meta', P .. 'workers')
  end
  dismiss(me)
  call('HDEL', P .. 'meta', 'pushed:' .. me)
end

local function describe()
  reply.total = call('HLEN', P .. 'requests')
  reply.free = call('ZCARD', P .. 'free')
  reply.peers = live_peers()
  reply.pending = reply.total
  -- Worth its cost only if the crawl might be over.
  if reply.free == 0 and call('EXISTS', P .. 'leased:' .. me, P .. 'delayed') == 0 then
    for _, key in ipairs(call('SMEMBERS', P .. 'given_up')) do
      reply.pending = reply.pending - call('ZCARD', P .. 'queue:' .. key)
    end
  end
  for _, name in ipairs({'waiting', 'delayed'}) do
    local due = tonumber(call('ZRANGE', P .. name, 0, 0, 'WITHSCORES')[2])
    if due then reply.next_in = math.min(reply.next_in or math.huge, due - now) end
  end
  local inherited = call('TYPE', KEYS[2]).ok
  if inherited ~= 'none' then reply.inherited = inherited end
  if message.survey then
    local held = call('ZCOUNT', P .. 'waiting', now + message.lease + 1, '+inf')
    local first = math.floor(message.survey * math.max(held - 63, 0))
    reply.held_keys = held > 0 and call('ZREVRANGE', P .. 'waiting', first, math.min(first + 63, held - 1)) or nil
  end
end

local has_room = had_room_for('ZADD', P .. 'workers', now + message.lease, me)
if message.number == 1 then
  join()
elseif previous_number ~= message.number - 1 then
  return_forgotten_leases()
end
take_pushes(has_room)
end_leases()
take_reports()
bury_dead_workers()
call('HSET', P .. 'meta', 'format', FORMAT, 'born', reply.born, 'id', last_id, 'synced', now,
  'count', call('HLEN', P .. 'requests'), 'fingerprints', reply.fingerprints)
reply.is_lost, reply.has_set_aside = is_lost and true or nil, has_set_aside and true or nil
if is_lost then
  call('HSET', P .. 'meta', 'lost', 1)
elseif meta[1] == '2' or reply.cleared then
  call('HDEL', P .. 'meta', 'lost')
end
-- The hash of those requests cannot tell us this, since it outlasts the crawl that filled it.
if has_set_aside then
  call('HSET', P .. 'meta', 'has_set_aside', 1)
elseif reply.cleared then
  call('HDEL', P .. 'meta', 'has_set_aside')
end
if message.leaves then
  leave()
  return respond(cjson.encode(reply))
end
release_what_is_due()
if meta[7] or (message.survey and has_strays()) then mend(meta[7] or '0') end
hand_out()
describe()
local json = cjson.encode(reply)
call('HSET', P .. 'reply:' .. me, 'number', message.number, 'json', json)
return respond(json)
