"""Virtual time on either loop: whenever every task waits, the clock jumps to the next timer."""

import asyncio
import gc
import selectors
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any, TypeVar

import sniffio

from ...interrupts import run_on_trio

T = TypeVar("T")

EPOCH = 1_800_000_000  # the Unix time at which every virtual run starts
_YOUNG_OBJECTS = 20_000  # between collections, of which Python would make far too many


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("deadlock: every task is waiting and no timer is set")
        self.now += timeout
        return []  # nothing real can be waited for, as the clock would run on meanwhile


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self.clock = _JumpingSelector()
        super().__init__(self.clock)

    def time(self) -> float:
        return self.clock.now


def run_virtually(main: Callable[[], Coroutine[Any, Any, T]], loop: str, seed: int) -> T:
    with ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_YOUNG_OBJECTS)
        if loop == "asyncio":
            runner = stack.enter_context(asyncio.Runner(loop_factory=VirtualLoop))
            stack.enter_context(_virtual_date(runner.get_loop().time))
            # As trio does, which spares each of anyio's calls a search for the running loop.
            stack.callback(setattr, sniffio.thread_local, "name", sniffio.thread_local.name)
            sniffio.thread_local.name = "asyncio"
            return runner.run(main())
        import trio.testing

        clock = trio.testing.MockClock(autojump_threshold=0)
        stack.enter_context(_seeded_scheduler(seed))
        stack.enter_context(_virtual_date(clock.current_time))
        return run_on_trio(main, clock)


@contextmanager
def _seeded_scheduler(seed: int) -> Iterator[None]:
    """Trio shuffles its runnable tasks. These are the switches that its Hypothesis plugin uses."""
    from trio._core import _run

    before, state = _run._ALLOW_DETERMINISTIC_SCHEDULING, _run._r.getstate()
    vars(_run).update(_ALLOW_DETERMINISTIC_SCHEDULING=True)
    _run._r.seed(seed)
    try:
        yield
    finally:
        vars(_run).update(_ALLOW_DETERMINISTIC_SCHEDULING=before)
        _run._r.setstate(state)


@contextmanager
def _virtual_date(elapsed: Callable[[], float]) -> Iterator[None]:
    """Some headers give instants, so on this thread `time.time` must follow the virtual clock."""
    real, thread = time.time, get_ident()
    time.time = lambda: EPOCH + elapsed() if get_ident() == thread else real()
    try:
        yield
    finally:
        time.time = real
