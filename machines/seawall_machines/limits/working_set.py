"""Keeping a backlog's tasks to as many as a server's cache can hold.

With more than that, each pushes out the prompt of the next to return, and all are read afresh on
every turn. A task has its place while a call of it is open, and for a short while after. The rest
wait for room, which is learned from the prompts that came back promptly and were not in the cache.
"""

from collections import OrderedDict, deque
from math import inf

from msgspec import Struct

from ..audience import APART, Audience
from ..latency import Latency
from ..outcome import ANSWERED, Outcome
from ..prompts.index import SHORTEST
from ..ticket import Claim, Ticket
from .backlog import is_backlog
from .limiter import Limiter


class WorkingSetTuning(Struct, frozen=True):
    pauses: int = 64  # A place is kept for an answer's time beyond nine in ten of so many pauses,
    longest_pause: float = 10.0  # but not for one of more answers than this, or the server idles.
    remembered: int = 4096  # The turns whose ends are kept, to time those pauses.
    hit: float = 0.75  # Reading less than this share of the last turn's prompt is a miss.
    least_round: int = 4  # A round is half of the tasks, or at least this many turns or misses.
    spare: float = 0.9  # A task is let in only up to this share, as those inside grow.
    growth: float = 1.1  # Of the room in each round, until it nears what was too much,
    probe: float = 1.005  # and from there.
    turnover: float = 30.0  # One is let in this often whatever the room, so that none starves.
    lasts: float = 100.0  # The room is forgotten if no task returns for this many answers' time.


class Place(Struct, gc=False):
    size: float  # Its prompt's tokens, as guessed.
    sent: float  # All that had been sent, with it.
    counted: int = 0  # Its prompt's tokens, by the server.
    ended_at: float = inf
    until: float = inf


class WorkingSet(Limiter):
    """Its receipt is a call's place, and that of its task's last turn."""

    def __init__(self, latency: Latency, tuning: WorkingSetTuning = WorkingSetTuning()) -> None:
        self.room = inf
        self._latency, self._tuning = latency, tuning
        self._used = self._sent = self._cut_at = 0.0
        self._open = 0
        self._paused: OrderedDict[int, Place] = OrderedDict()  # By the key of the whole prompt.
        self._ended: OrderedDict[int, Place] = OrderedDict()  # Those, and the ones that lapsed.
        self._pauses: deque[float] = deque(maxlen=tuning.pauses)
        self._entered_at = self._returned_at = -inf
        self._too_much = inf
        self._has_hit = self._has_held = False
        self._hits: list[float] = []  # Of this round: what was sent since each one's last turn.
        self._misses: list[float] = []

    def wait(self, claim: Claim, now: float) -> float:
        if self.room == inf or not self._open or not _has_place(claim):
            return 0.0
        self._lapse(now)
        tuning, key = self._tuning, self._last_turn(claim)
        own = self._paused.get(key) if key else None
        wanted = self._used + claim.demand.prompt_tokens
        if wanted - own.size <= self.room if own else wanted <= tuning.spare * self.room:
            return 0.0
        if key:  # It gives up its place at once, or the others would lose theirs too.
            self._leave(key)
        self._has_held = True
        lapses_at = next(iter(self._paused.values())).until if self._paused else inf
        return min(lapses_at, self._entered_at + tuning.turnover) - now

    def audience(self, claim: Claim, now: float) -> Audience:
        return APART

    def _lapse(self, now: float) -> None:
        paused = self._paused
        while paused and next(iter(paused.values())).until <= now:
            self._used -= paused.popitem(last=False)[1].size

    def _last_turn(self, claim: Claim) -> int | None:
        keys = (each.key for each in reversed(claim.payload.outline.prefixes))
        return next((key for key in keys if key in self._ended), None)

    def _leave(self, key: int) -> Place:
        if place := self._paused.pop(key, None):
            self._used -= place.size
        return self._ended.pop(key)

    def take(self, ticket: Ticket, now: float) -> None:
        if not _has_place(claim := ticket.claim):
            return
        self._lapse(now)
        key, size, began = self._last_turn(claim), claim.demand.prompt_tokens, claim.demand.began
        was_inside, last = key in self._paused, self._leave(key) if key else None
        self._open += 1
        self._sent += size
        self._used += size
        if not was_inside or self._used > self.room:
            self._entered_at = now
        if now - self._returned_at > self._tuning.lasts * self._latency.typical:
            self.room = inf
        if last:
            self._returned_at = now
            pause = max(0.0, began - last.ended_at)
            is_short = pause < self._tuning.longest_pause * self._latency.typical
            self._pauses.append(pause if is_short else 0.0)
        # One that came back in time is evidence, even if it then waited for another limit.
        evidence = last if last and began < last.until else None
        ticket.receipts[self] = Place(size, self._sent), evidence

    def observe(self, outcome: Outcome, now: float) -> None:
        if (receipt := outcome.ticket.receipts.get(self)) is None:
            return
        (place, last), usage, tuning = receipt, outcome.usage, self._tuning
        key = outcome.ticket.payload.outline.prefixes[-1].key
        self._open -= 1
        if outcome.ending is not ANSWERED or usage.estimated or key in self._ended:
            self._used -= place.size
            return
        pauses = sorted(self._pauses) or [0.0]
        place.counted, place.ended_at = usage.input_tokens, now
        place.until = now + pauses[len(pauses) * 9 // 10] + self._latency.typical
        self._paused[key] = self._ended[key] = place
        if len(self._ended) > tuning.remembered:
            self._leave(next(iter(self._ended)))
        if last and last.sent > self._cut_at:
            is_hit = usage.cached_tokens >= tuning.hit * last.counted
            (self._hits if is_hit else self._misses).append(place.sent - last.sent)
            tasks = self._open + len(self._paused)
            is_over = len(self._hits) + len(self._misses) >= max(tuning.least_round, tasks / 2)
            if is_over or len(self._misses) >= tuning.least_round:
                self._adjust(tasks)

    def _adjust(self, tasks: int) -> None:
        tuning, hits, misses = self._tuning, self._hits, self._misses
        # A full cache loses what was used longest ago. Other misses are no matter of room.
        kept = tuning.spare * max(hits, default=0.0)
        share = sum(each > kept for each in misses) / (len(hits) + len(misses))
        self._has_hit |= bool(hits)
        if share and self._has_hit:
            self._too_much, self._cut_at = self._used, self._sent
            room = min(self.room, self._used)
            # What was sent while a prompt was lost is more than there is room for.
            lost = min(each for each in misses if each > kept)
            self.room = max(room / 2, min(room * (1 - share / 2), lost))
            if not hits and tasks <= tuning.least_round // 2:  # Then it is not for want of room.
                self.room, self._has_hit = inf, False
        elif self._has_held:
            is_near = self.room * tuning.growth > tuning.spare * self._too_much
            self.room *= tuning.probe if is_near else tuning.growth
        self._hits, self._misses, self._has_held = [], [], False


def _has_place(claim: Claim) -> bool:
    is_long = claim.demand.prompt_tokens >= SHORTEST
    return is_long and is_backlog(claim) and bool(claim.payload.outline.prefixes)
