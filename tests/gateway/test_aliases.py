"""Aliases and disabled endpoints, as the gateway's clients meet them."""

import anyio
import pytest
from msgspec.structs import replace

from seawall.lab import Answer, Provider
from tests.gateway.gateways import BODIES, CHAT, MESSAGES, NORTH, Visit, bearer, in_memory

ALIASES = {"fast": "a", "smart": "b"}


def gateway(models, providers=None, **sections):
    tenants = {"north": {"key_env": "NORTH_KEY", "models": models}}
    providers = providers or {"a": Provider(), "b": Provider()}
    return in_memory(providers, aliases=ALIASES, tenants=tenants, **sections)


async def ask(client, model):
    response = await client.post(CHAT, json=BODIES[CHAT] | {"model": model})
    return response.headers.get("x-seawall-model", response.status_code)


@pytest.mark.parametrize(("listed", "after"), [("a", 404), ("fast", "b")])
async def test_an_alias_never_widens_what_a_tenant_may_use(virtual_time, listed, after):
    async with gateway([listed]) as client:
        names = [each["id"] for each in (await client.get("/v1/models")).json()["data"]]
        assert names == ["a", "fast"]
        assert [await ask(client, name) for name in ("a", "fast", "smart")] == ["a", "a", 404]
        assert await ask(client, ["fast"]) == 400
        await client.runtime.reload(replace(client.runtime.config, aliases={"fast": "b"}))
        assert await ask(client, "fast") == after
        assert await ask(client, "a") == ("a" if listed == "a" else 404)


async def test_repointing_a_tenants_alias_loses_no_waiting_call(virtual_time):
    providers = {"a": Provider(default=Answer("A", delay=0.2)), "b": Provider()}
    sections = {"endpoints": {"a": {"max_concurrency": 1}}, "fallback": {"fallbacks": {}}}
    async with gateway(["fast"], providers, **sections) as client:
        body = BODIES[CHAT] | {"model": "fast"}
        visits = [Visit(client.gateway, CHAT, body, bearer(NORTH)) for _ in range(3)]
        async with anyio.create_task_group() as tasks:
            for visit in visits:
                tasks.start_soon(visit.run)
            await anyio.sleep(0.1)
            await client.runtime.reload(replace(client.runtime.config, aliases={"fast": "b"}))
    assert [visit.status for visit in visits] == [200] * 3 and not providers["b"].requests


async def test_a_disabled_model_is_unavailable_and_is_sent_no_count(virtual_time):
    providers = {"a": Provider(), "b": Provider()}
    endpoints = {"a": {"enabled": False, "dialect": "anthropic"}}
    async with gateway(["a"], providers, endpoints=endpoints) as client:
        assert [await ask(client, name) for name in ("a", "fast")] == [503, 503]
        counted = await client.post(f"{MESSAGES}/count_tokens", json=BODIES[MESSAGES])
        assert counted.headers["x-seawall-estimated"] == "true"
    assert not providers["a"].requests
