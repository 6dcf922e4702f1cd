"""One call's books: the leases that it has, and the record of how each ended."""

from collections.abc import Mapping
from math import inf
from typing import Any, Literal

import anyio
from msgspec.structs import replace

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.admission.settlement import outcome_of
from seawall_machines.failures.billing import may_be_billed, with_prompt
from seawall_machines.failures.errors import AgentError, Attempt, Result
from seawall_machines.money.meter import Fate, fate_of
from seawall_machines.outcome import ANSWERED, Ending, Outcome
from seawall_machines.records import Usage, plain
from seawall_machines.routing.plan import Plan
from seawall_machines.routing.progress import WAITING, LeaseState
from seawall_machines.routing.routes import Replica

from ..actors.lease import Lease
from ..actors.supervisor import Supervisor
from ..telemetry.events import CallEnded
from ..telemetry.otel import is_traced
from .hooks import HasHooks, notify_to_the_end
from .options import CallKeywords
from .origin import current_origin, end_user, new_request_id
from .scope import current_scope

NO_USAGE = Usage()
_WHOLE = Fate.WHOLE  # Every call asks, and Python 3.11 is slow to find it in its class.
_FREE = Usage(cost=0.0)
_RESULTS: dict[Ending, Result] = {
    Ending.ANSWERED: "success",
    Ending.FAILED: "failure",
    Ending.EXPIRED: "failure",
    Ending.FIXED: "fixed",
    Ending.ABANDONED: "cancelled",
    Ending.OUTRUN: "cancelled",
    Ending.UNSENT: "skipped",
}
_LAST_WORDS = 5.0  # how long `post_attempt` may hold up a cancelled caller


