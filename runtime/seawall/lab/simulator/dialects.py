"""The providers' side of each dialect. It shares no code with the client that it tests."""

from http.client import responses
from itertools import count
from typing import Any

from msgspec.json import decode, encode

from seawall_machines.records import Usage

from .steps import Answer, Fail, Received, count_tokens

# Nothing in an answer from an OpenAI batch shows that it was cheaper.
_OPENAI_TIERS: dict[str, dict[str, Any]] = {
    "standard": {},
    "flex": {"service_tier": "flex"},
    "batch": {"service_tier": "default"},
}


class Writer:
    """Writes one answer to one request."""

    def __init__(self, request: Received, answer: Answer, tier: str = "standard") -> None:
        self.request, self.tier = request, tier
        self.model = request.body.get("model", "simulated")
        self.text = "".join(answer.chunks)
        self.calls = answer.tool_calls
        self.finish = answer.finish_reason or ("tool_calls" if self.calls else "stop")
        self.usage = self.count(answer)

    def count(self, answer: Answer) -> Usage:
        return answer.usage or Usage(
            count_tokens(self.request.prompt),
            count_tokens(self.text + "".join(call.arguments for call in self.calls)),
        )


def _halves(arguments: str) -> tuple[str, str]:
    """Providers cut a tool's arguments anywhere."""
    return arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]


def _message(fail: Fail) -> str:
    return fail.message or responses.get(fail.status, "Overloaded")


class OpenAI(Writer):
    @staticmethod
    def error(fail: Fail) -> bytes:
        kind = "server_error" if fail.status >= 500 else "invalid_request_error"
        code: str | int | None = fail.code
        if fail.status == 429:
            kind, code = fail.code or "rate_limit_error", fail.code or "rate_limit_exceeded"
        elif fail.in_body:
            code = fail.code or fail.status  # where gateways put the status that they can't send
        return encode(
            {"error": {"message": _message(fail), "type": kind, "param": None, "code": code}}
        )

    @classmethod
    def error_event(cls, fail: Fail) -> bytes:
        return b"data: %b\n\n" % cls.error(fail)

    def whole(self) -> bytes:
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.calls:
            message["content"] = self.text or None
            message["tool_calls"] = [_function(c.id, c.name, c.arguments) for c in self.calls]
        choice = {"index": 0, "message": message, "finish_reason": self.finish}
        return self._envelope("chat.completion", choices=[choice], usage=self._usage())

    def opening(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def chunk(self, text: str) -> bytes:
        return self._delta({"content": text})

    def tool_calls(self) -> bytes:
        pieces: list[dict[str, Any]] = []
        for index, call in enumerate(self.calls):
            first, rest = _halves(call.arguments)
            pieces.append({"index": index, **_function(call.id, call.name, first)})
            pieces.append({"index": index, "function": {"arguments": rest}})
        return b"".join(self._delta({"tool_calls": [piece]}) for piece in pieces)

    def ending(self) -> bytes:
        events = self._delta({}, self.finish)
        if (self.request.body.get("stream_options") or {}).get("include_usage"):
            events += self._event(choices=[], usage=self._usage())
        return events + b"data: [DONE]\n\n"

    def _delta(self, delta: dict[str, Any], finish: str | None = None) -> bytes:
        return self._event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def _event(self, **fields: Any) -> bytes:
        return b"data: %b\n\n" % self._envelope("chat.completion.chunk", **fields)

    def _envelope(self, kind: str, **fields: Any) -> bytes:
        fields |= _OPENAI_TIERS[self.tier]
        return encode(dict(id="chatcmpl-sim", object=kind, created=1, model=self.model, **fields))

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.usage.input_tokens,
            "completion_tokens": self.usage.output_tokens,
            "total_tokens": self.usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
        }


class VLLM(OpenAI):
    def chunk(self, text: str) -> bytes:
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": None, "token_ids": None}
        return self._event(choices=[choice])


def _function(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    529: "overloaded_error",
}


