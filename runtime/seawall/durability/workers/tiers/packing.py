"""Gathering a lane's jobs into one batch, which the store knows of before the provider does."""

from math import inf

import anyio
import msgspec
from msgspec.structs import replace

from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs import job as life, submission as limits
from seawall_machines.jobs.duration import USUAL_OUTPUT
from seawall_machines.jobs.job import Job, JobRequest, JobState, Move
from seawall_machines.jobs.submission import AGENT, LONGEST_POLL, MOST_FAILURES, Submission
from seawall_machines.jobs.tiers import Tier

from ....core.calls.batched import Batched, sizes
from ....core.calls.runtime import Runtime
from ....core.deposits import room_for_deposit
from ....providers.apis import embeddings
from ....providers.apis.conversation import ChatRequest
from ....providers.apis.state import account_of
from ....providers.client import Prepared
from ....stores.jobs import Claim, DeadlineLane, JobStore, lane_named, new_token, write_of
from ..calls import Calls
from .planner import Planner, payer_of
from .rows import PAGE, STEP, refusals, rejoin

_LEASE = 120.0  # on the jobs, while the batch is gathered
_AT_A_TIME = 100  # rows that are written before other tasks get a turn


class Draft:
    """A batch's requests, which all have one tenant, one URL and the same headers."""

    def __init__(self, endpoint: Batched, tenant: str | None, tokens: float, usd: float) -> None:
        self.endpoint, self.tenant, self.name = endpoint, tenant, f"seawall-{new_token()}"
        self.jobs: list[Job] = []
        self.lines: list[bytes] = []
        self.ceilings: list[float] = []  # if its tenant has a budget
        self.first: Prepared | None = None
        self.tokens = self.output = self._bytes = self._texts = 0
        self.is_full = self.is_over_budget = False
        self._most_tokens, self._most_usd, self._usd = tokens, usd, 0.0

    def add(self, job: Job, request: ChatRequest) -> bool:
        """Say whether it was taken. Raises for one that no batch can hold."""
        if self.is_full or payer_of(job) != self.tenant:
            return False
        prepared = self.endpoint.prepare(request)
        if self.first and prepared.post.head != self.first.post.head:
            return False
        custom_id, dialect = f"{self.name}-{len(self.jobs)}", prepared.client.dialect
        line = self.endpoint.api.line(custom_id, dialect, prepared.post.content)
        texts = len(request.body["input"]) if dialect == embeddings.NAME else 0
        if texts > limits.MOST_TEXTS:
            raise ValidationError("it has too many texts")
        prompt, limit = sizes(request)
        usd = self.endpoint.ceiling(request) if self._most_usd < inf else 0.0
        self.is_over_budget = self._usd + usd > self._most_usd
        self.is_full = self.is_over_budget or (
            bool(self.jobs)
            and (
                self.tokens + prompt > self._most_tokens
                or self._bytes + len(line) > limits.MOST_BYTES
                or self._texts + texts > limits.MOST_TEXTS
            )
        )
        if self.is_full:
            return False
        self.first = self.first or prepared
        self.jobs.append(replace(job, batch_fixes=len(prepared.fixes)))
        self.lines.append(line)
        self.ceilings.append(usd)
        self.tokens, self._usd = self.tokens + prompt, self._usd + usd
        self.output += USUAL_OUTPUT if limit is None else limit
        self._bytes, self._texts = self._bytes + len(line), self._texts + texts
        self.is_full = len(self.jobs) == limits.MOST_ROWS
        return True


