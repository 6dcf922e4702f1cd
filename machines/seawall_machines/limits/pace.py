"""The rate controller: slow start, and the rates that it learns from rejections.

The calls that are on their way when a limit is reached tend to be rejected together. Only the first
of them cuts the rate; the others were sent before the cut, and only correct the measurement.

Rejections that measure no steady rate may be no limit at all, and lead to a `Trial`.

While only one tenant is rejected, the limit may be its own, so the rest do not wait for the rate.
"""

from enum import StrEnum
from math import inf

from msgspec import Struct
from msgspec.structs import astuple, replace

from ..audience import Audience, Hold
from ..backoff import backoff
from ..outcome import ANSWERED, Outcome
from ..table import Lookup, Moves
from ..ticket import Claim, Cost, Ticket
from ..tuning import Tuning
from .adaptive_rate import AdaptiveRate, RatePhase, RateTuning
from .limiter import Limiter, Line
from .overload import CALM
from .slow_start import SlowStart, SlowStartTuning
from .trial import Finding, Trial, TrialTuning


class Phase(StrEnum):
    SLOW_START = "slow_start"  # Only bursts are held back, and each answer makes room for a call.
    ADAPTING = "adapting"  # The learned rates apply, and each rejection measures them again.
    BACKING_OFF = "backing_off"  # Nothing gets through, so pauses grow and nothing is measured.


# A rejection is a `refuse` if it is of the first call since the last cut, and otherwise a `cut`.
MOVES: Moves[Phase] = (
    *(("cut", old, Phase.ADAPTING) for old in Phase),
    ("refuse", Phase.SLOW_START, Phase.ADAPTING),
    ("refuse", Phase.ADAPTING, Phase.BACKING_OFF),
    ("refuse", Phase.BACKING_OFF, Phase.BACKING_OFF),
    *(("forget", old, Phase.SLOW_START) for old in Phase),
)
_NEXT = Lookup(MOVES)
_SLOW_START = Phase.SLOW_START  # Every call asks, and Python 3.11 is slow to find it in its class.


class PaceTuning(Struct, frozen=True):
    slow_start: SlowStartTuning = SlowStartTuning()
    rate: RateTuning = RateTuning()
    trial: TrialTuning = TrialTuning()
    restart_at: float = 2.0  # Slow start resumes well above a known rate, to stay out of its way.
    first_pause: float = 0.25  # With no hint, a short pause costs little if the guess is wrong.
    longest_pause: float = 15.0  # So the end of a minute's window is noticed soon enough.
    least_growth: float = 0.25  # Pauses at most double, and grow by at least this share.
    long_run: int = 20  # Where this many calls got through, more tries pay, so growth is halved.


class Rejection(Struct, frozen=True, gc=False):
    number: int  # Of its call, in the order of sending,
    latest: int  # and of the latest that has been sent.
    size: float | None = None  # The call's tokens, where the provider blames its limit on those.
    hint: float | None = None
    is_real: bool = False  # It has a known cause, so it is never taken for noise.
    may_be_own: bool = False  # Its request has failed before, so it teaches no rate.
    tenant: str = ""
    waiting: int = 0  # The calls in the queue.


