from collections import Counter
from math import inf
from random import Random

import pytest

from seawall_machines.admission.fairness import QueueTuning
from seawall_machines.admission.queue import LaneKey, Queue
from tests.machines.support import call, seeded


def join(queue, priority=0, member=None, has_failed=False, is_hedge=False):
    ticket = call(priority=priority)
    ticket.is_hedge = is_hedge
    queue.add(ticket, LaneKey(ticket.rank, member, has_failed, False, 0))
    return ticket


def serve(queue, is_newest_first=False):
    queue.serve(ticket := queue.head([*queue.lanes.values()], lambda _: is_newest_first))
    return ticket


def test_the_highest_priority_goes_first_then_a_hedge_and_then_the_oldest():
    queue = Queue()
    low, hedge = join(queue), join(queue, is_hedge=True)
    first, second = join(queue, 1), join(queue, 1)
    assert [serve(queue) for _ in range(4)] == [first, second, hedge, low]


@pytest.mark.parametrize(("is_newest_first", "step"), [(False, 1), (True, -1)])
def test_the_order_takes_no_notice_of_lanes(is_newest_first, step):
    queue = Queue()
    tickets = [join(queue, member=member) for member in "xyyxzx"]
    assert [serve(queue, is_newest_first) for _ in tickets] == tickets[::step]


def test_a_request_that_has_failed_is_not_among_the_newest():
    queue = Queue()
    old, new, failed = join(queue), join(queue), join(queue, has_failed=True)
    assert [serve(queue, is_newest_first=True) for _ in range(3)] == [new, old, failed]


@pytest.mark.parametrize(("turn", "shares"), [(20, [2, 2, 76]), (4, [10, 10, 60])])
def test_no_priority_starves(turn, shares):
    queue = Queue(QueueTuning(lower_turn=turn))
    for priority in [0, 1, 2] * 100:
        join(queue, priority)
    served = Counter(serve(queue).demand.priority for _ in range(80))
    assert [served[priority] for priority in range(3)] == shares


@seeded
def test_its_counts_match_its_calls_whatever_happens(seed):
    rng, queue, waiting = Random(seed), Queue(), []
    for _ in range(200):
        if not waiting or rng.random() < 0.55:
            waiting.append(join(queue, rng.randint(0, 3), rng.choice("xy")))
        elif rng.random() < 0.5:
            waiting.remove(serve(queue, rng.random() < 0.5))
        else:
            queue.discard(gone := waiting.pop(rng.randrange(len(waiting))))
            queue.discard(gone)
        assert set(queue.lane_of) == set(waiting) and queue.order.size == len(waiting)
        sizes = [(key.rank, lane.size) for key, lane in queue.lanes.items()]
        ahead = sum(each.demand.priority >= 2 for each in waiting)
        assert queue.ahead_of(call(priority=2).demand, sizes) == ahead


@pytest.mark.parametrize(("late", "run"), [(0.1, 0), (0.26, 2), (0.5, 16), (inf, 0)])
def test_begun_tasks_pass_more_new_ones_the_longer_they_have_waited(late, run):
    queue, new, begun = Queue(), [call() for _ in range(50)], [call() for _ in range(50)]
    for ticket in new + begun if late < inf else begun + new:
        queue.add(ticket, LaneKey(0, None, 0, False, 0, ticket in begun))
    served = []
    for _ in range(2 * run + 2):
        queue.serve(ticket := queue.head([*queue.lanes.values()], lambda _: late))
        served.append(ticket in begun)
    assert served == ([True] * run + [False]) * 2


def test_a_call_that_moves_to_another_lane_keeps_its_place():
    queue = Queue()
    first, second = join(queue), join(queue)
    queue.move(first, queue.lane_of[first].key._replace(holder=object()))
    assert [serve(queue), serve(queue)] == [first, second] and not queue.order.size
