"""One run of a batch's own job: it takes the batch as far as it can go now, and then waits."""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from itertools import compress
from math import inf

import anyio
from msgspec.structs import replace

from seawall_machines.failures.errors import AgentError, Attempt, StoreError
from seawall_machines.jobs import job as life
from seawall_machines.jobs.job import Job, JobResult, Move, Wait
from seawall_machines.jobs.submission import LANDING, LONGEST_POLL, LOST_AFTER, Phase, Submission
from seawall_machines.jobs.tiers import Timing
from seawall_machines.records import Usage

from ....core.actors.endpoint import EndpointActor
from ....core.calls.batched import Batched
from ....core.calls.pinning import was_turned_away
from ....core.calls.runtime import Runtime
from ....core.deposits import flush_books, settle_deposit, take_deposit
from ....providers.apis.state import account_of
from ....providers.batches.api import BatchApi, Remote
from ....stores.jobs import JobStore, lane_of
from ..calls import Calls
from ..held import Held, LeaseLostError
from .collecting import Collection
from .packing import Draft
from .planner import Offers, Planner
from .rows import Rows, refusals

_NO_ROOM = ("rate_limit", "request_too_large")
_PASSING = 10.0  # seconds; a fault that lasts no longer is not worth a word
_DELETIONS = 3  # tries in a row, as a bulk run may end with this batch


