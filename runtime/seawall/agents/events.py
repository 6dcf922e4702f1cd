"""What a run tells its listener as it goes. Each event is also JSON, named by its `type`."""

from collections.abc import Callable
from contextvars import ContextVar

from msgspec import Struct

from .transcript import Json


class TurnStarted(Struct, frozen=True, tag="turn_started"):
    """If this turn had started before, its text and reasoning so far are void."""

    turn: int


class TextDelta(Struct, frozen=True, tag="text"):
    text: str


class ReasoningDelta(Struct, frozen=True, tag="reasoning"):
    text: str


class FellBack(Struct, frozen=True, tag="fell_back"):
    """This turn is answered by `model`, in place of the one that was `asked`."""

    asked: str
    model: str


class ToolStarted(Struct, frozen=True, tag="tool_started"):
    id: str
    name: str
    arguments: Json


class ToolEnded(Struct, frozen=True, tag="tool_ended"):
    id: str
    name: str
    output: str  # what the model is told
    is_error: bool


class ApprovalNeeded(Struct, frozen=True, tag="approval_needed"):
    """A call that will not run without a decision. `id` covers its run, tool and arguments."""

    id: str
    name: str
    arguments: Json


AgentEvent = (
    TurnStarted | TextDelta | ReasoningDelta | FellBack | ToolStarted | ToolEnded | ApprovalNeeded
)
AgentListener = Callable[[AgentEvent], object]

# A run that starts while this is set streams its turns, and calls it. It must not block or raise.
# The runs that its tools and hooks start are not heard.
current_listener: ContextVar[AgentListener | None] = ContextVar("seawall_listener", default=None)
# The part of that which hands an event to a stream's reader, for a workflow that replays the run.
current_reader: ContextVar[AgentListener | None] = ContextVar("seawall_reader", default=None)
