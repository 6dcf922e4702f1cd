"""Spending in a SQLite file, which any number of processes, and a queue of jobs, may share."""

import os
import secrets
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import anyio.to_thread
import msgspec

from seawall_machines.failures.errors import StoreError
from seawall_machines.money.standing import Standing, credit_for

from ..spending import (
    REMEMBERED,
    RESTORED,
    SILENCE,
    SUMS,
    UNSETTLED,
    Report,
    Request,
    Spending,
    in_order,
)
from ..sqlite.database import APPLICATION, MEMORY, setting_up, switch_to_wal
from .store import SqlStore

T = TypeVar("T")

# Estimates and forfeits have tables of their own, as a released process may share the file.
_SUMS = SUMS[:-1]
_SCHEMA = f"""
    PRAGMA synchronous = NORMAL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS spending (
        day TEXT, tenant TEXT, model TEXT, {", ".join(_SUMS)}, PRIMARY KEY (tenant, day, model)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS credit (
        tenant TEXT, member TEXT, day TEXT, usd REAL, at REAL, PRIMARY KEY (tenant, member)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS estimates (
        day TEXT, tenant TEXT, model TEXT, estimated REAL, PRIMARY KEY (tenant, day, model)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS forfeits (
        tenant TEXT, member TEXT, forfeit REAL, PRIMARY KEY (tenant, member)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS books (one INTEGER PRIMARY KEY, name TEXT, corrections INTEGER);
    CREATE TABLE IF NOT EXISTS refunds (one INTEGER PRIMARY KEY, count INTEGER);
    CREATE TABLE IF NOT EXISTS reports (member TEXT PRIMARY KEY, number INTEGER, at REAL);
    PRAGMA application_id = {APPLICATION};
    COMMIT;
"""
_NOTE = """
    INSERT INTO reports VALUES (?, ?, ?) ON CONFLICT (member)
    DO UPDATE SET number = excluded.number, at = excluded.at WHERE excluded.number > number
"""


def _adding(table: str, sums: tuple[str, ...], which: str) -> str:
    """One statement for all the rows, as sqlite3 gives up the GIL for each that it runs."""
    values = ", ".join(
        f"json_extract(value, '$.{name}')" for name in ("day", "tenant", "model", *sums)
    )
    added = ", ".join(f"{name} = {name} + excluded.{name}" for name in sums)
    return f"""
        INSERT INTO {table} SELECT {values} FROM json_each(?) WHERE {which}
        ON CONFLICT (tenant, day, model) DO UPDATE SET {added}
    """


_ADD = _adding("spending", _SUMS, "true")
_ADD_ESTIMATES = _adding("estimates", ("estimated",), "json_extract(value, '$.estimated') > 0")
_REFUND = "INSERT INTO refunds VALUES (1, 1) ON CONFLICT (one) DO UPDATE SET count = count + 1"
_BOOKS = "SELECT name, corrections, ifnull((SELECT count FROM refunds), 0) FROM books"
_THAT_ROW = "day = :day AND tenant = :tenant AND model = :model"
_IN_PERIOD = "day BETWEEN :period AND :period || '~'"
_IS_LIVE = f"abs(:now - at) < {SILENCE}"
_CREDIT = "credit LEFT JOIN forfeits USING (tenant, member)"
_FORFEIT = "coalesce(forfeit, usd)"
_STANDING = f"""
    SELECT (SELECT total(cost) FROM spending WHERE tenant = :tenant AND {_IN_PERIOD}),
        (SELECT total(cost) FROM spending WHERE {_THAT_ROW}),
        total({_FORFEIT} * (NOT {_IS_LIVE} AND {_IN_PERIOD})),
        total(usd * ({_IS_LIVE})), total({_IS_LIVE})
    FROM {_CREDIT} WHERE tenant = :tenant AND member != :member
"""
_ROWS = """
    SELECT spending.*, coalesce(estimated, 0.0)
    FROM spending LEFT JOIN estimates USING (tenant, day, model) WHERE day >= :since
"""
_LOST = f"""
    SELECT day, tenant, {_FORFEIT} FROM {_CREDIT}
    WHERE day >= :since AND {_FORFEIT} > 0 AND NOT {_IS_LIVE}
"""
_CORRECT = (
    f"UPDATE spending SET cost = :cost, unpriced = 0 WHERE {_THAT_ROW}",
    f"DELETE FROM estimates WHERE {_THAT_ROW}",
    f"""DELETE FROM credit
        WHERE :model = '{UNSETTLED}' AND tenant = :tenant AND day = :day AND NOT {_IS_LIVE}""",
    "UPDATE books SET corrections = corrections + 1",
)


