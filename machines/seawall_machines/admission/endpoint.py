"""An endpoint's state, and the messages that change it.

Its actor hands it each message and then has its group dispatch. What should follow is left in
`granted`, `returned`, `to_hedge` and `changes`.
"""

from collections import Counter, defaultdict
from itertools import islice
from math import inf

from ..audience import EVERYONE, Audience
from ..changes import StateChanged
from ..config import FOREGROUND, EndpointConfig
from ..failures.errors import AgentError, Effect, Fault
from ..health.blame import Request, weight_against
from ..health.circuit import CLOSED, CircuitState
from ..health.health import Health
from ..health.hedge_budget import HedgeBudget
from ..health.retry_budget import RetryBudget
from ..latency import MANY, Latency
from ..limits.backlog import BacklogWindow
from ..limits.deadlines import GuessedDeadline
from ..limits.declared import Declared
from ..limits.limiter import Limiter
from ..limits.slots import Slots
from ..limits.warming import Warming
from ..limits.working_set import WorkingSet
from ..outcome import ANSWERED, Ending, Outcome
from ..prompts.cache import NO_SAVING, Cache
from ..prompts.counting import counts
from ..prompts.estimates import Estimates
from ..prompts.index import LIFETIME, SHORTEST, PrefixIndex
from ..records import Allowance, Usage
from ..ticket import Claim, Cost, Demand, Payload, Ticket
from ..tuning import Tuning
from .group import Group
from .outlook import Outlook
from .queue import Queue, is_full

_MOSTLY_WELL = 0.2  # An endpoint that fails more calls than this is no refuge from another.
_LOOKED_AT = 30  # The newest open calls show whose calls hang.


