"""Each row says who wrote it and whether it is whole, and the summary agrees with the rows."""

import json
import os
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from seawall import AgentError
from seawall.lab import Answer, Fail, Raw
from tests.durability.batch.support import OUTPUT, answers, configure, go, rows, write
from tests.durability.workers.support import echo

AS_JSON = {"response_format": {"type": "json_object"}}
SCHEMA = Fail(400, "Invalid schema for response_format 'label'")


def column(name):
    return [row.get(name) for row in rows()]


def batch_line(prompt, **params):
    return {"body": {"messages": [{"role": "user", "content": prompt}], **params}}


def completion(*texts):
    logprobs = {"content": [{"token": "x", "logprob": -0.5}]}
    choices = [
        {"index": n, "message": {"content": text}, "logprobs": logprobs, "finish_reason": "stop"}
        for n, text in enumerate(texts)
    ]
    return Raw(200, json.dumps({"choices": choices}), {"content-type": "application/json"})


def test_the_summary_counts_answers_by_model_after_resuming_too(providers, capsys):
    a, b = providers
    configure(upstream_model="big-1")
    a.default = lambda r: Fail(400) if r.prompt == "odd" else echo(r)
    write("odd", "one", "two")
    for by_this_run in (3, 0):
        go()
        summary = capsys.readouterr().err
        assert f"3 of 3 lines answered in out.jsonl, {by_this_run} by this run" in summary
        assert "2 answered by a (big-1)\n  1 answered by b, as a fallback\n" in summary
    assert column("upstream_model") == ["b", "big-1", "big-1"]

    with pytest.raises(AgentError, match="1 of the lines failed"):
        go(no_fallback=True)
    assert column("model") == [None, "a", "a"]
    assert go() == [(1, "odd"), (2, "one"), (3, "two")] and len(b.requests) == 1


@pytest.mark.parametrize("lines", [3, 1000])
def test_a_fallback_does_not_answer_a_file_that_its_model_refuses(providers, lines):
    a, b = providers
    a.default = SCHEMA
    write(*map(str, range(lines)))
    with pytest.raises(AgentError, match=r"'a' refuses all or nearly all lines.*Invalid schema"):
        go()
    assert not b.requests and len(a.requests) < 500


def test_one_line_that_it_accepts_changes_nothing_in_any_run(providers):
    providers[0].default = lambda r: Answer("a") if r.prompt == "0" else SCHEMA
    write(*map(str, range(200)))
    for _ in range(2):
        with pytest.raises(AgentError, match=r"nearly all lines.*Invalid schema"):
            go()
    assert not providers[1].requests


def test_an_empty_answer_fails(a):
    a.default = Answer("")
    write("one")
    with pytest.raises(AgentError, match="is empty"):
        go()
    assert column("status") == ["failed"]


@pytest.mark.parametrize("given", [[3], [3, 3], [2, 3], [500, 500]])
def test_n_on_a_line_is_always_data_and_an_option_asks_for_more(a, capsys, given):
    write(*({"prompt": "x", "n": n} for n in given))
    go()
    assert [request.body.get("n") for request in a.requests] == [None] * len(given)
    assert [row["data"]["n"] for row in rows()] == given and "--param n=" in capsys.readouterr().err
    go(param=["n=2"])
    assert [request.body.get("n") for request in a.requests[len(given) :]] == [2] * len(given)


def test_refusals_that_come_before_the_first_answer_still_reach_the_fallback(providers, capsys):
    providers[0].default = lambda r: SCHEMA if int(r.prompt) < 40 else Answer("a", delay=0.3)
    write(*map(str, range(60)))
    go()
    assert column("model") == ["b"] * 40 + ["a"] * 20
    assert (
        "a fallback answered, the first with: HTTP 400: Invalid schema" in capsys.readouterr().err
    )


def test_so_do_those_that_are_all_that_a_second_run_has_left(providers):
    write("one")
    go()
    providers[0].default = SCHEMA
    write("one", "two")
    go()
    assert column("model") == ["a", "b"]


def test_an_answer_that_is_not_the_json_asked_for_fails_and_keeps_its_text(a, capsys):
    texts = ['{"label": "po', "It is positive.", '{"label": "pos"}']

    def repeat(request):
        text = request.body["messages"][0]["content"]
        return Answer(text, finish_reason="length" if text == texts[0] else None)

    a.default = repeat
    write(*({"prompt": text} | AS_JSON for text in texts))
    with pytest.raises(AgentError, match=r"2 of the lines failed.*cut at the output limit"):
        go()
    assert (column("text"), column("status")) == (texts, ["cut", "failed", "whole"])
    assert "1 of 3 lines answered" in (summary := capsys.readouterr().err)
    assert "2 failed with NOT_JSON" in summary
    a.default = Answer("{}")
    assert go() == [(1, "{}"), (2, "{}"), (3, texts[2])] and len(a.requests) == 1 + 3 + 1 + 2


