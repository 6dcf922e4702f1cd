"""Whether a stream that has fallen silent may have a model at work behind it."""

import re

from seawall_machines.config import EndpointConfig

from ..apis.conversation import ChatRequest
from ..apis.reasoning import FIELDS as SWITCHES
from ..apis.turn import Turn
from ..draft import CHAT

_TOOLS = frozenset(("tools", "functions"))
_REASONING = SWITCHES | {"output_config"}
_is_in_a_sentence = re.compile(r"[\w,;] ?\Z").search


def may_work_unseen(
    turn: Turn, request: ChatRequest, config: EndpointConfig, streams_calls: bool
) -> bool:
    """It may be reasoning, or writing a tool call that its server holds back until it is whole."""
    fields = request.body.keys() | config.params.keys()
    may_reason, has_tools = bool(fields & _REASONING), bool(fields & _TOOLS)
    if not turn.is_in_text:
        return may_reason or has_tools or bool(turn.reasoning) or not turn.has_only_text()
    if config.hosted and turn.source.dialect != CHAT:  # an event would have ended the text
        return False
    # Nothing marks the end of the text, but a model seldom leaves it in the middle of a sentence.
    may_leave = may_reason or (has_tools and not streams_calls)
    return may_leave and not _is_in_a_sentence("".join(turn.text[-8:]))


def has_streamed_a_call(turn: Turn) -> bool:
    """Whether a tool's name came before its arguments, and those in pieces."""
    return any(len(call.arguments) > 2 and not call.arguments[0] for call in turn.calls)
