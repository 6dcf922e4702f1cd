"""Hedges come from what an endpoint usually takes, within a budget of tokens paid twice."""

from collections import Counter
from itertools import count
from math import inf

import pytest

from seawall.lab import Answer, Hang, Provider
from tests.support import Stopwatch, classes, running, together

USUAL = Answer("word " * 20, delay=2)


async def warm(runtime, calls=60, **options):
    await together(calls, lambda: runtime.generate("Hi", model="a", **options), 1)


@pytest.mark.parametrize("request_class", ["foreground", "background"])
async def test_a_call_that_never_returns_is_sent_again(virtual_time, request_class):
    async with running({"a": (a := Provider(default=USUAL))}) as runtime:
        await warm(runtime)
        a.script.append(Hang())
        elapsed = Stopwatch()
        reply = await runtime.generate("Hi", request_class=request_class)
    assert (len(reply.attempts), elapsed()) == (2, pytest.approx(5.6, abs=0.2))


async def test_a_quiet_app_leaves_a_hanging_primary_for_its_fallback(virtual_time):
    a = Provider(USUAL, USUAL, default=Hang())
    async with running({"a": a, "b": Provider(default=USUAL)}) as runtime:
        await warm(runtime, 2)
        for _ in range(8):
            elapsed = Stopwatch()
            assert (await runtime.generate("Hi", model="a")).model == "b"
            assert elapsed() < 30


@pytest.mark.parametrize("unlike", [{"reasoning_effort": "high"}, {"max_tokens": 30_000}])
async def test_a_request_of_another_kind_is_not_judged_by_the_rest(virtual_time, unlike):
    async with running({"a": (a := Provider(default=USUAL)), "b": Provider()}) as runtime:
        await warm(runtime)
        a.script.append(Answer("deep", delay=200))
        assert len((await runtime.generate("Hi", model="a", **unlike)).attempts) == 1


async def test_a_turn_to_long_answers_is_not_paid_for_twice(virtual_time):
    async with running({"a": (a := Provider(default=USUAL))}) as runtime:
        await warm(runtime)
        a.default = Answer("word " * 1000, delay=100)
        await together(100, lambda: runtime.generate("Hi"))
    assert len(a.requests) <= 60 + 106


async def test_a_class_that_names_its_own_wait_gets_no_earlier_hedge(virtual_time):
    a, policy = Provider(default=USUAL), classes(foreground={"hedge_after": 100})
    async with running({"a": a, "b": Provider()}, retry_policy=policy) as runtime:
        await warm(runtime)
        a.script.append(Answer("slow", delay=90))
        assert len((await runtime.generate("Hi", model="a")).attempts) == 1


@pytest.mark.parametrize(("streams", "best"), [(False, "a"), (True, "b")])
async def test_a_call_goes_to_the_replica_that_is_quick_for_it(virtual_time, streams, best):
    providers = {
        "a": Provider(default=Answer(["word"] * 10, delay=1)),
        "b": Provider(default=Answer(["word"] * 10, delay=0.1, chunk_delay=1)),
    }
    endpoints, numbers = {name: {"model": "m"} for name in providers}, count()
    async with running(providers, endpoints=endpoints) as runtime:

        async def ask():
            if not streams:
                return (await runtime.generate(f"Q{next(numbers)}")).endpoint
            async with runtime.stream("Hi") as stream:
                return stream.endpoint

        used = Counter(await together(200, ask, 10))
    assert 180 < used[best] < 200


@pytest.mark.parametrize("calls", [1, 20])
async def test_a_first_background_call_that_hangs_reaches_its_fallback(virtual_time, calls):
    async with running({"a": Provider(default=Hang()), "b": Provider(default=USUAL)}) as runtime:
        elapsed, numbers = Stopwatch(), count()
        replies = await together(
            calls,
            lambda: runtime.generate(f"Q{next(numbers)}", model="a", request_class="background"),
        )
    assert {reply.model for reply in replies} == {"b"} and 600 < elapsed() < 900


@pytest.mark.parametrize(("models", "attempts"), [("a", 1), ("abcd", 2)])
async def test_a_very_long_first_call_is_paid_for_twice_at_most(virtual_time, models, attempts):
    providers = {name: Provider(default=Answer("deep", delay=3000)) for name in models}
    async with running(providers) as runtime:
        reply = await runtime.generate("Think", model="a", request_class="background")
    assert (reply.model, len(reply.attempts)) == ("a", attempts)


async def test_an_attempt_that_timed_out_counts_toward_the_fallback_delay(virtual_time):
    a, policy = Provider(default=Hang()), classes(background={"hedge_after": inf})
    async with running({"a": a, "b": Provider()}, retry_policy=policy) as runtime:
        reply = await runtime.generate("Hi", model="a", request_class="background")
    assert [each.model for each in reply.attempts] == ["a", "b"]
