"""What a workflow's journal holds.

A step is stored as `flow:N`, when it begins and again when it ends. Whatever it records on the way,
such as an agent's turns or an inner `step:N`, has that and a colon in front. `patch:NAME` is a
patch that the job has, and `timer:N` tells of the loop's own timers.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any, Self, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from seawall_machines.config import Dialect
from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.marks import TimerMark
from seawall_machines.jobs.matching import Ask
from seawall_machines.jobs.timeline import Event, Place

from ...journal.steps import Journal, decoded
from ...providers.apis.conversation import Delta, Reply
from ...providers.apis.embeddings.vectors import Embeddings

T = TypeVar("T")

MAX_RESULT = 32 * 2**20
NOTHING = Raw()  # only this one is left out of a record's JSON


class Record(Struct, frozen=True, omit_defaults=True):
    ask: Ask
    idempotency_key: str
    began: Place
    began_at: float = 0.0
    ended: Place | None = None
    ended_at: float = 0.0
    value: Raw = NOTHING
    error: Raw = NOTHING
    is_cancelled: bool = False  # by the workflow's own code
    # Its error or cancellation ended a run, so it runs again unless the workflow had acted on it.
    is_reopened: bool = False
    is_spare: bool = False  # reopened, and with no effect so far, so no run need reach it
    partial: Raw = NOTHING  # what a stream gave before it failed or was cancelled
    until: float | None = None  # of a wait
    topic: str | None = None  # of a wait; its value has the message that it took
    lead: float = 0.0  # of a step inside a tool: the seconds from the one that it follows
    format: int = 3  # of its value and error
    captured: dict[str, str] = {}  # only in a job of format 2

    @property
    def is_settled(self) -> bool:
        """Whether a replay gives its outcome, and does not run it."""
        return self.ended is not None and not self.is_reopened

    @property
    def has_effect(self) -> bool:
        return self.ask.what.partition(" ")[0] in ("step", "call", "start_job")

    def unfinished(self) -> "Record":
        """As it was when it began."""
        kept = (self.ask, self.idempotency_key, self.began, self.began_at)
        return Record(
            *kept, until=self.until, topic=self.topic, lead=self.lead, captured=self.captured
        )

    def reopened(self, has_parts: bool) -> "Record":
        is_spare = not (self.has_effect or has_parts)
        return replace(self, is_cancelled=False, is_reopened=True, is_spare=is_spare)


class Timing(Struct, frozen=True, omit_defaults=True):
    """A timer fired, or else the job began to wait while some were set."""

    place: Place
    fired: TimerMark | None = None
    ends: list[tuple[TimerMark, float]] = []  # with the time of day at which each is to fire
    is_cleanup: bool = False


class Streamed(Struct, frozen=True):
    endpoint: str
    model: str
    dialect: Dialect
    packed: bytes  # its deltas, whose events are many and nearly alike
    reply: Reply | None  # if it was read to its end
    text: str  # or else what had come, for people to read
    request_id: str = ""

    @classmethod
    def of(cls, source: Any, deltas: list[Delta], reply: Reply | None) -> Self:
        packed = zlib.compress(msgspec.msgpack.encode(deltas), zlib.Z_BEST_SPEED)
        start = max((at for at, delta in enumerate(deltas) if delta.is_restart), default=0)
        text = "" if reply else "".join(delta.text for delta in deltas[start:])
        return cls(
            source.endpoint, source.model, source.dialect, packed, reply, text, source.request_id
        )

    def deltas(self) -> list[Delta]:
        return msgspec.msgpack.decode(zlib.decompress(self.packed), type=list[Delta])


def timings_in(steps: Mapping[str, bytes]) -> dict[str, Timing]:
    names = (name for name in steps if name.startswith("timer:"))
    return {name: decoded(name, steps[name], Timing) for name in names}


def events_of(
    records: Mapping[str, Record], timings: Mapping[str, Timing]
) -> Iterator[tuple[Place, Event]]:
    yield from ((timing.place, ("timer", name)) for name, timing in timings.items())
    for name, record in records.items():
        if not record.is_spare:
            yield record.began, ("begin", name)
        if record.ended and record.is_settled:
            yield record.ended, ("outcome" if record.value or record.error else "cancel", name)


def children_of(job: str) -> str:
    """What the ids of a job's children begin with."""
    return f"{job if len(job) < 400 else sha256(msgspec.json.encode(job)).hexdigest()[:24]}/"


def is_workflows(steps: Mapping[str, bytes]) -> bool:
    return any(name.startswith("flow:") for name in steps)


def parts_of(steps: Mapping[str, bytes]) -> dict[str, dict[str, bytes]]:
    """By the name of each of the workflow's steps, what is stored for it. Its own entry is ""."""
    parts: dict[str, dict[str, bytes]] = defaultdict(dict)
    for name, data in steps.items():
        kind, _, rest = name.partition(":")
        if kind == "flow":
            position, _, part = rest.partition(":")
            parts[f"flow:{position}"][part] = data
    return parts


def storable(result: T) -> T:
    """A reply's attempts lose their errors and tags, which may hold any object."""
    if isinstance(result, Reply | Embeddings):
        attempts = tuple(replace(each, error=None, tags={}) for each in result.attempts)
        return replace(result, attempts=attempts)
    return result


encode_record = msgspec.json.Encoder().encode


class Part:
    """The journal of one agent's run."""

    def __init__(self, outer: Journal, name: str, record: Record, steps: dict[str, bytes]) -> None:
        self.key, self.steps = record.idempotency_key, steps
        self._outer, self._name = outer, name
        self.refusal: ValidationError | None = None  # of any further step
        if record.is_settled:
            self.refusal = changed(name, "a finished run of an agent", "would take it further")

    async def record(self, step: str, data: bytes) -> None:
        await self._outer.record(f"{self._name}:{step}", data)
        self.steps[step] = data


def changed(name: str, recorded: str, now: str) -> ValidationError:
    return ValidationError(
        f"the workflow no longer matches its journal: {name} was {recorded}, and now the code "
        f"{now}; restore the code, or put the change behind seawall.patched, and retry the job",
        code="WORKFLOW_CHANGED",
    )
