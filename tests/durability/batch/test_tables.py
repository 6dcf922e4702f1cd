"""`seawall run` on a table."""

import csv
import json
import os
from pathlib import Path

import pyarrow.parquet
import pytest

from seawall import AgentError, Usage, ValidationError
from seawall.cli.run import run
from seawall.durability.workers.tiers import tracking
from seawall.lab import Answer, Batches, Fail
from tests.cli.commands import seawall
from tests.durability.batch.support import OUTPUT, SOURCE, configure, go, rows, write

TABLE, LABELLED = Path("in.csv"), Path("out.csv")
SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": ["good", "bad"]}},
    "required": ["label"],
}
FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "l", "schema": SCHEMA}}
}


def label(**options):
    run(TABLE, **{"output": LABELLED, "model": "a", "prompt": "{review}"} | options)


def labelled():
    with LABELLED.open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def test_a_csv_gets_its_answers_fields_as_columns(a):
    a.default = lambda request: Answer(json.dumps({"label": request.prompt.split()[-1]}))
    TABLE.write_bytes(b'\xef\xbb\xbfid,review\r\n007,"so,\r\nso good"\r\n1.10,bad\r\n,\r\n')
    Path("schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    asked = "--prompt", "Label: {review}", "--schema", "schema.json", "--param", "temperature=0"
    status, _, said = seawall(".", "run", "in.csv", "-o", "out.csv", "--model", "a", *asked)
    assert status == 0, said
    assert [(row["id"], row["label"], row["status"]) for row in labelled()] == [
        ("007", "good", "whole"),
        ("1.10", "bad", "whole"),
    ]
    assert {each.body["temperature"] for each in a.requests} == {0}


def test_a_models_formula_stays_text(a):
    a.default = Answer("=1+1")
    TABLE.write_text("review\nx\n")
    label()
    assert labelled()[0]["text"] == "'=1+1"


def test_a_dry_run_says_what_the_rerun_will_cost(a, capsys):
    configure(price={"input": 0, "output": 10})
    a.default = Answer("Hi", usage=Usage(1, 1000))
    TABLE.write_text("n,review\n" + "".join(f"{n},text {n}\n" for n in range(10)))
    label(max_tokens=1000)
    TABLE.write_text("n,review\n" + "".join(f"{n},text {n + 4}\n" for n in range(9)))
    stored = Path("out.csv.seawall/jobs.db").read_bytes()
    label(max_tokens=1000, dry_run=True)
    label(max_tokens=1000, dry_run=True, within="12h")
    said = capsys.readouterr().out
    assert "6 of 9 lines need not be sent" in said and "cost: $0.0300," in said
    assert "cost: $0.0150," in said and "up to $0.0300" in said
    assert Path("out.csv.seawall/jobs.db").read_bytes() == stored
    label(max_tokens=1000)
    assert len(a.requests) == 13 and "$0.0300 by this run" in capsys.readouterr().err


def test_lines_whose_ids_are_renumbered_are_not_paid_for_again(a):
    write(*({"id": n, "prompt": f"text {n}"} for n in range(5)))
    go()
    write(*({"id": n, "prompt": f"text {n + 2}"} for n in range(3)))
    assert go() == [(n, f"text {n + 2}") for n in range(3)] and len(a.requests) == 5


def test_a_lines_own_schema_is_enforced_and_a_fence_is_taken_off(a):
    answers = {"fenced": '```json\n{"label": "good"}\n```', "odd": '{"label": "meh"}'}
    a.default = lambda request: Answer(answers[request.body["messages"][0]["content"]])
    write(*({"prompt": each} | FORMAT for each in answers))
    with pytest.raises(AgentError, match="'meh' is not one of"):
        go()
    good, odd = rows()
    assert json.loads(good["text"]) == good["output"] == {"label": "good"}
    assert (odd["status"], odd["error"]["code"], len(a.requests)) == ("failed", "INVALID_ANSWER", 4)


def test_a_column_is_embedded_into_parquet(a):
    TABLE.write_text("review\n" + "".join(f"text {n}\n" for n in range(40)))
    label(output=Path("out.parquet"), embed=True, param=["dimensions=3"])
    vectors = pyarrow.parquet.read_table("out.parquet")["vector"].to_pylist()
    assert [*map(len, vectors)] == [3] * 40 and len(a.requests) == 1


def test_max_cost_goes_by_the_batchs_price(a, capsys):
    path, price = Path("seawall.toml"), "price = { input = 0, output = 10 }\nbase_url"
    path.write_text(path.read_text().replace("base_url", price))
    a.default, a.batches = Answer("Hi", usage=Usage(1, 1000)), Batches(time=0, validation=0)
    TABLE.write_text("review\n" + "".join(f"text {n}\n" for n in range(10)))
    label(max_tokens=1000, within="12h", max_cost=0.075)
    assert not a.requests and "$0.0500 by this run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"prompt": None}, "--prompt"),
        ({"prompt": "{text}"}, "column 'text'"),
        ({"output": Path("out.xlsx")}, "must end in"),
        ({"output": TABLE}, "is the input"),
        ({"within": "12"}, "such as 12h"),
        ({"within": "0h"}, "positive"),
        ({"schema": "none.json"}, "none.json"),
        ({"schema": '{"type": "word"}'}, "not valid"),
        ({"param": ["temperature"]}, "NAME=VALUE"),
        ({"param": ["api_key=x"]}, "api_key"),
        ({"format": "openai"}, "--format"),
    ],
)
def test_a_mistake_sends_and_writes_nothing(a, options, said):
    TABLE.write_text("review\nx\n")
    before = os.listdir()
    with pytest.raises(ValidationError, match=said):
        label(**options)
    assert (a.requests, os.listdir()) == ([], before)


