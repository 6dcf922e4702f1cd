-- The Redis store. ARGV is an operation's name and its arguments as JSON.
--
--   format         the format's version
--   clock          when the store was last used
--   job:ID         a hash: state, token, at, lane, entry, body
--   damaged:ID     what was found in place of that hash
--   steps:ID       a hash of the job's finished steps
--   inbox:ID       the messages that it has not taken, by number: number, topic and data, a line each
--   sent:ID        the ids of all the messages that it was ever sent
--   events:ID      a stream of its latest events, by number: run, base and data
--   schedules      a hash of the time up to which each schedule has fired
--   state:STATE    ids by `at`, so the running ones are in the order that their leases end
--   later          the ids of jobs in a lane that are not yet due, by `at`
--   lane:LANE      a stream of the ids that are due, which one consumer group deals out
--   lanes          the lanes whose streams are not empty
--   sizes          a hash of how many jobs each lane has, due or not

local P, GROUP = 'seawall:jobs:', 'workers'
local call = redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local TICK, SILENCE = 0.5, 2 -- how often the time is noted, and the gap that counts as TICK / 2
local KEPT_EVENTS = 1000 -- as in store.py
local STATES = {queued = true, running = true, parked = true, waiting = true, succeeded = true, dead = true, cancelled = true}
local IN_LANE = {queued = true, parked = true, waiting = true}

-- A write that changes nothing. A replica refuses it, and a server that is full does not.
local function insist_on_primary()
  call('DEL', P .. 'nothing')
end

local function unlist(id)
  for state in pairs(STATES) do
    call('ZREM', P .. 'state:' .. state, id)
  end
  call('ZREM', P .. 'later', id)
end

-- A job's state, token, at, lane and entry, or nothing. One whose record makes no sense becomes dead.
local function load(id)
  local key = P .. 'job:' .. id
  local job = redis.pcall('HMGET', key, 'state', 'token', 'at', 'lane', 'entry')
  local at = tonumber(job[3] or '')
  if STATES[job[1] or ''] and job[2] and at and math.abs(at) < 1e300 and job[4] and job[5] then
    return job[1], job[2], at, job[4], job[5]
  elseif call('EXISTS', key) == 0 then
    return nil
  elseif call('TYPE', key).ok ~= 'hash' then
    call('RENAME', key, P .. 'damaged:' .. id)
  end
  unlist(id)
  call('HSET', key, 'state', 'dead', 'token', '0', 'at', now, 'lane', '', 'entry', '')
  call('ZADD', P .. 'state:dead', now, id)
  return 'dead', '0', now, '', ''
end

-- Rows on their way out. It is full once `room` is spent.
local function page(room)
  return {heads = {}, bodies = {}, room = room}
end

