"""The circuit breaker.

Failures come back faster than answers, so counting them as they arrive would trip a healthy
endpoint in any burst. Each call therefore takes a `Mark` as it begins, and failures are counted in
that order.
"""

from bisect import bisect_left, bisect_right
from enum import StrEnum
from itertools import takewhile
from math import inf

from msgspec import Struct

from ..backoff import backoff
from ..table import Moves, Table


class CircuitState(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half-open"


CLOSED = CircuitState.CLOSED  # every call asks, and Python 3.11 is slow to find it in its class

MOVES: Moves[CircuitState] = (
    ("trip", CircuitState.CLOSED, CircuitState.OPEN),
    ("probe", CircuitState.OPEN, CircuitState.HALF_OPEN),
    ("probe", CircuitState.HALF_OPEN, CircuitState.HALF_OPEN),  # a slow probe blocks no other
    ("trip", CircuitState.HALF_OPEN, CircuitState.OPEN),
    ("recover", CircuitState.HALF_OPEN, CircuitState.CLOSED),
    ("recover", CircuitState.OPEN, CircuitState.CLOSED),  # a slow probe succeeded after all
)


class Mark(Struct, frozen=True, gc=False):
    """A call's place in the order of beginning."""

    number: int
    is_probe: bool = False  # it began while the circuit was open


class Circuit(Table[CircuitState]):
    """Give each mark from `begin` to exactly one of `succeed`, `fail` and `abandon`."""

    def __init__(self, threshold: int = 5, first_wait: float = 1.0, max_wait: float = 60.0) -> None:
        super().__init__(MOVES, CircuitState.CLOSED)
        self.threshold = threshold
        self.probe_at = 0.0
        self.opened_at = inf
        self.least_wait = 0.0  # between probes, where an outage is not expected to be shorter
        self._tried_at = 0.0  # when a probe last began or failed
        self._first_wait = first_wait
        self._max_wait = max_wait
        self._begun = 0
        self._era = 0  # calls up to this number began before the last opening or closing
        self._probes = 0  # since it opened, not counting abandoned ones
        self._latest_probe = 0
        self._unproven: list[int] = []  # pending or failed calls that began after the last success
        self._failed: set[int] = set()

    @property
    def failures(self) -> int:
        """Failures that no later call's success has cleared."""
        return len(self._failed)

    def wait(self, now: float, gap: float = inf) -> float:
        """Seconds until a call may begin: after the backoff, or `gap` after the last probe."""
        if self.state is CLOSED:
            return 0.0
        return max(0.0, min(self.probe_at, self._tried_at + gap) - now)

    def begin(self, now: float) -> Mark:
        """Start a call, which `wait` has allowed."""
        self._begun += 1
        if self.state is not CLOSED:
            self.fire("probe")
            self._probes += 1
            self._latest_probe = self._begun
            self.probe_at, self._tried_at = now + self._pause(), now
            return Mark(self._begun, True)
        self._unproven.append(self._begun)
        return Mark(self._begun)

    def let_past(self) -> Mark:
        """Start a call that the open circuit is not about. Its answer closes the circuit too."""
        self._begun += 1
        return Mark(self._begun, True)

    def succeed(self, mark: Mark) -> None:
        if mark.number <= self._era:
            return
        if mark.is_probe:
            self.fire("recover")
            self._begin_era()
            self._failed.clear()
            return
        cleared = bisect_right(self._unproven, mark.number)
        if self._failed:
            self._failed.difference_update(self._unproven[:cleared])
        del self._unproven[:cleared]

    def fail(self, mark: Mark, now: float, open_for: float | None = None, run: int = 0) -> bool:
        """Count a failure, and say whether it opened the circuit. `open_for` opens it at once.

        A `run` is how many failures in a row to wait for, in place of the threshold.
        """
        if mark.number <= self._era:
            return False
        if mark.is_probe:
            if mark.number != self._latest_probe:
                return False
            self._failed.add(mark.number)
        else:
            needed = run or self.threshold
            if self._run_with(mark, needed) < needed and open_for is None:
                return False
        self.trip(now, open_for)
        return True

    def abandon(self, mark: Mark, now: float) -> None:
        """The call ended with no word on the endpoint's health."""
        if mark.number <= self._era:
            return
        if mark.is_probe:
            if mark.number == self._latest_probe and self.state is CircuitState.HALF_OPEN:
                self._probes -= 1
                self.probe_at = now
        elif (place := self._place(mark)) is not None:
            del self._unproven[place]

    def trip(self, now: float, open_for: float | None = None) -> None:
        if self.state is CLOSED:
            self._begin_era()
            self.opened_at = now
        if self.state is not CircuitState.OPEN:
            self.fire("trip")
        self._latest_probe, self._tried_at = 0, now
        self.probe_at = now + (self._pause() if open_for is None else open_for)

    def _pause(self) -> float:
        return max(self.least_wait, backoff(self._probes + 1, self._first_wait, self._max_wait))

    def _begin_era(self) -> None:
        self._era = self._begun
        self._probes = 0
        self._unproven.clear()

    def _place(self, mark: Mark) -> int | None:
        place = bisect_left(self._unproven, mark.number)
        return place if self._unproven[place : place + 1] == [mark.number] else None

    def _run_with(self, mark: Mark, most: int) -> int:
        """Record a failure, and give the length of the unbroken run that it is in."""
        place = self._place(mark)
        if place is None:
            return 0
        self._failed.add(mark.number)
        before = self._unproven[max(0, place - most) : place]
        after = self._unproven[place : place + most]
        failed = self._failed.__contains__
        return len([*takewhile(failed, reversed(before)), *takewhile(failed, after)])
