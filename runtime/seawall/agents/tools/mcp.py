"""Speaking to one MCP server. Only this module imports the `mcp` extra."""

import logging
import os
import re
from base64 import b64decode
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from math import inf
from typing import Any
from urllib.parse import unquote, unquote_plus, urlsplit

import anyio
import httpx2
import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import exceptions
from mcp.types import INVALID_PARAMS, CallToolResult

from seawall_machines.failures.errors import (
    MCPError,
    MCPInputValidationError,
    ValidationError,
    first_of,
)
from seawall_machines.failures.redaction import redact

from ...core.calls.runtime import Runtime
from ...providers.apis.codec import UNREADABLE, decode, encode
from ...providers.apis.images import Image
from ...providers.fixes.roots import with_plain_root
from ...providers.shapes.schema_problems import problems_of
from ..transcript import Json
from .functions import Offer, current_key
from .server_config import MCPServerConfig

_MAX_EVENT_BYTES = 64 * 2**20
_MAX_PAGES = 1000
_LOGS_WITH_URLS = [logging.getLogger(name) for name in ("httpx2", "mcp.client.streamable_http")]


def config_of(server: object) -> MCPServerConfig:
    if isinstance(server, MCPServerConfig):
        return server
    if isinstance(server, str):
        return MCPServerConfig(url=server)
    if isinstance(server, mcp.StdioServerParameters):
        env = server.env or {}
        return MCPServerConfig(command=server.command, args=server.args, env=env, cwd=server.cwd)
    kind = type(server).__name__
    raise ValidationError(f"an MCP server is an MCPServerConfig or a URL, not a {kind}")


class Link:
    """One server, over as many connections as its deaths make necessary."""

    def __init__(self, runtime: Runtime, config: MCPServerConfig, name: str) -> None:
        self.config = config
        self.name = name
        self._runtime = runtime
        self._connections: list[Connection] = []
        self._secrets = {each for each in _secrets(config) if len(each) >= 4}

    def connection(self) -> "Connection":
        """The current one, which may still be starting."""
        if not (self._connections and self._connections[-1].is_usable()):
            connection = Connection(self)
            # In a task of the runtime, its failure cancels no caller, and no caller's end ends it.
            self._runtime.spawn(connection.live)
            self.close()
            self._connections.append(connection)
        return self._connections[-1]

    def close(self) -> list[anyio.Event]:
        """Retire every connection, and give the events of their ends."""
        self._connections = [each for each in self._connections if not each.ended.is_set()]
        for connection in self._connections:
            connection.retire()
        return [connection.ended for connection in self._connections]

    def offers(self, tools: list[mcp.Tool]) -> list[Offer]:
        names, guarded = {tool.name for tool in tools}, self.config.needs_approval
        if isinstance(guarded, bool):
            guarded = names if guarded else ()
        for name in guarded:  # misspelled or renamed, the tool would run with no approval
            if name not in names:
                raise ValueError(f"needs_approval names {name!r}, which is not one of its tools")
        return [self._offer(tool, tool.name in guarded) for tool in tools]

    def _offer(self, tool: mcp.Tool, needs_approval: bool) -> Offer:
        schema = {"type": "object", "properties": {}, **tool.input_schema}
        check, run = partial(self._check, schema), partial(self._call, tool.name, schema)
        shown = (tool.name, tool.description or "", with_plain_root(schema))
        settings = (self.config.timeout, self.config.max_output, needs_approval)
        return Offer(*shown, check, run, *settings)

    def error(self, text: str, kind: type[MCPError] = MCPError, **fields: Any) -> MCPError:
        """It has no cause, as the libraries' exceptions hold the URL and the headers."""
        text = redact(text, self._secrets)
        return kind(f"MCP server {self.name!r} ({self.config.place}): {text}", **fields)

    def _check(self, schema: Json, arguments: Json) -> None:
        try:
            problems = problems_of(arguments, schema)
        except Exception:  # it is broken, or refers to another document: the server is the judge
            return
        if problems:
            raise self.error(f"invalid arguments: {problems}", MCPInputValidationError)

    async def _call(self, name: str, schema: Json, arguments: Json) -> object:
        self._check(schema, arguments)
        result = await self.connection().call(name, arguments)
        if isinstance(result, exceptions.SessionNotFoundError):  # refused, so it never ran
            result = await self.connection().call(name, arguments)
        if isinstance(result, CallToolResult):
            parts = _parts(result)
            text = "\n".join(p if isinstance(p, str) else f"[{p.media_type}]" for p in parts)
            if result.is_error:
                raise self.error(text, code="TOOL_EXECUTION", subtype="unknown")
            return parts if Image in map(type, parts) else text
        if isinstance(result, exceptions.MCPError) and result.code == INVALID_PARAMS:
            raise self.error(result.message, MCPInputValidationError)
        raise self.error(f"{_describe(result)}; the call may or may not have taken effect")


