"""How long a call should take at one endpoint. Whatever judges a time asks this model.

An answer takes its work times a pace. Its work comes from its uncached prompt and its output, and
the pace from the calls that are open beside it. Recent answers give the pace now, by which a
replica is chosen. Those that met the lightest load give the idle pace, and the ratio of the two
sets the limit on open calls.

A call's output is unknown while it is silent. So the longest wait for a first content is learned
from requests of the same kind. Hedges, hangs and stalls all measure silence against that.

After its first content, a stream's silence is measured against the pauses that others came out of.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from heapq import heappush, heapreplace
from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from .ticket import Ticket

_MEMORY = 16  # The typical time is a mean over about this many answers.
_QUICK = 0.25  # The weight of a new sample in the pace now, as a slow replica gives few.
LIGHTEST = 12  # The calls that give the idle pace, enough to even out their differences.
CONGESTED = 1.5  # A slowdown that is too large to be chance.

_WAITS, _KINDS = 256, 64  # The waits kept for each kind of request, and the most kinds.
_QUANTILE = 0.98  # Twice this is beyond all but a few in a thousand, even in a long tail.
_SETTLED = 50  # With this many waits, a little over the longest will do.
_PROMPT_SPEED = 2000.0  # Tokens a second that even a slow server reads.
_SHORTEST = 1.0  # No shorter silence means anything.
UNKNOWN_WAIT = 5.0  # With no answer yet to compare with.
MANY = 5  # This many silent calls in a row are a stall.

NOTICED = 10.0  # A stream's shorter pauses are not looked at, so twice this is always allowed.
_STREAMS = 256  # A pause is remembered for this many streams.
_OFTEN = 8, 32  # So many stalls in so few streams may be pauses that were never waited out.
_AGAIN = 3  # So may this many in one call.
_TRIAL = 8  # To find out, one stream at a time is given this many times as long.


class Sample(Struct, frozen=True, order=True, gc=False):
    """One answer."""

    lightness: float  # Minus its load, so a heap drops the heaviest, and then the oldest.
    number: int
    seconds: float
    work: float
    ahead: int  # The open calls as it began.

    @property
    def load(self) -> float:
        """The mean of the open calls as it began and as it ended."""
        return -self.lightness


class Point(NamedTuple):
    """The mean of some answers."""

    load: float
    ahead: float  # The load as the calls began, which is all that counts in a queue.
    pace: float  # The seconds for each unit of work.

    @staticmethod
    def of(samples: Sequence[Sample]) -> "Point":
        lightness, _, seconds, work, ahead = map(sum, zip(*map(astuple, samples), strict=True))
        return Point(-lightness / len(samples), ahead / len(samples), seconds / work)


class Pauses:
    """The silences of streams that had begun. One that is cut off never shows how long it was."""

    def __init__(self) -> None:
        self.streams = 0
        self._longest: deque[tuple[int, float]] = deque()  # By stream, each shorter than the last.
        self._cuts: deque[int] = deque(maxlen=_OFTEN[0])
        self._trial: Ticket | None = None
        self._trial_ends = -inf

    def ended(self, ticket: Ticket, seconds: float) -> None:
        while self._longest and self._longest[-1][1] <= seconds:
            self._longest.pop()
        self._longest.append((self.streams, seconds))
        if ticket is self._trial:
            self._trial, self._trial_ends = None, -inf
            self._cuts.clear()

    def cut(self, ticket: Ticket) -> None:
        self._cuts.append(self.streams)
        if ticket is self._trial:  # So they are real, and it takes as many again to doubt that.
            self._trial, self._trial_ends = None, -inf
            self._cuts.clear()

    def longest(self) -> float:
        while self._longest and self._longest[0][0] < self.streams - _STREAMS:
            self._longest.popleft()
        return max(NOTICED, self._longest[0][1] if self._longest else 0.0)

    def is_tried(self, ticket: Ticket, seconds: float, now: float) -> bool:
        """Whether this stream is the one to wait for, for that much longer."""
        many, among = _OFTEN
        is_often = len(self._cuts) == many and self.streams - self._cuts[0] < among
        if is_often and now >= self._trial_ends:
            self._trial, self._trial_ends = ticket, now + seconds
        return ticket is self._trial


class Latency:
    def __init__(self) -> None:
        self.typical = 0.0  # The seconds of a whole answer; 0 until there has been one.
        self.answered_at = -inf
        self.latest: Sample | None = None
        self.lightest: list[Sample] = []
        self.pauses = Pauses()
        self._answers = 0
        self._seconds = self._work = self._first_token = 0.0  # Of the latest few.
        self._waits: dict[Hashable, deque[float]] = {}
        self._silent = 0  # The calls sent since the endpoint last said anything.
        self._stall: Ticket | None = None  # The one that made them many.
        self._sent_at = -inf

    # What it learns from.

    def sent(self, ticket: Ticket) -> None:
        self._sent_at = ticket.sent_at
        self._silent += 1
        if self._silent == MANY:
            self._stall = ticket

    def heard(self) -> None:
        self._silent, self._stall = 0, None

    def began(self, ticket: Ticket, seconds: float, now: float) -> None:
        """An attempt had its first content after that long."""
        self._silent, self._stall, self.answered_at = 0, None, now
        payload = ticket.payload
        if payload.is_stream:
            self.pauses.streams += 1
            self._first_token += (seconds - self._first_token) * (
                _QUICK if self._first_token else 1
            )
        if (waits := self._waits.get(payload.kind)) is None:
            if len(self._waits) >= _KINDS:
                del self._waits[next(iter(self._waits))]
            waits = self._waits[payload.kind] = deque(maxlen=_WAITS)
        waits.append(seconds)

    def answered(self, seconds: float, work: float, ahead: int, left: int, now: float) -> None:
        """It began as one of `ahead` open calls, and `left` are open now. 0 s is unknown."""
        self.answered_at, self.latest = now, None
        if seconds <= 0:
            return
        self._answers = answers = self._answers + 1
        self.typical += (seconds - self.typical) / (answers if answers < _MEMORY else _MEMORY)
        self._seconds += (seconds - self._seconds) * _QUICK
        self._work += (work - self._work) * _QUICK
        self.latest = sample = Sample(-(ahead + left + 1) / 2, answers, seconds, work, ahead)
        if len(self.lightest) < LIGHTEST:
            heappush(self.lightest, sample)
        elif sample > self.lightest[0]:
            heapreplace(self.lightest, sample)

    # What it predicts.

    def expected(self, is_stream: bool) -> tuple[float, float]:
        """The seconds that a caller now waits, and a pace to compare with another endpoint's.

        Each is 0 if unknown. What a stream's caller feels is the time to its first content.
        """
        if is_stream:
            return self._first_token, self._first_token
        return self._seconds, self._work and self._seconds / self._work

    def idle(self) -> Point:
        # At a server with very few slots, most of the lightest calls have themselves queued.
        whole, few = Point.of(self.lightest), Point.of(sorted(self.lightest)[-3:])
        return few if whole.pace > CONGESTED * few.pace else whole

    def known_waits(self, ticket: Ticket) -> Sequence[float]:
        """The waits of that kind, on which its longest wait rests."""
        return self._waits.get(ticket.payload.kind, ())

    def longest_wait(self, ticket: Ticket, unknown: float = UNKNOWN_WAIT) -> float:
        """The time within which nearly every such call has its first content."""
        own = self._waits.get(ticket.payload.kind)
        usual = max(map(_beyond, [own] if own else self._waits.values()), default=unknown)
        return max(_SHORTEST, usual) + ticket.demand.prompt_tokens / _PROMPT_SPEED

    def longest_pause(
        self,
        ticket: Ticket,
        silence: float,
        beside: Iterable[Ticket] | None,
        stalls: int,
        now: float,
    ) -> float:
        """The silence after which a stream in the middle of its text has stalled.

        A server of one's own has the calls that are open `beside` it. `stalls` are its call's.
        """
        longest = 2 * self.pauses.longest()
        if beside is not None:  # It may be put back in the queue, or wait while prompts are read.
            unread = sum(each.demand.prompt_tokens for each in beside if not each.has_content)
            longest = max(longest, self.longest_wait(ticket)) + unread / _PROMPT_SPEED
        is_due = silence >= longest - 0.001
        if stalls >= _AGAIN or (is_due and self.pauses.is_tried(ticket, _TRIAL * longest, now)):
            return _TRIAL * longest
        return longest

    def longest_work(self, ticket: Ticket, pace: float) -> float:
        """The same where its model may be writing unseen, at that many seconds for each token."""
        limit, extent = ticket.demand.output_limit, ticket.payload.extent
        if not limit or (extent and extent.units):  # A hosted tool takes what time it likes.
            return inf
        return max(2 * self.pauses.longest(), self.longest_wait(ticket)) + 2 * limit * pace

    def is_hung(self, ticket: Ticket, silence: float, now: float, rival: float = inf) -> bool:
        """Whether it has been silent for longer than that, while nobody else was answered.

        Before any answer, all there is to go by is the time that a `rival` attempt took.
        """
        longest = self.longest_wait(ticket, min(UNKNOWN_WAIT, 2 * rival))
        return min(silence, now - self.answered_at) >= longest

    def unanswered(self, now: float) -> Ticket | None:
        """The last of many calls in a row that it has been silent on for too long, if any."""
        ticket = self._stall
        if ticket is None or (silence := now - ticket.sent_at) < UNKNOWN_WAIT:
            return None
        return ticket if self.is_hung(ticket, silence, now) else None

    def stalled_since(self, now: float) -> float:
        """Finite if an endpoint that used to answer now leaves many calls hanging.

        They may only be long calls, so this lapses whenever it has been sent nothing for as long.
        """
        ticket = self._stall
        if ticket is None or now - ticket.sent_at < UNKNOWN_WAIT or not self._waits:
            return inf
        longest = max(UNKNOWN_WAIT, self.longest_wait(ticket))
        return ticket.sent_at if now - self._sent_at < longest < now - ticket.sent_at else inf


def _beyond(waits: deque[float]) -> float:
    ordered = sorted(waits)
    wait = 2 * ordered[int(_QUANTILE * len(ordered))]
    return min(wait, 1.25 * ordered[-1] + 1) if len(ordered) >= _SETTLED else wait