def test_cut_and_refused_answers_are_counted_apart(a, capsys):
    a.default = lambda r: Answer("text", finish_reason=r.prompt)
    write("stop", "length", "length", "content_filter")
    go()
    assert column("status") == ["whole", "cut", "cut", "refused"]
    assert "1 whole, 2 cut, 1 refused, 0 failed, 0 unanswered" in capsys.readouterr().err


def test_every_choice_and_its_logprobs_are_kept_and_checked(a):
    a.default = completion("1", "2", "three")
    asked = {"n": 3, "logprobs": True}
    write(batch_line("x", **asked), batch_line("y", **asked, **AS_JSON), "z")
    with pytest.raises(AgentError, match="is not JSON"):
        go()
    assert [request.body.get("n") for request in a.requests].count(3) == 2
    choices = rows()[0]["choices"]
    assert [each["message"]["content"] for each in choices] == ["1", "2", "three"]
    assert choices[2]["logprobs"]["content"][0]["logprob"] == -0.5
    assert column("status") == ["whole", "failed", "whole"] and "choices" not in rows()[2]


def test_another_upstream_model_answers_afresh_and_changing_back_costs_nothing(a):
    a.default = lambda request: Answer(request.body["model"])
    write("one", "two")
    for upstream in ("big-1", "big-2", "big-1", "big-2"):
        configure(upstream_model=upstream)
        go()
        assert column("text") == column("upstream_model") == [upstream] * 2
    assert len(a.requests) == 4


def test_so_do_other_params_in_the_config_but_not_other_limits(a, capsys):
    a.default = lambda request: Answer(request.body["reasoning_effort"])
    write("one")
    for limit, effort in enumerate(("low", "high", "low"), 1):
        configure(params={"reasoning_effort": effort}, max_concurrency=limit)
        assert go() == [(1, effort)]
        assert ("sending 1 line again" in capsys.readouterr().err) == (effort == "high")
    assert len(a.requests) == 2


def test_a_folder_that_the_first_release_wrote_keeps_its_answers(a):
    shutil.copytree(Path(__file__).parent / "released/0.1.0", ".", dirs_exist_ok=True)
    before = {row["id"]: row for row in rows()}
    a.default = Answer("{}")
    configure(upstream_model="big-1")
    go()
    assert sorted(request.prompt for request in a.requests) == ["bad", "cut"]
    kept = [row for row in rows() if row["upstream_model"] is None]
    assert [row["id"] for row in kept] == ["q1", 2, 3, "q5", "q7"]
    for row in kept:
        usage = before[row["id"]].pop("usage")
        assert before[row["id"]].items() <= row.items() and usage.items() <= row["usage"].items()

    first = answers()
    configure(upstream_model="big-2")
    assert {text for _, text in go()} == {"{}"}
    configure(upstream_model="big-1")
    assert go() == first and len(a.requests) == 9


def test_a_damaged_answer_is_asked_for_again(a):
    write("one", "two")
    go()
    with closing(sqlite3.connect("out.jsonl.seawall/jobs.db")) as db, db:
        db.execute("UPDATE jobs SET body = substr(body, 1, 40) WHERE body LIKE '%two%'")
    assert go() == [(1, "one"), (2, "two")] and len(a.requests) == 3


def test_what_it_makes_is_private_and_an_output_keeps_a_mode_that_it_is_given(a):
    def modes():
        return {path.name: stat.S_IMODE(path.stat().st_mode) for path in Path().glob("out*/*")}

    during = {}
    a.default = lambda request: during.update(modes()) or echo(request)
    write("one")
    umask = os.umask(0o022)
    try:
        go()
    finally:
        os.umask(umask)
    assert "jobs.db-wal" in during and {*during.values(), *modes().values()} == {0o600}
    assert stat.S_IMODE(Path("out.jsonl.seawall").stat().st_mode) == 0o700
    assert stat.S_IMODE(OUTPUT.stat().st_mode) == 0o600
    OUTPUT.chmod(0o640)
    go()
    assert stat.S_IMODE(OUTPUT.stat().st_mode) == 0o640
