"""A table and its answers in Arrow: for Parquet, pandas and Polars too."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from itertools import islice, repeat
from typing import Any, BinaryIO, TypeVar

from ...providers.apis.embeddings.vectors import Vector
from .cells import valid
from .columns import Column
from .inputs import CHUNK, Frame, Input
from .libraries import need
from .row import Row
from .shapes import TEXT, ZONED, Misfit, Shape, fitted, widened

T = TypeVar("T")

_ALIASES = {
    int: "int64",
    float: "double",
    bool: "bool",
    bytes: "binary",
    date: "date32",
    time: "time64[us]",
    datetime: "timestamp[us]",
    timedelta: "duration[us]",
}


class Columnar:
    """Every batch has one schema, which is settled before the first."""

    def __init__(
        self, input: Input, answers: Sequence[Row], added: list[Column], purpose: str
    ) -> None:
        self._pa = need("pyarrow", purpose)
        self._input, self._answers, self._added = input, answers, added
        self._names = list(input.columns)
        self._shapes: dict[str, Shape] = {}  # of the columns that bring no Arrow type

    def table(self) -> Any:
        return self._build(lambda schema, batches: self._pa.Table.from_batches(batches, schema))

    def pandas(self) -> Any:
        pd, pa = need("pandas", "to_pandas"), self._pa
        frame = self._input.frame if isinstance(self._input, Frame) else None
        if frame is not None:
            self._names = []
        table = self.table()
        # With pandas' own default, a failed row would make floats of a column's ints.
        ints = [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]
        nullable = {pa.type_for_alias(name): pd.api.types.pandas_dtype(name) for name in ints}
        nullable[pa.bool_()] = pd.BooleanDtype()
        made = table.to_pandas(types_mapper=nullable.get)
        for name, shape in self._shapes.items():
            if isinstance(shape, list | dict):
                made[valid(name)] = pd.Series(table[valid(name)].to_pylist(), made.index, object)
        if frame is None:
            return made
        frame = frame.iloc[: self._input.count].copy()
        for name, series in made.items():
            frame[name] = series.array  # by position, as an index may repeat
        return frame

    def write_parquet(self, file: BinaryIO) -> None:
        parquet = need("pyarrow.parquet", "Parquet")

        def write(schema: Any, batches: Iterable[Any]) -> None:
            with tempfile.TemporaryFile() as draft:  # `file` may not allow a second start
                with parquet.ParquetWriter(draft, schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
                draft.seek(0)
                shutil.copyfileobj(draft, file)

        def can_hold(field: Any) -> bool:
            try:
                parquet.ParquetWriter(self._pa.MockOutputStream(), self._pa.schema([field])).close()
            except (self._pa.ArrowException, OSError):
                return False
            return True

        self._build(write, can_hold)

    def _build(
        self, take: Callable[[Any, Iterable[Any]], T], can_hold: Callable[[Any], bool] | None = None
    ) -> T:
        pa = self._pa
        own, _ = self._typed() or (pa.schema([]), ())
        fields = {field.name: field for field in own if not can_hold or can_hold(field)}
        self._shapes = self._inferred([name for name in self._names if name not in fields])
        self._shapes |= {column.name: column.shape for column in self._added}
        names = [*self._names, *(column.name for column in self._added)]
        # pandas' notes restore its index and dtypes. Others' would describe the wrong columns.
        notes = {key: note for key, note in (own.metadata or {}).items() if key == b"pandas"}
        while True:
            for name, shape in self._shapes.items():
                fields[name] = pa.field(valid(name), self._type(shape))
            schema = pa.schema([fields[name] for name in names], notes or None)
            try:
                return take(schema, self._batches(schema))
            except Misfit as misfit:  # rare, so it is cheaper to start again than to look first
                if self._shapes[name := misfit.args[0]] is TEXT:
                    raise
                self._shapes[name] = TEXT

    def _typed(self) -> tuple[Any, Iterable[Any]] | None:
        return self._input.typed() if self._names else None

    def _inferred(self, names: list[str]) -> dict[str, Shape]:
        shapes = dict.fromkeys(names)
        for row in self._input.again() if names else ():
            for name in names:
                shapes[name] = widened(shapes[name], row.get(name))
        return shapes

    def _batches(self, schema: Any) -> Iterator[Any]:
        answers, rows = iter(self._answers), self._input.again()
        untyped = [name for name in self._names if name in self._shapes]
        _, typed = self._typed() or (None, repeat(None))
        for batch in typed:
            if not (chunk := list(islice(answers, CHUNK if batch is None else len(batch)))):
                return
            cells = list(islice(rows, len(chunk))) if untyped else []
            made = {name: self._array(name, [row.get(name) for row in cells]) for name in untyped}
            arrays = [made[name] if name in made else batch[name] for name in self._names]
            arrays += [self._array(each.name, map(each.of, chunk)) for each in self._added]
            yield self._pa.RecordBatch.from_arrays(arrays, schema=schema)

    def _array(self, name: str, values: Iterable[Any]) -> Any:
        pa, shape, values = self._pa, self._shapes[name], list(values)
        if shape is Vector:
            return self._vectors(values)
        try:
            return pa.array([fitted(value, shape) for value in values], self._type(shape))
        except (Misfit, pa.ArrowException, OverflowError, ValueError):
            raise Misfit(name) from None

    def _vectors(self, vectors: list[Vector | None]) -> Any:
        """From their bytes, as a Python float for each number would take most of the time."""
        pa, starts, floats = self._pa, [0], Vector("f")
        for vector in vectors:
            if vector:
                floats.extend(vector if vector.typecode == "f" else vector.tolist())
            starts.append(len(floats))
        values = pa.Array.from_buffers(pa.float32(), len(floats), [None, pa.py_buffer(floats)])
        gaps = pa.array([vector is None for vector in vectors])
        return pa.ListArray.from_arrays(pa.array(starts, pa.int32()), values, mask=gaps)

    def _type(self, shape: Shape) -> Any:
        pa = self._pa
        if isinstance(shape, list):
            return pa.list_(self._type(shape[0]))
        if isinstance(shape, dict):
            fields = [(name, self._type(field)) for name, field in shape.items()]
            return pa.struct(fields) if fields else pa.string()
        if shape is Vector:
            return pa.list_(pa.float32())
        if shape is ZONED:
            return pa.timestamp("us", "UTC")
        return pa.type_for_alias(_ALIASES.get(shape, "string"))
