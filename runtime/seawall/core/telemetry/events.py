"""The one stream of events that logging, telemetry and the fleet all read."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct

from seawall_machines.changes import StateChanged
from seawall_machines.failures.errors import AgentError, Attempt


class CallEnded(Struct, frozen=True):
    """The event of a call's end, sent in its caller's context. A cancelled call has no error."""

    operation: Literal["generate", "stream", "embed", "call"]
    model: str  # the one that the caller asked for
    request_class: str
    tags: Mapping[str, Any]
    outcome: Literal["success", "failure", "cancelled"]
    latency: float
    attempts: tuple[Attempt, ...]
    error: AgentError | None = None
    finish_reason: str | None = None
    first_content: float | None = None  # a stream's seconds from the call to its first content
    tenant: str | None = None
    prompt_tokens: int = 0  # as estimated before it was sent
    max_tokens: int | None = None
    request_id: str = ""


Event = StateChanged | Attempt | CallEnded
"""Any event that a listener is handed."""
Listener = Callable[[Event], None]
