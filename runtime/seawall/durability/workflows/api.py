"""What a workflow's own code calls."""

import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from math import inf
from typing import Any, NoReturn, ParamSpec, TypeVar, overload

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from seawall_machines.failures.errors import TimeoutError, ValidationError
from seawall_machines.jobs.job import Job, JobError, JobRequest, JobResult, Wait, new_job
from seawall_machines.records import Usage

from ...agents.approvals import waits_for
from ...agents.nesting import MAX_DEPTH, Budget, enter_step
from ...agents.tools.functions import current_key
from ...core.calls.scope import current_recorder
from ...journal.effects import alone, result_of
from ...providers.apis.conversation import Prompt
from .flow import Flow
from .identity import kind_of, name_of
from .inner import Inner, current_inner
from .records import children_of
from .slot import Slot

P = ParamSpec("P")
T = TypeVar("T")

_INNER_TURNS = 1000  # of the agents that one step runs


class Workflow(Struct, frozen=True):
    """An async function of the `Job`, which a worker takes in place of an agent.

    `max_calls` limits its model calls, agent runs and child jobs between two messages or sleeps.
    """

    function: Callable[[Job], Awaitable[object]]
    max_calls: int = 10_000

    def __post_init__(self) -> None:
        if not _is_async(self.function):
            raise ValidationError("a workflow must be an async function that takes the job")
        if type(self.max_calls) is not int or self.max_calls < 1:
            raise ValidationError(f"max_calls must be at least 1, not {self.max_calls!r}")


class Restart(Struct):
    request: JobRequest


