"""A map with a deadline, on good and bad days."""

from dataclasses import dataclass
from math import inf
from typing import Literal

import anyio
import pytest

import seawall
from seawall.lab import Answer, Batches, Fail, Flex, Provider, Raw
from seawall_machines.jobs import submission
from tests.durability.tiers.support import (
    HOUR,
    MAKERS,
    ROW,
    at,
    check_once,
    echo,
    provider,
    question,
    table,
    tiers,
)
from tests.support import running

WITHIN = 2 * HOUR


async def on_time(runtime, count=20, within=WITHIN, **options):
    began = anyio.current_time()
    rows = await runtime.map(table(count), "{q}", within=within, **{"max_tokens": 50} | options)
    assert anyio.current_time() - began <= within
    return rows


@pytest.mark.parametrize("dialect", ["openai", "responses", "anthropic"])
async def test_a_batch_answers_at_half_price_and_its_files_are_deleted(virtual_time, dialect):
    host, attempts = provider(), []
    async with at(host, dialect) as runtime:
        runtime.subscribe(attempts.append)
        rows = await on_time(runtime)
        assert runtime.statistics()["m"].usage.cost == pytest.approx(rows.cost)
    check_once(host, rows, 20)
    assert tiers(host) == {"batch": 20} and not rows.usage.estimated
    assert [row.cost for row in rows] == pytest.approx([ROW / 2] * 20)
    told = [each for each in attempts if isinstance(each, seawall.Attempt)]
    assert [each.tags["tier"] for each in told] == ["batch"] * 20


async def test_with_no_deadline_nothing_is_stored_at_the_provider(virtual_time):
    host = provider(Flex())
    async with at(host) as runtime:
        await runtime.map(table(5), "{q}")
    assert tiers(host) == {"standard": 5} and not host.batch_requests


@pytest.mark.parametrize(("within", "tier"), [(60, "standard"), (HOUR, "flex"), (WITHIN, "batch")])
async def test_the_tier_is_the_cheapest_that_has_time(virtual_time, within, tier):
    host = provider(Flex())
    async with at(host) as runtime:
        rows = await on_time(runtime, within=within)
    assert tiers(host) == {tier: 20}
    assert rows.cost == pytest.approx(20 * ROW / (1 if tier == "standard" else 2))


async def test_a_tiers_own_rates_are_used_where_the_price_has_them(virtual_time):
    rates = [{"input": 0, "output": 20, "service_tier": "batch"}]
    async with at(provider(), price={"input": 10, "output": 100, "tiers": rates}) as runtime:
        assert (await on_time(runtime, 2)).cost == pytest.approx(2 * 5 * 20e-6)


@pytest.mark.parametrize(
    ("settings", "tier"),
    [
        ({"cheaper_tiers": []}, "standard"),
        ({"cheaper_tiers": ["flex"]}, "flex"),
        ({"price": {"input": 0, "output": 0}}, "standard"),
    ],
)
async def test_an_endpoint_says_which_tiers_it_has(virtual_time, settings, tier):
    host = provider(Flex())
    async with at(host, **settings) as runtime:
        await on_time(runtime)
    assert tiers(host) == {tier: 20} and not host.batch_requests


@pytest.mark.parametrize(
    ("url", "is_asked"), [("api.openai.com", True), ("api.groq.com", False), ("llm.acme.io", False)]
)
async def test_another_seller_is_sent_no_batch_unless_the_config_says(virtual_time, url, is_asked):
    host = provider()
    config = {"endpoints": {"m": {"base_url": f"https://{url}/v1"}}}
    transport = seawall.lab.SimulatedTransport({url: host})
    async with seawall.open_runtime(config, transport=transport) as runtime:
        await on_time(runtime, 2)
    assert bool(host.batch_requests) == is_asked


@MAKERS
@pytest.mark.parametrize("odd", [None, Raw(200, "<html>"), Fail(403)], ids=["404", "html", "403"])
async def test_a_server_with_no_batch_api_answers_at_once(virtual_time, dialect, odd):
    host = Provider(default=echo, batches=odd and Batches())
    host.on_batch_request = lambda *_: odd
    async with at(host, dialect) as runtime:
        rows = await runtime.map(table(20), "{q}", within=WITHIN)
        assert anyio.current_time() < 60
    check_once(host, rows, 20)
    assert rows.cost == pytest.approx(20 * ROW)


@MAKERS
async def test_what_a_slow_batch_has_done_is_kept_and_the_rest_moves_up(virtual_time, dialect):
    host = provider(Flex() if dialect == "openai" else None, time=2 * HOUR)
    async with at(host, dialect) as runtime:
        rows = await on_time(runtime)
    check_once(host, rows, 20)
    assert tiers(host).keys() == {"batch", "flex" if dialect == "openai" else "standard"}
    assert tiers(host)["batch"] >= 5


