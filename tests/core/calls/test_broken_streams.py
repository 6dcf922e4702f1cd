"""Streams that break after their first content."""

from contextlib import asynccontextmanager

import anyio
import httpx
import pytest

import seawall
from seawall import ChatRequest, ToolCall
from seawall.lab import Answer, Fail, Hang, Provider, Raw, Reset, SimulatedTransport
from tests.cli.commands import serving as serving_on_sockets
from tests.providers.apis.canned import DONE, Packets, chunk, endpoint, sse, streamed
from tests.support import Stopwatch, classes, outcome, read, recorder, running

HI = [{"role": "user", "content": "Hi"}]
CLAUDE = {"dialect": "anthropic", "upstream_model": "claude-sonnet-4-5"}
VLLM = {"prefill": "continue_final_message"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def broken(text="One two ", then=None, **fields):
    return Answer(text, then=then or Reset(), **fields)


@asynccontextmanager
async def serving(*script, settings=VLLM, **sections):
    a = Provider(*script)
    async with running({"a": a}, endpoints={"a": settings}, **sections) as runtime:
        yield runtime, a


@pytest.mark.parametrize("then", [Reset(), "close", Fail(529), Hang()])
@pytest.mark.parametrize("settings", [CLAUDE, VLLM])
async def test_by_default_the_same_model_goes_on_exactly(virtual_time, settings, then):
    script = broken(then=then), broken(" three"), Answer([" ", "four."])
    async with serving(*script, settings=settings) as (runtime, a):
        deltas, reply = await streamed(runtime, max_tokens=100)
    assert "".join(each.text for each in deltas) == reply.text == "One two three four."
    assert reply.message == {"role": "assistant", "content": reply.text}
    assert [(join.at, join.is_exact) for join in reply.joins] == [(8, True), (13, True)]
    assert [each.is_join for each in deltas] == [False, True, True, False]
    assert [each.prompt.count("One two") for each in a.requests] == [0, 1, 1]
    assert [each.body["max_tokens"] for each in a.requests] == [100, 98, 97]
    assert a.requests[1].body["messages"][-1]["role"] == "assistant"
    assert [each.outcome for each in reply.attempts] == ["failure", "failure", "success"]
    assert reply.usage.output_tokens == 2 + 1 + 2


@pytest.mark.parametrize(
    ("settings", "is_exact"),
    [
        ({}, False),
        ({"dialect": "responses"}, False),
        (CLAUDE | {"upstream_model": "claude-sonnet-4-6"}, False),
        (CLAUDE | {"upstream_model": "claude-opus-5"}, False),
        (CLAUDE | {"prefill": "none"}, False),
        (CLAUDE | {"upstream_model": "claude-opus-4-20250514"}, True),
        (CLAUDE | {"upstream_model": "us.anthropic.claude-3-7-sonnet-20250219-v1:0"}, True),
        ({"upstream_model": "anthropic/claude-haiku-4.5"}, True),
        (VLLM | {"dialect": "responses"}, True),
    ],
)
async def test_only_continue_asks_for_the_rest_in_words(virtual_time, settings, is_exact):
    async with serving(broken(), Answer(" three"), settings=settings) as (runtime, a):
        result = await outcome(read(runtime.stream("Hi")))
        assert result == ["One two ", "three"] if is_exact else result.partial == "One two "
        assert len(a.requests) == 1 + is_exact
    async with serving(broken(), Answer(" three"), settings=settings) as (runtime, a):
        _, reply = await streamed(runtime, on_break="continue")
    assert (reply.text, reply.joins[0].is_exact) == ("One two three", is_exact)
    assert ("cut off" in a.requests[1].prompt) != is_exact


SAID = "It was the best of times, it was the worst of times, it was the age of "


@pytest.mark.parametrize("size", [1, 7, 500])
@pytest.mark.parametrize(
    ("rest", "new"),
    [
        ("wisdom.", "wisdom."),
        (" wisdom.", "wisdom."),
        ("age of wisdom.", "wisdom."),
        ("the worst of times, it was the age of wisdom.", "wisdom."),
        (f"\n{SAID}wisdom.", "wisdom."),
        ("it was the epoch", "it was the epoch"),
        ("times", "times"),
        ("offence", "offence"),
        ("", ""),
    ],
)
async def test_what_a_model_repeats_is_left_out(virtual_time, rest, new, size):
    pieces = [rest[at : at + size] for at in range(0, len(rest), size)]
    async with serving(broken(SAID), Answer(pieces), settings={}) as (runtime, _):
        deltas, reply = await streamed(runtime, on_break="continue")
    assert "".join(each.text for each in deltas) == reply.text == SAID + new


async def test_an_exact_join_keeps_text_that_only_looks_repeated(virtual_time):
    async with serving(broken("ha ha ha"), Answer("ha ha ha!")) as (runtime, _):
        assert "".join(await read(runtime.stream("Hi"))) == "ha ha haha ha ha!"


@pytest.mark.parametrize(
    ("host", "path", "rest"),
    [
        ("api.mistral.ai", "/v1/chat/completions", ["One", " two", " three"]),
        ("api.deepseek.com", "/beta/chat/completions", [" three"]),
    ],
)
async def test_providers_that_take_a_prefix(virtual_time, host, path, rest):
    a, config = Provider(broken(), Answer(rest)), {"a": {"base_url": f"https://{host}/v1"}}
    transport = SimulatedTransport({host: a})
    async with seawall.open_runtime({"endpoints": config}, transport=transport) as runtime:
        assert await read(runtime.stream("Hi")) == ["One two ", "three"]
    assert (a.requests[1].path, a.requests[1].body["messages"][-1]["prefix"]) == (path, True)


@pytest.mark.parametrize(("on_break", "text"), [(None, None), ("continue", "One two three")])
async def test_a_prefill_that_is_refused(virtual_time, on_break, text):
    script = broken(), Fail(400, "No assistant message prefill."), Answer("two three")
    async with serving(*script, settings={"dialect": "anthropic"}) as (runtime, _):
        result = await outcome(streamed(runtime, on_break=on_break))
    if text:
        assert (result[1].text, result[1].joins[0].is_exact) == (text, False)
    else:
        assert isinstance(result, seawall.TransportError) and result.partial == "One two "


@pytest.mark.parametrize("is_alike", [True, False])
async def test_a_replica_is_trusted_only_if_it_shows_that_it_can_go_on(virtual_time, is_alike):
    llama = {"server": "llama.cpp"}
    a = Provider(broken(headers=llama), default=Reset())
    b = Provider(default=Answer(" three", headers=llama if is_alike else {}))
    endpoints = {"a": {"model": "m", "weight": 1e9}, "b": {"model": "m"}}
    async with running({"a": a, "b": b}, endpoints=endpoints) as runtime:
        result = await outcome(read(runtime.stream("Hi")))
    assert result == ["One two ", "three"] if is_alike else result.partial == "One two "
    assert len(b.requests) == 1


@pytest.mark.parametrize("on_break", [None, "continue"])
async def test_only_continue_lets_a_fallback_go_on(virtual_time, on_break):
    providers = {"a": Provider(broken(), default=Fail(500)), "b": Provider(Answer(" three"))}
    async with running(providers, endpoints={"a": VLLM, "b": VLLM}) as runtime:
        result = await outcome(streamed(runtime, model="a", on_break=on_break))
    assert result[1].model == "b" if on_break else result.partial == "One two "
    assert len(providers["b"].requests) == bool(on_break)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"logprobs": True},
        {"response_format": {"type": "json_object"}},
        {"tools": TOOLS, "tool_choice": "required"},
        {"grammar": 'root ::= "a"'},
        {"unheard_of": {"regex": "a+"}},
        {"messages": [*HI, {"role": "assistant", "content": "So"}]},
    ],
)
async def test_constrained_output_is_never_joined(virtual_time, fields):
    async with serving(broken()) as (runtime, a):
        request = ChatRequest({"messages": HI} | fields)
        error = await outcome(read(runtime.stream(request, on_break="continue")))
    assert (error.partial, len(a.requests)) == ("One two ", 1)


