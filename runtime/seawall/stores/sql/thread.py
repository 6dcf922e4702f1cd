"""One thread that a store keeps for its own work, so that busy tools cannot starve it.

A trip through anyio's pool takes five passes of the loop, which was a quarter of a step's time.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio.lowlevel

from ...loop import Loop, Wakeup, running_loop

T = TypeVar("T")

_Queue = SimpleQueue[tuple[Callable[[], Any], Future[Any], Loop, Wakeup] | None]


class StoreThread:
    """It starts with its first work, and ends with `stop` or when nothing refers to it."""

    def __init__(self) -> None:
        self._queue: _Queue | None = None

    async def run(self, work: Callable[[], T]) -> T:
        """If the caller is cancelled, work that has begun goes on, and other work never begins."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._queue is None:
            self._queue = queue = _Queue()
            threading.Thread(target=_serve, args=[queue], name="seawall store", daemon=True).start()
            weakref.finalize(self, queue.put, None)
        future, loop = Future[T](), running_loop()
        self._queue.put((work, future, loop, done := loop.new_wakeup()))
        try:
            await done.wait()
        finally:
            future.cancel()
        return future.result()

    def stop(self) -> None:
        """After the work that it has been given."""
        if self._queue:
            self._queue.put(None)
        self._queue = None


def _serve(queue: _Queue) -> None:
    for work, future, loop, done in iter(queue.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon(done.set)
        del work, future  # either may be large
