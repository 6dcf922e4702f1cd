"""Several runtimes on one real server, each standing for a process."""

from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

import seawall
from seawall.lab import Answer, Fail, Hang, Provider, SimulatedTransport
from tests.stores.support import frozen
from tests.support import config_for, outcome, together


@asynccontextmanager
async def fleet(size, url, providers, **limits):
    config = config_for(list(providers), endpoints={"a": limits}, fallback={"num_retries": 0})
    transport = SimulatedTransport(providers)
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(
                seawall.open_runtime(config, transport=transport, store=url)
            )
            for _ in range(size)
        ]


async def from_each(runtimes, count, **options):
    turns = iter(runtimes * count)
    return await together(
        len(runtimes) * count, lambda: next(turns).generate("Hi", model="a", **options)
    )


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.01)


@pytest.mark.slow
async def test_three_members_share_a_limit_of_four(url):
    a = Provider(default=Answer("ok", delay=0.1))
    async with fleet(3, url, {"a": a}, max_concurrency=4) as runtimes:
        replies = await from_each(runtimes, 15)
    assert [reply.text for reply in replies] == ["ok"] * 45
    assert a.peak_in_flight == 4


@pytest.mark.parametrize(
    "limit",
    [
        {"requests_per_minute": 5},
        {"tokens_per_minute": 550},
        {"input_tokens_per_minute": 11},
        {"output_tokens_per_minute": 550},
    ],
)
@pytest.mark.slow
async def test_a_limit_for_each_minute_holds_for_all(url, limit):
    a = Provider(default=Answer("ok", usage=seawall.Usage(2, 100)))
    async with fleet(3, url, {"a": a, "b": Provider()}, **limit) as runtimes:
        replies = await from_each(runtimes, 4, max_tokens=100)
    assert sorted(reply.model for reply in replies) == ["a"] * 5 + ["b"] * 7


async def test_unused_tokens_go_back_to_the_fleet(url):
    a = Provider(default=Answer("ok", usage=seawall.Usage(1, 4)))
    async with fleet(2, url, {"a": a}, tokens_per_minute=150) as runtimes:
        replies = await from_each(runtimes, 4, max_tokens=100, timeout=20)
    assert [reply.text for reply in replies] == ["ok"] * 8


@pytest.mark.parametrize(
    "faults", [[Fail(429, retry_after=120)], [Fail(429, code="insufficient_quota")]]
)
async def test_one_members_news_reaches_the_rest_and_newcomers(url, faults):
    providers = {"a": Provider(*faults), "b": Provider()}
    async with fleet(2, url, providers) as (first, second):
        await first.generate("Hi", model="a")
        await until(lambda: second.statistics()["a"].retry_after > 60)
        async with fleet(1, url, providers) as (newcomer,):
            replies = await from_each([second, newcomer], 1)
    assert ([reply.model for reply in replies], len(providers["a"].requests)) == (["b", "b"], 1)


@pytest.mark.parametrize(("status", "state"), [(503, "open"), (401, "closed")])
async def test_an_outage_is_shared_and_a_bad_key_is_not(url, status, state):
    providers = {"a": Provider(default=Fail(status)), "b": Provider(Fail(429, retry_after=99))}
    async with fleet(2, url, providers) as (first, second):
        for _ in range(5):
            await outcome(first.generate("Hi", model="a", fallbacks=[]))
        await outcome(first.generate("Hi", model="b"))  # later news, to wait for
        await until(lambda: second.statistics()["b"].retry_after)
        assert second.statistics()["a"].state == state


async def test_one_requests_spent_quota_shuts_the_fleet_only_with_a_second(url):
    spent = Fail(429, code="insufficient_quota")
    a = Provider(spent, Answer("ok"), default=spent)
    async with fleet(2, url, {"a": a}) as (first, second):
        await outcome(first.generate("bad"))
        await until(lambda: second.statistics()["a"].state == "open")
        assert (await second.generate("good")).text == "ok"
        for prompt in ("one", "two"):
            await outcome(second.generate(prompt))
        await until(lambda: first.statistics()["a"].new_request_wait > 60)
        assert isinstance(await outcome(first.generate("three")), seawall.QuotaError)
    assert len(a.requests) == 4


async def test_calls_go_on_while_the_store_is_away_and_it_is_rejoined(server):
    a = Provider(default=Answer("ok", delay=0.05))
    async with fleet(2, server.url, {"a": a}, max_concurrency=4) as runtimes:
        await from_each(runtimes, 2)
        server.kill()
        assert {reply.text for reply in await from_each(runtimes, 6)} == {"ok"}
        server.start()
        a.script.append(Fail(429, retry_after=99))
        await anyio.sleep(1.5)
        await outcome(runtimes[0].generate("Hi"))
        await until(lambda: runtimes[1].statistics()["a"].retry_after)
    assert a.peak_in_flight <= 4


async def test_calls_go_on_while_the_store_hangs(server, monkeypatch):
    monkeypatch.setattr("seawall.stores.redis.script._TIMEOUT", 600)
    monkeypatch.setattr("seawall.stores.postgres.pipeline.TIMEOUT", 600)
    a = Provider(default=Answer("ok", delay=0.05))
    async with fleet(2, server.url, {"a": a}, max_concurrency=4) as runtimes:
        await from_each(runtimes, 2)
        with frozen(server):
            assert {reply.text for reply in await from_each(runtimes, 6, timeout=20)} == {"ok"}
        assert {reply.text for reply in await from_each(runtimes, 6)} == {"ok"}
    assert a.peak_in_flight <= 4


async def test_a_store_that_comes_back_empty_gives_no_slot_twice(server):
    a = Provider(default=Hang())
    async with (
        fleet(3, server.url, {"a": a}, max_concurrency=4) as (first, *others),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(from_each, [first], 4)
        await until(lambda: a.in_flight == 4)
        tasks.start_soon(from_each, others, 4)
        await anyio.sleep(0.1)
        server.kill()
        server.options = ("--appendonly", "no")  # a crash empties Postgres's table by itself
        server.start()
        await anyio.sleep(2)
        tasks.cancel_scope.cancel()
    assert a.peak_in_flight == 4


async def test_a_store_that_cannot_be_used_is_refused_without_its_password(server, monkeypatch):
    monkeypatch.setattr("seawall.stores.redis.script._TIMEOUT", 0.3)
    monkeypatch.setattr("seawall.stores.postgres.pipeline.TIMEOUT", 0.3)
    server.kill()
    url = server.url.replace("postgres@", "").replace("//", "//user:hunter2-secret@")
    for store, error in (
        (url, "cannot use the store"),
        ("http://localhost", "must be a file's path"),
    ):
        with pytest.raises(seawall.AgentError, match=error) as raised:
            async with fleet(1, store, {"a": Provider()}):
                pass
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("fault", [Fail(429, retry_after=50), Fail(429, code="insufficient_quota")])
async def test_what_one_tenant_meets_holds_only_that_tenant_in_the_fleet(url, fault):
    a = Provider(default=lambda got: fault if "north" in got.prompt else Answer("ok"))
    async with fleet(2, url, {"a": a}) as (one, other):
        await outcome(one.generate("north 1", tenant="north", timeout=5))
        await outcome(one.generate("north 2", tenant="north", timeout=5))
        await until(lambda: other.statistics()["a"].cause)
        await anyio.sleep(0.5)  # the second failure's news follows the first's
        sent = len(a.requests)
        await outcome(other.generate("north 3", tenant="north", timeout=5))
        assert len(a.requests) == sent
        assert (await other.generate("south", tenant="south", timeout=5)).text == "ok"
