"""The rate controller as a whole: its phases, and what it makes of a provider."""

from math import inf
from random import Random

import pytest

from seawall_machines.limits.pace import Pace, PaceTuning, Phase, Rejection
from tests.machines.support import claim, granted, seeded, send, settle, take, used


def flood(accepts, calls, size=None):
    """Send as fast as is allowed. Gives the times of the calls that were accepted."""
    pace, now, accepted = Pace(0), 0.0, []
    for number in range(1, calls + 1):
        now, _ = send(pace, claim(size or 0, has_waited=True), now)
        if accepts(now):
            accepted.append(now)
        else:
            now += pace.reject(Rejection(number, number, size, waiting=calls), now) or 0
    return accepted


def limited(rate, depth):
    level, at = depth, 0.0

    def accepts(now):
        nonlocal level, at
        level, at = min(depth, level + (now - at) * rate), now
        fits = level >= 1
        level -= fits
        return fits

    return accepts


def test_rejections_move_it_through_its_phases():
    pace = Pace(0)
    assert (pace.phase, pace.rate(used(1))) == (Phase.SLOW_START, inf)
    for number, phase in [(5, Phase.ADAPTING), (6, Phase.BACKING_OFF), (20, Phase.ADAPTING)]:
        pace.reject(Rejection(number, number, None, 1), number)
        assert pace.phase is phase and pace.rate(used(1)) < inf
    pace.forget(30)
    assert (pace.phase, pace.rate(used(1))) == (Phase.SLOW_START, inf)


@pytest.mark.parametrize("was_rejected", [False, True])
def test_an_answer_makes_room_only_in_slow_start(was_rejected):
    pace = Pace(0)
    if was_rejected:
        pace.reject(Rejection(5, 5, None, 1), 0)
    while pace.wait(claim(), 0) <= 0:
        take(pace, claim())
    settle(pace, granted(claim()))
    assert (pace.wait(claim(), 0) > 0) is was_rejected


def test_calls_that_were_already_on_their_way_do_not_lengthen_the_pause():
    pace = Pace(0)
    assert [pace.reject(Rejection(number, 9, None, 0.1), 0) for number in range(5, 10)] == [0.1] * 5
    assert pace.phase is Phase.ADAPTING


def test_pauses_grow_to_a_ceiling_while_nothing_gets_through():
    pace = Pace(0, tuning=PaceTuning(longest_pause=4))
    pauses = [pace.reject(Rejection(number, number, None, None), 0) for number in range(1, 10)]
    assert pauses == sorted(pauses) and (pauses[0], pauses[-1]) == (0.25, 4)


def test_a_hint_is_trusted_until_it_proves_too_short():
    pace = Pace(0)
    assert [pace.reject(Rejection(number, number, None, 0.01), 0) for number in (5, 6)] == [
        0.01,
        0.25,
    ]


@seeded
@pytest.mark.parametrize("size", [None, 500])
def test_it_finds_a_limit_that_nobody_stated(seed, size):
    rng = Random(seed)
    rate = rng.uniform(2, 100)
    accepted = flood(limited(rate, rate * rng.uniform(1, 5)), 2000, size)
    assert len(accepted) > 0.9 * 2000
    assert 1000 / (accepted[-1] - accepted[-1001]) > 0.9 * rate


@seeded
def test_rejections_at_random_do_not_bring_it_to_a_crawl(seed):
    rng = Random(seed)
    accepted = flood(lambda _: rng.random() > 0.05, 2000)
    assert len(accepted) / accepted[-1] > 20


@seeded
@pytest.mark.parametrize("size", [None, 500])
@pytest.mark.parametrize("is_real", [False, True])
def test_random_rejections_soon_pause_nobody_unless_they_have_a_known_cause(seed, size, is_real):
    pace, now, pauses, rng = Pace(0), 0.0, [], Random(seed)
    for number in range(1, 1001):
        now, _ = send(pace, claim(size or 0, has_waited=True), now)
        if rng.random() < 0.1:
            pauses.append(pace.reject(Rejection(number, number, size, 3, is_real, waiting=9), now))
            now += pauses[-1] or 0
    assert pauses[0] == 3
    assert None not in pauses if is_real else pauses.count(None) > 0.9 * len(pauses)


def test_a_rate_that_only_one_tenant_has_met_holds_no_other():
    pace = Pace(0)
    pace.reject(Rejection(5, 5, hint=1, tenant="a"), 0)
    take(pace, claim(tenant="a"))
    assert pace.wait(claim(tenant="a"), 0) > 0 >= pace.wait(claim(tenant="b"), 0)
    pace.reject(Rejection(9, 9, hint=1, tenant="b"), 0)
    take(pace, claim(tenant="b"))
    assert pace.wait(claim(tenant="c"), 0) > 0


@seeded
def test_it_finds_a_limit_on_tokens_from_calls_of_very_different_sizes(seed):
    rng, rate, depth = Random(seed), 3000, 60_000
    pace, now, level, at, rejected = Pace(0), 0.0, depth, 0.0, 0
    for number in range(1, 1001):
        size = round(100 * 500 ** rng.random())
        now, _ = send(pace, claim(size, has_waited=True), now)
        level, at = min(depth, level + (now - at) * rate), now
        if level >= size:
            level -= size
        else:
            rejected += 1
            now += pace.reject(Rejection(number, number, size, (size - level) / rate), now) or 0
    assert rejected < 70
