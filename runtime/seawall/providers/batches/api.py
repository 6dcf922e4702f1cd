"""What every batch API does, and the HTTP that they share."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from math import inf
from typing import TypeVar
from urllib.parse import quote

import anyio
import httpx
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from seawall_machines.failures.classify import error_from_response
from seawall_machines.failures.errors import AgentError, error_for
from seawall_machines.failures.foreign import wrap_error
from seawall_machines.jobs.submission import Receipt

from ..apis.reader import MAX_ERROR_BYTES
from ..http.post import Post, Response, Send

T = TypeVar("T")

_SILENCE = 60.0
_SLOWEST_UPLOAD = 100_000  # bytes a second
_LONGEST = 512 * 2**20  # of a reply, or of one line of results


class Remote(Struct, frozen=True):
    """A batch, as its provider describes it."""

    id: str
    is_over: bool
    is_cancelling: bool
    results: tuple[str, ...] = ()  # the names of the files that have them
    answered: int = 0  # how many answers those must hold
    failure: str = ""  # why none of it was run, as a code: a message may quote a prompt
    limit: float | None = None  # on queued tokens, if that was why; infinite if not stated


class Result(Struct, frozen=True, gc=False):
    custom_id: str | None
    status: int  # as an ordinary call's; 0 if it was never run
    body: bytes = b""


class BatchApi(ABC):
    """Every method raises only `AgentError`, with no secret in it."""

    def __init__(
        self,
        root: httpx.URL,
        send: Send,
        headers: Callable[[], Mapping[str, str]],
        redact: Callable[[AgentError], AgentError],
    ) -> None:
        self._root, self._send, self._headers, self._redact = root, send, headers, redact

    @abstractmethod
    def line(self, custom_id: str, dialect: str, body: bytes) -> bytes:
        """One request, as a batch holds it."""

    @abstractmethod
    async def begin(self, name: str, lines: Sequence[bytes]) -> Receipt:
        """All that comes before `create`. None of it is billed."""

    @abstractmethod
    async def create(
        self, name: str, receipt: Receipt, dialect: str, lines: Sequence[bytes], post: Post
    ) -> Remote:
        """`post` is how any of its requests would have been sent by itself."""

    @abstractmethod
    async def lookalikes(self, receipt: Receipt, rows: int) -> list[str]:
        """The batches that a `create` whose answer was lost may have made."""

    @abstractmethod
    async def is_named(self, id: str, name: str) -> bool | None:
        """Whether a lookalike is the one whose `custom_id`s begin so. None if it is too soon."""

    @abstractmethod
    async def get(self, id: str) -> Remote: ...

    @abstractmethod
    async def cancel(self, id: str) -> None: ...

    @abstractmethod
    async def delete(self, name: str, receipt: Receipt, id: str) -> None:
        """All that the provider keeps of a batch that has ended, or was never made."""

    @abstractmethod
    def _result(self, line: bytes) -> Result: ...

    async def results(self, remote: Remote) -> AsyncGenerator[Result, None]:
        """In any order. They are read as they arrive, since a file of vectors is very large."""
        answers = 0
        for path in remote.results:
            async with aclosing(self._lines(path)) as lines:
                async for line in lines:
                    try:
                        result = self._result(line)
                    except ValueError as error:
                        raise _unreadable(error) from None
                    answers += result.status == 200
                    yield result
        if answers < remote.answered:
            raise _unreadable("it has fewer answers than were billed")

    async def _lines(self, path: str) -> AsyncGenerator[bytes, None]:
        async with self._request("GET", path, headers={"accept": "application/binary"}) as response:
            rest = bytearray()
            while (chunk := await self._read(response)) is not None:
                *ends, last = chunk.split(b"\n")
                for end in ends:
                    if line := (bytes(rest) + end).strip():
                        yield line
                    rest.clear()
                rest += last
                if len(rest) > _LONGEST:
                    raise _unreadable("a line is too long")
            if rest.strip():
                yield bytes(rest)

    async def _ask(
        self,
        kind: type[T],
        method: str,
        path: str,
        content: bytes = b"",
        headers: Mapping[str, str] = {},
        **query: str | int,
    ) -> T:
        async with self._request(method, path, content, headers, query) as response:
            body = await self._whole(response, _LONGEST)
        try:
            return msgspec.json.decode(body or b"null", type=kind)
        except ValueError as error:
            raise _unreadable(error) from None

    async def _remove(self, path: str) -> None:
        try:
            async with self._request("DELETE", path) as response:
                await self._whole(response, MAX_ERROR_BYTES)
        except AgentError as error:
            if error.status != 404:
                raise

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        content: bytes = b"",
        headers: Mapping[str, str] = {},
        query: Mapping[str, str | int] = {},
    ) -> AsyncIterator[Response]:
        root, _, given = self._root.raw_path.decode().partition("?")
        url = self._root.copy_with(
            raw_path=f"{root.rstrip('/')}{path}{'?' * bool(given)}{given}".encode()
        )
        url = url.copy_merge_params(query) if query else url
        sent = {**self._headers(), **headers, "accept-encoding": "identity"}
        post = replace(Post.to(url, sent, method), content=content)
        try:
            with anyio.fail_after(_SILENCE + len(content) / _SLOWEST_UPLOAD):
                response = await self._send(post)
        except Exception as error:
            raise self._redact(wrap_error(error)) from None
        try:
            if not response.is_success:
                body = b""
                with suppress(AgentError):
                    body = await self._whole(response, MAX_ERROR_BYTES)
                said = error_from_response(response.status, body, response.headers, now=time.time())
                raise self._redact(said)
            yield response
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    async def _whole(self, response: Response, limit: float = inf) -> bytes:
        body = bytearray()
        while len(body) <= limit and (chunk := await self._read(response)) is not None:
            body += chunk
        return bytes(body)

    async def _read(self, response: Response) -> bytes | None:
        try:
            with anyio.fail_after(_SILENCE):
                return await response.read()
        except Exception as error:
            raise self._redact(wrap_error(error)) from None


def part(id: str) -> str:
    """A provider's id, as one part of a path."""
    return "/" + quote(id, safe="").replace(".", "%2E")


def _unreadable(why: object) -> AgentError:
    return error_for("server_error", f"the batch API's reply cannot be read: {why}", status=200)
