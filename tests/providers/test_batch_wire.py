"""What Seawall sends about a batch, held against what the official SDKs send for the same life.

In that life the reply to the first batch's creation is lost, so it must be found in a list. It is
answered and deleted. A second batch stalls, and is cancelled.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from email import message_from_bytes, policy
from functools import cache
from math import inf
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin
from unittest.mock import patch
from urllib.parse import parse_qsl

import anthropic
import anyio
import openai
import pytest
from anthropic.types import messages
from openai.types import BatchCreateParams, EmbeddingCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

import seawall
from seawall.lab import Answer, Batches, Provider, Reset, serve
from tests.cli.commands import environment

pytestmark = pytest.mark.slow

KEY, WITHIN = "the-key", 12 * 3600
AT_ONCE, STALLED = (Batches(time=time, validation=0, cancel_time=0) for time in (0, inf))
TEXTS = ["Høy", 'A "neap"\ntide']
# Each has its endpoint's dialect, its lines' URL, and the type of their bodies.
APIS = {
    "chat": ("openai", "/v1/chat/completions", CompletionCreateParamsNonStreaming),
    "responses": ("responses", "/v1/responses", ResponseCreateParamsNonStreaming),
    "embeddings": ("openai", "/v1/embeddings", EmbeddingCreateParams),
    "messages": ("anthropic", None, None),
}
INCIDENTAL = (
    "host",
    "user-agent",
    "connection",
    "content-length",
    "accept-encoding",
    "x-stainless",
)
each_api = pytest.mark.parametrize("api", APIS)
with_files = pytest.mark.parametrize("api", [api for api in APIS if api != "messages"])


class Label(BaseModel):
    tide: Literal["high", "low"]


def new_provider():
    return Provider(default=Answer('{"tide":"high"}'), batches=AT_ONCE, api_key=KEY)


def routes(provider):
    """Its requests by method and path, with each id replaced by its kind."""
    found = {}
    for request in provider.batch_requests:
        path = re.sub(r"(file|batch|msgbatch)[-_]\w+", r"{\1}", request.path)
        found.setdefault(f"{request.method} {path}", []).append(request)
    return found


def parts(request):
    head = f"content-type: {request.headers['content-type']}\r\n\r\n".encode()
    form = message_from_bytes(head + request.body, policy=policy.HTTP)
    assert not form.defects
    return {
        each.get_param("name", header="content-disposition"): each for each in form.iter_parts()
    }


def uploaded(request):
    return parts(request)["file"].get_payload(decode=True)


def headers(request):
    kept = {k: v for k, v in request.headers.items() if not k.startswith(INCIDENTAL)}
    if "anthropic-version" in kept:  # The SDK's newer releases have another, and a bearer token.
        del kept["anthropic-version"]
        key = kept.pop("x-api-key", None) or kept.pop("authorization").removeprefix("Bearer ")
        kept["anthropic"] = key
    kind = kept.pop("content-type", "").partition("; boundary=")[0]
    return kept | ({"content-type": kind} if request.body else {})


def fits(value, kind):
    """As a type checker would judge it. Pydantic would let unknown keys and any iterable by."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        return fits(value, inner[0])
    if origin in (Union, UnionType):
        return any(fits(value, each) for each in inner)
    if origin is Literal:
        return value in inner
    if is_typeddict(kind):
        hints = hints_of(kind)
        needed = {name for name, hint in hints.items() if get_origin(hint) is Required}
        is_whole = isinstance(value, dict) and needed <= value.keys() <= hints.keys()
        return is_whole and all(fits(each, hints[name]) for name, each in value.items())
    if origin and issubclass(origin, Mapping):
        return isinstance(value, dict) and all(fits(each, inner[1]) for each in value.values())
    if origin and issubclass(origin, Iterable):
        return isinstance(value, list) and all(fits(each, inner[0]) for each in value)
    return kind in (Any, object) or type(value) is kind or (kind, type(value)) == (float, int)


@cache
def hints_of(kind):
    return get_type_hints(kind, include_extras=True)


async def by_seawall(api, provider, folder):
    def lose_the_first_creation(method, path, when):
        if (method, when) == ("POST", "after") and path.endswith("/batches"):
            provider.on_batch_request = None
            return Reset()

    async def until(condition):
        while not condition():
            await anyio.sleep(0.01)

    provider.on_batch_request = lose_the_first_creation
    async with serve(provider) as url:
        endpoint = {"base_url": url, "api_key_env": "BATCH_KEY", "dialect": APIS[api][0]}
        async with seawall.open_runtime({"endpoints": {"m": endpoint}}) as runtime:
            asked = {"output": Label, "system": "Be brief.", "max_tokens": 50}
            asked = {"embed": True, "dimensions": 4} if api == "embeddings" else asked
            table = [{"text": text} for text in TEXTS]
            await runtime.map(
                table, "{text}", within=WITHIN, resume=folder, progress=False, **asked
            )
            provider.batches = STALLED
            async with (
                seawall.open_queue(folder / "queue.db") as queue,
                anyio.create_task_group() as tasks,
            ):
                worker = seawall.Worker(runtime, queue)
                tasks.start_soon(worker.run)
                id = await queue.submit("Wait.", within=WITHIN)
                await until(lambda: provider.stored)
                await queue.cancel(id)
                await until(lambda: not provider.stored)
                worker.stop()


