"""What a store of jobs must do, and the form in which jobs go in and come out.

A store knows little of jobs. It keeps rows of `id, state, token, at, body`, takes a write only from
one who knows the row's token, and hands out the rows that are due in a lane.

Each job also has an inbox. A message makes a waiting job due, and a job cannot begin to wait while
it has a message that its worker has not seen. Both happen within one commit, so no wake-up is lost.

A store's clock may be set, or be another server's after a failover. So it notes when it was last
used, which any live worker does many times a second. A longer silence is added to every lease, and
a step back is taken off every lease and every wait.
"""

import json
import logging
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from math import log2
from typing import Any, Literal, NamedTuple, Protocol
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from seawall_machines.failures.errors import StoreError, ValidationError
from seawall_machines.jobs.job import (
    FINISHED,
    FORMAT,
    IN_LANE,
    Job,
    JobFailure,
    JobRequest,
    JobState,
    Move,
    release,
)
from seawall_machines.jobs.submission import MOST_FAILURES

logger = logging.getLogger("seawall.workers")

MAX_BYTES = 32 * 2**20  # of a request, and roughly of all that one operation carries
KEPT_EVENTS = 1000  # of each job
_SHARES = 256  # every exchange looks at every lane, so there cannot be one for each tenant
_NO_SHARE = -1
_DEADLINES = 16  # and up to twice as many lanes hold the jobs that were given one `within`
_GROUP = 1000
_PAGE = 256
_CHILD = re.compile(r"(.+)/[0-9a-f]{16}")  # the id that `start_job` gives, after its parent's
_UNREADABLE = JobRequest("")  # stands for the request of a damaged job

Row = tuple[str, str, str, float, memoryview]  # id, state, token, at and body


class Lane(Struct, frozen=True, array_like=True, gc=False):
    """Waiting jobs that need the same things of a worker."""

    agent: str | None
    model: str | None
    request_class: str
    is_suspect: bool


class TenantLane(Lane, frozen=True, gc=False):
    """Lanes take turns, so one tenant's backlog holds up no job in another share."""

    share: int


class DeadlineLane(TenantLane, frozen=True, gc=False):
    """Jobs that can wait about as long, so that their tier is chosen without reading them."""

    deadline: int  # rounded down, to a small part of `within`
    within: float
    may_batch: bool


class Send(Struct, array_like=True, gc=False):
    """A message on its way in. The store remembers `id` until the job is pruned."""

    job: str
    id: str
    topic: str
    data: str  # JSON


Sent = Literal["stored", "repeated", "no job", "too late"]


class Message(Struct, array_like=True, gc=False):
    number: int  # higher for each later message to the same job
    topic: str
    data: str


class Mail(Struct, array_like=True, gc=False):
    """What a write does with messages, if it is accepted."""

    seen: int = 0  # the number of the last message that the worker has read
    taken: list[int] = []  # to leave the inbox, as this write's steps now hold them
    sends: list[Send] = []
    must_be_read: bool = False  # the write is refused if a message has come after `seen`


class Events(Struct, array_like=True, gc=False):
    """To add to a job's log. A run counts its own from 1, so those sent twice are stored once."""

    run: str
    first: int
    items: list[str]  # JSON


class EventPage(Struct, gc=False):
    """Part of a job's log, with the job's state and token at the same moment."""

    state: str
    token: str
    last: int  # the number of the log's last event
    rows: list[tuple[int, bytes]]


class Write(Struct, array_like=True, gc=False):
    """Accepted if the row's token is either of the two, so sending it again does no harm."""

    id: str
    old_token: str  # empty for a row that is not there
    token: str
    state: str  # empty to delete the row
    delay: float = 0.0  # `at` becomes the store's own time plus this
    lane: str = ""  # where it can be claimed, once due
    body: str = ""  # empty to keep the one that is there
    steps: dict[str, bytes] | None = {}  # to add, or if empty to forget; None deletes them all
    mail: Mail | None = None
    events: Events | None = None


