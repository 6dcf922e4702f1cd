"""An endpoint that sheds some calls and answers the rest is worth trying again."""

from collections import Counter
from itertools import count, cycle
from random import Random

import pytest

import seawall
from seawall.lab import Answer, Fail, Provider
from tests.support import Stopwatch, outcome, running, together


def shedding(share, cursed="cursed"):
    rng = Random(1)

    def step(request):
        is_shed = rng.random() < share or cursed in request.prompt
        return Fail(529) if is_shed else Answer("ok", delay=1)

    return Provider(default=step)


def asking(runtime, **options):
    numbers = count()
    return lambda: runtime.generate(f"Q{next(numbers)}", model="a", **options)


def answered(results):
    return sum(isinstance(each, seawall.Reply) for each in results)


@pytest.mark.parametrize("every", [0, 0.5])
@pytest.mark.parametrize("share", [0.3, 0.6])
@pytest.mark.slow
async def test_with_nowhere_else_to_go_every_call_is_answered(virtual_time, share, every):
    a = shedding(share)
    async with running({"a": a}) as runtime:
        assert answered(await together(200, asking(runtime), every)) == 200
    assert len(a.requests) < 1.2 * 200 / (1 - share)


async def test_a_number_of_retries_that_the_user_wrote_holds(virtual_time):
    async with running({"a": shedding(0.6)}, fallback={"num_retries": 3}) as runtime:
        results = await together(100, asking(runtime), 0.5)
    assert max(len(each.attempts) for each in results) == 4 and answered(results) < 100


async def test_a_healthy_fallback_takes_over_after_the_usual_retries(virtual_time):
    async with running({"a": shedding(0.6), "b": Provider()}) as runtime:
        replies = await together(100, asking(runtime), 0.5)
    assert max(len(reply.attempts) for reply in replies) <= 5


async def test_a_request_that_alone_is_shed_gets_no_more_tries(virtual_time):
    async with running({"a": shedding(0)}) as runtime:
        await together(20, asking(runtime))
        assert len((await outcome(runtime.generate("cursed"))).attempts) == 4


@pytest.mark.slow
async def test_probes_follow_the_calls_that_wait_out_an_outage(virtual_time):
    elapsed = Stopwatch()
    a = Provider(default=lambda _: Fail(503) if elapsed() < 100 else Answer("ok"))
    async with running({"a": a}) as runtime:
        await together(550, asking(runtime, timeout=10), 0.2)
    during = [at for at in a.arrivals if at < 100]
    assert len(during) <= 50 and a.arrivals[len(during)] < 104


async def test_a_429_between_529s_does_not_end_a_call(virtual_time):
    unlucky, others = [*[Fail(529)] * 4, Fail(429, retry_after=1), Fail(529)], count()

    def step(request):
        if request.prompt == "unlucky":
            return unlucky.pop(0) if unlucky else Answer("ok")
        return Answer("ok") if next(others) % 3 else Fail(529)

    async with running({"a": Provider(default=step)}) as runtime:
        await together(20, asking(runtime), 1)
        assert len((await runtime.generate("unlucky")).attempts) == 7


async def test_a_request_that_meets_529s_and_429s_by_turns_still_ends(virtual_time):
    doom, others = cycle([Fail(529), Fail(429, retry_after=1)]), count()

    def step(request):
        if request.prompt == "doomed":
            return next(doom)
        return Answer("ok") if next(others) % 3 else Fail(529)

    async with running({"a": Provider(default=step)}) as runtime:
        await together(20, asking(runtime), 1)
        error = await outcome(runtime.generate("doomed", request_class="background"))
    assert isinstance(error, seawall.AgentError) and 4 < len(error.attempts) <= 50


@pytest.mark.slow
async def test_an_endpoint_that_comes_and_goes_costs_less_after_its_first_outage(virtual_time):
    elapsed = Stopwatch()
    a = Provider(default=lambda _: Fail(503) if elapsed() % 20 >= 12 else Answer("ok", delay=1))
    async with running({"a": a}) as runtime:
        assert answered(await together(240, asking(runtime), 0.5)) == 240
    first, *later = Counter(at // 20 for at in a.arrivals if at % 20 >= 12).values()
    assert len(later) == 5 and max(later) <= 5 < first