def test_a_file_of_prompts_takes_a_schema_and_a_system_prompt_for_every_line(a):
    a.default = Answer('{"label": "bad"}')
    write("one")
    run(SOURCE, output=OUTPUT, model="a", schema=json.dumps(SCHEMA), system="Be brief.")
    assert rows()[0]["output"] == {"label": "bad"} and a.requests[0].prompt == "Be brief.one"


def test_prompts_that_stay_at_the_provider_are_not_passed_over_in_silence(a, capsys):
    a.batches = Batches(time=0, validation=0)
    a.on_batch_request = lambda method, *_: Fail(403) if method == "DELETE" else None
    TABLE.write_text("review\nx\n")
    label(within="12h")
    assert "note: the provider still has the prompts" in capsys.readouterr().err


def test_the_deposit_of_an_earlier_run_does_not_raise_max_cost(a, capsys, monkeypatch):
    path, price = Path("seawall.toml"), "price = { input = 0, output = 10 }\nbase_url"
    budget = '\n[tenants.t]\nbudget = { usd = 100, per = "month" }\n'
    path.write_text(path.read_text().replace("base_url", price) + budget)
    monkeypatch.setattr(tracking, "_PASSING", 0)
    a.default, a.batches = Answer("Hi", usage=Usage(1, 100)), Batches(time=0, validation=0)
    a.on_batch_request = lambda method, *_: Fail(401) if method == "GET" else None
    TABLE.write_text("review\n" + "".join(f"text {n}\n" for n in range(10)))
    options = {"tenant": "t", "max_tokens": 1000}
    with pytest.raises(AgentError, match="cannot be followed"):
        label(within="12h", **options)
    label(dry_run=True, **options)
    assert "a: 10 lines" in capsys.readouterr().out  # with no deadline, it may cancel them
    a.on_batch_request = None
    TABLE.write_text("review\n" + "".join(f"text {n}\n" for n in range(90)))
    with pytest.raises(AgentError, match="--max-cost"):
        label(within="12h", max_cost=0.018, **options)
    assert sum(0.001 / (1 + (tier == "batch")) for tier, _ in a._paid) <= 0.018