@pytest.mark.parametrize(
    ("batches", "flex", "tier"),
    [
        ({"time": inf}, Flex(), "flex"),
        ({"time": inf}, Flex(refuse_share=0.5), "flex"),
        ({"time": inf}, Flex(refuse_share=1), "standard"),
        ({"time": inf}, None, "standard"),
        ({"is_down": True}, Flex(), "flex"),
        ({"fail_batch_share": 1}, Flex(), "flex"),
        ({"fail_share": 1}, Flex(), "flex"),
    ],
)
async def test_on_a_bad_day_every_row_is_on_time_and_paid_for_once(
    virtual_time, batches, flex, tier
):
    host = provider(flex, **batches)
    async with at(host) as runtime:
        rows = await on_time(runtime)
        endpoint = runtime.statistics()["m"]
    check_once(host, rows, 20)
    assert tiers(host) == {tier: 20}
    assert (endpoint.state, endpoint.rate_limited) == ("closed", 0)


@MAKERS
async def test_a_batch_that_cannot_be_cancelled_makes_no_row_late(virtual_time, dialect, tmp_path):
    host = provider(time=inf, cancel_time=inf)
    async with at(host, dialect) as runtime:
        rows = await on_time(runtime, resume=tmp_path)
        assert host.stored
        host.batches = Batches()
        await anyio.sleep(600)
        await on_time(runtime, resume=tmp_path)
    check_once(host, rows, 20)


async def test_a_declared_limit_moves_the_rows_up_sooner(virtual_time):
    host = provider(time=inf)
    async with at(host, "anthropic", requests_per_minute=2) as runtime:
        rows = await on_time(runtime, 200, within=3 * HOUR)
    check_once(host, rows, 200)


async def test_rows_that_calls_could_never_finish_in_time_stay_in_their_batch(virtual_time):
    host = provider(time=1.5 * HOUR)
    async with at(host, requests_per_minute=1) as runtime:
        await on_time(runtime, 200)
    assert tiers(host) == {"batch": 200}


@pytest.mark.slow
@MAKERS
async def test_the_rows_of_an_expired_batch_go_in_another(virtual_time, dialect):
    host = provider(time=30 * HOUR)

    def recover(method, path, when):
        if method == "DELETE":
            host.batches = Batches(time=60)

    host.on_batch_request = recover
    async with at(host, dialect) as runtime:
        check_once(host, await on_time(runtime, within=72 * HOUR), 20)
    assert 24 * HOUR < anyio.current_time() < 25 * HOUR
    assert tiers(host) == {"batch": 20}


@pytest.mark.parametrize(
    ("dialect", "limit"), [("openai", {"queue_tokens": 60}), ("anthropic", {"queue_requests": 15})]
)
async def test_batches_are_cut_to_fit_the_providers_queue(virtual_time, dialect, limit):
    host = provider(time=60, **limit)
    async with at(host, dialect) as runtime:
        rows = await on_time(runtime, 60, within=6 * HOUR)
    check_once(host, rows, 60)
    assert tiers(host) == {"batch": 60}


@pytest.mark.parametrize("limit", [("MOST_ROWS", 8), ("MOST_BYTES", 1600)])
async def test_a_batch_has_a_largest_size(virtual_time, monkeypatch, limit):
    monkeypatch.setattr(submission, *limit)
    host = provider()
    async with at(host) as runtime:
        check_once(host, await on_time(runtime), 20)
    assert [each.method for each in host.batch_requests if each.path == "/v1/files"] == ["POST"] * 3


@MAKERS
async def test_a_row_that_a_batch_refuses_gets_a_call_which_says_why(virtual_time, dialect):
    host = provider()
    host.default = lambda r: Fail(400, "No threes.") if question(r) == "row 3" else echo(r)
    async with at(host, dialect) as runtime:
        rows = await on_time(runtime)
    assert "No threes" in rows[3].error.message and tiers(host) == {"batch": 19}


async def test_a_fix_that_one_call_finds_sends_the_other_rows_back_to_a_batch(virtual_time):
    refusal = Fail(400, "Unsupported parameter: 'temperature' is not supported with this model.")
    host = provider()
    host.default = lambda r: refusal if "temperature" in r.body else echo(r)
    async with at(host, cheaper_tiers=["batch"]) as runtime:
        rows = await on_time(runtime, 100, temperature=0, concurrency=4)
    check_once(host, rows, 100)
    assert tiers(host)["batch"] >= 90


@dataclass
class Label:
    label: Literal["good", "bad"]


@MAKERS
async def test_a_misfit_goes_back_with_the_reason_in_another_batch(virtual_time, dialect):
    host = provider()
    host.default = lambda r: Answer(f'{{"label": "{"good" if "meh" in r.prompt else "meh"}"}}')
    async with at(host, dialect) as runtime:
        rows = await on_time(runtime, 3, output=Label)
    assert [row.output for row in rows] == [Label("good")] * 3 and tiers(host) == {"batch": 6}


