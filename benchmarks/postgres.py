"""Jobs and steps a second, and the time from a send to resuming, beside DBOS on one Postgres.

    python benchmarks/postgres.py --dbos VENV/bin/python    # a Python that has `pip install dbos`

The server has its default settings, with fsync on, and each run has a new database. A job is a
workflow whose steps do nothing. The jobs are queued first. The clock runs from the start of the
first until the database has them all as succeeded, and then every result is checked. Messages come
from another process, and their time runs from just before the send to the line after the receive.

Workers are processes on asyncio, and hold up to 64 jobs each. DBOS polls its queue every 10 ms in
place of every second, has a connection for each job in hand, and uses LISTEN for messages. It is
run with async workflows and with threads, and Seawall is compared with the better of the two.
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

CONCURRENCY = 64
MESSAGES = 20
LISTEN = -1  # in place of a job's number of steps
DONE = {
    "seawall": "SELECT count(*) FROM seawall.jobs WHERE state = 'succeeded'",
    "dbos": "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'",
}
has_begun = False


def begin():
    global has_begun
    if not has_begun:
        has_begun = True
        print(time.time(), flush=True)


def wait_for_the_others():
    print(flush=True)
    sys.stdin.readline()


async def send_all(send):
    for _ in range(MESSAGES):
        await asyncio.sleep(random.uniform(0.15, 0.3))
        await send(time.time())


async def nothing(n):
    return n


async def with_seawall(role, url, jobs, steps):
    import seawall

    delays = {}

    async def flow(job):
        begin()
        if steps != LISTEN:
            return sum([await seawall.step(nothing, n) for n in range(steps)])
        for _ in range(MESSAGES):
            sent = await seawall.receive()
            delays.setdefault(sent, time.time() - sent)  # a replay comes here again
        return " ".join(map(str, delays.values()))

    ids = [f"j{n}" for n in range(jobs)]
    async with seawall.open_runtime() as runtime, seawall.open_queue(url) as queue:
        if role == "submit":
            await queue.submit_many(dict.fromkeys(ids, seawall.JobRequest("go", agent="flow")))
        elif role == "send":
            await send_all(lambda now: queue.send(ids[0], now))
        elif role == "results":
            print(*(job.result.text for job in await queue.jobs("succeeded", limit=jobs)))
        else:
            flows = {"flow": seawall.Workflow(flow)}
            worker = seawall.Worker(runtime, queue, flows, concurrency=CONCURRENCY)
            wait_for_the_others()
            await worker.run()


async def with_dbos(role, url, jobs, steps, has_threads):
    from dbos import DBOS, DBOSClient

    if role in ("send", "results"):
        client = DBOSClient(system_database_url=url)
        if role == "send":
            return await send_all(lambda now: client.send_async("j0", now))
        return print(*(each.output for each in await client.list_workflows_async(load_output=True)))

    config = {"name": "bench", "application_version": "1", "system_database_url": url}
    config |= {"log_level": "ERROR", "enable_otlp": False, "run_admin_server": False}
    DBOS(config=config | {"sys_db_pool_size": CONCURRENCY, "executor_id": str(random.random())})

    async def async_flow():
        begin()
        if steps != LISTEN:
            return sum([await step(n) for n in range(steps)])
        delays = [-await DBOS.recv_async() + time.time() for _ in range(MESSAGES)]
        return " ".join(map(str, delays))

    def blocking_flow():
        begin()
        if steps != LISTEN:
            return sum(step(n) for n in range(steps))
        return " ".join(str(-DBOS.recv() + time.time()) for _ in range(MESSAGES))

    step = DBOS.step(name="nothing")((lambda n: n) if has_threads else nothing)
    DBOS.workflow(name="flow")(blocking_flow if has_threads else async_flow)
    if role == "work":
        wait_for_the_others()
        DBOS.launch()
        await asyncio.Event().wait()
    DBOS.listen_queues([])
    DBOS.launch()
    await DBOS.register_queue_async("q", worker_concurrency=CONCURRENCY, polling_interval_sec=0.01)
    client = DBOSClient(system_database_url=url)
    options = {"queue_name": "q", "workflow_name": "flow", "app_version": "1"}
    await asyncio.gather(
        *(client.enqueue_async(options | {"workflow_id": f"j{n}"}) for n in range(jobs))
    )
    DBOS.destroy()


def measure(server, system, python, workers, jobs, steps):
    """The seconds that the jobs took, and the numbers in their results."""
    import psycopg

    from tests.postgres_process import pgbouncer

    def start(role):
        command = [python, __file__, "--role", system, role, url, str(jobs), str(steps)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen(command, env={"HOME": home}, **pipes))
        stack.callback(process.kill)
        return process

    def finish(role):
        output, _ = (process := start(role)).communicate()
        if process.returncode:
            raise SystemExit(f"{system} could not {role}")
        return output

    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        url = direct = server.url_of(server.new_database())
        if system.endswith("PgBouncer"):
            url = stack.enter_context(pgbouncer(direct, size=20))
        finish("submit")
        db = stack.enter_context(psycopg.connect(direct, autocommit=True, prepare_threshold=None))
        db.execute("ANALYZE")
        running = [start("work") for _ in range(workers)]
        for worker in running:
            worker.stdout.readline()
        for worker in running:
            print(file=worker.stdin, flush=True)
        if steps == LISTEN:
            running[0].stdout.readline()
            finish("send")
        while db.execute(DONE[system.split()[0].lower()]).fetchone()[0] < jobs:
            if any(worker.poll() is not None for worker in running):
                raise SystemExit(f"a worker of {system} has died")
            time.sleep(0.03)
        ended = time.time()
        for worker in running:
            worker.kill()
        began = min((float(line) for each in running for line in each.stdout), default=ended)
        return ended - began, [*map(float, finish("results").split())]


def figure(server, system, python, workers, jobs, steps):
    """One number for which more is better, and the text for the table."""
    seconds, results = measure(server, system, python, workers, jobs, steps)
    if steps == LISTEN:
        median, most = statistics.median(results) * 1000, max(results) * 1000
        return 1 / median, f"{median:.0f} ms, at most {most:.0f}"
    if results != [sum(range(steps))] * jobs:
        raise SystemExit(f"{system} stored wrong results")
    return (rate := jobs * max(1, steps) / seconds), f"{rate:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--dbos", help="a Python that has DBOS")
    parser.add_argument("--role", nargs=5, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.role:
        system, role, url, jobs, steps = given.role
        arguments = role, url, int(jobs), int(steps)
        if system.startswith("DBOS"):
            return asyncio.run(with_dbos(*arguments, has_threads=system.endswith("threads")))
        return asyncio.run(with_seawall(*arguments))

    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.postgres_process import PGBOUNCER, PostgresServer

    systems = dict.fromkeys(
        ["Seawall", *["Seawall and PgBouncer"] * bool(PGBOUNCER)], sys.executable
    )
    peers = dict.fromkeys(["DBOS async", "DBOS with threads"] if given.dbos else [], given.dbos)
    rows = {  # workers, jobs, and steps in each
        "Jobs a second, one worker": (1, given.jobs, 0),
        "Jobs a second, four workers": (4, given.jobs, 0),
        "Steps a second, one worker": (1, given.jobs // 8, 16),
        "Steps a second, four workers": (4, given.jobs // 8, 16),
        "Steps a second, one workflow alone": (1, 1, given.jobs // 2),
        "From a send to resuming": (1, 1, LISTEN),
    }
    heads = ["", *systems, *peers, *["Seawall against the better"] * bool(peers)]
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    with PostgresServer("fsync=on", "max_connections=400") as server:
        for name, sizes in rows.items():
            found = {
                each: figure(server, each, py, *sizes) for each, py in (systems | peers).items()
            }
            cells = [name, *(text for _, text in found.values())]
            if peers:
                cells.append(f"{found['Seawall'][0] / max(found[each][0] for each in peers):.1f}x")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
