"""The simulated provider: one implementation behind both the socket and the in-memory transport."""

import re
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from inspect import isawaitable, iscoroutine
from random import Random
from typing import cast

import anyio
from msgspec.structs import replace

from seawall_machines.records import Usage

from ...hosts.server import Dropped, Parts, Request
from .batches.service import ROUTE, Later, Service
from .batches.wire import BatchRequest
from .behaviour import Batches, Behaviour, Flex
from .dialects import VLLM, Anthropic, OpenAI
from .embeddings import refusal_of
from .meters import Account
from .model import Model, Work
from .responses import answer_parts, dialect_of, other_parts
from .steps import Answer, Fail, Hang, Raw, Received, Reset, Step, parse

Responder = Callable[[Received], Step | Awaitable[Step]]
Fault = Fail | Hang | Reset | Raw
BatchHook = Callable[[str, str, str], Fault | Awaitable[Fault | None] | None]

_GREETING = Answer(["Hello ", "from ", "the ", "simulated ", "provider."])
_WRONG_KEY = Fail(401, "Incorrect API key provided.", "invalid_api_key")
_NO_CAPACITY = Fail(429, "Resource unavailable. Please try again later.", "resource_unavailable")


class Provider:
    """A simulated provider, for tests and benchmarks.

    It answers with the steps of `script` in turn, and then by `behaviour`, or else `default`.
    With `batches` it serves the batch APIs, and with `flex` OpenAI's flex tier.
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
        batches: Batches | None = None,
        flex: Flex | None = None,
    ) -> None:
        self.script = deque(script)
        self.default = default
        self.api_key = api_key
        self.record = record
        self.serves_responses = serves_responses
        self.flex = flex
        self.requests: list[Received] = []
        self.batch_requests: list[BatchRequest] = []
        self.on_batch_request: BatchHook | None = None
        self.arrivals: list[float] = []  # seconds after `start`; kept even where `record` is off
        self.in_flight = self.peak_in_flight = 0
        self._model = behaviour and Model(behaviour, seed, account)
        self._origin: float | None = None
        self._random = Random(f"flex {seed}")
        self._billed = dict.fromkeys(("standard", "flex", "batch"), Usage())
        self._paid: list[tuple[str, Received]] = []
        self._batches = batches
        self._service = Service(seed, self._choose_for_row, self._bill)
        self._caught_up: float | None = None  # the time that the batches have reached
        self._is_catching_up = False

    @property
    def batches(self) -> Batches | None:
        """How its batch APIs behave. A new value holds from now, for running batches too."""
        return self._batches

    @batches.setter
    def batches(self, batches: Batches | None) -> None:
        self._catch_up()
        self._batches = batches

    @property
    def billed(self) -> dict[str, Usage]:
        """The usage that it has billed in each tier: `standard`, `flex` and `batch`."""
        self._catch_up()
        return dict(self._billed)

    @property
    def paid(self) -> list[tuple[str, Received]]:
        """The tier and the request of each answer that it has billed, if `record` is on."""
        self._catch_up()
        return self._paid

    @property
    def stored(self) -> set[str]:
        """The ids of the files and the Anthropic batches that still hold prompts or answers."""
        self._catch_up()
        return self._service.stored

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

    def receive(self, request: Request, scheme: str = "http") -> Parts:
        """The response to any request: its status and headers, and then its body in pieces."""
        path, query, headers, body = request.path, request.query, request.headers, request.body
        if route := ROUTE.search(path):
            now = self.start() if self._origin is None else anyio.current_time()
            if settings := self._batches_at(now):
                asked = BatchRequest(now, request.method, path, query, headers, body, scheme)
                return self._respond_about_batches(asked, route, settings)
        return self.respond(path, query, headers, body)

    async def respond(self, path: str, query: str, headers: dict[str, str], body: bytes) -> Parts:
        """The response to a request that is not about a batch or a file."""
        origin = self.start() if self._origin is None else self._origin
        request = Received(anyio.current_time(), path, headers, parse(body), query)
        self.arrivals.append(request.at - origin)
        if self.record:
            self.requests.append(request)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        flex, streamed = self._flex_for(request), bool(request.body.get("stream"))
        tier, slowness = ("flex", flex.slowness) if flex else ("standard", 1)
        work, usage = None, Usage()
        try:
            step = await self._choose(request, flex)
            if isinstance(step, Work):
                work, step = step, step.answer
            is_vllm = work and self._model and self._model.at(request.at).like == "vllm"
            dialect = dialect_of(path, VLLM if is_vllm else OpenAI)
            if isinstance(step, Answer):
                writer = dialect(request, step, tier)
                parts, usage = answer_parts(step, writer, streamed), writer.usage
                if not work:  # in full, even if its client leaves
                    self._bill(tier, request, usage)
            else:
                parts = other_parts(step, dialect, streamed)
            if isinstance(step, Answer | Fail) and step.delay:
                await anyio.sleep(step.delay * slowness)
            for part in parts:
                if isinstance(part, Hang | Reset):
                    await _break_off(part)
                elif not isinstance(part, range):
                    yield part
                elif work:
                    await work.reach(part.stop)
                elif isinstance(step, Answer) and step.chunk_delay and part:
                    await anyio.sleep(step.chunk_delay * len(part) * slowness)
        finally:
            self.in_flight -= 1
            if work:
                self._bill(tier, request, replace(usage, output_tokens=work.close()))

    async def _choose(self, request: Received, flex: Flex | None) -> Step | Work:
        if refusal := self._refusal_of(request):
            return refusal
        if flex and self._random.random() < flex.refuse_share:
            if self._model:
                await anyio.sleep(self._model.at(request.at).round_trip)
            return _NO_CAPACITY
        if self._model and not self.script:
            return await self._model.admit(request, flex.slowness if flex else 1)
        step = self.script.popleft() if self.script else self.default
        chosen = step(request) if callable(step) else step
        return chosen if isinstance(chosen, Step) else await chosen

    def _choose_for_row(self, request: Received) -> Step | Later:
        if refusal := self._refusal_of(request, checks_key=False):
            return refusal
        if self._model and not self.script:
            return self._model.answer(request)
        step = self.script.popleft() if self.script else self.default
        if not callable(step):
            return step
        if isinstance(chosen := step(request), Step):
            return chosen
        if iscoroutine(chosen):
            chosen.close()  # It has not begun, and nobody may ever ask for it.
        return cast(Later, partial(step, request))

    def _refusal_of(self, request: Received, checks_key: bool = True) -> Fail | None:
        is_responses = self.serves_responses and request.path.endswith("/responses")
        is_embeddings = request.path.endswith("/embeddings")
        has_input = is_responses or is_embeddings
        if not (has_input or request.path.endswith(("/chat/completions", "/messages"))):
            return Fail(404, "Unknown request URL.", "unknown_url")
        if checks_key and not self._takes_key(request.headers):
            return _WRONG_KEY
        if ("input" if has_input else "messages") not in request.body:
            return Fail(400, "The body must be a JSON chat request with a list of messages.")
        return refusal_of(request.body) if is_embeddings else None

    def _takes_key(self, headers: Mapping[str, str]) -> bool:
        if self.api_key is None:
            return True
        bearer = headers.get("authorization", "").removeprefix("Bearer ")
        return self.api_key in (bearer, headers.get("x-api-key"), headers.get("api-key"))

    def _bill(self, tier: str, request: Received, usage: Usage) -> None:
        self._billed[tier] += usage
        if self.record:
            self._paid.append((tier, request))

    def _flex_for(self, request: Received) -> Flex | None:
        is_asked = request.body.get("service_tier") == "flex"
        if not (is_asked and request.path.endswith(("/chat/completions", "/responses"))):
            return None
        return (self._model.at(request.at).flex if self._model else None) or self.flex

    def _batches_at(self, time: float) -> Batches | None:
        return (self._model.at(time).batches if self._model else None) or self._batches

    async def _respond_about_batches(
        self, request: BatchRequest, route: re.Match[str], settings: Batches
    ) -> Parts:
        if self.record:
            self.batch_requests.append(request)
        if self._caught_up is None:
            self._caught_up = request.at
        step = await self._intercept(request, "before")
        if step is None:
            self._catch_up()
            await self._service.ask_responders()
            request = replace(request, at=anyio.current_time())  # either may have waited
            settings = self._batches_at(request.at) or settings
            if settings.is_down:
                step = Fail(503)
            elif not self._takes_key(request.headers):
                step = _WRONG_KEY
            else:
                step = self._service.handle(request, route, settings)
            step = await self._intercept(request, "after") or step
        if isinstance(step, Fail) and step.delay:
            await anyio.sleep(step.delay)
        for part in other_parts(step, Anthropic if route[1] == "messages/batches" else OpenAI):
            if isinstance(part, Hang | Reset):
                await _break_off(part)
            else:
                yield part

    async def _intercept(self, request: BatchRequest, when: str) -> Fault | None:
        hook = self.on_batch_request
        step = hook(request.method, request.path, when) if hook else None
        return await step if isawaitable(step) else step

    def _catch_up(self) -> None:
        """Do what the batches would have done by now, a phase at a time."""
        if self._caught_up is None or self._is_catching_up:  # A responder may read `paid`.
            return
        try:
            now = anyio.current_time()
        except RuntimeError:  # The run is over, and its clock with it.
            return
        self._is_catching_up = True
        try:
            changes = self._model.changes(self._caught_up, now) if self._model else []
            for end in *changes, now:
                settings = self._batches_at((self._caught_up + end) / 2)
                self._service.advance(end, settings or Batches())
                self._caught_up = end
        finally:
            self._is_catching_up = False


async def _break_off(step: Hang | Reset) -> None:
    if isinstance(step, Reset):
        raise Dropped
    await anyio.sleep_forever()