class Claim(Struct, array_like=True, gc=False):
    """Up to `limit` jobs, each lane's before the next one's, and the longest due first.

    A probe takes one job, drawn at random from the first few thousand of each lane and queued
    rather than parked, so that a run of jobs that always fail cannot take every probe.
    """

    lanes: list[str]
    limit: int
    token: str
    lease: float
    is_probe: bool = False


class Exchanged(Struct):
    refused: list[str]  # ids
    claimed: list[Job]
    ready: list[str]  # the lanes that still have jobs due
    set_aside: list[Job] = []  # found damaged, and now dead
    stepless: set[str] = set()  # those claimed that are known to have no steps


class Committed(NamedTuple):
    """An exchange as the store gives it."""

    refused: list[str]
    claimed: list[Row]
    ready: list[bytes]
    stepless: Sequence[str] = ()


class Intake(Protocol):
    """What it takes to submit jobs and send them messages. `JobStore` explains each method."""

    async def write(self, writes: Iterable[Write]) -> int: ...

    async def get(self, ids: Sequence[str]) -> list[Job]: ...

    async def send(self, send: Send) -> Sent: ...


class JobStore(ABC):
    """What every kind does alike. None of a kind's own operations carries much over `MAX_BYTES`."""

    def now(self) -> float:
        """The time by which jobs' waits end."""
        return time.time()

    async def exchange(self, writes: Sequence[Write], claims: Sequence[Claim] = ()) -> Exchanged:
        """Make the writes, at most one for each job, and then the claims, in one commit.

        Claims stop short where the jobs are large. They give no job that is damaged.
        """
        refused, rows, lanes, stepless = await self._commit(writes, claims)
        outcome, strays = Exchanged(refused, [], [], stepless={*stepless}), list[Job]()
        asked = {lane for claim in claims for lane in claim.lanes}
        for job in map(job_from, rows):
            is_sound = not is_damaged(job) and (lane_of(job) in asked or _plain_lane(job) in asked)
            (outcome.claimed if is_sound else strays).append(job)
        outcome.ready = [lane.decode() for lane in lanes if _is_lane(lane)]
        with suppress(StoreError):  # the claims stand; a stray job is met again when its lease ends
            if len(outcome.ready) < len(lanes):
                lane = next(lane for lane in lanes if not _is_lane(lane))
                strays += map(job_from, await self._claim_from(lane, Claim([], _PAGE, "0", 30)))
            if strays:
                outcome.set_aside = await self._put_back(strays)
        return outcome

    async def jot(self, id: str, token: str, step: str, data: bytes) -> bool:
        """Store a step unsynced, if that is quick, so that it outlives the process. Say if so."""
        return False

    async def watch(self, on_work: Callable[[], None]) -> None:
        """Call it whenever there may be new work, until cancelled, if this store can tell."""
        return

    async def through(self, connection: object) -> Intake:
        """The store as part of the transaction that a host has open on its own connection."""
        raise ValidationError(
            "`connection` needs a queue whose store is that Postgres database, and this is not one"
        )

    async def write(self, writes: Iterable[Write]) -> int:
        """Make any number of writes, many to a commit, and say how many were accepted."""
        accepted, rest = 0, iter(writes)
        while group := first_group(rest):
            accepted += len(group) - len((await self.exchange(group)).refused)
        return accepted

    async def get(self, ids: Sequence[str]) -> list[Job]:
        """Those that exist, in that order."""
        return [job async for page in self.pages(ids) for job in page]

    async def pages(self, ids: Sequence[str]) -> AsyncIterator[list[Job]]:
        """The same, a few at a time, for a reader that need not hold them all."""
        start = 0
        while start < len(ids):
            rows, count = await self._read(ids[start : start + _PAGE])
            start += count
            yield [*map(job_from, rows)]

    async def find(self, state: JobState, limit: int, age: float) -> list[Job]:
        """One page of the jobs in that state whose `at` is at least `age` past, latest first."""
        if not (times := await self.times(state, limit, age)):
            return []
        jobs = map(job_from, (await self._read([*times][:_PAGE]))[0])
        # Between the two readings, a lease may have been renewed.
        return [job for job in jobs if job.state == state and job.at <= times[job.id] + 1e-3]

    async def steps(self, id: str) -> dict[str, bytes]:
        try:
            steps = msgspec.json.decode(await self._steps(id), type=dict[str, bytes])
        except ValueError as error:
            raise ValidationError(f"a stored step of the job {id!r} is damaged: {error}") from None
        return {name: data for name, data in steps.items() if data}

    async def inboxes(self, seen: Mapping[str, int]) -> dict[str, list[Message]]:
        """For each job that has any, the messages after that number that it has not taken."""
        inboxes: dict[str, list[Message]] = {}
        for id, number, topic, data in await self._messages(seen):
            message = Message(number, topic.decode(errors="replace"), data.decode(errors="replace"))
            inboxes.setdefault(id, []).append(message)
        return inboxes

    @abstractmethod
    async def send(self, send: Send) -> Sent:
        """Put a message in a job's inbox, and make the job due if it is waiting."""

    @abstractmethod
    async def events(self, id: str, after: int, limit: int) -> EventPage | None:
        """A job's first events after that number, or None if there is no such job."""

    @abstractmethod
    async def fired(self, schedule: str) -> tuple[int | None, float]:
        """The time up to which it has fired, if it is known, and the store's own time."""

    @abstractmethod
    async def fire(
        self, schedule: str, last: int | None, until: int, writes: Sequence[Write]
    ) -> bool:
        """In one commit, move that time and make the writes, unless it is no longer `last`."""

    @abstractmethod
    async def _messages(self, seen: Mapping[str, int]) -> list[tuple[str, int, bytes, bytes]]:
        """The job, number, topic and data of each, with each job's in order."""

    async def _put_back(self, strays: list[Job]) -> list[Job]:
        """A lane only repeats what the body says, so a job in a wrong one moves to its own."""
        writes = (write_of(release(job)) for job in strays)
        while group := first_group(writes):
            await self._commit(group, ())
        damaged = [replace(job, state=JobState.DEAD) for job in strays if is_damaged(job)]
        for job in damaged:
            logger.warning("the job %r is set aside as dead: %s", job.id, job.errors[-1].message)
        return damaged

    @abstractmethod
    async def times(
        self, state: JobState, limit: int, age: float | None = None
    ) -> dict[str, float]:
        """Each job's `at` by id, latest first. With `age`, only those at least that far past."""

    @abstractmethod
    async def counts(self) -> dict[JobState, int]: ...

    @abstractmethod
    async def lane_sizes(self) -> dict[str, int]:
        """How many jobs each lane has, whether they are due or not."""

    @abstractmethod
    async def _commit(self, writes: Sequence[Write], claims: Sequence[Claim]) -> Committed: ...

    @abstractmethod
    async def _claim_from(self, lane: bytes, claim: Claim) -> list[Row]:
        """Claim from a lane whose name may not even be text."""

    @abstractmethod
    async def _read(self, ids: Sequence[str]) -> tuple[list[Row], int]:
        """The rows of the first few ids, and how many ids that was."""

    @abstractmethod
    async def _steps(self, id: str) -> bytes:
        """A JSON object."""


