"""The parameters that pydantic checks. Only this module imports it."""

from collections.abc import Iterator, Sized
from functools import reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, NotRequired, Union, get_args, get_origin, get_type_hints

import msgspec
import pydantic
import typing_extensions
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from ..apis.codec import Json
from .annotations import META_LIMITS, Survey

_BOUNDS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
}
_typed_dict: Any = typing_extensions.TypedDict


class PydanticArguments:
    def __init__(self, hints: Json, optional: set[str], prefix: str) -> None:
        """`prefix` goes before the names of the schema's definitions."""
        fields = {name: _translated(hint, ()) for name, hint in hints.items()}
        for name, hint in fields.items():
            if Survey(hint).needs_msgspec:
                raise TypeError(
                    f"its parameter {name!r} needs pydantic, which cannot check a Struct, an attrs "
                    "class or a msgspec.Meta inside a class; keep to one library in this parameter"
                )
        fields |= {name: NotRequired[fields[name]] for name in optional & fields.keys()}
        try:
            self._adapter = pydantic.TypeAdapter[Json](_typed_dict("_Arguments", fields))
            self.schema = self._adapter.json_schema(
                ref_template=f"#/$defs/{prefix}{{model}}", schema_generator=_Schema
            )
        except Exception as error:  # pydantic's have no common base
            raise TypeError(str(error).partition("\n\n")[0]) from None
        self._prefix = prefix

    def describe_in(self, whole: Json) -> None:
        """Put these parameters' schemas in that of all the arguments."""
        whole["properties"] |= self.schema["properties"]
        for name, definition in self.schema.get("$defs", {}).items():
            whole.setdefault("$defs", {})[self._prefix + name] = definition

    def convert(self, arguments: Json) -> Json:
        try:
            return self._adapter.validate_json(msgspec.json.encode(arguments))
        except pydantic.ValidationError as error:
            problems = (
                f"{each['msg']} - at `{'.'.join(map(str, ('$', *each['loc'])))}`"
                for each in error.errors()[:10]
            )
            raise msgspec.ValidationError("; ".join(problems)) from None


class _Schema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it would only repeat the name, in every request

    def generate_inner(self, schema: Any) -> Json:
        # On a union, or after a validator, pydantic writes a bound under its own name for it.
        written = super().generate_inner(schema)
        return {_BOUNDS.get(keyword, keyword): value for keyword, value in written.items()}


def _translated(hint: Any, within: tuple[Any, ...]) -> Any:
    """The same type, with what pydantic would pass over or refuse put in its own terms."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        marks = [_field(mark) if isinstance(mark, msgspec.Meta) else mark for mark in parts[1:]]
        _check_fit(parts[0], marks)
        return Annotated[_translated(parts[0], within), *marks]
    if typing_extensions.is_typeddict(hint) and hint not in within:
        # Before Python 3.12, pydantic refuses the standard library's TypedDict.
        if type(hint).__module__ != "typing":
            return hint
        hints = get_type_hints(hint, include_extras=True)
        fields = {name: _translated(each, (*within, hint)) for name, each in hints.items()}
        fields |= {name: NotRequired[fields[name]] for name in hint.__optional_keys__}
        copy = _typed_dict(hint.__name__, fields)
        copy.__pydantic_config__ = getattr(hint, "__pydantic_config__", None)
        return copy
    new = tuple(_translated(part, within) for part in parts)
    if all(ours is theirs for ours, theirs in zip(new, parts, strict=True)):
        return hint
    return reduce(or_, new) if origin in (Union, UnionType) else origin[new if new[1:] else new[0]]


def _field(meta: msgspec.Meta) -> Any:
    if meta.tz is not None:
        raise TypeError("pydantic cannot check Meta(tz=...); use AwareDatetime or NaiveDatetime")
    names = (*META_LIMITS, "title", "description", "examples")
    given = {name: value for name in names if (value := getattr(meta, name)) is not None}
    if meta.extra_json_schema:
        given["json_schema_extra"] = meta.extra_json_schema
    return pydantic.Field(**given)


def _check_fit(hint: Any, marks: list[Any]) -> None:
    """pydantic accepts a limit that its type cannot have, and then fails on every value."""
    kind = get_origin(hint) or hint
    if kind not in (int, float, bool, str, list, set, dict, tuple):
        return
    for mark in _flattened(marks):
        if hasattr(mark, "func"):  # a validator may give any type
            return
        for name in META_LIMITS:
            if (limit := getattr(mark, name, None)) is None:
                continue
            if name in _BOUNDS:
                fits = isinstance(limit, Sized) == issubclass(kind, Sized)
            else:
                fits = issubclass(kind, str if name == "pattern" else Sized)
            if not fits:
                raise TypeError(f"{name}={limit!r} cannot limit a value of type {kind.__name__}")


def _flattened(marks: list[Any]) -> Iterator[Any]:
    for mark in marks:
        yield from mark.metadata if isinstance(mark, FieldInfo) else [mark]
