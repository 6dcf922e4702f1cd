"""A worker's way into the cheaper tiers."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

import anyio

from seawall_machines.failures.errors import (
    AgentError,
    BudgetError,
    OverloadedError,
    StoreError,
    ValidationError,
)
from seawall_machines.jobs import job as life
from seawall_machines.jobs.job import Job, Move, Wait
from seawall_machines.jobs.submission import LONGEST_POLL, MOST_FAILURES
from seawall_machines.jobs.tiers import Tier

from ....core.calls.batched import Batched
from ....core.calls.flex import FLEX, NO_FLEX, generate_flex
from ....core.calls.runtime import Runtime
from ....providers.apis import embeddings
from ....stores.jobs import DeadlineLane, JobStore, lane_named
from ..calls import Calls
from ..failures import trace
from ..held import Held, LeaseLostError
from .packing import Draft, Packer
from .planner import Planner
from .rows import rejoin
from .tracking import Tracker

logger = logging.getLogger("seawall.workers")

_BUSY = ("rate_limit", "timeout")


class Tiers:
    def __init__(
        self, runtime: Runtime, store: JobStore, calls: Calls, report: Callable[[Job], None]
    ) -> None:
        self.planner = Planner(runtime, store)
        self._runtime, self._store, self._calls, self._report = runtime, store, calls, report
        self._packer = Packer(runtime, store, calls, self.planner)
        self.unseen: set[str] = set()  # batches that a bulk run must look at before it ends
        self._drafts: dict[str, Draft] = {}
        self._collecting = anyio.Lock()

    async def lane_to_pack(self, ready: Iterable[str]) -> str | None:
        """Of those with a batch to send now, the one whose deadline is nearest."""
        lanes = {name: e for name in ready if isinstance(e := lane_named(name), DeadlineLane)}
        if lanes:
            await self.planner.count(lanes)
        for name in sorted(lanes, key=lambda name: lanes[name].deadline):
            with suppress(ValidationError):  # it is left for a worker that knows its model
                if self.planner.place_for(name):
                    return name
        return None

    async def pack(self, lane: str, lease: float) -> Job | None:
        """Gives the batch's own job, for the worker to hold and `follow` at once."""
        with anyio.CancelScope(shield=True):  # or the jobs in hand would wait out their leases
            try:
                if packed := await self._packer.pack(lane, lease):
                    self._drafts[packed[0].id] = packed[1]
                    return packed[0]
            except Exception as error:
                self.planner.hold(lane, isinstance(error, StoreError), LONGEST_POLL)
                logger.error("a batch could not be gathered\n%s", trace(error))
        return None

    async def follow(self, held: Held) -> Move:
        """This job never fails, or the batch would be paid for and forgotten."""
        held.is_starting, draft = False, self._drafts.pop(held.job.id, None)
        self.unseen.discard(held.job.id)
        try:
            parts = self._runtime, self._store, self._calls, self.planner, self._report
            return await Tracker(*parts, self._collecting, held).run(draft)
        except (LeaseLostError, StoreError):
            return life.defer(held.job, 1.0)
        except Exception as error:
            logger.error("the batch %r could not be followed\n%s", held.job.id, trace(error))
            now = self._store.now()
            return life.suspend(held.job, [Wait("sleep", until=now + LONGEST_POLL)], now)

    async def answer(self, held: Held) -> Move:
        """Run a model call that has a `within`, and was claimed by itself."""
        job, began, model = held.job, anyio.current_time(), held.route[0]
        try:
            if job.batch:
                return await rejoin(self._store, job)
            tier = await self.planner.tier_of(job)
        except StoreError:
            return life.defer(job, 1.0)
        if tier is Tier.BATCH:  # it has become so since the claim
            return life.defer(job)
        if self._is_mended(job, model):
            return life.defer(job, batch_failures=0, batch_fixes=None)
        # A flex call that was billed in vain is not risked again.
        may_flex = tier is Tier.FLEX and not job.wasted and job.request.api != embeddings.NAME
        move = (may_flex and await self._flex(held, model)) or await self._calls.run(held)
        if move.job.result:
            self.planner.answered(model, move.job, began)
        return move

    def _is_mended(self, job: Job, model: str) -> bool:
        """Whether a batch refused it, and other rows' calls have since shown how to fix it."""
        if job.batch_fixes is None or job.batch_failures < MOST_FAILURES:
            return False
        request, now = self._calls.request_of(job)[0], anyio.current_time()
        for actor, offers in self.planner.offers(model):
            if offers.has(Tier.BATCH, now):
                with suppress(ValidationError):
                    fixes = Batched(self._runtime, actor).prepare(request).fixes
                    return len(fixes) > job.batch_fixes
        return False

    async def _flex(self, held: Held, model: str) -> Move | None:
        """None if it needs an ordinary call."""
        request, options = self._calls.request_of(held.job)
        now, known = anyio.current_time(), self.planner.offers(model)
        healthy = ((actor.state.name, each) for actor, each in known if actor.state.is_healthy)
        usable = {name: each.flex for name, each in healthy if each.has(Tier.FLEX, now)}
        if "service_tier" in request.body or not usable:
            return None
        try:
            reply, was_flex = await generate_flex(
                self._runtime, request, options, lambda each: each.name in usable
            )
        except BudgetError:
            raise
        except AgentError as error:
            tried = {each.endpoint for each in error.attempts} & usable.keys() or usable.keys()
            # In an outage it takes an ordinary call, which has the fallbacks.
            must_wait = error.code in (NO_FLEX, OverloadedError.code) or error.subtype in _BUSY
            is_refused = any(word in error.message.lower() for word in (FLEX, "service_tier"))
            for flex in map(usable.__getitem__, tried):
                if must_wait:
                    flex.failed(anyio.current_time())
                elif is_refused:
                    flex.is_missing(anyio.current_time())
            return life.defer(held.job, 1.0) if must_wait else None
        if was_flex and reply.endpoint in usable:
            usable[reply.endpoint].worked()
        elif reply.endpoint in usable:  # it ignores the request for that tier
            usable[reply.endpoint].is_missing(anyio.current_time())
        return self._calls.answered(held.job, reply, model, FLEX * was_flex)
