"""A provider's pings reach the caller, though they are not progress."""

import gc
import weakref
from contextvars import ContextVar

import anthropic
import anyio
import openai
import pytest

import seawall
from seawall.lab import Provider
from tests.providers.apis.canned import ANTHROPIC_STREAM, DONE, Packets, chunk, sse
from tests.providers.apis.canned_responses import (
    endpoints,
    events_of,
    named,
    respond,
    response,
    said,
    sdk,
)
from tests.support import Stopwatch, running

HI = [{"role": "user", "content": "Hi"}]
_EVENTS = events_of(response(said("Checking.")))
_BLOCKS = ANTHROPIC_STREAM.split(b"\n\n")
# Each API's stream, as its opening, its first content and the rest; and then its ping.
STREAMS = {
    "openai": (
        sse(chunk("")),
        sse(chunk("Check")),
        sse(chunk("ing.", "stop"), DONE),
        b": busy\n\n",
    ),
    "responses": (
        *(named(*part) for part in (_EVENTS[:3], _EVENTS[3:4], _EVENTS[4:])),
        named({"type": "keepalive"}),
    ),
    "anthropic": (
        *(b"\n\n".join(part) + b"\n\n" for part in (_BLOCKS[:2], _BLOCKS[3:4], _BLOCKS[4:])),
        named({"type": "ping"}),
    ),
}
PAIRS = [(caller, dialect) for caller in STREAMS for dialect in STREAMS]
PAIRS.remove(("responses", "openai"))  # that would be sent as Responses


class Paced(Packets):
    async def __anext__(self):
        await anyio.sleep(10 if self.packets else 0)
        return await super().__anext__()


def raw_stream(runtime, caller):
    if caller == "anthropic":
        api = sdk(runtime, anthropic.AsyncAnthropic).messages.with_streaming_response
        return api.create(model="a", messages=HI, max_tokens=9, stream=True)
    api = sdk(runtime).with_streaming_response
    if caller == "responses":
        return api.responses.create(model="a", input="Hi", stream=True)
    return api.chat.completions.create(model="a", messages=HI, stream=True)


@pytest.mark.parametrize(("caller", "dialect"), PAIRS)
async def test_the_caller_hears_of_every_ping_as_it_comes(caller, dialect, virtual_time):
    opening, content, rest, ping = STREAMS[dialect]
    body = Paced(opening, ping, ping, content, ping, ping, rest)
    async with endpoints({"a": [body]}, {"a": {"dialect": dialect}}) as (runtime, _):
        clock = Stopwatch()
        async with raw_stream(runtime, caller) as raw:
            heard = [(round(clock()), data) async for data in raw.iter_bytes()]
    assert sorted({at for at, _ in heard}) == [20, 30, 40, 50, 60, 70]
    assert b"error" not in heard[-1][1].replace(b'"error":null', b"")


async def test_a_call_can_still_fall_back_after_its_pings_were_passed_on(virtual_time):
    opening, *_, ping = STREAMS["responses"]
    answers = {"a": [Paced(opening, *[ping] * 99)], "b": [named(*_EVENTS)]}
    async with endpoints(answers, {"a": {"attempt_timeout": 45}}) as (runtime, _):
        clock = Stopwatch()
        assert (await respond(runtime, stream=True)).output_text == "Checking."
    assert clock() == pytest.approx(45, abs=1)


@pytest.mark.parametrize("has_content", [False, True])
async def test_pings_do_not_keep_a_silent_stream_alive(has_content, virtual_time):
    opening, content, _, ping = STREAMS["responses"]
    body = Paced(opening + content * has_content, *[ping] * 99)
    settings, fallback = {"a": {"attempt_timeout": 45}}, {"num_retries": 0}
    async with endpoints({"a": [body]}, settings, fallback=fallback) as (runtime, _):
        clock = Stopwatch()
        with pytest.raises(openai.APIError, match="no output for 45"):
            [_ async for _ in await sdk(runtime).responses.create(model="a", stream=True)]
    assert clock() == pytest.approx(45 + 10 * has_content, abs=1) and body.closed


@pytest.mark.parametrize("after", [5, 25])
async def test_a_caller_who_leaves_before_the_content_frees_the_endpoint(after, virtual_time):
    opening, *_, ping = STREAMS["responses"]
    body = Paced(opening, *[ping] * 99)
    async with endpoints({"a": [body]}) as (runtime, _):
        with anyio.move_on_after(after):
            async with raw_stream(runtime, "responses") as raw:
                await raw.read()
        assert body.closed and runtime.statistics()["a"].in_flight == 0


async def test_an_opening_ping_leaves_a_failure_its_status(virtual_time):
    error = {"type": "error", "error": {"type": "permission_error", "message": "No."}}
    body = Packets(STREAMS["anthropic"][0], STREAMS["anthropic"][-1], sse(error))
    async with endpoints({"a": [body]}, {"a": {"dialect": "anthropic"}}) as (runtime, _):
        with pytest.raises(openai.PermissionDeniedError):
            await respond(runtime, stream=True)


async def test_listening_for_pings_keeps_no_finished_call_alive(virtual_time):
    """A call holds its prompt and its caller's context, and a cycle would keep both for long."""
    held, freed = ContextVar("held"), []
    body = {"model": "a", "messages": HI, "stream": True}
    async with running({"a": Provider()}) as runtime, seawall.http_client(runtime) as client:
        gc.disable()
        try:
            token = held.set(set())  # anything that a weak reference can watch
            weakref.finalize(held.get(), freed.append, True)
            answer = (await client.post("http://a/v1/chat/completions", json=body)).text
            held.reset(token)
            del token
            await anyio.sleep(5)  # asyncio's timers keep a context too
            assert answer.endswith("data: [DONE]\n\n") and freed
        finally:
            gc.enable()
