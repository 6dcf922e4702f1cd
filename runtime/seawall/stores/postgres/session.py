"""A Postgres server as the SQL stores' logic sees it.

Nothing is kept in a session between transactions, so a pooler may give each to another connection.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from seawall_machines.failures.errors import ValidationError

from ..sql.database import Database, Session, SetUp

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise ValidationError(
        "a Postgres store needs the extra: pip install 'seawall[postgres]'"
    ) from None

_NOW = "SELECT date_part('epoch', clock_timestamp())"
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('seawall:' || :name, 0))"


class PostgresSession(Session):
    dialect = "postgres"

    def __init__(self, url: str) -> None:
        self._db = psycopg.connect(url, autocommit=True, prepare_threshold=None)

    def execute(self, statement: str, /, **values: Any) -> list[Any]:
        cursor = self._db.execute(_with_placeholders(statement), values)
        return cursor.fetchall() if cursor.description else []

    @contextmanager
    def transaction(self, *locks: str) -> Iterator[float]:
        with self._db.transaction():
            for name in sorted(locks):
                self.execute(_LOCK, name=name)
            yield self.now()

    def now(self) -> float:
        return float(self.execute(_NOW)[0][0])

    def create(self, *statements: str) -> None:
        with self.transaction("schema"):
            for statement in ("CREATE SCHEMA IF NOT EXISTS seawall", *statements):
                self.execute(statement)

    def table_of(self, name: str, **columns: str) -> str:
        cells = (
            f"CAST(value ->> {place} AS {kind}) AS {it}"
            for place, (it, kind) in enumerate(columns.items())
        )
        return f"(SELECT {', '.join(cells)} FROM jsonb_array_elements(CAST(:{name} AS jsonb)))"

    def is_usable(self) -> bool:
        return not self._db.closed

    def close(self) -> None:
        self._db.close()


@lru_cache(maxsize=1024)
def _with_placeholders(statement: str) -> bytes:
    return re.sub(r"(?<![:\w']):(\w+)", r"%(\1)s", statement.replace("%", "%%")).encode()


class PostgresDatabase(Database):
    faults = (psycopg.Error, OSError)

    def __init__(self, url: str, set_up: SetUp) -> None:
        super().__init__(set_up)
        self._url, parts = url, conninfo_to_dict(url)
        self.name = f"postgresql://{parts.get('host', '')}/{parts.get('dbname', '')}"

    def _connect(self) -> Session:
        return PostgresSession(self._url)
