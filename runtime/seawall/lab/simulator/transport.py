"""Simulated providers in memory, for tests and for virtual time."""

from collections.abc import Mapping
from typing import Self, cast

import anyio
import httpx

from ...hosts.server import Dropped, Head, Parts, Request
from .provider import Provider


class SimulatedTransport(httpx.AsyncBaseTransport):
    """An httpx transport that hands each request to the `Provider` named by its URL's host.

    It opens no socket.
    """

    def __init__(self, providers: Mapping[str, Provider]) -> None:
        self.providers = providers
        self.open_responses = 0  # handed out, and not yet closed

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await anyio.lowlevel.checkpoint()
        url = request.url
        if (provider := self.providers.get(url.host)) is None:
            raise httpx.ConnectError(f"Connection refused by {url.host}", request=request)
        sent, body = dict(request.headers.items()), await request.aread()
        received = Request(request.method, url.path, url.query.decode(), sent, body)
        parts = provider.receive(received, url.scheme)
        try:
            status, headers = cast(Head, await anext(parts))
        except Dropped:
            raise httpx.ReadError("Connection reset by peer", request=request) from None
        return httpx.Response(status, headers=headers, stream=_Body(self, parts), request=request)


class _Body(httpx.AsyncByteStream):
    def __init__(self, transport: SimulatedTransport, parts: Parts) -> None:
        self._transport = transport
        self._parts = parts
        self._reading: anyio.CancelScope | None = None
        self._closed = False
        transport.open_responses += 1

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if not self._closed:
            try:
                with anyio.CancelScope() as self._reading:
                    return cast(bytes, await anext(self._parts))
            except Dropped:
                raise httpx.ReadError("Connection reset by peer") from None
            finally:
                self._reading = None
                if self._closed:
                    await self._parts.aclose()
        raise httpx.ReadError("The response was closed")

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            self._transport.open_responses -= 1
            if self._reading:  # by another task, which must wake as it would on a socket
                self._reading.cancel()
            else:
                await self._parts.aclose()
