"""The gateway's keys, of which a store has only the digests."""

from typing import Protocol

from msgspec import Struct


class StoredKey(Struct, frozen=True):
    """Times are seconds since the epoch."""

    digest: str  # SHA-256, in hex
    tenant: str
    name: str
    created: float
    expires: float | None = None
    revoked: float | None = None


class KeyStore(Protocol):
    async def read(self) -> list[StoredKey]:
        """Every key that was ever made, oldest first."""
