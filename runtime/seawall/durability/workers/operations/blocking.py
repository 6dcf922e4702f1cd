"""The queue for code that blocks.

A SQLite connection must not cross a fork: the child would believe that it holds its parent's locks,
and could lose its writes. So the store is closed before every fork, and opened again on first use.
Each trip to the loop is short, so a fork never waits for a job.
"""

import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self, TypeVar
from weakref import WeakSet

from seawall_machines.failures.errors import ClosedError, TimeoutError
from seawall_machines.jobs.job import JobResult

from ....hosts.forwarding import Blocking, forwarded
from ....hosts.thread import LoopThread
from ....stores import open_store
from ....stores.connections import for_blocking_caller
from ....stores.places import DEFAULT_STORE
from ..events.following import Follower, JobEvent, seconds
from ..queue import JobQueue, check_id, open_queue

T = TypeVar("T")


def open_queue_sync(store: str | os.PathLike[str] = DEFAULT_STORE) -> "BlockingQueue":
    """Open a queue for blocking code. Use it in a `with`, call `close`, or just exit."""
    return BlockingQueue(store)


class BlockingQueue(Blocking[JobQueue]):
    """A `JobQueue` for code that blocks, made by `open_queue_sync`.

    Each method is as its namesake on `JobQueue`. Any thread or forked process may call it.
    """

    def __init__(self, store: str | os.PathLike[str]) -> None:
        self._store = open_store(store).url
        self._loop: LoopThread[JobQueue] | None = None
        self._changed = threading.Condition(threading.Lock())
        self._calls = 0
        self._is_paused = self._is_closed = False
        with _forking:
            # Fail now if it is wrong, and keep nothing for a server that forks from C to inherit.
            LoopThread(open_queue(self._store)).close()
            _queues.add(self)

    submit = forwarded(JobQueue.submit)
    submit_many = forwarded(JobQueue.submit_many)
    get = forwarded(JobQueue.get)
    send = forwarded(JobQueue.send)
    approve = forwarded(JobQueue.approve)
    refuse = forwarded(JobQueue.refuse)
    steps = forwarded(JobQueue.steps)
    cancel = forwarded(JobQueue.cancel)
    retry = forwarded(JobQueue.retry)
    counts = forwarded(JobQueue.counts)
    jobs = forwarded(JobQueue.jobs)
    ids = forwarded(JobQueue.ids)
    prune = forwarded(JobQueue.prune)

    def result(self, id: str, *, timeout: float | None = None) -> JobResult:
        """Wait until the job finishes. After `timeout` seconds, raise `TimeoutError` instead."""
        deadline, pause = time.monotonic() + seconds(timeout), 0.005
        while (result := self._run(lambda queue: queue._result_so_far(id))) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"the job {id!r} has not finished after {timeout:g} s")
            time.sleep(min(left, pause := min(0.5, pause * 1.5)))
        return result

    def follow(
        self, id: str, *, after: int = 0, timeout: float | None = None
    ) -> Iterator[JobEvent]:
        """Its events after that position, until it finishes or is quiet for `timeout` seconds."""
        follower = Follower(check_id(id), after, timeout)
        while not follower.is_over:
            time.sleep(follower.pause)
            yield from self._run(lambda queue: follower.read(queue.store))

    def close(self) -> None:
        """Close the store, after other threads' writes. Those that wait get `ClosedError`."""
        with _forking:
            self._is_closed = True
            self._pause()
            self._resume()
            _queues.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        if (connection := given.get("connection")) is None:
            return given
        return given | {"connection": for_blocking_caller(connection)}

    def _run(self, function: Callable[[JobQueue], Awaitable[T]]) -> T:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_paused)
            if self._is_closed:
                raise ClosedError("the queue is closed")
            loop = self._loop = self._loop or LoopThread(open_queue(self._store))
            self._calls += 1
        try:
            return loop.run(lambda: function(loop.opened))
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def _pause(self) -> None:
        with self._changed:
            self._is_paused = True
            self._changed.wait_for(lambda: not self._calls)
            if self._loop:
                self._loop.close()
            self._loop = None

    def _resume(self) -> None:
        with self._changed:
            self._is_paused = False
            self._changed.notify_all()


_queues: WeakSet[BlockingQueue] = WeakSet()
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    for queue in _queues:
        queue._pause()


def _after_fork() -> None:
    for queue in _queues:
        queue._resume()
    _forking.release()


def _in_child() -> None:
    for queue in _queues:  # a thread that the child does not have may hold the old one
        queue._changed = threading.Condition(threading.Lock())
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
