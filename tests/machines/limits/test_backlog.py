"""The window on a backlog and its working set, against servers that are only a formula."""

from math import inf

import pytest
from msgspec.structs import replace

from seawall_machines.latency import Latency
from seawall_machines.limits.backlog import BacklogWindow
from seawall_machines.limits.working_set import WorkingSet
from seawall_machines.outcome import ANSWERED, Outcome
from seawall_machines.records import Usage
from seawall_machines.ticket import Claim, Cost, Demand
from tests.machines.support import call, claim, prompt, take

PATIENT = replace(claim(400), demand=Demand(0, 0, inf, 400))


def loads(seconds_at, rounds, has_people=False, window=None):
    """The calls that are open in each round, if all of them take `seconds_at` their number."""
    window, now, seen = window or BacklogWindow(Latency(), lambda: False), 0.0, []
    for _ in range(rounds):
        tickets = []
        while len(tickets) < 500 and window.wait(wanted := PATIENT, now) <= 0:
            tickets.append(take(window, wanted, now))
        if has_people:
            take(window, claim(priority=100), now)
        seconds = seconds_at(len(tickets))
        now += seconds
        for ticket in tickets:
            window.observe(Outcome(ticket, ANSWERED, seconds, Usage(400, 100)), now)
        seen.append(len(tickets))
    return seen


def test_a_server_that_never_slows_is_soon_sent_everything():
    seen = loads(lambda _: 1, 7)
    assert seen[0] == 3 and seen[-1] == 500


@pytest.mark.parametrize("slope", [0.02, 0.2])
def test_people_get_a_less_busy_server_than_a_backlog_alone_does(slope):
    def slowdown(has_people):
        seen = loads(lambda calls: 1 + slope * calls, 40, has_people)[20:]
        return 1 + slope * sum(seen) / len(seen)

    assert 1.5 < slowdown(True) < 3.5 < slowdown(False) < 8


def test_a_server_that_slows_for_its_own_reasons_is_not_left_idle():
    window = BacklogWindow(Latency(), lambda: False)
    loads(lambda _: 1, 8, window=window)
    assert loads(lambda _: 10, 8, window=window)[-1] == 500


def turn(task, number):
    payload = prompt(*((task, each) for each in range(number + 1)), tokens=10)
    return Claim(Cost(1, 1000), call(size=1000).demand, payload)


def working(is_hit, rounds=12, tasks=40):
    """Tasks that all return at once. `is_hit` is told how many are in, and which this is."""
    latency, turns, seen = Latency(), [0] * tasks, []
    latency.typical, limiter = 1.0, WorkingSet(latency)
    for step in range(rounds):
        now, tickets = step / 2, {}
        for task in range(tasks):
            if limiter.wait(wanted := turn(task, turns[task]), now) <= 0:
                tickets[task] = take(limiter, wanted, now)
        for task, ticket in tickets.items():
            usage = Usage(1000, 10, 1000 * is_hit(len(tickets), task, step))
            limiter.observe(Outcome(ticket, ANSWERED, 0.5, usage), now + 0.5)
            turns[task] += 1
        seen.append(len(tickets))
    return limiter, seen


def test_tasks_are_kept_to_as_many_as_the_cache_holds():
    _, seen = working(lambda count, _, step: step < 2 or count <= 12, rounds=20)
    assert seen[0] == 40 and 6 <= seen[-1] <= 13


@pytest.mark.parametrize(
    "is_hit",
    [lambda *_: True, lambda *_: False, lambda _, task, step: step < 2],
    ids=["room for all", "no reads reported", "the cache is switched off"],
)
def test_no_task_is_held_back_where_that_buys_nothing(is_hit):
    limiter, seen = working(is_hit, rounds=30)
    assert (limiter.room, seen[-1]) == (inf, 40)


def test_the_room_is_forgotten_once_the_tasks_have_gone():
    limiter, _ = working(lambda count, _, step: step < 2 or count <= 12, rounds=20)
    take(limiter, turn("lone", 0), 50)
    assert limiter.room < inf
    take(limiter, turn("later", 0), 200)
    assert limiter.room == inf
