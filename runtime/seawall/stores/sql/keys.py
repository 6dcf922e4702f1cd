"""The gateway's keys in SQLite or Postgres."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec

from ..keys import KeyStore
from .database import Session
from .store import SqlStore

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


@asynccontextmanager
async def open_keys(store: SqlStore) -> AsyncIterator[KeyStore]:
    keys = SqlKeys(store)
    try:
        yield keys
    finally:
        keys.close()


class SqlKeys(KeyStore):
    def __init__(self, store: SqlStore) -> None:
        self._store = store
        self._database = store.database(_set_up)

    def close(self) -> None:
        self._database.close()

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
        try:
            return await self._database.run(work)
        except BaseException:
            # The connection may hang, or its tables be gone. A new one makes them again.
            self.close()
            self._database = self._store.database(_set_up)
            raise


def _set_up(session: Session) -> None:
    session.create(*_TABLES)


def _version(session: Session) -> str:
    rows = session.execute(
        f"""SELECT {_AS_BYTES[session.dialect].format("version")} FROM seawall.keys_version
        WHERE EXISTS (SELECT 1 FROM seawall.keys)"""
    )
    return repr(rows)
