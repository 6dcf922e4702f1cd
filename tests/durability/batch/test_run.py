"""`seawall run`, against providers on loopback sockets."""

import json
import signal
import sqlite3
import time
from itertools import cycle
from pathlib import Path

import pytest

from seawall import AgentError, ValidationError
from seawall.durability.batch import batch
from seawall.lab import Answer, Fail, Hang
from seawall.stores.sqlite.jobs import SqliteJobs
from tests.cli.commands import seawall
from tests.durability.batch.support import COMMAND, OUTPUT, SOURCE, answers, go, wait_for, write
from tests.durability.workers.support import echo, process

QUOTA = Fail(429, "pay up", code="insufficient_quota")


def test_every_form_of_line_is_answered_in_order(a, capsys):
    a.default = lambda request: Answer(request.prompt, delay=0.1 * (request.prompt == "one"))
    body = {"model": "b", "messages": [{"role": "user", "content": "four"}], "stream": False}
    write(
        {
            "id": "x",
            "prompt": "one",
            "max_tokens": 20.0,
            "top_p": "0.5",
            "seed": None,
            "label": "mine",
        },
        {"messages": [{"role": "user", "content": "two"}]},
        {"id": 7, "system": "say ", "prompt": "three"},
        {"custom_id": "r", "method": "POST", "url": "/v1/chat/completions", "body": body},
    )
    assert go() == [("x", "one"), (2, "two"), (7, "say three"), ("r", "four")]
    last = json.loads(OUTPUT.read_bytes().splitlines()[-1])
    assert [*last] == [
        "id",
        "status",
        "text",
        "model",
        "upstream_model",
        "endpoint",
        "usage",
        "finish_reason",
    ]
    assert (last["model"], last["usage"]["output_tokens"]) == ("b", 1)
    [first] = [request.body for request in a.requests if request.prompt == "one"]
    assert (repr(first["max_tokens"]), first["top_p"]) == ("20", 0.5)
    assert not {"label", "seed"} & first.keys()
    assert "not sent, but copied to \"data\": 'label' (1)" in capsys.readouterr().err


def test_a_bom_crlf_and_blank_lines_change_nothing(a):
    write("één\u2028", "two")
    before = go()
    lines = ['{"prompt": "één\u2028"}', " ", "", '{"prompt":"two"}']
    SOURCE.write_bytes("\r\n".join(["", *lines]).encode("utf-8-sig"))
    assert go() == before == [(1, "één\u2028"), (2, "two")] and len(a.requests) == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "truncated"),
        (b'["Hi"]', "must be one object"),
        (b'{"promt": "Hi"}', 'either "prompt" or "messages"'),
        (b'{"prompt": "Hi", "top_p": "n/a"}', '"top_p" must be a number'),
        (b'{"prompt": 5}', "must be a string"),
        (b'{"messages": ["Hi"]}', 'each with a "role"'),
        (b'{"id": [], "prompt": "Hi"}', "id must be"),
        (b'{"id": "x", "prompt": "Other"}', 'the id "x" repeats that of line 1'),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"url": "/v1/moderations", "body": {"messages": []}}', "url must be"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_named_before_anything_is_spent(a, line, cause):
    SOURCE.write_bytes(b'{"id": "x", "prompt": "Hi"}\n\n' + line)
    with pytest.raises(ValidationError, match=f"in.jsonl, line 3: .*{cause}"):
        go()
    assert not a.requests and not [*Path().glob("out*")]


def test_a_model_must_be_known_unless_one_is_given(a):
    write({"prompt": "Hi", "model": "gpt"})
    with pytest.raises(ValidationError, match=r"line 1: unknown model 'gpt'.*--model"):
        go(model=None)
    assert go() == [(1, "Hi")]


def test_after_an_edit_each_line_still_has_its_own_answer(a):
    a.default = lambda request: Answer(f"{request.prompt}{time.perf_counter_ns()}")
    write("same", "same", "gone", {"id": "x", "prompt": "old"}, {"id": "y", "prompt": "same"})
    before = [text for _, text in go()]
    assert len(set(before)) == 5
    write("new", {"id": "y", "prompt": "same"}, "same", {"id": "x", "prompt": "edited"}, "same")
    after = [text for _, text in go()]
    assert [after[2], after[4], after[1]] == [before[0], before[1], before[4]]
    assert after[0].startswith("new") and after[3].startswith("edited") and len(a.requests) == 7


def test_failed_lines_fail_the_run_and_are_tried_again(providers):
    for provider in providers:
        provider.default = lambda request: Fail(400) if request.prompt == "bad" else echo(request)
    write("good", "bad")
    status, _, error = seawall(".", *COMMAND, "--model", "a")
    assert status == 1 and "1 of the lines failed" in error and "tokens" in error
    assert answers() == [(1, "good"), (2, "MODEL_ERROR")]
    providers[0].default = echo
    assert go() == [(1, "good"), (2, "bad")]
    assert [request.prompt for request in providers[0].requests].count("good") == 1


