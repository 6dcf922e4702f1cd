"""An endpoint's circuit as a limiter, and whom it holds back.

One request can open the circuit by failing often. It then holds only requests that have failed, and
its audience widens to a tenant and to everyone as `blame` finds the witnesses for that.

An endpoint that fails some calls and answers the rest is degraded, not dead. Calls that have a
healthy route are better off there, but for a call that has none, it is worth trying again. So while
such calls come, only a run of failures too long for chance opens the circuit. A shorter run
than usual opens it in a `relapse`.
"""

from math import ceil, inf, log

from ..audience import EVERYONE, Audience
from ..failures.errors import AgentError, Effect, Fault
from ..limits.limiter import Limiter
from ..outcome import Ending, Outcome
from ..ticket import Claim, Ticket
from ..tuning import Tuning
from .blame import Blame, request_of
from .circuit import CLOSED, Circuit, CircuitState
from .relapse import Relapse

PROBE_GAP = 4.0  # the most seconds between probes while calls wait, whatever the backoff
_QUOTA_WAIT = 600.0  # where the provider does not say when a spent quota comes back
_QUOTA_WAITS = (60.0, 900.0)  # and the bounds where it does, as it may be topped up at any time
_SIGNIFICANCE = 1e-3  # a run of failures that is less likely than this is an outage
_LONGEST_RUN = 60
_LATELY = 30  # attempts


class Health(Limiter):
    def __init__(self, tuning: Tuning = Tuning()) -> None:
        self.circuit = Circuit()
        self.blame = Blame()
        self.cause = AgentError()  # why the circuit last opened
        self.open_for: Audience | None = None  # whom the evidence speaks for, while it is open
        self._tuning = tuning
        self._relapse = Relapse()
        self._prober, self._probes_in_a_row = "", 0
        self._last_resort = -_LATELY  # the latest failed attempt whose call had nowhere else to go

    def audience(self, claim: Claim, now: float) -> Audience:
        """A tenant that took the last two probes is held alone, or it could keep the rest out."""
        if self.open_for is None or self.open_for.tenant is not None:
            return self.open_for or EVERYONE
        return Audience(self._prober) if self._probes_in_a_row > 1 else self.open_for

    def holds(self, claim: Claim, now: float) -> bool:
        return self.open_for is not None and self.audience(claim, now).covers(claim)

    def wait(self, claim: Claim, now: float) -> float:
        if self.open_for is None or not self.holds(claim, now):
            return 0.0
        return self.circuit.wait(now, PROBE_GAP if self.cause.retryable else inf)

    def is_down(self, claim: Claim, now: float) -> bool:
        """Whether a call with another route should take that, and not wait to be a probe."""
        return self.holds(claim, now) and self.circuit.wait(now) > 0

    def take(self, ticket: Ticket, now: float) -> None:
        if self.open_for is None:
            mark = self.circuit.begin(now)
        elif self.open_for.covers(ticket.claim):
            mark, tenant, ticket.is_probe = self.circuit.begin(now), ticket.payload.tenant, True
            before = self._probes_in_a_row if tenant == self._prober else 0
            self._prober, self._probes_in_a_row = tenant, before + 1
        else:
            mark = self.circuit.let_past()
        ticket.receipts[self] = mark
        ticket.number = self.blame.sent = mark.number

    def answered(self, ticket: Ticket, now: float) -> None:
        """An attempt has its first content, which is all that a probe needs."""
        self.blame.answered(ticket, now)
        if self.open_for is None:
            self._relapse.answered(ticket.number)
        else:
            self.circuit.succeed(ticket.receipts[self])
            if self.circuit.state is CLOSED:
                if self.cause.retryable and not self.open_for.only_failed:
                    self._relapse.recovered(ticket.sent_at - self.circuit.opened_at, now)
                self.open_for, self.circuit.least_wait = None, 0.0
                self.blame.recovered()

    def observe(self, outcome: Outcome, now: float) -> None:
        ticket, error = outcome.ticket, outcome.error
        if error and outcome.fault not in (None, Fault.OURS, Fault.TENANT):
            failure, effect = error.failure, outcome.effect
            if failure.effect is not Effect.NONE:
                self.blame.failed(
                    request_of(ticket.payload), failure, effect is not Effect.NONE, now
                )
            if effect is Effect.COUNT or effect is Effect.OPEN:
                return self._failed(outcome, error, now)
        if ticket.has_content:
            self.circuit.succeed(ticket.receipts[self])
        else:
            self.circuit.abandon(ticket.receipts[self], now)

    def _failed(self, outcome: Outcome, error: AgentError, now: float) -> None:
        ticket, circuit, before, seconds = outcome.ticket, self.circuit, self.open_for, None
        if outcome.effect is Effect.OPEN:
            seconds = min(max(error.wait_hint or _QUOTA_WAIT, _QUOTA_WAITS[0]), _QUOTA_WAITS[1])
        if outcome.ending is Ending.FAILED and error.retryable and not outcome.is_repeat:
            self.blame.first_attempt_failed(ticket)
        if outcome.is_last_resort and error.retryable:
            self._last_resort = ticket.number
        if not self._tuning.circuit:
            return circuit.abandon(ticket.receipts[self], now)
        self._relapse.failed(ticket.number)
        relapse = self._relapse_run(now) if error.retryable else 0
        circuit.least_wait = min(self._relapse.lasted / 2, PROBE_GAP) if relapse else 0.0
        run = relapse or self._usual_run(ticket)
        has_opened = circuit.fail(ticket.receipts[self], now, seconds, run)
        if circuit.state is CLOSED:
            return
        audience = self.blame.audience(error.failure, ticket.payload.tenant, relapse)
        # Those who confirmed an outage have not also confirmed a spent quota.
        if before and before.breadth > audience.breadth and not (has_opened and seconds):
            audience = before
        is_wider = audience != before and not audience.only_failed
        if has_opened or is_wider:
            self.open_for, self.cause = audience, error.replace()
            self._probes_in_a_row *= not is_wider
            if not has_opened:
                circuit.trip(now, seconds)

    def _usual_run(self, ticket: Ticket) -> int:
        """How many failures in a row open the circuit."""
        is_needed = ticket.number - self._last_resort < _LATELY and self._tuning.tolerance
        tolerance = _unlikely_run(self.blame.failure_share()) if is_needed else 0
        return max(self.circuit.threshold, tolerance)

    def _relapse_run(self, now: float) -> int:
        """The fewer failures, and witnesses, that show a relapse. 0 if no fewer would."""
        luck = self._relapse.luck(now) if self._tuning.relapses else None
        run = max(2, _unlikely_run(luck)) if luck else 0  # One request alone shows nothing.
        return run if run < self.circuit.threshold else 0

    def trip(self, seconds: float, cause: AgentError, audience: Audience, now: float) -> None:
        """Open the circuit on someone else's evidence, unless it is open on broader evidence."""
        circuit, before = self.circuit, self.open_for
        if before and not before.only_failed and audience not in (before, EVERYONE):
            return
        self.open_for, self._probes_in_a_row = audience, 0
        is_as_it_was = circuit.state is CircuitState.OPEN and before == audience
        if not is_as_it_was or seconds > circuit.wait(now):
            self.cause = cause
            circuit.trip(now, seconds)


def _unlikely_run(failure_share: float) -> int:
    """How many failures in a row would hardly ever come about by bad luck."""
    return min(_LONGEST_RUN, ceil(log(_SIGNIFICANCE, failure_share))) if failure_share else 1
