"""What an operator can alert on, and a tenant's own balance and bill."""

from datetime import UTC, datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

import seawall
from seawall import Usage
from seawall.lab import Answer, Fail, Provider
from tests.gateway.gateways import BODIES, CHAT, KEYED, OPERATOR, SOUTH, bearer, in_memory

BUDGET = {"key_env": "NORTH_KEY", "budget": {"usd": 10, "per": "month"}}
BUDGETED = KEYED | {
    "tenants": KEYED["tenants"] | {"north": BUDGET},
    "endpoints": {"a": {"price": {"input": 1000, "output": 1000}}},
    "store": ":memory:",
}


async def scraped(client):
    page = await client.get("/metrics", headers=bearer(OPERATOR))
    families = text_string_to_metric_families(page.text)
    samples = (each for family in families for each in family.samples)
    return {(s.name.removeprefix("seawall_"), *s.labels.values()): s.value for s in samples}


async def test_models_have_their_times_fallbacks_and_cache_hits(virtual_time):
    cached = Answer(["A", "B"], delay=2, chunk_delay=5, usage=Usage(100, 5, cached_tokens=80))
    providers = {"a": Provider(cached, default=Fail(404)), "b": Provider(Answer("Hi"), Fail(400))}
    async with in_memory(providers, **KEYED) as client:
        for stream in (True, False, False):
            await client.post(CHAT, json=BODIES[CHAT] | {"stream": stream})
        values = await scraped(client)
    counts = ("fallbacks", "cache_hits", "cached_tokens", "failures")
    assert [values[f"model_{name}_total", "a"] for name in counts] == [1, 1, 80, 1]
    first, whole = "model_first_token_seconds", "model_call_seconds"
    assert [values[f"{first}_bucket", "a", le] for le in ("1", "2.5", "+Inf")] == [0, 1, 1]
    assert [values[f"{whole}_bucket", "a", le] for le in ("5", "10")] == [2, 3]
    assert values[f"{whole}_sum", "a"] == pytest.approx(7)


async def test_no_client_can_add_a_label(virtual_time):
    async def call(client, number):
        headers = {"x-seawall-tags": f"t{number}=1", "x-seawall-tenant": f"t{number}"}
        for model in ("a", f"m{number}"):
            body = BODIES[CHAT] | {"model": model, "user": f"u{number}"}
            await client.post(CHAT, json=body, headers=headers)

    async with in_memory({"a": Provider()}, **KEYED) as client:
        await call(client, 1)
        before = await scraped(client)
        await call(client, 2)
        assert (await scraped(client)).keys() == before.keys()


async def test_a_failed_reload_shows_until_one_succeeds(virtual_time):
    async def state():
        values = await scraped(client)
        return values["config_reload_failed",], values["config_reload_failures_total",]

    async with in_memory({"a": Provider()}, **KEYED) as client:
        assert await state() == (0, 0)
        with pytest.raises(seawall.ValidationError):
            await client.gateway.reload({"endpoints": 1})
        assert await state() == (1, 1)
        await client.gateway.reload(client.runtime.config)
        assert await state() == (0, 1)


async def test_a_tenant_reads_its_own_balance_and_no_other(virtual_time):
    async with in_memory(
        {"a": Provider(Answer("Hi", usage=Usage(1000, 500)))}, **BUDGETED
    ) as client:
        await client.post(CHAT, json=BODIES[CHAT] | {"max_tokens": 500})
        own = (await client.get("/v1/balance")).json()
        other = await client.get(
            "/v1/balance", headers=bearer(SOUTH) | {"x-seawall-tenant": "north"}
        )
        assert (await client.get("/v1/balance", headers=bearer("none"))).status_code == 401
        values = await scraped(client)
    resets_at = datetime.fromisoformat(own["budget"].pop("resets_at"))
    assert resets_at > datetime.now(UTC) and resets_at.day == 1
    budget = {"usd": 10, "per": "month", "spent": 1.5, "left": 8.5}
    assert own == {"tenant": "north", "budget": budget}
    assert other.json() == {"tenant": "south", "budget": None}
    assert [values[f"tenant_budget{it}_dollars", "north"] for it in ("", "_left")] == [10, 8.5]
    assert values["store_up",] == 1


async def test_the_bill_has_each_requests_key_user_and_tags(virtual_time):
    provider = Provider(default=Answer("Hi", usage=Usage(1000, 500)))
    async with in_memory({"a": provider}, **BUDGETED) as client:
        for stream in (False, True):
            body = BODIES[CHAT] | {"user": "u7", "stream": stream, "max_tokens": 500}
            await client.post(CHAT, json=body, headers={"x-seawall-tags": "job=etl,canary"})
        [row] = await client.runtime.spending(by=["key", "user", "tag"])
    assert (row.key, row.user, row.tags) == ("NORTH_KEY", "u7", {"job": "etl", "canary": "true"})
    assert row.cost == sum(line["cost"] for line in client.log) == 3
