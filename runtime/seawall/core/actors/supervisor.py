"""The supervisor: it owns the actors, routes waiting calls between them and restarts them."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from random import Random
from typing import cast

import anyio
import anyio.abc
import httpx

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.config import Config, EndpointConfig
from seawall_machines.failures.errors import AgentError, Attempt, ClosedError, ValidationError
from seawall_machines.outcome import Ending
from seawall_machines.prompts.index import PrefixIndex
from seawall_machines.records import Usage
from seawall_machines.routing.plan import Plan
from seawall_machines.routing.progress import LEASE, WAITING
from seawall_machines.routing.routes import Replica, Routes, Sessions
from seawall_machines.tuning import Tuning

from ...providers.apis.state import account_of
from ...providers.auth.credentials import Credentials
from ...providers.auth.keyring import Keyring
from ...providers.auth.sources import Auth
from ...providers.auth.tokens import TokenSource
from ...providers.http.transport import sender_over
from ...providers.upstream import Upstream
from ..telemetry.events import Event, Listener
from ..telemetry.logs import EventLog, log_failure
from ..telemetry.otel import Telemetry
from ..telemetry.recorder import TraceRecorder
from .endpoint import EndpointActor
from .groups import Groups
from .lease import Lease
from .mailbox import Mailbox
from .meters import Meters
from .tenants import Tenants
from .timers import Timers

logger = logging.getLogger("seawall")

_MAX_RESTARTS = 5  # within `_RESTART_WINDOW`; one more, and the endpoint sits out that long
_RESTART_WINDOW = 60.0


class Directory(Routes):
    """Routes, with the actor of each endpoint."""

    def __init__(
        self,
        config: Config,
        actors: dict[str, EndpointActor],
        homes: dict[str, str],
        index: PrefixIndex,
        tuning: Tuning,
    ) -> None:
        # The account that owns what has no mark. A reload that lists another first leaves it.
        self.homes: dict[str, str] = {}
        super().__init__(config, (actor.state for actor in actors.values()), tuning, index)
        self.actors = actors
        for each in self.by_name.values():
            if homes.get(each.config.model) == (account := account_of(each.config)):
                self.homes[each.config.model] = account

    @cached_property
    def accounts(self) -> frozenset[str]:
        return frozenset(account_of(each.config) for each in self.by_name.values())

    def add(self, endpoint: Replica) -> None:
        super().add(endpoint)
        self.homes.setdefault(endpoint.config.model, account_of(endpoint.config))
        vars(self).pop("accounts", None)

    def remove(self, model: str) -> None:
        super().remove(model)
        self.homes.pop(model, None)
        vars(self).pop("accounts", None)


class Supervisor:
    def __init__(
        self,
        tasks: anyio.abc.TaskGroup,
        transport: httpx.AsyncBaseTransport,
        rng: Random,
        token_sources: Mapping[str, TokenSource],
        tuning: Tuning,
    ) -> None:
        self.tuning = tuning
        self.timers = Timers()
        self.rng = rng
        self.sessions = Sessions()
        self.index = PrefixIndex()
        self.directory = Directory(Config(), {}, {}, self.index, tuning)
        self.listeners: tuple[Listener, ...] = ()
        telemetry = Telemetry(lambda: self.directory.config, self.live_states)
        self._own_listeners: tuple[Listener, ...] = EventLog(self.timers.now).hear, telemetry.hear
        self.wake_fleet: Callable[[], None] | None = None
        self.record: Callable[[Attempt, Usage], None] | None = None  # takes charges to the store
        self.tracer: TraceRecorder | None = None
        self.groups = Groups(tuning)
        self.tenants = Tenants(self)
        self.after_reload: list[Callable[[], None]] = []  # before any waiting call is sent
        self.is_closed = False
        self._tasks = tasks
        self._transport = transport
        self._keyring = Keyring(self.spawn, token_sources)
        self._meters = Meters(lambda: self.directory.config)
        self._mailbox = Mailbox()
        self._leases: dict[Lease, None] = {}  # waiting or held
        self._crashed: list[EndpointActor] = []
        self.spawn(self.timers.run)
        self.spawn(self._mailbox.run)

    @property
    def has_leases(self) -> bool:
        return bool(self._leases)

    def spawn(self, job: Callable[[], Awaitable[object]]) -> None:
        """Run a task for as long as the runtime lives. Its failure never reaches the host."""
        self._tasks.start_soon(_guarded, job)

    def emit(self, event: Event) -> None:
        for listener in self._own_listeners + self.listeners:
            try:
                listener(event)
            except KeyboardInterrupt:
                raise
            except BaseException as raised:  # a listener never waits, so this is no cancellation
                log_failure(f"listener {listener!r}", raised, event)

    def live_states(self) -> list[EndpointState]:
        """Safe to call from any thread, since it reads a copy."""
        actors = {} if self.is_closed else self.directory.actors.copy()
        return [actor.state for actor in actors.values()]

    def configure(self, config: Config) -> None:
        """Add, change and retire actors to match a config. If it is bad, nothing changes."""
        endpoints = {
            name: self._keyring.identified(name, each) for name, each in config.endpoints.items()
        }
        wires = {name: self._wire(name, endpoint) for name, endpoint in endpoints.items()}
        before, is_new = self.directory.actors, config != self.directory.config
        recalled = self.tenants.recall(self._leases, config.tenants) if is_new else []
        actors = {name: self._actor_for(name, endpoints[name], *wires[name]) for name in wires}
        self.directory = Directory(config, actors, self.directory.homes, self.index, self.tuning)
        self._revoke()
        is_in_fleet = self.wake_fleet is not None
        self.groups.configure(config, actors.values(), is_in_fleet, self.timers.now())
        self.tenants.configure(config.tenants, recalled)
        for name, actor in before.items():
            if actors.get(name) is not actor:
                _retire(actor)
        self._route_again()

    def add(self, name: str, config: EndpointConfig) -> None:
        """Start the one endpoint of a new model, and touch no other."""
        actor, directory = self._actor_for(name, config, *self._wire(name, config)), self.directory
        directory.config.endpoints[name], directory.actors[name] = config, actor
        directory.add(actor.state)

    def remove(self, name: str) -> None:
        """Undo `add`, once no call may go there."""
        directory = self.directory
        directory.remove(directory.config.endpoints.pop(name).model)
        _retire(directory.actors.pop(name))

    def close(self) -> None:
        self.is_closed = True
        for lease in list(self._leases):
            self.interrupt(
                lease, Ending.ABANDONED, ClosedError("the runtime closed before the call ended")
            )
            if lease.is_held:
                lease.review(lease)
        for mailbox in (
            self._mailbox,
            *(actor.mailbox for actor in self.directory.actors.values()),
        ):
            mailbox.close()

    # The way of a lease.

    def submit(self, lease: Lease, is_first: bool) -> None:
        """Find a lease an endpoint. Its caller must `forget` it on every way out."""
        self._leases[lease] = None
        plan = lease.plan
        if self.is_closed:
            self.interrupt(lease, Ending.ABANDONED, ClosedError("the runtime is closed"))
            return
        if error := plan.revoked:
            self.interrupt(lease, Ending.ABANDONED, error)
            return
        if lease.demand.tenant and not self.tenants.admit(lease):
            lease.granted = self.timers.new_wakeup()
            return
        if is_first:
            actors = self.directory_of(plan).actors
            actors[plan.first_choice(lease.demand.began).name].handle(EndpointState.admit, lease)
        if lease.state is WAITING:
            lease.granted = self.timers.new_wakeup()
            self.route_later(lease)

    def interrupt(self, lease: Lease, ending: Ending, error: AgentError) -> None:
        lease.interrupt(ending, error)
        self.withdraw(lease)

    def forget(self, lease: Lease) -> None:
        del self._leases[lease]
        lease.state = LEASE[lease.state, "settle"]
        lease.review = _ignore  # or a cycle would keep the prompt until the next collection
        self.timers.cancel(lease.timer)
        if lease.queued_with:
            self.withdraw(lease)
        if lease.demand.tenant:
            self.tenants.release(lease)

    def route_later(self, lease: Lease) -> None:
        self._mailbox.send(partial(self._route, lease))

    def hedge_now(self, lease: Lease) -> None:
        lease.is_in_outage = True
        self._mailbox.send(partial(lease.review, lease))

    def directory_of(self, plan: Plan) -> Directory:
        """The newest routes that still have the call's model, so that a reload loses no call."""
        if plan.model in self.directory.replicas:
            plan.routes = self.directory
            return self.directory
        plan.routes.tenants = self.directory.tenants
        return cast("Directory", plan.routes)

    def _route(self, lease: Lease) -> None:
        if lease.state is not WAITING or lease.interruption or lease.is_with_tenant:
            return
        if lease.is_errand and lease.granted is not None:
            return lease.granted.set()
        plan, current, now = lease.plan, lease.queued_with, self.timers.now()
        actors = self.directory_of(plan).actors
        try:
            route = plan.route(now, current.state if current else None)
        except Exception as error:
            logger.exception("routing failed")
            route = AgentError(f"Seawall failed to route the call: {error!r}", cause=error)
        if isinstance(route, AgentError):
            if not (plan.progress or plan.running):
                (current or actors[plan.routes.replicas[plan.model][0].name]).handle(
                    EndpointState.shed
                )
            self.interrupt(lease, Ending.ABANDONED, route)
            return
        target = None if route.backoff else actors[route.endpoint.name]
        if target is not current:
            self.withdraw(lease)
            lease.is_retry = route.is_retry
        lease.has_choice, lease.leave_at = route.has_choice, route.leave_at
        self.timers.cancel(lease.timer)
        when = route.review_at if target else now + max(route.backoff, 0.001)
        lease.timer = self.timers.at(when, self.route_later, lease)
        if target:
            target.offer(lease)

    def _revoke(self) -> None:
        """Let a gateway end the calls that have lost their rights, and update the rest's."""
        for callback in self.after_reload:
            callback()
        for lease in self._leases:
            self.directory_of(lease.plan)

    def _route_again(self) -> None:
        for lease in list(self._leases):
            if lease.state is WAITING:
                self.route_later(lease)

    def withdraw(self, lease: Lease) -> None:
        if actor := lease.queued_with:
            lease.queued_with = None
            actor.handle(EndpointState.withdraw, lease)

    # The life of an actor.

    def report_crash(self, actor: EndpointActor, error: Exception) -> None:
        if actor not in self._crashed and not self.is_closed:
            self._crashed.append(actor)
            self._mailbox.send(partial(self._restart, actor, error))

    def _restart(self, actor: EndpointActor, error: Exception) -> None:
        name, now = actor.state.name, self.timers.now()
        logger.error("the actor of %s crashed, and is being restarted", name, exc_info=error)
        self._crashed.remove(actor)
        actor.restart()
        if self.directory.actors.get(name) is actor and not self.is_closed:
            self.spawn(actor.mailbox.run)
        else:
            actor.mailbox.close()
        actor.crashed_at = [at for at in actor.crashed_at if now - at < _RESTART_WINDOW] + [now]
        if len(actor.crashed_at) > _MAX_RESTARTS:
            cause = AgentError(f"the actor of {name!r} keeps crashing: {error!r}", cause=error)
            actor.disable(_RESTART_WINDOW, cause)
        for lease in self._leases:
            if lease.queued_with is actor:
                lease.queued_with = None
                self.route_later(lease)

    def _wire(self, name: str, config: EndpointConfig) -> tuple[Upstream, Credentials]:
        try:
            auth = self._keyring.auth_for(name, config)
        except ValidationError:
            if config.enabled:
                raise
            auth = Auth()  # a disabled endpoint needs no way to sign in
        credentials = Credentials(config, auth)
        return Upstream(config, credentials.around(sender_over(self._transport))), credentials

    def _actor_for(
        self, name: str, config: EndpointConfig, upstream: Upstream, credentials: Credentials
    ) -> EndpointActor:
        actor = self.directory.actors.get(name)
        if actor is None or _identity(actor.state.config, actor.upstream) != _identity(
            config, upstream
        ):
            state = EndpointState(name, config, self.tuning, self.timers.now(), self.index)
            actor = EndpointActor(state, upstream, credentials, self)
            self.spawn(actor.mailbox.run)
        elif not actor.credentials.began_as(credentials):
            credentials.succeed(actor.credentials)
            actor.credentials = credentials
            actor.handle(EndpointState.probe_now)
        actor.upstream, actor.meter = upstream, self._meters.of(config)
        # With no dispatch yet: it may have lost a limit of its own and not yet joined its group.
        actor.state.reconfigure(config, self.wake_fleet is not None, self.timers.now())
        return actor


def _retire(actor: EndpointActor) -> None:
    actor.mailbox.close()  # it serves the calls that it has, on their own stacks
    actor.handle(EndpointState.reconfigure, actor.state.config, False)


def _identity(config: EndpointConfig, upstream: Upstream) -> tuple[object, ...]:
    """What must stay the same for an endpoint's state to still describe it."""
    return upstream.url, config.upstream_model, config.dialect, config.model


def _ignore(lease: Lease) -> None:
    """A settled lease has no timers."""


async def _guarded(job: Callable[[], Awaitable[object]]) -> None:
    try:
        await job()
    except KeyboardInterrupt:
        raise
    except anyio.get_cancelled_exc_class():
        pass  # the task ends either way, and a hook's own CancelledError must not end the others
    except Exception:
        logger.exception("a task of the runtime failed")
    except BaseException as raised:  # only the host's code raises these, so the text is left out
        logger.error("a task of the runtime ended with %s", type(raised).__name__)
