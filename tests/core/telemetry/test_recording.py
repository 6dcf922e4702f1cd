"""Recording a trace from a runtime, a gateway or a worker, and replaying it."""

import csv
import os
import re
import sys
import threading
import time
from contextlib import asynccontextmanager
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import anyio
import httpx
import msgspec
import pytest

import seawall
from seawall import Usage, ValidationError
from seawall.lab import (
    Answer,
    Fail,
    Hang,
    Provider,
    Scenario,
    SimulatedTransport,
    load_scenario,
    run_scenario,
    serve,
)
from tests.cli.commands import SEAWALL, finish, serving, start, write_config
from tests.gateway.gateways import BODIES, KEYED, NORTH, bearer, process
from tests.support import config_for, outcome, read

CONFIG = config_for(["a"])


def recording(path, *script, opener=seawall.open_runtime):
    provider = Provider(*script, default=Answer("Private.", usage=Usage(120, 45)))
    return opener(CONFIG, transport=SimulatedTransport({"a": provider}), trace=path)


def replayed(folder):
    (folder / "day.toml").write_text("[providers.a]\n[[loads]]\ntrace = 'calls.csv'\n")
    return load_scenario(folder / "day.toml")


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


async def test_every_call_is_replayed_as_it_arrived(virtual_time, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1.8e9 + anyio.current_time())
    path, prompt = tmp_path / "calls.csv", "Secret. " * 500
    slow = Answer("Private.", usage=Usage(900, 700), delay=20)
    script = slow, Fail(400), Hang()
    async with recording(path, *script) as runtime, anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: runtime.generate(prompt, tenant="acme", max_tokens=800))
        await anyio.sleep(1.5)
        await outcome(runtime.generate(prompt))
        with anyio.move_on_after(2):
            await runtime.generate(prompt)
        await read(runtime.stream(prompt, request_class="background"))
    assert [row["outcome"] for row in rows(path)] == ["failure", "cancelled", "success", "success"]
    assert "Secret" not in path.read_text() and "Private" not in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600
    calls = replayed(tmp_path).calls(0)
    assert [call.at for call in calls] == pytest.approx([0, 1.5, 1.5, 3.5], abs=0.01)
    assert [(c.prompt_tokens, c.output_tokens, c.max_tokens, c.tenant) for c in calls] == [
        (900, 700, 800, "acme"),
        (1002, 700, None, None),  # an estimate, and the length of the other foreground answer
        (1002, 700, None, None),
        (120, 45, None, None),
    ]
    assert calls[3].load.request_class == "background"


async def test_a_call_that_was_never_sent_is_load_too(virtual_time, tmp_path):
    async with recording(tmp_path / "calls.csv", Fail(429, retry_after=3000)) as runtime:
        for _ in range(2):
            await outcome(runtime.generate("x" * 400))
        assert runtime.statistics()["a"].shed == 1
    assert [
        (row["prompt_tokens"], row["output_tokens"]) for row in rows(tmp_path / "calls.csv")
    ] == [("102", "")] * 2


async def test_no_guess_can_be_checked_against_a_trace(tmp_path):
    document = "".join(f"Clause {n} of the secret contract.\n\n" for n in range(300))
    for name in "one.csv", "other.csv":
        async with recording(tmp_path / name) as runtime:
            for question in "Who signs?", "And when?":
                await runtime.generate(document + question, session="alice")
    one, other = (rows(tmp_path / name) for name in ("one.csv", "other.csv"))

    def keys(row):
        return {row["session_key"], *re.findall("[a-z]+", row["prefix_keys"])}

    assert len(keys(one[0]) - keys(one[1])) == 1 < len(keys(one[0]) & keys(one[1]))
    assert keys(one[0]).isdisjoint(keys(other[0]))
    assert not re.search("alice|secret|signs", (tmp_path / "one.csv").read_text())
    # Nor does it give the exact places of a text's paragraphs.
    assert all(int(place) <= 100 for place in re.findall(r"\d+", one[0]["prefix_keys"]))


