"""One request's life, on any server: its body, its response, its pings and its client's leaving."""

from collections.abc import Callable
from datetime import UTC, datetime
from math import inf
from typing import Any

import anyio
from msgspec import Struct

from seawall_machines.failures.errors import AgentError

from ..core.calls.origin import Origin, new_request_id
from ..providers.apis.api import Api
from .access import Access, Admission, Caller, DeadKey
from .calls import Response, stamp
from .event_stream import EventStream
from .labels import USER, text_in
from .refusals import Refusal, response_for
from .request_log import RequestRecord
from .tenant_shares import Share

BODY_SECONDS = 60.0
PIECE_SECONDS = 5.0  # a client that takes a piece in this time is still reading
_PIECE = 64 * 1024  # bytes; a server takes a whole write at once, however slow its client
_UNSET: Any = None


class Exchange(Struct, eq=False):
    """A request and its response. A server's subclass supplies the first three methods."""

    method: str
    path: str
    headers: dict[str, str]  # the names are in lower case
    peer: str | None
    now: Callable[[], float]
    needs_watching: bool  # or else its server calls `abandon` when the client leaves

    arrived: list[bytes] = []  # of the body, and not yet read
    is_whole: bool = False  # no more of the body will come

    scope: anyio.CancelScope | None = None  # that it is answered in
    api: Api | None = None  # the one that its errors are written in
    origin: Origin = _UNSET  # these three, from when its answering begins
    record: RequestRecord = _UNSET
    began: float = 0.0
    error: AgentError | None = None  # that it ended with
    admission: Admission | None = None
    share: Share | None = None
    events: EventStream | None = None
    is_call: bool = False  # and not a count of tokens
    is_reading: bool = False  # its body
    is_begun: bool = False  # its response
    is_answered: bool = False
    is_abandoned: bool = False
    stopped_by: AgentError | None = None
    _is_sending: bool = False
    _sent_at: float = 0.0
    _watching: anyio.CancelScope | None = None

    async def _receive(self) -> None:
        """Wait until more of the body has `arrived`, it `is_whole`, or the client has left."""
        raise NotImplementedError

    async def _send(self, data: bytes, is_last: bool, head: Response | None = None) -> None:
        """Send a piece of the response, after the status and headers of `head` if it is given."""
        raise NotImplementedError

    async def _notice_leaving(self) -> None:
        """Wait for news of the client, and `abandon` the request if it has left."""
        raise NotImplementedError

    def begin(self) -> None:
        self.origin, self.began = Origin(request_id=new_request_id(), calls=[]), self.now()
        self.record = RequestRecord(
            datetime.now(UTC), self.origin.request_id, self.peer, self.method[:16]
        )

    def identify(self, access: Access) -> Caller:
        """Who it is from, or else its refusal. Only then is any of its own text recorded."""
        record, origin, headers = self.record, self.origin, self.headers
        try:
            caller = access.caller(headers, self.peer)
        except DeadKey as refusal:
            record.tenant, record.key = refusal.key.tenant, refusal.key.name
            raise
        record.tenant = caller.tenant
        record.key = origin.key = caller.key
        if USER in headers:
            record.user = origin.user = access.label(text_in(headers[USER]), headers) or None
        if "x-request-id" in headers:
            record.client_request_id = access.label(headers["x-request-id"], headers)
        return caller

    def concluded(self) -> RequestRecord:
        record = self.record
        record.duration = self.now() - self.began
        if self.error:
            record.note(self.error)
        elif self.is_abandoned or not self.is_answered:
            record.outcome = "cancelled"
        return record

    async def read(self, limit: int, hold: Callable[[int], None]) -> bytes:
        """The body. `hold` is told the size of each piece, and may refuse it."""
        if self.is_whole:
            return self._take(0, limit, hold)
        stated = self.headers.get("content-length", "")
        if stated.isdecimal() and (len(stated) > 18 or int(stated) > limit):
            raise _too_large(limit)
        pieces, size = [], 0
        self._set_reading(True)
        while not self.is_whole:
            await self._receive()
            if self.is_abandoned:
                raise Refusal(400, "the client left before the end of its body")
            pieces.append(self._take(size, limit, hold))
            size += len(pieces[-1])
        self._set_reading(False)
        return b"".join(pieces)

    def _take(self, before: int, limit: int, hold: Callable[[int], None]) -> bytes:
        piece, self.arrived = b"".join(self.arrived), []
        if before + len(piece) > limit:
            raise _too_large(limit)
        hold(len(piece))
        return piece

    def _set_reading(self, is_reading: bool) -> None:
        self.is_reading = is_reading
        if self.scope:
            self.scope.deadline = self.now() + BODY_SECONDS if is_reading else inf

    async def reply(self, response: Response) -> None:
        self.is_begun, self._sent_at, body = True, self.now(), response.body
        self.record.status = response.status
        if "x-request-id" not in response.headers:  # as a call's own answer has it
            stamp(response.headers, self.origin.request_id)
        if not isinstance(body, bytes):
            await self._stream(response, body)
        elif len(body) <= _PIECE:
            await self._end(body, response)
        else:
            if self.share:
                self.share.keep(len(body))
            await self._send(b"", False, response)
            await self._write(body)
            await self._end(b"")

    async def _stream(self, response: Response, events: EventStream) -> None:
        response.headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"}
        self.events, self._is_sending = events, True
        try:
            await self._send(b"" if events.is_open else events.ping, False, response)
            self._is_sending = False
            async for chunk in events:
                while self._is_sending:  # a ping is waiting for a slow client
                    await anyio.sleep(0.05)
                await self._write(chunk)
            await self._end(b"")
        finally:
            self.error = events.failure
            await events.aclose()

    async def _write(self, chunk: bytes) -> None:
        self._is_sending, start = True, 0
        while len(chunk) - start > _PIECE:
            await self._send(chunk[start : (start := start + _PIECE)], False)
            self._sent_at = self.now()
        await self._send(chunk[start:], False)
        self._is_sending, self._sent_at = False, self.now()

    async def _end(self, last: bytes, head: Response | None = None) -> None:
        self.is_answered = True
        if self._watching:
            self._watching.cancel()
        await self._send(last, True, head)

    async def fail(self, error: AgentError) -> None:
        if self.is_answered or self.is_abandoned:
            return
        self.error = error
        if not self.is_begun:
            await self.reply(response_for(error, self.api))
        elif self.events:
            with anyio.move_on_after(1):  # its client may have stopped reading
                await self._end(self.events.fail(error))

    @property
    def is_being_read(self) -> bool:
        """Whether the call has ended, and its client is keeping up with the answer."""
        return self.is_begun and not self.events and self.now() - self._sent_at < PIECE_SECONDS

    def stop(self, error: AgentError) -> None:
        self.stopped_by = error
        if self.scope:
            self.scope.cancel()

    def abandon(self) -> None:
        self.is_abandoned = True
        if self.scope:
            self.scope.cancel()

    def close(self) -> None:
        """Give up all that it holds, as an idle connection may keep this object for long."""
        if self._watching:
            self._watching.cancel()
        if self.share:
            self.share.close()
        self.is_answered = True
        self.scope = self.admission = self.events = self.error = self.origin.calls = None

    async def watch(self, ping_interval: float) -> None:
        """Run beside the call, to cancel it if the client leaves and to break long silences."""
        while not (self.is_answered or self.is_abandoned):
            is_quiet = self.events and not self._is_sending
            wait = self._sent_at + ping_interval - self.now() if is_quiet else ping_interval
            with anyio.move_on_after(wait) as self._watching:
                await self._notice_leaving()
            is_due = self.now() - self._sent_at >= 0.9 * ping_interval
            if self.events and is_due and not (self._is_sending or self.is_answered):
                with anyio.CancelScope() as self._watching:
                    await self._write(self.events.ping)


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"the body is larger than {limit:,} bytes")
