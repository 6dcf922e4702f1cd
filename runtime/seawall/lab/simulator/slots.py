"""A server that queues and batches, such as vLLM or llama.cpp.

Running jobs all progress at one speed, so one number, `_progress`, measures the work done on each,
and all that is to happen is a mark on that scale. The server has no task of its own: it catches up
whenever it is touched, and one waiting caller holds the timer for the next mark. Reading a new
job's prompt may stall them all.
"""

from collections import OrderedDict
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf

import anyio

from .behaviour import Behaviour

_SCALES_EVERY = 30.0  # seconds, to notice a queue and to start more servers


class Job:
    def __init__(self, work: float, prefill: float) -> None:
        self.work = work
        self.prefill = prefill
        self.began = inf  # the server's progress when the job got its slot
        self.read_at = inf  # when the server will have read its prompt
        self.awaited = work  # how far into the job its caller wants to be woken


class Slots:
    def __init__(self, behaviour_at: Callable[[float], Behaviour]) -> None:
        self._behaviour_at = behaviour_at
        self._queue: OrderedDict[Job, None] = OrderedDict()
        self._running: set[Job] = set()
        self._waiting: OrderedDict[Job, anyio.CancelScope] = OrderedDict()
        self._marks: list[tuple[float, int, Job]] = []
        self._order = count()
        self._time = self._progress = 0.0
        self._slowdown = 1.0
        self._stalled_until = -inf
        self._added, self._scales_at = 0, inf

    def submit(self, work: float, prefill: float) -> Job:
        self._catch_up()
        job = Job(work, prefill)
        self._queue[job] = None
        self._fill()
        return job

    async def reach(self, job: Job, work: float) -> None:
        """Wait until that much of the job is done."""
        job.awaited = work
        if job.began < inf:
            self._mark(job, work)
        while job.began + work > self._progress:
            with anyio.CancelScope() as self._waiting[job]:
                try:
                    self._catch_up()
                    await anyio.sleep_forever()
                finally:
                    del self._waiting[job]
                    self._catch_up()

    def abandon(self, job: Job) -> float:
        """Gives how much of the job was done."""
        self._catch_up()
        self._queue.pop(job, None)
        self._running.discard(job)
        self._fill()
        self._catch_up()
        return max(self._progress - job.began, 0)

    def _mark(self, job: Job, work: float) -> None:
        heappush(self._marks, (job.began + work, next(self._order), job))

    def _fill(self) -> None:
        behaviour = self._behaviour_at(self._time)
        self._scale(behaviour)
        while self._queue and len(self._running) < (behaviour.slots or inf) + self._added:
            job, _ = self._queue.popitem(last=False)
            job.began = self._progress
            self._running.add(job)
            self._stalled_until = max(self._stalled_until, self._time) + job.prefill
            job.read_at = self._stalled_until
            for work in {job.awaited, job.work}:
                self._mark(job, work)
        self._slowdown = behaviour.slowdown(len(self._running))

    def _scale(self, behaviour: Behaviour) -> None:
        """As an autoscaler does: to the calls that it has now, and at most to twice its size."""
        if behaviour.slots and behaviour.most_slots and self._time >= self._scales_at:
            size, demand = behaviour.slots + self._added, len(self._running) + len(self._queue)
            self._added = max(size, min(demand, 2 * size, behaviour.most_slots)) - behaviour.slots
            self._scales_at = inf
        self._scales_at = min(self._scales_at, self._time + _SCALES_EVERY)

    def _next_mark(self) -> float:
        if not self._marks:
            return inf
        if (left := self._marks[0][0] - self._progress) <= 0:
            return self._time
        return max(self._time, self._stalled_until) + left * self._slowdown

    def _catch_up(self) -> None:
        now = anyio.current_time()
        while (due := self._next_mark()) <= now:
            mark, _, job = heappop(self._marks)
            self._time, self._progress = due, max(mark, self._progress)
            if job in self._waiting and job.began + job.awaited <= self._progress:
                self._waiting[job].cancel()
            if job.began + job.work <= self._progress:
                self._running.discard(job)
                self._fill()
        if self._running:
            self._progress += max(now - max(self._time, self._stalled_until), 0) / self._slowdown
        self._time = now
        if self._waiting:
            next(iter(self._waiting.values())).deadline = self._next_mark()
