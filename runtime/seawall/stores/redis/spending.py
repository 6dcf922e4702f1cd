"""Spending in Redis or Valkey, for a fleet. Each write is one run of `spending.lua`.

A read takes many short runs, as the server does nothing else during one.
"""

from collections import defaultdict
from typing import Any

import msgspec
from msgspec.structs import asdict

from seawall_machines.money.labels import MOST_SHARES, Labels
from seawall_machines.money.standing import DUST, Standing
from seawall_machines.money.tally import SUMS, Sums, Total

from ..chargeback import Division, Query, Spending
from ..spending import REMEMBERED, RESTORED, SILENCE, UNSETTLED, Report
from .script import RedisScript

_TERMS = {
    "dust": DUST,
    "silence": SILENCE,
    "remembered": REMEMBERED,
    "sums": SUMS,
    "unsettled": UNSETTLED,
    "restored": RESTORED,
    "most_shares": MOST_SHARES,
    "page": 2000,  # shares, after which a run reads no more tenants
}
_TENANTS_AT_A_TIME = 100


class RedisSpending:
    def __init__(self, script: RedisScript) -> None:
        self._script = script

    async def exchange(self, report: Report) -> list[Standing]:
        given = asdict(report) | {
            "totals": [_row(total) | asdict(sums) for total, sums in report.totals.items()],
            "shares": [
                (*labels[:2], _field(labels), _field(labels.pooled()), sums)
                for labels, sums in report.shares.items()
            ],
        }
        return [_standing(*each) for each in await self._run("exchange", given)]

    async def correct(self, total: Total, cost: float) -> None:
        await self._run("correct", _row(total) | asdict(Sums(cost=cost)))

    async def read(self, query: Query) -> list[Spending]:
        division = Division(query)
        days, forfeits = await self._run("days", {})
        for day, tenant, usd in ([each.decode() for each in row] for row in forfeits):
            if query.has_day(day) and query.tenant in (None, tenant):
                sums = Sums(cost=float(usd), estimated=float(usd))
                division.add_total((day, tenant, UNSETTLED), sums)
        for day in filter(query.has_day, map(bytes.decode, days)):
            totals = await self._totals(day, query.tenant)
            if query.needs_shares:
                await self._divide(day, totals, division)
            else:
                for total, sums in totals.items():
                    division.add_total(total, sums)
        return division.rows()

    async def _totals(self, day: str, tenant: str | None) -> dict[Total, Sums]:
        fields = await self._run("totals", {"day": day, "tenant": tenant})
        found = defaultdict[Total, dict[str, bytes]](dict)
        for field, figure in zip(fields[::2], fields[1::2], strict=True):
            whose, model, name = msgspec.json.decode(field)
            found[day, whose, model][name] = figure
        return {total: _sums([*map(figures.get, SUMS)]) for total, figures in found.items()}

    async def _divide(self, day: str, totals: dict[Total, Sums], division: Division) -> None:
        """A tenant's totals are read again with its shares, so that both are of one moment."""
        models = defaultdict[str, list[str]](list)
        for _, tenant, model in totals:
            models[tenant].append(model)
        unread = [*models.items()]
        while unread:
            pages = await self._run("shares", {"day": day, "tenants": unread[:_TENANTS_AT_A_TIME]})
            for (tenant, names), (figures, shares) in zip(unread, pages, strict=False):
                for model, each in zip(names, figures, strict=True):
                    division.add_total((day, tenant, model), _sums(each))
                for field, sums in zip(shares[::2], shares[1::2], strict=True):
                    labels = Labels(day, tenant, *msgspec.json.decode(field))
                    if (day, tenant, labels.model) in totals:  # or it was first used just now
                        division.add_share(labels, _sums(sums.split()))
            del unread[: len(pages)]

    async def _run(self, operation: str, given: object) -> Any:
        return await self._script.run(operation, msgspec.json.encode([given, _TERMS]))


def _row(total: Total) -> dict[str, Any]:
    return dict(zip(Labels._fields, total, strict=False))


def _field(labels: Labels) -> str:
    return msgspec.json.encode(labels[2:]).decode()


def _sums(figures: list[bytes | None]) -> Sums:
    return Sums.of([float(each or 0) for each in figures])


def _standing(*fields: bytes | int) -> Standing:
    texts = [each.decode() if isinstance(each, bytes) else each for each in fields]
    return msgspec.convert(
        dict(zip(Standing.__struct_fields__, texts, strict=True)), Standing, strict=False
    )
