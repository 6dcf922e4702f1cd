"""The answers beside the table's columns."""

import csv
import json
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seawall import Usage, ValidationError, Vector
from seawall.durability.tables.results import Row, check_output
from tests.durability.tables.support import FAILED, answered, read, saved


class Part(msgspec.Struct):
    name: str
    parts: "list[Part]" = []


class Label(msgspec.Struct):
    label: Literal["good", "bad"]
    stars: int | None
    score: float
    tags: list[str]
    part: Part | None
    extra: dict[str, Any]


SCHEMA = msgspec.json.schema(Label)
DATA = {"label": "good", "stars": 5, "score": 1, "tags": ["a"], "extra": {"k": 1}}
DATA |= {"part": {"name": "lid", "parts": [{"name": "pin"}]}}
WHOLE = Row("whole", data=DATA, usage=Usage(cost=0.25))


def cells(path, **options):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **options))


def test_rows_are_a_sequence():
    rows = answered([{"a": n} for n in range(3)])
    assert [row.text for row in (rows[-1], *rows[:2], *rows)] == [
        "a2",
        "a0",
        "a1",
        "a0",
        "a1",
        "a2",
    ]
    assert (repr(rows), rows.cost, WHOLE.cost) == ("Rows(3 rows, 7 tokens)", None, 0.25)
    with pytest.raises(IndexError):
        rows[3]


def test_types_come_from_the_schema_though_the_first_rows_failed(tmp_path):
    rows = answered([{"id": "007"}] * 5001, [FAILED] * 5000 + [WHOLE], schema=SCHEMA)
    rows.save(tmp_path / "a.parquet")
    table = pq.read_table(tmp_path / "a.parquet")
    assert table.schema == answered([{"id": "1"}], [FAILED], schema=SCHEMA).to_arrow().schema
    assert table.to_pylist()[-1] == {"id": "007", **DATA} | {
        "part": {"name": "lid", "parts": ['{"name":"pin"}']},
        "extra": '{"k":1}',
        "status": "whole",
        "error": None,
        "cost": 0.25,
    }
    last = rows.to_pandas().iloc[-1]
    assert (str(last["stars"]), last["tags"]) == ("5", ["a"])
    rows.save(tmp_path / "a.csv")
    first, *_, last = cells(tmp_path / "a.csv")
    assert (first["error"], first["stars"]) == ("TIMEOUT: no answer in 60 s", "")
    assert (last["id"], last["tags"], last["cost"]) == ("007", '["a"]', "0.25")


@pytest.mark.parametrize(
    ("schema", "data", "cell"),
    [
        ({"type": "array", "items": {"type": ["integer", "null"]}}, [1, None, 2.0], [1, None, 2]),
        ({"enum": [1, 2.5]}, 1, 1.0),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, 1, "1"),
        ({"type": "integer"}, 2**70, str(2**70)),
        ({"type": "integer"}, 1.5, "1.5"),
        ({"type": "object"}, {"a": 1}, '{"a":1}'),
        ({"type": "array", "items": {"properties": {"a": {}}}}, [{"b": 1}], '[{"b":1}]'),
    ],
)
def test_an_answer_with_no_fields_is_one_column_and_loses_nothing(schema, data, cell):
    rows = answered([{"a": 1}], [Row("whole", data=data)], schema=schema)
    assert repr(rows.to_arrow()["output"].to_pylist()) == repr([cell])


def test_no_column_is_overwritten():
    schema = {"properties": {name: {} for name in ("label", "cost", "answer_label")}}
    answer = Row("whole", data={"label": "new", "cost": 9, "answer_label": "own"})
    [row] = answered([{"label": "gold", "status": "open"}], [answer], schema=schema).to_dicts()
    assert list(row.items()) == [
        *{"label": "gold", "status": "open", "answer_label_2": "new", "answer_cost": 9}.items(),
        *{"answer_label": "own", "run_status": "whole", "error": None, "cost": None}.items(),
    ]
    assert answered([{"a": 1}, {"text": "mine"}]).to_dicts()[0]["answer_text"] == "a0"


def test_vectors(tmp_path):
    answers = [Row("whole", vector=Vector(code, [0.5, 1])) for code in "fd"] + [FAILED]
    rows = answered([{"a": 1}] * 3, answers, is_embedding=True)
    for name in "a.parquet", "a.jsonl":
        rows.save(tmp_path / name)
        assert [row["vector"] for row in read(tmp_path / name)] == [[0.5, 1], [0.5, 1], None]
    rows.save(tmp_path / "a.csv")
    assert cells(tmp_path / "a.csv")[0]["vector"] == "[0.5,1.0]"


def test_frames_keep_their_index_and_dtypes(tmp_path):
    columns = {0: pd.Categorical(["x", "y"]), "mixed": [1, "a"], "z": [1j, 2], "n": np.int8([1, 2])}
    frame = pd.DataFrame(columns, pd.Index([7, 7], name="id"))
    rows, before = answered(frame), frame.copy()
    frame.iloc[0, 3] = 9
    result = rows.to_pandas()
    pd.testing.assert_frame_equal(result.iloc[:, :4], before)
    assert result["text"].tolist() == ["a0", "a1"]
    rows.save(tmp_path / "a.parquet")
    assert [*read(tmp_path / "a.parquet")[0].values()][:5] == [7, "x", "1", "1j", 1]
    polars = pl.DataFrame({"e": ["a"], "n": [1]}, {"e": pl.Enum(["b", "a"]), "n": pl.UInt8})
    for source in polars, polars.lazy():
        assert answered(source).to_polars().select("e", "n").schema == polars.schema


