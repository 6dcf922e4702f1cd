"""The assistant's turn, gathered from one JSON reply or from a stream's events."""

import json
import re
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from math import inf
from typing import Any, ClassVar

import msgspec
from msgspec import Struct, field

from seawall_machines.config import Dialect
from seawall_machines.failures.classify import error_from_response, readable
from seawall_machines.failures.errors import AgentError, error_for
from seawall_machines.records import Usage

from ..http.post import Response
from .arguments import Call
from .citations import read_citation
from .codec import UNREADABLE, decode
from .conversation import STATE, Citation, Delta, Reply, ToolCall, ToolCallDelta, function_call

# Every API's words are read, since gateways pass on those of the model behind them. A word that is
# not here is read as "length": only these are known to mean that nothing is missing.
_FINISH_REASONS = {
    given: reason
    for reason, words in {
        "stop": "stop end_turn stop_sequence eos eos_token end complete completed finished",
        "tool_calls": "tool_calls tool_call tool_use function_call",
        "length": "length max_tokens model_length model_context_window_exceeded pause_turn",
        "content_filter": "content_filter refusal safety sensitive recitation prohibited_content"
        " content_filtered guardrail_intervened blocklist spii",
        "error": "error abort network_error insufficient_system_resource function_call_filter"
        " malformed_function_call",
    }.items()
    for given in words.split()
}
_NO_USAGE = Usage()
_MOST_UNREAD = 10
is_ping = re.compile(rb'^:|"ping"|"keepalive"', re.MULTILINE).search
_OPENING_LOW_SURROGATE = re.compile('(?<=")(?=[\udc00-\udfff])')
_CLOSING_HIGH_SURROGATE = re.compile('[\ud800-\udbff](?=")')


class Source(Struct, frozen=True):
    """Who is answering."""

    dialect: Dialect
    origin: str  # the turn's private state goes back only to an endpoint of this origin
    characters_a_token: float
    thinks_in_tags: bool = False