class Pace(Limiter):
    def __init__(
        self, now: float, switches: Tuning = Tuning(), tuning: PaceTuning = PaceTuning()
    ) -> None:
        self._is_refusing = False  # The last pauses got nothing through, nor has anything since.
        self._switches = switches
        self.phase = Phase.SLOW_START
        self.slow_start = SlowStart(now, tuning.slow_start)
        self._tuning = tuning
        self._rate = tuning.rate
        if not switches.quick_climb:
            self._rate = replace(tuning.rate, least_calls=tuning.rate.climb_calls)
        self._requests, self._tokens = AdaptiveRate(self._rate), AdaptiveRate(self._rate)
        self._trial = Trial(tuning.trial)
        self._sent_at = now
        self._cut = 0  # Calls up to this number went out before the last cut.
        self._run = 0  # The calls between the last two cuts.
        self._refusals = 0  # The cuts in a row with nothing accepted between them.
        self._rejected: Hold | None = None  # The tenants that have been.
        self._bystanders = SlowStart(now, tuning.slow_start)  # For the rest, if that is just one.
        self._resumes_at = -inf  # When the last cut's pause ends.

    def _only(self, now: float) -> str | None:
        rejected = self._rejected
        return rejected.tenant if rejected and now >= rejected.all_until else None

    def _spares(self, claim: Claim, now: float) -> bool:
        return self._only(now) not in (None, claim.payload.tenant)

    def audience(self, claim: Claim, now: float) -> Audience:
        return Audience(None if self._spares(claim, now) else self._only(now))

    def refuses(self, tenant: str, now: float) -> bool:
        return self._is_refusing and self._only(now) in (None, tenant)

    def met_by(self, tenant: str, now: float) -> None:
        self._rejected = self._rejected or Hold()
        self._rejected.extend(tenant, now + CALM)

    def wait(self, claim: Claim, now: float) -> float:
        if self._rejected and self._spares(claim, now):
            return self._bystanders.backlog(1, now)
        wait = self.slow_start.backlog(1, now) if self._switches.slow_start else 0.0
        if self.phase is _SLOW_START or not self._switches.learned_rate:
            return wait
        by_tokens = self._tokens.wait(claim.cost.tokens, 0, now)
        return max(wait, self._requests.wait(1, 0, now), by_tokens)

    def take(self, ticket: Ticket, now: float) -> None:
        claim = ticket.claim
        if is_paced := not (self._rejected and self._spares(claim, now)):
            self.slow_start.sent()
        else:
            self._bystanders.sent()
            self._cut += now < self._resumes_at  # It says nothing of what the pause achieved.
        if self._trial.noise:
            self._trial.sent(self._requests.has_room and self._tokens.has_room, now)
        idle, self._sent_at = 0.0 if claim.has_waited else now - self._sent_at, now
        self._requests.sent(1, idle, is_paced)
        self._tokens.sent(claim.cost.tokens, idle, is_paced)

    def backlog(self, claim: Claim, line: Line, now: float) -> float:
        if self.phase is _SLOW_START or self._spares(claim, now):
            return 0.0
        calls = line.ahead + 1
        by_tokens = self._tokens.backlog(calls * claim.cost.tokens, now)
        return max(self._requests.backlog(calls, now), by_tokens)

    def rate(self, mean: Cost) -> float:
        if self.phase is _SLOW_START:
            return inf
        return min(self.slow_start.rate, self._requests.rate, self._tokens.rate / mean.tokens)

    def observe(self, outcome: Outcome, now: float) -> None:
        if outcome.ending is ANSWERED:
            self._is_refusing = False
            if self.phase is _SLOW_START:
                self.slow_start.answered()
            if self._rejected:
                self._bystanders.answered()

    def reject(self, rejection: Rejection, now: float) -> float | None:
        """Take in a rejection, and say how long to pause. With None, only its call need wait."""
        number, latest, size, hint, is_real, may_be_own, tenant, _ = astuple(rejection)
        limit, amount = (self._requests, 1.0) if size is None else (self._tokens, size)
        trial, tuning, pause, run = self._trial, self._tuning, hint or 0.0, number - self._cut
        if run <= 0 and hint is None and self._only(now) not in (None, tenant):
            pause = max(0.0, self._resumes_at - now)  # It bears out the pause that it was spared.
        self.met_by(tenant, now)
        if trial.noise and not is_real:
            if run <= 0:
                limit.correct(amount)
                return None
            finding = trial.judge(number, limit.has_room, now)
            if finding is Finding.NOISE:
                limit.refund(amount)
                return None
            if finding is Finding.LIMIT_TOO:
                self.phase, self._cut = _NEXT[self.phase, "cut"], latest
                limit.cut_amid_noise(amount, now)
                return 0.0
            run = max(1, run - limit.refunds)
        elif run > 1 and not (is_real or may_be_own) and self._tries(rejection, limit, now):
            limit.refund(amount)
            return None
        if may_be_own and run > 1 and self._switches.doubted_repeats:
            limit.disregard(amount)  # If the limit is real, another request will soon meet it.
            self.slow_start.restart(0.0, now)
            return pause
        trial.rejected(number, latest, run > 0)
        if run > 0:
            self.phase, self._cut = _NEXT[self.phase, "refuse" if run == 1 else "cut"], latest
        if self.phase is Phase.BACKING_OFF:
            self._refusals += run > 0
            self._is_refusing = True
            limit.disregard(amount)
        elif run > 0:
            self._refusals, self._run = 1, run
            limit.cut(amount, pause, now)
        else:
            limit.correct(amount)
        is_known = self.phase is Phase.ADAPTING and self._requests.phase is RatePhase.MEASURED
        self.slow_start.restart(tuning.restart_at * self._requests.rate if is_known else 0.0, now)
        # A hint is trusted until it has proved too short.
        if run <= 0:
            return pause
        if guesses := self._refusals - (hint is not None):
            growth = 1 + max(tuning.least_growth, tuning.long_run / (tuning.long_run + self._run))
            pause = max(pause, backoff(guesses, tuning.first_pause, tuning.longest_pause, growth))
        self._resumes_at = now + min(pause, tuning.longest_pause)
        return pause

    def _tries(self, rejection: Rejection, limit: AdaptiveRate, now: float) -> bool:
        """Stop holding calls back, if this is one doubt too many that it buys anything."""
        amount, hint, burst = rejection.size or 1.0, rejection.hint or 0.0, self._tuning.trial.burst
        seconds = limit.busy_for(hint, now)
        if not (seconds and self._switches.noise):
            return False
        calls = rejection.number - self._cut - 1
        self._trial.held(calls, seconds)
        if limit.phase is RatePhase.MEASURING and rejection.waiting < burst:
            return False  # Holding has cost little so far, and too few wait for a sharp trial.
        if limit.expects(amount, hint, seconds) or not self._trial.doubt(rejection.latest, now):
            return False
        limit.suspend(now)
        self.slow_start.restart(calls / seconds, now, burst)
        return True

    def failed(self, number: int) -> None:
        """Take in a failure that is no 429."""
        self._trial.disregard(number)

    def disregard(self, size: float) -> None:
        """Take in a rejection that is put down to the request, which has `size` tokens."""
        self._requests.disregard(1.0)
        self._tokens.disregard(size)

    def forget(self, now: float) -> None:
        self.phase = _NEXT[self.phase, "forget"]
        self._requests, self._tokens = AdaptiveRate(self._rate), AdaptiveRate(self._rate)
        self._rejected = None
        self.slow_start.allow_bursts(now)
