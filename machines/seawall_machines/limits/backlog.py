"""How much of a backlog may be open at a server that has not said what it can take.

Work in a server's queue cannot be reordered, so a person who comes later waits for all of it. The
window is therefore counted in tokens, starts small, and is earned. If so much work is answered at
`s` times the idle pace, the window is that work over `s`, times the slowdown that can be borne.

The idle pace is never seen, as even the first calls slow each other. It is where the line from the
present load through the lightest one meets no load at all.
"""

from collections import deque
from collections.abc import Callable
from math import inf, log, sqrt
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from ..audience import APART, Audience
from ..config import FOREGROUND
from ..failures.errors import Effect
from ..latency import CONGESTED, Latency
from ..outcome import ANSWERED, Ending, Outcome
from ..prompts.counting import Rule
from ..ticket import Claim, Ticket
from .limiter import Limiter, Line, turnover

_ANSWER = 256  # Tokens.


class BacklogTuning(Struct, frozen=True):
    first: float = 2048.0  # Tokens, of uncached prompts and their answers.
    fewest: int = 2  # So many calls may always be open.
    alone: float = 5.0  # At this slowdown a server that batches is at 80% of its best speed,
    beside: float = 2.0  # and at this one half, which holds while more urgent calls come too,
    lasts: float = 60.0  # and for this long after the last.
    urgent_share: float = 0.5  # A slowed server must answer those in this share of their time.
    usual_round: int = 8  # A round is half of the answers so far, up to this,
    largest_round: int = 32  # or half of the open calls, up to this.
    apart: float = 1.5  # Loads must differ by this much for their paces to be compared.
    doubt: float = 0.1  # Of the slowdown at the lightest load, in each round that is spent there.
    least_gain: float = 0.3  # A cut helped if speed rose by this power of the fall in load.
    silence: float = 30.0  # With no answer to go by, the window doubles this often.
    rejections: int = 3  # So many 429s are no accident,
    rejections_last: float = 300.0  # and suspend the window for this long.


class Round(NamedTuple):
    load: float  # The mean of the open work as each call began and ended.
    pace: float
    calls: float  # The load, in calls of the size of these.


def is_backlog(claim: Claim) -> bool:
    return claim.demand.priority < FOREGROUND.priority


