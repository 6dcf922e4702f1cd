"""The gateway's keys, of which a store has only the digests.

A key is never deleted, and its one change is to be revoked. So any two copies of the set can be
merged, which is how gateways repair a store that has lost data.
"""

import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from hashlib import sha256
from typing import Annotated, Literal

import anyio
import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from seawall_machines.config import LONGEST_TENANT
from seawall_machines.failures.errors import AgentError, StoreError, ValidationError

from ..groups import ungrouped
from . import open_store

logger = logging.getLogger("seawall.serve")

PREFIX = "sk-seawall-"
LONGEST_NAME = 64
LATEST = 253_370_764_800.0  # the start of the year 9999
_POLL = 0.2
_SLOW = 3.0  # a look that takes longer counts as failed, though it goes on
_NO_DIGEST = "0" * 64

KeyState = Literal["live", "expired", "revoked"]


class StoredKey(Struct, frozen=True):
    """Times are seconds since the epoch. A damaged record is revoked, and has no tenant or name."""

    digest: str  # SHA-256, in hex
    tenant: str
    name: str
    created: float
    expires: float | None = None
    revoked: float | None = None

    @property
    def hint(self) -> str:
        """Enough of the digest to tell which key someone holds."""
        return self.digest[:8]

    @property
    def is_damaged(self) -> bool:
        return not self.tenant

    def is_live(self, now: float) -> bool:
        return self.revoked is None and (self.expires is None or now < self.expires)

    def state(self, now: float) -> KeyState:
        return "live" if self.is_live(now) else "expired" if self.revoked is None else "revoked"


Keys = dict[str, StoredKey]  # by digest


def digest_of(key: str) -> str:
    return sha256(key.encode()).hexdigest()


class KeyStore(ABC):
    """Each kind of store has only to keep records by digest, and one version for them all."""

    @abstractmethod
    async def version(self) -> str:
        """Any write changes it, to a value that it never had."""

    @abstractmethod
    async def _records(self) -> Iterable[tuple[bytes, bytes]]:
        """Each digest, with its record."""

    @abstractmethod
    async def _write(self, records: dict[str, str], old_version: str, new_version: str) -> bool:
        """In one commit, and only if the version is still the old one."""

    async def read(self) -> list[StoredKey]:
        """Every key that was ever made, oldest first."""
        return _oldest_first(_decode(*each) for each in await self._records())

    async def create(self, tenant: str, name: str, expires: float | None = None) -> str:
        """Gives the key itself, which nothing keeps."""
        check_name("a tenant's name", tenant, LONGEST_TENANT)
        check_name("a key's name", name, LONGEST_NAME)
        if expires is not None and not time.time() < expires <= LATEST:
            raise ValidationError("a key's expiry must be in the future, and before the year 9999")
        key = PREFIX + secrets.token_hex(24)

        def add(stored: Keys) -> list[StoredKey]:
            now = time.time()
            for each in stored.values():
                if (each.tenant, each.name) == (tenant, name) and each.is_live(now):
                    raise ValidationError(
                        f"the tenant {tenant!r} already has a live key named {name!r};"
                        " choose another name, or revoke that key first"
                    )
            return [StoredKey(digest_of(key), tenant, name, now, expires)]

        await self._change(add)
        return key

    async def revoke(self, is_meant: Callable[[StoredKey], bool]) -> list[StoredKey]:
        """Gives those of the keys meant that had not been revoked before."""
        return await self._change(
            lambda stored: [
                replace(each, revoked=time.time())
                for each in stored.values()
                if each.revoked is None and is_meant(each)
            ]
        )

    async def restore(self, known: Collection[StoredKey]) -> list[StoredKey]:
        """Put back the keys and revocations that the store lacks, and give those."""
        return await self._change(lambda stored: _lost(known, stored))

    async def _change(self, decide: Callable[[Keys], list[StoredKey]]) -> list[StoredKey]:
        while True:  # it goes round again only if another's write succeeded
            version = await self.version()
            changed = decide({each.digest: each for each in await self.read()})
            records = {each.digest: msgspec.json.encode(each).decode() for each in changed}
            if not changed or await self._write(records, version, secrets.token_hex(8)):
                return changed


def check_name(what: str, name: str, longest: int) -> None:
    if not (0 < len(name) <= longest and name.isprintable() and name == name.strip()):
        raise ValidationError(
            f"{what} must be 1 to {longest} printable characters, with no space at either end"
        )
    if PREFIX in name:  # names are listed and logged
        raise ValidationError(f"{what} must not be a key")


_Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
_Name = Annotated[str, Meta(min_length=1)]
_Time = Annotated[float, Meta(ge=0, le=LATEST)]


class _Record(Struct):
    """With no defaults, so that a field which is lost does not mean "never"."""

    digest: _Digest
    tenant: _Name
    name: _Name
    created: _Time
    expires: _Time | None
    revoked: _Time | None


_read_record = msgspec.json.Decoder(_Record).decode


def _decode(digest: bytes, record: bytes) -> StoredKey:
    """What cannot be read may have been a revocation, so it counts as one."""
    try:
        key = StoredKey(*astuple(_read_record(record)))
        if key.digest.encode() == digest:
            return key
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    is_digest = len(digest) == len(_NO_DIGEST) and not digest.strip(b"0123456789abcdef")
    return StoredKey(digest.decode() if is_digest else _NO_DIGEST, "", "", 0.0, None, time.time())


def _oldest_first(keys: Iterable[StoredKey]) -> list[StoredKey]:
    return sorted(keys, key=lambda each: (each.created, each.digest))


def _merged(known: StoredKey | None, stored: StoredKey) -> StoredKey:
    if known is None:
        return stored
    if stored.is_damaged:
        return known if known.revoked is not None else replace(known, revoked=stored.revoked)
    if stored.revoked is None and known.revoked is not None:
        return replace(stored, revoked=known.revoked)
    return stored


def _lost(known: Iterable[StoredKey], stored: Keys) -> list[StoredKey]:
    merged = (_merged(each, stored.get(each.digest, each)) for each in known if not each.is_damaged)
    return [each for each in merged if each != stored.get(each.digest)]


class KeyFollower:
    """Tells `use` of every key that was ever made, at first and then whenever that changes."""

    def __init__(self, url: str, use: Callable[[list[StoredKey]], None]) -> None:
        self.failure: AgentError | None = None  # why the latest look failed, or is hanging
        self._store, self._use = open_store(url), use
        self._known: Keys | None = None
        self._version: str | None = None  # at which the store had all that is known
        self._has_looked = anyio.Event()

    async def first_look(self) -> None:
        """Wait until `run` has made its first attempt, successful or not."""
        await self._has_looked.wait()

    async def run(self) -> None:
        if not self._store.is_shared:
            self._learn([])
            self._note(None)
            await anyio.sleep_forever()
        while True:
            try:
                async with self._store.keys() as store:
                    while True:
                        await self._try_to_look(store)
                        await anyio.sleep(_POLL)
            except AgentError as error:
                self._note(error)
            await anyio.sleep(_POLL)

    async def _try_to_look(self, store: KeyStore) -> None:
        try:
            if self._known or self._store.exists():
                await self._look_while_watched(store)
            else:
                self._learn([])
        except AgentError as error:
            self._note(error)
        else:
            self._note(None)

    async def _look_while_watched(self, store: KeyStore) -> None:
        async def watch() -> None:
            await anyio.sleep(_SLOW)
            self._note(StoreError("the store does not answer"))

        async with ungrouped(anyio.create_task_group()) as tasks:
            tasks.start_soon(watch)
            try:
                await self._look(store)
            finally:
                tasks.cancel_scope.cancel()

    async def _look(self, store: KeyStore) -> None:
        if (version := await store.version()) == self._version:
            return
        self._version = None
        stored = await store.read()
        known = self._learn(stored).values()
        if not _lost(known, {each.digest: each for each in stored}):
            self._version = version
        elif lost := await store.restore(known):
            logger.error("the store had lost %d keys or revocations; they are put back", len(lost))

    def _learn(self, stored: list[StoredKey]) -> Keys:
        before = self._known or {}
        known = before | {each.digest: _merged(before.get(each.digest), each) for each in stored}
        if known != self._known:
            for each in stored:
                if each.is_damaged and known[each.digest] != before.get(each.digest):
                    logger.error("the key %s is damaged in the store, and is refused", each.hint)
            self._use(_oldest_first(known.values()))
            self._known = known
        return known

    def _note(self, failure: AgentError | None) -> None:
        if failure and not self.failure:
            logger.warning("%s; going on with the keys that are known", failure)
        elif self.failure and not failure:
            logger.warning("the store's keys can be read again")
        self.failure = failure
        self._has_looked.set()
