"""Reading Responses, as OpenAI and the servers that imitate it write them."""

import json
import re
from typing import Any

import msgspec
from msgspec import Struct

from ..arguments import Call
from ..codec import Json, decode, encode
from ..conversation import Delta, ToolCallDelta
from ..turn import Turn
from ..usage import read_usage


class _Details(Struct, gc=False):
    reason: str | None = None


class _Event(Struct, gc=False):
    """A stream's event, or a whole response."""

    type: str | None = None
    delta: Any = None
    output_index: int | None = None
    item_id: str | None = None
    item: Json | None = None
    response: "_Event | None" = None
    status: Any = None
    output: list[Json] | None = None
    incomplete_details: _Details | None = None
    max_output_tokens: int | msgspec.UnsetType | None = msgspec.UNSET
    usage: Any = None
    service_tier: Any = None
    error: Any = None
    id: Any = None
    sequence_number: Any = None


_NO_DETAILS = _Details()
_REASONING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ARGUMENTS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_ENDS = ("response.completed", "response.incomplete", "response.failed")
_CALLS = ("function_call", "custom_tool_call")
# These items are the provider's own steps towards the answer, which only it needs to see again.
_STEPS = (
    *("reasoning", "compaction", "additional_tools", "configuration_update", "current_time"),
    *("code_interpreter", "program", "clock", "video_", "mcp_call", "mcp_list_tools"),
)
_PARTS = (None, "output_text", "text", "refusal")
_LIMIT = b'"max_output_tokens":'
_PLAIN_ID = re.compile(r"[\w-]{1,512}", re.ASCII).fullmatch
_DIGITS = re.compile(rb"\d{1,18}")


