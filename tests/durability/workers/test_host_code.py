"""The host's own code fails, or its config changes: the worker goes on, and logs no secrets."""

import asyncio
import logging

import anyio
import pytest
from msgspec.structs import replace

from seawall import Hooks, JobError, StoreError, create_agent, open_queue
from seawall.lab import Fail, Provider
from seawall.stores.jobs import write_of
from seawall_machines.jobs.job import Move
from tests.durability.workers.support import echo, reaches, tool_turns, until, working
from tests.support import config_for, running


class Abort(BaseException):
    def __str__(self):
        raise RuntimeError("not even this works")


@pytest.mark.parametrize("place", ["tool", "builder", "hook"])
@pytest.mark.parametrize("kind", [Abort, SystemExit, GeneratorExit, asyncio.CancelledError])
async def test_any_exception_costs_its_job_an_attempt(path, place, kind):
    async def step(n: int) -> str:
        raise kind()

    async def explode(_):
        raise kind()

    async with (
        running({"a": Provider(default=tool_turns(1))}) as runtime,
        open_queue(path) as queue,
    ):
        agents = {
            "tool": create_agent(runtime, tools=[step]),
            "builder": explode,
            "hook": create_agent(runtime, hooks=Hooks(post_attempt=explode)),
        }
        async with working(runtime, queue, agents, max_attempts=1):
            job = await reaches(queue, await queue.submit("Go", agent=place), "dead")
            assert job.attempts == 1
            await reaches(queue, await queue.submit("Hi"), "succeeded")


async def test_an_on_move_that_raises_stops_nothing(path, caplog):
    def on_move(job):
        raise Abort

    async with (
        running({"a": Provider(default=echo)}) as runtime,
        open_queue(path) as queue,
        working(runtime, queue, on_move=on_move),
    ):
        for prompt in "ab":
            assert (await queue.result(await queue.submit(prompt))).text == prompt
    assert caplog.text.count("Abort\n") >= 2


async def test_a_builders_store_error_is_its_jobs_failure_with_backoff(path):
    times = []

    def builder(job):
        times.append(anyio.current_time())
        raise StoreError("my own store")

    async with (
        running({"a": Provider()}) as runtime,
        open_queue(path) as queue,
        working(runtime, queue, {"x": builder}, max_attempts=2),
    ):
        with pytest.raises(JobError, match="my own store"), anyio.fail_after(60):
            await queue.result(await queue.submit("Go", agent="x"))
    assert len(times) == 2 and times[1] - times[0] >= 0.9


async def test_a_job_whose_steps_cannot_be_read_waits_at_no_cost(path, monkeypatch):
    async def steps(id):
        raise StoreError("disk I/O error")

    async with running({"a": Provider(default=echo)}) as runtime, open_queue(path) as queue:
        job = await queue.get(id := await queue.submit("Go", agent="x"))
        await queue.store.write([replace(write_of(Move(job)), steps={"earlier": b"1"})])
        monkeypatch.setattr(queue.store, "steps", steps)
        async with working(runtime, queue, {"x": create_agent(runtime)}, max_attempts=1):
            await reaches(queue, id, "parked")
            monkeypatch.undo()
            assert (await queue.result(id)).text == "Go"


@pytest.mark.parametrize("is_asked", [False, True])
async def test_messages_are_logged_only_when_asked(path, caplog, is_asked):
    def builder(job):
        try:
            raise KeyError(job.request.prompt)
        except KeyError as error:
            raise ExceptionGroup(job.request.prompt, [ValueError(job.request.prompt)]) from error

    caplog.set_level(logging.DEBUG, "seawall")
    provider = Provider(default=lambda request: Fail(400, f"cannot read {request.prompt}"))
    async with (
        running({"a": provider}) as runtime,
        open_queue(path) as queue,
        working(runtime, queue, {"x": builder}, max_attempts=1, log_messages=is_asked),
    ):
        call = await reaches(queue, await queue.submit("my diagnosis"), "dead")
        await reaches(queue, await queue.submit("my salary", agent="x"), "dead")
    assert "my diagnosis" in call.errors[-1].message
    assert ("my diagnosis" in caplog.text, "my salary" in caplog.text) == (is_asked, is_asked)
    assert all(kind in caplog.text for kind in ("invalid_request", "KeyError", "ValueError"))


async def test_a_reload_that_drops_an_agents_model_leaves_its_job_queued(path):
    ran = []

    async def step(n: int) -> str:
        ran.append(n)
        await runtime.reload(config_for(["b"]))
        return "ok"

    providers = {"a": Provider(default=tool_turns(1)), "b": Provider()}
    async with running(providers) as runtime, open_queue(path) as queue:
        agents = {"x": create_agent(runtime, model="a", tools=[step])}
        async with working(runtime, queue, agents):
            id = await queue.submit("Go", agent="x")
            await until(lambda: ran)
            await reaches(queue, id, "queued")
            await queue.result(await queue.submit("Hi", model="b"))
            assert (await queue.get(id)).state == "queued"
            await runtime.reload(config_for(["a", "b"]))
            assert (await queue.result(id)).text == "done"
    assert ran == [0]
