"""OpenAI's batches: one file in, and a file each of answers and of errors out."""

from random import Random
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ..behaviour import Batches
from .batch import DAY, Batch, Row, State
from .files import Expiry, Files
from .validation import Input, Problem
from .wire import BatchRequest, Refused, Routes, new_id, page, parameters, read_json

_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]
_TIMED: tuple[State, ...] = (
    "in_progress",
    "completed",
    "failed",
    "expired",
    "cancelling",
    "cancelled",
)
_NEVER_RAN = {
    "expired": "This request could not be executed before the completion window expired.",
    "cancelled": "This request was not executed because the batch was cancelled.",
}


class _Order(Struct, frozen=True, forbid_unknown_fields=True):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/responses", "/v1/embeddings"]
    completion_window: Literal["24h"]
    metadata: Annotated[dict[_Key, _Value], Meta(max_length=16)] | None = None
    output_expires_after: Expiry | None = None


class OpenAIBatch(Batch):
    def __init__(
        self, request: BatchRequest, order: _Order, given: Input, files: Files, random: Random
    ) -> None:
        id = new_id("batch_", random)
        super().__init__(id, order.endpoint, request.headers, given.rows, request.at, "validating")
        self.model, self.tokens = given.model, given.tokens
        self.problems = given.problems  # known at once, and told when validation ends
        self._order, self._files, self._random = order, files, random
        self._lines = {"output": bytearray(), "error": bytearray()}
        self._file_ids: dict[str, str] = {}

    def is_valid(self) -> bool:
        if self._order.input_file_id not in self._files.held:
            self.problems = [Problem("invalid_request", "The input file was not found.")]
        return not self.problems

    def write(self, row: Row, status: int, body: bytes) -> None:
        request_id = new_id("req_", self._random)
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
        self._add("output" if status == 200 else "error", row, response, None)

    def _add(self, kind: str, row: Row, response: object, error: object) -> None:
        ids = {"id": new_id("batch_req_", self._random), "custom_id": row.custom_id}
        line = msgspec.json.encode(ids | {"response": response, "error": error})
        self._lines[kind] += line + b"\n"

    def publish(self) -> None:
        for row in self.rows if "in_progress" in self.entered else ():
            error = {"code": f"batch_{self.state}", "message": _NEVER_RAN[self.state]}
            self._add("error", row, None, error)
            self.errored += 1
        expiry = self._order.output_expires_after
        life = expiry.seconds if expiry else None
        self._file_ids = {
            kind: self._files.add(
                f"{self.id}_{kind}.jsonl", "batch_output", bytes(lines), self._now, life
            )
            for kind, lines in self._lines.items()
            if lines
        }
        self._lines = {}

    def show(self) -> dict[str, Any]:
        usage, has_begun = self.usage, "in_progress" in self.entered
        times = {
            f"{state}_at": int(self.entered[state]) if state in self.entered else None
            for state in _TIMED
        }
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.path,
            "model": self.model if has_begun else None,
            "errors": {"object": "list", "data": self.problems} if self.state == "failed" else None,
            "input_file_id": self._order.input_file_id,
            "completion_window": "24h",
            "status": self.state,
            "output_file_id": self._file_ids.get("output"),
            "error_file_id": self._file_ids.get("error"),
            "created_at": int(self.created_at),
            "expires_at": int(self.created_at) + DAY,
            "finalizing_at": times["completed_at"],
            **times,
            "request_counts": {
                "total": self.total if has_begun else 0,
                "completed": self.succeeded,
                "failed": self.errored,
            },
            "usage": {
                "input_tokens": usage.input_tokens,
                "output_tokens": usage.output_tokens,
                "total_tokens": usage.total_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            },
            "metadata": self._order.metadata,
        }


class OpenAIBatches:
    def __init__(self, files: Files, random: Random) -> None:
        self._files, self._random = files, random
        self.held: dict[str, OpenAIBatch] = {}  # the oldest first
        self.routes: Routes = {
            "GET ": self._list,
            "GET /{id}": lambda _, id: self._find(id).show(),
            "POST /{id}/cancel": self._cancel,
        }

    def create(self, request: BatchRequest, settings: Batches) -> OpenAIBatch:
        order = read_json(request, _Order)
        file = self._files.held.get(order.input_file_id)
        if not file or file.shown["purpose"] != "batch":
            raise Refused(400, f"No file {order.input_file_id} was uploaded with purpose 'batch'.")
        given = Input(file.content, order.endpoint)
        given.problems = given.problems or self._troubles(given, settings)
        batch = OpenAIBatch(request, order, given, self._files, self._random)
        self.held[batch.id] = batch
        return batch

    def _troubles(self, given: Input, settings: Batches) -> list[Problem]:
        """Why a sound file fails all the same."""
        running = (b for b in self.held.values() if not (b.has_ended or b.problems))
        queued = sum(batch.tokens for batch in running if batch.model == given.model)
        if (limit := settings.queue_tokens) is not None and queued + given.tokens > limit:
            message = (
                f"Enqueued token limit reached for {given.model} in organization org-sim. "
                f"Limit: {limit:,} enqueued tokens. "
                "Please try again once some in_progress batches have been completed."
            )
            return [Problem("token_limit_exceeded", message)]
        if self._random.random() < settings.fail_batch_share:
            return [Problem("server_error", "The server had an error while processing the batch.")]
        return []

    def _find(self, id: str) -> OpenAIBatch:
        if id not in self.held:
            raise Refused(404, f"No batch found with id '{id}'.")
        return self.held[id]

    def _list(self, request: BatchRequest, _: str) -> dict[str, Any]:
        given, ids = parameters(request), [*reversed(self.held)]
        limit, after = given.get("limit", "20"), given.get("after")
        return {"object": "list"} | page(ids, lambda id: self.held[id].show(), limit, 100, after)

    def _cancel(self, _: BatchRequest, id: str) -> dict[str, Any]:
        batch = self._find(id)
        if batch.has_ended:
            raise Refused(409, f"Cannot cancel a batch with status '{batch.state}'.")
        batch.cancel()
        return batch.show()