class SqliteSpending:
    def __init__(self, path: str) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._file: os.stat_result | None = None
        self._limiter = anyio.CapacityLimiter(1)  # its own, so that busy tools cannot starve it
        self._lock = threading.Lock()  # a thread runs on when its caller is cancelled

    async def exchange(self, report: Report) -> list[Standing]:
        def commit(db: sqlite3.Connection) -> list[Standing]:
            with db:
                db.execute("BEGIN IMMEDIATE")
                now = time.time()
                if report.rows and db.execute(_NOTE, (report.member, report.number, now)).rowcount:
                    _add(db, report.rows)
                books = db.execute(_BOOKS).fetchone()
                return [_answer(db, report, request, books, now) for request in report.requests]

        return await self._run(commit)

    async def read(self, since: str) -> list[Spending]:
        def select(db: sqlite3.Connection) -> list[Spending]:
            asked = {"since": since, "now": time.time()}
            rows = [Spending(*row) for row in db.execute(_ROWS, asked)]
            return in_order(rows, db.execute(_LOST, asked))

        return await self._run(select)

    async def correct(self, row: Spending) -> None:
        def commit(db: sqlite3.Connection) -> None:
            with db:
                db.execute("BEGIN IMMEDIATE")
                _add(db, [Spending(row.day, row.tenant, row.model)])
                for statement in _CORRECT:
                    db.execute(statement, msgspec.structs.asdict(row) | {"now": time.time()})

        await self._run(commit)

    def close(self) -> None:
        if self._lock.acquire(blocking=False):  # or else it closes when its thread lets go of it
            if self._db:
                self._db.close()
            self._lock.release()

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def locked() -> T:
            with self._lock:
                return work(self._connection())

        try:
            if self._path == MEMORY:  # with no thread, it works in virtual time too
                return locked()
            return await anyio.to_thread.run_sync(
                locked, limiter=self._limiter, abandon_on_cancel=True
            )
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot use the store {self._path}: {error}") from None

    def _connection(self) -> sqlite3.Connection:
        """To the file that is now at the path. One that was deleted would take writes for ever."""
        if self._db and self._file and not _is_at(self._path, self._file):
            db, self._db = self._db, None
            db.close()
        if self._db is None:
            self._db = _connect(self._path)
            self._file = None if self._path == MEMORY else os.stat(self._path)
        return self._db


def _is_at(path: str, file: os.stat_result) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.stat(path), file)
    return False


def _connect(path: str) -> sqlite3.Connection:
    with setting_up(path) as (db, _):
        switch_to_wal(db)
        db.executescript(_SCHEMA)
        db.execute("INSERT OR IGNORE INTO books VALUES (1, ?, 0)", (secrets.token_hex(8),))
        db.execute("DELETE FROM reports WHERE at < ?", (time.time() - REMEMBERED,))
    return db


def _add(db: sqlite3.Connection, rows: list[Spending]) -> None:
    listed = (msgspec.json.encode(rows).decode(),)
    db.execute(_ADD, listed)
    if any(row.estimated for row in rows):
        db.execute(_ADD_ESTIMATES, listed)
    if any((row.cost or 0.0) < 0 for row in rows):
        db.execute(_REFUND)


def _answer(
    db: sqlite3.Connection,
    report: Report,
    request: Request,
    books: tuple[str, int, int],
    now: float,
) -> Standing:
    tenant, member, ask = request.tenant, report.member, request.ask
    asked = {"tenant": tenant, "member": member, "period": request.period, "now": now}
    asked |= {"day": request.first_day, "model": RESTORED}
    booked, restored, forfeited, held, members = db.execute(_STANDING, asked).fetchone()
    if (missing := ask.restored - restored) > 0:
        _add(db, [Spending(request.first_day, tenant, RESTORED, cost=missing)])
        booked, restored = booked + missing, ask.restored
    credit = credit_for(ask, request.usd - booked - forfeited, held)
    if ask.want:
        row = tenant, member, report.day, credit, now
        db.execute("REPLACE INTO credit VALUES (?, ?, ?, ?, ?)", row)
        forfeit = tenant, member, min(credit, ask.forfeit)
        db.execute("REPLACE INTO forfeits VALUES (?, ?, ?)", forfeit)
    else:
        for table in ("credit", "forfeits"):
            db.execute(f"DELETE FROM {table} WHERE tenant = ? AND member = ?", (tenant, member))
    return Standing(*books[:2], booked, restored, forfeited, held, int(members), credit, books[2])


@asynccontextmanager
async def open_spending(owner: SqlStore) -> AsyncIterator[SqliteSpending]:
    store = SqliteSpending(owner.url)
    try:
        yield store
    finally:
        store.close()
