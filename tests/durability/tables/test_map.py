"""`runtime.map`, from a table to typed rows."""

import sqlite3
import threading
from dataclasses import dataclass
from typing import Literal

import anyio
import pandas
import polars
import pyarrow
import pydantic
import pytest

import seawall
from seawall import AgentError, ValidationError
from seawall.lab import Answer, Behaviour, Fail, Provider, SimulatedTransport
from tests.durability.workers.support import echo
from tests.support import config_for, running

PRICED = {"m": {"price": {"input": 1, "output": 2}}}
REVIEWS = {"id": ["007", "008", "009"], "review": ["good soup", "bad soup", "good tea"]}
DICTS = [dict(zip(REVIEWS, row, strict=True)) for row in zip(*REVIEWS.values(), strict=True)]


@dataclass
class Label:
    label: Literal["good", "bad"]


def label(request):
    return Answer(f'{{"label": "{request.prompt.split()[0]}"}}')


def texts(count, start=0):
    return [{"text": f"text {n}"} for n in range(start, count)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(DICTS),
        *(lambda k=k: k(REVIEWS) for k in (pandas.DataFrame, polars.DataFrame, pyarrow.table)),
    ],
    ids=["dicts", "pandas", "polars", "arrow"],
)
async def test_each_row_gets_a_typed_answer_beside_its_own_columns(make):
    async with running({"m": Provider(default=label)}, endpoints=PRICED) as runtime:
        rows = await runtime.map(make(), "{review}", output=Label)
    assert [row.output for row in rows] == [Label("good"), Label("bad"), Label("good")]
    assert (rows[-1].status, rows[-1].error, rows[-1].text) == ("whole", None, '{"label": "good"}')
    assert rows.cost == pytest.approx(sum(row.cost for row in rows)) and rows.cost > 0
    frame = rows.to_pandas()
    assert (list(frame["id"]), list(frame["label"])) == (REVIEWS["id"], ["good", "bad", "good"])


async def test_results_are_in_the_tables_order_whatever_order_they_come_in():
    host = Provider(default=lambda r: Answer(r.prompt, delay=0.002 * (int(r.prompt[5:]) % 7)))
    async with running({"m": host}) as runtime:
        rows = await runtime.map(texts(300), lambda row: [{"role": "user", "content": row["text"]}])
    assert [row.text for row in rows] == [row["text"] for row in texts(300)]


def test_blocking_code_reads_its_table_in_its_own_thread():
    db, threads = sqlite3.connect(":memory:"), set()
    db.row_factory = lambda cursor, row: {"review": row[0]}

    def prompt(row):
        threads.add(threading.current_thread())
        return row["review"]

    transport = SimulatedTransport({"m": Provider(default=label)})
    with seawall.open_runtime_sync(config_for(["m"]), transport=transport) as runtime:
        rows = runtime.map(db.execute("SELECT 'bad tea'"), prompt, output=Label)
    db.close()
    assert [row.output for row in rows] == [Label("bad")]
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(
    ("table", "options", "said"),
    [
        (DICTS, {"prompt": "{reveiw}"}, "did you mean 'review'"),
        ([*DICTS * 400, {"review": " "}], {}, "row 1201: the column 'review' is empty"),
        (DICTS, {"n": 2}, "`n` must be 1"),
        (DICTS, {"output": Label, "response_format": {"type": "json_object"}}, "only one"),
        (DICTS, {"output": Label, "embed": True}, "embeddings"),
        (DICTS, {"max_cost": 1}, "budget"),
        (DICTS, {"api_key": "sk-1"}, "api_key"),
        (DICTS, {"within": "12h"}, "seconds"),
        (DICTS, {"concurrency": 0}, "concurrency"),
        (DICTS, {"request_class": "bulk"}, "request class"),
        (DICTS, {"model": "n"}, "unknown model"),
        (DICTS, {"resume": True}, "folder"),
    ],
)
async def test_a_mistake_is_reported_before_anything_is_sent(table, options, said):
    async with running({"m": (host := Provider())}) as runtime:
        with pytest.raises(ValidationError, match=said):
            await runtime.map(table, **{"prompt": "{review}"} | options)
    assert not host.requests


async def test_an_empty_table_has_no_rows():
    async with running({"m": Provider()}) as runtime:
        assert (await runtime.map([], "{review}")).to_dicts() == []


async def test_a_misfit_goes_back_with_the_reason_but_a_fence_costs_nothing():
    def answer(request):
        first, *later = (each["content"] for each in request.body["messages"])
        if first == "fenced":
            return Answer('```json\n{"label": "good"}\n```')
        is_told = first == "learns" and later and "'meh'" in later[-1]
        return Answer('{"label": "bad"}' if is_told else '{"label": "meh"}')

    table = [{"q": each} for each in ("fenced", "learns", "never")]
    async with running({"m": (host := Provider(default=answer))}, endpoints=PRICED) as runtime:
        fenced, learns, never = await runtime.map(table, "{q}", output=Label)
    assert (fenced.output, learns.output, never.output) == (Label("good"), Label("bad"), None)
    assert (never.status, never.error.code, never.text) == (
        "failed",
        "INVALID_ANSWER",
        '{"label": "meh"}',
    )
    assert len(host.requests) == 1 + 2 + 3 and never.cost > learns.cost > fenced.cost


