"""The messages that change an endpoint's state, and the decision of which waiting call goes next.

Its actor hands it each message and then calls `dispatch`. What should follow is left in `granted`,
`returned`, `to_hedge` and `changes`, and `wake_at` says when to call `dispatch` again.
"""

from math import inf

from ..changes import StateChanged
from ..config import EndpointConfig
from ..failures.errors import FAILURES, AgentError, Effect
from ..health.blame import request_of
from ..health.circuit import CircuitState
from ..health.health import Position
from ..health.latency import Latency
from ..health.retry_budget import RetryBudget
from ..limits.limiter import Claim, Cost, tokens
from ..limits.overload import OverloadState
from ..limits.patience import Patience
from ..records import Allowance, Usage
from ..ticket import Ending, Ticket
from .availability import Availability
from .group import EPSILON, Group
from .queue import Queue

_SHORT_PAUSE = 2.0
_LONG_PAUSE = 60.0
_LOCAL_HOLD = 0.5  # This process is short of something, such as sockets, which soon passes.


class EndpointState(Availability):
    def __init__(self, name: str, config: EndpointConfig, now: float) -> None:
        super().__init__(name, config, now)
        self.granted: list[Ticket] = []
        self.returned: list[Ticket] = []  # These must be routed again.
        self.to_hedge: list[Ticket] = []  # These were on their way when the circuit opened.
        self.changes: list[StateChanged] = []
        self.wake_at = inf

    # Messages.

    def tick(self, now: float) -> None:
        """Time has passed or a permit has come, which may be all that a waiting call needs."""

    def admit(self, ticket: Ticket, now: float) -> None:
        """Grant a first attempt's lease if nothing stands in its way. If not, do nothing."""
        if (
            not (self.queue.order.size or self.suspects.size or self.share)
            and self._wait(ticket, claim := self.claim(ticket, now), now) < EPSILON
            and not ((self._has_limits or self.group) and self._too_large(claim))
            and (self.health.is_closed or not self.health.is_down(ticket.payload, now))
            and not self.is_stalled(ticket.payload, now)
            and self.capacity.confirm(claim)
        ):
            self._grant(ticket, claim, now)

    def enqueue(self, ticket: Ticket, now: float) -> None:
        if ticket in self.queue or ticket in self.awaiting_budget or ticket in self.suspects:
            return
        ticket.queued_at = now
        self.health.demand += not ticket.is_retry
        # The budget protects a failing endpoint. A request that always fails must not drain it.
        is_charged = ticket.is_retry and not self.health.always_fails(ticket.payload)
        (self.awaiting_budget if is_charged else self.queue).add(ticket)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        for queue in (self.queue, self.awaiting_budget, self.suspects):
            queue.discard(ticket)

    def shed(self, now: float) -> None:
        self.counters["shed"] += 1

    def observe(self, ticket: Ticket, stated: tuple[Allowance | None, ...], now: float) -> None:
        self.account.observe(ticket, stated, now)

    def content(self, ticket: Ticket, now: float) -> None:
        """An attempt has its first content."""
        ticket.has_content = True
        seconds = now - ticket.sent_at - ticket.unheard
        self.latency.content(seconds, ticket.payload.is_stream, now)
        self.hedging.content(ticket, seconds)
        self.capacity.slots.learned.content(seconds, ticket.payload.is_stream)
        self.overload.consecutive = 0
        before = self.health.position if ticket.mark.cohort is None else None
        self.health.answered(ticket, now)
        if before:
            self._circuit_moved(before, now)

    def hedged(self, ticket: Ticket, now: float) -> None:
        self.hedging.reserve(ticket, now - ticket.sent_at - ticket.unheard)

    def succeed(self, ticket: Ticket, usage: Usage, seconds: float, now: float) -> None:
        """Settle an answered attempt, of which `seconds` were spent waiting on the endpoint."""
        if ticket.unheard and ticket.unheard > max(1.0, seconds / 2):
            seconds = 0.0  # The time says more about this process than about the endpoint.
        self._release(ticket, usage, self.capacity.cost_of(usage) if ticket.receipts else None, now)
        if not ticket.has_content:
            self.content(ticket, now)
        self.counters["successes"] += 1
        self.health.circuit.succeed(ticket.mark)
        self.budget.answer(len(self.leases))
        self.latency.answer(seconds, usage, now)
        self.hedging.answered(ticket, usage, seconds)
        self.capacity.answered(ticket, usage, seconds, len(self.leases), now)

    def fail(
        self, ticket: Ticket, ending: Ending, error: AgentError, usage: Usage, now: float
    ) -> None:
        """Settle an attempt that ended any other way."""
        used = Cost() if ending is Ending.UNSENT else self.capacity.cost_of(usage)
        may_have_run = ticket.has_content or error.subtype == "timeout" or "usage" in error.metadata
        if ending in (Ending.FAILED, Ending.FIXED) and not may_have_run:
            used = Cost(requests=1)
        self._release(ticket, usage, used, now)
        if ticket.at_stake:
            self.hedging.unanswered(ticket, has_failed=ending is Ending.FAILED)
        if ending is Ending.ABANDONED and now < ticket.demand.deadline:
            self._patience(now).left(now - ticket.demand.began, now)
        # A request that hangs again and again is only one witness that the server is behind.
        is_unanswered = ending is Ending.ABANDONED or error.subtype == "timeout"
        if is_unanswered and not self.health.blame.failures_of(ticket.payload):
            seconds = now - ticket.sent_at - ticket.unheard
            self.capacity.slots.learned.unanswered(ticket, seconds, len(self.leases), now)
        effect = Effect.NONE
        if ending is Ending.FAILED:
            effect = self._take_failure(ticket, error, now)
        elif ending is Ending.EXCUSED:
            self.counters["failures"] += 1
        elif ending is Ending.UNSENT:
            self.counters["requests"] -= 1
        elif ending is Ending.FIXED:
            self.latency.heard()
        elif not ticket.has_content and self.latency.counts_as_hang(
            ticket.sent_at + ticket.unheard, ending, now
        ):
            request, needs = request_of(ticket.payload), FAILURES["timeout"].witnesses
            is_evidence = self.health.blame.failed(request, Effect.COUNT, now, needs=needs)
            effect = Effect.COUNT if is_evidence else Effect.NONE

        before = self.health.position
        if effect is Effect.COUNT or effect is Effect.OPEN:
            self.health.failed(ticket, error, effect, now)
        elif ticket.has_content:
            self.health.circuit.succeed(ticket.mark)
        else:
            self.health.circuit.abandon(ticket.mark, now)
        self._circuit_moved(before, now)

    def pause(
        self,
        seconds: float,
        cause: AgentError,
        now: float,
        holds_others: bool = True,
        tenant: str | None = None,
    ) -> None:
        before = self.overload.state
        if self.overload.pause(seconds, cause.replace(), holds_others, tenant, now):
            for each in self.group.members if self.group else (self,):
                each.overload_moved(before, holds_others, now)

    def overload_moved(self, before: str, holds_others: bool, now: float) -> None:
        overload = self.overload
        is_paused = overload.state is OverloadState.PAUSED
        hold = overload.others if holds_others else overload.failed
        tenant = hold.tenant if is_paused and hold.all_until <= now else None
        until = hold.all_until if tenant is None else hold.until
        cause, wait = (overload.cause, until - now) if is_paused else (None, 0)
        new = overload.state
        self.changes.append(
            StateChanged(self.name, "overload", before, new, cause, wait, holds_others, tenant)
        )
        if is_paused:
            self._return_misplaced(now)

    def pause_for_fleet(self, seconds: float, cause: AgentError, now: float) -> None:
        suspect, tenant = cause.metadata.get("suspect"), cause.metadata.get("tenant")
        if suspect is not None:
            self.health.blame.failed((tenant or "", suspect), cause.failure.effect, now)
        self.pause(seconds, cause, now, suspect is None, tenant)

    def trip(self, seconds: float, cause: AgentError, now: float) -> None:
        before = self.health.position
        self.health.trip(seconds, cause, now)
        self._circuit_moved(before, now)

    def probe_now(self, now: float) -> None:
        """What opened the circuit may have passed."""
        if self.health.circuit.state is CircuitState.OPEN:
            self.health.circuit.probe_at = now

    def refreshed(self, now: float) -> None:
        if self.health.cause.subtype == "invalid_auth":
            self.probe_now(now)

    def reconfigure(self, config: EndpointConfig, is_in_fleet: bool, now: float) -> None:
        self.config, self._has_limits = config, config.has_limits
        self.capacity.draw_on(self._own_account)
        self.capacity.declare(config)
        self.share = self._own_account.share(is_in_fleet and config.has_limits)
        self._draw_on_account()

    def join(self, group: Group | None, now: float) -> None:
        """Move to that group, or out of any, with its waiting calls and the pause in force."""
        if group is self.group:
            return
        if self.group:
            self.group.members.remove(self)
        if group:
            group.members.append(self)
        old, tickets, self.group = self.overload, self.queue.drain(), group
        self.account = group.account if group else self._own_account
        self.overload = self.account.overload
        self._draw_on_account()
        self.queue = Queue(order=group.order if group else None)
        for ticket in tickets:
            self.queue.add(ticket)
        for ticket in self.leases:
            # Each account numbers its own calls.
            ticket.spent, ticket.counted = self.account.spent, self.account.counted
        hold = old.others
        for tenant, until in ((hold.tenant, hold.until), (None, hold.all_until)):
            if old.cause and until > now:
                self.pause(until - now, old.cause, now, True, tenant)

    def _draw_on_account(self) -> None:
        self.capacity.draw_on(self.account, self._own_account.declared() if self.group else ())

    def halt(self) -> None:
        """Drop the queue, which after a crash may hold calls that have left."""
        if self.group:
            self.queue.drain()  # The group's order counts them too.
        self.queue = Queue(order=self.group.order if self.group else None)
        self.awaiting_budget, self.suspects = Queue(), Queue()
        self.wake_at = inf

    def restart(self, now: float) -> None:
        """Drop the queue and what was learned. Leases, the pause and the circuit stay."""
        self.halt()
        self.latency, self.budget = Latency(), RetryBudget(now)
        self.capacity.slots.unlearn()
        self.account.unlearn(now)
        self.counters["restarts"] += 1

    def dispatch(self, now: float) -> None:
        """Grant every lease that is due."""
        if self.group:
            self.group.dispatch(now)
            return
        self.wake_at = self.overload.changes_at
        if now >= self.wake_at or self.awaiting_budget.size:
            self.begin_dispatch(now)
        while (self.queue.size or self.suspects.size) and self.serve(*self.next_call(now), now):
            pass

    # The steps of a dispatch, which a group takes for all its members together.

    def begin_dispatch(self, now: float) -> None:
        if now >= self.overload.changes_at:
            self._advance_overload(now)
        self.wake_at = self.overload.changes_at
        while self.awaiting_budget.size:
            if (wait := self.budget.wait(now)) > EPSILON:
                self.wake_at = min(self.wake_at, now + wait)
                break
            ticket = self.awaiting_budget.head(self.latency.typical, now)
            self.awaiting_budget.serve(ticket)
            self.budget.spend()
            self.queue.add(ticket)

    def serve(self, queue: Queue, ticket: Ticket, now: float) -> bool:
        """Grant that call its lease, or hand it back as too late. Says if a call left the queue."""
        claim = self.claim(ticket, now)
        self.passing.end()
        if (wait := self._wait(ticket, claim, now)) > EPSILON:
            self.hold(queue, wait, now)
            return wait < inf and self._pass(queue, ticket, claim, now)
        self._head_due = -inf
        return self._send(queue, ticket, claim, now)

    def _pass(self, queue: Queue, head: Ticket, held: Claim, now: float) -> bool:
        """Serve a much smaller call, if it is only its size that holds the next one back."""
        if self.blocked(now) > 0 or self.capacity.wait(held.without_tokens, now) > EPSILON:
            return False
        (passing := self.passing).hold(head, held)
        for ticket in queue.ends(passing.tuning.looked_at) if passing.is_open else ():
            if passing.allows(claim := self.claim(ticket, now)):
                if (wait := self._wait(ticket, claim, now)) > EPSILON:
                    self.wake_at = min(self.wake_at, now + wait)
                elif self._send(queue, ticket, claim, now):
                    head.passed_by += tokens(claim.cost)
                    return True
        return False

    def _send(self, queue: Queue, ticket: Ticket, claim: Claim, now: float) -> bool:
        if now > ticket.demand.last_start(self.latency.typical):
            queue.discard(ticket)
            self.returned.append(ticket)
        elif self.capacity.confirm(claim):
            queue.serve(ticket)
            self._grant(ticket, claim, now)
        else:
            return False
        return True

    def hold(self, queue: Queue, wait: float, now: float) -> None:
        lapses_at = self.capacity.slots.learned.lapses_at
        self.wake_at = min(self.wake_at, now + wait, lapses_at if lapses_at > now else inf)
        self._head_due = now + wait if wait < inf and queue is self.queue else -inf

    def own_wait(self, ticket: Ticket, claim: Claim, now: float) -> float:
        """The wait for its circuit, a pause, and the limits that are not its group's."""
        waits = (limiter.wait(claim, now) for limiter in self.capacity.own)
        return max(self.blocked_for(ticket.payload, now), self._tenants_wait(ticket, now), *waits)

    def next_call(self, now: float) -> tuple[Queue, Ticket]:
        """The call whose turn it is, unless it waits for something that holds only its tenant."""
        source, ticket = self._due(now)
        skipped: list[str] = []
        while (wait := self._tenants_wait(ticket, now)) > EPSILON:
            skipped.append(ticket.payload.tenant)
            others = ((each, each.first_but(skipped)) for each in (self.queue, self.suspects))
            if (other := next(((each, first) for each, first in others if first), None)) is None:
                break
            self.hold(source, wait, now)
            source, ticket = other
        return source, ticket

    def _tenants_wait(self, ticket: Ticket, now: float) -> float:
        payload, tenant, overload = ticket.payload, ticket.payload.tenant, self.overload
        wait = self.health.wait(payload, now) if self.health.only == tenant else 0.0
        if tenant in (overload.failed.only(now), overload.others.only(now)):
            wait = max(wait, self.pause_wait(payload, now))
        for limiter in self.capacity.limiters():
            if limiter.only(now) == tenant:
                wait = max(wait, limiter.wait(self.claim(ticket, now), now))
        return wait

    def _due(self, now: float) -> tuple[Queue, Ticket]:
        """While failures hold calls back, it is one with the fewest."""
        queue, suspects, overload = self.queue, self.suspects, self.overload
        is_probing = not self.health.is_closed
        if not is_probing and overload.paused_until <= max(now, overload.others.until):
            if suspects.size:
                for ticket in suspects:
                    queue.add(ticket)
                self.suspects = Queue()
            head = queue.head(self.latency.typical, now, self._patience(now).seconds)
            return queue, self._stand_in(head, now)
        while True:
            # Bad requests come in runs, so the newest is the least like those that have failed.
            source = queue if queue.size else suspects
            rank, ticket = source.highest(newest=is_probing and source is queue)
            failures = self.health.blame.failures_of(ticket.payload)
            if failures == (0 if source is queue else -rank):
                return source, ticket
            source.discard(ticket)
            if failures:
                suspects.add(ticket, -failures)
            else:
                queue.add(ticket)

    def _patience(self, now: float) -> Patience:
        """How long callers seem to wait, once those that are still here have had their say."""
        patience = self.capacity.slots.learned.patience
        for tickets in (self.leases, self.queue):
            if oldest := next(iter(tickets), None):
                patience.stayed(now - oldest.demand.began, now)
        return patience

    def _stand_in(self, head: Ticket, now: float) -> Ticket:
        """Who takes that call's turn: itself, unless it waited while nothing got through.

        Then it may be one of a run of bad requests. The turn goes to the newest call of the same
        priority and tenant that has not failed here.
        """
        account, failures_of = self.account, self.health.blame.failures_of
        if head.queued_at > account.refused_until or head.rank != account.refused_priority:
            return head
        if now > account.refused_until + self.queue.order.tuning.passed_over:
            return head
        return next((t for t in self.queue.newest_like(head) if not failures_of(t.payload)), head)

    def claim(self, ticket: Ticket, now: float) -> Claim:
        demand, has_waited = ticket.demand, ticket.queued_at < now
        has_turn = self.queue.size > 0 and self.queue.order.has_above(demand.priority)
        return self.capacity.claim(
            demand, len(self.leases), has_turn, has_waited, now, ticket.payload
        )

    def _wait(self, ticket: Ticket, claim: Claim, now: float) -> float:
        wait = self.capacity.wait(claim, now)
        return max(wait, self.blocked_for(ticket.payload, now)) if self.blocked(now) > 0 else wait

    def _grant(self, ticket: Ticket, claim: Claim, now: float) -> None:
        if self.health.is_closed:
            self.health.begin(ticket, now)
        else:
            before = self.health.position
            self.health.begin(ticket, now)
            self._circuit_moved(before, now)
        ticket.sent_at = now
        ticket.load = len(self.leases) + 1
        self.capacity.take(ticket, claim, now)
        self.latency.sent(now)
        if not ticket.is_retry:
            self.budget.first_attempt(ticket.load)
        self.counters["requests"] += 1
        self.leases[ticket] = None
        self.granted.append(ticket)

    def _release(self, ticket: Ticket, usage: Usage, used: Cost | None, now: float) -> None:
        del self.leases[ticket]
        if usage.total_tokens:
            self.usage += usage
        for limiter, receipt in ticket.receipts:
            limiter.settle(receipt, used, now)

    def _take_failure(self, ticket: Ticket, error: AgentError, now: float) -> Effect:
        effect, in_flight = error.failure.effect, len(self.leases)
        if error.subtype != "timeout":
            self.latency.heard()
        if effect is Effect.HOLD:
            self.capacity.hold(in_flight, _LOCAL_HOLD, now)
            return effect
        if error.subtype != "stale_socket":
            self.counters["rate_limited" if effect is Effect.SLOW_DOWN else "failures"] += 1
        if effect is Effect.NONE:
            return effect
        if effect is Effect.COUNT and error.retryable:
            self.health.blame.count(ticket, has_failed=True)
        is_repeat = self.health.blame.is_repeat(ticket)
        # A limit on tokens has nothing against one request but its size.
        is_usual = error.metadata.get("limit") == "tokens" and self.capacity.has_answered_like(
            ticket
        )
        tenant, _ = request = request_of(ticket.payload)
        is_evidence = self.health.blame.failed(
            request, effect, now, not is_usual, error.failure.witnesses
        )
        if not is_evidence or error.metadata.get("is_own"):
            error.metadata["is_own"] = True  # Any wait that it asks for is this call's alone.
            if effect is Effect.SLOW_DOWN:
                self.account.pace.disregard(ticket.tokens)
            return Effect.NONE
        # A wait is obeyed by all. But a request that met it before cannot renew it for the rest,
        # and a long one needs a second request's word, as a spent quota does.
        is_long = (error.wait_hint or 0.0) > _LONG_PAUSE
        is_alone = self.health.blame.witnesses(effect, tenant) <= 1
        holds_others = not is_repeat and not (is_long and is_alone)
        if is_long and not holds_others:
            error = error.replace(metadata=error.metadata | {"suspect": ticket.payload.fingerprint})
        if error.failure.type == "overload":
            self.overload.consecutive += 1
        if effect is Effect.SLOW_DOWN:
            may_be_own = is_repeat and (is_alone or (error.wait_hint or 0.0) > _SHORT_PAUSE)
            may_be_own &= not self.health.blame.is_only_unlucky(ticket.payload, now)
            pause = self.capacity.rejected(
                ticket, error, may_be_own, in_flight, self.latency.typical, now
            )
            if pause or self.overload.state is OverloadState.NORMAL:
                self.pause(pause, error, now, holds_others, tenant)
        elif error.failure.type == "overload" and error.wait_hint:
            self.pause(error.wait_hint, error, now, holds_others, tenant)
        return effect

    def _advance_overload(self, now: float) -> None:
        before = self.overload.state
        self.overload.advance(now)
        if self.overload.state is OverloadState.NORMAL:
            self.account.pace.forget(now)
        for each in self.group.members if self.group else (self,):
            each.overload_moved(before, False, now)

    def _circuit_moved(self, before: Position, now: float) -> None:
        health = self.health
        (old, held_others, held), (new, holds_others, tenant) = before, health.position
        is_confirmed_now = holds_others and (not held_others or tenant != held)
        if new is old and not is_confirmed_now:
            return
        cause, wait = health.cause if new is CircuitState.OPEN else None, health.circuit.wait(now)
        self.changes.append(
            StateChanged(self.name, "circuit", old, new, cause, wait, holds_others, tenant)
        )
        if cause:
            self._return_misplaced(now, is_down=True)
            # A spent quota or a stale key refuses new calls, and says nothing of those under way.
            if (is_confirmed_now or old is CircuitState.CLOSED) and cause.retryable:
                self.to_hedge += (
                    ticket
                    for ticket in self.leases
                    if not ticket.has_content and health.is_down(ticket.payload, now)
                )

    def _return_misplaced(self, now: float, is_down: bool = False) -> None:
        """Hand back the waiting calls that should now go elsewhere, or give up."""
        is_final = is_down and not self.health.cause.retryable
        self.returned += (
            ticket
            for queue in (self.queue, self.awaiting_budget, self.suspects)
            for ticket in queue
            if (wait := self.blocked_for(ticket.payload, now))
            and (is_final or now + wait > ticket.leave_at or (is_down and ticket.has_choice))
        )
