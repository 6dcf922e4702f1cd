"""A request to a provider that is no call. It waits in no endpoint's queue, but is its tenant's."""

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import TypeVar

from seawall_machines.money.meter import Meter
from seawall_machines.records import Extent, Usage
from seawall_machines.routing.progress import WAITING
from seawall_machines.ticket import Payload

from ..actors.lease import Lease
from .ledger import NO_USAGE, Ledger

T = TypeVar("T")


class _Errand(Payload):
    @cached_property
    def extent(self) -> Extent:
        return Extent()


async def within_limits(
    ledger: Ledger,
    errand: Callable[[], Awaitable[T]],
    meters: tuple[Meter, ...] = (),
    billed: Usage = NO_USAGE,
) -> T:
    """Run it once the tenant's limits allow one more request, or raise as a call would."""
    supervisor, ledger.plan.payload = ledger.supervisor, _Errand()
    lease = Lease(ledger.plan, lambda lease: None, supervisor.timers.new_scope())
    lease.is_errand, lease.meters = True, meters
    try:
        with lease.scope:
            supervisor.submit(lease, is_first=False)
            if lease.state is WAITING and lease.granted is not None:
                await lease.granted.wait()
            if not lease.interruption:
                lease.billed = billed  # or its request would be refunded
                return await errand()
        assert lease.interruption
        raise lease.interruption[1]
    finally:
        supervisor.forget(lease)
