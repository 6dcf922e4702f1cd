"""The record of each request."""

import json
import os
import signal
import subprocess
from datetime import UTC, datetime

import anyio
import httpx
import pytest

import seawall
from seawall import Usage
from seawall.lab import Answer, Fail, Hang, Provider, Reset
from tests.cli.commands import SEAWALL, environment, serving, write_config
from tests.gateway.gateways import (
    BODIES,
    CHAT,
    KEYED,
    KEYS,
    MESSAGES,
    NORTH,
    OPERATOR,
    RESPONSES,
    SOUTH,
    Visit,
    altered,
    bearer,
    connect,
    in_memory,
    process,
    said,
)
from tests.support import classes, config_for, running

JSON = {"content-type": "application/json"}
PRICE = {"price": {"input": 1, "output": 4}}
PRICED = {"endpoints": {"a": PRICE, "b": PRICE}}
PAID = Answer("Hi", usage=Usage(1000, 500, cached_tokens=200))


def part(record, *names):
    return tuple(record[name] for name in names)


async def test_a_line_tells_the_whole_story(virtual_time):
    providers = {
        "a": Provider(Fail(503, "private words", delay=1, headers={"x-request-id": "one"})),
        "b": Provider(Answer("Hi", delay=2, usage=PAID.usage, headers={"x-request-id": "two"})),
    }
    headers = {"x-seawall-tags": "project=apollo, nightly", "x-request-id": "mine"}
    async with in_memory(providers, fallback={"num_retries": 0}, **PRICED, **KEYED) as client:
        got = await client.post(CHAT, json=BODIES[CHAT] | {"user": "u7"}, headers=headers)
    [line] = client.log
    assert abs(datetime.fromisoformat(line.pop("time")) - datetime.now(UTC)).total_seconds() < 120
    assert got.headers["x-seawall-cost"] == "0.003"
    tokens = {"input_tokens": 1000, "output_tokens": 500, "cost": 0.003}
    assert line == tokens | {
        "event": "request",
        "request_id": got.headers["x-request-id"],
        "client_request_id": "mine",
        "peer": "127.0.0.1",
        "method": "POST",
        "path": CHAT,
        "tenant": "north",
        "key": "NORTH_KEY",
        "user": "u7",
        "tags": {"project": "apollo", "nightly": "true"},
        "model": "a",
        "request_class": "foreground",
        "stream": False,
        "status": 200,
        "outcome": "success",
        "error": None,
        "code": None,
        "reason": None,
        "queued": 0,
        "first_token": None,
        "duration": 3,
        "cached_tokens": 200,
        "estimated": False,
        "attempts": [
            {"endpoint": "a", "model": "a", "outcome": "failure", "provider_request_id": "one"}
            | {"started": 0, "duration": 1, "status": 503, "error": "model_unavailable"}
            | dict.fromkeys(tokens, 0),
            {"endpoint": "b", "model": "b", "outcome": "success", "provider_request_id": "two"}
            | {"started": 1, "duration": 2, "status": None, "error": None}
            | tokens,
        ],
    }


@pytest.mark.parametrize("path", BODIES)
async def test_a_stream_has_its_queueing_its_first_token_and_its_cost(virtual_time, path):
    provider = Provider(default=Answer(["A", "B"], delay=2, chunk_delay=1, usage=PAID.usage))
    async with (
        in_memory({"a": provider}, endpoints={"a": PRICE | {"max_concurrency": 1}}) as client,
        anyio.create_task_group() as tasks,
    ):
        for _ in range(2):
            tasks.start_soon(Visit(client.gateway, path, BODIES[path] | {"stream": True}).run)
    first, second = (part(each, "queued", "first_token", "duration", "cost") for each in client.log)
    assert first == (0, 2, 3, 0.003) and second == (3, 5, 6, 0.003)


async def test_waiting_out_a_rate_limit_counts_as_queueing(virtual_time):
    provider = Provider(Fail(429, retry_after=5, delay=1), Answer("Hi", delay=1))
    async with in_memory({"a": provider}) as client:
        await client.post(CHAT, json=BODIES[CHAT])
    [line] = client.log
    assert line["queued"] >= 5 and line["queued"] == pytest.approx(line["duration"] - 2, abs=1e-3)


