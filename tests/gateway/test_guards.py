"""What a client of the gateway cannot do."""

import json
import logging
from functools import partial

import anyio
import pytest

import seawall
from fuzz.samples import STREAMS
from seawall.lab import Answer, Fail, Provider, Raw
from tests.gateway.gateways import (
    BODIES,
    CHAT,
    HI,
    KEYED,
    MESSAGES,
    NORTH,
    OPERATOR,
    RESPONSES,
    SOUTH,
    bearer,
    in_memory,
)

JSON = {"content-type": "application/json"}

pytestmark = pytest.mark.usefixtures("virtual_time")


def north(**settings):
    return KEYED | {"tenants": KEYED["tenants"] | {"north": {"key_env": "NORTH_KEY", **settings}}}


async def test_a_request_chooses_no_url_key_header_or_option():
    provider, events = Provider(), []
    endpoints = {"a": {"api_key_env": "PROVIDER_KEY"}}
    async with in_memory({"a": provider}, endpoints=endpoints, **KEYED) as client:
        client.runtime.subscribe(events.append)
        for name in ("api_base", "base_url", "api_key", "extra_headers", "aws_region", "fallbacks"):
            assert (await client.post(CHAT, json=BODIES[CHAT] | {name: "b"})).status_code == 400
        assert provider.requests == []
        options = {"tenant": "south", "request_class": "background", "timeout": 1e-9}
        headers = {"x-seawall-tenant": "south", "openai-organization": "o", "cookie": "c"}
        assert (await client.post(CHAT, json=BODIES[CHAT] | options, headers=headers)).is_success
    assert (events[-1].tenant, events[-1].request_class) == ("north", "foreground")
    [sent] = provider.requests
    assert sent.headers["authorization"] == "Bearer sk-provider-0123456789"
    assert not sent.headers.keys() & headers.keys()


async def test_every_path_but_health_needs_a_key():
    async with in_memory({"a": Provider()}, **KEYED) as client:
        del client.headers["authorization"]
        paths = (
            *BODIES,
            "/v1/embeddings",
            "/v1/models",
            "/metrics",
            "/statistics",
            "/",
            "/healthz/",
        )
        for path in paths:
            for method in ("GET", "POST"):
                for host in ("localhost", "localhost:1/healthz?"):
                    response = await client.request(method, path, headers={"host": host})
                    assert response.status_code == 401
        for path in ("/healthz", "/readyz"):
            assert (await client.get(path)).json() == {"status": "ok"}


async def test_only_the_whole_key_will_do():
    async with in_memory({"a": Provider()}, **KEYED) as client:
        for key in (NORTH[:-1], NORTH + "x", NORTH.upper(), "' OR 1=1 --", "", OPERATOR):
            assert (await client.get("/v1/models", headers=bearer(key))).status_code == 401
        assert (
            await client.get("/v1/models", headers={"authorization": b"Bearer \xff"})
        ).status_code == 401
        assert (
            await client.get("/v1/models", headers=bearer("x") | {"x-api-key": NORTH})
        ).is_success


async def test_no_route_changes_anything():
    async with in_memory({"a": Provider()}) as client:
        for path in ("/config", "/reload", "/statistics", "/v1/models", "/x/v1/chat/completions"):
            assert (await client.post(path, json=BODIES[CHAT])).status_code == 404
        assert (await client.delete(CHAT)).status_code == 405
        assert (await client.get(RESPONSES, headers={"upgrade": "websocket"})).status_code == 426


async def test_host_and_origin_and_content_type_are_checked():
    provider = Provider()
    async with in_memory({"a": provider}, gateway={"hosts": ["llm.internal"]}) as client:
        for headers, status in (
            ({"host": "rebound.example"}, 403),
            ({"host": "localhost.example:80"}, 403),
            ({"origin": "https://page.example"}, 403),
            ({"origin": "null"}, 403),
            ({"content-type": "text/plain"}, 415),
        ):
            response = await client.post(CHAT, json=BODIES[CHAT], headers=headers)
            assert response.status_code == status
            assert "access-control-allow-origin" not in response.headers
        assert provider.requests == []
        for host in ("LLM.internal:80", "[::1]:80", "127.0.0.1"):
            assert (await client.get("/v1/models", headers={"host": host})).is_success


