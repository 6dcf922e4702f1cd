"""How long an endpoint usually takes, and so when its silence means something."""

from math import inf

from ..records import Usage
from ..ticket import Ending

_SHORTEST_SILENCE = 1.0
_COLD_SILENCE = 5.0  # with no answer yet to compare with
MANY = 5
_MEMORY = 16  # the typical time is a mean over about this many answers
_QUICK = 0.25  # the weight of a new sample, where a slow replica gives few


class Latency:
    def __init__(self) -> None:
        self.typical = 0.0  # of a whole answer; 0 until there has been one
        self.answered_at = -inf
        self.first_token = 0.0  # of a stream
        self._seconds = self._work = 0.0  # of the latest few answers
        self._answers = 0
        self._slowest = 0.0  # the longest recent wait for a first content
        self._unheard = 0  # calls sent since the endpoint last said anything
        self.silent_since = inf
        self._sent_at = -inf

    def sent(self, now: float) -> None:
        self._sent_at = now
        self._unheard += 1
        if self._unheard == MANY:
            self.silent_since = now

    def heard(self) -> None:
        self._unheard = 0
        self.silent_since = inf

    def content(self, seconds: float, is_stream: bool, now: float) -> None:
        if is_stream:
            self.first_token += (seconds - self.first_token) * (_QUICK if self.first_token else 1)
        self.heard()
        self.answered_at = now
        faded = self._slowest * 0.98
        self._slowest = faded if faded > seconds else seconds

    def answer(self, seconds: float, usage: Usage, now: float) -> None:
        self.answered_at = now
        if seconds:
            if self._answers < _MEMORY:
                self._answers += 1
            self._seconds += (seconds - self._seconds) * _QUICK
            self._work += (usage.work - self._work) * _QUICK
            self.typical += (seconds - self.typical) / self._answers

    def slowness(self, is_stream: bool) -> float:
        """What a caller feels of its speed, for comparing with a replica's. It is 0 if unknown."""
        if is_stream and self.first_token:
            return self.first_token
        return 0.0 if is_stream or not self._work else self._seconds / self._work

    def long_silence(self, ending: Ending = Ending.ABANDONED) -> float:
        """The silence that is far beyond the usual. Less will do where another route answered."""
        if ending is Ending.OUTRUN:
            return max(_SHORTEST_SILENCE, 2 * self._slowest)
        if self.answered_at == -inf:
            return _COLD_SILENCE
        return max(_SHORTEST_SILENCE, 4 * self._slowest)

    def counts_as_hang(self, sent_at: float, ending: Ending, now: float) -> bool:
        """Whether an attempt was silent that long while the endpoint answered no one."""
        return now - max(sent_at, self.answered_at) >= self.long_silence(ending)

    def is_stalled(self, in_flight: int, now: float) -> bool:
        """Whether an endpoint that used to answer now leaves many calls hanging.

        They may only be long calls, so this merely steers new ones away, and now and then lets
        one through to find out.
        """
        if now - self.silent_since < _COLD_SILENCE or self.answered_at == -inf:
            return False
        silence = max(_COLD_SILENCE, self.long_silence())
        return in_flight >= MANY and now - self._sent_at < silence < now - self.silent_since
