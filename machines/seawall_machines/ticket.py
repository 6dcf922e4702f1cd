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
    max_wait: float = inf

    @property
    def deadline(self) -> float:
        return self.began + self.timeout

    def spare_until(self, latency: float) -> float:
        """Until when it can be held back by choice, and still be in no danger. 0 s is unknown."""
        spare = min(self.timeout / 4, self.timeout - 2 * latency) if latency else self.timeout / 8
        return self.began + min(spare, self.max_wait / 2)

    def last_start(self, latency: float) -> float:
        """The last moment at which the call is worth sending, where an answer takes that long.

        Many answers take only half as long as usual. A call that has not waited is always sent:
        shed calls bring no samples, so a stale estimate would otherwise shed them all for good.
        """
        return self.deadline - min(latency / 2, 0.9 * self.timeout)


class Prefix(Struct, frozen=True, gc=False):
    """A prompt up to some place, at which another may part from it."""

    key: int  # the same, in this process, for prompts that are alike so far
    tokens: int  # guessed from its characters
    offset: int = 0  # the characters of its messages' text, with one for each image or file
    is_break: bool = True  # it ends with a line or a part, so the prompt can be divided there
    is_inside: bool = False  # a text


class Outline(Struct, frozen=True, gc=False):
    """What a prompt may have in common with others."""

    prefixes: tuple[Prefix, ...] = ()  # shortest first; the last is the whole prompt
    opening: int | None = None  # the key of its tools and instructions
    turns: int = 0  # that the model has had in it
    history: int | None = None  # the key up to the end of the last of those
    has_tools: bool = False


class Marks(Struct, frozen=True, gc=False):
    """Where an attempt asks for its prompt to be cached, by the offsets of its prefixes."""

    ends: frozenset[int]
    breaks: frozenset[int]  # Its text must be divided here, as it was when it was cached.


class Caching(Enum):
    """Who says what is cached, at a provider that caches only when asked."""

    CALLER = auto()
    NOBODY = auto()  # The caller wrote for that provider's API, and did not ask.
    SEAWALL = auto()


class Payload:
    """What a call sends. An operation's cannot be seen, so each is taken to be like no other."""

    kind: Hashable = None  # the same for requests whose answers should take about as long
    is_stream = False
    tenant = ""  # who sends it; calls with no tenant count as one

    is_text = False  # Its size was guessed from its characters.
    is_indexed = False  # The index of prefixes has counted it.
    is_in_session = False  # It names a session that has had an answer.

    @property
    def choices(self) -> int:
        """How many answers it asks for."""
        return 1

    @cached_property
    def extent(self) -> Extent | None:
        """None if there is nothing to tell its cost by."""
        return None

    @cached_property
    def outline(self) -> Outline:
        """It takes a pass over the prompt, so it is asked for only where it may matter."""
        return Outline()

    @cached_property
    def caching(self) -> Caching:
        return Caching.NOBODY

    @cached_property
    def fingerprint(self) -> int:
        """The same for the same request, whoever sends it."""
        return next(_unique)

    def fault_at(self, endpoint: str) -> AgentError | None:
        """Why it could not be sent to that endpoint, however long it waited."""
        return None


class Cost(Struct, frozen=True, gc=False):
    """What one attempt uses of a limit. `Cost()` is nothing at all, and so a refund."""

    requests: int = 0
    input_tokens: float = 0  # without any cache reads that the provider leaves out of its limits
    output_tokens: float = 0

    @property
    def tokens(self) -> float:
        return self.input_tokens + self.output_tokens


class Claim(Struct, frozen=True, gc=False):
    """A call as the limiters see it, at the moment that it asks to be sent."""

    cost: Cost  # what it is expected to use
    demand: Demand
    payload: Payload
    cached_tokens: float = 0  # the part of its prompt that `cost` leaves out
    counts: tuple[float, ...] = ()  # its cost again, in each way that a provider may count
    in_flight: int = 0  # the calls that are open beside it
    reserve: float = 0.0  # the share of each limit that it must leave for higher priorities
    has_waited: bool = False
    failures: int = 0  # of the same request at this endpoint, since it was last answered
    is_retry: bool = False

    @property
    def most(self) -> Cost:
        """The most that it can use, or the expected cost if it sets no limit on its output."""
        cost, cached, output = self.cost, self.cached_tokens, self.demand.output_limit
        prompt = max(round(cost.input_tokens + cached), self.demand.prompt_tokens) - round(cached)
        return Cost(1, prompt, round(cost.output_tokens) if output is None else output)


class Ticket:
    """A request for one attempt. Once granted, it is that attempt's lease."""

    # Routing writes these.
    is_retry = False
    is_hedge = False
    has_choice = False  # some other endpoint could take it
    leave_at = inf  # hand it back if the endpoint will take nothing until later than this

    # The gate writes these.
    queued_at = inf
    passed_by = 0.0  # the tokens of smaller calls that went first while it was next
    sent_at = inf
    claim: Claim  # as it was granted
    receipts: dict[object, Any]  # what each limiter needs to know of it when it ends

    # And its endpoint these.
    number: int  # in the order of sending
    cools_at = inf  # a longer wait might lose what the cache has of its prompt
    is_probe = False
    has_content = False
    marks: Marks | None = None
    expected_read = 0.0  # the tokens of its prompt that were in the cache as it was sent

    def __init__(self, demand: Demand, payload: Payload) -> None:
        self.demand = demand
        self.payload = payload

    @property
    def rank(self) -> float:
        """Its place in a queue. A hedge goes first, as its call has had its turn."""
        return self.demand.priority + self.is_hedge / 2
