"""What is particular to jobs in Postgres.

A host's transaction may stay open for long, so it locks no job. It posts a message with no number,
and the first commit to see that message locks the job, numbers the message and wakes the job. So a
job's numbers rise in the order in which they become visible.
"""

from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, closing, suppress
from typing import Any, TypeVar, cast

import anyio
import psycopg

from seawall_machines.failures.errors import StoreError

from ..connections import fetcher
from ..jobs import Intake, Row, Write, to_json
from ..sql.database import Session
from ..sql.jobs import SqlJobs
from .address import Address
from .database import PostgresDatabase
from .intake import IDENTITY, HostIntake, check_new, other_database
from .session import PostgresSession
from .tables import CHANNEL, DIALECT, NOTIFY, ROWS, SQL, set_up

T = TypeVar("T")

_RELISTEN = 1.0
_SETTINGS = {
    # It shares its connection, so it gives way to other work and then tries again.
    "lock_timeout": "200ms",
    # Every statement should walk an index, whatever the tables held when it was planned. Only a
    # plain index scan marks the dead entries that it meets, so that the next one skips them.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_sort": "off",
    "max_parallel_workers_per_gather": "0",
    "plan_cache_mode": "force_generic_plan",
}
_AMONG = DIALECT.among.format("ids")
_SIZED = """
    SELECT id, coalesce((SELECT octet_length(body) FROM seawall.jobs WHERE id = listed.id), 0)
    FROM ({}) AS listed
"""
_STEPS = """
    SELECT convert_to(concat('{', string_agg(step || ':' || to_json(data), ','), '}'), 'UTF8')
    FROM seawall.steps WHERE job = :id
"""
_JOT = """
    INSERT INTO seawall.steps SELECT id, :step, :data FROM seawall.jobs
    WHERE id = :id AND token = :token FOR UPDATE SKIP LOCKED ON CONFLICT DO NOTHING
"""
_UNDELIVERED = "SELECT DISTINCT job FROM seawall.messages WHERE number IS NULL LIMIT 1000"
_FREE = f"SELECT id FROM seawall.jobs WHERE id {_AMONG} FOR UPDATE SKIP LOCKED"
_DELETE_ORPHANS = f"""
    DELETE FROM seawall.messages WHERE job {_AMONG} AND number IS NULL
    AND (SELECT 1 FROM seawall.jobs WHERE jobs.id = job) IS NULL
"""
_NUMBER = f"""
    UPDATE seawall.messages SET number = rowid + coalesce((
        SELECT number FROM seawall.messages AS earlier
        WHERE earlier.job = messages.job AND number IS NOT NULL ORDER BY number DESC LIMIT 1
    ), 0) WHERE job {_AMONG} AND number IS NULL
"""


class PostgresJobs(SqlJobs):
    _sql = SQL

    def __init__(self, address: Address) -> None:
        database = PostgresDatabase(address, set_up, _SETTINGS)
        database.retries_conflicts = True
        super().__init__(database)
        self._address = address
        self._identity = ""
        self._under_way = 0  # operations

    async def jot(self, id: str, token: str, step: str, data: bytes) -> bool:
        """One round trip, synced with the next commit. In a busy store it had better join that."""

        def store(db: Session) -> bool:
            values = {"step": self._step_name(step), "data": b64encode(data).decode()}
            with (session := cast(PostgresSession, db)).atomic():
                session.defer("SET LOCAL synchronous_commit = off")
                outcome = session.defer(_JOT, id=id, token=token, **values)
            return bool(outcome.changed)

        with suppress(StoreError):  # the usual way will say why
            return not self._under_way and await self._run(store)
        return False

    async def watch(self, on_work: Callable[[], None]) -> None:
        """On a connection of its own. Whatever it misses, a worker finds at its next poll."""
        while True:
            with (
                closing(PostgresDatabase(self._address, lambda db: None)) as database,
                suppress(StoreError, psycopg.Error),
            ):
                database.waits_for_server = False
                if not (session := await database.run(_listen)):
                    return
                on_work()  # for whatever came while nobody listened
                while True:
                    await anyio.wait_readable(session.socket)
                    if session.take_notifications():
                        on_work()
            await anyio.sleep(_RELISTEN)

    async def through(self, connection: object) -> Intake:
        [(theirs,)] = await (fetch := fetcher(connection))(IDENTITY, {})
        if theirs != self._identity:  # which changes when the server restarts
            [(self._identity,)] = await self._run(lambda db: db.execute(IDENTITY))
        if theirs != self._identity:
            raise other_database(self._address.name)
        return HostIntake(fetch)

    def close(self) -> None:
        self._database.close()

    async def _steps(self, id: str) -> bytes:
        return bytes(await self._run(lambda db: db.execute(_STEPS, id=id)[0][0]))

    async def _run(self, work: Callable[[Session], T]) -> T:
        self._under_way += 1
        try:
            return await super()._run(work)
        finally:
            self._under_way -= 1

    def _atomic(self, db: Session, is_read: bool) -> AbstractContextManager[object]:
        return db.atomic()

    def _select(
        self, db: Session, query: str, columns: Mapping[str, type], **values: Any
    ) -> list[Any]:
        return db.defer(f"SELECT {', '.join(columns)} FROM ({query}) AS found", **values)

    def _fitting(
        self, db: Session, key: str, query: str, room: int, **values: Any
    ) -> tuple[list[Any], int]:
        keys = []
        for id, size in db.execute(_SIZED.format(query), **values):
            if room > 0:
                keys.append(id)
                room -= size
        return keys, room

    def _rows(self, db: Session, key: str, keys: Sequence[Any]) -> list[Row]:
        return db.defer(ROWS, keys=to_json(keys))

    def _step_name(self, name: str) -> str:
        return to_json(name)  # as text cannot hold a NUL

    def _check_new(self, writes: Sequence[Write]) -> None:
        check_new(writes)

    def _late_mail(self, db: Session) -> Callable[[float], None]:
        undelivered = db.defer(_UNDELIVERED)

        def deliver(now: float) -> None:
            if undelivered:
                ids = to_json([job for (job,) in undelivered])
                db.defer(_DELETE_ORPHANS, ids=ids)  # their jobs were pruned before the commit
                if free := [id for (id,) in db.execute(_FREE, ids=ids)]:
                    self._deliver(db, free, now)

        return deliver

    def _number_messages(self, db: Session, jobs: Collection[str]) -> None:
        db.defer(_NUMBER, ids=to_json([*jobs]))

    def _notify(self, db: Session) -> None:
        db.defer(NOTIFY)


def _listen(db: Session) -> PostgresSession | None:
    """Behind a pooler it would hear nothing, and other clients would get its notifications."""
    session = cast(PostgresSession, db)
    if session.is_pooled:
        return None
    with session.atomic():
        session.defer("SET application_name = 'seawall listener'")
        session.defer(f"LISTEN {CHANNEL}")
    return session


@asynccontextmanager
async def open_jobs(address: Address) -> AsyncIterator[PostgresJobs]:
    with closing(PostgresJobs(address)) as store:
        await store._run(lambda db: None)
        yield store
