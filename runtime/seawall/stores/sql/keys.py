"""The gateway's keys in SQLite or Postgres."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from typing import Protocol, TypeVar

import msgspec

from ..keys import KeyStore
from .database import Database, Session, SetUp

T = TypeVar("T")

_TABLES = (
    "CREATE TABLE IF NOT EXISTS seawall.keys (digest TEXT PRIMARY KEY, record TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS seawall.keys_version (one INTEGER PRIMARY KEY, version TEXT)",
)
_SET_VERSION = """
    INSERT INTO seawall.keys_version VALUES (1, :version)
    ON CONFLICT (one) DO UPDATE SET version = excluded.version
"""
# As text, one damaged value would fail the whole read.
_AS_BYTES = {"sqlite": "CAST(coalesce({}, '') AS BLOB)", "postgres": "convert_to({}, 'UTF8')"}


class _Owner(Protocol):
    def database(self, set_up: SetUp) -> Database: ...


@asynccontextmanager
async def open_keys(store: _Owner) -> AsyncIterator[KeyStore]:
    with closing(store.database(_set_up)) as database:
        yield SqlKeys(database)


class SqlKeys(KeyStore):
    def __init__(self, database: Database) -> None:
        self._database = database
        self._has_failed = False

    async def version(self) -> str:
        return await self._run(_version)

    async def _records(self) -> list[tuple[bytes, bytes]]:
        def read(session: Session) -> list[tuple[bytes, bytes]]:
            digest, record = map(_AS_BYTES[session.dialect].format, ("digest", "record"))
            return session.execute(f"SELECT {digest}, {record} FROM seawall.keys")

        return await self._run(read)

    async def _write(self, records: dict[str, str], old_version: str, new_version: str) -> bool:
        def write(session: Session) -> bool:
            given = session.table_of("records", digest="TEXT", record="TEXT")
            with session.transaction("keys"):
                if _version(session) != old_version:
                    return False
                session.execute(
                    f"""INSERT INTO seawall.keys SELECT * FROM {given} AS given WHERE true
                    ON CONFLICT (digest) DO UPDATE SET record = excluded.record""",
                    records=msgspec.json.encode([*records.items()]).decode(),
                )
                session.execute(_SET_VERSION, version=new_version)
            return True

        return await self._run(write)

    async def _run(self, work: Callable[[Session], T]) -> T:
        has_failed, self._has_failed = self._has_failed, True
        if has_failed:  # perhaps an older copy, with no such tables, has taken the store's place
            await self._database.run(_set_up)
        result = await self._database.run(work)
        self._has_failed = False
        return result


def _set_up(session: Session) -> None:
    session.create(*_TABLES)


def _version(session: Session) -> str:
    rows = session.execute(
        f"""SELECT {_AS_BYTES[session.dialect].format("version")} FROM seawall.keys_version
        WHERE EXISTS (SELECT 1 FROM seawall.keys)"""
    )
    return repr(rows)
