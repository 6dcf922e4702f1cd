"""Adding a report's sums to the books, and correcting them."""

from collections import Counter, defaultdict
from hashlib import blake2b

import msgspec
from msgspec.structs import astuple

from seawall_machines.money.labels import MOST_SHARES, Labels
from seawall_machines.money.tally import Sums, Total

from ...spending import UNSETTLED, Report
from ..database import Session
from .tables import ESTIMATES, IS_LIVE, REFUNDS, REPORTS, ROOM, SHARES, TOTALS, listed

_LAST_REPORT = "SELECT number FROM seawall.reports WHERE member = :member"
_THAT_ROW = "day = :day AND tenant = :tenant AND model = :model"
_CORRECT = (
    f"UPDATE seawall.spending SET cost = :cost, unpriced = 0 WHERE {_THAT_ROW}",
    f"DELETE FROM seawall.estimates WHERE {_THAT_ROW}",
    "UPDATE seawall.books SET corrections = corrections + 1",
)
_FORGIVE = f"DELETE FROM seawall.credit WHERE tenant = :tenant AND day = :day AND NOT {IS_LIVE}"


def book(db: Session, report: Report, now: float) -> None:
    if not report.has_sums:
        return
    last = db.execute(_LAST_REPORT, member=report.member)
    if last and last[0][0] >= report.number:
        return
    REPORTS.put(db, [(report.member, report.number, now)])
    add_totals(db, report.totals)
    shares = _fitted(db, report.shares).items()
    SHARES.add(db, [(_id_of(labels), *labels, *astuple(sums)) for labels, sums in shares])


def add_totals(db: Session, totals: dict[Total, Sums]) -> None:
    rows = totals.items()
    TOTALS.add(db, [(*total, *astuple(sums)[:-1]) for total, sums in rows])
    ESTIMATES.add(db, [(*total, sums.estimated) for total, sums in rows if sums.estimated])
    if any(sums.cost < 0 for sums in totals.values()):
        REFUNDS.add(db, [(1, 1)])


def correct(db: Session, total: Total, cost: float, now: float) -> None:
    day, tenant, model = total
    add_totals(db, {total: Sums()})
    for statement in (*_CORRECT, _FORGIVE) if model == UNSETTLED else _CORRECT:
        db.execute(statement, day=day, tenant=tenant, model=model, cost=cost, now=now)


def _fitted(db: Session, shares: dict[Labels, Sums]) -> dict[Labels, Sums]:
    """With the new ones pooled for which their tenants have no room."""
    needing_room = [labels for labels in shares if labels != labels.pooled()]
    if not needing_room:
        return shares
    given = db.table_of("rows", place="INTEGER", day="TEXT", tenant="TEXT", id="TEXT")
    theirs = "kept.day = given.day AND kept.tenant = given.tenant"
    new = db.execute(
        f"""
        SELECT place, (SELECT used FROM seawall.{ROOM.name} AS kept WHERE {theirs})
        FROM {given} AS given
        WHERE (SELECT 1 FROM seawall.{SHARES.name} AS kept WHERE {theirs} AND kept.id = given.id)
            IS NULL
        """,
        rows=listed([(at, *each[:2], _id_of(each)) for at, each in enumerate(needing_room)]),
    )
    taken, left_out = Counter[tuple[str, str]](), set()
    for place, used in new:
        labels = needing_room[place]
        if (used or 0) + taken[labels[:2]] < MOST_SHARES:
            taken[labels[:2]] += 1
        else:
            left_out.add(labels)
    ROOM.add(db, [(*whose, count) for whose, count in taken.items()])
    fitted = defaultdict[Labels, Sums](Sums)
    for labels, sums in shares.items():
        fitted[labels.pooled() if labels in left_out else labels].add(sums)
    return fitted


def _id_of(labels: Labels) -> str:
    return blake2b(msgspec.json.encode(labels), digest_size=16).hexdigest()
