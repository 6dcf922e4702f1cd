"""What a store of spending must do: keep its records, and the credit that budgets draw on.

A budget's decisions are in `seawall_machines.money`.
"""

from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct

from seawall_machines.config import Config
from seawall_machines.money.standing import Ask, Standing

SILENCE = 10.0  # after this, a process is taken to be dead, and its forfeit to be spent
REMEMBERED = 30 * 86_400  # seconds for which a process's last report is known again
UNSETTLED = "(unsettled)"  # the model that such a forfeit is shown under
RESTORED = "(restored)"  # and the spending that a store had lost
DEPOSITED = "(in batches)"  # and the most that the batches which are under way can cost


class Spending(Struct):
    """What one tenant used of one model in one day, by UTC."""

    day: str
    tenant: str | None
    model: str
    attempts: int = 0  # that may have been billed
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    unpriced: int = 0  # of the attempts; the cost leaves them out
    cost: float | None = 0.0  # USD; None if no attempt had a price
    estimated: float = 0.0  # the part of the cost that no provider's figures gave


SUMS = Spending.__struct_fields__[3:]


class Request(Struct, frozen=True):
    tenant: str
    usd: float
    period: str  # what its days start with: "2027-01" or "2027-01-31"
    first_day: str
    ask: Ask


class Report(Struct, frozen=True):
    """A store counts each number's rows once, so sending it again does no harm."""

    member: str
    number: int
    day: str
    rows: list[Spending]
    requests: list[Request]


class SpendingStore(Protocol):
    async def exchange(self, report: Report) -> list[Standing]:
        """Add the rows, and then answer each request, in one commit."""

    async def read(self, since: str) -> list[Spending]:
        """The days from that one on, with the forfeits of dead processes."""

    async def correct(self, row: Spending) -> None:
        """Make that the cost of the row with its day, tenant and model, with none of it a guess."""


def in_order(
    rows: Iterable[Spending], forfeits: Iterable[tuple[str, str, float]]
) -> list[Spending]:
    """Each forfeit has its day, its tenant and its dollars."""
    found = {(row.day, row.tenant or "", row.model): row for row in rows}
    for day, tenant, usd in forfeits:
        row = found.setdefault((day, tenant, UNSETTLED), Spending(day, tenant, UNSETTLED))
        row.cost, row.estimated = (row.cost or 0.0) + usd, row.estimated + usd
    ordered = [found[key] for key in sorted(found)]
    ordered = [row for row in ordered if row.model != DEPOSITED or abs(row.cost or 0.0) > 1e-9]
    for row in ordered:
        row.tenant = row.tenant or None
        if 0 < row.attempts == row.unpriced:
            row.cost = None
    return ordered


def has_budgets(config: Config) -> bool:
    return any(tenant.budget for tenant in config.tenants.values())