class Connection:
    """One process or HTTP session, from its start to its end."""

    def __init__(self, link: Link) -> None:
        self.ended = anyio.Event()
        self._link = link
        self._ready = anyio.Event()
        self._doubted = anyio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + link.config.connect_timeout)
        self._client: mcp.Client | None = None
        self._offers: list[Offer] = []
        self._fault = "the connection closed"
        self._status = ""  # of the latest HTTP refusal, which the client's errors leave out
        self._has_exited: Callable[[], bool] = lambda: False
        self._is_retired = False
        self._calls = 0

    def is_usable(self) -> bool:
        return not (self._is_retired or self._has_exited())

    def retire(self) -> None:
        """Take no more calls, and close once those under way are done."""
        self._is_retired = True
        if not self._calls:
            self._scope.cancel()

    async def live(self) -> None:
        try:
            with self._scope, _url_kept_out_of_logs(self._link.config):
                client = mcp.Client(self._transport(), cache=None, validate_tool_results=False)
                async with client:
                    self._offers = self._link.offers(await _tools(client))
                    self._client, self._scope.deadline = client, inf
                    self._ready.set()
                    await self._wait_until_stuck(client)
                    self.retire()
                    await anyio.sleep_forever()
            if anyio.current_time() >= self._scope.deadline:
                self._fault = f"no answer within {self._link.config.connect_timeout:g} s"
        except Exception as error:
            self._fault = _describe(error)
        finally:
            self._is_retired = True
            self._ready.set()
            self.ended.set()

    async def offers(self) -> list[Offer]:
        await self._connected()
        return self._offers

    async def call(self, name: str, arguments: Json) -> CallToolResult | Exception:
        self._calls += 1
        try:
            client = await self._connected()
            meta: Any = {"seawall/idempotency-key": current_key.get()}
            return await client.call_tool(name, arguments, meta=meta)
        except MCPError:
            raise
        except anyio.get_cancelled_exc_class():
            self._doubted.set()
            raise
        except Exception as error:
            lost = (exceptions.ConnectionClosedError, exceptions.SessionNotFoundError)
            self._is_retired |= isinstance(error, lost)
            return error
        finally:
            self._calls -= 1
            if self._is_retired:
                self.retire()

    async def _wait_until_stuck(self, client: mcp.Client) -> None:
        """After each call that is given up, find out whether the server or only its tool hangs."""
        while True:
            await self._doubted.wait()
            self._doubted = anyio.Event()
            with anyio.move_on_after(self._link.config.connect_timeout) as wait:
                with suppress(Exception):  # the next call will tell what an error means
                    await client.list_tools()  # the newest protocol has no ping
            if wait.cancelled_caught:
                return

    async def _connected(self) -> mcp.Client:
        await self._ready.wait()
        if self._client is None:
            raise self._link.error(f"cannot connect: {self._fault}{self._status}")
        return self._client

    async def _note(self, response: httpx2.Response) -> None:
        self._status = f" (HTTP {response.status_code})" if response.is_error else ""

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        config = self._link.config
        if config.url:
            headers = {name: value.strip() for name, value in config.headers.items()}
            timeout, hooks = httpx2.Timeout(30, read=None), {"response": [self._note]}
            async with (
                httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks=hooks) as http,
                streamable_http_client(
                    config.url,
                    http_client=http,
                    max_sse_event_size=_MAX_EVENT_BYTES,
                    keep_open_on_network_error=True,  # or one call's failure would drop them all
                ) as streams,
            ):
                yield streams
            return
        process = mcp.StdioServerParameters(
            command=os.fspath(config.command),
            args=[os.fspath(argument) for argument in config.args],
            env=dict(config.env),
            cwd=os.fspath(config.cwd) if config.cwd else None,
        )
        # None inherits stderr, where the default needs sys.stderr to be a real file.
        async with stdio_client(process, errlog=None) as streams:  # type: ignore[arg-type]
            output: Any = streams[0]
            # The client does not say when an idle server exits, and the next call would be lost.
            self._has_exited = lambda: not output.statistics().open_send_streams
            yield streams


