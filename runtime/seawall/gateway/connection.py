"""One client's HTTP/1.1 connection to `seawall serve`, and the limits on it.

httptools decides what is valid HTTP, and where each request ends. One task answers a connection's
requests in order. A healthy request sets no timer, and its answer takes one write.
"""

import asyncio
import select
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import lru_cache
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote

import anyio
import httptools
from msgspec import Struct, field

from .calls import Response
from .exchange import Exchange
from .handler import Handler
from .refusals import Refusal

HEAD_SECONDS = 10.0
MAX_HEAD_BYTES = 64 * 1024
UNREAD_SECONDS = 60.0
MAX_PIPELINED = 32  # requests that a connection has sent ahead
_READ_AHEAD = 256 * 1024  # bytes of bodies that no tenant's share counts yet
_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}" for each in HTTPStatus}


class Connections(Struct):
    """What one server's connections share."""

    most: Callable[[], int]
    date: str  # for the header
    open: set["Connection"] = set()
    idle: OrderedDict["Connection", float] = field(default_factory=OrderedDict)  # since when
    is_probed: bool = False  # for readiness, so a balancer is probably in front
    is_leaving: bool = False  # so each answer asks its client to close the connection

    def has_room(self) -> bool:
        """An idle one is closed to make some, or one client's pool could keep all others out."""
        if len(self.open) <= self.most():
            return True
        while self.idle:
            oldest, _ = self.idle.popitem(last=False)
            is_free_at_once = not oldest.transport.get_write_buffer_size()
            oldest.close()
            if is_free_at_once:
                return True
        return False

    def close_idle(self, before: float) -> None:
        while self.idle and next(iter(self.idle.values())) < before:
            self.idle.popitem(last=False)[0].close_if_unused()

    def close_quiet(self, before: float) -> None:
        """As `close_idle`, and also those that have never sent a request."""
        for connection in list(self.open):
            if self.idle.get(connection, connection.opened_at) < before:
                connection.close_if_unused()


