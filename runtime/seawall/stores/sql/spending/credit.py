"""Telling a process how its budgets stand, and writing down the credit that it is granted."""

from seawall_machines.money.standing import Standing, credit_for
from seawall_machines.money.tally import Sums, Total

from ...spending import RESTORED, Report
from ..database import Session
from .booking import add_totals
from .tables import CREDIT, CREDITS, FORFEIT, FORFEITS, IS_LIVE, books, listed

_THEIRS = "tenant = asked.payer"
_IN_PERIOD = "day BETWEEN asked.first_day AND asked.last_day"
_BOOKED = f"seawall.spending WHERE {_THEIRS}"
_OTHERS = f"{CREDIT} WHERE {_THEIRS} AND member != :member"
_FIGURES = ", ".join(
    f"(SELECT coalesce({figure}, 0) FROM {rows})"
    for figure, rows in (
        ("sum(cost)", f"{_BOOKED} AND {_IN_PERIOD}"),
        ("sum(cost)", f"{_BOOKED} AND day = asked.first_day AND model = '{RESTORED}'"),
        (f"sum({FORFEIT})", f"{_OTHERS} AND NOT {IS_LIVE} AND {_IN_PERIOD}"),
        ("sum(usd)", f"{_OTHERS} AND {IS_LIVE}"),
        ("count(*)", f"{_OTHERS} AND {IS_LIVE}"),
    )
)


def answer(db: Session, report: Report, now: float) -> list[Standing]:
    if not report.requests:
        return []
    name, corrections, refunds = books(db)
    standings, restorations = [], dict[Total, Sums]()
    for request, figures in zip(report.requests, _figures(db, report, now), strict=True):
        (booked, restored, forfeited, held, members), ask = figures, request.ask
        if (missing := ask.restored - restored) > 0:
            restorations[request.period.first, request.tenant, RESTORED] = Sums(cost=missing)
            booked, restored = booked + missing, ask.restored
        credit = credit_for(ask, request.usd - booked - forfeited, held)
        money = booked, restored, forfeited, held
        standings.append(Standing(name, corrections, *money, int(members), credit, refunds))
    add_totals(db, restorations)
    _write_down(db, report, standings, now)
    return standings


def _figures(db: Session, report: Report, now: float) -> list[list[float]]:
    asked = db.table_of("rows", place="INTEGER", payer="TEXT", first_day="TEXT", last_day="TEXT")
    rows = [
        (place, each.tenant, each.period.first, each.period.last)
        for place, each in enumerate(report.requests)
    ]
    statement = f"SELECT {_FIGURES} FROM {asked} AS asked ORDER BY place"
    found = db.execute(statement, rows=listed(rows), member=report.member, now=now)
    return [[*map(float, row)] for row in found]


def _write_down(db: Session, report: Report, standings: list[Standing], now: float) -> None:
    member, credits, forfeits, done = report.member, {}, {}, []
    for request, standing in zip(report.requests, standings, strict=True):
        tenant, ask = request.tenant, request.ask
        if ask.want:
            credits[tenant] = tenant, member, report.day, standing.credit, now
            forfeits[tenant] = tenant, member, min(standing.credit, ask.forfeit)
        else:
            done.append([tenant])
    CREDITS.put(db, [*credits.values()])
    FORFEITS.put(db, [*forfeits.values()])
    tenants = f"SELECT payer FROM {db.table_of('rows', payer='TEXT')} AS done"
    for table in (CREDITS, FORFEITS) if done else ():
        statement = (
            f"DELETE FROM seawall.{table.name} WHERE member = :member AND tenant IN ({tenants})"
        )
        db.defer(statement, member=member, rows=listed(done))
