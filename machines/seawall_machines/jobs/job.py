"""A job's life, and every decision in it.

A store makes two moves by itself, `claim` and `wake`, which must be atomic. Every other move is
decided here, and a store only writes it down.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, StrEnum, auto
from math import inf
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from ..backoff import backoff
from ..failures.billing import LONG
from ..failures.errors import (
    AgentError,
    Attempt,
    BudgetError,
    ClosedError,
    ErrorKind,
    Fault,
    ToolExecutionError,
)
from ..records import Usage
from ..table import Lookup, Moves
from .submission import LOST_AFTER, Submission


class JobState(StrEnum):
    """Where a job is in its life."""

    QUEUED = "queued"
    RUNNING = "running"
    PARKED = "parked"  # waiting out a fault that is not its own
    WAITING = "waiting"  # for a message or a time, with no worker
    SUCCEEDED = "succeeded"
    DEAD = "dead"
    CANCELLED = "cancelled"


PENDING = (JobState.QUEUED, JobState.PARKED)
IN_LANE = (*PENDING, JobState.WAITING)  # a worker may claim it, once it is due
FINISHED = (JobState.SUCCEEDED, JobState.DEAD, JobState.CANCELLED)

MOVES: Moves[JobState] = (
    ("claim", JobState.QUEUED, JobState.RUNNING),
    ("claim", JobState.PARKED, JobState.RUNNING),
    ("claim", JobState.WAITING, JobState.RUNNING),
    ("suspend", JobState.RUNNING, JobState.WAITING),
    ("wake", JobState.WAITING, JobState.QUEUED),
    ("cancel", JobState.WAITING, JobState.CANCELLED),
    ("succeed", JobState.RUNNING, JobState.SUCCEEDED),
    ("requeue", JobState.RUNNING, JobState.QUEUED),
    ("park", JobState.RUNNING, JobState.PARKED),
    ("die", JobState.RUNNING, JobState.DEAD),
    ("cancel", JobState.QUEUED, JobState.CANCELLED),
    ("cancel", JobState.PARKED, JobState.CANCELLED),
    ("cancel", JobState.RUNNING, JobState.CANCELLED),
    ("clean up", JobState.QUEUED, JobState.QUEUED),
    ("clean up", JobState.PARKED, JobState.QUEUED),
    ("clean up", JobState.WAITING, JobState.QUEUED),
    ("clean up", JobState.RUNNING, JobState.QUEUED),
    ("retry", JobState.PARKED, JobState.QUEUED),
    ("retry", JobState.DEAD, JobState.QUEUED),
    ("retry", JobState.CANCELLED, JobState.QUEUED),
)
_NEXT = Lookup(MOVES)

FORMAT = 3
_LETTING_GO = 2.5  # seconds in which a worker hears that it has lost a job
_SUSPECT = 2  # deaths of its worker, after which a job runs alone
_KEPT_ERRORS = 10
_FOREVER = 1e10  # seconds; a store keeps only finite times
_NO_USAGE = Usage()


class JobRequest(Struct, frozen=True, omit_defaults=True):
    """What a job is to do: one model call or, with `agent`, one run of that agent or workflow."""

    prompt: str | list[dict[str, Any]]
    model: str | None = None
    agent: str | None = None
    request_class: str = "foreground"
    params: dict[str, Any] = {}
    tags: dict[str, Any] = {}
    tenant: str | None = None
    # Set for a line of a provider's batch. Its result then has `body`, and with no prompt its
    # `params` are the whole request.
    api: str = ""
    stream: bool = False  # its followers get its text as it comes
    within: float | None = None  # seconds in which to answer it, as cheaply as they allow
    is_checked: bool = False  # its answer is held to the format that its `params` ask for
    is_pack: bool = False  # each of its texts to embed is a row of a bulk run


class JobResult(Struct, frozen=True):
    """The answer of a job that has succeeded."""

    text: str
    model: str
    endpoint: str
    usage: Usage  # the job's, over all its runs
    finish_reason: str
    tool_calls: list[dict[str, Any]] = []  # that a model call asked for
    messages: list[dict[str, Any]] = []  # an agent's transcript
    upstream_model: str = ""  # of a model call
    choices: list[dict[str, Any]] = []  # as the provider gave them, if `n` or `logprobs` asked
    refusal: str = ""  # by the model that was asked, if a fallback answered for that reason
    output: Any = None  # a typed answer, in its JSON form
    body: str = ""  # the answer's JSON in the request's `api`, if it names one
    problem: str = ""  # why the answer does not fit the format that was asked for
    tier: str = ""  # "batch" or "flex", if `within` had it answered there

    @property
    def cost(self) -> float | None:
        """USD over all the job's runs, or None if no price is known."""
        return self.usage.cost