def new_token() -> str:
    return secrets.token_hex(8)


def to_json(value: Any) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:  # a provider cut a character in half
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        return text.encode(errors="replace").decode()


def share_of(tenant: str | None) -> int:
    return crc32(tenant.encode(errors="replace")) % _SHARES if tenant else _NO_SHARE


def lane_of(job: Job) -> str:
    request = job.request
    if not (request.tenant or request.within):
        return _plain_lane(job)
    needs = (request.agent, request.model, request.request_class, job.is_suspect)
    share = share_of(request.tenant)
    if not (within := request.within):
        return to_json(TenantLane(*needs, share))
    step = 2 ** int(log2(max(1.0, within / _DEADLINES)))
    may_batch = job.batch_failures < MOST_FAILURES and not job.is_suspect
    timing = int(job.deadline // step * step), float(f"{within:.2g}"), may_batch
    return to_json(DeadlineLane(*needs, share, *timing))


@lru_cache(maxsize=4096)
def lane_named(name: str | bytes) -> Lane:
    fields = msgspec.json.decode(name, type=list[Any])
    return msgspec.convert(fields, _LANES.get(len(fields), Lane))


_LANES = {len(kind.__struct_fields__): kind for kind in (TenantLane, DeadlineLane)}


def has_agent(lane: str) -> bool:
    return not lane.startswith("[null")


def _plain_lane(job: Job) -> str:
    """A batch puts its lines there, whatever their tenant."""
    request = job.request
    return to_json(Lane(request.agent, request.model, request.request_class, job.is_suspect))


def body_of(job: Job) -> str:
    """The job, less what has a column of its own."""
    return to_json(replace(job, id="", state=JobState.QUEUED, token="", at=0.0))


def write_of(move: Move) -> Write:
    job = move.job
    if is_damaged(job):  # it cannot run, and its body stays as it is for someone to repair
        state = JobState.DEAD if job.state in IN_LANE else job.state
        write = Write(job.id, job.token, new_token(), state)
        if state in FINISHED and (child := _CHILD.fullmatch(job.id)):  # its body named the parent
            write.mail = _tell_parent(replace(job, state=state, parent=child[1]), write.token)
        return write
    if job.submission and job.state is JobState.SUCCEEDED:  # nobody will ask for it
        return Write(job.id, job.token, new_token(), "", steps=None)
    lane = lane_of(job) if job.state in IN_LANE else ""
    steps: dict[str, bytes] | None = None if move.clears_steps else {}
    write = Write(job.id, job.token, new_token(), job.state, move.delay, lane, body_of(job), steps)
    if job.parent and job.state in FINISHED:
        write.mail = _tell_parent(job, write.token)
    elif job.state is JobState.WAITING and job.request.agent is not None:
        write.mail = Mail()
    return write


def _tell_parent(child: Job, id: str) -> Mail:
    """The message holds the outcome, as the child may soon be pruned."""
    outcome = to_json(replace(child, token="", request=replace(child.request, prompt="")))
    return Mail(sends=[Send(child.parent or "", id, f"job:{child.id}", outcome)])


def first_group(writes: Iterable[Write]) -> list[Write]:
    """As many as one exchange should carry."""
    group, size = [], 0
    for write in writes:
        group.append(write)
        size += len(write.body) + sum(map(len, (write.steps or {}).values()))
        size += sum(map(len, write.events.items)) if write.events else 0
        if size > MAX_BYTES or len(group) == _GROUP:
            break
    return group


def is_damaged(job: Job) -> bool:
    return job.request is _UNREADABLE


def rows_from(heads: bytes, bodies: bytes) -> list[Row]:
    """The bodies come end to end, with their sizes, so that a damaged one spoils no other."""
    rows: list[Row] = []
    rest = memoryview(bodies)
    for id, state, token, at, size in msgspec.json.decode(heads.decode(errors="replace")):
        rows.append((id, state, token, float(at), rest[:size]))
        rest = rest[size:]
    return rows


decode_job = msgspec.json.Decoder(Job).decode
_STATES = {state.value: state for state in JobState}


def job_from(row: Row) -> Job:
    id, name, token, at, body = row
    state, damage = _STATES.get(name, JobState.DEAD), ""
    try:
        job = decode_job(body)
    except (ValueError, RecursionError) as error:
        job, damage = Job(request=_UNREADABLE), f"its body in the store is damaged: {error}"
    if damage or (state is JobState.DEAD and not job.errors):
        message = damage or "its record in the store was damaged; its body is whole, so retry it"
        job = replace(job, errors=(JobFailure("JOB_DAMAGED", "unknown", message, at),))
    if job.waiting_for and state is not JobState.WAITING:  # a store wakes it, and edits no body
        job = replace(job, waiting_for=())
    return replace(job, id=id, state=state, token=token, at=at)


@lru_cache(maxsize=4096)
def _is_lane(name: bytes) -> bool:
    try:
        return msgspec.json.encode(lane_named(name)) == name
    except (ValueError, RecursionError):
        return False


def newer_format(where: str, found: object) -> ValidationError:
    return ValidationError(
        f"{where} is in format {found}, and this Seawall reads format {FORMAT}; upgrade Seawall"
    )
