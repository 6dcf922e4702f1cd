"""Spreading out a burst, so that few calls are on their way when the first rejection comes back."""

from msgspec import Struct

from .bucket import Bucket


class SlowStartTuning(Struct, frozen=True):
    rate: float = 80.0  # Calls a second at first, which light use never notices.
    burst: float = 10.0  # This many go at once, so a small fan-out does not wait.
    step: float = 7.0  # Each call of a burst adds ln 2 / 100 ms, so the rate doubles in 100 ms.
    least_rate: float = 2.0  # After a rejection, this soon shows whether the limit has lifted.
    ticks: float = 50.0  # Timers fire only about this often a second, so calls go in groups.


class SlowStart(Bucket):
    def __init__(self, now: float, tuning: SlowStartTuning = SlowStartTuning()) -> None:
        self._tuning = tuning
        self.reset(tuning.rate, tuning.burst, tuning.burst, now)

    def restart(self, rate: float, now: float, burst: float = 1.0) -> None:
        """Begin again from that rate."""
        rate = max(self._tuning.least_rate, rate)
        self.reset(rate, max(burst, rate / self._tuning.ticks), burst, now)

    def allow_bursts(self, now: float) -> None:
        if self.capacity < (tuning := self._tuning).burst:
            self.reset(tuning.rate, tuning.burst, tuning.burst, now)

    def sent(self) -> None:
        self.level -= 1
        if self.level < self.capacity / 2:  # The rate grows only while it is being used.
            self.rate += self._tuning.step
            self.capacity = max(self.capacity, self.rate / self._tuning.ticks)

    def answered(self) -> None:
        """An answer makes room for a call, so that quick calls made in turn never wait."""
        self.level = level if (level := self.level + 1) < self.capacity else self.capacity