class JobFailure(Struct, frozen=True):
    """The record of an error that ended one of a job's runs."""

    code: str
    subtype: str
    message: str
    at: float  # seconds since the epoch


class Wait(Struct, frozen=True):
    """One thing that a job waits for: a message on `topic`, or the time `until`, or either."""

    kind: Literal["message", "sleep", "job", "approval", "batch"]
    topic: str = ""
    until: float | None = None
    detail: dict[str, Any] = {}


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A job as its store had it when it was read. Times are seconds since the epoch."""

    id: str = ""
    state: JobState = JobState.QUEUED
    at: float = 0.0  # when it is due, when its lease ends, or when it finished
    token: str = ""  # new with each move; only a write that names it is accepted
    request: JobRequest
    submitted: float = 0.0
    trace: dict[str, str] = {}  # its submitter's trace context, as headers
    attempts: int = 0  # failures that were its own
    parks: int = 0  # in a row
    deaths: int = 0  # of its worker, since its last step
    is_alone: bool = False  # running, with no other job on its worker
    errors: tuple[JobFailure, ...] = ()
    result: JobResult | None = None
    usage: Usage = _NO_USAGE  # of every send in every run, whatever became of it
    wasted: int = 0  # sends since its last step that may have been billed, and gave no answer
    failing_since: float = 0.0  # its first failed send since its last step or spent attempt
    stalled_at: tuple[str, ...] = ()  # models; it is not sent again until one of them answers
    waiting_for: tuple[Wait, ...] = ()  # any one of them wakes it
    parent: str = ""  # the workflow that started it, and is told when it finishes
    depth: int = 0  # how many ancestors it has
    restarts: int = 0  # times that its workflow began again with an empty journal
    calls: int = 0  # that its workflow had made with no wait, when it last restarted
    format: int = 2  # of the store, when its journal began
    is_cancelled: bool = False  # it runs only to clean up
    cancels_children: bool = False
    misfits: tuple[tuple[str, str], ...] = ()  # each answer that went back, and the reason
    batch: str = ""  # the job that follows the provider's batch which has it
    batch_failures: int = 0  # of its request, in such batches
    batch_fixes: int | None = None  # how many its request had, when a batch refused it
    submission: Submission | None = None  # the provider's batch, if it is that job

    def __post_init__(self) -> None:
        if self.result and self.usage == _NO_USAGE:  # the first release kept it only there
            force_setattr(self, "usage", self.result.usage)

    @property
    def key(self) -> str:
        """Of its journal. The time tells it from a job that had this id before, or elsewhere."""
        key = f"{self.id}@{self.submitted:.6f}"
        return f"{key}#{self.restarts}" if self.restarts else key

    @property
    def deadline(self) -> float:
        """When its `within` is up, or infinity."""
        return self.submitted + (self.request.within or inf)

    @property
    def is_suspect(self) -> bool:
        """Whether it may be what kills its workers, and so must run alone."""
        return self.deaths >= _SUSPECT


class JobError(AgentError):
    """The error for the result of a job that is dead or was cancelled. `job` has its errors."""

    code = "JOB_FAILED"

    def __init__(self, job: Job) -> None:
        why = f": {job.errors[-1].message}" if job.state is JobState.DEAD else ""
        super().__init__(f"the job {job.id!r} is {job.state}{why}")
        self.job = job


class _Cost(Enum):
    """What a failed run costs its job."""

    NOTHING = auto()
    AN_ATTEMPT = auto()
    DEATH = auto()


class Move(Struct, frozen=True):
    job: Job  # as it will be, but for `at` and `token`
    delay: float = 0.0
    clears_steps: bool = False


def new_job(
    id: str,
    request: JobRequest,
    now: float,
    parent: Job | None = None,
    trace: dict[str, str] | None = None,
) -> Job:
    trace = trace or (parent.trace if parent else {})
    job = Job(id=id, request=request, submitted=now, trace=trace, format=FORMAT)
    return replace(job, parent=parent.id, depth=parent.depth + 1) if parent else job


def allows(job: Job, event: str) -> bool:
    return (job.state, event) in _NEXT


def _move(job: Job, event: str, delay: float = 0.0, **changes: Any) -> Move:
    return Move(replace(job, state=_NEXT[job.state, event], is_alone=False, **changes), delay)


def send_limit(max_attempts: int, num_retries: int, models: int) -> int:
    """The sends that a job may waste. However few its attempts, each model gets its turn."""
    return max(max_attempts, models) * (num_retries + 1)


def is_refusal(error: AgentError) -> bool:
    """Whether it is the request's fault by its very kind, so that it would only happen again."""
    return error.failure.fault is Fault.REQUEST


