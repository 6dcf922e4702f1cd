"""The jobs that one provider's batch holds, as the store has them."""

from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from seawall_machines.jobs import job as life
from seawall_machines.jobs.job import FINISHED, Job, JobState, Move
from seawall_machines.jobs.submission import LONGEST_POLL, Phase

from ....stores.jobs import JobStore, first_group, write_of

STEP = "rows"  # of the batch's own job, which has their ids in the order that they were sent
PAGE = 1000


class Rows:
    def __init__(self, store: JobStore, batch: str, report: Callable[[Job], None]) -> None:
        self._store, self._batch, self._report = store, batch, report
        self._ids: list[str] | None = None

    async def ids(self) -> list[str]:
        if self._ids is None:
            stored = (await self._store.steps(self._batch))[STEP]
            self._ids = msgspec.json.decode(stored, type=list[str])
        return self._ids

    def holds(self, job: Job) -> bool:
        return job.batch == self._batch and job.state not in FINISHED

    async def first_held(self, likely: str) -> str:
        """One that still waits for the batch, if any does."""
        if any(map(self.holds, await self._store.get([likely]))):
            return likely
        async for page in self._store.pages(await self.ids()):
            for job in filter(self.holds, page):
                return job.id
        return ""

    async def move(self, jobs: Sequence[Job], decide: Callable[[Job], Move]) -> set[str]:
        """Take those that it still holds out of the batch, and say which they were."""
        moved = set[str]()
        while held := [life.leave_batch(job) for job in jobs if self.holds(job)]:
            moves = [_unless_unwanted(job, decide(job)) for job in held]
            refused = await refusals(self._store, moves)
            for job, move in zip(held, moves, strict=True):
                if job.id not in refused:
                    moved.add(job.id)
                    if move.job.state in FINISHED and not job.is_cancelled:
                        self._report(move.job)
            jobs = await self._store.get([*refused])  # they have been cancelled or retried
        return moved

    async def give_back(
        self, ids: Sequence[str] | None = None, decide: Callable[[Job], Move] = life.defer
    ) -> None:
        """By default, all that it still holds."""
        ids = await self.ids() if ids is None else ids
        for start in range(0, len(ids), PAGE):
            await self.move(await self._store.get(ids[start : start + PAGE]), decide)


def _unless_unwanted(job: Job, move: Move) -> Move:
    """A row that has left its input keeps an answer that is paid for, and is sent no more."""
    is_dropped = job.is_cancelled and move.job.state is not JobState.SUCCEEDED
    return life.cancel(job) if is_dropped else move


async def refusals(store: JobStore, moves: Iterable[Move]) -> set[str]:
    """Store the moves, and give the ids of the jobs that someone else had moved first."""
    refused, writes = set[str](), map(write_of, moves)
    while group := first_group(writes):
        refused.update((await store.exchange(group)).refused)
    return refused


async def rejoin(store: JobStore, job: Job) -> Move:
    """For a job that has come due though a batch had it, as one that is retried does."""
    for each in await store.get([job.batch]):
        batch = each.submission
        is_live = batch and batch.phase is not Phase.SETTLED and each.state not in FINISHED
        if batch and is_live and not batch.has_let_go:
            return life.join_batch(job, job.batch, LONGEST_POLL)
    return _unless_unwanted(job, life.defer(replace(job, batch="")))
