"""What is particular to jobs in a SQLite file.

Each query gives its rows back as one text. The sqlite3 module gives up the GIL for every row, and a
busy event loop is slow to return it. Any column may hold anything, so each is cast on its way out.
"""

import os
import sqlite3
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, closing, nullcontext, suppress
from functools import lru_cache
from typing import Any, TypeVar, cast

import anyio.lowlevel
import msgspec

from seawall_machines.failures.errors import StoreError
from seawall_machines.jobs.job import FORMAT

from ..jobs import Row, newer_format, rows_from, to_json
from ..sql.database import Session
from ..sql.jobs import SqlJobs
from ..sql.jobs.statements import Dialect, Statements
from .database import APPLICATION, LOCK_TIMEOUT, MEMORY
from .session import SqliteDatabase, SqliteSession

T = TypeVar("T")

_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS jobs (
        id TEXT PRIMARY KEY, state TEXT, token TEXT, at REAL, lane TEXT, body TEXT
    );
    CREATE INDEX IF NOT EXISTS by_state ON jobs (state, at);
    CREATE INDEX IF NOT EXISTS by_lane ON jobs (lane, at) WHERE lane > '';
    CREATE TABLE IF NOT EXISTS steps (job TEXT, step TEXT, data TEXT, PRIMARY KEY (job, step));
    CREATE TABLE IF NOT EXISTS clock (at REAL);
    CREATE TABLE IF NOT EXISTS messages (
        number INTEGER PRIMARY KEY, job TEXT, id TEXT, topic TEXT, data TEXT, UNIQUE (job, id)
    );
    CREATE INDEX IF NOT EXISTS untaken ON messages (job, number) WHERE data IS NOT NULL;
    CREATE TABLE IF NOT EXISTS events (
        job TEXT, number INTEGER, run TEXT, base INTEGER, data TEXT, PRIMARY KEY (job, number)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS schedules (name TEXT PRIMARY KEY, fired INTEGER);
    PRAGMA application_id = {APPLICATION};
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_DIALECT = Dialect(
    table_of=SqliteSession.table_of,
    key="rowid",
    now=":now",
    among="IN (SELECT value FROM json_each(:{}))",
    lookup="CROSS JOIN {table} ON {on}",
    as_bytes="CAST({} AS BLOB)",
    indexable="{}",
    event_is_in="(job, number) IN (SELECT job, number {})",
    using="INDEXED BY {}",
)
_CASTS: dict[type, str] = {
    str: "ifnull({} || '', '')",
    int: "ifnull(CAST({} AS INTEGER), 0)",
    float: "max(0.0, min(ifnull(CAST({} AS REAL), 0.0), 1e300))",
    bytes: "hex({})",
}
_BODY = "ifnull(CAST(body AS BLOB), '')"
_HEAD = [*map(_CASTS[str].format, ("jobs.id", "state", "token")), _CASTS[float].format("at")]
_ROWS = f"""
    SELECT CAST(json_group_array(json_array({", ".join(_HEAD)}, length({_BODY}))) AS BLOB),
    ifnull(CAST(group_concat({_BODY}, '') AS BLOB), x'')
    FROM json_each(:keys) CROSS JOIN jobs ON jobs.{{key}} = value
"""
# How many of the keys it takes to fill the room. It reads no body past those.
_FITTING = f"""
    WITH RECURSIVE taken (count, size) AS (
        SELECT 0, 0 UNION ALL
        SELECT count + 1, size + ifnull((
            SELECT length({_BODY}) FROM jobs
            WHERE {{key}} = json_extract(:keys, '$[' || count || ']')
        ), 0) FROM taken WHERE size < :room AND count < :count
    )
    SELECT max(count), max(size) FROM taken
"""
_STEPS = """
    SELECT CAST(json_group_object(step || '', data || '') AS BLOB) FROM steps WHERE job = :id
"""
_JOT = "REPLACE INTO steps SELECT id, ?, ? FROM jobs WHERE id = ? AND token = ?"
_PACE = "PRAGMA synchronous = {}; PRAGMA busy_timeout = {:.0f}; PRAGMA wal_autocheckpoint = {};"
_AT_ONCE, _AS_USUAL = _PACE.format("NORMAL", 0, 0), _PACE.format("FULL", LOCK_TIMEOUT * 1000, 1000)


class SqliteJobs(SqlJobs):
    _sql = Statements(_DIALECT)

    def __init__(self, path: str) -> None:
        super().__init__(SqliteDatabase(path, _set_up))
        self._database.thread.is_waited_for = True  # so that no claim is made and then lost

    async def jot(self, id: str, token: str, step: str, data: bytes) -> bool:
        """It is synced with the next commit. A trip to the thread would cost ten times as much."""

        def store(session: Session) -> bool:
            db = cast(SqliteSession, session).connection
            try:
                db.executescript(_AT_ONCE)
                return bool(db.execute(_JOT, (step, b64encode(data).decode(), id, token)).rowcount)
            except sqlite3.Error:  # another process is writing, or else the usual way will say why
                return False
            finally:
                with suppress(sqlite3.Error):
                    db.executescript(_AS_USUAL)

        return bool(self._database.run_if_idle(store))

    def close(self) -> None:
        self._database.close()

    async def _steps(self, id: str) -> bytes:
        return bytes(await self._run(lambda db: db.execute(_STEPS, id=id)[0][0]))

    async def _run(self, work: Callable[[Session], T]) -> T:
        if self._database.name == MEMORY:  # with no thread to wait for, it would never yield
            await anyio.lowlevel.checkpoint()
        return await self._database.run(work)

    def _atomic(self, db: Session, is_read: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_read else db.atomic()

    def _select(
        self, db: Session, query: str, columns: Mapping[str, type], **values: Any
    ) -> list[Any]:
        [(text,)] = db.execute(_as_one_text(query, *columns.items()), **values)
        rows: list[Any] = msgspec.json.decode(text.decode(errors="replace"))
        for place, kind in enumerate(columns.values()):
            for row in rows if kind is bytes else ():
                row[place] = bytes.fromhex(row[place])
        return rows

    def _fitting(
        self, db: Session, key: str, query: str, room: int, **values: Any
    ) -> tuple[list[Any], int]:
        found = self._select(db, query, {key: str if key == "id" else int}, **values)
        if not (keys := [each for (each,) in found]):
            return [], room
        asked = {"keys": to_json(keys), "count": len(keys), "room": room}
        [(count, size)] = db.execute(_FITTING.format(key=key), **asked)
        return keys[:count], room - size

    def _rows(self, db: Session, key: str, keys: Sequence[Any]) -> list[Row]:
        [(heads, bodies)] = db.execute(_ROWS.format(key=key), keys=to_json(keys))
        return rows_from(heads, bodies)


@lru_cache(maxsize=256)
def _as_one_text(query: str, *columns: tuple[str, type]) -> str:
    cells = ", ".join(_CASTS[kind].format(name) for name, kind in columns)
    return f"SELECT CAST(json_group_array(json_array({cells})) AS BLOB) FROM ({query})"


def _set_up(session: Session) -> None:
    session = cast(SqliteSession, session)
    session.file = None  # to look for it each time would give up the GIL once more
    [(version,)] = session.execute("PRAGMA user_version")
    if version > FORMAT:
        raise newer_format(session.path, version)
    if version < FORMAT:  # each format has only added to the one before
        session.connection.executescript(_SCHEMA)
    session.connection.executescript(f"""
        {_AS_USUAL}
        PRAGMA temp_store = MEMORY;
        PRAGMA cache_size = -16000;
        PRAGMA journal_size_limit = {64 * 2**20};
    """)


def make_store(path: str | os.PathLike[str]) -> None:
    """Unless it is there. A file that is anything else is left as it was."""
    with closing(SqliteSession(os.fspath(path))) as session:
        _set_up(session)


@asynccontextmanager
async def open_jobs(path: str) -> AsyncIterator[SqliteJobs]:
    with closing(SqliteJobs(path)) as store:
        await store._run(lambda db: None)
        try:
            yield store
        finally:  # in the thread, as closing may sync the file
            with anyio.CancelScope(shield=True), suppress(StoreError):
                await store._run(lambda db: db.close())
