"""JSON, as callers write it and as providers send it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from seawall_machines.failures.errors import ValidationError

Json = dict[str, Any]
LARGEST_COUNT = 2**31  # JSON's integers have no bound, and limits and prices count in floats
UNREADABLE = (ValueError, RecursionError)  # msgspec's and json's errors are ValueErrors


def _builtin(value: Any) -> Any:
    if isinstance(value, type):
        raise TypeError(f"it holds the class {value.__name__}; only response_format may be one")
    if hasattr(value, "model_dump"):  # pydantic, and so the SDKs' own messages
        return value.model_dump(mode="json", exclude_none=True, by_alias=True)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, msgspec.Raw):
        return decode(bytes(value))
    # An iterator is refused, because it would be empty by the second attempt.
    hint = "; pass a list" if isinstance(value, Iterator) else ""
    raise TypeError(f"it holds a {type(value).__name__}{hint}")


_encode = msgspec.json.Encoder(enc_hook=_builtin).encode


def encode(value: Any) -> bytes:
    try:
        return _encode(value)
    except (TypeError, *UNREADABLE) as error:
        raise ValidationError(f"the request cannot be written as JSON: {error}") from None


def plain(value: Any) -> Any:
    """A copy made of dicts and lists, which shares its strings with `value`."""
    try:
        return msgspec.to_builtins(value, enc_hook=_builtin)
    except (TypeError, *UNREADABLE) as error:
        raise ValidationError(f"the request cannot be written as JSON: {error}") from None


def decode(data: bytes) -> Any:
    """Also reads what strict JSON forbids and servers send: NaN, bad UTF-8, lone surrogates."""
    try:
        return msgspec.json.decode(data)
    except ValueError:
        text = data.decode("utf-8-sig", "replace")
        return json.loads(text, strict=False, parse_constant=lambda _: None)


def unfenced(text: str) -> str:
    """What is inside the text's one code block, or else all of it. The JSON may hold fences."""
    start, end = text.find("```"), text.rfind("```")
    if end < start + 3:
        return text
    inner = text[start:end].strip("`").rstrip()
    return re.sub(r"(?i)^ *([a-z][\w+-]*[ \t\r]*\n|json\b)", "", inner).strip()


def replaced(value: Any, old: str, new: str) -> Any:
    """A copy, with `new` for each string in it that is `old`."""
    if isinstance(value, dict):
        return {name: replaced(each, old, new) for name, each in value.items()}
    if isinstance(value, list):
        return [replaced(each, old, new) for each in value]
    return new if value == old else value


def objects_in(events: bytes) -> list[Json]:
    """The data of events that Seawall itself has framed."""
    data = (event.partition(b"data: ")[2] for event in events.split(b"\n\n"))
    return [decode(each.replace(b"\ndata: ", b"\n")) for each in data if each.startswith(b"{")]


class _Typed(msgspec.Struct, gc=False):
    type: Any = None


_typed = msgspec.json.Decoder(_Typed).decode


def type_of(data: bytes) -> str:
    """An event's `type`, made safe to use as its name."""
    try:
        kind = _typed(data).type
    except UNREADABLE:
        kind = decode(data).get("type")
    return quote(str(kind), errors="replace")
