"""What every store of spending does alike, asked directly, so that any day can be today."""

import itertools
from datetime import UTC, datetime

import anyio
import pytest

from seawall.stores import open_store
from seawall.stores.chargeback import Query
from seawall.stores.spending import Report, Request
from seawall_machines.money.labels import MOST_SHARES, Labels
from seawall_machines.money.periods import period_of
from seawall_machines.money.standing import DUST, Ask, credit_for
from seawall_machines.money.tally import Sums

NOTHING = Ask(0, 0, 0, 0, 0)


def period(per, day):
    return period_of(per, datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp())


async def standing(books, member, tenant, usd, ask, per="month", day="2027-01-01"):
    request = Request(tenant, usd, period(per, day), ask)
    [answer] = await books.exchange(Report(member, 1, day, requests=[request]))
    return answer


def report(member, number, shares):
    """Each of the labels is for one attempt, of a cent."""
    totals = {}
    for labels in shares:
        totals.setdefault(labels[:3], Sums()).add(Sums(1, cost=0.01))
    return Report(member, number, "", totals, {each: Sums(1, cost=0.01) for each in shares})


async def test_credit_is_granted_by_the_one_rule(store):
    """Redis must decide inside its script, which therefore repeats `credit_for`."""
    asks = [Ask(keep, need, want, 0, 0) for keep in (0, 2) for need, want in ((3, 3), (3, 6))]
    rooms = (-1, 1, 3 - 4 * DUST, 3 - DUST / 4, 3, 5, 9)
    async with open_store(store).spending() as books:
        for number, (ask, held, room) in enumerate(itertools.product(asks, (0, 4), rooms)):
            tenant, usd = f"t{number}", held + room
            await standing(books, "other", tenant, usd, Ask(held, held, held, 0, 0))
            answer = await standing(books, "me", tenant, usd, ask)
            assert (answer.held, answer.credit) == (held, credit_for(ask, usd, held)), (ask, room)


async def test_processes_that_ask_at_once_are_never_granted_the_same_dollar(store):
    tenants, granted = [f"t{number}" for number in range(20)], []

    async def process(name, order):
        async with open_store(store).spending() as books:
            for round in range(10):
                names = [f"{round}{each}" for each in tenants[::order]]
                asks = [
                    Request(n, 3, period("day", "2027-01-01"), Ask(0, 1, 1, 0, 0)) for n in names
                ]
                totals = {("2027-01-01", each, "m"): Sums(1) for each in tenants[::order]}
                answers = await books.exchange(
                    Report(name, round + 1, "2027-01-01", totals, {}, asks)
                )
                granted.extend(n for n, each in zip(names, answers, strict=True) if each.credit)

    async with anyio.create_task_group() as tasks:
        for number in range(6):
            tasks.start_soon(process, f"p{number}", (1, -1)[number % 2])
    assert sorted(granted) == sorted([f"{n}{each}" for n in range(10) for each in tenants] * 3)
    async with open_store(store).spending() as books:
        assert [row.attempts for row in await books.read(Query())] == [60] * 20


async def test_a_week_runs_from_monday_across_the_end_of_a_year(place):
    days = {"2026-12-27": 1, "2026-12-28": 2, "2026-12-31": 4, "2027-01-03": 8, "2027-01-04": 16}
    totals = {(day, "t", "m"): Sums(cost=usd) for day, usd in days.items()}
    async with open_store(place.name).spending() as books:
        await books.exchange(Report("me", 1, "", totals))
        asked = [("week", "2026-12-28"), ("week", "2027-01-03"), ("week", "2027-01-04")]
        asked += [("month", "2026-12-01"), ("month", "2027-01-31"), ("day", "2026-12-31")]
        booked = [(await standing(books, "me", "t", 99, NOTHING, *each)).booked for each in asked]
        assert booked == [14, 14, 16, 7, 24, 4]

        await standing(books, "dead", "acme", 99, Ask(0, 5, 5, 3, 0), "week", "2026-12-30")
        place.silence_the_dead()
        answers = [await standing(books, "me", "acme", 99, NOTHING, *each) for each in asked]
        assert [each.forfeited for each in answers] == [3, 3, 0, 3, 0, 0]


async def test_a_report_that_is_sent_again_counts_once(store):
    async with open_store(store).spending() as books:
        for number in (1, 1, 2, 1):
            await books.exchange(report("me", number, [Labels("2027-01-01", "t", "m", user="u")]))
        [row] = await books.read(Query(by=("user",)))
    assert (row.user, row.attempts, row.cost) == ("u", 2, 0.02)


async def test_a_range_counts_both_its_ends(store):
    days = ("2026-12-31", "2027-01-01", "2027-01-31", "2027-02-01")
    async with open_store(store).spending() as books:
        shares = [Labels(day, tenant, "m", user="u") for day in days for tenant in ("a", "a/é")]
        await books.exchange(report("me", 1, shares))
        for by in (["day"], ["day", "user"]):
            for since, until, found in [
                ("2027-01", "2027-01", days[1:3]),
                (None, "2027-01-01", days[:2]),
                ("2027-01-31", None, days[2:]),
                ("2027", "2027", days[1:]),
            ]:
                for tenant in ("a", "a/é"):
                    rows = await books.read(Query.of(since, until, by, tenant))
                    assert [(row.day, row.attempts) for row in rows] == [(day, 1) for day in found]


@pytest.mark.only_on("trio")
async def test_a_tenants_rows_are_bounded_over_all_processes_and_lose_no_money(store):
    def shares(users, tenant="loud", day="2027-01-01", tags="{}"):
        return [Labels(day, tenant, "m", "e", "k", f"u{each}", tags) for each in users]

    async with open_store(store).spending() as books:
        await books.exchange(report("one", 1, shares(range(MOST_SHARES - 1))))
        await books.exchange(report("two", 1, shares(range(MOST_SHARES - 2, MOST_SHARES + 3))))
        later = shares([0], tags='{"p":"x"}') + shares([0], "quiet") + shares([0], day="2027-01-02")
        await books.exchange(report("two", 2, [*later, Labels("2027-01-01", "loud", "m", "new")]))
        rows = await books.read(Query.of(by=["day", "tenant", "user"]))
        by_tag = await books.read(Query.of(until="2027-01-01", by=["key", "tag:p"], tenant="loud"))
    attempts = {(row.day[-1], row.tenant, row.user): row.attempts for row in rows}
    assert len(rows) == MOST_SHARES + 4 and sum(attempts.values()) == MOST_SHARES + 8
    assert attempts["1", "loud", "(others)"] == 4
    assert attempts["1", "loud", f"u{MOST_SHARES - 2}"] == 2
    assert attempts["1", "quiet", "u0"] == attempts["2", "loud", "u0"] == 1
    assert [(row.key, row.tags, row.attempts) for row in by_tag] == [
        (None, {}, 1),
        ("k", {}, MOST_SHARES + 4),
        ("k", {"p": "(others)"}, 1),
    ]
