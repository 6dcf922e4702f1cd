"""The connection that every part of a Postgres store uses, against real servers."""

import threading
import traceback
from contextlib import closing, suppress
from pathlib import Path

import anyio
import psycopg
import pytest

from seawall import ValidationError, open_queue
from seawall.durability.workers import StoreError
from seawall.lab import Provider
from seawall.stores import open_store
from tests.durability.workers.support import echo, requests, until, working
from tests.postgres_process import PostgresServer
from tests.stores.support import frozen, sql
from tests.support import outcome, running


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("seawall.stores.postgres.pipeline.TIMEOUT", 1.0)


@pytest.fixture(params=["postgres", "pgbouncer"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


def database(url):
    return closing(open_store(url).database(lambda db: None))


async def failure_to_open(url):
    with pytest.raises((StoreError, ValidationError)) as caught:
        async with open_queue(url):
            pass
    return caught.value


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:open@sesame@127.0.0.1:1/db",
        "postgresql://me:sesame/x@127.0.0.1:1/db",
        "postgresql://me:1/sesame@127.0.0.1:1/db",
        "postgresql://me:sesame%zz@127.0.0.1:1/db",
        "postgresql://me:sesame/db",
        "postgresql://me:sesame@127.0.0.1:1/db?ssl=yes",
        "postgresql://me:sesame@[::1/db",
    ],
)
async def test_a_bad_url_is_refused_and_not_repeated(url):
    error = await failure_to_open(url)
    assert isinstance(error, ValidationError) and "URL must be" in str(error)
    assert "sesame" not in "".join(traceback.format_exception(error))


async def test_a_refusal_is_one_line_with_its_cause_and_no_password(postgres_server, caplog):
    server = postgres_server
    server.execute("CREATE ROLE me LOGIN PASSWORD 'open/sesame'")
    server.execute("CREATE DATABASE old TEMPLATE template0 ENCODING 'LATIN1'")
    with open(f"{server.folder}/pg_hba.conf", "w") as file:
        file.write("host all me 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n")
    server.restart()
    for password, name, cause in (
        ("sesame", "postgres", "password authentication failed"),
        ("open%2Fsesame", "nowhere", 'database "nowhere" does not exist'),
        ("open%2Fsesame", "postgres", "database postgres; some tables are yet to be made"),
        ("open%2Fsesame", "old", "must be in UTF8"),
    ):
        place = f"127.0.0.1:{server.port}/{name}"
        error = await failure_to_open(f"postgresql://me:{password}@{place}")
        assert cause in str(error) and place in str(error) and "\n" not in str(error)
        assert "sesame" not in "".join(traceback.format_exception(error))
    assert "waiting" not in caplog.text


async def test_once_the_tables_exist_it_needs_no_right_to_create_and_no_lock(postgres_server):
    async with open_queue(url := postgres_server.url):
        postgres_server.execute("CREATE ROLE me LOGIN")
    mine = url.replace("postgres@", "me@")
    assert "permission denied for schema seawall" in str(await failure_to_open(mine))
    postgres_server.execute(
        "GRANT USAGE ON SCHEMA seawall TO me;"
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA seawall TO me"
    )
    with psycopg.connect(url) as other:
        other.execute("LOCK seawall.jobs, seawall.steps, seawall.messages IN ROW EXCLUSIVE MODE")
        async with (
            running({"a": Provider(default=echo)}) as runtime,
            open_queue(mine) as queue,
            working(runtime, queue),
        ):
            assert (await queue.result(await queue.submit("Hi"))).text == "Hi"


