"""Limits on tokens, counted as the provider counts them."""

import anyio
import msgspec
import pytest

from seawall import Usage, lab
from seawall.lab import Answer, Provider
from tests.support import Stopwatch, outcome, running, together

OPENING = {"role": "user", "content": "word" * 10_000}


def turns(count):
    later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
    return [OPENING, *later * count]


def times(provider):
    return [round(request.at - provider.requests[0].at) for request in provider.requests]


def limited(provider, **limits):
    return running({"a": provider}, endpoints={"a": limits})


def answer(*usage, **more):
    return Answer("ok", delay=1, usage=Usage(*usage, **more))


@pytest.mark.parametrize(
    ("key", "sent_at"),
    [("input_tokens_per_minute", [0, 0, 0]), ("output_tokens_per_minute", [0, 1, 60])],
)
async def test_input_and_output_are_limited_apart(virtual_time, key, sent_at):
    a = Provider(default=answer(1, 40))
    async with limited(a, **{key: 100}) as runtime:
        await together(3, lambda: runtime.generate("Hi", max_tokens=60, request_class="background"))
    assert times(a) == sent_at


async def test_a_call_that_may_write_more_than_the_limit_fails_at_once(virtual_time):
    async with limited(Provider(), output_tokens_per_minute=100) as runtime:
        error = await outcome(runtime.generate("Hi", max_tokens=101))
    assert error.subtype == "request_too_large" and "output_tokens_per_minute" in error.message


@pytest.mark.parametrize("session", [None, "one"])
@pytest.mark.parametrize("key", ["tokens_per_minute", "input_tokens_per_minute"])
@pytest.mark.parametrize(
    ("dialect", "written", "sent_at"),
    [("anthropic", 10_000, [0, 1, 2]), ("openai", 0, [0, 60, 120])],
)
async def test_cache_reads_count_only_where_the_provider_counts_them(
    virtual_time, dialect, written, sent_at, key, session
):
    a = Provider(answer(10_000, 1, cache_write_tokens=written), default=answer(10_005, 1, 10_000))
    async with limited(a, dialect=dialect, **{key: 15_000}) as runtime:
        for count in range(3):
            await runtime.generate(
                turns(count), max_tokens=10, session=session, request_class="background"
            )
    assert times(a) == sent_at


@pytest.mark.parametrize(("idle", "sent_at"), [(200, [0, 201, 202]), (400, [0, 401, 461])])
async def test_a_prompt_is_not_expected_to_stay_cached_for_long(virtual_time, idle, sent_at):
    a = Provider(default=answer(10_000, 1, cache_write_tokens=10_000))
    options = {"max_tokens": 10, "request_class": "background"}
    async with limited(a, dialect="anthropic", input_tokens_per_minute=15_000) as runtime:
        await runtime.generate(turns(0), **options)
        await anyio.sleep(idle)
        await runtime.generate("else" * 10_000, **options)
        await runtime.generate(turns(1), **options)
    assert times(a) == sent_at


async def test_after_a_cache_miss_whole_prompts_are_reserved_again(virtual_time):
    a = Provider(default=answer(10_000, 1, cache_write_tokens=10_000))
    async with limited(a, dialect="anthropic", input_tokens_per_minute=25_000) as runtime:
        for count in range(3):
            await runtime.generate(turns(count), max_tokens=10, request_class="background")
    assert times(a) == [0, 1, 60]


async def test_the_characters_in_a_token_are_learned(virtual_time):
    a = Provider(default=answer(30_000, 1))  # three times the first guess
    async with limited(a, input_tokens_per_minute=70_000) as runtime:
        await runtime.generate(turns(0))
        await together(3, lambda: runtime.generate(turns(0), request_class="background"))
    assert times(a) == [0, 1, 60, 61]


async def test_small_calls_pass_a_large_one_but_cannot_starve_it(virtual_time):
    a = Provider(answer(600, 1), default=answer(100, 1))
    async with limited(a, input_tokens_per_minute=1000) as runtime:
        await runtime.generate("word" * 599)
        large, small = [], []

        async def call(size, waits):
            elapsed = Stopwatch()
            await runtime.generate("word" * size, request_class="background")
            waits.append(round(elapsed()))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, 799, large)
            for _ in range(60):
                await anyio.sleep(3)
                tasks.start_soon(call, 99, small)
    assert small[0] == 1 and 59 < large[0] <= 125


@pytest.mark.parametrize(
    "limits",
    [
        {"like": "anthropic", "output_tpm": 10_000, "rpm": 600, "enforced_over": 1},
        {"like": "openai", "tpm": 200_000},
        {"like": "azure", "tpm": 210_000},
        {"like": "bedrock", "tpm": 70_000},
    ],
)
@pytest.mark.slow
def test_a_batch_keeps_to_a_limit_that_it_was_not_told_of(limits):
    load = {"burst": 400, "prompt_tokens": 200, "max_tokens": 2000, "request_class": "background"}
    given = {"duration": 3600, "providers": {"a": {"output_tokens": 100} | limits}, "loads": [load]}
    result = lab.run_scenario(msgspec.convert(given, lab.Scenario))
    assert result.answered == 400 and result.calls_per_answer < 1.15
    assert result.ideal_time / result.finish_time > 0.9


@pytest.mark.slow
def test_a_slow_batch_learns_the_rate_where_the_headers_keep_misleading_it():
    load = {"burst": 85, "prompt_tokens": 200, "max_tokens": 1000, "request_class": "background"}
    provider = {"like": "openai", "tpm": 10_000, "first_token": 1, "per_output_token": 0.04}
    provider |= {"output_tokens": [5, 500], "noise": 0.2}
    given = {"duration": 3600, "providers": {"a": provider}, "loads": [load]}
    for seed in range(3):
        result = lab.run_scenario(msgspec.convert(given, lab.Scenario), seed=seed)
        assert result.answered == 85 and result.calls_per_answer < 1.2
        assert result.ideal_time / result.finish_time > 0.9


async def test_turns_are_not_held_back_for_being_slower_than_a_cache_write(virtual_time):
    """Each answer takes a second, so by the token the first is far faster than the rest."""
    a = Provider(
        answer(100_000, 50, cache_write_tokens=100_000), default=answer(100_005, 50, 100_000)
    )
    async with limited(a, dialect="anthropic", hosted=True) as runtime:
        await runtime.generate(turns(0))
        for _ in range(4):
            elapsed = Stopwatch()
            await together(8, lambda: runtime.generate(turns(1), request_class="background"))
            assert round(elapsed()) == 1


async def test_a_declared_limit_holds_when_short_answers_give_way_to_long_ones(virtual_time):
    a = Provider(*[answer(1, 1)] * 20, default=answer(1, 400))
    options = {"max_tokens": 400, "request_class": "background"}
    async with limited(a, dialect="anthropic", tokens_per_minute=1000) as runtime:
        for _ in range(20):
            await runtime.generate("Hi", **options)
        await together(4, lambda: runtime.generate("Hi", **options))
    assert [at < 80 for at in times(a)[20:]] == [True, True, False, False]
