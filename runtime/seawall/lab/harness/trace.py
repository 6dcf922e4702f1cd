"""Recorded arrivals, read from a CSV file."""

import csv
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from seawall_machines.config import LONGEST_TENANT
from seawall_machines.failures.errors import ValidationError

from ...core.telemetry.recorder import HEADER, OLD_HEADER, unescaped
from .cells import UNITS, Column, counts, times
from .links import Clues, Links, checked_prefixes, links_of

logger = logging.getLogger("seawall")

MAX_ROWS = 2_000_000
_LONGEST_LINE = 2**20
_ABOVE_HEADER = 20  # lines, such as a title or `sep=;`
# Each column's names, in lower case and letters only. The second is Azure's public traces'.
_REQUIRED = {
    "time": ("time", "timestamp", *UNITS),
    "prompt_tokens": ("prompttokens", "contexttokens", "inputtokens"),
    "output_tokens": ("outputtokens", "generatedtokens", "completiontokens"),
}
_COLUMNS = _REQUIRED | {
    "max_tokens": ("maxtokens",),
    "class": ("class", "requestclass"),
    "tenant": ("tenant",),
    "model": ("model",),
    "answer_ms": ("answerms",),
    "session_key": ("sessionkey",),
    "prefix_keys": ("prefixkeys",),
}
_RECORDED = [HEADER.split(","), OLD_HEADER.split(",")]
UNLINKED = Links()


class Row(Struct, frozen=True, gc=False):
    """What is None or empty is left to the load."""

    at: float  # seconds after the first
    prompt_tokens: int
    output_tokens: int | None
    max_tokens: int | None
    request_class: str
    tenant: str
    model: str
    links: Links


class Trace(Struct, frozen=True):
    path: str
    rows: list[Row]  # in order of time
    kinds: dict[tuple[str, str], int]  # each class and model that it names, and the first such line

    def __repr__(self) -> str:
        return f"Trace({self.path!r}, {len(self.rows)} rows)"


def read_trace(path: str) -> Trace:
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            return _trace(path, iter(partial(file.readline, _LONGEST_LINE), ""))
    except OSError as error:
        raise ValidationError(f"{path}: cannot read the trace: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValidationError(
            f"{path}: the trace is not UTF-8 text; save it as CSV UTF-8"
        ) from None
    except (ValueError, csv.Error) as error:
        raise ValidationError(f"{path}: {error}") from None


def _trace(path: str, text: Iterator[str]) -> Trace:
    above, delimiter, header = _header(text)
    # Files of both the recorded layouts may have been joined.
    places = _places(_RECORDED[0] if header in _RECORDED else header)
    cells: dict[str, list[str]] = {name: [] for name in _COLUMNS}
    lines: list[int] = []
    for line, row in _records(path, text, above, delimiter, header):
        if len(lines) == MAX_ROWS:
            raise ValueError(f"a trace may have up to {MAX_ROWS:,} calls; split the file")
        lines.append(line)
        for name, place in places.items():
            if place >= len(row) and name in _REQUIRED:
                raise ValueError(f"line {line}: {name} is missing; complete the line or delete it")
            cells[name].append(row[place] if place < len(row) else "")
    if not lines:
        raise ValueError("the trace has no calls")

    def column(name: str) -> Column:
        return Column(name, cells[name] or [""] * len(lines), lines, delimiter)

    classes, tenants, models = (_names(column(name)) for name in ("class", "tenant", "model"))
    arrivals = times(column("time"), UNITS.get(_plain(header[places["time"]])))
    prompts = [count or 1 for count in counts(column("prompt_tokens"))]
    outputs = [1 if count == 0 else count for count in counts(column("output_tokens"), True)]
    limits = counts(column("max_tokens"), True)
    order = sorted(range(len(lines)), key=arrivals.__getitem__)
    links = [UNLINKED] * len(lines)
    if any(cells["session_key"]) or any(cells["prefix_keys"]):
        answers, senders = counts(column("answer_ms"), True), zip(classes, tenants, strict=True)
        keys = _names(column("session_key")), checked_prefixes(column("prefix_keys"))
        clues = list(map(Clues, arrivals, prompts, answers, models, senders, *keys))
        links = links_of([clues[n] for n in order])
    rows = [
        Row(arrivals[n], prompts[n], outputs[n], limits[n], classes[n], tenants[n], models[n], own)
        for n, own in zip(order, links, strict=True)
    ]
    kinds: dict[tuple[str, str], int] = {}
    for line, request_class, model in zip(lines, classes, models, strict=True):
        kinds.setdefault((request_class, model), line)
    return Trace(path, _with_lengths(rows), kinds)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _header(text: Iterator[str]) -> tuple[int, str, list[str]]:
    """The number of the line that names the columns, its delimiter, and the names."""
    fewest = list(_REQUIRED)
    for number, line in enumerate(islice(text, _ABOVE_HEADER + 1), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [name.strip() for name in cells]
            found = set(map(_plain, header))
            missing = [column for column, names in _REQUIRED.items() if found.isdisjoint(names)]
            if not missing:
                return number, delimiter, header
            fewest = min(fewest, missing, key=len)
    raise ValueError(f"the first line must name the columns, and it has no `{fewest[0]}`")


def _places(header: list[str]) -> dict[str, int]:
    places = {}
    for column, names in _COLUMNS.items():
        found = [place for place, name in enumerate(header) if _plain(name) in names]
        if len(found) > 1:
            both = " and ".join(repr(header[place]) for place in found[:2])
            raise ValueError(f"the columns {both} both give {column}; rename one")
        if found:
            places[column] = found[0]
    return places


def _records(
    path: str, text: Iterator[str], above: int, delimiter: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    is_recorded, line, cut = header in _RECORDED, above + 1, []
    try:
        for cells in reader:
            row = [cell.strip(" \t\xa0\ufeff") for cell in cells]
            if is_recorded and (named := list(filter(None, row))) in _RECORDED:
                header = row = named
            if any(row[len(header) :]):
                raise ValueError(
                    f"line {line} has more cells than there are columns; "
                    f"put quotes around a value that holds {delimiter!r}"
                )
            if any(row) and row != header:  # files that were joined repeat it
                if not is_recorded:
                    yield line, row
                elif any(row[len(header) - 1 :]):
                    yield line, row[: len(header) - 1]  # the outcome is where the layouts differ
                else:
                    cut.append(line)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not valid CSV ({error}); check its quotes") from None
    if cut:
        logger.warning("%s: left out %d cut-off lines, from line %d", path, len(cut), cut[0])


def _names(column: Column) -> list[str]:
    names = list(map(cache(unescaped), column.cells))
    for index, name in enumerate(names):
        if len(name) > LONGEST_TENANT:
            column.refuse(index, f"a name may have up to {LONGEST_TENANT} characters")
    return names


def _with_lengths(rows: list[Row]) -> list[Row]:
    """A call that got no answer takes the length of one like it that did."""
    known: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for row in rows:
        if row.output_tokens:
            known[row.model, row.request_class].append(row.output_tokens)
            known[row.model,].append(row.output_tokens)
    random = Random(0)
    return [
        replace(row, output_tokens=random.choice(alike))
        if not row.output_tokens
        and (alike := known[row.model, row.request_class] or known[row.model,])
        else row
        for row in rows
    ]
