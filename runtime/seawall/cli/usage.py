"""`seawall usage`: what was spent, and by whom."""

import re
import sys
from datetime import date
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import App, Parameter
from rich.cells import cell_len

from seawall_machines.failures.errors import ValidationError
from seawall_machines.money.dollars import dollars
from seawall_machines.money.labels import OTHERS

from ..durability.tables.sheets import write_sheet
from ..stores import open_store
from ..stores.chargeback import TAG, USUAL, Query, Spending
from ..stores.places import default_store
from .terminal import Flag, safe, safe_line

_COUNTS = ("attempts", "input_tokens", "cached_tokens", "output_tokens", "unpriced")
_MOST_DOLLARS = 1e12
_IN_TAGS = str.maketrans({"%": "%25", ",": "%2C", "=": "%3D"})
# A spreadsheet takes it for a number or a date, such as 007, and would not write it back the same.
_WOULD_CHANGE = re.compile(r"(?s)'.*|(?![1-9]\d{0,14}\Z)(?=.*\d)[\d\s+\-.,:/eE%$()]+").fullmatch


usage = App(name="usage")


@usage.default
async def show(
    *,
    by: Annotated[list[str] | None, Parameter(consume_multiple=True, negative="")] = None,
    since: date | None = None,
    until: date | None = None,
    month: str | None = None,
    tenant: str | None = None,
    config: Path | None = None,
    store: str | None = None,
    json: Flag = False,
    csv: Flag = False,
) -> None:
    """Show what was spent, by day, tenant, model, endpoint, key, user or tag.

    Parameters
    ----------
    by
        What to keep apart: day, tenant, model, endpoint, key, user, tag:NAME for one tag, or tag
        for all of them. By default, the first three.
    since
        The first day to count, by UTC, such as 2027-01-31.
    until
        The last day to count.
    month
        Count only this month, such as 2027-01.
    tenant
        Count only this tenant.
    config
        The config file whose store to read.
    store
        A SQLite file, or a Redis or Postgres URL. By default $SEAWALL_STORE, or seawall.db beside
        the config.
    json
        Print JSON.
    csv
        Print CSV.
    """
    if json and csv:
        raise ValidationError("give --json or --csv, not both")
    if month is not None and (since or until):
        raise ValidationError("give --month, or --since and --until, not both")
    if month is not None and not re.fullmatch(r"(?!0000)[0-9]{4}-(0[1-9]|1[0-2])", month):
        raise ValidationError(f"--month takes a month such as 2027-01, not {month!r:.60}")
    query = Query.of(month or since, month or until, by or None, tenant)
    async with open_store(_existing(store, config)).spending() as opened:
        rows = await opened.read(query)
    labels = sorted(query.by, key=(*USUAL, *query.by).index)
    names = ["tags" if each == "tag" else each for each in labels]
    rows.sort(key=lambda row: [_text(_label(row, name)) for name in names])
    lines = [{name: _label(row, name) for name in names} | _sums([row]) for row in rows]
    total = dict.fromkeys(names, " ") | {names[0]: "total"} | _sums(rows)
    if json:
        print(msgspec.json.encode(lines).decode())
    elif csv:
        cells = ([_csv_cell(*each) for each in line.items()] for line in lines)
        write_sheet(sys.stdout.buffer, [[*total], *cells], ",", had_bom=False)
    else:
        print(_table([*lines, total], len(names)))


@usage.command
async def correct(
    *,
    day: date,
    model: str,
    cost: float,
    tenant: str | None = None,
    config: Path | None = None,
    store: str | None = None,
) -> None:
    """Set the cost of one row, as when the provider's bill shows that an estimate was wrong.

    Parameters
    ----------
    day
        The row's day, such as 2027-01-31.
    model
        The row's model, or "(unsettled)" for what a killed process was charged.
    cost
        What the whole row really cost, in USD.
    tenant
        The row's tenant, if it has one.
    config
        The config file whose store to change.
    store
        A SQLite file, or a Redis or Postgres URL. By default $SEAWALL_STORE, or seawall.db beside
        the config.
    """
    if not 0 <= cost <= _MOST_DOLLARS:
        raise ValidationError(f"--cost must be a number of dollars, at least 0, not {cost}")
    async with open_store(_existing(store, config)).spending() as opened:
        rows = await opened.read(Query.of(day, day, tenant=tenant or ""))
        if (row := next((each for each in rows if each.model == model), None)) is None:
            whose = f"the tenant {tenant!r}" if tenant else "calls with no tenant"
            raise ValidationError(
                f"{day} has no row of {model!r} for {whose}; `seawall usage` lists the rows"
            )
        await opened.correct((row.day, row.tenant or "", model), cost)
    print(f"It was {dollars(row.cost)}, and is now {dollars(cost)}.")


def _existing(store: str | None, config: Path | None) -> str:
    store = store or default_store(config or "seawall.toml")
    if not open_store(store).exists():
        raise ValidationError(f"there is no store at {store}; give --store or --config")
    return store


def _label(row: Spending, name: str) -> Any:
    return row.tags.get(name.removeprefix(TAG)) if name.startswith(TAG) else getattr(row, name)


def _text(label: str | dict[str, str] | None) -> str:
    if isinstance(label, dict):
        pairs = ([text.translate(_IN_TAGS) for text in pair] for pair in label.items())
        return OTHERS if label == {OTHERS: OTHERS} else ", ".join(map("=".join, pairs))
    return label or ""


def _csv_cell(name: str, value: Any) -> Any:
    if isinstance(value, float):  # never with an exponent
        return f"{value:.10f}".rstrip("0").rstrip(".")
    if isinstance(value, int) or name == "day":
        return value
    text = safe(_text(value).replace("\r", "\\x0d"))
    return f"'{text}" if _WOULD_CHANGE(text) else text


def _sums(rows: list[Spending]) -> dict[str, Any]:
    costs = [row.cost for row in rows if row.cost is not None]
    counts = {name: sum(getattr(row, name) for row in rows) for name in _COUNTS}
    cost = _rounded(sum(costs)) if costs or not rows else None
    return counts | {"estimated": _rounded(sum(row.estimated for row in rows)), "cost": cost}


def _rounded(usd: float) -> float:
    return round(usd, 10) + 0.0  # which turns -0.0 into 0.0


def _table(lines: list[dict[str, Any]], names: int) -> str:
    """The first `names` columns are text, and the rest are figures."""
    cells = [
        [name.removesuffix("_tokens") if name in _COUNTS else safe_line(name) for name in lines[0]]
    ]
    cells += [[_cell(name, value) for name, value in line.items()] for line in lines]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(place: int, cell: str) -> str:
        gap = " " * (widths[place] - cell_len(cell))
        return cell + gap if place < names else gap + cell

    return "\n".join("  ".join(padded(*each) for each in enumerate(row)) for row in cells)


def _cell(name: str, value: Any) -> str:
    if name in ("cost", "estimated"):
        return dollars(value)
    return f"{value:,}" if name in _COUNTS else safe_line(_text(value) or "-")
