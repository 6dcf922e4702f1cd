"""Where a call comes from: its id, its end user, and the gateway's request that it answers."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from random import Random
from typing import Any, Protocol

from seawall_machines.failures.errors import AgentError, Attempt
from seawall_machines.routing.plan import Plan
from seawall_machines.routing.revocation import Revocation

from ..actors.lease import Lease

LONGEST_USER = 256  # characters; the rest is left out

_ids = Random()  # a host may seed the module's own, and ids must differ between processes
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.seed)


class Books(Protocol):
    """One call's, as they stand."""

    plan: Plan
    leases: list[Lease]
    attempts: list[Attempt]
    first_content: float | None

    def end_unsent(self, error: AgentError) -> None: ...


class Origin(Revocation, kw_only=True):
    """What the calls of one request share, in whichever task they are made."""

    request_id: str
    key: str | None = None
    user: str | None = None
    calls: list[Books] | None  # None once it is over, as a hook's task may call on for ever

    def revoke(self, error: AgentError) -> None:
        self.error = error
        for call in self.calls or ():
            call.end_unsent(error)


current_origin: ContextVar[Origin | None] = ContextVar("seawall_origin", default=None)


def new_request_id() -> str:
    return f"req_{_ids.getrandbits(96):024x}"


def end_user(body: Mapping[str, Any]) -> str | None:
    """As OpenAI's APIs name one, or Anthropic's."""
    user = body.get("user") or body.get("safety_identifier")
    if not user and type(metadata := body.get("metadata")) is dict:
        user = metadata.get("user_id")
    return user[:LONGEST_USER] or None if type(user) is str else None
