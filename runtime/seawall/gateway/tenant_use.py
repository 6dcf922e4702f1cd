"""What each tenant has open at the gateway, and what it and each model have used since it began."""

from collections import Counter, defaultdict

from msgspec import Struct, field

from seawall_machines.config import Config

from ..core.telemetry.prometheus import Histogram
from .request_log import RequestRecord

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

    def count(self, record: RequestRecord, asked: str) -> None:
        """A request that became a call to that model, which its record may name by an alias."""
        use, model = self.of(record.tenant), self.models[asked]
        use.calls += 1
        use.input_tokens += record.input_tokens
        use.output_tokens += record.output_tokens
        if record.cost is not None:
            use.cost = (use.cost or 0.0) + record.cost
        model.durations.observe(record.duration)
        if record.first_token is not None:
            model.first_tokens.observe(record.first_token)
        model.input_tokens += record.input_tokens
        if record.cached_tokens:
            model.cache_hits += 1
            model.cached_tokens += record.cached_tokens
        if record.outcome == "cancelled":
            use.cancelled += 1
        elif record.outcome != "success":
            use.failures += 1
            model.failures += 1
        for attempt in record.attempts:
            if attempt.model != asked and attempt.outcome == "success":
                model.fallbacks += 1
