"""How a store answers the members of a fleet: whose news stands, and who gets permits.

Redis must decide in a script, so `stores/redis/fleet.lua` repeats this. A test holds them equal.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import floor, inf

from msgspec import Struct
from msgspec.structs import replace

from .reports import Answer, Ask, News, Report
from .share import Grant

ALIVE = 10.0  # the slots of a member that is silent for longer are free
AWAY = 3.0  # if all are silent for longer, it was the store that was away
ROLL_CALL = 1.0
KEEPS_TURN = 0.5
WINDOW = 61  # whole seconds, so that any minute is covered
HEARTBEAT = 1.0  # how old a member's entry may be when it has nothing new to say
_TURN_HEARTBEAT = 0.1
_SEATS_LAST = 6 * ALIVE  # and are written again when half of that is left
_HEAD_START = 20  # points of priority for each second
_LEAST_WAIT = 0.5


class Seat(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One member's part in one party."""

    open: int
    turn: float | None = None  # its place in the line for permits
    left: float | None = None  # when it was last reported, if it no longer is


class Heartbeat(Struct, frozen=True, tag=True):
    """One for each member, so that being alive is one small write however many seats it has."""

    at: float

    @property
    def expires(self) -> float:
        return self.at + 2 * ALIVE


class Seats(Struct, frozen=True, tag=True):
    """A member's seats whose keys end alike. One entry would be slow to write, and many to read."""

    expires: float
    member: str  # the name of its heartbeat
    seats: dict[str, Seat]


class Notice(Struct, frozen=True, tag=True):
    """News that stands, or with none, a roll-call."""

    expires: float
    news: News | None = None


class Usage(Struct, frozen=True, tag=True):
    """A party's requests, and then its tokens of each kind, by the second."""

    expires: float
    units: list[dict[int, float]]


Entry = Heartbeat | Seats | Notice | Usage
USAGE = "usage:"  # begins the names of the entries that are large, and seldom needed


def usage_needed(reports: Iterable[Report]) -> list[str]:
    """The only `Usage` entries that an exchange of those reports looks at."""
    asks = ((report.key, report.ask) for report in reports)
    return [USAGE + key for key, ask in asks if ask and (ask.count or ask.corrections)]


def exchange(
    entries: Mapping[str, Entry],
    member: str,
    reports: Sequence[Report],
    now: float,
    heartbeat: float = HEARTBEAT,
) -> tuple[list[Answer], dict[str, Entry]]:
    """An answer to each report, and the entries to save. Any that has expired may be dropped."""
    ledger = _Ledger(entries, f"member:{member}", now)
    answers = [ledger.answer(report) for report in reports]
    ledger.note_member(heartbeat)
    return answers, ledger.changed


class _Member(Struct):
    at: float
    seats: dict[str, Seat] = {}


