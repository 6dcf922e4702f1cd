"""Jobs in a SQLite file.

Each statement takes its whole group as one JSON text and gives one text back. The sqlite3 module
gives up the GIL for every row, and a busy event loop is slow to return it.
"""

import os
import sqlite3
import threading
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any, TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from seawall_machines.failures.errors import StoreError
from seawall_machines.jobs.job import FORMAT, PENDING, JobState

from ..jobs import (
    KEPT_EVENTS,
    MAX_BYTES,
    Claim,
    EventPage,
    JobStore,
    Row,
    Send,
    Sent,
    Write,
    newer_format,
    rows_from,
    to_json,
)
from .database import APPLICATION, LOCK_TIMEOUT, setting_up, switch_to_wal
from .thread import StoreThread

T = TypeVar("T")

_TICK = 0.5  # how often the time is noted while jobs run and nothing is written
_SILENCE = 2.0  # a longer one counts as `_TICK / 2`
_LARGE = 100_000  # a longer body is bound by itself, since reading it out of JSON costs more
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS jobs (
        id TEXT PRIMARY KEY, state TEXT, token TEXT, at REAL, lane TEXT, body TEXT
    );
    CREATE INDEX IF NOT EXISTS by_state ON jobs (state, at);
    CREATE INDEX IF NOT EXISTS by_lane ON jobs (lane, at) WHERE lane > '';
    CREATE TABLE IF NOT EXISTS steps (job TEXT, step TEXT, data TEXT, PRIMARY KEY (job, step));
    CREATE TABLE IF NOT EXISTS clock (at REAL);
    CREATE TABLE IF NOT EXISTS messages (
        number INTEGER PRIMARY KEY, job TEXT, id TEXT, topic TEXT, data TEXT, UNIQUE (job, id)
    );
    CREATE INDEX IF NOT EXISTS untaken ON messages (job, number) WHERE data IS NOT NULL;
    CREATE TABLE IF NOT EXISTS events (
        job TEXT, number INTEGER, run TEXT, base INTEGER, data TEXT, PRIMARY KEY (job, number)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS schedules (name TEXT PRIMARY KEY, fired INTEGER);
    PRAGMA application_id = {APPLICATION};
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
# The casts are for damaged rows, where any column may hold anything.
_BODY = "ifnull(CAST(body AS BLOB), '')"
_AT = "max(0.0, min(ifnull(CAST(at AS REAL), 0.0), 1e300))"
_ROWS = f"""
    SELECT CAST(json_group_array(json_array(
        ifnull(jobs.id || '', ''), ifnull(state || '', ''), ifnull(token || '', ''), {_AT},
        length({_BODY})
    )) AS BLOB), ifnull(CAST(group_concat({_BODY}, '') AS BLOB), x'')
    FROM json_each(?) CROSS JOIN jobs ON jobs.{{key}} = value
"""
# How many of the keys it takes to fill the room. It reads no body past those.
_FITTING = f"""
    WITH RECURSIVE taken (count, size) AS (
        SELECT 0, 0 UNION ALL
        SELECT count + 1, size + ifnull((
            SELECT length({_BODY}) FROM jobs
            WHERE {{key}} = json_extract(:keys, '$[' || count || ']')
        ), 0) FROM taken WHERE size < :room AND count < :count
    )
    SELECT max(count) FROM taken
"""
_TIMES = f"""
    SELECT CAST(json_group_object(ifnull(id || '', ''), {_AT}) AS BLOB)
    FROM (SELECT id, at FROM jobs WHERE state = ? {{aged}} ORDER BY at DESC LIMIT ?)
"""
_CLOCK = "SELECT (SELECT at FROM clock), EXISTS (SELECT 1 FROM jobs WHERE state = 'running')"
_FIELDS = Write.__struct_fields__[:-2]  # few writes have mail or events, so those go apart
_LOAD = "INSERT INTO writes SELECT {} FROM json_each(?)".format(
    ", ".join(f"json_extract(value, '$[{place}]')" for place in range(len(_FIELDS)))
)
_STALE = """
    FROM writes WHERE
    ifnull((SELECT token || '' FROM jobs WHERE jobs.id = writes.id), '') NOT IN (old_token, token)
"""
_UPSERT = """
    INSERT INTO jobs SELECT id, state, token, :now + delay, lane, body FROM writes
    WHERE state > '' ON CONFLICT (id) DO UPDATE SET state = excluded.state, token = excluded.token,
    at = excluded.at, lane = excluded.lane, body = ifnull(nullif(excluded.body, ''), body)
    WHERE (excluded.state, excluded.token, excluded.lane, excluded.body)
    IS NOT (state, token, lane, '') OR abs(excluded.at - at) > 0.01
"""  # a lease that was renewed a moment ago is not worth two more pages to sync
_DELETES = (
    "DELETE FROM jobs WHERE id IN (SELECT id FROM writes WHERE state = '')",
    "DELETE FROM events WHERE job IN (SELECT id FROM writes WHERE state = '')",
    "DELETE FROM steps WHERE job IN (SELECT id FROM writes WHERE steps IS NULL)",
)
_ADD_STEPS = (
    "REPLACE INTO steps SELECT writes.id, key, value FROM writes, json_each(writes.steps)",
    "DELETE FROM writes",
)
# An event's number is its number in its run, plus the last number from before that run.
_LOG = """
    INSERT OR IGNORE INTO events
    SELECT batch.id, start + first + item.key, this_run, start, item.value FROM (
        SELECT key AS id, json_extract(value, '$[0]') AS this_run,
        json_extract(value, '$[1]') AS first, json_extract(value, '$[2]') AS items, ifnull((
            SELECT iif(run = json_extract(value, '$[0]'), base, number) FROM events
            WHERE job = key ORDER BY number DESC LIMIT 1
        ), 0) AS start FROM json_each(?) LIMIT -1
    ) AS batch CROSS JOIN json_each(items) AS item
"""
_TRIM = f"""
    DELETE FROM events WHERE (job, number) IN (
        SELECT job, number FROM json_each(?) CROSS JOIN events ON job = key
        AND number <= (SELECT max(number) FROM events WHERE job = key) - {KEPT_EVENTS}
    )
"""
_EVENTS = """
    SELECT CAST(state AS BLOB), CAST(token AS BLOB),
    (SELECT CAST(max(number) AS INTEGER) FROM events WHERE job = :id), (
        SELECT CAST(group_concat(CAST(number AS INTEGER) || ' ' || data, char(10)) AS BLOB) FROM (
            SELECT * FROM events WHERE job = :id AND number > :after ORDER BY number LIMIT :limit
        )
    ) FROM jobs WHERE id = :id
"""
_JOT = "REPLACE INTO steps SELECT id, ?, ? FROM jobs WHERE id = ? AND token = ?"
_PACE = "PRAGMA synchronous = {}; PRAGMA busy_timeout = {:.0f}; PRAGMA wal_autocheckpoint = {};"
_AT_ONCE, _AS_USUAL = _PACE.format("NORMAL", 0, 0), _PACE.format("FULL", LOCK_TIMEOUT * 1000, 1000)
_FIRED = "SELECT (SELECT CAST(fired AS INTEGER) FROM schedules WHERE name = ?)"
_MESSAGES = """
    SELECT key, number, CAST(ifnull(topic, '') AS BLOB), CAST(data AS BLOB)
    FROM json_each(?) CROSS JOIN messages INDEXED BY untaken
    ON job = key AND number > value AND data IS NOT NULL
"""
_TAKE = "UPDATE messages SET data = NULL WHERE number = ? AND job = ?"
_WAKE = """
    UPDATE jobs SET state = 'queued', at = min(at, :now) WHERE id = :id AND state = 'waiting'
    AND EXISTS (
        SELECT 1 FROM messages INDEXED BY untaken
        WHERE job = :id AND number > :seen AND data IS NOT NULL
    )
"""
_RECIPIENT = """
    SELECT (SELECT state FROM jobs WHERE id = :job),
    EXISTS (SELECT 1 FROM messages WHERE job = :job AND id = :id)
"""
_DUE = "SELECT rowid FROM jobs WHERE lane > '' AND lane = ? AND at <= ? ORDER BY at LIMIT ?"
_STRAYS = "SELECT rowid FROM jobs WHERE lane > '' AND CAST(lane AS BLOB) = ? AND at <= ? LIMIT ?"
_DRAW = """
    SELECT jobs.rowid FROM json_each(?) CROSS JOIN jobs ON jobs.rowid IN (
        SELECT rowid FROM jobs WHERE lane > '' AND lane = value AND at <= ? ORDER BY at LIMIT 4096
    ) ORDER BY state != 'queued', random() LIMIT ?
"""
_SIZES = """
    SELECT CAST(json_group_object(lane || '', size) AS BLOB)
    FROM (SELECT lane, count(*) AS size FROM jobs WHERE lane > '' GROUP BY lane)
"""
# Hops along the index from each lane to the next, however many jobs wait in them.
_READY = """
    WITH RECURSIVE lanes (name) AS (
        SELECT '' UNION ALL
        SELECT (SELECT lane FROM jobs INDEXED BY by_lane WHERE lane > name AND lane > ''
                ORDER BY lane LIMIT 1)
        FROM lanes WHERE name IS NOT NULL
    )
    SELECT ifnull(group_concat(hex(name), ' '), '') FROM lanes
    WHERE EXISTS (SELECT 1 FROM jobs WHERE lane > '' AND lane = name AND at <= ?)
"""


def connect(path: str | os.PathLike[str]) -> sqlite3.Connection:
    """Open the store, or make it. A file that is anything else is left as it was."""
    with setting_up(path) as (db, version):
        if version > FORMAT:
            raise newer_format(os.fspath(path), version)
        switch_to_wal(db)
        if version < FORMAT:  # each format has only added to the one before
            db.executescript(_SCHEMA)
        db.executescript(f"""
            {_AS_USUAL}
            PRAGMA temp_store = MEMORY;
            PRAGMA cache_size = -16000;
            PRAGMA journal_size_limit = {64 * 2**20};
            CREATE TEMP TABLE writes ({", ".join(_FIELDS)});
        """)
    return db


class SqliteJobs(JobStore):
    _db: sqlite3.Connection

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        self._lock = threading.Lock()  # of the connection
        self._thread = StoreThread()

    async def times(
        self, state: JobState, limit: int, age: float | None = None
    ) -> dict[str, float]:
        def find() -> bytes:
            if age is None:
                return bytes(self._ask(_TIMES.format(aged=""), state, limit))
            with self._db:
                until = self._now() - age
                return bytes(self._ask(_TIMES.format(aged="AND at <= ?"), state, until, limit))

        found = (await self._run(find)).decode(errors="replace")
        return msgspec.json.decode(found, type=dict[str, float])

    async def counts(self) -> dict[JobState, int]:
        query = "SELECT count(*) FROM jobs WHERE state = value"
        query = f"SELECT json_group_object(value, ({query})) FROM json_each(?)"
        counts = await self._run(self._ask, query, to_json(list(JobState)))
        return msgspec.json.decode(counts, type=dict[JobState, int])

    async def lane_sizes(self) -> dict[str, int]:
        sizes = (await self._run(self._ask, _SIZES)).decode(errors="replace")
        return msgspec.json.decode(sizes, type=dict[str, int])

    def jot(self, id: str, token: str, step: str, data: bytes) -> bool:
        """It is synced with the next commit. A trip to the thread would cost ten times as much."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            self._db.executescript(_AT_ONCE)
            return bool(
                self._db.execute(_JOT, (step, b64encode(data).decode(), id, token)).rowcount
            )
        except sqlite3.Error:  # another process is writing, or else the usual way will say why
            return False
        finally:
            with suppress(sqlite3.Error):
                self._db.executescript(_AS_USUAL)
            self._lock.release()

    async def send(self, send: Send) -> Sent:
        def commit() -> Sent:
            with self._db:
                return self._send(send, self._now(will_write=True))

        return await self._run(commit)

    async def events(self, id: str, after: int, limit: int) -> EventPage | None:
        values = {"id": id, "after": after, "limit": limit}
        for state, token, last, lines in await self._run(
            lambda: self._db.execute(_EVENTS, values).fetchall()
        ):
            parts = (line.partition(b" ") for line in (lines or b"").split(b"\n"))
            rows = sorted((int(number), data) for number, _, data in parts if number.isdigit())
            state, token = ((each or b"").decode(errors="replace") for each in (state, token))
            return EventPage(state if state in [*JobState] else "dead", token, last or 0, rows)
        return None

    async def fired(self, schedule: str) -> tuple[int | None, float]:
        return await self._run(self._ask, _FIRED, schedule), self.now()

    async def fire(
        self, schedule: str, last: int | None, until: int, writes: Sequence[Write]
    ) -> bool:
        def commit() -> bool:
            with self._db:
                now = self._now(will_write=True)
                if self._ask(_FIRED, schedule) != last:
                    return False
                self._db.execute("REPLACE INTO schedules VALUES (?, ?)", (schedule, until))
                self._write(writes, now)
                return True

        return await self._run(commit)

    async def _messages(self, seen: Mapping[str, int]) -> list[tuple[str, int, bytes, bytes]]:
        return await self._run(lambda: sorted(self._db.execute(_MESSAGES, (to_json(seen),))))

    async def _commit(
        self, writes: Sequence[Write], claims: Sequence[Claim]
    ) -> tuple[list[str], list[Row], list[bytes]]:
        def commit() -> tuple[list[str], list[Row], list[bytes]]:
            with self._db:
                now = self._now(will_write=bool(writes or claims))
                refused = self._write(writes, now) if writes else []
                claimed = self._claim(claims, now)
                return refused, claimed, [*map(bytes.fromhex, self._ask(_READY, now).split())]

        return await self._run(commit)

    async def _claim_from(self, lane: bytes, claim: Claim) -> list[Row]:
        def take() -> list[Row]:
            with self._db:
                now = self._now(will_write=True)
                return self._take(_STRAYS, lane, claim.limit, claim, now, MAX_BYTES)

        return await self._run(take)

    async def _read(self, ids: Sequence[str]) -> tuple[list[Row], int]:
        def read() -> tuple[list[Row], int]:
            count = self._fitting("id", ids, MAX_BYTES) if len(ids) > 1 else 1
            return self._rows("id", to_json(ids[:count])), count

        return await self._run(read)

    async def _steps(self, id: str) -> bytes:
        query = "SELECT CAST(json_group_object(step || '', data || '') AS BLOB) FROM steps"
        return bytes(await self._run(self._ask, f"{query} WHERE job = ?", id))

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        def locked() -> T:
            with self._lock:
                return work(*arguments)

        try:
            return await self._thread.run(locked)
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot use the store {self._path}: {error}", cause=error) from error

    def _ask(self, query: str, *values: Any) -> Any:
        [(answer,)] = self._db.execute(query, values)
        return answer

    def _now(self, will_write: bool = False) -> float:
        """The time, with the jobs moved along if it has jumped. It may begin a transaction."""
        if not will_write:
            [(last, is_running)] = self._db.execute(_CLOCK)
            now = self.now()
            gap = now - last if isinstance(last, float) else inf
            if gap > -_SILENCE and (gap < _TICK or not is_running):
                return now
        self._db.execute("BEGIN IMMEDIATE")
        last, now = self._ask("SELECT (SELECT at FROM clock)"), self.now()
        if isinstance(last, float) and abs(gap := now - last) >= _SILENCE:
            for state in (JobState.RUNNING, *(PENDING if gap < 0 else ())):
                shift = gap - _TICK / 2
                self._db.execute("UPDATE jobs SET at = at + ? WHERE state = ?", (shift, state))
        if not (isinstance(last, float) and 0 <= now - last < 0.01):
            self._db.execute("REPLACE INTO clock (rowid, at) VALUES (1, ?)", (now,))
        return now

    def _write(self, writes: Sequence[Write], now: float) -> list[str]:
        large = [(write.body, write.id) for write in writes if len(write.body) > _LARGE]
        small = [replace(each, body="") if len(each.body) > _LARGE else each for each in writes]
        self._db.execute(_LOAD, (to_json(small),))
        self._db.executemany("UPDATE writes SET body = ? WHERE id = ?", large)
        refused: list[str] = msgspec.json.decode(self._ask(f"SELECT json_group_array(id) {_STALE}"))
        if refused:
            self._db.execute(f"DELETE {_STALE}")
        if seen := {w.id: w.mail.seen for w in writes if w.mail and w.mail.must_be_read}:
            unread = [id for id, *_ in self._db.execute(_MESSAGES, (to_json(seen),))]
            self._db.executemany("DELETE FROM writes WHERE id = ?", zip(unread))
            refused += unread
        deletes = any(write.steps is None or not write.state for write in writes)
        for statement in (_UPSERT, *(_DELETES if deletes else ()), *_ADD_STEPS):
            self._db.execute(statement, {"now": now})
        for write in writes:
            if (write.mail or not write.state) and write.id not in refused:
                self._handle_mail(write, now)
        if logs := {w.id: w.events for w in writes if w.events and w.id not in refused}:
            self._db.execute(_LOG, (to_json(logs),))
            self._db.execute(_TRIM, (to_json(dict.fromkeys(logs)),))
        return refused

    def _handle_mail(self, write: Write, now: float) -> None:
        if not (mail := write.mail):
            self._db.execute("DELETE FROM messages WHERE job = ?", (write.id,))
            return
        self._db.executemany(_TAKE, [(number, write.id) for number in mail.taken])
        for send in mail.sends:
            self._send(send, now)
        if write.state == JobState.WAITING:
            self._db.execute(_WAKE, {"id": write.id, "seen": mail.seen, "now": now})

    def _send(self, send: Send, now: float) -> Sent:
        [(state, is_repeated)] = self._db.execute(_RECIPIENT, {"job": send.job, "id": send.id})
        if is_repeated:
            return "repeated"
        if state in (None, JobState.SUCCEEDED):
            return "too late" if state else "no job"
        values = (send.job, send.id, send.topic, send.data)
        self._db.execute("INSERT INTO messages VALUES (NULL, ?, ?, ?, ?)", values)
        self._db.execute(_WAKE, {"id": send.job, "seen": 0, "now": now})
        return "stored"

    def _claim(self, claims: Sequence[Claim], now: float) -> list[Row]:
        claimed: list[Row] = []
        room = MAX_BYTES
        for claim in claims:
            query, limit = (_DRAW, 1) if claim.is_probe else (_DUE, claim.limit)
            for lane in [to_json(claim.lanes)] if claim.is_probe else claim.lanes:
                rows = self._take(query, lane, limit, claim, now, room)
                claimed += rows
                limit, room = limit - len(rows), room - sum(len(row[-1]) for row in rows)
                if not limit:
                    break
        return claimed

    def _take(
        self, query: str, lane: str | bytes, limit: int, claim: Claim, now: float, room: int
    ) -> list[Row]:
        found = self._ask(f"SELECT json_group_array(rowid) FROM ({query})", lane, now, limit)
        if found == "[]":
            return []
        keys = msgspec.json.decode(found)
        due = to_json(keys[: self._fitting("rowid", keys, room)])
        self._db.execute(
            "UPDATE jobs SET state = ?, token = ?, at = ?, lane = '' "
            "WHERE rowid IN (SELECT value FROM json_each(?))",
            (JobState.RUNNING, claim.token, now + claim.lease, due),
        )
        return self._rows("rowid", due)

    def _fitting(self, key: str, keys: Sequence[str | int], room: int) -> int:
        values = {"keys": to_json(keys), "count": len(keys), "room": room}
        [(count,)] = self._db.execute(_FITTING.format(key=key), values)
        return int(count)

    def _rows(self, key: str, keys: str) -> list[Row]:
        [(heads, bodies)] = self._db.execute(_ROWS.format(key=key), (keys,))
        return rows_from(heads, bodies)


@asynccontextmanager
async def open_jobs(path: str | os.PathLike[str]) -> AsyncIterator[SqliteJobs]:
    store = SqliteJobs(path)
    with store._thread:
        store._db = await store._run(connect, path)
        try:
            yield store
        finally:
            with anyio.CancelScope(shield=True):
                await store._run(store._db.close)
