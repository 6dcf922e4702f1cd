"""What a comparison shows, as rows and sentences that both the terminal and the page lay out."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec import Struct

from ..bench.comparison import Comparison, Entry
from ..bench.figures import COUNT, DOLLARS, FIGURES, SECONDS, SHARE, parts_of
from ..harness.result import ClassResult, Result
from ..harness.summary import last_fault

# What users felt comes first.
COLUMNS = {
    "answered": "Answered",
    "tasks_finished": "Tasks",
    "p50": "p50",
    "p95": "p95",
    "p99": "p99",
    "cost": "Cost",
    "cached_share": "Cached",
    "lost": "Lost",
    "attainable": "Attainable",
    "calls_per_answer": "Calls/answer",
}
MOST_TENANTS = 5
_LOSSES = {
    "LATE": "not answered in time",
    "UNFINISHED": "still open when the scenario ended (give a `deadline` or a `drain`)",
    "TIMEOUT": "timed out",
    "OVERLOADED": "shed, as they could not be served in time or the queue was full",
    "RATE_LIMIT": "stopped by a provider's rate limit",
    "CIRCUIT_OPEN": "not sent to a provider that was down",
    "MODEL_ERROR": "failed at the provider",
    "BUDGET_SPENT": "refused, as their tenant's budget was spent",
    "NOT_REACHED": "later turns that their sessions never came to",
}


class Row(Struct, frozen=True):
    client: str
    cells: dict[str, str]  # by figure: the mean of the seeds
    spreads: dict[str, str]  # from the least to the most, where the seeds differ


def columns(comparison: Comparison) -> dict[str, str]:
    """The headings by figure. Tasks and caches have theirs only on a day that has any."""
    results = [result for entry in comparison.entries.values() for result in entry.results]
    is_shown = {
        "tasks_finished": _has_tasks(results),
        "cached_share": any(result.cached_share for result in results),
    }
    return {name: heading for name, heading in COLUMNS.items() if is_shown.get(name, True)}


def _has_tasks(results: Sequence[Result]) -> bool:
    return any(result.tasks < result.offered for result in results)


def mean(name: str, parts: Sequence[ClassResult]) -> float | None:
    values = _values(name, parts)
    return fmean(values) if values else None


def _values(name: str, parts: Sequence[ClassResult]) -> list[float]:
    figure = FIGURES[name]
    found = [figure.of(part) for part in parts if figure.in_parts or isinstance(part, Result)]
    if figure.unit is DOLLARS and None in found:  # the other seeds are not a fair sample
        return []
    return [value for value in found if value is not None]


def row(client: str, parts: Sequence[ClassResult]) -> Row:
    cells, spreads = {}, {}
    for name in COLUMNS:
        show, values = FIGURES[name].unit.show, _values(name, parts)
        cells[name] = show(fmean(values)) if values else "-"
        if values and (least := show(min(values))) != (most := show(max(values))):
            spreads[name] = f"{least.rstrip('% s')}-{most.lstrip('$')}"
    return Row(client, cells, spreads)


def overall(comparison: Comparison) -> list[Row]:
    return [row(client, entry.results) for client, entry in comparison.entries.items()]


def by_part(comparison: Comparison) -> Iterator[tuple[str, list[Row]]]:
    """A row for each client, under each class, model, load and tenant that is not the whole."""
    parts: dict[str, dict[str, list[ClassResult]]] = defaultdict(lambda: defaultdict(list))
    for client, entry in comparison.entries.items():
        for result in entry.results:
            for title, part in _shown_parts(result):
                parts[title][client].append(part)
    for title, clients in parts.items():
        yield title, [row(client, seeds) for client, seeds in clients.items()]


def _shown_parts(result: Result) -> Iterator[tuple[str, ClassResult]]:
    for word, parts in parts_of(result).items():
        if word == "tenant" and len(parts) > MOST_TENANTS:
            yield "the worst-served tenant", min(parts.values(), key=_service)
            continue
        for name, part in sorted(parts.items()):
            if part.offered < result.offered:
                yield (name if word == "class" else f"{word}:{name}"), part


def _service(part: ClassResult) -> tuple[float, float]:
    return part.answered / part.offered, -(part.p95 or 0)


def extent(comparison: Comparison) -> str:
    """How much was asked."""
    results = next(iter(comparison.entries.values())).results
    offered, duration = fmean(r.offered for r in results), comparison.scenario.duration
    seconds, unit = time_unit(duration)
    said = f"{COUNT.show(offered)} calls in {duration / seconds:.3g} {unit}."
    if _has_tasks(results):
        said += f" They make up {COUNT.show(fmean(r.tasks for r in results))} tasks."
    if any(r.cost is None for entry in comparison.entries.values() for r in entry.results):
        said += " Cost needs a price on each endpoint."
    return said


def time_unit(seconds: float) -> tuple[int, str]:
    """The unit in which that long a time reads best: its seconds, and its name."""
    return (3600, "h") if seconds >= 3 * 3600 else (60, "min") if seconds >= 180 else (1, "s")


def explanation(comparison: Comparison, entry: Entry) -> Iterator[str]:
    """Why calls were lost, what was attainable, and how bursts and faults went."""
    results = entry.results
    losses = sum((Counter(result.failures) for result in results), Counter[str]())
    if losses:
        reasons = (
            f"{_count(count / len(results))} {_LOSSES.get(code, f'failed with {code}')}"
            for code, count in losses.most_common()
        )
        yield f"Lost {_count(losses.total() / len(results))}: {'; '.join(reasons)}."
        if (attained := mean("attained", results)) is not None:
            yield _attained(attained)
        if wasted := mean("wasted", results):
            yield f"{SHARE.show(wasted)} of its answers went to tasks that did not finish."
    else:
        yield "Lost none."
    if ideal := [result.ideal_time for result in results if result.ideal_time]:
        took = _each_time([result.finish_time for result in results])
        went = f"took {took}" if took else "was not finished"
        yield f"The burst {went}, where the ideal is {SECONDS.show(fmean(ideal))}."
    if (in_fault := mean("calls_in_fault", results)) is not None:
        yield f"Calls sent into the fault: {COUNT.show(in_fault)}."
    if in_fault and last_fault(comparison.scenario):
        recovery = _each_time([result.recovery_time for result in results])
        yield f"It recovered in {recovery}." if recovery else "No recovery was seen."


def _attained(share: float) -> str:
    if share <= 1:
        return f"It answered {SHARE.show(share)} of what was attainable."
    return "It answered more than the ideal client, which takes calls in order and is no ceiling."


def _count(mean: float) -> str:
    return f"{mean:.2g}" if mean < 10 else COUNT.show(mean)


def _each_time(times: list[float | None]) -> str | None:
    """The mean, if every seed has a time."""
    known = [time for time in times if time is not None]
    return SECONDS.show(fmean(known)) if len(known) == len(times) else None


def judgements(entry: Entry) -> Iterator[tuple[bool | None, str]]:
    """Each requirement's verdict, and the highest load, which neither holds nor fails."""
    for verdict in entry.verdicts:
        yield verdict.holds, f"{verdict.requirement}: {verdict.said}"
    if not (found := entry.highest_load):
        return
    if found.holds_at:
        offered = fmean(result.offered for result in entry.results) * found.holds_at
        said = (
            f"Highest load: {found.holds_at:g} times this one, about {COUNT.show(offered)} calls."
        )
    else:
        said = "Highest load: none was found."
    if failure := found.failure:
        yield (
            None,
            f"{said} At {found.fails_at:.3g} times, {failure.requirement} fails: {failure.said}.",
        )
    else:
        yield None, f"{said} No more was tried."