@pytest.mark.parametrize(
    ("request_", "status", "error", "tenant"),
    [
        ({"headers": bearer("wrong")}, 401, "invalid_auth", None),
        ({"headers": {"host": "elsewhere"}}, 403, "forbidden", None),
        ({"json": BODIES[CHAT] | {"model": "z"}}, 404, "model_not_found", "north"),
        ({"json": None, "content": "{", "headers": JSON}, 400, "invalid_request", "north"),
        ({"json": {}}, 400, "invalid_request", "north"),
        ({"url": "/v1/nothing"}, 404, "model_not_found", "north"),
        ({"url": "/metrics", "method": "GET"}, 401, "invalid_auth", None),
        ({"headers": {"x-seawall-tags": "a=1,a=2"}}, 400, "invalid_request", "north"),
        ({"headers": {"x-seawall-tags": "=1"}}, 400, "invalid_request", "north"),
        ({"headers": {"x-seawall-tags": "a=" + "b" * 257}}, 400, "invalid_request", "north"),
        ({"headers": {"x-seawall-tags": ",".join("abcdefghijklmnopq")}}, 400, None, "north"),
    ],
)
async def test_a_refusal_is_recorded(virtual_time, request_, status, error, tenant):
    async with in_memory({"a": Provider()}, **KEYED) as client:
        got = await client.request(
            **{"method": "POST", "url": CHAT, "json": BODIES[CHAT]} | request_
        )
    [line] = client.log
    assert part(line, "request_id", "status") == (got.headers["x-request-id"], status)
    assert part(line, "outcome", "tenant", "attempts") == ("refused", tenant, [])
    assert line["error"] == (error or "invalid_request")
    assert line["reason"] == got.json()["error"]["message"]


async def test_a_spent_budget_is_a_refusal(virtual_time):
    tenants = {"north": {"key_env": "NORTH_KEY", "budget": {"usd": 0, "per": "day"}}}
    options = {"endpoints": {"a": PRICE}, "tenants": tenants, "store": ":memory:"}
    async with in_memory({"a": Provider()}, **options) as client:
        await client.post(CHAT, json=BODIES[CHAT])
    assert part(client.log[0], "status", "outcome", "error") == (429, "refused", "quota_exhausted")
    assert "has spent $0 of its $0 a day" in client.log[0]["reason"]


async def test_a_call_that_no_endpoint_takes_says_why(virtual_time):
    endpoints = {"a": {"enabled": False}, "b": {"model": "b", "dialect": "anthropic"}}
    async with in_memory({"a": Provider(), "b": Provider()}, endpoints=endpoints) as client:
        await client.post(CHAT, json=BODIES[CHAT])
        await client.post(CHAT, json=BODIES[CHAT] | {"model": "b", "private_words": 1})
    disabled, untranslatable = client.log
    assert "disabled in the config" in disabled["reason"] and "API" in untranslatable["reason"]
    assert untranslatable["outcome"] == "refused" and "private" not in json.dumps(untranslatable)


@pytest.mark.parametrize("headers", [{}, {"originator": "codex_cli_rs"}])
@pytest.mark.parametrize(
    "step", [Fail(400, "maximum context length is 9"), Answer(["A"], then=Reset())]
)
async def test_a_stream_that_fails_is_no_success(virtual_time, step, headers):
    async with in_memory({"a": Provider(default=step)}) as client:
        await client.post(RESPONSES, json=BODIES[RESPONSES] | {"stream": True}, headers=headers)
    [line] = client.log
    assert line["outcome"] == "failure" and line["error"] == line["attempts"][-1]["error"]


