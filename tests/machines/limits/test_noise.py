"""Telling a run of rejections that shows a limit from those that come at random."""

from random import Random

import pytest

from seawall_machines.limits.noise import Noise
from tests.machines.support import seeded


def limits_seen(noise, share, numbers, rng):
    seen = 0
    for number in numbers:
        noise.sent()
        if rng.random() < share:
            seen += not noise.explains(number, True, 0)
    return seen


@seeded
@pytest.mark.parametrize("share", [0.05, 0.15, 0.25])
def test_random_rejections_are_measured_and_seldom_pass_for_a_limit(seed, share):
    noise = Noise(0)
    assert limits_seen(noise, share, range(1, 1001), Random(seed)) <= 20 * share
    assert noise.share == pytest.approx(share, abs=0.08)


@pytest.mark.parametrize(("every", "run"), [(20, 3), (7, 6), (3, 11)])
def test_the_more_noise_there_is_the_longer_a_run_it_takes(every, run):
    noise = Noise(0)
    for number in range(1, 1001):
        noise.sent()
        assert number % every or noise.explains(number, True, 0)
    explained = [noise.explains(number, True, 0) for number in range(1010, 1030)]
    assert explained.index(False) + 1 == pytest.approx(run, abs=1)


@seeded
def test_rejections_that_come_back_out_of_order_make_no_run(seed):
    noise, numbers = Noise(0), [*range(5, 200, 5)]
    for _ in range(200):
        noise.sent()
    Random(seed).shuffle(numbers)
    assert all(noise.explains(number, True, 0) for number in numbers)


@pytest.mark.parametrize("have_failed", [False, True])
def test_only_calls_that_got_through_break_a_run(have_failed):
    noise, explained = Noise(0), []
    for number in range(1, 40):
        if number % 3 == 0:
            explained.append(noise.explains(number, False, 0))
        elif have_failed:
            noise.disregard(number)
    assert all(explained) is not have_failed


def test_rejections_above_the_measured_rate_do_not_count_as_noise():
    noise = Noise(0)
    for number in range(1, 1001):
        noise.sent()
        assert number % 10 or noise.explains(number, False, number)
    assert (noise.share, noise.seen_at) == (0.05, 0)
