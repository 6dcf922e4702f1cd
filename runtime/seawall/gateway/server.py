"""The server of `seawall serve`: its socket, and how many connections it keeps for how long."""

import asyncio
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from email.utils import formatdate
from functools import partial
from math import inf

import anyio

from seawall_machines.failures.errors import ValidationError

from .connection import Connection, Connections
from .exchange import PIECE_SECONDS
from .handler import Handler

IDLE_SECONDS = 75  # longer than load balancers and clients keep an idle connection
_QUIET_SECONDS = 1.0  # the same while it stops; a busy client would send into the close
_TICK = 0.1  # seconds
_BACKLOG = 8192
_UNSENT_BYTES = 128 * 1024  # that the kernel takes; it would take megabytes, and hide a slow reader


def listen(host: str, port: int) -> socket.socket:
    """The socket is bound, and takes no connection until the server runs."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        if not 0 <= port < 65536:
            raise OSError("a port is a number from 0 to 65535")
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(AttributeError, OSError):  # not every system has it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        try:
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, OverflowError, UnicodeError) as error:
        raise ValidationError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def _accept_all(listener: socket.socket) -> Iterator[socket.socket]:
    with suppress(OSError):  # none is waiting, or no descriptor is left
        for _ in range(_BACKLOG):
            yield listener.accept()[0]


class Server:
    def __init__(self, handler: Handler, max_connections: Callable[[], int]) -> None:
        self.connections = Connections(max_connections, formatdate(usegmt=True))
        self._handler = handler
        self._new_connection = partial(Connection, handler, self.connections)
        self._accepts_until = inf
        self._is_accepting, self._is_stopped = True, False

    async def stop(self, grace: float = 0, delay: float = 0) -> None:
        """Fail the probe of readiness, stop accepting after `delay`, and then make `serve` return.

        No call is refused until `grace` is over, as a balancer may not send it elsewhere. Both
        times count from now. Call it again, with less, to hurry.
        """
        self._handler.leave()
        self.connections.is_leaving = True
        self._accepts_until = min(self._accepts_until, anyio.current_time() + delay)
        with anyio.move_on_after(grace):
            while self._is_accepting or self.connections.open:
                await asyncio.sleep(_TICK)
        await self._handler.drain(min(grace, _TICK))
        self._is_stopped = True

    async def serve(self, listener: socket.socket) -> None:
        loop, connections = asyncio.get_running_loop(), self.connections
        try:
            await self._accept(listener)
            while not self._is_stopped:
                connections.close_quiet(before=loop.time() - _QUIET_SECONDS)
                await self._tick()
        finally:
            for connection in list(connections.open):
                connection.close()
        given_up_at = loop.time() + PIECE_SECONDS
        while connections.open and loop.time() < given_up_at:  # for the ends of their answers
            await asyncio.sleep(_TICK)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        server = await loop.create_server(self._new_connection, sock=listener, backlog=_BACKLOG)
        try:
            while loop.time() < self._accepts_until:
                self.connections.close_idle(before=loop.time() - IDLE_SECONDS)
                # uvloop accepts one connection a turn, so on a busy loop a burst would wait long.
                await self._open(_accept_all(listener))
                await self._tick()
            last = list(_accept_all(listener))  # the close would reset them
        finally:
            server.close()
        await self._open(last)
        await asyncio.sleep(_TICK / 10)  # for those that the loop itself was opening
        self._is_accepting = False

    async def _open(self, clients: Iterable[socket.socket]) -> None:
        connect = asyncio.get_running_loop().connect_accepted_socket
        opened = (connect(self._new_connection, client) for client in clients)
        await asyncio.gather(*opened, return_exceptions=True)  # a client may have left

    async def _tick(self) -> None:
        self.connections.date = formatdate(usegmt=True)
        await asyncio.sleep(_TICK)
