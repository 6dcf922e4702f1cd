"""The one worker loop. Each turn is one exchange with the store, which carries every result, step
and renewal that has come up since the last turn, and claims as many jobs as there is room for.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from math import inf

import anyio
from anyio.abc import TaskGroup

from seawall_machines.failures.errors import AgentError, StoreError, ValidationError
from seawall_machines.jobs import job as life
from seawall_machines.jobs.job import Job, JobState, Move

from ...core.calls.runtime import Runtime
from ...core.calls.scope import current_scope
from ...groups import ungrouped
from ...hosts.server import LOOPBACK, serve_http
from ...loop import Wakeup, running_loop
from ...stores.jobs import Claim, first_group, write_of
from .claims import Claimer
from .failures import describe, trace
from .held import Held, Route
from .meter import Meter
from .operations.schedules import Schedule, keep_schedule
from .operations.status import Status, StatusApp
from .probe import Prober
from .queue import JobQueue, check_id
from .room import is_down, tiers_of
from .runner import AgentSource, Runner

logger = logging.getLogger("seawall.workers")

GRACE = 25.0  # to finish in, within the 30 s that Kubernetes allows after SIGTERM
_POLL, _IDLE_POLL = 0.05, 2.0
_RECONNECT = 0.25
_LAST_WRITE = 5.0  # how long a worker that is leaving waits for the store


class Worker:
    """A loop that claims a queue's jobs and runs them through a runtime.

    `on_move` sees each job whose run has been stored. An error's message may quote a prompt, so it
    is logged only with `log_messages`. With a `status_port`, it serves /healthz, /readyz and
    /metrics while it runs.
    """

    def __init__(
        self,
        runtime: Runtime,
        queue: JobQueue,
        agents: Mapping[str, AgentSource | Schedule] | None = None,
        *,
        concurrency: int = 256,
        lease: float = 30.0,
        max_attempts: int = 3,
        on_move: Callable[[Job], None] | None = None,
        log_messages: bool = False,
        status_port: int | None = None,
        status_host: str = LOOPBACK,
    ) -> None:
        limits = {"concurrency": concurrency, "lease": lease, "max_attempts": max_attempts}
        for name in (name for name, value in limits.items() if not 0 < value < inf):
            raise ValidationError(f"{name} must be more than 0, not {limits[name]!r}")
        self._runtime = runtime
        self._queue, self._store = queue, queue.store
        sources, self._schedules = _split(agents or {})
        self._runner = Runner(runtime, sources, queue, self._report)
        self.calls, self.tiers = self._runner.calls, self._runner.tiers
        for name, schedule in self._schedules.items():
            check_id(name, "a schedule's name")
            check_id(f"{name}@0000-00-00T00:00:00Z", "a schedule's name with a time")
            self._runner.route_of(schedule.request.agent, schedule.request.model)
        self.status_port = status_port  # once it runs, the one that it was given in place of 0
        self._status_host = status_host
        self._concurrency = concurrency
        self._runs = Counter[JobState]()
        self._has_reached_store = False
        self._prober = Prober(runtime)
        self._claimer = Claimer(runtime, self._runner, self._prober, concurrency, lease)
        self._lease = lease
        self._max_attempts = max_attempts
        self._on_move = on_move
        self._log_messages = log_messages

        self._held: dict[str, Held] = {}
        self._unsaved: dict[Held, None] = {}
        self._suspect: Held | None = None  # the job that must run alone
        self._ready: list[str] = []  # the lanes that have jobs due
        self._is_packing = False
        self.is_sole = False  # nobody else writes to its store, so it need not look so often
        self._busy_at = -inf
        self._wake: Wakeup | None = None
        self._leave_at = inf
        self._turned_at = self._renew_at = self._reap_at = self._read_at = self._fed_at = -inf
        self.store_error: StoreError | None = None  # for as long as the store is failing
        # Ctrl-C is raised in whichever job is running, unless the host handles the signal.
        self.interrupts: tuple[type[BaseException], ...] = (KeyboardInterrupt,)

    async def run(self) -> None:
        """Work until `stop`. If cancelled instead, it hands its jobs back at once."""
        async with AsyncExitStack() as stack:
            if self.status_port is not None:
                app = StatusApp(self._runtime, self._store, self._status)
                serving = serve_http(app, self._status_host, self.status_port, max_body=1 << 16)
                self.status_port = await stack.enter_async_context(serving)
                logger.info("serving status on %s, port %d", self._status_host, self.status_port)
            await self._runner.connect(stack)
            stack.callback(self._runtime.subscribe(self._prober.hear))
            try:
                async with ungrouped(anyio.create_task_group()) as tasks:
                    for name, schedule in self._schedules.items():
                        tasks.start_soon(keep_schedule, self._store, name, schedule)
                    try:
                        await self._serve(tasks)
                    finally:
                        tasks.cancel_scope.cancel()
            finally:
                with anyio.move_on_after(_LAST_WRITE, shield=True), suppress(StoreError):
                    while self._unsaved:
                        await self._exchange([])

    def stop(self, grace: float = GRACE) -> None:
        """Claim no more, and hand back the jobs that are unfinished after `grace` seconds."""
        self._leave_at = min(self._leave_at, anyio.current_time() + grace)
        self.wake()

    def wake(self) -> None:
        """Look at the store now, and not at the next poll."""
        self._notify(None)

    def hand_back(self, model: str) -> None:
        """Interrupt the jobs of one model, and queue them again."""
        for held in self._held.values():
            if held.route[:1] == (model,):
                held.scope.cancel()

    def route_of(self, job: Job) -> Route:
        """The job's model and its fallbacks. Raises for a job that this worker cannot run."""
        return self._runner.route_of(job.request.agent, job.request.model)

    def _status(self) -> Status:
        has_store = self._has_reached_store and not self.store_error
        is_stopping = self._leave_at < inf
        return Status(len(self._held), self._concurrency, self._runs, has_store, is_stopping)

    # The loop.

    async def _serve(self, tasks: TaskGroup) -> None:
        tasks.start_soon(self._poll)
        tasks.start_soon(self._store.watch, self._hear_of_work)
        new_wakeup = running_loop().new_wakeup
        while (self._held or self._leave_at == inf) and anyio.current_time() < self._leave_at:
            self._wake = wake = new_wakeup()
            was_ready = set(self._ready)
            self._gather_events()
            try:
                await self._keep_leases()
                await self._read_mail()
                lane = await self.tiers.lane_to_pack(self._ready)
                claimed = await self._exchange(self._claims())
            except StoreError as error:
                if not self.store_error:
                    logger.warning("%s; the jobs in hand go on", error)
                self.store_error, self._turned_at = error, -inf
                await anyio.sleep(_RECONNECT)
                continue
            for held in claimed:
                tasks.start_soon(self._work, held)
            if self._leave_at == inf:
                for doubt in self._prober.due(self._held):
                    tasks.start_soon(self._probe, *doubt)
                if lane and not self._is_packing:
                    self._is_packing = True
                    tasks.start_soon(self._pack, lane)
            if not (claimed or self._unsaved or set(self._ready) - was_ready):
                await wake.wait()

    async def _poll(self) -> None:
        """One timer, as a busy worker would otherwise set and cancel one for every exchange."""
        self._busy_at = anyio.current_time()
        while True:
            idle = anyio.current_time() - self._busy_at if self.is_sole else 0.0
            await anyio.sleep(min(max(_POLL, idle / 10), _IDLE_POLL))
            self.wake()

    def _hear_of_work(self) -> None:
        self._read_at = -inf  # it may be a message for a job in hand
        self.wake()

    async def _pack(self, lane: str) -> None:
        """One batch at a time is gathered and sent, which keeps memory level."""
        try:
            if job := await self.tiers.pack(lane, self._lease):
                await self._work(self._hold(job))
        finally:
            self._is_packing = False

    async def _keep_leases(self) -> None:
        """Renew this worker's leases, and take back the jobs of workers that have died."""
        now = anyio.current_time()
        period = min(self._lease / 4, 2.0)  # a renewal is also how a worker hears of a cancel
        if now - self._turned_at > max(2 * period, 0.5):
            # The store was away or the machine slept, so give live workers time to renew.
            self._reap_at = now + min(self._lease, 5.0)
        self._turned_at = now
        if now >= self._renew_at:
            self._renew_at = now + period
            self._unsaved.update(dict.fromkeys(self._held.values()))
        if now >= self._reap_at:
            self._reap_at = now + period
            lapsed = await self._store.find(JobState.RUNNING, 256, age=0)
            lapsed = [job for job in lapsed if job.id not in self._held]
            moves = (life.lapse(job, self._max_attempts, time.time()) for job in lapsed)
            if taken := await self._store.write(map(write_of, moves)):
                logger.warning("took back %d jobs from a worker that stopped answering", taken)
            if lapsed:  # there may be another page of them
                self._reap_at = now

    def _gather_events(self) -> None:
        """Streamed text is written at most twice a poll, however fast it comes."""
        if (now := anyio.current_time()) >= self._fed_at:
            self._fed_at = now + _POLL / 2
            fed = (held for held in self._held.values() if held.feed and held.feed.unsaved)
            self._unsaved.update(dict.fromkeys(fed))

    async def _read_mail(self) -> None:
        """One read serves all the jobs that listen: a new one at once, the rest at each poll."""
        if is_due := (now := anyio.current_time()) >= self._read_at:
            self._read_at = now + _POLL / 2
        readers = [
            held
            for held in self._held.values()
            if held.on_mail and not held.ending and (is_due or not held.has_read)
        ]
        if readers:
            inboxes = await self._store.inboxes({held.job.id: held.seen for held in readers})
            for held in readers:
                held.has_read = True
                if held.on_mail:
                    held.on_mail(inboxes.get(held.job.id, []))

    async def _exchange(self, claims: list[Claim]) -> list[Held]:
        writes = first_group(held.next_write(self._lease) for held in self._unsaved)
        senders = list(self._unsaved)[: len(writes)]
        outcome = await self._store.exchange(writes, claims)
        if self.store_error:
            logger.warning("the store is back")
        self.store_error, self._ready, self._has_reached_store = None, outcome.ready, True
        for job in outcome.set_aside:
            self._report(job)
        refused = set(outcome.refused)
        for held, write in zip(senders, writes, strict=True):
            if write.id in refused and write.mail and write.mail.must_be_read:
                held.run_again()
            elif write.id in refused:
                logger.info("the job %r was cancelled or has gone to another worker", write.id)
                self._drop(held)
            elif write is held.ending:
                self._drop(held)
                self._report(held.job)
            else:
                held.wrote(write)
                if held.is_saved:
                    del self._unsaved[held]
        claimed = [self._hold(job) for job in outcome.claimed]
        for held in claimed:
            held.may_have_steps &= held.job.id not in outcome.stepless
        return claimed

    def _notify(self, held: Held | None) -> None:
        if held and not held.is_lost:
            self._unsaved[held] = None
        if self._wake is not None:
            self._wake.set()

    def _hold(self, job: Job) -> Held:
        if stale := self._held.get(job.id):
            self._drop(stale)
        route = () if job.submission else self._claimer.routes[job.request.agent, job.request.model]
        held = self._held[job.id] = Held(job, route, self._notify, self._store)
        if not job.submission:
            self._busy_at = anyio.current_time()
            self._suspect = held if job.is_suspect else self._suspect
        return held

    def _drop(self, held: Held) -> None:
        held.lose()
        del self._held[held.job.id]
        self._unsaved.pop(held, None)
        # A dead job may have opened a circuit. A canary is worth its cost only if others wait.
        if held.job.state not in life.PENDING and not self._ready:
            self._prober.forget(held.job.id)

    def _report(self, job: Job) -> None:
        if job.submission:
            return
        self._runs[job.state] += 1
        if job.state in life.FINISHED:
            self._queue._has_ended(job.id)
        if job.state is JobState.DEAD:
            last = job.errors[-1]
            message = f": {last.message!r}" if self._log_messages else ""
            logger.info("the job %r is dead: %s (%s)%s", job.id, last.code, last.subtype, message)
        try:
            if self._on_move:
                self._on_move(job)
        except self.interrupts:
            raise
        except BaseException as error:
            self._log_raised(f"on_move, given the job {job.id!r},", error)

    def _log_raised(self, who: str, error: BaseException) -> None:
        if self._log_messages:
            logger.error("%s raised", who, exc_info=error)
        else:
            logger.error("%s raised\n%s", who, trace(error))

    def _claims(self) -> list[Claim]:
        if self._is_closed() or not self._ready:
            return []
        return self._claimer.claims(self._ready, self._held.values())

    def _is_closed(self) -> bool:
        """Whether it takes no jobs now, as it is leaving or has one to run alone."""
        suspect = self._suspect
        is_alone = bool(suspect and not suspect.is_lost and suspect.job.is_suspect)
        if not is_alone and self._leave_at == inf:
            return False
        # Jobs that are waiting out an outage would keep it closed for as long as that lasts.
        statistics = self._runtime.statistics()
        for held in self._held.values():
            if is_down(tiers := tiers_of(held.route, statistics)):
                is_idle = not any(each.in_flight for tier in tiers for each in tier)
                if is_alone or (is_idle and held.job.request.agent is None):
                    held.scope.cancel()
        return True

    # One job.

    async def _work(self, held: Held) -> None:
        if held.job.submission:
            return await self._follow(held)
        config = self._runtime.config
        meter = Meter(held, self._prober, lambda: self._send_limit(held))
        current_scope.set(meter)  # this task has a context of its own
        move: Move | None = None
        failure: AgentError | None = None
        try:
            with held.scope:
                move = await self._run_job(held)
            failure = meter.final_error
        except AgentError as error:
            # A reload may have taken away its model or class. If not, the next run will tell.
            if not (isinstance(error, ValidationError) and self._runtime.config is not config):
                failure = error
        except BaseException as error:  # the host's own code, and no endpoint's failure
            if _is_cancellation(error):
                raise
            failure = AgentError(describe(error))
            if isinstance(error, self.interrupts):
                raise
            self._log_raised(f"the job {held.job.id!r}", error)
        finally:
            held.is_starting = False
            if held.waits:  # whatever the host's code made of being cancelled
                move = life.suspend(held.job, held.waits, held.now())
            if move is None:
                meter.write_off()
            held.end(move or self._cut_short(held, failure))

    async def _follow(self, held: Held) -> None:
        move = None
        try:
            with held.scope:
                move = await self.tiers.follow(held)
        finally:
            held.end(move or life.defer(held.job))

    async def _run_job(self, held: Held) -> Move:
        if held.job.stalled_at:
            held.is_starting = False
            if not await self._prober.clears(held.job):
                return life.park(held.job)
        if held.job.is_suspect:
            await self._wait_until_alone(held)
            await held.begin_alone()
        if held.may_have_steps:
            try:
                held.steps = await self._store.steps(held.job.id)
            except StoreError as error:
                logger.warning("the job %r must wait for its steps: %s", held.job.id, error)
                return life.park(held.job)
        return await self._runner.run(held)

    async def _wait_until_alone(self, suspect: Held) -> None:
        """An agent may run for weeks, so after one lease the others go back to the queue."""
        deadline = anyio.current_time() + self._lease
        while len(self._held) > 1:
            for held in self._held.values():
                held.must_yield = held is not suspect and anyio.current_time() > deadline
            await anyio.sleep(_POLL)

    def _cut_short(self, held: Held, error: AgentError | None) -> Move:
        job, limit, now = held.job, self._send_limit(held), time.time()
        if error is None:
            return life.release(job, limit, now)
        return life.fail(
            job, error, self._prober.answered, limit, self._max_attempts, now, held.route
        )

    def _send_limit(self, held: Held) -> int:
        retries = self._runtime.config.fallback.num_retries
        return life.send_limit(self._max_attempts, retries, len(held.route)) * held.width

    async def _probe(self, model: str, since: float, api: str) -> None:
        try:
            await self._prober.probe(model, since, api)
        except BaseException as error:
            if isinstance(error, self.interrupts) or _is_cancellation(error):
                raise
            self._log_raised("a hook", error)


def _split(
    agents: Mapping[str, AgentSource | Schedule],
) -> tuple[dict[str, AgentSource], dict[str, Schedule]]:
    if not isinstance(agents, Mapping):
        raise ValidationError(f"agents must be a dict by name, not a {type(agents).__name__}")
    return (
        {name: each for name, each in agents.items() if not isinstance(each, Schedule)},
        {name: each for name, each in agents.items() if isinstance(each, Schedule)},
    )


def _is_cancellation(error: BaseException) -> bool:
    """On asyncio, code that awaits a cancelled future raises the same error as a cancelled task."""
    if isinstance(error, asyncio.CancelledError) and type(error) is anyio.get_cancelled_exc_class():
        task = asyncio.current_task()
        return bool(task and task.cancelling()) or anyio.current_effective_deadline() == -inf
    return isinstance(error, anyio.get_cancelled_exc_class())
