"""What an endpoint's last outage says about its next failures.

Telling an outage from bad luck costs a run of failed calls, and finding its end costs probes. An
endpoint that comes and goes would pay for both each time. But if it was down a moment ago, and has
answered everything since, its next failures are hardly luck. They will also last about as long.
"""

from math import inf

_MEMORY = 300.0  # seconds from a recovery


class Relapse:
    def __init__(self) -> None:
        self.lasted = 0.0  # the seconds for which the circuit was open
        self._ended_at = -inf
        self._answers = 0  # since then
        self._first_failed = inf  # the number of the first attempt that has failed since then

    def recovered(self, lasted: float, now: float) -> None:
        self.lasted, self._ended_at, self._answers, self._first_failed = lasted, now, 0, inf

    def failed(self, number: int) -> None:
        self._first_failed = min(self._first_failed, number)

    def answered(self, number: int) -> None:
        self._answers += 1
        if number > self._first_failed:  # So here a failure can be luck.
            self._ended_at = -inf

    def luck(self, now: float) -> float | None:
        """The chance that a call fails while the endpoint is up. None unless it may relapse."""
        return 1 / (self._answers + 2) if now - self._ended_at < _MEMORY else None
