"""Keeping up with who may come in, as the config is reloaded and keys are made and revoked."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

import anyio

from seawall_machines.failures.errors import ValidationError

from ..core.calls.runtime import Runtime, after_reload, bookkeeper_of
from ..stores.keys import KeyFollower, StoredKey
from .access import Access
from .refusals import Refusal
from .request_log import RequestLog, changes_between

logger = logging.getLogger("seawall.serve")

_CLOCK_CHECK = 0.5  # seconds; keys expire by the wall clock, which may be set


class CurrentAccess:
    """`on_change` is called after each change, before any waiting call can be sent."""

    def __init__(
        self, runtime: Runtime, log: RequestLog, on_change: Callable[[Access | Refusal], None]
    ) -> None:
        self._runtime, self._log, self._on_change = runtime, log, on_change
        self._config = runtime.config  # the last that was logged
        self.latest = Access(runtime.config, None)
        self.keys: list[StoredKey] | None = None  # until the store has answered
        self.follower = KeyFollower(bookkeeper_of(runtime).url, self._use)
        self._is_timing = False
        runtime.spawn(self.follower.run)
        after_reload(runtime, self._reloaded)

    def get(self) -> Access:
        """While the config has a bad key, nobody is let in."""
        access = self.latest
        is_current = access.config is self._runtime.config and access.keys is self.keys
        if is_current and (access.expires_at == inf or time.time() < access.expires_at):
            return access
        try:
            self.latest = Access(self._runtime.config, self.keys, access)
        except ValidationError as error:
            logger.error("the gateway refuses every request: %s", error)
            self._on_change(refusal := Refusal(503, "the gateway's keys are not set up"))
            raise refusal from None
        self._on_change(self.latest)
        self._report(access, self.latest)
        if self.latest.expires_at < inf and not self._is_timing:
            self._is_timing = True
            self._runtime.spawn(self._expire)
        return self.latest

    def _renew(self) -> None:
        with suppress(Refusal):
            self.get()

    def _use(self, keys: list[StoredKey]) -> None:
        self.keys = [*keys]
        self._renew()

    def _reloaded(self) -> None:
        old, self._config = self._config, self._runtime.config
        self._log.event("config_reloaded", changed=[*changes_between(old, self._config)])
        self._renew()

    async def _expire(self) -> None:
        while self.latest.expires_at < inf:
            await anyio.sleep(_CLOCK_CHECK)
            self._renew()
        self._is_timing = False

    def _report(self, old: Access, new: Access) -> None:
        if old.tenants and not new.tenants:
            logger.warning("no tenant has a key now, so the gateway refuses every call")
        for key in () if old.keys is None else new.keys or ():
            if key.is_damaged:  # the follower has reported it
                continue
            was, state = old.states.get(key.digest), new.states[key.digest]
            if was is None:
                self._log.event("key_created", tenant=key.tenant, key=key.name)
            if state != was and state != "live":
                self._log.event(f"key_{state}", tenant=key.tenant, key=key.name)
