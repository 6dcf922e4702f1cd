"""Spending divided by key, endpoint, end user and tag, in the library and by `seawall usage`."""

import csv
import io
import itertools
import json
import time
import uuid

import anyio
import pytest

import seawall
from seawall import Attempt, Usage, ValidationError
from seawall_machines.money.labels import MOST_SHARES
from seawall_machines.money.tally import Tally
from tests.cli.commands import seawall as command
from tests.stores.spending.places import InSqlite
from tests.stores.spending.support import Host, ask, chat, config

DIME = chat({"prompt_tokens": 1, "completion_tokens": 1, "cost": 0.1})
LABELS = ("day", "tenant", "model", "endpoint", "key", "user", "tag", "tag:project")


def opened(store=":memory:", usd=None):
    return seawall.open_runtime(config(usd), transport=Host(DIME, 0), store=store)


def attempt(tenant="acme", tags=None, endpoint="a", **labels):
    return Attempt(endpoint, "m", "success", "", tags or {}, tenant=tenant, **labels)


def spend(runtime, usd, **labels):
    """As the gateway does, which alone knows keys."""
    runtime._supervisor.record(attempt(**labels), Usage(10, 5, cost=usd))


async def divided(runtime, *by):
    return await runtime._bookkeeper.read(by=by)


async def test_every_division_has_the_same_total(store):
    async with opened(store) as runtime:
        spend(runtime, 1, key="ci", user="ann", tags={"project": "x", "stage": "dev"})
        spend(runtime, 2, key="ci", user="bob", tags={"project": "x"}, endpoint="b")
        spend(runtime, 4, key="web", user="ann", tags={"project": "y"})
        spend(runtime, 8, tenant=None)
        runtime._bookkeeper.add("2020-01-01", "acme", "m", Usage(cost=16), 1)  # with no labels
        for by in [(), *itertools.combinations(LABELS, 2), LABELS]:
            rows = await divided(runtime, *by)
            assert sum(row.cost for row in rows) == 31, by
            assert sum(row.attempts for row in rows) == 5, by

        async def costs(by, field):
            return [(getattr(row, field), row.cost) for row in await divided(runtime, by)]

        assert await costs("key", "key") == [(None, 24), ("ci", 3), ("web", 4)]
        assert await costs("user", "user") == [(None, 24), ("ann", 5), ("bob", 2)]
        assert await costs("endpoint", "endpoint") == [(None, 16), ("a", 13), ("b", 2)]
        assert await costs("tag:stage", "tags") == [({}, 30), ({"stage": "dev"}, 1)]
        assert await costs("tag", "tags") == [
            ({}, 24),
            ({"project": "x"}, 2),
            ({"project": "x", "stage": "dev"}, 1),
            ({"project": "y"}, 4),
        ]


async def test_no_name_can_stop_the_books(store):
    odd = ["nul\0", "\ud800", "'; DROP TABLE spending; --", '"\\%s :now', "é" * 256]
    long_tenant = "".join(uuid.uuid4().hex for _ in range(200))
    async with opened(store) as runtime:
        for text in [*odd, long_tenant]:
            spend(runtime, 1, tenant=text, user=text, tags={text: text})
        rows = await divided(runtime, "tenant", "user", "tag")
        for text in odd:
            [row] = await runtime._bookkeeper.read(by=f"tag:{text}", tenant=text)
            assert row.cost == 1 and [*row.tags] == [*row.tags.values()] != []
    assert [row.cost for row in rows] == [1] * 6
    assert {row.user for row in rows} == {"nul\\x00", "\\ud800", *odd[2:], "(others)"}


async def test_which_tags_count():
    id, many = uuid.uuid4(), {f"t{number}": "x" for number in range(33)}
    async with opened() as runtime:
        await ask(runtime, tags={"n": 7, "id": id, "thing": object(), "none": None, "empty": ""})
        for tags in (many, {"n": 10**5000}):
            await ask(runtime, tags=tags)
        rows = await divided(runtime, "tag")
    assert [(row.tags, row.attempts) for row in rows] == [
        ({"(others)": "(others)"}, 2),
        ({"id": str(id), "n": "7"}, 1),
    ]


