"""A queue and its worker for a unit test, in memory and on a clock that the test moves."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from math import inf
from typing import Any

import anyio

from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.job import IN_LANE, JobResult, JobState

from ...core.calls.runtime import Runtime
from ...groups import ungrouped
from ...stores.sqlite.jobs import SqliteJobs
from .queue import JobQueue
from .runner import AgentSource
from .worker import Worker

_POLL = 0.001


class MemoryStore(SqliteJobs):
    """It uses no thread, so it also runs on a virtual clock."""

    def __init__(self) -> None:
        super().__init__(":memory:")
        self.skipped = 0.0

    def now(self) -> float:
        return super().now() + self.skipped


class TestQueue(JobQueue):
    """A `JobQueue` in memory with its own worker, for a unit test, made by `open_test_queue`.

    Its clock runs as usual, and jumps ahead only in `skip` and `result`.
    """

    __test__ = False  # for pytest
    store: MemoryStore
    worker: Worker

    async def skip(self, seconds: float = 0.0) -> None:
        """Let that much time pass at once, and return when every job has ended or must wait."""
        if not (isinstance(seconds, int | float) and 0 <= seconds < inf):
            raise ValidationError(f"the time to skip must be a number of seconds, not {seconds!r}")
        end = self.store.skipped + seconds
        while (left := await self._until_due()) <= end - self.store.skipped:
            self.store.skipped += left
        self.store.skipped = end

    async def result(self, id: str) -> JobResult:
        """The job's result. Whenever all jobs wait for a time, that time comes at once."""
        while (result := await self._result_so_far(id)) is None:
            left = await self._due_in()
            self.store.skipped += left if left < 1e9 else 0  # or else they wait for messages
            await self._work()
        return result

    async def _until_due(self) -> float:
        while not (left := await self._due_in()):
            await self._work()
        return left

    async def _due_in(self) -> float:
        """The seconds until a job can run, which are none if one is running."""
        counts = await self.store.counts()
        times = [at for s in IN_LANE for at in (await self.store.times(s, counts[s])).values()]
        if counts[JobState.RUNNING] or counts != await self.store.counts():
            return 0
        return max(0.0, min(times, default=inf) - self.store.now())

    async def _work(self) -> None:
        for job in await self.jobs(JobState.QUEUED, limit=1):
            self.worker.route_of(job)  # raises, as no other worker will come for it
        self.worker.wake()
        await anyio.sleep(_POLL)


@asynccontextmanager
async def open_test_queue(
    runtime: Runtime, agents: Mapping[str, AgentSource], **options: Any
) -> AsyncIterator[TestQueue]:
    """Open a `TestQueue` for these agents and workflows. `options` are its `Worker`'s."""
    with closing(MemoryStore()) as store:
        queue = TestQueue(store)
        queue.worker = Worker(runtime, queue, agents, **options)
        async with ungrouped(anyio.create_task_group()) as tasks:
            tasks.start_soon(queue.worker.run)
            try:
                yield queue
            finally:
                queue.worker.stop(0)
                queue.worker.wake()
