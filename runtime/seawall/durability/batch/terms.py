"""What a bulk run is asked, besides its rows."""

from typing import Any

from msgspec import Struct

from seawall_machines.config import policies
from seawall_machines.failures.errors import ValidationError

from ...core.calls.runtime import Runtime
from ...providers.output import MAX_ANSWER_ATTEMPTS, OutputForm
from ...suggestions import suggestion


class Terms(Struct, frozen=True, kw_only=True):
    request_class: str = "background"
    concurrency: int = 256
    tenant: str | None = None
    within: float | None = None
    form: OutputForm | None = None  # in place of the one that each row's request asks for
    max_answer_attempts: int = MAX_ANSWER_ATTEMPTS
    packs: bool = False  # each row is one text to embed, and many go in a request
    options: dict[str, Any] = {}  # of each call. They are no part of what a row asks.

    @property
    def allows_fallback(self) -> bool:
        return self.options.get("fallbacks") != []

    def check(self, runtime: Runtime) -> None:
        for name in ("concurrency", "max_answer_attempts"):
            if not (type(count := getattr(self, name)) is int and 0 < count < 1e12):
                raise ValidationError(f"{name} must be a positive number, not {count!r:.60}")
        if self.request_class not in (classes := policies(runtime.config.retry_policy)):
            known = suggestion(self.request_class, classes, "request classes")
            raise ValidationError(f"unknown request class {self.request_class!r}; {known}")
        for model in self.options.get("fallbacks", ()):
            runtime.resolve(model)
