"""The tables of spending, and how many rows are written to one in one statement.

A released process may share a SQLite file, and writes rows by position. So no table's columns can
change, which is why estimates, forfeits, refunds and shares have tables of their own.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from seawall_machines.money.tally import SUMS

from ...spending import REMEMBERED, SILENCE
from ..database import Session

LOCK = "spending"
REAL = "DOUBLE PRECISION"
IS_LIVE = f"abs(:now - at) < {SILENCE}"  # of a row of credit
CREDIT = "seawall.credit LEFT JOIN seawall.forfeits USING (tenant, member)"
FORFEIT = "coalesce(forfeit, usd)"


class Table:
    def __init__(self, name: str, key: str, /, **columns: str) -> None:
        self.name, self.key, self.columns = name, key, columns
        self._values = [each for each in columns if each not in key.split(", ")]

    def definition(self, db: Session) -> str:
        is_sqlite = db.dialect == "sqlite"
        text = "TEXT" if is_sqlite else 'TEXT COLLATE "C"'
        columns = (f"{name} {kind.replace('TEXT', text)}" for name, kind in self.columns.items())
        return f"""
            CREATE TABLE IF NOT EXISTS seawall.{self.name} (
                {", ".join(columns)}, PRIMARY KEY ({self.key})
            ) {"WITHOUT ROWID" * is_sqlite}
        """

    def add(self, db: Session, rows: Sequence[Sequence[Any]]) -> None:
        """Add their figures to those of the rows with the same keys."""
        figures = (name for name in self._values if self.columns[name] != "TEXT")
        self._write(db, rows, (f"{name} = kept.{name} + excluded.{name}" for name in figures))

    def put(self, db: Session, rows: Sequence[Sequence[Any]]) -> None:
        self._write(db, rows, (f"{name} = excluded.{name}" for name in self._values))

    def _write(self, db: Session, rows: Sequence[Sequence[Any]], changes: Iterable[str]) -> None:
        if rows:
            given = db.table_of("rows", **self.columns)
            statement = f"""
                INSERT INTO seawall.{self.name} AS kept SELECT * FROM {given} AS given WHERE true
                ON CONFLICT ({self.key}) DO UPDATE SET {", ".join(changes)}
            """
            db.defer(statement, rows=listed(rows))


def listed(rows: Sequence[Sequence[Any]]) -> str:
    return msgspec.json.encode(rows).decode()


def _texts(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "TEXT")


# A count is NUMERIC, which no provider's figure can overflow.
_COUNTS = dict.fromkeys(SUMS[:-2], "NUMERIC")
_TOTAL, _OF_TOTAL = _texts("day tenant model"), "tenant, day, model"

TOTALS = Table("spending", _OF_TOTAL, **_TOTAL, **_COUNTS, cost=REAL)
ESTIMATES = Table("estimates", _OF_TOTAL, **_TOTAL, estimated=REAL)
SHARES = Table(
    "spending_shares",
    "day, tenant, id",  # a digest of its labels, which are too long for an index
    **_texts("id day tenant model endpoint key_name end_user tags"),
    **_COUNTS,
    cost=REAL,
    estimated=REAL,
)
ROOM = Table("spending_room", "day, tenant", **_texts("day tenant"), used="BIGINT")
CREDITS = Table("credit", "tenant, member", **_texts("tenant member day"), usd=REAL, at=REAL)
FORFEITS = Table("forfeits", "tenant, member", **_texts("tenant member"), forfeit=REAL)
REFUNDS = Table("refunds", "one", one="INTEGER", count="BIGINT")
_BOOKS = Table("books", "one", one="INTEGER", name="TEXT", corrections="BIGINT")
REPORTS = Table("reports", "member", member="TEXT", number="BIGINT", at=REAL)
_ALL = TOTALS, ESTIMATES, SHARES, ROOM, CREDITS, FORFEITS, REFUNDS, _BOOKS, REPORTS
_BY_DAY = "CREATE INDEX IF NOT EXISTS spending_by_day ON seawall.spending (day)"


def set_up(db: Session) -> None:
    if db.dialect == "sqlite":
        db.execute("PRAGMA synchronous = NORMAL")
    db.create(*(table.definition(db) for table in _ALL), _BY_DAY)
    with db.transaction(LOCK) as now:
        books(db)
        db.execute("DELETE FROM seawall.reports WHERE at < :old", old=now - REMEMBERED)


def books(db: Session) -> tuple[str, int, int]:
    """The name that the store took when it was empty, and its corrections and refunds."""
    refunds = "coalesce((SELECT count FROM seawall.refunds), 0)"
    for name, corrections, count in db.execute(
        f"SELECT name, corrections, {refunds} FROM seawall.books"
    ):
        return name, corrections, count
    db.execute("INSERT INTO seawall.books VALUES (1, :name, 0)", name=secrets.token_hex(8))
    return books(db)
