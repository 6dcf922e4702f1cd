"""Which models stand in for which."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Annotated, Any, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from .failures.errors import ErrorKind

Count = Annotated[int, Meta(ge=0)]
TABLES = ("fallbacks", "content_policy_fallbacks", "context_window_fallbacks")


class _Default(IntEnum):
    """A number that the user did not write, and which is therefore no guard of theirs."""

    RETRIES = 3
    __repr__ = int.__repr__


class ClosedList(list[str]):
    """A call's fallbacks, where their own lists and `default_fallbacks` must add none to them."""


class FallbackConfig(
    Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, omit_defaults=True
):
    """The `[fallback]` table. Each `with_` method returns a changed copy."""

    fallbacks: dict[str, list[str]] = {}
    default_fallbacks: list[str] = []
    content_policy_fallbacks: dict[str, list[str]] = {}
    context_window_fallbacks: dict[str, list[str]] = {}
    max_fallbacks: Count = 5
    num_retries: Count = _Default.RETRIES

    @property
    def has_set_retries(self) -> bool:
        return self.num_retries is not _Default.RETRIES

    def get_fallbacks(self, model: str, kind: ErrorKind = ErrorKind.OTHER) -> list[str]:
        """The models to try after `model` fails that way. An empty entry means none."""
        match kind:
            case ErrorKind.CONTENT_POLICY:
                table = self.content_policy_fallbacks
            case ErrorKind.CONTEXT_WINDOW:
                table = self.context_window_fallbacks
            case _:
                table = self.fallbacks
        return list(table.get(model, self.default_fallbacks))

    def chain(self, model: str) -> list[str]:
        """`model` and those that may answer for it in an outage, in the order of trying."""
        models = [model]
        for tried in models:
            models += (other for other in self.get_fallbacks(tried) if other not in models)
        return models[: self.max_fallbacks + 1]

    def reach(self, model: str) -> list[str]:
        """`model` and all that may answer for it, after failures of any kind."""
        models = [model]
        for tried in models if self.max_fallbacks else ():
            others = (each for kind in ErrorKind for each in self.get_fallbacks(tried, kind))
            models += [other for other in dict.fromkeys(others) if other not in models]
        return models

    def for_call(self, model: str, targets: list[str]) -> Self:
        """With a call's own list. Entries for a kind of failure stand, unless it asks for none."""
        if isinstance(targets, ClosedList):
            tables = {
                table: {
                    name: names for name, names in getattr(self, table).items() if name == model
                }
                for table in ("content_policy_fallbacks", "context_window_fallbacks")
            }
            return replace(self, fallbacks={}, default_fallbacks=targets, **tables)
        if not targets:
            return replace(self, max_fallbacks=0)
        return self.with_fallback(model, targets).with_default_fallbacks(targets)

    def without(self, models: Iterable[str]) -> Self:
        """A copy in which those models have no general fallbacks."""
        for model in models:
            self = self.with_fallback(model, [])
        return self

    def renamed(self, rename: Callable[[str], str]) -> Self:
        tables: dict[str, Any] = {
            table: {
                rename(model): [*map(rename, targets)]
                for model, targets in getattr(self, table).items()
            }
            for table in TABLES
        }
        return replace(self, default_fallbacks=[*map(rename, self.default_fallbacks)], **tables)

    def with_fallback(self, model: str, targets: str | Iterable[str]) -> Self:
        """A copy in which `model` falls back to `targets`."""
        return self._with_entry("fallbacks", model, targets)

    def with_content_policy_fallback(self, model: str, targets: str | Iterable[str]) -> Self:
        """A copy in which `model` falls back to `targets` when its filter refuses a request."""
        return self._with_entry("content_policy_fallbacks", model, targets)

    def with_context_window_fallback(self, model: str, targets: str | Iterable[str]) -> Self:
        """A copy in which `model` falls back to `targets` when a request is too long for it."""
        return self._with_entry("context_window_fallbacks", model, targets)

    def with_default_fallbacks(self, targets: str | Iterable[str]) -> Self:
        """A copy in which a model with no entry of its own falls back to `targets`."""
        return replace(self, default_fallbacks=model_names(targets))

    def _with_entry(self, table: str, model: str, targets: str | Iterable[str]) -> Self:
        return replace(self, **{table: getattr(self, table) | {model: model_names(targets)}})


def model_names(targets: str | Iterable[str]) -> list[str]:
    return [targets] if isinstance(targets, str) else list(targets)
