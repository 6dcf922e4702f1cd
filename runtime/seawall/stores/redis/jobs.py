"""Jobs in Redis or Valkey. Each operation is one run of `jobs.lua`."""

from collections.abc import Mapping, Sequence
from typing import Any

from seawall_machines.jobs.job import FORMAT, JobState

from ..jobs import (
    MAX_BYTES,
    Claim,
    Committed,
    EventPage,
    JobStore,
    Row,
    Send,
    Sent,
    Write,
    newer_format,
    rows_from,
    to_json,
)
from .script import RedisScript


class RedisJobs(JobStore):
    def __init__(self, script: RedisScript) -> None:
        self._script = script

    async def check_format(self) -> None:
        if (found := int(await self._run("open", FORMAT))) > FORMAT:
            raise newer_format(self._script.name, found)

    async def times(
        self, state: JobState, limit: int, age: float | None = None
    ) -> dict[str, float]:
        found = iter(await self._run("times", state, limit, age))
        return {id.decode(errors="replace"): float(at) for id, at in zip(found, found, strict=True)}

    async def counts(self) -> dict[JobState, int]:
        return dict(zip(JobState, await self._run("counts", list(JobState)), strict=True))

    async def lane_sizes(self) -> dict[str, int]:
        found = iter(await self._run("sizes"))
        return {lane.decode(errors="replace"): int(n) for lane, n in zip(found, found, strict=True)}

    async def send(self, send: Send) -> Sent:
        sent: Sent = (await self._run("send", send)).decode()
        return sent

    async def events(self, id: str, after: int, limit: int) -> EventPage | None:
        if not (found := await self._run("events", id, str(after + 1), limit)):
            return None
        state, token, last, rows = found
        return EventPage(state.decode(), token.decode(errors="replace"), last, [*map(tuple, rows)])

    async def fired(self, schedule: str) -> tuple[int | None, float]:
        now, *last = await self._run("fired", schedule)
        return last[0] if last else None, float(now)

    async def fire(
        self, schedule: str, last: int | None, until: int, writes: Sequence[Write]
    ) -> bool:
        return bool(await self._run("fire", schedule, last, until, writes))

    async def _messages(self, seen: Mapping[str, int]) -> list[tuple[str, int, bytes, bytes]]:
        found = await self._run("messages", seen)
        return [(id.decode(), number, topic, data) for id, number, topic, data in found]

    async def _commit(self, writes: Sequence[Write], claims: Sequence[Claim]) -> Committed:
        refused, claimed, ready = await self._run("exchange", writes, claims, MAX_BYTES)
        return Committed([id.decode() for id in refused], rows_from(*claimed), ready)

    async def _claim_from(self, lane: bytes, claim: Claim) -> list[Row]:
        return rows_from(*await self._script.run("claim_from", to_json([claim, MAX_BYTES]), lane))

    async def _read(self, ids: Sequence[str]) -> tuple[list[Row], int]:
        rows, count = await self._run("read", ids, MAX_BYTES)
        return rows_from(*rows), count

    async def _steps(self, id: str) -> bytes:
        return bytes(await self._run("steps", id))

    async def _run(self, operation: str, *arguments: Any) -> Any:
        return await self._script.run(operation, to_json(arguments))
