"""Real stores through kills, corrections, losses and upgrades."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest

import seawall
from seawall import BudgetError
from seawall.stores.secret import secrets_for
from tests.durability.workers.redis_process import RedisServer
from tests.stores.spending.released.write import CONFIG, WRITTEN_AT
from tests.stores.spending.support import Host, ask, chat, config
from tests.support import outcome, together

RELEASED = Path(__file__).parent / "released/format-2"
DIME = chat({"prompt_tokens": 1, "completion_tokens": 1, "cost": 0.1})


def opened(place, usd=0.3):
    return seawall.open_runtime(config(usd), transport=Host(DIME, delay=0), store=place.name)


async def until_booked(runtime, usd):
    with anyio.fail_after(30):
        while True:
            rows = await outcome(runtime.spending())
            if type(rows) is list and sum(row.cost for row in rows) == pytest.approx(usd):
                return rows
            await anyio.sleep(0.05)


KILLED = """
import os, sys, anyio, seawall
from tests.stores.spending.support import Host, ask, chat, config
async def main():
    host = Host(chat({"prompt_tokens": 10, "completion_tokens": 5}), delay=600)
    settings = config(50, price={"input": 15, "output": 75})
    async with seawall.open_runtime(settings, transport=host, store=sys.argv[1]) as runtime:
        for _ in range(20):
            runtime.spawn(lambda: ask(runtime, max_tokens=32_000))
        while host.open < 20:
            await anyio.sleep(0.01)
        os.kill(os.getpid(), 9)
anyio.run(main)
"""


@pytest.mark.only_on("trio")
@pytest.mark.slow
async def test_a_kill_costs_about_what_its_calls_do_and_can_be_corrected(place, request):
    environment = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    killed = subprocess.run([sys.executable, "-c", KILLED, place.name], env=environment)
    assert killed.returncode == -9
    place.silence_the_dead()
    [row] = json.loads(place.usage("--json").stdout)
    assert row["model"] == "(unsettled)" and 0.3 <= row["estimated"] == row["cost"] < 2.5
    async with opened(place, usd=0.2) as runtime:
        assert type(await outcome(ask(runtime))) is BudgetError
        named = ("--day", row["day"], "--tenant", "acme", "--model", "(unsettled)")
        assert place.usage("correct", *named, "--cost", "0.01").stdout.endswith("now $0.0100.\n")
        await until_booked(runtime, 0.01)
        await anyio.sleep(1.1)  # a reading of the budget is trusted for a second
        await ask(runtime)
        rows = await until_booked(runtime, 0.11)
    assert [(row.model, row.estimated) for row in rows] == [("(unsettled)", 0), ("a", 0)]


@pytest.mark.only_on("trio")
async def test_a_correction_is_no_loss_and_names_a_row_that_exists(place, caplog):
    async with opened(place) as runtime:
        await ask(runtime)
        [row] = await runtime.spending()
        named = ("correct", "--day", row.day, "--model", "a")
        assert "has no row of 'a' for calls with no" in place.usage(*named, "--cost", "1").stderr
        assert "at least 0" in place.usage(*named, "--tenant", "acme", "--cost", "nan").stderr
        assert place.usage(*named, "--tenant", "acme", "--cost", "0.02").returncode == 0
        await ask(runtime)
        [row] = await until_booked(runtime, 0.12)
    assert row.attempts == 2 and "lost" not in caplog.text


@pytest.mark.only_on("trio")
async def test_a_cost_that_was_corrected_no_longer_holds_calls_back(place):
    host = Host(chat({"prompt_tokens": 1, "completion_tokens": 1, "cost": 9000}), delay=0)
    async with seawall.open_runtime(config(50), transport=host, store=place.name) as runtime:
        await ask(runtime, max_tokens=10)
        [row] = await runtime.spending()
        place.usage("correct", "--day", row.day, "--tenant", "acme", "--model", "a", "--cost", "0")
        await anyio.sleep(1.1)
        host.reply, host.delay = DIME, 1
        await together(5, lambda: ask(runtime, max_tokens=10))
    assert host.most_open == 5


async def test_a_store_that_comes_back_empty_is_restored_once(place, caplog):
    async with opened(place) as earlier:
        await ask(earlier)
    async with opened(place) as first, opened(place) as idle:
        await ask(first)
        await until_booked(idle, 0.2)
        place.empty()
        with anyio.fail_after(30):  # though nobody calls
            while "had lost $0.2000 that the tenant 'acme' spent" not in caplog.text:
                await anyio.sleep(0.05)
        await until_booked(first, 0.2)
        async with opened(place) as new:
            await ask(new)
            assert type(await outcome(ask(new))) is BudgetError
        rows = await until_booked(idle, 0.3)
    assert [row.model for row in rows] == ["(restored)", "a"]


async def test_a_store_that_goes_back_to_an_older_copy_is_made_up(place):
    async with opened(place) as runtime:
        await ask(runtime)
        await until_booked(runtime, 0.1)
        place.save()
        await ask(runtime)
        await until_booked(runtime, 0.2)
        place.go_back()
        await ask(runtime)
        assert type(await outcome(ask(runtime))) is BudgetError
        await until_booked(runtime, 0.3)


PROGRAM = """
import seawall
from tests.stores.spending.support import ask, config
from tests.stores.spending.test_losses import DIME, Host
with seawall.open_runtime_sync(config(0.1), transport=Host(DIME, 0)) as runtime:
    try:
        print(ask(runtime).text)
    except seawall.BudgetError:
        print("spent")
