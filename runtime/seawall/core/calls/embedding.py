"""Embedding any number of texts. Each request that they are cut into is one call."""

from collections.abc import Callable
from functools import cached_property, partial
from math import inf
from typing import cast
from zlib import crc32

import anyio

from seawall_machines.failures.errors import AgentError, TimeoutError, ValidationError
from seawall_machines.outcome import ANSWERED
from seawall_machines.records import Extent, Usage
from seawall_machines.routing.routes import Replica
from seawall_machines.routing.splitting import Splitter, may_be_for_its_texts, tokens_a_minute
from seawall_machines.ticket import Payload

from ...groups import ungrouped
from ...providers.apis.codec import Json, encode
from ...providers.apis.conversation import ChatRequest, Untranslatable
from ...providers.apis.embeddings import NAME as EMBEDDINGS
from ...providers.apis.embeddings.inputs import Text, sizes_of
from ...providers.apis.embeddings.vectors import Embeddings, Vector
from ...providers.apis.extent import text_extent
from ...providers.embedder import serves_embeddings, space_of
from ..actors.lease import Lease
from ..actors.supervisor import Supervisor
from .fixing import Fixable
from .ledger import NO_USAGE, Ledger
from .options import CallKeywords

_MOST_OPEN = 32  # requests of one call


class Batcher:
    """One call of `embed`. The model's first endpoint says which vectors are the right ones."""

    def __init__(
        self,
        supervisor: Supervisor,
        new_ledger: Callable[[CallKeywords, int], Ledger],
        options: CallKeywords,
        texts: list[Text],
        fields: Json,
    ) -> None:
        directory, model = supervisor.directory, options["model"] or ""
        replicas = [each for each in directory.replicas[model] if serves_embeddings(each.config)]
        if not replicas:
            raise ValidationError(f"{model!r} is served by an API that has no embeddings")
        first = directory.actors[replicas[0].name].upstream.embedder
        self.texts, self.fields = texts, fields
        self.reference = replicas[0].config
        self.space = space_of(self.reference, fields)
        self.right_length = partial(first.right_length, fields)
        self._size, self._now = first.size, supervisor.timers.now
        allowance = inf
        if len(texts) > 1:  # a search's one query has nothing to cut
            configs = [each.config for each in replicas]
            allowance = tokens_a_minute(directory.config, configs, options["tenant"])
        self._splitter = Splitter(sizes_of(texts), first.size, allowance)
        self._new_ledger, self._options = new_ledger, options
        self._deadline = self._now() + (options["timeout"] or inf)
        self._vectors: list[Vector | None] = [None] * len(texts)
        self._unsent = [range(len(texts))] if texts else []  # the last goes first
        self._ledgers: list[Ledger] = []
        self._has_answer = False

    async def run(self) -> Embeddings:
        try:
            if self._unsent:  # alone, to learn the limits, and so that a mistake is sent only once
                await self._embed(self._next())
            while self._unsent:
                await self._embed_together()
        except AgentError as error:
            metadata = error.metadata | {"vectors": self._vectors}
            raise error.replace(usage=self._usage(), metadata=metadata) from error.cause
        attempts = tuple([attempt for each in self._ledgers for attempt in each.attempts])
        vectors = cast("list[Vector]", self._vectors)
        return Embeddings(
            vectors, self._usage(), self._options["model"] or "", self.space[0], attempts
        )

    def _usage(self) -> Usage:
        if len(self._ledgers) == 1:
            return self._ledgers[0].usage
        return sum((each.usage for each in self._ledgers), NO_USAGE)

    def _next(self) -> range:
        span, rest = self._splitter.cut(self._unsent.pop(), self._now())
        if rest:
            self._unsent.append(rest)
        return span

    async def _embed_together(self) -> None:
        """A request starts once the one before it has been sent.

        The endpoint's limits then set the pace, no request spends its deadline behind the others,
        and other callers wait behind only one. After a failure, what is under way is let finish,
        as it will be paid for.
        """
        room, errors = anyio.Semaphore(_MOST_OPEN), list[AgentError]()

        async def embed(span: range, sent: anyio.Event) -> None:
            try:
                await self._embed(span, sent.set)
            except AgentError as error:
                errors.append(error)
            finally:
                sent.set()
                room.release()

        async with ungrouped(anyio.create_task_group()) as tasks:
            while self._unsent:
                await room.acquire()
                if errors:
                    break
                tasks.start_soon(embed, self._next(), sent := anyio.Event())
                await sent.wait()
        if errors:
            raise errors[0]

    async def _embed(self, span: range, on_send: Callable[[], None] | None = None) -> None:
        """Halve a refused request until its parts are taken, or one text is found at fault."""
        try:
            return await self._send(span, on_send)
        except AgentError as error:
            if not may_be_for_its_texts(error):
                raise
            refusal = error
        if len(span) == 1:
            raise await self._blame(span.start, refusal)
        middle = (len(span) + 1) // 2
        await self._embed(span[:middle])
        if self._splitter.cut(span[middle:], self._now())[1]:  # a smaller size has been learned
            self._unsent.append(span[middle:])
            return
        await self._embed(span[middle:])
        self._size.learn(len(span), self._splitter.tokens(span), refusal.message, self._now())

    async def _blame(self, index: int, refusal: AgentError) -> AgentError:
        """Name the text, unless the fault is in every request, as a bad parameter's is."""
        if refusal.subtype == "invalid_request" and not self._has_answer:
            others = (at for at, text in enumerate(self.texts) if text != self.texts[index])
            if (other := min(others, key=lambda at: len(self.texts[at]), default=None)) is None:
                return refusal
            try:
                await self._send(range(other, other + 1))
            except AgentError:
                return refusal
        message = f"the text at index {index} was refused: {refusal.message}"
        return refusal.replace(message=message, metadata=refusal.metadata | {"index": index})

    async def _send(self, span: range, on_send: Callable[[], None] | None = None) -> None:
        options = self._options
        if options["timeout"]:
            if (left := self._deadline - self._now()) <= 0:
                raise TimeoutError(f"the call did not end within its {options['timeout']:g} s")
            options = options | {"timeout": left}
        self._ledgers.append(ledger := self._new_ledger(options, self._splitter.tokens(span)))
        ledger.request_id = self._ledgers[0].request_id
        ledger.note_user(self.fields)
        texts = self.texts[span.start : span.stop]
        _, (vectors, _) = await Embedding(ledger, self, texts, on_send).run()
        ledger.close("success")
        self._vectors[span.start : span.stop], self._has_answer = vectors, True


