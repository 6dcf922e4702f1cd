"""What a batch would use, cost and take, worked out with nothing sent."""

from collections import defaultdict
from collections.abc import Iterable

from seawall_machines.config import Config, Price
from seawall_machines.jobs.duration import USUAL_OUTPUT, Part, seconds_for
from seawall_machines.jobs.job import JobRequest
from seawall_machines.jobs.tiers import Backlog, Tier, Timing
from seawall_machines.money.prices import BATCH, Offer, in_tier, offers, priced
from seawall_machines.records import Usage

from ...core.calls.options import chat_request
from ...core.config.prices import cheaper_tiers
from ...providers.apis import embeddings
from ...providers.apis.conversation import ChatRequest
from ...providers.apis.embeddings.inputs import parts_of, sizes_of
from ...providers.apis.sizes import estimate_tokens, output_limit
from ...stores.jobs import decode_job
from .packs import TEXTS
from .terms import Terms


class Estimate:
    def __init__(self, config: Config, terms: Terms, lines: Iterable[tuple[str, str]]) -> None:
        """Each line has its model and its job's body."""
        self.parts: defaultdict[str, Part] = defaultdict(Part)
        self.unlimited = 0  # lines with no limit on their output
        self._config, self._terms = config, terms
        self._cheaply: defaultdict[str, Usage] = defaultdict(Usage)
        self._offers: dict[str, tuple[Offer, ...]] = {}
        for model, body in lines:
            part, usage = self.parts[model], self._usage(decode_job(body).request, model)
            part.rows, part.usage = part.rows + 1, part.usage + self._dearest(usage, model)
            if terms.within:
                self._cheaply[model] += self._dearest(in_tier(usage, BATCH), model)

    @property
    def lines(self) -> int:
        return sum(part.rows for part in self.parts.values())

    @property
    def cost(self) -> float | None:
        """By ordinary calls."""
        return sum((part.usage for part in self.parts.values()), Usage(cost=0.0)).cost

    @property
    def cost_within(self) -> float | None:
        """If the tier that each model's lines would begin in answers them all."""
        usages = (
            part.usage if self._tier(model) is Tier.STANDARD else self._cheaply[model]
            for model, part in self.parts.items()
        )
        return sum(usages, Usage(cost=0.0)).cost

    @property
    def seconds(self) -> float:
        """By the tightest of the declared limits and the concurrency."""
        return self._seconds(self.parts, self._terms.concurrency)

    def _seconds(self, parts: dict[str, Part], concurrency: int | None) -> float:
        if self._terms.packs:
            parts = {name: Part(-(-each.rows // TEXTS), each.usage) for name, each in parts.items()}
        return seconds_for(self._config, parts, self._terms.tenant, concurrency)

    def _tier(self, model: str) -> Tier:
        if not (within := self._terms.within):
            return Tier.STANDARD
        own = (each for each in self._config.endpoints.values() if each.model == model)
        tiers, part = {tier for each in own for tier in cheaper_tiers(each)}, self.parts[model]
        least = self._seconds({model: Part(part.rows, Usage(part.usage.input_tokens))}, None)
        rows = -(-part.rows // TEXTS) if self._terms.packs else part.rows
        backlog = Backlog(rows, least, self._seconds({model: part}, None))
        has_flex = Tier.FLEX in tiers and part.usage.output_tokens > 0
        return Timing(within, within, backlog, has_flex).tier(Tier.BATCH in tiers)

    def _terms_of(self, model: str) -> tuple[Offer, ...]:
        """Those of all the model's endpoints, or none if any has no price."""
        if model not in self._offers:
            own = [each for each in self._config.endpoints.values() if each.model == model]
            is_priced = all(isinstance(each.price, Price) for each in own)
            self._offers[model] = offers(own) if is_priced else ()
        return self._offers[model]

    def _dearest(self, usage: Usage, model: str) -> Usage:
        costs = (priced(usage, each.price) for each in self._terms_of(model))
        return max(costs, key=lambda each: each.cost or 0.0, default=usage)

    def _usage(self, request: JobRequest, model: str) -> Usage:
        if request.api == embeddings.NAME:
            return Usage(sum(sizes_of(parts_of(request.params)[0])))
        chat = chat_request(request.prompt or ChatRequest({}, request.api), {**request.params})
        terms = self._terms_of(model)
        limit = terms[0].output_limit(output_limit(chat)) if terms else output_limit(chat)
        self.unlimited += limit is None
        choices = count if isinstance(count := request.params.get("n"), int) else 1
        return Usage(estimate_tokens(chat), (limit or USUAL_OUTPUT) * choices)
