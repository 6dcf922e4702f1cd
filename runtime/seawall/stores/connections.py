"""A host's own connection to Postgres, of whichever library, as one way to run a statement.

No library is imported here: a host that has such a connection has imported its own.
"""

import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import anyio.to_thread

from seawall_machines.failures.errors import ValidationError

from .sql.placeholders import numbered

Rows = Sequence[Sequence[Any]]
Values = Mapping[str, str]
Fetch = Callable[[str, Values], Awaitable[Rows]]  # of a statement that names its values as `:name`

_KINDS = (
    "psycopg 3's Connection or AsyncConnection, asyncpg's Connection, SQLAlchemy's Connection or "
    "Session or their async forms, or Django's connection with a blocking queue"
)
_ALCHEMY = "sqlalchemy.ext.asyncio"


def fetcher(connection: Any) -> Fetch:
    """Its errors are the library's own, as the host must undo or retry its transaction."""
    if _is(connection, "sqlalchemy.orm.scoped_session", f"{_ALCHEMY}.async_scoped_session"):
        connection = connection()
    if fetch := _async_kind(connection):
        return partial(fetch, connection)
    if _is(connection, "psycopg.Connection"):
        return partial(_in_thread, _psycopg, connection)
    if _is(connection, "sqlalchemy.Connection", "sqlalchemy.orm.Session"):
        return partial(_in_thread, _sqlalchemy, connection)
    kind = f"{type(connection).__module__}.{type(connection).__qualname__}"
    raise ValidationError(f"`connection` must be {_KINDS}; this is a {kind}")


def for_blocking_caller(connection: Any) -> object:
    """Some stand for a different connection in each thread, so this runs in the caller's."""
    if _async_kind(connection) or _is(connection, f"{_ALCHEMY}.async_scoped_session"):
        raise ValidationError("an async connection needs the queue that `open_queue` gives")
    if _is(connection, "sqlalchemy.orm.scoped_session"):
        return connection()
    django = "django.db.backends.base.base.BaseDatabaseWrapper"
    if _is(connection, django, "django.utils.connection.ConnectionProxy"):
        connection.ensure_connection()
        return connection.connection
    return connection


def _is(connection: object, *classes: str) -> bool:
    places = (name.rpartition(".") for name in classes)
    kinds = (getattr(sys.modules.get(module), name, ()) for module, _, name in places)
    return any(isinstance(connection, kind) for kind in kinds)


def _async_kind(connection: object) -> Callable[[Any, str, Values], Awaitable[Rows]] | None:
    if _is(connection, "psycopg.AsyncConnection"):
        return _async_psycopg
    if _is(connection, "asyncpg.Connection"):
        return _asyncpg
    if _is(connection, f"{_ALCHEMY}.AsyncConnection", f"{_ALCHEMY}.AsyncSession"):
        return _async_sqlalchemy
    return None


def _psycopg(connection: Any, statement: str, values: Values) -> Rows:
    psycopg, (text, names) = sys.modules["psycopg"], numbered(statement)
    with psycopg.RawCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        return [*cursor.execute(text, [values[name] for name in names], prepare=False)]


async def _async_psycopg(connection: Any, statement: str, values: Values) -> Rows:
    psycopg, (text, names) = sys.modules["psycopg"], numbered(statement)
    async with psycopg.AsyncRawCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        await cursor.execute(text, [values[name] for name in names], prepare=False)
        return [*await cursor.fetchall()]


async def _asyncpg(connection: Any, statement: str, values: Values) -> Rows:
    text, names = numbered(statement)
    return [*await connection.fetch(text, *(values[name] for name in names))]


def _sqlalchemy(connection: Any, statement: str, values: Values) -> Rows:
    if _is(connection, "sqlalchemy.orm.Session"):
        connection = connection.connection()
    if (dialect := connection.dialect.name) != "postgresql":
        raise ValidationError(f"`connection` is to {dialect}, and not to the queue's database")
    return [*connection.execute(sys.modules["sqlalchemy"].text(statement), values)]


async def _async_sqlalchemy(connection: Any, statement: str, values: Values) -> Rows:
    return [*await connection.run_sync(_sqlalchemy, statement, values)]


async def _in_thread(
    fetch: Callable[[Any, str, Values], Rows], connection: Any, statement: str, values: Values
) -> Rows:
    """The connection is never used once this has returned, as the host may then roll back."""
    in_use, is_wanted = threading.Lock(), True

    def run() -> Rows:
        with in_use:
            return fetch(connection, statement, values) if is_wanted else []

    try:  # with a place of its own, as those in the others may be waiting for this transaction
        return await anyio.to_thread.run_sync(run, limiter=anyio.CapacityLimiter(1))
    finally:  # asyncio's own cancellation does not wait for a thread
        is_wanted = False
        with anyio.CancelScope(shield=True):
            while in_use.locked():
                await anyio.sleep(0.005)
