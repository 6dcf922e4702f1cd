"""The body of a streamed response."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Self
from weakref import ref

import anyio

from seawall_machines.failures.errors import AgentError, ClosedError

from ..core.calls.runtime import Runtime
from ..core.calls.stream import Stream
from ..loop import running_loop
from ..providers.apis.api import Writer
from ..providers.apis.codec import Json, type_of
from ..providers.apis.conversation import Delta, Reply
from ..providers.apis.reader import on_ping
from ..providers.apis.registry import APIS
from ..providers.apis.turn import is_ping
from .error_responses import body_of

_QUIET = 1.0  # seconds; after this long, news that the caller's API has no event for is a ping
_JOINED = b": seawall joined\n\n"
_TAIL = 4096  # bytes
_data, _is_join = attrgetter("data"), attrgetter("is_join")


class EventStream:
    """The provider's own events where it speaks the caller's API, or else a translation.

    The stream opens in a task of the runtime. That way a provider's pings can be passed on before
    its first content, while the call is still free to go elsewhere.

    No API can take back what it has sent. So a stream that `may_restart` is read whole as it opens.
    """

    def __init__(self, stream: Stream, dialect: str, request: Json, may_restart: bool) -> None:
        self._stream, self._request, self._may_restart = stream, request, may_restart
        self.source: Stream | Reply = stream  # which names who is answering
        self._writer: Writer | None = None
        self._held: list[Delta] = []  # read, and not yet sent
        self._is_in_text = self._is_joined = False
        self._dialect, self._api = dialect, APIS[dialect]
        self.is_open = self._is_opening = self._relayed = self._ended = False
        self._error: Exception | None = None
        self.failure: AgentError | None = None  # that it ended with
        self._opening = anyio.CancelScope()
        self._news = anyio.Event()  # a ping, or the end of the opening
        self._first = self._latest = b""  # of what has been sent
        self._now, self._sent_at = running_loop().now, 0.0
        self.first_ping = self._api.first_ping
        self.reword: Callable[[AgentError], AgentError] = lambda error: error
        self.rewrite: Callable[[bytes], bytes] | None = None  # for each run of whole events

    @property
    def ping(self) -> bytes:
        """What may be sent now to show that the stream is alive."""
        return self._api.ping if self._first else self.first_ping

    def fail(self, error: AgentError) -> bytes:
        """The event that ends the stream with this error."""
        self._ended, self.failure = True, error
        body = body_of(self.reword(error), self._api)
        return self._api.error_event(body, self._first, self._latest)

    async def start(self, runtime: Runtime, begin_after: float) -> None:
        """Wait a while for the first content or ping. A call that fails before then raises."""
        runtime.spawn(self._open)
        self._is_opening = True
        try:
            with anyio.move_on_after(begin_after):
                await self._news.wait()
        except BaseException:
            await self.aclose()
            raise
        if not (self._is_opening or self.is_open):
            raise self._why_not_open()

    async def _open(self) -> None:
        # The call keeps this context, and must not keep the events and the prompt alive through it.
        on_ping.set(partial(EventStream._pinged, ref(self)))
        try:
            with self._opening:
                await self._stream.open()
                if self._may_restart:
                    await self._read_whole()
                self.is_open = True
        except Exception as error:
            self._error = error
        finally:
            on_ping.set(None)
            self._is_opening = False
            self._news.set()

    async def _read_whole(self) -> None:
        async for delta in self._stream:
            if delta.is_restart:
                self._held.clear()
            self._held.append(delta)
        self.source = self._stream.reply

    @staticmethod
    def _pinged(reference: "ref[EventStream]") -> None:
        if events := reference():
            events._news.set()

    def _why_not_open(self) -> Exception:
        error, self._error = self._error, None
        return error or ClosedError("the stream or its runtime was closed while it was opening")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._ended:
            raise StopAsyncIteration
        if self._is_opening:
            await self._news.wait()
            if self._is_opening:
                self._news = anyio.Event()
                return self.first_ping
        try:
            if not self.is_open:
                raise self._why_not_open()
            events = await self._read()
        except AgentError as error:
            events = self.fail(error)
        return self.rewrite(events) if self.rewrite else events

    async def _read(self) -> bytes:
        async for delta in self._stream:
            deltas = [*self._held, delta, *self._stream.arrived]
            self._held.clear()
            self._stream.arrived.clear()
            events = self._all_written(deltas)
            now = self._now()
            if events:
                self._sent_at = now
                return events
            if now - self._sent_at >= _QUIET:
                self._sent_at = now
                return self.ping
        self._ended = True
        events = b"".join(map(self._written, self._held))
        if self._relayed:
            return events + self._api.end_marker
        return events + self._own_writer().end(self._stream.reply)

    def _own_writer(self) -> Writer:
        self._writer = self._writer or self._api.writer(self.source.model, self._request)
        return self._writer

    def _written(self, delta: Delta) -> bytes:
        # A server that answered with plain JSON has no events to relay.
        if delta.data and self.source.dialect == self._dialect and not self._is_joined:
            self._relayed = True
            return self._api.relay(delta, self._request)
        return self._own_writer().delta(delta)

    def _all_written(self, deltas: list[Delta]) -> bytes:
        if not self._is_joined and any(map(_is_join, deltas)):
            return self._joined(deltas)
        is_text = bool(deltas and deltas[-1].text)
        if not is_text and self._api.closing_events and self.source.dialect == self._dialect:
            deltas = self._hold_closing(deltas)
        self._is_in_text |= is_text
        if self._relayed and all(map(_data, deltas)):
            events = b"".join(map(self._api.relay, deltas, repeat(self._request)))
        else:
            events = b"".join(map(self._written, deltas))
        if events:  # a ping alone may not say how far the stream has come
            self._first = self._first or events
            self._latest = events if is_text else self._latest[-_TAIL:] + events
        return events

    def _hold_closing(self, deltas: list[Delta]) -> list[Delta]:
        """Keep back the events that end a run of text, which a join would have to go on with."""
        end = len(deltas)
        for at, delta in reversed([*enumerate(deltas)]):
            has_output = delta.text or delta.reasoning or delta.tool_calls
            if not has_output and delta.data and type_of(delta.data) in self._api.closing_events:
                end = at
            elif has_output or (delta.data and not is_ping(delta.data)):
                self._is_in_text = bool(delta.text)
                break
        if not self._is_in_text:
            return deltas
        self._held = deltas[end:]
        return deltas[:end]

    def _joined(self, deltas: list[Delta]) -> bytes:
        """The next part's own events would begin a second answer, so the rest is written anew."""
        at = [*map(_is_join, deltas)].index(True)
        events = self._all_written(deltas[:at])
        self._held.clear()
        if self._relayed and (take_over := self._api.take_over):
            self._writer = take_over(self.source.model, self._request, self._first, self._latest)
        self._relayed, self._is_joined = False, True
        return events + _JOINED + self._all_written(deltas[at:])

    async def aclose(self) -> None:
        if self._is_opening:
            self._opening.cancel()
            with anyio.CancelScope(shield=True):
                while self._is_opening:
                    if self._news.is_set():
                        self._news = anyio.Event()
                    await self._news.wait()
        await self._stream.aclose()