class Anthropic(Writer):
    @staticmethod
    def error(fail: Fail) -> bytes:
        usual = "api_error" if fail.status >= 500 else "invalid_request_error"
        error: dict[str, Any] = {
            "type": _ERROR_TYPES.get(fail.status, usual),
            "message": _message(fail),
        }
        if fail.code:
            error["details"] = {"error_code": fail.code}
        return encode({"type": "error", "error": error})

    @classmethod
    def error_event(cls, fail: Fail) -> bytes:
        return b"event: error\ndata: %b\n\n" % cls.error(fail)

    def whole(self) -> bytes:
        content: list[dict[str, Any]] = [{"type": "text", "text": self.text}] if self.text else []
        content += [_tool_use(c.id, c.name, decode(c.arguments or "{}")) for c in self.calls]
        return encode(self._turn(content, self.usage.output_tokens) | self._stop())

    def opening(self) -> bytes:
        events = _event("message_start", message=self._turn([], 1)) + _event("ping")
        if self.text:
            block = {"type": "text", "text": ""}
            events += _event("content_block_start", index=0, content_block=block)
        return events

    def chunk(self, text: str) -> bytes:
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def tool_calls(self) -> bytes:
        events = _event("content_block_stop", index=0) if self.text else b""
        for index, call in enumerate(self.calls, 1 if self.text else 0):
            block = _tool_use(call.id, call.name, {})
            events += _event("content_block_start", index=index, content_block=block)
            for half in _halves(call.arguments):
                delta = {"type": "input_json_delta", "partial_json": half}
                events += _event("content_block_delta", index=index, delta=delta)
            events += _event("content_block_stop", index=index)
        return events

    def ending(self) -> bytes:
        usage = {"output_tokens": self.usage.output_tokens}
        return _event("message_delta", delta=self._stop(), usage=usage) + _event("message_stop")

    def _stop(self) -> dict[str, Any]:
        return {"stop_reason": _STOP_REASONS.get(self.finish, self.finish), "stop_sequence": None}

    def _turn(self, content: list[dict[str, Any]], output_tokens: int) -> dict[str, Any]:
        read, written = self.usage.cached_tokens, self.usage.cache_write_tokens
        usage: dict[str, Any] = {
            "input_tokens": self.usage.input_tokens - read - written,
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": read,
            "output_tokens": output_tokens,
        }
        if self.tier == "batch":
            usage["service_tier"] = "batch"
        turn = {"id": "msg_sim", "type": "message", "role": "assistant", "model": self.model}
        return turn | {"content": content, "stop_reason": None, "usage": usage}


_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_FAILED_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class Responses(Writer):
    """It stores nothing, and has no reasoning items."""

    error = staticmethod(OpenAI.error)

    def __init__(self, request: Received, answer: Answer, tier: str = "standard") -> None:
        super().__init__(request, answer, tier)
        self._numbers = count()
        self._at = {"item_id": "msg_sim", "output_index": 0, "content_index": 0}
        self._status = "incomplete" if self.finish in _INCOMPLETE else "completed"
        said = {"id": "msg_sim", "type": "message", "role": "assistant", "status": self._status}
        self._said = [said | {"content": [_output_text(self.text)]}] if self.text else []
        self._called = [
            {"id": f"fc_{call.id}", "type": "function_call", "status": self._status}
            | {"call_id": call.id, "name": call.name, "arguments": call.arguments}
            for call in self.calls
        ]

    @staticmethod
    def error_event(fail: Fail) -> bytes:
        code = fail.code or _FAILED_CODES.get(fail.status, "server_error")
        error = {"code": code, "message": _message(fail)}
        response = {"id": "resp_sim", "object": "response", "status": "failed", "error": error}
        return _event("response.failed", response=response | {"output": []})

    def whole(self) -> bytes:
        return encode(self._finished())

    def opening(self) -> bytes:
        events = self._next("created", response=self._response("in_progress", []))
        for item in self._said:
            empty = item | {"status": "in_progress", "content": []}
            events += self._next("output_item.added", output_index=0, item=empty)
            events += self._next("content_part.added", **self._at, part=_output_text(""))
        return events

    def chunk(self, text: str) -> bytes:
        return self._next("output_text.delta", **self._at, delta=text, logprobs=[])

    def tool_calls(self) -> bytes:
        events = b""
        for item in self._said:
            events += self._next("output_text.done", **self._at, text=self.text, logprobs=[])
            events += self._next("content_part.done", **self._at, part=_output_text(self.text))
            events += self._next("output_item.done", output_index=0, item=item)
        for index, call in enumerate(self._called, len(self._said)):
            at = {"item_id": call["id"], "output_index": index}
            empty = call | {"status": "in_progress", "arguments": ""}
            events += self._next("output_item.added", output_index=index, item=empty)
            for half in _halves(call["arguments"]):
                events += self._next("function_call_arguments.delta", **at, delta=half)
            events += self._next("function_call_arguments.done", **at, arguments=call["arguments"])
            events += self._next("output_item.done", output_index=index, item=call)
        return events

    def ending(self) -> bytes:
        return self._next(self._status, response=self._finished())

    def _next(self, kind: str, **fields: Any) -> bytes:
        return _event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _response(self, status: str, output: list[Any]) -> dict[str, Any]:
        head = {"id": "resp_sim", "object": "response", "created_at": 1, "model": self.model}
        usual: dict[str, Any] = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        usual["max_output_tokens"] = None
        echo = {name: self.request.body.get(name, value) for name, value in usual.items()}
        return head | echo | _OPENAI_TIERS[self.tier] | {"status": status, "output": output}

    def _finished(self) -> dict[str, Any]:
        usage, reason = self.usage, _INCOMPLETE.get(self.finish)
        return self._response(self._status, [*self._said, *self._called]) | {
            "incomplete_details": reason and {"reason": reason},
            "usage": {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": usage.cache_write_tokens,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }


def _output_text(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": []}


def _tool_use(id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))