async def test_a_rerun_pays_only_for_rows_whose_request_changed(tmp_path):
    async with running({"m": (host := Provider(default=echo))}) as runtime:
        await runtime.map(
            [row | {"n": n} for n, row in enumerate(texts(10))], "{text}", resume=tmp_path
        )
        table = [row | {"n": n} for n, row in enumerate(reversed(texts(12, start=4)))]
        rows = await runtime.map(table, "{text}", resume=tmp_path, timeout=50, tags={"try": 2})
    assert [row.text for row in rows] == [row["text"] for row in table]
    assert len(host.requests) == 12


async def test_a_stored_answer_that_a_new_validator_refuses_is_asked_for_again(tmp_path):
    refused = set()

    class Word(pydantic.BaseModel):
        label: str

        @pydantic.field_validator("label")
        @classmethod
        def check(cls, value):
            assert value not in refused
            return value

    async with running({"m": (host := Provider(default=label))}) as runtime:
        await runtime.map(DICTS, "{review}", output=Word, resume=tmp_path)
        refused.add("bad")
        host.default = Answer('{"label": "poor"}')
        rows = await runtime.map(DICTS, "{review}", output=Word, resume=tmp_path)
    assert [row.output.label for row in rows] == ["good", "poor", "good"]
    assert len(host.requests) == 4


async def test_a_queue_of_jobs_is_not_taken_for_a_runs_folder(tmp_path):
    async with (
        running({"m": Provider()}) as runtime,
        seawall.open_queue(tmp_path / "jobs.db") as queue,
    ):
        await queue.submit("mine")
        with pytest.raises(ValidationError, match="a queue of jobs"):
            await runtime.map(DICTS, "{review}", resume=tmp_path)
        assert (await queue.counts())["queued"] == 1


async def test_a_column_is_embedded_in_large_requests_and_only_new_texts_are_paid_for(tmp_path):
    async with running({"m": (host := Provider())}, endpoints=PRICED) as runtime:
        await runtime.map(texts(1000), "{text}", embed=True, resume=tmp_path, dimensions=4)
        table = texts(1100, start=500)[::-1] * 2
        rows = await runtime.map(table, "{text}", embed=True, resume=tmp_path, dimensions=4)
        assert [len(each.body["input"]) for each in host.requests] in (
            [512, 488, 100],
            [488, 512, 100],
        )
        direct = await runtime.embed([row["text"] for row in table], dimensions=4)
    assert [row.vector for row in rows] == direct.vectors


async def test_a_text_that_cannot_be_embedded_fails_alone():
    def answer(request):
        return Fail(400, "Too long.") if "text 5" in request.body["input"] else Answer()

    async with running({"m": (host := Provider(default=answer))}) as runtime:
        rows = await runtime.map(texts(9), "{text}", embed=True)
    assert [row.status for row in rows] == ["whole"] * 5 + ["failed"] + ["whole"] * 3
    assert "Too long" in rows[5].error.message and rows[5].vector is None
    assert sorted(text for _, each in host.paid for text in each.body["input"]) == [
        f"text {n}" for n in range(9) if n != 5
    ]


async def test_rows_that_share_a_prefix_go_together_so_a_small_cache_serves_them():
    documents = [f"Document {n}. " + "The tide came in. " * 500 for n in range(6)]
    table = [{"document": each, "question": n} for n in range(8) for each in documents]
    quick = {"round_trip": 0, "first_token": 0, "per_output_token": 0}
    host = Provider(behaviour=Behaviour(like="openai", cache_tokens=5000, **quick))
    async with running({"m": host}) as runtime:
        rows = await runtime.map(table, "{document}\n{question}", concurrency=2)
    assert rows.usage.cached_tokens > 0.6 * rows.usage.input_tokens


async def test_a_map_that_stops_keeps_its_rows_and_changes_nothing_for_other_calls():
    a, b = Provider(default=Fail(400, "Invalid schema.")), Provider(default=echo)
    async with running({"a": a, "b": b}) as runtime, anyio.create_task_group() as tasks:
        config, hooks, others = runtime.config, runtime.hooks, []

        async def call():
            while len(a.requests) < 10:
                await anyio.sleep(0)
            others.append(await runtime.generate("mine", model="a"))

        tasks.start_soon(call)
        with pytest.raises(AgentError, match="refuses all") as raised:
            await runtime.map(texts(200), "{text}", model="a", concurrency=2)
        assert (runtime.config, runtime.hooks) == (config, hooks)
    assert [each.prompt for each in b.requests] == [each.text for each in others] == ["mine"]
    assert {row.status for row in raised.value.metadata["rows"]} == {"failed", "unanswered"}


async def test_its_calls_take_the_options_of_any_call():
    a, b, seen = Provider(default=Fail(400, "No.")), Provider(default=echo), []

    async def note(attempt):
        seen.append((attempt.tenant, attempt.tags["team"], attempt.request_class))

    options = {"tenant": "t", "tags": {"team": "x"}, "hooks": seawall.Hooks(post_attempt=[note])}
    async with running({"a": a, "b": b}) as runtime:
        [row] = await runtime.map(
            texts(1), "{text}", model="a", fallbacks=[], system="Hi", **options
        )
    assert (row.status, seen, b.requests) == ("failed", [("t", "x", "background")], [])
    assert a.requests[0].body["messages"][0] == {"role": "system", "content": "Hi"}
