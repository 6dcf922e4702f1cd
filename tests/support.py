"""A runtime over simulated providers, in one line."""

from contextlib import asynccontextmanager

import anyio

import seawall
from seawall.lab import SimulatedTransport


def config_for(names, endpoints=None, **sections):
    """The first name falls back to the rest, unless `fallback` says otherwise."""
    first, *rest = names
    tables = {name: {"base_url": f"http://{name}/v1"} for name in names}
    for name, settings in (endpoints or {}).items():
        tables[name] |= settings
    others = [name for name in rest if "model" not in tables[name]]
    fallback = {"fallbacks": {tables[first].get("model", first): others}}
    return {"endpoints": tables, **sections, "fallback": fallback | sections.get("fallback", {})}


@asynccontextmanager
async def running(providers, hooks=None, store=None, **sections):
    """Checks on the way out that no lease or response was left open."""
    transport = SimulatedTransport(providers)
    config = config_for(list(providers), **sections)
    opening = seawall.open_runtime(config, hooks=hooks, transport=transport, store=store, seed=1)
    async with opening as runtime:
        yield runtime
        await anyio.wait_all_tasks_blocked()
        assert [(each.in_flight, each.queued) for each in runtime.statistics().values()] == [
            (0, 0)
        ] * len(runtime.statistics())
        assert transport.open_responses == 0


def classes(**settings):
    return {"request_classes": settings}


async def outcome(awaitable):
    try:
        return await awaitable
    except seawall.AgentError as error:
        return error


async def together(count, call, every=0.0):
    """Start `call()` that many times, and give each reply or error in the order of starting."""
    results = [None] * count

    async def run(index):
        results[index] = await outcome(call())

    async with anyio.create_task_group() as tasks:
        for index in range(count):
            tasks.start_soon(run, index)
            if every:
                await anyio.sleep(every)
    return results


async def read(stream):
    async with stream:
        return [delta.text async for delta in stream]


def recorder():
    events = []

    async def record(event):
        events.append(event)

    return events, record


class Stopwatch:
    def __init__(self):
        self.began = anyio.current_time()

    def __call__(self):
        return anyio.current_time() - self.began
