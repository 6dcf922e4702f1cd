"""Tables as people have them."""

import gzip
import io
import subprocess
import sys
from types import MappingProxyType

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seawall import ValidationError
from seawall.durability.tables.reading import Table
from tests.durability.tables.support import answered, read, saved

CLEAN = 'id,review\n007,"Good, café"\n1.10,NA\n'
ROWS = [{"id": "007", "review": "Good, café"}, {"id": "1.10", "review": "NA"}]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.strip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        "id;review\n007;Good, café\n1.10;NA\n",
        "id\treview\n007\tGood, café\n1.10\tNA\n",
        "\ufeffsep=;\r\nid;review\r\n007;Good, café\r\n1.10;NA\r\n",
        "sep=|\nid|review\n007|Good, café\n1.10|NA\n",
        '\ufeff"id","review"\n"007","Good, café"\n"1.10","NA"\n',
        ' id ,review\xa0,,\n007,"Good, café",,\n1.10,NA\n,,,\n\n,\n',
        ',,\nid,,review\n007,,"Good, café"\n,,\n1.10,,NA,\n',
    ],
)
def test_a_spreadsheets_csv_reads_as_the_clean_one(tmp_path, content):
    assert read(saved(tmp_path, content)) == ROWS


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('r\na, b\nc; d\n"e, ""f"""\n', [{"r": "a, b"}, {"r": "c; d"}, {"r": 'e, "f"'}]),
        ('"a, b"\nc;d\n', [{"a, b": "c;d"}]),
        ("r\na\n\nb\n\n\n", [{"r": "a"}, {"r": ""}, {"r": "b"}]),
        ("a;price, EUR\nx;1,5\n", [{"a": "x", "price, EUR": "1,5"}]),
        ("a,b;c\n1,2\n", [{"a": "1", "b;c": "2"}]),
        ('a,b\n"x\r\n\r\ny",5" tall\n', [{"a": "x\r\n\r\ny", "b": '5" tall'}]),
        (",a\n0,x\n", [{"": "0", "a": "x"}]),
        ("a, b\n x\xa0y, 1.234\n", [{"a": " x\xa0y", "b": " 1.234"}]),
        ("a,b\n", []),
    ],
)
def test_cells_are_as_written(tmp_path, content, rows):
    assert read(saved(tmp_path, content)) == rows


def test_a_cell_can_be_very_long(tmp_path):
    long = "tide\n" * 600_000
    assert read(saved(tmp_path, f'a;b\n1;"{long}"\n')) == [{"a": "1", "b": long}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), r"not UTF-8, near .*caf\\xe9.*CSV UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv", "a,b\n1,2\n".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "a,b, a\n1,2,3\n", "more than one column named 'a'"),
        ("a.csv", 'a,b\n"x\ny",2\n1\n1,2,3\n', "(?s)row 3: has 1 of the 2.*row 4: column 3 holds"),
        ("a.csv", 'a,b\n1,"open\n2,x\n', "row 2: a quote is out of place or never closed"),
        ("a.csv", 'a,b\n1,"Great" value\n', "row 2: a quote"),
        ("a.csv", "Reviews,\nid,review\n", "row 2: column 2 holds 'review' but has no heading"),
        ("a.csv", "\n", "is empty"),
        ("a.csv.gz", CLEAN, "cannot read the file"),
        ("a.jsonl", '{"a": 1}\n\n5\n{', "(?s)line 3: is of type int.*line 4"),
        ("a.parquet", CLEAN, "is not Parquet"),
        ("a.xlsx", "PK", "save the sheet as"),
        ("a.json", "[]", "must end in .*jq"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(ValidationError, match=message) as caught:
        read(saved(tmp_path, content, name))
    assert name in str(caught.value)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_missing_file_is_named(tmp_path, name):
    with pytest.raises(ValidationError, match=f"{name}: cannot read the file: No such"):
        read(tmp_path / name)


def test_packed_files_and_standard_input(tmp_path, monkeypatch):
    assert read(str(saved(tmp_path, gzip.compress(CLEAN.encode()), "A.CSV.GZ"))) == ROWS
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"a": 1}\n')))
    assert read("-") == [{"a": 1}]


