"""Generated workflows on a real worker and store, in virtual time, through crashes and deploys.

python -m tests.durability.workflows.storm FIRST LAST    # seeds; each has a crash at every write
"""

import asyncio
import logging
import random
import sys
from collections import Counter, defaultdict
from contextlib import closing, suppress
from itertools import count, cycle

import anyio

import seawall
from seawall.durability.workers.testing import MemoryStore
from seawall.lab import Answer, Provider
from seawall.lab.harness.virtual import run_virtually
from tests.durability.workflows.programs import Declined, Program, edited, generate
from tests.durability.workflows.support import let_spinning_take_time, stall
from tests.support import running

EDITS = ("insert", "beside", "remove", "argument", "reverse", "wrap", "patch")


class Connection(MemoryStore):
    """One worker's way to the store. It is slow, and its process dies at a chosen write."""

    def __init__(self, world):
        vars(self).update(vars(world.store))
        self.world, self.is_dead, self.process = world, False, anyio.CancelScope()

    async def _commit(self, writes, claims):
        world = self.world
        is_news = any(write.steps or write.state != "running" for write in writes)
        if is_news and not self.is_dead:
            await anyio.sleep(world.rng.choice(world.latencies))
            self.maybe_die()
        if self.is_dead:
            raise seawall.StoreError("the process has died")
        outcome = await super()._commit(writes, claims)
        if is_news:
            self.maybe_die()
        return outcome

    async def jot(self, *step):
        if self.is_dead or self.world.rng.random() < 0.5:  # as with Redis, or a busy file
            return False
        is_stored = await super().jot(*step)
        with suppress(seawall.StoreError):
            self.maybe_die()
        return is_stored and not self.is_dead

    def maybe_die(self):
        self.world.points += 1
        if self.world.points in self.world.crashes:
            self.is_dead = True
            self.process.cancel()
            raise seawall.StoreError("the process has died")


