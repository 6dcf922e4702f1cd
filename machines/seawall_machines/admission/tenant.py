"""A tenant's limits and budget, which each attempt passes before it looks for an endpoint.

So they hold across endpoints, and a call that they hold back is in no endpoint's queue, where it
could delay another tenant's.
"""

from math import inf
from typing import cast

from msgspec.structs import replace

from ..config import TenantConfig
from ..failures.errors import AgentError, OverloadedError, StoreError, error_for
from ..limits.declared import MINUTE, Declared
from ..limits.limiter import Limiter
from ..money.budget import ASK, GO, BudgetState, Clearance, Contact
from ..money.meter import Meter, Quote
from ..outcome import Ending, Outcome
from ..prompts.estimates import EstimateTuning
from ..records import Usage
from ..ticket import Claim, Cost, Ticket
from ..tuning import Tuning
from .gate import Gate
from .queue import is_full

_OUTPUT = EstimateTuning().first_output  # The tokens to expect of a call that sets no limit.
_SOON = 1.0  # seconds, where the wait is for some call to end


class TenantTicket(Ticket):
    quote: Quote | None = None  # what it would reserve of the budget
    must_be_free = False  # its budget has no room, so it may go only where that costs nothing

    def __init__(self, attempt: Ticket, meters: tuple[Meter, ...]) -> None:
        """`meters` are of the endpoints that it may go to, if it counts against a budget."""
        super().__init__(attempt.demand, attempt.payload)
        self.attempt = attempt
        self.meters = meters


class BudgetLimiter(Limiter):
    """Waits on the clearance that `TenantState.turns_away` has just had of the budget."""

    def __init__(self, budget: BudgetState) -> None:
        self.budget = budget

    def wait(self, claim: Claim, now: float) -> float:
        return 0.0 if self.budget.clearance is GO else inf

    def take(self, ticket: Ticket, now: float) -> None:
        permit = cast("TenantTicket", ticket)
        if permit.quote:
            self.budget.take(permit.attempt, permit.quote)