async def test_with_no_keys_a_mounted_app_serves_only_its_own_machine():
    async with in_memory({"a": Provider()}, peer="192.0.2.1") as client:
        assert (await client.post(CHAT, json=BODIES[CHAT])).status_code == 403
        assert (await client.get("/statistics")).status_code == 403


async def test_keys_stay_out_of_errors_and_logs(caplog):
    caplog.set_level(logging.DEBUG)
    provider = Provider(default=Fail(401, "Incorrect API key provided: sk-pro***6789"))
    async with in_memory(
        {"a": provider}, endpoints={"a": {"api_key_env": "PROVIDER_KEY"}}, **KEYED
    ) as client:
        failed = await client.post(CHAT, json=BODIES[CHAT])
        refused = await client.post(CHAT, json=BODIES[CHAT], headers=bearer(NORTH + "x"))
    assert (failed.status_code, refused.status_code) == (503, 401)
    assert "6789" not in failed.text + refused.text
    assert NORTH not in caplog.text and "sk-provider" not in caplog.text


async def test_the_key_decides_the_models_and_the_highest_class():
    providers, events = {"a": Provider(), "b": Provider()}, []
    async with in_memory(providers, **north(models=["a"], highest_class="background")) as client:
        client.runtime.subscribe(events.append)
        assert [each["id"] for each in (await client.get("/v1/models")).json()["data"]] == ["a"]
        answers = [
            await client.post(CHAT, json=BODIES[CHAT] | {"model": model})
            for model in ("b", "unknown", "..", "a/../b", "openai/a")
        ]
        assert {(each.status_code, each.text) for each in answers} == {(404, answers[0].text)}
        urgent = {"x-seawall-request-class": "foreground"}
        assert (await client.post(CHAT, json=BODIES[CHAT], headers=urgent)).status_code == 403
        assert (await client.post(CHAT, json=BODIES[CHAT])).is_success
    assert events[-1].request_class == "background" and providers["b"].requests == []


async def test_statistics_are_the_operators_and_hold_no_providers_words():
    provider = Provider(default=Fail(429, "north's prompt", "insufficient_quota"))
    async with in_memory({"a": provider}, **KEYED) as client:
        for number, key in enumerate([NORTH] * 3 + [SOUTH] * 2):
            body = {"model": "a", "messages": [{"role": "user", "content": f"Hi {number}"}]}
            await client.post(CHAT, json=body, headers=bearer(key))
        other = await client.post(CHAT, json=BODIES[CHAT], headers=bearer(SOUTH))
        assert other.status_code == 429 and "north" not in other.text
        for path in ("/statistics", "/metrics"):
            assert (await client.get(path)).status_code == 401
        report = await client.get("/statistics", headers=bearer(OPERATOR))
    assert report.json()["tenants"]["north"]["failures"] == 3
    assert report.json()["endpoints"]["a"]["state"] == "open" and "prompt" not in report.text


async def test_a_session_is_its_tenants_own():
    providers = {name: Provider() for name in "ab"}
    async with in_memory(providers, endpoints={"b": {"model": "a"}}, **KEYED) as client:

        async def home(key, session):
            headers = bearer(key) | {"x-seawall-session": str(session)}
            return (await client.post(CHAT, json=BODIES[CHAT], headers=headers)).headers[
                "x-seawall-endpoint"
            ]

        norths = [await home(NORTH, number) for number in range(20)]
        assert [await home(SOUTH, number) for number in range(20)] != norths
        assert [await home(NORTH, number) for number in range(20)] == norths


@pytest.mark.parametrize("padding", [0, 20_000])
@pytest.mark.slow
async def test_malformed_input_is_sent_nowhere(padding):
    provider, chat = Provider(), {"user": "u" * padding} | BODIES[CHAT]
    changes = (
        *(
            {"messages": each}
            for each in (None, [], "Hi", [1], [{}], [{"role": "user", "content": 1}])
        ),
        *(
            {"model": None},
            {"model": ["a"]},
            {"stream": "yes"},
            {"max_tokens": "9"},
            {"tools": [1]},
        ),
        *({"x": json.loads("[" * 101 + "]" * 101)}, {"x" * 300: 1}),
    )
    whole = json.dumps(chat).encode()
    bodies = [json.dumps(chat | each).encode() for each in changes]
    bodies += [b"", b"[]", whole[:-1], whole.replace(b"Hi", b"\xff"), b'{"x":' + b"[" * 100_000]
    async with in_memory({"a": provider}, **KEYED) as client:
        for body in bodies:
            for path in (CHAT, MESSAGES):
                response = await client.post(path, content=body, headers=JSON)
                assert response.status_code == 400, body[-80:]
                assert response.json()["error"]["message"]
    assert provider.requests == []


