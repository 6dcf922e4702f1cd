"""Writing an answer for a caller who speaks chat completions."""

import time
import uuid
from typing import Any, Self

from ...http.sse import event
from ..citations import as_annotation
from ..codec import Json, decode, encode, objects_in
from ..conversation import STATE, Delta, Reply, ToolCallDelta, own_usage, unwritable

DONE = event(b"[DONE]")
_FUNCTION, _CUSTOM = ("function", "arguments"), ("custom", "input")


def relay(delta: Delta, request: Json) -> bytes:
    # The runtime always asks for usage. A caller who did not expects a choice in each chunk.
    if not delta.text and b'"usage"' in delta.data and not _wants_usage(request):
        chunk = decode(delta.data)
        if chunk.get("usage") and not chunk.get("choices"):
            return b""
    return event(delta.data)


def _wants_usage(request: Json) -> bool:
    options = request.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))


class ChatWriter:
    def __init__(self, model: str, request: Json) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._with_usage = _wants_usage(request)
        self._tools = request.get("tools") or ()
        self._wants_old_call = bool(request.get("functions")) and not self._tools
        self._custom_calls: set[int] = set()
        self._role = {"role": "assistant"}  # only the first chunk names the role

    @classmethod
    def taking_over(cls, model: str, request: Json, first: bytes, latest: bytes) -> Self:
        writer = cls(model, request)
        for chunk in objects_in(first):
            writer._head |= {name: chunk[name] for name in writer._head if chunk.get(name)}
        writer._role = {}
        return writer

    def whole(self, reply: Reply) -> bytes:
        reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        message = {**reply.message, **reasoning, **_extras(reply)}
        if self._wants_old_call and reply.tool_calls:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason(reply)}
        fields = {"choices": [choice], "usage": _usage(reply)}
        return encode({**self._head, "object": "chat.completion", **fields})

    def delta(self, delta: Delta) -> bytes:
        change: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        if self._wants_old_call:
            for call in (each for each in delta.tool_calls if each.index == 0):
                change["function_call"] = {"name": call.name or None, "arguments": call.arguments}
        elif delta.tool_calls:
            change["tool_calls"] = [self._call(call) for call in delta.tool_calls]
        return self._change(change, None) if change else b""

    def end(self, reply: Reply) -> bytes:
        state = {STATE: reply.message[STATE]} if STATE in reply.message else {}
        usage = self._chunk(choices=[], usage=_usage(reply)) if self._with_usage else b""
        return self._change(state | _extras(reply), self._finish_reason(reply)) + usage + DONE

    def _finish_reason(self, reply: Reply) -> str:
        is_old_call = self._wants_old_call and reply.finish_reason == "tool_calls"
        return "function_call" if is_old_call else reply.finish_reason

    def _change(self, change: Json, finish_reason: str | None) -> bytes:
        change, self._role = self._role | change, {}
        return self._chunk(choices=[{"index": 0, "delta": change, "finish_reason": finish_reason}])

    def _chunk(self, **fields: Any) -> bytes:
        return event(encode({**self._head, "object": "chat.completion.chunk", **fields}))

    def _call(self, call: ToolCallDelta) -> Json:
        if call.name and any((t.get("custom") or {}).get("name") == call.name for t in self._tools):
            self._custom_calls.add(call.index)
        kind, field = _CUSTOM if call.index in self._custom_calls else _FUNCTION
        opening = {"id": call.id, "type": kind} if call.id else {}
        name = call.name if call.id else call.name or None
        return {"index": call.index, **opening, kind: {"name": name, field: call.arguments}}


def _extras(reply: Reply) -> Json:
    """What a message holds besides words and calls. A stream has these at its end."""
    if reply.unread:
        raise unwritable(*reply.unread)
    extras: Json = {}
    if reply.citations:
        cited = map(as_annotation, reply.citations)
        extras["annotations"] = [{"type": "url_citation", "url_citation": each} for each in cited]
    if reply.images:  # OpenAI's own chat makes none, so this is OpenRouter's field
        extras["images"] = [{"type": "image_url", "image_url": {"url": u}} for u in reply.images]
    return extras


def _usage(reply: Reply) -> Json:
    usage = own_usage(reply)
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