local function add(rows, id, state, token, at)
  local body = call('HGET', P .. 'job:' .. id, 'body') or ''
  rows.heads[#rows.heads + 1] = string.format(
    '[%s,"%s",%s,%.6f,%d]', cjson.encode(id), state, cjson.encode(token), at, #body)
  rows.bodies[#rows.bodies + 1], rows.room = body, rows.room - #body
end

local function packed(rows)
  return {'[' .. table.concat(rows.heads, ',') .. ']', table.concat(rows.bodies)}
end

local function shift(index, by)
  for _, id in ipairs(call('ZRANGE', P .. index, 0, -1)) do
    local state, _, at = load(id)
    if state and state ~= 'dead' and state ~= 'waiting' then -- a wait ends at a time of day
      call('HSET', P .. 'job:' .. id, 'at', at + by)
      call('ZADD', P .. 'state:' .. state, at + by, id)
      call('ZADD', P .. index, at + by, id)
    end
  end
end

-- Move the jobs along if the time has jumped. Says whether it is time to note the time.
local function keep_time()
  local gap = now - (tonumber(call('GET', P .. 'clock') or '') or now - TICK * 2)
  if math.abs(gap) >= SILENCE then
    if gap < 0 or call('EXISTS', P .. 'state:running') == 1 then
      insist_on_primary() -- after one write, a server that is full lets the script finish
      call('SET', P .. 'clock', now)
      shift('state:running', gap - TICK / 2)
    end
    if gap < 0 then
      shift('later', gap - TICK / 2)
    end
  end
  return gap >= TICK and call('EXISTS', P .. 'state:running') == 1
end

local function offer(id, lane)
  local stream = P .. 'lane:' .. lane
  if call('SADD', P .. 'lanes', lane) == 1 then
    redis.pcall('XGROUP', 'CREATE', stream, GROUP, '0', 'MKSTREAM')
  end
  call('HSET', P .. 'job:' .. id, 'entry', call('XADD', stream, '*', 'id', id))
end

local function withdraw(lane, entry)
  local stream = P .. 'lane:' .. lane
  redis.pcall('XDEL', stream, entry)
  if call('XLEN', stream) == 0 then
    call('DEL', stream)
    call('SREM', P .. 'lanes', lane)
  end
end

local function has_mail(id, seen)
  return redis.pcall('ZCOUNT', P .. 'inbox:' .. id, '(' .. seen, '+inf') ~= 0
end

-- Make a waiting job due, if it has a message after that number.
local function wake(id, seen)
  local state, _, at, lane, entry = load(id)
  if state == 'waiting' and has_mail(id, seen) then
    at = math.min(at, now)
    unlist(id)
    call('HSET', P .. 'job:' .. id, 'state', 'queued', 'at', at)
    call('ZADD', P .. 'state:queued', at, id)
    if entry == '' then
      offer(id, lane)
    end
  end
end

local function send(id, message_id, topic, data)
  local state, sent = load(id), P .. 'sent:' .. id
  if call('SISMEMBER', sent, message_id) == 1 then
    return 'repeated'
  elseif not state or state == 'succeeded' then
    return state and 'too late' or 'no job'
  end
  local number = call('SCARD', sent) + 1
  call('ZADD', P .. 'inbox:' .. id, number, number .. '\n' .. topic .. '\n' .. data)
  call('SADD', sent, message_id)
  wake(id, 0)
  return 'stored'
end

local function handle_mail(id, seen, taken, sends)
  for _, number in ipairs(taken) do
    redis.pcall('ZREMRANGEBYSCORE', P .. 'inbox:' .. id, number, number)
  end
  for _, each in ipairs(sends) do
    pcall(send, unpack(each)) -- a damaged inbox holds up no other job's write
  end
  wake(id, seen)
end

local function number_of(entry)
  return entry and tonumber(string.match(entry[1], '^%d+')) or 0
end

local function last_event(id)
  return redis.pcall('XREVRANGE', P .. 'events:' .. id, '+', '-', 'COUNT', 1)[1]
end

-- An event's number is its number in its run, plus the last number from before that run.
local function log(id, run, first, items)
  local last = last_event(id)
  local base = last and last[2][2] == run and tonumber(last[2][4]) or number_of(last)
  for place, data in ipairs(items) do -- the stream refuses a number that it has had
    local number = string.format('%d-0', base + first + place - 1)
    redis.pcall('XADD', P .. 'events:' .. id, 'MAXLEN', KEPT_EVENTS, number, 'run', run, 'base', base, 'data', data)
  end
end

local function resize(lane, change)
  local size = lane ~= '' and redis.pcall('HINCRBY', P .. 'sizes', lane, change)
  if type(size) == 'number' and size <= 0 then
    call('HDEL', P .. 'sizes', lane)
  end
end

-- An `old_token` of false takes the job whoever holds it.
local function write(id, old_token, token, state, delay, lane, body, steps, mail, events)
  local key, at = P .. 'job:' .. id, now + delay
  local was, held, _, old_lane, entry = load(id)
  if old_token and (held or '') ~= old_token and held ~= token then
    return false
  end
  if mail and mail ~= cjson.null and mail[4] and has_mail(id, mail[1]) and call('TYPE', P .. 'inbox:' .. id).ok == 'zset' then
    return false
  end
  if was then
    call('ZREM', P .. 'state:' .. was, id)
    if entry ~= '' then
      withdraw(old_lane, entry)
    elseif old_lane ~= '' then
      call('ZREM', P .. 'later', id)
    end
    resize(old_lane, -1)
  end
  resize(lane, 1)
  if steps == cjson.null then
    call('DEL', P .. 'steps:' .. id)
  else
    for step, data in pairs(steps) do
      redis.pcall('HSET', P .. 'steps:' .. id, step, data) -- a damaged key fails its own job alone
    end
  end
  if state == '' then
    return call('DEL', key, P .. 'damaged:' .. id, P .. 'inbox:' .. id, P .. 'sent:' .. id, P .. 'events:' .. id)
  end
  call('HSET', key, 'state', state, 'token', token, 'at', at, 'lane', lane, 'entry', '')
  call('ZADD', P .. 'state:' .. state, at, id)
  if body ~= '' then
    call('HSET', key, 'body', body)
  end
  if lane ~= '' and delay > 0 then
    call('ZADD', P .. 'later', at, id)
  elseif lane ~= '' then
    offer(id, lane)
  end
  if events and events ~= cjson.null then
    log(id, unpack(events))
  end
  if mail and mail ~= cjson.null then
    handle_mail(id, unpack(mail))
  end
  return true
end

-- Lease the job that an entry names, unless the entry has outlived it.
local function take(rows, lane, entry, token, lease)
  local id = entry[2][2]
  local state = load(id)
  withdraw(lane, entry[1])
  if IN_LANE[state or ''] then
    write(id, false, token, 'running', lease, '', '', {})
    add(rows, id, 'running', token, now + lease)
  elseif not state then
    unlist(id)
  end
end

-- A due entry at random: the first queued one in a few draws, or else the last drawn.
local function draw(lanes)
  local due, drawn = {}, {}
  for _, lane in ipairs(lanes) do
    for _, entry in ipairs(call('XRANGE', P .. 'lane:' .. lane, '-', '+', 'COUNT', 4096)) do
      due[#due + 1] = {lane, entry}
    end
  end
  math.randomseed(clock[2]) -- before Redis 7, every run of a script has the same seed
  for _ = 1, math.min(#due, 256) do
    drawn = table.remove(due, math.random(#due))
    if load(drawn[2][2][2]) == 'queued' then
      break
    end
  end
  return unpack(drawn)
end

local function claim(rows, lanes, limit, token, lease, is_probe)
  if is_probe then
    local lane, entry = draw(lanes)
    return lane and rows.room > 0 and take(rows, lane, entry, token, lease)
  end
  limit = limit + #rows.heads
  for _, lane in ipairs(lanes) do
    local stream = P .. 'lane:' .. lane
    while #rows.heads < limit and rows.room > 0 and call('SISMEMBER', P .. 'lanes', lane) == 1 do
      -- The lease takes over from the entry in this same step, so nothing is left to acknowledge.
      local read = redis.pcall('XREADGROUP', 'GROUP', GROUP, GROUP, 'COUNT', 1, 'NOACK', 'STREAMS', stream, '>')
      -- A script that failed part way may have left entries that the group counts as dealt.
      local entry = read and read[1] and read[1][2][1] or call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
      if entry then
        take(rows, lane, entry, token, lease)
      else
        withdraw(lane, '0-1')
      end
    end
  end
end

local operations = {}

function operations.open(format)
  local found = call('GET', P .. 'format')
  if found and (tonumber(found) or format) < format then -- each format has only added to the one before
    insist_on_primary() -- so that a server that is full can still be opened and pruned
    found = nil
  end
  return found or call('SET', P .. 'format', format) and format
end

function operations.send(message)
  return send(unpack(message))
end

function operations.messages(seen)
  local found = {}
  for id, last in pairs(seen) do
    for _, each in ipairs(redis.pcall('ZRANGEBYSCORE', P .. 'inbox:' .. id, '(' .. last, '+inf')) do
      local _, stop, number, topic = string.find(each, '^(%d+)\n([^\n]*)\n')
      if stop then
        found[#found + 1] = {id, tonumber(number), topic, string.sub(each, stop + 1)}
      end
    end
  end
  return found
end

function operations.events(id, first, limit)
  local state, token = load(id)
  local rows = {}
  for place, entry in ipairs(redis.pcall('XRANGE', P .. 'events:' .. id, first, '+', 'COUNT', limit)) do
    rows[place] = {number_of(entry), entry[2][6] or ''}
  end
  return state and {state, token, number_of(last_event(id)), rows} or {}
end

local function fired(schedule)
  return tonumber(call('HGET', P .. 'schedules', schedule) or '')
end

function operations.fired(schedule)
  return {string.format('%.6f', now), fired(schedule)}
end

function operations.fire(schedule, last, until_, writes)
  if (fired(schedule) or cjson.null) ~= last then
    return 0
  end
  call('HSET', P .. 'schedules', schedule, until_)
  for _, each in ipairs(writes) do
    write(unpack(each))
  end
  return 1
end

function operations.exchange(writes, claims, room)
  local refused, rows, is_time = {}, page(room), keep_time()
  for _, id in ipairs(call('ZRANGEBYSCORE', P .. 'later', '-inf', now, 'LIMIT', 0, 1000)) do
    call('ZREM', P .. 'later', id)
    local state, _, _, lane = load(id)
    if IN_LANE[state or ''] then
      offer(id, lane)
    elseif not state then
      unlist(id)
    end
  end
  for _, each in ipairs(writes) do
    if not write(unpack(each)) then
      refused[#refused + 1] = each[1]
    end
  end
  for _, each in ipairs(claims) do
    claim(rows, unpack(each))
  end
  if is_time or #writes + #claims > 0 then
    insist_on_primary()
    call('SET', P .. 'clock', now)
  end
  return {refused, packed(rows), call('SMEMBERS', P .. 'lanes')}
end

function operations.claim_from(wanted, room)
  local rows = page(room)
  claim(rows, {ARGV[3]}, unpack(wanted, 2))
  return packed(rows)
end

function operations.read(ids, room)
  local rows, count = page(room), 0
  while count < #ids and rows.room > 0 do
    count = count + 1
    local state, token, at = load(ids[count])
    if state then
      add(rows, ids[count], state, token, at)
    end
  end
  return {packed(rows), count}
end

function operations.times(state, limit, age)
  local index, last, found = P .. 'state:' .. state, '+inf', {}
  if age ~= cjson.null then
    keep_time()
    last = now - age
  end
  for _, id in ipairs(call('ZREVRANGEBYSCORE', index, last, '-inf', 'LIMIT', 0, limit)) do
    local is, _, at = load(id)
    if is == state then
      found[#found + 1] = id
      found[#found + 1] = string.format('%.6f', at)
    else
      call('ZREM', index, id)
    end
  end
  return found
end

function operations.steps(id)
  local flat, steps = redis.pcall('HGETALL', P .. 'steps:' .. id), {}
  for place = 1, #flat, 2 do
    steps[flat[place]] = flat[place + 1]
  end
  return flat.err and 'null' or cjson.encode(steps)
end

function operations.sizes()
  return call('HGETALL', P .. 'sizes')
end

function operations.counts(states)
  for place, state in ipairs(states) do
    states[place] = call('ZCARD', P .. 'state:' .. state)
  end
  return states
end

local reply = operations[ARGV[1]](unpack(cjson.decode(ARGV[2])))
insist_on_primary() -- one that only reads must also learn of a failover, or it may read the past for good
return reply