def may_be_its_fault(attempt: Attempt) -> bool:
    """Whether a send failed as one does in an outage, and as a bad job's may fail every time."""
    if attempt.outcome != "failure" or attempt.error is None:
        return False
    is_excused = attempt.fault in (Fault.OURS, Fault.TENANT)
    return attempt.error.failure.fault is Fault.ENDPOINT and not is_excused


def is_stall(attempt: Attempt) -> bool:
    """Whether a send that may have been billed failed as any would in an outage of some kind."""
    if attempt.outcome != "failure" or attempt.error is None or is_refusal(attempt.error):
        return False
    return attempt.is_billed and (attempt.usage.estimated or attempt.latency >= LONG)


def must_stop(job: Job, attempt: Attempt, max_sends: int, models: int) -> bool:
    """Whether that wasted send ends the run. The last one is kept for when an outage is over."""
    keeps_one = is_stall(attempt) and not job.stalled_at and max_sends > models
    return job.wasted >= max_sends - keeps_one


def charge(job: Job, usage: Usage) -> Job:
    return replace(job, usage=job.usage + usage)


def unanswered(job: Job, attempt: Attempt, now: float) -> Job:
    """One of its sends failed, or was cut off."""
    if job.failing_since or not may_be_its_fault(attempt):
        return job
    return replace(job, failing_since=now)


def waste(job: Job) -> Job:
    return replace(job, wasted=job.wasted + 1)


def succeed(job: Job, result: JobResult) -> Move:
    return _move(job, "succeed", result=result)


def release(job: Job, max_sends: float = inf, now: float = 0.0) -> Move:
    """Its worker gives it up. It dies only if it has wasted its sends, and never for just one."""
    if job.wasted < max(max_sends, 2):
        return _move(job, "requeue")
    message = f"{job.wasted} sends that may have been billed failed or were interrupted"
    return _move(_noted(job, JobFailure("INTERRUPTED", "unknown", message, now)), "die")


def park(job: Job) -> Move:
    return _move(job, "park", backoff(job.parks + 1, 1.0, 60.0), parks=job.parks + 1)


def suspend(job: Job, waits: Sequence[Wait], now: float) -> Move:
    """It got as far as it could, so a job that lives for weeks does not run out of attempts."""
    delays = (max(0.0, wait.until - now) for wait in waits if wait.until is not None)
    delay = min((_FOREVER, *delays))
    return _move(progress(job), "suspend", delay, attempts=0, waiting_for=tuple(waits))


def defer(job: Job, delay: float = 0.0, **changes: Any) -> Move:
    """It goes back in its lane, through no failure of its own."""
    return _move(job, "requeue", delay, **changes)


def send_back(job: Job, text: str, problem: str) -> Move:
    return defer(progress(job), misfits=(*job.misfits, (text, problem)))


def give_up(job: Job, failure: JobFailure) -> Move:
    return _move(_noted(job, failure), "die", attempts=job.attempts + 1)


def join_batch(job: Job, batch: str, wait: float = LOST_AFTER) -> Move:
    """It comes due by itself only in case the batch's own job is lost."""
    waits = (Wait("batch", batch, job.deadline if job.request.within else None),)
    return _move(progress(job), "suspend", wait, batch=batch, waiting_for=waits)


def leave_batch(job: Job) -> Job:
    """As if it had been claimed, so that the batch's outcome can be its next move."""
    return replace(job, state=JobState.RUNNING, batch="", waiting_for=())


def restart(job: Job, request: JobRequest, calls: int = 0) -> Move:
    job = replace(progress(job), request=request, attempts=0, restarts=job.restarts + 1)
    return replace(_move(job, "requeue", calls=calls, format=FORMAT), clears_steps=True)


def cancel(job: Job) -> Move:
    return _move(job, "cancel", is_cancelled=False, cancels_children=False)


def clean_up(job: Job, cancels_children: bool, is_held: bool) -> Move:
    """A cancelled workflow runs once more, when the worker that may hold it has let go."""
    flags = {"is_cancelled": True, "cancels_children": cancels_children}
    return _move(progress(job), "clean up", _LETTING_GO * is_held, attempts=0, **flags)