def test_a_line_that_always_breaks_the_server_does_not_hold_up_the_run(providers):
    providers[1].default = lambda r: Fail(500) if r.prompt == "bad" else echo(r)
    write("bad", "good")
    with pytest.raises(AgentError, match="1 of the lines failed"):
        go(model="b")
    assert answers() == [(1, "MODEL_ERROR"), (2, "good")]


def test_nor_do_such_lines_when_they_are_all_that_a_second_run_has_left(providers):
    providers[1].default = lambda r: Fail(500) if r.prompt == "bad" else echo(r)
    write("bad", "bad", "good")
    for _ in range(2):
        with pytest.raises(AgentError, match="2 of the lines failed"):
            go(model="b")
    # Each is sent once, and once for each of its three attempts. A retry that happens to go before
    # the next canary costs no attempt, so each attempt may take two.
    sent = [request.prompt for request in providers[1].requests].count("bad")
    assert sent / 4 <= 7  # for one line in one run


def test_nor_does_one_that_no_other_answer_follows(providers):
    providers[1].default = lambda r: Fail(500) if r.prompt == "bad" else echo(r)
    write("good", "bad")
    with pytest.raises(AgentError, match="1 of the lines failed"):
        go(model="b", concurrency=1)
    assert answers() == [(1, "good"), (2, "MODEL_ERROR")]


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes_and_a_second_run_is_refused_meanwhile(a, sign):
    a.default = lambda request: Hang() if request.prompt == "20" else echo(request)
    write(*map(str, range(40)))
    with process(".", *COMMAND, "--model", "a", "--concurrency", "1") as running:
        wait_for(lambda: len(a.requests) == 21)
        with pytest.raises(ValidationError, match="another run is writing"):
            go()
        while running.poll() is None:  # the second Ctrl-C does not wait for the call
            running.send_signal(sign)
            time.sleep(0.5)
    assert running.returncode != 0
    a.default = echo
    assert go() == [(n + 1, str(n)) for n in range(40)] and len(a.requests) == 41


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_crash_while_writing_leaves_a_whole_output_that_is_still_its_own(a, is_replaced):
    write("one")
    go()
    write("one", "two")
    replace = Path.replace

    def crash(draft, output):
        if is_replaced:
            replace(draft, output)
        raise OSError("power cut")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(AgentError, match="power cut"):
        patch.setattr(Path, "replace", crash)
        go()
    assert len(answers()) == 1 + is_replaced
    assert go() == [(1, "one"), (2, "two")] and len(a.requests) == 2


def test_a_full_disk_stops_the_run(a):
    def full(*arguments):
        raise sqlite3.OperationalError("database or disk is full")

    write("one")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AgentError, match="disk is full"):
        patch.setattr(SqliteJobs, "_write", full)
        go()
    assert go() == [(1, "one")]


def test_it_overwrites_nothing_that_it_did_not_write(a):
    def refused(cause="not written by", **options):
        before = OUTPUT.read_bytes(), SOURCE.read_bytes()
        with pytest.raises(ValidationError, match=cause):
            go(**options)
        assert (OUTPUT.read_bytes(), SOURCE.read_bytes()) == before

    write("one")
    OUTPUT.write_text("mine")
    refused()
    Path("link").symlink_to(SOURCE)
    refused("is the input", output=Path("link"))
    refused(output=Path(".").absolute())
    OUTPUT.unlink()
    go()
    OUTPUT.write_text(OUTPUT.read_text().replace("one", "One"))
    write("one", "two")
    refused()
    assert len(a.requests) == 1

    OUTPUT.unlink()
    a.default = lambda request: OUTPUT.write_text("made meanwhile") and echo(request)
    with pytest.raises(ValidationError, match="not written by"):
        go()
    assert OUTPUT.read_text() == "made meanwhile"
    OUTPUT.unlink()
    assert go() == [(1, "one"), (2, "two")] and len(a.requests) == 2


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_key_stops_the_run_though_a_fallback_would_answer(providers, status):
    a, b = providers
    a.default = Fail(status)
    write(*map(str, range(200)))
    with pytest.raises(AgentError, match="'a' refused its key"):
        go()
    assert len(b.requests) < 20
    a.default = echo
    assert go() == [(n + 1, str(n)) for n in range(200)]


