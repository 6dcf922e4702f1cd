"""A simulated provider on a real socket."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ...hosts.server import LOOPBACK, Parts, Request, serve_http
from .provider import Provider

_LARGEST_BODY = 256 << 20


@asynccontextmanager
async def serve(provider: Provider, *, port: int = 0) -> AsyncIterator[str]:
    """Serve a `Provider` on loopback, on any free port by default, and give its base URL."""

    def respond(request: Request) -> Parts:
        return provider.receive(request)

    async with serve_http(respond, LOOPBACK, port, _LARGEST_BODY) as port:
        yield f"http://{LOOPBACK}:{port}/v1"