MANY = [{"n": n, "word": f"w{n}"} for n in range(9000)]
KINDS = {
    "list": lambda: MANY,
    "generator": lambda: map(MappingProxyType, MANY),
    "pandas": lambda: pd.DataFrame(MANY),
    "polars": lambda: pl.DataFrame(MANY),
    "lazy": lambda: pl.LazyFrame(MANY),
    "table": lambda: pa.Table.from_pylist(MANY),
    "batch": lambda: pa.RecordBatch.from_pylist(MANY),
    "reader": lambda: pa.Table.from_pylist(MANY).to_reader(700),
}


@pytest.mark.parametrize("limit", [None, 0, 5000])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_table_gives_the_same_rows_and_results(kind, limit):
    assert read(KINDS[kind](), limit=limit) == MANY[:limit]
    added = {"status": "whole", "error": None, "cost": None}
    joined = [row | {"text": f"a{row['n']}"} | added for row in MANY[:limit]]
    rows = answered(KINDS[kind](), limit=limit)
    assert rows.to_dicts() == rows.to_arrow().to_pylist() == rows.to_polars().to_dicts() == joined
    assert rows.to_pandas()["text"].tolist() == [row["text"] for row in joined]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_results_are_joined_to_what_was_read_though_the_file_has_changed(tmp_path, name):
    table = pa.table({"word": [f"{n:0200}" for n in range(12_000)]})
    path = saved(tmp_path, "\n".join(["word", *table["word"].to_pylist()]), name)
    if name == "a.parquet":
        pq.write_table(table, path)
    rows = answered(path)
    path.write_text("gone")
    assert rows.to_arrow()["word"].equals(table["word"])


def test_a_generator_may_reuse_its_row_and_is_read_no_further_than_the_limit():
    def reused(row):
        for n in range(5):
            row["n"] = n
            yield row

    source = reused({"cannot be pickled": lambda: 1})
    assert [row["n"] for row in answered(source, limit=3).to_dicts()] == [0, 1, 2]
    assert next(source)["n"] == 3


def test_pandas_cells_keep_their_kinds():
    columns = {"n": [1, 2], 2024: [0.1, None], "mixed": ["a", 3], "gap": pd.array([None, 5])}
    frame = pd.DataFrame(columns, pd.Index(["x", "y"], name="id")).astype({2024: "float32"})
    assert repr(read(frame)) == repr(
        [
            {"id": "x", "n": 1, "2024": 0.1, "mixed": "a", "gap": None},
            {"id": "y", "n": 2, "2024": None, "mixed": 3, "gap": 5},
        ]
    )
    assert read(pa.table({"x": pa.array([0.1], "float32")})) == [{"x": 0.1}]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a": [1]}, "not dict"),
        (None, "not NoneType"),
        (["Hi"], "row 1: is of type str"),
        ([{1: "a", "1": "b"}], "more than one column named '1'"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "more than one column"),
        (pl.DataFrame({"a": [object()]}), "'a' is of type Object"),
    ],
)
def test_what_is_no_table_is_refused(source, message):
    with pytest.raises(ValidationError, match=message):
        read(source)


def test_faults_come_twenty_at_a_time():
    table = Table(MANY)
    with pytest.raises(ValidationError, match=r"the table, row 20: odd\nand more$"):
        for number, _ in table.rows():
            table.fault(number, "odd")


def test_only_arrows_formats_need_pyarrow(tmp_path):
    program = f"""
import sys
sys.modules["pyarrow"] = None
from tests.durability.tables.support import answered
from seawall.durability.tables.results import check_output
answered([{{"a": 1}}]).save({str(tmp_path / "a.jsonl")!r})
answered({str(tmp_path / "a.jsonl")!r}).save({str(tmp_path / "a.csv")!r})
assert answered({str(tmp_path / "a.csv")!r}).to_dicts() and "pandas" not in sys.modules
check_output("a.parquet")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "writing a.parquet needs pyarrow; install the tables extra" in done.stderr
