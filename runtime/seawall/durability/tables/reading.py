"""Whatever a user has for a table, as numbered rows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from seawall_machines.failures.errors import ValidationError

from ..batch.source import STDIN, Faults, Source, opened
from .delimited import Delimited
from .inputs import CHUNK, Batches, Frame, Input, Records
from .libraries import is_a, need
from .spool import Spool

_KINDS = "a file's path, an iterable of dicts, or a pandas, Polars or Arrow table"
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


class Table:
    """Keeps the rows that it has read, for the answers to be joined to."""

    def __init__(self, source: object, *, limit: int | None = None) -> None:
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise ValidationError(f"limit must be a number of rows, not {limit!r}")
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self._faults, self.input = _file(self.path) if self.path else _in_memory(source)
        self.name = self._faults.name
        self._limit = limit
        self._is_read = False

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row, with its number for messages. At their end, any faults are raised."""
        if self._is_read:
            raise RuntimeError("a table's rows can be read only once")
        self._is_read = True
        with closing(self.input.read()) as rows:
            for numbered in islice(rows, self._limit):
                self.input.count += 1
                yield numbered
        self.check()

    def fault(self, number: int, problem: object) -> None:
        self._faults.fault(number, problem)

    def check(self) -> None:
        """Raise the faults, if there are any."""
        self._faults.check()


def _file(path: Path) -> tuple[Faults, Input]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path == STDIN or suffix in (".jsonl", ".ndjson"):
        source = Source(path)
        return source, Records(source.values(), source, Spool())
    faults = Faults(str(path), "row")
    if suffix in (".csv", ".tsv"):
        return faults, Delimited(path, faults, is_tsv=suffix == ".tsv")
    if suffix == ".parquet":
        batches = _parquet(path)
        return faults, Batches(faults.name, next(batches), batches, is_stream=True)
    if suffix in _SPREADSHEETS:
        raise ValidationError(f'{path} is a workbook; save the sheet as "CSV UTF-8"')
    fix = " (`jq -c '.[]'` makes JSONL of a JSON array)" if suffix == ".json" else ""
    raise ValidationError(
        f"{path}: a table's name must end in .csv, .tsv, .parquet, .jsonl or .ndjson{fix}"
    )


def _parquet(path: Path) -> Iterator[Any]:
    """The schema, and then the batches."""
    parquet = need("pyarrow.parquet", f"reading {path}")
    with opened(path, str(path)) as file:
        try:  # with its defaults, it would hold whole row groups
            reader = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        except ValueError as error:
            raise ValidationError(f"{path} is not Parquet, or is cut short: {error}") from None
        yield reader.schema_arrow
        yield from reader.iter_batches(CHUNK, use_threads=False)


def _in_memory(source: Any) -> tuple[Faults, Input]:
    faults = Faults("the table", "row")
    name = faults.name
    if is_a(source, "pandas", "DataFrame"):
        return faults, Frame(name, source)
    if is_a(source, "polars", "DataFrame", "LazyFrame"):
        return faults, _polars(name, source)
    if is_a(source, "pyarrow", "Table", "RecordBatch"):
        batches = source.to_batches() if hasattr(source, "to_batches") else [source]
        return faults, Batches(name, source.schema, batches, is_stream=False)
    if is_a(source, "pyarrow", "RecordBatchReader"):
        return faults, Batches(name, source.schema, source, is_stream=True)
    if isinstance(source, Mapping | bytes) or hasattr(source, "readline") or not _iterates(source):
        raise ValidationError(f"a table is {_KINDS}, not {type(source).__name__}")
    kept: Spool | list[Any] = [] if isinstance(source, list | tuple) else Spool(is_plain=False)
    return faults, Records(enumerate(source, 1), faults, kept)


def _iterates(source: object) -> bool:
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def _polars(name: str, frame: Any) -> Input:
    need("pyarrow", "a Polars table")
    for column, dtype in frame.collect_schema().items():
        if str(dtype) in ("Object", "Int128", "UInt128"):
            raise ValidationError(
                f"{name}: the column {column!r} is of type {dtype}, which Arrow lacks; "
                "convert it to String, or drop it"
            )
    if is_a(frame, "polars", "DataFrame"):
        table = frame.to_arrow()
        return Batches(name, table.schema, table.to_batches(), is_stream=False)
    schema = frame.clear().collect().to_arrow().schema
    return Batches(name, schema, _collected(frame), is_stream=True)


def _collected(lazy: Any) -> Iterator[Any]:
    for part in lazy.collect_batches(chunk_size=CHUNK):
        yield from part.to_arrow().to_batches()
