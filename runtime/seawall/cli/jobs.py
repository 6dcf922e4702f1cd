"""`seawall jobs`: look at and manage the queue."""

import json
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Any

import msgspec
from cyclopts import App, Parameter

from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.job import Job, JobState, Wait

from ..durability.workers.events.following import JobEvent
from ..durability.workers.queue import JobQueue, open_queue
from ..durability.workflows.steps import JobStep
from ..stores import open_store
from ..stores.jobs import is_damaged
from ..stores.places import DEFAULT_STORE
from .terminal import Flag, safe, safe_line, seconds_in

jobs = App(name="jobs", help="Look at and manage the job queue.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Options:
    store: Annotated[
        str, Parameter(help="A SQLite file, or a Postgres or Redis URL.", env_var="SEAWALL_STORE")
    ] = DEFAULT_STORE
    json: Annotated[Flag, Parameter(help="Print JSON.")] = False

    def open(self) -> AbstractAsyncContextManager[JobQueue]:
        if not open_store(self.store).exists():
            raise ValidationError(f"there is no store at {self.store}; give --store")
        return open_queue(self.store)

    def print(self, value: Any, *lines: str) -> None:
        print(_json(value) if self.json else "\n".join(lines))


_DEFAULTS = Options()


@jobs.default
@jobs.command(name="list")
async def list_(
    *, state: JobState | None = None, limit: int = 50, options: Options = _DEFAULTS
) -> None:
    """List the latest jobs, and count those in each state."""
    async with options.open() as queue:
        ids, counts = await queue.ids(state, limit=limit), await queue.counts()
        # Each is printed as it is read, since a job may be large.
        comma = ""
        print(end="[" if options.json else "")
        async for page in queue.store.pages(ids):
            for job in page:
                print(end=comma + _json(_fields(job)) if options.json else f"{_summary(job)}\n")
                comma = ", "
    print("]" if options.json else ", ".join(f"{count} {name}" for name, count in counts.items()))


@jobs.command
async def show(id: str, *, options: Options = _DEFAULTS) -> None:
    """Show one job, with its steps, its errors, and its result or what it waits for."""
    async with options.open() as queue:
        job = await queue.get(id)
        try:
            steps: list[JobStep] | None = await queue.steps(id)
        except ValidationError:
            steps = None
    usage = job.usage
    options.print(
        _fields(job) | {"steps": "damaged" if steps is None else steps},
        _summary(job),
        f"attempts: {job.attempts}, stored steps: {'damaged' if steps is None else len(steps)}",
        f"usage: {'about ' * usage.estimated}{usage.input_tokens} tokens in, "
        f"{usage.output_tokens} out",
        f"prompt: {safe(job.request.prompt)}",
        *map(_step, steps or ()),
        *map(_wait, job.waiting_for),
        *(f"error at {_when(e.at)}: {safe_line(e.code)}: {safe(e.message)}" for e in job.errors),
        *([f"result: {safe(job.result.text)}"] if job.result else []),
    )


@jobs.command
async def submit(
    prompt: str,
    *,
    id: str | None = None,
    model: str | None = None,
    agent: str | None = None,
    tenant: str | None = None,
    delay: float = 0.0,
    stream: Flag = False,
    within: str | None = None,
    options: Options = _DEFAULTS,
) -> None:
    """Store a job and print its id. With --stream, `watch` shows its text as it comes.

    With --within, such as 12h, a model call goes by the cheapest tier that will be in time.
    """
    when: dict[str, Any] = {"delay": delay, "within": seconds_in(within)}
    async with options.open() as queue:
        id = await queue.submit(
            prompt, id=id, model=model, agent=agent, tenant=tenant, stream=stream, **when
        )
    options.print({"id": id}, id)


@jobs.command
async def send(
    job: str,
    message: str,
    *,
    topic: str = "",
    id: str | None = None,
    parse: Flag = False,
    options: Options = _DEFAULTS,
) -> None:
    """Send a job a message: text, or with --parse a JSON value. Each --id is sent only once."""
    try:
        value = msgspec.json.decode(message) if parse else message
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"the message is not JSON: {error}") from None
    async with options.open() as queue:
        is_new = await queue.send(job, value, topic=topic, id=id)
    options.print({"sent": is_new}, "sent" if is_new else "it was sent before")


@jobs.command
async def approve(job: str, call: str, *, options: Options = _DEFAULTS) -> None:
    """Let a tool run. `show` and `watch` name the calls that wait."""
    async with options.open() as queue:
        _decided(await queue.approve(job, call), "approved", call, options)


@jobs.command
async def refuse(job: str, call: str, *, reason: str = "", options: Options = _DEFAULTS) -> None:
    """Keep a tool from running. The model is told the --reason."""
    async with options.open() as queue:
        _decided(await queue.refuse(job, call, reason), "refused", call, options)


@jobs.command
async def watch(id: str, *, after: int = 0, options: Options = _DEFAULTS) -> None:
    """Print a job's events until it finishes. The exit status is 1 unless it succeeds."""
    async with options.open() as queue:
        newline, state = "", None
        async for event in queue.follow(id, after=after):
            state = event.data.get("state", state)
            if options.json:
                print(_json(event), flush=True)
            elif event.type == "text":
                print(end=safe(event.data["text"]), flush=True)
                newline = "\n"
            elif event.type != "reasoning":
                print(newline + _event(event), flush=True)
                newline = ""
    if state != JobState.SUCCEEDED:
        raise ValidationError(f"the job {id!r} is {state}")