async def by_openai(provider, ours):
    async def create(upload, order):
        form, order = parts(upload), json.loads(order.body)
        file = form["file"].get_filename(), uploaded(upload), "application/jsonl"
        file = await sdk.files.create(file=file, purpose="batch")
        return await sdk.batches.create(
            input_file_id=file.id,
            endpoint=order["endpoint"],
            completion_window="24h",
            metadata=order["metadata"],
        )

    first, second = zip(ours["POST /v1/files"], ours["POST /v1/batches"], strict=True)
    async with serve(provider) as url, openai.AsyncOpenAI(base_url=url, api_key=KEY) as sdk:
        await create(*first)
        [listed] = (await sdk.batches.list(limit=100)).data
        batch = await sdk.batches.retrieve(listed.id)
        await sdk.files.content(batch.output_file_id)
        for id in batch.input_file_id, batch.output_file_id:
            await sdk.files.delete(id)
        provider.batches = STALLED
        await sdk.batches.cancel((await create(*second)).id)


async def by_anthropic(provider, ours):
    first, second = (json.loads(e.body)["requests"] for e in ours["POST /v1/messages/batches"])
    async with (
        serve(provider) as url,
        anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key=KEY) as sdk,
    ):
        batches = sdk.messages.batches
        await batches.create(requests=first)
        [listed] = (await batches.list(limit=1000)).data
        assert [each async for each in await batches.results(listed.id)]
        await batches.delete(listed.id)
        provider.batches = STALLED
        await batches.cancel((await batches.create(requests=second)).id)


@pytest.fixture(scope="module")
def lives(tmp_path_factory):
    """For each API, the providers that Seawall and the SDK used. All wait for polls together."""
    providers = {api: (new_provider(), new_provider()) for api in APIS}

    async def live(api, ours, theirs):
        await by_seawall(api, ours, tmp_path_factory.mktemp(api))
        await (by_anthropic if api == "messages" else by_openai)(theirs, routes(ours))

    async def main():
        with anyio.fail_after(120):  # only so that a fault cannot hang the run
            async with anyio.create_task_group() as tasks:
                for api, pair in providers.items():
                    tasks.start_soon(live, api, *pair)

    with patch.dict(os.environ, environment(BATCH_KEY=KEY), clear=True):
        anyio.run(main)
    return providers


@each_api
def test_it_uses_the_routes_of_the_sdk_with_the_same_query_and_headers(lives, api):
    ours, theirs = map(routes, lives[api])
    assert ours.keys() == theirs.keys()
    for route, requests in ours.items():
        like = theirs[route][0]
        for request in requests:
            names = [[name for name, _ in parse_qsl(each.query)] for each in (request, like)]
            assert names[0] == names[1], route
            assert headers(request) == headers(like), route
            assert bool(request.body) == bool(like.body), route
            if request.method == "POST":  # a front end may refuse one that has no length
                assert request.headers["content-length"] == str(len(request.body)), route


def test_anthropic_gets_the_version_and_the_key_of_an_ordinary_call(lives):
    for request in lives["messages"][0].batch_requests:
        assert {
            "anthropic-version": "2023-06-01",
            "x-api-key": KEY,
        }.items() <= request.headers.items()


@with_files
def test_an_upload_has_the_parts_of_the_sdk(lives, api):
    def form(request):
        return [(each.items(), each.get_payload(decode=True)) for each in parts(request).values()]

    ours, theirs = ([*map(form, routes(each)["POST /v1/files"])] for each in lives[api])
    assert ours == theirs


@each_api
def test_a_creation_has_the_body_of_the_sdk_and_fits_its_type(lives, api):
    route, kind = "POST /v1/batches", BatchCreateParams
    if api == "messages":
        route, kind = "POST /v1/messages/batches", messages.BatchCreateParams
    ours, theirs = (
        [json.loads(re.sub(rb"file-\w+", b"file", request.body)) for request in routes(each)[route]]
        for each in lives[api]
    )
    assert ours == theirs and len(ours) == 2
    assert all(fits(body, kind) for body in ours)


@with_files
def test_each_line_fits_the_type_of_the_sdk(lives, api):
    _, url, kind = APIS[api]
    ours = routes(lives[api][0])
    upload, order = ours["POST /v1/files"][0], json.loads(ours["POST /v1/batches"][0].body)
    assert parts(upload)["file"].get_filename().endswith(".jsonl") and order["endpoint"] == url
    lines = [*map(json.loads, uploaded(upload).splitlines())]
    assert len({line["custom_id"] for line in lines}) == (1 if api == "embeddings" else 2)
    for line in lines:
        assert line.keys() == {"custom_id", "method", "url", "body"}
        assert (line["method"], line["url"]) == ("POST", url)
        assert fits(line["body"], kind), line


@each_api
def test_every_text_is_paid_for_once_in_a_batch(lives, api):
    ours, theirs = lives[api]
    assert not ours.requests and {tier for tier, _ in ours.paid} == {"batch"}
    bodies = json.dumps([request.body for _, request in ours.paid])
    assert [bodies.count(json.dumps(text)) for text in TEXTS] == [1, 1]
    assert ours.billed == theirs.billed


def test_the_check_of_types_finds_faults():
    hi = {"role": "user", "content": "Hi"}
    good, kind = {"model": "m", "messages": [hi]}, CompletionCreateParamsNonStreaming
    faults = {"within": 1}, {"stream": True}, {"seed": "1"}, {"messages": [hi | {"role": "me"}]}
    assert fits(good, kind) and not fits({"model": "m"}, kind)
    assert not any(fits(good | fault, kind) for fault in faults)
