"""What an endpoint has to offer one call, at one moment. It is all that routing knows of it."""

from math import inf

from msgspec import Struct

from ..failures.errors import AgentError
from ..prompts.cache import NO_SAVING, Saving


class Outlook(Struct, frozen=True, gc=False):
    """The defaults describe an idle, healthy endpoint. Waits are in seconds from now."""

    too_large: str = ""  # why the call could never fit its limits
    is_full: bool = False  # its queue takes no more
    in_flight: int = 0
    queued: int = 0
    load: float = 0.0  # open and waiting calls, for its weight

    pause_wait: float = 0.0
    pause_cause: AgentError | None = None
    circuit_wait: float = 0.0
    circuit_cause: AgentError | None = None  # None while the circuit is closed
    down_since: float = inf  # finite while a call with another route should take that
    is_probing: bool = False  # a probe is under way, which may close the circuit at any moment

    backlog: float = 0.0  # the likely wait in its queue
    least_wait: float = 0.0  # the wait for a limit that nothing can shorten

    latency: float = 0.0  # of a typical answer
    seconds: float = 0.0  # that this call would wait for the endpoint, once sent
    pace: float = 0.0  # for comparing that with a replica's; 0 if unknown
    answered_at: float = -inf
    sheds_others: bool = False  # it fails some of all calls, so this one may only be unlucky
    saving: Saving = NO_SAVING  # by its cache
    standing: float = 0.0  # how long it has had a queue that would keep it busy without this call
    is_disabled: bool = False

    @property
    def blocked(self) -> float:
        return max(self.pause_wait, self.circuit_wait)
