"""Reading chat completions, as OpenAI and the servers that imitate it write them."""

import json
import re
from math import inf
from types import GenericAlias
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from ..arguments import Call
from ..citations import numbered
from ..codec import UNREADABLE, Json, decode, encode
from ..conversation import Delta, ToolCallDelta
from ..turn import Turn
from ..usage import read_usage
from . import details
from .tags import ThinkTags

_ABSENT = msgspec.Raw()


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
    type: Any = None
    image_url: Any = None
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
    annotations: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    usage: Any = None  # where Kimi's streams have it
    error: Any = None


class _Groq(Struct, gc=False):
    usage: Any = None


class _Status(Struct, gc=False):
    status_code: int | None = None


class _Completion(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Any = None
    service_tier: Any = None
    x_groq: _Groq | None = None
    error: Any = None
    message: Any = None  # this and `detail` are errors that have no envelope
    detail: Any = None
    base_resp: _Status | None = None  # MiniMax's, whose code is 0 where all is well
    # Perplexity repeats these in every chunk, so only the last are decoded.
    citations: msgspec.Raw = _ABSENT
    search_results: msgspec.Raw = _ABSENT


def _only(shape: type[Struct], *allowed: Any) -> Any:
    """The same shape, in which every field but these must be absent or null."""
    fields = {name: (name, None, None) for name in shape.__struct_fields__}
    fields |= {each[0]: each for each in allowed}
    return msgspec.defstruct(shape.__name__, fields.values(), kw_only=True, gc=False)


# An event that has more of the first choice's text, and nothing else that is read here.
_TEXT = _only(_Message, ("content", Annotated[str, msgspec.Meta(min_length=1)]))
_ONE_CHOICE = GenericAlias(tuple, _only(_Choice, ("index", Literal[0], 0), ("delta", _TEXT)))
_more_text = msgspec.json.Decoder(
    _only(_Completion, ("choices", _ONE_CHOICE), ("service_tier", Any, None))
).decode

_EMPTY = _Message()
_NO_LIST = len("null")
_EMPTY_ARGUMENTS = re.compile(rb'("arguments"\s*:\s*)(?:"\{\}"|\{\s*\})')


class ChatTurn(Turn):
    decoder = msgspec.json.Decoder(_Completion, strict=False)

    _unfinished: set[int] = set()
    _calls_by_index: dict[int | None, Call] = {}
    _signatures: dict[str, Any] = {}
    _fields: dict[str, Any] = {}
    _tags: ThinkTags | None = None
    _held: Delta | None = None  # a call's opening "{}", which its real arguments may yet replace
    _listing: _Completion | None = None  # the latest to list the answer's sources
    _annotations: list[Any] | None = None
    _details: list[Json] | None = None
    _is_in_text: bool = False
    _refused: bool = False
    _is_whole: bool = False
    _has_ids: bool = False
    _was_repeated: bool = False

    def take_event(self, data: bytes) -> None:
        if self._is_in_text:
            try:
                text = _more_text(data).choices[0].delta.content
            except UNREADABLE:
                self._is_in_text = False  # for good, so that only this event is decoded twice
            else:
                return self.add(Delta(text, "", (), data))
        if data.startswith(b"[DONE]"):
            self._release()
            self.ended = True
            return
        had_text = bool(self.text)
        self._take(self.parse(data), data, whole=False)
        if self.text and not had_text:  # from here on, text alone changes nothing but the text
            self._is_in_text = 0 in self._unfinished and not self._tags

    def take_whole(self, body: bytes) -> None:
        self._is_whole = True
        self._take(self.parse(body), body, whole=True)

    def take_cost(self, failed: _Completion) -> int:
        self._count(failed.usage, failed)
        said = (each.delta or each.message or _EMPTY for each in failed.choices or ())
        parts = (m.content or m.tool_calls or m.reasoning_content or m.reasoning for m in said)
        return sum(len(encode(part)) for part in parts if part)

    def _count(self, stated: Any, completion: _Completion) -> None:
        if stated and type(stated) is dict:
            self.usage = read_usage(stated, completion.service_tier)

    def _take(self, completion: _Completion, data: bytes, whole: bool) -> None:
        if stated := completion.usage or (completion.x_groq and completion.x_groq.usage):
            self._count(stated, completion)
        choices = completion.choices or ()
        if not choices and _is_error(completion):
            raise self.reported(data)
        if len(completion.citations) > _NO_LIST or len(completion.search_results) > _NO_LIST:
            self._listing, self.has_extras = completion, True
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
        if stated:
            self.counted_outputs = inf if whole or self.finished else self.outputs
        if whole and first is _EMPTY:
            self.check()  # this raises a more exact error if the finish reason gives one
            raise self.failure("the reply's choice holds no message")
        if first.audio or first.images or first.annotations:
            self._take_extras(first)
            other_output = other_output or bool(first.audio or first.images)
        self.add(self._delta(first, b"" if whole else data, whole), other_output)

    def _take_extras(self, message: _Message) -> None:
        audio = message.audio
        if any(audio.values()) if isinstance(audio, dict) else audio:  # Snowflake's is blank
            self.leave_unread("audio")
        for image in message.images if isinstance(message.images, list) else ():
            self._take_image(image.get("image_url") if isinstance(image, dict) else image)
        if isinstance(message.annotations, list):
            self._annotations, self.has_extras = self._annotations or [], True
            self._annotations += message.annotations

    def _take_image(self, given: Any) -> None:
        url = given.get("url") if isinstance(given, dict) else given
        if isinstance(url, str):
            self.images += (url,)
        else:
            self.leave_unread("images")

    def read_extras(self, text: str) -> None:
        if listing := self._listing:
            lists = (decode(bytes(e) or b"[]") for e in (listing.citations, listing.search_results))
            self.citations = tuple(numbered(next(lists), next(lists), text))
        # OpenRouter's "file" is its parse of a file in the prompt, and no source.
        given = [e for e in self._annotations or () if isinstance(e, dict) and "file" not in e]
        listed = self.citations
        self.cite(given, 0, len(text))
        urls = {each.url for each in listed}
        marked = (e for e in self.citations[len(listed) :] if e.end or e.url not in urls)
        self.citations = (*listed, *marked)

    def _delta(self, message: _Message, data: bytes, whole: bool) -> Delta:
        text = message.content or ""
        reasoning = message.reasoning_content or message.reasoning
        if not isinstance(reasoning, str):
            reasoning = ""
        if isinstance(text, list):
            for part in text:
                if part.image_url:
                    self._take_image(part.image_url)
                elif part.text is None and part.type not in (None, "text", "thinking"):
                    self.leave_unread(part.type)
            reasoning += "".join(_joined(part.thinking) for part in text)
            text = _joined(text)
        if self.source.thinks_in_tags:
            self._tags = self._tags or ThinkTags()
            text, thought = self._tags.split(text, whole or self.finished)
            reasoning = reasoning or thought  # some servers send it in both places
        if message.refusal:
            self._refused = True
            text += message.refusal
        if self._refused and self.finish_reason:
            self.finish_reason = "content_filter"
        if message.reasoning_content:
            self._fields["reasoning_content"] = ""  # `state` fills it in
        if message.reasoning_details:
            self._details = self._details or []
            self._details += message.reasoning_details
        if not (message.tool_calls or message.function_call):
            if self._held and self.finished:
                self._release()
            return Delta(text, reasoning, (), data)
        pieces = message.tool_calls or _legacy_call(message.function_call)
        calls = tuple(self._call(each, whole) for each in pieces if each.function or each.custom)
        if self._was_repeated:
            self._was_repeated, data = False, _with_calls(data, self.parse(data), calls)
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
        if whole or call is None or (name and call.name and self._is_new(piece, arguments, call)):
            delta = self.start_call(piece.id, name, arguments)
            call = self.calls[-1]
            call.is_custom, self._has_ids = not piece.function, bool(piece.id)
        else:
            new = call.extend(arguments)
            self._was_repeated |= new != arguments
            delta = ToolCallDelta(call.index, "", "" if call.name else name, new)
            call.name = call.name or name
        self._calls_by_index[piece.index] = self._calls_by_index[None] = call
        if piece.extra_content:
            self._signatures[call.id] = piece.extra_content
        return delta

    def _is_new(self, piece: _ToolCall, arguments: str, call: Call) -> bool:
        """Some servers number every call 0, and others repeat the name in every piece of one."""
        if piece.id:
            return piece.id != call.id
        if not (arguments.startswith("{") and call.is_complete()):
            return False
        # A server that gives ids would have given one to a second call that is just the same.
        is_alike = bool(piece.function and piece.function.name == call.name)
        return not (self._has_ids and is_alike and call.is_repeated_by(arguments))

    def has_only_text(self) -> bool:
        return super().has_only_text() and not (self._refused or self.state())

    def state(self) -> dict[str, Any]:
        signed: Json = {}
        if self._details and any(map(details.is_private, self._details)):
            given = self._details
            signed["reasoning_details"] = given if self._is_whole else details.joined(given)
        if not self.calls:
            return {"fields": signed} if signed else {}
        # Gemini, DeepSeek and OpenRouter refuse a tool result whose call has lost its reasoning.
        self._fields |= signed
        if self._tags and self._tags.has_thought:
            self._fields["content"] = "".join(self._tags.original)
        if not (self._fields or self._signatures):
            return {}
        if "reasoning_content" in self._fields:
            self._fields["reasoning_content"] = "".join(self.reasoning)
        return {"fields": self._fields, "signatures": self._signatures}


def _legacy_call(given: Any) -> list[_ToolCall]:
    """The answer to a request with `functions`. Some servers put a blank one in every chunk."""
    if not (isinstance(given, dict) and any(given.values())):
        return []
    return [_ToolCall(function=_Function(given.get("name"), given.get("arguments")))]


def _with_calls(data: bytes, parsed: _Completion, calls: tuple[ToolCallDelta, ...]) -> bytes:
    """The event with only what is new of each call, for a caller who is relayed."""
    chunk = decode(data)
    choices = zip(chunk["choices"], parsed.choices or (), strict=True)
    choice = next(raw for raw, each in choices if not each.index and (each.delta or each.message))
    message = choice.get("delta") or choice["message"]
    pieces = message.get("tool_calls") or [{"function": message["function_call"]}]
    pieces = [e for e in pieces if e.get("function") is not None or e.get("custom") is not None]
    for piece, call in zip(pieces, calls, strict=False):
        if (function := piece.get("function")) and not call.id:
            function["arguments"] = call.arguments
            piece.pop("id", None)  # the SDK would join these to the first piece's, too
            if not call.name:
                function.pop("name", None)
    return json.dumps(chunk).encode()


def _is_another(id: str | None, name: str, arguments: str, held: Call) -> bool:
    if id:
        return bool(name) and id != held.id
    return bool(name) and (name != held.name or arguments == "{}")


def _is_error(completion: _Completion) -> bool:
    status = completion.base_resp and completion.base_resp.status_code
    return bool(completion.error or completion.message or completion.detail or status)


def _joined(parts: str | list[_Part] | None) -> str:
    return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts or ())