class World:
    """What the workflow has done outside, and the rules that it must keep."""

    def __init__(self, seed, loop, crashes, edit):
        self.rng, self.loop, self.crashes = random.Random(seed), loop, crashes
        self.tree = generate(self.rng)
        # A third of the machines are busy. No stall is as long as the shortest timer.
        self.stalls = cycle([0] * (19 + seed % 11) + [0.009]) if seed % 3 == 1 else None
        self.latencies = self.rng.choice([(0,), (0.001,), (0, 0.001, 0.01, 0.03)])
        self.deploy = edit and edited(self.tree, random.Random(f"{seed} {crashes}"), edit)
        self.points, self.serials, self.faults = 0, count(), []
        self.keys = defaultdict(set)  # by effect
        self.starts = Counter()  # by key
        self.results = {}  # by key, of the effects that have ended
        self.runs = []  # for each run of the function, what each step gave it
        self.asked = {}  # by effect, what the run had been given when it asked for that
        self.acted_on = {}  # all that, of the effects that began
        self.retries = 0  # runs that ended with steps in flight

    async def act(self, label, kind, seconds, version, last):
        key = self.begin(label, 1)
        await anyio.sleep(seconds)
        if kind == "fails" or (kind == "flaky" and self.starts[key] == 1):
            self.retries += kind == "flaky"
            raise Declined(next(self.serials))
        self.results[key] = result = (label, next(self.serials))
        return result

    async def tick(self, label):
        key = self.begin(label, 2)
        self.results[key] = result = (label, next(self.serials))
        return result

    def begin(self, label, times):
        key, given = seawall.idempotency_key(), self.runs[-1]
        self.keys[label].add(key)
        self.starts[key] += 1
        self.require(len(self.keys[label]) <= times, f"{label} has had two keys")
        self.require(self.starts[key] <= 1 + self.retries, f"{label} was repeated for no reason")
        is_delivered = any(self.results.get(key, key) in run.values() for run in self.runs)
        self.require(not is_delivered, f"{label} ran again after the workflow had its result")
        self.require(self.has_had_all(given), f"{label} began before the replay had")
        self.acted_on |= self.asked[label]
        return key

    def has_had_all(self, given):
        """After a deploy, a model call in another's place counts as an edit, and has its answer."""
        answers = {value for value in given.values() if str(value).startswith("#")}
        moved = answers if self.tree is self.deploy else ()
        return all(given.get(k, k) == v or v in moved for k, v in self.acted_on.items())

    def got(self, program, label, value):
        if not self.connection.is_dead:
            program.given[label] = value
            is_same = self.acted_on.get(label, value) == value
            self.require(is_same or self.tree is self.deploy, f"{label} gave another value")

    def require(self, holds, fault):
        if not holds:
            self.faults.append(fault)

    async def function(self, job):
        program = Program(self, self.loop == "asyncio")
        self.runs.append(program.given)
        return await program.run(self.tree)

    async def live(self):
        if self.loop == "asyncio":
            let_spinning_take_time(asyncio.get_running_loop().clock)
        if self.stalls:
            stall(self.stalls.__next__)
        provider = Provider(default=lambda request: Answer(f"#{next(self.serials)}", delay=0.05))
        with closing(MemoryStore()) as self.store:
            queue = seawall.JobQueue(self.store)
            async with running({"a": provider}) as self.runtime, anyio.create_task_group() as tasks:
                await queue.submit("go", id="j", agent="flow")
                tasks.start_soon(self.work)
                tasks.start_soon(self.talk, queue)
                with anyio.move_on_after(900):
                    while (await queue.get("j")).state not in ("succeeded", "dead"):
                        await anyio.sleep(0.5)
                tasks.cancel_scope.cancel()
            job = await queue.get("j")
            unread = (await self.store.inboxes({"j": 0})).get("j", [])
            await queue.steps("j")  # which must be readable in any state
        if job.state == "succeeded":
            self.require(self.has_had_all(self.runs[-1]), "it ended on other values")
            heard = [value for value in self.runs[-1].values() if str(value).startswith("said")]
            messages = sorted([*heard, *(each.data.strip('"') for each in unread)])
            self.require(messages == self.sent, f"it was sent {self.sent}, and has {messages}")
        return job

    async def work(self):
        while True:
            self.connection = Connection(self)
            flows = {"flow": seawall.Workflow(self.function)}
            queue = seawall.JobQueue(self.connection)
            with self.connection.process:
                await seawall.Worker(self.runtime, queue, flows, lease=1, max_attempts=20).run()
            self.retries += 1
            self.tree = self.deploy or self.tree

    async def talk(self, queue):
        self.sent, rng = [], random.Random(self.tree.id)
        for number in range(4):
            await anyio.sleep(rng.choice((0, 0.015, 0.115, 0.3, 1)))
            try:
                await queue.send("j", f"said {number}")
            except seawall.ValidationError:  # it has succeeded
                return
            self.sent.append(f"said {number}")


def run(seed, loop, crashes=(), edit=None):
    """The world after one life of the job, and how that ended."""
    world = World(seed, loop, crashes, edit)
    job = run_virtually(world.live, loop, seed)
    ending = job.errors[-1].code if job.state == "dead" else job.state.value
    world.job = job
    assert not world.faults, f"run({seed}, {loop!r}, {crashes}, {edit!r}): {world.faults}"
    return world, ending


def storm(seed, loop):
    """With no crash, with one at every point, and then with a deploy and a second crash too."""
    world, ending = run(seed, loop)
    endings = {((), None): ending}
    for point in range(1, world.points + 1):
        for case in ((point,), None), ((point, point + 5), EDITS[(seed + point) % len(EDITS)]):
            endings[case] = run(seed, loop, *case)[1]
    return endings


def is_right(edit, ending):
    """Only code that has changed may stop a job, and a patch or a timeout is no such change."""
    may_stop = edit not in (None, "patch", "wrap")
    return ending == "succeeded" or (may_stop and ending in ("WORKFLOW_CHANGED", "VALIDATION"))


if __name__ == "__main__":
    logging.disable()
    tally = Counter()
    for seed in range(*map(int, sys.argv[1:3])):
        for loop in "asyncio", "trio":
            for (crashes, edit), ending in storm(seed, loop).items():
                tally[edit or "same code", ending] += 1
                if not is_right(edit, ending):
                    print(f"run({seed}, {loop!r}, {crashes}, {edit!r}): {ending}", flush=True)
    for (edit, ending), times in sorted(tally.items()):
        print(f"{edit:10} {ending:20} {times}")
