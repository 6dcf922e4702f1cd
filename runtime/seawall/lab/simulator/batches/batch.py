"""One batch's progress. Nothing runs in the background: it is told how much time has passed."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from math import inf
from typing import Any, Literal

import msgspec
from msgspec import Struct

from seawall_machines.records import Usage

from ..behaviour import Batches
from ..steps import Fail

DAY = 86_400
_SLACK = 1e-9  # so that rounding does not hold back what is due at this very moment

State = Literal[
    "validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"
]


class Row(Struct, frozen=True, gc=False):
    custom_id: str
    body: msgspec.Raw  # a view of the upload, parsed when its turn comes


class Batch(ABC):
    def __init__(
        self, id: str, path: str, headers: dict[str, str], rows: list[Row], now: float, state: State
    ) -> None:
        self.id, self.path, self.headers = id, path, headers
        self.rows = rows  # that have not been taken up; the last goes next
        self.total = len(rows)
        self.succeeded = self.errored = 0
        self.usage = Usage()
        self.began = self._now = now
        self.created_at = time.time()
        self.entered: dict[State, float] = {}  # each state's start, as a Unix time
        self.is_closed = False  # it has ended, and its results can be read
        self._enter(state)

    @property
    def has_ended(self) -> bool:
        return self.state not in ("validating", "in_progress", "cancelling")

    def cancel(self) -> None:
        if self.state != "cancelling":
            self._enter("cancelling")

    def advance(self, until: float, settings: Batches) -> Iterator[tuple[float, Row]]:
        """Let time pass under those settings, and give each row that finishes, with its time."""
        expiry = self.began + DAY
        until = max(min(until, expiry), self._now)
        if self.state == "validating" and self._spend(settings.validation, until):
            self._enter("in_progress" if self.is_valid() else "failed")
        if self.state == "in_progress":
            start, before = self._now, self._share
            is_done = self._spend(settings.time, until)
            due = self.total if is_done else int(self._share * self.total + _SLACK)
            for number in range(self.total - len(self.rows) + 1, due + 1):
                wait = max(number / self.total - before, 0) * settings.time
                yield min(start + wait, until), self.rows.pop()
            if is_done:
                self._enter("completed")
        if self.state == "cancelling":
            if self._spend(settings.cancel_time, until) or until >= expiry:
                self._enter("cancelled")
        elif until >= expiry and not self.has_ended:
            self._enter("expired")

    def close_if_due(self) -> None:
        is_answered = self.succeeded + self.errored + len(self.rows) == self.total
        if self.has_ended and is_answered and not self.is_closed:
            self.publish()
            self.rows, self.is_closed = [], True

    def _enter(self, state: State) -> None:
        self.state = state
        self.entered[state] = time.time()
        self._share = 0.0  # of this state's time; a share, as that time may change on the way

    def _spend(self, whole: float, until: float) -> bool:
        """Stay in this state until its end or until then, and say whether it is over."""
        left = inf if whole == inf else (1 - self._share) * whole
        if self._now + left <= until + _SLACK:
            self._now = min(self._now + left, until)
            return True
        self._share += (until - self._now) / whole
        self._now = until
        return False

    def is_valid(self) -> bool:
        return True

    def refusal_of(self, body: dict[str, Any]) -> Fail | None:
        """What is wrong with a row, beyond what would be wrong with an ordinary request."""
        return None

    @abstractmethod
    def write(self, row: Row, status: int, body: bytes) -> None:
        """Keep a row's response, whose body is one line of JSON."""

    @abstractmethod
    def publish(self) -> None:
        """Make the results readable, with a line for each row that never ran."""
