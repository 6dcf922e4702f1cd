"""Requests and answers, in the common form that every API is translated to and from.

A request's common form is the body of a chat completions request. An answer's is a `Reply`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from seawall_machines.config import Dialect
from seawall_machines.failures.errors import AgentError, Attempt, ValidationError, error_for
from seawall_machines.records import Usage

from .codec import decode, plain

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]
"""What a model is asked: a string, or OpenAI-style messages."""

# The key of `Reply.message` for what only its provider may see again, such as signed thinking.
STATE = "seawall_state"
# How the text before an image begins, if a tool of an agent gave it, and not the caller.
TOOL_IMAGE = "[Image from the tool"


class Untranslatable(ValidationError):
    """One endpoint cannot take the request faithfully. Another may."""


class ChatRequest(Struct, frozen=True):
    """A request in one API's own words: its body, less `model` and `stream`, and its dialect."""

    body: Mapping[str, Any]
    dialect: Dialect = "openai"
    headers: Mapping[str, str] = {}  # sent only to endpoints of that dialect
    every_event: bool = False  # a stream also yields the events that carry no content
    is_marked: bool = False  # its answer's ids name their account, even where there is just one
    # Journals may know a step by a request's JSON, which leaves out a field that is unset.
    is_checked: bool | UnsetType = UNSET  # its caller checks the answer against the output's schema


class ToolCall(Struct, frozen=True, gc=False):
    """A call of one of the request's tools, which the model asks its caller to make."""

    id: str
    name: str
    arguments: str  # JSON text, as the model wrote it


class ToolCallDelta(Struct, frozen=True, gc=False):
    """A piece of the tool call numbered `index`. Its first piece has the id and the name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


def no_calls() -> tuple[ToolCallDelta, ...]:
    """msgspec would leave out a field whose factory is `tuple`."""
    return ()


class Delta(Struct, frozen=True, gc=False, omit_defaults=True):
    """One piece of a streamed answer."""

    # As in `Reply`, the fields with factories are always written.
    text: str = field(default_factory=str)
    reasoning: str = field(default_factory=str)
    tool_calls: tuple[ToolCallDelta, ...] = field(default_factory=no_calls)
    data: bytes = field(default_factory=bytes)  # the event's data, as the provider sent it
    is_restart: bool = False  # the stream broke: discard all that came before this piece
    is_join: bool = False  # the stream broke, and another attempt goes on from this piece


class Join(Struct, frozen=True, gc=False):
    """A place where a stream broke, and another attempt went on with its text."""

    at: int  # the characters of the reply's text that came before
    output_tokens: int  # and the tokens, by estimate
    is_exact: bool  # the model went on with its own turn, and was not asked to in words


class Citation(Struct, frozen=True, gc=False):
    """A source that the model cites for `text[start:end]` of its reply.

    The two are equal where the provider marks only a place.
    """

    url: str  # of a file, its id; empty for a document in the prompt
    title: str = ""
    start: int = 0
    end: int = 0
    quote: str = ""  # the source's own words


class Reply(Struct, omit_defaults=True):
    """A whole answer, and who gave it."""

    text: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: str  # in OpenAI's words: stop, length, tool_calls or content_filter
    usage: Usage
    message: dict[str, Any]  # the assistant's turn, OpenAI style, to append to the conversation
    # Journals know a step by its arguments' JSON, so a stored reply's must never change. These
    # fields are always written, as they have factories. Later ones are left out while empty.
    reasoning: str = field(default_factory=str)
    dialect: Dialect = field(default_factory=lambda: "openai")
    body: bytes = field(default_factory=bytes)  # the provider's JSON; empty for a stream
    model: str = field(default_factory=str)
    endpoint: str = field(default_factory=str)
    attempts: tuple[Attempt, ...] = field(default_factory=lambda: ())  # `tuple` would be left out
    citations: tuple[Citation, ...] = ()
    images: tuple[str, ...] = ()  # that the model made, as data URLs
    unread: tuple[str, ...] = ()  # the kinds of content that no field here holds, such as "audio"
    joins: tuple[Join, ...] = ()  # where its stream broke, and was continued

    @property
    def cost(self) -> float | None:
        """The cost of all the call's attempts in USD, or None if no price is known."""
        return self.usage.cost

    @property
    def request_id(self) -> str:
        """The call's id, which is also on its attempts, its events and its spans."""
        return self.attempts[-1].request_id if self.attempts else ""

    @property
    def output(self) -> Any:
        """The answer as a value of the call's `output` type, or None if it has none."""
        return None

    @property
    def raw(self) -> Any:
        """The provider's own JSON, or None for a stream."""
        return decode(self.body) if self.body else None


def own_usage(reply: Reply) -> Usage:
    """Leaves out failed attempts, as a client takes usage for the size of its conversation."""
    usage = next((each.usage for each in reply.attempts if each.outcome == "success"), reply.usage)
    if not reply.joins:
        return usage
    earlier = reply.joins[-1].output_tokens  # which the last part read as a prompt
    cached = usage.cached_tokens + usage.cache_write_tokens
    prompt = max(usage.input_tokens - earlier, cached, 1)
    return replace(usage, input_tokens=prompt, output_tokens=usage.output_tokens + earlier)


def unwritable(*kinds: str) -> AgentError:
    """A writer's refusal. Its caller would take what is left for the whole answer."""
    return error_for(
        "invalid_request",
        f"the answer holds {', '.join(map(repr, kinds))}, which cannot be translated to the"
        " request's API; call this model in its own API",
    )


def function_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


class _Text(Struct, forbid_unknown_fields=True, gc=False):
    type: Literal["text", "input_text", "output_text"]
    text: str


class _Said(Struct, forbid_unknown_fields=True, gc=False):
    role: str
    content: str | list[_Text]


class _Words(Struct, gc=False):
    turns: list[_Said]


def has_only_words(turns: Any) -> bool:
    """Whether each turn is just a role and its text, and so holds nothing of any provider's.

    msgspec tells that in C, several times as fast as a search for what they might hold.
    """
    try:
        msgspec.convert({"turns": turns}, _Words)
    except msgspec.ValidationError:
        return False
    return True


def restore_messages(body: dict[str, Any], origin: str) -> None:
    if "messages" in body:
        body["messages"] = _restored(body["messages"], origin)


def _restored(messages: Any, origin: str) -> Any:
    """The conversation with each turn's private state given back to `origin`, or else removed."""
    if not isinstance(messages, (list, tuple)):
        return messages
    for message in messages:
        if type(message) is not dict or STATE in message:
            break
    else:
        return messages
    messages = plain(messages)
    for message in messages:
        state = message.pop(STATE, None) if isinstance(message, dict) else None
        if isinstance(state, dict) and state.get("origin") == origin:
            message.update(state.get("fields", ()))
            for call in message.get("tool_calls") or ():
                if signature := state.get("signatures", {}).get(call.get("id")):
                    call["extra_content"] = signature
    return messages