async def test_a_column_is_embedded_in_a_batch(virtual_time):
    host = provider()
    async with at(host) as runtime:
        cheap = await runtime.map(table(600), "{q}", embed=True, within=WITHIN)
        usual = await runtime.map(table(600), "{q}", embed=True)
    assert [row.vector for row in cheap] == [row.vector for row in usual]
    assert tiers(host) == {"batch": 2, "standard": 2}
    assert cheap.cost == pytest.approx(usual.cost / 2)


async def test_claude_is_asked_to_cache_what_a_batchs_rows_share(virtual_time):
    host = provider()
    async with at(host, "anthropic") as runtime:
        await on_time(runtime, 5, system="Be brief. " * 600)
    for _, request in host.paid:
        assert "cache_control" in request.body["system"][-1]
        assert "cache_control" not in str(request.body["messages"])


async def test_a_rerun_keeps_what_is_under_way_and_sends_no_row_that_has_gone(
    virtual_time, tmp_path
):
    host = provider(time=HOUR)
    async with at(host) as runtime:
        with anyio.move_on_after(HOUR / 2):
            await on_time(runtime, resume=tmp_path, within=12 * HOUR)
        # With no deadline it wants its rows now, so the batch is cancelled.
        await runtime.map(table(25, start=10), "{q}", max_tokens=50, resume=tmp_path)
        assert anyio.current_time() < 0.6 * HOUR
        assert not {question(r) for tier, r in host.paid if tier != "batch"} & {
            f"row {n}" for n in range(10)
        }
        rows = await runtime.map(table(25), "{q}", max_tokens=50, resume=tmp_path)
    check_once(host, rows, 25)
    assert 5 <= tiers(host)["batch"] <= 15


async def test_a_resumed_run_keeps_its_deadline_even_with_no_folder_named(virtual_time):
    host = provider(time=inf)
    async with at(host, "anthropic") as runtime:
        with anyio.move_on_after(HOUR):
            await on_time(runtime)
        rows = await on_time(runtime)
    assert anyio.current_time() <= WITHIN
    check_once(host, rows, 20)


async def test_a_batch_for_another_upstream_model_is_cancelled(virtual_time, tmp_path):
    host = provider(time=HOUR)
    host.default = lambda request: Answer(request.body["model"])
    async with at(host, upstream_model="old") as runtime:
        with anyio.move_on_after(60):
            await on_time(runtime, resume=tmp_path, within=12 * HOUR)
    async with at(host, upstream_model="new") as runtime:
        rows = await on_time(runtime, resume=tmp_path, within=12 * HOUR)
    assert {row.text for row in rows} == {"new"} and len(host.paid) <= 21 and not host.stored


async def test_a_batch_of_a_model_that_has_left_the_config_holds_up_no_run(virtual_time, tmp_path):
    host = provider(time=HOUR)
    async with at(host) as runtime:
        with anyio.move_on_after(60):
            await on_time(runtime, resume=tmp_path, within=12 * HOUR)
    async with at(host, model="other") as runtime:
        rows = await runtime.map(table(2), "{q}", resume=tmp_path)
    assert [row.model for row in rows] == ["other"] * 2 and anyio.current_time() < 120


async def test_calls_that_prove_slow_are_still_on_time(virtual_time):
    host = provider(time=inf)
    host.default = lambda request: Answer(question(request), delay=50)
    async with at(host, "anthropic") as runtime:
        check_once(host, await on_time(runtime, 60, concurrency=1), 60)


@pytest.mark.parametrize(("count", "hours"), [(240, 3), (500, 7)])
async def test_long_answers_under_a_limit_never_go_back_to_a_stall(virtual_time, count, hours):
    host = provider(time=inf)
    host.default = lambda request: Answer(question(request), usage=seawall.Usage(10, 1000))
    async with at(host, "anthropic", output_tokens_per_minute=2000) as runtime:
        rows = await runtime.map(table(count), "{q}", max_tokens=1000, within=3 * HOUR)
    check_once(host, rows, count)
    assert anyio.current_time() < hours * HOUR


@pytest.mark.parametrize("within", [HOUR, WITHIN])
async def test_a_fallback_answers_in_an_outage(virtual_time, within):
    down, other = provider(Flex()), provider()
    down.default = Fail(503)
    async with running({"a": down, "b": other}) as runtime:
        rows = await on_time(runtime, 30, within=within, model="a")
    assert [row.model for row in rows] == ["b"] * 30


async def test_a_map_that_has_finished_leaves_no_answers_for_the_next(virtual_time):
    host = provider(time=60)
    host.on_batch_request = lambda method, *_: Fail(503) if method == "DELETE" else None
    async with at(host) as runtime:
        await on_time(runtime, 2)
        assert host.stored
        host.on_batch_request = None
        await on_time(runtime, 2)
    assert len(host.paid) == 4 and not host.stored