class TextsPayload(Payload):
    def __init__(self, texts: list[Text], fields: Json, tokens: int) -> None:
        self._request = texts, fields
        self.kind = "embed", tokens.bit_length()

    @cached_property
    def extent(self) -> Extent:
        return text_extent(self._request[0])

    @cached_property
    def fingerprint(self) -> int:
        return crc32(encode(self._request))


class Embedding(Fixable[tuple[list[Vector], Usage]]):
    def __init__(
        self, ledger: Ledger, whole: Batcher, texts: list[Text], on_send: Callable[[], None] | None
    ) -> None:
        plan = ledger.plan
        super().__init__(ledger, TextsPayload(texts, whole.fields, plan.demand.prompt_tokens))
        self._whole, self._texts, self._on_send = whole, texts, on_send
        if not all(map(self._is_alike, plan.routes.replicas[plan.model])):
            plan.keep_to(self._is_alike)

    def _is_alike(self, replica: Replica) -> bool:
        config, whole = replica.config, self._whole
        if config is whole.reference:
            return True
        return serves_embeddings(config) and space_of(config, whole.fields) == whole.space

    def options(self) -> Json:
        return self._whole.fields

    async def attempt(self, lease: Lease) -> tuple[list[Vector], Usage]:
        whole, name = self._whole, lease.actor.state.name
        if not self._is_alike(lease.actor.state):  # a reload has added or changed it
            raise Untranslatable(f"{name!r} serves another model, or other dimensions")
        fields = whole.fields | self.recovery.changed_options if self.recovery else whole.fields
        request = ChatRequest({**fields, "input": self._texts}, EMBEDDINGS)
        prepared = self.with_fixes(lease, request, stream=False)
        if self._on_send:
            self._on_send()
        turn, vectors = await prepared.client.complete(prepared, partial(self.observe, lease))
        length = len(vectors[0])
        if length != (expected := whole.right_length(length)):
            raise turn.wrong_length(length, expected)
        self.accepted(lease, prepared)
        return vectors, turn.usage if turn.usage.input_tokens else Usage(estimated=True)

    async def take(self, lease: Lease, result: tuple[list[Vector], Usage], is_answer: bool) -> None:
        await self.ledger.announce(self.ledger.settle(lease, ANSWERED, None, result[1])[0])
