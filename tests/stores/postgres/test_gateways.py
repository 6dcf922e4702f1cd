"""Keys, budgets and shared limits together, also behind PgBouncer."""

import anyio
import pytest

from seawall import Usage
from seawall.lab import Answer, Provider
from seawall.stores import open_store
from tests.gateway.gateways import BODIES, CHAT, bearer, in_memory


@pytest.mark.parametrize("way", ["postgres", "pgbouncer"])
async def test_two_gateways_keep_to_one_budget_and_one_limit(request, way):
    url, open_now, peak, statuses = request.getfixturevalue(f"{way}_url"), [], [], []
    async with open_store(url).keys() as keys:
        key = await keys.create("acme", "ci")

    async def answer(received):
        open_now.append(received)
        peak.append(len(open_now))
        await anyio.sleep(0.02)
        open_now.pop()
        return Answer("Hi", usage=Usage(1, 100))

    async def call(client):
        got = await client.post(CHAT, json=BODIES[CHAT] | {"max_tokens": 100}, headers=bearer(key))
        statuses.append(got.status_code)

    sections = {
        "endpoints": {"a": {"price": {"input": 0, "output": 10_000}, "max_concurrency": 2}},
        "tenants": {"acme": {"budget": {"usd": 10, "per": "week"}}},
        "store": url,
    }
    async with (
        in_memory({"a": Provider(default=answer)}, **sections) as one,
        in_memory({"a": Provider(default=answer)}, **sections) as two,
        anyio.create_task_group() as tasks,
    ):
        for client in [one, two] * 8:
            tasks.start_soon(call, client)
    async with in_memory({"a": Provider()}, **sections) as later:
        [row] = await later.runtime.spending(by=["tenant", "key"])
    assert sorted(statuses) == [200] * 10 + [429] * 6 and max(peak) <= 2
    assert (row.tenant, row.key, row.cost) == ("acme", "ci", pytest.approx(10))
