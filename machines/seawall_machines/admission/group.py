"""The gate of the endpoints that draw on one allowance. A lone endpoint is a group of one."""

from typing import Protocol

from ..changes import StateChanged
from ..config import Limits
from ..limits.declared import Declared
from ..limits.overload import OverloadState
from ..limits.throttle import Throttle
from ..tuning import Tuning
from .gate import Gate, Member


class Peer(Protocol):
    """An endpoint, as its group sees it."""

    name: str

    @property
    def in_flight(self) -> int: ...

    def changed(self, change: StateChanged, now: float) -> None: ...


class Group(Gate):
    def __init__(self, name: str, tuning: Tuning, now: float) -> None:
        super().__init__(tuning)
        self.name = name  # A lone endpoint's has none.
        self.declared = Declared(name, lambda: self.in_flight)
        self.members: list[Peer] = []
        self.throttle = Throttle(tuning, lambda: self.waiting, now)
        self.overload = self.throttle.overload
        self.relist()

    @property
    def in_flight(self) -> int:
        return sum(member.in_flight for member in self.members)

    def reconfigure(self, limits: Limits, is_in_fleet: bool) -> None:
        self.declared.change(limits, is_in_fleet)
        self.share = self.declared.share
        self.relist()

    def relist(self) -> None:
        self.limiters = self.throttle.limiters + self.declared.limiters

    def dispatch(self, now: float, changed: Member | None = None) -> None:
        overload = self.overload
        if overload.moves:
            self._announce(now)
        if now >= overload.changes_at:
            self.throttle.advance(now)
            self._announce(now)
        if self.queue.lanes:
            super().dispatch(now, changed)
            self.wake_at = min(self.wake_at, overload.narrows_at(now))
        else:
            self.wake_at = overload.changes_at

    def _announce(self, now: float) -> None:
        """Tell each member of a pause, or of its end."""
        overload = self.overload
        moves, overload.moves, new = overload.moves, [], overload.state
        for old, holds_others in moves:
            cause, wait, tenant = None, 0.0, None
            if new is OverloadState.PAUSED:
                hold = overload.others if holds_others else overload.failed
                tenant = hold.tenant if hold.all_until <= now else None
                cause, wait = (
                    overload.cause,
                    (hold.all_until if tenant is None else hold.until) - now,
                )
            for member in self.members:
                change = StateChanged(
                    member.name, "overload", old, new, cause, wait, holds_others, tenant
                )
                member.changed(change, now)
