"""A SQLite file as the SQL stores' logic sees it."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, TypeVar

from ..sql.database import Database, Session, SetUp
from .database import APPLICATION, MEMORY, setting_up, switch_to_wal

T = TypeVar("T")


class SqliteSession(Session):
    dialect = "sqlite"

    def __init__(self, path: str) -> None:
        with setting_up(path) as self.connection:
            switch_to_wal(self.connection)
        self.path = path
        self.file = None if path == MEMORY else os.stat(path)  # if set, it must stay at the path

    def execute(self, statement: str, /, **values: Any) -> list[Any]:
        return self.connection.execute(_without_schema(statement), values).fetchall()

    def change(self, statement: str, /, **values: Any) -> int:
        return self.connection.execute(_without_schema(statement), values).rowcount

    def atomic(self) -> sqlite3.Connection:
        self.connection.execute("BEGIN IMMEDIATE")
        return self.connection

    @contextmanager
    def transaction(self, *locks: str) -> Iterator[float]:
        with self.atomic():
            yield self.now()

    def now(self) -> float:
        return time.time()

    def create(self, *statements: str) -> None:
        with self.transaction():
            for statement in (*statements, f"PRAGMA application_id = {APPLICATION}"):
                self.execute(statement)

    @staticmethod
    def table_of(name: str, /, **columns: str) -> str:
        cells = (f"json_extract(value, '$[{place}]') AS {it}" for place, it in enumerate(columns))
        return f"(SELECT {', '.join(cells)} FROM json_each(:{name}))"

    def is_usable(self) -> bool:
        """A file that was deleted would take writes for ever."""
        with suppress(FileNotFoundError):
            return not self.file or os.path.samestat(os.stat(self.path), self.file)
        return False

    def close(self) -> None:
        self.connection.close()


@lru_cache(maxsize=1024)
def _without_schema(statement: str) -> str:
    return statement.replace("seawall.", "")


class SqliteDatabase(Database):
    faults = (sqlite3.Error, OSError)

    def __init__(self, path: str, set_up: SetUp) -> None:
        super().__init__(set_up)
        self.name = path

    def _connect(self) -> Session:
        return SqliteSession(self.name)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        # With no thread, a store in memory works in virtual time too.
        return work() if self.name == MEMORY else await super()._in_thread(work)