@asynccontextmanager
async def traced(path, stage):
    async with seawall.open_runtime(stage.config, transport=stage.transport, trace=path) as runtime:
        yield lambda call: runtime.generate(call.messages, session=call.session)


TALKS = {"turns": 6, "prompt_tokens": 2000, "turn_tokens": 400, "pause": 4, "hints": False}
DOCUMENTS = {"documents": 8, "document_tokens": 5000, "prompt_tokens": 200}


@pytest.mark.slow
@pytest.mark.parametrize("load", [TALKS, TALKS | {"hints": True}, DOCUMENTS, TALKS | DOCUMENTS])
@pytest.mark.parametrize(
    "provider",
    [{"like": "openai"}, {"like": "anthropic"}, {"like": "vllm", "cache_tokens": 30_000}],
    ids=lambda provider: provider["like"],
)
def test_a_replay_has_the_tasks_and_the_cached_share_of_its_day(tmp_path, provider, load):
    day = {
        "duration": 150,
        "providers": {"a": provider},
        "loads": [load | {"rate": 0.4, "end": 90}],
    }
    path = tmp_path / "calls.csv"
    real = run_scenario(msgspec.convert(day, Scenario), client=partial(traced, path))
    replay = run_scenario(msgspec.convert(day | {"loads": [{"trace": str(path)}]}, Scenario))
    assert real.cached_share > 0.3
    assert replay.cached_share == pytest.approx(real.cached_share, abs=0.04)
    assert (replay.tasks_finished, replay.tokens) == (real.tasks_finished, real.tokens)


RELEASED = Path(__file__).with_name("released") / "calls.csv"


def test_a_released_trace_replays_grows_and_joins_with_new_ones(tmp_path, caplog):
    def seen():
        return [(c.prompt_tokens, c.tenant, c.session) for c in replayed(tmp_path).calls(0)]

    def record(path):
        with recording(path, opener=seawall.open_runtime_sync) as runtime:
            runtime.generate("Hi", session="s")
        return path.read_text()

    path, old = tmp_path / "calls.csv", RELEASED.read_text()
    expected = [(120, "acme", None), (102, None, None), (120, "=007", None)]
    path.write_text(old)
    assert seen() == expected
    # A scenario cannot span years, so its calls are moved to today.
    path.write_text(old := re.sub(r"\d{4}-\d\d-\d\d", f"{date.today() - timedelta(2)}", old))
    assert record(path).startswith(old) and seen() == [*expected, (120, None, None)]
    assert "name a new file" in caplog.text
    new = record(tmp_path / "new.csv")
    for joined in old + new, new + old:
        path.write_text(joined)
        *first, (_, _, session) = seen()
        assert first == expected and session


def test_any_tenants_name_stays_text_and_replays_as_itself(tmp_path):
    names = ["=cmd()", "+1", "-2", "@a", "007", "'q", 'a,"b"\n=c', "a;=b", "\t=x ", "50%25", "Zoë"]
    with recording(tmp_path / "calls.csv", opener=seawall.open_runtime_sync) as runtime:
        for name in names:
            runtime.generate("Hi", tenant=name)
    for line in (tmp_path / "calls.csv").read_text().splitlines()[1:]:
        cell = line.split(",")[5]
        assert (cell[0] == "'" or cell[0].isalpha()) and not set(cell) & set(';\t" ')
    assert [call.tenant for call in replayed(tmp_path).calls(0)] == names


def test_a_restart_appends_wherever_a_crash_cut_the_file(tmp_path):
    def call():
        with recording(path, opener=seawall.open_runtime_sync) as runtime:
            runtime.generate("Hi", tenant="acme")

    path = tmp_path / "calls.csv"
    call()
    whole = path.read_bytes()
    for length in range(0, len(whole) + 1, 3):
        path.write_bytes(whole[:length])
        call()
        seen = [(c.prompt_tokens, c.output_tokens, c.tenant) for c in replayed(tmp_path).calls(0)]
        assert seen == [(120, 45, "acme")] * (1 + (length > whole.index(b"success")))


