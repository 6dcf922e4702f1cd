"""Many clients that connect at once."""

import asyncio
import socket
import time
from contextlib import ExitStack

import pytest

from seawall.gateway.handler import Handler
from seawall.gateway.server import Server, listen
from seawall.lab import Provider
from tests.support import running

CLIENTS = 200


def test_a_busy_loop_accepts_a_burst_in_a_few_turns():
    async def turns_to_accept():
        async with running({"a": Provider()}) as runtime:
            server, turns = Server(Handler(runtime, []), lambda: CLIENTS), 0
            with listen("127.0.0.1", 0) as listener, ExitStack() as clients:
                listener.listen(CLIENTS)
                for _ in range(CLIENTS):
                    clients.enter_context(socket.create_connection(listener.getsockname()))
                serving = asyncio.create_task(server.serve(listener))
                while len(server.connections.open) < CLIENTS and turns < CLIENTS:
                    time.sleep(0.01)  # the other calls' work
                    await asyncio.sleep(0)
                    turns += 1
                await server.stop()
                await serving
        return turns

    assert pytest.importorskip("uvloop").run(turns_to_accept()) < CLIENTS / 4
