"""What only Postgres does with jobs: many commits at once, notifications, and a pooler."""

import random
from contextlib import AsyncExitStack

import anyio
import psycopg
import pytest

import seawall
from seawall import ValidationError, open_queue
from seawall.durability.workers import worker
from seawall.lab import Provider
from seawall.stores.jobs import write_of
from seawall_machines.jobs import job as life
from tests.durability.workers.support import echo, reaches, requests, until, working
from tests.durability.workers.test_messages import claim as claim_flow, inbox, suspension
from tests.durability.workers.test_stores import RESULT, claim, refused, renewal
from tests.stores.support import sql
from tests.support import running

LISTENERS = """
    SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle'
    AND application_name = 'seawall listener'
"""


@pytest.fixture(params=["postgres", "pgbouncer"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


async def together(url, count, function):
    """Each has its own connection. Gives their results."""
    results = []

    async def run(queue):
        results.append(await function(queue))

    async with AsyncExitStack() as stack:
        queues = [await stack.enter_async_context(open_queue(url)) for _ in range(count)]
        async with anyio.create_task_group() as tasks:
            for queue in queues:
                tasks.start_soon(run, queue)
    return results


async def listen(job):
    return await seawall.receive()


async def test_of_many_who_submit_and_claim_at_once_one_gets_each_job(url):
    async def submit(queue):
        jobs = [*requests(200).items()]
        return await queue.submit_many(dict(random.sample(jobs, len(jobs))))

    async def drain(queue):
        ids = []
        while jobs := await claim(queue, 7):
            assert not await refused(queue, *(write_of(life.succeed(j, RESULT)) for j in jobs))
            ids += [job.id for job in jobs]
        return ids

    assert sum(await together(url, 3, submit)) == 200
    claimed = [id for ids in await together(url, 5, drain) for id in ids]
    assert sorted(claimed) == sorted(requests(200))


async def test_a_claim_passes_over_a_row_that_another_has_locked(postgres_url):
    async with open_queue(postgres_url) as queue:
        await queue.submit_many(requests(3))
        with psycopg.connect(postgres_url) as other:
            other.execute("SELECT FROM seawall.jobs WHERE id = '0' FOR UPDATE")
            other.execute("SELECT FROM seawall.clock FOR UPDATE")
            assert [job.id for job in await claim(queue)] == ["1", "2"]
        assert [job.id for job in await claim(queue)] == ["0"]


async def test_a_send_that_races_a_jobs_beginning_to_wait_still_wakes_it(url):
    async with open_queue(url) as queue, open_queue(url) as sender:
        await queue.submit("Hi", id="j", agent="flow")
        seen = 0
        for number in range(40):
            [job] = await claim_flow(queue)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(refused, queue, suspension(job, seen))
                tasks.start_soon(sender.send, "j", number)
            [message] = await inbox(queue, seen)
            assert (message.data, (await queue.get("j")).state) == (str(number), "queued")
            seen = message.number


async def test_one_who_reads_on_from_the_last_number_misses_no_message(url):
    async def send(sender):
        for _ in range(25):
            await sender.send("j", "Hi")

    async with open_queue(url) as queue, anyio.create_task_group() as tasks:
        await queue.submit("Hi", id="j", agent="flow")
        tasks.start_soon(together, url, 4, send)
        numbers = [0]
        with anyio.fail_after(30):
            while len(numbers) <= 100:
                numbers += [each.number for each in await inbox(queue, numbers[-1])]
        assert numbers == sorted({*numbers})


async def test_parents_and_children_in_several_workers_all_finish(url):
    async def parent(job):
        children = [await seawall.start_job(str(n)) for n in range(5)]
        return "".join([(await seawall.job_result(child)).text for child in children])

    async with running({"a": Provider(default=echo)}) as runtime, AsyncExitStack() as stack:
        for _ in range(3):
            queue = await stack.enter_async_context(open_queue(url))
            flows = {"parent": seawall.Workflow(parent)}
            await stack.enter_async_context(working(runtime, queue, flows, concurrency=8))
        await queue.submit_many(jobs := requests(20, agent="parent"))
        assert {(await queue.result(id)).text for id in jobs} == {"01234"}


async def test_long_names_and_nul_are_kept_or_else_refused_at_once(postgres_url):
    def wide(length):  # four bytes each, which do not compress
        return "".join(chr(random.randrange(0x20000, 0x2A000)) for _ in range(length))

    id, steps = wide(512), {"nul \0 \\ ' \"": b"1", "nul \0": b"2", wide(3000): b"3"}
    async with open_queue(postgres_url) as queue:
        await queue.submit("Hi", id=id, agent="flow")
        assert await queue.send(id, "\0", id=id, topic=id) and not await queue.send(id, 1, id=id)
        [job] = await claim_flow(queue)
        assert not await refused(queue, renewal(job, **steps))
        assert await queue.store.steps(id) == steps
        with pytest.raises(ValidationError, match="2400 bytes"):
            await queue.submit("Hi", model=wide(1000))


async def test_only_the_holder_can_jot_a_step_and_never_over_another(url):
    async with open_queue(url) as queue:
        await queue.submit("Hi", id="j", agent="flow")
        [job] = await claim_flow(queue)
        assert not await queue.store.jot("j", "stale", "one", b"0")
        assert await queue.store.jot("j", job.token, "one", b"1")
        assert not await queue.store.jot("j", job.token, "one", b"2")
        assert await queue.store.steps("j") == {"one": b"1"}


async def test_a_worker_that_never_polls_hears_of_jobs_and_messages(postgres_url, monkeypatch):
    monkeypatch.setattr(worker, "_POLL", 3600)
    monkeypatch.setattr(worker, "_IDLE_POLL", 3600)
    async with (
        running({"a": Provider(default=echo)}) as runtime,
        open_queue(postgres_url) as queue,
        open_queue(postgres_url) as other,
        working(runtime, queue, {"flow": seawall.Workflow(listen)}),
    ):
        [(first,)] = await until(lambda: sql(postgres_url, LISTENERS))
        sql(postgres_url, f"SELECT pg_terminate_backend({first})")
        await until(lambda: sql(postgres_url, f"{LISTENERS} AND pid != {first}"))
        with psycopg.connect(postgres_url, autocommit=True) as host:
            for connection in None, host:
                id = await other.submit("Hi", agent="flow", connection=connection)
                await reaches(other, id, "waiting")
                await other.send(id, "go on", connection=connection)
                assert (await reaches(other, id, "succeeded")).result.text == "go on"


async def test_it_leaves_nothing_in_a_poolers_sessions(pgbouncer_url):
    async with (
        running({"a": Provider(default=echo)}) as runtime,
        open_queue(pgbouncer_url) as queue,
        working(runtime, queue, {"flow": seawall.Workflow(listen)}),
    ):
        await reaches(queue, id := await queue.submit("Hi", agent="flow"), "waiting")
        await queue.send(id, "go on")
        assert (await queue.result(id)).text == "go on"
    left = """
        SELECT pg_listening_channels() UNION ALL SELECT name FROM pg_prepared_statements UNION ALL
        SELECT name FROM pg_settings WHERE source = 'session'
        AND name NOT IN ('application_name', 'client_encoding')
    """
    assert [sql(pgbouncer_url, left) for _ in range(6)] == [[]] * 6


async def test_it_reads_no_more_for_a_long_queue_or_a_long_past(postgres_url):
    """Its statements were planned, for good, when the tables were known to be empty."""
    read = """
        SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
        WHERE relnamespace = CAST('seawall' AS regnamespace)
    """

    async def cycle(count):
        jobs = await claim_flow(queue, count)
        await refused(queue, *(renewal(job, one=b"1") for job in jobs))
        await refused(queue, *map(suspension, jobs))
        await queue.send(jobs[0].id, "Hi")
        await queue.cancel(jobs[0].id, clean_up=False)
        await queue.prune(0)
        await queue.store.find("running", 10, age=0)

    def rows_read(db):
        with db.atomic():  # the counts are reset only between transactions, and once a second
            return db.execute(read)[0][0]

    async with open_queue(postgres_url) as queue:
        sql(postgres_url, "VACUUM ANALYZE")
        await queue.submit_many(requests(2, "first", agent="flow"))
        await cycle(2)
        await queue.submit_many(requests(3000, agent="flow"))
        await cycle(1500)
        await cycle(5)
        counts = []
        for _ in range(5):
            before = await queue.store._run(rows_read)
            await cycle(5)
            counts.append(await queue.store._run(rows_read) - before)
        assert 0 < max(counts) < 500
