"""Reading chat completions, as OpenAI and the servers that imitate it write them."""

import json
import re
from typing import Any

import msgspec
from msgspec import Struct

from ..codec import UNREADABLE, Json, decode, encode
from ..conversation import Delta, ToolCallDelta
from ..turn import Call, Source, Turn
from ..usage import read_usage
from .tags import ThinkTags


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None
    input: Any = None  # a custom tool has this in place of `arguments`


class _ToolCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    custom: _Function | None = None
    extra_content: Any = None  # Gemini's thought signature


class _Part(Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Message(Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: Any = None
    audio: Any = None
    images: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    usage: Json | None = None  # where Kimi's streams have it
    error: Any = None


class _Groq(Struct, gc=False):
    usage: Json | None = None


class _Status(Struct, gc=False):
    status_code: int | None = None


class _Completion(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Json | None = None
    service_tier: Any = None
    x_groq: _Groq | None = None
    error: Any = None
    message: Any = None  # this and `detail` are errors that have no envelope
    detail: Any = None
    base_resp: _Status | None = None  # MiniMax's, whose code is 0 where all is well


_EMPTY = _Message()
_EMPTY_ARGUMENTS = re.compile(rb'("arguments"\s*:\s*)(?:"\{\}"|\{\s*\})')


class ChatTurn(Turn):
    decoder = msgspec.json.Decoder(_Completion, strict=False)

    _refused = False
    _tags: ThinkTags | None = None
    _held: Delta | None = None  # a call's opening "{}", which its real arguments may yet replace

    def __init__(self, source: Source, headers: dict[str, str], every_event: bool = False) -> None:
        Turn.__init__(self, source, headers, every_event)
        self._unfinished: set[int] = set()
        self._calls_by_index: dict[int | None, Call] = {}
        self._signatures: dict[str, Any] = {}
        self._fields: dict[str, Any] = {}
        if source.thinks_in_tags:
            self._tags = ThinkTags()

    def take_event(self, data: bytes) -> None:
        if data.startswith(b"[DONE]"):
            self._release()
            self.ended = True
        else:
            self._take(self.parse(data), data, whole=False)

    def take_whole(self, body: bytes) -> None:
        self._take(self.parse(body), body, whole=True)

    def take_cost(self, failed: _Completion) -> int:
        self._count(failed.usage, failed)
        said = (each.delta or each.message or _EMPTY for each in failed.choices or ())
        parts = (m.content or m.tool_calls or m.reasoning_content or m.reasoning for m in said)
        return sum(len(encode(part)) for part in parts if part)

    def _count(self, stated: Json | None, completion: _Completion) -> None:
        if stated:
            self.usage = read_usage(stated, completion.service_tier)

    def _take(self, completion: _Completion, data: bytes, whole: bool) -> None:
        if stated := completion.usage or (completion.x_groq and completion.x_groq.usage):
            self._count(stated, completion)
        choices = completion.choices or ()
        if not choices and _is_error(completion):
            raise self.reported(data)
        first, other_output = _EMPTY, False
        for choice in choices:
            if error := completion.error or choice.error:
                # Only the error is passed on, or the model's words might be classified too.
                raise self.reported(data, words=json.dumps({"error": error}).encode())
            message = (choice.message if whole else choice.delta or choice.message) or _EMPTY
            index = choice.index or 0
            if index or first is not _EMPTY:
                other_output = other_output or bool(message.content or message.tool_calls)
            else:
                first = message
            if choice.finish_reason:
                if not stated:
                    self._count(choice.usage, completion)
                self.stop(choice.finish_reason, message is first and not index)
                self._unfinished.discard(index)
                self.finished = not self._unfinished
            elif message.content or message.tool_calls:
                self._unfinished.add(index)
                self.finished = False
        if whole and first is _EMPTY:
            self.check()  # this raises a more exact error if the finish reason gives one
            raise self.failure("the reply's choice holds no message")
        other_output = other_output or bool(first.audio or first.images)
        self.add(self._delta(first, b"" if whole else data, whole), other_output)

    def _delta(self, message: _Message, data: bytes, whole: bool) -> Delta:
        text = message.content or ""
        reasoning = message.reasoning_content or message.reasoning
        if not isinstance(reasoning, str):
            reasoning = ""
        if isinstance(text, list):
            reasoning += "".join(_joined(part.thinking) for part in text)
            text = _joined(text)
        if self._tags:
            text, thought = self._tags.split(text, whole or self.finished)
            reasoning = reasoning or thought  # some servers send it in both places
        if message.refusal:
            self._refused = True
            text += message.refusal
        if self._refused and self.finish_reason:
            self.finish_reason = "content_filter"
        if message.reasoning_content:
            self._fields["reasoning_content"] = ""  # `state` fills it in
        for detail in message.reasoning_details or ():
            if detail.get("type") == "reasoning.encrypted":
                self._fields.setdefault("reasoning_details", []).append(detail)
        if not (message.tool_calls or message.function_call):
            if self._held and self.finished:
                self._release()
            return Delta(text, reasoning, (), data)
        pieces = message.tool_calls or _legacy_call(message.function_call)
        calls = tuple(self._call(each, whole) for each in pieces if each.function or each.custom)
        if self._held and self.finished:
            self._release()
        elif len(pieces) == len(calls) == 1 and not (whole or self.finished):
            call = self.calls[calls[0].index]
            if calls[0].arguments == "{}" and not (call.is_custom or any(call.arguments[:-1])):
                # Some servers open with this, and then send the arguments whole.
                data = self._hold(call, pieces[0], data)
                calls = (msgspec.structs.replace(calls[0], arguments=""),)
        return Delta(text, reasoning, calls, data)

    def _hold(self, call: Call, piece: _ToolCall, data: bytes) -> bytes:
        """Keep back the call's "{}", and give the event without it, for a caller who is relayed."""
        chunk = decode(data)
        late = {"index": piece.index or 0, "function": {"arguments": "{}"}}
        choice = {"index": 0, "delta": {"tool_calls": [late]}, "finish_reason": None}
        late_data = json.dumps({**chunk, "choices": [choice]}).encode()
        self._held = Delta("", "", (ToolCallDelta(call.index, arguments="{}"),), late_data)
        call.arguments.clear()
        return _EMPTY_ARGUMENTS.sub(rb'\1""', data, count=1)

    def _release(self) -> None:
        """Nothing came to replace the empty arguments, so they are passed on after all."""
        held, self._held = self._held, None
        if held:
            self.calls[held.tool_calls[0].index].arguments.append("{}")
            self.add(held)

    def _call(self, piece: _ToolCall, whole: bool) -> ToolCallDelta:
        function = piece.function or piece.custom or _Function()
        name = function.name or ""
        arguments = function.arguments if piece.function else function.input
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else encode(arguments).decode()
        call = self._calls_by_index.get(piece.index)
        if piece.index is None and piece.id:
            call = next((known for known in self.calls if known.id == piece.id), call)
        if self._held:
            is_same = call and call.index == self._held.tool_calls[0].index
            if not (call and is_same) or _is_another(piece.id, name, arguments, call):
                self._release()
            elif arguments.strip():
                self._held = None
        if whole or call is None or (name and call.name and _is_new(piece.id, arguments, call)):
            delta = self.start_call(piece.id, name, arguments)
            call = self.calls[-1]
            call.is_custom = not piece.function
        else:
            delta = ToolCallDelta(call.index, "", "" if call.name else name, arguments)
            call.name = call.name or name
            call.arguments.append(arguments)
        self._calls_by_index[piece.index] = self._calls_by_index[None] = call
        if piece.extra_content:
            self._signatures[call.id] = piece.extra_content
        return delta

    def state(self) -> dict[str, Any]:
        # Gemini, DeepSeek and OpenRouter refuse a tool result whose call has lost its reasoning.
        if self.calls and self._tags and self._tags.has_thought:
            self._fields["content"] = "".join(self._tags.original)
        if not (self.calls and (self._fields or self._signatures)):
            return {}
        if "reasoning_content" in self._fields:
            self._fields["reasoning_content"] = "".join(self.reasoning)
        return {"fields": self._fields, "signatures": self._signatures}


def _legacy_call(given: Any) -> list[_ToolCall]:
    """The answer to a request with `functions`. Some servers put a blank one in every chunk."""
    if not (isinstance(given, dict) and any(given.values())):
        return []
    return [_ToolCall(function=_Function(given.get("name"), given.get("arguments")))]


def _is_new(id: str | None, arguments: str, call: Call) -> bool:
    """Some servers number every call 0, and others repeat the name in every piece of one call."""
    if id:
        return id != call.id
    if not arguments.startswith("{"):
        return False
    try:
        msgspec.json.decode("".join(call.arguments))
    except UNREADABLE:
        return False
    return True


def _is_another(id: str | None, name: str, arguments: str, held: Call) -> bool:
    if id:
        return bool(name) and id != held.id
    return bool(name) and (name != held.name or arguments == "{}")


def _is_error(completion: _Completion) -> bool:
    status = completion.base_resp and completion.base_resp.status_code
    return bool(completion.error or completion.message or completion.detail or status)


def _joined(parts: str | list[_Part] | None) -> str:
    return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts or ())
