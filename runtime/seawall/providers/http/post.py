"""A request and its response, whichever transport carries them."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Self

import httpx
from msgspec import Struct
from msgspec.structs import replace

from seawall_machines.failures.errors import ValidationError

from .heads import is_header_name, is_header_value

CONNECT_TIMEOUT = 5.0

_HEADER = re.compile(r"\n([!-9;-~]+):[ \t]*(.*[^ \t\r\n])?")
_ENCODING = re.compile(rb"\n(?i:content-encoding):(.*)")
# OpenAI's name, which most servers share, and Anthropic's, Azure's and Amazon's.
_REQUEST_ID = re.compile(rb"\n(?i:(?:x-|apim-|x-amzn-)?request-?id):[ \t]*([\w.:=/+-]{1,128})")

Origin = tuple[str, bytes, int | None]  # a URL's scheme, host and port


def origin_of(url: httpx.URL) -> Origin:
    return url.scheme, url.raw_host, url.port


class Post(Struct, frozen=True, gc=False):
    """A POST request. Make one with `to`, and `replace` its content for each that is alike."""

    url: httpx.URL
    headers: Mapping[str, str]  # in lower case, and with no Content-Length
    origin: Origin
    head: bytes  # as it is sent, up to the Content-Length
    content: bytes = b""
    method: str = "POST"  # but for the GET that reconnects to a stream

    @classmethod
    def to(cls, url: httpx.URL, headers: Mapping[str, str], method: str = "POST") -> Self:
        checked = {"host": url.netloc.decode()}
        for name, value in headers.items():
            if not is_header_name(name):
                raise ValidationError("a header's name holds a character that HTTP forbids")
            if not (isinstance(value, str) and is_header_value(value)):
                raise ValidationError(f"the header {name!r} must be ASCII text with no line break")
            checked[name.lower()] = value.strip()
        for framing in ("content-length", "transfer-encoding"):
            checked.pop(framing, None)
        lines = "\r\n".join(map(": ".join, checked.items())).encode()
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (method.encode(), url.raw_path, lines)
        return cls(url, checked, origin_of(url), head, b"", method)

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        return replace(
            self.to(self.url, {**self.headers, **headers}, self.method), content=self.content
        )


class Response(Struct, eq=False, kw_only=True):
    """A status and headers that have come, and a body that may not have."""

    status: int = 0
    is_success: bool = False
    head: bytes = b""  # as it was written. Most calls never need it taken apart.
    is_complete: bool = False  # the body has all come, so no read will wait
    _headers: dict[str, str] | None = None

    @property
    def headers(self) -> dict[str, str]:
        """The last of each name, with the names in lower case."""
        if self._headers is None:
            self._headers = {name.lower(): value for name, value in self.all_headers()}
        return self._headers

    def all_headers(self) -> list[tuple[str, str]]:
        return _HEADER.findall(self.head.decode("latin-1"))

    def encoding(self) -> bytes:
        """How the bytes of `read` are compressed, if they are."""
        found = _ENCODING.findall(self.head)
        return found[-1].strip().lower() if found else b""

    def request_id(self) -> str | None:
        found = _REQUEST_ID.search(self.head)
        return found[1].decode() if found else None

    def whole(self) -> bytes | None:
        """The body, if it came with the headers and is ready for use. That closes the response."""
        return None

    def interrupter(self) -> Callable[[], None] | None:
        """What ends another task's `read`. With none, only a cancel scope can."""
        return None

    async def read(self) -> bytes | None:
        """Some more of the body, or None at its end."""
        raise NotImplementedError

    async def aclose(self) -> None:
        raise NotImplementedError


Send = Callable[[Post], Awaitable[Response]]
