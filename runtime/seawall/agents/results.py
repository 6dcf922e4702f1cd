"""How a run ends: with an answer, or at a limit."""

from typing import Any

from msgspec import Struct

from seawall_machines.records import Usage

from ..core.calls.unfinished import UnfinishedError
from .transcript import Json


class AgentResult(Struct, frozen=True):
    """What an agent's run gives: its answer, its transcript and what it used."""

    text: str
    messages: list[Json]  # the whole transcript, without the agent's system prompt
    usage: Usage  # of all turns, and of the model calls of its tools and hooks
    turns: int
    model: str  # this and the next two are the last turn's
    endpoint: str
    finish_reason: str
    output: Any = None  # of the agent's `output` type, if it has one

    @property
    def cost(self) -> float | None:
        """USD for the whole run, or None if no price is known."""
        return self.usage.cost


class MaxTurnsError(UnfinishedError):
    """A run reached `max_turns` or `max_inner_turns`. A new one can go on from `messages`."""

    code = "MAX_TURNS"


class MaxUsageError(UnfinishedError):
    """A run reached its `max_usage`. A new one can go on from `messages`."""

    code = "MAX_USAGE"
