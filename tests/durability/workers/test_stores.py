"""The contract that all stores keep, and then what is particular to each."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, nullcontext, suppress

import anyio
import psycopg
import pytest
import trustme
from msgspec.structs import replace

from seawall import ValidationError
from seawall.durability.workers import JobError, JobRequest, JobResult, StoreError, open_queue
from seawall.lab import Answer, Provider
from seawall.stores.jobs import Claim, Write, lane_of, new_token, write_of
from seawall_machines.jobs import job as life
from seawall_machines.records import Usage
from tests.durability.workers.redis_process import RedisServer
from tests.durability.workers.support import until, working
from tests.support import running

RESULT = JobResult("done", "m", "e", Usage(1, 2), "stop")
LANE = '[null,null,"foreground",false]'


async def claim(queue, limit=10, lanes=(LANE,), lease=60):
    claims = [Claim([*lanes], limit, new_token(), lease)]
    return (await queue.store.exchange([], claims)).claimed


async def refused(queue, *writes):
    return (await queue.store.exchange(writes)).refused


def renewal(job, lease=60, **steps):
    return Write(job.id, job.token, job.token, "running", lease, steps=steps)


async def test_a_repeated_id_is_ignored_and_any_text_survives(store):
    id, text = "é \"'/\\ 🌊", 'nul \0 "quote" \\ \u2028 🌊'
    async with open_queue(store) as queue:
        await queue.submit(text, id=id, tags={"n": 2**62}, stop=[])
        assert await queue.submit_many({id: JobRequest("other"), "new": JobRequest("x")}) == 1
    async with open_queue(store) as queue:
        job = await queue.get(id)
        assert job.request == JobRequest(text, params={"stop": []}, tags={"n": 2**62})
        assert (job.id, job.state, lane_of(job)) == (id, "queued", LANE)


async def test_claims_go_by_lane_and_then_by_age_and_only_once(store):
    async with open_queue(store) as queue:
        for id, model in zip("zyxwv", "ababa", strict=True):
            await queue.submit("Hi", id=id, model=model)
        a, b = [lane_of(await queue.get(id)) for id in "zy"]
        assert sorted((await queue.store.exchange([])).ready) == [a, b]
        assert [job.id for job in await claim(queue, 3, [b, a])] == ["y", "w", "z"]
        assert (await queue.store.exchange([])).ready == [a]
        assert [job.id for job in await claim(queue, 9, [b, a])] == ["x", "v"]
        assert await claim(queue, 9, [b, a]) == []
        assert (await queue.counts())["running"] == 5


async def test_a_probe_draws_any_due_job_and_queued_ones_first(store):
    async with open_queue(store) as queue:
        await queue.submit_many({f"{n:03}": JobRequest("Hi", "ab"[n % 2]) for n in range(100)})
        await queue.submit("Hi", id="later", model="a", delay=3600)
        lanes = [lane_of(await queue.get(id)) for id in ("000", "001")]
        parked = [replace(job, state="parked") for job in await claim(queue, 10, lanes)]
        await refused(queue, *(write_of(life.Move(job)) for job in parked))
        drawn = []
        for _ in range(100):
            probe = Claim(lanes, 5, new_token(), 60, is_probe=True)
            [job] = (await queue.store.exchange([], [probe])).claimed
            drawn.append(job.id)
        assert set(drawn[90:]) == {job.id for job in parked}
        assert len(set(drawn)) == 100
        assert {int(id) % 2 for id in drawn[:40]} == {0, 1}
        assert max(drawn[:20]) > "050"
        assert (await queue.store.exchange([], [probe])).claimed == []


async def test_a_delayed_job_waits(store):
    async with open_queue(store) as queue:
        await queue.submit("Hi", id="later", delay=3600)
        assert (await queue.store.exchange([])).ready == []
        await queue.submit("Hi", id="soon", delay=0.05)
        assert [job.id for job in await until(lambda: claim(queue))] == ["soon"]


async def test_a_lost_lease_writes_nothing(store):
    async with open_queue(store) as queue:
        await queue.submit("Hi", id="a")
        [first] = await claim(queue, lease=-1)
        assert await refused(queue, renewal(first, -1, one=b"\0\xff")) == []
        [lapsed] = await queue.store.find("running", 10, age=0)
        await refused(queue, write_of(life.lapse(lapsed, 3, 0)))
        [second] = await claim(queue)
        assert await queue.store.find("running", 10, age=0) == []

        assert await refused(queue, renewal(first, two=b"2")) == ["a"]
        assert await refused(queue, write_of(life.succeed(first, replace(RESULT, text="")))) == [
            "a"
        ]
        assert await queue.store.steps("a") == {"one": b"\0\xff"}
        ending = write_of(life.succeed(second, RESULT))
        assert await refused(queue, ending) == await refused(queue, ending) == []  # sent again
        assert await queue.result("a") == RESULT
        assert await queue.store.steps("a") == {"one": b"\0\xff"}


async def test_cancel_and_retry(store):
    async with open_queue(store) as queue:
        await queue.submit("Hi", id="running")
        [held] = await claim(queue)
        await queue.submit("Hi", id="due")
        await queue.submit("Hi", id="later", delay=0.01)
        assert not await queue.retry("due")
        assert [await queue.cancel(id) for id in ("running", "due", "later")] == [True] * 3
        assert not await queue.cancel("due")
        await anyio.sleep(0.02)
        assert await claim(queue) == []
        assert await refused(queue, renewal(held)) == ["running"]
        with pytest.raises(JobError, match="'due' is cancelled"):
            await queue.result("due")
        assert await queue.retry("due")
        assert [job.id for job in await claim(queue)] == ["due"]


async def test_prune_spares_the_unfinished_the_recent_and_the_dead(store):
    async with open_queue(store) as queue:
        await queue.submit_many({id: JobRequest("Hi") for id in ("ok", "dead", "on", "queued")})
        ok, dead, _ = await claim(queue, 3)
        await refused(queue, renewal(dead, one=b"1"))
        death = life.fail(dead, ValidationError("no"), 0, 0, 3, 0)
        await refused(queue, write_of(life.succeed(ok, RESULT)), write_of(death))
        assert await queue.prune(3600, dead=True) == 0
        assert await queue.prune(0) == 1
        assert await queue.prune(0, dead=True) == 1
        assert [job.id for job in await queue.jobs()] == ["on", "queued"]
        assert await queue.store.steps("dead") == {}
        await queue.submit("Again", id="ok")
        assert await refused(queue, renewal(ok)) == ["ok"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"id": ""}, "id must be"),
        ({"id": "a\nb"}, "id must be"),
        ({"delay": -1}, "delay must be"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": 5}, "prompt"),
        ({"stop": json.loads("[" * 300 + "]" * 300)}, "200 levels"),
        ({"seed": object()}, "JSON"),
        ({"api_key": "sk-secret"}, "takes no 'api_key'"),
        ({"aws_secret_access_key": "secret"}, "cannot be part of a request"),
        ({"extra_body": {"api_key": "sk-secret"}}, "cannot be part of a request"),
        ({"request_clas": "background"}, "did you mean 'request_class'"),
        ({"agent": "a", "model": "m"}, "not both"),
    ],
)
async def test_a_bad_job_is_refused(tmp_path, options, cause):
    async with open_queue(tmp_path / "jobs.db") as queue:
        with pytest.raises(ValidationError, match=cause):
            await queue.submit(**{"prompt": "Hi"} | options)
        assert await queue.jobs() == []


async def test_an_error_in_the_block_comes_out_as_itself(store):
    with pytest.raises(KeyError):
        async with open_queue(store):
            raise KeyError


# Format 1, as it was first written. Every later release must open these.
BODY = (
    '{"request":{"prompt":"Hi","agent":"a","params":{"seed":1}},"submitted":1.5,"attempts":1,'
    '"errors":[{"code":"UNKNOWN","subtype":"unknown","message":"no","at":2.5}]}'
)
OLD_LANE = '["a",null,"foreground",false]'
SQLITE_1 = f"""
    PRAGMA application_id = 1399152983; PRAGMA user_version = 1;
    CREATE TABLE jobs (id TEXT PRIMARY KEY, state TEXT, token TEXT, at REAL, lane TEXT, body TEXT);
    CREATE INDEX by_state ON jobs (state, at);
    CREATE INDEX by_lane ON jobs (lane, at) WHERE lane > '';
    CREATE TABLE steps (job TEXT, step TEXT, data TEXT, PRIMARY KEY (job, step));
    INSERT INTO jobs VALUES ('old', 'queued', 't', 3.5, '{OLD_LANE}', '{BODY}');
    INSERT INTO steps VALUES ('old', 'turn:1', 'e30=');