def test_a_dicts_types_come_from_all_its_rows():
    moment = datetime(2024, 1, 2, 3, tzinfo=UTC)
    last = {"n": 1.5, "mixed": "a", "at": moment, "day": date(2024, 1, 2), "deep": {"a": [1]}}
    table = answered([{"n": np.int64(1), "mixed": 1}] * 5000 + [last]).to_arrow().select([*last])
    assert table.to_pylist()[-1] == last
    assert table.to_pylist()[0] == dict.fromkeys(last) | {"n": 1, "mixed": "1"}


class Unprintable:
    def __str__(self):
        raise RuntimeError


LOOP = []
LOOP.append(LOOP)
ODD = [10**5000, -(2**64), "a\ud83d", "a\0b", b"\xff", date.min, datetime.max, timedelta.max, LOOP]
ODD += [Decimal("1.10"), float("inf"), pd.NA, pd.NaT, pd.Timestamp(1), np.datetime64(1, "ns"), {}]
ODD += [{(1, 2): {3}}, {"\ud83d": 1}, [1, "a"], [[]], np.eye(2), object(), Unprintable(), int]
ODD += [threading.Lock(), np.str_("\ud83d"), np.longdouble(1), Decimal("sNaN"), {"a": {}}]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_saving_never_fails_on_an_odd_value(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    for values in [*([value] for value in ODD), ODD]:
        answers = [Row("whole", data={"stars": value, "label": value}) for value in values]
        answered(({"odd\ud83d": value} for value in values), answers, schema=SCHEMA).save(path)
        if suffix == ".jsonl":
            back = [json.loads(line, parse_int=str) for line in path.read_bytes().splitlines()]
        else:
            back = read(path)
        assert len(back) == len(values)


def test_an_arrow_type_that_parquet_lacks_is_saved_by_its_values(tmp_path):
    union = pa.UnionArray.from_sparse(pa.array([0, 1], "int8"), [pa.array([1, 2]), pa.array("ab")])
    answered(pa.table({"u": union})).save(tmp_path / "a.parquet")
    assert [row["u"] for row in read(tmp_path / "a.parquet")] == ["1", "b"]


FORMULAS = ["=1+1", "+A1", "- item", "@SUM(A1)", "\tx", "\rx", "  =1", "\n=1", "-1+2", "\uff1d1"]
HARMLESS = ["-5", "+1.5", "-1,5", "-1e-3", "-5%", "a=b", "007", "a\r\nb", " x"]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_text_stays_text_in_a_spreadsheet(tmp_path, name, delimiter):
    texts = FORMULAS + HARMLESS
    rows = answered([{"=h": text} for text in texts], [Row("whole", text) for text in texts])
    rows.save(tmp_path / name)
    back = [(row["'=h"], row["text"]) for row in cells(tmp_path / name, delimiter=delimiter)]
    assert back == [(text, text) for text in [*(f"'{each}" for each in FORMULAS), *HARMLESS]]
    for exact in "a.jsonl", "a.parquet":
        rows.save(tmp_path / exact)
        assert [row["text"] for row in read(tmp_path / exact)] == texts


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("id,a\n007,x\n", "id,a,text,status,error,cost\r\n007,x,a0,whole,,\r\n"),
        ("id,a\n007,é\n", "\ufeffid,a,"),
        ("\ufeffid;a\n007;x\n", "\ufeffid;a;text;"),
        ("id\ta\n007\tx\n", "id,a,"),
    ],
)
def test_a_csv_has_a_bom_only_if_it_needs_one_and_keeps_semicolons(tmp_path, content, start):
    answered(saved(tmp_path, content)).save(tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes().decode().startswith(start)
    back = pd.read_csv(tmp_path / "out.csv", sep=";" if ";" in start else ",", dtype=str)
    assert back["id"].tolist() == ["007"]


def test_a_save_that_fails_leaves_the_old_file(tmp_path):
    class Interrupted(list):
        def __iter__(self):
            raise KeyboardInterrupt

    path = saved(tmp_path, "old", "a.jsonl")
    with pytest.raises(KeyboardInterrupt):
        answered([{"a": 1}], Interrupted([FAILED])).save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
    with pytest.raises(ValidationError, match=r"cannot write .*No such"):
        answered([{"a": 1}]).save(tmp_path / "none/a.csv")


def test_an_unknown_format_is_refused():
    check_output("A.CSV")
    with pytest.raises(ValidationError, match=r"a\.xlsx: it must end in one of \.csv"):
        check_output("a.xlsx")


def test_parquet_from_pandas_comes_back_with_its_index_and_whole_numbers(tmp_path):
    frame = pd.DataFrame({"n": pd.array([2**63 + 1, None], "UInt64")}, pd.Index([7, 7], name="id"))
    frame.to_parquet(tmp_path / "a.parquet")
    result = answered(tmp_path / "a.parquet", [WHOLE, FAILED], schema=SCHEMA).to_pandas()
    pd.testing.assert_frame_equal(result[["n"]], frame, check_index_type=False)
    assert result["tags"].tolist() == [["a"], None]