@pytest.mark.parametrize("no_fallback", [False, True])
def test_a_403_that_is_slow_to_come_stops_the_run_too(a, monkeypatch, no_fallback):
    monkeypatch.setattr(batch, "GIVE_UP_AFTER", 20)
    delays = cycle([0.1, 0.4, 0.25])
    a.default = lambda request: Fail(403, delay=next(delays))
    write(*map(str, range(200)))
    with pytest.raises(AgentError, match="'a' refused its key"):
        go(no_fallback=no_fallback)


def test_a_403_for_a_few_lines_is_not_a_refused_key(a):
    a.default = lambda r: Fail(403, "No access to the file") if r.prompt == "bad" else echo(r)
    write(*({"prompt": "bad", "seed": n} for n in range(10)), *["good"] * 20)
    with pytest.raises(AgentError, match=r"10 of the lines failed.*No access"):
        go(no_fallback=True)
    assert [text for _, text in answers()] == ["AUTHORIZATION"] * 10 + ["good"] * 20


def test_a_key_that_is_shut_out_midway_stops_the_run(providers):
    a, b = providers
    a.script += [echo] * 20
    a.default = Fail(403)
    write(*map(str, range(500)))
    with pytest.raises(AgentError, match="'a' refused its key"):
        go(concurrency=8)
    assert len(b.requests) < 50


def test_an_unknown_upstream_model_stops_the_run(providers):
    a, b = providers
    a.default = Fail(404, "The model `a` does not exist", code="model_not_found")
    write(*map(str, range(200)))
    with pytest.raises(AgentError, match=r"stopped, as .*does not exist"):
        go()
    assert not b.requests


def test_a_refused_key_at_the_fallback_stops_it_too(providers):
    providers[0].default, providers[1].default = Fail(503), Fail(401)
    write("one")
    with pytest.raises(AgentError, match="'b' refused its key"):
        go()


def test_a_spent_quota_stops_the_run_only_with_no_route_left(providers):
    a, b = providers
    a.default = b.default = QUOTA
    b.script += [echo] * 30
    write(*map(str, range(200)))
    with pytest.raises(AgentError, match=r"no route left.*QUOTA_EXHAUSTED.*pay up"):
        go()
    assert sum(text.isdigit() for _, text in answers()) == 30
    b.default = echo
    assert go() == [(n + 1, str(n)) for n in range(200)]


def test_only_failures_stop_the_run_but_a_long_call_does_not(providers, monkeypatch):
    a, b = providers
    monkeypatch.setattr(batch, "GIVE_UP_AFTER", 0.3)
    a.default = b.default = Fail(503, "down")
    write(*map(str, range(20)))
    with pytest.raises(AgentError, match=r"only failed for five minutes.*down"):
        go()
    a.script.append(Fail(503))
    a.default = b.default = Answer("slow", delay=1)
    write("one")
    assert go() == [(1, "slow")]


def test_a_long_line_whose_larger_model_has_no_quota_does_not_hold_up_the_run(providers):
    a, b = providers
    a.default = lambda r: Fail(400, "maximum context length") if r.prompt == "long" else echo(r)
    b.default = QUOTA
    config = Path("seawall.toml")
    config.write_text(config.read_text().replace(".fallbacks]", ".context_window_fallbacks]"))
    write("short", "long")
    with pytest.raises(AgentError, match="pay up"):
        go()
    assert answers() == [(1, "short"), (2, "QUOTA_EXHAUSTED")]
    b.default = echo
    assert go() == [(1, "short"), (2, "long")]


def test_a_run_that_stops_at_once_leaves_no_answers_of_an_earlier_input(a):
    write("one")
    assert go() == [(1, "one")]
    a.api_key = "another"
    write("two", {"custom_id": None, "id": "x", "prompt": "three"})
    with pytest.raises(AgentError, match="refused its key"):
        go()
    assert [id for id, _ in answers()] == [1, "x"] and "one" not in OUTPUT.read_text()


def test_many_lines_that_break_the_server_do_not_keep_the_rest_from_it(a):
    a.default = lambda r: Fail(500) if r.prompt.startswith("bad") else echo(r)
    write(*(f"bad {n}" for n in range(40)), *map(str, range(100)))
    with pytest.raises(AgentError, match="40 of the lines failed"):
        go(no_fallback=True)
    assert [text for _, text in answers()] == ["MODEL_ERROR"] * 40 + [*map(str, range(100))]


def test_a_short_outage_sends_no_line_to_the_fallback(providers):
    a, b = providers
    config = Path("seawall.toml")
    config.write_text(config.read_text().replace("num_retries = 0", ""))
    a.script += [echo] * 20 + [Fail(503)] * 6 + [Fail(429, retry_after=1)]
    write(*map(str, range(100)))
    assert go(concurrency=8) == [(n + 1, str(n)) for n in range(100)] and not b.requests