@pytest.mark.parametrize("stream", [False, True])
async def test_what_a_client_that_leaves_has_cost_is_what_the_books_say(virtual_time, stream):
    providers = {"a": Provider(default=Hang()), "b": Provider(default=Hang())}
    hedged = {"retry_policy": classes(foreground={"hedge_after": 5})}
    async with in_memory(providers, store=":memory:", **hedged, **PRICED) as client:
        visit = Visit(client.gateway, CHAT, BODIES[CHAT] | {"stream": stream})
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(visit.run)
            await anyio.sleep(8)
            visit.leave.set()
        await anyio.sleep(1)
        spent = sum(row.cost for row in await client.runtime.spending())
    [line] = client.log
    assert part(line, "outcome", "status", "estimated") == ("cancelled", None, True)
    assert [each["outcome"] for each in line["attempts"]] == ["cancelled"] * 2
    assert line["cost"] == pytest.approx(spent) and spent > 0


async def test_no_prompt_or_key_is_recorded(virtual_time):
    secret = [{"role": "user", "content": "private words"}]
    provider = Provider(Fail(400, "bad: private words"), Answer("private words"))
    astray = {"x-seawall-tags": f"{NORTH}={NORTH}", "x-request-id": NORTH}
    others = [{"user": each} for each in (SOUTH, OPERATOR, "by sk-seawall-" + "5e" * 24)]
    async with in_memory({"a": provider}, store=":memory:", **KEYED) as client:
        for change in ({}, {"user": NORTH}, {"model": NORTH}, {"private words": 1}, *others):
            await client.post(CHAT, json={"model": "a", "messages": secret} | change)
        await client.post(f"{CHAT}?key={NORTH}", json=BODIES[CHAT], headers=astray)
        await client.get(f"/v1/{NORTH}")
        await client.get(f"/v1/{OPERATOR}", headers=bearer("wrong"))
        await client.post(CHAT, content=b'{"messages": "private words')
        bill = await client.runtime.spending(by=["user", "tag"])
    assert len(client.log) == 11 and {row.user for row in bill} == {None, "(key)", "by (key)"}
    kept = json.dumps(client.log) + repr(bill)
    assert not any(each in kept for each in ("private", NORTH, SOUTH, OPERATOR, "5e5e5e"))


async def test_a_header_names_the_user_in_any_language(virtual_time):
    events = []
    async with in_memory({"a": Provider()}, **KEYED) as client:
        client.runtime.subscribe(events.append)
        headers = {"x-seawall-user": "zoë".encode(), "x-seawall-tags": "team=caf%C3%A9%2C%0A1"}
        await client.post(CHAT, json=BODIES[CHAT] | {"user": "other"}, headers=headers)
    expected = ("NORTH_KEY", "zoë", {"team": "café,\n1"})
    assert part(client.log[0], "key", "user", "tags") == expected
    assert (events[0].key, events[0].user, events[0].tags) == expected


async def test_every_answer_has_an_id_and_only_probes_and_scrapes_have_no_line(virtual_time):
    async with in_memory({"a": Provider()}) as client:
        got = [await client.get(path) for path in ("/healthz", "/readyz", "/metrics", "/v1/models")]
        got.append(await client.post("/v1/embeddings", json={"model": "a", "input": ["x", "y"]}))
        got.append(await client.post(f"{MESSAGES}/count_tokens", json=BODIES[MESSAGES]))
    ids = [each.headers["x-request-id"] for each in got]
    assert len({*ids}) == 6 and [line["request_id"] for line in client.log] == ids[3:]
    assert {line["outcome"] for line in client.log} == {"success"}


async def test_reloads_are_recorded_without_their_values(virtual_time):
    async with in_memory({"a": Provider(), "b": Provider()}, **KEYED) as client:
        changed = {"b": {"headers": {"x-token": "private"}}}
        tenants = {"north": KEYED["tenants"]["north"], "west": {}}
        new = config_for(["a", "b"], changed, **KEYED | {"tenants": tenants})
        await client.gateway.reload(new)
        with pytest.raises(seawall.ValidationError):
            await client.gateway.reload({"private": 1})
    assert [each["event"] for each in client.log] == ["config_reloaded", "reload_failed"]
    assert client.log[0]["changed"] == ["endpoints.b", "tenants.south", "tenants.west"]
    assert "private" not in json.dumps(client.log)


