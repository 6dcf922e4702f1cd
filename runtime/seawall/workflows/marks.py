"""Which of the timers that a replay has set is the one that a recorded mark stands for."""

from collections.abc import Collection, Iterable
from typing import Protocol, TypeVar

from .records import TimerMark

_BLUR = 0.002  # seconds, between setting a timer and its being seen
_STALL = 0.1  # the same on a busy machine


class Marked(Protocol):
    mark: TimerMark


T = TypeVar("T", bound=Marked)


def by_length(mark: TimerMark, timers: Iterable[T], fired: Collection[object]) -> T | None:
    """Of those after its step, the oldest first. `fired` has the places of all recorded firings."""
    has_own, alike = False, []
    for timer in timers:
        gap, is_near = _gap(timer, mark), timer.mark.task.startswith(mark.task)
        if timer.mark.place == mark.place:
            if gap <= _STALL:
                return timer
            has_own = True  # so its length is random, or a deploy has put this one round it
        elif gap <= (_STALL if has_own and is_near else _BLUR):
            alike.append((timer, not is_near and timer.mark.place in fired))
    free = (timer for timer, has_a_record in alike if not (has_own and has_a_record))
    return nearest(mark, free)


def by_place(mark: TimerMark, timers: list[T]) -> T | None:
    """Of those after its step. In a pool of tasks, another may have taken that step this time."""
    if len(timers) == 1 and timers[0].mark.number == mark.number:
        return timers[0]
    return next((timer for timer in timers if timer.mark.place == mark.place), None)


def nearest(mark: TimerMark, timers: Iterable[T]) -> T | None:
    return min(timers, key=lambda timer: _gap(timer, mark), default=None)


def moved(mark: TimerMark, timers: Iterable[T]) -> T | None:
    """The only one of that length, which a deploy may have put after another step."""
    alike = [timer for timer in timers if _gap(timer, mark) <= _BLUR]
    return alike[0] if len(alike) == 1 else None


def _gap(timer: Marked, mark: TimerMark) -> float:
    return abs(timer.mark.seconds - mark.seconds)
