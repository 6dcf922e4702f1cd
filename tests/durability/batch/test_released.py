"""A folder in the second format, in which a line's id was part of its job's name.

`seawall run` wrote it at commit d03822c, in two runs. The upstream model big-1 answered every line,
as `shelved.jsonl` shows. Then big-2 refused "failed", fenced the JSON of "fenced", and broke the
enum of "enum". No two plain answers are the same, so a swap would show.
"""

import json
import shutil
from pathlib import Path

import pytest

from seawall.cli.run import run
from seawall.lab import Answer
from tests.durability.batch.support import OUTPUT, SOURCE, configure, rows, write

RELEASED, STORE = Path(__file__).parent / "released/format-2", Path("out.jsonl.seawall/jobs.db")
NEW, UNFIT = '{"tide":"high"}', ["enum", "failed"]


def go():
    run(SOURCE, output=OUTPUT, model="a")
    return rows()


def released(name):
    return [*map(json.loads, (RELEASED / name).read_bytes().splitlines())]


def said(rows):
    return {row["id"]: row.get("text") or row.get("vectors") for row in rows}


def unmixed(rows):
    """Without the lines that ask the same, where only some of them have an id."""
    return [row for row in rows if row["id"] not in ("mixed-a", 8, 70)]


def sent(provider):
    return sorted(request.prompt for request in provider.requests)


@pytest.fixture(autouse=True)
def folder(a):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    configure(upstream_model="big-2")
    a.default = Answer(NEW)


def test_only_the_failed_line_and_the_one_that_breaks_its_schema_are_sent_again(a):
    first = go()
    assert sent(a) == UNFIT
    assert {row["status"] for row in rows()} == {"whole"}
    for row, old in zip(unmixed(rows()), unmixed(released("out.jsonl")), strict=True):
        if row["id"] in UNFIT:
            assert row["text"] == NEW
        elif row["id"] == "fenced":
            assert (json.loads(row["text"]), row["usage"]) == ({"tide": "high"}, old["usage"])
        else:
            assert old.items() <= row.items()
    assert go() == first and sent(a) == UNFIT


@pytest.mark.parametrize(("model", "output"), [("big-2", "out.jsonl"), ("big-1", "shelved.jsonl")])
def test_lines_that_ask_the_same_keep_their_own_answers(model, output):
    configure(upstream_model=model)
    go()
    now, before = said(rows()), said(released(output))
    ids = "twin-b", "twin-a", 5, 6, "mixed-a", 8, 70
    assert [now[id] for id in ids] == [before[id] for id in ids]


def test_each_id_keeps_its_answer_if_the_lines_are_reordered_at_the_upgrade():
    write(*reversed(released("in.jsonl")))
    go()
    now, before = said(rows()), said(released("out.jsonl"))
    ids = "named", "twin-b", "twin-a", "mixed-a", 70, "chat", "responses", "messages", "embeddings"
    assert [now[id] for id in ids] == [before[id] for id in ids]


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_the_shelf_comes_back_at_no_cost(a, is_upgraded):
    if is_upgraded:
        go()
        a.requests.clear()
    configure(upstream_model="big-1")
    go()
    assert said(unmixed(rows())) == said(unmixed(released("shelved.jsonl")))
    assert {row["upstream_model"] for row in rows()} == {"big-1"} and not a.requests


@pytest.mark.parametrize(("model", "count"), [("big-1", 0), ("big-2", 2), ("big-3", 16)])
def test_a_dry_run_counts_what_would_be_sent_and_changes_nothing(a, capsys, model, count):
    configure(upstream_model=model)
    run(SOURCE, output=OUTPUT, model="a", dry_run=True)
    out = capsys.readouterr().out
    assert (f"a: {count} lines" if count else "16 of 16 lines need not be sent") in out
    assert STORE.read_bytes() == (RELEASED / STORE).read_bytes()
    assert [*STORE.parent.iterdir()] == [STORE] and not a.requests
    go()
    assert len(a.requests) == count


def test_renumbering_the_ids_at_the_upgrade_costs_nothing(a):
    lines = released("in.jsonl")
    write(*({**line, "custom_id": f"new-{place}"} for place, line in enumerate(lines)))
    go()
    assert sent(a) == UNFIT
    assert [row["id"] for row in rows()] == [f"new-{place}" for place in range(len(lines))]
    # Lines that ask the same may trade answers, as their ids no longer tell them apart.
    now, before = (
        sorted(
            (line.get("prompt", ""), str(answer))
            for line, answer in zip(lines, said(each).values(), strict=True)
            if line.get("id") not in (*UNFIT, "fenced")
        )
        for each in (rows(), released("out.jsonl"))
    )
    assert now == before