def _block(index, **block):
    return {"type": "content_block_start", "index": index, "content_block": block}


_REASONING = {"type": "reasoning", "encrypted_content": "x"}


@pytest.mark.parametrize(
    ("dialect", "events"),
    [
        ("openai", [chunk("So"), chunk(tool_calls=[{"id": "c", "function": {"name": "f"}}])]),
        ("openai", [chunk(reasoning_details=[{"type": "x", "signature": "s"}]), chunk("So")]),
        (
            "anthropic",
            [_block(0, type="thinking", signature="s"), _block(1, type="text", text="So")],
        ),
        ("anthropic", [_block(0, type="text", text="So"), _block(1, type="tool_use", name="f")]),
        (
            "responses",
            [
                {"type": "response.output_item.done", "output_index": 0, "item": _REASONING},
                {"type": "response.output_text.delta", "output_index": 1, "delta": "So"},
            ],
        ),
    ],
)
async def test_a_tool_call_or_signed_reasoning_is_never_joined_but_can_restart(
    virtual_time, dialect, events
):
    script = Raw(200, sse(*events)), Raw(200, sse(*events)), Answer("Whole")
    async with serving(*script, settings=VLLM | {"dialect": dialect}) as (runtime, _):
        assert (await outcome(streamed(runtime, on_break="continue"))).partial == "So"
        deltas, reply = await streamed(runtime, on_break="restart")
    assert [each.text for each in deltas if each.is_restart] == ["Whole"]
    assert (reply.text, reply.tool_calls, reply.joins) == ("Whole", (), ())


