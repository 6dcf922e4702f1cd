"""Whether holding calls back buys anything, which is found out by not holding them.

A limit's 429 means that the allowance is empty, so calls that are sent straight after it are
rejected too. If they are not, the 429 was noise, as when others fill a pool that we share. The
trial then goes on, and each rejected call waits by itself. It lasts for as long as it gets clearly
more calls through than holding did.

A trial that fails costs a few rejections, so the next needs more doubts, unless holding gets
clearly less through than it did.
"""

from enum import Enum, auto

from msgspec import Struct

from .noise import Noise, NoiseTuning
from .overload import CALM


class TrialTuning(Struct, frozen=True):
    noise: NoiseTuning = NoiseTuning()
    burst: int = 4  # It begins with this many calls at once,
    refusals: int = 3  # and fails if this many are rejected. At 15% noise, one in 80 does.
    gain: float = 1.5  # Less might only have been taken from other processes on the same key.
    keep: float = 0.8  # What holding gets through is a mean over about five rounds of 429s.
    lasting: int = 60  # A trial of this many calls has paid for itself.
    growth: int = 4  # After any other, the next needs this many times the doubts,
    most_doubts: int = 32  # up to this many.
    dense: float = 0.6  # A round that takes this share of the calls on their way is a trial too.


class Finding(Enum):
    NOISE = auto()  # only the rejected call need wait
    LIMIT_TOO = auto()  # there is a limit under the noise, for which a rate is enough
    LIMIT = auto()  # calls are held back, with a pause


class Trial:
    def __init__(self, tuning: TrialTuning = TrialTuning()) -> None:
        self.noise: Noise | None = None  # None while calls are held back.
        self._tuning = tuning
        self._doubts, self._needed = 0, 1
        self._held_calls = self._held_seconds = 0.0
        self._held_before = 0.0  # What holding got through when the last trial failed.
        self._round: list[int] = []  # The calls that were rejected together, by number.
        self._burst_ends = self._refusals = 0
        self._accepted, self._since = 0, 0.0  # From its start, or from when it last met a limit.

    # While calls are held back.

    @property
    def _held(self) -> float:
        """The calls a second that holding has lately got through."""
        return self._held_calls / self._held_seconds

    def held(self, calls: int, seconds: float) -> None:
        """That many calls got through between two rounds of rejections."""
        keep = self._tuning.keep
        self._held_calls = keep * self._held_calls + max(calls, 1)
        self._held_seconds = keep * self._held_seconds + seconds

    def rejected(self, number: int, latest: int, is_new_round: bool) -> None:
        """The calls that were on their way behind a 429 are a trial that costs nothing more."""
        tuning = self._tuning
        together = self._round = [number] if is_new_round else [*self._round, number]
        if len(together) >= max(tuning.refusals, tuning.dense * (latest - min(together) + 1)):
            self._needed, self._round = max(self._needed, tuning.growth), []

    def doubt(self, latest: int, now: float) -> bool:
        """Take in a rejection that does not look like a limit's, and say if a trial begins."""
        self._doubts += 1
        if self._doubts < self._needed and self._tuning.gain * self._held > self._held_before:
            return False
        self.noise, self._doubts = Noise(now, self._tuning.noise), 0
        self._burst_ends, self._refusals = latest + self._tuning.burst, 0
        self._accepted, self._since = 0, now
        return True

    # And while they are not.

    def sent(self, has_room: bool, now: float) -> None:
        if noise := self.noise:
            self._accepted += 1
            if has_room:
                noise.sent()
            if now > noise.seen_at + CALM:  # Providers recover.
                self.noise, self._needed = None, 1

    def disregard(self, number: int) -> None:
        """That call failed in a way that says nothing of a limit."""
        if self.noise:
            self.noise.disregard(number)
            self._accepted -= 1
            self._refusals += number <= self._burst_ends

    def judge(self, number: int, had_room: bool, now: float) -> Finding:
        if not (noise := self.noise):
            return Finding.LIMIT
        tuning = self._tuning
        self._accepted -= 1
        self._refusals += number <= self._burst_ends
        if self._refusals < tuning.refusals:
            if noise.explains(number, had_room, now):
                return Finding.NOISE
            by_holding = self._held * (now - self._since)
            has_gained = self._accepted - 1 >= tuning.gain * by_holding  # A limit lets one by too.
            if has_gained and not noise.is_too_much:
                self._accepted, self._since = 0, now
                return Finding.LIMIT_TOO
        has_paid = number - self._burst_ends > tuning.lasting
        self._needed = 1 if has_paid else min(tuning.growth * self._needed, tuning.most_doubts)
        self.noise, self._held_before = None, self._held
        return Finding.LIMIT
