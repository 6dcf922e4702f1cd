-- One member's exchange with its fleet: it reports on each endpoint, limit group and active tenant,
-- and learns what others know. It repeats `limits/ledger.py`, and a test holds the two equal.
-- Every key expires within minutes, so nothing here outlives the fleet.
local me, reports = ARGV[1], cjson.decode(ARGV[2])
local clock = redis.call('TIME')
local second, now = tonumber(clock[1]), clock[1] + clock[2] / 1e6
local ALIVE, AWAY, KEEPS_TURN, WINDOW = 10, 3, 0.5, 61
local TOKENS = {'tokens', 'input', 'output'} -- in the order of a report's limits and sizes

-- A pause or an open circuit. One that holds everyone outranks one tenant's, and that one request's.
-- Otherwise the longer of two stands, and a wait of zero withdraws it.
local function rank(item)
  return type(item.suspect) == 'number' and 0 or type(item.tenant) == 'string' and 1 or 2
end

local function news(key, told)
  if told ~= cjson.null then
    local lasts = math.ceil(told.wait * 1000)
    local old = redis.call('GET', key)
    local lead = old and rank(told) - rank(cjson.decode(old)) or 1
    if lasts == 0 then
      redis.call('DEL', key)
    elseif lead > 0 or (lead == 0 and lasts > redis.call('PTTL', key)) then
      redis.call('SET', key, cjson.encode(told), 'PX', lasts)
    end
  end
  local known = redis.call('GET', key)
  if not known then return cjson.null end
  known = cjson.decode(known)
  known.wait = redis.call('PTTL', key) / 1000
  return known
end

-- How many calls of that cost fit in the last minute, and if none do, when the oldest expire.
local function room(key, limit, cost)
  if limit == cjson.null then return math.huge, 0 end
  local used, oldest, fields = 0, second, redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    local at = tonumber(fields[i])
    if math.abs(second - at) > WINDOW then -- the clock may have been set back
      redis.call('HDEL', key, fields[i])
    else
      used, oldest = used + fields[i + 1], math.min(oldest, at)
    end
  end
  local fit = math.floor((limit - used) / math.max(math.min(cost, limit), 1))
  return fit, fit < 1 and oldest + WINDOW + 1 - now or 0
end

local function spend(key, at, amount)
  if amount ~= 0 and at > second - WINDOW - 1 then
    redis.call('HINCRBYFLOAT', key, at, amount)
    redis.call('EXPIRE', key, 2 * WINDOW)
  end
end

local function permits(key, ask)
  for _, correction in ipairs(ask.corrections) do
    spend(key .. 'requests', correction[1], correction[2])
    for i, unit in ipairs(TOKENS) do
      if ask.token_limits[i] ~= cjson.null then spend(key .. unit, correction[1], correction[i + 2]) end
    end
  end
  local mine = {at = now, open = ask.open}
  local open, members, first, fields = ask.open, 1, math.huge, redis.call('HGETALL', key .. 'members')
  local remembers_me, heard_at = false, 0
  for i = 1, #fields, 2 do
    local member = cjson.decode(fields[i + 1])
    if math.abs(now - member.at) > ALIVE then
      redis.call('HDEL', key .. 'members', fields[i])
    elseif fields[i] == me then
      remembers_me, heard_at = true, math.max(heard_at, member.at)
      mine.turn = ask.count > 0 and member.turn or nil
    else
      open, members, heard_at = open + member.open, members + 1, math.max(heard_at, member.at)
      if member.turn and member.at > now - KEEPS_TURN then first = math.min(first, member.turn) end
    end
  end
  -- A store that was away, or came back empty, must hear of everyone's open calls before it grants.
  if ask.is_member and (not remembers_me or heard_at < now - AWAY) then
    redis.call('SET', key .. 'roll-call', 1, 'EX', 1)
  end
  local granted, wait = 0, 0
  if ask.count > 0 and redis.call('EXISTS', key .. 'roll-call') == 0 then
    -- Members take turns, and priority is a head start, so that none starves.
    mine.turn = mine.turn or now - ask.priority / 20
    local requests, request_wait = room(key .. 'requests', ask.requests_per_minute, 1)
    local tokens, token_wait = math.huge, 0
    for i, unit in ipairs(TOKENS) do
      local fit, until_free = room(key .. unit, ask.token_limits[i], ask.tokens[i])
      tokens, token_wait = math.min(tokens, fit), math.max(token_wait, until_free)
    end
    local slots = ask.max_concurrency == cjson.null and math.huge or ask.max_concurrency - open
    local has_turn = mine.turn <= first or ask.group ~= cjson.null -- its group has had the turn
    if has_turn then granted = math.max(0, math.min(ask.count, slots, requests, tokens)) end
    if granted > 0 then
      mine.turn, mine.open = nil, ask.open + granted
      spend(key .. 'requests', second, granted)
      for i, unit in ipairs(TOKENS) do
        if ask.token_limits[i] ~= cjson.null then spend(key .. unit, second, granted * ask.tokens[i]) end
      end
    else
      wait = math.max(request_wait, token_wait, 0.5)
    end
  end
  redis.call('HSET', key .. 'members', me, cjson.encode(mine))
  redis.call('EXPIRE', key .. 'members', 2 * ALIVE)
  return {granted, second, wait}, members
end

local answers, granted = {}, {}
for i, report in ipairs(reports) do
  local key = 'seawall:fleet:1:' .. report.key .. ':'
  local answer = {pause = news(key .. 'pause', report.pause), open = news(key .. 'open', report.open)}
  local ask = report.ask
  if ask ~= cjson.null then
    -- Or two members could each hold one of the two permits that a call needs.
    if ask.group ~= cjson.null then ask.count = math.min(ask.count, granted[ask.group] or 0) end
    answer.grant, answer.members = permits(key, ask)
    granted[report.key] = answer.grant[1]
  end
  answers[i] = cjson.encode(answer)
end
-- A write that changes nothing: a member that only listens must also learn of a failover.
redis.call('DEL', 'seawall:fleet:nothing')
return answers
