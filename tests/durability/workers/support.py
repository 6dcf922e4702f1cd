"""Every store behind one fixture, and workers in this process and in their own."""

from contextlib import asynccontextmanager, contextmanager

import anyio
import pytest

from seawall import ToolCall
from seawall.durability.workers import JobRequest, Worker
from seawall.lab import Answer
from tests.cli.commands import SEAWALL, start


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "jobs.db")
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return request.getfixturevalue("redis_server").url


@pytest.fixture
def path(tmp_path):
    """One store will do where only the worker's own rules are at stake."""
    return tmp_path / "jobs.db"


def requests(count, prefix="", **fields):
    return {f"{prefix}{n}": JobRequest(f"{prefix}{n}", **fields) for n in range(count)}


def tool_turns(count):
    def respond(request):
        turn = sum(message["role"] == "tool" for message in request.body["messages"])
        call = ToolCall(f"c{turn}", "step", f'{{"n": {turn}}}')
        return Answer(tool_calls=[call]) if turn < count else Answer("done")

    return respond


def echo(request):
    return Answer(request.prompt)


@asynccontextmanager
async def working(runtime, queue, agents=None, **options):
    worker = Worker(runtime, queue, agents, **options)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(worker.run)
        yield worker
        worker.stop(0)


async def until(condition):
    """Wait for a plain or async function to give something true, and give that."""
    with anyio.fail_after(60):
        while True:
            value = condition()
            if value := await value if hasattr(value, "__await__") else value:
                return value
            await anyio.sleep(0.01)


async def reaches(queue, id, state):
    async def check():
        job = await queue.get(id)
        return job if job.state == state else None

    return await until(check)


@contextmanager
def process(folder, *arguments):
    """`seawall ARGUMENTS`, killed at the end if it is still there."""
    with start(folder, *SEAWALL, *arguments) as started:
        try:
            yield started
        finally:
            started.kill()
