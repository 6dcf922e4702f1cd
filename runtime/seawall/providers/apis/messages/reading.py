"""Reading Anthropic's messages."""

import json
from math import inf
from typing import Any

import msgspec
from msgspec import Struct

from ..arguments import Call
from ..codec import UNREADABLE, Json, decode, encode
from ..conversation import Delta, ToolCallDelta
from ..turn import Turn
from ..usage import read_usage

_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_READ = ("text", "thinking", "tool_use")
# These blocks are the provider's own steps towards the answer, which only it needs to see again.
_STEPS = ("_thinking", "_tool_use", "_tool_result", "_tool_listing", "compaction", "fallback")
_REPLACING = ("signature_delta", "compaction_delta")  # each has the whole value, and not a piece


_any_event = msgspec.json.Decoder(Json)


class _Change(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(Struct, gc=False):
    """A stream's event, or a whole message."""

    type: str | None = None
    index: int = 0
    delta: _Change | None = None
    content_block: dict[str, Any] | None = None
    message: "_Event | None" = None
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
    incomplete: Any = None  # a block that has stopped is to be left out
    usage: Any = None
    error: Any = None


class _Block(Struct):
    opening: dict[str, Any]
    pieces: list[str]  # the streamed parts of its text, thinking or input
    field: str = ""  # which of those they are
    call: Call | None = None


class MessagesTurn(Turn):
    decoder = msgspec.json.Decoder(_Event, strict=False)

    _blocks: dict[int, _Block] = {}
    _stated: Json = {}
    _has_broken_call: bool = False

    def take_whole(self, body: bytes) -> None:
        message: _Event = self.parse(body)
        self._count(message.usage)
        if message.error or message.content is None:
            raise self.reported(body)
        for index, block in enumerate(message.content):
            self._open(index, block, b"")
        self._stop(message.stop_reason)

    def take_cost(self, failed: _Event) -> int:
        self._count(failed.usage)
        return len(encode(failed.content)) if failed.content else 0

    def take_event(self, data: bytes) -> None:
        if data.startswith(b"[DONE]"):  # some gateways add OpenAI's end marker
            self.ended = True
            return
        event: _Event = self.parse(data)
        kind = event.type
        if kind == "content_block_delta" and event.delta:
            return self._extend(event.index, event.delta, data)
        if kind == "content_block_start" and event.content_block:
            return self._open(event.index, event.content_block, data)
        self._count(event.message.usage if event.message else event.usage)
        if kind == "message_start":
            self.counted_outputs = 0
        if event.error or kind == "error":
            raise self.reported(data)
        calls: tuple[ToolCallDelta, ...] = ()
        if kind == "content_block_stop" and (block := self._blocks.get(event.index)):
            if event.incomplete and block.opening.get("type") != "text":
                self._has_broken_call |= bool(self._blocks.pop(event.index).call)
            elif block.call and not any(block.call.arguments):  # a tool that takes no arguments
                block.call.arguments.append("{}")
                calls = (ToolCallDelta(block.call.index, arguments="{}"),)
        elif kind == "message_delta" and event.delta:
            self._stop(event.delta.stop_reason)
        self.ended = kind == "message_stop"
        self.add(Delta("", "", calls, data))

    def _open(self, index: int, opening: dict[str, Any], data: bytes) -> None:
        block = self._blocks[index] = _Block(opening, [])
        kind = opening.get("type")
        if kind == "tool_use":
            given = opening.get("input")
            arguments = encode(given).decode() if given else ""
            call = self.start_call(
                str(opening.get("id") or ""), str(opening.get("name") or ""), arguments
            )
            block.call = self.calls[-1]
            self.add(Delta("", "", (call,), data))
        else:
            if opening.get("citations"):
                self.has_extras = True
            if kind not in _READ and not str(kind).endswith(_STEPS) and not opening.get("text"):
                self.leave_unread(kind)
            text, thinking = str(opening.get("text") or ""), str(opening.get("thinking") or "")
            self.add(Delta(text, thinking, (), data), kind not in ("text", "thinking"))

    def _extend(self, index: int, change: _Change, data: bytes) -> None:
        block = self._blocks.get(index) or self._blocks.setdefault(
            index, _Block({"type": "text"}, [])
        )
        calls: tuple[ToolCallDelta, ...] = ()
        if change.partial_json == "{}" and block.call and not any(block.call.arguments):
            return  # some gateways open with this, and then send the arguments whole
        if piece := change.text or change.thinking or change.partial_json:
            if block.call:
                new = block.call.extend(piece)
                calls = (ToolCallDelta(block.call.index, "", "", new),)
                # Clients let the pieces replace an input that the block opened with.
                if new != piece and not block.opening.get("input"):
                    event = decode(data)
                    event["delta"]["partial_json"] = new
                    data = json.dumps(event).encode()
            else:
                block.field = "text" if change.text else "thinking" if change.thinking else "input"
                block.pieces.append(piece)
        else:
            self._merge(block, self.parse(data, _any_event)["delta"])
        self.add(Delta(change.text or "", change.thinking or "", calls, data), bool(piece))

    def _merge(self, block: _Block, change: Json) -> None:
        """Any other delta has fields of its block, which must be whole when it goes back."""
        kind, opening = change.pop("type", None), block.opening
        change = {name: value for name, value in change.items() if value is not None}
        if not change.keys().isdisjoint(("text", "thinking", "partial_json")):  # an empty piece
            change = {"signature": change.get("signature", "")}
        for name, value in change.items():
            before = opening.get(name)
            if name == "citation":
                if not isinstance(before := opening.get("citations"), list):
                    before = opening["citations"] = []
                before.append(value)
                self.has_extras = True
            elif type(before) is type(value) is str and kind not in _REPLACING:
                opening[name] = before + value
            elif value != "":
                opening[name] = value

    def read_extras(self, text: str) -> None:
        end = 0
        for block in map(_assembled, self._blocks.values()):
            start, end = end, end + len(str(block.get("text") or ""))
            self.cite(block.get("citations"), start, end)

    def _stop(self, reason: str | None) -> None:
        if reason:
            self.stop(reason)
            if self._has_broken_call and self.finish_reason != "content_filter":
                self.stop("length")
            self.finished = True

    def _count(self, usage: Any) -> None:
        """Counts are cumulative, and an event may leave out those that have not changed."""
        if type(usage) is dict:
            if self.outputs and usage.get("output_tokens"):
                self.counted_outputs = inf
            if self._stated:  # some gateways write a zero for a count that they leave out
                has_prompt = any(map(usage.get, _PROMPT))
                news = {k: v for k, v in usage.items() if v or (has_prompt and v is not None)}
                usage = self._stated | news
            self._stated, self.usage = usage, read_usage(usage)

    def has_only_text(self) -> bool:
        blocks = [(index, block.opening.get("type")) for index, block in self._blocks.items()]
        return super().has_only_text() and blocks == [(0, "text")]

    def state(self) -> dict[str, Any]:
        # Other servers send thinking with no signature, which Anthropic would refuse next turn.
        kept = [
            block
            for block in self._blocks.values()
            if block.opening.get("type") != "thinking" or block.opening.get("signature")
        ]
        if all(block.opening.get("type") in ("text", "tool_use") for block in kept):
            return {}
        return {"content": [_assembled(block) for block in kept]}


def _assembled(block: _Block) -> dict[str, Any]:
    whole = dict(block.opening)
    streamed = "".join(block.call.arguments if block.call else block.pieces)
    kind = whole.get("type")
    if (field := block.field or kind) in ("text", "thinking"):
        whole[field] = f"{whole.get(field) or ''}{streamed}"
    elif streamed:
        try:
            whole["input"] = decode(streamed.encode())
        except UNREADABLE:  # cut short by the output limit
            whole["input"] = {}
    return whole
