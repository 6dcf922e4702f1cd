"""Jobs in a SQL database.

SQLite has one writer at a time. Postgres has many, so a commit first locks the rows of all the jobs
that it will write or send to, in the order of their ids. Whatever happens to a job's steps,
messages and events happens under its lock. A claim passes over rows that others have locked.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, ClassVar, TypeVar

from msgspec.structs import asdict

from seawall_machines.jobs.job import PENDING, JobState

from ...jobs import (
    MAX_BYTES,
    Claim,
    Committed,
    EventPage,
    JobStore,
    Row,
    Send,
    Sent,
    Write,
    has_agent,
    to_json,
)
from ..database import Database, Session
from .statements import TICK, Statements

T = TypeVar("T")

_SILENCE = 2.0  # a longer one counts as `TICK / 2`
_FRESH = 0.05  # a commit does not note the time if another did so this lately
_LARGE = 100_000  # characters of a body
_HEAD, _NO_ROW = {"id": str, "token": str, "state": str, "at": float}, ("", "", "", 0.0)
_Heads = dict[str, tuple[str, str, str, float]]  # by id
_TIMES = "SELECT id, at FROM seawall.jobs WHERE state = :state {} ORDER BY at DESC, rowid DESC"
_SIZES = "SELECT lane, count(*) AS size FROM seawall.jobs WHERE lane > '' GROUP BY lane"
_SHIFT = "UPDATE seawall.jobs SET at = at + :shift WHERE state = :state"
_FIRED = "SELECT CAST(fired AS bigint) FROM seawall.schedules WHERE name = :name"
_FIRE = """
    INSERT INTO seawall.schedules VALUES (:name, :until)
    ON CONFLICT (name) DO UPDATE SET fired = excluded.fired
