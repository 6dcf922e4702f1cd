"""What a call asks of an endpoint."""

from collections.abc import Hashable
from enum import Enum, auto
from functools import cached_property
from itertools import count
from math import inf
from typing import Any

from msgspec import Struct

from .failures.errors import AgentError
from .records import Extent

_unique = count(-1, -1)


class Demand(Struct, frozen=True, gc=False):
    """What stays the same through all of a call's attempts."""

    priority: int
    began: float
    timeout: float
    prompt_tokens: int = 0
    output_limit: int | None = None
    tenant: str | None = None
    weight: float = 1.0  # the tenant's
    is_granted: bool = False  # its tenant had a budget or a key, so it needs that tenant to last

    @property
    def deadline(self) -> float:
        return self.began + self.timeout

    def last_start(self, latency: float) -> float:
        """The last moment at which the call is worth sending, where an answer takes that long.

        Many answers take only half as long as usual. A call that has not waited is always sent:
        shed calls bring no samples, so a stale estimate would otherwise shed them all for good.
        """
        return self.deadline - min(latency / 2, 0.9 * self.timeout)


class Cohort(Struct, gc=False):
    """Calls that began one after another."""

    size: int = 0
    failures: int = 0


class Mark(Struct, frozen=True, gc=False):
    """A call's place in the order of beginning. It has no cohort if the circuit was open."""

    number: int
    cohort: Cohort | None
    is_probe: bool = False


class Payload:
    """What a call sends. An operation's cannot be seen, so each is taken to be like no other."""

    kind: Hashable = None  # the same for requests whose answers should take about as long
    is_stream = False
    tenant = ""  # who sends it; calls with no tenant count as one

    is_text = False  # Its size was guessed from its characters.

    @property
    def choices(self) -> int:
        """How many answers it asks for."""
        return 1

    @cached_property
    def extent(self) -> Extent | None:
        """None if there is nothing to tell its cost by."""
        return None

    @property
    def prefixes(self) -> tuple[int, int]:
        """The same for text that opens alike, and the same for the turns of one conversation."""
        return self.fingerprint, self.fingerprint

    @cached_property
    def fingerprint(self) -> int:
        """The same for the same request, whoever sends it."""
        return next(_unique)

    def fault_at(self, endpoint: str) -> AgentError | None:
        """Why it could not be sent to that endpoint, however long it waited."""
        return None


class Ending(Enum):
    """How an attempt ended that brought no answer."""

    FAILED = auto()
    EXCUSED = auto()  # failed through no fault of the endpoint: a stale key that gets refreshed
    FIXED = auto()  # refused, for a cause that the next attempt will be sent without
    ABANDONED = auto()  # its caller left, or ran out of time
    UNSENT = auto()  # the lease was never used
    OUTRUN = auto()  # another route answered first


class Ticket:
    """A request for one attempt. Once granted, it is that attempt's lease."""

    is_retry = False
    is_hedge = False
    is_last_resort = True  # no healthy endpoint could take its call, should it fail
    has_choice = False  # some other endpoint could take it
    leave_at = inf  # hand it back if the endpoint will take nothing until later than this
    queued_at = inf
    passed_by = 0.0  # the tokens of smaller calls that went first while it was next

    # The endpoint fills these in as it grants the lease.
    mark: Mark
    sent_at = inf
    answers_before: int  # that the endpoint had given by then
    load: int  # leases held then, this one included
    tokens: float  # expected in all
    spent: tuple[int, float]  # requests and tokens that the account had sent, with this one
    counts: tuple[float, ...]  # what it comes to, in each way that a provider may count
    counted: tuple[float, ...]  # the same for all that the account had sent, with this one
    receipts: list[tuple[Any, Any]]  # each limiter that must be settled, and what it gave

    # And these later.
    is_accepted = False  # its response began with a status of success
    has_content = False
    hedged_after = 0.0  # the silence after which another attempt was started beside it
    at_stake = 0.0  # the tokens set aside in case both are paid for
    outrun_in = inf  # how long the attempt took that answered in its place
    unheard = 0.0  # seconds of it in which this process was not listening

    def __init__(self, demand: Demand, payload: Payload) -> None:
        self.demand = demand
        self.payload = payload

    @property
    def rank(self) -> float:
        """Its place in a queue. A hedge goes first, as its call has had its turn."""
        return self.demand.priority + self.is_hedge / 2
