"""The simulated batch APIs and flex tier: the wire by the official SDKs, and the timing."""

import json
from collections import Counter
from contextlib import asynccontextmanager
from math import inf

import anthropic
import anyio
import httpx
import openai
import pytest
from anthropic.types.messages import MessageBatchIndividualResponse
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from seawall.lab import (
    Answer,
    Batches,
    Behaviour,
    Fail,
    Flex,
    Hang,
    Phase,
    Provider,
    Raw,
    Reset,
    SimulatedTransport,
    serve,
)
from seawall.lab.simulator.batches import anthropic as anthropic_side, validation
from seawall_machines.records import Usage

CHAT = "/v1/chat/completions"
DAY = 86_400
AT_ONCE = Batches(time=0, validation=0, cancel_time=0)
STALLED = Batches(time=inf, validation=0, cancel_time=0)
STRICT = {"api_key": "k", "max_retries": 0, "_strict_response_validation": True}


def ask(text="four", **more):
    return {"model": "m", "max_tokens": 50, "messages": [{"role": "user", "content": text}]} | more


def line(id, body=None, url=CHAT, **more):
    return {"custom_id": str(id), "method": "POST", "url": url, "body": body or ask(str(id))} | more


def jsonl(lines):
    return "".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines).encode()


def inline(count):
    return [{"custom_id": str(n), "params": ask(str(n))} for n in range(count)]


def echo(request):
    return Fail(400, "No.", "no") if request.prompt == "3" else Answer(request.prompt)


@asynccontextmanager
async def in_memory(provider):
    transport, headers = SimulatedTransport({"a": provider}), {"anthropic-version": "2023-06-01"}
    async with httpx.AsyncClient(transport=transport, base_url="https://a/v1") as client:
        client.headers = headers
        yield client
    assert transport.open_responses == 0


class OpenAI:
    """One batch over plain HTTP, with its rows' ends in the same words as `Anthropic`'s."""

    def __init__(self, client):
        self.client = client

    async def create(self, rows, endpoint=CHAT):
        content = jsonl(map(line, range(rows)) if isinstance(rows, int) else rows)
        files = {"file": ("a.jsonl", content)}
        file = (await self.client.post("/files", data={"purpose": "batch"}, files=files)).json()
        order = {"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"}
        self.url = "/batches/" + (await self.client.post("/batches", json=order)).json()["id"]
        return self

    async def get(self):
        return (await self.client.get(self.url)).json()

    async def cancel(self):
        return (await self.client.post(f"{self.url}/cancel")).status_code

    async def lines(self, url):
        return [*map(json.loads, (await self.client.get(url)).text.splitlines())]

    async def ends(self):
        batch, ends = await self.get(), Counter()
        for id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
            for row in await self.lines(f"/files/{id}/content"):
                end = row["error"]["code"] if row["error"] else row["response"]["status_code"]
                words = {200: "succeeded", "batch_cancelled": "canceled"}
                ends[(words | {"batch_expired": "expired"}).get(end, "errored")] += 1
        return ends


class Anthropic(OpenAI):
    async def create(self, rows):
        order = {"requests": inline(rows) if isinstance(rows, int) else rows}
        created = await self.client.post("/messages/batches", json=order)
        self.url = "/messages/batches/" + created.raise_for_status().json()["id"]
        return self

    async def ends(self):
        url = (await self.get())["results_url"]
        assert url in (None, f"https://a/v1{self.url}/results")
        return Counter(row["result"]["type"] for row in (await self.lines(url) if url else ()))


both_apis = pytest.mark.parametrize("api", [OpenAI, Anthropic])


