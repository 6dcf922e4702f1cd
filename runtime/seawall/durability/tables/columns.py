"""The columns that the answers add to a table, and their names."""

from collections.abc import Callable, Collection
from itertools import chain, count
from operator import attrgetter
from typing import Any, NamedTuple

from ...providers.apis.embeddings.vectors import Vector
from .row import Row
from .shapes import Shape, of_schema


class Column(NamedTuple):
    name: str
    shape: Shape
    of: Callable[[Row], Any]


_RUN = [
    Column("status", str, attrgetter("status")),
    Column("error", str, lambda row: row.error and str(row.error)),
    Column("cost", float, attrgetter("usage.cost")),
]


def added(
    inputs: Collection[str], schema: dict[str, Any] | None, *, is_embedding: bool
) -> list[Column]:
    """A column whose name is in use gets another, and never overwrites."""
    answer = _answer(schema, is_embedding)
    reserved = {*inputs, *(column.name for column in _RUN)}
    taken = reserved | {column.name for column in answer}

    def renamed(column: Column, prefix: str) -> Column:
        names = chain([prefix + column.name], (f"{prefix}{column.name}_{n}" for n in count(2)))
        taken.add(name := next(name for name in names if name not in taken))
        return column._replace(name=name)

    answer = [renamed(each, "answer_") if each.name in reserved else each for each in answer]
    return answer + [renamed(each, "run_") if each.name in inputs else each for each in _RUN]


def _answer(schema: dict[str, Any] | None, is_embedding: bool) -> list[Column]:
    if is_embedding:
        return [Column("vector", Vector, attrgetter("vector"))]
    if schema is None:
        return [Column("text", str, attrgetter("text"))]
    shape = of_schema(schema, schema)
    if isinstance(shape, dict) and shape:
        return [Column(name, field, _field(name)) for name, field in shape.items()]
    return [Column("output", shape, attrgetter("data"))]


def _field(name: str) -> Callable[[Row], Any]:
    return lambda row: row.data.get(name) if isinstance(row.data, dict) else None
