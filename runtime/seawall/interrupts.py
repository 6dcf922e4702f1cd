"""Running on trio so that Ctrl-C ends a program cleanly."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from trio.abc import Clock

T = TypeVar("T")


def run_on_trio(main: Callable[[], Awaitable[T]], clock: "Clock | None" = None) -> T:
    """Ctrl-C is raised where `main` next waits, so `main` must not block for long.

    By default trio raises it anywhere but in its own code. Inside anyio's wrapper of a cancel
    scope, that leaves the scope open, and the program ends with a RuntimeError.
    """
    import trio

    return trio.run(main, clock=clock, restrict_keyboard_interrupt_to_checkpoints=True)
