"""The parts of an endpoint's state, and what routing and statistics read from them."""

from collections import Counter
from itertools import islice
from math import inf

from ..config import EndpointConfig, Limits
from ..health.blame import weight_against
from ..health.circuit import CircuitState
from ..health.health import Health
from ..health.hedging import Hedging
from ..health.latency import MANY, Latency
from ..health.retry_budget import RetryBudget
from ..limits.account import Account
from ..limits.capacity import Capacity
from ..limits.limiter import Claim, Line
from ..limits.share import Share
from ..records import Usage
from ..ticket import Demand, Payload, Ticket
from .costs import too_large
from .group import Group
from .outlook import Outlook
from .passing import Passing
from .queue import Queue

_MOSTLY_WELL = 0.2  # An endpoint that fails more calls than this is no refuge from another.
_LOOKED_AT = 30  # The newest open calls show whose calls hang.


class Availability:
    def __init__(self, name: str, config: EndpointConfig, now: float) -> None:
        self.name = name
        self.config = config
        self.health = Health()
        self.group: Group | None = None
        self.account = self._own_account = Account(now)  # In a group, `account` is the group's.
        self.overload = self.account.overload
        self.capacity = Capacity(self.account)
        self.capacity.declare(config)
        self._has_limits = config.has_limits
        self.leases: dict[Ticket, None] = {}
        self.counters: Counter[str] = Counter()
        self.usage = Usage()
        self.queue = Queue()
        self.awaiting_budget = Queue()  # Retries wait here for the retry budget.
        self.suspects = Queue()  # Requests that have failed wait here while others go first.
        self.latency = Latency()
        self.hedging = Hedging(now)
        self.budget = RetryBudget(now)
        self.share: Share | None = None  # Set if its declared limits hold for a fleet.
        self.arriving = 0  # Routing must count the calls in its mailbox as queued.
        self._arriving: Counter[str | None] = Counter()  # The same, by tenant.
        self._head_due = -inf  # When the next call may go, if time alone holds it back.
        self.passing = Passing()

    @property
    def load(self) -> float:
        return (len(self.leases) + self.queue.size + self.arriving) / self.config.weight

    @property
    def is_healthy(self) -> bool:
        return self.health.is_closed and self.health.blame.failure_share() < _MOSTLY_WELL

    def slowness(self, is_stream: bool) -> float:
        return self.latency.slowness(is_stream)

    def blocked(self, now: float) -> float:
        """Seconds until neither the circuit nor a pause holds back any call."""
        circuit, pause = self.health.circuit.wait(now), self.overload.paused_until - now
        return pause if pause > circuit else circuit

    def pause_wait(self, payload: Payload, now: float) -> float:
        overload = self.overload
        if overload.paused_until <= now:
            return 0.0
        hold = overload.failed if self.health.blame.failures_of(payload) else overload.others
        return max(0.0, hold.until_for(payload.tenant) - now)

    def is_stalled(self, payload: Payload, now: float) -> bool:
        """Whether many calls hang, and not only those of one other tenant."""
        if not self.latency.is_stalled(len(self.leases), now):
            return False
        newest = islice(reversed(self.leases), _LOOKED_AT)
        return weight_against(payload.tenant, (each.payload.tenant for each in newest)) >= MANY

    def singled_out(self, now: float) -> set[str]:
        """The tenants that their own failures hold back, whom other tenants' calls may pass."""
        overload = self.overload
        held = [self.health.only, overload.failed.only(now), overload.others.only(now)]
        held += [limiter.only(now) for limiter in self.capacity.limiters()]
        return {tenant for tenant in held if tenant is not None}

    def blocked_for(self, payload: Payload, now: float) -> float:
        return max(self.health.wait(payload, now), self.pause_wait(payload, now))

    @property
    def queued(self) -> int:
        return self.queue.size + self.awaiting_budget.size + self.suspects.size + self.arriving

    @property
    def in_flight(self) -> int:
        return len(self.leases)

    @property
    def waiting(self) -> int:
        return self.queue.size

    @property
    def limits(self) -> Limits:
        return self.config

    def _too_large(self, claim: Claim) -> str:
        why, group = too_large(claim, self.config, self.name), self.group
        return too_large(claim, group.limits, group.name) if group and not why else why

    def outlook(self, demand: Demand, payload: Payload, now: float) -> Outlook:
        health, latency, in_flight = self.health, self.latency, len(self.leases)
        pause_wait, circuit_wait = self.pause_wait(payload, now), health.wait(payload, now)
        coming, own_coming = self.arriving, self._arriving.get(demand.tenant, 0)
        passed = self.singled_out(now) - {payload.tenant} if self.queue.size else ()
        ahead = self.queue.ahead_of(demand, passed)
        ahead += min(coming, (own_coming + 1) * len(self._arriving))
        claim = self.capacity.claim(demand, in_flight, False, False, now, payload)
        line = Line(ahead, self.queue.size, latency.typical)
        if self.group:
            backlog, least_wait = self.group.forecast(self.capacity, claim, line, now)
        else:
            backlog, least_wait = self.capacity.forecast(claim, line, now)
        if ahead and self.queue.size and not (passed or self.passing.allows(claim)):
            backlog = max(backlog, self._head_due - now)
        if self.suspects.size and health.blame.failures_of(payload):
            coming, own_coming = coming + self.suspects.size, own_coming + self.suspects.size
        is_full = self.queue.is_full(demand, self.config.max_queue, coming, own_coming)
        return Outlook(
            self._too_large(claim),
            is_full and pause_wait + circuit_wait + backlog > 0,
            in_flight,
            self.queue.size + self.arriving,
            self.load,
            pause_wait,
            self.overload.cause,
            circuit_wait,
            health.cause if health.is_open_for(payload) else None,
            health.circuit.opened_at if health.is_down(payload, now) else inf,
            health.circuit.state is CircuitState.HALF_OPEN,
            backlog,
            least_wait,
            latency.typical,
            latency.answered_at,
            latency.silent_since if self.is_stalled(payload, now) else inf,
            health.worthwhile_tries(payload, in_flight > 0),
        )

    def expect(self, ticket: Ticket, change: int) -> None:
        """Count a call into its mailbox, or out of it."""
        self.arriving += change
        self._arriving[tenant := ticket.demand.tenant] += change
        if not self._arriving[tenant]:
            del self._arriving[tenant]