"""
REDIS_1 = f"""\
SET seawall:jobs:format 1
HSET seawall:jobs:job:old state queued token t at 3.5 lane '{OLD_LANE}' entry 1-0 body '{BODY}'
HSET seawall:jobs:steps:old turn:1 e30=
ZADD seawall:jobs:state:queued 3.5 old
SADD seawall:jobs:lanes '{OLD_LANE}'
XADD 'seawall:jobs:lane:{OLD_LANE}' 1-0 id old
XGROUP CREATE 'seawall:jobs:lane:{OLD_LANE}' workers 0"""


@pytest.fixture
def prepare(store, request):
    def run(sql, commands):
        if store.startswith("redis"):
            for command in commands.splitlines():
                assert not request.getfixturevalue("redis_server").send(command).startswith(b"-")
        else:
            with closing(sqlite3.connect(store)) as db:
                db.executescript(sql)

    return run


@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
async def test_format_1_opens_and_a_newer_one_is_refused(store, prepare):
    prepare(SQLITE_1, REDIS_1)
    async with open_queue(store) as queue:
        [job] = await claim(queue, lanes=(await queue.store.exchange([])).ready)
        assert job.request == JobRequest("Hi", agent="a", params={"seed": 1})
        assert (job.attempts, job.errors[0].message, lane_of(job)) == (1, "no", OLD_LANE)
        assert await queue.store.steps("old") == {"turn:1": b"{}"}
    prepare("PRAGMA user_version = 4", "SET seawall:jobs:format 4")
    with pytest.raises(ValidationError, match=r"in format 4.*upgrade"):
        async with open_queue(store):
            pass


async def test_a_file_that_is_no_store_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE jobs (name)")
    (tmp_path / "notes.txt").write_text("Buy milk. " * 100)
    for path in tmp_path / "other.db", tmp_path / "notes.txt":
        before = path.read_bytes()
        with pytest.raises((ValidationError, StoreError), match=path.name):
            async with open_queue(path):
                pass
        assert path.read_bytes() == before


def test_processes_may_make_one_file_at_once(tmp_path):
    program = """if True:
        import sqlite3, sys
        from seawall.stores.sqlite.jobs import make_store
        print(flush=True)
        for line in sys.stdin:
            make_store(line.strip())
            sqlite3.connect(line.strip()).execute("SELECT * FROM jobs, steps")
            print("opened", flush=True)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    processes = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(4)]
    try:
        assert [process.stdout.readline() for process in processes] == ["\n"] * 4
        for number in range(15):
            for process in processes:
                print(tmp_path / f"{number}.db", file=process.stdin)
            assert [process.stdout.readline() for process in processes] == ["opened\n"] * 4
    finally:
        for process in processes:
            process.communicate()


