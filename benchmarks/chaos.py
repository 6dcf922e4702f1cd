"""Agent jobs over three workers that are killed at random, on each store.

    python benchmarks/chaos.py               # 10,000 jobs
    python benchmarks/chaos.py --jobs 500 --store postgres

Redis, with its append-only file on, is also killed and restarted half-way. So is Postgres, with
fsync on and SIGKILL for each of its processes, at each quarter. A job has three steps: a model
turn, a tool call and a second turn. The provider answers every turn differently, and both it and
the tool log which process asked. The run fails unless:

- every job succeeded, with the answer that the provider gave last, and no stored result changed;
- a step ran again only if the worker that ran it before was killed, and had gone no further with
  that job. A worker stores a step before it begins the next, so that step was the one in flight.

With --workflows, each job is a workflow. It runs that agent as a child, whose tool needs approval.
Then it takes two messages, each of which is sent twice, with a sleep and a step between them. Its
result must have both messages, once and in order.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, suppress
from itertools import count, pairwise
from pathlib import Path
from random import Random
from typing import Any

import anyio

import seawall
from seawall.durability.workers import JobRequest, StoreError

LOG = "steps.log"
RESTARTS = {"SQLite": 0, "Redis": 1, "Postgres": 3}


def log(folder: Path, job: str, step: int, pid: int | str) -> None:
    with (folder / LOG).open("a") as file:
        file.write(f"{job} {step} {pid}\n")


def agents(runtime: seawall.Runtime) -> dict[str, Any]:
    async def note(job: str) -> str:
        log(Path(), job, 1, os.getpid())
        await anyio.sleep(0.01)
        return "noted"

    async def mark(job: str, step: int) -> None:
        log(Path(), job, step, os.getpid())

    async def flow(job: seawall.Job) -> str:
        child = await seawall.job_result(await seawall.start_job(job.id, agent="asker"))
        first = await seawall.receive()
        await seawall.step(mark, job.id, 3)
        await seawall.sleep(0.3)
        await seawall.step(mark, job.id, 4)
        return f"{child.text} {first} {await seawall.receive()}"

    user, guarded = str(os.getpid()), seawall.Tool(note, needs_approval=True)
    return {
        "noter": seawall.create_agent(runtime, tools=[note], user=user),
        "asker": seawall.create_agent(runtime, tools=[guarded], user=user),
        "flow": seawall.Workflow(flow),
    }


async def answer_waits(queue: seawall.JobQueue, rng: Random) -> None:
    """Messages go out before the job asks for them, as it waits, and after it has taken them."""
    waiting = await queue.jobs("waiting", limit=100)
    for job in rng.sample(waiting, min(len(waiting), 30)):
        for wait in job.waiting_for:
            if wait.kind == "approval":
                await queue.send(job.id, {"approved": True}, topic=wait.topic, id=wait.topic)
        for word in ("one", "one", "two", "two")[: rng.choice((2, 4))] * (not job.parent):
            await queue.send(job.id, word, id=word)


async def run(
    folder: Path, kind: str, server: Any, jobs: int, rng: Random, has_flows: bool
) -> bool:
    from seawall.lab import Answer, Provider, serve

    serials, last_answers = count(), {}

    def respond(request: Any) -> Answer:
        job, is_first = request.body["messages"][0]["content"], len(request.body["messages"]) == 1
        log(folder, job, 0 if is_first else 2, request.body["user"])
        if is_first:
            call = seawall.ToolCall(f"call{next(serials)}", "note", f'{{"job": "{job}"}}')
            return Answer(tool_calls=[call], delay=0.02)
        last_answers[job] = f"{job} {next(serials)}"
        return Answer(last_answers[job], delay=0.02)

    def start() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "seawall", "worker", "chaos:agents", "--store", store]
        command += ["--lease", "4", "--concurrency", "32"]
        env = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent)}
        with (folder / "workers.log").open("a") as errors:
            worker = stack.enter_context(
                subprocess.Popen(command, cwd=folder, env=env, stderr=errors)
            )
        stack.callback(worker.kill)
        return worker

    store = server.url if server else str(folder / "jobs.db")
    agent, parents, jobs = "flow" if has_flows else "noter", jobs, jobs * (1 + has_flows)
    killed: set[str] = set()
    results: dict[str, str] = {}
    done = changed = restarts = 0
    provider = Provider(default=respond, record=False)
    with ExitStack() as stack:
        async with serve(provider) as base_url, seawall.open_queue(store) as queue:
            (folder / "seawall.toml").write_text(f'[endpoints.a]\nbase_url = "{base_url}"\n')
            await queue.submit_many(
                {f"j{n}": JobRequest(f"j{n}", agent=agent) for n in range(parents)}
            )
            workers, kill_at, moved_at = (
                [start() for _ in range(3)],
                jobs / 50,
                anyio.current_time(),
            )
            while done < jobs and anyio.current_time() - moved_at < 120:
                await anyio.sleep(rng.uniform(0, 0.2))
                with suppress(StoreError):
                    if has_flows:
                        await answer_waits(queue, rng)
                    counts = await queue.counts()
                    if (finished := counts["succeeded"] + counts["dead"]) > done:
                        done, moved_at = finished, anyio.current_time()
                    for job in await queue.jobs("succeeded", limit=jobs if done == jobs else 200):
                        changed += results.setdefault(job.id, job.result.text) != job.result.text
                if kill_at <= done < jobs:  # by progress, so that any machine sees about as many
                    kill_at = done + rng.uniform(0, jobs / 20)
                    victim = workers.pop(rng.randrange(3))
                    victim.kill()
                    killed.add(str(victim.pid))
                    workers.append(start())
                if restarts < RESTARTS[kind] and done > jobs * (restarts + 1) / (
                    RESTARTS[kind] + 1
                ):
                    server.crash() if kind == "Postgres" else server.kill()
                    await anyio.sleep(5)  # longer than a lease
                    await anyio.to_thread.run_sync(server.start)
                    restarts += 1
            for job in await queue.jobs("succeeded", limit=jobs):
                changed += results.setdefault(job.id, job.result.text) != job.result.text

    runs = defaultdict(list)
    for job, step, pid in map(str.split, (folder / LOG).read_text().splitlines()):
        runs[job].append((int(step), pid))
    pairs = [pair for steps in runs.values() for pair in pairwise(steps)]
    repeats = [(old, new) for old, new in pairs if new[0] != old[0] + 1]
    needless = sum(new[0] != old[0] or old[1] not in killed for old, new in repeats)
    wrong = changed
    for job, text in results.items():  # a child's id begins with its parent's
        ending = " one two" if has_flows and "/" not in job else ""
        wrong += text != last_answers[job.partition("/")[0]] + ending
    cells = (kind, jobs, len(killed), restarts, jobs - len(results), wrong)
    cells += (sum(map(len, runs.values())), len(repeats), needless)
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return len(results) == jobs and not wrong and not needless


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.durability.workers.redis_process import RedisServer
    from tests.postgres_process import PostgresServer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--workflows", action="store_true")
    parser.add_argument("--store", choices=[kind.lower() for kind in RESTARTS])
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    rng, passed = Random(given.seed), []
    print(
        "| Store | Jobs | Workers killed | Store restarts | Lost | Wrong or changed results "
        "| Steps run | Repeated | Repeated, not in flight |\n" + "|---" * 9 + "|"
    )
    for kind in (kind for kind in RESTARTS if given.store in (None, kind.lower())):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            server = None
            if kind != "SQLite":
                server = RedisServer(folder) if kind == "Redis" else PostgresServer("fsync=on")
                stack.enter_context(server)
            passed.append(
                anyio.run(run, Path(folder), kind, server, given.jobs, rng, given.workflows)
            )
            if not passed[-1]:
                print((Path(folder) / "workers.log").read_text()[-4000:], file=sys.stderr)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
