"""A fleet's shared limits: lock, load, let `limits/ledger.py` decide, and save."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec

from seawall_machines.failures.errors import StoreError
from seawall_machines.limits.ledger import USAGE, Entry, exchange, usage_needed
from seawall_machines.limits.reports import Answer, Report

from ..sql.database import Session
from ..sql.store import SqlStore
from ..store import SharedLimits

# Unlogged, so nothing is flushed or replicated. A crash empties it, and a roll-call follows.
# With one index and room to spare, an update reuses its page and leaves little to vacuum.
_TABLE = """
    CREATE UNLOGGED TABLE IF NOT EXISTS seawall.fleet (
        name TEXT COLLATE "C" PRIMARY KEY, entry TEXT NOT NULL, expires DOUBLE PRECISION NOT NULL
    ) WITH (fillfactor = 30)
"""
# A member that freezes while it holds the lock is cut off, before the others go on alone.
_LOCK = """
    SELECT set_config('idle_in_transaction_session_timeout', '2s', true),
        set_config('synchronous_commit', 'off', true),
        pg_advisory_xact_lock(hashtextextended('seawall:fleet', 0))
"""
_LOAD = f"""
    WITH clock AS MATERIALIZED (SELECT date_part('epoch', clock_timestamp()) AS now)
    SELECT now, name, entry FROM clock LEFT JOIN seawall.fleet ON expires > now
        AND (NOT starts_with(name, '{USAGE}') OR name = ANY(string_to_array(:needed, ' ')))
"""
_SAVE = """
    WITH given AS {given}, swept AS (
        DELETE FROM seawall.fleet WHERE expires <= :now AND name NOT IN (SELECT id FROM given)
    )
    INSERT INTO seawall.fleet SELECT * FROM given
    ON CONFLICT (name) DO UPDATE SET entry = excluded.entry, expires = excluded.expires
"""
_decode = msgspec.json.Decoder(Entry).decode


def shared_limits(store: SqlStore) -> SharedLimits:
    return _PostgresLimits(store)


class _PostgresLimits:
    def __init__(self, store: SqlStore) -> None:
        self._database = store.database(lambda session: session.create(_TABLE))
        self._is_busy = True  # the last exchange changed something, so the next is likely to
        self.name = self._database.name

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        is_over = True
        try:
            yield
        except StoreError:
            is_over = False  # the database connects again by itself
            raise
        finally:
            if is_over:
                self._database.close()

    async def run(self, member: str, reports: Sequence[Report], /) -> list[Answer]:
        return await self._database.run(partial(self._exchange, member, reports))

    def _exchange(self, member: str, reports: Sequence[Report], session: Session) -> list[Answer]:
        def decide() -> tuple[float, list[Answer], dict[str, Entry]]:
            now, entries = _load(session, usage_needed(reports))
            return now, *exchange(entries, member, reports, now)

        if not self._is_busy:  # what changes nothing needs no lock, and is one round trip
            _, answers, changed = decide()
            if not changed:
                return answers
        with session.atomic():  # two round trips: to lock and load, and to save and commit
            session.defer(_LOCK)
            now, answers, changed = decide()
            if changed:
                _save(session, changed, now)
        self._is_busy = bool(changed)
        return answers


def _load(session: Session, needed: list[str]) -> tuple[float, dict[str, Entry]]:
    rows, entries = session.execute(_LOAD, needed=" ".join(needed)), {}
    for _, name, entry in rows:
        with suppress(msgspec.DecodeError):  # then it is as good as lost, and soon replaced
            if name:
                entries[name] = _decode(entry)
    return rows[0][0], entries


def _save(session: Session, changed: dict[str, Entry], now: float) -> None:
    rows = [(name, msgspec.json.encode(it).decode(), it.expires) for name, it in changed.items()]
    given = session.table_of("rows", id="TEXT", entry="TEXT", expires="DOUBLE PRECISION")
    session.defer(_SAVE.format(given=given), rows=msgspec.json.encode(rows).decode(), now=now)
