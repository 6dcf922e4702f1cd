"""Measuring the rate of one limit, in requests or in tokens, from rejections alone.

A provider's allowance is empty whenever it starts to reject. So what it accepted between two such
moments gives the rate at which it refills. The sending between them is called an interval.

Where others share the allowance, a measurement is only the share that this client happened to get.
So one that disagrees with those before it is not trusted: the rate falls little, and climbs again
sooner. The client that lost most thus pushes hardest, which evens out the shares.
"""

from enum import StrEnum
from math import inf

from msgspec import Struct

from ..table import Lookup, Moves
from .bucket import Bucket


class RatePhase(StrEnum):
    MEASURING = "measuring"  # It holds nothing back, and a rejection may be mere noise.
    MEASURED = "measured"  # Calls keep to the rate, which climbs until the next rejection.


MOVES: Moves[RatePhase] = (
    ("measure", RatePhase.MEASURING, RatePhase.MEASURED),
    ("measure", RatePhase.MEASURED, RatePhase.MEASURED),
)
_NEXT = Lookup(MOVES)


class RateTuning(Struct, frozen=True):
    resume_at: float = 0.97  # Resume just under the measured rate, so that it holds for a while.
    climb: float = 0.15  # Add this share by the end of a climb, in case the limit has risen.
    climb_calls: float = 16.0  # Climb over this many calls, as a climb ends in a rejection,
    least_calls: float = 2.0  # or as few as this where measurements disagree.
    deepest_cut: float = 0.8  # One rejection may be bad luck, so it leaves this share of the rate.
    fade: float = 0.995  # Each cut forgets a little of the best rate, as a limit may stay lower.
    few: int = 8  # Fewer calls than this may be a burst or bad luck, and are trusted less.
    climb_seconds: float = 3.0  # At a high rate, a climb should still last this long,
    most_intervals: float = 2.0  # but for no more calls than this many intervals held.
    short_pause: float = 2.0  # A longer hint points to the end of a fixed window.
    ticks: float = 20.0  # Calls may go in this many groups a second, as timers are coarse.
    agreement: float = 1.25  # A measurement of one limit seldom falls by more than this factor.
    noisy_climb: float = 3.0  # Amid noise a limit takes several rejections to see, so climb slower.
    disproved: float = 3.0  # A climb to this many times the measurement shows that it was wrong.


class Interval(Struct):
    began: float | None = None  # When the hint that began it ran out; None before any rejection.
    pause: float = 0.0  # The hint that ended it.
    seconds: float = 0.0  # From the end of one hint to the end of the other.
    sent: float = 0.0
    accepted: float = 0.0
    calls: int = 0
    refunds: int = 0  # Other calls, which noise rejected.
    left: float = 0.0  # What the allowance held as it began.
    carried: tuple[float, float] = (0.0, 0.0)  # What earlier ones accepted, and their seconds.
    held: float = 0.0  # The calls that had to wait for the rate, in calls of the mean size.
    idle: float = 0.0  # The time in which nobody was waiting.
    climb: float = 1.0  # How many times the usual length its climb has.


_MEASURED = RatePhase.MEASURED  # Every call asks, and Python 3.11 is slow to find it in its class.


