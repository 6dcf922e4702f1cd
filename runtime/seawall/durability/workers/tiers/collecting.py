"""Giving an ended batch's results to their jobs. After a kill, it is simply done again."""

from collections.abc import AsyncIterator

from seawall_machines.failures.errors import AgentError, Attempt
from seawall_machines.jobs import job as life
from seawall_machines.jobs.job import Job, JobState, Move
from seawall_machines.jobs.submission import MOST_FAILURES
from seawall_machines.jobs.tiers import Tier
from seawall_machines.records import Usage

from ....core.calls.batched import Batched
from ....core.calls.options import CallKeywords, only_options
from ....core.calls.scope import current_scope
from ....providers.apis import embeddings
from ....providers.apis.conversation import ChatRequest, Reply
from ....providers.apis.embeddings.vectors import Embeddings
from ....providers.batches.api import Result
from ....stores.jobs import JobStore
from ..calls import Calls, embedded
from .planner import Planner
from .rows import Rows

_PAGE, _PAGE_BYTES = 250, 8 * 2**20
_PASSING = (408, 409, 429)


class Collection:
    def __init__(
        self, own: Job, endpoint: Batched, store: JobStore, rows: Rows, calls: Calls, plan: Planner
    ) -> None:
        assert own.submission
        self.usage = Usage()  # of every row, whatever has become of its job
        self.billed: list[Attempt] = []  # each of those rows, for chargeback
        self._own, self._batch, self._endpoint = own, own.submission, endpoint
        self._store, self._rows, self._calls, self._planner = store, rows, calls, plan
        self._unanswered: dict[str, str] = {}  # the jobs' ids, by `custom_id`
        self._statuses: dict[str, int] = {}  # of those that failed

    async def take(self, results: AsyncIterator[Result]) -> None:
        """Only the answers. A row's failure may yet be followed by one."""
        ids = enumerate(await self._rows.ids())
        self._unanswered = {f"{self._own.id}-{place}": id for place, id in ids}
        page, size = dict[str, Result](), 0
        try:
            async for result in results:
                if (id := self._unanswered.get(result.custom_id or "")) is None:
                    continue
                if result.status != 200:
                    self._statuses[id] = result.status
                    continue
                del self._unanswered[result.custom_id or ""]
                page[id], size = result, size + len(result.body)
                if len(page) == _PAGE or size > _PAGE_BYTES:
                    page, size, full = {}, 0, page
                    await self._take(full)
        except AgentError:  # what has come is good
            await self._take(page)
            raise
        await self._take(page)

    async def give_back(self, is_cut_short: bool) -> None:
        """A row that an ended batch says nothing of has failed, unless the batch was cut short."""

        def decide(job: Job) -> Move:
            status = self._statuses.get(job.id, 0 if is_cut_short else 500)
            if 400 <= status < 500 and status not in _PASSING:
                return life.defer(job, batch_failures=MOST_FAILURES)
            failures = job.batch_failures + bool(status)
            return life.defer(job, batch_failures=failures, batch_fixes=None)

        await self._rows.give_back([*self._unanswered.values()], decide)

    async def _take(self, page: dict[str, Result]) -> None:
        jobs = {job.id: job for job in await self._store.get([*page])}
        dialect, answers, asked = self._batch.dialect, {}, {}
        for id in page:
            request, asked[id] = self._calls.request_of(jobs[id]) if id in jobs else self._unknown()
            answers[id] = self._endpoint.read(request, dialect, page[id].body)
            self._bill(asked[id], answers[id][1])

        moved = await self._rows.move(
            [*jobs.values()], lambda job: self._answered(job, *answers[job.id])
        )
        seconds = self._store.now() - self._own.submitted
        for id, (_, usage) in answers.items():
            is_unwanted = id not in jobs or jobs[id].state is JobState.CANCELLED
            if id in moved or is_unwanted or self._batch.has_let_go:  # or else it has been told
                options = asked[id] | {"tenant": self._own.request.tenant}
                await self._endpoint.announce(dialect, options, usage, seconds)

    def _bill(self, options: CallKeywords, usage: Usage) -> None:
        scope, own = current_scope.get(), self._own.request
        tags = {**(scope.tags if scope else {}), **(options["tags"] or {})}
        endpoint, model = self._endpoint.name, own.model or ""
        row = Attempt(endpoint, model, "success", "", tags, usage=usage, tenant=own.tenant)
        self.billed.append(row)
        self.usage += usage

    def _unknown(self) -> tuple[ChatRequest, CallKeywords]:
        """For a job that has been pruned, whose answer is billed all the same."""
        dialect = self._batch.dialect
        body: dict[str, object] = {"input": []} if dialect == embeddings.NAME else {}
        return ChatRequest(body, dialect), only_options()

    def _answered(self, job: Job, answer: Reply | Embeddings | AgentError, usage: Usage) -> Move:
        job, model = life.charge(job, usage), self._endpoint.config.model
        if isinstance(answer, AgentError):  # a call of its own has retries and fallbacks
            return life.defer(job, batch_failures=MOST_FAILURES, batch_fixes=None)
        self._planner.used(model, job, usage)
        if isinstance(answer, Reply):
            return self._calls.answered(job, answer, model, Tier.BATCH, self._batch.upstream_model)
        answer.upstream_model = self._batch.upstream_model
        return embedded(job, answer, self._endpoint.name, tier=Tier.BATCH)
