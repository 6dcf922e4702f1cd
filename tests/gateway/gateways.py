"""A gateway in memory, and one as a real process."""

import json
import socket
import sys
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx

import seawall
from tests.cli.commands import SEAWALL, start
from tests.support import running

NORTH, SOUTH, OPERATOR = "north-0123456789abcdef", "south-0123456789abcdef", "boss-0123456789abcdef"
KEYS = {"NORTH_KEY": NORTH, "SOUTH_KEY": SOUTH, "OPERATOR_KEY": OPERATOR}
KEYED = {
    "tenants": {"north": {"key_env": "NORTH_KEY"}, "south": {"key_env": "SOUTH_KEY"}},
    "gateway": {"operator_key_env": "OPERATOR_KEY"},
}
HI = [{"role": "user", "content": "Hi"}]
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
BODIES = {
    CHAT: {"model": "a", "messages": HI},
    MESSAGES: {"model": "a", "messages": HI, "max_tokens": 50},
    RESPONSES: {"model": "a", "input": "Hi"},
}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@asynccontextmanager
async def in_memory(providers, peer="127.0.0.1", secret="s", **sections):
    """A client with north's key. It also has the `runtime`, the `gateway` and its `log`."""
    async with running(providers, **sections) as runtime:
        log = []
        gateway = seawall.Gateway(runtime, secret=secret, log=lambda s: log.append(json.loads(s)))
        transport = httpx.ASGITransport(gateway, client=(peer, 1))
        async with httpx.AsyncClient(
            transport=transport, base_url="http://localhost", headers=bearer(NORTH)
        ) as client:
            client.runtime, client.gateway, client.log = runtime, gateway, log
            yield client


class Visit:
    """One request straight over ASGI, which records when each piece of the response came."""

    def __init__(self, gateway, path, body, headers=None, is_whole=True):
        self.gateway, self.pieces, self.status = gateway, [], None
        self.leave = anyio.Event()
        fields = {"host": "localhost", "content-type": "application/json", **(headers or {})}
        raw = [(name.encode(), value.encode()) for name, value in fields.items()]
        self.scope = {"type": "http", "method": "POST", "path": path, "headers": raw}
        content = json.dumps(body).encode()
        self.unsent = [{"type": "http.request", "body": content, "more_body": not is_whole}]

    async def run(self):
        self.began = anyio.current_time()
        await self.gateway(self.scope, self.receive, self.send)
        return self

    async def receive(self):
        if self.unsent:
            return self.unsent.pop()
        await self.leave.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        self.status = message.get("status", self.status)
        if message.get("body"):
            self.pieces.append((anyio.current_time() - self.began, message["body"]))

    @property
    def text(self):
        return b"".join(piece for _, piece in self.pieces).decode()


@contextmanager
def process(folder, *options, command=SEAWALL, port=0):
    """`seawall serve` on a free port. The process also has its `url`."""
    with start(folder, *command, "serve", "--port", str(port), *options, **KEYS) as server:
        try:
            server.url = said(server, "serving on").split()[-1]
            yield server
        finally:
            server.kill()


def altered(statement):
    """The command, after a statement such as one that shortens a time of the server's."""
    modules = "from seawall.gateway import connection, exchange, server"
    return sys.executable, "-c", f"import sys, seawall.cli as c; {modules}; {statement}; c.main()"


def said(server, words):
    seen = ""
    while words not in (line := server.stderr.readline().decode()):
        assert line, seen
        seen += line
    return line


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=20)