class TenantState:
    """What should follow `dispatch` is left in `granted` and `refused`."""

    def __init__(self, name: str, tuning: Tuning) -> None:
        self.name = name
        self.config = TenantConfig()
        self.gate = Gate(tuning)
        self.declared = Declared(name, lambda: self.in_flight)
        self.limiters: list[Limiter] = []
        self.budget: BudgetState | None = None
        self.in_flight = 0
        self.granted: list[TenantTicket] = []
        self.refused: list[tuple[Ticket, AgentError]] = []
        self._impatient: dict[Ticket, None] = {}  # those that will not wait for a store

    @property
    def waiting(self) -> int:
        return self.gate.waiting

    def reconfigure(
        self, config: TenantConfig, budget: BudgetState | None, is_in_fleet: bool
    ) -> None:
        self.config, self.budget = config, budget
        self.declared.change(config, is_in_fleet)
        self.limiters = [BudgetLimiter(budget)] if budget else []
        self.limiters += self.declared.limiters

    def enter(self, ticket: TenantTicket, give_up_at: float, now: float) -> None:
        """Grant the call, or let it wait, or refuse it if waiting is of no use."""
        gate, claim = self.gate, self.claim(ticket, now)
        ticket.queued_at = now
        if self.declared.limiters and (why := self.declared.too_large(claim)):
            return self.refused.append(
                (ticket, error_for("request_too_large", f"the request needs {why}"))
            )
        if not gate.queue.lanes and (
            self.turns_away(ticket, now) or gate.admit(self, ticket, claim, now)
        ):
            return
        likely, least = self._forecast(claim, now)
        lanes, limit = gate.lanes_of(self), self.config.max_queue
        if (likely > 0 and is_full(lanes, ticket.demand, limit, 0, 0)) or (
            least > 0 and now + least > give_up_at
        ):
            return self.refused.append((ticket, self.refusal(ticket, now)))
        gate.enqueue(self, ticket, now)
        if ticket.meters and not ticket.meters[0].is_free and ticket.demand.max_wait < inf:
            self._impatient[ticket] = None

    def refusal(self, ticket: Ticket, now: float) -> AgentError:
        why, is_cut_off = "is at its limits", False
        if self.budget and self.budget.clearance is not GO:
            why, is_cut_off = self.budget.hindrance, self.budget.contact is not Contact.WELL
        return OverloadedError(
            f"not sent, as the tenant {self.name!r} {why} "
            f"({self.in_flight} calls in flight, {self.waiting} waiting)",
            subtype="model_unavailable" if is_cut_off else "rate_limit",
            code=StoreError.code if is_cut_off else None,
            retry_after=self._forecast(self.claim(ticket, now), now)[0] or _SOON,
        )

    def leave(self, ticket: TenantTicket, billed: Usage | None, now: float) -> None:
        """An attempt that cannot have been billed costs its tenant nothing."""
        self._impatient.pop(ticket, None)
        if ticket in self.gate.queue.lane_of:
            return self.gate.queue.discard(ticket)
        self.in_flight -= 1
        if self.declared.limiters:
            used: Cost | None = Cost()
            if billed is not None:
                is_known = billed.total_tokens and not billed.estimated
                used = Cost(1, billed.input_tokens, billed.output_tokens) if is_known else None
            ending = Ending.UNSENT if billed is None else Ending.ANSWERED
            self.gate.observe(self, Outcome(ticket, ending, used=used), now)

    def dispatch(self, now: float) -> None:
        gate = self.gate
        if gate.queue.lanes:
            gate.dispatch(now)
            if self._impatient and self.budget and self.budget.clearance is Clearance.CUT_OFF:
                self._refuse_impatient(now)
        if not gate.queue.lanes:
            gate.wake_at = inf
            if self.budget and self.budget.has_waiting:
                self.budget.judge(None, 0, now)

    # What its gate asks.

    def claim(self, ticket: Ticket, now: float) -> Claim:
        demand, limit = ticket.demand, ticket.demand.output_limit
        cost = Cost(1, demand.prompt_tokens, _OUTPUT if limit is None else min(limit, _OUTPUT))
        return Claim(cost, demand, ticket.payload, reserve=self.gate.reserve(demand, now))

    def lateness(self, ticket: Ticket, now: float) -> float:
        return self.gate.lateness(ticket, ticket.demand.deadline, now)

    def turns_away(self, ticket: Ticket, now: float) -> bool:
        """Have the budget judge the call. With no room, it may still go where it is free."""
        if (budget := self.budget) is None:
            return False
        permit = cast("TenantTicket", ticket)
        if permit.meters:
            quote = permit.quote = budget.quote(permit.attempt, permit.meters)
            waiting = self._could_start() if self.gate.queue.lanes else 1
            if (clearance := budget.judge(quote, waiting, now)) is GO:
                return False
            is_held = clearance is not ASK or budget.contact is not Contact.WELL
            if not (is_held and permit.meters[0].is_free):
                if clearance is Clearance.SPENT:
                    self._refuse(ticket, budget.refusal(quote, now))
                elif clearance is Clearance.CUT_OFF and ticket.demand.max_wait < inf:
                    self._refuse(ticket, self.refusal(ticket, now))
                else:
                    return False
                return True
            permit.must_be_free, permit.meters, permit.quote = True, (), None
        budget.judge(None, 0, now)
        return False

    def begin(self, ticket: Ticket, now: float) -> None:
        self.in_flight += 1
        self.granted.append(cast("TenantTicket", ticket))

    def _refuse(self, ticket: Ticket, error: AgentError) -> None:
        self._impatient.pop(ticket, None)
        self.refused.append((ticket, error))

    def _refuse_impatient(self, now: float) -> None:
        """They are behind a call that will wait for the store however long it takes."""
        tickets, self._impatient = self._impatient, {}
        for ticket in tickets:
            if ticket in self.gate.queue.lane_of:
                self.gate.queue.discard(ticket)
                self._refuse(ticket, self.refusal(ticket, now))

    def _could_start(self) -> float:
        """How many of the waiting calls its other limits might let go at once."""
        limits = self.config.max_concurrency, self.config.requests_per_minute
        return min((self.gate.waiting, *filter(None, limits)))

    def _forecast(self, claim: Claim, now: float) -> tuple[float, float]:
        gate = self.gate
        likely, least = gate.forecast(self, claim, 0, 0.0, now)
        ahead = gate.ahead_of(self, claim, gate.lanes_of(self))
        if (rate := self.config.requests_per_minute) and ahead:
            # Each minute takes that many of the calls ahead, and this one goes with the rest.
            minutes, rest = divmod(ahead, rate)
            together = replace(claim, cost=replace(claim.cost, requests=rest + 1))
            firm = max(limiter.least_wait(together, now) for limiter in self.limiters)
            least = max(least, minutes * MINUTE + firm)
        return max(likely, least), least
