"""The figures that reports show and requirements name, and the parts of a run that have them."""

from collections.abc import Callable
from math import floor
from typing import Any

from msgspec import Struct

from seawall_machines.money.dollars import dollars

from ..harness.result import ClassResult, Result


class Unit(Struct, frozen=True):
    show: Callable[[float], str]
    written: dict[str, float]  # how a bound may be written, and what multiplies its number then


def _percent(share: float) -> str:
    # Rounded down, so that 100% means that none was lost.
    return f"{floor(share * 1000 + 1e-9) / 10:.1f}".removesuffix(".0") + "%"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.{2 if seconds < 10 else 1 if seconds < 100 else 0}f} s"


SHARE = Unit(_percent, {"{}": 1, "{}%": 0.01})
SECONDS = Unit(_seconds, {"{}": 1, "{}s": 1, "{}ms": 0.001})
DOLLARS = Unit(dollars, {"{}": 1, "${}": 1})
COUNT = Unit("{:,.0f}".format, {"{}": 1})
RATIO = Unit("{:.2f}".format, {"{}": 1})


class Figure(Struct, frozen=True):
    unit: Unit
    of: Callable[[Any], float | None]  # None where a run has no such figure
    unless: str = "there were no calls"  # why it may be None
    in_parts: bool = True  # or else only a whole run has it


def _over(amount: float | None, whole: float) -> float | None:
    return amount / whole if whole and amount is not None else None


_UNANSWERED = "no call was answered"
_UNPRICED = "an endpoint has no price"
FIGURES = {
    "answered": Figure(SHARE, lambda r: _over(r.answered, r.offered)),
    "p50": Figure(SECONDS, lambda r: r.p50, _UNANSWERED),
    "p95": Figure(SECONDS, lambda r: r.p95, _UNANSWERED),
    "p99": Figure(SECONDS, lambda r: r.p99, _UNANSWERED),
    "mean": Figure(SECONDS, lambda r: r.mean, _UNANSWERED),
    "cost": Figure(DOLLARS, lambda r: r.cost, _UNPRICED),
    "cost_per_answer": Figure(
        DOLLARS, lambda r: _over(r.cost, r.answered), f"{_UNPRICED}, or {_UNANSWERED}"
    ),
    "offered": Figure(COUNT, lambda r: r.offered),
    "lost": Figure(COUNT, lambda r: r.offered - r.answered),
    "attainable": Figure(SHARE, lambda r: _over(r.attainable, r.offered)),
    "attained": Figure(SHARE, lambda r: _over(r.answered, r.attainable), "none was attainable"),
    "tasks": Figure(COUNT, lambda r: r.tasks),
    "tasks_finished": Figure(SHARE, lambda r: _over(r.tasks_finished, r.tasks)),
    "wasted": Figure(SHARE, lambda r: _over(r.wasted, r.answered), _UNANSWERED),
    "cached_share": Figure(SHARE, lambda r: r.cached_share, "no provider read a prompt"),
    "calls_per_answer": Figure(RATIO, lambda r: r.calls_per_answer, _UNANSWERED, False),
    "tokens": Figure(COUNT, lambda r: r.tokens, in_parts=False),
    "finish_time": Figure(SECONDS, lambda r: r.finish_time, "no burst was finished", False),
    "calls_in_fault": Figure(COUNT, lambda r: r.calls_in_fault, "there was no fault", False),
    "recovery_time": Figure(SECONDS, lambda r: r.recovery_time, "no recovery was seen", False),
}


def parts_of(result: Result) -> dict[str, dict[str, ClassResult]]:
    """Each way to divide the calls, by the word for one part."""
    return {
        "class": result.classes,
        "model": result.models,
        "load": result.loads,
        "tenant": result.tenants,
    }
