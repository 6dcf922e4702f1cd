"""A budget's hold on a provider's batch.

A reservation lasts only as long as its process, and a batch may outlast many. So the most that a
batch can cost is booked as spent before it is sent, and given back once its real cost is known. A
kill at any point then leaves the budget charged too much, and never too little.
"""

import time
from contextlib import suppress
from math import inf

from seawall_machines.failures.errors import StoreError
from seawall_machines.jobs.submission import Deposit
from seawall_machines.money.meter import Meter, Quote
from seawall_machines.records import Extent, Usage
from seawall_machines.ticket import Demand

from ..stores.spending import DEPOSITED
from .bookkeeper import day_of
from .calls.errand import within_limits
from .calls.options import only_options
from .calls.runtime import Runtime

_PATIENCE = 10.0  # for the tenant's limits and the store


class _Sum(Meter):
    def __init__(self, usd: float) -> None:
        self.is_free, self._usd = False, usd

    def quote(self, extent: Extent, demand: Demand) -> Quote:
        return Quote(self._usd, self._usd, self._usd, self._usd)


async def room_for_deposit(runtime: Runtime, tenant: str | None) -> float:
    """USD, or infinity for a tenant with no budget."""
    listed = runtime.config.tenants.get(tenant or "")
    if not (tenant and listed and listed.budget):
        return inf
    today = day_of(time.time())
    rows = await runtime.spending(today if listed.budget.per == "day" else f"{today[:7]}-01")
    costs = [(row.model, row.cost or 0.0) for row in rows if row.tenant == tenant]
    deposited = sum(usd for model, usd in costs if model == DEPOSITED)
    budget = runtime._supervisor.tenants.budgets[tenant]
    return budget.room_for_deposit(sum(usd for _, usd in costs), deposited)


async def take_deposit(
    runtime: Runtime, tenant: str | None, model: str, usd: float
) -> Deposit | None:
    """Raises, as a call would, if the tenant may not send it now."""
    books, now = runtime._bookkeeper, time.time()

    async def book() -> None:
        if usd:
            books.add(now, tenant, DEPOSITED, Usage(cost=usd), 0)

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
) -> None:
    """Book what a batch used, on the day of its deposit, whose budget it was held to."""
    books, at, change = runtime._bookkeeper, time.time(), usage.cost or 0.0
    if not books.is_open:
        return
    if deposit and deposit.store == books.known_as:  # or else it was paid into other books
        at, change = deposit.at, change - deposit.usd
        books.add(at, tenant, DEPOSITED, Usage(cost=-deposit.usd), 0)
    if attempts:
        books.add(at, tenant, model, usage, attempts)
    if budget := runtime._supervisor.tenants.budgets.get(tenant or ""):
        budget.adjust(change, day_of(at))
    books.hurry()


async def flush_books(runtime: Runtime) -> None:
    with suppress(StoreError):  # they are kept in memory until the store is back
        await runtime._bookkeeper.flush()
