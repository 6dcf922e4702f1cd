"""Outages of hours, with the default timeouts and limits, in virtual time."""

import time
from collections import Counter
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel
import pytest

from seawall import ToolCall, Workflow, create_agent, open_queue
from seawall.durability.workers import JobRequest, worker
from seawall.lab import Answer, Fail, Hang, Provider
from seawall.stores.jobs import write_of
from seawall_machines.jobs.job import Move, new_job
from tests.durability.workers.support import echo, requests, working
from tests.support import running

pytestmark = pytest.mark.slow

HOUR = 3600
SLOW = pytest.mark.parametrize(
    "fault",
    [Hang(), Fail(504, delay=30), Fail(503, delay=10.5), Fail(429, delay=12)],
    ids=["hang", "504", "503", "429"],
)


@pytest.fixture
def fleet(monkeypatch):
    """A queue with a worker. The store follows the loop's clock, and needs no thread."""

    @asynccontextmanager
    async def start(providers, agents=lambda runtime: None, **options):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: 1.8e9 + anyio.current_time())
            patch.setattr(worker, "_POLL", 60)
            async with (
                running(providers) as runtime,
                open_queue(":memory:") as queue,
                working(runtime, queue, agents(runtime), **options),
            ):
                yield queue

    return start


def sends(*providers):
    """By prompt, with all canaries as one."""
    return Counter(each.prompt.partition(" (")[0] for p in providers for each in p.requests)


async def outcomes(queue, ids):
    return {(job.state, job.attempts) for job in [await queue.get(id) for id in ids]}


@SLOW
@pytest.mark.parametrize(
    ("count", "request_class", "models", "max_attempts"),
    [(1, "foreground", "a", 1), (8, "background", "a", 3), (3, "background", "abc", 3)],
)
async def test_a_slow_outage_costs_no_attempt(
    virtual_time, fleet, fault, count, request_class, models, max_attempts
):
    providers = {name: Provider(default=fault) for name in models}
    async with fleet(providers, max_attempts=max_attempts) as queue:
        await queue.submit_many(jobs := requests(count, model="a", request_class=request_class))
        await anyio.sleep(2 * HOUR)
        providers[models[-1]].default = providers["a"].default = echo
        await anyio.sleep(5 * HOUR)  # a background send may hang for an hour, and be retried
        assert await outcomes(queue, jobs) == {("succeeded", 0)}
    sent = sends(*providers.values())
    assert max(sent[id] for id in jobs) <= 4 * len(models) + 1
    assert sent["Reply with OK."] <= 60 * len(models)


async def test_a_hang_costs_agents_and_workflows_no_attempt(virtual_time, fleet):
    def agents(runtime):
        async def flow(job):
            return (await runtime.generate("from a workflow", model="a")).text

        inner = create_agent(runtime, model="a", fallbacks=[])
        outer = create_agent(runtime, model="b", tools=[inner.as_tool()])
        return {"inner": inner, "outer": outer, "flow": Workflow(flow)}

    def delegate(request):
        call = ToolCall("c", "ask_agent", '{"task": "from a tool"}')
        return Answer(tool_calls=[call]) if request.prompt == "outer" else Answer("done")

    providers = {"b": Provider(default=delegate), "a": Provider(default=Fail(504, delay=10.5))}
    async with fleet(providers, agents) as queue:
        jobs = {name: JobRequest(name, agent=name) for name in ("inner", "outer", "flow")}
        await queue.submit_many(jobs)
        await anyio.sleep(HOUR)
        providers["a"].default = echo
        await anyio.sleep(HOUR)
        assert await outcomes(queue, jobs) == {("succeeded", 0)}


