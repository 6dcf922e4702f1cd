"""Days on which streams break part way, or only seem to."""

from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from math import inf
from statistics import quantiles

import anyio

import seawall
from benchmarks.days.figures import CHAT, PATIENCE, Figure, answered, calls, day, scenario
from seawall.lab.simulator.continuing import words

_TOOLS = [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}]
_PARAMS = {None: {}, "tools": {"tools": _TOOLS}, "reasoning": {"reasoning_effort": "high"}}


def write(text: str) -> str:
    """Write a file."""
    return "Written."


class Reading:
    """Reads Seawall's streams as a person would, and keeps each one's longest silence."""

    def __init__(self, is_agent=False):
        self.is_agent = is_agent
        self.silences, self.cuts = defaultdict(list), Counter()  # by client and seed

    def __call__(self, client):
        if getattr(client, "func", client) is not seawall.lab.seawall_client:
            return client

        @asynccontextmanager
        async def reading(stage):
            silences = self.silences[client, stage.seed]

            async def send(call):
                times, text = [], ""
                try:
                    async for piece in self.pieces(runtime, call):
                        times.append(anyio.current_time())
                        text = "" if piece is None else text + piece
                except seawall.TimeoutError as error:
                    self.cuts[client, stage.seed] += bool(text) and "no output" in error.message
                    raise
                finally:
                    times.append(anyio.current_time())
                    silences.append(max(map(float.__sub__, times[1:], times), default=0))
                if text != words(0, len(text) // 4) and not text.endswith("sea "):
                    raise seawall.AgentError("the text has a gap or a repeat", code="GARBLED")

            options = {"transport": stage.transport, "seed": stage.seed}
            options |= getattr(client, "keywords", {})
            async with seawall.open_runtime(stage.config, **options) as runtime:
                yield send

        return reading

    async def pieces(self, runtime, call):
        """None voids those before it."""
        if self.is_agent:
            agent, has_begun = seawall.create_agent(runtime, tools=[write]), False
            async with agent.stream(call.messages) as run:
                async for event in run:
                    if isinstance(event, seawall.TextDelta):
                        has_begun = True
                        yield event.text
                    elif has_begun:
                        yield None
            return
        async with runtime.stream(call.messages, **call.params) as stream:
            async for delta in stream:
                if getattr(delta, "is_restart", False):
                    yield None
                yield delta.text

    def figure(self, name, of, **target):
        def measure(run):
            stalls = [each for each in self.silences[run.client, run.result.seed] if each > 5]
            return of(stalls) if len(stalls) > 1 else inf

        return Figure(name, measure, "{:.1f} s", **target)

    def cut(self, **target):
        def share(run):
            return self.cuts[run.client, run.result.seed] / run.result.offered

        return Figure("cut off", share, **target)


def _streams(primary, rate, count, on_break=None, hidden=None):
    load = {"rate": rate, "end": count / rate, "stream": True, "params": _PARAMS[hidden]}
    classes = {"request_classes": {"foreground": {"on_break": on_break}}}
    return scenario(
        count / rate + 2 * PATIENCE, {"primary": CHAT | primary}, load, retry_policy=classes
    )


@day(
    {},
    {"like": "anthropic"},
    {"like": "openai", "on_break": "continue"},
    {"like": "openai", "on_break": "restart"},
    variations=[
        {"like": "anthropic", "takes_prefill": False, "on_break": "continue"},
        {"share": 0.2, "rate": 0.2},
        {"output_tokens": 1000, "rate": 0.5, "count": 500},
        {"rate": 20},
    ],
)
def cut_streams(like="vllm", on_break=None, share=0.1, rate=4, count=2000, **more):
    """Some streams lose their connection part way."""
    given = _streams({"like": like, "cut_share": share} | more, rate, count, on_break)
    return given, [answered(least=0.998), calls()], Reading()


@day(
    {},
    {"like": "openai"},
    {"like": "anthropic", "is_agent": True},
    variations=[
        {"rate": 0.05, "count": 400},
        {"share": 0.1},
        {"output_tokens": 1000, "rate": 0.5, "count": 500},
        {"like": "openai", "is_agent": True},
    ],
)
def stalled_streams(like="vllm", is_agent=False, share=0.03, rate=2, count=1000, **more):
    """Some streams fall silent part way, and their connections stay open."""
    reading = Reading(is_agent)
    given = _streams({"like": like, "stall_share": share} | more, rate, count)
    figures = [
        reading.figure("median silence", lambda each: quantiles(each)[1]),
        reading.figure("longest silence", max, most=30),
    ]
    return given, [*figures, answered()], reading


@day(
    {"hidden": "tools"},
    {"hidden": "reasoning"},
    variations=[{"hidden": "tools", "like": "vllm", "tokens": 20_000, "rate": 0.05}],
)
def hidden_work(hidden, like="openai", tokens=6000, rate=0.5):
    """After a day of steady streams, a tool's arguments or reasoning take minutes, unseen."""
    later = {"start": 300 / rate, "set": {"hidden_tokens": tokens}}
    given = _streams({"like": like, "phases": [later]}, rate, 400, "raise", hidden)
    reading = Reading()
    return given, [reading.cut(most=0), answered()], reading


@day(
    {},
    {"pause_share": 0, "per_output_token": 2, "first_token": 20, "rate": 0.02, "count": 100},
    variations=[
        {"pause": 5},
        {"pause": 60, "pause_share": 0.5, "rate": 0.2},
        {"pause_share": 0.02},
        {"like": "openai"},
    ],
)
def paused_streams(like="vllm", pause=15, pause_share=0.2, rate=1, count=1000, **more):
    """A server sets streams aside for a while, or is very slow. None is broken, or continued."""
    primary = {"like": like, "pause": pause, "pause_share": pause_share} | more
    given, reading = _streams(primary, rate, count, "raise"), Reading()
    return given, [reading.cut(most=0.01), answered()], reading