class BacklogWindow(Limiter):
    """Its receipt is a call's own work, and all that was open with it."""

    def __init__(
        self,
        latency: Latency,
        states_limits: Callable[[], bool],
        tuning: BacklogTuning = BacklogTuning(),
    ) -> None:
        self.window = tuning.first
        self._states_limits = states_limits
        self._rejected_at = deque([-inf] * tuning.rejections, maxlen=tuning.rejections)
        self._latency, self._tuning = latency, tuning
        self._open, self._calls, self._answers = 0.0, 0, 0
        self._urgent_at = self._quiet_since = -inf
        self._seconds = 0.0  # Of the slowest answer of the last round.
        self._samples: list[tuple[float, ...]] = []  # Two loads, a size, seconds and work.
        self._lightest: Round | None = None
        self._idle = 1 / 3  # The idle pace over that round's. At first, as if three had queued.
        self._before_cut: Round | None = None
        self._strain = 0.0  # The most that an urgent call has used lately of its `urgent_share`.
        self._has_held = False
        self._is_full = False  # Whether more work has been seen to slow the server.

    def wait(self, claim: Claim, now: float) -> float:
        if self._calls < self._tuning.fewest or not is_backlog(claim) or self._rejects(now):
            return 0.0
        # To the nearest call, or a window of a few could never grow.
        wanted = (self._open + _size(claim) / 2) / self.window
        if wanted <= 1:
            return 0.0
        self._has_held = True
        period = max(self._tuning.silence, 2 * self._seconds)
        doubles_at = self._quiet_since + period * (int(log(wanted, 2)) + 1)
        # Until the server is seen to slow, this is only caution, which must cost no answer.
        spare_until = inf if self._is_full else claim.demand.spare_until(self._latency.typical)
        return min(doubles_at, spare_until) - now

    def _rejects(self, now: float) -> bool:
        """Whether it turns away what it cannot take, so that no queue can grow there."""
        return now - self._rejected_at[0] < self._tuning.rejections_last or self._states_limits()

    def audience(self, claim: Claim, now: float) -> Audience:
        return APART

    def take(self, ticket: Ticket, now: float) -> None:
        if not is_backlog(claim := ticket.claim):
            self._urgent_at = now
            return
        if not self._calls:
            self._open, self._quiet_since = 0.0, now
        self._calls += 1
        self._open += (size := _size(claim))
        ticket.receipts[self] = size, self._open

    def observe(self, outcome: Outcome, now: float) -> None:
        if outcome.error and outcome.error.failure.effect is Effect.SLOW_DOWN:
            self._rejected_at.append(now)
        if (receipt := outcome.ticket.receipts.get(self)) is None:
            if self._calls and outcome.ending in (ANSWERED, Ending.EXPIRED):
                used = outcome.seconds / outcome.ticket.demand.timeout
                self._strain = max(self._strain, used / self._tuning.urgent_share)
            return
        size, load = receipt
        self._calls -= 1
        self._open -= size
        if outcome.ending is not ANSWERED or outcome.seconds <= 0:
            return
        self._quiet_since, tuning = now, self._tuning
        done = max(1.0, outcome.usage.work)
        self._samples.append((load, self._open + size, size, outcome.seconds, done))
        self._answers += 1
        size = max(min(tuning.usual_round, self._answers / 2), self._calls / 2, tuning.fewest)
        if len(self._samples) >= min(size, tuning.largest_round):
            began, ended, sizes, seconds, work = zip(*self._samples, strict=True)
            self._samples, self._seconds = [], max(seconds)
            load = fmean(began + ended)
            current = Round(load, sum(seconds) / sum(work), load / fmean(sizes))
            self._adjust(current, max(began), now)

    def _adjust(self, current: Round, heaviest: float, now: float) -> None:
        tuning, before = self._tuning, self._before_cut
        if before and current.load * tuning.apart <= before.load:
            self._before_cut = None
            gain, fall = before.pace / current.pace, before.load / current.load
            if gain < fall**tuning.least_gain:
                # Less work was no faster, so this is simply how fast the server now is.
                self._lightest, self._idle, self.window = current, 1.0, before.load
                self._is_full = False
        has_company = now - self._urgent_at < tuning.lasts
        slowdown = current.pace / self._idle_pace(current, has_company)
        room = tuning.alone / slowdown
        if has_company:
            room = tuning.beside / slowdown
            if self._strain and slowdown > CONGESTED:
                room = min(room, 1 / self._strain)
        self._strain *= 1 - tuning.doubt
        if room >= 1:
            self.window = max(self.window, heaviest * room)
        elif self._has_held or self._is_full:  # A light user is not cut on a guess.
            self.window = min(self.window, sqrt(min(self.window, heaviest) * current.load * room))
            self._before_cut = self._before_cut or current

    def _idle_pace(self, current: Round, is_wary: bool) -> float:
        tuning, lightest = self._tuning, self._lightest or current
        if current.load >= tuning.apart * lightest.load:
            if current.pace < lightest.pace:
                lightest = lightest._replace(pace=sqrt(lightest.pace * current.pace))
            slope = max(0.0, current.pace - lightest.pace) / (current.load - lightest.load)
            self._is_full = current.pace > CONGESTED * lightest.pace
            # At worst, the calls of the lightest load took turns.
            idle = max(1 / lightest.calls, 1 - slope * lightest.load / lightest.pace)
            # One quick round proves too little to risk others' calls on.
            self._idle = min(idle, sqrt(idle * self._idle)) if is_wary else idle
        elif current.load * tuning.apart <= lightest.load:
            self._idle = min(1.0, self._idle * lightest.pace / current.pace)
            lightest = current
        else:  # The line cannot be seen from here, so its slope is doubted until it is tried again.
            self._idle += (1 - self._idle) * tuning.doubt
        self._lightest = lightest
        return self._idle * lightest.pace

    def backlog(self, claim: Claim, line: Line, now: float) -> float:
        """A window that is still being earned is no reason to go elsewhere."""
        if not (self._is_full and is_backlog(claim)) or self._rejects(now):
            return 0.0
        return turnover(max(self._tuning.fewest, self.window / _size(claim)), self._calls, line)


def _size(claim: Claim) -> float:
    """With no learned length of answer, as a window that was earned must keep its meaning."""
    answer = min(_ANSWER, claim.demand.output_limit or _ANSWER)
    return max(0.0, claim.counts[Rule.INPUT]) + answer
