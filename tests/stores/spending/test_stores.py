"""Spending in real stores: restarts, kills, fleets, jobs and `seawall usage`."""

import json
import os
import subprocess
import sys

import anyio
import pytest
import tomli_w

import seawall
from seawall import BudgetError, Usage
from seawall.lab import Answer, Provider, SimulatedTransport
from tests.support import config_for, outcome, together

CENT = Answer("Hello", delay=0.01, usage=Usage(10, 1000))


def config(usd=1):
    tenants = {"acme": {"budget": {"usd": usd, "per": "month"}}} if usd else {}
    return config_for("a", endpoints={"a": {"price": {"input": 0, "output": 10}}}, tenants=tenants)


def opened(config, store=None):
    transport = SimulatedTransport({"a": Provider(default=CENT)})
    return seawall.open_runtime(config, transport=transport, store=store)


def ask(runtime, tenant="acme"):
    return runtime.generate("Hi", tenant=tenant, max_tokens=1000)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SEAWALL_STORE", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


async def test_processes_share_a_budget_and_a_restart_keeps_it(store):
    async with opened(config(), store) as first, opened(config(), store) as second:
        runtimes = iter([first, second] * 200)
        results = await together(400, lambda: ask(next(runtimes)))
    assert sum(isinstance(each, seawall.Reply) for each in results) == 100
    assert sum(isinstance(each, BudgetError) for each in results) == 300
    async with opened(config(), store) as again:
        assert type(await outcome(ask(again))) is BudgetError
        [row] = await again.spending()
    assert (row.tenant, row.model, row.attempts, row.output_tokens) == ("acme", "a", 100, 100_000)
    assert row.cost == pytest.approx(1)


KILLED = """
import os, sys, anyio
from tests.stores.spending.test_stores import ask, config, opened, together
async def main():
    async with opened(config(), sys.argv[1]) as runtime:
        await together(60, lambda: ask(runtime))
        os.kill(os.getpid(), 9)
anyio.run(main)
"""


@pytest.mark.only_on("trio")
async def test_a_kill_gives_back_nothing_that_was_spent(store, monkeypatch, request):
    environment = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    killed = subprocess.run([sys.executable, "-c", KILLED, store], env=environment)
    assert killed.returncode == -9
    await anyio.sleep(0)
    async with opened(config(), store) as runtime:
        results = await together(100, lambda: ask(runtime))
        assert 0.999 < sum(row.cost for row in await runtime.spending()) < 1.001
    assert 38 <= sum(isinstance(each, seawall.Reply) for each in results) <= 40


async def test_a_budget_is_kept_beside_its_config_wherever_it_starts(tmp_path, monkeypatch):
    (path := tmp_path / "seawall.toml").write_text(tomli_w.dumps(config(0.01)))
    async with opened(path) as runtime:
        await ask(runtime)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    async with opened(path) as runtime:
        assert type(await outcome(ask(runtime))) is BudgetError
    assert not os.listdir()


def test_a_budget_in_a_dict_is_kept_wherever_it_starts(tmp_path, monkeypatch):
    transport = SimulatedTransport({"a": Provider(default=CENT)})
    with seawall.open_runtime_sync(config(0.01), transport=transport) as runtime:
        ask(runtime)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    with seawall.open_runtime_sync(config(0.01), transport=transport) as runtime:
        with pytest.raises(BudgetError):
            ask(runtime)
        assert [(row.tenant, row.attempts) for row in runtime.spending()] == [("acme", 1)]
        assert runtime.spending("9999-01-01") == []
    assert not os.listdir()
    assert (tmp_path / "state/seawall").stat().st_mode & 0o777 == 0o700


async def test_no_file_is_written_until_there_is_a_budget(caplog):
    async with opened(config(None)) as runtime:
        await ask(runtime)
        assert not os.listdir()
        await runtime.reload(config(0.01))
        await ask(runtime)
        assert type(await outcome(ask(runtime))) is BudgetError
    assert "budgets start from nothing" in caplog.text


async def test_a_call_that_may_not_queue_still_waits_for_the_store(store):
    policy = {"retry_policy": {"request_classes": {"foreground": {"max_wait": 0}}}}
    async with opened(config() | policy, store) as runtime:
        assert await ask(runtime)


async def test_a_store_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database" * 100)
    with pytest.raises(seawall.StoreError, match=r"notes\.txt"):
        async with opened(config(), "notes.txt"):
            pass


async def test_jobs_wait_for_a_spent_budget_and_lose_no_attempt(store):
    async with (
        opened(config(0.001), store) as runtime,
        seawall.open_queue(store) as queue,
        anyio.create_task_group() as tasks,
    ):
        parked = anyio.Event()
        worker = seawall.Worker(runtime, queue, max_attempts=1, on_move=lambda _: parked.set())
        id = await queue.submit("Hi", tenant="acme", max_tokens=1000)
        tasks.start_soon(worker.run)
        await parked.wait()
        job = await queue.get(id)
        assert (job.state, job.attempts, job.errors[-1].code) == ("parked", 0, "BUDGET_SPENT")
        await runtime.reload(config(1))
        assert (await queue.result(id)).cost == pytest.approx(0.01)
        worker.stop()


@pytest.mark.only_on("trio")
async def test_usage_reports_by_tenant_model_and_day(store):
    async with opened(config(None), store) as runtime:
        for tenant in ("acme", "acme", "\x1b[2J", None):
            await ask(runtime, tenant)
    async with opened(config_for("a"), store) as runtime:
        await ask(runtime, "free")

    def usage(*arguments):
        command = [sys.executable, "-m", "seawall", "usage", "--store", store, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    costs = {row["tenant"]: row["cost"] for row in json.loads(usage("--json"))}
    assert costs == {None: 0.01, "\x1b[2J": 0.01, "acme": 0.02, "free": None}
    table = usage("--by", "tenant")
    assert "\x1b" not in table and "unknown" in table
    total = ["total", "5", "50", "0", "5,000", "1", "$0.00", "$0.0400"]
    assert table.splitlines()[-1].split() == total
    assert usage("--json", "--since", "2999-01-01") == "[]\n"
