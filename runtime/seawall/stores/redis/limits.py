"""A fleet's shared limits in Redis or Valkey. Each exchange is one run of `fleet.lua`."""

from collections.abc import Sequence

import msgspec

from seawall_machines.limits.reports import Answer, Report

from .script import RedisScript

_decode = msgspec.json.Decoder(Answer).decode


class RedisLimits:
    def __init__(self, script: RedisScript) -> None:
        self._script = script
        self.name, self.connected = script.name, script.connected

    async def run(self, member: str, reports: Sequence[Report], /) -> list[Answer]:
        return [*map(_decode, await self._script.run(member, msgspec.json.encode(reports)))]