@contextmanager
def _url_kept_out_of_logs(config: MCPServerConfig) -> Iterator[None]:
    """The libraries log each request's whole URL, and some servers take their key in it."""
    host = re.escape(urlsplit(config.url).hostname or "")
    url = re.compile(rf"(https?://)(?:\S*@)?(\[?{host}\]?(?::\d+)?)(?:[/?#]\S*)?", re.IGNORECASE)

    def shorten(record: logging.LogRecord) -> bool:
        if config.url and url.search(message := record.getMessage()):
            record.msg, record.args = url.sub(r"\1\2", message), ()
        return True

    for log in _LOGS_WITH_URLS:
        log.addFilter(shorten)
    try:
        yield
    finally:
        for log in _LOGS_WITH_URLS:
            log.removeFilter(shorten)


async def _tools(client: mcp.Client) -> list[mcp.Tool]:
    tools: dict[str, mcp.Tool] = {}
    cursor, seen = None, set[str]()
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if (cursor := page.next_cursor) is None or cursor in seen:  # even "" is a cursor
            return list(tools.values())
        seen.add(cursor)
    raise ValueError(f"its list of tools has more than {_MAX_PAGES} pages")


def _parts(result: CallToolResult) -> list[str | Image]:
    parts = [_part(getattr(block, "resource", block)) for block in result.content]
    data = result.structured_content
    if data is not None and not _repeats([part for part in parts if isinstance(part, str)], data):
        parts.append(encode(data).decode())
    return parts


def _part(block: Any) -> str | Image:
    if hasattr(block, "text"):
        return str(block.text)
    data = getattr(block, "data", None) or getattr(block, "blob", None)
    if data and (block.mime_type or "").startswith("image/"):
        with suppress(ValueError):
            return Image(b64decode(data), block.mime_type)
    return f"[{getattr(block, 'uri', None) or block.mime_type}]"


def _repeats(texts: list[str], data: Any) -> bool:
    """Most servers also give the data as text. The SDK wraps a bare value or list in `result`."""
    values: list[Any] = []
    for text in texts:
        with suppress(*UNREADABLE):
            values.append(decode(text.encode()))
    forms = [*values, *texts, values, texts] if texts else []
    return data in forms or any(data == {"result": form} for form in forms)


def _describe(error: BaseException) -> str:
    error = first_of(error)
    cause = f" ({type(error.__cause__).__name__}: {error.__cause__})" if error.__cause__ else ""
    return f"{str(error) or type(error).__name__}{cause}"


def _secrets(config: MCPServerConfig) -> Iterator[str]:
    url = urlsplit(config.url)
    parts = [pair.split("=", 1)[-1] for pair in url.query.split("&")]
    parts += [url.username or "", url.password or ""]
    parts += [segment for segment in url.path.split("/") if len(segment) >= 8]
    for part in parts:
        yield from (part, unquote(part), unquote_plus(part))
    # Servers also take secrets as `--api-key VALUE`, `--token=VALUE` and in a database's URL.
    line = " ".join(os.fspath(argument) for argument in config.args)
    yield from re.findall(r"(?i)(?:key|token|secret|password)[= ](\S+)", line)
    yield from re.findall(r"://[^\s/:]*:(\S+)@", line)
    for value in (*config.headers.values(), *config.env.values()):
        yield from (value, *value.split())
