-- The gateway's keys: a record for each digest. Their version is in the same hash, so that neither
-- can be lost without the other.
local KEY, VERSION = 'seawall:gateway:keys', 'version'

if ARGV[1] == 'records' then
  -- One reply, as the client parses ten thousand slowly.
  local fields, lines = redis.call('HGETALL', KEY), {}
  for i = 1, #fields, 2 do
    if fields[i] ~= VERSION then
      lines[#lines + 1] = string.gsub(fields[i] .. ' ' .. fields[i + 1], '[\r\n]', ' ')
    end
  end
  return table.concat(lines, '\n')
end

local version = redis.sha1hex(redis.call('HGET', KEY, VERSION) or '')
if ARGV[1] == 'version' then
  -- A write that changes nothing, or a primary that has been replaced would go on answering.
  redis.call('DEL', KEY .. ':nothing')
  return version
end

if version ~= ARGV[2] then return 0 end
redis.call('HSET', KEY, VERSION, ARGV[3])
for digest, record in pairs(cjson.decode(ARGV[4])) do redis.call('HSET', KEY, digest, record) end
return 1