async def test_a_body_past_a_limit_is_refused():
    async def endless():
        while True:
            yield b" " * 2**20

    async with in_memory({"a": Provider()}, gateway={"max_body_bytes": 2**22}) as client:
        for content in (b" " * (2**22 + 1), endless(), b'{"x":[' + b"[]," * 2**20 + b"1]}"):
            assert (await client.post(CHAT, content=content, headers=JSON)).status_code == 413


async def test_an_image_is_passed_on_and_never_fetched():
    providers = {"a": Provider(), "images": Provider()}
    part = {"type": "image_url", "image_url": {"url": "http://images/cat.png"}}
    async with in_memory(providers, endpoints={"a": {"dialect": "anthropic"}}) as client:
        await client.post(
            CHAT, json={"model": "a", "messages": [{"role": "user", "content": [part]}]}
        )
    assert "http://images/cat.png" in providers["a"].requests[0].prompt
    assert providers["images"].requests == []


def stored(**echoed):
    reasoning = {"type": "reasoning", "id": "rs_1", "encrypted_content": "cipher", "summary": []}
    text = [{"type": "output_text", "text": "Yes"}]
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": text}
    response = {"id": "resp_1", "object": "response", "status": "completed", **echoed}
    return Raw(200, json.dumps(response | {"output": [reasoning, message]}))


async def test_a_stored_response_is_its_tenants_own():
    provider = Provider(default=stored(metadata={"id": "resp_2"}))
    async with in_memory({"a": provider}, **KEYED) as client:
        first = (await client.post(RESPONSES, json=BODIES[RESPONSES])).json()
        assert first["metadata"] == {"id": "resp_2"}  # an echo earns no tag
        for change in (
            {"previous_response_id": first["id"]},
            {"input": [{"type": "item_reference", "id": first["output"][1]["id"]}]},
            {"input": [{"id": first["output"][1]["id"]}]},
        ):
            body, before = BODIES[RESPONSES] | change, len(provider.requests)
            assert (
                await client.post(RESPONSES, json=body, headers=bearer(SOUTH))
            ).status_code == 403
            assert len(provider.requests) == before
            assert (await client.post(RESPONSES, json=body)).is_success
        assert provider.requests[1].body["previous_response_id"] == "resp_1"

        history = {"model": "a", "input": [*HI, *first["output"], *HI]}
        await client.post(RESPONSES, json=history)
        assert provider.requests[-1].body["input"][1:3] == json.loads(stored().body)["output"]
        await client.post(RESPONSES, json=history, headers=bearer(SOUTH))
        sent = json.dumps(provider.requests[-1].body)
        assert "Yes" in sent and not any(each in sent for each in ("rs_1", "cipher", "msg_1"))


async def test_a_streams_id_is_good_at_any_gateway_with_the_secret():
    async with in_memory({"a": Provider()}, **KEYED) as client:
        text = (await client.post(RESPONSES, json=BODIES[RESPONSES] | {"stream": True})).text
    id = json.loads(text.rpartition("data: ")[2])["response"]["id"]
    for secret, status in (("s", 200), ("another", 403)):
        async with in_memory({"a": Provider()}, secret=secret, **KEYED) as client:
            body = BODIES[RESPONSES] | {"previous_response_id": id}
            assert (await client.post(RESPONSES, json=body)).status_code == status


async def test_an_event_whose_response_is_no_object_is_passed_on():
    *begun, end = STREAMS["responses"]
    events = *begun, {"type": "odd", "response": "null"}, end
    body = "".join(f"data: {json.dumps(each)}\n\n" for each in events)
    provider = Provider(Raw(200, body, {"content-type": "text/event-stream"}))
    endpoints = {"a": {"dialect": "responses"}}
    async with in_memory({"a": provider}, endpoints=endpoints, **KEYED) as client:
        text = (await client.post(RESPONSES, json=BODIES[RESPONSES] | {"stream": True})).text
    sent = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data")]
    assert "null" in [each.get("response") for each in sent]
    assert sent[-1]["type"] == "response.completed"


