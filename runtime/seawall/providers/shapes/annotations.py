"""What a parameter's type asks for, at any depth, so that no limit in it goes unnoticed.

msgspec and pydantic each pass over the other's limits in silence. Both are known here by name or
by shape, so that pydantic is imported only for a tool that uses it.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin, get_type_hints

import msgspec

META_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length", "tz")
_PYDANTIC = ("pydantic", "pydantic_core", "annotated_types")
_NOTES = ("str", "Doc", "DocInfo", "Unit", "deprecated")
# Keywords of JSON Schema that describe a value, and allow any.
_DESCRIPTIVE = {"title", "description", "default", "example", "examples", "deprecated", "format"}


class Survey:
    """Raises `TypeError` at what neither library would enforce."""

    def __init__(self, hint: Any) -> None:
        self.needs_pydantic = False
        self.needs_msgspec = False
        self.has_written_schema = False
        self._seen: list[Any] = []
        self._visit(hint)

    def _visit(self, hint: Any, in_model: bool = False) -> None:
        origin = get_origin(hint)
        if origin in (Literal, ClassVar) or any(hint is each for each in self._seen):
            return
        self._seen.append(hint)
        if origin is Annotated:
            self._note_all(hint.__metadata__, in_model)
            self._visit(hint.__origin__, in_model)
        elif origin is not None:
            for part in (origin, *get_args(hint)):
                self._visit(part, in_model)
        elif isinstance(hint, type):
            self._visit_class(hint)
        else:  # an alias, a NewType or a type variable
            for name in ("__value__", "__supertype__", "__bound__"):
                self._visit(getattr(hint, name, None), in_model)

    def _visit_class(self, kind: Any) -> None:
        self.needs_msgspec |= issubclass(kind, msgspec.Struct) or hasattr(kind, "__attrs_attrs__")
        hooks = ("__get_pydantic_core_schema__", "__pydantic_validator__", "__pydantic_config__")
        self.needs_pydantic |= any(hasattr(kind, hook) for hook in hooks) or is_pydantics(kind)
        config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", None)
        if isinstance(config, dict):
            self._note_schema(config.get("json_schema_extra"))
        if hasattr(kind, "__pydantic_fields__"):
            if hasattr(kind, "model_rebuild"):  # its fields may name classes defined after it
                kind.model_rebuild(raise_errors=False)
            for field in kind.__pydantic_fields__.values():
                self._note(field, in_model=True)
                self._visit(field.annotation, in_model=True)
        elif _has_fields(kind):
            for hint in get_type_hints(kind, include_extras=True).values():
                self._visit(hint)
            for field in getattr(kind, "__dataclass_fields__", {}).values():
                # pydantic reads a field's metadata as the keywords of a `Field`.
                self.needs_pydantic |= any(name in field.metadata for name in META_LIMITS)
            for default in _defaults(kind):
                if is_field(default) or is_pydantics(type(default)):  # the latter, a validator
                    self.needs_pydantic = True
                    self._note(default, in_model=True)

    def _note_all(self, marks: Iterable[Any], in_model: bool) -> None:
        is_limited = False
        for mark in marks:
            self._note(mark, in_model)
            if is_limited and (name := type(mark).__name__) in ("PlainValidator", "SkipValidation"):
                raise TypeError(f"its {name} takes the place of the limits before it")
            parts = mark.metadata if is_field(mark) else [mark]
            limits = (getattr(part, name, None) for part in parts for name in META_LIMITS)
            is_limited |= any(limit is not None for limit in limits)

    def _note(self, mark: Any, in_model: bool) -> None:
        kind = type(mark)
        if isinstance(mark, msgspec.Meta):
            self.needs_msgspec |= any(getattr(mark, name) is not None for name in META_LIMITS)
            self._note_schema(mark.extra_json_schema)
        elif kind.__name__ in _NOTES:
            pass
        elif kind.__name__ == "Timezone" or kind.__module__.startswith("pydantic.v1"):
            raise TypeError(f"nothing would enforce its {kind.__module__}.{kind.__name__}")
        elif is_field(mark):
            self.needs_pydantic = True
            self._note_schema(mark.json_schema_extra)
            self._note_all(mark.metadata, in_model)
        elif getattr(mark, "__is_annotated_types_grouped_metadata__", False):
            for part in mark:
                self._note(part, in_model)
        elif _package(kind) in _PYDANTIC or hasattr(mark, "__get_pydantic_core_schema__"):
            self.needs_pydantic = True
            if kind.__name__ == "WithJsonSchema":
                self._note_schema(mark.json_schema)
        elif mark is not None and not in_model:  # conint leaves a None for each limit not given
            advice = "use msgspec.Meta, pydantic or annotated_types"
            raise TypeError(f"nothing would enforce the {kind.__name__} in its Annotated; {advice}")

    def _note_schema(self, written: Any) -> None:
        keywords = {"a function may add any"} if callable(written) else set(written or ())
        self.has_written_schema |= any(not key.startswith("x-") for key in keywords - _DESCRIPTIVE)


def is_field(value: object) -> bool:
    """Whether it is what `pydantic.Field` gives."""
    return any(kind.__name__ == "FieldInfo" for kind in type(value).__mro__)


def is_pydantics(kind: type) -> bool:
    return any(_package(base) in _PYDANTIC for base in kind.__mro__)


def check_default(default: object) -> None:
    if isinstance(default, msgspec.Meta) or _package(type(default)) == "annotated_types":
        raise TypeError(f"{default!r} limits nothing as a default; put it in Annotated[...]")


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _has_fields(kind: type) -> bool:
    marks = ("__dataclass_fields__", "__struct_fields__", "__attrs_attrs__", "_field_defaults")
    return any(hasattr(kind, mark) for mark in (*marks, "__required_keys__"))


def _defaults(kind: Any) -> Iterator[object]:
    """The defaults of a class's fields, and whatever else its body defines."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for default in (
        *(field.default for field in (*fields, *getattr(kind, "__attrs_attrs__", ()))),
        *getattr(kind, "__struct_defaults__", ()),
        *getattr(kind, "_field_defaults", {}).values(),
        *(value for base in kind.__mro__ for value in vars(base).values()),
    ):
        check_default(default)
        yield default
