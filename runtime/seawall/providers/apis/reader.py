"""Reading a response's body, whole or as a stream.

Nothing here is an async generator, because any task may read or close a stream.
"""

import zlib
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from contextvars import ContextVar

import anyio
import httpx

from seawall_machines.failures.errors import AgentError
from seawall_machines.records import Usage

from ..http.post import Response
from ..http.sse import EventReader
from .conversation import Delta, Reply
from .turn import Turn, is_ping
from .wire import Framing, Wire

MAX_STREAM_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 2**20

# These are the seconds to wait for parts of a response that are useful but not needed.
_ERROR_BODY_WAIT = 5.0
_USAGE_WAIT = 5.0  # after the finish reason
_REUSE_WAIT = 0.25  # after the end marker, for the end of the body, which frees the connection

_FIRST_PING = 1.0  # seconds; some providers ping as soon as they begin, which is no long wait

# Told of a provider's pings before the first content, when nobody can read the stream yet.
on_ping: ContextVar[Callable[[], None] | None] = ContextVar("on_ping", default=None)

_INFLATE_STEP = 2**20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_BLANK = b" \t\r\n\xef\xbb\xbf"


class Body:
    """A response's bytes, decompressed a step at a time so that the size limit still holds."""

    def __init__(self, turn: Turn, limit: int) -> None:
        self.limit = limit
        self._turn, self._unread, self._size = turn, b"", 0
        is_compressed = turn.response.encoding() in (b"gzip", b"x-gzip", b"deflate")
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if is_compressed else None

    async def read(self) -> bytes | None:
        """Some more bytes, perhaps none yet, or None at the end."""
        if (chunk := self._unread or await self._turn.response.read()) is None:
            return None
        if self._inflater:
            if self._inflater.eof:  # gzip may come as several members
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                chunk = self._inflater.decompress(chunk, _INFLATE_STEP)
            except zlib.error as error:
                raise self._turn.failure(f"the reply cannot be decompressed: {error}") from None
            self._unread = self._inflater.unconsumed_tail or self._inflater.unused_data
        self._size += len(chunk)
        if self._size > self.limit:
            raise self._turn.failure(f"the reply is larger than {self.limit // 2**20} MiB")
        return chunk

    async def read_into(self, chunks: list[bytes]) -> bytes:
        while (chunk := await self.read()) is not None:
            chunks.append(chunk)
        return b"".join(chunks)


async def error_body(turn: Turn) -> bytes:
    """As much of an error's body as arrives soon. The status is enough to classify it by."""
    chunks: list[bytes] = []
    with anyio.move_on_after(_ERROR_BODY_WAIT), suppress(AgentError, httpx.TransportError):
        await Body(turn, MAX_ERROR_BYTES).read_into(chunks)
    return b"".join(chunks)


class Reader:
    """A streamed answer. `read` adds to `pending`, and the caller pops from it."""

    def __init__(self, turn: Turn, wire: Wire) -> None:
        self.pending = turn.deltas
        self.dialect = turn.source.dialect
        self.mark_events = turn.mark_events
        self.interrupt = turn.response.interrupter()
        self.turn, self._wire = turn, wire
        self._body = Body(turn, MAX_STREAM_BYTES)
        self._events = _own_framing(turn.response, wire) if wire.framings else None
        self._began = anyio.current_time() if turn.every_event else 0.0
        self._error: AgentError | None = None
        self._whole = b""  # the body, where the server sent plain JSON
        self._chunk = self._event = b""  # the latest, and the last event in it
        self.sample = b""  # an early event, which may show whose server this is
        self._done = self._is_closed = False

    @property
    def outputs(self) -> int:
        return self.turn.outputs

    @property
    def text(self) -> str:
        return "".join(self.turn.text)

    @property
    def usage(self) -> Usage:
        return self.turn.usage_so_far()

    @property
    def is_finished(self) -> bool:
        return self.turn.finished

    def reply(self) -> Reply:
        return self.turn.reply(self._whole)

    async def aclose(self) -> None:
        self._is_closed = True
        await self.turn.response.aclose()

    async def read(self) -> bool:
        """Wait for more model output. False means that the answer is whole, and closed.

        Once there has been some, a reader of every event also returns for those that hold none.
        """
        if self._done:
            return False
        turn = self.turn
        before = turn.outputs
        try:
            if self._error:
                raise self._error
            while turn.outputs == before and not turn.ended:
                if turn.finished:
                    await self._receive_trailer()
                    continue
                await self._receive()
                if turn.every_event and turn.outputs == before and self._has_news():
                    break
            if not turn.ended:
                return True
            turn.check()
            if not (turn.response.is_complete or self._is_closed):
                await self._drain()
        except AgentError as error:
            self._error = error
            await self.aclose()
            if turn.outputs == before:
                raise
            return True  # the caller gets the good deltas first
        except Exception:
            await self.aclose()
            raise
        self._done = True
        await self.aclose()
        return False

    async def read_usage(self) -> None:
        """Read on to the usage of an answer that has finished, and that its caller is leaving."""
        turn = self.turn
        if turn.finished and not (turn.ended or turn.is_counted or self._error):
            with suppress(AgentError):
                await self._receive_trailer()

    def _has_news(self) -> bool:
        """Whether a chunk that held no output is for the caller to hear of now."""
        if self.turn.outputs:
            if not self.pending and self._was_pinged():
                self.pending.append(Delta())
            return bool(self.pending)
        is_late = anyio.current_time() - self._began >= _FIRST_PING
        if is_late and self._was_pinged() and (ping := on_ping.get()):
            ping()
        return False

    def _was_pinged(self) -> bool:
        return bool(is_ping(self._chunk) or is_ping(self._event))

    async def _receive(self) -> None:
        turn = self.turn
        chunk = await self._body.read()
        if self._events is None:
            # Content types are not to be trusted, so the first byte tells JSON from events.
            if chunk is not None and not (chunk := chunk.lstrip(_BLANK)):
                return
            if chunk and chunk[0] in b"{[<":
                self._body.limit = self._wire.most_reply_bytes
                self._whole = await self._body.read_into([chunk])
                turn.take_whole(self._whole)
                turn.ended = True
                return
            self._events = EventReader()
        if chunk is None:
            return self._end(self._events.finish())
        data = b""
        for data in self._events.feed(chunk):
            turn.take_event(data)
            if turn.ended:
                return
        self._chunk, self._event = chunk, data

    def _end(self, unterminated: Iterable[bytes]) -> None:
        turn = self.turn
        for data in unterminated:
            with suppress(AgentError) if turn.finished else nullcontext():  # only usage is lost
                turn.take_event(data)
        if not (turn.finished or turn.ended):
            raise turn.failure("the stream ended before the answer did")
        turn.ended = True

    async def _receive_trailer(self) -> None:
        """After the finish reason the answer is whole, whatever becomes of the connection.

        It has been billed in full too, so a caller that is cancelled first waits for its usage.
        """
        turn = self.turn
        before = turn.outputs
        with anyio.move_on_after(_USAGE_WAIT) as scope, suppress(httpx.TransportError):
            while turn.outputs == before and not turn.ended:
                scope.shield = not turn.is_counted
                await self._receive()
            return
        turn.ended = True
        await self.aclose()

    async def _drain(self) -> None:
        with anyio.move_on_after(_REUSE_WAIT), suppress(AgentError, httpx.TransportError):
            while await self._body.read() is not None:
                pass


def _own_framing(response: Response, wire: Wire) -> Framing | None:
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    return wire.framings[kind]() if kind in wire.framings else None
