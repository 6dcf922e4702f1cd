"""The actor that owns one endpoint's state."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, Protocol, TypeVarTuple, cast

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.audience import EVERYONE
from seawall_machines.changes import StateChanged
from seawall_machines.failures.errors import AgentError
from seawall_machines.money.meter import Meter
from seawall_machines.routing.progress import LEASE, LeaseState
from seawall_machines.routing.routes import Replica
from seawall_machines.ticket import Ticket

from ...loop import Wakeup
from ...providers.auth.credentials import Credentials
from ...providers.upstream import Upstream
from .mailbox import Mailbox
from .timers import Timer, Timers

Ts = TypeVarTuple("Ts")


class Applicant(Ticket):
    """A ticket with what an actor needs to hand it over."""

    state: LeaseState
    queued_with: EndpointActor | None = None
    actor: EndpointActor  # once it is granted
    granted: Wakeup | None = None
    running: list[Replica]  # the endpoints at which its call has an attempt

    @property
    def is_held(self) -> bool:
        return self.state not in (LeaseState.WAITING, LeaseState.SETTLED)


class Supervision(Protocol):
    """What an actor asks of its supervisor."""

    timers: Timers
    wake_fleet: Callable[[], None] | None

    def report_crash(self, actor: EndpointActor, error: Exception) -> None: ...
    def emit(self, event: StateChanged) -> None: ...
    def route_later(self, lease: Any) -> None: ...
    def hedge_now(self, lease: Any) -> None: ...


class EndpointActor:
    """Takes one message at a time, and never waits on the network or on user code.

    A message is a method of `EndpointState` with its arguments, less the time.
    """

    def __init__(
        self,
        state: EndpointState,
        upstream: Upstream,
        credentials: Credentials,
        supervisor: Supervision,
    ) -> None:
        self.state = state
        self.upstream = upstream
        self.credentials = credentials
        self.meter: Meter | None = None  # if it has a price
        self.mailbox = Mailbox()
        self.peers = [self]  # all of its group
        self.crashed_at: list[float] = []
        self._supervisor = supervisor
        self._timers = supervisor.timers
        self._timer: Timer | None = None
        self._wake_at = inf

    def send(self, message: Callable[[EndpointState, *Ts, float], None], *arguments: *Ts) -> None:
        """Post a message to the actor's task."""
        self.mailbox.send(partial(self.handle, message, *arguments))

    def handle(self, message: Callable[[EndpointState, *Ts, float], None], *arguments: *Ts) -> None:
        """Take the actor's turn on the sender's stack.

        No turn waits, so turns never overlap. This settles a lease even in a task that is being
        cancelled, and spares a call that meets no queue its task switches.
        """
        state, now = self.state, self._timers.now()
        try:
            message(state, *arguments, now)
            state.group.dispatch(now, state)
        except Exception as error:
            state.halt()
            self._supervisor.report_crash(self, error)
        group = state.group
        for actor in self.peers:  # a turn of one may grant or pause at any
            if actor.state.granted:
                actor._hand_out()
            if actor.state.changes or actor.state.returned:
                actor._report()
        if group.wake_at < self._wake_at:
            self._timers.cancel(self._timer)
            self._wake_at = group.wake_at
            self._timer = self._timers.at(group.wake_at, EndpointActor._wake, self)
        if wake_fleet := self._supervisor.wake_fleet:
            shares = (group.declared.share, *(each.state.declared.share for each in self.peers))
            if any(share and share.has_news for share in shares):
                wake_fleet()

    def offer(self, lease: Applicant) -> None:
        """Post a waiting call. It may have ended or moved on by the time that it is read."""
        lease.queued_with = self
        self.state.arriving[lease.payload.tenant] += 1
        self.state.cache.expect(lease, self._timers.now())
        self.mailbox.send(partial(self._accept, lease))

    def restart(self) -> None:
        """Replace the task's mailbox and the learned state."""
        self.mailbox.close()
        self.mailbox = Mailbox()
        state = self.state
        state.restart(self._timers.now())
        # The crash may have come in the middle of settling one.
        state.leases = {each: None for each in state.leases if cast("Applicant", each).is_held}

    def disable(self, seconds: float, cause: AgentError) -> None:
        """Refuse calls for a while, with no turn, as turns are what keeps failing."""
        self.state.trip(seconds, cause, EVERYONE, self._timers.now())
        self._report()

    def _accept(self, lease: Applicant) -> None:
        arriving, tenant = self.state.arriving, lease.payload.tenant
        arriving[tenant] -= 1
        if not arriving[tenant]:
            del arriving[tenant]
        if lease.queued_with is self:
            self.handle(EndpointState.enqueue, lease)

    def _wake(self) -> None:
        self._wake_at = inf
        self.send(EndpointState.tick)

    def _hand_out(self) -> None:
        granted, self.state.granted = self.state.granted, []
        for lease in cast("list[Applicant]", granted):
            lease.state, lease.actor, lease.queued_with = LEASE[lease.state, "grant"], self, None
            lease.running.append(self.state)
            if lease.granted is not None:
                lease.granted.set()

    def _report(self) -> None:
        state, supervisor = self.state, self._supervisor
        changes, returned, to_hedge = state.changes, state.returned, state.to_hedge
        state.changes, state.returned, state.to_hedge = [], [], []
        for change in changes:
            supervisor.emit(change)
        for ticket in returned:
            supervisor.route_later(ticket)
        for ticket in to_hedge:
            supervisor.hedge_now(ticket)