"""


class SqlJobs(JobStore):
    _sql: ClassVar[Statements]

    def __init__(self, database: Database) -> None:
        self._database = database

    async def times(
        self, state: JobState, limit: int, age: float | None = None
    ) -> dict[str, float]:
        def find(db: Session, now: float = 0.0, _: object = None) -> list[Any]:
            query = _TIMES.format("" if age is None else "AND at <= :until") + " LIMIT :limit"
            values = {"state": state.value, "limit": limit, "until": now - (age or 0.0)}
            return self._select(db, query, {"id": str, "at": float}, **values)

        state = JobState(state)
        return dict(await (self._run(find) if age is None else self._timed(find, is_read=True)))

    async def counts(self) -> dict[JobState, int]:
        query, states = self._sql.counts, to_json([*zip(JobState)])
        columns = {"name": str, "size": int}
        found = await self._run(lambda db: self._select(db, query, columns, states=states))
        return {JobState(name): size for name, size in found}

    async def lane_sizes(self) -> dict[str, int]:
        columns = {"lane": str, "size": int}
        return dict(await self._run(lambda db: self._select(db, _SIZES, columns)))

    async def send(self, send: Send) -> Sent:
        def commit(db: Session, now: float, _: object) -> Sent:
            [(state, is_repeated)] = db.execute(self._sql.recipient, job=send.job, id=send.id)
            if refusal := refusal_of(state, is_repeated):
                return refusal
            if not db.change(self._sql.post, **asdict(send)):  # by a host, which takes no lock
                return "repeated"
            self._deliver(db, [send.job], now)
            return "stored"

        return await self._timed(commit, [send.job])

    async def events(self, id: str, after: int, limit: int) -> EventPage | None:
        columns = {"part": int, "number": int, "state": str, "data": str}
        values = {"id": id, "after": after, "limit": limit}
        found = await self._run(lambda db: self._select(db, self._sql.events, columns, **values))
        if not found or min(found)[0]:
            return None
        (_, last, state, token), *page = sorted(found)
        rows = [(number, data.encode()) for _, number, _, data in page]
        return EventPage(state if state in [*JobState] else "dead", token, last, rows)

    async def fired(self, schedule: str) -> tuple[int | None, float]:
        return await self._run(lambda db: (_fired(db, schedule), self._clock(db)[0]))

    async def fire(
        self, schedule: str, last: int | None, until: int, writes: Sequence[Write]
    ) -> bool:
        def commit(db: Session, now: float, heads: _Heads) -> bool:
            # Only the one whose statement changes the row has won it.
            statement = f"{_FIRE} WHERE coalesce(CAST(schedules.fired AS bigint), -1) = :last"
            known = -1 if last is None else last
            if _fired(db, schedule) != last:
                return False
            if not db.change(statement, name=schedule, until=until, last=known):
                return False
            self._write(db, writes, heads, now)
            return True

        return await self._timed(commit, _jobs_in(writes))

    async def _messages(self, seen: Mapping[str, int]) -> list[tuple[str, int, bytes, bytes]]:
        return await self._run(lambda db: sorted(self._unread(db, seen)))

    async def _commit(self, writes: Sequence[Write], claims: Sequence[Claim]) -> Committed:
        def commit(db: Session, now: float, heads: _Heads) -> Callable[[], Committed]:
            refused = self._write(db, writes, heads, now) if writes else []
            keys = self._claim(db, claims, now)
            claimed, stepless = self._rows(db, sql.key, keys) if keys else [], []
            if keys and any(has_agent(lane) for claim in claims for lane in claim.lanes):
                stepless = self._select(db, sql.stepless, {"id": str}, keys=to_json(keys))
            ready = self._select(db, sql.ready, {"name": bytes}, now=now)
            return lambda: Committed(refused, claimed, _firsts(ready), _firsts(stepless))

        sql, is_read = self._sql, not (writes or claims)
        return (await self._timed(commit, _jobs_in(writes), is_read))()  # the lists are filled now

    async def _claim_from(self, lane: bytes, claim: Claim) -> list[Row]:
        def take(db: Session, now: float, _: object) -> list[Row]:
            values = {"lane": lane, "limit": claim.limit, "now": now}
            keys, _ = self._fitting(db, self._sql.key, self._sql.strays, MAX_BYTES, **values)
            self._take(db, keys, claim, now)
            return self._rows(db, self._sql.key, keys)

        return await self._timed(take)

    async def _read(self, ids: Sequence[str]) -> tuple[list[Row], int]:
        def read(db: Session) -> tuple[list[Row], int]:
            fitting = ids
            if len(ids) > 1:
                listed = to_json([*zip(ids)])
                fitting, _ = self._fitting(db, "id", self._sql.listed, MAX_BYTES, ids=listed)
            return self._rows(db, "id", fitting), len(fitting)

        return await self._run(read)

    async def _run(self, work: Callable[[Session], T]) -> T:
        return await self._database.run(work)

    # What each database does in its own way. The lists are filled as `Session.defer` fills them.

    @abstractmethod
    def _atomic(self, db: Session, is_read: bool) -> AbstractContextManager[object]:
        """With `is_read`, the work writes no job."""

    @abstractmethod
    def _select(
        self, db: Session, query: str, columns: Mapping[str, type], **values: Any
    ) -> list[Any]:
        """Those columns of the query's rows, each of its type whatever it holds."""

    @abstractmethod
    def _fitting(
        self, db: Session, key: str, query: str, room: int, **values: Any
    ) -> tuple[list[Any], int]:
        """The query's keys, up to the first whose body fills the room, and the room left."""

    @abstractmethod
    def _rows(self, db: Session, key: str, keys: Sequence[Any]) -> list[Row]:
        """The rows that exist of those keys, in their order."""

    def _step_name(self, name: str) -> str:
        return name

    def _check_new(self, writes: Sequence[Write]) -> None:
        """Refuse a job that the database could not keep."""

    def _late_mail(self, db: Session) -> Callable[[float], None]:
        """Begin to look for messages that hosts have committed. The function delivers them."""
        return lambda now: None

    def _number_messages(self, db: Session, jobs: Collection[str]) -> None:
        """Put new messages last in their inboxes, unless inserting them did so."""

    def _notify(self, db: Session) -> None:
        """Tell workers that there is work, with the commit."""

    # The clock.

    async def _timed(
        self,
        work: Callable[[Session, float, _Heads], T],
        jobs: Collection[str] = (),
        is_read: bool = False,
    ) -> T:
        """One commit, given the time and the heads of those jobs' rows, which are locked."""

        ids = to_json([*jobs])

        def commit(db: Session, has_moved: bool = False) -> T:
            with self._atomic(db, is_read):
                heads = self._select(db, self._sql.heads, _HEAD, ids=ids) if jobs else []
                deliver = self._late_mail(db)
                now, noted, is_running = self._clock(db)
                gap = now - noted if isinstance(noted, float) else -_SILENCE
                if has_moved or not (gap <= -_SILENCE or (gap >= _SILENCE and is_running)):
                    deliver(now)
                    outcome = work(db, now, {head[0]: head for head in heads})
                    if is_running if is_read else not 0 <= gap < _FRESH:  # last, to lock briefly
                        db.defer(self._sql.note_time, now=now, noted=noted)
                    return outcome
            self._move_with_clock(db)
            return commit(db, has_moved=True)

        return await self._run(commit)

    def _clock(self, db: Session) -> tuple[float, object, bool]:
        """The time, the one last noted, and whether jobs run though that was some while ago."""
        [found] = db.execute(self._sql.clock, now=self.now())
        return float(found[0]), found[1], bool(found[2])

    def _move_with_clock(self, db: Session) -> None:
        with db.transaction("clock"):
            now, noted, _ = self._clock(db)
            if isinstance(noted, float) and abs(gap := now - noted) >= _SILENCE:
                for state in (JobState.RUNNING, *(PENDING if gap < 0 else ())):
                    db.defer(_SHIFT, shift=gap - TICK / 2, state=state.value)
            db.defer("DELETE FROM seawall.clock")
            db.defer("INSERT INTO seawall.clock VALUES (:now)", now=now)

    # Writes.

    def _write(self, db: Session, writes: Sequence[Write], heads: _Heads, now: float) -> list[str]:
        """Gives the ids that were refused."""
        sql = self._sql
        refused = {
            w.id for w in writes if heads.get(w.id, _NO_ROW)[1] not in (w.old_token, w.token)
        }
        if seen := {w.id: w.mail.seen for w in writes if w.mail and w.mail.must_be_read}:
            refused.update(id for id, *_ in self._unread(db, seen))
        kept = [w for w in writes if w.state and w.id not in refused]
        if new := [w for w in kept if w.id not in heads]:
            refused.update(self._insert(db, new, now))
        if changed := [w for w in kept if w.id in heads and not _is_needless(w, heads[w.id], now)]:
            for is_large, values in _groups(changed):
                db.defer(sql.update[is_large], now=now, **values)
        accepted = [w for w in writes if w.id not in refused]
        if gone := [w.id for w in accepted if not w.state]:
            for statement in sql.delete:
                db.defer(statement, ids=to_json(gone))
        self._write_steps(db, accepted)
        self._write_mail(db, accepted, now)
        self._write_events(db, accepted)
        if any(w.lane and w.delay <= 0 for w in accepted):
            self._notify(db)
        return [w.id for w in writes if w.id in refused]

    def _insert(self, db: Session, writes: Sequence[Write], now: float) -> list[str]:
        """A row that is not there cannot be locked. Gives the ids that another put there first."""
        self._check_new(writes)
        statements = self._sql.insert
        made = sum(db.change(statements[n], now=now, **values) for n, values in _groups(writes))
        if made == len(writes):
            return []
        heads = db.execute(self._sql.heads, ids=to_json([w.id for w in writes]))
        tokens = {id: token for id, token, *_ in heads}
        return [w.id for w in writes if tokens.get(w.id) != w.token]

    def _write_steps(self, db: Session, writes: Sequence[Write]) -> None:
        if cleared := [w.id for w in writes if w.steps is None]:
            db.defer(self._sql.clear_steps, ids=to_json(cleared))
        if steps := [
            (w.id, self._step_name(name), data)
            for w in writes
            for name, data in (w.steps or {}).items()
        ]:
            db.defer(self._sql.add_steps, steps=to_json(steps))

    def _write_mail(self, db: Session, writes: Sequence[Write], now: float) -> None:
        recipients = set[str]()
        for write, mail in ((w, w.mail) for w in writes if w.mail):
            for number in mail.taken:
                db.defer(self._sql.take, number=number, job=write.id)
            for send in mail.sends:
                db.defer(self._sql.post, **asdict(send))
                recipients.add(send.job)
            if write.state == JobState.WAITING:
                db.defer(self._sql.wake, job=write.id, seen=mail.seen, now=now)
        if recipients:
            self._deliver(db, recipients, now)

    def _write_events(self, db: Session, writes: Sequence[Write]) -> None:
        if logs := {w.id: w.events for w in writes if w.events}:
            events = [
                (id, log.run, place, item)
                for id, log in logs.items()
                for place, item in enumerate(log.items, log.first)
            ]
            db.defer(self._sql.log, events=to_json(events))
            db.defer(self._sql.trim, jobs=to_json([*zip(logs)]))

    def _unread(self, db: Session, seen: Mapping[str, int]) -> list[Any]:
        return db.execute(self._sql.messages, seen=to_json([*seen.items()]))

    def _deliver(self, db: Session, jobs: Collection[str], now: float) -> None:
        """The messages that were posted to those jobs, which are locked."""
        self._number_messages(db, jobs)
        for job in jobs:
            db.defer(self._sql.wake, job=job, seen=0, now=now)
        self._notify(db)

    # Claims.

    def _claim(self, db: Session, claims: Sequence[Claim], now: float) -> list[Any]:
        """Gives the keys of the rows."""
        claimed, room = [], MAX_BYTES
        for claim in claims:
            limit = claim.limit
            for query, lanes in self._searches(claim):
                if room <= 0 or limit <= 0:
                    break
                values = {"limit": limit, "now": now, **lanes}
                keys, room = self._fitting(db, self._sql.key, query, room, **values)
                self._take(db, keys, claim, now)
                claimed += keys
                limit -= len(keys)
        return claimed

    def _searches(self, claim: Claim) -> list[tuple[str, dict[str, str]]]:
        if not (claim.is_probe and claim.lanes):
            return [(self._sql.due, {"lane": lane}) for lane in claim.lanes]
        lanes = {f"lane{n}": lane for n, lane in enumerate(claim.lanes)}
        return [(self._sql.draw(len(lanes)), lanes)]

    def _take(self, db: Session, keys: Sequence[Any], claim: Claim, now: float) -> None:
        if keys:
            until = now + claim.lease
            db.defer(self._sql.claim, keys=to_json(keys), token=claim.token, until=until)


