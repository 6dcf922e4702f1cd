"""A budget's hold on a provider's batch.

A reservation lasts only as long as its process, and a batch may outlast many. So the most that a
batch can cost is booked as spent before it is sent, and given back once its real cost is known. A
kill at any point then leaves the budget charged too much, and never too little.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from math import inf

from seawall_machines.failures.errors import Attempt, StoreError
from seawall_machines.jobs.submission import Deposit
from seawall_machines.money.meter import Meter, Quote
from seawall_machines.money.periods import Per, day_of, period_of
from seawall_machines.records import Extent, Usage
from seawall_machines.ticket import Demand

from ..stores.spending import DEPOSITED
from .calls.errand import within_limits
from .calls.options import only_options
from .calls.runtime import Runtime

_PATIENCE = 10.0  # for the tenant's limits and the store


class _Sum(Meter):
    def __init__(self, usd: float) -> None:
        self.is_free, self._usd = False, usd

    def quote(self, extent: Extent, demand: Demand) -> Quote:
        return Quote(self._usd, self._usd, self._usd, self._usd)


async def spent_so_far(runtime: Runtime, tenant: str, per: Per) -> tuple[float, float]:
    """USD in the present period, and the part of that which is deposits."""
    period = period_of(per, time.time())
    rows = await runtime._bookkeeper.read(
        period.first, until=period.last, by="model", tenant=tenant
    )
    costs = {row.model: row.cost or 0.0 for row in rows}
    return sum(costs.values()), costs.get(DEPOSITED, 0.0)


async def room_for_deposit(runtime: Runtime, tenant: str | None) -> float:
    """USD, or infinity for a tenant with no budget."""
    listed = runtime.config.tenants.get(tenant or "")
    if not (tenant and listed and listed.budget):
        return inf
    spent, deposited = await spent_so_far(runtime, tenant, listed.budget.per)
    return runtime._supervisor.tenants.budgets[tenant].room_for_deposit(spent, deposited)


async def take_deposit(
    runtime: Runtime, tenant: str | None, model: str, usd: float
) -> Deposit | None:
    """Raises, as a call would, if the tenant may not send it now."""
    books, now = runtime._bookkeeper, time.time()

    async def book() -> None:
        if usd:
            books.add(day_of(now), tenant, DEPOSITED, Usage(cost=usd), 0)

    options = only_options(model=model, tenant=tenant, timeout=_PATIENCE)
    meters = (_Sum(usd),) if usd else ()
    await within_limits(runtime._ledger("call", options, 0, 0), book, meters, Usage(cost=usd))
    if not usd:
        return None
    deposit = Deposit(usd, now, books.known_as)
    try:
        await books.flush()
    except StoreError:
        settle_deposit(runtime, tenant, model, deposit)
        raise
    return deposit


def settle_deposit(
    runtime: Runtime,
    tenant: str | None,
    model: str,
    deposit: Deposit | None,
    usage: Usage = Usage(),  # noqa: B008
    attempts: int = 0,
    rows: Iterable[Attempt] = (),
) -> None:
    """Book what a batch used, on the day of its deposit, whose budget it was held to."""
    books, day, change = runtime._bookkeeper, day_of(time.time()), usage.cost or 0.0
    if not books.is_open:
        return
    if deposit and deposit.store == books.known_as:  # or else it was paid into other books
        day, change = day_of(deposit.at), change - deposit.usd
        books.add(day, tenant, DEPOSITED, Usage(cost=-deposit.usd), 0)
    if attempts:
        books.add(day, tenant, model, usage, attempts, rows)
    if budget := runtime._supervisor.tenants.budgets.get(tenant or ""):
        budget.adjust(change, day)
    books.hurry()


async def flush_books(runtime: Runtime) -> None:
    with suppress(StoreError):  # they are kept in memory until the store is back
        await runtime._bookkeeper.flush()
