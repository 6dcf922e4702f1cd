"""Which tier each lane's jobs go in now, and all that a worker knows to choose that by."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from math import inf

import anyio
from msgspec import Struct

from seawall_machines.config import EndpointConfig
from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.duration import Part, seconds_for
from seawall_machines.jobs.job import Job
from seawall_machines.jobs.submission import FORGOTTEN, BatchQueue
from seawall_machines.jobs.tiers import Backlog, Pace, Tier, Timing, flex_availability
from seawall_machines.records import Usage

from ....core.actors.endpoint import EndpointActor
from ....core.calls.runtime import Runtime, actors_of
from ....core.calls.scope import current_scope
from ....core.config.prices import cheaper_tiers
from ....stores.jobs import DeadlineLane, JobStore, lane_named, lane_of, share_of

_FRESH = 30.0  # seconds; counting the lanes reads a whole index
_QUIET = 3600.0
_WEIGHT = 0.05  # of each answer, in the usual size


class Offers:
    """One endpoint's cheaper tiers."""

    def __init__(self, config: EndpointConfig) -> None:
        self.config, self.tiers = config, cheaper_tiers(config)
        self.batches, self.flex = BatchQueue(), flex_availability()

    def has(self, tier: Tier, now: float) -> bool:
        known = self.batches if tier is Tier.BATCH else self.flex
        return tier in self.tiers and now >= known.absent_until


class _Usual(Struct):
    """What the rows of one model and one share of the tenants are like."""

    tenant: str | None = None
    prompt: float = 0.0
    output: float = 0.0
    is_measured: bool = False


