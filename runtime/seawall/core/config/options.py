"""A call's options, each declared once, with its type and its check.

Every interface learns them from here: which keywords are Seawall's own and not the provider's, how
to check them, and what `help` shows. A check is handed the option's name and a value other than
None, and returns the value to keep.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypedDict, get_args

from seawall_machines.config import LONGEST_TENANT, OnBreak
from seawall_machines.failures.errors import ValidationError


def wrong_type(name: str, expected: str, value: object) -> ValidationError:
    """It leaves the value out, as that may be a prompt or a key in the wrong place."""
    return ValidationError(f"{name} must be {expected}, not {type(value).__name__}")


def _string(name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    raise wrong_type(name, "a string", value)


def _seconds(name: str, value: object) -> float:
    if isinstance(value, (int, float)) and value is not True and value > 0:
        return value
    raise ValidationError(f"{name} must be a positive number of seconds, not {value!r}")


def _hashable(name: str, value: object) -> object:
    try:
        hash(value)
    except TypeError:
        raise wrong_type(name, "a string", value) from None
    return value


def _mapping(name: str, value: object) -> object:
    if isinstance(value, (dict, Mapping)):  # a dict is known without running the ABC's Python
        return value
    raise wrong_type(name, "a mapping", value)


def _model_names(name: str, value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise wrong_type(name, "a list of model names", value)
    models = list(value)
    for model in models:
        if not isinstance(model, str):
            raise wrong_type(f"each of {name}", "a model's name", model)
    return models


def _tenant(name: str, value: object) -> str:
    tenant = _string(name, value)
    if not 0 < len(tenant) <= LONGEST_TENANT:
        raise ValidationError(f"{name} must have 1 to {LONGEST_TENANT} characters, or be None")
    return tenant


def _on_break(name: str, value: object) -> object:
    if value in get_args(OnBreak):
        return value
    raise ValidationError(f'{name} must be "continue", "restart" or "raise"')


class DataOptions(TypedDict, total=False):
    """All but `hooks`, whose type is defined above this, as a `Recovery` must know these names."""

    model: Annotated[str | None, _string]
    request_class: Annotated[str | None, _string]
    timeout: Annotated[float | None, _seconds]
    session: Annotated[str | None, _hashable]
    tags: Annotated[Mapping[str, Any] | None, _mapping]
    fallbacks: Annotated[Iterable[str] | None, _model_names]
    tenant: Annotated[str | None, _tenant]
    on_break: Annotated[OnBreak | None, _on_break]


CALL_KEYWORDS = frozenset((*DataOptions.__annotations__, "hooks"))


def check_tenant(tenant: object) -> None:
    if tenant is not None:
        _tenant("tenant", tenant)
