"""What every kind of store provides. Each part is opened by itself, by those who need it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # a plain call should not pay to import them
    from seawall_machines.limits.reports import Answer, Report

    from .jobs import JobStore
    from .keys import KeyStore
    from .spending import SpendingStore

# It is given the secrets that are known here, and a new one for if nobody has any. It puts those
# that the store lacks in front, and returns the first `KEPT_SECRETS`, and how many it had lacked.
SyncSecrets = Callable[[list[str], str], Awaitable[tuple[list[str], int]]]
KEPT_SECRETS = 8


class SharedLimits(Protocol):
    """Where a fleet shares its pauses, open circuits and declared limits."""

    name: str  # safe to log

    def connected(self) -> AbstractAsyncContextManager[None]:
        """A connection for `run`. It may be entered again once it has failed."""

    async def run(self, member: str, reports: Sequence[Report], /) -> list[Answer]:
        """Take one member's reports and answer each, in one commit."""


class Store(ABC):
    """One place for jobs, spending, the gateway's keys and secrets, and a fleet's limits."""

    url: str  # opens the same store from any working directory; it may hold a password
    is_shared: bool  # whether any other process could reach it

    @abstractmethod
    def exists(self) -> bool:
        """False if opening a part would make a new store."""

    @abstractmethod
    def jobs(self) -> AbstractAsyncContextManager[JobStore]:
        """Jobs, with their steps, messages and events."""

    @abstractmethod
    def spending(self) -> AbstractAsyncContextManager[SpendingStore]:
        """The records of spending, and the credit that budgets draw on."""

    @abstractmethod
    def keys(self) -> AbstractAsyncContextManager[KeyStore]:
        """The gateway's keys. Opening them reaches nothing, so it makes no store."""

    @abstractmethod
    def secrets(self) -> AbstractAsyncContextManager[SyncSecrets]:
        """The secrets behind the gateway's tags."""

    @abstractmethod
    def limits(self) -> SharedLimits | None:
        """None if each process keeps to its limits by itself."""
