-- Spending for a fleet. ARGV is an operation and its arguments as JSON.
--   store          a hash of the name that it took when it was empty, and its corrections and refunds
--   days           the set of days that have spending
--   day:DAY        a hash of sums, by [tenant, model, name of the sum]
--   total:TENANT   a hash of costs, by day, and by month for a released process
--   shares:DAY:TENANT  a hash of all the sums, by [model, endpoint, key, user, tags]
--   room:DAY       a hash of how many shares have a user or tags, by tenant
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

local function add_share(day, tenant, field, pooled, sums)
  local key, room = PREFIX .. 'shares:' .. day .. ':' .. tenant, PREFIX .. 'room:' .. day
  if field ~= pooled and redis.call('HEXISTS', key, field) == 0 then
    if tonumber(redis.call('HGET', room, tenant) or 0) < terms.most_shares then
      redis.call('HINCRBY', room, tenant, 1)
    else
      field = pooled
    end
  end
  local kept = string.gmatch(redis.call('HGET', key, field) or '', '%S+')
  for i, figure in ipairs(sums) do sums[i] = exact(figure + tonumber(kept() or 0)) end
  redis.call('HSET', key, field, table.concat(sums, ' '))
end

local function answer(request, store, corrections)
  local tenant, days, ask = request.tenant, request.period.days, request.ask
  local restored = sum_of(days[1], tenant, terms.restored, 'cost')
  if ask.restored > restored then
    add({day = days[1], tenant = tenant, model = terms.restored, cost = ask.restored - restored})
    restored = ask.restored
  end
  local booked, in_period = 0, {}
  for i, cost in ipairs(redis.call('HMGET', PREFIX .. 'total:' .. tenant, unpack(days))) do
    booked, in_period[days[i]] = booked + tonumber(cost or 0), true
  end
  local forfeited, held, members = 0, 0, 0
  each_credit(tenant, function(member, day, usd, is_live)
    if member == given.member then return end
    if is_live then
      held, members = held + usd, members + 1
    elseif in_period[day] then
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
  if #given.totals + #given.shares > 0 and given.number > tonumber(redis.call('GET', key) or 0) then
    redis.call('SET', key, given.number, 'EX', terms.remembered)
    for _, row in ipairs(given.totals) do
      add(row)
      if row.cost < 0 then redis.call('HINCRBY', PREFIX .. 'store', 'refunds', 1) end
    end
    for _, share in ipairs(given.shares) do add_share(unpack(share)) end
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

if ARGV[1] == 'totals' then
  local all = redis.call('HGETALL', PREFIX .. 'day:' .. given.day)
  if given.tenant == cjson.null then return all end
  local theirs, start = {}, '[' .. cjson.encode(given.tenant) .. ','
  for i = 1, #all, 2 do
    if all[i]:sub(1, #start) == start then
      theirs[#theirs + 1] = all[i]
      theirs[#theirs + 1] = all[i + 1]
    end
  end
  return theirs
end

if ARGV[1] == 'shares' then
  local pages, count = {}, 0
  for i, asked in ipairs(given.tenants) do
    local tenant, totals = asked[1], {}
    for j, model in ipairs(asked[2]) do
      local fields = {}
      for k, name in ipairs(terms.sums) do fields[k] = cjson.encode({tenant, model, name}) end
      totals[j] = redis.call('HMGET', PREFIX .. 'day:' .. given.day, unpack(fields))
    end
    local shares = redis.call('HGETALL', PREFIX .. 'shares:' .. given.day .. ':' .. tenant)
    pages[i], count = {totals, shares}, count + #shares / 2
    if count >= terms.page then break end
  end
  return pages
end

local forfeits = {}
for _, tenant in ipairs(redis.call('SMEMBERS', PREFIX .. 'holders')) do
  each_credit(tenant, function(_, day, usd, is_live)
    if usd > 0 and not is_live then forfeits[#forfeits + 1] = {day, tenant, exact(usd)} end
  end)
end
return {redis.call('SMEMBERS', PREFIX .. 'days'), forfeits}
