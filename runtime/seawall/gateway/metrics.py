"""The gateway's page for Prometheus. No label has a value that a key's holder can choose."""

from collections.abc import Iterator

from ..core.calls.runtime import Runtime, bookkeeper_of
from ..core.telemetry.prometheus import CONTENT_TYPE, Histogram, endpoint_metrics, histogram, metric
from .calls import Response
from .pages import tenant_statistics
from .tenant_use import Tally

# Each row is a metric's name, its meaning, and its field.
_TENANTS = (
    ("open", "Requests that are open at the gateway.", "open"),
    ("queued", "Calls that wait for the tenant's own limits.", "queued"),
    ("calls_total", "Calls that have ended.", "calls"),
    ("failures_total", "Calls that failed.", "failures"),
    ("cancelled_total", "Calls that were cancelled.", "cancelled"),
    ("input_tokens_total", "Of every attempt.", "input_tokens"),
    ("output_tokens_total", "Of every attempt.", "output_tokens"),
    ("cost_dollars_total", "Of the attempts that had a price.", "cost"),
)
_BUDGETS = (
    ("budget_dollars", "What it may spend in a period.", "usd"),
    ("budget_left_dollars", "What is left of that, after every process's spending.", "left"),
)
_MODELS = (
    ("failures_total", "Calls for the model that failed.", "failures"),
    ("fallbacks_total", "Calls for the model that another model answered.", "fallbacks"),
    ("cache_hits_total", "Calls that read from a provider's cache.", "cache_hits"),
    ("input_tokens_total", "Of every attempt.", "input_tokens"),
    ("cached_tokens_total", "The part of those that a cache gave.", "cached_tokens"),
)


def metrics_page(runtime: Runtime, tally: Tally, has_keys: bool, dropped: int) -> Response:
    """`has_keys` says that the store's keys can be read. `dropped` counts the log's lost lines."""
    refused = (({"status": str(status)}, count) for status, count in tally.refused.items())
    is_up = has_keys and bookkeeper_of(runtime).is_well
    is_stale = tally.stale_config is runtime.config
    families = (
        *_by_tenant(runtime, tally),
        *_by_model(tally),
        metric("gateway_refused_total", "Requests that the gateway turned away itself.", refused),
        metric("store_up", "1 while the store of spending and keys answers.", [({}, is_up)]),
        metric("config_reload_failed", "1 if the latest reload failed.", [({}, is_stale)]),
        metric("config_reload_failures_total", "Failed reloads.", [({}, tally.failed_reloads)]),
        metric("log_dropped_total", "Lines that the log's reader did not take.", [({}, dropped)]),
        endpoint_metrics(runtime.statistics()),
    )
    return Response(200, {"content-type": CONTENT_TYPE}, "".join(families).encode())


def _by_tenant(runtime: Runtime, tally: Tally) -> Iterator[str]:
    uses = tenant_statistics(runtime, tally).items()
    for name, meaning, field in _TENANTS:
        yield metric(f"tenant_{name}", meaning, (({"tenant": n}, use[field]) for n, use in uses))
    balances = bookkeeper_of(runtime).balances().items()
    for name, meaning, field in _BUDGETS:
        samples = (({"tenant": who}, getattr(each, field)) for who, each in balances)
        yield metric(f"tenant_{name}", meaning, samples)


def _by_model(tally: Tally) -> Iterator[str]:
    rows = [({"model": name}, use) for name, use in tally.models.items()]
    for name, meaning, field in _MODELS:
        yield metric(f"model_{name}", meaning, ((who, getattr(use, field)) for who, use in rows))
    durations = [(who, use.durations) for who, use in rows]
    yield histogram("model_call_seconds", "From a call's arrival to its end.", durations)
    first_tokens = [(who, use.first_tokens) for who, use in rows]
    yield histogram("model_first_token_seconds", "To a stream's first content.", first_tokens)
    whole = sum((each for _, each in durations), Histogram())
    yield histogram("call_seconds", "From a call's arrival to its end.", [({}, whole)])
