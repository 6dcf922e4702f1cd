"""Against real llama.cpp servers. Any small chat model will do, as no test reads for sense.

SEAWALL_LLAMA_SERVER=/path/to/llama-server SEAWALL_LLAMA_MODEL=model.gguf pytest tests/test_llama.py
"""

import json
import os
import re
import socket
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import permutations

import anyio
import httpx
import openai
import pytest
import tomli_w

import seawall
from tests.cli import commands
from tests.gateway import gateways

BINARY, MODEL = os.environ.get("SEAWALL_LLAMA_SERVER"), os.environ.get("SEAWALL_LLAMA_MODEL")
KEY = "llama-test-key"
SHORT = {"max_tokens": 8, "temperature": 0}
DIALECTS = ["openai", "anthropic", "responses"]

pytestmark = pytest.mark.skipif(
    not (BINARY and MODEL), reason="set SEAWALL_LLAMA_SERVER and SEAWALL_LLAMA_MODEL"
)


class Server:
    def __init__(self, context, *flags):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.port = spare.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.context, self.flags = context, flags
        self.start()

    def start(self):
        options = f"--host 127.0.0.1 --port {self.port} -c {self.context} -np 2 --jinja -t 1"
        self.process = subprocess.Popen(
            [BINARY, "-m", MODEL, "--api-key", KEY, *options.split(), *self.flags],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return
            time.sleep(0.05)
        pytest.fail(f"llama-server exited with status {self.process.returncode}")

    def close(self):
        self.process.kill()
        self.process.wait()

    def endpoint(self, dialect="openai", key="LLAMA_KEY"):
        return {"base_url": f"{self.url}/v1", "dialect": dialect, "api_key_env": key}


@pytest.fixture(scope="module")
def small():
    with closing(Server(1024)) as server:
        yield server


@pytest.fixture(scope="module")
def large():
    with closing(Server(8192)) as server:
        yield server


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", KEY)
    monkeypatch.setenv("WRONG_KEY", "not-the-right-key")


def pair(first, second, table="fallbacks"):
    return {"endpoints": {"a": first, "b": second}, "fallback": {table: {"a": ["b"]}}}


async def both_ways(runtime, prompt, model="a"):
    """The plain reply and the streamed one."""
    plain = await runtime.generate(prompt, model=model, **SHORT)
    async with runtime.stream(prompt, model=model, **SHORT) as stream:
        texts = [delta.text async for delta in stream]
    assert "".join(texts) == stream.reply.text
    return plain, stream.reply


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_replica_goes_on_with_the_stream_of_a_killed_server(large, dialect):
    options = {"model": "a", "max_tokens": 80, "temperature": 0}
    with closing(Server(1024)) as first:
        endpoints = {
            "first": first.endpoint(dialect) | {"model": "a", "weight": 1e9},
            "second": large.endpoint(dialect) | {"model": "a"},
        }
        async with seawall.open_runtime({"endpoints": endpoints}) as runtime:
            async with runtime.stream("Tell a long story.", **options) as stream:
                texts = [(await anext(stream)).text for _ in range(5)]
                first.close()
                texts += [delta.text async for delta in stream]
            whole = await runtime.generate("Tell a long story.", **options)
    reply = stream.reply
    (join,) = reply.joins
    assert (stream.endpoint, reply.endpoint, join.is_exact) == ("first", "second", True)
    assert reply.text == "".join(texts) and reply.usage.output_tokens <= 80
    assert len(reply.text) > join.at + 20 and whole.text.startswith(reply.text[: join.at + 20])


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_plain_and_streamed_answers_agree(small, dialect):
    async with seawall.open_runtime({"endpoints": {"a": small.endpoint(dialect)}}) as runtime:
        # A fresh prompt rounds differently from a cached one, which can change the answer.
        await runtime.generate("Rain in Oslo?", **SHORT)
        plain, streamed = await both_ways(runtime, "Rain in Oslo?")
    assert plain.text and (plain.text, plain.usage.input_tokens, plain.finish_reason) == (
        streamed.text,
        streamed.usage.input_tokens,
        streamed.finish_reason,
    )
    assert plain.usage.input_tokens > 0 and 0 < streamed.usage.output_tokens <= 8


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("flags", [(), ("--no-stream",)])
def test_ask_answers(tmp_path, small, dialect, flags):
    config = {"endpoints": {"a": small.endpoint(dialect) | {"params": {"temperature": 0}}}}
    (tmp_path / "seawall.toml").write_text(tomli_w.dumps(config))
    status, out, _ = commands.seawall(tmp_path, "ask", "Rain?", "--max-tokens", "8", *flags)
    with seawall.open_runtime_sync(config) as runtime:
        expected = runtime.generate("Rain?", max_tokens=8).text
    assert status == 0 and out.strip() == expected.strip() != ""


def test_check_tells_a_good_key_from_a_wrong_one(tmp_path, small):
    config = pair(small.endpoint(key="WRONG_KEY"), small.endpoint("anthropic"))
    (tmp_path / "seawall.toml").write_text(tomli_w.dumps(config))
    status, out, _ = commands.seawall(tmp_path, "check")
    assert status == 1 and "FAILED  a  invalid_auth" in out and "ok      b" in out


async def test_a_killed_server_loses_no_call_and_gets_its_traffic_back(large):
    replies, is_over = [], False

    async def keep_asking():
        while not is_over:
            replies.append(await runtime.generate("Rain in Oslo?", model="a", **SHORT))

    async def until_answered_by(endpoint):
        seen = len(replies)
        while [reply.endpoint for reply in replies[seen:]].count(endpoint) < 20:
            await anyio.sleep(0.01)

    with closing(Server(1024)) as first:
        async with (
            seawall.open_runtime(pair(first.endpoint(), large.endpoint())) as runtime,
            anyio.create_task_group() as callers,
        ):
            for _ in range(4):
                callers.start_soon(keep_asking)
            await until_answered_by("a")
            assert runtime.statistics()["a"].in_flight
            first.close()
            await until_answered_by("b")
            assert runtime.statistics()["a"].state != "closed"
            await anyio.to_thread.run_sync(first.start)
            await until_answered_by("a")
            assert runtime.statistics()["a"].state == "closed"
            is_over = True
    assert all(reply.text for reply in replies)
    assert any(reply.attempts[0].outcome == "failure" for reply in replies)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_long_prompt_goes_to_the_larger_context(small, large, dialect):
    config = pair(small.endpoint(dialect), large.endpoint(), "context_window_fallbacks")
    async with seawall.open_runtime(config) as runtime:
        for reply in await both_ways(runtime, "a b " * 300):
            assert reply.endpoint == "b" and reply.usage.input_tokens > 512
            assert isinstance(reply.attempts[0].error, seawall.ContextLengthError)
        assert (await runtime.generate("Hi", model="a", **SHORT)).endpoint == "a"


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_wrong_key_is_an_authentication_error(small, dialect):
    config = {"endpoints": {"a": small.endpoint(dialect, "WRONG_KEY")}}
    async with seawall.open_runtime(config) as runtime:
        with pytest.raises(seawall.AuthenticationError):
            await runtime.generate("Hi")
        with pytest.raises(seawall.AuthenticationError):
            await runtime.stream("Hi").open()


@pytest.mark.parametrize(("first", "second"), [*permutations(DIALECTS, 2)])
async def test_a_conversation_falls_back_across_dialects(small, large, first, second):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
    config = pair(small.endpoint(first), large.endpoint(second))
    async with seawall.open_runtime(config) as runtime:
        opening = await runtime.generate(messages, model="a", **SHORT)
        messages += [opening.message, {"role": "user", "content": "And snow?"}]
        expected = await runtime.generate(messages, model="a", **SHORT)
        await runtime.reload(pair(small.endpoint(first, "WRONG_KEY"), large.endpoint(second)))
        for reply in await both_ways(runtime, messages):
            assert (expected.dialect, reply.dialect, reply.endpoint) == (first, second, "b")
            # The same count of prompt tokens shows that no turn was lost or changed on the way.
            assert reply.text and reply.usage.input_tokens == expected.usage.input_tokens


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_sdks_responses_work_with_a_tools_result_in_the_history(large, dialect):
    call = {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "call_1", "output": "Rain"}
    history = [{"role": "user", "content": "Rain?"}, call, result]
    request = {"model": "a", "max_output_tokens": 8, "temperature": 0}
    with seawall.open_runtime_sync({"endpoints": {"a": large.endpoint(dialect)}}) as runtime:
        api = openai.OpenAI(http_client=seawall.http_client(runtime), api_key="-").responses
        plain = api.create(input=history, **request)
        with api.stream(input=history, **request) as events:
            *_, last = events
        history += [*last.response.output, {"role": "user", "content": "And snow?"}]
        later = api.create(input=history, **request)
    assert plain.output_text and last.response.output_text == plain.output_text
    assert later.usage.input_tokens > last.response.usage.input_tokens == plain.usage.input_tokens


async def test_a_responses_answer_that_the_limit_cut_says_so(small):
    async with seawall.open_runtime({"endpoints": {"a": small.endpoint("responses")}}) as runtime:
        reply = await runtime.generate("Tell me a story.", max_tokens=2, temperature=0)
    assert (reply.finish_reason, reply.usage.output_tokens) == ("length", 2)


def test_a_batch_with_poisoned_lines_survives_a_kill_and_sums_up_truly(tmp_path, small):
    label = {"type": "object", "properties": {"label": {"type": "string", "minLength": 40}}}
    schema = {"type": "json_schema", "json_schema": {"schema": label | {"required": ["label"]}}}
    kinds = {
        "breaks": (6, {"tools": [{"type": "unheard-of"}]}),  # a 500, every time
        "long": (3, {"prompt": "a b " * 600}),
        "json": (3, {"response_format": schema, "max_tokens": 4}),
        "cut": (12, {"max_tokens": 2}),
        "whole": (36, {"stop": [" "]}),
    }
    lines = [
        {"id": f"{kind}-{n}", "prompt": f"Is {n} even?", "kind": kind} | SHORT | fields
        for kind, (count, fields) in kinds.items()
        for n in range(count)
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    endpoint = small.endpoint() | {"upstream_model": "tiny", "max_concurrency": 4}
    (tmp_path / "seawall.toml").write_text(tomli_w.dumps({"endpoints": {"a": endpoint}}))
    command = (*commands.SEAWALL, "run", "in.jsonl", "-o", "out.jsonl")

    def stored():
        """The tokens of the answers, which change if a line is run again."""
        uri = f"{(tmp_path / 'out.jsonl.seawall/jobs.db').as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as db:
            answers = "state = 'succeeded' AND body NOT LIKE '%json_schema%'"
            return set(db.execute(f"SELECT id, token FROM jobs WHERE {answers}"))
        return set()

    with commands.start(tmp_path, *command, LLAMA_KEY=KEY) as first:
        while first.poll() is None and len(stored()) < 20:
            time.sleep(0.05)
        first.kill()
    kept = stored()
    assert first.returncode == -9 and 20 <= len(kept) < 48

    with commands.start(tmp_path, *command, LLAMA_KEY=KEY) as second:
        summary = second.communicate()[1].decode()
    print(summary)
    rows = [*map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())]
    assert second.returncode == 1 and kept <= stored()
    assert [row["id"] for row in rows] == [line["id"] for line in lines]
    outcomes = Counter((row["data"]["kind"], row.get("error", {}).get("code")) for row in rows)
    assert outcomes == {
        ("breaks", "MODEL_ERROR"): 6,
        ("long", "CONTEXT_LENGTH"): 3,
        ("json", "NOT_JSON"): 3,
        ("cut", None): 12,
        ("whole", None): 36,
    }
    answered = [row for row in rows if "error" not in row]
    reasons = Counter(row["finish_reason"] for row in answered)
    statuses = Counter(row["status"] for row in rows)
    # JSON that the limit cut short has an error, but its status is still "cut".
    assert statuses == {"whole": reasons["stop"], "cut": reasons["length"] + 3, "failed": 9}
    assert {(row["model"], row["upstream_model"]) for row in answered} == {("a", "tiny")}
    assert all("text" in row for row in rows if row["data"]["kind"] == "json")
    assert f"48 of 60 lines answered in out.jsonl, {48 - len(kept)} by this run" in summary
    assert f"{statuses['whole']} whole, {statuses['cut']} cut, 0 refused, 9 failed, 0 " in summary
    assert "48 answered by a (tiny)" in summary
    failures = {code: int(count) for count, code in re.findall(r"(\d+) failed with (\w+)", summary)}
    assert failures == Counter(row["error"]["code"] for row in rows if "error" in row)


@pytest.fixture(scope="module")
def embedder():
    with closing(Server(1024, "--embeddings", "--pooling", "mean")) as server:
        yield server


async def test_embeddings_are_those_that_the_sdk_gets(embedder):
    texts = [f"The tide turns at {hour}." for hour in range(5)]
    async with openai.AsyncOpenAI(base_url=f"{embedder.url}/v1", api_key=KEY) as direct:
        theirs = await direct.embeddings.create(model="m", input=texts)
    expected = [pytest.approx(each.embedding, abs=0.01) for each in theirs.data]
    async with seawall.open_runtime({"endpoints": {"m": embedder.endpoint()}}) as runtime:
        result = await runtime.embed(texts)
        client = openai.AsyncOpenAI(http_client=seawall.http_client(runtime), api_key="unused")
        through = await client.embeddings.create(model="m", input=texts, encoding_format="float")
        assert len((await runtime.embed([[10, 11], [12]])).vectors) == 2
    assert result.tolist() == expected
    assert result.tolist() != expected[::-1]
    assert [each.embedding for each in through.data] == expected
    assert result.usage.input_tokens == theirs.usage.prompt_tokens


async def test_a_text_that_is_too_long_is_named_and_ignored_dimensions_fail(embedder):
    async with seawall.open_runtime({"endpoints": {"m": embedder.endpoint()}}) as runtime:
        with pytest.raises(seawall.ContextLengthError, match="index 2 was refused"):
            await runtime.embed(["a", "b", "tide " * 900, "c"])
        with pytest.raises(seawall.ModelError, match="dimensions, and not 16"):
            await runtime.embed("a", dimensions=16)
        assert runtime.statistics()["m"].state == "closed"


async def leave_early(client, number):
    """Whether the gateway let it in. Of four clients, only one stays for all of its answer."""
    asked = [{"role": "user", "content": f"Tell a long story of {number} ships."}]
    body, how = {"model": "a", "messages": asked, "max_tokens": 60}, number % 4
    if how < 2:
        with anyio.move_on_after(None if how else 0.5):
            return (await client.post(gateways.CHAT, json=body)).status_code == 200
        return True
    async with client.stream("POST", gateways.CHAT, json=body | {"stream": True}) as response:
        async for line in response.aiter_lines():
            if re.search('"finish_reason":"' if how == 2 else '"content":"[^"]', line):
                break
        return response.status_code == 200


@pytest.mark.only_on("trio")
@pytest.mark.timeout(600)
async def test_a_gateway_holds_a_budget_against_clients_that_leave(tmp_path):
    usd, rate, log = 0.5, 100, tmp_path / "llama.log"
    with closing(Server(2048, "--log-file", str(log))) as llama:
        endpoint = llama.endpoint() | {"price": {"input": rate, "output": rate}}
        tenant = {"key_env": "NORTH_KEY", "budget": {"usd": usd, "per": "month"}}
        config = {"endpoints": {"a": endpoint}, "tenants": {"north": tenant}}
        (tmp_path / "seawall.toml").write_text(tomli_w.dumps(config))
        with gateways.process(tmp_path) as gateway:
            options = {"headers": gateways.bearer(gateways.NORTH), "timeout": 100}
            async with httpx.AsyncClient(
                base_url=gateway.url, trust_env=False, **options
            ) as client:
                numbers = iter(range(1000))

                async def keep_asking():
                    while await leave_early(client, next(numbers)):
                        pass

                async with anyio.create_task_group() as tasks:
                    for _ in range(2):
                        tasks.start_soon(keep_asking)
                refused = await client.post(
                    gateways.CHAT, json=gateways.BODIES[gateways.CHAT] | {"max_tokens": 200}
                )
            gateway.terminate()
            gateway.wait()
        await anyio.sleep(2)  # for the server to notice the last leaver, and write its log
    # A slot's count is its prompt and all of its output but the last token.
    counts = [
        int(each) + 1 for each in re.findall(r"stop processing: n_tokens = (\d+)", log.read_text())
    ]
    [row] = json.loads(commands.seawall(tmp_path, "usage", "--json")[1])
    bill, dearest = sum(counts) * rate / 1e6, max(counts) * rate / 1e6
    print(f"{len(counts)} requests and {sum(counts)} tokens, for ${bill:.4f}; the books: {row}")
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "insufficient_quota")
    assert usd / 2 < bill <= row["cost"] <= usd + dearest
    assert 0 < row["cost"] - row["estimated"] < bill and row["attempts"] >= len(counts)