async def test_sqlite_does_no_more_work_for_a_long_queue_or_a_long_past(tmp_path):
    async def instructions(jobs):
        async with open_queue(tmp_path / f"{jobs}.db") as queue:
            await queue.submit_many({str(n): JobRequest("Hi") for n in range(2 * jobs)})
            await refused(
                queue, *(write_of(life.succeed(j, RESULT)) for j in await claim(queue, jobs))
            )
            ticks = []
            await queue.store._run(
                lambda db: db.connection.set_progress_handler(lambda: ticks.append(0), 1)
            )
            await refused(queue, *(write_of(life.succeed(j, RESULT)) for j in await claim(queue)))
            await queue.store.find("running", 10, age=0)
            return len(ticks)

    assert await instructions(2000) < 1.1 * await instructions(20)


async def test_a_password_stays_out_of_errors_and_logs(redis_server, tmp_path, caplog):
    caplog.set_level("DEBUG")
    with RedisServer(tmp_path, "--requirepass", "open/sesame") as server:
        address = f"127.0.0.1:{server.port}"
        async with open_queue(f"redis://:open%2Fsesame@{address}/1") as queue:
            await queue.submit("Hi")
            server.kill()
            with pytest.raises(StoreError, match=address) as gone:
                await queue.counts()
            server.start()
        errors = [gone.value]
        for url in (
            "redis://:sesame@",
            "redis://:sesame/x@",
            "redis://sesame#@",
            "reddis://:sesame@",
        ):
            with pytest.raises((StoreError, ValidationError)) as caught:
                async with open_queue(url + address):
                    pass
            errors.append(caught.value)
    assert "sesame" not in caplog.text + "".join(f"{each!r}{each.__cause__!r}" for each in errors)


