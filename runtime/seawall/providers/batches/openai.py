"""OpenAI's batch API: a file of requests goes up, and a file of answers and one of errors come."""

import re
from collections.abc import Sequence
from math import inf
from typing import Literal

import httpx
import msgspec
from msgspec import Raw, Struct

from seawall_machines.failures.errors import AgentError
from seawall_machines.jobs.submission import Receipt

from ..apis import embeddings
from ..apis.codec import encode
from ..apis.registry import APIS
from ..http.post import Post
from .api import BatchApi, Remote, Result, part

_URLS = {embeddings.NAME: f"/v1{embeddings.PATH}"} | {n: f"/v1{a.path}" for n, a in APIS.items()}
_OVER = ("completed", "failed", "expired", "cancelled")
_NOT_RUN = ("batch_expired", "batch_cancelled")
_LIMIT = re.compile(r"Limit: (\d[\d,]{0,20})")


class _Error(Struct):
    code: str | None = None
    message: str | None = None


class _Errors(Struct):
    data: list[_Error] | None = None


class _Counts(Struct):
    completed: int = 0


class _Batch(Struct):
    id: str
    status: str
    created_at: float = inf
    input_file_id: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: _Errors | None = None
    request_counts: _Counts | None = None

    @property
    def files(self) -> list[str]:
        return [each for each in (self.output_file_id, self.error_file_id) if each]


class _Batches(Struct):
    data: list[_Batch]
    has_more: bool = False


class _File(Struct):
    id: str
    object: Literal["file"] = "file"
    filename: str = ""
    created_at: float = 0.0


class _Files(Struct):
    data: list[_File]


class _Response(Struct, gc=False):
    status_code: int = 200
    body: Raw = Raw()


class _Line(Struct, gc=False):
    custom_id: str | None = None
    response: _Response | None = None
    error: _Error | None = None


_decode_line = msgspec.json.Decoder(_Line).decode


class OpenAIBatches(BatchApi):
    def line(self, custom_id: str, dialect: str, body: bytes) -> bytes:
        line = {"custom_id": custom_id, "method": "POST", "url": _URLS[dialect], "body": Raw(body)}
        return encode(line) + b"\n"

    async def begin(self, name: str, lines: Sequence[bytes]) -> Receipt:
        file = f"{name}.jsonl", b"".join(lines), "application/jsonl"
        form = httpx.Request("POST", self._root, data={"purpose": "batch"}, files={"file": file})
        kind = {"content-type": form.headers["content-type"]}
        uploaded = await self._ask(_File, "POST", "/files", form.read(), kind)
        return Receipt(uploaded.id, uploaded.created_at)

    async def create(
        self, name: str, receipt: Receipt, dialect: str, lines: Sequence[bytes], post: Post
    ) -> Remote:
        body = {"input_file_id": receipt.id, "endpoint": _URLS[dialect], "completion_window": "24h"}
        named = encode(body | {"metadata": {"seawall": name}})
        return _remote(await self._ask(_Batch, "POST", "/batches", named))

    async def lookalikes(self, receipt: Receipt, rows: int) -> list[str]:
        after: dict[str, str] = {}
        while True:  # newest first
            page = await self._ask(_Batches, "GET", "/batches", b"", {}, limit=100, **after)
            if found := [each.id for each in page.data if each.input_file_id == receipt.id]:
                return found
            # Files and batches may be stamped by different clocks.
            if not (page.has_more and page.data) or page.data[-1].created_at < receipt.at - 3600:
                return []
            after = {"after": page.data[-1].id}

    async def is_named(self, id: str, name: str) -> bool:
        return True  # no other batch has its file

    async def get(self, id: str) -> Remote:
        return _remote(await self._ask(_Batch, "GET", f"/batches{part(id)}"))

    async def cancel(self, id: str) -> None:
        await self._ask(object, "POST", f"/batches{part(id)}/cancel")

    async def delete(self, name: str, receipt: Receipt, id: str) -> None:
        files = [receipt.id]
        if not receipt.id:  # the answer to its upload was lost
            listed = await self._ask(_Files, "GET", "/files", purpose="batch")
            files = [each.id for each in listed.data if each.filename == f"{name}.jsonl"]
        try:
            files += (await self._ask(_Batch, "GET", f"/batches{part(id)}")).files if id else ()
        except AgentError as error:
            if error.status != 404:
                raise
        for file in files:
            await self._remove(f"/files{part(file)}")

    def _result(self, line: bytes) -> Result:
        read = _decode_line(line)
        if read.response:
            return Result(read.custom_id, read.response.status_code, bytes(read.response.body))
        return Result(read.custom_id, 0 if read.error and read.error.code in _NOT_RUN else 500)


def _remote(batch: _Batch) -> Remote:
    results = tuple(f"/files{part(each)}/content" for each in batch.files)
    failure, limit = "", None
    if batch.status == "failed":
        errors = (batch.errors and batch.errors.data) or []
        failure = next((each.code for each in errors if each.code), "no reason")[:100]
        for said in (each.message or "" for each in errors if each.code == "token_limit_exceeded"):
            limit = float(found[1].replace(",", "")) if (found := _LIMIT.search(said)) else inf
    is_over, is_cancelling = batch.status in _OVER, batch.status in ("cancelling", "finalizing")
    answered = batch.request_counts.completed if batch.request_counts else 0
    return Remote(batch.id, is_over, is_cancelling, results, answered, failure, limit)
