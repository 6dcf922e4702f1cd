"""How long a call should take, and when its silence means something."""

from math import inf

import pytest
from hypothesis import given, strategies as st

from seawall_machines.latency import MANY, UNKNOWN_WAIT, Latency
from tests.machines.support import call, request


def after(*waits, **traits):
    latency = Latency()
    for seconds in waits:
        latency.began(call(request(**traits)), seconds, 0)
    return latency


def send(latency, *times):
    for now in times:
        ticket = call()
        ticket.sent_at = now
        latency.sent(ticket)


def test_an_answer_of_unknown_length_teaches_no_time():
    latency = Latency()
    latency.answered(0, 100, 1, 0, 7)
    assert (latency.typical, latency.expected(False), latency.answered_at) == (0, (0, 0), 7)


def test_longer_answers_are_no_slower_a_pace():
    short, long = Latency(), Latency()
    short.answered(1, 100, 1, 0, 0)
    long.answered(10, 1000, 1, 0, 0)
    assert short.expected(False)[1] == pytest.approx(long.expected(False)[1])


def test_a_stream_is_judged_by_its_first_content():
    latency = after(0.5, is_stream=True)
    latency.answered(30, 100, 1, 0, 0)
    assert latency.expected(is_stream=True) == (0.5, 0.5)


def test_the_pace_follows_a_load_and_the_idle_pace_does_not():
    latency = Latency()
    for seconds, load in [(1, 1)] * 20 + [(5, 50)] * 100:
        latency.answered(seconds, 100, load, load - 1, 0)
    now = latency.typical, latency.expected(False)[1]
    assert (*now, latency.idle().pace) == pytest.approx((5, 0.05, 0.01), rel=0.01)


@given(st.lists(st.floats(0.01, 500), min_size=1, max_size=200))
def test_hardly_any_wait_that_it_has_seen_is_beyond_the_longest(waits):
    longest = after(*waits).longest_wait(call())
    assert sum(wait > longest for wait in waits) <= 0.02 * len(waits)


def test_the_longest_wait_shrinks_with_evidence_and_grows_with_the_prompt():
    few, many = after(10), after(*[10] * 200)
    assert 10 < many.longest_wait(call()) < few.longest_wait(call())
    assert many.longest_wait(call(size=100_000)) > many.longest_wait(call()) + 10


def test_each_kind_has_its_own_wait_and_a_new_kind_is_given_the_longest():
    latency = after(1, kind="chat")
    latency.began(call(request(kind="essay")), 100, 0)
    chat, essay, new = (latency.longest_wait(call(request(kind=k))) for k in ("chat", "essay", 0))
    assert chat < 100 < essay == new


def test_a_long_silence_is_a_hang_only_while_nobody_else_is_answered():
    latency = after(10)
    assert [latency.is_hung(call(), silence, 100) for silence in (10, 100)] == [False, True]
    latency.began(call(), 10, 99)
    assert not latency.is_hung(call(), 100, 100)


def test_before_any_answer_a_rival_shows_how_long_a_call_should_take():
    silence = UNKNOWN_WAIT / 2
    assert [Latency().is_hung(call(), silence, 9, rival) for rival in (inf, 0.1)] == [False, True]


def test_many_silent_calls_are_a_stall_until_the_endpoint_says_anything():
    send(latency := after(1), *[0] * MANY, 19)
    assert latency.stalled_since(20) == 0
    latency.heard()
    assert latency.stalled_since(20) == inf


@pytest.mark.parametrize(
    ("waits", "times"),
    [([1], [0, 19]), ([], [0] * MANY + [19]), ([60], [0] * MANY + [19]), ([1], [0] * MANY)],
    ids=["few calls", "it never answered", "it is always slow", "nothing was sent lately"],
)
def test_other_silences_are_no_stall(waits, times):
    send(latency := after(*waits), *times)
    assert latency.stalled_since(20) == inf


def streaming(count=1):
    return after(*[0.5] * count, is_stream=True), call(request(is_stream=True))


def test_a_pause_that_ended_is_allowed_twice_over_until_it_is_forgotten():
    latency, ticket = streaming()
    assert latency.longest_pause(ticket, 10, None, 0, 0) == 20
    latency.pauses.ended(ticket, 18)
    latency.pauses.ended(ticket, 12)
    assert latency.longest_pause(ticket, 10, None, 0, 0) == 36
    for _ in range(300):
        latency.began(ticket, 0.5, 0)
    assert latency.longest_pause(ticket, 10, None, 0, 0) == 20


def test_a_server_of_ones_own_may_requeue_a_stream_or_stop_for_prompts():
    latency, ticket = after(30, is_stream=True), call(request(is_stream=True))
    assert latency.longest_pause(ticket, 10, None, 0, 0) == 20
    assert latency.longest_pause(ticket, 10, [], 0, 0) == 60
    assert latency.longest_pause(ticket, 10, [call(size=100_000)], 0, 0) == 110


@pytest.mark.parametrize(("between", "longest"), [(2, 160), (30, 20)])
def test_where_many_streams_stall_one_is_waited_for(between, longest):
    latency, ticket = streaming()
    for _ in range(8):
        latency.pauses.streams += between
        latency.pauses.cut(call())
    assert latency.longest_pause(ticket, 20, None, 0, 0) == longest
    assert latency.longest_pause(call(), 20, None, 0, 0) == 20
    latency.pauses.cut(ticket)
    assert latency.longest_pause(call(), 20, None, 0, 1000) == 20


def test_unseen_work_may_take_all_the_output_that_is_allowed():
    latency, ticket = streaming()
    assert latency.longest_work(call(ticket.payload, most=1000), 0.05) == 120
    assert latency.longest_work(ticket, 0.05) == inf