@pytest.fixture
def set_clock(store, request, monkeypatch):
    """A server's own clock cannot be set, so there every stored time moves the other way."""
    script = """
        for _, key in ipairs(redis.call('KEYS', '*')) do
            if key:find(':job:') then redis.call('HINCRBYFLOAT', key, 'at', ARGV[1]) end
            if key:find(':clock') then redis.call('INCRBYFLOAT', key, ARGV[1]) end
            if key:find(':state:') or key:find(':later') then
                for _, id in ipairs(redis.call('ZRANGE', key, 0, -1)) do
                    redis.call('ZINCRBY', key, ARGV[1], id)
                end
            end
        end"""

    def jump(by):
        if store.startswith("redis"):
            command = f'EVAL "{" ".join(script.split())}" 0 {-by}'
            assert request.getfixturevalue("redis_server").send(command) == b"$-1\r\n"
        elif store.startswith("postgres"):
            with psycopg.connect(store) as db:
                db.execute("LOCK seawall.jobs, seawall.clock")
                for table in "jobs", "clock":
                    db.execute(f"UPDATE seawall.{table} SET at = at - {by}")
        else:
            before = time.time
            monkeypatch.setattr("time.time", lambda: before() + by)

    return jump


@pytest.mark.parametrize("by", [3600, -3600])
async def test_a_jump_of_the_clock_neither_ends_a_lease_nor_stretches_it(store, set_clock, by):
    async with open_queue(store) as queue:
        await queue.submit_many({id: JobRequest("Hi") for id in ("alive", "dead", "due")})
        await queue.submit("Hi", id="soon", delay=0.1)
        await claim(queue, 1, lease=60)
        await claim(queue, 1, lease=0.5)
        set_clock(by)
    async with open_queue(store) as queue:  # a process that never saw the old time
        lapsed = await until(lambda: queue.store.find("running", 10, age=0))
        assert [job.id for job in lapsed] == ["dead"]
        assert [job.id for job in await claim(queue)] == ["due", "soon"]


async def test_no_job_runs_twice_while_the_clock_leaps(store, set_clock):
    provider = Provider(default=Answer("slow", delay=3))
    async with (
        running({"a": provider}) as runtime,
        open_queue(store) as queue,
        working(runtime, queue, lease=2),
        working(runtime, queue, lease=2),
    ):
        id = await queue.submit("Hi")
        while (await queue.get(id)).state != "succeeded" and len(provider.requests) < 2:
            set_clock(3600)
            await anyio.sleep(0.1)
    assert len(provider.requests) == 1