async def test_jobs_do_not_make_a_row_each(tmp_path):
    async with (
        opened() as runtime,
        seawall.open_queue(tmp_path / "jobs.db") as queue,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon((worker := seawall.Worker(runtime, queue)).run)
        for _ in range(3):
            await queue.result(await queue.submit("Hi", tags={"project": "x"}))
        worker.stop()
        await runtime.map([{"q": "a"}, {"q": "b"}], "{q}", tags={"project": "x"})
        [row] = await divided(runtime, "tag")
    assert (row.tags, row.attempts) == ({"project": "x"}, 5)


def test_memory_is_bounded_for_each_tenant_while_nothing_is_reported():
    tally = Tally()
    for number in range(MOST_SHARES + 50):
        tally.attribute("2027-01-01", attempt(user=f"u{number}"), Usage(cost=1))
    tally.attribute("2027-01-01", attempt("quiet", user="u"), Usage(cost=1))
    costs = {(labels.tenant, labels.user): sums.cost for labels, sums in tally.shares.items()}
    assert len(costs) == MOST_SHARES + 2
    assert (costs["acme", "(others)"], costs["quiet", "u"]) == (50, 1)


async def test_a_backlog_is_stored_whole_at_closing(tmp_path):
    async with opened(tmp_path / "s.db") as runtime:
        for number in range(1700):
            spend(runtime, 1, user=f"u{number}")
    async with opened(tmp_path / "s.db") as runtime:
        assert [row.cost for row in await divided(runtime, "user")] == [1] * 1700


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"by": ["team"]}, "not by 'team'"),
        ({"by": "tag:"}, "tag:NAME"),
        ({"since": "yesterday"}, "`since` must be a day"),
        ({"until": "2027-02-30"}, "`until` must be a day"),
        ({"since": "2027-02", "until": "2027-01-31"}, "before it begins"),
    ],
)
async def test_a_bad_question_is_refused(asked, words):
    async with opened() as runtime:
        with pytest.raises(ValidationError, match=words):
            await runtime._bookkeeper.read(**asked)


@pytest.mark.only_on("trio")
async def test_the_command_gives_a_table_json_or_csv(place):
    today, month = time.strftime("%Y-%m-%d", time.gmtime()), time.strftime("%Y-%m", time.gmtime())
    async with opened(place.name) as runtime:
        spend(runtime, 1, key="ci", user="=1+1", tags={"project": 'a,"b"\n\x1b[2J'})
        spend(runtime, 0.00001, key="ci", user="ann")
    named = ("--day", today, "--tenant", "acme", "--model", "m")
    assert place.usage("correct", *named, "--cost", "0.5").returncode == 0
    by = ("--by", "user", "tenant", "key", "tag:project", "--month", month)

    head, *rows = csv.reader(io.StringIO(place.usage(*by, "--csv").stdout))
    assert head[:5] == ["tenant", "user", "key", "tag:project", "attempts"] and head[-1] == "cost"
    assert [[*row[:5], row[-1]] for row in rows] == [
        ["acme", "", "", "", "0", "-0.50001"],
        ["acme", "'=1+1", "ci", 'a,"b"\n\\x1b[2J', "1", "1"],
        ["acme", "ann", "ci", "", "1", "0.00001"],
    ]
    table = place.usage(*by).stdout.splitlines()
    assert len(table) == 5 and "\x1b" not in "".join(table)
    assert table[1].endswith("-$0.5000") and table[-1].endswith(" $0.5000")
    listed = json.loads(place.usage("--by", "tag", "--until", today, "--json").stdout)
    assert [row["tags"] for row in listed] == [{}, {"project": 'a,"b"\n\x1b[2J'}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--month 2027-13", "--month takes a month"),
        ("--month 2027-01 --since 2027-01-05", "not both"),
        ("--json --csv", "not both"),
    ],
)
def test_the_command_refuses_options_that_do_not_fit(arguments, words, request, tmp_path):
    assert words in InSqlite(request, tmp_path).usage(*arguments.split()).stderr


@pytest.mark.only_on("trio")
async def test_labels_that_differ_stay_apart_in_a_spreadsheet(tmp_path):
    users = ["+14155550100", "007", "1-2", "12345", "'=x", "=x", "a\rb", "ab"]
    async with opened(store := str(tmp_path / "s.db")) as runtime:
        for user in users:
            spend(runtime, 1, user=user)
        for tags in ({"a": "1, b=2"}, {"a": "1", "b": "2"}):
            spend(runtime, 1, tags=tags)

    def cells(label):
        out = command(tmp_path, "usage", "--store", store, "--by", label, "--csv")[1]
        return {row[0] for row in [*csv.reader(io.StringIO(out))][1:]} - {""}

    marked = {"'+14155550100", "'007", "'1-2", "''=x", "'=x"}
    assert cells("user") == {*marked, "12345", "a\\x0db", "ab"}
    assert cells("tag") == {"a=1%2C b%3D2", "a=1, b=2"}
