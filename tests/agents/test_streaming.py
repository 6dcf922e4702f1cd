"""A run's events, as its caller and as a listener get them."""

import anyio
import msgspec
import pytest

import seawall
from seawall import FellBack, TextDelta, Tool, ToolEnded, ToolStarted, TurnStarted
from seawall.agents.events import current_listener
from seawall.lab import Answer, Fail, Hang, Provider, Raw, SimulatedTransport
from tests.agents.support import Notebook, call, calling, scripted
from tests.support import config_for, running

APIS = ["openai", "anthropic", "responses"]


async def double(n: int) -> int:
    return 2 * n


async def events_of(agent, prompt="go", **keywords):
    async with agent.stream(prompt, **keywords) as run:
        return [event async for event in run], run.result


@pytest.mark.parametrize("dialect", APIS)
async def test_a_stream_shows_each_step_and_ends_as_generate_does(dialect):
    script = [calling(call("double", n=2)), Answer(["fo", "ur"])] * 2
    async with scripted(*script, dialect=dialect, tools=[double]) as (agent, provider):
        events, result = await events_of(agent)
        plain = await agent.generate("go")
    assert events == [
        TurnStarted(1),
        ToolStarted("call_0", "double", {"n": 2}),
        ToolEnded("call_0", "double", "4", False),
        TurnStarted(2),
        TextDelta("fo"),
        TextDelta("ur"),
    ]
    assert (result.text, result.turns, result.usage) == ("four", 2, plain.usage)
    assert [bool(each.body.get("stream")) for each in provider.requests] == [1, 1, 0, 0]
    data = msgspec.json.encode(events)
    assert msgspec.json.decode(data, type=list[seawall.AgentEvent]) == events


async def test_reasoning_is_kept_apart_from_text():
    deltas = ['{"reasoning_content":"hm"}', '{"content":"yes"},"finish_reason":"stop"']
    body = "".join(f'data: {{"choices":[{{"index":0,"delta":{each}}}]}}\n\n' for each in deltas)
    headers = {"content-type": "text/event-stream"}
    step = Raw(status=200, body=f"{body}data: [DONE]\n\n".encode(), headers=headers)
    async with scripted(step) as (agent, _):
        events, _ = await events_of(agent)
    assert events[1:] == [seawall.ReasoningDelta("hm"), TextDelta("yes")]


async def test_a_fallback_is_named_before_its_text(virtual_time):
    async with running({"a": Provider(default=Fail(529)), "b": Provider(Answer("hi"))}) as runtime:
        events, _ = await events_of(seawall.create_agent(runtime, model="a", fallbacks="b"))
    assert events == [TurnStarted(1), FellBack("a", "b"), TextDelta("hi")]


async def test_a_turn_that_breaks_starts_again_and_repeats_no_tool(virtual_time):
    script = [calling(call("double", n=1)), Answer(["ha"], then=Fail(500)), Answer("whole")]
    async with scripted(*script, tools=[double]) as (agent, _):
        events, result = await events_of(agent)
    assert events[3:] == [TurnStarted(2), TextDelta("ha"), TurnStarted(2), TextDelta("whole")]
    assert (result.text, result.turns) == ("whole", 2)


@pytest.mark.parametrize(
    ("on_break", "after"),
    [
        ("continue", [TextDelta("lf")]),
        ("restart", [TurnStarted(1), TextDelta("l"), TextDelta("f")]),
    ],
)
async def test_a_turn_that_stalls_follows_on_break(virtual_time, on_break, after):
    rest = Answer(["l", "f"] if on_break == "restart" else "lf")
    async with scripted(Answer("ha", then=Hang()), rest, tools=[double]) as (agent, _):
        with anyio.fail_after(30):
            events, result = await events_of(agent, on_break=on_break)
    assert events == [TurnStarted(1), TextDelta("ha"), *after]
    assert result.text == ("lf" if on_break == "restart" else "half")


async def test_a_broken_turn_can_be_told_to_raise(virtual_time):
    async with scripted(Answer("ha", then=Fail(500))) as (agent, _):
        with pytest.raises(seawall.ModelError):
            await events_of(agent, on_break="raise")


async def test_leaving_during_a_turn_ends_its_request(virtual_time):
    async with scripted(Answer(["a"], then=Hang())) as (agent, provider):
        async with agent.stream("go") as run:
            async for event in run:
                if isinstance(event, TextDelta):
                    break
        assert (provider.in_flight, len(provider.requests)) == (0, 1)
        with pytest.raises(seawall.ClosedError):
            _ = run.result


async def test_a_reader_that_is_cancelled_waits_for_its_tool_to_end(virtual_time):
    ended = []

    async def slow() -> str:
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    async with scripted(calling(call("slow")), tools=[slow]) as (agent, provider):
        with anyio.move_on_after(5):
            await events_of(agent)
        assert (ended, len(provider.requests)) == ([True], 1)


async def test_an_error_comes_after_the_events_before_it():
    seen = []
    async with scripted(calling(call("nothing")), max_turns=1) as (agent, _):
        with pytest.raises(seawall.MaxTurnsError):
            async with agent.stream("go") as run:
                async for event in run:
                    seen.append(event)
    assert (seen[-1].name, seen[-1].is_error) == ("nothing", True)


async def test_a_listener_hears_neither_inner_runs_nor_replayed_steps():
    heard, journal = [], Notebook()
    providers = {"a": Provider(calling(call("ask_agent", task="x")), Answer("out"))}
    async with running(providers | {"b": Provider(Answer("in"))}) as runtime:
        inner = seawall.create_agent(runtime, model="b")
        agent = seawall.create_agent(runtime, model="a", tools=[inner.as_tool()])
        token = current_listener.set(heard.append)
        events, result = await events_of(agent, journal=journal)
        assert await agent.generate("go", journal=journal.reopened()) == result
        current_listener.reset(token)
    assert heard == events
    assert [each.text for each in heard if isinstance(each, TextDelta)] == ["out"]
    assert "tool:1:0:run:0:turn:1" in journal.written


def test_a_blocking_agent_streams_pauses_and_resumes():
    provider = Provider(calling(call("double", n=2)), Answer("4"), Answer(["a"], then=Hang()))
    transport = SimulatedTransport({"a": provider})
    with seawall.open_runtime_sync(config_for("a"), transport=transport) as runtime:
        tools = [Tool(double, needs_approval=True)]
        with seawall.create_agent(runtime, tools=tools, output=int) as agent:
            with pytest.raises(seawall.ApprovalRequired) as caught:
                agent.generate("go")
            decisions = {caught.value.pending[0].id: True}
            with agent.stream(caught.value.state, decisions=decisions) as run:
                kinds = [type(event) for event in run]
            assert (kinds, run.result.output) == (
                [ToolStarted, ToolEnded, TurnStarted, TextDelta],
                4,
            )
            with agent.stream("go") as run:
                assert [next(run), next(run)] == [TurnStarted(1), TextDelta("a")]
            assert provider.in_flight == 0