class Tracker:
    def __init__(
        self,
        runtime: Runtime,
        store: JobStore,
        calls: Calls,
        planner: Planner,
        report: Callable[[Job], None],
        collecting: anyio.Lock,
        held: Held,
    ) -> None:
        self._runtime, self._store, self._calls, self._planner = runtime, store, calls, planner
        self._held, self._collecting = held, collecting
        self._name, self._model = held.job.id, held.job.request.model or ""
        self._tenant = held.job.request.tenant
        self._rows = Rows(store, self._name, report)
        batch, known = self._batch, planner.offers(self._model)

        def likeness(each: tuple[EndpointActor, Offers]) -> tuple[bool, bool]:
            """Its account has the batch, and replicas on one account may differ in price."""
            return account_of(each[1].config) == batch.account, each[0].state.name == batch.endpoint

        found = sorted((each for each in known if any(likeness(each))), key=likeness, reverse=True)
        self._endpoint = Batched(runtime, found[0][0]) if found else None
        self._offers: Offers | None = found[0][1] if found else None

    @property
    def _batch(self) -> Submission:
        assert self._held.job.submission
        return self._held.job.submission

    @_batch.setter
    def _batch(self, batch: Submission) -> None:
        self._held.job = replace(self._held.job, submission=batch)

    @property
    def _api(self) -> BatchApi:
        if self._endpoint is None:
            raise AgentError(f"its endpoint, {self._batch.endpoint!r}, is disabled or removed")
        return self._endpoint.api

    async def run(self, draft: Draft | None) -> Move:
        batch = self._batch
        if batch.phase is not Phase.SETTLED:
            if not batch.has_let_go:
                self._planner.awaits(self._name, self._tenant)
            usual = batch.tokens / batch.rows, batch.output / batch.rows
            self._planner.expect(self._model, self._tenant, batch.share, *usual)
            if self._offers:
                self._offers.batches.saw(self._name, batch.tokens, anyio.current_time())
        try:
            await self._planner.count()
            if await self._advance(draft):
                return life.succeed(self._held.job, JobResult("", "", "", Usage(), "stop"))
            self._batch = self._batch.troubled("", 0.0)
        except (LeaseLostError, StoreError):
            raise
        except AgentError as error:
            self._troubled(error)
        now = self._store.now()
        timing, age = self._timing(), now - self._held.job.submitted
        if self._batch.phase is not Phase.SETTLED:
            self._recall_if_due()
            if self._batch.must_let_go(timing, age, now):
                self._planner.note(
                    f"a batch at {batch.endpoint} cannot be cancelled in time, so calls answer "
                    "its rows, and some may be billed twice"
                )
                await self._rows.give_back()
                self._batch = replace(self._batch, has_let_go=True)
                self._planner.left(self._name)
        batch = self._batch
        shown = {"phase": batch.phase, "rows": batch.rows, "trouble": batch.trouble or None}
        wait = Wait("batch", batch.id, now + batch.next_poll(timing, age, now), shown)
        return life.suspend(self._held.job, [wait], now)

    def _troubled(self, error: AgentError) -> None:
        now, why = self._store.now(), error.summary if self._endpoint else error.message
        batch = self._batch = self._batch.troubled(why, now)
        if now >= batch.troubled_at + _PASSING:
            said = f"a batch at {batch.endpoint} cannot be followed: {why}"
            self._planner.note(said)
            if batch.wanted and not (batch.has_let_go or error.retryable or error.status == 404):
                self._planner.stuck = said

    async def _advance(self, draft: Draft | None) -> bool:
        """Say whether nothing of it is left."""
        if draft:
            await self._send(draft)
        elif self._batch.phase is Phase.PACKED:
            await self._settle()
        else:
            if self._batch.phase is Phase.CREATING:
                await self._search()
            if self._batch.phase is Phase.OPEN:
                await self._poll()
        return self._batch.phase is Phase.SETTLED and await self._delete()

    async def _save(self, batch: Submission) -> None:
        self._batch = batch
        await self._held.saved()

    def _timing(self) -> Timing:
        batch = self._batch
        return self._planner.timing(self._model, batch.share, batch.deadline, batch.within)

    def _recall_if_due(self) -> None:
        batch = self._batch
        if not batch.recalled_at and (self._timing().batch_time <= 0 or not batch.wanted):
            self._batch = replace(batch, recalled_at=self._store.now())
            if batch.wanted:
                self._planner.recalled(self._model, batch.deadline)

    # Sending it.

    async def _send(self, draft: Draft) -> None:
        assert draft.first
        api, lane = draft.endpoint.api, lane_of(draft.jobs[0])
        with anyio.CancelScope(shield=True):  # or the rest would wait out their leases
            lost = await refusals(
                self._store, (life.join_batch(job, self._name) for job in draft.jobs)
            )
        kept = [job.id not in lost for job in draft.jobs]
        lines, usd = [*compress(draft.lines, kept)], sum(compress(draft.ceilings, kept))
        draft.jobs.clear()
        if not lines:
            return await self._settle()
        try:
            deposit = await take_deposit(self._runtime, self._tenant, self._model, usd)
        except AgentError as error:
            has_others = self._planner.awaited.count(self._tenant) > 1
            waits = error.retryable or isinstance(error, StoreError) or has_others
            self._planner.hold(lane, waits, LONGEST_POLL)
            return await self._settle()
        await self._save(replace(self._batch, deposit=deposit, rows=len(lines)))
        try:
            receipt = await api.begin(self._name, lines)
        except AgentError as error:
            return await self._refused(error)
        await self._save(self._batch.after("create", receipt=receipt))
        try:
            remote = await api.create(
                self._name, receipt, self._batch.dialect, lines, draft.first.post
            )
        except AgentError as error:
            if was_turned_away(error):
                return await self._refused(error)
            if self._offers:
                self._offers.batches.failed(anyio.current_time())
            self._batch = replace(self._batch, has_failed=True)
            raise
        await self._save(self._batch.after("open", id=remote.id))

    async def _refused(self, error: AgentError) -> None:
        if self._offers:
            queue, now, name = self._offers.batches, anyio.current_time(), self._batch.endpoint
            if error.subtype in _NO_ROOM:
                queue.was_full(self._batch, inf, now)
            elif error.retryable and error.status not in (200, 501):
                queue.failed(now)
                self._planner.note(f"{name} takes no batch just now, so rows wait: {error.summary}")
            else:
                queue.is_missing(now)
                self._planner.note(f"{name} takes no batches, so calls answer: {error.summary}")
        await self._settle()

    async def _search(self) -> None:
        """The answer to its creation was lost, so it may or may not exist."""
        now = self._store.now()
        batch = self._batch = replace(self._batch, doubted_at=self._batch.doubted_at or now)
        ids, unknown = batch.lookalikes, []
        for id in ids or await self._api.lookalikes(batch.receipt, batch.rows):
            if is_named := await self._api.is_named(id, self._name):
                return await self._save(batch.after("open", id=id, lookalikes=None))
            if is_named is None:
                unknown.append(id)
        if now >= batch.doubted_at + LANDING:
            self._batch = replace(batch, lookalikes=tuple(unknown))
            if not unknown:
                await self._settle()

    # Waiting for it.

    async def _poll(self) -> None:
        if self._batch.wanted:
            wanted = await self._rows.first_held(self._batch.wanted)
            self._batch = replace(self._batch, wanted=wanted)
        self._recall_if_due()
        try:
            remote = await self._api.get(self._batch.id)
        except AgentError as error:
            return await self._settle(self._lost(error, Usage()), 1)
        if remote.is_over:
            await self._collect(remote)
        elif self._batch.recalled_at and not remote.is_cancelling:
            await self._api.cancel(remote.id)

    async def _collect(self, remote: Remote) -> None:
        assert self._endpoint and self._offers
        queue, now = self._offers.batches, anyio.current_time()
        if remote.limit is not None:
            queue.was_full(self._batch, remote.limit, now)
        elif remote.failure:
            queue.failed(now)
            self._planner.note(f"a batch at {self._endpoint.name} failed: {remote.failure!r}")
        collection = Collection(
            self._held.job, self._endpoint, self._store, self._rows, self._calls, self._planner
        )
        try:  # one at a time, which keeps memory level
            async with self._collecting, aclosing(self._api.results(remote)) as results:
                await collection.take(results)
            usage = collection.usage
        except StoreError:
            raise
        except AgentError as error:
            usage = self._lost(error, collection.usage)
        await collection.give_back(remote.limit is not None or bool(self._batch.recalled_at))
        billed = max(len(collection.billed), remote.answered)
        await self._settle(usage, billed, collection.billed, has_rows=False)

    def _lost(self, error: AgentError, known: Usage) -> Usage:
        """Raises, unless the results are gone. Then a budget keeps the most that they cost."""
        batch, now = self._batch, self._store.now()
        if not batch.is_gone(error, now - self._held.job.submitted, now):
            raise error
        self._planner.note(
            f"the results of the batch {batch.id!r} are gone, so its rows are sent again, "
            "and may be billed twice"
        )
        return replace(known, estimated=True, cost=batch.deposit.usd) if batch.deposit else known

    async def _settle(
        self,
        usage: Usage = Usage(),  # noqa: B008
        billed: int = 0,
        known: Sequence[Attempt] = (),
        has_rows: bool = True,
    ) -> None:
        if has_rows:
            await self._rows.give_back()
        batch = self._batch
        try:  # first, so that the deposit is given back at most once
            await self._save(batch.after("settle"))
        except BaseException:
            self._batch = batch
            raise
        settle_deposit(
            self._runtime, self._tenant, self._model, batch.deposit, usage, billed, known
        )
        await flush_books(self._runtime)
        self._planner.left(self._name, billed > 0)
        if self._offers:
            self._offers.batches.ended(self._name, billed > 0)

    async def _delete(self) -> bool:
        batch = self._batch
        for tries in range(1, _DELETIONS + 1):
            try:
                await self._api.delete(self._name, batch.receipt, batch.id)
                return True
            except AgentError as error:
                is_old = self._store.now() - self._held.job.submitted > 2 * LOST_AFTER
                if is_old or not error.retryable or error.status in (200, 501):
                    if batch.id:
                        self._planner.note(
                            f"the provider still has the prompts of the batch {batch.id!r}, "
                            f"as deleting them failed: {error.summary}"
                        )
                    return True
            await anyio.sleep(0.5 * (tries < _DELETIONS))
        return False
