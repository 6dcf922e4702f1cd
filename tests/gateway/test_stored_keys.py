"""Keys that are made and revoked while gateways run."""

import json
import signal
import time
from contextlib import ExitStack

import anyio
import httpx
import pytest

from seawall.lab import Answer, Provider
from seawall.stores import open_store
from tests.cli.commands import seawall, serving, write_config
from tests.durability.workers.support import until
from tests.gateway.gateways import (
    BODIES,
    CHAT,
    KEYED,
    KEYS,
    NORTH,
    Visit,
    bearer,
    in_memory,
    process,
)
from tests.support import config_for

TENANTS = {"tenants": {"acme": {"models": ["a"]}, "other": {}}}


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return str(tmp_path / "keys.db")


async def create(store, tenant="acme", name="ci", expires=None):
    async with open_store(store).keys() as keys:
        return await keys.create(tenant, name, expires)


async def revoke(store, name="ci"):
    async with open_store(store).keys() as keys:
        await keys.revoke(lambda key: key.name == name)


def post(client, key, **change):
    return client.post(CHAT, json=BODIES[CHAT] | change, headers=bearer(key))


def logged(client, event):
    return until(lambda: [each for each in client.log if each["event"] == event])


async def test_a_key_is_rotated_with_no_gap_and_no_reload(store):
    old = await create(store, name="old")
    async with in_memory({"a": Provider(), "b": Provider()}, store=store, **TENANTS) as client:
        assert [(await post(client, key)).status_code for key in (old, "none")] == [200, 401]
        new = await create(store, name="new")
        [created] = await logged(client, "key_created")
        assert [(await post(client, key)).status_code for key in (old, new)] == [200, 200]
        assert (await post(client, new, model="b")).status_code == 404
        await revoke(store, "old")
        [revoked] = await logged(client, "key_revoked")
        assert (await post(client, new)).is_success
        assert "has been revoked" in (await post(client, old)).text
    assert [(each["tenant"], each["key"]) for each in (created, revoked, *client.log[-2:])] == [
        ("acme", name) for name in ("new", "old", "new", "old")
    ]
    assert client.log[-1]["status"] == 401 and "sk-seawall" not in json.dumps(client.log)


@pytest.mark.parametrize("where", ["endpoint", "tenant"])
async def test_a_revocation_ends_that_keys_waiting_calls_alone(tmp_path, where):
    store, gate, one = str(tmp_path / "keys.db"), anyio.Event(), {"max_concurrency": 1}
    gone, kept = await create(store), await create(store, name="kept")

    async def held(request):
        await gate.wait()
        return Answer("Hi")

    provider = Provider(default=held)
    limits = {"endpoints": {"a": one}} if where == "endpoint" else {"tenants": {"acme": one}}
    async with in_memory({"a": provider}, store=store, **TENANTS | limits) as client:
        sent, *waiting, other = (
            Visit(client.gateway, CHAT, BODIES[CHAT] | {"stream": stream}, bearer(key))
            for key, stream in ((gone, False), (gone, False), (gone, True), (kept, False))
        )
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sent.run)
            await until(lambda: provider.requests)
            for each in (*waiting, other):
                tasks.start_soon(each.run)
            await anyio.wait_all_tasks_blocked()
            await revoke(store)
            await until(lambda: all(each.status for each in waiting))
            gate.set()
    assert [each.status for each in (sent, *waiting, other)] == [200, 401, 401, 200]
    assert len(provider.requests) == 2


async def test_a_key_expires_by_itself_and_the_gateway_stays_closed(tmp_path, monkeypatch):
    store, clock = str(tmp_path / "keys.db"), time.time
    key = await create(store, expires=clock() + 3600)
    async with in_memory({"a": Provider()}, store=store, **TENANTS) as client:
        assert (await post(client, key)).is_success
        monkeypatch.setattr(time, "time", lambda: clock() + 3601)
        await logged(client, "key_expired")
        assert "has expired" in (await post(client, key)).text
        assert (await post(client, "none")).status_code == 401
    async with in_memory({"a": Provider()}, store=store, **TENANTS) as client:
        assert (await post(client, "none")).status_code == 401
    assert [each["event"] for each in client.log] == ["request"]


