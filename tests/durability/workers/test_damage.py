"""One damaged job stops no other, and is kept as it was found."""

import json
import sqlite3
from contextlib import closing

import anyio
import psycopg
import pytest

import seawall
from seawall import JobError, ValidationError, create_agent, open_queue
from seawall.cli.jobs import jobs as jobs_command
from seawall.durability.workers import JobRequest
from seawall.lab import Provider
from seawall.stores.jobs import Claim, lane_of
from tests.durability.workers.support import echo, reaches, working
from tests.durability.workflows.support import bench
from tests.support import running

KEY = "seawall:jobs:job:bad"


@pytest.fixture
def raw(store, request):
    """Run whichever suits the store, and give its answer."""

    def run(sql, *commands):
        if store.startswith("redis"):
            replies = [request.getfixturevalue("redis_server").send(each) for each in commands]
            assert not any(reply.startswith(b"-") for reply in replies)
            return replies
        if store.startswith("postgres"):
            try:
                with psycopg.connect(store, options="-c search_path=seawall") as db:
                    cursor = db.execute(sql)
                    return cursor.description and cursor.fetchall()
            except (psycopg.DataError, psycopg.IntegrityError):
                pytest.skip("Postgres cannot hold this")
        with closing(sqlite3.connect(store)) as db, db:
            db.text_factory = bytes
            return db.execute(sql).fetchall()

    return run


def change(column, sql, redis):
    command = f"HDEL {KEY} {column}" if redis is None else f"HSET {KEY} {column} {redis}"
    return f"UPDATE jobs SET {column} = {sql} WHERE id = 'bad'", command


def same(text):
    return change("body", f"'{text}'", f"'{text}'")


BODY = ("SELECT body FROM jobs WHERE id = 'bad'", f"HGET {KEY} body")
CUT = same('{"request":{"prompt":"H')


async def fill(queue, **options):
    await queue.submit("first", id="first")
    await queue.submit("Hi", id="bad", **options)
    await queue.submit_many({"last": JobRequest("last")})


async def finish_the_rest(queue, state, **options):
    async with (
        running({"a": Provider(default=echo)}) as runtime,
        working(runtime, queue, {"helper": create_agent(runtime)}, **options),
    ):
        for id in "first", "last":
            assert (await reaches(queue, id, "succeeded")).result.text == id
        return state and await reaches(queue, "bad", state)


@pytest.mark.parametrize(
    "damage",
    [
        CUT,
        same('{"request":{"prompt":5}}'),
        same("[" * 5000),
        change("body", "NULL", None),
        change("body", "x'7b00ff22'", r'"{\x00\xff\""'),
    ],
    ids=["cut", "wrong type", "nested", "missing", "not text"],
)
async def test_a_damaged_body_is_set_aside_as_it_is(store, raw, damage):
    async with open_queue(store) as queue:
        await fill(queue)
        raw(*damage)
        before, moved = raw(*BODY), []
        assert len(await queue.jobs("queued")) == 3
        await finish_the_rest(queue, "dead", on_move=moved.append)
        assert {job.id: job.state for job in moved}["bad"] == "dead"
        with pytest.raises(JobError, match="'bad' is dead: its body in the store is damaged"):
            await queue.result("bad")
        assert not await queue.retry("bad")
        assert raw(*BODY) == before
        assert {state: n for state, n in (await queue.counts()).items() if n} == {
            "succeeded": 2,
            "dead": 1,
        }
        assert (await queue.prune(0), await queue.prune(0, dead=True)) == (2, 1)


async def test_one_whose_lease_has_lapsed_is_set_aside_and_runs_once_mended(store, raw):
    async with open_queue(store) as queue:
        await fill(queue, agent="helper")
        await queue.store.exchange([], [Claim([lane_of(await queue.get("bad"))], 1, "t", -1)])
        raw(*CUT)
        await finish_the_rest(queue, "dead", lease=0.3)
        raw(*same('{"request":{"prompt":"mended"}}'))
        assert await queue.retry("bad")
        assert (await finish_the_rest(queue, "succeeded")).result.text == "mended"


