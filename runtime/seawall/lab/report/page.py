"""Comparisons as one page."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from ..bench.comparison import Comparison
from .findings import Row, by_part, columns, explanation, extent, judgements, mean, overall, row
from .markup import aside, document, grid, table
from .timelines import Timelines, colours

_VERDICTS = {True: '<span class="holds">holds</span> ', False: '<span class="fails">fails</span> '}
_ON_CARDS = "tasks_finished", "p50", "p95", "p99", "cost", "cached_share"
_KEY = (
    "Latency is of the answered calls. Attainable is the share that an ideal client would answer, "
    "knowing every limit and fault in advance and taking calls in order. Backoff retries each call "
    "by itself, as the openai SDK does."
)
_MORE_KEYS = {
    "tasks_finished": "Tasks is the share of them that had every turn answered.",
    "cached_share": "Cached is the share of the prompts' tokens that providers read from a cache.",
}


def page(comparisons: Sequence[Comparison], subtitle: str) -> str:
    sections = [
        f'<section id="s{number}">{"".join(_section(comparison))}</section>'
        for number, comparison in enumerate(comparisons)
    ]
    overview = _overview(comparisons) if len(comparisons) > 1 else ""
    return document("seawall bench", subtitle, overview + "".join(sections))


def _overview(comparisons: Sequence[Comparison]) -> str:
    def cell(comparison: Comparison, client: str) -> str:
        entry = comparison.entries[client]
        cells = row(client, entry.results).cells
        verdict = _VERDICTS[all(each.holds for each in entry.verdicts)] if entry.verdicts else ""
        rest = f"p95 {cells['p95']}" + f", {cells['cost']}" * (cells["cost"] != "-")
        if "tasks_finished" in columns(comparison):
            rest += f", {cells['tasks_finished']} of tasks"
        return (
            f"<b>{cells['answered']}</b> {verdict}{_bar(comparison, client)}<small>{rest}</small>"
        )

    rows = (
        [
            f'<a href="#s{n}">{escape(each.scenario.name)}</a>',
            *(cell(each, c) for c in each.entries),
        ]
        for n, each in enumerate(comparisons)
    )
    shown = table(["Scenario", *comparisons[0].entries], rows)
    return f'<section class="overview"><h2>Calls answered in time</h2>{shown}</section>'


def _section(comparison: Comparison) -> Iterator[str]:
    scenario, whole = comparison.scenario, overall(comparison)
    yield f"<h2>{escape(scenario.name)}</h2>"
    yield from map(aside, filter(None, (scenario.description, extent(comparison))))
    yield from (f'<p class="caveat">{escape(each)}</p>' for each in comparison.caveats)
    yield f'<div class="cards">{"".join(_card(comparison, each) for each in whole)}</div>'
    shown = columns(comparison)
    rows = [_cells(each, shown) for each in whole]
    for title, part in by_part(comparison):
        rows += [escape(title)], *(_cells(each, shown) for each in part)
    key = " ".join([_KEY, *(said for name, said in _MORE_KEYS.items() if name in shown)])
    yield f"<h3>Figures</h3>{table(['', *shown.values()], rows)}{aside(key)}"
    results = next(iter(comparison.entries.values())).results
    seed = f", with seed {results[0].seed}" * (len(results) > 1)
    for heading, charts in Timelines(comparison).groups().items():
        if charts:
            yield f"<h3>{heading}{seed}</h3>{grid(charts)}"


def _card(comparison: Comparison, whole: Row) -> str:
    client, entry = whole.client, comparison.entries[whole.client]
    felt = "".join(
        f"<div><dt>{heading}</dt><dd>{whole.cells[name]}</dd></div>"
        for name, heading in columns(comparison).items()
        if name in _ON_CARDS
    )
    verdicts = "".join(
        f"<p>{'' if holds is None else _VERDICTS[holds]}{escape(said)}</p>"
        for holds, said in judgements(entry)
    )
    spread = (
        f"<small>{each} over the seeds</small>" if (each := whole.spreads.get("answered")) else ""
    )
    return (
        f'<div class="card" style="--colour:{colours(comparison)[client]}">'
        f"<h4>{escape(client)}</h4><strong>{whole.cells['answered']}</strong> answered in time"
        f"{spread}{_bar(comparison, client)}<dl>{felt}</dl>"
        f"<p>{escape(' '.join(explanation(comparison, entry)))}</p>{verdicts}</div>"
    )


def _cells(shown: Row, names: Iterable[str]) -> list[str]:
    return [escape(shown.client), *(_cell(shown, name) for name in names)]


def _cell(shown: Row, name: str) -> str:
    spread = shown.spreads.get(name)
    return shown.cells[name] + (f"<small>{spread}</small>" if spread else "")


def _bar(comparison: Comparison, client: str) -> str:
    share = mean("answered", comparison.entries[client].results) or 0
    style = f"width:{share:.1%};--colour:{colours(comparison)[client]}"
    return f'<span class="bar"><i style="{style}"></i></span>'
