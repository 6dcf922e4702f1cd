"""The simulated provider: one implementation behind both the socket and the in-memory transport."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypedDict

import anyio
import msgspec
from msgspec.structs import replace

from seawall_machines.records import Usage

from ...hosts.server import Dropped, Head, Parts
from .behaviour import Behaviour
from .dialects import VLLM, Anthropic, OpenAI, Responses
from .embeddings import Embeddings, refusal_of
from .meters import Account
from .model import Model, Work
from .steps import Answer, Fail, Hang, Raw, Received, Reset, Step

Responder = Callable[[Received], Step | Awaitable[Step]]

_JSON = {"content-type": "application/json"}
_EVENTS = {"content-type": "text/event-stream"}
_DIALECTS: dict[str, type[OpenAI | Anthropic | Responses]] = {
    "messages": Anthropic,
    "responses": Responses,
    "embeddings": Embeddings,
}
_GREETING = Answer(["Hello ", "from ", "the ", "simulated ", "provider."])


class _OutputConfig(TypedDict, total=False):
    effort: str | None


class _Checked(TypedDict, total=False):
    """The fields of a request that the provider reads."""

    messages: list[dict[str, Any]]
    input: str | list[Any]
    max_output_tokens: int | None
    reasoning: _OutputConfig | None
    max_tokens: int | None
    max_completion_tokens: int | None
    stream_options: dict[str, Any] | None
    reasoning_effort: str | None
    output_config: _OutputConfig | None


class Provider:
    """A simulated provider, for tests and benchmarks.

    It answers with the steps of `script` in turn, and then by `behaviour`, or else `default`.
    """

    def __init__(
        self,
        *script: Step | Responder,
        default: Step | Responder = _GREETING,
        behaviour: Behaviour | None = None,
        seed: int | str = 0,
        api_key: str | None = None,
        record: bool = True,
        account: Account | None = None,
        serves_responses: bool = True,
    ) -> None:
        self.script = deque(script)
        self.default = default
        self.api_key = api_key
        self.record = record
        self.serves_responses = serves_responses
        self.requests: list[Received] = []
        self.arrivals: list[float] = []  # seconds after `start`; kept even where `record` is off
        self.in_flight = self.peak_in_flight = 0
        self._model = behaviour and Model(behaviour, seed, account)
        self._origin: float | None = None

    @property
    def bills(self) -> list[tuple[int | None, Usage]]:
        """What its behaviour has billed: for each call, its arrival's number and its usage."""
        return self._model.bills if self._model else []

    @property
    def tokens(self) -> int:
        """What its behaviour has read and written, in the calls that have ended."""
        return sum(usage.total_tokens for _, usage in self.bills)

    def start(self) -> float:
        """Count the behaviour's phases from now. Otherwise they count from the first request."""
        self._origin = anyio.current_time()
        if self._model:
            self._model.origin = self._origin
        return self._origin

    async def respond(self, path: str, query: str, headers: dict[str, str], body: bytes) -> Parts:
        """The response to one request: its status and headers, and then its body in pieces."""
        origin = self.start() if self._origin is None else self._origin
        request = Received(anyio.current_time(), path, headers, _parse(body), query)
        self.arrivals.append(request.at - origin)
        if self.record:
            self.requests.append(request)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        work = None
        try:
            step = await self._choose(request)
            if isinstance(step, Work):
                work, step = step, step.answer
            elif isinstance(step, Answer | Fail) and step.delay:
                await anyio.sleep(step.delay)
            is_vllm = work and self._model and self._model.at(request.at).like == "vllm"
            for part in _parts(request, step, VLLM if is_vllm else OpenAI):
                if isinstance(part, Hang):
                    await anyio.sleep_forever()
                elif isinstance(part, Reset):
                    raise Dropped
                elif not isinstance(part, range):
                    yield part
                elif work:
                    await work.reach(part.stop)
                elif isinstance(step, Answer) and step.chunk_delay and part:
                    await anyio.sleep(step.chunk_delay * len(part))
        finally:
            self.in_flight -= 1
            if work:
                work.close()

    async def _choose(self, request: Received) -> Step | Work:
        is_responses = self.serves_responses and request.path.endswith("/responses")
        is_embeddings = request.path.endswith("/embeddings")
        has_input = is_responses or is_embeddings
        if not (has_input or request.path.endswith(("/chat/completions", "/messages"))):
            return Fail(404, "Unknown request URL.", "unknown_url")
        if self.api_key is not None and self.api_key not in _keys(request.headers):
            return Fail(401, "Incorrect API key provided.", "invalid_api_key")
        if ("input" if has_input else "messages") not in request.body:
            return Fail(400, "The body must be a JSON chat request with a list of messages.")
        if is_embeddings and (refusal := refusal_of(request.body)):
            return refusal
        if self._model and not self.script:
            return await self._model.admit(request)
        step = self.script.popleft() if self.script else self.default
        chosen = step(request) if callable(step) else step
        return chosen if isinstance(chosen, Step) else await chosen


def _parse(body: bytes) -> dict[str, Any]:
    """The request's fields, or none where it is malformed."""
    try:
        fields: dict[str, Any] = msgspec.json.decode(body)
        msgspec.convert(fields, _Checked)
    except ValueError:
        return {}
    return fields


def _keys(headers: Mapping[str, str]) -> tuple[str | None, ...]:
    bearer = headers.get("authorization", "").removeprefix("Bearer ")
    return bearer, headers.get("x-api-key"), headers.get("api-key")


def _parts(
    request: Received, step: Step, chat: type[OpenAI]
) -> Iterator[Head | bytes | range | Hang | Reset]:
    """A response in order. A range stands for the time from one chunk, by number, to another."""
    dialect = _DIALECTS.get(request.path.rpartition("/")[2], chat)
    streamed = request.body.get("stream")
    if isinstance(step, Hang | Reset):
        yield step
    elif isinstance(step, Raw):
        yield step.status, step.headers
        yield step.body.encode() if isinstance(step.body, str) else step.body
    elif isinstance(step, Fail):
        as_event = streamed and step.in_body
        headers = {**(_EVENTS if as_event else _JSON), **step.headers}
        if step.retry_after is not None:
            headers["retry-after"] = f"{step.retry_after:.10g}"
        yield 200 if step.in_body else step.status, headers
        yield dialect.error_event(step) if as_event else dialect.error(step)
    else:
        writer = dialect(request, step)
        then = replace(step.then, in_body=True) if isinstance(step.then, Fail) else step.then
        if streamed:
            yield 200, {**_EVENTS, **step.headers}
            yield writer.opening()
            for number, chunk in enumerate(step.chunks):
                yield range(max(number - 1, 0), number)
                yield writer.chunk(chunk)
            calls = writer.tool_calls() if step.tool_calls or not then else b""  # it ends the text
            if isinstance(then, Fail):
                yield calls + dialect.error_event(then)
            else:
                yield calls + (b"" if then else writer.ending())
        else:
            yield range(len(step.chunks) - 1)
            yield 200, {**_JSON, **step.headers}
            if isinstance(then, Fail):
                yield dialect.error(then)
            else:
                whole = writer.whole()
                yield whole[: len(whole) // 2] if then else whole
        if isinstance(then, Hang | Reset):
            yield then