class AdaptiveRate(Bucket):
    def __init__(self, tuning: RateTuning = RateTuning()) -> None:
        super().__init__()
        self.phase = RatePhase.MEASURING
        self._tuning = tuning
        self._last, self._current = Interval(), Interval()
        self._depth = 0.0  # The most that the provider can take in one burst.
        self._measured = self._previous = inf
        self._best = 0.0
        self._largest = 0.0
        self._total, self._calls = 0.0, 0  # All that has been sent.
        self._climb_calls = tuning.climb_calls

    def sent(self, amount: float, idle: float, is_paced: bool = True) -> None:
        """A call that does not keep to the rate is measured, but takes from none that does."""
        interval = self._current
        interval.sent += amount
        interval.accepted += amount
        interval.calls += 1
        interval.idle += idle
        self._total, self._calls = self._total + amount, self._calls + 1
        self._largest = max(self._largest, amount)
        if self.phase is _MEASURED and is_paced:
            self.level -= amount
            if not idle and self.level < amount:
                interval.held += amount and amount * self._calls / self._total
                self._set_rate(amount)

    def cut(self, amount: float, hint: float, now: float) -> None:
        """End the interval at a rejection, and measure it."""
        last, tuning = self._current, self._tuning
        self._last, self._current = last, Interval(now + hint)
        # A hint runs out when there is room for its call. With none, there was room for some of it.
        self._current.left = amount if hint else amount / 2
        last.pause = hint
        last.seconds = 0.0 if last.began is None else now + hint - last.began
        self._previous, self._measured = self._measured, min(self._measured, self.rate)
        self.correct(amount)
        self.level, self._at = 0.0, now
        if hint and self.rate < inf:  # There is room for the rejected call once the hint runs out.
            self.level = max(0.0, amount - hint * self.rate)
        if self._previous < inf and not last.carried[1]:
            self._best = tuning.fade * max(self._best, self._previous)

    def cut_amid_noise(self, amount: float, now: float) -> None:
        """A cut with no pause. Noise may have caused the one before, so its pause counts too."""
        if self._current.began is not None:
            self._current.began -= self._last.pause
        self.cut(amount, 0.0, now)
        self._current.climb = self._tuning.noisy_climb
        self.level -= amount  # An allowance that stayed empty would reject calls as noise does.

    def correct(self, amount: float) -> None:
        """Measure the last interval again, as a call that was sent in it has been rejected."""
        last, tuning = self._last, self._tuning
        last.accepted -= amount
        accepted = max(last.accepted, amount)
        if last.began is None:
            self._depth = accepted
        elif last.pause > tuning.short_pause:  # The first burst may have met a part-used window.
            self._depth = max(self._depth, accepted)
        # While callers were few, the allowance may have overflowed without being measured.
        if last.idle < last.seconds / 2:
            self.phase = _NEXT[self.phase, "measure"]
            accepted, seconds = self._refilled()
            # A shallow allowance overflows during a pause, so also measure without the pause.
            sending = last.seconds - last.pause
            is_long = sending > 0 and last.calls > tuning.few and not last.carried[1]
            sustained = (accepted - self._depth) / sending if is_long else 0.0
            self._measured = max(accepted / seconds, sustained)
            trust = min(1.0, accepted / amount / tuning.few)  # With nothing to compare.
            if self._previous < inf and not last.carried[1]:
                self._measured = max(self._measured, tuning.deepest_cut * self._previous)
                rates = (self._measured, self._previous, self._best)
                trust = min(rates[:2]) / max(rates)
            calls = last.calls * min(tuning.climb_seconds / last.seconds, tuning.most_intervals)
            self._climb_calls = max(tuning.least_calls, tuning.climb_calls * trust**3, calls)
        self._set_rate(amount)

    def _refilled(self) -> tuple[float, float]:
        """How much the allowance gained in the last interval, and over how many seconds.

        Each end is uncertain by as much as calls differ in size. So an interval that is small
        beside that is carried into the next.
        """
        last, mean = self._last, self._total / self._calls if self._calls else 1.0
        amount = last.accepted + self._current.left - last.left + last.carried[0]
        seconds = last.seconds + last.carried[1]
        is_small = 0 < self._largest - mean > amount / self._tuning.few
        self._current.carried = (amount, seconds) if is_small else (0.0, 0.0)
        return max(amount, mean, 1.0), seconds

    def disregard(self, amount: float) -> None:
        """Take a rejected call out of the count, without ending the interval."""
        self._current.accepted -= amount
        if self._current.held:  # Only calls that get through are a reason to climb.
            self._current.held = max(0.0, self._current.held - 1)
            self._set_rate(amount)

    def refund(self, amount: float) -> None:
        """Noise has rejected a call, which therefore took nothing from the limit."""
        self._current.accepted -= amount
        self._current.calls -= 1
        self._current.refunds += 1
        self.level += amount

    @property
    def refunds(self) -> int:
        return self._current.refunds

    def suspend(self, now: float) -> None:
        """Hold nothing back until the next cut."""
        self.reset(inf, inf, inf, now)
        self._current.held = 0

    @property
    def has_room(self) -> bool:
        """False while the rate is feeling its way above what was measured."""
        return not self._measured < self.rate <= self._tuning.disproved * self._measured

    def busy_for(self, hint: float, now: float) -> float:
        """The length of the interval if it were cut now, or 0 if that would measure nothing."""
        current = self._current
        seconds = 0.0 if current.began is None else now + hint - current.began
        return seconds if current.idle < seconds / 2 else 0.0

    def expects(self, amount: float, hint: float, seconds: float) -> bool:
        """Whether a limit would well explain a rejection that ends an interval of that length."""
        current, tuning = self._current, self._tuning
        accepted, calls = max(current.accepted - amount, amount), current.calls + current.refunds
        if amount * calls > tuning.agreement * current.sent:  # A large call meets a limit first.
            return True
        if hint > seconds / 2:  # A rate that fits is seldom paused.
            return False
        return not tuning.agreement * accepted / seconds < self._measured < inf

    def _set_rate(self, amount: float) -> None:
        # The cube lingers near the measured rate, and then climbs ever faster.
        tuning, current = self._tuning, self._current
        progress = current.held / self._climb_calls / current.climb
        self.rate = self._measured * (tuning.resume_at + tuning.climb * progress**3)
        self.capacity = max(self._depth, 2 * amount, self.rate / tuning.ticks)
