"""What becomes of a tenant with a budget while its store refuses or hangs."""

import time
from contextlib import asynccontextmanager, nullcontext
from datetime import UTC, datetime

import anyio
import pytest

import seawall
from seawall import BudgetError, OverloadedError, Reply
from seawall.stores.sql.spending import SqlSpending
from seawall.stores.sqlite import SqliteStore
from tests.gateway.gateways import CHAT, Visit, bearer
from tests.stores.spending.support import Host, ask, chat, config
from tests.support import outcome, together

DIME = chat({"prompt_tokens": 1, "completion_tokens": 1000})
PRICE = {"input": 0, "output": 100}
KEY = "acme-0123456789abcdef"


class Link:
    """To one store in memory, for every runtime."""

    def __init__(self, way):
        self.books, self.way, self.is_away = SqlSpending(SqliteStore(":memory:")), way, False
        self.read, self.exchanges = self.books.read, 0

    async def exchange(self, report):
        while self.is_away:
            if self.way == "refuses":
                raise seawall.StoreError("connection refused")
            await anyio.sleep(0.1)
        self.exchanges += 1
        return await self.books.exchange(report)


class Heard(Visit):
    async def send(self, message):
        await super().send(message)
        if "headers" in message:
            self.headers = dict(message["headers"])


@pytest.fixture(params=["refuses", "hangs"])
def link(request, monkeypatch):
    link = Link(request.param)
    monkeypatch.setattr(SqliteStore, "spending", lambda _: nullcontext(link))
    yield link
    link.books.close()


def settings(usd=100, overdraft=0, per="month", **tenant):
    budget = {"usd": usd, "per": per, "overdraft": overdraft}
    return config(tenant={"budget": budget} | tenant, price=PRICE)


@asynccontextmanager
async def opened(settings, store="shared"):
    async with seawall.open_runtime(settings, transport=Host(DIME, 0.1), store=store) as runtime:
        await runtime._bookkeeper.balance("acme")
        yield runtime


def dime(runtime, **options):
    return ask(runtime, **{"max_tokens": 1000} | options)


async def timed(call):
    began = anyio.current_time()
    return await outcome(call), anyio.current_time() - began


def answered(results):
    return sum(isinstance(each, Reply) for each in results)


async def test_calls_are_refused_soon_and_then_at_once(virtual_time, link):
    async with opened(settings()) as runtime:
        link.is_away = True
        error, seconds = await timed(dime(runtime))
        assert type(error) is OverloadedError and error.retryable and seconds < 2
        assert "the store that keeps it does not answer" in str(error)
        assert not runtime._bookkeeper.is_well
        assert (await timed(dime(runtime)))[1] == 0
        error, seconds = await timed(runtime._bookkeeper.balance("acme"))
        assert type(error) is seawall.StoreError and seconds == 0
        assert await dime(runtime, tenant="other")
        link.is_away = False
        await anyio.sleep(0.5)
        assert await dime(runtime) and runtime._bookkeeper.is_well


async def test_a_moment_without_the_store_refuses_nothing(virtual_time, link):
    async def come_back():
        await anyio.sleep(1)
        link.is_away = False

    async with opened(settings()) as runtime:
        link.is_away = True
        runtime.spawn(come_back)
        assert await dime(runtime)


async def test_the_gateway_says_503_and_when_to_come_back(virtual_time, link, monkeypatch):
    monkeypatch.setenv("ACME_KEY", KEY)
    async with opened(settings(key_env="ACME_KEY")) as runtime:
        link.is_away = True
        body = {"model": "a", "messages": [{"role": "user", "content": "Hi"}]}
        visit = Heard(seawall.Gateway(runtime, secret="one"), CHAT, body, bearer(KEY))
        await visit.run()
        link.is_away = False
    assert (visit.status, visit.headers[b"retry-after"]) == (503, b"1") and "store" in visit.text
    assert visit.headers[b"x-should-retry"] == b"true"


async def test_background_calls_wait_and_hold_up_no_refusal(virtual_time, link):
    replies = []

    async def patient():
        replies.append(await dime(runtime, request_class="background"))

    classes = {"request_classes": {"lowly": {"priority": -1, "max_wait": 60}}}
    async with (
        opened(settings() | {"retry_policy": classes}) as runtime,
        anyio.create_task_group() as tasks,
    ):
        link.is_away = True
        tasks.start_soon(patient)
        await anyio.sleep(0.1)
        for most in (2, 0):
            error, seconds = await timed(dime(runtime, request_class="lowly"))
            assert type(error) is OverloadedError and seconds <= most
        await anyio.sleep(600)
        assert not replies
        link.is_away = False
    assert replies