class ResponsesTurn(Turn):
    decoder = msgspec.json.Decoder(_Event, strict=False)

    _output: list[Json] = []
    # An item is known by its index, or by its id where the server gives none.
    _streamed: set[Any] = set()
    _calls: dict[Any, Call] = {}
    _refused: bool = False
    _id: Any = None
    _number: Any = None  # of the latest event
    _has_more: bool = False  # than one run of text
    _was_created: bool = False
    _has_scaffolding: bool = False  # the stream has the events and indexes that the SDKs insist on
    _length: int = 0  # of the text in the items that are done

    def take_whole(self, body: bytes) -> None:
        response: _Event = self.parse(body)
        if response.status in ("queued", "in_progress") and not response.error:
            self.add(Delta(), other_output=True)  # in the background: its id is the answer
            self.stop(response.status)
        else:
            self._finish(response, response.status, body)

    def take_cost(self, failed: _Event) -> int:
        response = failed.response or failed
        self._count(response)
        return len(encode(response.output)) if response.output else 0

    def take_event(self, data: bytes) -> None:
        if data.startswith(b"[DONE]"):  # some gateways add chat's end marker
            return
        event: _Event = self.parse(data)
        kind, self._number = event.type or "", event.sequence_number or self._number
        if kind.endswith(".delta") and isinstance(event.delta, str):
            return self._extend(kind, event, data)
        if event.error or kind == "error":
            raise self.reported(data)
        is_other = event.item is not None and event.item.get("type") != "message"
        self._has_more |= is_other or (bool(self.text) and kind.endswith(".added"))
        if kind in _ENDS and event.response:
            self._finish(event.response, kind.removeprefix("response."), data)
            self.ended = True
        elif kind == "response.output_item.done" and event.item:
            return self._done(event.output_index, event.item, data)
        elif kind == "response.output_item.added" and event.item:
            if not self.outputs:
                self._has_scaffolding = self._was_created and event.output_index is not None
            if event.item.get("type") in _CALLS:
                return self._emit("", "", (self._start(event.output_index, event.item),), data)
        elif kind == "response.reasoning_summary_part.added" and self.reasoning:
            return self._emit("", "\n\n", (), data)
        elif kind == "response.created":
            self._was_created, self._id = True, event.response and event.response.id
        self._emit("", "", (), data, "_call" in kind)  # a hosted tool is at work

    def _emit(
        self,
        text: str,
        reasoning: str,
        calls: tuple[ToolCallDelta, ...],
        data: bytes,
        other_output: bool = False,
    ) -> None:
        is_bare = not self._has_scaffolding and self.every_event
        if is_bare and (self.outputs or text or reasoning or calls or other_output):
            # llama.cpp's events, for one, would break the caller's SDK. They are written anew.
            data = b""
            if not self.outputs:
                self.deltas.clear()
        self.add(Delta(text, reasoning, calls, data), other_output)

    def _extend(self, kind: str, event: _Event, data: bytes) -> None:
        piece, key = event.delta, _key(event.output_index, event.item_id)
        if piece:
            self._streamed.add(key)
        if kind == "response.output_text.delta":
            self._emit(piece, "", (), data)
        elif kind in _REASONING:
            self._emit("", piece, (), data)
        elif kind in _ARGUMENTS and self.calls and piece:
            call = self._calls.get(key) or self.calls[-1]
            if (new := call.extend(piece)) != piece:
                data = json.dumps(decode(data) | {"delta": new}).encode()
            self._emit("", "", (ToolCallDelta(call.index, "", "", new),), data)
        elif kind == "response.refusal.delta":
            self._refused = True
            self._emit(piece, "", (), data)
        else:
            self._emit("", "", (), data, bool(piece))

    def _start(self, index: int | None, item: Json) -> ToolCallDelta:
        delta = self.start_call(str(item.get("call_id") or ""), str(item.get("name") or ""), "")
        call = self._calls[_key(index, item.get("id"))] = self.calls[-1]
        call.is_custom = item["type"] == "custom_tool_call"
        return delta

    def _done(self, index: int | None, item: Json, data: bytes) -> None:
        """Take whatever of a finished item has not come in pieces."""
        self._output.append(item)
        kind, text, reasoning = item.get("type"), "", ""
        calls: tuple[ToolCallDelta, ...] = ()
        if kind == "message":
            self._take_parts(item.get("content"))
        elif kind == "image_generation_call":
            if image := item.get("result"):
                self.images += (f"data:image/{item.get('output_format') or 'png'};base64,{image}",)
        elif kind != "reasoning" and kind not in _CALLS:
            self.has_extras = True  # whether it is a step may depend on the items after it
        if kind in _CALLS:
            calls = self._rest_of_call(index, item)
        elif self._streamed and self._streamed & {index, str(item.get("id")), ""}:
            pass
        elif kind == "message":
            text, refusal = _joined(item.get("content")), _joined(item.get("content"), "refusal")
            text, self._refused = text + refusal, self._refused or bool(refusal)
        elif kind == "reasoning":
            parts = item.get("content") or item.get("summary")
            reasoning = _joined(parts, between="\n\n")
        self._emit(text, reasoning, calls, data, kind != "message")

    def _take_parts(self, parts: Any) -> None:
        for part in parts if isinstance(parts, list) else ():
            if isinstance(part, dict):
                start = self._length
                self._length += len(str(part.get("text") or part.get("refusal") or ""))
                if annotations := part.get("annotations"):
                    self.cite(annotations, start, self._length)
                if start == self._length and part.get("type") not in _PARTS:
                    self.leave_unread(part["type"])

    def read_extras(self, text: str) -> None:
        answered = {str(e.get("call_id")) for e in self._output if _is_result(e)} - {"None"}
        for item in self._output:
            kind = str(item.get("type"))
            if kind in ("message", "image_generation_call", *_CALLS) or kind.startswith(_STEPS):
                continue
            is_search = "search" in kind and item.get("execution") != "client"
            if not (is_search or str(item.get("call_id")) in answered):
                self.leave_unread(kind)

    def _rest_of_call(self, index: int | None, item: Json) -> tuple[ToolCallDelta, ...]:
        given = item.get("arguments") or item.get("input") or ""
        whole = given if isinstance(given, str) else encode(given).decode()
        call = self._calls.get(_key(index, item.get("id"))) or next(
            (call for call in self._calls.values() if call.id == item.get("call_id")), None
        )
        if call is None:
            first = self._start(index, item)
            self.calls[-1].arguments = [whole]
            return (ToolCallDelta(first.index, first.id, first.name, whole),)
        streamed = "".join(call.arguments)
        call.arguments = [whole or streamed]
        rest = whole.removeprefix(streamed) if whole.startswith(streamed) else ""
        return (ToolCallDelta(call.index, "", "", rest),) if rest else ()

    def _finish(self, response: _Event, status: Any, data: bytes) -> None:
        self._count(response)
        if response.error:  # only the error is passed on, or the model's words might be classified
            raise self.reported(data, words=json.dumps({"error": response.error}).encode())
        if status in ("failed", "cancelled"):
            raise self.failure(f"the provider gave up on the answer: its status is {status!r}")
        if response.output is None and not (status and self.outputs):
            raise self.reported(data)
        if not self._output:
            for index, item in enumerate(response.output or ()):
                self._done(index, item, b"")
        reason = (response.incomplete_details or _NO_DETAILS).reason
        if self._refused or reason == "content_filter":
            self.stop("content_filter")
        elif reason or "incomplete" in (status, response.status) or self._is_at_limit(response):
            self.stop("length")
        else:
            self.stop(str(status or "completed"))
        self.finished = True

    def _is_at_limit(self, response: _Event) -> bool:
        """llama.cpp calls an answer complete even when the limit has cut it short."""
        if response.max_output_tokens is not msgspec.UNSET:  # a server that tells the truth has it
            return False
        place = self.sent.rfind(_LIMIT)
        limit = _DIGITS.match(self.sent, place + len(_LIMIT)) if place >= 0 else None
        return bool(limit and self.usage.output_tokens == int(limit[0]))

    def _count(self, response: _Event) -> None:
        if type(response.usage) is dict:
            items = [
                each
                for each in self._output or response.output or ()
                if each.get("type") != "message"
            ]
            self.usage = read_usage(response.usage, response.service_tier, items)

    def resumes_at(self) -> tuple[str, dict[str, str]] | None:
        if self.finished or not (isinstance(self._id, str) and _PLAIN_ID(self._id)):
            return None
        if self.outputs and not self._number:  # it would send those again
            return None
        return self._id, {"stream": "true", "starting_after": str(self._number or 0)}

    def has_only_text(self) -> bool:
        is_one_run = len(self._streamed) == 1 and not (self._has_more or self.reasoning)
        return super().has_only_text() and is_one_run and not self._refused

    def state(self) -> Json:
        output = self._output
        if all(
            item.get("type") in ("message", *_CALLS) and not item.get("phase") for item in output
        ):
            return {}
        # Nothing was stored, so a bare id would not be found, nor would the items that follow it.
        kept = [item for item in output if item.get("type") != "reasoning" or _has_thoughts(item)]
        if len(kept) < len(output) or output[-1].get("type") == "reasoning":
            kept = [{k: v for k, v in item.items() if k != "id"} for item in kept]
        return {"output": kept}


def _key(index: int | None, id: Any) -> int | str:
    return str(id or "") if index is None else index


def _is_result(item: Json) -> bool:
    """Of a call that the provider ran itself, and so not one that waits for the caller."""
    return str(item.get("type")).endswith("_output")


def _has_thoughts(item: Json) -> bool:
    return bool(item.get("encrypted_content") or item.get("content"))


def _joined(parts: Any, field: str = "text", between: str = "") -> str:
    if not isinstance(parts, list):
        return parts if isinstance(parts, str) and field == "text" else ""
    texts = [part.get(field) for part in parts if isinstance(part, dict)]
    return between.join([text for text in texts if isinstance(text, str)])
