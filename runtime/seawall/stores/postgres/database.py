"""Reaching a Postgres server that may be starting, restarting or failing over."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import anyio
import psycopg

from ..sql.database import Database, Session, SetUp
from . import pipeline
from .address import Address
from .session import CONFLICTS, PostgresSession

logger = logging.getLogger("seawall")

T = TypeVar("T")

# libpq gives no code for a failure to connect. What this does not know is not waited for.
_AWAY = re.compile(
    "Is the server running|timeout expired|failed to resolve|server closed the connection"
    "|the database system is|is read-only|too many clients|pgbouncer cannot connect|login.* failing"
)


class PostgresDatabase(Database):
    faults = (psycopg.Error, OSError)

    def __init__(
        self, address: Address, set_up: SetUp, settings: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(set_up)
        self.name, self._address, self._settings = address.name, address, settings or {}
        self.waits_for_server = True  # in its first use
        self.retries_conflicts = False  # for work that is one transaction, and so can be run again
        self._failure: psycopg.Error | None = None  # the last to leave it with no server

    def _connect(self) -> Session:
        return PostgresSession(self._address, self._settings)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        may_wait, self.waits_for_server = self.waits_for_server, False
        deadline, has_warned, has_moved = time.monotonic() + pipeline.TIMEOUT, False, False
        while True:
            try:
                return await super()._in_thread(partial(self._unless_failed, self._failure, work))
            except CONFLICTS:  # other work has its turn in between
                if not self.retries_conflicts or time.monotonic() > deadline:
                    raise
            except psycopg.errors.ReadOnlySqlTransaction:  # a primary that was fenced off
                if has_moved:
                    raise
                has_moved = True
            except psycopg.OperationalError as error:
                if not (may_wait and _is_away(error)) or time.monotonic() > deadline:
                    raise
                if not has_warned:
                    problem = " ".join(str(error).split())
                    logger.warning("waiting for the store %s: %s", self.name, problem)
                has_warned = True
                await anyio.sleep(0.25)

    def _unless_failed(self, known: psycopg.Error | None, work: Callable[[], T]) -> T:
        """Those who queued behind a silent server fail together, and not one timeout apart."""
        if self._failure is not known and self._session is None:
            raise psycopg.OperationalError(str(self._failure))
        try:
            return work()
        except psycopg.OperationalError as error:
            if not error.sqlstate:
                self._failure = psycopg.OperationalError(str(error))
                self.run_if_idle(lambda _: self._disconnect())
            raise


def _is_away(error: psycopg.OperationalError) -> bool:
    """Only a failure to connect, as work that has begun may have been committed."""
    return bool(re.match("connection|failed to resolve", str(error)) and _AWAY.search(str(error)))