@pytest.mark.slow
async def test_a_job_that_is_refused_is_parked_and_loses_no_attempt(link, tmp_path):
    async with (
        opened(settings()) as runtime,
        seawall.open_queue(tmp_path / "jobs.db") as queue,
        anyio.create_task_group() as tasks,
    ):
        link.is_away, parked = True, anyio.Event()
        worker = seawall.Worker(runtime, queue, max_attempts=1, on_move=lambda _: parked.set())
        id = await queue.submit("Hi", tenant="acme", request_class="foreground", max_tokens=1000)
        tasks.start_soon(worker.run)
        await parked.wait()
        job = await queue.get(id)
        assert (job.state, job.attempts) == ("parked", 0)
        link.is_away = False
        assert (await queue.result(id)).cost == pytest.approx(0.1)
        worker.stop()


async def test_each_process_spends_its_overdraft_which_is_booked_later(virtual_time, link):
    async with opened(settings(2, 0.5)) as first, opened(settings(2, 0.5)) as second:
        for left in (1, 0):  # it is there again for the next outage
            link.is_away = True
            for runtime in (first, second):
                results = await together(20, lambda: dime(runtime))  # noqa: B023
                assert answered(results) == 5
                assert "overdraft of $0.5 has no room" in str(await outcome(dime(runtime)))
            link.is_away = False
            await anyio.sleep(5)
            assert (await first._bookkeeper.balance("acme")).left == pytest.approx(left)
        assert type(await outcome(dime(second))) is BudgetError


async def test_an_overdraft_stops_at_what_was_known_to_be_left(virtual_time, link):
    async with opened(settings(0.3, 5)) as runtime:
        link.is_away = True
        assert answered(await together(20, lambda: dime(runtime))) == 3
        await anyio.sleep(600)
        error, seconds = await timed(dime(runtime))
        assert type(error) is BudgetError and seconds == 0
        link.is_away = False


async def test_calls_with_no_limit_pass_an_overdraft_by_one_at_most(virtual_time, link):
    async with opened(settings(100, 0.25)) as runtime:
        link.is_away = True
        assert answered(await together(20, lambda: ask(runtime))) == 3
        link.is_away = False


async def test_a_budget_that_a_reload_adds_is_refused_too(virtual_time, link):
    async with opened(config(price=PRICE)) as runtime:
        link.is_away = True
        await dime(runtime)
        await anyio.sleep(10)
        await runtime.reload(settings())
        error, seconds = await timed(dime(runtime))
        assert type(error) is OverloadedError and seconds < 1
        link.is_away = False


async def test_a_flood_of_questions_about_a_balance_is_one_for_the_store(virtual_time, link):
    async with opened(settings()) as runtime:
        before = link.exchanges
        for _ in range(30):
            await together(50, lambda: runtime._bookkeeper.balance("acme"))
            await anyio.sleep(0.1)
        assert link.exchanges - before <= 6


async def test_a_week_ends_on_sunday_and_a_reload_may_change_the_period(
    virtual_time, link, monkeypatch
):
    async def on(day):
        now = datetime.fromisoformat(day).replace(hour=12, tzinfo=UTC).timestamp()
        monkeypatch.setattr(time, "time", lambda: now)
        await anyio.sleep(5)
        return answered(await together(2, lambda: dime(runtime)))

    async with opened(settings(0.3, per="week")) as runtime:
        assert [await on("2026-12-31"), await on("2027-01-01"), await on("2027-01-03")] == [2, 1, 0]
        assert (await outcome(dime(runtime))).retry_after == pytest.approx(12 * 3600, abs=2)
        assert await on("2027-01-04") == 2
        await runtime.reload(settings(0.3, per="month"))
        assert "spent $0.3 of its $0.3 a month" in str(await outcome(dime(runtime)))
        await runtime.reload(settings(0.3, per="week"))
        assert answered(await together(2, lambda: dime(runtime))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["redis_server", "postgres_server"])
async def test_a_real_server_that_is_killed(kind, request):
    server = request.getfixturevalue(kind)
    async with opened(settings(100, 0.2), server.url) as runtime:
        server.kill()
        results = await together(5, lambda: dime(runtime, timeout=20))
        assert answered(results) == 2
        assert {type(each) for each in results} == {Reply, OverloadedError}
        server.start()
        with anyio.fail_after(30):
            while not runtime._bookkeeper.is_well:
                await anyio.sleep(0.05)
        await dime(runtime)
        assert sum(row.cost for row in await runtime.spending()) == pytest.approx(0.3)
