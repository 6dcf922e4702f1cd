"""Writing an answer for a caller who speaks Responses."""

import os
import re
import time
from functools import cached_property
from typing import Any, Self

from msgspec import Struct

from ...http.sse import event
from ..citations import as_annotation
from ..codec import Json, encode, objects_in, type_of
from ..conversation import STATE, Citation, Delta, Reply, own_usage, unwritable
from ..marks import NOWHERE, mark
from ..state import seal
from .tools import Declared, all_tools, custom_input, declared

KEEPALIVE = event(b'{"type":"keepalive"}', "keepalive")  # Codex does not count a comment

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# A response repeats these fields of its request. The SDKs' types require the first three.
_ECHOED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_ECHOED |= dict.fromkeys(("instructions", "max_output_tokens", "metadata", "temperature", "top_p"))
_ID = re.compile(rb'"id": ?"([\w.-]+)"')
_IMAGE = re.compile(r"data:image/(png|jpeg|webp);base64,")
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d+)')


def relay(delta: Delta, request: Json) -> bytes:
    return event(delta.data, type_of(delta.data))


def error_event(body: Json, first: bytes, latest: bytes) -> bytes:
    """Codex heeds only `response.failed`, and the SDK raises only for an `error` beside it."""
    id, numbers = _ID.search(first), _SEQUENCE_NUMBER.findall(latest)
    head = _head(id[1].decode() if id else _id("resp"), "", {})
    response = head | {"status": "failed", "output": [], **body}
    number = int(numbers[-1]) + 1 if numbers else 0
    failed = {"type": "response.failed", "sequence_number": number, "response": response, **body}
    return event(encode(failed), "response.failed")


class _Item(Struct):
    """An item of the stream's output. All stay open until the end, when their state is known."""

    index: int
    id: str