async def test_a_hosts_log_that_raises_fails_no_call(virtual_time, caplog):
    async with running({"a": Provider()}) as runtime:
        gateway = seawall.Gateway(runtime, log=lambda line: 1 / 0)
        assert [(await Visit(gateway, CHAT, BODIES[CHAT]).run()).status for _ in "ab"] == [200] * 2
    assert caplog.text.count("`log` failed") == 1


def test_serve_writes_each_line_to_standard_output(tmp_path):
    with serving(Provider(default=PAID)) as [url]:
        write_config(tmp_path, {"a": url}, **KEYED)
        with process(tmp_path) as server:
            got = httpx.post(
                server.url + CHAT, json=BODIES[CHAT], headers=bearer(NORTH), trust_env=False
            )
            with connect(server) as client:
                client.sendall(b"private words\r\n\r\n")
                refusals = [client.recv(9999).decode()]
            with connect(server) as client:
                head = f"POST {CHAT} HTTP/1.1\nhost: localhost\nx-api-key: {NORTH}\n"
                head += "content-type: application/json\ntransfer-encoding: chunked\n"
                client.sendall(f"{head}expect: 100-continue\n\n".replace("\n", "\r\n").encode())
                assert b"Continue" in client.recv(9999)
                client.sendall(b"private words\r\n")
                refusals.append(client.recv(9999).decode())
            server.send_signal(signal.SIGTERM)
            out, _ = server.communicate(timeout=30)
    call, *refused = map(json.loads, out.splitlines())
    assert part(call, "request_id", "tenant") == (got.headers["x-request-id"], "north")
    for line, refusal, tenant in zip(refused, refusals, (None, "north"), strict=True):
        assert f"x-request-id: {line['request_id']}\r\n" in refusal
        assert part(line, "status", "outcome", "tenant") == (400, "refused", tenant)
    assert b"private" not in out


def test_a_reader_that_has_stopped_stalls_no_call_and_is_told_what_it_missed(tmp_path):
    """Both outputs go to the one pipe, so a message meets it full too."""
    write_config(tmp_path, {"a": "http://127.0.0.1:9/v1"}, **KEYED)
    small = altered("from seawall.gateway import line_writer as w; w.MOST_WAITING = 100")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
    command, variables = [*small, "serve", "--port", "0"], environment(**KEYS)
    with subprocess.Popen(command, cwd=tmp_path, env=variables, **pipes) as server:
        try:
            server.stderr = server.stdout
            url = said(server, "serving on").split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
                for number in range(600):
                    assert client.get("/v1/models").status_code == 401
                    if number == 500:
                        server.send_signal(signal.SIGHUP)
                metrics = client.get("/metrics", headers=bearer(OPERATOR)).text
            server.stderr = None
            server.send_signal(signal.SIGINT)
            out = server.stdout.read()
        finally:
            server.kill()
    lines = [json.loads(each) for each in out.splitlines() if each.startswith(b"{")]
    kept = sum(each["event"] == "request" for each in lines)
    told = sum(each["count"] for each in lines if each["event"] == "lines_dropped")
    assert 0 < kept < 600 <= kept + told <= 603  # with the reload's two, and the stop's
    assert "seawall_log_dropped_total 0.0" not in metrics and "log_dropped_total" in metrics


@pytest.mark.parametrize("reader", ["gone", "stopped", "full"])
def test_it_serves_and_stops_whatever_becomes_of_its_output(tmp_path, reader):
    write_config(tmp_path, {"a": "http://127.0.0.1:9/v1"})
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with (
        open(reading, "rb") as pipe,
        open("/dev/full" if reader == "full" else writing, "wb") as out,
    ):
        if reader == "gone":
            pipe.close()
        pipes = {"stdout": out, "stderr": subprocess.PIPE}
        with subprocess.Popen([*SEAWALL, "serve", "--port", "0"], cwd=tmp_path, **pipes) as server:
            try:
                url = said(server, "serving on").split()[-1]
                with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
                    assert all(client.get("/v1/models").is_success for _ in range(300))
                server.send_signal(signal.SIGTERM)
                assert server.wait(30) == 0 and b"Traceback" not in (err := server.stderr.read())
                assert b"lines of the log were lost" in err
            finally:
                server.kill()
