"""The one retry loop, which every kind of call goes through."""

import contextvars
import time
from collections.abc import Awaitable, Mapping
from math import inf
from typing import Any, ClassVar, Generic, TypeVar

import anyio

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.failures.errors import Again, AgentError, TimeoutError, ValidationError
from seawall_machines.failures.foreign import wrap_error
from seawall_machines.failures.hints import LIMIT_HEADERS, allowances
from seawall_machines.limits.limiter import EPSILON
from seawall_machines.outcome import Ending, Outcome
from seawall_machines.routing.hedging import SHORTEST, advise
from seawall_machines.routing.progress import CALL, LEASE, TRYING, WAITING, CallState, LeaseState
from seawall_machines.ticket import Payload

from ...providers.apis.conversation import Untranslatable
from ...providers.http.post import Response
from ..actors.lease import Lease
from .ledger import Ledger
from .pinning import was_turned_away
from .recovery import CallRecovery, is_key_replaced

T = TypeVar("T")


class Call(Generic[T]):
    """One call, from its first lease to its answer or its error.

    The caller's own task runs the loop. A hedge is the same loop on the same plan, in a task of the
    runtime, and the first answer ends them all.
    """

    may_hedge: ClassVar[bool] = True
    after_answer: ClassVar[str] = "end"

    def __init__(self, ledger: Ledger, payload: Payload | None = None) -> None:
        ledger.plan.payload = payload = payload or Payload()
        if tenant := ledger.plan.demand.tenant:
            payload.tenant = tenant
        if ledger.plan.home and ledger.session is not None:
            payload.is_in_session = True
        self.ledger = ledger
        self.context = contextvars.copy_context()
        self.answer: tuple[Lease, T] | None = None
        self.recovery: CallRecovery | None = None
        timers = ledger.supervisor.timers
        self.now, self.new_scope = timers.now, timers.new_scope
        self._loops = 1
        self._loop_ended: anyio.Event | None = None
        self._error: AgentError | None = None
        self.state: CallState = TRYING

    # What each kind of call supplies.

    def attempt(self, lease: Lease) -> Awaitable[T]:
        raise NotImplementedError

    def take(self, lease: Lease, result: T, is_answer: bool) -> Awaitable[None]:
        """Deal with an attempt that succeeded, which in a race may not have been the first to."""
        raise NotImplementedError

    def fix(self, lease: Lease, error: AgentError) -> bool:
        """Change the request so that the endpoint will take it, if its refusal says how."""
        return False

    def may_act(self, lease: Lease) -> bool:
        """Whether the provider may do something for this attempt that must not be done twice."""
        return False

    def options(self) -> Mapping[str, Any]:
        return {}

    def headers(self, lease: Lease) -> Mapping[str, str]:
        """The endpoint's credentials, under whatever this call's recovery hooks have set."""
        headers = lease.actor.credentials.headers
        if self.recovery and (extra := self.recovery.headers.get(lease.actor.state.name)):
            return {**headers, **extra}
        return headers

    def observe(self, lease: Lease, response: Response) -> None:
        lease.is_accepted, lease.provider_request_id = response.is_success, response.request_id()
        if self.recovery and self.recovery.has_own_key(lease):
            return  # the headers describe the limits of this call's own key, not the endpoint's
        is_wanted = lease.actor.state.group.throttle.wants_headers(lease)
        if is_wanted and not LIMIT_HEADERS.isdisjoint(response.headers):
            stated = allowances(response.headers, time.time())
            if any(stated):
                lease.actor.handle(EndpointState.headers, lease, stated, lease.is_accepted)

    # The loop.

    async def run(self) -> tuple[Lease, T]:
        try:
            await self._loop(is_first=self.recovery is None)  # a broken stream runs again
            while self._loops:
                self._loop_ended = anyio.Event()
                await self._loop_ended.wait()
        except BaseException:
            self._stop(Ending.ABANDONED)
            self.state = CALL[self.state, "end"]
            self.ledger.close("cancelled")
            raise
        if (answer := self.answer) is None:
            self.state = CALL[self.state, "end"]
            cause = self.ledger.plan.revoked or self._error
            error = self.ledger.final_error(cause or AgentError("the call had no route"))
            self.ledger.close("failure", error)
            raise error
        self.state = CALL[self.state, self.after_answer]
        return answer

    def abort(self, error: AgentError) -> None:
        """End the call from another task."""
        self._stop(Ending.ABANDONED, error)

    async def _loop(self, is_first: bool = False) -> None:
        try:
            while self.state is TRYING and await self._try(is_first):
                is_first = False
        finally:
            self._loops -= 1
            if self._loop_ended:
                self._loop_ended.set()

    async def _try(self, is_first: bool) -> bool:
        """Wait for a lease, make one attempt, and say whether this loop should make another."""
        ledger = self.ledger
        if not is_first and any(each.is_seeking for each in ledger.leases):
            return False  # the plan cannot count a waiting lease, so a call has one at most
        lease = Lease(ledger.plan, self._review, self.new_scope())
        lease.is_hedge = bool(ledger.leases)
        ledger.leases.append(lease)
        results: tuple[T, ...] = ()
        error = None
        try:
            with lease.scope:
                ledger.supervisor.submit(lease, is_first)
                if lease.state is WAITING:
                    await (anyio.Event() if lease.granted is None else lease.granted).wait()
                if not lease.interruption:
                    self._begin(lease)
                    results = (await self.attempt(lease),)
        except Exception as raised:
            error = self.classify(lease, raised)
        except BaseException:
            await self._abandon(lease, Ending.ABANDONED)
            raise
        if results:
            if is_answer := self.state is TRYING:
                self.state, self.answer = CALL[self.state, "answer"], (lease, results[0])
                if len(ledger.leases) > 1:
                    self._outrun(lease)
            await self.take(lease, results[0], is_answer)
            return False
        if error and not lease.interruption:
            return await self._raised(lease, error)
        return await self._interrupted(lease)

    def _begin(self, lease: Lease) -> None:
        endpoint, plan, now = lease.actor.state, lease.plan, lease.sent_at
        lease.key_version = lease.actor.credentials.version
        lease.state, lease.silent_since = LEASE[lease.state, "send"], now
        suspect_silence = endpoint.latency.longest_wait(lease) if lease.is_probe else inf
        due = lease.hedge_after = plan.hedge_after(now, suspect_silence)
        if self.may_hedge and plan.policy.hedge_after is None:
            lease.look_after = SHORTEST
        due = min(due, lease.look_after, endpoint.config.attempt_timeout)
        self.watch(lease, now if lease.is_in_outage else now + due)
        if plan.demand.tenant and not plan.may_use(model := endpoint.config.model):
            raise Untranslatable(f"the tenant may no longer use {model!r}")  # since it was granted

    async def _raised(self, lease: Lease, error: AgentError) -> bool:
        ledger, credentials = self.ledger, lease.actor.credentials
        if isinstance(error, ValidationError):  # nothing was sent
            attempt, _ = ledger.settle(lease, Ending.UNSENT, error)
            if isinstance(error, Untranslatable):
                ledger.attempts.append(attempt)
                ledger.plan.running.remove(lease.actor.state)
                ledger.plan.rule_out(lease.actor.state, error)
            else:
                self._stop(Ending.ABANDONED, error)
            return True
        if error.failure.again is Again.FALLBACK:  # the provider got as far as reading the request
            credentials.accepted(lease.key_version)
        if self._may_repeat(lease, error, "usage" in error.metadata) and self.fix(lease, error):
            await ledger.announce(ledger.settle(lease, Ending.FIXED, error)[0])
            ledger.plan.fixed(lease.actor.state)
            return True
        has_own_key = self.recovery is not None and self.recovery.has_own_key(lease)
        is_ours = not has_own_key and is_key_replaced(ledger, lease, error)
        if error.subtype == "timeout" and error.status is None:  # a timer of the transport's own
            is_ours = ledger.supervisor.timers.stalled(lease.sent_at, self.now()) > 0
        return await self._failed(lease, Ending.FAILED, error, has_own_key, is_ours)

    async def _interrupted(self, lease: Lease) -> bool:
        ending, error = lease.interruption or (Ending.ABANDONED, self.timed_out())
        if self.state is not TRYING or lease.state is not LeaseState.SENT:
            if self.state is TRYING:  # the plan found no route
                self._error = error
            await self._abandon(lease, ending)
            return False
        if ending is Ending.ABANDONED:  # the deadline, or the runtime's closing
            self._stop(ending, error, but=lease)
            ending = Ending.EXPIRED
        return await self._failed(lease, ending, error)

    async def _failed(
        self,
        lease: Lease,
        ending: Ending,
        error: AgentError,
        has_own_key: bool = False,
        is_ours: bool = False,
    ) -> bool:
        ledger = self.ledger
        newer = ledger.leases[ledger.leases.index(lease) + 1 :]
        attempt, outcome = ledger.settle(
            lease, ending, error, has_own_key=has_own_key, is_ours=is_ours
        )
        if self.answer is None and not self._may_repeat(lease, error, outcome.is_billed):
            message = f"{error.message}; not sent again, as the provider may have acted on it"
            self._stop(Ending.ABANDONED, error.replace(message=message, retryable=False))
        await ledger.announce(attempt)
        await self.report_failure(lease, outcome, self.state is not TRYING)
        # If a hedge has already taken over, leave the rest to it.
        return all(other.state is LeaseState.SETTLED or other.interruption for other in newer)

    def _may_repeat(self, lease: Lease, error: AgentError, is_billed: bool) -> bool:
        return not self.may_act(lease) or (was_turned_away(error) and not is_billed)

    async def report_failure(self, lease: Lease, outcome: Outcome, is_final: bool) -> None:
        self.recovery = self.recovery or CallRecovery(self.ledger, self.options())
        await self.recovery.failed(lease, outcome, is_final)

    async def _abandon(self, lease: Lease, ending: Ending) -> None:
        ledger = self.ledger
        if lease.state is WAITING:
            ledger.withdraw(lease)
        elif lease.state is LeaseState.GRANTED:
            ledger.settle(lease, Ending.UNSENT, AgentError())
        else:
            ending = Ending.OUTRUN if ending is Ending.OUTRUN else Ending.ABANDONED
            await ledger.announce(ledger.settle(lease, ending, self.gone_silent(lease))[0])

    def _outrun(self, winner: Lease) -> None:
        for lease in self.ledger.leases:
            lease.outrun_in = self.now() - winner.sent_at
        self._stop(Ending.OUTRUN, but=winner)

    def _stop(
        self, ending: Ending, error: AgentError | None = None, but: Lease | None = None
    ) -> None:
        self.state, self._error = CALL[self.state, "stop"], error
        for lease in self.ledger.leases:
            if lease is not but:
                self.ledger.supervisor.interrupt(lease, ending, error or AgentError())

    # Timers.

    def watch(self, lease: Lease, when: float) -> None:
        timers, deadline = self.ledger.supervisor.timers, lease.demand.deadline
        if lease.timer:
            timers.cancel(lease.timer)
        lease.timer = timers.at(deadline if deadline < when else when, lease.review, lease)

    def silence(self, lease: Lease, now: float) -> float:
        """For how long its endpoint has said nothing, while this process was listening."""
        if lease.state is LeaseState.UNREAD:
            return 0.0
        since = lease.silent_since
        return now - since - self.ledger.supervisor.timers.stalled(since, now)

    def expiry(self, lease: Lease, silence: float, now: float) -> tuple[Ending, AgentError] | None:
        """Why the lease's time is up, if it is."""
        if silence >= lease.actor.state.config.attempt_timeout - EPSILON:
            return Ending.FAILED, self.gone_silent(lease)
        return (Ending.ABANDONED, self.timed_out()) if now >= lease.demand.deadline else None

    def _review(self, lease: Lease) -> None:
        if lease.state is not LeaseState.SENT or lease.interruption:
            return
        now = self.now()
        silence, due = self.silence(lease, now), lease.actor.state.config.attempt_timeout
        if expiry := self.expiry(lease, silence, now):
            lease.interrupt(*expiry)
            return
        if self.may_hedge and self.state is TRYING:
            self._consider_hedge(lease, silence, now)
            outage_ends = silence + self._fallback_due(lease) - now
            due = min(due, lease.hedge_after, lease.look_after, outage_ends)
        self.watch(lease, now + due - silence)

    def _fallback_due(self, lease: Lease) -> float:
        """When to hedge an attempt whose endpoint's circuit has opened since it was sent."""
        health = lease.actor.state.health
        is_open = lease.is_in_outage and health.open_for is not None
        return health.circuit.opened_at + self.ledger.plan.fallback_delay if is_open else inf

    def _consider_hedge(self, lease: Lease, silence: float, now: float) -> None:
        ledger, plan, endpoint = self.ledger, self.ledger.plan, lease.actor.state
        is_ordered = now >= self._fallback_due(lease) - EPSILON
        is_late = is_ordered or silence >= lease.hedge_after - EPSILON
        if not is_late and silence < lease.look_after - EPSILON:
            return
        is_ordered |= is_late and plan.policy.hedge_after is not None
        advice = advise(endpoint, lease, silence, is_late, now)
        if lease.look_after < inf:
            lease.look_after = silence + advice.look_in
        if is_late:
            lease.hedge_after, lease.is_in_outage = silence + plan.hedge_after(now), False
        is_newest = lease is ledger.leases[-1] and len(ledger.leases) == self._loops
        if not ((is_ordered or advice.is_hedged) and is_newest) or self.may_act(lease):
            return
        plan.repeatable = {} if advice.down_since is None else {endpoint: advice.down_since}
        ledger.supervisor.directory_of(plan)
        if not isinstance(plan.route(now), AgentError):
            lease.actor.handle(EndpointState.hedged, lease, silence)
            self._loops += 1
            self.context.run(ledger.supervisor.spawn, self._loop)

    # Errors.

    def classify(self, lease: Lease, raised: Exception) -> AgentError:
        error = wrap_error(raised, now=time.time())
        return lease.actor.credentials.redact(error, self.headers(lease))

    def timed_out(self) -> AgentError:
        return TimeoutError(
            f"the call did not end within its {self.ledger.plan.demand.timeout:g} s"
        )

    def gone_silent(self, lease: Lease) -> AgentError:
        return TimeoutError(f"no output for {self.now() - lease.silent_since:.1f} s")
