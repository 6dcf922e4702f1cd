"""The gateway as an ASGI app, for a host's own server."""

import logging
from collections.abc import Awaitable, Callable, MutableMapping
from inspect import iscoroutinefunction
from typing import Any

from seawall_machines.failures.errors import ValidationError

from ..core.calls.runtime import Runtime
from ..core.config.loading import ConfigSource
from ..loop import running_loop
from .calls import Response
from .exchange import Exchange
from .handler import Handler

logger = logging.getLogger("seawall.serve")

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class Gateway:
    """An ASGI app that serves OpenAI's and Anthropic's APIs from a runtime.

    Make it, and run it, on that runtime's event loop. `secret` ties providers' stored responses to
    their tenants. Without one, their ids are good only for as long as this object lives. `log` is
    handed each request's record, as a line of JSON; it must be a plain function that never blocks.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        secret: str | None = None,
        log: Callable[[str], object] | None = None,
    ) -> None:
        if not (log is None or callable(log)) or iscoroutinefunction(log):
            raise ValidationError("`log` must be a plain function that takes a line of text")
        self._handler = Handler(runtime, [secret] if secret else [], log and _HostsLog(log))
        self._now = running_loop().now

    async def reload(self, config: ConfigSource) -> None:
        """Switch the runtime to a new config, once its tenants' keys have been checked.

        A bad config or key raises, and changes nothing.
        """
        await self._handler.reload(config)

    async def drain(self, grace: float) -> None:
        """Refuse new calls, and wait for those under way. After `grace` seconds, fail them.

        A whole answer that its client is still reading goes on, unless there is no grace at all.
        """
        await self._handler.drain(grace)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Handle one ASGI scope: an HTTP request, the lifespan, or a WebSocket, which it closes."""
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
            return
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        exchange = _AsgiExchange(
            scope["method"],
            scope["path"].removeprefix(scope.get("root_path", "")),
            {name.decode("latin-1"): each.decode("latin-1") for name, each in scope["headers"]},
            (scope.get("client") or [None])[0],
            self._now,
            needs_watching=True,
            receive=receive,
            send=send,
        )
        await self._handler.serve(exchange)


class _HostsLog:
    def __init__(self, take: Callable[[str], object]) -> None:
        self._take, self.dropped = take, 0

    def write(self, line: bytes) -> None:
        try:
            self._take(line.decode())
        except Exception:
            self.dropped += 1
            if self.dropped == 1:
                logger.exception("the gateway's `log` failed; later failures are only counted")


class _AsgiExchange(Exchange, kw_only=True):
    receive: Receive
    send: Send

    async def _receive(self) -> None:
        if (message := await self.receive())["type"] == "http.request":
            self.arrived.append(message.get("body", b""))
            self.is_whole = not message.get("more_body")
        else:
            self.is_abandoned = True

    async def _send(self, data: bytes, is_last: bool, head: Response | None = None) -> None:
        try:
            if head:
                headers = [(name.encode(), each.encode()) for name, each in head.headers.items()]
                if isinstance(head.body, bytes):
                    headers.append((b"content-length", b"%d" % len(head.body)))
                await self.send(
                    {"type": "http.response.start", "status": head.status, "headers": headers}
                )
            if data or is_last:
                more = {"more_body": not is_last}
                await self.send({"type": "http.response.body", "body": data, **more})
        except OSError:  # how some servers say that the client has left
            self.abandon()

    async def _notice_leaving(self) -> None:
        if (await self.receive())["type"] == "http.disconnect" and not self.is_answered:
            self.abandon()
