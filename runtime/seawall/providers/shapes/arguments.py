"""A function's parameters: their schema for the model, and the check of what the model sends.

One Struct stands for the arguments, and settles their names, their order and which are required.
To it, a parameter whose limits only pydantic knows is any value, which pydantic then converts.
"""

from contextlib import suppress
from inspect import Parameter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import msgspec
from msgspec import NODEFAULT, UNSET

from seawall_machines.failures.errors import ToolExecutionError

from ...extras import install_advice
from ..apis.codec import Json
from .annotations import Survey, check_default, is_field

if TYPE_CHECKING:
    from .pydantic_arguments import PydanticArguments


class Arguments:
    """Raises `TypeError` for a parameter that cannot be described, or held to its limits."""

    def __init__(self, parameters: list[Parameter], namespace: Json) -> None:
        hints = _hints(parameters, namespace)
        surveys = {name: Survey(hint) for name, hint in hints.items()}
        defaults = {
            each.name: each.default
            for each in parameters
            if each.default is not each.empty and not is_field(each.default)
        }
        theirs = {name: hints.pop(name) for name, each in surveys.items() if each.needs_pydantic}
        self._own, required = list(hints), hints.keys() - defaults.keys()
        self._pydantic = _for_pydantic(theirs, set(defaults), hints) if theirs else None
        if self._pydantic:
            hints |= dict.fromkeys(self._pydantic.schema["properties"], Any)  # by their aliases
            required.update(self._pydantic.schema.get("required", ()))
        self._shape = _shape({n: hints[n] for n in (*surveys, *hints) if n in hints}, required)
        self.schema = _schema(self._shape)
        if self._pydantic:
            self._pydantic.describe_in(self.schema)
        for name, default in defaults.items():
            with suppress(TypeError, KeyError):  # a sentinel has no JSON form; an alias hides it
                self.schema["properties"][name]["default"] = msgspec.to_builtins(default)
        self._problems_of = None
        if any(each.has_written_schema for each in surveys.values()):
            # Both libraries show the model a piece of schema written by hand, and ignore it.
            from .schema_problems import check_schema, problems_of  # slow to import

            check_schema(self.schema)
            self._problems_of = problems_of

    def convert(self, arguments: Json) -> Json:
        """The function's keywords. One that is left out has the function's own default."""
        try:
            whole = msgspec.convert(arguments, self._shape, str_keys=True)
            given = {name: getattr(whole, name) for name in self._own}
            if self._pydantic:
                given |= self._pydantic.convert(arguments)
            if self._problems_of and (problems := self._problems_of(arguments, self.schema)):
                raise msgspec.ValidationError(problems)
        except msgspec.ValidationError as error:
            message = f"invalid arguments: {error}"
            raise ToolExecutionError(message, subtype="invalid_request") from None
        return {name: value for name, value in given.items() if value is not UNSET}


def _hints(parameters: list[Parameter], namespace: Json) -> Json:
    for each in parameters:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise TypeError(f"a schema cannot describe its parameter {each}")
        if each.annotation is each.empty:
            raise TypeError(f"its parameter {each.name!r} has no type annotation")
        check_default(each.default)
    # Only these are resolved: other annotations may name what only a type checker imports.
    holder = SimpleNamespace(__annotations__={each.name: each.annotation for each in parameters})
    hints = get_type_hints(holder, namespace, include_extras=True)
    fields = [each for each in parameters if is_field(each.default)]
    return hints | {each.name: Annotated[hints[each.name], each.default] for each in fields}


def _shape(hints: Json, required: set[str]) -> type[msgspec.Struct]:
    # An alias may be any string, and a field's name may not.
    aliases = {f"_alias{i}": name for i, name in enumerate(hints) if not name.isidentifier()}
    names = {name: field for field, name in aliases.items()}
    fields = [(names.get(n, n), hints[n], NODEFAULT if n in required else UNSET) for n in hints]
    return msgspec.defstruct(
        "_Arguments", fields, kw_only=True, forbid_unknown_fields=True, rename=aliases
    )


def _schema(shape: type[msgspec.Struct]) -> Json:
    (top,), definitions = msgspec.json.schema_components([shape], schema_hook=_refuse)
    schema: Json = definitions.pop(top["$ref"].rpartition("/")[2])
    del schema["title"]
    return schema | {"$defs": definitions} if definitions else schema


def _refuse(kind: type) -> Json:
    advice = "use a dataclass, a msgspec Struct or a pydantic model"
    raise TypeError(f"JSON cannot hold a {kind.__name__}; {advice}")


def _for_pydantic(hints: Json, optional: set[str], others: Json) -> "PydanticArguments":
    try:
        from .pydantic_arguments import PydanticArguments
    except ModuleNotFoundError:
        raise TypeError(f"its limits need pydantic; {install_advice('pydantic')}") from None
    may_clash = "$defs" in _schema(_shape(others, set()))
    return PydanticArguments(hints, optional, "pydantic_" if may_clash else "")
