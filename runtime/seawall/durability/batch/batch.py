"""Running a batch's jobs until each has an outcome, or until going on would be of no use."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from math import inf
from typing import Any

import anyio

from seawall_machines.failures.errors import (
    Attempt,
    BudgetError,
    Fault,
    StoreError,
    ValidationError,
)
from seawall_machines.jobs.batch import grade_of, refuses_all
from seawall_machines.jobs.job import FINISHED, Job, JobRequest, JobState
from seawall_machines.money.dollars import dollars
from seawall_machines.records import Usage

from ...core.calls.flex import NO_FLEX
from ...core.calls.runtime import Runtime
from ...core.calls.scope import Scope, current_scope
from ...core.telemetry.events import Event
from ...groups import ungrouped
from ...providers.apis import embeddings
from ...stores.jobs import lane_named
from ..workers.queue import JobQueue, open_queue
from ..workers.room import tiers_of
from ..workers.worker import GRACE, Worker
from .packs import MOST_OPEN, rows_in
from .progress import Display, Progress
from .terms import Terms
from .trial import Trial
from .workbook import Workbook

GIVE_UP_AFTER = 300.0  # seconds for which the endpoints may do nothing but fail


class _Calls(Scope):
    """The run's own calls. Its runtime may be making others, which are none of its business."""

    on_failure: Callable[[Attempt], None]

    def count(self, attempt: Attempt) -> None:
        super().count(attempt)
        if attempt.outcome == "failure":
            self.on_failure(attempt)