class Ledger:
    key: str | None = None
    user: str | None = None
    first_content: float | None = None

    def __init__(
        self,
        supervisor: Supervisor,
        plan: Plan,
        operation: Literal["generate", "stream", "embed", "call"],
        options: CallKeywords,
        runtime: HasHooks,
    ) -> None:
        self.supervisor = supervisor
        self.plan = plan
        plan.revocation = origin = current_origin.get()
        if origin:
            self.request_id, self.key, self.user = origin.request_id, origin.key, origin.user
            if origin.calls is not None:
                origin.calls.append(self)
        else:
            self.request_id = new_request_id()
        self.operation = operation
        self.options = options
        self.runtime = runtime
        self.hooks = runtime.hooks + options["hooks"] if options["hooks"] else runtime.hooks
        self.session = options["session"]
        tags = options["tags"] or {}
        self.scope = scope = current_scope.get()
        if scope:
            tags, plan.withheld = {**scope.tags, **tags}, scope.withheld
        self.tags = tags
        self.leases: list[Lease] = []  # waiting or held, oldest first
        self.attempts: list[Attempt] = []

    def note_user(self, body: Mapping[str, Any]) -> None:
        if not self.plan.revocation:  # or else a gateway has already said who it is
            self.user = end_user(body)

    # Giving a lease back never waits, so nothing can cancel it.

    def withdraw(self, lease: Lease) -> None:
        self.leases.remove(lease)
        self.supervisor.forget(lease)

    def end_unsent(self, error: AgentError) -> None:
        for lease in self.leases:
            if lease.state in (WAITING, LeaseState.GRANTED):
                self.supervisor.interrupt(lease, Ending.ABANDONED, error)

    def settle(
        self,
        lease: Lease,
        ending: Ending,
        error: AgentError | None = None,
        usage: Usage = NO_USAGE,
        waited: float | None = None,
        *,
        is_whole: bool = False,
        has_own_key: bool = False,
        is_ours: bool = False,
    ) -> tuple[Attempt, Outcome]:
        """End an attempt, of any kind and in any way. Gives what the host and the machines see.

        `waited` is the time spent on the endpoint, where a stream's slow reader makes that less.
        `is_whole` says that a stream's answer had ended, so that its counts are final.
        """
        plan, supervisor, actor = self.plan, self.supervisor, lease.actor
        endpoint, now, demand = actor.state, supervisor.timers.now(), plan.demand
        elapsed = now - lease.sent_at
        stalled = supervisor.timers.stalled(lease.sent_at, now)
        seconds = (waited or elapsed) - stalled
        fate: Fate | None = _WHOLE
        if error is None:
            actor.credentials.accepted(lease.key_version)
            if self.session is not None:
                supervisor.sessions.answered(endpoint.config.model, self.session, endpoint.name)
            if stalled > seconds:
                seconds = 0.0  # The time says more about this process than about the endpoint.
        else:
            usage = error.metadata.get("usage", usage)
            fate = _fate(lease, ending, error, usage, is_whole, elapsed)
        shown, charge = _charged(lease, usage, ending, fate, waited or elapsed)
        outcome = outcome_of(
            endpoint,
            lease,
            ending,
            error,
            shown,
            fate is not None,
            seconds,
            now,
            has_own_key=has_own_key,
            is_ours=is_ours,
            is_last_resort=error is not None and plan.is_last_resort(endpoint, now),
            outrun_in=lease.outrun_in,
        )
        result, sent = "success" if ending is ANSWERED else _RESULTS[ending], lease.prepared
        attempt = Attempt(
            endpoint.name,
            endpoint.config.model,
            result,
            plan.policy.name,
            self.tags,
            lease.sent_at - demand.began,
            elapsed,
            shown,
            outcome.error if result in ("failure", "skipped") else None,
            sent.client.dialect if sent else "",
            sent.fixes if sent else (),
            sent.dropped if sent else (),
            demand.tenant,
            self.key,
            self.user,
            lease.provider_request_id,
            self.request_id,
        )
        if fate:
            lease.billed = charge
            if supervisor.record:
                supervisor.record(attempt, charge)
        self.withdraw(lease)
        actor.handle(EndpointState.settle, outcome)
        return attempt, outcome

    # Telling others.

    async def announce(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        if self.scope:
            self.scope.count(attempt)
        if attempt.error or self.supervisor.listeners:
            self.supervisor.emit(attempt)
        if self.hooks.post_attempt:
            await self._tell_hooks(attempt)
        if attempt.tenant and attempt.outcome == "success":
            await self.supervisor.tenants.cover(attempt.tenant)

    async def _tell_hooks(self, attempt: Attempt) -> None:
        # The attempt may have been billed, so for a while its hooks outlast their caller.
        timers = self.supervisor.timers
        until = timers.now() + _LAST_WORDS
        deadline = until if attempt.outcome == "cancelled" else inf
        with anyio.CancelScope(deadline=deadline, shield=True) as scope:
            timer = timers.at(until, _unshield, scope)
            try:
                await notify_to_the_end(self.hooks.post_attempt, attempt, until)
            finally:
                timers.cancel(timer)

    def skip(self, endpoint: Replica, why: AgentError) -> None:
        model, policy = endpoint.config.model, self.plan.policy
        self.attempts.append(
            Attempt(
                endpoint.name,
                model,
                "skipped",
                policy.name,
                self.tags,
                error=why,
                tenant=self.plan.demand.tenant,
                key=self.key,
                user=self.user,
                request_id=self.request_id,
            )
        )

    def final_error(self, error: AgentError, partial: str = "") -> AgentError:
        """The error to raise, with every attempt and every endpoint that was passed over."""
        plan = self.plan
        if self.attempts or len(plan.refusals) > 1:
            for endpoint, why in plan.refusals.items():
                self.skip(endpoint, why)
        attempts, id = tuple(self.attempts), self.request_id
        return error.replace(attempts=attempts, partial=partial, usage=self.usage, request_id=id)

    @property
    def usage(self) -> Usage:
        """Of all the call's attempts, since each may have been paid for."""
        if len(self.attempts) == 1:
            return self.attempts[0].usage
        return sum((attempt.usage for attempt in self.attempts), NO_USAGE)

    def close(
        self,
        outcome: Literal["success", "failure", "cancelled"],
        error: AgentError | None = None,
        finish_reason: str | None = None,
    ) -> None:
        plan, supervisor = self.plan, self.supervisor
        if not (supervisor.listeners or supervisor.tracer or is_traced()):
            return
        ended = CallEnded(
            self.operation,
            plan.model,
            plan.policy.name,
            self.tags,
            outcome,
            supervisor.timers.now() - plan.demand.began,
            tuple(self.attempts),
            error,
            finish_reason,
            self.first_content,
            plan.demand.tenant,
            plan.demand.prompt_tokens,
            plan.demand.output_limit or None,
            self.request_id,
        )
        supervisor.emit(ended)
        if supervisor.tracer:
            supervisor.tracer.record(ended, self.session, plan.payload.outline.prefixes)


def _fate(
    lease: Lease, ending: Ending, error: AgentError, usage: Usage, is_whole: bool, seconds: float
) -> Fate | None:
    """Of an attempt that brought no answer. None if it cannot have been billed."""
    is_stream = lease.payload.is_stream
    if ending is Ending.UNSENT:
        return None
    if usage != NO_USAGE and (is_whole or not is_stream):
        return Fate.WHOLE
    was_cut_off = _RESULTS[ending] == "cancelled" or lease.interruption is not None
    if usage != NO_USAGE or may_be_billed(error, seconds, was_cut_off, lease.is_accepted):
        return fate_of(error, is_stream, ending in (Ending.ABANDONED, Ending.EXPIRED))
    return None


def _charged(
    lease: Lease, seen: Usage, ending: Ending, fate: Fate | None, seconds: float
) -> tuple[Usage, Usage]:
    """The usage that its caller is shown, and the one that its tenant is charged.

    They have the same cost. But a client takes the counts for the size of its conversation, so the
    first has neither the other passes nor the margin of an estimate.
    """
    meter = lease.actor.meter
    if fate is None:
        return (seen, seen) if meter is None else (_FREE, _FREE)
    is_counted = fate is _WHOLE and seen.input_tokens > 0 and not seen.estimated
    charge = None
    if meter and (is_counted or (fate is Fate.WHOLE and seen.cost is not None)):
        charge = meter.counted(seen, meter.habits_of(lease.demand), lease.payload.choices, seconds)
        if type(seen) is Usage and is_counted:
            return charge, charge
    elif meter and (extent := lease.payload.extent):
        charge = meter.estimated(seen, meter.habits_of(lease.demand), extent, seconds, fate)
    shown = plain(seen)
    if seen.estimated or ending is not ANSWERED:
        shown = with_prompt(shown, lease.demand.prompt_tokens)
    if charge is None:
        return shown, shown
    return replace(shown, cost=charge.cost, estimated=shown.estimated or charge.estimated), charge


def _unshield(scope: anyio.CancelScope) -> None:
    scope.shield = False
