"""Metrics in Prometheus's text format, for any process that serves them."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import inf
from operator import add
from typing import Literal

from msgspec import Struct, field

from .statistics import EndpointStatistics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Sample = tuple[Mapping[str, str], float | None]  # labels, and a value or none to report

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
# Each row is a metric's name, its meaning, and its field of `EndpointStatistics`.
_GAUGES = (
    ("in_flight", "Requests that are sent and not yet ended.", "in_flight"),
    ("queued", "Calls that wait to be sent.", "queued"),
    ("rate_limit", "The tightest limit in force, in requests a second.", "rate_limit"),
    ("concurrency_limit", "The most requests that may be in flight.", "concurrency_limit"),
    ("retry_after_seconds", "The time until it takes every call.", "retry_after"),
)
_COUNTERS = (
    ("requests_total", "Requests that were sent.", "requests"),
    ("successes_total", "Requests that were answered.", "successes"),
    ("failures_total", "Requests that failed, other than by a rate limit.", "failures"),
    ("rate_limited_total", "Requests that met a rate limit.", "rate_limited"),
    ("shed_total", "Calls that failed without being sent.", "shed"),
)
_TOKENS = ("input", "output", "cached", "cache_write", "reasoning")
_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, inf)


class Histogram(Struct):
    """Of times, in seconds."""

    counts: list[int] = field(default_factory=lambda: [0] * len(_SECONDS))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_SECONDS, seconds)] += 1
        self.total += seconds

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram([*map(add, self.counts, other.counts)], self.total + other.total)


def metric(name: str, meaning: str, samples: Iterable[Sample]) -> str:
    """One family. It is a counter if its name ends in `_total`, and otherwise a gauge."""
    kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP seawall_{name} {meaning}\n# TYPE seawall_{name} {kind}\n"]
    lines += (_line(name, labels, value) for labels, value in samples if value is not None)
    return "".join(lines)


def histogram(name: str, meaning: str, rows: Iterable[tuple[Mapping[str, str], Histogram]]) -> str:
    lines = [f"# HELP seawall_{name} {meaning}\n# TYPE seawall_{name} histogram\n"]
    for labels, each in rows:
        for bound, count in zip(_SECONDS, accumulate(each.counts), strict=True):
            bucket = {**labels, "le": str(bound).replace("inf", "+Inf")}
            lines.append(_line(f"{name}_bucket", bucket, count))
        lines.append(_line(f"{name}_sum", labels, each.total))
        lines.append(_line(f"{name}_count", labels, sum(each.counts)))
    return "".join(lines)


def _line(name: str, labels: Mapping[str, str], value: float) -> str:
    pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
    number = repr(float(value)).replace("inf", "Inf")
    return f"seawall_{name}{f'{{{pairs}}}' if pairs else ''} {number}\n"


def endpoint_metrics(statistics: Mapping[str, EndpointStatistics]) -> str:
    """The text for what `runtime.statistics()` gives."""
    rows = [({"endpoint": name, "model": each.model}, each) for name, each in statistics.items()]
    families = [
        metric(f"endpoint_{name}", meaning, ((who, getattr(each, key)) for who, each in rows))
        for name, meaning, key in (*_GAUGES, *_COUNTERS)
    ]
    circuits = (
        (who | {"state": state}, each.state == state)
        for who, each in rows
        for state in ("closed", "open", "half-open", "disabled")
    )
    tokens = (
        (who | {"kind": kind}, getattr(each.usage, f"{kind}_tokens"))
        for who, each in rows
        for kind in _TOKENS
    )
    paused = ((who, each.overload == "paused") for who, each in rows)
    families += (
        metric("endpoint_circuit", "1 for the state that its circuit is in.", circuits),
        metric("endpoint_paused", "1 while it waits out a rate limit or an overload.", paused),
        metric("endpoint_tokens_total", "Input includes the cache, output the reasoning.", tokens),
    )
    return "".join(families)