class EndpointState:
    def __init__(
        self,
        name: str,
        config: EndpointConfig,
        tuning: Tuning,
        now: float,
        index: PrefixIndex | None = None,
    ) -> None:
        self.name = name
        self.tuning = tuning
        self.leases: dict[Ticket, None] = {}
        self.arriving: Counter[str] = Counter()  # By tenant: calls in its mailbox count as queued.
        self.counters: defaultdict[str, int] = defaultdict(int)
        self.usage = Usage()
        self.overloads = 0  # Such failures since the last answer.
        self.health = Health(tuning)
        self.estimates = Estimates()
        self.cache = Cache(name, index or PrefixIndex(), tuning)
        self.hedges = HedgeBudget(tuning)
        self.declared = Declared(name, lambda: len(self.leases))
        self.group = Group("", tuning, now)
        self.group.members.append(self)
        self.config = config
        self._learn_afresh(now)
        self.reconfigure(config, False, now)
        self._circuit: tuple[CircuitState, Audience | None] = CLOSED, None  # As last announced.

        self.granted: list[Ticket] = []
        self.returned: list[Ticket] = []  # These must be routed again.
        self.to_hedge: list[Ticket] = []  # These were on their way when the circuit opened.
        self.changes: list[StateChanged] = []

    def _learn_afresh(self, now: float) -> None:
        self.latency, self.deadline = Latency(), GuessedDeadline()
        self.slots = Slots(self.latency, self.deadline, self.tuning)
        self._learned: list[Limiter] = [self.health, self.slots]
        if self.tuning.retry_budget:
            self._learned.append(RetryBudget(now))
        if self.tuning.warming:
            self._learned.append(Warming(self.cache, self.latency))
        self._window: BacklogWindow | None = None
        self._working_set: WorkingSet | None = None
        self._relist()

    def _relist(self) -> None:
        """One client can neither slow a hosted provider nor fill its cache."""
        is_own, latency = not self.config.hosted, self.latency
        if not (is_own and self.tuning.backlog_window) or self.config.max_concurrency:
            self._window = None
        elif self._window is None:
            self._window = BacklogWindow(latency, lambda: bool(self.group.throttle.advertised))
        has_room = is_own and self.tuning.working_set
        self._working_set = (self._working_set or WorkingSet(latency)) if has_room else None
        of_backlog = [each for each in (self._window, self._working_set) if each]
        self.limiters = [*self._learned, *self.declared.limiters, *of_backlog]

    # The life of an attempt.

    def admit(self, ticket: Ticket, now: float) -> None:
        """Grant a first attempt's lease if nothing stands in its way. If not, do nothing."""
        if not self.config.enabled:
            return
        claim = self.claim(ticket, now)
        may_be_unfit = self.declared.limiters or self.group.declared.limiters
        if self._down_since(claim, now) == inf and not (may_be_unfit and self._too_large(claim)):
            self.group.admit(self, ticket, claim, now)

    def enqueue(self, ticket: Ticket, now: float) -> None:
        if ticket not in self.group.queue.lane_of:
            if ticket.demand.prompt_tokens >= SHORTEST:
                # A provider's cache goes by time, and one's own by whatever is sent in between.
                is_timed = self.config.hosted or ticket.demand.priority >= FOREGROUND.priority
                ticket.cools_at = now + LIFETIME / 2 * is_timed
            self.group.enqueue(self, ticket, now)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        self.group.queue.discard(ticket)
        self.cache.forget(ticket)

    def headers(
        self, ticket: Ticket, stated: tuple[Allowance | None, ...], is_accepted: bool, now: float
    ) -> None:
        self.group.throttle.read_headers(ticket, stated, is_accepted, now)
        self.group.relist()

    def content(self, ticket: Ticket, seconds: float, now: float) -> None:
        """An attempt has its first content, after that long."""
        ticket.has_content, self.overloads = True, 0
        self.latency.began(ticket, seconds, now)
        self.health.answered(ticket, now)
        if ticket.payload.is_indexed:
            self.cache.began(ticket, self.estimates.scale, now)
        if ticket.payload.is_stream:
            self.slots.learned.stream_began(seconds)
        if self._circuit[1]:
            self._announce_circuit(now)

    def hedged(self, ticket: Ticket, silence: float, now: float) -> None:
        self.hedges.reserve(ticket, silence, self.latency)

    def settle(self, outcome: Outcome, now: float) -> None:
        """The one way in which an attempt ends."""
        ticket, usage = outcome.ticket, outcome.usage
        del self.leases[ticket]
        if usage.input_tokens or usage.output_tokens:
            self.usage += usage
        if outcome.ending is ANSWERED:
            self.counters["successes"] += 1
            if not ticket.has_content:
                self.content(ticket, outcome.seconds, now)
            ahead = ticket.claim.in_flight + 1
            self.latency.answered(outcome.seconds, usage.work, ahead, outcome.in_flight, now)
            self.estimates.learn(ticket.demand, ticket.payload, usage)
            if ticket.payload.is_indexed and usage.input_tokens and not usage.estimated:
                self.cache.learn(ticket, usage, now)
            self.deadline.answered(now - ticket.demand.began, now)
        else:
            self.cache.forget(ticket, outcome.ending in (Ending.EXPIRED, Ending.ABANDONED))
            self._unanswered(outcome, now)
        self.hedges.observe(outcome)
        self.group.observe(self, outcome, now)
        if self.health.open_for or self._circuit[1]:
            self._announce_circuit(now)

    def _unanswered(self, outcome: Outcome, now: float) -> None:
        ending, error, demand = outcome.ending, outcome.error, outcome.ticket.demand
        if ending is Ending.UNSENT:
            self.counters["requests"] -= 1
        elif ending is Ending.ABANDONED and now < demand.deadline and self.tuning.guessed_deadlines:
            self._guessed_deadline(now).left(now - demand.began, now)
        elif error and ending in (Ending.FAILED, Ending.FIXED) and error.subtype != "timeout":
            self.latency.heard()
        if error and ending is Ending.FAILED and error.failure.fault is not Fault.OURS:
            is_limit = (
                error.failure.effect is Effect.SLOW_DOWN and outcome.fault is not Fault.TENANT
            )
            self.counters["rate_limited" if is_limit else "failures"] += 1
            self.overloads += error.failure.type == "overload" and outcome.effect is not Effect.NONE

    # What its gate asks.

    def claim(self, ticket: Ticket, now: float) -> Claim:
        return self._claim(
            ticket.demand, ticket.payload, now, ticket.queued_at < now, ticket.is_retry
        )

    def _claim(
        self, demand: Demand, payload: Payload, now: float, has_waited: bool, is_retry: bool
    ) -> Claim:
        output, limit = self.estimates.output, demand.output_limit
        output = output if limit is None or output < limit else limit
        scale = self.estimates.scale if payload.is_text else 1
        prompt, cached = demand.prompt_tokens * scale, 0.0
        if demand.prompt_tokens >= SHORTEST and self.cache.is_trusted:
            # What is cached has been counted, so only the rest needs a guess.
            guessed, cached = self.cache.warm(demand, payload, now)
            prompt = cached + max(0, demand.prompt_tokens - guessed) * scale
            cached *= self.tuning.cache_estimates
        free = cached and self._uncounted(cached)
        return Claim(
            Cost(1, prompt - free, output),
            demand,
            payload,
            free,
            counts(prompt, cached, output, limit),
            len(self.leases),
            self.group.reserve(demand, now),
            has_waited,
            self.health.blame.failures_of(payload),
            is_retry,
        )

    def cost_of(self, usage: Usage) -> Cost | None:
        if usage.estimated or not (usage.input_tokens or usage.output_tokens):
            return None  # A guess is no reason to give back what was reserved.
        free = usage.cached_tokens and self._uncounted(min(usage.cached_tokens, usage.input_tokens))
        return Cost(1, usage.input_tokens - free, usage.output_tokens)

    def _uncounted(self, cache_reads: float) -> float:
        """Until headers show it: providers that cache only when asked leave the reads out."""
        if (is_counted := self.group.throttle.counts_cache_reads) is None:
            is_counted = not (self.config.dialect == "anthropic" or self.cache.has_been_written)
        return 0 if is_counted else cache_reads

    def lateness(self, oldest: Ticket, now: float) -> float:
        tenant = oldest.payload.tenant
        is_shut = self.health.open_for in (EVERYONE, Audience(tenant))
        if is_shut or self.group.throttle.pace.refuses(tenant, now):
            return inf if self.tuning.newest_when_stuck else 0.0
        demand, deadline = oldest.demand, self._guessed_deadline(now)
        deadline.stayed(now - demand.began, now)
        due = demand.began + min(demand.timeout, deadline.seconds) - self.latency.typical
        return self.group.lateness(oldest, due, now)

    def turns_away(self, ticket: Ticket, now: float) -> bool:
        is_too_late = now > ticket.demand.last_start(self.latency.typical)
        if must_leave := is_too_late or not self.config.enabled:
            self.returned.append(ticket)
        return must_leave

    def begin(self, ticket: Ticket, now: float) -> None:
        self.leases[ticket] = None
        self.counters["requests"] += 1
        self.latency.sent(ticket)
        if ticket.demand.prompt_tokens >= SHORTEST:
            self.cache.begin(ticket, now)
        self.granted.append(ticket)
        if ticket.is_probe:
            self._announce_circuit(now)

    def _guessed_deadline(self, now: float) -> GuessedDeadline:
        """Once the oldest caller that is still here has had its say."""
        if oldest := next(iter(self.leases), None):
            self.deadline.stayed(now - oldest.demand.began, now)
        return self.deadline

    # What routing asks.

    @property
    def in_flight(self) -> int:
        return len(self.leases)

    @property
    def waiting(self) -> int:
        return sum(lane.size for lane in self.group.lanes_of(self))

    @property
    def queued(self) -> int:
        return self.waiting + self.arriving.total()

    @property
    def is_healthy(self) -> bool:
        is_open_to_all = self.config.enabled and self.health.open_for is None
        return is_open_to_all and self.health.blame.failure_share() < _MOSTLY_WELL

    def is_behind(self, since: float) -> bool:
        """Whether it is a server of one's own, with many calls that have been open since then."""
        ticket = next(islice(self.leases, MANY - 1, None), None)
        return not self.config.hosted and ticket is not None and ticket.sent_at < since

    def is_silent(self, now: float) -> bool:
        """Whether many of its calls hang now. It need never have answered one."""
        return self.latency.unanswered(now) in self.leases

    def glance(self, demand: Demand, payload: Payload, now: float) -> Outlook:
        """Its load, its speed and its cache, as if nothing could make a call wait."""
        queued = self.queued if self.group.queue.lanes or self.arriving else 0
        seconds, pace = self.latency.expected(payload.is_stream)
        calls, saving = len(self.leases) + queued, NO_SAVING
        if demand.prompt_tokens >= SHORTEST:
            output = min(self.estimates.output, demand.output_limit or inf)
            saving = self.cache.saving(demand, payload, output, now)
        return Outlook(
            queued=queued,
            load=calls / self.config.weight,
            seconds=seconds,
            pace=pace * self.tuning.replica_speed,
            saving=saving,
        )

    def outlook(self, demand: Demand, payload: Payload, now: float) -> Outlook:
        if not self.config.enabled:
            return Outlook(is_disabled=True)
        health, latency, group, in_flight = self.health, self.latency, self.group, len(self.leases)
        claim = self._claim(demand, payload, now, False, False)
        pause_wait, circuit_wait = group.throttle.wait(claim, now), health.wait(claim, now)
        coming, own = self.arriving.total(), self.arriving.get(payload.tenant, 0)
        ahead = min(coming, (own + 1) * len(self.arriving))
        backlog, least_wait = group.forecast(self, claim, ahead, latency.typical, now)
        glance, limit = self.glance(demand, payload, now), self.config.max_queue
        if has_no_room := glance.queued >= limit and pause_wait + circuit_wait + backlog > 0:
            lanes = [
                lane for lane in group.lanes_of(self) if claim.failures or not lane.key.failures
            ]
            has_no_room = is_full(lanes, demand, limit, coming, own)
        return Outlook(
            self._too_large(claim),
            has_no_room,
            in_flight,
            glance.queued,
            glance.load,
            pause_wait,
            group.overload.cause,
            circuit_wait,
            health.cause if health.holds(claim, now) else None,
            self._down_since(claim, now),
            health.circuit.state is CircuitState.HALF_OPEN,
            backlog,
            least_wait,
            latency.typical,
            glance.seconds,
            glance.pace,
            latency.answered_at,
            claim.failures > 0
            and health.blame.fails_several(in_flight > 0 and not health.open_for),
            glance.saving,
            group.standing(self, claim, now),
        )

    def _too_large(self, claim: Claim) -> str:
        return self.declared.too_large(claim) or self.group.declared.too_large(claim)

    def _down_since(self, claim: Claim, now: float) -> float:
        """Finite if its circuit is open, or if many calls hang and not only another tenant's."""
        if self.health.open_for and self.health.is_down(claim, now):
            return self.health.circuit.opened_at
        if len(self.leases) < MANY or (since := self.latency.stalled_since(now)) == inf:
            return inf
        tenants = (each.payload.tenant for each in islice(reversed(self.leases), _LOOKED_AT))
        is_stalled = weight_against(claim.payload.tenant, tenants) >= MANY and self.tuning.stalls
        return since if is_stalled else inf

    # What follows a pause or an open circuit.

    def _announce_circuit(self, now: float) -> None:
        health = self.health
        (old, held), new, audience = self._circuit, health.circuit.state, health.open_for
        self._circuit = new, audience
        holds_others = audience is not None and not audience.only_failed
        is_wider = holds_others and audience != held
        if new is old and not is_wider:
            return
        cause, wait = health.cause if new is CircuitState.OPEN else None, health.circuit.wait(now)
        tenant = audience.tenant if audience else None
        self.changed(
            StateChanged(self.name, "circuit", old, new, cause, wait, holds_others, tenant), now
        )
        # A spent quota or a stale key refuses new calls, and says nothing of those under way.
        if cause and cause.retryable and (is_wider or old is CLOSED) and self.tuning.outage_hedges:
            silent = (each for each in self.leases if not each.has_content)
            self.to_hedge += (each for each in silent if health.is_down(self.claim(each, now), now))

    def changed(self, change: StateChanged, now: float) -> None:
        """Report it, and hand back the waiting calls that should now go elsewhere, or give up."""
        self.changes.append(change)
        if change.cause is None:
            return
        is_down = change.machine == "circuit"
        for ticket in self.group.tickets_of(self):
            must_leave = is_down and (ticket.has_choice or not change.cause.retryable)
            if must_leave or now + change.wait > ticket.leave_at:
                claim = self.claim(ticket, now)
                wait = max(self.health.wait(claim, now), self.group.throttle.wait(claim, now))
                if wait and (must_leave or now + wait > ticket.leave_at):
                    self.returned.append(ticket)

    # Messages from the supervisor and the fleet.

    def tick(self, now: float) -> None:
        """Time has passed or a permit has come, which may be all that a waiting call needs."""

    def shed(self, now: float) -> None:
        self.counters["shed"] += 1

    def suspect(self, request: Request, cause: AgentError, now: float) -> None:
        """That request has failed here in another process."""
        self.health.blame.failed(request, cause.failure, True, now)

    def trip(self, seconds: float, cause: AgentError, audience: Audience, now: float) -> None:
        self.health.trip(seconds, cause, audience, now)
        self._announce_circuit(now)

    def pause(self, seconds: float, cause: AgentError, audience: Audience, now: float) -> None:
        self.group.overload.pause(seconds, cause, audience, now)

    def probe_now(self, now: float) -> None:
        """What opened the circuit may have passed."""
        if self.health.circuit.state is CircuitState.OPEN:
            self.health.circuit.probe_at = now

    def refreshed(self, now: float) -> None:
        if self.health.cause.subtype == "invalid_auth":
            self.probe_now(now)

    def reconfigure(self, config: EndpointConfig, is_in_fleet: bool, now: float) -> None:
        self.config = config
        self.cache.reconfigure(config)
        self.declared.change(config, is_in_fleet)
        self._relist()

    def join(self, group: Group | None, now: float) -> None:
        """Move to that group, or to one of its own, with its queue and the pause in force."""
        old = self.group
        if group is old or not (group or old.name):
            return
        old.members.remove(self)
        self.group = group or Group("", self.tuning, now)
        self.group.members.append(self)
        for ticket in [*old.tickets_of(self)]:
            self.group.queue.add(ticket, old.queue.lane_of[ticket].key)
            old.queue.discard(ticket)
        overload = old.overload
        for hold, only_failed in ((overload.others, False), (overload.failed, True)):
            for tenant, until in ((hold.tenant, hold.until), (None, hold.all_until)):
                if overload.cause and until > now:
                    self.pause(until - now, overload.cause, Audience(tenant, only_failed), now)

    def halt(self) -> None:
        """Drop its part of the queue, which after a crash may hold calls that have left."""
        before, self.group.queue = self.group.queue, Queue()
        for ticket, lane in before.lane_of.items():
            if lane.key.member is not self:
                self.group.queue.add(ticket, lane.key)

    def restart(self, now: float) -> None:
        """Drop the queue and what was learned. Leases, the pause and the circuit stay."""
        self.halt()
        self._learn_afresh(now)
        self.group.throttle.unlearn(now)
        self.group.relist()
        self.counters["restarts"] += 1
