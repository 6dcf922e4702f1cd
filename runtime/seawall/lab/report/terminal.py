"""A comparison as text for a terminal."""

from collections.abc import Collection, Iterator, Sequence
from textwrap import fill

from ..bench.comparison import Comparison
from .charts import printable
from .findings import Row, by_part, columns, explanation, extent, judgements, overall

WIDTH = 100
_VERDICTS = {True: "holds  ", False: "FAILS  ", None: " " * 7}


def text(comparison: Comparison) -> str:
    scenario, entries = comparison.scenario, comparison.entries
    shown = columns(comparison)
    whole = [["", *shown.values()], *_cells(overall(comparison), shown, "")]
    parts: list[list[str]] = []
    for title, rows in by_part(comparison):
        parts += [title], *_cells(rows, shown, "  ")
    table = [printable(f"  {line}") for line in aligned(whole + parts)]
    lines = [printable(f"{scenario.name}: {scenario.description}".removesuffix(": "))]
    lines += f"  {extent(comparison)}", *(_wrap(f"Note: {each}") for each in comparison.caveats)
    lines += "", *table[: len(whole)], ""
    lines += (_wrap(f"{c}: {' '.join(explanation(comparison, e))}") for c, e in entries.items())
    if parts:
        lines += "", table[0], *table[len(whole) :]
    if judged := [(client, *each) for client, e in entries.items() for each in judgements(e)]:
        lines += (
            "",
            *(_wrap(f"{_VERDICTS[holds]}{client}: {said}", 11) for client, holds, said in judged),
        )
    return "\n".join(lines)


def _cells(rows: Sequence[Row], names: Collection[str], indent: str) -> Iterator[list[str]]:
    for row in rows:
        yield [indent + row.client, *(row.cells[name] for name in names)]
        if row.spreads:
            yield [f"{indent}  range", *(row.spreads.get(name, "") for name in names)]


def aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """Names on the left and figures on the right. A row of one cell is a heading."""
    widths = [max(map(len, column)) for column in zip(*(r for r in table if r[1:]), strict=True)]
    for name, *cells in table:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()


def _wrap(words: str, hanging: int = 4) -> str:
    return fill(printable(words), WIDTH, initial_indent="  ", subsequent_indent=" " * hanging)
