"""An endpoint's circuit, and which requests it holds back.

One request can open the circuit by failing often. It then holds back only requests that have
failed, and becomes confirmed, for new ones too, once enough different ones have. Either way it
holds only the tenant that met the failures, until `blame` finds enough of them without that one.

An endpoint that fails some calls and answers the rest is degraded, not dead. Calls that have a
healthy route are better off there, but for a call that has none, it is worth trying again. So while
such calls come, only a run of failures too long for chance opens the circuit.
"""

from math import ceil, inf, log
from typing import NamedTuple

from ..failures.errors import AgentError, Effect
from ..ticket import Payload, Ticket
from .blame import Blame
from .circuit import CLOSED, Circuit, CircuitState

_QUOTA_WAIT = 600.0  # where the provider does not say when a spent quota comes back
_QUOTA_WAITS = (60.0, 900.0)  # and the bounds where it does, as it may be topped up at any time
_DEAD = 1e-3  # a run of failures that is less likely than this is an outage
_CURSED = 1e-9  # and one request's run that is less likely than this is its own fault
_LEAST_SHARE = 0.3  # a sample may have missed most failures, and too few tries lose a call
_LONGEST_RUN = 60
_CALLS_A_PROBE = 16  # calls that come to wait earn one, so an outage gets under a tenth of the load
_BUSY_GAP, LONGEST_GAP = 2.0, 5.3  # seconds between probes, once that is earned and before
_DOUBTFUL_GAP = 4.0  # for a new request, where the failures may have been other requests' own
_LATELY = 30  # attempts


def run_length(failure_share: float, chance: float) -> int:
    """How many failures in a row come about by bad luck only with that chance."""
    return min(_LONGEST_RUN, ceil(log(chance, failure_share))) if failure_share else 1


class Position(NamedTuple):
    state: CircuitState
    holds_others: bool  # and not only requests that have failed
    tenant: str | None  # if it holds only that one's calls


