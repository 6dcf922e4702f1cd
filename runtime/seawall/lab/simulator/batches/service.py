"""A provider's batches together: it routes their requests, and answers their rows when due."""

import re
from collections.abc import Awaitable, Callable
from random import Random

import anyio
import msgspec

from seawall_machines.records import Usage

from ....groups import ungrouped
from ..behaviour import Batches
from ..responses import dialect_of
from ..steps import Answer, Fail, Raw, Received, Step, parse
from .anthropic import AnthropicBatches
from .batch import Batch, Row
from .files import Files
from .openai import OpenAIBatches
from .wire import BatchRequest, Refused

# The collection, an id in it, and what is asked of that.
ROUTE = re.compile(r"/(messages/batches|batches|files)(?:/([^/]+)(/cancel|/content|/results)?)?$")

Later = Callable[[], Awaitable[Step]]  # an async responder's answer, not yet asked for

_SERVER_ERROR = Fail(500, "The server had an error while processing your request.")
_VERSION = re.compile(r"\d{4}-\d\d-\d\d")


class Service:
    def __init__(
        self,
        seed: int | str,
        choose: Callable[[Received], Step | Later],
        bill: Callable[[str, Received, Usage], None],
    ) -> None:
        self._random = Random(f"batches {seed}")
        self._choose, self._bill = choose, bill
        self._files = Files(self._random)
        self._openai = OpenAIBatches(self._files, self._random)
        self._anthropic = AnthropicBatches(self._random)
        self._running: list[Batch] = []
        self._put_off: dict[tuple[Batch, str], tuple[Row, Received, Later]] = {}
        self._asking = anyio.Lock()

    @property
    def stored(self) -> set[str]:
        batches = self._anthropic.held.values()
        return {*self._files.held, *(batch.id for batch in batches if not batch.archived_at)}

    def handle(self, request: BatchRequest, route: re.Match[str], settings: Batches) -> Raw | Fail:
        collection, id, action = route.groups("")
        is_anthropic = collection == "messages/batches"
        if is_anthropic and not _VERSION.fullmatch(request.headers.get("anthropic-version", "")):
            return Fail(400, "anthropic-version: a valid header is required")
        batches = self._anthropic if is_anthropic else self._openai
        routes = self._files.routes if collection == "files" else batches.routes
        try:
            if handler := routes.get(f"{request.method} {id and '/{id}'}{action}"):
                reply = handler(request, id)
            elif request.method == "POST" and not id:
                batch = batches.create(request, settings)
                self._random.shuffle(batch.rows)
                self._running.append(batch)
                reply = batch.show()
            else:
                return Fail(405, f"{request.method} is not allowed on {request.path}.")
        except Refused as refused:
            return refused.fail
        if isinstance(reply, Raw):
            return reply
        return Raw(200, msgspec.json.encode(reply), {"content-type": "application/json"})

    def advance(self, until: float, settings: Batches) -> None:
        """Bring everything up to that time, under settings that held all the way."""
        for batch in self._running:
            for at, row in batch.advance(until, settings):
                request = Received(at, batch.path, batch.headers, parse(row.body))
                step: Step | Later | None = batch.refusal_of(request.body)
                if not step and self._random.random() < settings.fail_share:
                    step = _SERVER_ERROR
                if callable(step := step or self._choose(request)):
                    self._put_off[batch, row.custom_id] = row, request, step
                else:
                    self._finish(batch, row, request, step)
            batch.close_if_due()
        self._running = [batch for batch in self._running if not batch.is_closed]
        self._files.expire(until)
        self._anthropic.expire(until)

    async def ask_responders(self) -> None:
        """Answer the rows that `advance` could not, since it cannot await."""
        while self._put_off:
            async with self._asking, ungrouped(anyio.create_task_group()) as tasks:
                for key in self._put_off:
                    tasks.start_soon(self._ask, *key)

    async def _ask(self, batch: Batch, custom_id: str) -> None:
        row, request, later = self._put_off[batch, custom_id]
        self._finish(batch, row, request, await later())
        del self._put_off[batch, custom_id]
        batch.close_if_due()

    def _finish(self, batch: Batch, row: Row, request: Received, step: Step) -> None:
        dialect = dialect_of(batch.path)
        if isinstance(step, Answer) and step.then:
            step = step.then if isinstance(step.then, Fail) else _SERVER_ERROR
        if isinstance(step, Answer):
            writer = dialect(request, step, "batch")
            status, body = 200, writer.whole()
            batch.usage += writer.usage
            self._bill("batch", request, writer.usage)
        elif isinstance(step, Raw):
            status, body = step.status, _one_line(step.body)
        else:  # A row has no connection to hang on or to lose.
            fail = step if isinstance(step, Fail) else _SERVER_ERROR
            status, body = fail.status, dialect.error(fail)
        batch.succeeded += status == 200
        batch.errored += status != 200
        batch.write(row, status, body)


def _one_line(body: bytes | str) -> bytes:
    try:
        return msgspec.json.encode(msgspec.json.decode(body))
    except ValueError:
        return msgspec.json.encode(body if isinstance(body, str) else body.decode(errors="replace"))