@pytest.mark.parametrize(
    "lane",
    [("'[null,nu'", "[null,nu"), ("x'ff00'", r'"\xff\x00"'), ("CAST(x'ff' AS TEXT)", "5")],
    ids=["cut", "bytes", "not text"],
)
async def test_a_job_in_a_damaged_lane_goes_back_to_its_own(store, raw, lane):
    async with open_queue(store) as queue:
        await fill(queue, delay=0.2)
        raw(*change("lane", *lane))
        assert (await finish_the_rest(queue, "succeeded")).result.text == "Hi"


async def test_so_does_one_in_another_jobs_lane(store, raw):
    async with open_queue(store) as queue:
        await fill(queue, agent="helper", delay=0.2)
        lane = f"'{lane_of(await queue.get('first'))}'"
        raw(*change("lane", lane, lane))
        assert (await finish_the_rest(queue, "succeeded")).result.messages


@pytest.mark.parametrize(
    "damage",
    [
        ("INSERT INTO steps VALUES ('bad', 'turn:1', 'e')", "HSET seawall:jobs:steps:bad turn:1 e"),
        ("INSERT INTO steps VALUES ('bad', 'turn:1', x'ff')", "SET seawall:jobs:steps:bad 1"),
    ],
    ids=["cut", "wrong type"],
)
async def test_a_damaged_step_ends_its_job_alone(store, raw, damage):
    async with open_queue(store) as queue:
        await fill(queue, agent="helper")
        raw(*damage)
        [error] = (await finish_the_rest(queue, "dead")).errors
        assert "a stored step of the job 'bad' is damaged" in error.message


@pytest.mark.parametrize("delay", [0, 0.05])
@pytest.mark.parametrize(
    "damage",
    [
        change("state", "x'ff'", r'"\xff"'),
        change("token", "NULL", None),
        change("at", "'soon'", "soon"),
        change("at", "-9e999", "nan"),
        change("lane", "NULL", None),
        ("UPDATE jobs SET body = 5 WHERE id = 'bad'", f"SET {KEY} 5"),
        ("DELETE FROM jobs WHERE id = 'bad'", f"DEL {KEY}"),
    ],
    ids=["state", "token", "at", "no number", "no lane", "no record", "gone"],
)
async def test_no_damage_to_a_record_stops_the_rest(store, raw, damage, delay):
    async with open_queue(store) as queue:
        await fill(queue, delay=delay)
        raw(*damage)
        await anyio.sleep(delay)
        await finish_the_rest(queue, None)
        listed = {job.id for job in await queue.jobs()}
        assert listed >= {"first", "last"}
        assert sum((await queue.counts()).values()) == len(listed)
        assert await queue.prune(0, dead=True) >= 2


def test_the_commands_work_on_a_damaged_job(store, raw, capsys):
    def jobs(*arguments):
        jobs_command([*arguments, "--store", store], backend="trio", result_action="return_value")
        return capsys.readouterr().out

    async def prepare():
        async with open_queue(store) as queue:
            await fill(queue)

    anyio.run(prepare)
    raw(*CUT)
    raw("INSERT INTO steps VALUES ('bad', 'turn:1', 'e')", "HSET seawall:jobs:steps:bad turn:1 e")
    before = raw(*BODY)
    assert "its body in the store is damaged" in jobs("list")
    assert {job["id"] for job in json.loads(jobs("list", "--json"))} == {"first", "bad", "last"}
    assert "stored steps: damaged" in jobs("show", "bad") and "JOB_DAMAGED" in jobs("show", "bad")
    assert jobs("cancel", "bad") == "cancelled 1\n"
    with pytest.raises(ValidationError, match="not retried: its body in the store is damaged"):
        jobs("retry", "bad")
    assert raw(*BODY) == before


@pytest.mark.parametrize("ending", ["dead", "cancelled"])
async def test_a_damaged_child_wakes_its_parent(store, raw, ending):
    async def flow(job):
        child = await seawall.start_job("Hi", agent="late")
        try:
            await seawall.job_result(child)
        except JobError as error:
            return f"{error.job.state} {error.job.errors[-1].code}"

    async with bench(store) as b:
        async with b.work(flow):
            [wait] = (await b.reaches("waiting")).waiting_for
        raw(*(each.replace("bad", wait.detail["id"]) for each in CUT))
        if ending == "cancelled":
            await b.queue.cancel(wait.detail["id"])
        async with b.work(flow, {"late": create_agent(b.runtime)}):
            assert await b.text() == f"{ending} JOB_DAMAGED"
