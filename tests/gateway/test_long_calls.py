"""Pings, clients that leave, draining and mounting."""

import itertools

import anyio
import httpx
import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

import seawall
from seawall.lab import Answer, Fail, Hang, Provider
from tests.gateway.gateways import BODIES, CHAT, MESSAGES, RESPONSES, Visit, in_memory

CODEX = {"user-agent": "codex_exec/0.177"}


@pytest.mark.parametrize(
    ("path", "headers", "ping"),
    [
        (CHAT, {}, b": ping"),
        (MESSAGES, {}, b"event: ping"),
        (RESPONSES, {}, b": ping"),
        (RESPONSES, CODEX, b"event: keepalive"),
    ],
)
async def test_a_stream_is_never_silent_for_long(virtual_time, path, headers, ping):
    async with in_memory({"a": Provider(Answer(["A", "B"], delay=35, chunk_delay=35))}) as client:
        visit = await Visit(client.gateway, path, BODIES[path] | {"stream": True}, headers).run()
    times = [0, *(at for at, _ in visit.pieces)]
    assert round(times[-1], 6) >= 70 and max(b - a for a, b in itertools.pairwise(times)) < 10.5
    assert visit.pieces[0][1].startswith(ping) and '"B"' in visit.text


@pytest.mark.parametrize("after", [0.01, 15])
@pytest.mark.parametrize(
    ("stream", "step"), [(False, Hang()), (True, Hang()), (True, Answer("A", then=Hang()))]
)
async def test_a_client_that_leaves_cancels_its_call(virtual_time, stream, step, after):
    provider = Provider(default=step)
    async with in_memory({"a": provider}) as client, anyio.create_task_group() as tasks:
        visit = Visit(client.gateway, CHAT, BODIES[CHAT] | {"stream": stream})
        tasks.start_soon(visit.run)
        await anyio.sleep(after)
        assert provider.in_flight == 1
        visit.leave.set()
        await anyio.sleep(0.2)
        assert provider.in_flight == 0
        use = (await client.get("/statistics")).json()["tenants"][""]
        assert (use["cancelled"], use["open"], use["held_bytes"]) == (1, 0, 0)


async def test_a_body_that_never_ends_is_refused(virtual_time):
    async with in_memory({"a": Provider()}) as client:
        visit = await Visit(client.gateway, CHAT, BODIES[CHAT], is_whole=False).run()
    assert (visit.status, visit.pieces[0][0]) == (408, pytest.approx(60))


async def test_draining_lets_calls_finish_and_then_fails_the_rest(virtual_time):
    provider = Provider(Answer("Done", delay=3), Hang(), Answer("Half", then=Hang()))
    async with in_memory({"a": provider}) as client, anyio.create_task_group() as tasks:
        visits = [Visit(client.gateway, CHAT, BODIES[CHAT] | {"stream": n == 2}) for n in range(3)]
        for visit in visits:
            tasks.start_soon(visit.run)
            await anyio.sleep(0.1)
        tasks.start_soon(client.gateway.drain, 5)
        await anyio.sleep(1)
        late = await client.post(CHAT, json=BODIES[CHAT])
        assert (late.status_code, late.headers["x-should-retry"]) == (503, "true")
        assert [(await client.get(each)).status_code for each in ("/healthz", "/readyz")] == [
            200,
            503,
        ]
    assert [each.status for each in visits] == [200, 503, 200]
    assert "Half" in visits[2].text and "the gateway stopped" in visits[2].text


async def test_codex_gets_an_overflow_as_the_event_that_it_heeds(virtual_time):
    provider = Provider(default=Fail(400, "too long", "context_length_exceeded"))
    body = BODIES[RESPONSES] | {"stream": True}
    async with in_memory({"a": provider}) as client:
        assert (await client.post(RESPONSES, json=body)).status_code == 400
        text = (await client.post(RESPONSES, json=body, headers=CODEX)).text
    assert text.startswith("event: response.failed") and "context_length_exceeded" in text


async def test_a_request_with_mcp_servers_is_sent_once(virtual_time):
    provider = Provider(Fail(500))
    body = BODIES[MESSAGES] | {"mcp_servers": [{"type": "url", "url": "http://mcp", "name": "m"}]}
    async with in_memory({"a": provider}, endpoints={"a": {"dialect": "anthropic"}}) as client:
        assert (await client.post(MESSAGES, json=body)).status_code == 500
    assert len(provider.requests) == 1


async def test_a_host_can_mount_it():
    async with in_memory({"a": Provider()}) as inner:
        app = FastAPI()
        app.mount("/llm", inner.gateway)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            response = await client.post(f"http://localhost/llm{CHAT}", json=BODIES[CHAT])
    assert "Hello" in response.text


@pytest.mark.parametrize(("status", "estimated"), [(200, "false"), (404, "true")])
async def test_tokens_are_counted_by_the_provider_if_it_can(status, estimated):
    def provider(request):
        assert request.url == "http://a/v1/messages/count_tokens"
        assert b'"model":"claude"' in request.content and request.headers["anthropic-beta"] == "b"
        return httpx.Response(status, json={"input_tokens": 77} if status == 200 else {})

    endpoint = {"base_url": "http://a/v1", "dialect": "anthropic", "upstream_model": "claude"}
    config, wire = {"endpoints": {"a": endpoint}}, httpx.MockTransport(provider)
    async with seawall.open_runtime(config, transport=wire) as runtime:
        path, gateway = f"{MESSAGES}/count_tokens", seawall.Gateway(runtime)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway)) as client:
            response = await client.post(
                f"http://localhost{path}", json=BODIES[MESSAGES], headers={"anthropic-beta": "b"}
            )
    assert response.headers["x-seawall-estimated"] == estimated
    assert response.json()["input_tokens"] == (77 if status == 200 else 2)


async def test_prometheus_can_read_the_metrics(virtual_time):
    async with in_memory({"a": Provider(Answer("Hi", delay=2))}) as client:
        await client.post(CHAT, json=BODIES[CHAT], headers={"x-seawall-tenant": 'a"b\\'})
        await client.post(CHAT, json={})
        families = text_string_to_metric_families((await client.get("/metrics")).text)
    values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert values["seawall_tenant_calls_total", 'a"b\\'] == 1
    assert values["seawall_gateway_refused_total", "400"] == 1
    assert values["seawall_endpoint_successes_total", "a", "a"] == 1
    assert [values["seawall_call_seconds_bucket", le] for le in ("1", "2.5", "+Inf")] == [0, 1, 1]
