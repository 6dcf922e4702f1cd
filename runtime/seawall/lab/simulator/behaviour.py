"""A provider described by its speed, its limits and its faults. Times are seconds."""

from math import exp, inf, pow
from statistics import NormalDist
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from seawall_machines.config import Section

Time = Annotated[float, Meta(ge=0, le=1e7)]
Rate = Annotated[float, Meta(ge=1e-6, le=1e12)]
Share = Annotated[float, Meta(ge=0, le=1)]
Size = Annotated[int, Meta(gt=0, le=1_000_000)]
# Not tuple[Size, Size]: in a union with a bounded int, that crashes msgspec 0.23.
Range = Annotated[tuple[Size, ...], Meta(min_length=2, max_length=2)]
Wait = Annotated[float, Meta(ge=0)]  # with no bound, so that it can stand for a stall
Count = Annotated[int, Meta(ge=0)]
PerMinute = Annotated[float, Meta(ge=1, le=1e12)]

# The limits that each make of provider has.
_LIMITS: dict[str | None, tuple[str, ...]] = {
    None: ("requests", "tokens", "rpm", "tpm"),
    "openai": ("rpm", "tpm"),
    "azure": ("rpm", "tpm"),
    "anthropic": ("rpm", "input_tpm", "output_tpm"),
    "bedrock": ("rpm", "tpm"),
    "vllm": (),
}
_LIMIT_KEYS = ("requests", "tokens", "rpm", "tpm", "input_tpm", "output_tpm")
# Only `slots` is vLLM's own default. The rest depend on the model and the hardware.
_VLLM = {"slots": 256, "batch_slowdown": 0.02, "per_prompt_token": 0.0001}
_NORMAL = NormalDist()


class Limit(Section, frozen=True):
    """A simulated rate limit: a token bucket, or with `window` a count that starts again."""

    rate: Rate  # a second
    burst: Rate | None = None  # the bucket's size; by default, a second's worth
    window: Rate | None = None
    others: Annotated[float, Meta(ge=0, lt=1)] = 0  # the share that other clients use up

    def __post_init__(self) -> None:
        if self.burst and self.window:
            raise ValueError("a limit takes `burst` or `window`, not both")

    @property
    def size(self) -> float:
        """The most that it lets through at once."""
        return self.rate * self.window if self.window else self.burst or max(self.rate, 1)


class Batches(Section, frozen=True):
    """How a simulated provider's batch APIs behave. Times are seconds."""

    time: Wait = 1800  # over which a batch's rows finish; at 24 hours the rest expire
    validation: Wait = 30  # before an OpenAI batch begins
    cancel_time: Wait = 120
    queue_tokens: Count | None = None  # for each model; past them, an OpenAI batch fails
    queue_requests: Count | None = None  # past them, Anthropic refuses a batch with a 429
    fail_share: Share = 0  # of rows, which end with a server error
    fail_batch_share: Share = 0  # of OpenAI batches, which fail whole
    is_down: bool = False  # every route of batches and files gives a 503


class Flex(Section, frozen=True):
    """How a simulated provider treats requests for OpenAI's flex tier."""

    slowness: Annotated[float, Meta(gt=0, le=1e6)] = 3  # a factor on an answer's time
    refuse_share: Share = 0  # of them, which get a 429 for lack of capacity


class Phase(Section, frozen=True):
    """A span of time in which the fields in `set` replace a behaviour's own."""

    start: Time
    end: float = inf
    set: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.end > self.start:
            raise ValueError("a phase's `end` must come after its `start`")
        if fixed := self.set.keys() & {"like", "account"}:
            raise ValueError(f"a phase cannot change `{min(fixed)}`")


