"""Redis's script decides as the machine does, and Postgres does little work to keep its entries."""

from importlib.resources import files
from random import Random

import anyio
import msgspec
import psycopg
import pytest
from msgspec.structs import replace

from seawall.stores import open_store
from seawall.stores.postgres.limits import _LOCK
from seawall.stores.redis.address import Address
from seawall.stores.redis.limits import RedisLimits
from seawall.stores.redis.script import RedisScript
from seawall_machines.limits.ledger import USAGE, Entry, exchange, usage_needed
from seawall_machines.limits.reports import News, Report
from tests.machines.limits.test_ledger import ask
from tests.stores.support import empty, sql
from tests.support import together

# Runs the script on the clock in the key "now", in milliseconds, by which its keys expire too.
ON_OUR_CLOCK = """
local real = redis.call
local ms, expiries = tonumber(real('GET', 'now')), real('HGETALL', 'expiries')
for i = 1, #expiries, 2 do
  if tonumber(expiries[i + 1]) <= ms then
    real('DEL', expiries[i])
    real('HDEL', 'expiries', expiries[i])
  end
end
local redis = {call = function(command, ...)
  local key, value, unit, lasts = ...
  if command == 'TIME' then return {math.floor(ms / 1000), ms % 1000 * 1000} end
  if command == 'PTTL' then return real('HGET', 'expiries', key) - ms end
  if command == 'EXPIRE' then return real('HSET', 'expiries', key, ms + value * 1000) end
  if command ~= 'SET' then return real(command, ...) end
  real('HSET', 'expiries', key, ms + lasts * (unit == 'EX' and 1000 or 1))
  return real('SET', key, value)
end}
"""


def some_reports(random, now, limits):
    def news():
        if random.random() < 0.1:
            holds = random.choice([(), (), (7,), (None, "north"), (7, "north")])
            wait = random.choice([0, 0.125, 2, 30])
            return News(
                str(random.random()), wait, "rate_limit", random.choice([None, 429]), *holds
            )

    def report(key):
        second = int(now) - random.choice([0, 1, 30, 61, 62])
        refund = (second, random.choice([0, -1]), *random.choices([0, -20, 15], k=3))
        asked = ask(
            **limits[key],
            group="group" if key == "member" else None,
            is_member=random.random() < 0.9,
            open=random.randrange(3),
            corrections=[refund] * (random.random() < 0.2),
            count=random.choice([0, 1, 1, 4]),
            priority=random.choice([0, 5, 100]),
            tokens=tuple(random.choices([0, 20, 50, 900], k=3)),
        )
        return Report(key, news(), news(), asked if random.random() < 0.95 else None)

    return [report(key) for key in limits if random.random() < 0.9]


@pytest.mark.parametrize("seed", range(4))
async def test_the_script_answers_as_the_machine_does(redis_server, seed):
    random, now, entries, grants = Random(seed), 1_800_000_000.0, {}, set()
    limits = {
        key: {
            "max_concurrency": random.choice([None, 5]),
            "requests_per_minute": random.choice([None, 20]),
            "token_limits": tuple(random.choices([None, None, 800, 5000], k=3)),
        }
        for key in ("group", "member", "alone", "tenant")
    }
    script = RedisScript(Address(redis_server.url), "fleet.lua")
    script._source = ON_OUR_CLOCK + (files("seawall.stores.redis") / "fleet.lua").read_text()
    async with (redis := RedisLimits(script)).connected():
        for step in range(600):
            now += random.choices([0, 0.125, 0.5, 3, 10, 61], [20, 60, 15, 3, 1, 1])[0]
            if random.random() < 0.005:
                empty(redis_server)
                entries = {}
            redis_server.send(f"SET now {now * 1000:.0f}")
            [member], reports = (
                random.choices("abc", [10, 10, 1]),
                some_reports(random, now, limits),
            )
            loaded = {
                name: msgspec.json.decode(entry, type=Entry)
                for name, entry in entries.items()
                if not name.startswith(USAGE) or name in usage_needed(reports)
            }
            answers, changed = exchange(loaded, member, reports, now, heartbeat=0)
            entries |= {name: msgspec.json.encode(entry) for name, entry in changed.items()}
            assert await redis.run(member, reports) == answers, step
            grants |= {(it.grant.permits > 0, it.grant.wait > 0) for it in answers if it.grant}
    assert len(grants) == 3  # some were granted, some refused, and some not heard


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
async def test_members_who_ask_at_once_are_granted_no_more_than_the_limit(postgres_url, isolation):
    database = postgres_url.rpartition("/")[2]
    sql(
        postgres_url, f"ALTER DATABASE {database} SET default_transaction_isolation = '{isolation}'"
    )
    names, reports = iter("abcdef"), [Report("k", ask=ask(requests_per_minute=25, count=1))]

    async def member():
        name, limits = next(names), open_store(postgres_url).limits()
        async with limits.connected():
            return sum([(await limits.run(name, reports))[0].grant.permits for _ in range(10)])

    assert sum(await together(6, member)) == 25


async def test_an_idle_member_writes_one_unlogged_row_now_and_then(postgres_url):
    reports = [Report(f"party{each}", ask=ask(max_concurrency=4)) for each in range(100)]
    limits, versions = open_store(postgres_url).limits(), set()
    async with limits.connected():
        start = anyio.current_time()
        for _ in range(30):
            await limits.run("me", reports)
            versions.update(rows := sql(postgres_url, "SELECT name, xmin FROM seawall.fleet"))
        assert len(versions) - len(rows) <= 1 + anyio.current_time() - start
    kind = sql(postgres_url, "SELECT relpersistence FROM pg_class WHERE relname = 'fleet'")
    assert kind == [("u",)]


async def test_old_rows_are_swept_and_a_damaged_one_is_as_good_as_lost(postgres_url):
    limits, report = open_store(postgres_url).limits(), Report("k", ask=ask(count=1))
    async with limits.connected():
        await limits.run("gone", [replace(report, key="old", pause=News("1", 9, "quota", 429))])
        await limits.run("me", [report])
        sql(postgres_url, "UPDATE seawall.fleet SET expires = expires - 200")
        sql(postgres_url, "UPDATE seawall.fleet SET entry = '?', expires = 1e12 WHERE name ~ ':k'")
        assert (await limits.run("me", [report]))[0].grant.permits == 1
    names = sql(postgres_url, "SELECT name FROM seawall.fleet WHERE entry != '?' ORDER BY name")
    assert names == [("member:me",), ("member:me:k",), ("usage:k",)]


@pytest.mark.slow
async def test_a_member_that_freezes_with_the_lock_is_cut_off(postgres_url):
    limits, frozen = open_store(postgres_url).limits(), psycopg.connect(postgres_url)
    frozen.execute(_LOCK)
    async with limits.connected():
        [answer] = await limits.run("me", [Report("k", ask=ask(count=1))])
    frozen.close()
    assert answer.grant.permits == 1
