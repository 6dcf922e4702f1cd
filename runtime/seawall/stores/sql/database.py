"""What the SQL stores' logic asks of a database.

Statements name their values as `:name` and their tables as `seawall.name`, which is a schema in
Postgres and nothing in SQLite. The logic is blocking code, run in a thread, so it suits both loops.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, TypeVar

import anyio.to_thread

from seawall_machines.failures.errors import StoreError

T = TypeVar("T")


class Session(ABC):
    """One connection."""

    dialect: ClassVar[Literal["sqlite", "postgres"]]

    @abstractmethod
    def execute(self, statement: str, /, **values: Any) -> list[Any]:
        """Run one statement, and give its rows. Values that it does not name are ignored."""

    @abstractmethod
    def transaction(self, *locks: str) -> AbstractContextManager[float]:
        """One commit, which waits for any other that names one of its locks. Gives the time."""

    @abstractmethod
    def now(self) -> float:
        """The store's own time, in seconds since the epoch."""

    @abstractmethod
    def create(self, *statements: str) -> None:
        """Make tables and indexes with `IF NOT EXISTS`, however many processes do so at once."""

    @abstractmethod
    def table_of(self, name: str, **columns: str) -> str:
        """A subquery for the value of that name, a JSON array of arrays. Columns map to types."""

    @abstractmethod
    def is_usable(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...


SetUp = Callable[[Session], None]  # run on each new connection


class Database(ABC):
    """A connection that is made when it is first needed, and again whenever it has been lost."""

    name: str  # safe to log
    faults: ClassVar[tuple[type[Exception], ...]]

    def __init__(self, set_up: SetUp) -> None:
        self._set_up = set_up
        self._session: Session | None = None
        self._limiter = anyio.CapacityLimiter(1)  # its own, so that busy tools cannot starve it
        self._lock = threading.Lock()  # a thread runs on when its caller is cancelled

    async def run(self, work: Callable[[Session], T]) -> T:
        """Raises `StoreError` if the database fails. The work may then have been committed."""
        try:
            return await self._in_thread(lambda: self._locked(work))
        except self.faults as error:
            raise StoreError(f"cannot use the store {self.name}: {error}") from None

    def close(self) -> None:
        if self._lock.acquire(blocking=False):  # or else it closes when its thread lets go of it
            if self._session:
                self._session.close()
            self._lock.release()

    @abstractmethod
    def _connect(self) -> Session: ...

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work, limiter=self._limiter, abandon_on_cancel=True)

    def _locked(self, work: Callable[[Session], T]) -> T:
        with self._lock:
            if self._session and not self._session.is_usable():
                stale, self._session = self._session, None
                stale.close()
            if self._session is None:
                session = self._connect()
                try:
                    self._set_up(session)
                except BaseException:
                    session.close()
                    raise
                self._session = session
            return work(self._session)