async def test_the_rest_may_call_a_tool(virtual_time):
    call = ToolCall("c", "f", "{}")
    async with serving(broken(), Answer(" three", tool_calls=[call])) as (runtime, _):
        _, reply = await streamed(runtime, tools=TOOLS)
    assert (reply.message["content"], reply.tool_calls) == ("One two three", (call,))


async def test_a_callers_own_prefill_is_extended(virtual_time):
    body = {"messages": [*HI, {"role": "assistant", "content": "Zero."}], "max_tokens": 9}
    async with serving(broken(" One"), Answer(" two"), settings=CLAUDE) as (runtime, a):
        assert await read(runtime.stream(ChatRequest(body, "anthropic"))) == [" One", " two"]
    assert a.requests[1].body["messages"][1:] == [{"role": "assistant", "content": "Zero. One"}]


async def test_a_class_sets_it_and_a_call_overrides_that(virtual_time):
    policy = classes(foreground={"on_break": "restart"})
    async with serving(broken(), broken(), Answer("Anew"), retry_policy=policy) as (runtime, a):
        assert (await outcome(streamed(runtime, on_break="raise"))).partial == "One two "
        assert (await streamed(runtime))[1].text == "Anew"
        with pytest.raises(seawall.ValidationError, match="on_break"):
            runtime.stream("Hi", on_break="retry")
    assert a.requests[2].body == a.requests[1].body


@pytest.mark.parametrize(("on_break", "retries", "parts"), [(None, 3, 4), ("continue", 0, 2)])
async def test_joins_are_bounded_by_the_retries(virtual_time, on_break, retries, parts):
    decisions, record = recorder()
    hooks = seawall.Hooks(generation_retry_decision=[record])
    async with serving(*[broken("x")] * 9, fallback={"num_retries": retries}) as (runtime, _):
        error = await outcome(streamed(runtime, on_break=on_break, hooks=hooks))
    assert (error.partial, error.usage.output_tokens) == ("x" * parts, parts)
    assert [each.decision for each in decisions] == ["retry"] * (parts - 1) + ["fail"]


@pytest.mark.parametrize("is_endpoints", [False, True])
async def test_the_output_limit_holds_over_the_whole(virtual_time, is_endpoints):
    settings = VLLM | {"params": {"max_tokens": 4}} if is_endpoints else VLLM
    async with serving(broken(), broken(" six ten"), settings=settings) as (runtime, a):
        _, reply = await streamed(runtime, max_tokens=99 if is_endpoints else 4)
    assert [each.body["max_tokens"] for each in a.requests] == [4, 2]
    assert (reply.text, reply.finish_reason) == ("One two six ten", "length")


async def test_a_content_filter_is_no_break(virtual_time):
    async with serving(broken(then=Fail(400, code="content_filter"))) as (runtime, a):
        error = await outcome(streamed(runtime, on_break="restart"))
    assert isinstance(error, seawall.ContentPolicyError) and len(a.requests) == 1


@pytest.mark.parametrize("how", ["timeout", "close", "cancel"])
async def test_it_can_end_between_two_parts(virtual_time, how):
    async def close():
        await anyio.sleep(2)
        assert "another task" in str(await outcome(anext(stream)))
        await stream.aclose()

    async with serving(broken(), Hang()) as (runtime, _), anyio.create_task_group() as tasks:
        stream, elapsed = runtime.stream("Hi", timeout=2 if how == "timeout" else 60), Stopwatch()
        if how == "close":
            tasks.start_soon(close)
        with anyio.move_on_after(2 if how == "cancel" else None):
            await outcome(read(stream))
        error = await outcome(anext(stream))
        assert (error.partial, elapsed()) == ("One two ", pytest.approx(2))
        assert isinstance(error, TimeoutError if how == "timeout" else seawall.ClosedError)