def retry(job: Job) -> Move:
    fresh = replace(job, attempts=0, parks=0, wasted=0, failing_since=0.0, stalled_at=())
    return _move(fresh, "retry", misfits=job.misfits if job.batch else ())


def progress(job: Job) -> Job:
    """It has finished a step, so it is past whatever stopped it before."""
    return replace(
        job, parks=0, deaths=0, is_alone=False, wasted=0, failing_since=0.0, stalled_at=()
    )


def lapse(job: Job, max_attempts: int, now: float) -> Move:
    """Its lease ran out. Any job on a worker may have killed it, so only a lone one is blamed."""
    job = _noted(job, JobFailure("WORKER_DIED", "unknown", "its worker stopped answering", now))
    attempts = job.attempts + job.is_alone
    event = "die" if job.is_alone and attempts >= max_attempts else "requeue"
    return _move(job, event, attempts=attempts, deaths=job.deaths + 1)


def fail(
    job: Job,
    error: AgentError,
    answered: Mapping[str, float],
    max_sends: int,
    max_attempts: int,
    now: float,
    route: Sequence[str] = (),
) -> Move:
    """`answered` has, for each endpoint, when the latest call that it has answered was sent."""
    error = _deciding(error)
    cost = _cost_of(error, _is_singled_out(job, error, answered))
    stalled_at = _stalled_at(error, route) if cost is not _Cost.DEATH else ()
    if stalled_at and not job.stalled_at:  # it is to blame only if it stalls again after an answer
        cost = _Cost.NOTHING
    job = _noted(job, JobFailure(error.code, error.subtype, str(error)[:4000], now))
    job = replace(job, stalled_at=stalled_at)
    is_spent = job.wasted >= max_sends
    is_over_budget = isinstance(error, BudgetError) or isinstance(error.cause, BudgetError)
    if is_over_budget or (cost is _Cost.NOTHING and not is_spent):
        return park(job)
    attempts = job.attempts + 1
    if cost is _Cost.DEATH or is_spent or attempts >= max_attempts:
        return _move(job, "die", attempts=attempts)
    # Starting the time anew means that one answer to another call costs it only one attempt.
    since = now if job.failing_since else 0.0
    delay = backoff(attempts, 1.0, 60.0)
    return _move(job, "requeue", delay, attempts=attempts, parks=0, failing_since=since)


def _stalled_at(error: AgentError, route: Sequence[str]) -> tuple[str, ...]:
    """If a send stalled, the models that might yet answer the job."""
    if isinstance(error, ToolExecutionError) and isinstance(error.cause, AgentError):
        error, route = error.cause, ()  # a call of the tool's own
    if not any(map(is_stall, error.attempts)):
        return ()
    last = dict.fromkeys(route) | {each.model: each.error for each in error.attempts}
    return tuple(m for m, e in last.items() if not (e and is_refusal(e)))


def _is_singled_out(job: Job, error: AgentError, answered: Mapping[str, float]) -> bool:
    """It failed, a call sent after that was answered, and now it has failed again.

    An answer to an earlier call shows nothing: those still come in as an outage begins. An
    attempt's own fault is judged within one call, and a job's failures span many runs.
    """
    alike = [
        each
        for each in error.attempts
        if each.error and (each.error.code, each.error.subtype) == (error.code, error.subtype)
    ]
    return job.failing_since > 0 and any(
        answered.get(each.endpoint, -inf) > job.failing_since
        for each in alike
        if each.model == alike[0].model and may_be_its_fault(each)
    )


def _deciding(error: AgentError) -> AgentError:
    """A prompt that one model refuses is not lost while the model meant for it is merely down."""
    if error.kind in (ErrorKind.CONTEXT_WINDOW, ErrorKind.CONTENT_POLICY):
        for last in {each.model: each.error for each in error.attempts if each.error}.values():
            if not is_refusal(last):
                return last.replace(attempts=error.attempts)
    return error


def _cost_of(error: AgentError, is_singled_out: bool) -> _Cost:
    if isinstance(error, ClosedError):
        return _Cost.NOTHING
    is_whole_run = error.subtype == "timeout" and not error.attempts  # an agent's took too long
    if isinstance(error, ToolExecutionError) or error.subtype == "unknown" or is_whole_run:
        return _Cost.AN_ATTEMPT
    if is_refusal(error):
        return _Cost.DEATH
    is_billed = any(each.is_billed for each in error.attempts)
    return _Cost.AN_ATTEMPT if is_singled_out or is_billed else _Cost.NOTHING


def _noted(job: Job, failure: JobFailure) -> Job:
    return replace(job, errors=(*job.errors, failure)[-_KEPT_ERRORS:])
