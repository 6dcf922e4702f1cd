"""The store for a fleet that has Postgres. Its tables are in the schema `seawall`."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from ..sql.database import Database, SetUp
from ..sql.store import SqlStore
from ..store import SharedLimits, SyncSecrets
from .address import Address
from .database import PostgresDatabase

if TYPE_CHECKING:
    from ..jobs import JobStore


class PostgresStore(SqlStore):
    is_shared = True

    def __init__(self, url: str) -> None:
        self.url, self.address = url, Address(url)

    def exists(self) -> bool:
        return True

    def database(self, set_up: SetUp) -> Database:
        return PostgresDatabase(self.address, set_up)

    def jobs(self) -> AbstractAsyncContextManager[JobStore]:
        from .jobs import open_jobs

        return open_jobs(self.address)

    def secrets(self) -> AbstractAsyncContextManager[SyncSecrets]:
        from .secret import open_secrets

        return open_secrets(self)

    def limits(self) -> SharedLimits:
        from .limits import shared_limits

        return shared_limits(self)
