"""The store for one machine: a SQLite file that any number of processes may share."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path

from ..sql.database import Database, SetUp
from ..sql.store import SqlStore
from ..store import SyncSecrets
from .database import MEMORY
from .jobs import SqliteJobs, open_jobs
from .secret import sync_file, sync_nowhere
from .session import SqliteDatabase


class SqliteStore(SqlStore):
    def __init__(self, path: str) -> None:
        self.is_shared = path != MEMORY
        self.url = os.path.abspath(path) if self.is_shared else path

    def exists(self) -> bool:
        return os.path.exists(self.url)

    def jobs(self) -> AbstractAsyncContextManager[SqliteJobs]:
        return open_jobs(self.url)

    def database(self, set_up: SetUp) -> Database:
        return SqliteDatabase(self.url, set_up)

    def secrets(self) -> AbstractAsyncContextManager[SyncSecrets]:
        beside = partial(sync_file, Path(f"{self.url}.secret"))
        return nullcontext(beside if self.is_shared else sync_nowhere)

    def limits(self) -> None:
        return None