@pytest.mark.only_on("asyncio")
@pytest.mark.parametrize(
    ("url", "body", "shape"),
    [
        (CHAT, ask, ChatCompletion),
        ("/v1/responses", lambda text: {"model": "m", "input": text}, Response),
        ("/v1/embeddings", lambda text: {"model": "m", "input": text}, CreateEmbeddingResponse),
    ],
)
async def test_the_openai_sdk_runs_a_batch(url, body, shape):
    provider = Provider(default=echo, batches=AT_ONCE, api_key="k")
    content = jsonl(line(n, body(str(n)), url) for n in range(20))
    async with serve(provider) as base, openai.AsyncOpenAI(base_url=base, **STRICT) as sdk:
        expiry = {"anchor": "created_at", "seconds": 3600}
        file = await sdk.files.create(
            file=("a.jsonl", content), purpose="batch", expires_after=expiry
        )
        assert (await sdk.files.content(file.id)).content == content
        assert await sdk.files.retrieve(file.id) == file
        created = await sdk.batches.create(
            input_file_id=file.id, endpoint=url, completion_window="24h", metadata={"a": "b"}
        )
        batch = await sdk.batches.retrieve(created.id)
        output = (await sdk.files.content(batch.output_file_id)).text.splitlines()
        error = (await sdk.files.content(batch.error_file_id)).json()
        with pytest.raises(openai.ConflictError, match="status 'completed'"):
            await sdk.batches.cancel(batch.id)
        assert provider.stored == {file.id, batch.output_file_id, batch.error_file_id}
        for id in provider.stored:
            assert (await sdk.files.delete(id)).deleted
        with pytest.raises(openai.NotFoundError):
            await sdk.files.content(file.id)
        with pytest.raises(openai.AuthenticationError):
            await sdk.with_options(api_key="other").batches.list()
    assert (created.status, created.request_counts.total) == ("validating", 0)
    assert (batch.status, batch.metadata, batch.model) == ("completed", {"a": "b"}, "m")
    assert batch.request_counts.to_dict() == {"total": 20, "completed": 19, "failed": 1}
    assert (error["custom_id"], error["error"], error["response"]["status_code"]) == (
        "3",
        None,
        400,
    )
    rows = [*map(json.loads, output)]
    order = [int(row["custom_id"]) for row in rows]
    assert order != sorted(order) == [n for n in range(20) if n != 3]
    answers = [shape.model_validate(row["response"]["body"]) for row in rows]
    assert {getattr(answer, "service_tier", "default") for answer in answers} == {"default"}
    total = sum(answer.usage.total_tokens for answer in answers)
    assert total == batch.usage.total_tokens == provider.billed["batch"].total_tokens
    assert [tier for tier, _ in provider.paid] == ["batch"] * 19
    assert not provider.requests and not provider.stored
    upload = provider.batch_requests[0]
    assert (upload.method, upload.path) == ("POST", "/v1/files") and content in upload.body


@pytest.mark.only_on("asyncio")
async def test_the_openai_sdk_pages_and_cancels():
    provider = Provider(batches=STALLED)
    async with serve(provider) as base, openai.AsyncOpenAI(base_url=base, **STRICT) as sdk:
        files, batches = [], []
        for _ in range(5):
            file = await sdk.files.create(file=("a.jsonl", jsonl([line(0)])), purpose="batch")
            order = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
            files.append(file.id)
            batches.append((await sdk.batches.create(**order)).id)
        assert (await sdk.batches.cancel(batches[0])).status == "cancelling"
        assert (await sdk.batches.retrieve(batches[0])).status == "cancelled"
        assert [each.id async for each in sdk.batches.list(limit=2)] == batches[::-1]
        assert [each.id async for each in sdk.files.list(limit=2, purpose="batch")] == files[::-1]
        assert [each.id async for each in sdk.files.list(order="asc")][:-1] == files


@pytest.mark.only_on("asyncio")
async def test_the_anthropic_sdk_runs_pages_cancels_and_deletes_batches():
    provider = Provider(default=echo, batches=AT_ONCE, api_key="k")
    async with (
        serve(provider) as base,
        anthropic.AsyncAnthropic(base_url=base.removesuffix("/v1"), **STRICT) as client,
    ):
        sdk = client.messages.batches
        first = await sdk.create(requests=inline(600))  # whose results come in several pieces
        provider.batches = STALLED
        ids = [first.id] + [(await sdk.create(requests=inline(2))).id for _ in range(4)]
        rows = {row.custom_id: row async for row in await sdk.results(first.id)}
        counts = (await sdk.retrieve(first.id)).request_counts
        assert [each.id async for each in sdk.list(limit=2)] == ids[::-1]
        newer = [each.id async for each in sdk.list(limit=2, before_id=first.id)]
        assert newer == [ids[2], ids[1], ids[4], ids[3]]
        for refused in sdk.cancel(first.id), sdk.delete(ids[1]):
            with pytest.raises(anthropic.BadRequestError):
                await refused
        assert (await sdk.cancel(ids[1])).processing_status == "canceling"
        assert [row.result.type async for row in await sdk.results(ids[1])] == ["canceled"] * 2
        assert (await sdk.delete(ids[1])).id == ids.pop(1)
    for row in rows.values():
        MessageBatchIndividualResponse.model_validate(row.to_dict())
    assert (first.request_counts.processing, counts.succeeded, counts.errored) == (600, 599, 1)
    assert rows["3"].result.error.error.type == "invalid_request_error"
    message = rows["7"].result.message
    assert (message.content[0].text, message.usage.service_tier) == ("7", "batch")
    assert provider.stored == set(ids)