class ResponsesWriter:
    def __init__(self, model: str, request: Json) -> None:
        self._request = request
        self._head = _head(_id("resp"), model, request)
        self._events: list[bytes] = []
        self._count = 0  # of the events so far
        self._items: dict[str | int, _Item] = {}  # "reasoning", "message", or a call's index

    @classmethod
    def taking_over(cls, model: str, request: Json, first: bytes, latest: bytes) -> Self:
        writer = cls(model, request)
        for each in objects_in(first):
            if isinstance(response := each.get("response"), dict):
                writer._head |= response
            elif isinstance(item := each.get("item"), dict):
                writer._items["message"] = _Item(0, str(item.get("id")))
        writer._head["store"] = False  # its id must stay, but nobody has the whole under it
        writer._count = max(map(int, _SEQUENCE_NUMBER.findall(latest)), default=0) + 1
        return writer

    @cached_property
    def _tools(self) -> dict[str, Declared]:
        return declared(all_tools(self._request))

    def whole(self, reply: Reply) -> bytes:
        if reply.unread:
            raise unwritable(*reply.unread)
        output = [self._finished(key, _id(_prefix(key)), reply) for key in _keys(reply)]
        return encode(self._response(reply, [*output, *map(_image, reply.images)]))

    def delta(self, delta: Delta) -> bytes:
        if delta.reasoning:
            item = self._items.get("reasoning") or self._open("reasoning")
            self._part("reasoning_summary_text.delta", item, summary_index=0, delta=delta.reasoning)
        if delta.text:
            item = self._items.get("message") or self._open("message")
            self._part("output_text.delta", item, content_index=0, delta=delta.text, logprobs=())
        for piece in delta.tool_calls:
            # A call whose name is yet to come, or whose input must be unwrapped, waits for the end.
            # So do those after it, to keep their order.
            is_next = piece.index == 0 or piece.index - 1 in self._items
            if piece.id and piece.name and is_next and not self._tool(piece.name).is_custom:
                self._open(piece.index, piece.id, piece.name)
            if piece.arguments and (call := self._items.get(piece.index)):
                self._part("function_call_arguments.delta", call, delta=piece.arguments)
        return self._flush()

    def end(self, reply: Reply) -> bytes:
        if reply.unread:
            raise unwritable(*reply.unread)
        images = [*map(_image, reply.images)]
        for key in _keys(reply):
            if key in self._items:
                continue
            if isinstance(key, str):
                self._open(key, has_text=bool(reply.reasoning))
                continue
            call = reply.tool_calls[key]
            item = self._open(key, call.id, call.name)
            if self._tool(call.name).is_custom:
                self._part("custom_tool_call_input.delta", item, delta=custom_input(call.arguments))
            else:
                self._part("function_call_arguments.delta", item, delta=call.arguments)
        output = [self._close(key, item, reply) for key, item in self._items.items()]
        self._begin()
        for index, image in enumerate(images, len(output)):
            opened = image | {"status": "in_progress", "result": None}
            self._event("output_item.added", output_index=index, item=opened)
            self._event("output_item.done", output_index=index, item=image)
        response = self._response(reply, output + images)
        self._event(response["status"], response=response)
        return self._flush()

    def _begin(self) -> None:
        if not self._count:
            response = self._head | {"status": "in_progress", "output": []}
            self._event("created", response=response)
            self._event("in_progress", response=response)

    def _open(self, key: str | int, id: str = "", name: str = "", has_text: bool = True) -> _Item:
        self._begin()
        item = self._items[key] = _Item(len(self._items), _id(_prefix(key)))
        empty: Json
        if key == "reasoning":
            empty = {"type": "reasoning", "summary": []}
        elif key == "message":
            empty = {"type": "message", "role": "assistant", "content": []}
        else:
            empty = self._call(id, name, "")
        empty |= {"id": item.id, "status": "in_progress"}
        self._event("output_item.added", output_index=item.index, item=empty)
        if key == "message":
            self._part("content_part.added", item, content_index=0, part=_text(""))
        elif key == "reasoning" and has_text:
            self._part("reasoning_summary_part.added", item, summary_index=0, part=_summary(""))
        return item

    def _close(self, key: str | int, item: _Item, reply: Reply) -> Json:
        done = self._finished(key, item.id, reply)
        if key == "message":
            for index, annotation in enumerate(done["content"][0]["annotations"]):
                place = {"content_index": 0, "annotation_index": index}
                self._part("output_text.annotation.added", item, **place, annotation=annotation)
            self._part("output_text.done", item, content_index=0, text=reply.text, logprobs=())
            self._part("content_part.done", item, content_index=0, part=done["content"][0])
        elif "input" in done:
            self._part("custom_tool_call_input.done", item, input=done["input"])
        elif "arguments" in done:
            self._part("function_call_arguments.done", item, arguments=done["arguments"])
        elif reply.reasoning:
            self._part("reasoning_summary_text.done", item, summary_index=0, text=reply.reasoning)
            self._part(
                "reasoning_summary_part.done", item, summary_index=0, part=done["summary"][0]
            )
        self._event("output_item.done", output_index=item.index, item=done)
        return done

    def _finished(self, key: str | int, id: str, reply: Reply) -> Json:
        item: Json
        if key == "reasoning":
            summary = [_summary(reply.reasoning)] if reply.reasoning else []
            item = {"id": id, "type": "reasoning", "summary": summary}
            state = reply.message.get(STATE)
            return item | {"encrypted_content": seal(state)} if state else item
        if isinstance(key, str):
            text = _text(reply.text, reply.citations)
            item = {"type": "message", "role": "assistant", "content": [text]}
        else:
            call = reply.tool_calls[key]
            item = self._call(call.id, call.name, call.arguments)
        return {"id": id, **item, "status": _status(reply)}

    def _tool(self, name: str) -> Declared:
        return self._tools.get(name) or Declared(name)

    def _call(self, id: str, name: str, arguments: str) -> Json:
        tool = self._tool(name)
        item = {"call_id": id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return {"type": "custom_tool_call", **item, "input": custom_input(arguments)}
        return {"type": "function_call", **item, "arguments": arguments}

    def _response(self, reply: Reply, output: list[Json]) -> Json:
        reason = _INCOMPLETE.get(reply.finish_reason)
        return self._head | {
            "status": _status(reply),
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "usage": _usage(reply),
        }

    def _part(self, kind: str, item: _Item, **fields: Any) -> None:
        self._event(kind, item_id=item.id, output_index=item.index, **fields)

    def _event(self, kind: str, **fields: Any) -> None:
        kind = f"response.{kind}"
        self._events.append(
            event(encode({"type": kind, "sequence_number": self._count, **fields}), kind)
        )
        self._count += 1

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _keys(reply: Reply) -> list[str | int]:
    keys: list[str | int] = ["reasoning"] if reply.reasoning or STATE in reply.message else []
    if reply.text or not reply.tool_calls:
        keys.append("message")
    return [*keys, *range(len(reply.tool_calls))]


def _prefix(key: str | int) -> str:
    return "rs" if key == "reasoning" else "msg" if key == "message" else "fc"


def _id(prefix: str) -> str:
    return mark(f"{prefix}_{os.urandom(16).hex()}", NOWHERE)


def _head(id: str, model: str, request: Json) -> Json:
    head = {"id": id, "object": "response", "created_at": int(time.time()), "model": model}
    for name, default in _ECHOED.items():
        head[name] = default if request.get(name) is None else request[name]
    return head | {"store": False, "error": None}


def _status(reply: Reply) -> str:
    return "incomplete" if reply.finish_reason in _INCOMPLETE else "completed"


def _text(text: str, citations: tuple[Citation, ...] = ()) -> Json:
    annotations = [{"type": "url_citation", **as_annotation(each)} for each in citations]
    return {"type": "output_text", "text": text, "annotations": annotations, "logprobs": []}


def _image(url: str) -> Json:
    if not (head := _IMAGE.match(url)):
        raise unwritable("image_url")
    item = {"id": _id("ig"), "type": "image_generation_call", "status": "completed"}
    return item | {"output_format": head[1], "result": url[head.end() :]}


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _usage(reply: Reply) -> Json:
    usage = own_usage(reply)
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