async def test_a_key_is_good_only_while_its_tenant_is_in_the_config(tmp_path):
    key = await create(store := str(tmp_path / "keys.db"))
    async with in_memory({"a": Provider()}, store=store, **KEYED) as client:
        assert "not in the gateway's config" in (await post(client, key)).text
        assert (await post(client, NORTH)).is_success
        await client.gateway.reload(config_for(["a"], **TENANTS))
        assert (await post(client, key)).is_success
        await client.gateway.reload(config_for(["a"]))
        assert (await post(client, key)).status_code == 401


async def test_a_variable_does_not_bring_back_a_revoked_key(tmp_path, monkeypatch):
    monkeypatch.setenv("NORTH_KEY", key := await create(store := str(tmp_path / "k.db"), "north"))
    await revoke(store)
    async with in_memory({"a": Provider()}, store=store, **KEYED) as client:
        assert (await post(client, key)).status_code == 401


async def test_the_first_key_closes_an_open_gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("SEAWALL_STORE", store := str(tmp_path / "keys.db"))
    async with in_memory({"a": Provider()}, **TENANTS) as client:
        assert (await post(client, "none")).is_success and not open_store(store).exists()
        await create(store)
        await logged(client, "key_created")
        assert (await post(client, "none")).status_code == 401


async def test_keys_can_be_required_before_there_are_any(virtual_time):
    async with in_memory({"a": Provider()}, gateway={"require_keys": True}) as client:
        assert (await post(client, "none")).status_code == 401


@pytest.mark.parametrize("sections", [{}, KEYED])
async def test_a_store_that_cannot_be_read_lets_no_stranger_in(tmp_path, monkeypatch, sections):
    (tmp_path / "keys.db").write_text("no database" * 99)
    monkeypatch.setenv("SEAWALL_STORE", str(tmp_path / "keys.db"))
    async with in_memory({"a": Provider()}, **sections) as client:
        assert (await post(client, "none")).status_code == 503
        assert (await post(client, NORTH)).status_code == (200 if sections else 503)
        probes = [(await client.get(path)).status_code for path in ("/healthz", "/readyz")]
        assert probes == [200, 503]


async def test_known_keys_work_while_the_store_is_away(redis_server):
    key, operator = await create(redis_server.url), {"gateway": KEYED["gateway"]}
    async with in_memory(
        {"a": Provider()}, store=redis_server.url, **TENANTS, **operator
    ) as client:

        async def shows(value):
            page = await client.get("/metrics", headers=bearer(KEYS["OPERATOR_KEY"]))
            return f"seawall_store_up {value}" in page.text

        assert await shows(1)
        redis_server.kill()
        await until(lambda: shows(0))
        assert [(await post(client, each)).status_code for each in (key, "no")] == [200, 401]
        redis_server.start()
        await until(lambda: shows(1))


def test_the_command_reaches_every_running_gateway(tmp_path, store):
    def keys(*arguments):
        status, out, err = seawall(tmp_path, "keys", *arguments, "--store", store)
        assert status == 0, err
        return out.strip()

    def all_give(status, key):
        deadline = time.monotonic() + 30
        for server in servers:
            while client.get(f"{server.url}/v1/models", headers=bearer(key)).status_code != status:
                assert time.monotonic() < deadline

    with serving(Provider()) as [url], ExitStack() as stack:
        write_config(tmp_path, {"a": url}, gateway={"require_keys": True}, **TENANTS)
        servers = [stack.enter_context(process(tmp_path, "--store", store)) for _ in range(2)]
        client = stack.enter_context(httpx.Client(trust_env=False))
        all_give(200, key := keys("create", "acme", "--name", "ci"))
        keys("revoke", "acme", "--name", "ci")
        all_give(401, key)
        for server in servers:
            server.send_signal(signal.SIGTERM)
            events = [json.loads(line)["event"] for line in server.communicate()[0].splitlines()]
            assert [each for each in events if each != "request"] == ["key_created", "key_revoked"]