async def test_rows_finish_evenly_and_are_billed_with_nobody_polling(virtual_time):
    provider = Provider(batches=Batches(time=1000, validation=30))
    async with in_memory(provider) as client:
        one, other = await OpenAI(client).create(10), await Anthropic(client).create(10)
        await anyio.sleep(29)
        assert (await one.get())["status"] == "validating"
        await anyio.sleep(481)
        assert len(provider.paid) == 4 + 5
        assert (await one.get())["request_counts"] == {"total": 10, "completed": 4, "failed": 0}
        assert (await other.get())["request_counts"]["processing"] == 10
        assert (await client.get(f"{other.url}/results")).status_code == 404
        assert not await one.ends()
        await anyio.sleep(520)
        assert provider.billed["batch"].input_tokens == 20
        assert await one.ends() == await other.ends() == {"succeeded": 10}
        await anyio.sleep(31 * DAY)
        assert not provider.stored


@both_apis
async def test_the_rest_expire_after_a_day(virtual_time, api):
    provider = Provider(batches=Batches(time=4 * DAY, validation=0))
    async with in_memory(provider) as client:
        batch = await api(client).create(8)
        await anyio.sleep(DAY - 1)
        assert not await batch.ends()
        await anyio.sleep(2 * DAY)
        assert await batch.ends() == {"succeeded": 2, "expired": 6}
        assert await batch.cancel() in (400, 409)


@both_apis
@pytest.mark.parametrize(("cancel_time", "takes"), [(120, 120), (inf, DAY - 350)])
async def test_a_cancel_takes_time_and_keeps_finished_rows(virtual_time, api, cancel_time, takes):
    provider = Provider(batches=Batches(time=1000, validation=0, cancel_time=cancel_time))
    async with in_memory(provider) as client:
        batch = await api(client).create(10)
        await anyio.sleep(350)
        assert await batch.cancel() == 200
        await anyio.sleep(takes - 1)
        assert await batch.cancel() == 200 and not await batch.ends()
        await anyio.sleep(2)
        assert await batch.ends() == {"succeeded": 3, "canceled": 7}
    assert len(provider.paid) == 3


@both_apis
async def test_progress_follows_a_new_value_from_when_it_is_set(virtual_time, api):
    provider = Provider(batches=Batches(time=100, validation=0))
    async with in_memory(provider) as client:
        batch = await api(client).create(10)
        await anyio.sleep(55)
        provider.batches = STALLED
        await anyio.sleep(5000)
        provider.batches = Batches(time=10)
        assert len(provider.paid) == 5
        await anyio.sleep(5)
        assert await batch.ends() == {"succeeded": 10}


@both_apis
async def test_phases_slow_fail_and_take_down_batches_but_limits_do_not(virtual_time, api):
    phases = (
        Phase(25, 1025, {"batches": {"time": 1e12, "is_down": True}}),
        Phase(1025, 1045, {"batches": {"time": 100, "fail_share": 1}}),
    )
    usual = Batches(time=100, validation=0)
    behaviour = Behaviour(rpm=1, fail_share=1, output_tokens=70, batches=usual, phases=phases)
    provider = Provider(behaviour=behaviour, batches=AT_ONCE)
    async with in_memory(provider) as client:
        batch = await api(client).create(10)
        await anyio.sleep(500)
        assert (await client.get(batch.url)).status_code == 503
        await anyio.sleep(600)
        assert await batch.ends() == {"succeeded": 8, "errored": 2}
    assert provider.billed == {"standard": Usage(), "flex": Usage(), "batch": Usage(8, 8 * 50)}


@both_apis
async def test_a_script_and_an_async_responder_answer_rows(virtual_time, api):
    async def slowly(request):
        await anyio.sleep(5)
        return echo(request)

    script = Hang(), Raw(502, "<html>\n"), Answer("a", delay=DAY), Answer("a", then=Reset())
    provider = Provider(*script, default=slowly, batches=AT_ONCE)
    async with in_memory(provider) as client:
        rows = [line(n, ask()) for n in range(9)]
        if api is Anthropic:
            rows = [{"custom_id": str(n), "params": ask()} for n in range(9)]
        batch = await api(client).create(rows)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(batch.get)
            assert await batch.ends() == {"succeeded": 6, "errored": 3}
    assert len(provider.paid) == 6


