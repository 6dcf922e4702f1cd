"""What a live run found, and how near the fitted behaviour comes when it is run the same way."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, cycle
from statistics import fmean

import msgspec
from msgspec import Struct
from trio.testing import MockClock

from seawall_machines.config import EndpointConfig
from seawall_machines.failures.errors import AgentError
from seawall_machines.records import Usage

from ...interrupts import run_on_trio
from ...providers.apis.conversation import ChatRequest
from ..simulator.behaviour import Behaviour
from ..simulator.prompts import prompt_for
from ..simulator.provider import Provider
from ..simulator.transport import SimulatedTransport
from .curve import Point, Step, knee_of, point_of
from .fit import fit
from .plan import Plan
from .probe import open_probe
from .ramp import Run, Senders


class Findings(Struct, frozen=True):
    endpoint: str
    sent: int
    usage: Usage
    prompt_tokens: float  # that the server read for a call, on average
    stopped_by: str | None
    points: list[Point]
    knee: Point | None
    behaviour: Behaviour | None
    simulated: list[Point]  # the behaviour, under the same steps
    throughput_error: float | None  # the largest at any step, as a share of what was measured
    latency_error: float | None  # the same, of the medians


def conclude(run: Run) -> Findings:
    return run_on_trio(lambda: findings_of(run), MockClock(autojump_threshold=0))


async def findings_of(run: Run) -> Findings:
    """Needs a virtual clock, or it takes as long as the run did."""
    points = [point_of(step) for step in run.steps]
    behaviour = fit(run.steps, run.long_prompts, run.after_abandoning)
    simulated = await _simulate(behaviour, run.steps) if behaviour else []
    prompts = [each.prompt_tokens for step in run.steps for each in step.having("answered")]
    pairs = [*zip(points, simulated, strict=False)]
    return Findings(
        run.plan.name,
        run.sent,
        run.usage,
        fmean(prompts or [0]),
        run.stopped_by,
        points,
        knee_of(points),
        behaviour,
        simulated,
        _largest_error([(real.throughput, ours.throughput) for real, ours in pairs]),
        _largest_error([(real.p50, ours.p50) for real, ours in pairs]),
    )


def _largest_error(pairs: list[tuple[float | None, float | None]]) -> float | None:
    return max((abs((ours or 0) / real - 1) for real, ours in pairs if real), default=None)


async def _simulate(behaviour: Behaviour, steps: Sequence[Step]) -> list[Point]:
    arrivals = count()

    def requests_like(step: Step) -> Iterator[ChatRequest]:
        answers = step.having("answered") or [a for s in steps for a in s.having("answered")]
        for answer in cycle(answers):
            text = prompt_for(answer.prompt_tokens, 0, next(arrivals), answer.usage.output_tokens)
            yield ChatRequest({"messages": [{"role": "user", "content": text}]})

    endpoint = EndpointConfig(base_url="http://fitted.invalid/v1")
    transport = SimulatedTransport({"fitted.invalid": Provider(behaviour=behaviour, record=False)})
    unbounded, points = Run(Plan("fitted", endpoint, 100_000, 1_000_000, 100_000)), []
    async with open_probe("fitted", endpoint, transport) as probe:
        senders = Senders(probe, unbounded)
        with suppress(AgentError):  # as the real run might have, it met too many failures
            for step in steps:
                replayed = await senders.step(
                    step.concurrency, len(step.samples), requests_like(step)
                )
                points.append(point_of(replayed))
    return points


def as_toml(name: str, behaviour: Behaviour) -> str:
    """A scenario's table for this provider."""

    def written(value: object) -> str:
        if isinstance(value, dict):
            return "{ " + ", ".join(f"{key} = {each}" for key, each in value.items()) + " }"
        return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()

    key = (
        name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else written(name).replace("\x7f", r"\u007f")
    )
    usual, fields = Behaviour(), msgspec.to_builtins(behaviour).items()
    lines = (f"{name} = {written(each)}" for name, each in fields if each != getattr(usual, name))
    return "\n".join([f"[providers.{key}]", *lines])
