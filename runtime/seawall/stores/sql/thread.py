"""One thread that a store keeps for its own work, so that busy tools cannot starve it.

A trip through anyio's pool takes five passes of the loop, which was a quarter of a step's time.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import anyio.lowlevel

from ...loop import running_loop

T = TypeVar("T")


class _Task(Generic[T]):
    result: T
    error: BaseException | None = None
    is_wanted = True

    def __init__(self, work: Callable[[], T]) -> None:
        self.work, self.loop = work, running_loop()
        self.done = self.loop.new_wakeup()


class StoreThread:
    """It starts with its first work, and ends with `stop` or when nothing refers to it."""

    def __init__(self) -> None:
        self.is_waited_for = False  # by a caller who is cancelled once the work is on its way
        self._queue: SimpleQueue[_Task[Any] | None] | None = None

    async def run(self, work: Callable[[], T]) -> T:
        """If the caller leaves, work that has begun goes on, and other work never begins."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._queue is None:
            self._queue = queue = SimpleQueue[_Task[Any] | None]()
            threading.Thread(target=_serve, args=[queue], name="seawall store", daemon=True).start()
            weakref.finalize(self, queue.put, None)
        task = _Task(work)
        with task.loop.new_scope() as scope:
            scope.shield = self.is_waited_for
            self._queue.put(task)
            try:
                await task.done.wait()
            finally:
                task.is_wanted = False
        if task.error:
            raise task.error
        return task.result

    def stop(self) -> None:
        """After the work that it has been given."""
        if self._queue:
            self._queue.put(None)
        self._queue = None


def _serve(queue: SimpleQueue[_Task[Any] | None]) -> None:
    for task in iter(queue.get, None):
        if task.is_wanted:
            try:
                task.result = task.work()
            except BaseException as error:
                task.error = error
            with suppress(RuntimeError):  # the loop has ended
                task.loop.call_soon(task.done.set)
        del task  # it may be large