class Health:
    def __init__(self) -> None:
        self.circuit = Circuit()
        self.blame = Blame()
        self.cause = AgentError()  # why the circuit last opened
        self._only: str | None = None  # the one tenant that it is open for
        self._prober, self._probes_in_a_row = "", 0
        self.demand = 0  # calls that have come to wait since the last attempt began
        self.is_shedding = False  # its latest failure said that it is overloaded
        self._last_resort = -_LATELY  # the latest failed attempt whose call had nowhere else to go

    @property
    def is_closed(self) -> bool:
        return self.circuit.state is CLOSED

    @property
    def position(self) -> Position:
        if self.is_closed:
            return Position(CLOSED, False, None)
        return Position(self.circuit.state, self.circuit.is_confirmed, self._only)

    @property
    def only(self) -> str | None:
        """The tenant that is held while the rest are not.

        One that took the last two probes is too, or its own failures could keep the circuit open.
        """
        if self.is_closed:
            return None
        return self._prober if self._only is None and self._probes_in_a_row > 1 else self._only

    def is_open_for(self, payload: Payload) -> bool:
        return not self.is_closed and self.only in (None, payload.tenant)

    def wait(self, payload: Payload, now: float) -> float:
        """Seconds until the circuit lets that request through."""
        if not self.is_open_for(payload):
            return 0.0
        has_failed, gap = self.blame.failures_of(payload) > 0, inf
        if self.cause.retryable:
            gap = _BUSY_GAP if self.demand >= _CALLS_A_PROBE else LONGEST_GAP
        return self._wait(has_failed, gap, now)

    def is_down(self, payload: Payload, now: float) -> bool:
        """Whether a call with another route should take that, and not wait to be a probe."""
        if not self.is_open_for(payload):
            return False
        return self._wait(self.blame.failures_of(payload) > 0, inf, now) > 0

    def _wait(self, has_failed: bool, gap: float, now: float) -> float:
        if not has_failed and self.cause.subtype in (
            "server_error",
            "forbidden",
            "model_not_found",
        ):
            gap = min(gap, _DOUBTFUL_GAP)
        return self.circuit.wait_for(has_failed, gap, now)

    def worthwhile_tries(self, payload: Payload, is_busy: bool = False) -> int:
        """How often that request may be shed by bad luck alone."""
        if not self.blame.failures_of(payload):
            return _LONGEST_RUN
        if not self.blame.others_fail_too(payload, is_busy and self.is_closed):
            return 0
        return run_length(max(self.blame.failure_share(), _LEAST_SHARE), _CURSED)

    def always_fails(self, payload: Payload) -> bool:
        """Whether that request keeps failing while others are answered, and not by chance."""
        blame = self.blame
        return blame.keeps_failing(payload) and (
            not self.is_shedding or blame.failures_of(payload) >= self.worthwhile_tries(payload)
        )

    def begin(self, ticket: Ticket, now: float) -> None:
        payload = ticket.payload
        if self.is_closed:
            ticket.mark = self.circuit.begin(now)
        elif self._only in (None, payload.tenant):
            ticket.mark = self.circuit.begin(now, self.blame.failures_of(payload) > 0)
            before = self._probes_in_a_row if payload.tenant == self._prober else 0
            self._prober, self._probes_in_a_row = payload.tenant, before + 1
        else:
            ticket.mark = self.circuit.let_past()
        self.blame.sent, self.demand = ticket.mark.number, 0

    def answered(self, ticket: Ticket, now: float) -> None:
        """An attempt has its first content, which is all that a probe needs."""
        self.blame.answered(ticket, now)
        if ticket.mark.cohort is None and not self.is_closed:
            self.circuit.succeed(ticket.mark)
            if self.is_closed:
                self.blame.recovered()

    def failed(self, ticket: Ticket, error: AgentError, effect: Effect, now: float) -> None:
        """Count a failure that is evidence against the endpoint."""
        circuit, before, tenant = self.circuit, self.position, ticket.payload.tenant
        open_for, self.is_shedding = None, error.subtype == "model_unavailable"
        if effect is Effect.OPEN:
            open_for = min(max(error.wait_hint or _QUOTA_WAIT, _QUOTA_WAITS[0]), _QUOTA_WAITS[1])
        if ticket.is_last_resort and error.retryable:
            self._last_resort = ticket.mark.number
        is_needed = ticket.mark.number - self._last_resort < _LATELY
        tolerance = run_length(self.blame.failure_share(), _DEAD) if is_needed else 0
        has_opened = circuit.fail(ticket.mark, now, open_for, tolerance)
        if self.is_closed:
            return
        needed = error.failure.witnesses
        is_confirmed = self.blame.witnesses(effect, tenant, needed) >= needed
        only = None if self.blame.witnesses(effect, None, needed) >= needed else tenant
        # Those who confirmed an outage have not also confirmed a spent quota.
        still_stands = before.holds_others and not (has_opened and open_for)
        if still_stands and (before.tenant is None or not is_confirmed):
            is_confirmed, only = True, before.tenant
        is_news = is_confirmed and (not before.holds_others or only != before.tenant)
        if not (has_opened or is_news):
            return
        circuit.is_confirmed, self._only = is_confirmed, only
        if is_news:
            self._probes_in_a_row = 0
        if not has_opened:
            circuit.trip(now, open_for)
        suspect = {} if circuit.is_confirmed else {"suspect": ticket.payload.fingerprint}
        self.cause = error.replace(metadata=error.metadata | suspect)

    def trip(self, seconds: float, cause: AgentError, now: float) -> None:
        """Open the circuit on someone else's evidence, which may be one request's or tenant's."""
        circuit, before = self.circuit, self.position
        suspect, only = cause.metadata.get("suspect"), cause.metadata.get("tenant")
        if suspect is not None:
            self.blame.failed(
                (only or "", suspect), cause.failure.effect, now, needs=cause.failure.witnesses
            )
        if before.holds_others and (suspect is not None or only not in (None, before.tenant)):
            return
        circuit.is_confirmed, self._only, self._probes_in_a_row = suspect is None, only, 0
        if before != (CircuitState.OPEN, suspect is None, only) or seconds > circuit.wait(now):
            self.cause = cause
            circuit.trip(now, seconds)