class Behaviour(Section, frozen=True, kw_only=True):
    """A simulated provider's speed, limits and faults. Times are seconds."""

    like: Literal["openai", "azure", "anthropic", "bedrock", "vllm"] | None = None

    round_trip: Time = 0.02
    first_token: Time = 0.2
    per_prompt_token: Time = 0
    per_output_token: Time = 0.01
    noise: Annotated[float, Meta(ge=0, le=3)] = 0  # sigma of a log-normal factor with mean 1
    output_tokens: Size | Range = 30  # a range is log-uniform
    tail: Annotated[float, Meta(ge=0, le=3)] = 0  # sigma of a log-normal factor on lengths
    reasoning_tokens: dict[str, Size] = msgspec.field(default_factory=dict)  # by effort
    slowness: Annotated[float, Meta(gt=0, le=1e6)] = 1  # a factor on an answer's time

    rpm: PerMinute | None = None
    tpm: PerMinute | None = None
    input_tpm: PerMinute | None = None
    output_tpm: PerMinute | None = None
    enforced_over: Annotated[float, Meta(ge=0.001, le=60)] | None = None  # `rpm` holds this briefly
    output_multiplier: Annotated[float, Meta(ge=1, le=1000)] = 5  # Bedrock's, for Claude to 4.7
    account: str | None = None  # a scenario's providers on one account share their limits
    requests: Limit | None = None
    tokens: Limit | None = None  # the prompt and the answer, charged on arrival
    max_concurrency: Size | None = None  # past it, a 429
    retry_after: bool = True
    limit_headers: bool | None = None  # by default, as that make of provider does

    slots: Size | None = None  # past them, a queue with no bound
    most_slots: Size | None = None  # it scales up to these, by the demand that it sees
    finishes_abandoned: bool = False
    batch_slowdown: Time = 0  # each other running answer adds this share to an answer's time

    cache_tokens: Annotated[int, Meta(gt=0)] | None = None  # the most that its prefix cache holds

    fail_share: Share = 0
    fail_status: Annotated[int, Meta(ge=400, le=599)] = 503
    fail_retry_after: Time | None = None  # the wait that those failures ask for
    hang_share: Share = 0
    cut_share: Share = 0  # of streams, whose connection drops part way
    stall_share: Share = 0  # and that fall silent part way
    pause_share: Share = 0  # and that are held up part way, and then go on
    pause: Time = 10  # the mean of such a pause, which is drawn from an exponential distribution
    # Written out of sight after a stream's first sentence, if it may call a tool or reason.
    hidden_tokens: Size | None = None
    takes_prefill: bool = True  # as Claude did up to 4.5

    batches: Batches | None = None  # these two come before the `Provider`'s own
    flex: Flex | None = None

    phases: Annotated[tuple[Phase, ...], Meta(max_length=200)] = ()

    def __post_init__(self) -> None:
        if self.fail_share + self.hang_share > 1:
            raise ValueError("`fail_share` and `hang_share` add up to more than 1")
        if self.cut_share + self.stall_share > 1:
            raise ValueError("`cut_share` and `stall_share` add up to more than 1")
        if self.most_slots and not (self.slots and self.slots <= self.most_slots):
            raise ValueError("`most_slots` needs `slots`, and may not be fewer")
        has = _LIMITS[self.like]
        for key in _LIMIT_KEYS:
            if getattr(self, key) and key not in has:
                which = f"like {self.like}" if self.like else "with no `like`"
                raise ValueError(
                    f"a provider {which} has no `{key}`; its limits are: {', '.join(has) or 'none'}"
                )
        if (self.rpm and self.requests) or (self.tpm and self.tokens):
            raise ValueError("give `rpm` or `requests`, and `tpm` or `tokens`, but not both")
        if self.enforced_over and not self.rpm:
            raise ValueError("`enforced_over` needs `rpm`")
        for key, value in _VLLM.items() if self.like == "vllm" else ():
            force_setattr(self, key, getattr(self, key) or value)
        if self.phases:
            try:
                self.timeline()
            except msgspec.ValidationError as error:
                raise ValueError(f"in a phase's `set`: {error}") from None

    def timeline(self) -> list[tuple[float, "Behaviour"]]:
        """Each time at which the behaviour changes, from 0, and what it is from then on."""
        edges = {0.0} | {edge for p in self.phases for edge in (p.start, p.end)} - {inf}
        return [(edge, self._at(edge)) for edge in sorted(edges)]

    def _at(self, time: float) -> "Behaviour":
        fields = msgspec.structs.asdict(self)
        for phase in self.phases:
            if phase.start <= time < phase.end:
                fields |= phase.set
        return msgspec.convert(fields | {"phases": ()}, Behaviour)

    def length(self, quantile: float) -> int:
        """The answer length that this share of answers stay under, without reasoning."""
        if isinstance(self.output_tokens, int):
            return self._stretched(self.output_tokens, quantile)
        low, high = self.output_tokens
        return self._stretched(low * pow(high / low, quantile), quantile)

    def thinking(self, quantile: float, effort: str | None) -> int:
        """The reasoning tokens that come before that answer."""
        usual = self.reasoning_tokens.get(effort or "")
        return self._stretched(usual, quantile) if usual else 0

    def _stretched(self, tokens: float, quantile: float) -> int:
        if self.tail:
            tokens *= exp(self.tail * _NORMAL.inv_cdf(min(max(quantile, 1e-6), 1 - 1e-6)))
        return min(max(round(tokens), 1), 1_000_000)

    def prefill(self, prompt_tokens: float) -> float:
        """Seconds for which reading a prompt holds up every answer on the server."""
        return prompt_tokens * self.per_prompt_token * self.slowness if self.like == "vllm" else 0

    def work(self, prompt_tokens: float, output_tokens: float) -> float:
        """Seconds to write that many tokens on an idle server, before noise and besides prefill."""
        reading = 0 if self.like == "vllm" else prompt_tokens * self.per_prompt_token
        return (self.first_token + reading + output_tokens * self.per_output_token) * self.slowness

    def slowdown(self, running: float) -> float:
        """The factor on an answer's time while that many are running."""
        return 1 + self.batch_slowdown * max(running - 1, 0)
