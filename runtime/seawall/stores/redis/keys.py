"""The gateway's keys in Redis or Valkey. Each operation is one run of `keys.lua`."""

import msgspec

from ..keys import KeyStore
from .script import RedisScript


class RedisKeys(KeyStore):
    def __init__(self, script: RedisScript) -> None:
        self._script = script

    async def version(self) -> str:
        return str((await self._script.run("version")).decode())

    async def _records(self) -> list[tuple[bytes, bytes]]:
        lines: bytes = await self._script.run("records")
        return [line.partition(b" ")[::2] for line in lines.splitlines()]

    async def _write(self, records: dict[str, str], old_version: str, new_version: str) -> bool:
        data = msgspec.json.encode(records)
        return bool(await self._script.run("write", old_version, new_version, data))