"""


def test_programs_with_no_config_file_have_a_store_each(tmp_path, request):
    given = {"PYTHONPATH": str(request.config.rootpath), "XDG_STATE_HOME": str(tmp_path)}

    def run(name):
        (path := tmp_path / name).write_text(PROGRAM)
        command = [sys.executable, path]
        return subprocess.run(command, env=os.environ | given, capture_output=True).stdout

    assert [*map(run, ("one.py", "two.py", "one.py"))] == [b"Hello\n", b"Hello\n", b"spent\n"]


async def check_released(store):
    host = Host(chat({"prompt_tokens": 1, "completion_tokens": 1000}), delay=0)
    async with seawall.open_runtime(CONFIG, transport=host, store=store) as runtime:
        rows = [
            (r.tenant, r.model, r.attempts, r.cached_tokens, r.cost)
            for r in await runtime.spending()
        ]
        assert rows == [
            (None, "a", 1, 4, 0.01),
            ("acme", "(unsettled)", 0, 0, 0.25),
            ("acme", "a", 2, 8, 0.02),
            ("équipe", "a", 1, 4, 0.01),
        ]
        assert "has spent $0.27 of" in str(await outcome(ask(runtime, max_tokens=80_000)))
        await ask(runtime, max_tokens=1000)
        await until_booked(runtime, 0.3)


@pytest.fixture
def that_month(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: WRITTEN_AT + 3600)
    monkeypatch.delenv("SEAWALL_SECRET", raising=False)
    monkeypatch.delenv("SEAWALL_STORE", raising=False)


async def test_a_released_file_opens_whole(tmp_path, that_month):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    await check_released(store := str(tmp_path / "spending.sqlite"))
    assert await secrets_for(store) == [(RELEASED / "spending.sqlite.secret").read_text()]


async def test_a_released_redis_opens_whole(tmp_path, redis_server, that_month):
    shutil.copy(RELEASED / "dump.rdb", tmp_path)
    with RedisServer(tmp_path, "--appendonly", "no") as server:
        secret = server.send("GET seawall:gateway:secret").split()[1].decode()
        await check_released(server.url)
        assert await secrets_for(server.url) == [secret] and len(secret) == 64


async def test_a_program_starts_from_the_store_that_all_once_shared(
    tmp_path, that_month, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "seawall").mkdir()
    shutil.copy(RELEASED / "spending.sqlite", tmp_path / "seawall/seawall.db")
    await check_released(None)
