"""Asking a provider to cache a prompt, with `cache_control` on a request in the common form."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from msgspec import Raw

from seawall_machines.ticket import Marks

from .codec import Json
from .conversation import ChatRequest
from .prefixes import pieces_of, plain_texts

_NAME = "cache_control"
_NESTS = ("tools", "system", "messages", "input", "content", "output", "tool_calls")


class MarkedRequest(ChatRequest, frozen=True, kw_only=True):
    """One attempt's request, with the marks to add once it is in the common form."""

    marks: Marks


def has_marks(value: Any) -> bool:
    """Of a request's body, in any API."""
    if isinstance(value, Raw):
        return f'"{_NAME}"'.encode() in bytes(value)  # within a text, its quotes would be escaped
    if isinstance(value, (list, tuple)):
        messages = zip(value, plain_texts([*value]), strict=True)
        return any(has_marks(each) for each, text in messages if not text)
    if not isinstance(value, Mapping):
        return False
    return _NAME in value or any(has_marks(value[name]) for name in _NESTS if name in value)


def add_marks(body: Json, marks: Marks) -> None:
    """Nothing that the body holds is changed, as the caller or another attempt may share it."""
    if 0 in marks.ends and (tools := body.get("tools")):
        body["tools"] = [*tools[:-1], _marked(tools[-1])]
    places, messages = sorted(marks.breaks | marks.ends), [*body["messages"]]
    texts = zip(messages, plain_texts(messages), strict=True)
    offsets = [0, *accumulate([len(text) or _length(each) for each, text in texts])]
    # Of several messages that end at one place, as empty results of tools do, this finds the last.
    numbers = {place: bisect_right(offsets, place) - 1 for place in places if place}
    for number in {n for place, n in numbers.items() if offsets[n] < place < offsets[-1]}:
        start, end = offsets[number : number + 2]
        inside = [place for place in places if start < place < end]
        messages[number] = _with_marks(messages[number], start, inside, marks.ends - {end})
    for place, number in numbers.items():
        if place == offsets[number] and place in marks.ends:
            messages[number - 1] = _marked_at_end(messages[number - 1])
    body["messages"] = messages


def _marked_at_end(message: Json) -> Json:
    """On its last part if it can be, as some servers of chat completions look nowhere else."""
    parts = _parts(message)
    if message.get("tool_calls") or not parts or not parts[-1].get("text", ".").strip():
        return _marked(message)
    return message | {"content": [*parts[:-1], _marked(parts[-1])]}


def _parts(message: Json) -> list[Json]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_marks(message: Json, offset: int, places: list[int], ends: frozenset[int]) -> Json:
    parts = []
    for part in _parts(message):
        start, offset = offset, offset + _length(part)
        # A tool's result is cached only whole, and a model's own words may be signed.
        if part.get("type") == "text" and message["role"] not in ("tool", "assistant"):
            for place in (each for each in places if start < each < offset):
                head, rest = part["text"][: place - start], part["text"][place - start :]
                if head.endswith("\n") and not (head.isspace() or rest.isspace()):
                    first, part, start = part | {"text": head}, part | {"text": rest}, place
                    parts.append(_marked(first) if place in ends else first)
        parts.append(_marked(part) if start < offset and offset in ends else part)
    is_changed = len(parts) > 1 or has_marks(parts)
    return message | {"content": parts} if is_changed else message


def _marked(holder: Json) -> Json:
    return holder | {_NAME: {"type": "ephemeral"}}


def _length(value: Any) -> int:
    return sum(1 if isinstance(piece, bytes) else len(piece) for piece in pieces_of(value))