class Packer:
    def __init__(self, runtime: Runtime, store: JobStore, calls: Calls, planner: Planner) -> None:
        self._runtime, self._store, self._calls, self._planner = runtime, store, calls, planner

    async def pack(self, name: str, lease: float) -> tuple[Job, Draft] | None:
        """The batch's own job, which is running and has this lease, and what it is to send."""
        lane, place = lane_named(name), self._planner.place_for(name)
        assert isinstance(lane, DeadlineLane)
        if not (place and (draft := await self._gather(name, Batched(self._runtime, place[0])))):
            return None
        model, rows = draft.endpoint.config.model, len(draft.jobs)
        if rows:  # only now is their size known
            usual = draft.tokens / rows, draft.output / rows
            self._planner.expect(model, draft.tenant, lane.share, *usual)
        elif draft.is_over_budget:
            # With no deposit to come back, calls use what is left, or say that it is spent.
            self._planner.hold(name, draft.tenant in self._planner.awaited, LONGEST_POLL)
        if draft.is_over_budget and rows < PAGE:
            self._planner.note(
                "a budget lets few rows wait in a batch at once, so some may cost more; "
                "a lower max_tokens lets more in"
            )
        if not draft.first or self._planner.tier(name) is not Tier.BATCH:
            await refusals(self._store, (life.defer(job, batch_fixes=None) for job in draft.jobs))
            return None
        job = await self._store_batch(lane, draft, place[1].batches.tokens, lease)
        now, is_full = anyio.current_time(), draft.is_full and not draft.is_over_budget
        place[1].batches.packed(job.id, draft.tokens, is_full, now)
        if draft.is_over_budget:
            self._planner.hold(name, True, LONGEST_POLL)
        return job, draft

    async def _gather(self, lane: str, endpoint: Batched) -> Draft | None:
        draft, spare = None, list[Move]()
        while not (spare or (draft and draft.is_full)):
            claim = Claim([lane], PAGE, new_token(), _LEASE)
            if not (jobs := (await self._store.exchange([], [claim])).claimed):
                break
            if draft is None:
                usd = await room_for_deposit(self._runtime, tenant := payer_of(jobs[0]))
                place = self._planner.place_for(lane)
                draft = Draft(endpoint, tenant, place[2] if place else 0.0, usd)
            spare += [await rejoin(self._store, job) for job in jobs if job.batch]
            spare += await self._add(draft, [job for job in jobs if not job.batch])
        await refusals(self._store, spare)
        return draft

    async def _add(self, draft: Draft, jobs: list[Job]) -> list[Move]:
        """Gives the moves of those that it leaves out."""
        spare, asking = list[Move](), list[tuple[Job, ChatRequest]]()
        for job in jobs:
            try:
                asking.append((job, self._calls.request_of(job)[0]))
            except ValidationError:  # a call of its own will say why
                spare.append(life.defer(job, batch_failures=MOST_FAILURES))
        requests = draft.endpoint.marked([request for _, request in asking])
        for place, ((job, _), request) in enumerate(zip(asking, requests, strict=True)):
            if place % _AT_A_TIME == 0:
                await anyio.lowlevel.checkpoint()
            try:
                if not draft.add(job, request):
                    spare.append(life.defer(job))
            except ValidationError:
                spare.append(life.defer(job, batch_failures=MOST_FAILURES))
        return spare

    async def _store_batch(self, lane: DeadlineLane, draft: Draft, ahead: int, lease: float) -> Job:
        assert draft.first
        config, now = draft.endpoint.config, self._store.now()
        batch = Submission(
            endpoint=draft.endpoint.name,
            account=account_of(config),
            upstream_model=config.upstream_model,
            dialect=draft.first.client.dialect,
            rows=len(draft.jobs),
            tokens=draft.tokens,
            output=draft.output,
            ahead=ahead,
            share=lane.share,
            deadline=lane.deadline,
            within=lane.within,
            wanted=draft.jobs[0].id,
        )
        request = JobRequest("", config.model, AGENT, lane.request_class, tenant=draft.tenant)
        job = life.new_job(draft.name, request, now)
        write = write_of(Move(job := replace(job, state=JobState.RUNNING, submission=batch), lease))
        write.steps = {STEP: msgspec.json.encode([each.id for each in draft.jobs])}
        await self._store.write([write])
        return replace(job, token=write.token)