async def test_queues_have_limits_and_whole_batches_fail(virtual_time):
    provider = Provider(batches=Batches(time=100, queue_tokens=1000, queue_requests=10))
    rows = [line(0, ask("four" * 600))]
    async with in_memory(provider) as client:
        other_model = [line(0, ask("four" * 600, model="n"))]
        batches = [await OpenAI(client).create(each) for each in (rows, rows, other_model)]
        await Anthropic(client).create(10)
        with pytest.raises(httpx.HTTPStatusError, match="429"):
            await Anthropic(client).create(1)
        assert (await batches[1].get())["status"] == "validating"
        await anyio.sleep(131)
        await Anthropic(client).create(10)
        batches.append(await OpenAI(client).create(rows))
        provider.batches = Batches(time=100, fail_batch_share=1)
        batches.append(await OpenAI(client).create(rows))
        await anyio.sleep(131)
        seen = [await batch.get() for batch in batches]
    assert [b["status"] == "failed" for b in seen] == [False, True, False, False, True]
    [error] = openai.types.Batch.model_validate(seen[1]).errors.data
    assert error.code == "token_limit_exceeded"
    assert "for m in organization org-sim. Limit: 1,000 enqueued tokens." in error.message


@pytest.mark.parametrize(
    ("second", "code"),
    [
        ("{", "invalid_json_line"),
        ("", "invalid_json_line"),
        (line(1, custom_id=1), "invalid_request"),
        (line(1, custom_id=""), "missing_required_parameter"),
        (line(1, {"messages": []}), "missing_required_parameter"),
        (line(0), "duplicate_custom_id"),
        (line(1, method="GET"), "invalid_method"),
        (line(1, url="/chat/completions"), "mismatched_endpoint"),
        (line(1, ask(model="n")), "mismatched_model"),
        (line(1, ask(stream=True)), "streaming_unsupported"),
    ],
)
async def test_one_bad_line_fails_an_openai_batch(second, code):
    provider = Provider(batches=AT_ONCE)
    async with in_memory(provider) as client:
        batch = await (await OpenAI(client).create([line(0), second])).get()
    assert (batch["status"], batch["error_file_id"], provider.paid) == ("failed", None, [])
    assert [(each["code"], each["line"]) for each in batch["errors"]["data"]] == [(code, 2)]


async def test_batches_have_a_largest_size(monkeypatch):
    async def code_of(*created):
        errors = (await (await OpenAI(client).create(*created)).get())["errors"]
        return errors and errors["data"][0]["code"]

    async with in_memory(Provider(batches=STALLED)) as client:
        assert await code_of(["{}"] * 50_001) == "maximum_requests_exceeded"
        url = "/v1/embeddings"
        texts = [line(n, {"model": "m", "input": ["a"] * 2000}, url) for n in range(26)]
        assert await code_of(texts[1:], url) is None
        assert await code_of(texts, url) == "maximum_embedding_inputs_exceeded"
        with pytest.raises(httpx.HTTPStatusError, match="400"):
            await Anthropic(client).create(
                [{"custom_id": str(n), "params": {}} for n in range(100_001)]
            )
        monkeypatch.setattr(validation, "MOST_BYTES", 100)
        monkeypatch.setattr(anthropic_side, "MOST_BYTES", 100)
        assert await code_of(2) == "maximum_input_file_size_exceeded"
        with pytest.raises(httpx.HTTPStatusError, match="413"):
            await Anthropic(client).create(2)


def upload(name="a.jsonl", content=b"{}", **fields):
    return {"files": {"file": (name, content)}, "data": {"purpose": "batch"} | fields}


