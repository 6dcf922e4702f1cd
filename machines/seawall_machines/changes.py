"""The event of an endpoint's state machine moving."""

from typing import Literal

from msgspec import Struct

from .failures.errors import AgentError


class StateChanged(Struct, frozen=True):
    """An endpoint's circuit or overload state moved, or its pause grew longer."""

    endpoint: str
    machine: Literal["circuit", "overload"]
    old: str
    new: str
    cause: AgentError | None
    wait: float  # seconds until the next probe, or the end of the pause
    holds_others: bool = False  # every call is held back, and not only requests that have failed
    tenant: str | None = None  # if set, only its calls are held; "" is the calls with no tenant