class Connection(asyncio.Protocol):
    """The methods that begin with `on_` are the parser's callbacks."""

    transport: asyncio.Transport

    def __init__(self, handler: Handler, others: Connections) -> None:
        self._handler, self._others = handler, others
        self._loop = asyncio.get_running_loop()
        self._now = self._loop.time
        self.opened_at = self._now()
        self._requests: deque[_Request] = deque()  # the first is the one being answered
        self._arriving: _Request | None = None  # from the end of its head to the end of its body
        self._url = bytearray()
        self._fields: dict[bytes, bytes] = {}
        self.on_url, self.on_header = self._url.extend, self._fields.__setitem__
        self._new_parser()
        self._head_size = 0  # bytes since the last head or piece of a body, so trailers count too
        self._read_ahead = 0
        self._refusal: tuple[int, str] | None = None  # while earlier requests are being answered
        self._news: asyncio.Future[None] | None = None
        self._head_timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None
        self.caught_up: asyncio.Event | None = None  # while the client is behind with reading

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self._others.open.add(self)
        if not (peer := transport.get_extra_info("peername")):  # it has left already
            return self.close()
        self._peer = peer[0]
        if not self._others.has_room():
            return self._refuse(503, "the gateway has too many connections")
        self._await_head()
        self._task = self._loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        self._others.open.discard(self)
        self._others.idle.pop(self, None)
        for request in self._requests:
            request.abandon()
        for timer in (self._head_timer, self._unread_timer):
            if timer:
                timer.cancel()
        self.resume_writing()
        self._wake()
        self._arriving = None
        del self._parser  # both refer back to this object

    def close(self) -> None:
        """What has been written is still sent, if the client takes it in time."""
        if not self.transport.is_closing():
            self.transport.close()
            self._await_reading()

    def close_if_unused(self) -> None:
        """Not if any of a request has come, even if it is still unread in the kernel."""
        if self._requests or self._arriving or self._head_size or self.transport.is_closing():
            return
        unread = select.poll()
        unread.register(self.transport.get_extra_info("socket"), select.POLLIN)
        if not unread.poll(0):
            self.close()

    # Parsing.

    def _new_parser(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        # What follows a connection's last request is then ignored, and that request is answered.
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._refusal:
            return
        room = MAX_HEAD_BYTES - self._head_size
        if len(data) > room and not self._arriving:  # the head must end within the first part
            for part in (memoryview(data)[:room], memoryview(data)[room:]):
                if not self.transport.is_closing():
                    self.data_received(part)
            return
        self._head_size += len(data)
        self._parse(data)
        if self._head_size >= MAX_HEAD_BYTES:
            self._refuse(431, f"the request's headers are larger than {MAX_HEAD_BYTES:,} bytes")
        elif not self._requests:
            self._expect_a_request()
        elif self._read_ahead > _READ_AHEAD:
            self._limit_read_ahead()
        self._wake()

    def _parse(self, data: bytes | memoryview) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserError as error:
                cause = error.__context__ or error  # a callback's comes wrapped
                return self._refuse(400, f"the request is not valid HTTP: {cause}")
            except httptools.HttpParserUpgrade as upgrade:
                # The parser skips the body of a request that offers another protocol, such as
                # h2c. The offer may be ignored, so a new parser is told how that body is framed.
                data = self._framing() + data[upgrade.args[0] :]
                self._new_parser()

    def _framing(self) -> bytes:
        headers = self._requests[-1].headers
        names = headers.keys() & {"content-length", "transfer-encoding"}
        fields = "".join(f"{name}: {headers[name]}\r\n" for name in names)
        return f"POST / HTTP/1.1\r\n{fields}\r\n".encode("latin-1")

    def on_headers_complete(self) -> None:
        self._head_size = 0
        if self._arriving:  # this head is only its framing
            return
        if len(self._requests) > MAX_PIPELINED:
            self.close()
            raise ValueError  # it stops the parser
        if self._head_timer:
            self._stop_awaiting_head()
        self._others.idle.pop(self, None)
        # All at once, as an SDK sends some twenty. The parser lets no line break into one.
        names = b"\n".join(self._fields).lower().decode("latin-1").split("\n")
        values = b"\n".join(map(bytes.strip, self._fields.values())).decode("latin-1").split("\n")
        parser = self._parser
        is_modern = parser.get_http_version() == "1.1"
        self._arriving = request = _Request(
            parser.get_method().decode(),
            _path_of(bytes(self._url)),
            dict(zip(names, values, strict=True)),
            self._peer,
            self._now,
            needs_watching=False,
            connection=self,
            takes_chunks=is_modern,
            keeps_alive=is_modern and parser.should_keep_alive(),
        )
        self._requests.append(request)
        if request.path.endswith("/readyz"):
            self._others.is_probed = True

    def on_body(self, piece: bytes) -> None:
        self._head_size = 0
        if (request := self._arriving) and not request.is_answered:
            request.arrived.append(piece)
            self._read_ahead += len(piece)

    def on_message_complete(self) -> None:
        self._url.clear()
        self._fields.clear()  # with any trailers
        self._head_size = 0
        if (request := self._arriving) and not self._parser.should_upgrade():
            request.is_whole, self._arriving = True, None

    # Answering.

    async def _serve(self) -> None:
        while request := await self._next_request():
            await self._handler.serve(request, self._next_request)
        self._requests.clear()

    async def _next_request(self) -> "_Request | None":
        while not self.transport.is_closing():
            if self._requests:
                return self._requests[0]
            await self.news()
        return None

    def news(self) -> asyncio.Future[None]:
        """Read on, and give what to await for the next bytes, or for the connection's end."""
        if self._read_ahead > _READ_AHEAD:
            self.transport.resume_reading()
        self._read_ahead = 0
        self._news = news = self._loop.create_future()
        return news

    def _wake(self) -> None:
        if (news := self._news) and not news.done():
            news.set_result(None)

    def head(self, response: Response, framing: str) -> bytes:
        fields = "\r\n".join(map(": ".join, response.headers.items()))
        status, date = _STATUS_LINES[response.status], self._others.date
        return f"{status}\r\ndate: {date}\r\n{fields}\r\n{framing}\r\n".encode()

    def is_last(self, request: "_Request") -> bool:
        """A close while more is on its way would reset the connection, and lose the answer."""
        return self._others.is_leaving and request.is_whole and len(self._requests) == 1

    def finish(self, request: "_Request") -> None:
        self._requests.popleft()
        if not (request.is_sent and request.keeps_alive) or self.transport.is_closing():
            self.close()
        elif self._refusal:
            self._refuse(*self._refusal)
        elif self._requests:
            self._limit_read_ahead()
        else:
            self._others.idle[self] = self._now()
            self._expect_a_request()

    def _limit_read_ahead(self) -> None:
        """A whole request that is next does not count, since only reading shows a client leave."""
        first, *later = self._requests
        waiting = later if first.is_whole else self._requests
        self._read_ahead = sum(len(piece) for each in waiting for piece in each.arrived)
        if self._read_ahead > _READ_AHEAD:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    # Clients that are too slow.

    def _expect_a_request(self) -> None:
        if self._arriving or self._head_size:  # the rest of a refused body, or part of a head
            self._await_head()
        elif self._head_timer:
            self._stop_awaiting_head()

    def _await_head(self) -> None:
        if not self._head_timer:
            why = f"the request's headers took over {HEAD_SECONDS:g} s"
            self._head_timer = self._loop.call_later(HEAD_SECONDS, self._refuse, 408, why)

    def _stop_awaiting_head(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _await_reading(self) -> None:
        if not self._unread_timer:
            self._unread_timer = self._loop.call_later(UNREAD_SECONDS, self.transport.abort)

    def pause_writing(self) -> None:
        self.caught_up = asyncio.Event()
        self._await_reading()

    def resume_writing(self) -> None:
        if self._unread_timer and not self.transport.is_closing():
            self._unread_timer.cancel()
            self._unread_timer = None
        if self.caught_up:
            self.caught_up.set()
            self.caught_up = None

    def _refuse(self, status: int, why: str) -> None:
        """Close the connection, and say why unless that would break into another response."""
        request = self._requests[0] if self._requests else self._arriving
        if request and request.is_whole:  # the fault is a later request's, and waits for its turn
            self._refusal = self._refusal or (status, why)
            return
        if not (self.transport.is_closing() or (request and request.is_begun)):
            response = self._handler.refuse(Refusal(status, why), self._peer, request)
            body = cast("bytes", response.body)
            framing = f"content-length: {len(body)}\r\nconnection: close\r\n"
            self.transport.write(self.head(response, framing) + body)
        self.close()


@lru_cache(64)
def _path_of(url: bytes) -> str:
    return unquote((httptools.parse_url(url).path or b"/").decode("ascii"))


class _Request(Exchange, kw_only=True):
    connection: Connection
    takes_chunks: bool  # or else a stream ends where its connection does
    keeps_alive: bool
    is_sent: bool = False  # all of its response
    _is_chunked: bool = False
    _was_invited: bool = False  # to send its body

    def _awaits_invitation(self) -> bool:
        is_polite = self.takes_chunks and self.headers.get("expect", "").lower() == "100-continue"
        return is_polite and not self._was_invited

    async def _receive(self) -> None:
        transport = self.connection.transport
        if self._awaits_invitation() and not transport.is_closing():
            self._was_invited = True
            transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not self.arrived:
            await self.connection.news()

    async def _send(self, data: bytes, is_last: bool, head: Response | None = None) -> None:
        connection = self.connection
        if connection.caught_up:
            await connection.caught_up.wait()
        if connection.transport.is_closing():
            return self.abandon()
        start = connection.head(head, self._framing(head.body)) if head else b""
        if self._is_chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            if is_last:
                data += b"0\r\n\r\n"
        elif self.method == "HEAD":
            data = b""
        connection.transport.write(start + data)
        self.is_sent = is_last

    def _framing(self, body: object) -> str:
        if isinstance(body, bytes):
            framing = f"content-length: {len(body)}\r\n"
        else:
            self._is_chunked = self.takes_chunks
            framing = "transfer-encoding: chunked\r\n" if self._is_chunked else ""
        if not self.is_whole and self._awaits_invitation():
            self.keeps_alive = False  # there is no telling whether the body will still come
        elif self.connection.is_last(self):
            self.keeps_alive = False
        return framing if self.keeps_alive else f"{framing}connection: close\r\n"

    async def _notice_leaving(self) -> None:
        await anyio.sleep_forever()  # its connection does that

    def close(self) -> None:
        Exchange.close(self)
        self.arrived.clear()
        self.connection.finish(self)
