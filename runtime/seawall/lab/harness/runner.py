"""Runs a client through a scenario, on a virtual clock or over sockets."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from typing import Literal

import anyio

from seawall_machines.failures.errors import AgentError, first_of

from ...interrupts import run_on_trio
from .clients import Client, Stage, seawall_client
from .hosting import in_memory, on_sockets
from .loads import Call, Sessions
from .result import Result, Sample
from .scenario import Scenario
from .summary import Record, step_of, summarise
from .virtual import run_virtually

GRACE = 0.01  # lets a client report its own timeout before it is cancelled


def run_scenario(
    scenario: Scenario,
    *,
    seed: int = 0,
    client: Client = seawall_client,
    real: bool = False,
    loop: Literal["trio", "asyncio"] = "trio",
    progress: Callable[[float], object] = lambda share: None,
) -> Result:
    """Run a client through a scenario, and give the `Result`.

    In virtual time the same seed gives the same result. `real` takes as long as the scenario.
    `progress` is told now and then what share of the calls have ended.
    """
    play = partial(_play, scenario, seed, client, real, progress)
    try:
        if not real:
            return run_virtually(play, loop, seed)
        return run_on_trio(play) if loop == "trio" else anyio.run(play, backend=loop)
    except BaseExceptionGroup as group:  # Ctrl-C, or a bug in the client
        error = first_of(group)
    raise error


async def _play(
    scenario: Scenario, seed: int, client: Client, real: bool, progress: Callable[[float], object]
) -> Result:
    record = Record(scenario.calls(seed))
    samples: dict[str, list[Sample]] = {}
    sessions = Sessions(record.calls, scenario.duration)

    async def make(call: Call) -> float | None:
        failure = "UNFINISHED" if call.due == call.cutoff else "LATE"
        with anyio.CancelScope(deadline=origin + call.due + GRACE):
            try:
                await senders[call.process](call)
                if (now := anyio.current_time() - origin) <= call.due:
                    record.answers.append((call, now))
                    return now
            except AgentError as error:
                failure = error.code
        record.failures.append((call, failure))
        return None

    async def converse(call: Call) -> None:
        while (now := await make(call)) is not None and (turn := sessions.after(call, now)):
            await anyio.sleep_until(origin + (call := turn).at)

    async def watch() -> None:
        for at in count(0, step_of(scenario) / 4):
            await anyio.sleep_until(origin + at)
            for name, seen in stages[0].statistics().items():
                samples.setdefault(name, []).append(Sample.of(at, seen))
            progress((len(record.answers) + len(record.failures)) / (len(record.calls) or 1))

    async with (on_sockets if real else in_memory)(scenario.providers, seed) as hosted:
        config = scenario.config_at(hosted.base_urls)
        stages = [
            Stage(config, hosted.transport, seed + 1_000_003 * n) for n in range(scenario.processes)
        ]
        async with AsyncExitStack() as stack:
            senders = [await stack.enter_async_context(client(stage)) for stage in stages]
            watcher = await stack.enter_async_context(anyio.create_task_group())
            await hosted.start()
            origin = anyio.current_time()
            watcher.start_soon(watch)
            async with anyio.create_task_group() as callers:
                for call in (call for call in record.calls if not call.turn):
                    # Latency counts from the planned arrival, so a client that lags pays for it.
                    if origin + call.at > anyio.current_time():
                        await anyio.sleep_until(origin + call.at)
                    callers.start_soon(converse, call)
            if callers.cancel_scope.cancel_called:
                raise RuntimeError("the client let a cancellation escape, which cut the run short")
            end = anyio.current_time() - origin
            watcher.cancel_scope.cancel()
    return summarise(scenario, seed, record, hosted.traffic, samples, end)
