"""A job in a worker's hands: its lease, its journal, and what the store has yet to be told."""

import time
from collections.abc import Callable, Sequence

import anyio.lowlevel
from msgspec.structs import replace

from seawall_machines.failures.errors import AgentError
from seawall_machines.jobs import job as life
from seawall_machines.jobs.job import Job, JobState, Move, Wait

from ...stores.jobs import JobStore, Mail, Message, Write, body_of, write_of
from .events.feed import Feed

Route = tuple[str, ...]  # the model whose room a job takes, and then its fallbacks


class LeaseLostError(AgentError):
    """The job was cancelled, or has gone to another worker."""

    code = "LEASE_LOST"


class Held:
    def __init__(
        self,
        job: Job,
        route: Route,
        notify: Callable[["Held | None"], None],
        store: JobStore | None = None,
    ) -> None:
        self.job = job
        self.now = store.now if store else time.time
        self._store = store
        self.route = route
        self.scope = anyio.CancelScope()
        self.is_starting = True  # its first call is yet to show in the runtime's statistics
        self.is_retrying = False  # its latest send failed
        self.rejections = 0  # of its latest sends, in a row, by a rate limit
        self.is_lost = False
        self.must_yield = False  # stop after the next model turn, when nothing is in flight
        self.ending: Write | None = None
        self.steps: dict[str, bytes] = {}
        self.may_have_steps = job.request.agent is not None  # in the store, from earlier runs
        self.width = 1  # the most model calls that its workflow has had open at once
        self.seen = 0  # the number of the last message that was read from the store
        self.on_mail: Callable[[list[Message]], None] | None = None  # set while it wants more
        self.has_read = False  # its inbox, since it last asked
        self.must_read = False  # all its messages, before it may succeed
        self.waits: Sequence[Wait] = ()  # what it has stopped to wait for
        is_followed = job.request.stream or not (job.request.agent is None or job.submission)
        self.feed = Feed() if is_followed else None
        self._taken: list[int] = []
        self._notify = notify
        self._last = job  # before its ending
        self._saved = self._sending = job  # as the store has it, and as it is being told
        self._unsaved: dict[str, bytes] = {}
        self._written: anyio.Event | None = None

    @property
    def key(self) -> str:
        return self.job.key

    @property
    def is_saved(self) -> bool:
        return not (self._unsaved or self.ending) and self.job is self._saved

    def note(self, step: str, data: bytes) -> None:
        """Store a step with the next write. It does not count as progress."""
        self._unsaved[step] = data

    def take(self, message: Message) -> None:
        """Take it out of the inbox with the next write, which must have the step that holds it."""
        self._taken.append(message.number)

    def listen(self, on_mail: Callable[[list[Message]], None]) -> None:
        self.on_mail, self.has_read = on_mail, False
        self._notify(None)

    def suspend(self, waits: Sequence[Wait]) -> None:
        """End this run. It reads no more messages, so the store wakes the job for a later one."""
        self.waits, self.on_mail = waits, None
        self.scope.cancel()

    def finish(self, step: str, data: bytes, what: str) -> None:
        self._put(step, data, what)
        self.steps[step] = data

    def _put(self, step: str, data: bytes, what: str = "") -> None:
        self._unsaved[step] = data
        if self.feed:
            self.feed.add({"type": "step", "name": step, "what": what})
        if (job := life.progress(self.job)) != self.job:
            self.job = job
        self._notify(self)

    async def stored(self, step: str) -> None:
        await self._wait(lambda: step not in self._unsaved)

    async def begun(self, step: str) -> None:
        """As `stored`. If nothing else is waiting, it need only outlive this process."""
        is_alone = [*self._unsaved] == [step] and not (self._taken or self.is_lost or self.ending)
        job, store, data = self.job, self._store, self._unsaved.get(step, b"")
        if is_alone and store and await store.jot(job.id, job.token, step, data):
            if self._unsaved.get(step) is data:  # a write may have taken it meanwhile
                del self._unsaved[step]
        else:
            await self.stored(step)

    async def record(self, step: str, data: bytes) -> None:
        self._put(step, data)
        await self.stored(step)
        self.steps[step] = data
        if self.must_yield and step.startswith("turn:"):
            self.scope.cancel()
            await anyio.lowlevel.checkpoint()

    async def begin_alone(self) -> None:
        """Put on record that this job alone is to blame if the worker dies now."""
        self.job = replace(self.job, is_alone=True)
        await self._wait(lambda: self._saved.is_alone)

    async def saved(self) -> None:
        """Wait until the store has the job as it is now."""
        job = self.job
        await self._wait(lambda: self._saved is job)

    def end(self, move: Move) -> None:
        self._last, self.job, self.ending = self.job, move.job, write_of(move)
        if self.ending.steps is not None:
            self.ending.steps = self._unsaved.copy()
        self.ending.events = self.feed.batch() if self.feed else None
        must_read = self.must_read and move.job.state is JobState.SUCCEEDED
        if self.seen or must_read:
            sends = self.ending.mail.sends if self.ending.mail else []
            self.ending.mail = Mail(self.seen, self._taken.copy(), sends, must_read)
        self._notify(self)

    def run_again(self) -> None:
        """A message came as it ended, or else it has lost its lease, and this is refused too."""
        self.job = self._last
        self.end(life.release(self.job))

    def next_write(self, lease: float) -> Write:
        if self.ending:
            return self.ending
        job = self._sending = self.job
        body = "" if job is self._saved else body_of(job)
        steps, mail = self._unsaved.copy(), Mail(taken=self._taken.copy()) if self._taken else None
        events = self.feed.batch() if self.feed else None
        return Write(job.id, job.token, job.token, job.state, lease, "", body, steps, mail, events)

    def wrote(self, write: Write) -> None:
        for step, data in (write.steps or {}).items():
            if self._unsaved.get(step) is data:  # or else a newer one has taken its place
                del self._unsaved[step]
        if write.mail:
            del self._taken[: len(write.mail.taken)]
        if self.feed and write.events:
            self.feed.wrote(write.events)
        self._saved = self._sending
        if self._written:
            self._written.set()

    def lose(self) -> None:
        self.is_lost = True
        self.scope.cancel()
        if self._written:
            self._written.set()

    async def _wait(self, is_done: Callable[[], bool]) -> None:
        self._notify(self)
        while not is_done():
            if self.is_lost or self.ending:
                raise LeaseLostError(f"this worker no longer holds the job {self.job.id!r}")
            if self._written is None or self._written.is_set():
                self._written = anyio.Event()
            await self._written.wait()