@pytest.mark.parametrize(
    ("request_line", "sent", "status"),
    [
        ("POST /files", upload("a.json"), 400),
        ("POST /files", upload(content=b""), 400),
        ("POST /files", upload(purpose="other"), 400),
        ("POST /files", upload(**{"expires_after[seconds]": "5"}), 400),
        ("POST /files", {"json": {}}, 415),
        ("POST /files", {"headers": {"content-type": "multipart/form-data; boundary=a"}}, 400),
        ("POST /batches", {"json": {"input_file_id": "file-a", "endpoint": CHAT}}, 400),
        ("GET /batches?limit=101", {}, 400),
        ("GET /batches?after=batch_a", {}, 400),
        ("GET /batches/batch_a", {}, 404),
        ("DELETE /batches/batch_a", {}, 405),
        ("GET /messages/batches", {"headers": {"anthropic-version": ""}}, 400),
        ("POST /messages/batches", {"content": json.dumps({"requests": inline(1)})}, 400),
        ("POST /messages/batches", {"json": {"requests": []}}, 400),
        ("POST /messages/batches", {"json": {"requests": inline(1) * 2}}, 400),
        *(
            ("POST /messages/batches", {"json": {"requests": [inline(1)[0] | change]}}, 400)
            for change in (*({"custom_id": id} for id in ("a:b", "a\n", "a" * 65)), {"params": 1})
        ),
    ],
)
async def test_a_malformed_request_is_refused(request_line, sent, status):
    provider = Provider(batches=AT_ONCE)
    async with in_memory(provider) as client:
        assert (await client.request(*request_line.split(), **sent)).status_code == status
        provider.batches = None
        assert (await client.request(*request_line.split(), **sent)).status_code == 404
    assert not provider.stored


async def test_anthropic_checks_a_rows_parameters_only_when_it_runs():
    bodies = ask(stream=False), ask(stream=True), ask(max_tokens=None), ask(messages="a")
    rows = [{"custom_id": str(n), "params": body} for n, body in enumerate(bodies)]
    async with in_memory(Provider(batches=AT_ONCE)) as client:
        assert await (await Anthropic(client).create(rows)).ends() == {"succeeded": 1, "errored": 3}


async def test_an_input_file_is_needed_until_validation_ends(virtual_time):
    async with in_memory(Provider(batches=Batches())) as client:
        batches = [await OpenAI(client).create(1) for _ in range(2)]
        for batch in batches:
            await client.delete(f"/files/{(await batch.get())['input_file_id']}")
            await anyio.sleep(1000)
        assert [(await batch.get())["status"] for batch in batches] == ["failed", "completed"]


@pytest.mark.parametrize(("when", "made"), [("before", 0), ("after", 1)])
@pytest.mark.parametrize("step", [Fail(500), Hang(), Reset()])
async def test_a_reply_can_be_lost_before_or_after_it_takes_effect(virtual_time, step, when, made):
    def lose(*asked):
        return step if asked == ("POST", "/v1/messages/batches", when) else None

    async def lose_later(*asked):
        await anyio.sleep(1)
        return lose(*asked)

    for hook in lose, lose_later:
        provider = Provider(batches=Batches())
        provider.on_batch_request = hook
        async with in_memory(provider) as client:
            with pytest.raises((httpx.HTTPError, TimeoutError)), anyio.fail_after(60):
                await Anthropic(client).create(1)
            assert len((await client.get("/messages/batches")).json()["data"]) == made


@pytest.mark.parametrize("is_scripted", [True, False])
async def test_flex_is_slower_says_so_and_may_be_refused_unbilled(virtual_time, is_scripted):
    behaviour = Behaviour(round_trip=0, first_token=2, per_output_token=0, output_tokens=1)
    provider = Provider(
        default=Answer("sea", delay=2), behaviour=None if is_scripted else behaviour
    )

    async def call(path="/chat/completions", **more):
        began = anyio.current_time()
        body = (await client.post(path, json=ask(service_tier="flex") | more)).json()
        said = body["error"]["code"] if "error" in body else body.get("service_tier")
        return said, round(anyio.current_time() - began)

    async with in_memory(provider) as client:
        assert await call() == (None, 2)
        provider.flex = Flex()
        assert await call() == await call("/responses", input="four") == ("flex", 6)
        provider.flex = Flex(refuse_share=1)
        assert await call() == ("resource_unavailable", 0)
        assert await call(service_tier="auto") == await call("/messages") == (None, 2)
    assert provider.billed == {"standard": Usage(3, 3), "flex": Usage(2, 2), "batch": Usage()}
    assert [tier for tier, _ in provider.paid][:3] == ["standard", "flex", "flex"]


@pytest.mark.only_on("asyncio")
async def test_the_openai_sdk_reads_the_tier_of_a_flex_stream():
    provider = Provider(behaviour=Behaviour(first_token=0, flex=Flex(0.01)), flex=Flex(1, 1))
    async with serve(provider) as base, openai.AsyncOpenAI(base_url=base, **STRICT) as sdk:
        chunks = await sdk.chat.completions.create(**ask(service_tier="flex", stream=True))
        assert {chunk.service_tier async for chunk in chunks} == {"flex"}
