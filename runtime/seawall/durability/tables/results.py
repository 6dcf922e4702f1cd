"""A table's answers in its order, and the two side by side: in memory or as a file."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, overload

from seawall_machines.failures.errors import ValidationError
from seawall_machines.records import Usage

from .cells import as_json
from .columnar import Columnar
from .columns import added
from .libraries import need
from .reading import Table
from .row import Row as Row, RowError as RowError
from .sheets import write_sheet

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson")


class Rows(Sequence[Row]):
    """The answers to a table: one `Row` for each of its rows, in their order."""

    usage: Usage  # of all the rows

    def __init__(
        self,
        table: Table,
        answers: Sequence[Row],
        *,
        schema: dict[str, Any] | None,
        is_embedding: bool,
        usage: Usage,
    ) -> None:
        if len(answers) != table.input.count:
            raise RuntimeError(f"{len(answers)} answers for {table.input.count} rows")
        self._input, self._answers, self.usage = table.input, answers, usage
        self._added = added(table.input.columns, schema, is_embedding=is_embedding)

    @property
    def cost(self) -> float | None:
        """The cost of all the rows in USD, or None if no price is known."""
        return self.usage.cost

    def __len__(self) -> int:
        return self._input.count

    def __iter__(self) -> Iterator[Row]:
        return iter(self._answers)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        try:
            at = range(len(self))[index]
        except IndexError:
            raise IndexError(f"no row {index} among {len(self)}") from None
        return self._answers[at] if isinstance(at, int) else [self._answers[each] for each in at]

    def __repr__(self) -> str:
        cost = "" if self.cost is None else f", ${self.cost:.4f}"
        return f"Rows({len(self):,} rows, {self.usage.total_tokens:,} tokens{cost})"

    def to_dicts(self) -> list[dict[str, Any]]:
        """Each input row with its answer's columns."""
        return list(self._dicts())

    def to_arrow(self) -> Any:
        """The input's columns and the answers', as a `pyarrow.Table`."""
        return self._columnar("to_arrow").table()

    def to_pandas(self) -> Any:
        """The same as a pandas DataFrame, which keeps a pandas input's index and dtypes."""
        return self._columnar("to_pandas").pandas()

    def to_polars(self) -> Any:
        """The same as a Polars DataFrame."""
        return need("polars", "to_polars").from_arrow(self._columnar("to_polars").table())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write CSV, TSV, Parquet or JSONL, by the suffix. A file is replaced in one step."""
        check_output(path)
        target = Path(path).resolve()
        try:
            with tempfile.TemporaryDirectory(prefix=".seawall-", dir=target.parent) as folder:
                draft = Path(folder, "draft")
                with draft.open("wb") as file:
                    self.write(file, Path(path).suffix)
                    file.flush()
                    os.fsync(file.fileno())
                with suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
                draft.replace(target)
        except OSError as error:
            raise ValidationError(f"cannot write {path}: {error.strerror or error}") from error

    def write(self, file: BinaryIO, suffix: str) -> None:
        """Write to an open binary file, in the format of a suffix such as ".csv"."""
        suffix = _format(suffix, repr(suffix))
        if suffix == ".parquet":
            self._columnar("Parquet").write_parquet(file)
        elif suffix in (".csv", ".tsv"):
            names = [*self._input.columns, *(column.name for column in self._added)]
            rows = chain([names], (map(row.get, names) for row in self._dicts()))
            # Where a spreadsheet saves semicolons, it expects them.
            delimiter = "\t" if suffix == ".tsv" else ";" if self._input.delimiter == ";" else ","
            write_sheet(file, rows, delimiter, had_bom=self._input.has_bom)
        else:
            file.writelines(as_json(row) + b"\n" for row in self._dicts())

    def _dicts(self) -> Iterator[dict[str, Any]]:
        for row, answer in zip(self._input.again(), self._answers, strict=True):
            yield row | {name: of(answer) for name, _, of in self._added}

    def _columnar(self, purpose: str) -> Columnar:
        return Columnar(self._input, self._answers, self._added, purpose)


def check_output(path: str | os.PathLike[str]) -> None:
    """Raise now if no such file could be written once the answers have come."""
    if _format(Path(path).suffix, os.fspath(path)) == ".parquet":
        need("pyarrow.parquet", f"writing {path}")


def _format(suffix: str, name: str) -> str:
    if suffix.lower() not in SUFFIXES:
        raise ValidationError(f"cannot write {name}: it must end in one of {', '.join(SUFFIXES)}")
    return suffix.lower()
