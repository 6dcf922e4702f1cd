"""What a budget makes of a batch, whose cost is known only hours after it is sent."""

from math import inf

import anyio
import pytest

import seawall
from seawall.lab import SimulatedTransport
from tests.durability.tiers.support import HOUR, PRICE, ROW, provider, table, tiers
from tests.durability.workers.support import until

ASKED = {"max_tokens": 5, "tenant": "t", "within": 6 * HOUR}


def opened(host, usd, store):
    config = {
        "endpoints": {"m": {"base_url": "http://m/v1", "price": PRICE}},
        "tenants": {"t": {"budget": {"usd": usd, "per": "month"}}},
    }
    return seawall.open_runtime(config, transport=SimulatedTransport({"m": host}), store=store)


async def spent(runtime):
    return {row.model: row.cost for row in await runtime.spending()}


async def test_the_most_that_a_batch_can_cost_is_held_until_it_has_ended(virtual_time, tmp_path):
    host = provider()
    async with opened(host, 10, tmp_path / "spent") as runtime:
        with anyio.move_on_after(60):
            await runtime.map(table(20), "{q}", resume=tmp_path, **ASKED)
    async with opened(host, 10, tmp_path / "spent") as runtime:
        assert (await spent(runtime))["(in batches)"] > 20 * ROW / 2
        await runtime.map(table(20), "{q}", resume=tmp_path, **ASKED)
        assert await spent(runtime) == {"m": pytest.approx(20 * ROW / 2)}
        assert [row.attempts for row in await runtime.spending()] == [20]


async def test_a_small_budget_is_used_in_several_batches_and_leaves_room_for_calls(virtual_time):
    host = provider(time=60)
    async with opened(host, 0.3, ":memory:") as runtime, anyio.create_task_group() as tasks:

        async def call():
            await anyio.sleep(30)
            await runtime.generate("now", tenant="t", max_tokens=5)

        tasks.start_soon(call)
        await runtime.map(table(100), "{q}", **ASKED)
    assert tiers(host) == {"batch": 100, "standard": 1}
    assert sum(each.path == "/v1/files" for each in host.batch_requests) > 3


@pytest.mark.parametrize("batches", [{"time": 60}, {"time": inf}])
async def test_no_more_than_the_budget_is_spent(virtual_time, batches):
    host = provider(**batches)
    async with opened(host, 0.03, ":memory:") as runtime:
        with pytest.raises(seawall.AgentError, match="has spent") as raised:
            await runtime.map(table(200), "{q}", **ASKED | {"within": 2 * HOUR})
        bill = sum(ROW / (2 if tier == "batch" else 1) for tier, _ in host.paid)
        assert 0.025 < bill <= 0.03 + 1e-9 and (await spent(runtime))["m"] == pytest.approx(bill)
    assert raised.value.metadata["rows"].cost == pytest.approx(bill)


async def test_another_process_takes_no_refund_for_a_loss(store, tmp_path, caplog):
    host = provider(time=inf, validation=0)
    async with opened(host, 10, store) as runtime, opened(host, 10, store) as other:

        async def watch():
            await until(lambda: any(each.path == "/v1/batches" for each in host.batch_requests))
            await other.generate("now", tenant="t", max_tokens=5)
            assert "(in batches)" in await spent(other)
            host.batches = seawall.lab.Batches(time=0, validation=0)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await runtime.map(table(10), "{q}", resume=tmp_path / "map", **ASKED)
        await spent(runtime)
        for _ in range(2):
            await other.generate("now", tenant="t", max_tokens=5)
            books = await spent(other)
    assert books == {"m": pytest.approx(8 * ROW)} and "restored" not in caplog.text


async def test_a_batchs_rows_are_charged_back_to_their_tags(virtual_time):
    async with opened(host := provider(), 10, ":memory:") as runtime:
        for project, count in (("x", 20), ("y", 10)):
            await runtime.map(table(count), "{q}", tags={"project": project}, **ASKED)
        rows = await runtime._bookkeeper.read(by=["endpoint", "tag"])
    assert tiers(host) == {"batch": 30}
    assert [(row.endpoint, row.tags, row.attempts, row.cost) for row in rows] == [
        ("m", {"project": "x"}, 20, pytest.approx(20 * ROW / 2)),
        ("m", {"project": "y"}, 10, pytest.approx(10 * ROW / 2)),
    ]


async def test_a_batch_has_the_price_of_its_own_replica_on_a_shared_account(virtual_time, tmp_path):
    def replicas(*names):
        prices = {"cheap": {"input": 1, "output": 1}, "dear": PRICE}
        shared = {"base_url": "http://m/v1", "model": "m", "upstream_model": "m"}
        config = {"endpoints": {name: shared | {"price": prices[name]} for name in names}}
        return seawall.open_runtime(config, transport=network, store=":memory:")

    network = SimulatedTransport({"m": provider()})
    async with replicas("dear") as runtime:
        with anyio.move_on_after(60):
            await runtime.map(table(20), "{q}", resume=tmp_path, **ASKED)
    async with replicas("cheap", "dear") as runtime:
        await runtime.map(table(20), "{q}", resume=tmp_path, **ASKED)
        assert await spent(runtime) == {"m": pytest.approx(20 * ROW / 2)}