class Turn(Struct, eq=False):
    """Each API's subclass reads its own JSON into these fields, and declares any more it needs."""

    decoder: ClassVar[msgspec.json.Decoder[Any]]

    source: Source
    response: Response
    sent: bytes  # the request's body, so that an error's quotes from it are not classified
    every_event: bool
    own_names: dict[str, str] | None = None  # of the tools that were renamed for this provider
    usage: Usage = _NO_USAGE
    outputs: int = 0  # the events so far that held model output
    deltas: deque[Delta] = field(default_factory=deque)
    text: list[str] = []
    reasoning: list[str] = []
    calls: list[Call] = []
    finish_reason: str = ""
    _stopped_by: str = ""  # the finish reason in the provider's word
    finished: bool = False  # every choice has its finish reason, though usage may still follow
    counted_outputs: float = inf  # how many of its outputs the usage covers, where it came early
    ended: bool = False  # the end marker has come
    citations: tuple[Citation, ...] = ()
    images: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    has_extras: bool = False  # there is something for `read_extras`
    _text_left_at: int = 0  # how many pieces of text came before the latest other event
    _mark: Callable[[bytes], bytes] | None = None
    _half: str = ""  # the first half of a surrogate pair that was split between two events

    def take_event(self, data: bytes) -> None:
        raise NotImplementedError

    def take_whole(self, body: bytes) -> None:
        raise NotImplementedError

    def take_cost(self, failed: Any) -> int:
        """Note the usage in a parsed reply that failed, and give the length of its content."""
        return 0

    def state(self) -> dict[str, Any]:
        """What this provider wants back with the turn, and no other may see."""
        return {}

    def has_only_text(self) -> bool:
        """Whether all so far is one run of text, after any reasoning that is not signed."""
        return not (self.calls or self.unread or self.images or self.citations or self.has_extras)

    @property
    def is_in_text(self) -> bool:
        """Whether the latest event, pings aside, was a piece of text."""
        return self._text_left_at < len(self.text) and not self.calls

    def resumes_at(self) -> tuple[str, dict[str, str]] | None:
        """The id and the query by which a provider that keeps the stream would send the rest."""
        return None

    def read_extras(self, text: str) -> None:
        """Note the citations and unread content that could not be told before the end."""

    def cite(self, annotations: Any, start: int, end: int) -> None:
        """Note the annotations on one part of the text."""
        found = []
        for each in annotations if isinstance(annotations, list) else ():
            if citation := read_citation(each, start, end):
                found.append(citation)
            elif isinstance(each, dict) and any(each.values()):
                self.leave_unread(each.get("type"))
        self.citations += tuple(found)

    def leave_unread(self, kind: Any) -> None:
        """Note content that a `Reply` has no field for, so that no translation hides its loss."""
        name = readable(str(kind))[:60]
        if name not in self.unread and len(self.unread) < _MOST_UNREAD:
            self.unread += (name,)

    def parse(self, data: bytes, decoder: msgspec.json.Decoder[Any] | None = None) -> Any:
        decoder = decoder or self.decoder
        try:
            return decoder.decode(data)
        except UNREADABLE:
            pass
        try:
            value = decode(data)
            return decoder.decode(self._mend(json.dumps(value, ensure_ascii=False)))
        except msgspec.ValidationError as error:
            if isinstance(value, dict) and (value.keys() & {"choices", "content", "output"}):
                raise self.failure(f"the reply has an unexpected shape: {error}") from None
            raise self.reported(data) from None
        except UNREADABLE:
            kind = readable(self.response.headers.get("content-type", "no content type"))
            raise self.failure(f"the reply is cut short or is not JSON ({kind})") from None

    def _mend(self, text: str) -> str:
        """Join a character that was split between events, and replace any other lone half."""
        text = _OPENING_LOW_SURROGATE.sub(self._half, text, count=1)
        half = _CLOSING_HIGH_SURROGATE.search(text)
        self._half = half[0] if half else ""
        text = _CLOSING_HIGH_SURROGATE.sub("", text, count=1)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def start_call(self, id: str | None, name: str, arguments: str) -> ToolCallDelta:
        name = self.own_names.get(name, name) if self.own_names else name
        call = Call(len(self.calls), id or f"call_{uuid.uuid4().hex[:24]}", name, [arguments])
        self.calls.append(call)
        return ToolCallDelta(call.index, call.id, name, arguments)

    def add(self, delta: Delta, other_output: bool = False) -> None:
        """`other_output` is what a `Delta` has no field for, such as audio or a second choice."""
        if self._mark:
            delta = _marked(delta, self._mark)
        if delta.reasoning:
            self.reasoning.append(delta.reasoning)
        if delta.text:
            self.text.append(delta.text)
        else:
            if self.text and self._text_left_at < len(self.text) and not is_ping(delta.data):
                self._text_left_at = len(self.text)
            if not (delta.reasoning or delta.tool_calls or (other_output and self.every_event)):
                if self.every_event:
                    self.deltas.append(delta)
                return
        self.outputs += 1
        self.deltas.append(delta)

    def mark_events(self, mark: Callable[[bytes], bytes]) -> None:
        """Pass each event's data through `mark`, those that are waiting to be read included."""
        self._mark = mark
        for _ in range(len(self.deltas)):
            self.deltas.append(_marked(self.deltas.popleft(), mark))

    def stop(self, given: str, is_first_choice: bool = True) -> None:
        word = given if given in _FINISH_REASONS else given.partition(":")[0].lower()
        reason = _FINISH_REASONS.get(word, "length")
        if reason == "error":
            raise self.failure(f"the provider gave up on the answer: {given[:100]!r}")
        if word == "schema_enforcement_failed":
            raise self.failure("the model could not keep to the schema", "invalid_request")
        if is_first_choice:
            self.finish_reason, self._stopped_by = reason, word

    def check(self) -> None:
        """Raise unless what has come is an answer."""
        if self.outputs:
            return
        if self.finish_reason == "content_filter":
            raise self.failure("the provider's filter left no content", "content_policy")
        if self._stopped_by == "model_context_window_exceeded":
            raise self.failure("the prompt fills the model's context window", "context_length")
        # An empty answer needs a known finish reason, and one that promises nothing.
        if self._stopped_by not in _FINISH_REASONS or self.finish_reason == "tool_calls":
            raise self.failure("the reply holds no answer")

    def failure(self, message: str, subtype: str = "server_error") -> AgentError:
        return self._with_usage(error_for(subtype, message, status=200))

    def reported(self, data: bytes, status: int = 200, words: bytes = b"") -> AgentError:
        """The error in `data`, with what it cost. `words` are the error alone, if they differ."""
        with suppress(*UNREADABLE):
            if (size := self.take_cost(self.decoder.decode(data))) and not self.usage.output_tokens:
                guess = 1 + int(size / self.source.characters_a_token)
                self.usage = msgspec.structs.replace(
                    self.usage, output_tokens=guess, estimated=True
                )
        said, headers = words or data, self.response.headers
        error = error_from_response(status, said, headers, now=time.time(), sent=self.sent)
        if error.metadata.keys() & {"provider_code", "provider_param"}:
            error.metadata["dialect"] = self.source.dialect  # they mean nothing in another API
        return self._with_usage(error)

    def _with_usage(self, error: AgentError) -> AgentError:
        if (usage := self.usage_so_far()) != _NO_USAGE:
            error.metadata["usage"] = usage
        return error

    @property
    def is_counted(self) -> bool:
        """Whether the provider has counted all the output so far."""
        return self.usage.output_tokens > 0 and self.outputs <= self.counted_outputs

    def usage_so_far(self) -> Usage:
        """Providers count the output at its end, so before that it is estimated."""
        if not self.outputs or (self.finished and self.is_counted):
            return self.usage
        pieces = chain(self.text, self.reasoning, *(call.arguments for call in self.calls))
        guess = max(self.outputs, int(sum(map(len, pieces)) / self.source.characters_a_token))
        if self.is_counted and guess <= self.usage.output_tokens:
            return self.usage
        cost = self.usage.cost if self.outputs <= self.counted_outputs else None
        output = max(guess, self.usage.output_tokens)
        return msgspec.structs.replace(self.usage, output_tokens=output, estimated=True, cost=cost)

    def reply(self, body: bytes = b"") -> Reply:
        text = "".join(self.text)
        finish_reason = self.finish_reason or "stop"
        message: dict[str, Any] = {"role": "assistant", "content": text}
        calls: tuple[ToolCall, ...] = ()
        if self.calls:
            if finish_reason == "stop":
                finish_reason = "tool_calls"
            empty = "" if finish_reason == "length" else "{}"
            calls = tuple(ToolCall(c.id, c.name, "".join(c.arguments) or empty) for c in self.calls)
            message["content"] = text or None
            message["tool_calls"] = [
                (_custom_call if kind.is_custom else function_call)(c.id, c.name, c.arguments)
                for kind, c in zip(self.calls, calls, strict=True)
            ]
        elif finish_reason == "tool_calls":
            finish_reason = "stop"
        if state := self.state():
            message[STATE] = {"origin": self.source.origin, **state}
        reasoning = "".join(self.reasoning)
        usage = self.usage if self.is_counted else self.usage_so_far()
        reply = Reply(
            text, calls, finish_reason, usage, message, reasoning, self.source.dialect, body
        )
        if self.has_extras:
            self.has_extras = False
            self.read_extras(text)
        if self.citations or self.images or self.unread:
            reply.citations, reply.images, reply.unread = self.citations, self.images, self.unread
        return reply


def _marked(delta: Delta, mark: Callable[[bytes], bytes]) -> Delta:
    return msgspec.structs.replace(delta, data=mark(delta.data)) if delta.data else delta


def _custom_call(id: str, name: str, input: str) -> dict[str, Any]:
    return {"id": id, "type": "custom", "custom": {"name": name, "input": input}}