@pytest.mark.parametrize("end", [httpx.ReadError("reset"), b'data: {"type": "respo'])
async def test_a_background_stream_reconnects(virtual_time, end):
    def text(number, delta):
        return {"type": "response.output_text.delta", "delta": delta, "sequence_number": number}

    created = {"type": "response.created", "response": {"id": "resp_1"}, "sequence_number": 0}
    completed = {"type": "response.completed", "response": {"status": "completed", "output": []}}
    first, rest = sse(created, text(1, "One")), sse(text(2, " two"), completed)
    answers = Packets(first, end), httpx.Response(503), Packets(rest)
    async with endpoint(*answers, dialect="responses") as (runtime, wire):
        request = ChatRequest({"input": "Hi", "background": True}, "responses")
        _, reply = await streamed(runtime, request)
    assert (reply.text, len(reply.attempts), wire.requests[-1].method) == ("One two", 1, "GET")
    assert wire.requests[-1].url == "http://a/v1/responses/resp_1?stream=true&starting_after=1"


@pytest.mark.slow
def test_a_blocking_stream_goes_on_over_sockets():
    with serving_on_sockets(Provider(broken(), Answer(" three"))) as [url]:
        config = {"endpoints": {"a": {"base_url": url} | VLLM}}
        with seawall.open_runtime_sync(config) as runtime, runtime.stream("Hi") as stream:
            assert [delta.text for delta in stream] == ["One two ", "three"]
    assert stream.reply.joins[0].is_exact


# Stalls.


class Timed(Packets):
    """A number among its packets is a pause."""

    async def __anext__(self):
        while isinstance(packet := await super().__anext__(), int):
            await anyio.sleep(packet)
        return packet


END = sse(chunk("Done.", "stop"), DONE)
NAMED = chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "f", "arguments": ""}}])


@pytest.mark.parametrize(
    ("said", "options", "seconds"),
    [
        (chunk("So far."), {}, 20),
        (chunk("So far"), {"tools": TOOLS}, 20),
        (chunk("Let me write it."), {"tools": TOOLS}, 300),
        (chunk("Let me think."), {"reasoning_effort": "high"}, 300),
        (chunk(reasoning_content="Hmm"), {}, 300),
        (NAMED, {"tools": TOOLS}, 300),
        (NAMED, {"tools": TOOLS, "max_tokens": 20}, 60),
    ],
)
async def test_a_silence_is_a_stall_unless_the_model_may_be_at_work(
    virtual_time, said, options, seconds
):
    async with endpoint(Timed(1, sse(said), 300, END)) as (runtime, _):
        elapsed, result = Stopwatch(), await outcome(streamed(runtime, **options))
        assert elapsed() == pytest.approx(1 + seconds, abs=0.1)
    assert isinstance(result, TimeoutError) == (seconds < 300)


async def test_a_server_that_streams_its_tool_calls_holds_none_back(virtual_time):
    pieces = (chunk(tool_calls=[{"index": 0, "function": {"arguments": each}}]) for each in "{ }")
    answers = Timed(sse(NAMED, *pieces), END), Timed(sse(chunk("Let me write it.")), 300, END)
    async with endpoint(*answers) as (runtime, _):
        await streamed(runtime, tools=TOOLS)
        assert "no output for 20" in str(await outcome(streamed(runtime, tools=TOOLS)))


async def test_pauses_that_end_teach_the_endpoint(virtual_time):
    more = sse(chunk("so "))
    answers = Timed(more, 15, more, 28, END), Timed(more, 50, more, 300, END)
    async with endpoint(*answers) as (runtime, _):
        await streamed(runtime)
        assert "no output for 100" in str(await outcome(streamed(runtime)))


async def test_a_slow_reader_is_no_stall(virtual_time):
    async with serving(Answer(["a", "b", "c"], chunk_delay=15)) as (runtime, a):
        async for _ in (stream := await runtime.stream("Hi").open()):
            await anyio.sleep(100)
    assert (stream.reply.text, len(a.requests)) == ("abc", 1)


async def test_a_call_that_stalls_again_and_again_is_waited_for(virtual_time):
    async with serving(*[Answer(["a", "b"], chunk_delay=100)] * 4) as (runtime, a):
        _, reply = await streamed(runtime, on_break="restart")
    assert (reply.text, len(a.requests)) == ("ab", 4)
