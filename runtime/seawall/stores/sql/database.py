"""What the SQL stores' logic asks of a database.

Statements name their values as `:name` and their tables as `seawall.name`, which is a schema in
Postgres and nothing in SQLite. The logic is blocking code, run in a thread, so it suits both loops.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar

from seawall_machines.failures.errors import StoreError

from .thread import StoreThread

T = TypeVar("T")


class Session(ABC):
    """One connection."""

    dialect: ClassVar[Literal["sqlite", "postgres"]]

    @abstractmethod
    def execute(self, statement: str, /, **values: Any) -> list[Any]:
        """Run one statement, and give its rows. Values that it does not name are ignored."""

    @abstractmethod
    def change(self, statement: str, /, **values: Any) -> int:
        """Run one statement, and give the number of rows that it wrote."""

    def defer(self, statement: str, /, **values: Any) -> list[Any]:
        """As `execute`, but in a transaction it may save a round trip by going with a later one.

        The list is filled by the time that the next `execute`, `change` or the commit returns.
        """
        return self.execute(statement, **values)

    @abstractmethod
    def atomic(self) -> AbstractContextManager[object]:
        """One commit, with no locks but those that its statements take."""

    @abstractmethod
    def transaction(self, *locks: str) -> AbstractContextManager[float]:
        """One commit, which waits for any other that names one of its locks. Gives the time."""

    @abstractmethod
    def now(self) -> float:
        """The store's own time, in seconds since the epoch."""

    @abstractmethod
    def create(self, *statements: str) -> None:
        """Make tables and indexes with `IF NOT EXISTS`, however many processes do so at once.

        Any other statement, such as one for a first row, may be left out once those all exist.
        """

    @staticmethod
    @abstractmethod
    def table_of(name: str, /, **columns: str) -> str:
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
        self.thread = StoreThread()
        self._lock = threading.Lock()  # of the session
        self._is_closed = False

    async def run(self, work: Callable[[Session], T]) -> T:
        """Raises `StoreError` if the database fails. The work may then have been committed.

        So it may if the caller is cancelled.
        """
        try:
            if self._is_closed:
                raise OSError("it is closed")
            return await self._in_thread(partial(self._locked, work))
        except self.faults as error:
            problem = " ".join(str(error).split())
            raise StoreError(f"cannot use the store {self.name}: {problem}") from None

    def run_if_idle(self, work: Callable[[Session], T]) -> T | None:
        """In the caller's own thread, for work that never waits. The database's errors come out."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return work(self._session) if self._session else None
        finally:
            self._release()

    def close(self) -> None:
        self._is_closed = True
        self.thread.stop()
        self._close_if_idle()

    @abstractmethod
    def _connect(self) -> Session: ...

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await self.thread.run(work)

    def _locked(self, work: Callable[[Session], T]) -> T:
        self._lock.acquire()
        try:
            if self._session and not self._session.is_usable():
                self._disconnect()
            if self._session is None:
                session = self._connect()
                try:
                    self._set_up(session)
                except BaseException:
                    session.close()
                    raise
                self._session = session
            return work(self._session)
        finally:
            self._release()

    def _release(self) -> None:
        self._lock.release()
        if self._is_closed:  # while it was at work
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._disconnect()
            finally:
                self._lock.release()

    def _disconnect(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
