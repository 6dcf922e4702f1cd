"""The store for a fleet: Valkey or Redis. Each part is a Lua script, and each operation one run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..store import KEPT_SECRETS, SharedLimits, Store, SyncSecrets
from .address import Address  # first, as it says what to install
from .jobs import RedisJobs
from .keys import RedisKeys
from .limits import RedisLimits
from .script import RedisScript
from .spending import RedisSpending


class RedisStore(Store):
    is_shared = True

    def __init__(self, url: str) -> None:
        self.url, self._address = url, Address(url)

    def exists(self) -> bool:
        return True

    @asynccontextmanager
    async def jobs(self) -> AsyncIterator[RedisJobs]:
        async with self._connected("jobs.lua") as script:
            jobs = RedisJobs(script)
            await jobs.check_format()
            yield jobs

    @asynccontextmanager
    async def spending(self) -> AsyncIterator[RedisSpending]:
        async with self._connected("spending.lua") as script:
            yield RedisSpending(script)

    @asynccontextmanager
    async def keys(self) -> AsyncIterator[RedisKeys]:
        async with self._connected("keys.lua") as script:
            yield RedisKeys(script)

    @asynccontextmanager
    async def secrets(self) -> AsyncIterator[SyncSecrets]:
        async def sync(known: list[str], new: str) -> tuple[list[str], int]:
            kept, lost = await script.run(str(KEPT_SECRETS), new, *known)
            return kept.decode().split("\n"), lost

        async with self._connected("secret.lua") as script:
            yield sync

    def limits(self) -> SharedLimits:
        return RedisLimits(RedisScript(self._address, "fleet.lua"))

    @asynccontextmanager
    async def _connected(self, file: str) -> AsyncIterator[RedisScript]:
        script = RedisScript(self._address, file)
        async with script.connected():
            yield script