def said(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("path", "change"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}),
        (RESPONSES, {"conversation": {"id": "conv_1"}}),
        (RESPONSES, {"input": said({"type": "input_file", "file_id": "f"})}),
        (RESPONSES, {"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]}),
        (RESPONSES, {"tools": [{"type": "code_interpreter", "container": "c"}]}),
        (CHAT, {"messages": said({"type": "file", "file": {"file_id": "f"}})}),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}, *HI]}),
        (
            MESSAGES,
            {"messages": said({"type": "image", "source": {"type": "file", "file_id": "f"}})},
        ),
        (MESSAGES, {"container": "c"}),
    ],
)
async def test_other_stored_state_needs_the_operators_leave(path, change):
    provider, body = Provider(), BODIES[path] | change
    endpoints = {"a": {"dialect": "anthropic" if path == MESSAGES else "openai"}}
    async with in_memory(
        {"a": provider}, endpoints=endpoints, **north(stored_state="any")
    ) as client:
        assert (await client.post(path, json=body, headers=bearer(SOUTH))).status_code == 403
        assert provider.requests == []
        assert (await client.post(path, json=body)).is_success


async def test_private_state_cannot_carry_a_reference_in():
    provider = Provider(default=stored())
    async with in_memory(
        {"a": provider}, endpoints={"a": {"dialect": "responses"}}, **KEYED
    ) as client:
        turn = (await client.post(CHAT, json=BODIES[CHAT])).json()["choices"][0]["message"]
        turn["seawall_state"]["output"].append({"type": "item_reference", "id": "msg_9"})
        assert (
            await client.post(CHAT, json={"model": "a", "messages": [*HI, turn, *HI]})
        ).is_success
    sent = json.dumps(provider.requests[-1].body)
    assert "cipher" in sent and "msg_9" not in sent


async def test_a_tools_own_fields_are_not_taken_for_references():
    call = {"type": "tool_use", "id": "t", "name": "open", "input": {"file_id": "f"}}
    result = said({"type": "tool_result", "tool_use_id": "t", "content": "ok"})
    tool = {"name": "open", "input_schema": {"properties": {"container": True}}}
    messages = [*HI, {"role": "assistant", "content": [call]}, *result]
    async with in_memory({"a": Provider()}, **KEYED) as client:
        body = BODIES[MESSAGES] | {"messages": messages, "tools": [tool]}
        assert (await client.post(MESSAGES, json=body)).is_success


@pytest.mark.parametrize(
    ("key", "why"), [("", "not set"), ("short", "at least 16"), (SOUTH, "same key")]
)
async def test_a_bad_key_is_refused_at_load(monkeypatch, key, why):
    async with in_memory({"a": Provider()}, **KEYED) as client:
        monkeypatch.setenv("NORTH_KEY", key)
        with pytest.raises(seawall.ValidationError, match=why):
            await client.gateway.reload(client.runtime.config)
        assert (await client.get("/v1/models")).is_success
        await client.runtime.reload(client.runtime.config)  # a host that goes round the gateway
        assert (await client.get("/v1/models")).status_code == 503


@pytest.mark.parametrize("limit", ["requests", "bytes"])
async def test_one_tenant_cannot_take_all_the_room(virtual_time, monkeypatch, limit):
    gateway = {"max_connections": 4}
    if limit == "bytes":
        monkeypatch.setattr("seawall.gateway.tenant_shares.MAX_HELD_BYTES", 0)
        gateway = {"max_body_bytes": 200}
    provider = Provider(*[Answer("Hi", delay=1)] * 3)
    async with in_memory({"a": provider}, **KEYED | {"gateway": gateway}) as client:
        post = partial(client.post, CHAT, json=BODIES[CHAT])
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(post)
            await anyio.sleep(0.5)
            assert (await post()).status_code == 429
            assert (await post(headers=bearer(SOUTH))).is_success
        assert (await post()).is_success


async def test_a_probe_needs_no_listed_host():
    """HAProxy's plain check sends none, and Traefik's sends the replica's own name."""
    async with in_memory({"a": Provider()}, **KEYED) as client:
        for host in ("", "replica-1:4141"):
            for path in ("/healthz", "/readyz"):
                assert (await client.get(path, headers={"host": host})).status_code == 200
