"""A Postgres server as the SQL stores' logic sees it.

A pooler may give each transaction to another of the server's sessions. So behind one, nothing is
kept in a session: settings are made anew in each transaction, and no statement is prepared.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

from seawall_machines.failures.errors import ValidationError

from ..sql.database import Session
from .address import Address
from .pipeline import TIMEOUT, Outcome, Pipeline

NOW = "date_part('epoch', clock_timestamp())"
# The transaction was in another's way, and was undone. The connection is as good as before.
CONFLICTS = (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected)

_SETTINGS = {
    # The server ends a client that stalls or vanishes with locks, before those who wait give up.
    "idle_in_transaction_session_timeout": "5s",
    "tcp_user_timeout": "5s",
    "lock_timeout": "8s",
    "statement_timeout": f"{TIMEOUT:.0f}s",
    "extra_float_digits": "3",
    "jit": "off",
}
_CONFIGURE = """
    SELECT count(set_config(key, value, :is_local)), CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', :is_local) END
    FROM json_each_text(:settings)
"""
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('seawall:' || :name, 0))"
_EXISTING = """
    SELECT relname FROM pg_namespace LEFT JOIN pg_class ON relnamespace = pg_namespace.oid
    WHERE nspname = 'seawall'
"""
_CREATED = re.compile(r"\s*CREATE\s[\w\s]*?IF NOT EXISTS\s+(?:seawall\.)?(\w+)")


class PostgresSession(Session):
    dialect = "postgres"

    def __init__(self, address: Address, settings: Mapping[str, str]) -> None:
        self.name = address.name
        self._pipeline = pipeline = Pipeline(address.options)
        self._is_atomic = False
        try:
            found = pipeline.add("SELECT pg_backend_pid(), getdatabaseencoding()", {})
            pipeline.run()
            [(process, encoding)] = found
            if encoding != "UTF8":
                raise ValidationError(f"the store {self.name} must be in UTF8, not {encoding}")
            # A pooler makes up the process id that it tells a client.
            self.is_pooled = process != pipeline.libpq.backend_pid
            chosen = json.dumps({**_SETTINGS, **settings})
            self._settings = {"settings": chosen, "is_local": self.is_pooled}
            if not self.is_pooled:
                pipeline.add(_CONFIGURE, self._settings)
                pipeline.run()
                pipeline.may_prepare = True
        except BaseException:
            pipeline.close()
            raise

    def execute(self, statement: str, /, **values: Any) -> Outcome:
        outcome = self.defer(statement, **values)
        if self._is_atomic:
            self._pipeline.run()
        return outcome

    def change(self, statement: str, /, **values: Any) -> int:
        return self.execute(statement, **values).changed

    def defer(self, statement: str, /, **values: Any) -> Outcome:
        if self._is_atomic:
            return self._pipeline.add(statement, values)
        with self.atomic():
            return self._pipeline.add(statement, values)

    @contextmanager
    def atomic(self) -> Iterator[None]:
        pipeline, self._is_atomic = self._pipeline, True
        try:
            pipeline.add("BEGIN ISOLATION LEVEL READ COMMITTED", {})
            if self.is_pooled:
                pipeline.add(_CONFIGURE, self._settings)
            yield
            pipeline.add("COMMIT", {})
            pipeline.run()
        except BaseException as error:
            # A new connection may find another server, and makes any tables that have gone.
            if isinstance(error, psycopg.Error) and not isinstance(error, CONFLICTS):
                self.close()
            else:
                self._roll_back()
            raise
        finally:
            self._is_atomic = False

    @contextmanager
    def transaction(self, *locks: str) -> Iterator[float]:
        with self.atomic():
            for name in sorted(locks):
                self.defer(_LOCK, name=name)
            yield self.now()

    def now(self) -> float:
        return float(self.execute(f"SELECT {NOW}")[0][0])

    def create(self, *statements: str) -> None:
        """Even with `IF NOT EXISTS`, a statement would need the right to create, and lock."""
        names = {each: match[1].lower() for each in statements if (match := _CREATED.match(each))}
        if names and self._existing().issuperset(names.values()):
            return
        try:
            self._create(statements, names)
        except psycopg.errors.InsufficientPrivilege as error:
            advice = "some tables are yet to be made, which needs the right to CREATE"
            raise psycopg.errors.InsufficientPrivilege(f"{error}; {advice}") from None

    def _create(self, statements: tuple[str, ...], names: Mapping[str, str]) -> None:
        with self.transaction("schema"):
            if not (existing := self._existing()):
                self.defer("CREATE SCHEMA seawall")
            if not (names and existing.issuperset(names.values())):
                for statement in statements:
                    if names.get(statement, "") not in existing:
                        self.defer(statement)

    @staticmethod
    def table_of(name: str, /, **columns: str) -> str:
        cells = (
            f"CAST(value ->> {place} AS {kind}) AS {it}"
            for place, (it, kind) in enumerate(columns.items())
        )
        rows = f"jsonb_array_elements(CAST(CAST(:{name} AS text) AS jsonb))"
        return f"(SELECT {', '.join(cells)} FROM {rows})"

    def is_usable(self) -> bool:
        """A server that speaks unasked is saying goodbye."""
        return not (self._pipeline.is_closed or self._pipeline.has_input())

    def close(self) -> None:
        self._pipeline.close()

    @property
    def socket(self) -> int:
        return self._pipeline.libpq.socket

    def take_notifications(self) -> int:
        """How many have come. It does not wait."""
        libpq = self._pipeline.libpq
        libpq.consume_input()
        return sum(1 for _ in iter(libpq.notifies, None))

    def _existing(self) -> set[str | None]:
        """The schema's tables and indexes, or only None if it is empty."""
        return {name for (name,) in self.execute(_EXISTING)}

    def _roll_back(self) -> None:
        self._pipeline.discard()
        with suppress(psycopg.Error):  # then it has closed
            if self._pipeline.libpq.transaction_status != psycopg.pq.TransactionStatus.IDLE:
                self._pipeline.add("ROLLBACK", {})
                self._pipeline.run()