@overload
async def step(function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
@overload
async def step(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
async def step(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function once and record its result. A plain function runs in a thread."""
    flow = (not current_recorder.get() and current_inner.get()) or _flow("step")
    if not callable(function):
        raise ValidationError("seawall.step takes a function and then its arguments, not a call")
    name, call = name_of(function), partial(function, *args, **kwargs)
    what, given, hidden = f"step {name}", (function, args, kwargs), {"": function}
    if isinstance(flow, Inner):
        return await flow.perform(what, given, call, _is_async(function), hidden)
    make = partial(run_step, flow, name, call, _is_async(function))
    return await flow.perform(what, given, make, hidden)


async def run_step(
    flow: Flow, name: str, call: Callable[[], Any], is_async: bool, slot: Slot
) -> object:
    """Like a tool, it starts again when an agent inside it has had a decision."""
    key = slot.record.idempotency_key
    thread = None if is_async else (key, kind_of(flow.host.key, slot.ask))
    while True:
        token = current_key.set(key)
        with enter_step(slot.name, name, key, flow.host, Budget(_INNER_TURNS)) as inner:
            inner.inbox = flow
            try:
                result = await alone(key, partial(result_of, call, thread))
                if not (inner.pending and inner.inbox):
                    return result
            except Exception:
                if not (inner.pending and inner.inbox):
                    raise
            finally:
                current_key.reset(token)
                flow.calls += inner.usage != Usage()
                if inner.fatal:
                    flow.end(error=inner.fatal)
        await flow.wait(waits_for(inner.pending))


async def patched(name: str) -> bool:
    """Whether a workflow takes its new path: true, unless the job had already gone past here."""
    flow = _flow("patched")
    if not (isinstance(name, str) and 0 < len(name) <= 512 and name.isprintable()):
        raise ValidationError(f"a patch's name is 1 to 512 printable characters, not {name!r:.80}")
    await flow.check()
    return flow.history.is_patched(name, not flow.turns.unreached())


async def receive(timeout: float | None = None, *, topic: str = "") -> Any:
    """The next message that `queue.send` gave this job. Raises `TimeoutError` if none comes."""
    flow = _flow("receive")
    if timeout is not None:
        _check_seconds("timeout", timeout)
    if not isinstance(topic, str):
        raise ValidationError(f"a topic must be a string, not a {type(topic).__name__}")
    if not topic.isprintable():  # nobody could send to it
        raise ValidationError(f"a topic must be printable characters, not {topic!r:.80}")

    async def make(slot: Slot) -> list[object]:
        """It takes a message only in its turn, and from there nothing can cancel it."""
        until = flow.deadline(slot, timeout, topic)
        while True:
            await flow.wait([Wait("message", topic, until)])
            await flow.take_turn(slot)
            if flow.mailbox.has(topic):
                return [msgspec.json.decode(flow.mailbox.pop(topic))]
            if until is not None and flow.host.now() >= until:
                return []
            flow.turns.pass_turn(slot)  # another task has had the message

    received = await flow.perform("receive", topic, make)
    if received or timeout:
        flow.calls = 0
    if not received:
        raise TimeoutError("no message came in time")
    return received[0]


async def sleep(seconds: float) -> None:
    """Wait, with no worker, until that long after the workflow first got here."""
    flow = _flow("sleep")
    _check_seconds("the time to sleep", seconds)

    async def make(slot: Slot) -> None:
        await flow.wait([Wait("sleep", until=flow.deadline(slot, seconds))])
        await flow.take_turn(slot)

    await flow.perform("sleep", seconds, make)
    if seconds:
        flow.calls = 0


async def start_job(
    prompt: Prompt,
    *,
    model: str | None = None,
    agent: str | None = None,
    request_class: str | None = None,
    tags: Mapping[str, Any] | None = None,
    **params: Any,
) -> str:
    """Submit a child job, once, and give its id. It has this job's tenant, tags and class."""
    flow = _flow("start_job")
    if (job := flow.host.job).depth >= MAX_DEPTH:
        raise ValidationError(f"jobs may start each other at most {MAX_DEPTH} deep")
    request = replace(
        job.request,
        prompt=prompt,
        model=model,
        agent=agent,
        request_class=request_class or job.request.request_class,
        params=params,
        api="",
        tags={**job.request.tags, **(tags or {})},
    )

    async def make(slot: Slot) -> str:
        id = children_of(job.id) + slot.record.idempotency_key[:16]
        await flow.submit(new_job(id, request, time.time(), job))
        return id

    id: str = await flow.perform("start_job", (prompt, model, agent, params), make)
    return id


async def job_result(id: str) -> JobResult:
    """Wait, with no worker, for a child job. Raises `JobError` if it is dead or cancelled."""
    flow = _flow("job_result")
    if not (isinstance(id, str) and id[:-16] == children_of(flow.host.job.id)):
        raise ValidationError(f"{id!r:.80} is not an id that start_job gave this workflow")
    topic = f"job:{id}"

    async def make(slot: Slot) -> list[object]:
        flow.deadline(slot, None, topic)
        await flow.wait([Wait("job", topic, detail={"id": id})], lambda: id in flow.children)
        await flow.take_turn(slot)
        if id not in flow.children:
            child = msgspec.json.decode(flow.mailbox.latest(topic))
            if not child.get("result"):  # the message stays, and a later one may tell of a retry
                raise JobError(msgspec.convert(child, Job))
            flow.children[id] = child
            while flow.mailbox.has(topic):
                flow.mailbox.pop(topic)
        return [flow.children[id]]

    [flow.children[id]] = await flow.perform("job_result", id, make)
    return msgspec.convert(flow.children[id]["result"], JobResult)


async def restart(prompt: Prompt) -> NoReturn:
    """Begin the workflow again with this prompt and no steps. It keeps its id and its messages."""
    flow = _flow("restart")
    flow.finish(Restart(replace(flow.host.job.request, prompt=prompt)))
    await flow.unwind()


def _flow(name: str) -> Flow:
    if isinstance(flow := current_recorder.get(), Flow):
        return flow
    raise ValidationError(
        f"seawall.{name} works only in a workflow's own code, and not inside a step or a tool"
    )


def _check_seconds(name: str, seconds: float) -> None:
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 <= seconds < inf):
        raise ValidationError(f"{name} must be a number of seconds, not {seconds!r}")


def _is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
