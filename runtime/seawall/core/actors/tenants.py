"""Every tenant's actor and budget, and what a reload does to the calls that they hold."""

from collections.abc import Awaitable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

import anyio

from seawall_machines.admission.tenant import TenantState
from seawall_machines.config import TenantConfig
from seawall_machines.failures.errors import AgentError, AuthorizationError, ValidationError
from seawall_machines.money.budget import BudgetState
from seawall_machines.money.meter import Meter
from seawall_machines.money.prices import has_price
from seawall_machines.outcome import Ending
from seawall_machines.routing.plan import Plan
from seawall_machines.routing.progress import WAITING, LeaseState
from seawall_machines.tuning import Tuning

from .lease import Lease
from .tenant import Supervision, TenantActor

_MOST_REACHES = 1000  # calls choose their own fallbacks, so there is no end to the lists


class Routing(Supervision, Protocol):
    tuning: Tuning

    def directory_of(self, plan: Plan) -> Any: ...
    def withdraw(self, lease: Lease) -> None: ...


class Books(Protocol):
    def hurry(self) -> None: ...
    def cover(self, budget: BudgetState) -> Awaitable[None]: ...


class Tenants:
    def __init__(self, supervisor: Routing) -> None:
        self.actors: dict[str, TenantActor] = {}
        self.budgets: dict[str, BudgetState] = {}  # these outlive their actors, and their config
        self.books: Books | None = None
        self._supervisor = supervisor
        self._turns: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._listed: Mapping[str, TenantConfig] = {}
        self._meters: dict[tuple[object, ...], tuple[Meter, ...]] = {}

    # The way of a lease.

    def admit(self, lease: Lease) -> bool:
        """Whether it may go on at once. If not, it is routed or interrupted from here."""
        name = lease.demand.tenant or ""
        if (listed := self._listed.get(name)) is None:
            return not lease.demand.is_granted or self._refuse(lease, _removed(name))
        if not (listed.budget or listed.has_limits):
            return True
        meters = self._meters_for(lease) if listed.budget and not lease.is_errand else lease.meters
        if isinstance(meters, AgentError):
            return self._refuse(lease, meters)
        return self._actor_of(name).enter(lease, meters)

    def release(self, lease: Lease) -> None:
        budget = self.budgets.get(lease.demand.tenant or "")
        if budget and lease in budget.open:
            budget.settle(lease, (lease.billed and lease.billed.cost) or 0.0)
        if leave := lease.leave_tenant:
            lease.leave_tenant = None
            leave()

    async def cover(self, name: str) -> None:
        """Wait, if need be, until no kill could lose what the tenant has just spent."""
        if self.books and (budget := self.budgets.get(name)) and budget.is_uncovered:
            await self.books.cover(budget)

    def turn_of(self, name: str | None) -> AbstractAsyncContextManager[object]:
        """For work that waits for something scarce, of which a tenant may hold only one."""
        return self._turns.setdefault(name, anyio.Lock()) if name else nullcontext()

    def _refuse(self, lease: Lease, error: AgentError) -> bool:
        self._supervisor.interrupt(lease, Ending.ABANDONED, error)
        return False

    def _actor_of(self, name: str) -> TenantActor:
        if name not in self.actors:
            self._declare(state := TenantState(name, self._supervisor.tuning))
            end = partial(self.actors.pop, name)
            self.actors[name] = TenantActor(state, self._supervisor, self._ask_store, end)
        return self.actors[name]

    def _ask_store(self) -> None:
        if self.books:
            self.books.hurry()

    def _meters_for(self, lease: Lease) -> tuple[Meter, ...] | AgentError:
        """Of the endpoints that it can reach, unless all are free; or why it can't be counted."""
        plan = lease.plan
        directory = self._supervisor.directory_of(plan)
        key = (needs_output := plan.demand.output_limit != 0), *plan.reach_key
        if (found := self._meters.get(key)) is None:
            endpoints = plan.reach()
            for each in endpoints:
                if not has_price(each.config, needs_output):
                    return _uncountable(f"{each.name!r} has no price for this call")
            if len(self._meters) >= _MOST_REACHES:
                self._meters.clear()
            found = tuple(dict.fromkeys(directory.actors[each.name].meter for each in endpoints))
            found = self._meters[key] = () if all(each.is_free for each in found) else found
        if not found:
            return found
        if (extent := lease.payload.extent) is None:
            return _uncountable("nothing tells what this operation costs; give `usage` or `tokens`")
        if extent.outlives and not lease.payload.is_stream:
            return _uncountable(
                "a `background` response reports its usage to nobody; leave that out, or stream it"
            )
        return found

    # A reload.

    def recall(self, leases: Iterable[Lease], tenants: Mapping[str, TenantConfig]) -> list[Lease]:
        """Before the new config holds: take back what each call was allowed under the old one."""
        recalled = []
        for lease in reversed([*leases]):  # or each that left would let the next one through
            name = lease.demand.tenant or ""
            was, listed = self._listed.get(name), tenants.get(name)
            is_unsent = lease.state in (WAITING, LeaseState.GRANTED)
            if listed is None and was and was.is_grant and is_unsent:
                self._refuse(lease, _removed(name))
                self.release(lease)
            elif listed and listed.budget and not (lease.interruption or lease.is_errand):
                recalled.append(lease)
                if lease.state is WAITING:
                    self._supervisor.withdraw(lease)
                    self.release(lease)
                    self._supervisor.timers.cancel(lease.timer)
                    lease.is_with_tenant = False
        return recalled[::-1]

    def configure(self, tenants: Mapping[str, TenantConfig], recalled: list[Lease]) -> None:
        self._listed = tenants
        self._meters.clear()
        for name, tenant in tenants.items():
            if tenant.budget:
                self.budgets.setdefault(name, BudgetState(name, tenant.budget)).change(
                    tenant.budget
                )
        for lease in recalled:
            if lease.is_held:
                self._adopt(lease)
        for actor in self.actors.values():
            self._declare(actor.state)
            actor.tick()
        for lease in recalled:
            if lease.is_seeking:
                self.admit(lease)  # the supervisor then routes all that wait

    def _adopt(self, lease: Lease) -> None:
        """An attempt that is under way as its tenant gets a budget will be charged to that."""
        budget, meter = self.budgets[lease.demand.tenant or ""], lease.actor.meter
        if lease not in budget.open and meter and lease.payload.extent:
            budget.take(lease, budget.quote(lease, [meter]))

    def _declare(self, state: TenantState) -> None:
        listed = self._listed.get(state.name, TenantConfig())
        if state.budget and not listed.budget:
            state.budget.leave()
        budget = self.budgets[state.name] if listed.budget else None
        state.reconfigure(listed, budget, self._supervisor.wake_fleet is not None)


def _removed(name: str) -> AgentError:
    return AuthorizationError(f"not sent, as the tenant {name!r} has been removed from the config")


def _uncountable(why: str) -> AgentError:
    return ValidationError(f"the tenant has a budget, and {why}")
