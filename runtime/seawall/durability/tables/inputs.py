"""The kinds of table. Each is read once for the prompts, and again to join the answers to it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from seawall_machines.failures.errors import ValidationError

from ..batch.source import Faults
from .libraries import need
from .spool import Spool

Numbered = Generator[tuple[int, dict[str, Any]], None, None]
CHUNK = 4096  # rows in memory at once


class Input(ABC):
    columns: dict[str, None]  # in the order that they were met
    count = 0  # of the rows that were taken
    delimiter = ","
    has_bom = False

    @abstractmethod
    def read(self) -> Numbered: ...

    @abstractmethod
    def again(self) -> Iterator[dict[str, Any]]:
        """The rows that were taken."""

    def typed(self) -> tuple[Any, Iterable[Any]] | None:
        """The Arrow schema and batches of the columns that have types of their own."""
        return None


class Records(Input):
    """Mappings, whose keys may differ."""

    def __init__(
        self, values: Iterable[tuple[int, Any]], faults: Faults, kept: Spool | list[Any]
    ) -> None:
        self._values, self._faults, self._kept = values, faults, kept
        self.columns = {}

    def read(self) -> Numbered:
        values, self._values = self._values, ()  # so that a file closes when its reader stops
        for number, value in values:
            if not isinstance(value, Mapping):
                kind = type(value).__name__
                self._faults.fault(number, f'is of type {kind}; a row is like {{"text": "Hi"}}')
                continue
            row = dict(value)
            if not row.keys() <= self.columns.keys():
                names = distinct(row, f"{self._faults.name}, row {number},")
                row = dict(zip(names, row.values(), strict=True))
                self.columns.update(dict.fromkeys(names))
            self._kept.append(row)
            yield number, row

    def again(self) -> Iterator[dict[str, Any]]:
        return iter(self._kept)


class Batches(Input):
    """Arrow's record batches: from Parquet, Polars or Arrow itself."""

    def __init__(self, name: str, schema: Any, batches: Iterable[Any], *, is_stream: bool) -> None:
        self._name, self._schema, self._batches = name, schema, batches
        self._spool = Spool() if is_stream else None
        self._pa = need("pyarrow", name)
        self.columns = dict.fromkeys(distinct(schema.names, name))

    def read(self) -> Numbered:
        try:
            yield from enumerate((row for each in self._keep() for row in self._rows(each)), 1)
        except (self._pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise ValidationError(f"{self._name}: cannot be read: {error}") from error

    def again(self) -> Iterator[dict[str, Any]]:
        return (row for batch in self._taken() for row in self._rows(batch))

    def typed(self) -> tuple[Any, Iterable[Any]]:
        return self._schema, self._taken()

    def _keep(self) -> Iterator[Any]:
        for batch in _chunks(self._batches):
            if self._spool:
                sink = self._pa.BufferOutputStream()  # a pickled slice holds its whole batch
                with self._pa.ipc.new_stream(sink, batch.schema) as writer:
                    writer.write_batch(batch)
                self._spool.append(sink.getvalue().to_pybytes())
            yield batch

    def _taken(self) -> Iterator[Any]:
        batches, left = _chunks(self._batches), self.count
        if self._spool:
            batches = (self._pa.ipc.open_stream(data).read_next_batch() for data in self._spool)
        while left and (batch := next(batches, None)) is not None:
            yield batch.slice(0, left)
            left -= min(left, len(batch))

    def _rows(self, batch: Any) -> Iterator[dict[str, Any]]:
        # By way of text, a float32 of 0.1 does not become 0.10000000149011612.
        cells = [
            (each.cast("string").cast("double") if each.type == "float" else each).to_pylist()
            for each in batch.columns
        ]
        return _zipped(self.columns, cells)


class Frame(Input):
    """A pandas DataFrame. The levels of its index that have names count as columns."""

    def __init__(self, name: str, frame: Any) -> None:
        # Before pandas 3, a shallow copy would see what is written to the original.
        self.frame = frame.copy(deep=int(need("pandas", name).__version__.split(".")[0]) < 3)
        named = dict.fromkeys(frame.index.names).keys() - {None, *frame.columns}
        levels = [at for at, level in enumerate(frame.index.names) if level in named]
        self._series = [frame.index.get_level_values(at).to_series() for at in levels]
        self._series += [series for _, series in self.frame.items()]
        self.columns = dict.fromkeys(distinct([each.name for each in self._series], name))

    def read(self) -> Numbered:
        yield from enumerate(self._rows(), 1)

    def again(self) -> Iterator[dict[str, Any]]:
        return islice(self._rows(), self.count)

    def typed(self) -> tuple[Any, Iterable[Any]] | None:
        pa, arrays = need("pyarrow", "Arrow"), {}
        for name, series in zip(self.columns, self._series, strict=True):
            if series.dtype != object:
                with suppress(pa.ArrowException, TypeError, ValueError):  # such as complex numbers
                    arrays[name] = pa.array(series.iloc[: self.count])
        table = pa.table(arrays)
        return (table.schema, _chunks(table.to_batches())) if arrays else None

    def _rows(self) -> Iterator[dict[str, Any]]:
        # Column by column, as a row of pandas has one type, and would make floats of ints.
        for start in range(0, len(self.frame), CHUNK):
            cells = [_cells(series.iloc[start : start + CHUNK]) for series in self._series]
            yield from _zipped(self.columns, cells)


def distinct(headings: Iterable[object], where: str) -> list[str]:
    names = [str(heading) for heading in headings]
    if repeated := [repr(name) for name, count in Counter(names).items() if count > 1]:
        raise ValidationError(
            f"{where} has more than one column named {', '.join(repeated)}; give each its own name"
        )
    return names


def _cells(series: Any) -> list[Any]:
    cells = series.tolist()
    if str(series.dtype).lower() == "float32":
        cells = [float(str(each)) for each in series.to_numpy("float32", na_value=0)]
    return [None if gap else cell for cell, gap in zip(cells, series.isna().tolist(), strict=True)]


def _chunks(batches: Iterable[Any]) -> Iterator[Any]:
    return (each.slice(at, CHUNK) for each in batches for at in range(0, len(each), CHUNK))


def _zipped(names: Iterable[str], columns: list[list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(names, cells, strict=False)) for cells in zip(*columns, strict=True))
