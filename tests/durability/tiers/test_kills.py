"""A run is killed at each of its steps in turn, and then resumed from what was on disk."""

import sqlite3
from contextlib import closing
from itertools import count
from math import inf

import anyio
import httpx
import pytest

import seawall
from seawall.lab import Batches, Fail, Hang, Reset, SimulatedTransport
from seawall.stores.spending import SILENCE
from seawall.stores.sqlite.jobs import SqliteJobs
from seawall_machines.jobs import submission
from tests.cli.commands import SEAWALL, serving, start, write_config
from tests.durability.tiers.support import (
    HOUR,
    MAKERS,
    PRICE,
    ROW,
    at,
    check_once,
    paid,
    provider,
    table,
    tiers,
)

ROWS = 7


async def attempt(host, dialect, folder, **options):
    endpoint = {"base_url": "http://m/v1", "dialect": dialect, "price": PRICE}
    config = {"endpoints": {"m": endpoint}, "tenants": {"t": {"budget": {"usd": 5, "per": "day"}}}}
    transport = SimulatedTransport({"m": host})
    async with seawall.open_runtime(config, transport=transport, store=folder / "spent") as runtime:
        asked = {"max_tokens": 50, "tenant": "t", "within": 6 * HOUR, "resume": folder}
        rows = await runtime.map(table(ROWS), "{q}", **asked | options)
        await anyio.sleep(SILENCE)  # until then, what a dead process held is not yet spent
        return rows, sum(each.cost for each in await runtime.spending())


@pytest.mark.slow
@MAKERS
async def test_a_kill_at_any_step_pays_for_no_row_twice(
    virtual_time, dialect, tmp_path, monkeypatch
):
    monkeypatch.setattr(submission, "MOST_ROWS", 4)
    commit, steps = SqliteJobs._commit, None

    def step():
        """At the chosen one the disk is copied, and the provider hears no more of this run."""
        if not scope.cancel_called and next(steps) == chosen:
            for name in ("jobs.db", "spent"):
                ends = (closing(sqlite3.connect(each / name)) for each in (killed, resumed))
                with next(ends) as source, next(ends) as copy:
                    source.backup(copy)
            scope.cancel()
        return Reset() if scope.cancel_called else None

    async def committing(store, writes, claims):
        outcome = await commit(store, writes, claims)
        if writes and host.on_batch_request:
            step()
        return outcome

    monkeypatch.setattr(SqliteJobs, "_commit", committing)
    for chosen in count():
        host, steps = provider(time=4, validation=1, fail_share=0.2), count()
        host.on_batch_request = lambda *_: step()
        (killed := tmp_path / f"killed{chosen}").mkdir()
        (resumed := tmp_path / f"resumed{chosen}").mkdir()
        with anyio.CancelScope() as scope:
            await attempt(host, dialect, killed)
        if not scope.cancel_called:
            break
        host.on_batch_request = None
        rows, booked = await attempt(host, dialect, resumed)
        check_once(host, rows, ROWS)
        bill = sum(ROW / (2 if tier == "batch" else 1) for tier, _ in host.paid)
        assert rows.cost == pytest.approx(bill) and booked >= bill - 1e-9, chosen
    assert chosen > 30


@MAKERS
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("fault", [Reset(), Hang(), Fail(502)], ids=["reset", "hang", "502"])
async def test_a_batch_whose_creation_is_in_doubt_is_made_just_once(
    virtual_time, dialect, when, fault
):
    host, faults = provider(), [fault]

    def lose(method, path, moment):
        if (method, moment) == ("POST", when) and path.endswith("/batches") and faults:
            return faults.pop()

    host.on_batch_request = lose
    async with at(host, dialect) as runtime:
        check_once(host, await runtime.map(table(9), "{q}", within=6 * HOUR), 9)
    assert tiers(host) == {"batch": 9} and not faults


async def test_anothers_batch_of_the_same_size_is_left_alone(virtual_time):
    host, theirs = provider(), []
    params = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "theirs"}]}

    async def interfere(method, path, when):
        if method == "POST":
            host.on_batch_request = None
            async with httpx.AsyncClient(transport=SimulatedTransport({"m": host})) as client:
                body = {"requests": [{"custom_id": "0", "params": params}]}
                version = {"anthropic-version": "2023-06-01"}
                made = await client.post(f"http://m{path}", json=body, headers=version)
            theirs.append(made.json()["id"])
            return Reset()

    host.on_batch_request = interfere
    async with at(host, "anthropic") as runtime:
        [row] = await runtime.map(table(1), "{q}", within=6 * HOUR)
    assert (row.text, paid(host), host.stored) == ("row 0", {"theirs": 1, "row 0": 1}, {*theirs})


@pytest.mark.parametrize("is_killed", [True, False])
async def test_a_stalled_batch_that_may_be_ours_is_waited_for_only_after_a_kill(
    virtual_time, is_killed
):
    host, scope = provider(time=inf), anyio.CancelScope()

    def lose(method, path, when):
        if (method, when) == ("POST", "after"):
            host.on_batch_request = None
            return (scope.cancel() or Hang()) if is_killed else Reset()

    async def recover():
        await anyio.sleep(2.5 * HOUR)
        host.batches = Batches(time=60)

    host.on_batch_request = lose
    async with at(host, "anthropic") as runtime, anyio.create_task_group() as tasks:
        tasks.start_soon(recover)
        with scope:
            await runtime.map(table(3), "{q}", within=2 * HOUR)
        if is_killed:
            check_once(host, await runtime.map(table(3), "{q}", within=2 * HOUR), 3)
        assert (anyio.current_time() > 2 * HOUR) == is_killed
        assert tiers(host) == {"batch" if is_killed else "standard": 3}


@MAKERS
def test_a_process_that_is_killed_as_its_batch_is_made_finds_it_again(dialect, tmp_path):
    host = provider(time=0, validation=0)

    def kill(method, path, when):
        if (method, when) == ("POST", "after") and path.endswith("/batches"):
            process.kill()
            return Hang()

    host.on_batch_request = kill
    (tmp_path / "in.csv").write_text("q\nrow 0\nrow 1\n")
    command = *SEAWALL, "run", "in.csv", "--prompt", "{q}", "-o", "out.csv", "--within", "12h"
    with serving(host) as [url]:
        write_config(tmp_path, {"m": url})
        with (tmp_path / "seawall.toml").open("a") as config:
            config.write(f'dialect = "{dialect}"\n')
        for status in (-9, 0):
            with start(tmp_path, *command) as process:
                _, said = process.communicate(timeout=100)
            assert process.returncode == status, said
        assert b"2 answered in the batch tier" in said
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert [line.split(",")[:3] for line in lines[1:]] == [
        [f"row {n}"] * 2 + ["whole"] for n in (0, 1)
    ]
    assert len(host._paid) == 2 and [r.method for r in host.batch_requests][-1] == "DELETE"
