"""The shape of `seawall.toml`."""

from enum import ReprEnum, StrEnum
from functools import cached_property
from math import inf
from operator import attrgetter
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from .fallback import Count, FallbackConfig

Dialect = str  # the name of a wire API; the runtime has the list, and checks it
Seconds = Annotated[float, Meta(gt=0)]  # `inf` means no limit
Positive = Annotated[int, Meta(gt=0)]
Dollars = Annotated[float, Meta(ge=0, le=1e12)]
OnBreak = Literal["continue", "restart", "raise"]  # after a stream's first content
PrefillName = Literal["last_turn", "continue_final_message", "prefix", "none"]
CheaperTier = Literal["batch", "flex"]
Cloud = Literal["bedrock", "bedrock-mantle", "vertex", "azure", "none"]
OutputLimitName = Literal["max_tokens", "max_completion_tokens"]
GroupName = Annotated[str, Meta(min_length=1)]
ATTEMPT_TIMEOUT = 3600.0  # any other also replaces what is learned of a stream's pauses
LONGEST_TENANT = 256  # characters of a name
MOST_ALIAS_STEPS = 16  # from an alias, through others, to a model


class _DefaultNumber(float, ReprEnum):
    """A value that the user did not write, which means less than the same one written out."""

    WEIGHT = 1.0
    TIMEOUT = ATTEMPT_TIMEOUT
    __repr__ = float.__repr__


class _DefaultText(StrEnum):
    DIALECT = "openai"
    __repr__ = str.__repr__


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of a file that users write."""


class Limits(Section, frozen=True, kw_only=True):
    """What an endpoint, a limit group or a tenant can declare."""

    max_concurrency: Positive | None = None
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    input_tokens_per_minute: Positive | None = None
    output_tokens_per_minute: Positive | None = None

    @property
    def has_limits(self) -> bool:
        return any(_LIMITS(self))


_LIMITS = attrgetter(*Limits.__struct_fields__)


class Price(Section, frozen=True):
    """USD for a million tokens. Reading and writing the cache cost as input does, unless given."""

    input: Dollars
    output: Dollars | None = None  # only a model for embeddings has none
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None
    above: Count = 0  # a tier's rates hold for prompts of more tokens than this
    tiers: tuple["Price", ...] = ()
    service_tier: str = ""  # a tier's rates hold for answers in this one
    cache_write_1h: Dollars | None = None
    audio_input: Dollars | None = None
    audio_output: Dollars | None = None
    image_input: Dollars | None = None
    image_output: Dollars | None = None
    video_input: Dollars | None = None
    # These are fees, in USD each.
    request: Dollars = 0.0
    web_search: Dollars | None = None
    file_search: Dollars | None = None
    generated_image: Dollars | None = None
    hosted_tool: Dollars | None = None


class Budget(Section, frozen=True):
    """What a tenant may spend in each day, week or month."""

    usd: Dollars
    per: Literal["day", "week", "month"]  # of the calendar, by UTC; a week begins on Monday
    overdraft: Dollars = 0.0  # that each process may spend while the store does not answer


class TenantConfig(Limits, frozen=True, kw_only=True):
    """A `[tenants.NAME]` table: its weight, limits and budget, and its rights at the gateway."""

    weight: Annotated[float, Meta(ge=1e-3, le=1e6)] = 1.0
    max_queue: Count = 100_000  # calls of each priority that wait for its own limits
    budget: Budget | None = None
    models: list[str] | None = None  # that its key may ask for, and its calls fall back to
    # Only the gateway reads the rest.
    key_env: str | None = None
    highest_class: str = "foreground"
    stored_state: Literal["own", "any"] = "own"  # what its requests may name at a provider

    @property
    def is_grant(self) -> bool:
        """Whether it gives a right, which removing it takes away. Limits alone give none."""
        return bool(self.budget or self.key_env)


class EndpointConfig(Limits, frozen=True, kw_only=True):
    """An `[endpoints.NAME]` table: one model at one address."""

    base_url: str = ""  # required, unless its provider gives it
    provider: str | None = None  # a `[providers.NAME]` table, which loading merges into this one
    enabled: bool = True  # if not, nothing is sent to it, and all that names it stays valid
    model: str = ""  # the name that callers ask for; by default the endpoint's
    upstream_model: str = ""  # the name that the provider knows; by default `model`
    dialect: Dialect = _DefaultText.DIALECT
    api_key_env: str | None = None
    api_key_header: str | None = None  # by default, the one that the provider expects
    # By default, the one that the base URL's host belongs to.
    cloud: Cloud | None = None
    headers: dict[str, str] = {}
    params: dict[str, Any] = {}  # set on every request, over the caller's
    drop_params: list[str] = []
    max_tokens_param: OutputLimitName | None = None
    attempt_timeout: Seconds = _DefaultNumber.TIMEOUT
    prefill: PrefillName | None = None  # how it goes on with a broken answer; by default, its usual
    weight: Annotated[float, Meta(gt=0, le=1e9)] = _DefaultNumber.WEIGHT
    max_queue: Count = 100_000  # waiting calls of each priority
    limit_group: GroupName | None = None
    # Loading turns "PROVIDER/MODEL", or nothing, into the listed price where there is one.
    price: Price | str | None = None
    context_window: Positive | None = None  # it bounds what a budget reserves
    # A provider's service, which one client cannot slow. Loading goes by its host and its price.
    hosted: bool | None = None
    cache_marks: bool | None = None  # Seawall may ask it to cache a prompt; by default, if Claude
    cheaper_tiers: list[CheaperTier] | None = None  # that `within` may use; by default, its usual

    @property
    def has_set_weight(self) -> bool:
        return self.weight is not _DefaultNumber.WEIGHT

    def __repr__(self) -> str:
        # Headers and the rest of the URL may hold keys.
        return f"EndpointConfig(model={self.model!r}, dialect={self.dialect!r}, ...)"

    def __rich_repr__(self) -> list[tuple[str, str]]:
        return [("model", self.model), ("dialect", self.dialect)]


class ProviderConfig(Section, frozen=True, kw_only=True):
    """A `[providers.NAME]` table: what its endpoints share. The keys are an endpoint's."""

    base_url: str
    models: list[Annotated[str, Meta(min_length=1)]] = []  # each gets an endpoint, "NAME/MODEL"
    enabled: bool = True  # if not, none of its endpoints is
    dialect: Dialect | None = None
    api_key_env: str | None = None
    api_key_header: str | None = None
    cloud: Cloud | None = None
    headers: dict[str, str] = {}  # an endpoint's add to these, as they do to the next two
    params: dict[str, Any] = {}
    drop_params: list[str] = []
    max_tokens_param: OutputLimitName | None = None
    attempt_timeout: Seconds | None = None
    prefill: PrefillName | None = None
    limit_group: GroupName | None = None
    hosted: bool | None = None
    cache_marks: bool | None = None
    cheaper_tiers: list[CheaperTier] | None = None

    def __repr__(self) -> str:
        return f"ProviderConfig(models={self.models!r}, ...)"  # as for an endpoint

    def __rich_repr__(self) -> list[tuple[str, list[str]]]:
        return [("models", self.models)]


