"""The gateway's secrets, one a line, in a table of one row."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial

from ..secret import merged
from ..sql.database import Session
from ..sql.store import SqlStore
from ..store import SyncSecrets

_TABLE = "CREATE TABLE IF NOT EXISTS seawall.secrets (one INTEGER PRIMARY KEY, lines TEXT NOT NULL)"
_WRITE = """
    INSERT INTO seawall.secrets VALUES (1, :lines)
    ON CONFLICT (one) DO UPDATE SET lines = excluded.lines
"""


@asynccontextmanager
async def open_secrets(store: SqlStore) -> AsyncIterator[SyncSecrets]:
    with closing(store.database(lambda session: session.create(_TABLE))) as database:
        yield lambda known, new: database.run(partial(_sync, known, new))


def _sync(known: list[str], new: str, session: Session) -> tuple[list[str], int]:
    kept, lost = merged(stored := _read(session), known, new)
    if kept != stored:
        with session.transaction("secrets"):
            kept, lost = merged(_read(session), known, new)
            session.execute(_WRITE, lines="\n".join(kept))
    return kept, lost


def _read(session: Session) -> list[str]:
    rows = session.execute("SELECT lines FROM seawall.secrets")
    return [line for (lines,) in rows for line in lines.split("\n") if line]