async def test_many_may_start_at_once_on_an_empty_database(url, postgres_url):
    name = postgres_url.rpartition("/")[2]
    sql(postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = 'serializable'")

    async def start(id):
        async with open_queue(url) as queue:
            await queue.submit("Hi", id=id)

    async with anyio.create_task_group() as tasks:
        for id in "abcdefgh":
            tasks.start_soon(start, id)
    assert sql(postgres_url, "SELECT count(*) FROM seawall.jobs") == [(8,)]


async def test_a_newer_format_is_refused(postgres_url):
    async with open_queue(postgres_url):
        sql(postgres_url, "UPDATE seawall.jobs_format SET format = 4")
    assert "in format 4" in str(await failure_to_open(postgres_url))


@pytest.mark.parametrize(("chosen", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_commits_are_durable_whatever_the_servers_defaults(postgres_url, chosen, used):
    name = postgres_url.rpartition("/")[2]
    sql(postgres_url, f"ALTER DATABASE {name} SET synchronous_commit = {chosen}")
    sql(postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = 'serializable'")
    query = "SELECT current_setting('synchronous_commit'), current_setting('transaction_isolation')"
    with database(postgres_url) as db:
        assert await db.run(lambda session: session.execute(query)) == [(used, "read committed")]


async def test_an_error_in_the_work_undoes_it(url):
    def work(session):
        with session.transaction("lock"):
            session.execute("CREATE TABLE made (name text)")
            raise KeyError

    with database(url) as db:
        with pytest.raises(KeyError):
            await db.run(work)
        assert await db.run(lambda s: s.execute("SELECT to_regclass('made')")) == [(None,)]


@pytest.mark.slow
@pytest.mark.only_on("trio")
async def test_one_that_stalls_in_a_transaction_holds_up_others_only_briefly(url):
    has_lock, may_go_on, outcomes = threading.Event(), threading.Event(), []

    def stall(session):
        with session.transaction("lock"):
            has_lock.set()
            may_go_on.wait(60)

    def pass_by(session):
        with session.transaction("lock"):
            may_go_on.set()

    async def run_stalled():
        outcomes.append(await outcome(stalled.run(stall)))

    with database(url) as stalled, database(url) as other:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run_stalled)
            await until(has_lock.is_set)
            await other.run(pass_by)
        assert isinstance(outcomes[0], StoreError)
        assert await stalled.run(lambda session: session.execute("SELECT 1")) == [(1,)]


@pytest.mark.slow
async def test_a_silent_server_fails_its_callers_together(postgres_server, impatient):
    errors = []

    async def count():
        errors.append(str(await outcome(queue.counts())))

    async with open_queue(postgres_server.url) as queue:
        with frozen(postgres_server):
            async with anyio.create_task_group() as tasks:
                for _ in range(100):
                    tasks.start_soon(count)
        assert len(errors) == 100 and all("no answer for 1 s" in each for each in errors)
        assert await queue.ids() == []


async def test_nobody_who_gives_up_waits_for_a_silent_server(postgres_server, monkeypatch):
    monkeypatch.setattr("seawall.stores.postgres.pipeline.TIMEOUT", 600)
    url = postgres_server.url
    async with open_queue(url) as queue, open_queue(url) as closed:
        with frozen(postgres_server):
            for each in [closed, *[queue] * 20]:
                with anyio.move_on_after(0.01):
                    await each.submit("Hi")
            closed.store.close()
        assert len(await queue.ids()) <= 2  # only those that had begun


async def test_a_server_that_is_late_is_waited_for_but_only_at_the_start(postgres_server, caplog):
    async def start():
        await until(lambda: "waiting for the store" in caplog.text)
        await anyio.to_thread.run_sync(postgres_server.start)

    postgres_server.kill()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(start)
        async with open_queue(postgres_server.url) as queue:
            await queue.submit("Hi", id="a")
            tasks.cancel_scope.cancel()
    async with open_queue(postgres_server.url) as queue:
        postgres_server.restart()
        assert await queue.ids() == ["a"]
        postgres_server.kill()
        caplog.clear()
        assert "refused" in str(await outcome(queue.ids())) and not caplog.text


@pytest.mark.slow
async def test_a_killed_server_loses_no_job_that_it_acknowledged(postgres_server):
    postgres_server.execute("ALTER SYSTEM SET synchronous_commit = off")
    postgres_server.execute("ALTER SYSTEM SET wal_writer_delay = '10s'")
    postgres_server.restart()
    acknowledged = []

    async def submit():
        while True:
            with suppress(StoreError):
                acknowledged.append(await queue.submit("Hi"))
            await anyio.sleep(0.001)

    async with (
        running({"a": Provider(default=echo)}) as runtime,
        open_queue(postgres_server.url) as queue,
        working(runtime, queue, lease=2),
    ):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(submit)
            await until(lambda: len(acknowledged) > 30)
            await anyio.to_thread.run_sync(postgres_server.crash)
            before = len(acknowledged)
            await anyio.to_thread.run_sync(postgres_server.start)
            await until(lambda: len(acknowledged) > before + 10)
            tasks.cancel_scope.cancel()
        assert {(await queue.result(id)).text for id in acknowledged} == {"Hi"}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "fenced"])
async def test_it_follows_a_failover_and_never_settles_on_a_standby(postgres_server, how):
    old = postgres_server
    with PostgresServer("fsync=off", standby_of=old) as new:
        old.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        old.restart()
        url = f"postgresql://postgres@127.0.0.1:{new.port},127.0.0.1:{old.port}/postgres"
        new.restart()  # it would connect again only after some seconds
        async with open_queue(url) as queue:
            await queue.submit_many(requests(5))
            if how == "killed":
                old.kill()
            else:
                old.execute("ALTER SYSTEM SET default_transaction_read_only = on")
                old.execute("SELECT pg_reload_conf()")
                await until(lambda: sql(old.url, "SHOW transaction_read_only") == [("on",)])
            new.execute("SELECT pg_promote()")
            await queue.submit("Hi", id="after")
        assert sql(new.url, "SELECT count(*) FROM seawall.jobs") == [(6,)]


async def test_the_guides_grants_let_one_role_work_and_another_submit(postgres_server):
    guide = (Path(__file__).parents[3] / "docs/guides/postgres.md").read_text()
    grants = guide.partition("```sql")[2].partition("```")[0]
    postgres_server.execute(f"CREATE ROLE seawall LOGIN; CREATE ROLE app LOGIN; {grants}")
    own, apps = (postgres_server.url.replace("postgres@", f"{n}@") for n in ("seawall", "app"))
    async with (
        running({"a": Provider(default=echo)}, store=own) as runtime,
        open_queue(own) as queue,
        working(runtime, queue),
        open_queue(apps) as theirs,
    ):
        assert (await theirs.result(await theirs.submit("Hi"))).text == "Hi"
