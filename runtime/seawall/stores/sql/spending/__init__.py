"""Spending in SQLite or Postgres, which any number of processes, and a queue of jobs, may share.

Every write takes the one lock, so no two processes are granted the same dollar, and none can
deadlock. It is held for a fixed few statements, however many rows and budgets a report has.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from seawall_machines.money.standing import Standing
from seawall_machines.money.tally import Total

from ...chargeback import Query, Spending
from ...spending import Report
from ..database import Database, Session, SetUp
from . import booking, credit, reading
from .tables import LOCK, set_up


class Owner(Protocol):
    is_shared: bool

    def database(self, set_up: SetUp) -> Database: ...


class SqlSpending:
    def __init__(self, owner: Owner) -> None:
        self._writer = owner.database(set_up)
        # A long read must not hold up the reports, or budgets would take the store to be away.
        self._reader = owner.database(set_up) if owner.is_shared else self._writer

    async def exchange(self, report: Report) -> list[Standing]:
        def commit(db: Session) -> list[Standing]:
            with db.transaction(LOCK) as now:
                booking.book(db, report, now)
                return credit.answer(db, report, now)

        return await self._writer.run(commit)

    async def read(self, query: Query) -> list[Spending]:
        return await self._reader.run(lambda db: reading.read(db, query))

    async def correct(self, total: Total, cost: float) -> None:
        def commit(db: Session) -> None:
            with db.transaction(LOCK) as now:
                booking.correct(db, total, cost, now)

        await self._writer.run(commit)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()


@asynccontextmanager
async def open_spending(owner: Owner) -> AsyncIterator[SqlSpending]:
    store = SqlSpending(owner)
    try:
        yield store
    finally:
        store.close()