class Batch:
    def __init__(
        self,
        runtime: Runtime,
        queue: JobQueue,
        workbook: Workbook,
        terms: Terms,
        tags: Mapping[str, Any],
    ) -> None:
        concurrency = min(terms.concurrency, MOST_OPEN) if terms.packs else terms.concurrency
        self.worker = Worker(runtime, queue, concurrency=concurrency, on_move=self._moved)
        self.worker.is_sole = bool(terms.within)
        for id, job in workbook.batches.items():
            with suppress(ValidationError):  # its model has left the config
                self.worker.route_of(job)
                self.worker.tiers.unseen.add(id)
        calls = self.worker.calls
        calls.options, calls.form, calls.keeps_misfits = terms.options, terms.form, True
        calls.max_answer_attempts = terms.max_answer_attempts
        self.left = workbook.left
        self.answered = self.failed = 0
        self.cause = ""  # why it stopped early
        self.over_budget = ""  # that cause for a spent budget, if not in the error's own words
        self._runtime, self._queue, self._terms = runtime, queue, terms
        self._total, self._models = workbook.total, {*workbook.models}
        self._trial = Trial(workbook.unproven)
        self._scope = _Calls(tags, None, current_scope.get(), terms.tenant)
        self._scope.withheld, self._scope.on_failure = self._trial.withheld, self._failed
        self._stranded: set[str] = set()  # jobs parked until a fallback has quota again
        self._denied: dict[str, list[str]] = {}  # by model: jobs that died with no fallback
        self._proven = anyio.Event()  # one of those models has been
        self._failing_since = inf
        self._last_failure = ""

    @property
    def usage(self) -> Usage:
        """Of this run."""
        return self._scope.usage

    async def run(self, display: Display | None) -> None:
        if not (self.left or self.worker.tiers.unseen):
            if display:
                with closing(display):
                    display.show(self._progress(0.0))
            return
        unsubscribe, token = self._runtime.subscribe(self._heard), current_scope.set(self._scope)
        try:
            async with ungrouped(anyio.create_task_group()) as tasks:
                tasks.start_soon(self._watch)
                tasks.start_soon(self._retry_denied)
                if display:
                    tasks.start_soon(self._show, display)
                await self.worker.run()
                tasks.cancel_scope.cancel()
        finally:
            unsubscribe()
            current_scope.reset(token)
        self.left -= len(self._stranded)
        self.failed += len(self._stranded)
        for model in self._denied.keys() & self._trial.unproven:
            self.cause = self.cause or self._trial.complaint(model)

    def stop(self, cause: str, grace: float = GRACE) -> None:
        self.cause = self.cause or cause
        self.worker.stop(grace)

    async def _show(self, display: Display) -> None:
        began = anyio.current_time()
        with closing(display):
            while True:
                try:
                    await anyio.sleep(display.every)
                finally:
                    display.show(self._progress(anyio.current_time() - began))

    def _progress(self, seconds: float) -> Progress:
        usage, rate = self.usage, (self.answered + self.failed) / max(seconds, 1e-3)
        parts = [f"{rate:,.1f}/s", f"{usage.total_tokens:,} tokens", f"{self.failed:,} failed"]
        if usage.cost is not None:
            parts.insert(0, dollars(usage.cost))
        if batches := len(self.worker.tiers.planner.awaited):
            parts.append(f"waiting for {batches:,} {'batch' if batches == 1 else 'batches'}")
        parts += (
            f"{name} {each.overload if each.state == 'closed' else f'circuit {each.state}'}"
            for name, each in self._runtime.statistics().items()
            if each.state != "disabled"
        )
        return Progress(self._total - self.left, self._total, ", ".join(parts))

    def _moved(self, job: Job) -> None:
        if job.state in FINISHED:
            self._finished(job)
        elif job.state is JobState.PARKED and job.errors:
            if job.errors[-1].code != BudgetError.code:
                route = self.worker.route_of(job)
                self._stop_if_shut(route[:1] if job.request.api == embeddings.NAME else route)
                if self._needs_a_spent_fallback(job, route[0]) and not job.request.is_pack:
                    self._stranded.add(job.id)
            elif not self.worker.tiers.planner.awaited:  # or else a batch's deposit may come back
                self.stop(self.over_budget or job.errors[-1].message)
        self._stop_if_done()

    def _finished(self, job: Job) -> None:
        trial, rows = self._trial, rows_in(job)
        self._stranded.discard(job.id)
        self.left -= rows
        self._failing_since = inf
        if job.result:
            trial.answered(job.result.model)
            self._stranded.clear()
        elif model := trial.take(job.id):
            (denied := self._denied.setdefault(model, [])).append(job.id)
            [endpoints] = tiers_of([model], self._runtime.statistics())
            in_flight = sum(each.in_flight for each in endpoints)
            if model in trial.unproven and refuses_all(len(denied), in_flight, self.answered):
                self.stop(trial.complaint(model))
        if self._denied.keys() - trial.unproven:
            self._proven.set()
        failed = rows if grade_of(job).code else 0
        if job.request.is_pack and job.result:
            failed = len(job.result.output or ())
        self.failed, self.answered = self.failed + failed, self.answered + rows - failed

    def _stop_if_done(self) -> None:
        has_work = self.left > len(self._stranded) or self.worker.tiers.unseen
        if not has_work and self._denied.keys() <= self._trial.unproven.keys():
            self.worker.stop()

    async def _retry_denied(self) -> None:
        """Once a model has answered, the lines that it refused may go to its fallbacks."""
        while True:
            await self._proven.wait()
            self._proven = anyio.Event()
            for model in self._denied.keys() - self._trial.unproven:
                denied = self._denied.pop(model)
                self.left += len(denied)
                self.failed -= len(denied)
                with suppress(StoreError):
                    while denied:
                        await self._queue.retry(denied[-1])
                        denied.pop()
                if denied:
                    self.stop("the answers cannot be stored", 0)

    def _heard(self, event: Event) -> None:
        """A canary is in no job's scope."""
        if isinstance(event, Attempt) and event.outcome == "failure" and event.tags.get("canary"):
            reach = self._runtime.config.resolved.fallback.reach
            if any(event.model in reach(model) for model in self._models):
                self._failed(event)

    def _failed(self, attempt: Attempt) -> None:
        if (error := attempt.error) is None or error.code == NO_FLEX:
            return
        fallbacks = self._terms.options.get("fallbacks")
        if fallbacks is None:
            fallbacks = self._runtime.config.resolved.fallback.get_fallbacks(attempt.model)
        would_move = bool(fallbacks) and attempt.model not in self._trial.withheld
        if fallbacks and not self._terms.packs:
            self._trial.hear(attempt)
        self._failing_since = min(self._failing_since, anyio.current_time())
        self._last_failure = f"{attempt.endpoint}: {error.message}"
        is_refused = error.subtype == "invalid_auth" and attempt.fault is not Fault.OURS
        if error.subtype == "forbidden":  # may be meant for one line, but never for a canary
            endpoint = self._runtime.statistics().get(attempt.endpoint)
            is_shut = endpoint is not None and endpoint.new_request_wait > 0
            is_refused = bool(attempt.tags.get("canary") or (is_shut and would_move))
        if is_refused:  # or else a fallback would quietly answer the whole file
            self.stop(f"the endpoint {attempt.endpoint!r} refused its key: {error.message}")
            self.worker.hand_back(attempt.model)

    def _needs_a_spent_fallback(self, job: Job, model: str) -> bool:
        """Whether its own model is up but refuses it, and the fallback's quota is spent."""
        [endpoints] = tiers_of([model], self._runtime.statistics())
        is_up = {each.state for each in endpoints} - {"disabled"} == {"closed"}
        return is_up and job.errors[-1].subtype == "quota_exhausted"

    def _stop_if_shut(self, route: tuple[str, ...]) -> None:
        """Stop if no wait will open any endpoint of the route, as with a spent quota."""
        causes = []
        for name, endpoint in self._runtime.statistics().items():
            if endpoint.model in route and endpoint.state == "disabled":
                causes.append(f"{name}: it is disabled in the config")
            elif endpoint.model in route:
                if endpoint.state == "closed" or not endpoint.cause or endpoint.cause.retryable:
                    return
                if endpoint.cause.subtype == "forbidden":  # a canary will tell whose fault it is
                    return
                causes.append(f"{name}: {endpoint.cause.code}: {endpoint.cause.message}")
        self.stop(f"the model {route[0]!r} has no route left ({'; '.join(causes)})")

    async def _stop_if_disabled(self) -> None:
        """The worker claims no line of a route that is disabled, so none would fail to show it."""
        endpoints = self._runtime.config.endpoints.values()
        enabled = {each.model for each in endpoints if each.enabled}
        if self._models <= enabled:
            return
        with suppress(StoreError, ValidationError):
            for lane in map(lane_named, await self._queue.store.lane_sizes()):
                route = self.worker.route_of(Job(request=JobRequest("", lane.model)))
                if enabled.isdisjoint(route):
                    self._stop_if_shut(route)

    async def _watch(self) -> None:
        while True:
            await self._stop_if_disabled()
            await anyio.sleep(min(1.0, GIVE_UP_AFTER))
            self._stop_if_done()
            if (
                why := self.worker.tiers.planner.stuck
            ):  # its answers are paid for, so they must wait
                self.stop(why)
            if self._runtime._supervisor.is_closed:
                self.stop("the runtime was closed", 0)
            if error := self.worker.store_error:  # a full disk, most likely
                self.stop(f"it {error}", 0)
            if anyio.current_time() - self._failing_since < GIVE_UP_AFTER:
                continue
            endpoints = self._runtime.statistics().values()
            # A long call that may yet be answered is not a failure.
            if not any(each.in_flight and each.state == "closed" for each in endpoints):
                failure = self._last_failure
                self.stop(f"the endpoints have only failed for five minutes ({failure})", 0)


@asynccontextmanager
async def open_batch(
    runtime: Runtime, workbook: Workbook, terms: Terms, tags: Mapping[str, Any] = {}
) -> AsyncIterator[Batch]:
    async with open_queue(workbook.store) as queue:
        yield Batch(runtime, queue, workbook, terms, tags)
