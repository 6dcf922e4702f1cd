-- Spending for a fleet. ARGV is an operation and its arguments as JSON.
--   store          a hash of the name that it took when it was empty, and its corrections and refunds
--   days           the set of days that have spending
--   day:DAY        a hash of sums, by [tenant, model, name of the sum]
--   total:TENANT   a hash of costs, by day and by month
--   credit:TENANT  a hash of [day, usd, at, forfeit], by member
--   holders        the set of tenants that have a hash of credit
--   report:MEMBER  the number of its last report

local PREFIX = 'seawall:spending:'
local given, terms = unpack(cjson.decode(ARGV[2]))
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

-- cjson keeps only 14 digits of a number.
local function exact(number) return string.format('%.17g', number) end

local function each_credit(tenant, visit)
  local found = redis.call('HGETALL', PREFIX .. 'credit:' .. tenant)
  for i = 1, #found, 2 do
    local day, usd, at, forfeit = unpack(cjson.decode(found[i + 1]))
    local is_live = math.abs(now - at) < terms.silence
    visit(found[i], day, tonumber(is_live and usd or forfeit or usd), is_live)
  end
end

local function drop_credit(tenant, member)
  local key = PREFIX .. 'credit:' .. tenant
  if redis.call('HDEL', key, member) == 1 and redis.call('EXISTS', key) == 0 then
    redis.call('SREM', PREFIX .. 'holders', tenant)
  end
end

local function sum_of(day, tenant, model, name)
  local field = cjson.encode({tenant, model, name})
  return tonumber(redis.call('HGET', PREFIX .. 'day:' .. day, field) or 0)
end

local function add(row)
  redis.call('SADD', PREFIX .. 'days', row.day)
  for _, name in ipairs(terms.sums) do
    local field = cjson.encode({row.tenant, row.model, name})
    redis.call('HINCRBYFLOAT', PREFIX .. 'day:' .. row.day, field, exact(row[name] or 0))
  end
  for _, period in ipairs({row.day, row.day:sub(1, 7)}) do
    redis.call('HINCRBYFLOAT', PREFIX .. 'total:' .. row.tenant, period, exact(row.cost))
  end
end

local function answer(request, store, corrections)
  local tenant, period, ask = request.tenant, request.period, request.ask
  local restored = sum_of(request.first_day, tenant, terms.restored, 'cost')
  if ask.restored > restored then
    add({
      day = request.first_day, tenant = tenant, model = terms.restored,
      cost = ask.restored - restored,
    })
    restored = ask.restored
  end
  local booked = tonumber(redis.call('HGET', PREFIX .. 'total:' .. tenant, period) or 0)
  local forfeited, held, members = 0, 0, 0
  each_credit(tenant, function(member, day, usd, is_live)
    if member == given.member then return end
    if is_live then
      held, members = held + usd, members + 1
    elseif day:sub(1, #period) == period then
      forfeited = forfeited + usd
    end
  end)
  -- This repeats `credit_for`, and a test holds the two equal. A script is Redis's only way to read
  -- and write in one commit: a grant worked out by the caller would race every other report.
  local credit, room = ask.keep, request.usd - booked - forfeited - held
  if room >= ask.need - terms.dust or held == 0 then
    credit = math.max(ask.keep, math.min(ask.want, room))
  end
  if ask.want > 0 then
    local entry = {given.day, exact(credit), now, exact(math.min(credit, ask.forfeit))}
    redis.call('HSET', PREFIX .. 'credit:' .. tenant, given.member, cjson.encode(entry))
    redis.call('SADD', PREFIX .. 'holders', tenant)
  else
    drop_credit(tenant, given.member)
  end
  return {
    store, corrections, exact(booked), exact(restored), exact(forfeited), exact(held), members,
    exact(credit), tonumber(redis.call('HGET', PREFIX .. 'store', 'refunds') or 0),
  }
end

if ARGV[1] == 'exchange' then
  local key, standings = PREFIX .. 'report:' .. given.member, {}
  if #given.rows > 0 and given.number > tonumber(redis.call('GET', key) or 0) then
    redis.call('SET', key, given.number, 'EX', terms.remembered)
    for _, row in ipairs(given.rows) do
      add(row)
      if row.cost < 0 then redis.call('HINCRBY', PREFIX .. 'store', 'refunds', 1) end
    end
  end
  redis.call('HSETNX', PREFIX .. 'store', 'name', given.member .. ':' .. exact(now))
  local store, corrections = unpack(redis.call('HMGET', PREFIX .. 'store', 'name', 'corrections'))
  for i, request in ipairs(given.requests) do
    standings[i] = answer(request, store, tonumber(corrections or 0))
  end
  return standings
end

if ARGV[1] == 'correct' then
  local change = {day = given.day, tenant = given.tenant, model = given.model}
  for _, name in ipairs({'cost', 'estimated', 'unpriced'}) do
    change[name] = given[name] - sum_of(given.day, given.tenant, given.model, name)
  end
  add(change)
  each_credit(given.tenant, function(member, day, _, is_live)
    if given.model == terms.unsettled and day == given.day and not is_live then
      drop_credit(given.tenant, member)
    end
  end)
  return redis.call('HINCRBY', PREFIX .. 'store', 'corrections', 1)
end

local days, lost = {}, {}
for _, day in ipairs(redis.call('SMEMBERS', PREFIX .. 'days')) do
  if day >= given then days[#days + 1] = {day, redis.call('HGETALL', PREFIX .. 'day:' .. day)} end
end
for _, tenant in ipairs(redis.call('SMEMBERS', PREFIX .. 'holders')) do
  each_credit(tenant, function(_, day, usd, is_live)
    if day >= given and usd > 0 and not is_live then lost[#lost + 1] = {day, tenant, exact(usd)} end
  end)
end
return {days, lost}
