"""Anthropic's batch API. A batch bears no name of its maker's, so only its results tell whose."""

from collections.abc import Sequence
from contextlib import aclosing
from datetime import datetime

import msgspec
from msgspec import Raw, Struct

from seawall_machines.failures.errors import AgentError
from seawall_machines.jobs.submission import Receipt

from ..apis.codec import encode
from ..draft import BETAS
from ..http.post import Post
from .api import BatchApi, Remote, Result, part

_OF_THE_REQUEST = (b"invalid_request_error", b"not_found_error", b"permission_error")


class _Batch(Struct):
    id: str
    processing_status: str
    created_at: datetime | None = None
    request_counts: dict[str, int] = {}

    @property
    def at(self) -> float:
        return self.created_at.timestamp() if self.created_at else 0.0


class _Batches(Struct):
    data: list[_Batch]
    has_more: bool = False


class _Outcome(Struct, gc=False):
    type: str
    message: Raw = Raw()
    error: Raw = Raw()


class _Line(Struct, gc=False):
    custom_id: str | None
    result: _Outcome


_decode_line = msgspec.json.Decoder(_Line).decode


class AnthropicBatches(BatchApi):
    def line(self, custom_id: str, dialect: str, body: bytes) -> bytes:
        return encode({"custom_id": custom_id, "params": Raw(body)})

    async def begin(self, name: str, lines: Sequence[bytes]) -> Receipt:
        newest = (await self._ask(_Batches, "GET", "", limit=1)).data
        return Receipt(newest[0].id, newest[0].at) if newest else Receipt()

    async def create(
        self, name: str, receipt: Receipt, dialect: str, lines: Sequence[bytes], post: Post
    ) -> Remote:
        betas = {BETAS: post.headers[BETAS]} if BETAS in post.headers else {}
        body = b'{"requests":[%b]}' % b",".join(lines)
        return _remote(await self._ask(_Batch, "POST", "", body, betas))

    async def lookalikes(self, receipt: Receipt, rows: int) -> list[str]:
        found, after = list[str](), dict[str, str]()
        while True:  # newest first
            page = await self._ask(_Batches, "GET", "", b"", {}, limit=1000, **after)
            for each in page.data:
                if each.id == receipt.id or each.at < receipt.at:
                    return found
                if sum(each.request_counts.values()) == rows:
                    found.append(each.id)
            if not (page.has_more and page.data):
                return found
            after = {"after_id": page.data[-1].id}

    async def is_named(self, id: str, name: str) -> bool | None:
        try:
            if not (remote := await self.get(id)).is_over:
                return None
            async with aclosing(self.results(remote)) as results:
                async for result in results:
                    if result.custom_id:
                        return result.custom_id.startswith(name)
        except AgentError as error:
            if error.status != 404:  # or else its own maker has deleted it
                raise
        return False

    async def get(self, id: str) -> Remote:
        return _remote(await self._ask(_Batch, "GET", part(id)))

    async def cancel(self, id: str) -> None:
        await self._ask(object, "POST", f"{part(id)}/cancel")

    async def delete(self, name: str, receipt: Receipt, id: str) -> None:
        if id:
            await self._remove(part(id))

    def _result(self, line: bytes) -> Result:
        read = _decode_line(line)
        if (outcome := read.result).type == "succeeded":
            return Result(read.custom_id, 200, bytes(outcome.message))
        if outcome.type in ("canceled", "expired"):
            return Result(read.custom_id, 0)
        error = bytes(outcome.error)
        return Result(read.custom_id, 400 if any(e in error for e in _OF_THE_REQUEST) else 500)


def _remote(batch: _Batch) -> Remote:
    # Its `results_url` is not followed, as the key would go to whatever host that named.
    status, results = batch.processing_status, (f"{part(batch.id)}/results",)
    answered = batch.request_counts.get("succeeded", 0)
    return Remote(batch.id, status == "ended", status == "canceling", results, answered)
