import pytest

from seawall_machines.config import Price
from seawall_machines.prompts.index import LIFETIME, PrefixIndex
from seawall_machines.prompts.odds import LONE, SHARED, Odds, break_even
from seawall_machines.prompts.tasks import Tasks
from tests.machines.support import Endpoint, call, prompt

CLAUDE = Price(input=1, output=5, cached_input=0.1, cache_write=1.25)


def known(index, payload, now=0):
    return [each.key for each, _ in index.known(call(size=9000).demand, payload, now)]


def test_the_index_keeps_only_so_many_and_only_for_so_long():
    index = PrefixIndex(most=10)
    for number in range(100):
        index.add(prompt("shared", number), 0)
    assert len(index.entries) == 10 and known(index, prompt("shared", 0)) == [hash(("shared",))]
    assert not known(index, prompt("shared", 99), LIFETIME)
    index.add(prompt("other"), LIFETIME)
    assert len(index.entries) == 1


def test_a_call_counts_once_however_often_it_is_tried():
    index, payload = PrefixIndex(), prompt("a")
    for _ in range(3):
        [(_, entry)] = index.add(payload, 0)
    assert (entry.prompts, index.share(entry, 0)) == (1, 0)


@pytest.mark.parametrize("every", [1, 4, 50])
def test_a_prefixs_share_is_of_the_recent_prompts(every):
    index = PrefixIndex()
    for number in range(1001):
        found = index.add(prompt(number % every, number), 0)
    assert index.share(found[-1][1], 0) == pytest.approx(1 / every, abs=0.01)


def test_a_small_call_is_never_outlined():
    endpoint = Endpoint()
    ticket = call(size=511)
    endpoint.admit(ticket, 0)
    endpoint.answer(ticket, 1)
    assert "outline" not in vars(ticket.payload)


def test_a_call_that_leaves_the_queue_takes_its_claim_on_a_prefix_along():
    endpoint, ticket = Endpoint(), call(prompt("a", 1), size=2000)
    endpoint.cache.expect(ticket, 0)
    assert endpoint.view(prompt("a", 2), size=2000).saving.work < 1
    assert endpoint.view(ticket.payload, size=2000).saving.work == 1
    endpoint.withdraw(ticket, 0)
    assert endpoint.view(prompt("a", 2), size=2000).saving.work == 1


@pytest.mark.parametrize(("every", "pays"), [(3, True), (4, False)])
def test_a_write_pays_if_enough_of_its_kind_are_read(every, pays):
    odds = Odds()
    for number in range(600):
        odds.offered(LONE)
        if number % every == 0:
            odds.read(LONE)
    assert (odds.chance(LONE) >= break_even(CLAUDE)) is pays and odds.chance(SHARED) == 1
    assert break_even(Price(input=1, cached_input=0.5)) == 0


def test_examples_that_prompts_share_are_no_task():
    tasks = Tasks()
    assert not tasks.has_begun(prompt("question"))
    turn = prompt("question", "answer", "more", history=2)
    assert tasks.has_begun(turn) and tasks.has_begun(turn)
    rows = [prompt("example", "label", row, history=2) for row in range(4)]
    assert [tasks.has_begun(row) for row in rows] == [True, False, False, False]
