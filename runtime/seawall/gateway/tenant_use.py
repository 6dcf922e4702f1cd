"""What each tenant has open at the gateway, and what it and each model have used since it began."""

from collections import Counter, defaultdict

from msgspec import Struct, field

from seawall_machines.config import Config

from ..core.telemetry.events import CallEnded, Event
from ..core.telemetry.prometheus import Histogram

MAX_TENANTS = 10_000  # with no keys, clients choose the names; any more share one row
OTHERS = "(others)"


class TenantUse(Struct):
    open: int = 0  # requests
    held_bytes: int = 0  # of their bodies
    calls: int = 0
    failures: int = 0
    cancelled: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None  # USD, of the attempts that had a price


class ModelUse(Struct):
    """Of the calls that asked for it."""

    durations: Histogram = field(default_factory=Histogram)
    first_tokens: Histogram = field(default_factory=Histogram)
    failures: int = 0
    fallbacks: int = 0
    cache_hits: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0


class Tally:
    def __init__(self) -> None:
        self.tenants: dict[str, TenantUse] = {}  # calls with no tenant are under ""
        self.refused: Counter[int | None] = Counter()  # by status
        self.models: defaultdict[str, ModelUse] = defaultdict(ModelUse)  # a config has named each
        self.failed_reloads = 0
        self.stale_config: Config | None = None  # the one that the latest of those left in force

    def of(self, tenant: str | None) -> TenantUse:
        name = tenant or ""
        if name not in self.tenants:
            name = name if len(self.tenants) < MAX_TENANTS else OTHERS
            self.tenants.setdefault(name, TenantUse())
        return self.tenants[name]

    def hear(self, event: Event) -> None:
        if type(event) is CallEnded:
            use, model = self.of(event.tenant), self.models[event.model]
            use.calls += 1
            model.durations.observe(event.latency)
            if event.first_content is not None:
                model.first_tokens.observe(event.first_content)
            if event.outcome == "failure":
                use.failures += 1
                model.failures += 1
            elif event.outcome == "cancelled":
                use.cancelled += 1
            for attempt in event.attempts:
                usage = attempt.usage
                use.input_tokens += usage.input_tokens
                use.output_tokens += usage.output_tokens
                if usage.cost is not None and attempt.is_billed:
                    use.cost = (use.cost or 0.0) + usage.cost
                if attempt.outcome == "success":
                    model.fallbacks += attempt.model != event.model
                    model.cache_hits += usage.cached_tokens > 0
                    model.input_tokens += usage.input_tokens
                    model.cached_tokens += usage.cached_tokens
