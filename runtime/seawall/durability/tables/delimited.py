"""CSV and TSV as spreadsheets save them, with every cell as it is written.

The parser is Python's, as Arrow's takes all that follows an unclosed quote for one cell, and drops
a stray quote, without a word.
"""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from seawall_machines.failures.errors import ValidationError

from ...stores.jobs import MAX_BYTES
from ..batch.source import Faults, opened
from .inputs import Numbered, Records, distinct
from .spool import Spool

_ONE_COLUMN = "\x1f"  # a delimiter that no text holds
_SAMPLE = 50  # lines
_SAVE_AS = 'save it as "CSV UTF-8"'
_QUOTING = 'put the whole cell in quotes, and write each quote inside it twice ("")'


class Delimited(Records):
    """Rows have the numbers that a spreadsheet shows beside them."""

    def __init__(self, path: Path, faults: Faults, *, is_tsv: bool) -> None:
        super().__init__(self._parse(path, is_tsv), faults, Spool())

    def _parse(self, path: Path, is_tsv: bool) -> Numbered:
        name = self._faults.name
        csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # no reader has its own
        with opened(path, name) as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
            try:
                first = text.readline()
                self.has_bom = first.startswith("\ufeff")
                start = [first.removeprefix("\ufeff"), *islice(text, _SAMPLE)]
                if "\0" in first:
                    raise ValidationError(f"{name} is not UTF-8 text; {_SAVE_AS}")
                if declared := re.fullmatch(r'"?sep=([^"\r\n])"?[,;\s]*', start[0], re.IGNORECASE):
                    self.delimiter, start = declared[1], start[1:]
                else:
                    self.delimiter = "\t" if is_tsv else _delimiter(start)
                yield from self._rows(self._cells(chain(start, text)))
            except UnicodeDecodeError as error:
                near = error.object[max(error.start - 20, 0) : error.end + 20]
                raise ValidationError(f"{name} is not UTF-8, near {near!r}; {_SAVE_AS}") from None

    def _cells(self, lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        number = 0
        try:
            for number, cells in enumerate(_reader(lines, self.delimiter), 1):
                yield number, cells
        except csv.Error as error:
            problem = f"a quote is out of place or never closed; {_QUOTING}"
            if "limit" in str(error):
                problem = f"a cell is over {MAX_BYTES >> 20} MiB, or a quote is never closed"
            self._faults.fault(number + 1, problem)
            self._faults.check()  # where the next row starts is unknown

    def _rows(self, records: Iterator[tuple[int, list[str]]]) -> Numbered:
        last, top = next((each for each in records if _has_text(each[1])), (0, []))
        if not top:
            raise ValidationError(f"{self._faults.name} is empty; it needs a row of headings")
        # pandas and R write no heading over the first column, which is their index.
        places = [at for at, heading in enumerate(top) if heading.strip() or not at]
        headings = distinct([top[at].strip() for at in places], self._faults.name)
        self.columns = dict.fromkeys(headings)
        width = places[-1] + 1
        gaps = sorted(set(range(width)) - set(places))
        for number, cells in records:
            if not _has_text(cells):
                continue
            if width == 1:  # here an empty row between others is an empty cell
                yield from ((blank, {headings[0]: ""}) for blank in range(last + 1, number))
                last = number
            if len(cells) != width or gaps:
                if problem := _ragged(cells, width, gaps):
                    self._faults.fault(number, problem)
                    continue
                cells = [cells[at] for at in places]
            yield number, dict(zip(headings, cells, strict=False))


def _reader(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, strict=True)


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _ragged(cells: list[str], width: int, gaps: list[int]) -> str:
    if len(cells) < width:
        fix = "add the empty ones, or put quotes round a cell with a line break"
        return f"has {len(cells)} of the {width} cells that the headings call for; {fix}"
    for at in chain(gaps, range(width, len(cells))):
        if cells[at].strip():
            fix = "put the headings in the first row, and quotes round a cell with the delimiter"
            return f"column {at + 1} holds {cells[at][:40]!r} but has no heading; {fix}"
    return ""


def _delimiter(lines: list[str]) -> str:
    """Of those that part the headings, the one that gives most rows as many cells."""
    fits = {}
    for delimiter in "\t;,":  # a tie goes to the one that is rarer in text
        widths = []
        with suppress(csv.Error):  # the sample may end inside a cell
            for cells in filter(_has_text, _reader(iter(lines), delimiter)):
                widths.append(len(cells))
        if widths and widths[0] > 1:
            fits[delimiter] = widths.count(widths[0])
    return max(fits, key=fits.__getitem__, default=_ONE_COLUMN)