@pytest.mark.parametrize("name", ["seawall.toml", "missing/calls.csv", "."])
async def test_a_wrong_path_is_refused_at_once_and_left_alone(tmp_path, name):
    (tmp_path / "seawall.toml").write_text("[endpoints]")
    with pytest.raises(ValidationError, match="cannot record a trace"):
        async with recording(tmp_path / name):
            pass
    assert (tmp_path / "seawall.toml").read_text() == "[endpoints]"


PROGRAM = """
import resource, sys, time, seawall
from seawall.lab import Provider, SimulatedTransport
runtime = seawall.open_runtime_sync(
    {"endpoints": {"a": {"base_url": "http://a"}}},
    transport=SimulatedTransport({"a": Provider()}),
    trace="calls.csv",
)
"""


def test_processes_share_a_file_and_need_not_close_their_runtimes(tmp_path):
    program = PROGRAM + "for _ in range(300): runtime.generate('Hi', tenant=sys.argv[1])"
    children = [start(tmp_path, sys.executable, "-c", program, name) for name in "xyz"]
    assert [child.communicate(timeout=100)[1] for child in children] == [b""] * 3
    tenants = [call.tenant for call in replayed(tmp_path).calls(0)]
    assert sorted(tenants) == sorted("xyz" * 300)


def test_a_full_disk_fails_no_call(tmp_path):
    program = PROGRAM + (
        "resource.setrlimit(resource.RLIMIT_FSIZE, (430, 430))\n"
        "for _ in range(30): time.sleep(0.04); runtime.generate('Hi')"
    )
    status, _, err = finish(tmp_path, sys.executable, "-B", "-c", program)
    assert status == 0 and err.count("is missing calls") == 1 and "Traceback" not in err
    assert len(replayed(tmp_path).calls(0)) == 4  # the rows that had room


async def test_a_disk_that_hangs_holds_up_no_call(tmp_path, monkeypatch):
    stuck, freed, real = threading.Event(), threading.Event(), os.open

    def hanging(path, *arguments, **keywords):
        if str(path).endswith("calls.csv"):
            stuck.set()
            assert freed.wait(60)
        return real(path, *arguments, **keywords)

    async with recording(tmp_path / "calls.csv") as runtime:
        monkeypatch.setattr(os, "open", hanging)
        await runtime.generate("Hi")
        assert await anyio.to_thread.run_sync(stuck.wait, 60)
        await runtime.generate("Hi")
        freed.set()
    assert len(rows(tmp_path / "calls.csv")) == 2


def test_a_gateways_traffic_replays_under_its_config(tmp_path):
    with serving(Provider(default=Answer("Hi", usage=Usage(120, 45)))) as [url]:
        write_config(tmp_path, {"a": url}, **KEYED)
        with process(tmp_path, "--trace", "calls.csv") as server:
            with httpx.Client(headers=bearer(NORTH), trust_env=False, timeout=30) as client:
                for path, body in BODIES.items():
                    for stream in False, True:
                        client.post(server.url + path, json=body | {"stream": stream})
            server.terminate()
            assert server.wait(30) == 0
    given = replayed(tmp_path).with_config(tmp_path / "seawall.toml")
    assert {(call.tenant, call.load.model) for call in given.calls(0)} == {("north", "a")}
    result = run_scenario(given)
    assert (result.answered, result.tokens) == (6, 6 * 165)


async def test_a_worker_records_its_jobs_calls(tmp_path):
    async with serve(Provider(default=Answer("Hi", usage=Usage(120, 45)))) as url:
        write_config(tmp_path, {"a": url})
        with start(tmp_path, *SEAWALL, "worker", "--trace", "calls.csv") as worker:
            try:
                async with seawall.open_queue(tmp_path / "seawall.db") as queue:
                    with anyio.fail_after(60):
                        await queue.result(await queue.submit("Hi"))
            finally:
                worker.terminate()
    assert [row["output_tokens"] for row in rows(tmp_path / "calls.csv")] == ["45"]
