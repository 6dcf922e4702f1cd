"""Holding decoded JSON to a type or to a schema. Each check gives the value, or what is wrong."""

from collections.abc import Iterator
from typing import Any

from seawall_machines.failures.errors import ValidationError

from ..apis.codec import Json
from ..shapes.answers import FIELD, Shape, as_json
from .wrapping import unwrapped


def any_json(given: Any) -> tuple[Any, str]:
    return given, ""


def by_schema(schema: Json, given: Any) -> tuple[Any, str]:
    from ..shapes.schema_problems import problems_of  # slow to import

    return given, problems_of(given, schema)


def by_shape(shape: Shape, given: Any) -> tuple[Any, str]:
    value, problem = shape.fit({FIELD: given})
    return value, problem and problem.removeprefix("invalid arguments: ").replace(f"$.{FIELD}", "$")


def by_nearest(shapes: list[Shape], given: Any) -> tuple[Any, str]:
    """A class passes over fields that it lacks, so several may fit. The one with these wins."""
    found = [by_shape(each, given) for each in shapes]
    if fitting := [value for value, problem in found if not problem]:
        fields = {*_fields(given)}
        return min(fitting, key=lambda each: len(fields ^ {*_fields(as_json(each))})), ""
    problems = (f"as {each.name}, {why}" for each, (_, why) in zip(shapes, found, strict=True))
    return None, "; ".join(problems)


def _fields(data: Any, path: str = "") -> Iterator[str]:
    yield path
    if isinstance(data, dict):
        for name, each in data.items():
            yield from _fields(each, f"{path}.{name}")
    elif isinstance(data, list):
        for each in data:
            yield from _fields(each, path)


def check_distinct(shapes: list[Shape]) -> None:
    """An agent has a tool for each member of a union. A call has only the answer to go by."""
    seen: list[object] = []
    for shape in shapes:
        if (fields := unwrapped(shape.schema).get("properties")) and fields in seen:
            raise ValidationError(
                f"{shape.name} has the same fields as another class of the output's union, so no"
                " answer could tell them apart; give each a field with a Literal of its own"
            )
        seen.append(fields)