class _Ledger:
    def __init__(self, entries: Mapping[str, Entry], me: str, now: float) -> None:
        self.changed: dict[str, Entry] = {}
        self._entries, self._me, self._now, self._second = entries, me, now, floor(now)
        members = {name: _Member(it.at) for name, it in entries.items() if type(it) is Heartbeat}
        for entry in entries.values():
            if type(entry) is Seats and entry.member in members:
                members[entry.member].seats |= entry.seats
        self._before = members.pop(me, _Member(-inf))
        self._others = list(members.values())
        self._seats: dict[str, Seat] = {}
        self._granted: dict[str, int] = {}

    def answer(self, report: Report) -> Answer:
        pause = self._news(f"pause:{report.key}", report.pause)
        open = self._news(f"open:{report.key}", report.open)
        if report.ask is None:
            return Answer(pause, open)
        return Answer(pause, open, *self._permits(report.key, report.ask))

    def note_member(self, heartbeat: float) -> None:
        before, seats = self._before, self._seats
        if any(seat.turn is not None for seat in seats.values()):
            heartbeat = min(heartbeat, _TURN_HEARTBEAT)
        for key in before.seats.keys() - seats.keys():
            for at, seat in self._seated([before], key):
                seats[key] = replace(seat, left=at)
        if seats == before.seats and (not seats or abs(self._now - before.at) < heartbeat):
            return
        self.changed[self._me] = Heartbeat(self._now)
        wanted: dict[str, dict[str, Seat]] = {
            name: {}
            for name, entry in self._entries.items()
            if type(entry) is Seats and entry.member == self._me and entry.seats
        }
        for key, seat in seats.items():
            wanted.setdefault(f"{self._me}:{key[-1]}", {})[key] = seat
        for name, some in wanted.items():
            old, soon = self._get(name), self._now + _SEATS_LAST / 2
            if type(old) is not Seats or old.seats != some or old.expires < soon:
                self.changed[name] = Seats(self._now + _SEATS_LAST, self._me, some)

    def _get(self, name: str) -> Entry | None:
        entry = self.changed.get(name) or self._entries.get(name)
        return entry if entry and entry.expires > self._now else None

    def _news(self, name: str, told: News | None) -> News | None:
        """Of two, that which holds more calls stands, and then the longer."""
        entry, known = self._get(name), None
        if isinstance(entry, Notice) and entry.news:
            known = replace(entry.news, wait=entry.expires - self._now)
        if told and (not told.wait or not known or _weight(told) > _weight(known)):
            self.changed[name] = Notice(self._now + told.wait, told)
            return told if told.wait else None
        return known

    def _seated(self, members: Iterable[_Member], key: str) -> list[tuple[float, Seat]]:
        """The live seats in that party, and when each was last heard of."""
        return [
            (at, seat)
            for member in members
            if (seat := member.seats.get(key))
            and abs(self._now - (at := member.at if seat.left is None else seat.left)) <= ALIVE
        ]

    def _permits(self, key: str, ask: Ask) -> tuple[Grant, int]:
        now, count = self._now, ask.count
        if ask.group is not None:  # or two members could each hold one of a call's two permits
            count = min(count, self._granted.get(ask.group, 0))
        for second, *amounts in ask.corrections:
            self._spend(key, ask, int(second), amounts)
        mine, others = self._seated([self._before], key), self._seated(self._others, key)
        # A store that was away, or came back empty, must hear of all open calls before it grants.
        if ask.is_member and (not mine or max(at for at, _ in mine + others) < now - AWAY):
            self.changed[f"roll-call:{key}"] = Notice(now + ROLL_CALL)
        turn, granted, wait = mine[0][1].turn if mine and count else None, 0, 0.0
        if count and not self._is_calling_roll(key):
            # Members take turns, and priority is a head start, so that none starves.
            turn = now - ask.priority / _HEAD_START if turn is None else turn
            is_first = not any(
                seat.turn is not None and seat.turn < turn and at > now - KEEPS_TURN
                for at, seat in others
            )
            fit, until_free = self._room(key, ask)
            slots = (ask.max_concurrency or inf) - ask.open - sum(seat.open for _, seat in others)
            if is_first or ask.group is not None:  # its group has had the turn
                granted = int(max(0, min(count, slots, fit)))
            if granted:
                turn = None
                self._spend(key, ask, self._second, [granted * each for each in (1, *ask.tokens)])
            else:
                wait = max(until_free, _LEAST_WAIT)
        self._seats[key], self._granted[key] = Seat(ask.open + granted, turn), granted
        return Grant(granted, self._second, wait), 1 + len(others)

    def _is_calling_roll(self, key: str) -> bool:
        entry = self._get(f"roll-call:{key}")
        return bool(entry and entry.expires <= self._now + ROLL_CALL)  # a clock may be set back

    def _used(self, key: str, ask: Ask) -> list[dict[int, float]]:
        """A copy of what is in the window."""
        entry = self._get(USAGE + key)
        units = entry.units if isinstance(entry, Usage) else [{}] * (1 + len(ask.token_limits))
        return [
            {at: amount for at, amount in unit.items() if abs(self._second - at) <= WINDOW}
            for unit in units
        ]

    def _room(self, key: str, ask: Ask) -> tuple[float, float]:
        """How many calls fit in the last minute, and if none do, when the oldest expire."""
        fit, wait = inf, 0.0
        limits, costs = (ask.requests_per_minute, *ask.token_limits), (1, *ask.tokens)
        for used, limit, cost in zip(self._used(key, ask), limits, costs, strict=True):
            if limit is not None:
                calls = floor((limit - sum(used.values())) / max(min(cost, limit), 1))
                fit = min(fit, calls)
                if calls < 1:
                    wait = max(wait, min([self._second, *used]) + WINDOW + 1 - self._now)
        return fit, wait

    def _spend(self, key: str, ask: Ask, second: int, amounts: Sequence[float]) -> None:
        # Requests are counted even with no limit, which a reload or another member may have.
        is_counted = (True, *(limit is not None for limit in ask.token_limits))
        added = [(place, each) for place, each in enumerate(amounts) if each and is_counted[place]]
        if added and second >= self._second - WINDOW:
            units = self._used(key, ask)
            for place, amount in added:
                units[place][second] = units[place].get(second, 0) + amount
            self.changed[USAGE + key] = Usage(self._now + 2 * WINDOW, units)


def _weight(news: News) -> tuple[int, float]:
    """What holds everyone outranks one tenant's news, and that one request's."""
    return 0 if news.suspect is not None else 1 if news.tenant is not None else 2, news.wait
