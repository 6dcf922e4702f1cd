"""The queue as those who submit jobs see it."""

import logging
import os
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from math import inf
from typing import Any
from weakref import WeakValueDictionary

import anyio
import msgspec
from msgspec.structs import replace

from seawall_machines.failures.errors import StoreError, ValidationError
from seawall_machines.jobs import job as life
from seawall_machines.jobs.job import Job, JobError, JobRequest, JobResult, JobState, Move
from seawall_machines.jobs.tiers import LONGEST_WITHIN

from ...core.calls.scope import current_scope
from ...core.config.keywords import check_params
from ...core.config.options import CALL_KEYWORDS, check_tenant
from ...core.telemetry.propagation import current_trace
from ...providers.apis.codec import encode
from ...providers.apis.conversation import Prompt
from ...providers.apis.formats import with_output_schema
from ...providers.apis.images import with_image_parts
from ...providers.output import OutputForm
from ...stores import open_store
from ...stores.jobs import (
    MAX_BYTES,
    Intake,
    JobStore,
    Mail,
    Send,
    Write,
    is_damaged,
    lane_of,
    new_token,
    write_of,
)
from ...stores.places import DEFAULT_STORE
from ..workflows.records import children_of, is_workflows
from ..workflows.steps import JobStep, Steps
from .events.following import Follower, JobEvent

logger = logging.getLogger("seawall.workers")

_UNCLAIMED = 30.0  # seconds after which one who waits for a job is told that nobody has taken it
_MAX_DEPTH = 200
_KEYWORDS = CALL_KEYWORDS | {"id", "agent", "delay", "within", "connection"}
_NOT_STORED = {"api_key", "headers", "extra_headers", "hooks", "fallbacks", "max_answer_attempts"}


