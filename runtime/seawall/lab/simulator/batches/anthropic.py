"""Anthropic's message batches: the requests come inline, and nothing shows until all have ended."""

from datetime import UTC, datetime
from random import Random
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..behaviour import Batches
from ..steps import Fail, Raw
from .batch import DAY, Batch, Row
from .wire import BatchRequest, Refused, Routes, new_id, page, parameters, read_json

MOST_REQUESTS = 100_000
MOST_BYTES = 256_000_000  # the smaller reading of "256 MB"
_KEPT = 29 * DAY


class _Request(Struct, forbid_unknown_fields=True, gc=False):
    custom_id: Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
    params: msgspec.Raw


class _Order(Struct, forbid_unknown_fields=True):
    requests: Annotated[list[_Request], Meta(min_length=1, max_length=MOST_REQUESTS)]


class AnthropicBatch(Batch):
    def __init__(self, id: str, request: BatchRequest, rows: list[Row]) -> None:
        path = request.path.removesuffix("/batches")
        super().__init__(id, path, request.headers, rows, request.at, "in_progress")
        self.results = bytearray()
        self.archived_at: float | None = None
        self._url = f"{request.scheme}://{request.headers.get('host')}{request.path}/{id}/results"

    def refusal_of(self, body: dict[str, Any]) -> Fail | None:
        for name in "messages", "model", "max_tokens":
            if not body.get(name):
                return Fail(400, f"{name}: Field required")
        return Fail(400, "stream: A batch cannot stream.") if body.get("stream") else None

    def write(self, row: Row, status: int, body: bytes) -> None:
        kind, field = ("succeeded", "message") if status == 200 else ("errored", "error")
        self._add(row, {"type": kind, field: msgspec.Raw(body)})

    def _add(self, row: Row, result: dict[str, Any]) -> None:
        self.results += msgspec.json.encode({"custom_id": row.custom_id, "result": result}) + b"\n"

    @property
    def _never_ran(self) -> str:
        return "canceled" if self.state == "cancelled" else "expired"

    def publish(self) -> None:
        for row in self.rows:
            self._add(row, {"type": self._never_ran})

    def show(self) -> dict[str, Any]:
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        if self.has_ended:
            status, rest = "ended", self.total - self.succeeded - self.errored
            counts |= {"succeeded": self.succeeded, "errored": self.errored, self._never_ran: rest}
        else:
            status = "canceling" if self.state == "cancelling" else "in_progress"
            counts["processing"] = self.total
        return {
            "id": self.id,
            "type": "message_batch",
            "processing_status": status,
            "request_counts": counts,
            "ended_at": _date(self.entered[self.state] if self.has_ended else None),
            "created_at": _date(self.created_at),
            "expires_at": _date(self.created_at + DAY),
            "archived_at": _date(self.archived_at),
            "cancel_initiated_at": _date(self.entered.get("cancelling")),
            "results_url": self._url if self.has_ended else None,
        }


class AnthropicBatches:
    def __init__(self, random: Random) -> None:
        self._random = random
        self.held: dict[str, AnthropicBatch] = {}  # the oldest first
        self.routes: Routes = {
            "GET ": self._list,
            "GET /{id}": lambda _, id: self._find(id).show(),
            "GET /{id}/results": self._results,
            "POST /{id}/cancel": self._cancel,
            "DELETE /{id}": self._delete,
        }

    def create(self, request: BatchRequest, settings: Batches) -> AnthropicBatch:
        if len(request.body) > MOST_BYTES:
            raise Refused(413, "Request exceeds the maximum allowed number of bytes.")
        rows, seen = list[Row](), set[str]()
        for number, each in enumerate(read_json(request, _Order).requests):
            if each.custom_id in seen:
                raise Refused(400, f"requests.{number}.custom_id: Must be unique within a batch.")
            if memoryview(each.params)[0] != ord("{"):
                raise Refused(400, f"requests.{number}.params: Input should be an object.")
            seen.add(each.custom_id)
            rows.append(Row(each.custom_id, each.params))
        queued = sum(len(batch.rows) for batch in self.held.values())
        if (limit := settings.queue_requests) is not None and queued + len(rows) > limit:
            what = f"{limit:,} batch requests in the processing queue"
            raise Refused(429, f"This request would exceed your organization's limit of {what}.")
        batch = AnthropicBatch(new_id("msgbatch_", self._random), request, rows)
        self.held[batch.id] = batch
        return batch

    def expire(self, now: float) -> None:
        for batch in self.held.values():
            if now >= batch.began + _KEPT:
                batch.results, batch.archived_at = bytearray(), batch.created_at + _KEPT

    def _find(self, id: str) -> AnthropicBatch:
        if id not in self.held:
            raise Refused(404, f"No message batch has the id {id}.")
        return self.held[id]

    def _list(self, request: BatchRequest, _: str) -> dict[str, Any]:
        given, ids = parameters(request), [*reversed(self.held)]
        cursors = given.get("after_id"), given.get("before_id")
        return page(ids, lambda id: self.held[id].show(), given.get("limit", "20"), 1000, *cursors)

    def _results(self, _: BatchRequest, id: str) -> Raw:
        batch = self._find(id)
        if not batch.has_ended or batch.archived_at:
            raise Refused(404, f"Message batch {id} has no available results.")
        return Raw(200, bytes(batch.results), {"content-type": "application/x-jsonl"})

    def _cancel(self, _: BatchRequest, id: str) -> dict[str, Any]:
        batch = self._find(id)
        if batch.has_ended:
            raise Refused(400, f"Message batch {id} has ended, and cannot be canceled.")
        batch.cancel()
        return batch.show()

    def _delete(self, _: BatchRequest, id: str) -> dict[str, Any]:
        if not self._find(id).has_ended:
            raise Refused(400, f"Message batch {id} cannot be deleted until it has ended.")
        del self.held[id]
        return {"id": id, "message_batch_id": id, "type": "message_batch_deleted"}


def _date(unix: float | None) -> str | None:
    return None if unix is None else datetime.fromtimestamp(unix, UTC).isoformat()
