"""Opening a store's SQLite file, which all its parts share."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seawall_machines.failures.errors import ValidationError

APPLICATION = int.from_bytes(b"SeaW")
MEMORY = ":memory:"
LOCK_TIMEOUT = 10.0  # for another process's lock
_creating = threading.Lock()
_IDENTITY = "SELECT application_id, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id"


@contextmanager
def setting_up(path: str | os.PathLike[str]) -> Iterator[sqlite3.Connection]:
    """The file, made if need be. It stays open unless the block fails.

    Another program's file is refused.
    """
    if path != MEMORY:
        # SQLite gives its other files this one's mode. Closing a file drops all of the process's
        # locks on it, so only a new one is opened here, and no other thread has it yet.
        with _creating, suppress(FileExistsError):
            Path(os.path.realpath(path)).touch(0o600, exist_ok=False)
    db = sqlite3.connect(path, timeout=LOCK_TIMEOUT, isolation_level=None, check_same_thread=False)
    try:
        application, tables = db.execute(_IDENTITY).fetchone()
        if application != APPLICATION and tables:
            raise ValidationError(f"{path} is another program's database, not a store of jobs")
        yield db
    except BaseException:
        db.close()
        raise


def switch_to_wal(db: sqlite3.Connection) -> None:
    # Where two processes do this at once, SQLite fails one without waiting.
    deadline = time.monotonic() + LOCK_TIMEOUT
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
