"""Jobs and messages that exist only if the host's own transaction commits."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing
from inspect import isawaitable

import anyio
import asyncpg
import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import seawall
from seawall import ValidationError, open_queue, open_queue_sync
from seawall.lab import Provider
from tests.durability.workers.support import echo, reaches, requests, tool_turns, until, working
from tests.durability.workers.test_messages import claim, inbox, suspension
from tests.durability.workers.test_stores import refused
from tests.stores.support import sql
from tests.support import running

BLOCKING = ["psycopg", "connection", "session", "scoped session"]
ASYNC = ["async psycopg", "asyncpg", "async connection", "async session"]


def engine_of(url):
    return sqlalchemy.create_engine(url.replace(":", "+psycopg:", 1), poolclass=sqlalchemy.NullPool)


def blocking(kind, url):
    if kind == "psycopg":
        return psycopg.connect(url, row_factory=dict_row)
    if kind == "scoped session":
        return scoped_session(sessionmaker(engine_of(url)))
    return engine_of(url).connect() if kind == "connection" else Session(engine_of(url))


@asynccontextmanager
async def transaction(kind, url, ending):
    if kind == "asyncpg":
        connection = await asyncpg.connect(url)
        await (owner := connection.transaction()).start()
    elif kind == "async psycopg":
        owner = connection = await psycopg.AsyncConnection.connect(url, row_factory=dict_row)
    elif kind in ASYNC:
        url = url.replace(":", "+asyncpg:", 1)
        engine = create_async_engine(url, poolclass=sqlalchemy.NullPool)
        owner = connection = AsyncSession(engine) if "session" in kind else await engine.connect()
    else:
        owner = connection = blocking(kind, url)
    try:
        yield connection
        if isawaitable(ended := getattr(owner, ending)()):
            await ended
    finally:
        if isawaitable(closed := connection.close()):
            await closed


async def two_messages(job):
    return f"{await seawall.receive()} {await seawall.receive()}"


FLOWS = {"flow": seawall.Workflow(two_messages)}


async def exists_only_with_the_commit(kind, url):
    text = "nul \0 :name %s $1 ' \\ 🌊"
    async with (
        running({"a": Provider(default=echo)}) as runtime,
        open_queue(url) as queue,
        working(runtime, queue, FLOWS),
    ):
        for ending in "rollback", "commit":
            async with transaction(kind, url, ending) as own:
                await queue.submit(text, id=":j'", agent="flow", connection=own)
                await queue.submit("again", id=":j'", connection=own)
                assert await queue.submit_many(requests(2), connection=own) == 2
                assert await queue.submit_many(requests(3), connection=own) == 1
                assert await queue.send(":j'", text, id="m", connection=own)
                assert not await queue.send(":j'", "again", id="m", connection=own)
                assert await queue.send(":j'", ending, connection=own)
                with pytest.raises(ValidationError, match="no job"):
                    await queue.send("nobody", "Hi", connection=own)
                assert await queue.ids() == []
        assert (await queue.result(":j'")).text == f"{text} commit"
        assert (await queue.get(":j'")).request.prompt == text
        assert [(await queue.result(id)).text for id in "012"] == [*"012"]


@pytest.mark.parametrize("kind", BLOCKING)
async def test_on_a_blocking_connection(kind, postgres_url):
    await exists_only_with_the_commit(kind, postgres_url)


@pytest.mark.only_on("asyncio")
@pytest.mark.parametrize("kind", ASYNC)
async def test_on_an_async_connection(kind, postgres_url):
    await exists_only_with_the_commit(kind, postgres_url)


async def test_through_a_pooler(pgbouncer_url):
    await exists_only_with_the_commit("psycopg", pgbouncer_url)


@pytest.mark.parametrize("kind", BLOCKING)
def test_on_the_blocking_queue(kind, postgres_url):
    with open_queue_sync(postgres_url) as queue, closing(blocking(kind, postgres_url)) as own:
        queue.submit("Hi", id="undone", connection=own)
        own.rollback()
        queue.submit("Hi", id="j", agent="flow", connection=own)
        assert queue.send("j", "Hi", connection=own) and queue.ids() == []
        own.commit()
        assert queue.ids() == ["j"]


async def test_an_open_transaction_holds_up_no_worker_and_its_message_comes_last(postgres_url):
    async with (
        running({"a": Provider(default=echo)}) as runtime,
        open_queue(postgres_url) as queue,
        working(runtime, queue, FLOWS),
    ):
        await reaches(queue, await queue.submit("Hi", id="j", agent="flow"), "waiting")
        with psycopg.connect(postgres_url) as own:
            await queue.send("j", "late", connection=own)
            await queue.submit("again", id="j", connection=own)
            await queue.submit("mine", id="contested", connection=own)
            await queue.send("j", "early")
            await until(lambda: queue.steps("j"))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(lambda: queue.submit("theirs", id="contested"))
                assert (await queue.result(await queue.submit("other"))).text == "other"
                await reaches(queue, "j", "waiting")
                own.commit()
        assert (await queue.result("j")).text == "early late"
        assert (await queue.result("contested")).text == "mine"


async def test_a_message_committed_as_its_job_begins_to_wait_wakes_it(postgres_url):
    async with open_queue(postgres_url) as queue:
        await queue.submit("Hi", id="j", agent="flow")
        [job] = await claim(queue)
        with psycopg.connect(postgres_url) as own:
            await queue.send("j", 1, connection=own)
        await refused(queue, suspension(job))
        assert len(await claim(queue)) == 1
        with psycopg.connect(postgres_url) as own:
            await queue.send("j", 2, connection=own)
        await queue.send("j", 3)
        assert [message.data for message in await inbox(queue)] == [*"123"]


async def test_a_message_for_a_job_that_was_pruned_meanwhile_is_dropped(postgres_url):
    async with open_queue(postgres_url) as queue:
        await queue.submit("Hi", id="j", agent="flow")
        with psycopg.connect(postgres_url) as own:
            await queue.send("j", "Hi", connection=own)
            assert await queue.cancel("j") and await queue.prune(0)
        await queue.submit("Hi", id="j", agent="flow")
        assert sql(postgres_url, "SELECT * FROM seawall.messages") == []


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_a_repeated_id_is_no_error_though_its_job_has_moved_on(postgres_url, level):
    async with open_queue(postgres_url) as queue:
        await queue.submit("Hi", id="j", agent="flow")
        with psycopg.connect(postgres_url) as own:
            own.execute(f"SET TRANSACTION ISOLATION LEVEL {level}; SELECT 1")
            await claim(queue)
            await queue.submit("again", id="j", connection=own)
            assert await queue.send("j", "Hi", connection=own)
        await queue.store.exchange([])
        assert len(await inbox(queue)) == 1


async def test_a_decision_counts_once_it_is_committed(postgres_url):
    def step(n: int) -> str:
        ran.append(n)
        return "ok"

    ran = []
    async with running({"a": Provider(default=tool_turns(1))}) as runtime:
        agent = seawall.create_agent(runtime, tools=[seawall.Tool(step, needs_approval=True)])
        async with open_queue(postgres_url) as queue, working(runtime, queue, {"a": agent}):
            id = await queue.submit("Hi", agent="a")
            [wait] = (await reaches(queue, id, "waiting")).waiting_for
            with psycopg.connect(postgres_url) as own:
                assert await queue.refuse(id, wait.topic, "no", connection=own)
                own.rollback()
                assert await queue.approve(id, wait.topic, connection=own)
            assert not await queue.refuse(id, wait.topic)
            assert ((await queue.result(id)).text, ran) == ("done", [0])


@pytest.mark.only_on("asyncio")
async def test_a_cancelled_submit_has_let_go_of_the_connection(postgres_url):
    blocked = "SELECT 1 FROM pg_locks WHERE NOT granted AND locktype = 'transactionid'"
    async with open_queue(postgres_url) as queue:
        with psycopg.connect(postgres_url) as own, psycopg.connect(postgres_url) as rival:
            await queue.submit("Hi", id="j", connection=rival)
            task = asyncio.create_task(queue.submit("Hi", id="j", connection=own))
            await until(lambda: sql(postgres_url, blocked))
            task.cancel()
            await anyio.sleep(0.05)
            assert not task.done()
            rival.rollback()
            await asyncio.wait([task])
            own.rollback()
        assert task.cancelled() and await queue.ids() == []


async def test_a_connection_that_cannot_hold_the_job_is_refused(postgres_url, tmp_path):
    async def refuses(queue, connection, cause):
        with pytest.raises(ValidationError, match=cause):
            await queue.submit("Hi", connection=connection)
        with pytest.raises(ValidationError, match=cause):
            await queue.send("j", "Hi", connection=connection)
        assert await queue.ids() == []

    async with open_queue(postgres_url) as queue, open_queue(tmp_path / "jobs.db") as in_a_file:
        with psycopg.connect(postgres_url.rpartition("/")[0] + "/postgres") as elsewhere:
            await refuses(queue, elsewhere, "another database")
            await refuses(in_a_file, elsewhere, "needs a queue whose store is that Postgres")
            assert elsewhere.execute("SELECT 1").fetchone() == (1,)
        with closing(sqlite3.connect(":memory:")) as unknown:
            await refuses(queue, unknown, "must be psycopg.*this is a sqlite3.Connection")
        await refuses(queue, engine_of(postgres_url), "this is a .*Engine")
        engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/own.db")
        with engine.connect() as other:
            await refuses(queue, other, "is to sqlite")
        engine.dispose()


def test_the_blocking_queue_refuses_an_async_connection(postgres_url):
    with open_queue_sync(postgres_url) as queue, pytest.raises(ValidationError, match="async"):
        queue.submit("Hi", connection=AsyncSession())
