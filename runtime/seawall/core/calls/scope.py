"""The work that a call is part of, such as a job or an agent's run.

A tool may call a model itself, or run a second agent, and nobody passes it the job's tags. So they
travel in a context variable, and each attempt's usage comes back the same way.
"""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from seawall_machines.failures.errors import Attempt
from seawall_machines.records import Usage

T = TypeVar("T")


class Scope:
    def __init__(
        self,
        tags: Mapping[str, Any],
        request_class: str | None,
        outer: "Scope | None",
        tenant: str | None = None,
    ) -> None:
        self.tags: Mapping[str, Any] = {**outer.tags, **tags} if outer else tags
        self.request_class: str = request_class or (outer.request_class if outer else "foreground")
        self.tenant: str | None = tenant or (outer.tenant if outer else None)
        self.usage = Usage()  # of every attempt inside it, whatever became of that
        self.billed_failures = 0  # attempts that may have been paid for, and gave no answer
        self.withheld: Collection[str] = outer.withheld if outer else ()  # as on a `Plan`
        self._outer = outer

    def count(self, attempt: Attempt) -> None:
        self.usage += attempt.usage
        self.billed_failures += attempt.is_billed and attempt.outcome != "success"
        if self._outer:
            self._outer.count(attempt)


current_scope: ContextVar[Scope | None] = ContextVar("seawall_scope", default=None)


class Recorder(Protocol):
    """A workflow, which replays the calls that it has finished. It is unset inside each of them."""

    async def call(
        self,
        what: str,
        given: object,
        make: Callable[[], Awaitable[T]],
        hidden: Mapping[str, object] = {},
    ) -> T:
        """`what` and `given` tell it from other calls. It may also be about `hidden` objects."""

    def stream(self, given: object, stream: T) -> T:
        """Stand in for a stream that is not yet open."""

    def agent_run(
        self, given: object, hidden: Mapping[str, object], journal: Any
    ) -> AbstractAsyncContextManager[Any]:
        """Give the run its journal, unless it has one."""


current_recorder: ContextVar[Recorder | None] = ContextVar("seawall_recorder", default=None)


@contextmanager
def call_scope(
    tags: Mapping[str, Any], request_class: str | None = None, tenant: str | None = None
) -> Iterator[Scope]:
    """Calls made inside the block get these tags, and this class and tenant by default."""
    scope = Scope(tags, request_class, current_scope.get(), tenant)
    token = current_scope.set(scope)
    try:
        yield scope
    finally:
        current_scope.reset(token)
