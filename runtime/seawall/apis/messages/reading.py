"""Reading Anthropic's messages."""

from typing import Any

import msgspec
from msgspec import Struct

from ..codec import UNREADABLE, Json, decode, encode
from ..conversation import Delta, ToolCallDelta
from ..turn import Call, Source, Turn
from ..usage import read_usage

_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class _Change(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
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
    usage: Json | None = None
    error: Any = None


class _Block(Struct):
    opening: dict[str, Any]
    pieces: list[str]  # the streamed parts of its text, thinking or input
    call: Call | None = None


class MessagesTurn(Turn):
    decoder = msgspec.json.Decoder(_Event, strict=False)

    def __init__(self, source: Source, headers: dict[str, str], every_event: bool = False) -> None:
        super().__init__(source, headers, every_event)
        self._blocks: dict[int, _Block] = {}
        self._stated: Json = {}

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
        if event.error or kind == "error":
            raise self.reported(data)
        calls: tuple[ToolCallDelta, ...] = ()
        if kind == "content_block_stop" and (block := self._blocks.get(event.index)):
            if block.call and not any(block.call.arguments):  # a tool that takes no arguments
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
            block.pieces.append(piece)
            if block.call:
                block.call.arguments.append(piece)
                calls = (ToolCallDelta(block.call.index, "", "", piece),)
        elif change.signature:
            block.opening["signature"] = change.signature
        self.add(Delta(change.text or "", change.thinking or "", calls, data), bool(piece))

    def _stop(self, reason: str | None) -> None:
        if reason:
            self.stop(reason)
            self.finished = True

    def _count(self, usage: Json | None) -> None:
        """Counts are cumulative, and an event may leave out those that have not changed."""
        if usage:
            if self._stated:  # some gateways write a zero for a count that they leave out
                has_prompt = any(map(usage.get, _PROMPT))
                news = {k: v for k, v in usage.items() if v or (has_prompt and v is not None)}
                usage = self._stated | news
            self._stated, self.usage = usage, read_usage(usage)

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
    whole, streamed = dict(block.opening), "".join(block.pieces)
    kind = whole.get("type")
    if kind in ("text", "thinking"):
        whole[kind] = f"{whole.get(kind) or ''}{streamed}"
    elif streamed:
        try:
            whole["input"] = decode(streamed.encode())
        except UNREADABLE:  # cut short by the output limit
            whole["input"] = {}
    return whole
