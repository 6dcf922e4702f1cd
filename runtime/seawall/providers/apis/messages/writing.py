"""Writing an answer for a caller who speaks Anthropic's messages API."""

import uuid
from typing import Any, Self

from seawall_machines.failures.errors import ModelError
from seawall_machines.records import Usage

from ...http.sse import event
from ..codec import Json, encode, type_of
from ..conversation import STATE, Citation, Delta, Reply, Untranslatable, own_usage, unwritable
from ..state import seal
from .from_common import STATE_ORIGIN, safe_id, tool_input

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_NO_INDEX = seal({})

PING = event(b'{"type":"ping"}', "ping")


def relay(delta: Delta, request: Json) -> bytes:
    return event(delta.data, type_of(delta.data))


class MessagesWriter:
    """Reasoning is left out: it has no signature, so Anthropic would refuse it on the next turn."""

    def __init__(self, model: str, request: Json) -> None:
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        opening: Json = {"content": [], "stop_reason": None, "usage": _usage(Usage())}
        self._unsent = _event("message_start", message=self._head | opening)
        self._has_text = False

    @classmethod
    def taking_over(cls, model: str, request: Json, first: bytes, latest: bytes) -> Self:
        writer = cls(model, request)
        writer._unsent, writer._has_text = b"", True
        return writer

    def whole(self, reply: Reply) -> bytes:
        _check(reply)
        cited = {"citations": [*map(_citation, reply.citations)]} if reply.citations else {}
        text = [{"type": "text", "text": reply.text, **cited}] if reply.text else []
        fields = {
            "content": text + _state(reply) + _tool_uses(reply),
            "usage": _usage(own_usage(reply)),
        }
        return encode(self._head | fields | _stop(reply))

    def delta(self, delta: Delta) -> bytes:
        if not delta.text:
            return b""
        events, self._unsent = self._unsent, b""
        if not self._has_text:
            self._has_text = True
            block = {"type": "text", "text": ""}
            events += _event("content_block_start", index=0, content_block=block)
        change = {"type": "text_delta", "text": delta.text}
        return events + _event("content_block_delta", index=0, delta=change)

    def end(self, reply: Reply) -> bytes:
        _check(reply)
        events = []
        for citation in reply.citations if self._has_text else ():
            cited = {"type": "citations_delta", "citation": _citation(citation)}
            events.append(_event("content_block_delta", index=0, delta=cited))
        events.append(_event("content_block_stop", index=0) if self._has_text else self._unsent)
        index = first_call = int(self._has_text)
        for block in _state(reply):
            events.append(_event("content_block_start", index=index, content_block=block))
            events.append(_event("content_block_stop", index=index))
            first_call += 1
        # Tool calls go out whole, as their pieces may interleave and blocks may not.
        for index, block in enumerate(_tool_uses(reply), first_call):
            change = {"type": "input_json_delta", "partial_json": encode(block["input"]).decode()}
            events += [
                _event("content_block_start", index=index, content_block=block | {"input": {}}),
                _event("content_block_delta", index=index, delta=change),
                _event("content_block_stop", index=index),
            ]
        events.append(_event("message_delta", delta=_stop(reply), usage=_usage(own_usage(reply))))
        return b"".join(events) + _event("message_stop")


def _event(kind: str, **fields: Any) -> bytes:
    return event(encode({"type": kind, **fields}), kind)


def _check(reply: Reply) -> None:
    if reply.unread or reply.images:
        raise unwritable(*reply.unread or ["image"])


def _citation(citation: Citation) -> Json:
    """Anthropic would refuse an index that it did not issue, so this one is marked for removal."""
    return {
        "type": "web_search_result_location",
        "url": citation.url,
        "title": citation.title or None,
        "cited_text": citation.quote,
        "encrypted_index": _NO_INDEX,
    }


def _stop(reply: Reply) -> Json:
    return {"stop_reason": _STOP_REASONS[reply.finish_reason], "stop_sequence": None}


def _state(reply: Reply) -> list[Json]:
    """Another API's private state, in the one block that callers send back unread."""
    state = reply.message.get(STATE)
    if not state or state["origin"] == STATE_ORIGIN:
        return []
    if ids := {safe: c.id for c in reply.tool_calls if (safe := safe_id(c.id)) != c.id}:
        state = state | {"ids": ids}  # the rest of it knows the calls by these
    return [{"type": "redacted_thinking", "data": seal(state)}]


def _tool_uses(reply: Reply) -> list[Json]:
    blocks = []
    for call in reply.tool_calls:
        try:
            given = tool_input(call.name, call.arguments or None)
        except Untranslatable as error:
            if reply.finish_reason == "length":  # the stop reason says that something is missing
                continue
            raise ModelError(error.message) from None
        blocks.append(
            {"type": "tool_use", "id": safe_id(call.id), "name": call.name, "input": given}
        )
    return blocks


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }
