"""The type of an answer, as the one argument of a function, for agents and for calls alike."""

from inspect import Parameter
from types import UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from seawall_machines.failures.errors import ToolExecutionError, ValidationError

from ..apis.codec import Json
from .arguments import Arguments

FIELD = "answer"  # it is wrapped, since arguments and response formats must be objects
LONGEST_PROBLEM = 2000
_UNDESCRIBABLE = (TypeError, ValueError, NameError, AttributeError, SyntaxError)


class Shape:
    def __init__(self, kind: Any) -> None:
        if not (isinstance(kind, type) or get_origin(kind) or hasattr(kind, "__name__")):
            raise TypeError("it is not a type")
        self.name: str = getattr(kind, "__name__", "")
        self._arguments = Arguments([Parameter(FIELD, Parameter.KEYWORD_ONLY, annotation=kind)], {})
        self.schema = self._arguments.schema

    def fit(self, wrapped: Json) -> tuple[Any, str]:
        """The typed value, or else what is wrong."""
        try:
            return self._arguments.convert(wrapped)[FIELD], ""
        except ToolExecutionError as error:
            return None, error.message[:LONGEST_PROBLEM]


def shapes_of(output: Any, whose: str) -> list[Shape]:
    """One, but for a union of untagged classes, which msgspec cannot tell apart."""
    try:
        try:
            return [Shape(output)]
        except TypeError:
            if get_origin(output) not in (Union, UnionType):
                raise
        return [*map(Shape, get_args(output))]
    except _UNDESCRIBABLE as error:
        raise ValidationError(f"{output!r} cannot be {whose} output: {error}") from None


def as_json(output: object) -> Any:
    """An answer as dicts and lists, with its defaults filled in."""
    return msgspec.json.decode(msgspec.json.encode(output, enc_hook=_from_pydantic))


def _from_pydantic(value: object) -> Any:
    from pydantic_core import to_jsonable_python  # only its types are unknown to msgspec

    return to_jsonable_python(value, by_alias=True)
