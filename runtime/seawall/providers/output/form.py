"""The form that an answer must take: what the provider is told, and how the text is read."""

import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import msgspec
from msgspec import Struct

from seawall_machines.failures.errors import ValidationError

from ..apis.codec import UNREADABLE, Json, encode, unfenced
from ..apis.formats import with_root_inline
from ..apis.names import legal_name
from ..shapes.answers import FIELD, LONGEST_PROBLEM, as_json, shapes_of
from . import checks
from .requests import format_in
from .strictness import strict_form
from .wrapping import either, is_wrapper, needs_wrapper, unwrapped, wrapped

Check = Callable[[Any], tuple[Any, str]]
_SURROGATE = re.compile("[\ud800-\udfff]")  # which JSON cannot hold
_decode = msgspec.json.Decoder().decode


class Answer(Struct, frozen=True):
    value: Any  # of the form's type
    given: Any  # the JSON that the model wrote for it, decoded and unwrapped

    @property
    def data(self) -> Any:
        """As dicts and lists, with a type's defaults filled in."""
        if self.value is not self.given:
            with suppress(Exception):  # a validator may give what JSON cannot hold
                return as_json(self.value)
        return self.given

    @property
    def text(self) -> str:
        """As JSON, with no fence and no wrapper."""
        return encode(self.given).decode()


class OutputForm:
    """Forms are cached and shared, so their dicts must not be changed."""

    def __init__(self, schema: Json, check: Check, is_wrapped: bool, name: str = "") -> None:
        """Only a form that is made from a type has a `name`."""
        self.schema = schema  # of the answer's JSON, unwrapped
        self._check, self._is_wrapped, self._name = check, is_wrapped, name

    @property
    def is_type(self) -> bool:
        """Whether its values are more than their JSON, and its checks more than its schema."""
        return bool(self._name)

    @staticmethod
    def of(output: Any) -> "OutputForm":
        """For a type, or a JSON Schema as a mapping. Raises `ValidationError` for all else."""
        if isinstance(output, Mapping):
            return _of_schema(encode(output))
        try:
            hash(output)
        except TypeError:
            return _of_type.__wrapped__(output, "")
        # Unions are equal whatever their order, which their schemas keep.
        return _of_type(output, "" if isinstance(output, type) else repr(output))

    @staticmethod
    def asked_by(params: Mapping[str, Any]) -> "OutputForm | None":
        """The form that a request's own body asks for, if it asks for JSON."""
        if (shape := format_in(params)) is None:
            return None
        schema = shape.get("schema")
        return _asked(encode(schema)) if isinstance(schema, dict) else _ANY_JSON

    @cached_property
    def response_format(self) -> Json:
        """What a chat completions request says to ask for it."""
        schema = wrapped(self.schema) if self._is_wrapped else self.schema
        strict = strict_form(schema, has_defaults=self.is_type)
        name = legal_name(self._name) if self._name and not self._is_wrapped else FIELD
        shape = {"name": name, "schema": strict or schema, "strict": bool(strict)}
        return {"type": "json_schema", "json_schema": shape}

    def read(self, text: str | None) -> Answer | str:
        """The answer, or what is wrong with it, in words for the model. It never raises."""
        if not (isinstance(text, str) and (text := text.strip())):
            return "it is empty"
        try:
            values, first = self._meanings(_decode(text), text), ""
        except UNREADABLE as error:
            values, first = self._salvaged(text), f"it is not JSON ({error})"
        problems = []
        for given in values:
            try:
                value, problem = self._check(given)
            except Exception as error:  # from a validator of the caller's
                value, problem = None, f"{type(error).__name__}: {error}"
            if not problem:
                return Answer(value, given)
            problems.append(problem)
        problem = problems[0] if problems else first
        return problem[:LONGEST_PROBLEM].encode(errors="replace").decode()

    def _meanings(self, value: Any, text: str) -> list[Any]:
        """What the model may have meant by this JSON, the likeliest first."""
        if not self._is_wrapped:
            return [value]
        if isinstance(value, dict) and value.keys() == {FIELD}:
            return [value[FIELD], value]
        return [value] if isinstance(value, dict | list) else [value, text]  # a label may be "1"

    def _salvaged(self, text: str) -> list[Any]:
        """The same for text that is not JSON, but may have some in a fence, or be a bare label."""
        inner = unfenced(text)
        try:
            return self._meanings(_decode(inner), inner)
        except UNREADABLE:
            is_broken = inner.startswith(("{", "[")) or _SURROGATE.search(text)
            return [text, inner] if self._is_wrapped and not is_broken else []


_ANY_JSON = OutputForm({}, checks.any_json, is_wrapped=False)


@lru_cache(256)
def _of_type(output: Hashable, spelling: str) -> OutputForm:
    first, *others = shapes = shapes_of(output, "a call's")
    if others:
        checks.check_distinct(shapes)
        schema = either([each.schema for each in shapes])
        return OutputForm(schema, partial(checks.by_nearest, shapes), True, FIELD)
    schema, check = unwrapped(first.schema), partial(checks.by_shape, first)
    return OutputForm(schema, check, needs_wrapper(schema), schema.get("title") or FIELD)


@lru_cache(256)
def _of_schema(text: bytes) -> OutputForm:
    schema = _valid(text)
    shown = with_root_inline(_decode(text))
    return OutputForm(shown, partial(checks.by_schema, schema), needs_wrapper(shown))


@lru_cache(256)
def _asked(text: bytes) -> OutputForm:
    try:
        schema = _valid(text)
    except ValidationError:
        return _ANY_JSON
    if is_wrapped := is_wrapper(schema):
        schema = unwrapped(schema)
    return OutputForm(schema, partial(checks.by_schema, schema), is_wrapped)


def _valid(text: bytes) -> Json:
    from ..shapes.schema_problems import check_references, check_schema  # slow to import

    try:
        schema: Json = _decode(text)
        check_schema(schema)
        check_references(schema)
    except Exception as error:  # jsonschema trips over some, such as a `$schema` that is a list
        raise ValidationError(f"the output cannot be checked, as {error}") from None
    return schema
