"""Between httpx's objects and Seawall's: a post on any transport, and any request on ours."""

from collections.abc import AsyncIterator
from typing import Self, cast

import anyio
import httptools
import httpx

from .exchange import Exchange
from .post import CONNECT_TIMEOUT, Post, Response


async def post_with(transport: httpx.AsyncBaseTransport, post: Post) -> Response:
    timeout = {"connect": CONNECT_TIMEOUT, "read": None, "write": None, "pool": None}
    request = httpx.Request(
        post.method,
        post.url,
        headers=post.headers,
        content=post.content,
        extensions={"timeout": timeout},
    )
    return _HttpxResponse(await transport.handle_async_request(request))


class _HttpxResponse(Response):
    _given: httpx.Response
    _chunks: AsyncIterator[bytes] | None = None
    _unread: bytes | None = None

    def __post_init__(self) -> None:
        given = self._given
        self.status, self.is_success = given.status_code, given.is_success
        self.head = b"\n" + b"\n".join(map(b":".join, given.headers.raw))
        self.is_complete = given.is_stream_consumed  # the transport has read and decoded it
        if self.is_complete:
            self._unread = given.content
        else:
            self._chunks = cast(httpx.AsyncByteStream, given.stream).__aiter__()

    def encoding(self) -> bytes:
        return Response.encoding(self) if self._chunks else b""

    async def read(self) -> bytes | None:
        if self._chunks and not self.is_complete:
            try:
                return await self._chunks.__anext__()
            except StopAsyncIteration:
                self.is_complete = True
        unread, self._unread = self._unread, None
        return unread

    async def aclose(self) -> None:
        await self._given.aclose()


class HttpxExchange(Exchange):
    """It takes any method, and a body that is streamed."""

    length: int | None = None  # of the request's body, unless that goes in chunks
    is_bodiless: bool = False  # as the response to HEAD is

    async def send(self, head: bytes, body: object) -> None:
        if isinstance(body, httpx.ByteStream) and len(data := b"".join(body)) == self.length:
            return await Exchange.send(self, head, data)
        assert isinstance(body, httpx.AsyncByteStream)
        self._sent = await self._write(head) and await self._write_stream(body, self.length)
        if self.is_complete or self.error:
            self._release()

    async def _write_stream(self, body: httpx.AsyncByteStream, length: int | None) -> bool:
        async for data in body:
            if length is None:
                data = data and b"%x\r\n%b\r\n" % (len(data), data)
            elif (length := length - len(data)) < 0:
                break
            if not await self._write(data):
                return False
        if length:
            raise httpx.LocalProtocolError("the body is not as long as its Content-Length")
        return length == 0 or await self._write(b"0\r\n\r\n")

    async def _write(self, data: bytes) -> bool:
        try:
            return self._connection.send(data) or await self._drain()
        except (OSError, anyio.ClosedResourceError) as error:
            self._fail_to_write(error)
            return False

    def as_httpx(self) -> httpx.Response:
        headers = [(name.encode(), value.encode("latin-1")) for name, value in self.all_headers()]
        return httpx.Response(self.status, headers=headers, stream=_Stream(self))

    def on_headers_complete(self) -> None:
        Exchange.on_headers_complete(self)
        if self.status and self.is_bodiless:  # the parser cannot be told so, and would wait
            self.is_complete = True
            raise httptools.HttpParserError("no body follows")


class _Stream(httpx.AsyncByteStream):
    """Not an async generator, because any task may read or close it."""

    def __init__(self, response: Response) -> None:
        self._response = response

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if (data := await self._response.read()) is None:
            raise StopAsyncIteration
        return data

    async def aclose(self) -> None:
        await self._response.aclose()