class JobQueue:
    """A durable queue, in which to submit jobs and manage them. It is made by `open_queue`."""

    def __init__(self, store: JobStore) -> None:
        self.store = store
        self._warned: set[str] = set()
        # By job. A worker on this queue sets them, so that nobody waits for the next poll.
        self._endings = WeakValueDictionary[str, anyio.Event]()

    async def submit(
        self,
        /,
        prompt: Prompt,
        *,
        id: str | None = None,
        model: str | None = None,
        agent: str | None = None,
        request_class: str = "foreground",
        delay: float = 0.0,
        tags: Mapping[str, Any] | None = None,
        tenant: str | None = None,
        stream: bool = False,
        within: float | None = None,
        connection: object = None,
        **params: Any,
    ) -> str:
        """Store a job and give its id. If a job has that id already, nothing changes.

        With `within`, a model call goes the cheapest way that will answer it in that many seconds.
        With your own `connection` to the queue's Postgres database, it is part of your transaction.
        """
        id = uuid.uuid4().hex if id is None else id
        messages: Any = prompt
        if tenant is None and (scope := current_scope.get()):
            tenant = scope.tenant
        named = messages, model, agent, request_class, params, dict(tags or {}), tenant
        request = JobRequest(*named, stream=stream, within=within)
        await self.submit_many({id: request}, delay=delay, connection=connection)
        return id

    async def submit_many(
        self, requests: Mapping[str, JobRequest], *, delay: float = 0.0, connection: object = None
    ) -> int:
        """Store jobs by id, many to a commit, and say how many were new."""
        if not (isinstance(delay, int | float) and 0 <= delay < inf):
            raise ValidationError(f"delay must be a number of seconds, not {delay!r}")
        if delay and any(
            isinstance(r.within, int | float) and r.within <= delay for r in requests.values()
        ):
            raise ValidationError("`within` counts from now, so it must be longer than `delay`")
        new_job = partial(life.new_job, now=self.store.now(), trace=current_trace())
        jobs = (new_job(check_id(id), stored_form(r)) for id, r in requests.items())
        writes = [write_of(Move(job, delay)) for job in jobs]
        return await (await self._intake(connection)).write(writes)

    async def get(self, id: str) -> Job:
        """The job as it is now. Raises `ValidationError` if there is none with that id."""
        return await _job_in(self.store, id)

    async def result(self, id: str) -> JobResult:
        """The job's result, once it has one, through any absence of the store.

        Raises `JobError` if the job is dead or was cancelled.
        """
        pause, id = 0.005, check_id(id)
        ended = self._endings.setdefault(id, anyio.Event())
        while (result := await self._result_so_far(id)) is None:
            if ended.is_set():  # it has been retried since
                ended = self._endings.setdefault(id, anyio.Event())
            with anyio.move_on_after(pause := min(0.5, pause * 1.5)):
                await ended.wait()
        return result

    async def follow(
        self, id: str, *, after: int = 0, timeout: float | None = None
    ) -> AsyncIterator[JobEvent]:
        """A job's events after that position, until it ends or is quiet for `timeout` seconds."""
        follower = Follower(check_id(id), after, timeout)
        while not follower.is_over:
            await anyio.sleep(follower.pause)
            for event in await follower.read(self.store):
                yield event

    async def send(
        self,
        job: str,
        message: Any,
        *,
        topic: str = "",
        id: str | None = None,
        connection: object = None,
    ) -> bool:
        """Send a job a JSON value, kept until it is taken. Say whether `id` was new to that job."""
        if len(data := encode(message)) > MAX_BYTES:
            raise ValidationError(f"the message is larger than the limit of {MAX_BYTES >> 20} MiB")
        _check_depth("message", msgspec.json.decode(data))
        id = uuid.uuid4().hex if id is None else check_id(id, "a message's id")
        topic = "" if topic == "" else check_id(topic, "a topic")
        intake = await self._intake(connection)
        if (found := await _job_in(intake, job)).request.agent is None and not is_damaged(found):
            raise ValidationError(f"the job {job!r} is one model call, which takes no messages")
        sent = await intake.send(Send(job, id, topic, data.decode()))
        if sent == "no job":
            raise ValidationError(f"there is no job {job!r}")
        if sent == "too late":
            raise ValidationError(f"the job {job!r} has succeeded, and takes no more messages")
        return sent == "stored"

    async def approve(self, job: str, call: str, *, connection: object = None) -> bool:
        """Let a tool run. `call` is its wait's topic. Say whether this was the first decision."""
        return await self._decide(job, call, {"approved": True}, connection)

    async def refuse(
        self, job: str, call: str, reason: str = "", *, connection: object = None
    ) -> bool:
        """Keep a tool from running, and tell the model the reason. Otherwise it is as `approve`."""
        if not isinstance(reason, str):
            raise ValidationError(f"the reason must be a string, not a {type(reason).__name__}")
        return await self._decide(job, call, {"approved": False, "reason": reason}, connection)

    async def steps(self, id: str) -> list[JobStep]:
        """The steps of an agent's or a workflow's job, in order, until it is pruned."""
        return list(await self._steps(await self.get(id)))

    async def cancel(self, id: str, *, children: bool = False, clean_up: bool = True) -> bool:
        """Cancel a job, and say whether it was unfinished. Any worker that has it soon lets go.

        A workflow that has taken a step is cancelled once it has run its clean-up steps.
        """
        was_unfinished = await self._cancel(id, children, clean_up)
        if children:
            await self._cancel_children(id, clean_up)
        return was_unfinished

    async def _cancel_children(self, id: str, clean_up: bool = True) -> None:
        """And theirs, also of those that have finished."""
        families = defaultdict(list)
        for each in await self.ids(limit=2**31 - 1):
            families[each[:-16]].append(each)
        parents = [id]
        for parent in parents:
            children = await self.store.get(families[children_of(parent)])
            for child in (child for child in children if child.parent == parent):
                await self._cancel(child.id, True, clean_up)
                parents.append(child.id)

    async def retry(self, id: str, *, from_step: int | None = None) -> bool:
        """Queue a dead, cancelled or parked job, to go on from its last step. Say if it was one.

        With `from_step`, it forgets the step of that number and the later ones.
        """
        while life.allows(job := await self.get(id), "retry") and not is_damaged(job):
            write = write_of(life.retry(job))
            if from_step is not None or (job.state is JobState.CANCELLED and job.request.agent):
                await self._rewind(job, write, from_step)
            if await self.store.write([write]):
                return True
        return False

    async def counts(self) -> dict[JobState, int]:
        """How many jobs are in each state."""
        return await self.store.counts()

    async def jobs(self, state: str | None = None, *, limit: int = 100) -> list[Job]:
        """The jobs with the latest `at`, in one state or in any."""
        found = await self.store.get(await self.ids(state, limit=limit))
        return [job for job in found if state in (None, job.state)]

    async def ids(self, state: str | None = None, *, limit: int = 100) -> list[str]:
        """The ids of what `jobs` would give, which is little to hold however large they are."""
        states = [each for each in JobState if state in (None, each)]
        if not states:
            raise ValidationError(f"unknown state {state!r}; the states are {', '.join(JobState)}")
        if not 0 <= limit < 2**31:
            raise ValidationError(f"limit must be a count of jobs, not {limit!r}")
        times: dict[str, float] = {}
        for each in states:
            times |= await self.store.times(each, limit)
        return sorted(times, key=lambda id: -times[id])[:limit]

    async def prune(self, older_than: float, *, dead: bool = False) -> int:
        """Delete the jobs that finished at least that many seconds ago; dead ones only if asked."""
        if not 0 <= older_than < inf:
            raise ValidationError(f"the age must be a number of seconds, not {older_than!r}")
        pruned = 0
        for state in (state for state in life.FINISHED if dead or state is not JobState.DEAD):
            while jobs := await self.store.find(state, 100, older_than):
                token = new_token()
                writes = (Write(job.id, job.token, token, "", steps=None) for job in jobs)
                if not (deleted := await self.store.write(writes)):
                    break
                pruned += deleted
        return pruned

    async def _intake(self, connection: object) -> Intake:
        return self.store if connection is None else await self.store.through(connection)

    def _has_ended(self, id: str) -> None:
        if ended := self._endings.pop(id, None):
            ended.set()

    async def _result_so_far(self, id: str) -> JobResult | None:
        with suppress(StoreError):
            job = await self.get(id)
            if job.result:
                return job.result
            if job.state in life.FINISHED:
                raise JobError(job)
            if job.state in life.PENDING and time.time() - job.at > _UNCLAIMED:
                self._warn_unclaimed(job)
        return None

    async def _decide(
        self, id: str, call: str, decision: dict[str, Any], connection: object
    ) -> bool:
        topic = "approval:" + check_id(call, "a call's id").removeprefix("approval:")
        # Only a job that is waiting lists its calls. Another may have just woken for one of them.
        waits = (await _job_in(await self._intake(connection), id)).waiting_for
        if waits and all(wait.topic != topic for wait in waits):
            if f"message:{topic}" in await self.store.steps(id):
                return False
            raise ValidationError(f"the job {id!r} waits for no decision on {call!r}")
        return await self.send(id, decision, topic=topic, id=topic, connection=connection)

    def _warn_unclaimed(self, job: Job) -> None:
        """A mistyped name looks the same as a worker that is busy or yet to start."""
        if (lane := lane_of(job)) not in self._warned:
            self._warned.add(lane)
            logger.warning(
                "no worker has claimed the job %r; it needs one with room that knows "
                "agent=%r, model=%r and request_class=%r",
                *(job.id, job.request.agent, job.request.model, job.request.request_class),
            )

    async def _steps(self, job: Job) -> Steps:
        return Steps(await self.store.steps(job.id), job.key)

    async def _cancel(self, id: str, children: bool, clean_up: bool) -> bool:
        # A provider's batch must still be paid for and deleted. Cancelling its jobs cancels it.
        while life.allows(job := await self.get(id), "cancel") and not job.submission:
            if clean_up and job.is_cancelled:
                return True
            is_held = job.state is JobState.RUNNING
            has_begun = clean_up and await self._has_begun(job)
            write = write_of(
                life.clean_up(job, children, is_held) if has_begun else life.cancel(job)
            )
            if await self.store.write([write]):
                # Its worker may have stored its first step between the look and the write.
                if is_held and clean_up and not has_begun and await self._has_begun(job):
                    move = life.clean_up(replace(job, token=write.token), children, is_held)
                    await self.store.write([write_of(move)])
                return True
        return False

    async def _has_begun(self, job: Job) -> bool:
        """Whether it is a workflow that has taken a step. With a damaged one, it cannot run."""
        with suppress(ValidationError):
            return bool(job.request.agent) and is_workflows(await self.store.steps(job.id))
        return False

    async def _rewind(self, job: Job, write: Write, from_step: int | None) -> None:
        steps = await self._steps(job)
        rewind = None if from_step is None else steps.rewind(from_step)
        undone = steps.first_cleanup() if job.state is JobState.CANCELLED else None
        if undone is not None and (from_step is None or from_step > undone):
            raise ValidationError(
                f"the job {job.id!r} has cleaned up, from step {undone} on, so it cannot just go "
                "on; retry it from the first step that the clean-up undid"
            )
        if rewind:
            write.steps = rewind.steps
        if rewind and rewind.messages:  # they go back in front of those that are yet to be taken
            unread = (await self.store.inboxes({job.id: 0})).get(job.id, [])
            messages = [*rewind.messages, *((each.topic, each.data) for each in unread)]
            sends = [Send(job.id, uuid.uuid4().hex, *message) for message in messages]
            write.mail = Mail(0, [each.number for each in unread], sends)


