"""The order in which a workflow's steps began and ended, which a replay follows.

A workflow gets outcomes one at a time, each in its numbered turn. So a race ends on every replay as
it first did, and no outcome comes before the steps that it was racing have begun.
"""

from collections import deque
from collections.abc import Iterable
from typing import Literal

Place = tuple[int, int]  # a turn, and then a count for what happened between that and the next
Kind = Literal["begin", "cancel", "outcome", "timer"]
Event = tuple[Kind, str]  # with the name of its step


class Timeline:
    def __init__(self, recorded: Iterable[tuple[Place, Event]]) -> None:
        places = sorted(recorded)
        self._due = deque(event for _, event in places)
        self._left = set(self._due)
        self._unplayed = set(self._due)  # those of earlier runs
        self._turn = 0  # the latest that the workflow has had
        self._turns = max((turn for (turn, _), _ in places), default=0)
        self._count = max((count for (_, count), _ in places), default=0)

    @property
    def is_replaying(self) -> bool:
        return bool(self._unplayed)

    @property
    def next(self) -> Event | None:
        return self._due[0] if self._due else None

    def due_to_begin(self) -> set[str]:
        """The steps that the first run had begun before it got any further outcome."""
        names = set()
        for kind, name in filter(self._left.__contains__, self._due):
            if kind != "begin":
                break
            names.add(name)
        return names

    def now(self) -> Place:
        self._count += 1
        return self._turn, self._count

    def queue(self, name: str) -> Place:
        """Give a new outcome the last turn."""
        self._due.append(("outcome", name))
        self._left.add(("outcome", name))
        self._turns += 1
        return self._turns, 0

    def passed(self, event: Event, place: Place | None = None) -> None:
        """It has happened, or never will. `place` is that of an outcome that the workflow got."""
        self._left.discard(event)
        if event in self._unplayed:
            self._unplayed.remove(event)
            if not self._unplayed:  # a turn may have been taken back, and what is new comes last
                self._turn = self._turns
        self._turn = max(self._turn, place[0]) if place else self._turn
        while self._due and self._due[0] not in self._left:
            self._due.popleft()
