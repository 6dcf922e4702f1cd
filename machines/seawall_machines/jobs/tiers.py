"""The cheapest way to answer a job in time.

A batch API and a flex tier cost half as much as an ordinary call, and promise no time that is of
use. So work stays with them only while ordinary calls could still finish all of it: a batch until
there is just time to cancel it and try flex, and flex until there is just time for one slow call.
"""

from enum import StrEnum, auto
from math import inf

from msgspec import Struct

from ..backoff import backoff

CANCELLING = 600.0  # OpenAI's longest time to cancel a batch
FLEX_CALL = 900.0  # what it says to allow for a flex call
EXPIRY = 86_400.0  # of a batch, at OpenAI and at Anthropic
LONGEST_WITHIN = 30 * 86_400.0

_LAST_CALL = 300.0  # for the last ordinary call and its retries
_MARGIN = 2.0  # on a time that was measured
_FIRM_MARGIN = 1.25  # on one that follows from a limit
_SLOWEST = 60.0  # seconds a row, at a provider whose pace has not been seen
_LATE = 3600.0  # Work that ordinary calls would finish this soon gets them, even if it is late.
_WORTH_A_BATCH = 1 / 8  # of the time allowed; with less, a batch would only be cancelled
_WINDOW = 300.0  # A shorter one would take a rate limit's burst for a pace.
_ONE_IN_MANY = 8  # refusals in a row, which a flex tier that is merely busy may give


class Tier(StrEnum):
    BATCH = auto()
    FLEX = auto()
    STANDARD = auto()


class Backlog(Struct, frozen=True):
    """The rows that must be answered by one deadline, and what ordinary calls would need."""

    rows: int
    least: float = 0.0  # seconds, by the limits on requests and tokens
    most: float = 0.0  # the same, if answers that have not been seen are as long as they may be
    pace: float = 0.0  # the most rows a second that have been answered; 0 if not known
    has_left: bool = False  # some of it has had to leave a batch


class Timing(Struct, frozen=True):
    """Where some work stands against its deadline."""

    left: float  # seconds
    within: float  # that it had at first
    backlog: Backlog
    has_flex: bool

    @property
    def spare(self) -> float:
        """The time until ordinary calls must begin. A guess never takes all of `within`."""
        backlog, within = self.backlog, self.within
        unseen = max(
            min(within / 2, backlog.rows * _SLOWEST),
            min(within * 3 / 4, _FIRM_MARGIN * backlog.most),
        )
        seen = _MARGIN * backlog.rows / backlog.pace if backlog.pace else inf
        return self.left - _LAST_CALL - max(_FIRM_MARGIN * backlog.least, min(unseen, seen))

    @property
    def batch_time(self) -> float:
        """The time until a batch must be cancelled. It stays if it is the only hope."""
        has_hope = not self.backlog.has_left and self.within - self.left < max(self.within, EXPIRY)
        if has_hope and self.backlog.least > max(self.left, _LATE):
            return inf
        return self.spare - CANCELLING - 2 * FLEX_CALL * self.has_flex

    def tier(self, has_batch: bool) -> Tier:
        if has_batch and self.batch_time >= self.within * _WORTH_A_BATCH:
            return Tier.BATCH
        return Tier.FLEX if self.has_flex and self.spare >= FLEX_CALL else Tier.STANDARD


class Pace:
    """The most rows a second that a model has answered outside a batch."""

    def __init__(self) -> None:
        self.best = 0.0
        self._since, self._rows = inf, 0

    def answered(self, began: float, now: float) -> None:
        self._since, self._rows = min(self._since, began), self._rows + 1
        if (seconds := now - self._since) >= _WINDOW:
            self.best = max(self.best, self._rows / seconds)
            self._since, self._rows = now, 0


class Availability:
    """Whether an endpoint's cheaper tier is worth asking now."""

    def __init__(self, tolerated: int = 0) -> None:
        self.paused_until = self.absent_until = -inf
        self._failures, self._tolerated = 0, tolerated

    def worked(self) -> None:
        self._failures, self.paused_until = 0, -inf

    def failed(self, now: float) -> None:
        if now >= self.paused_until:  # or else it was sent before the pause
            self._failures += 1
            if self._failures > self._tolerated:
                self.paused_until = now + backoff(self._failures - self._tolerated, 1.0, 300.0)

    def is_missing(self, now: float) -> None:
        self.absent_until = now + 3600.0


def flex_availability() -> Availability:
    return Availability(_ONE_IN_MANY)