async def _job_in(store: Intake, id: str) -> Job:
    for job in await store.get([check_id(id)]):
        return job
    raise ValidationError(f"there is no job {id!r}")


def check_id(id: str, name: str = "a job's id") -> str:
    if not (isinstance(id, str) and 0 < len(id) <= 512 and id.isprintable()):
        raise ValidationError(f"{name} must be 1 to 512 printable characters, not {id!r:.80}")
    return id


def stored_form(request: JobRequest) -> JobRequest:
    """The request as a worker will read it."""
    if isinstance(request.prompt, list | tuple):
        request = replace(request, prompt=with_image_parts(request.prompt))
    if isinstance(request.params, dict):
        request = _with_own_fields(replace(request, params=with_output_schema(request.params)))
    if len(text := encode(request)) > MAX_BYTES:
        raise ValidationError(f"the request is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        request = msgspec.json.decode(text, type=JobRequest)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValidationError(f"not a valid job: {error}") from None
    if not request.prompt:
        raise ValidationError("the prompt is empty")
    if request.api:
        raise ValidationError("a job takes no `api`; that is for the lines of `seawall run`")
    if request.agent is not None and request.model is not None:
        raise ValidationError("name an agent or a model, not both: an agent has its own model")
    if request.within is not None and (request.agent is not None or request.stream):
        raise ValidationError("`within` is for one model call, and not for an agent or a stream")
    check_request(request)
    check_params(request.params, _KEYWORDS)
    return request


def _with_own_fields(request: JobRequest) -> JobRequest:
    """A schedule and `start_job` take these two among the provider's keywords."""
    params = request.params.copy()
    within = check_within(params.pop("within", request.within))
    if request.agent is None and (output := params.pop("output", None)) is not None:
        if "response_format" in params:
            raise ValidationError("give `output` or `response_format`, and not both")
        params["response_format"] = OutputForm.of(output).response_format
        request = replace(request, is_checked=True)
    return replace(request, params=params, within=within)


def check_within(within: object) -> float | None:
    seconds = within.total_seconds() if isinstance(within, timedelta) else within
    if seconds is None:
        return None
    if isinstance(seconds, int | float) and seconds is not True and 0 < seconds <= LONGEST_WITHIN:
        return float(seconds)
    raise ValidationError(
        f"within must be a positive number of seconds, up to 30 days, not {seconds!r:.60}"
    )


def check_request(request: JobRequest) -> None:
    check_tenant(request.tenant)
    for name in _NOT_STORED.intersection(request.params):
        raise ValidationError(f"a job takes no {name!r}; that belongs to the worker's runtime")
    _check_depth("request", request.prompt, request.params, request.tags)


def _check_depth(name: str, *values: Any) -> None:
    # One that was barely shallow enough to write here could be too deep for a worker to read.
    level: list[Any] = [*values]
    for _ in range(_MAX_DEPTH):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return
    raise ValidationError(f"the {name} is nested more than {_MAX_DEPTH} levels deep")


@asynccontextmanager
async def open_queue(store: str | os.PathLike[str] = DEFAULT_STORE) -> AsyncIterator[JobQueue]:
    """Open the queue in a SQLite file, which is made if need be, or at a store's URL."""
    async with open_store(store).jobs() as jobs:
        yield JobQueue(jobs)
