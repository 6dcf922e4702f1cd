"""Telling a limit of our own from the 429s that come however little is sent, which are noise.

Noise rejects a steady share of calls, at random. A limit shows as a run of rejections that is too
dense for that share, which a sequential test (CUSUM) finds. Calls are taken in the order that they
were sent, and one that has not failed counts as accepted.
"""

from bisect import insort
from math import log

from msgspec import Struct


class NoiseTuning(Struct, frozen=True):
    usual_share: float = 0.2  # The share is guessed to be this,
    guess_weight: float = 10.0  # as if from this many calls,
    memory: float = 200.0  # and is then a mean over about this many.
    least_share: float = 0.05  # Under this, two unlucky calls together would pass for a limit.
    most_share: float = 0.4  # More is taken for a limit all the same.
    odds: float = 1000.0  # So chance passes for a limit about once in this many calls.
    kept: int = 64  # The failures that the test looks back over.


class Noise:
    def __init__(self, now: float, tuning: NoiseTuning = NoiseTuning()) -> None:
        self.seen_at = now  # When a run of rejections last proved to be no limit.
        self._tuning = tuning
        self._calls = self._rejected = 0.0  # Of those that there should have been room for.
        self._tested = tuning.usual_share  # The share as it was before the latest run.
        self._in_run = 0  # That run's rejections for which there should have been room.
        self._has_met_limit = False
        self._failed: list[tuple[int, bool]] = []  # Each number, and whether it got a 429.

    @property
    def share(self) -> float:
        tuning = self._tuning
        guessed = tuning.usual_share * tuning.guess_weight
        share = (self._rejected + guessed) / (self._calls + tuning.guess_weight)
        return min(max(share, tuning.least_share), tuning.most_share)

    def sent(self) -> None:
        """A call has gone for which there should be room."""
        keep = 1 - 1 / self._tuning.memory
        self._calls, self._rejected = keep * self._calls + 1, keep * self._rejected

    @property
    def is_too_much(self) -> bool:
        return self.share >= self._tuning.most_share

    def disregard(self, number: int) -> None:
        """That call failed in another way, so it does not show that there was room."""
        self._note(number, False)

    def explains(self, number: int, had_room: bool, now: float) -> bool:
        """Take in that call's rejection. False if it completes a run that shows a limit."""
        self._note(number, True)
        evidence, first = self._latest_run()
        if first == number:
            self.seen_at = now if self._in_run else self.seen_at
            self._tested, self._in_run = self.share, 0
        self._rejected += had_room
        self._in_run += had_room
        if evidence < log(self._tuning.odds):
            return True
        if not self._has_met_limit:  # With no rate to go by, every call seemed to have room.
            self._rejected = max(0.0, self._rejected - self._in_run)
        self._failed, self._in_run, self._has_met_limit = [], 0, True
        return False

    def _note(self, number: int, is_rejection: bool) -> None:
        insort(self._failed, (number, is_rejection))
        del self._failed[: -self._tuning.kept]

    def _latest_run(self) -> tuple[float, int]:
        """The log odds that a limit stops half of what noise lets by, and the run's first call."""
        share = self._tested
        for_limit, against = log((1 + share) / 2 / share), log(2)
        evidence, last, first = 0.0, 0, 0
        for number, is_rejection in self._failed:
            left = max(0.0, evidence - against * (number - last - 1))
            evidence, last = left + for_limit * is_rejection, number
            first = first if left else number
        return evidence, first
