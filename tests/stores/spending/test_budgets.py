"""A budget under bursts, fallbacks and reloads, in virtual time."""

import time
from contextlib import asynccontextmanager

import anyio
import pytest

import seawall
from seawall import BudgetError, Reply, Usage
from seawall.lab import Answer, Fail, Provider, SimulatedTransport
from seawall.stores.sql.spending import SqlSpending
from tests.support import config_for, outcome, together

PRICE = {"input": 0, "output": 10}
CENT = Answer("Hello", delay=1, usage=Usage(10, 1000))


def config(usd=1, per="month", prices=(PRICE,)):
    endpoints = {name: {"price": price} for name, price in zip("ab", prices, strict=False)}
    tenants = {"acme": {"budget": {"usd": usd, "per": per}}}
    return config_for(list(endpoints), endpoints=endpoints, tenants=tenants)


@asynccontextmanager
async def budgeted(*steps, **settings):
    providers = {name: Provider(default=step) for name, step in zip("ab", steps, strict=False)}
    options = {"transport": SimulatedTransport(providers), "store": ":memory:"}
    async with seawall.open_runtime(config(**settings), **options) as runtime:
        yield runtime


def ask(runtime, **options):
    return runtime.generate("Hi", **{"model": "a", "tenant": "acme"} | options)


def spent(results):
    return sum(each.cost or 0 for each in results)


@pytest.mark.parametrize("size", [{"max_tokens": 1000}, {"max_tokens": 4000}, {}])
async def test_a_thousand_calls_at_once_spend_the_budget_and_no_more(virtual_time, size):
    async with budgeted(CENT) as runtime:
        results = await together(1000, lambda: ask(runtime, **size))
        [row] = await runtime.spending()
    assert {type(each) for each in results} == {Reply, BudgetError}
    assert 0.96 < spent(results) <= 1 + 1e-9
    assert row.cost == pytest.approx(spent(results))


async def test_calls_wait_while_only_reservations_fill_it(virtual_time):
    async with budgeted(CENT) as runtime:
        results = await together(40, lambda: ask(runtime, max_tokens=30_000))
    assert {type(each) for each in results} == {Reply}


async def test_a_dearer_fallback_is_reserved_for(virtual_time):
    async with budgeted(Fail(400), CENT, prices=(PRICE, {"input": 0, "output": 100})) as runtime:
        results = await together(200, lambda: ask(runtime, max_tokens=1000))
    assert spent(results) == pytest.approx(1)


async def test_every_choice_is_reserved_for(virtual_time):
    async with budgeted(CENT) as runtime:
        assert spent(await together(300, lambda: ask(runtime, max_tokens=100, n=10))) < 1.001


async def test_a_spent_budget_stops_its_tenant_alone_until_it_is_raised(virtual_time):
    async with budgeted(CENT, usd=0.01, per="day") as runtime:
        await ask(runtime)
        error = await outcome(ask(runtime))
        assert (type(error), error.retryable, error.attempts) == (BudgetError, False, ())
        assert error.retry_after == pytest.approx(86_400 - time.time() % 86_400, abs=30)
        assert "'acme' has spent $0.01 of its $0.01 a day" in str(error)
        assert await ask(runtime, tenant="other")
        await runtime.reload(config(usd=0.02, per="day"))
        assert await ask(runtime)
        assert type(await outcome(ask(runtime))) is BudgetError


@pytest.mark.parametrize(("per", "renewed"), [("day", True), ("month", False)])
async def test_a_budget_starts_anew_with_its_period(virtual_time, monkeypatch, per, renewed):
    now = 1_800_000_000  # the 15th of a month
    monkeypatch.setattr(time, "time", lambda: now)
    async with budgeted(CENT, usd=0.01, per=per) as runtime:
        await ask(runtime)
        await anyio.sleep(100)
        now += 86_400
        assert isinstance(await outcome(ask(runtime)), Reply) is renewed
        await anyio.sleep(100)
        now += 20 * 86_400
        assert await ask(runtime)


async def test_a_lost_answer_from_the_store_counts_nothing_twice(virtual_time, monkeypatch):
    exchange, is_down = SqlSpending.exchange, False

    async def flaky(store, report):
        standings = await exchange(store, report)
        if is_down:
            raise seawall.StoreError("no answer")
        return standings

    monkeypatch.setattr(SqlSpending, "exchange", flaky)
    async with budgeted(CENT) as runtime:
        await ask(runtime)
        is_down = True
        error = await outcome(ask(runtime, max_tokens=90_000))
        assert isinstance(error, seawall.OverloadedError) and "store" in str(error)
        await ask(runtime, tenant="other")
        is_down = False
        await anyio.sleep(1)
        await ask(runtime)
        rows = await runtime.spending()
    assert [(row.tenant, row.attempts) for row in rows] == [("acme", 2), ("other", 1)]


def test_a_budget_needs_every_price():
    with pytest.raises(seawall.ValidationError, match=r"endpoints\.b\.price: the tenant 'acme'"):
        seawall.load_config(config(prices=(PRICE, None)))


async def test_a_price_with_no_rate_for_output_pays_for_no_chat(virtual_time):
    async with budgeted(CENT, prices=({"input": 1},)) as runtime:
        with pytest.raises(seawall.ValidationError, match="no price"):
            await ask(runtime)