@jobs.command
async def retry(
    *ids: str, dead: Flag = False, from_step: int | None = None, options: Options = _DEFAULTS
) -> None:
    """Queue dead, cancelled or parked jobs again; with --dead, every dead one.

    With --from-step, one job forgets the step of that number in `show`, and the later ones.
    """
    if from_step is not None and (dead or len(ids) != 1):
        raise ValidationError("--from-step is for one job at a time")
    async with options.open() as queue:
        if dead:
            count = (await queue.counts())[JobState.DEAD]
            ids += tuple(await queue.ids("dead", limit=count))
        elif not ids:
            raise ValidationError("name the jobs to retry, or give --dead")
        await _each(queue, ids, partial(queue.retry, from_step=from_step), "retried", options)


@jobs.command
async def cancel(
    id: str,
    /,
    *ids: str,
    children: Flag = False,
    clean_up: bool = True,
    options: Options = _DEFAULTS,
) -> None:
    """Cancel jobs that have not finished; with --children, also the jobs that they started.

    A workflow first runs its clean-up steps, unless you give --no-clean-up.
    """
    async with options.open() as queue:
        move = partial(queue.cancel, children=children, clean_up=clean_up)
        await _each(queue, (id, *ids), move, "cancelled", options)


@jobs.command
async def prune(*, days: float = 7.0, dead: Flag = False, options: Options = _DEFAULTS) -> None:
    """Delete succeeded and cancelled jobs that are --days old; with --dead, dead ones too."""
    async with options.open() as queue:
        count = await queue.prune(days * 86400, dead=dead)
    options.print({"pruned": count}, f"pruned {count}")


async def _each(
    queue: JobQueue,
    ids: tuple[str, ...],
    move: Callable[[str], Awaitable[bool]],
    verb: str,
    options: Options,
) -> None:
    moved = dict.fromkeys([(await queue.get(id)).id for id in ids], False)  # a typo changes nothing
    for id in moved:
        moved[id] = await move(id)
    done = [id for id in moved if moved[id]]
    options.print({verb: done}, f"{verb} {len(done)}")
    for id in (id for id in moved if not moved[id]):
        job = await queue.get(id)
        why = job.errors[-1].message if is_damaged(job) else f"it is {job.state}"
        if job.submission:
            why = "it follows a provider's batch, which is cancelled once all its jobs are"
        raise ValidationError(f"the job {id!r} was not {verb}: {why}")


def _decided(is_first: bool, verb: str, call: str, options: Options) -> None:
    if not is_first:
        raise ValidationError(f"the call {call!r} was decided before, and that decision stands")
    options.print({verb: call}, verb)


def _event(event: JobEvent) -> str:
    data = {**event.data}
    waits = msgspec.convert(data.pop("waiting_for", []), list[Wait])
    details = (
        value if isinstance(value, str) else _json(value) for value in data.values() if value
    )
    return "\n".join([safe_line(" ".join([f"[{event.type}]", *details])), *map(_wait, waits)])


def _wait(wait: Wait) -> str:
    until = f"until {_when(wait.until)}" if wait.until else ""
    detail = _json(wait.detail) if wait.detail else ""  # never cut: it is what gets approved
    return f"waits for {safe_line(f'{wait.kind} {wait.topic} {until}')} {detail}".rstrip()


def _step(step: JobStep) -> str:
    match step.value:
        case _ if step.state != "finished":
            text = f"raised {_json(step.error)}" if step.error else f"is {step.state}"
        case {"message": {"tool_calls": [*calls]}} if step.what == "turn":
            text = "calls " + _json([c.get("function") for c in calls if isinstance(c, dict)])
        case {"message": {"content": str(text)}} | str(text):
            text = f"gave {text}"
        case _:
            text = f"gave {_json(step.value)}"
    text = f"{step.what}{f' [{step.key}]' * bool(step.key)} {text}"
    cut = safe_line(text[:300]) + "..." * (len(text) > 300)
    return f"{step.number:4}  {safe_line(step.name)}  {cut}"


def _json(value: Any) -> str:
    return json.dumps(msgspec.to_builtins(value))


def _fields(job: Job) -> dict[str, Any]:
    fields = msgspec.structs.asdict(job)
    del fields["token"]
    return fields | {"request": msgspec.structs.asdict(job.request)}


def _when(at: float) -> str:
    return f"{datetime.fromtimestamp(max(0, min(at, 2**35))):%Y-%m-%d %H:%M:%S}"


def _summary(job: Job) -> str:
    target = safe_line(job.request.agent or job.request.model or "-")
    note = job.result.text if job.result else job.errors[-1].message if job.errors else ""
    has_no_time = job.waiting_for and all(wait.until is None for wait in job.waiting_for)
    when = "until woken" if has_no_time else _when(job.at)
    head = f"{safe_line(job.id):32}  {job.state:9}  {when:19}  {target:12}"
    return f"{head}  {safe_line(note):.60}".rstrip()
