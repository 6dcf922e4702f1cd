"""Calls are held back only where that buys something."""

from collections import defaultdict
from itertools import pairwise
from statistics import fmean

import pytest

from seawall.lab import Answer, Behaviour, Limit, Provider
from tests.support import Stopwatch, running, together

pytestmark = pytest.mark.slow

CROWDED = {"fail_share": 0.15, "fail_status": 429, "fail_retry_after": 3}


async def steady(runtime, count, rate, **options):
    """Make that many different calls, and give each one's reply and seconds."""
    numbers, results = iter(range(count)), []

    async def call():
        elapsed = Stopwatch()
        results.append((await runtime.generate(f"Call {next(numbers)}", **options), elapsed()))

    await together(count, call, every=1 / rate)
    return results


async def test_429s_from_a_crowded_pool_delay_only_the_calls_that_get_them(virtual_time):
    a = Provider(behaviour=Behaviour(**CROWDED))
    async with running({"a": a}) as runtime:
        results = await steady(runtime, 600, 10, timeout=60)
    assert sum(seconds < 1 for _, seconds in results) > 0.65 * 600
    sent = defaultdict(list)
    for request in a.requests:
        sent[request.body["messages"][0]["content"]].append(request.at)
    gaps = [b - a for each in sent.values() for a, b in pairwise(each)]
    assert len(gaps) > 50 and min(gaps) >= 3


async def test_a_limit_under_such_429s_is_used_and_not_hammered(virtual_time):
    a = Provider(behaviour=Behaviour(**CROWDED, requests=Limit(5)))
    async with running({"a": a}) as runtime:
        elapsed = Stopwatch()
        await steady(runtime, 600, 20, request_class="background")
        assert elapsed() < 1.5 * 600 / 5
    assert len(a.requests) < 1.25 * 600 / 0.85


async def spilling(rate, count, **options):
    """The seconds of each call that a primary with room for 5 a second answered."""
    providers = {"a": Provider(default=Answer("ok", delay=1)), "b": Provider()}
    async with running(providers, endpoints={"a": {"max_concurrency": 5}}) as runtime:
        results = await steady(runtime, count, rate, model="a", fallbacks=["b"], **options)
    return [seconds for reply, seconds in results if reply.model == "a"]


async def test_a_queue_that_never_drains_is_kept_short_and_still_fills_the_endpoint(virtual_time):
    seconds = await spilling(8, 480)
    assert len(seconds) >= 0.98 * 5 * 60 and fmean(seconds) < 1.8


async def test_a_burst_still_waits_for_its_own_model(virtual_time):
    assert len(await spilling(1000, 10)) == 10


async def test_background_work_waits_however_long_the_queue_has_stood(virtual_time):
    assert len(await spilling(8, 80, request_class="background")) == 80
