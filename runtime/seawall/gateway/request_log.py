"""The record of each request, and of each change of keys or config, as a line of JSON.

A provider's words may quote a prompt, so a failure is given by its kind alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from datetime import UTC, datetime
from operator import attrgetter
from typing import Literal, Protocol

import anyio
import msgspec
from msgspec import Struct

from seawall_machines.config import Config
from seawall_machines.failures.errors import (
    AgentError,
    Attempt,
    BudgetError,
    CircuitOpenError,
    ClosedError,
    OverloadedError,
    StoreError,
)

from ..core.calls.origin import Books
from ..providers.apis.conversation import Untranslatable
from .calls import COST_DIGITS
from .refusals import Refusal

_IN_OUR_WORDS = (Refusal, OverloadedError, CircuitOpenError, BudgetError, ClosedError, StoreError)
_GATHERING = 0.02  # seconds
_encode = msgspec.json.Encoder().encode


class Lines(Protocol):
    @property
    def dropped(self) -> int: ...

    def write(self, line: bytes, /) -> None:
        """It never waits."""


class AttemptRecord(Struct, gc=False):
    endpoint: str
    model: str
    outcome: str
    provider_request_id: str | None
    started: float
    duration: float
    input_tokens: int
    output_tokens: int
    cost: float | None
    status: int | None
    error: str | None


class RequestRecord(Struct, gc=False, tag_field="event", tag="request"):
    """It is filled in as the request goes on. Its times are seconds from the request's arrival."""

    time: datetime
    request_id: str
    peer: str | None
    method: str | None = None
    path: str | None = None
    client_request_id: str | None = None
    tenant: str | None = None
    key: str | None = None
    user: str | None = None
    tags: Mapping[str, str] = {}
    model: str | None = None
    request_class: str | None = None
    stream: bool = False
    status: int | None = None
    outcome: Literal["success", "refused", "failure", "cancelled"] = "success"
    error: str | None = None
    code: str | None = None
    reason: str | None = None
    queued: float = 0.0
    first_token: float | None = None
    duration: float = 0.0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    estimated: bool = False
    attempts: list[AttemptRecord] = []

    def note(self, error: AgentError) -> None:
        """It counts as refused unless an attempt turns out to have been sent."""
        self.outcome, self.error, self.code = "refused", error.subtype, error.code
        if isinstance(error, _IN_OUR_WORDS):
            self.reason = error.message
        elif isinstance(error, Untranslatable):  # its words may quote the request
            self.reason = "no endpoint's API can take the request as it is"


class _Call(Struct, gc=False):
    """What a record needs of a call, without its prompt. The two lists are the call's own."""

    model: str
    offset: float
    first_content: float | None
    attempts: list[Attempt]
    leases: Sized


class RequestLog:
    """Records are finished many at a time, which takes a fraction of the CPU of one by one.

    `count` is handed the record of each request that became a call, and that call's model.
    """

    def __init__(self, lines: Lines | None, count: Callable[[RequestRecord, str], None]) -> None:
        self._lines, self._count = lines, count
        self._ended: list[tuple[RequestRecord, list[_Call]]] = []
        self._settling: list[tuple[RequestRecord, list[_Call]]] = []
        self._news = anyio.Event()

    @property
    def dropped(self) -> int:
        return self._lines.dropped if self._lines else 0

    def event(self, name: str, **fields: object) -> None:
        self.flush()
        if self._lines:
            self._lines.write(event_line(name, **fields))

    def request(self, record: RequestRecord, calls: Sequence[Books] = (), began: float = 0) -> None:
        if not self._ended:
            self._news.set()
        kept, queue = [], self._ended
        for call in calls:
            plan, leases = call.plan, call.leases
            offset = plan.demand.began - began
            kept.append(_Call(plan.model, offset, call.first_content, call.attempts, leases))
            if leases:  # a hedge outlives a caller that has left, and it too may have been billed
                queue = self._settling
        queue.append((record, kept))

    async def run(self) -> None:
        try:
            while True:
                if not (self._ended or self._settling):
                    self._news = anyio.Event()
                    await self._news.wait()
                await anyio.sleep(_GATHERING)
                self.flush()
                settling, self._settling = self._settling, []
                for each in settling:
                    is_open = any(call.leases for call in each[1])
                    (self._settling if is_open else self._ended).append(each)
        finally:
            self._ended += self._settling
            self.flush()

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        for record, calls in ended:
            record.duration = _rounded(record.duration)
            if calls:
                _add_calls(record, calls)
                self._count(record, calls[0].model)
            if self._lines:
                self._lines.write(_encode(record))


def _add_calls(record: RequestRecord, calls: list[_Call]) -> None:
    attempts = record.attempts
    for call in calls:
        if call.first_content is not None:
            record.first_token = _rounded(call.offset + call.first_content)
        for attempt in call.attempts:
            usage, error = attempt.usage, attempt.error
            record.input_tokens += usage.input_tokens
            record.cached_tokens += usage.cached_tokens
            record.output_tokens += usage.output_tokens
            record.estimated |= usage.estimated
            if cost := usage.cost:
                cost = round(cost, COST_DIGITS)
            if cost is not None:
                record.cost = round(record.cost + cost, COST_DIGITS) if record.cost else cost
            is_sent = attempt.outcome != "skipped"  # or else it is listed as the call ends
            attempts.append(
                AttemptRecord(
                    attempt.endpoint,
                    attempt.model,
                    attempt.outcome,
                    attempt.provider_request_id,
                    _rounded(call.offset + attempt.started) if is_sent else record.duration,
                    _rounded(attempt.latency),
                    usage.input_tokens,
                    usage.output_tokens,
                    cost,
                    error.status if error else None,
                    error.subtype if error else None,
                )
            )
    if len(attempts) == 1 and record.outcome == "success":
        record.queued = attempts[0].started
    else:
        _add_waits(record)


def _add_waits(record: RequestRecord) -> None:
    """It is queued whenever it has no attempt under way."""
    record.attempts.sort(key=attrgetter("started"))
    queued = busy_until = 0.0
    for each in record.attempts:
        if each.outcome != "skipped":
            queued += max(0.0, each.started - busy_until)
            busy_until = max(busy_until, each.started + each.duration)
            if record.outcome == "refused":
                record.outcome = "failure"
    if record.outcome != "success":
        queued += max(0.0, record.duration - busy_until)
    record.queued = _rounded(queued)


def _rounded(seconds: float) -> float:
    return int(seconds * 10_000 + 0.5) / 10_000  # `round` takes three times as long


def event_line(name: str, **fields: object) -> bytes:
    return _encode({"event": name, "time": datetime.now(UTC), **fields})


def changes_between(old: Config, new: Config) -> Iterator[str]:
    """The tables that differ. Their values are left out, as a header or a URL may hold a key."""
    for section in Config.__struct_fields__:
        before, after = getattr(old, section), getattr(new, section)
        if isinstance(after, dict):
            names = (name for name in before | after if before.get(name) != after.get(name))
            yield from (f"{section}.{name}" for name in names)
        elif before != after:
            yield section