class RequestClass(Section, frozen=True, kw_only=True):
    """A priority and its timeouts. What is unset is as in its built-in namesake, or foreground."""

    priority: int | None = None
    timeout: Seconds | None = None
    max_wait: Annotated[float, Meta(ge=0)] | None = None
    spill_after: Annotated[float, Meta(ge=0)] | None = None
    hedge_after: Seconds | None = None
    max_consecutive_overload_retries: Count | None = None
    fallback_on_overload_exhaustion: bool | None = None
    on_break: OnBreak | None = None


class ContextOverflow(Section, frozen=True, kw_only=True):
    """How a call that overflows the context window tries again with a smaller `max_tokens`."""

    reduction_factor: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    min_max_tokens: Positive = 256


class RetryPolicy(Section, frozen=True, kw_only=True):
    """The `[retry_policy]` table: request classes, and what to do when a request overflows."""

    request_classes: dict[str, RequestClass] = {}
    context_overflow: ContextOverflow | None = None


class GatewayConfig(Section, frozen=True, kw_only=True):
    operator_key_env: str | None = None  # for metrics and statistics
    require_keys: bool = False  # let nobody in without a key, even before any key exists
    hosts: list[str] = []  # names that clients may use, besides localhost and IP addresses
    max_body_bytes: Positive = 32 * 2**20
    max_connections: Positive = 10_000
    max_embedding_inputs: Positive = 2048  # texts in one request, which is OpenAI's limit too
    ping_interval: Annotated[float, Meta(ge=0.01, le=3600)] = 10.0


class Config(Section, frozen=True, kw_only=True, dict=True):
    """A whole config, with the tables of `seawall.toml` as its fields."""

    endpoints: dict[str, EndpointConfig] = {}
    providers: dict[str, ProviderConfig] = {}  # loading merges them into the endpoints
    aliases: dict[str, str] = {}  # other names for models
    fallback: FallbackConfig = FallbackConfig()
    retry_policy: RetryPolicy = RetryPolicy()
    limit_groups: dict[str, Limits] = {}
    tenants: dict[str, TenantConfig] = {}
    gateway: GatewayConfig = GatewayConfig()

    def model_of(self, name: str) -> str:
        """The model that an alias stands for. Any other name is given back as it is."""
        for _ in range(MOST_ALIAS_STEPS):
            if name not in self.aliases:
                break
            name = self.aliases[name]
        return name

    def names_for(self, tenant: TenantConfig | None = None) -> dict[str, str]:
        """Each name that the tenant, or anyone, may ask for, and the model that it stands for."""
        listed = tenant.models if tenant else None
        if listed is None:
            listed = [each.model for each in self.endpoints.values()]
        models = {model: model for model in map(self.model_of, listed)}
        aliases = {name: self.model_of(name) for name in self.aliases}
        return models | {name: model for name, model in aliases.items() if model in models}

    @cached_property
    def resolved(self) -> "Config":
        """With models in place of aliases, in its lists of fallbacks and its tenants' `models`."""
        if not self.aliases:
            return self
        tenants = {
            name: replace(each, models=each.models and [*map(self.model_of, each.models)])
            for name, each in self.tenants.items()
        }
        return replace(self, fallback=self.fallback.renamed(self.model_of), tenants=tenants)


class Policy(Struct, frozen=True):
    """A request class with its defaults filled in."""

    name: str
    priority: int = 100
    timeout: float = 600.0
    max_wait: float = 90.0
    spill_after: float = 2.0
    hedge_after: float | None = None  # half of the call's timeout
    max_consecutive_overload_retries: float = inf
    fallback_on_overload_exhaustion: bool = True
    on_break: OnBreak | None = None  # continue, but only where the same model can do so exactly


FOREGROUND = Policy("foreground")
BACKGROUND = Policy("background", priority=0, timeout=inf, max_wait=inf, spill_after=inf)


def policies(retry_policy: RetryPolicy) -> dict[str, Policy]:
    """Every request class that calls may name."""
    known = {policy.name: policy for policy in (FOREGROUND, BACKGROUND)}
    return known | {
        name: replace(
            known.get(name, FOREGROUND),
            name=name,
            **{key: value for key, value in asdict(given).items() if value is not None},
        )
        for name, given in retry_policy.request_classes.items()
    }
