"""The record of each request, and of each change of keys or config, as a line of JSON.

A provider's words may quote a prompt, so a failure is given by its kind alone.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import Any, Literal, Protocol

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
from ..loop import running_loop
from ..providers.apis.conversation import Untranslatable
from .calls import COST_DIGITS
from .refusals import Refusal

_IN_OUR_WORDS = (Refusal, OverloadedError, CircuitOpenError, BudgetError, ClosedError, StoreError)
_SETTLING = 0.01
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
    status: int | None = None
    error: str | None = None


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


class RequestLog:
    def __init__(self, lines: Lines | None, spawn: Callable[[Any], None]) -> None:
        self._lines, self._spawn, self._now = lines, spawn, running_loop().now

    @property
    def dropped(self) -> int:
        return self._lines.dropped if self._lines else 0

    def event(self, name: str, **fields: object) -> None:
        if self._lines:
            self._lines.write(event_line(name, **fields))

    def request(self, record: RequestRecord, calls: list[Books], began: float) -> None:
        if not self._lines:
            return
        record.duration = _rounded(self._now() - began)
        for call in calls:
            if call.leases:
                with suppress(ClosedError):
                    return self._spawn(partial(self._write_later, record, calls, began))
        self._write(record, calls, began)

    async def _write_later(self, record: RequestRecord, calls: list[Books], began: float) -> None:
        """A hedge outlives a caller that has left, by a moment, and it too may have been billed."""
        try:
            while any(call.leases for call in calls):
                await anyio.sleep(_SETTLING)
            await anyio.sleep(_SETTLING)
        finally:
            self._write(record, calls, began)

    def _write(self, record: RequestRecord, calls: list[Books], began: float) -> None:
        assert self._lines
        if calls:
            _add_calls(record, calls, began)
        self._lines.write(_encode(record))


def _add_calls(record: RequestRecord, calls: list[Books], began: float) -> None:
    attempts = record.attempts
    for call in calls:
        offset = call.plan.demand.began - began
        for attempt in call.attempts:
            attempts.append(_counted(attempt, offset, record))
        if call.first_content is not None:
            record.first_token = _rounded(offset + call.first_content)
    if len(attempts) > 1:
        attempts.sort(key=attrgetter("started"))
        record.cost = record.cost and round(record.cost, COST_DIGITS)
    # It is queued whenever it has no attempt under way.
    queued, busy_until = 0.0, calls[0].plan.demand.began - began
    for each in attempts:
        if each.outcome != "skipped":
            queued += max(0.0, each.started - busy_until)
            busy_until = max(busy_until, each.started + each.duration)
            if record.outcome == "refused":
                record.outcome = "failure"
    if record.outcome != "success":
        queued += max(0.0, record.duration - busy_until)
    record.queued = _rounded(queued)


def _counted(attempt: Attempt, offset: float, whole: RequestRecord) -> AttemptRecord:
    usage, cost = attempt.usage, attempt.usage.cost
    whole.input_tokens += usage.input_tokens
    whole.cached_tokens += usage.cached_tokens
    whole.output_tokens += usage.output_tokens
    whole.estimated |= usage.estimated
    if cost is not None:
        cost = round(cost, COST_DIGITS)
        whole.cost = (whole.cost or 0.0) + cost
    record = AttemptRecord(
        attempt.endpoint,
        attempt.model,
        attempt.outcome,
        attempt.provider_request_id,
        _rounded(offset + attempt.started),
        _rounded(attempt.latency),
        usage.input_tokens,
        usage.output_tokens,
        cost,
    )
    if error := attempt.error:
        record.status, record.error = error.status, error.subtype
        if attempt.outcome == "skipped":  # it is listed when the call ends, and has no time
            record.started = whole.duration
    return record


def _rounded(seconds: float) -> float:
    return int(seconds * 10_000 + 0.5) / 10_000  # a third of the cost of `round`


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
