"""The tokens that a call can use and did use, and the limits that a provider reports."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import astuple


class Usage(Struct, frozen=True, gc=False):
    """Token counts. Input includes the cache's reads and writes, and output the reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0
    estimated: bool = False  # some of it is Seawall's guess, as the provider did not say
    cost: float | None = None  # USD; None if any of the tokens had no price

    @property
    def total_tokens(self) -> int:
        """The input and the output together."""
        return self.input_tokens + self.output_tokens

    @property
    def work(self) -> float:
        """Its cost to a server, in output tokens. Prompts are read far faster than that."""
        return 8 + (self.input_tokens - self.cached_tokens) / 50 + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        if self.cost is None:
            cost = None if other.cost is None or self.total_tokens else other.cost
        elif other.cost is None:
            cost = None if other.total_tokens else self.cost
        else:
            cost = self.cost + other.cost
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.estimated or other.estimated,
            cost,
        )


class Itemised(Usage, frozen=True, gc=False):
    """Usage whose price takes more than its counts. Callers see only the `plain` part."""

    units: tuple[tuple[str, float], ...] = ()  # how many of each that `money.prices` lists
    service_tier: str = ""  # unless it is the standard one
    passes: tuple[tuple[str, Usage], ...] = ()  # each run of a model, by its name if it has one
    surcharge: float = 1.0


def plain(usage: Usage) -> Usage:
    return usage if type(usage) is Usage else Usage(*astuple(usage)[: len(Usage.__struct_fields__)])


class Extent(Struct, frozen=True, gc=False):
    """How much a request can make a provider bill. Sizes are in tokens."""

    most_prompt: int = 0  # of what can be seen in the request
    likely_prompt: int = 0  # the same, as a guess that errs high
    output: int | None = None  # its limit on each choice
    choices: int = 1
    rival_limit: int = 0  # the most that another field may be telling the provider
    is_open: bool = False  # the model may read more than can be seen
    outlives: bool = False  # the provider goes on with it once the connection has closed
    units: tuple[str, ...] = ()  # those of `money.prices` that it may use
    models: tuple[str, ...] = ()  # others that it calls on
    service_tier: str = ""
    surcharge: float = 1.0
    reads_on: bool = False  # the model may read more after its answer has begun

    def __add__(self, other: Extent) -> Extent:
        """With more fields in the same request."""
        return Extent(
            self.most_prompt + other.most_prompt,
            self.likely_prompt + other.likely_prompt,
            self.output,
            max(self.choices, other.choices),
            max(self.rival_limit, other.rival_limit),
            self.is_open or other.is_open,
            self.outlives or other.outlives,
            tuple(sorted({*self.units, *other.units})),
            self.models + other.models,
            other.service_tier or self.service_tier,
            max(self.surcharge, other.surcharge),
            self.reads_on or other.reads_on,
        )


class Allowance(Struct, frozen=True, gc=False):
    """A limit as a provider's response headers advertise it."""

    limit: float
    remaining: float
    reset: float | None  # seconds until `remaining` is back at `limit`, where the provider says