class Planner:
    def __init__(self, runtime: Runtime, store: JobStore) -> None:
        self.on_note: Callable[[str], object] = logging.getLogger("seawall.workers").warning
        self.stuck = ""  # why a batch cannot be followed until someone acts
        self._noted: dict[str, float] = {}
        self._left_at: dict[str, int] = {}  # by model: the last deadline that a batch has missed
        self._open: dict[str, tuple[str | None, float]] = {}  # by batch: its tenant, and when seen
        self._runtime, self._store = runtime, store
        self._offers: dict[str, Offers] = {}
        self._sizes: dict[str, int] = {}
        self._counted_at, self._counting = -inf, anyio.Lock()
        self._backlogs: dict[tuple[str, int, int], Backlog] = {}
        self._usual = defaultdict[tuple[str, int], _Usual](_Usual)
        self._paces = defaultdict[str, Pace](Pace)
        self._holds: dict[str, tuple[bool, float]] = {}  # by lane: whether it waits, and until when

    async def count(self, lanes: Collection[str] = ()) -> None:
        """Read the lanes' sizes, if those are stale or lack one of these."""
        now, then = anyio.current_time(), self._counted_at
        if now < then + _FRESH and all(name in self._sizes for name in lanes):
            return
        async with self._counting:
            if self._counted_at == then:  # or else another task has just done so
                self._sizes = dict.fromkeys(lanes, 1) | await self._store.lane_sizes()
                self._counted_at, self._backlogs = now, {}
        self._holds = {name: each for name, each in self._holds.items() if now < each[1]}
        self._open = {name: each for name, each in self._open.items() if now < each[1] + FORGOTTEN}

    # What it is told.

    def expect(self, model: str, tenant: str | None, share: int, prompt: float, out: float) -> None:
        usual = self._usual[model, share]
        if not usual.is_measured and (usual.tenant, usual.prompt) != (tenant, prompt):
            self._usual[model, share], self._backlogs = _Usual(tenant, prompt, out), {}

    def used(self, model: str, job: Job, usage: Usage) -> None:
        usual = self._usual[model, share_of(job.request.tenant)]
        weight = _WEIGHT if usual.is_measured else 1.0
        usual.prompt += (usage.input_tokens - usual.prompt) * weight
        usual.output += (usage.output_tokens - usual.output) * weight
        usual.tenant, usual.is_measured = payer_of(job), True

    def answered(self, model: str, job: Job, began: float) -> None:
        """By a call, in flex or not."""
        self._paces[model].answered(began, anyio.current_time())
        self.used(model, job, job.usage)

    def recalled(self, model: str, deadline: int) -> None:
        self._left_at[model], self._backlogs = max(deadline, self._left_at.get(model, 0)), {}

    def note(self, text: str) -> None:
        """Tell a person, but not again and again. It must hold none of a provider's words."""
        now = anyio.current_time()
        self._noted = {each: at for each, at in self._noted.items() if now < at + _QUIET}
        if text not in self._noted:
            self._noted[text] = now
            self.on_note(text)

    def hold(self, lane: str, waits: bool, seconds: float) -> None:
        """Send no batch from a lane for that long. Its jobs wait, or else go on by calls."""
        self._holds[lane] = waits, anyio.current_time() + seconds

    def awaits(self, batch: str, tenant: str | None) -> None:
        self._open[batch] = tenant, anyio.current_time()

    def left(self, batch: str, has_run: bool = False) -> None:
        """No row waits for it now. If it has run, its deposit is back for lanes to use."""
        self._open.pop(batch, None)
        if has_run:
            self._holds = {name: each for name, each in self._holds.items() if not each[0]}

    # What it is asked.

    @property
    def awaited(self) -> list[str | None]:
        """The tenant of each batch that rows wait for."""
        return [tenant for tenant, _ in self._open.values()]

    def offers(self, model: str) -> list[tuple[EndpointActor, Offers]]:
        found = []
        for actor in actors_of(self._runtime, model):
            name, config = actor.state.name, actor.state.config
            offers = self._offers.get(name)
            if offers is None or not (offers.config is config or offers.config == config):
                offers = self._offers[name] = Offers(config)
            found.append((actor, offers))
        return found

    def timing(self, model: str, share: int, deadline: int, within: float) -> Timing:
        now = anyio.current_time()
        if (backlog := self._backlogs.get(key := (model, share, deadline))) is None:
            backlog = self._backlogs[key] = self._backlog(*key)
        has_flex = any(each.has(Tier.FLEX, now) for _, each in self.offers(model))
        return Timing(deadline - self._store.now(), within, backlog, has_flex)

    def tier(self, name: str) -> Tier:
        """Raises if this worker does not know the lane's model."""
        lane, now = lane_named(name), anyio.current_time()
        if not isinstance(lane, DeadlineLane):
            return Tier.STANDARD
        model, (waits, until) = self._runtime.resolve(lane.model), self._holds.get(name, (True, 0))
        has_batch = lane.may_batch and (waits or now >= until)
        has_batch = has_batch and any(each.has(Tier.BATCH, now) for _, each in self.offers(model))
        return self.timing(model, lane.share, lane.deadline, lane.within).tier(has_batch)

    def is_for_calls(self, name: str) -> bool:
        """Whether the lane's jobs should be claimed one by one now."""
        if (tier := self.tier(name)) is not Tier.FLEX:
            return tier is Tier.STANDARD
        offers = self.offers(self._runtime.resolve(lane_named(name).model))
        now = anyio.current_time()
        return any(each.has(tier, now) and now >= each.flex.paused_until for _, each in offers)

    def place_for(self, name: str) -> tuple[EndpointActor, Offers, float] | None:
        """An endpoint that would take a batch of the lane's jobs now, and how many tokens."""
        lane, now = lane_named(name), anyio.current_time()
        if self.tier(name) is not Tier.BATCH or now < self._holds.get(name, (True, -inf))[1]:
            return None
        assert isinstance(lane, DeadlineLane)
        for actor, offers in self.offers(self._runtime.resolve(lane.model)):
            if offers.has(Tier.BATCH, now) and (room := offers.batches.room(lane.within, now)):
                return actor, offers, room
        return None

    async def tier_of(self, job: Job) -> Tier:
        await self.count()
        return self.tier(lane_of(job))

    def _backlog(self, model: str, share: int, deadline: int) -> Backlog:
        """Work with no deadline is not held back for it, so that counts too."""
        rows = 1
        for name, size in self._sizes.items():
            try:
                lane = lane_named(name)
                is_rival = lane.agent is None and self._runtime.resolve(lane.model) == model
            except (ValueError, ValidationError, RecursionError):
                continue
            rows += size * (is_rival and getattr(lane, "deadline", 0) <= deadline)
        usual, config = self._usual[model, share], self._runtime.config
        most = Usage(round(rows * usual.prompt), round(rows * usual.output))
        least = most if usual.is_measured else Usage(most.input_tokens)
        return Backlog(
            rows,
            seconds_for(config, {model: Part(rows, least)}, usual.tenant, None),
            seconds_for(config, {model: Part(rows, most)}, usual.tenant, None),
            self._paces[model].best,
            deadline <= self._left_at.get(model, -inf),
        )


def payer_of(job: Job) -> str | None:
    """A bulk run's rows have the tenant of its scope."""
    scope = current_scope.get()
    return job.request.tenant or (scope.tenant if scope else None)
