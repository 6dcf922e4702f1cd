"""The secrets behind the tags on stored state, which must outlast a gateway's process.

There is usually one. If the store loses it, a gateway that starts just then makes another, and the
running ones put theirs back in front. Then the older makes the tags, and both are accepted.
"""

import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress

import anyio

from seawall_machines.failures.errors import StoreError, ValidationError

from . import open_store
from .store import KEPT_SECRETS

logger = logging.getLogger("seawall.serve")

VARIABLE = "SEAWALL_SECRET"
_SHORTEST = 16
_POLL = 1.0


def given_secret() -> str:
    """The secret in the environment, which outranks the store's, or else ""."""
    given = os.environ.get(VARIABLE, "").strip()
    if 0 < len(given) < _SHORTEST:
        raise ValidationError(f"{VARIABLE} needs at least {_SHORTEST} characters")
    return given


async def secrets_for(store: str) -> list[str]:
    """The environment's secret, or else the store's, which the first gateway to ask puts there."""
    if given := given_secret():
        return [given]
    async with open_store(store).secrets() as sync:
        return (await sync([], _fresh()))[0]


async def keep_secrets(store: str, known: list[str], use: Callable[[list[str]], None]) -> None:
    """For as long as it runs, put back what the store loses, and pass on what others put back."""
    while not given_secret():
        with suppress(StoreError):  # the runtime reports a store that is away
            async with open_store(store).secrets() as sync:
                while True:
                    found, lost = await sync(known, _fresh())
                    if lost:
                        logger.error("the store had lost the gateway's secret; it is now put back")
                    elif found != known:
                        logger.warning("the store has another gateway's secret; both are accepted")
                    use(known := found)
                    await anyio.sleep(_POLL)
        await anyio.sleep(_POLL)


def merged(stored: list[str], known: list[str], new: str) -> tuple[list[str], int]:
    """What a store is to hold, and how many known secrets it had lost. `secret.lua` repeats it."""
    lost = [each for each in known if each not in stored]
    return [*lost, *stored][:KEPT_SECRETS] or [new], len(lost)


def _fresh() -> str:
    return secrets.token_hex(32)
