"""Telling a model that is down from a job that it always fails.

Only an answer to some other request tells them apart. Other calls usually supply one. Where there
are none, the worker probes the model with a short question of its own: a canary.

A job that stalled may have been billed, so it waits for the probe. One that failed quickly goes on
trying, and leaves a doubt for the worker to probe.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Container, Iterable
from math import inf

import anyio

from seawall_machines.failures.errors import AgentError, Attempt
from seawall_machines.jobs.batch import REFUSALS
from seawall_machines.jobs.job import Job, is_refusal, is_stall, may_be_its_fault

from ...core.calls.runtime import Runtime
from ...core.calls.scope import Scope, current_scope
from ...core.telemetry.events import Event
from ...core.telemetry.statistics import EndpointStatistics
from ...groups import ungrouped
from ...providers.apis import embeddings

_PAUSE = 1.0  # in which a retry or another call may settle the matter
_TIMEOUT = 60.0
_LONG_OVERLOAD = 3600.0
_BACKOFF = 0.1  # of a silence so far, before the next canary: about 24 for each tenfold in length


class _Model:
    def __init__(self) -> None:
        self.answered = -inf  # when its latest answered call was sent
        self.doubts: dict[str, float] = {}  # by job: when it failed quickly
        self.api = ""  # that the latest of those jobs called
        self.probing = anyio.Lock()
        self.silent_since, self.due_at = inf, -inf

    def settle(self, sent: float) -> None:
        """A call that was sent then has shown how the model fares after the earlier failures."""
        if self.doubts:
            self.doubts = {job_id: at for job_id, at in self.doubts.items() if at > sent}


class _Canary(Scope):
    """No job pays for it, and it ends at its first send that may have been billed in vain."""

    def __init__(self, cancel: anyio.CancelScope) -> None:
        super().__init__({"canary": True}, "foreground", None)
        self.was_sent = False
        self._cancel = cancel

    def count(self, attempt: Attempt) -> None:
        super().count(attempt)
        self.was_sent |= attempt.outcome != "skipped"
        if is_stall(attempt):
            self._cancel.cancel()


class Prober:
    def __init__(self, runtime: Runtime) -> None:
        self.answered: dict[str, float] = {}  # by endpoint: when its latest answered call was sent
        self._runtime = runtime
        self._models = defaultdict[str, _Model](_Model)
        self._look_at = inf  # at the doubts

    def hear(self, event: Event) -> None:
        if type(event) is Attempt and event.outcome == "success":
            now, model = time.time(), self._models[event.model]
            # No later than now, in case the clock has been set back.
            known = min(self.answered.get(event.endpoint, -inf), now)
            self.answered[event.endpoint] = model.answered = max(known, now - event.latency)
            model.silent_since, model.due_at = inf, -inf
            model.settle(model.answered)

    def doubt(self, job: Job, attempt: Attempt) -> None:
        """Note a job's quick failure, if nothing else will settle whose fault that was."""
        if attempt.error and attempt.error.subtype == "model_unavailable":
            # An overloaded endpoint may answer a short canary while it sheds real work.
            quiet_since = max(job.failing_since, self.answered.get(attempt.endpoint, -inf))
            if time.time() - quiet_since < _LONG_OVERLOAD:
                return
        if may_be_its_fault(attempt) and not attempt.is_billed:
            model = self._models[attempt.model]
            model.doubts[job.id], model.api = time.time(), job.request.api
            self._look_at = min(self._look_at, anyio.current_time() + _PAUSE)

    def forget(self, job_id: str) -> None:
        for model in self._models.values():
            model.doubts.pop(job_id, None)

    def due(self, running: Container[str]) -> list[tuple[str, float, str]]:
        """The arguments of each `probe` that the doubts call for now."""
        if (now := anyio.current_time()) < self._look_at:
            return []
        doubted = {name: model for name, model in self._models.items() if model.doubts}
        self._look_at = now + _PAUSE if doubted else inf
        return [
            (name, max(model.doubts.values()), model.api)
            for name, model in doubted.items()
            if not model.probing.locked() and self._is_stuck(name, model.doubts, running)
        ]

    def is_next(self, name: str, running: Container[str]) -> bool:
        """Whether a canary is due, so that no job should take the circuit's next probe from it."""
        model = self._models[name]
        is_owed = bool(model.doubts) and anyio.current_time() >= model.due_at
        return is_owed and self._is_stuck(name, model.doubts, running)

    async def clears(self, job: Job) -> bool:
        """Whether a job that stalled may be sent again, as one of its models has answered since."""
        since = job.errors[-1].at if job.errors else inf
        if any(self._models[model].answered > since for model in job.stalled_at):
            return True

        async def check(model: str) -> None:
            if await self.probe(model, since, job.request.api):
                tasks.cancel_scope.cancel()

        async with ungrouped(anyio.create_task_group()) as tasks:
            for model in job.stalled_at:
                tasks.start_soon(check, model)
        return tasks.cancel_scope.cancel_called

    async def probe(self, name: str, since: float, api: str) -> bool:
        """Whether the model has answered since then, if need be a canary that all its jobs share.

        It sets the scope of the task's calls, so it needs a task of its own.
        """
        model = self._models[name]
        async with model.probing:
            if model.answered > since:
                return True
            if (began := anyio.current_time()) < model.due_at:
                return False
            sent, is_up = time.time(), False
            with anyio.CancelScope() as cancel:
                current_scope.set(canary := _Canary(cancel))
                is_up = await self._ask(name, api)
            if is_up or canary.was_sent:
                model.settle(sent)
            if not is_up:
                if canary.billed_failures:
                    model.silent_since = min(model.silent_since, began)
                now = anyio.current_time()
                model.due_at = now + max(_PAUSE, _BACKOFF * (now - model.silent_since))
            return is_up

    async def _ask(self, model: str, api: str) -> bool:
        # A new text each time, which no cache has seen and no circuit has seen fail.
        text, runtime = f"Reply with OK. ({secrets.token_hex(4)})", self._runtime
        try:
            if api == embeddings.NAME:
                await runtime.embed([text], model=model, timeout=_TIMEOUT)
            else:
                await runtime.generate(
                    text, model=model, fallbacks=[], timeout=_TIMEOUT, max_tokens=16
                )
        except AgentError as error:
            # A model that will never take a canary must not hold its jobs for good.
            return is_refusal(error) or error.subtype in REFUSALS
        return True

    def _is_stuck(self, model: str, jobs: Iterable[str], running: Container[str]) -> bool:
        """A call in flight may yet be answered, and so may a running job's retry or fallback."""
        endpoints = [each for each in self._runtime.statistics().values() if each.model == model]
        if any(each.in_flight for each in endpoints):
            return False
        if endpoints and all(map(_turns_calls_away, endpoints)):
            return False
        waits_for_circuit = any(each.state != "closed" and each.queued for each in endpoints)
        return waits_for_circuit or any(job_id not in running for job_id in jobs)


def _turns_calls_away(endpoint: EndpointStatistics) -> bool:
    """No call queues behind a bad key or a spent quota, so a canary must come when it may probe."""
    return bool(endpoint.new_request_wait and endpoint.cause and not endpoint.cause.retryable)
