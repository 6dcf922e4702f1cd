"""What a simulated provider receives, and the things that a script can make it do."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import msgspec
from msgspec import Struct

from seawall_machines.records import Usage

from ...providers.apis.conversation import ToolCall

CHARACTERS_PER_TOKEN = 4


class Received(Struct, frozen=True):
    """A request as a simulated provider received it."""

    at: float  # on the event loop's clock
    path: str
    headers: dict[str, str]  # with names in lower case
    body: dict[str, Any]
    query: str = ""

    @property
    def prompt(self) -> str:
        """The messages' contents, joined. Content that is not plain text counts as its JSON."""
        contents = (content or "" for content in contents_of(self.body))
        return "".join(
            c if isinstance(c, str) else msgspec.json.encode(c).decode() for c in contents
        )


class _OutputConfig(TypedDict, total=False):
    effort: str | None


class _Checked(TypedDict, total=False):
    """The fields of a request that the provider reads."""

    messages: list[dict[str, Any]]
    input: str | list[Any]
    max_output_tokens: int | None
    reasoning: _OutputConfig | None
    max_tokens: int | None
    max_completion_tokens: int | None
    stream_options: dict[str, Any] | None
    reasoning_effort: str | None
    output_config: _OutputConfig | None


def parse(body: bytes | msgspec.Raw) -> dict[str, Any]:
    """The request's fields, or none where it is malformed."""
    try:
        fields: dict[str, Any] = msgspec.json.decode(body)
        msgspec.convert(fields, _Checked)
    except ValueError:
        return {}
    return fields


def contents_of(body: dict[str, Any]) -> list[Any]:
    """The content of each message, or of each item of a Responses request."""
    items = body.get("messages", body.get("input", []))
    if isinstance(items, str):
        return [items]
    return [*map(_content, items)]


def _content(item: Any) -> Any:
    if not isinstance(item, dict):  # a text to embed
        return item
    return item.get("content") or item.get("output") or item.get("arguments")


class Hang(Struct, frozen=True):
    """A script's step that says nothing until the client leaves."""


class Reset(Struct, frozen=True):
    """A script's step that drops the connection."""


class Raw(Struct, frozen=True):
    """A script's step that sends exactly this status, body and headers."""

    status: int
    body: bytes | str = b""
    headers: Mapping[str, str] = {}


class Fail(Struct, frozen=True):
    """A script's step that sends an error, in the API's own envelope."""

    status: int
    message: str = ""
    code: str | None = None
    retry_after: float | None = None
    headers: Mapping[str, str] = {}
    delay: float = 0
    in_body: bool = False  # inside a 200, or as a stream's first event


class Answer(Struct, frozen=True):
    """A script's step that answers with text or calls of tools, whole or as a stream."""

    text: str | Sequence[str] = ""  # a list gives a stream's chunks
    tool_calls: Sequence[ToolCall] = ()
    delay: float = 0  # before the response's headers
    chunk_delay: float = 0  # between chunks; a plain answer waits for them all
    usage: Usage | None = None  # by default, counted from the text
    finish_reason: str | None = None  # in OpenAI's words
    headers: Mapping[str, str] = {}
    # In place of a proper end: after a stream's chunks, or halfway through a plain body.
    then: Fail | Hang | Reset | Literal["close"] | None = None

    @property
    def chunks(self) -> Sequence[str]:
        """The text, in the pieces that a stream sends."""
        if isinstance(self.text, str):
            return [self.text] if self.text else []
        return self.text


Step = Answer | Fail | Hang | Reset | Raw


def count_tokens(text: str) -> int:
    return -(-len(text) // CHARACTERS_PER_TOKEN)
