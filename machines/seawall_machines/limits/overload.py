"""The pause that a provider asks for, and how long its rejections are remembered afterwards."""

from enum import StrEnum
from math import inf

from ..failures.errors import AgentError
from ..table import Moves, Table
from .hold import Hold


class OverloadState(StrEnum):
    NORMAL = "normal"  # Any rate limit starts a pause, if only of no length.
    PAUSED = "paused"  # Calls wait until the pause ends.
    PACED = "paced"  # Calls go at the learned rates, which are forgotten if it stays calm.


MOVES: Moves[OverloadState] = (
    ("pause", OverloadState.NORMAL, OverloadState.PAUSED),
    ("pause", OverloadState.PAUSED, OverloadState.PAUSED),
    ("pause", OverloadState.PACED, OverloadState.PAUSED),
    ("resume", OverloadState.PAUSED, OverloadState.PACED),
    ("relax", OverloadState.PACED, OverloadState.NORMAL),
)

LONGEST_WAIT = 900.0  # However long a provider asks for, try again this soon.
CALM = 300.0  # After this long with no pause, what rejections taught is out of date.


class Overload(Table[OverloadState]):
    def __init__(self) -> None:
        super().__init__(MOVES, OverloadState.NORMAL)
        self.consecutive = 0  # The overload failures since the last answer.
        self.cause: AgentError | None = None
        self.paused_until = -inf  # For anyone at all.
        self.failed = Hold()  # For requests that have failed themselves,
        self.others = Hold()  # and for the rest.
        self.changes_at = inf

    def pause(
        self, seconds: float, cause: AgentError, holds_others: bool, tenant: str | None, now: float
    ) -> bool:
        """Take in a wait that a tenant was asked for. Says if it outlasts the pause in force."""
        until = now + min(seconds, LONGEST_WAIT)
        is_longer = self.failed.extend(tenant, until)
        if not (self.others.extend(tenant, until) if holds_others else is_longer):
            return False
        self.fire("pause")
        self.cause = cause
        self.paused_until = self.changes_at = self.failed.until
        return True

    def advance(self, now: float) -> None:
        """Make the move that is due at `changes_at`."""
        if self.state is OverloadState.PAUSED:
            self.fire("resume")
            self.changes_at = now + CALM
        else:
            self.fire("relax")
            self.changes_at = inf