def refusal_of(state: str | None, is_repeated: bool) -> Sent | None:
    """Why a job in that state takes no such message, if it does not."""
    if is_repeated:
        return "repeated"
    if state in (None, JobState.SUCCEEDED):
        return "too late" if state else "no job"
    return None


def row_of(write: Write) -> tuple[str, str, str, float, str, str]:
    """As `Statements.writes` has it."""
    return write.id, str(write.state), write.token, float(write.delay), write.lane, write.body


def _is_needless(write: Write, head: tuple[str, str, str, float], now: float) -> bool:
    """A lease that was renewed a moment ago is not worth two more pages to sync."""
    _, token, state, at = head
    is_renewal = token == write.token and state == write.state == "running" and not write.body
    return is_renewal and abs(now + write.delay - at) <= write.delay / 100


def _groups(writes: Sequence[Write]) -> Iterator[tuple[bool, dict[str, Any]]]:
    """The values of each statement, in order, and whether it is for one large body."""
    names = "id", "state", "token", "delay", "lane", "body"
    for is_large, group in groupby(writes, lambda write: len(write.body) > _LARGE):
        if is_large:
            yield from ((True, dict(zip(names, row_of(w), strict=True))) for w in group)
        else:
            yield False, {"writes": to_json([*map(row_of, group)])}


def _jobs_in(writes: Sequence[Write]) -> set[str]:
    return {w.id for w in writes} | {send.job for w in writes if w.mail for send in w.mail.sends}


def _fired(db: Session, schedule: str) -> int | None:
    return next((fired for (fired,) in db.execute(_FIRED, name=schedule)), None)


def _firsts(rows: list[Any]) -> list[Any]:
    return [row[0] for row in rows]
