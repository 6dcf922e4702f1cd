"""What a store of spending must do: keep its records, and the credit that budgets draw on.

A budget's decisions are in `seawall_machines.money`.
"""

from typing import Protocol

from msgspec import Struct

from seawall_machines.config import Config
from seawall_machines.money.labels import Labels
from seawall_machines.money.periods import Period
from seawall_machines.money.standing import Ask, Standing
from seawall_machines.money.tally import Sums, Total

from .chargeback import DEPOSITED as DEPOSITED, Query, Spending as Spending

SILENCE = 10.0  # after this, a process is taken to be dead, and its forfeit to be spent
REMEMBERED = 30 * 86_400  # seconds for which a process's last report is known again
UNSETTLED = "(unsettled)"  # the model that such a forfeit is shown under
RESTORED = "(restored)"  # and the spending that a store had lost


class Request(Struct, frozen=True):
    tenant: str
    usd: float
    period: Period
    ask: Ask


class Report(Struct, frozen=True):
    """A store counts each number's sums once, so sending it again does no harm."""

    member: str
    number: int
    day: str
    totals: dict[Total, Sums] = {}
    shares: dict[Labels, Sums] = {}
    requests: list[Request] = []

    @property
    def has_sums(self) -> bool:
        return bool(self.totals or self.shares)


class SpendingStore(Protocol):
    async def exchange(self, report: Report) -> list[Standing]:
        """Add the sums, and then answer each request, in one commit.

        A new share is pooled if its tenant has `MOST_SHARES` that day already.
        """

    async def read(self, query: Query) -> list[Spending]:
        """With the forfeits of dead processes."""

    async def correct(self, total: Total, cost: float) -> None:
        """Make that the total's cost, with none of it a guess. Its shares stay as they are."""


def has_budgets(config: Config) -> bool:
    return any(tenant.budget for tenant in config.tenants.values())