@SLOW
@pytest.mark.parametrize("request_class", ["foreground", "background"])
async def test_a_job_that_alone_fails_slowly_is_dead_within_its_bound(
    virtual_time, fleet, fault, request_class
):
    provider = Provider(default=lambda request: fault if request.prompt == "!" else echo(request))
    async with fleet({"a": provider}) as queue:
        id = await queue.submit("!", request_class=request_class)
        await anyio.sleep(13 * HOUR)  # a background send may hang for an hour
        job = await queue.get(id)
    assert job.state == "dead" and job.usage.estimated and sends(provider)["!"] <= 12


async def test_a_model_that_refuses_the_canary_holds_no_job_back(virtual_time, fleet):
    provider = Provider(default=lambda request: Hang() if request.prompt == "!" else Fail(400))
    async with fleet({"a": provider}) as queue:
        id = await queue.submit("!")
        await anyio.sleep(3 * HOUR)
        assert (await queue.get(id)).state == "dead"


async def test_a_fallback_that_cannot_take_the_job_shows_nothing_by_answering(virtual_time, fleet):
    too_long = Fail(400, "This model's maximum context length is 8 tokens")
    providers = {
        "a": Provider(default=Fail(504, delay=30)),
        "b": Provider(default=lambda request: too_long if request.prompt == "long" else Answer()),
    }
    async with fleet(providers) as queue:
        id = await queue.submit("long", model="a")
        await anyio.sleep(HOUR)
        providers["a"].default = echo
        await anyio.sleep(HOUR)
        assert await outcomes(queue, [id]) == {("succeeded", 0)}


async def test_a_job_that_alone_gets_503s_is_parked_for_free_and_in_the_end_dead(
    virtual_time, fleet
):
    provider = Provider(default=lambda request: Fail(503) if request.prompt == "!" else Answer())
    async with fleet({"a": provider}) as queue:
        id = await queue.submit("!")
        await anyio.sleep(0.9 * HOUR)
        job = await queue.get(id)
        assert (job.attempts, job.usage.total_tokens) == (0, 0)
        assert job.parks > 10 and job.errors[-1].subtype == "model_unavailable"
        assert set(sends(provider)) == {"!"} and len(provider.requests) < 4 * 60
        await anyio.sleep(3 * HOUR)
        assert await outcomes(queue, [id]) == {("dead", 3)}
    assert sends(provider)["Reply with OK."] == 3


async def test_hours_of_503s_for_all_cost_no_attempt(virtual_time, fleet):
    provider = Provider(default=Fail(503))
    async with fleet({"a": provider}, max_attempts=1) as queue:
        await queue.submit_many(jobs := requests(1))
        await anyio.sleep(2.5 * HOUR)
        provider.default = echo
        await anyio.sleep(600)
        assert await outcomes(queue, jobs) == {("succeeded", 0)}


@pytest.mark.parametrize("delay", [0, 0.13, 0.3, 0.77])
async def test_a_backlog_leaves_the_canary_its_turn_at_a_circuit_with_no_queue(
    virtual_time, fleet, monkeypatch, delay
):
    provider = Provider(default=Fail(403, delay=delay))
    async with fleet({"a": provider}) as queue:
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_POLL", 0.05)
            await queue.submit_many(jobs := requests(100))
            await anyio.sleep(60 + 40)  # the worker's first poll is as the fixture has it
            probes = [each.prompt in jobs for each in provider.requests[-4:]]
        assert probes in ([True, False] * 2, [False, True] * 2)
        provider.default = echo
        await anyio.sleep(HOUR)
        assert await outcomes(queue, jobs) == {("succeeded", 0)}


async def test_a_bad_job_of_embeddings_is_told_by_a_canary_of_embeddings(virtual_time, fleet):
    def respond(request):
        texts = request.body.get("input")
        return Fail(400) if texts is None else Fail(500) if texts == ["!"] else Answer()

    async with fleet({"a": Provider(default=respond)}) as queue:
        line = JobRequest("", params={"input": ["!"]}, api="embeddings")  # as a batch stores it
        await queue.store.write([write_of(Move(new_job("j", line, time.time())))])
        await anyio.sleep(HOUR)
        assert await outcomes(queue, ["j"]) == {("dead", 3)}
