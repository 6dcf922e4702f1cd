"""Reading spending. The database filters and sums it, and each day's figures are of one moment."""

from msgspec.structs import replace

from seawall_machines.money.labels import NO_TAGS, OTHERS, Labels
from seawall_machines.money.tally import SUMS, Sums

from ...chargeback import LABELS, USUAL, Division, Query, Spending
from ...spending import UNSETTLED
from ..database import Session
from .tables import CREDIT, FORFEIT, IS_LIVE, SHARES, listed

_COLUMNS = dict(zip(LABELS, [*SHARES.columns][1:], strict=False))
_TOTALS = "seawall.spending LEFT JOIN seawall.estimates USING (tenant, day, model)"
_FORFEITS = f"""(
    SELECT day, tenant, '{UNSETTLED}' AS model, {", ".join(f"0 AS {name}" for name in SUMS[:-2])},
        {FORFEIT} AS cost, {FORFEIT} AS estimated
    FROM {CREDIT} WHERE {FORFEIT} > 0 AND NOT {IS_LIVE}
) AS forfeited"""
_SOME_TAGS = {
    "sqlite": "json_group_object(key, value) FROM json_each(tags)",
    "postgres": "CAST(json_object_agg(key, value) AS TEXT) FROM json_each(CAST(tags AS json))",
}
_DAYS = """
    SELECT day FROM seawall.spending WHERE day BETWEEN :first AND :last
    UNION SELECT day FROM seawall.credit WHERE day BETWEEN :first AND :last
"""


def read(db: Session, query: Query) -> list[Spending]:
    division = Division(query)
    if query.needs_shares:  # there may be too many for one statement's time
        for (day,) in db.execute(_DAYS, first=query.first, last=query.last):
            _gather(db, replace(query, first=day, last=day), division)
    else:
        _gather(db, query, division)
    return division.rows()


def _gather(db: Session, query: Query, division: Division) -> None:
    kept = {label: column for label, column in _COLUMNS.items() if label in query.by}
    usual = {label: column for label, column in kept.items() if label in USUAL}
    parts = [_summed(0, _TOTALS, usual, query), _summed(0, _FORFEITS, usual, query)]
    if query.tag_names and "tag" not in kept:
        names = f"SELECT tag FROM {db.table_of('names', tag='TEXT')} AS names"
        kept["tag"] = f"(SELECT {_SOME_TAGS[db.dialect]} WHERE key IN ({names}))"
    if query.needs_shares:
        parts.append(_summed(1, f"seawall.{SHARES.name}", kept, query))
    rows = db.execute(
        " UNION ALL ".join(parts),
        first=query.first,
        last=query.last,
        tenant=query.tenant,
        names=listed([[name] for name in (*query.tag_names, OTHERS)]),
        now=db.now(),
    )
    for is_share, day, tenant, model, endpoint, key, user, tags, *figures in rows:
        sums = Sums.of(figures)
        if is_share:
            division.add_share(
                Labels(day, tenant, model, endpoint, key, user, tags or NO_TAGS), sums
            )
        else:
            division.add_total((day, tenant, model), sums)


def _summed(is_share: int, source: str, kept: dict[str, str], query: Query) -> str:
    labels = ", ".join(kept.get(label, "''") for label in LABELS)
    sums = ", ".join(f"coalesce(sum({name}), 0)" for name in SUMS)
    groups = ", ".join(str(place) for place, label in enumerate(LABELS, 2) if label in kept)
    return f"""
        SELECT {is_share}, {labels}, {sums} FROM {source}
        WHERE day BETWEEN :first AND :last {"" if query.tenant is None else "AND tenant = :tenant"}
        {groups and f"GROUP BY {groups}"}
    """
