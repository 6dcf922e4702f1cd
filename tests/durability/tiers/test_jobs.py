"""Jobs with a deadline, in a queue that several workers share."""

import time
from datetime import timedelta
from math import inf
from typing import Literal

import anyio
import pytest

import seawall
from seawall import JobRequest, ValidationError, open_queue
from seawall.lab import Answer, Batches
from tests.cli.commands import seawall as command
from tests.durability.tiers.support import HOUR, MAKERS, ROW, at, paid, provider, tiers
from tests.durability.workers.support import reaches, until, working


def jobs(count, within=12 * HOUR, **fields):
    return {f"row {n}": JobRequest(f"row {n}", within=within, **fields) for n in range(count)}


def created(host):
    return sum(r.method == "POST" and r.path.endswith("/batches") for r in host.batch_requests)


async def is_clear(queue, host):
    counts = await queue.counts()
    return not (counts["waiting"] or counts["running"] or counts["queued"] or host.stored)


@MAKERS
async def test_jobs_wait_for_their_batch_with_no_worker_and_another_collects_it(store, dialect):
    host = provider(time=inf, validation=0)
    async with at(host, dialect) as runtime, open_queue(store) as queue:
        await queue.submit_many(jobs(30))
        async with working(runtime, queue, concurrency=1):
            await until(lambda: created(host))
            assert [wait.kind for wait in (await queue.get("row 0")).waiting_for] == ["batch"]
            assert (await queue.result(await queue.submit("now"))).text == "now"
            assert 30 in (await queue.store.lane_sizes()).values()
        host.batches = Batches(time=0, validation=0)
        async with working(runtime, queue), working(runtime, queue):
            results = [await queue.result(id) for id in jobs(30)]
            await until(lambda: is_clear(queue, host))
        assert (await queue.counts())["succeeded"] == 31 and not await queue.store.lane_sizes()
    assert [(each.text, each.tier) for each in results] == [(id, "batch") for id in jobs(30)]
    assert results[0].cost == pytest.approx(ROW / 2) and tiers(host) == {"batch": 30, "standard": 1}


async def test_the_batch_of_a_worker_that_died_is_taken_over(store):
    host = provider(time=0, validation=0)
    async with at(host) as runtime, open_queue(store) as queue, open_queue(store) as doomed:
        await queue.submit_many(jobs(5))

        async def silent(*arguments):
            raise seawall.StoreError("gone")

        def die(method, path, when):
            if (method, path, when) == ("POST", "/v1/batches", "after"):
                doomed.store._commit, host.on_batch_request = silent, None
                return seawall.lab.Hang()

        host.on_batch_request = die
        async with working(runtime, doomed, lease=1):
            await until(lambda: not host.on_batch_request)
        async with working(runtime, queue, lease=1):
            await until(lambda: is_clear(queue, host))
    assert paid(host) == dict.fromkeys(jobs(5), 1)


async def test_cancelling_all_its_jobs_cancels_a_batch(virtual_time):
    host = provider(time=inf)
    async with at(host) as runtime, open_queue(":memory:") as queue, working(runtime, queue):
        await queue.submit_many(jobs(3))
        await anyio.sleep(100)
        assert not await queue.cancel((await queue.get("row 0")).batch)
        for id in ("row 0", "row 2"):
            await queue.cancel(id)
        await anyio.sleep(600)
        assert host.stored
        await queue.cancel("row 1")
        await anyio.sleep(600)
        assert await is_clear(queue, host) and not host.paid


async def test_a_job_that_is_cancelled_and_retried_still_gets_its_batchs_answer(virtual_time):
    host = provider()
    async with at(host) as runtime, open_queue(":memory:") as queue, working(runtime, queue):
        await queue.submit_many(jobs(3))
        await anyio.sleep(100)
        for id in ("row 0", "row 1"):
            await queue.cancel(id)
        await queue.retry("row 0")
        await queue.prune(0)
        assert (await queue.result("row 0")).tier == "batch"
        await anyio.sleep(10)
        assert runtime.statistics()["m"].usage.cost == pytest.approx(3 * ROW / 2)
    assert paid(host) == dict.fromkeys(jobs(3), 1)


async def test_jobs_that_trickle_in_share_batches_and_each_meets_its_own_deadline(virtual_time):
    host, late = provider(time=inf), []

    def check(job):
        if job.result and time.time() > job.deadline:
            late.append(job.id)

    async with (
        at(host, "anthropic") as runtime,
        open_queue(":memory:") as queue,
        working(runtime, queue, on_move=check),
    ):
        for n in range(100):
            await queue.submit(f"row {n}", id=f"row {n}", within=HOUR * (1 + n % 2))
            await anyio.sleep(3)
        assert created(host) < 25
        for id in jobs(100):
            await queue.result(id)
    assert not late and paid(host) == dict.fromkeys(jobs(100), 1)


async def test_each_tenants_jobs_are_charged_to_it(virtual_time):
    host, tenants = provider(), []
    async with at(host) as runtime, open_queue(":memory:") as queue, working(runtime, queue):
        runtime.subscribe(lambda e: isinstance(e, seawall.Attempt) and tenants.append(e.tenant))
        ids = [await queue.submit("x", tenant=t, within=timedelta(hours=9)) for t in "abab"]
        for id in ids:
            await queue.result(id)
        await anyio.sleep(10)
    assert sorted(tenants) == [*"aabb"] and tiers(host) == {"batch": 4}


async def test_a_workflow_can_start_one(virtual_time):
    async def flow(job):
        child = await seawall.start_job("row 0", within=9 * HOUR)
        return (await seawall.job_result(child)).tier

    agents = {"flow": seawall.Workflow(flow)}
    async with (
        at(provider()) as runtime,
        open_queue(":memory:") as queue,
        working(runtime, queue, agents),
    ):
        assert (await queue.result(await queue.submit("go", agent="flow"))).text == "batch"


async def test_a_jobs_answer_is_held_to_its_output(virtual_time):
    host = provider()
    host.default = lambda request: Answer("good" if request.prompt.startswith("try") else "meh")
    output = Literal["good", "bad"]
    async with at(host) as runtime, open_queue(":memory:") as queue, working(runtime, queue):
        assert (await queue.result(await queue.submit("try", output=output))).output == "good"
        job = await reaches(queue, await queue.submit("no", output=output), "dead")
    assert job.errors[-1].code == "INVALID_ANSWER" and len(host.requests) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"within": 0},
        {"within": "12h"},
        {"within": True},
        {"within": inf},
        {"within": float("nan")},
        {"within": 60, "delay": 60},
        {"within": 60, "agent": "a"},
        {"within": 60, "stream": True},
    ],
)
async def test_a_deadline_that_means_nothing_is_refused(options):
    async with open_queue(":memory:") as queue:
        with pytest.raises(ValidationError, match="within"):
            await queue.submit("Hi", **options)


async def test_the_command_gives_a_job_its_deadline(tmp_path):
    async with open_queue(tmp_path / "seawall.db") as queue:
        assert command(tmp_path, "jobs", "submit", "Hi", "--id", "a", "--within", "1h30m")[0] == 0
        assert (await queue.get("a")).request.within == 1.5 * HOUR
