"""The parts that every SQL store opens alike. Each is imported by those who need it."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from ..store import Store
from .database import Database, SetUp

if TYPE_CHECKING:
    from ..keys import KeyStore
    from ..spending import SpendingStore


class SqlStore(Store):
    @abstractmethod
    def database(self, set_up: SetUp) -> Database:
        """A connection for one part, which that part closes."""

    def spending(self) -> AbstractAsyncContextManager[SpendingStore]:
        from .spending import open_spending

        return open_spending(self)

    def keys(self) -> AbstractAsyncContextManager[KeyStore]:
        from .keys import open_keys

        return open_keys(self)
