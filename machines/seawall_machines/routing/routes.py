"""Which endpoints serve which model, and how calls are shared among them."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable
from random import Random
from typing import Protocol

from ..admission.outlook import Outlook
from ..config import Config, EndpointConfig, policies
from ..prompts.index import PrefixIndex
from ..ticket import Demand, Payload
from ..tuning import Tuning

FEW, _DRAWN = 4, 3  # of more replicas than the first, a call draws only the second
_SESSIONS = 100_000  # the most recent ones are remembered


class Replica(Protocol):
    """An endpoint, as routing sees it."""

    name: str
    config: EndpointConfig

    @property
    def is_healthy(self) -> bool: ...

    def is_behind(self, since: float) -> bool: ...

    def is_silent(self, now: float) -> bool: ...

    def glance(self, demand: Demand, payload: Payload, now: float) -> Outlook: ...

    def outlook(self, demand: Demand, payload: Payload, now: float) -> Outlook: ...


class Routes:
    """One config's view of the endpoints."""

    def __init__(
        self,
        config: Config,
        endpoints: Iterable[Replica],
        tuning: Tuning,
        index: PrefixIndex | None = None,
    ) -> None:
        self.index = index or PrefixIndex()
        self.config = config
        self.tuning = tuning
        self.fallback = config.resolved.fallback
        self.tenants = config.resolved.tenants  # the newest, even once these routes are replaced
        self.policies = policies(config.retry_policy)
        # A disabled one is among them, as a call's state or its vectors may be that one's.
        self.replicas: dict[str, list[Replica]] = {}
        self.by_name: dict[str, Replica] = {}
        self.weighted: set[str] = set()  # the models whose replicas were given their shares
        self._enabled: dict[str, list[Replica]] = {}
        self._weights: dict[str, list[float]] = {}  # running totals, of the enabled
        for endpoint in endpoints:
            self.add(endpoint)

    def add(self, endpoint: Replica) -> None:
        config, self.by_name[endpoint.name] = endpoint.config, endpoint
        self.replicas.setdefault(config.model, []).append(endpoint)
        enabled = self._enabled.setdefault(config.model, [])
        totals = self._weights.setdefault(config.model, [])
        if config.enabled:
            enabled.append(endpoint)
            if config.has_set_weight:
                self.weighted.add(config.model)
            totals.append(config.weight + (totals[-1] if totals else 0.0))

    def remove(self, model: str) -> None:
        for endpoint in self.replicas.pop(model):
            del self.by_name[endpoint.name]
        del self._enabled[model], self._weights[model]
        self.weighted.discard(model)

    def candidates(
        self, model: str, demand: Demand, payload: Payload, rng: Random, now: float
    ) -> list[Replica]:
        """The replicas worth comparing. The first is drawn by weight."""
        replicas, totals = self._enabled[model], self._weights[model]
        if not replicas:
            return self.replicas[model][:1]  # which refuses the call, and says why
        if len(replicas) <= FEW:
            first = bisect(totals, rng.random() * totals[-1], hi=len(totals) - 1)
            return replicas[first:] + replicas[:first]
        drawn = rng.choices(replicas, cum_weights=totals, k=_DRAWN)
        homes = map(self.by_name.get, self.index.homes(demand, payload, now))
        warm = [each for each in homes if each and each.config.model == model]
        return drawn + (rng.sample(warm, 2) if len(warm) > 2 else warm)


class Sessions:
    """The replica that last answered each conversation, whose prompt cache is warm."""

    def __init__(self) -> None:
        self._homes: OrderedDict[int, str] = OrderedDict()

    def home(self, model: str, session: str) -> str | None:
        return self._homes.get(hash((model, session)))

    def answered(self, model: str, session: str, endpoint: str) -> None:
        key = hash((model, session))
        self._homes[key] = endpoint
        self._homes.move_to_end(key)
        if len(self._homes) > _SESSIONS:
            self._homes.popitem(last=False)