async def test_large_jobs_come_a_few_at_a_time(store, monkeypatch):
    for module in "sql", "redis":
        monkeypatch.setattr(f"seawall.stores.{module}.jobs.MAX_BYTES", 25_000)
    ids = [f"{n:02}" for n in range(20)]
    async with open_queue(store) as queue:
        await queue.submit_many({id: JobRequest("é" * 5000) for id in ids})
        claims = [Claim([LANE], 2, "a", -1), Claim([LANE], 99, "b", -1), Claim([LANE], 1, "c", -1)]
        claims[2].is_probe = True
        assert [job.id for job in (await queue.store.exchange([], claims)).claimed] == ids[:3]
        assert [len(await claim(queue, 99, lease=-1)) for _ in range(6)] == [3, 3, 3, 3, 3, 2]
        assert len(await queue.store.find("running", 99, age=0)) == 3
        assert [len(page) async for page in queue.store.pages(ids)] == [3] * 6 + [2]
        assert sorted(job.id for job in await queue.jobs()) == ids
        assert all([await queue.cancel(id) for id in ids])
        assert await queue.prune(0) == 20


async def test_a_new_store_is_private_and_an_old_one_keeps_its_mode(tmp_path):
    def modes():
        return {path.name: path.stat().st_mode & 0o777 for path in tmp_path.glob("jobs.db*")}

    (tmp_path / "link").symlink_to("jobs.db")
    umask = os.umask(0o022)
    try:
        async with open_queue(tmp_path / "link") as queue:
            await queue.submit("Hi")
            assert modes() == dict.fromkeys(["jobs.db", "jobs.db-wal", "jobs.db-shm"], 0o600)
        (tmp_path / "jobs.db").chmod(0o660)
        async with open_queue(tmp_path / "jobs.db") as queue:
            await queue.submit("Hi")
            assert set(modes().values()) == {0o660}
    finally:
        os.umask(umask)


async def test_a_full_redis_takes_no_job_and_can_be_pruned(redis_server):
    async with open_queue(redis_server.url) as queue:
        await queue.cancel(await queue.submit("Hi"))
    redis_server.send("CONFIG SET maxmemory 1")
    async with open_queue(redis_server.url) as queue:
        with pytest.raises(StoreError, match="maxmemory"):
            await queue.submit("Hi")
        assert await queue.prune(0) == 1


async def test_callers_who_give_up_on_a_silent_redis_leave_the_queue_usable(redis_server):
    async with open_queue(redis_server.url) as queue:
        redis_server.restart()
        redis_server.process.send_signal(signal.SIGSTOP)
        for _ in range(100):  # more than the pool has places
            with anyio.move_on_after(0.005), suppress(StoreError):
                await queue.counts()
        redis_server.process.send_signal(signal.SIGCONT)
        with anyio.fail_after(20):
            assert await queue.ids() == []


@pytest.mark.parametrize(
    ("name", "option", "is_accepted"),
    [
        ("127.0.0.1", "", True),
        ("other.example", "", False),
        ("other.example", "&ssl_check_hostname=false", True),
        ("other.example", "&ssl_cert_reqs=none", True),
    ],
)
async def test_a_certificate_must_name_the_server(
    redis_server, tmp_path, monkeypatch, name, option, is_accepted
):
    monkeypatch.setattr("seawall.stores.redis.script._TIMEOUT", 10 if is_accepted else 1)
    authority, pem = trustme.CA(), str(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(pem)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = f"tls-cert-file {pem} tls-key-file {pem} tls-auth-clients no tls-port {port}"
    if redis_server.send(f"CONFIG SET {settings}").startswith(b"-ERR Unknown option"):
        pytest.skip("this server was built without TLS")
    url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={tmp_path / 'ca.pem'}{option}"
    with nullcontext() if is_accepted else pytest.raises(StoreError, match="mismatch"):
        async with open_queue(url) as queue:
            assert await queue.ids() == []
