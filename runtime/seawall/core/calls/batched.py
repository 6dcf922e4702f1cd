"""Calls that go through one endpoint's batch API: how each is written, read and charged."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from msgspec.structs import asdict, replace

from seawall_machines.failures.errors import AgentError, Attempt, ValidationError
from seawall_machines.money.meter import Fate
from seawall_machines.money.prices import BATCH, has_price, in_tier
from seawall_machines.prompts.index import SHORTEST
from seawall_machines.records import Extent, Usage, plain
from seawall_machines.ticket import Demand, Marks, Payload

from ...providers.apis.caching import MarkedRequest, has_marks
from ...providers.apis.conversation import ChatRequest, Reply, Untranslatable
from ...providers.apis.embeddings import NAME as EMBEDDINGS
from ...providers.apis.embeddings.inputs import sizes_of
from ...providers.apis.embeddings.vectors import Embeddings
from ...providers.apis.extent import choices_of, extent_of, text_extent
from ...providers.apis.prefixes import outline_of
from ...providers.apis.registry import APIS
from ...providers.apis.sizes import estimate_tokens, output_limit
from ...providers.batches import batch_api
from ...providers.client import Prepared
from ...providers.draft import MESSAGES
from ...providers.embedder import serves_embeddings, space_of
from ..actors.endpoint import EndpointActor
from .options import CallKeywords
from .pinning import may_act
from .runtime import Runtime, endpoints_of

_SHARERS = 3  # A batch runs its rows in any order, so with fewer a write may never be read.
_NOBODY = Demand(0, 0.0, 0.0)


class Batched:
    def __init__(self, runtime: Runtime, actor: EndpointActor) -> None:
        self.name, self.config = actor.state.name, actor.state.config
        self.api = batch_api(self.config, actor.upstream, actor.credentials)
        self._runtime, self._actor = runtime, actor
        self._prefixes = Counter[int]()

    def marked(self, requests: Sequence[ChatRequest]) -> Sequence[ChatRequest]:
        """Each with a cache mark on what it shares with others, where a cache must be asked."""
        config = self.config
        may_mark = config.dialect == MESSAGES if config.cache_marks is None else config.cache_marks
        if not may_mark or "cache_control" in (*config.params, *config.drop_params):
            return requests
        shared = [
            [p for p in outline_of(each, True).prefixes if p.is_break and p.tokens >= SHORTEST]
            if each.dialect not in (MESSAGES, EMBEDDINGS)
            and estimate_tokens(each) >= SHORTEST
            and not has_marks(each.body)
            else []
            for each in requests
        ]
        self._prefixes.update(prefix.key for prefixes in shared for prefix in prefixes)
        marked = [*requests]
        for place, prefixes in enumerate(shared):
            for prefix in [each for each in prefixes if self._prefixes[each.key] >= _SHARERS][-1:]:
                end = frozenset([prefix.offset])
                marks = Marks(end, end if prefix.is_inside else frozenset())
                marked[place] = MarkedRequest(**asdict(requests[place]), marks=marks)
        return marked

    def prepare(self, request: ChatRequest) -> Prepared:
        """Raises `ValidationError` for one that needs what only a call of its own gets."""
        config, actor = self.config, self._actor
        if request.dialect == EMBEDDINGS:
            replicas = endpoints_of(self._runtime, config.model)
            first, fields = next(filter(serves_embeddings, replicas), None), dict(request.body)
            is_alike = first and space_of(first, fields) == space_of(config, fields)
            if not (is_alike and serves_embeddings(config)):
                raise Untranslatable("its vectors would not compare with the model's")
        else:
            affinity = APIS[request.dialect].affinity
            holder = affinity.holder_of(request.body) if affinity else None
            if holder is not None or may_act(request, config):
                raise Untranslatable("it belongs to one account, or must be sent only once")
        prepared = actor.upstream.prepare(request, actor.credentials.headers, stream=False)
        if prepared.checks:
            raise Untranslatable("its answer would have to be checked")
        return prepared

    def ceiling(self, request: ChatRequest) -> float:
        meter = self._actor.meter
        if not (meter and has_price(self.config, request.dialect != EMBEDDINGS)):
            raise ValidationError("it has no price")
        return meter.ceiling(_extent(request))

    def read(
        self, request: ChatRequest, dialect: str, body: bytes
    ) -> tuple[Reply | Embeddings | AgentError, Usage]:
        """An answer that the provider has billed, and the charge for it."""
        config = self.config
        try:
            read = self._actor.upstream.client_for(dialect).read_stored(request, body)
        except AgentError as error:
            return error, self._charge(request, error.metadata.get("usage", Usage()))
        if isinstance(read, Reply):
            read.model, read.endpoint = config.model, self.name
            return read, self._charge(request, read.usage)
        turn, vectors = read
        right = self._actor.upstream.embedder.right_length(_fields(request), len(vectors[0]))
        charge = self._charge(request, turn.usage)
        if len(vectors[0]) != right:
            return turn.wrong_length(len(vectors[0]), right), charge
        return Embeddings(vectors, charge, config.model, config.upstream_model), charge

    async def announce(
        self, dialect: str, options: CallKeywords, usage: Usage, seconds: float
    ) -> None:
        """Tell hooks and listeners of a billed row, as of any call."""
        operation: Literal["embed", "generate"] = "embed" if dialect == EMBEDDINGS else "generate"
        options = options | {"model": self.config.model, "fallbacks": None}
        ledger = self._runtime._ledger(operation, options, usage.input_tokens, None)
        plan, tags = ledger.plan, {**ledger.tags, "tier": BATCH}
        plan.payload, ledger.tags = Payload(), tags
        self._actor.state.usage += usage
        sent = Attempt(
            self.name, plan.model, "success", plan.policy.name, tags, 0.0, seconds, usage
        )
        whose = {"tenant": plan.demand.tenant, "request_id": ledger.request_id}
        await ledger.announce(replace(sent, dialect=dialect, **whose))
        ledger.close("success")

    def _charge(self, request: ChatRequest, seen: Usage) -> Usage:
        if (meter := self._actor.meter) is None:
            return plain(seen)
        habits = meter.habits_of(_NOBODY)
        if seen.cost is not None or (seen.input_tokens and not seen.estimated):
            return plain(meter.counted(in_tier(seen, BATCH), habits, choices_of(request.body), 0))
        return plain(meter.estimated(seen, habits, _extent(request), 0.0, Fate.UNHEARD))


def sizes(request: ChatRequest) -> tuple[int, int | None]:
    """The rough tokens of its prompt, and its limit on output."""
    if request.dialect == EMBEDDINGS:
        return sum(sizes_of(request.body["input"])), 0
    return estimate_tokens(request), output_limit(request)


def _fields(request: ChatRequest) -> dict[str, Any]:
    return {name: value for name, value in request.body.items() if name != "input"}


def _extent(request: ChatRequest) -> Extent:
    if request.dialect == EMBEDDINGS:
        extent = text_extent(request.body["input"])
    else:
        extent = extent_of(request.body, output_limit(request))
    return replace(extent, service_tier=BATCH)
