"""Sessions, tenants and processes, and what the ideal and the plain client make of them."""

import time
from contextlib import asynccontextmanager
from functools import partial

import anyio
import msgspec
import pytest

from seawall import AgentError
from seawall.lab import (
    Answer,
    Fail,
    Hang,
    Provider,
    Reset,
    Scenario,
    SimulatedTransport,
    Stage,
    backoff_client,
    run_scenario,
    seawall_client,
)

SECOND = {"round_trip": 0, "first_token": 1, "per_output_token": 0, "output_tokens": 100}
ONE = {"burst": 1}


def scenario(behaviour, *loads, duration=100, second=None, **fields):
    providers = {"primary": SECOND | behaviour} | ({"second": SECOND | second} if second else {})
    return msgspec.convert(
        {"duration": duration, "providers": providers, "loads": loads, **fields}, Scenario
    )


@asynccontextmanager
async def never_answers(stage):
    yield lambda call: anyio.sleep_forever()


@asynccontextmanager
async def eager(stage):
    """It asks again and again, and so gets whatever can be had."""

    async def send(call):
        while True:
            try:
                return await once(call)
            except AgentError:
                await anyio.sleep(0.5)

    async with backoff_client(stage, retries=0) as once:
        yield send


@pytest.mark.parametrize(
    ("behaviour", "attainable"),
    [
        ({"like": "openai", "tpm": 6000}, 6 + 9),
        ({"like": "azure", "tpm": 6000}, 5 * 2),
        ({"like": "azure", "rpm": 12}, 2 * 10),
        ({"like": "anthropic", "input_tpm": 1500}, 5 + 8),
        ({"like": "anthropic", "output_tpm": 600, "rpm": 30, "enforced_over": 1}, 16),
        ({"like": "bedrock", "tpm": 6000}, 19),
    ],
)
@pytest.mark.slow
def test_the_attainable_is_what_each_provider_gives(behaviour, attainable):
    given = scenario(behaviour, {"burst": 25, "prompt_tokens": 300, "max_tokens": 1000})
    result = run_scenario(given, client=eager)
    assert result.answered == result.attainable == attainable


def test_the_attainable_of_a_batching_server_counts_its_prompts():
    server = {"like": "vllm", "slots": 4, "batch_slowdown": 1 / 3, "per_prompt_token": 0.001}
    given = scenario(server, {"burst": 200, "prompt_tokens": 500})  # a second for each call
    result = run_scenario(given, client=backoff_client)
    assert result.attainable == pytest.approx(100, abs=1)
    assert 96 <= result.answered <= result.attainable + 1


@pytest.mark.slow
def test_models_on_one_account_share_what_is_attainable():
    limit = {"like": "anthropic", "rpm": 6, "account": "org"}
    given = scenario(limit, {"burst": 20}, {"burst": 20, "model": "second"}, second=limit)
    result = run_scenario(given, client=eager)
    assert result.answered == result.attainable == 6 + 9
    with pytest.raises(msgspec.ValidationError, match="differ in their limits"):
        scenario(limit, {"burst": 1}, second=limit | {"rpm": 7})


@pytest.mark.parametrize("client", [seawall_client, backoff_client])
def test_a_session_waits_for_each_answer_and_reads_its_cache(client):
    limit = {"like": "anthropic", "input_tpm": 6_000_000, "per_prompt_token": 0.001}
    load = {"burst": 1, "turns": 20, "prompt_tokens": 9000, "turn_tokens": 1000, "pause": 3}
    result = run_scenario(scenario(limit, load, duration=58), client=client)
    # The first answer comes after 10 s, and then one every 3 + 2 s.
    assert (result.answered, result.attainable) == (10, 10)
    assert result.failures == {"NOT_REACHED": 10}
    assert result.classes["foreground"].p50 == pytest.approx(2)
    assert result.tokens == result.tokens_answered == sum(range(9100, 19_100, 1000))


@pytest.mark.parametrize(("hints", "share"), [(True, 0.4), (False, 0)])
def test_only_turns_with_hints_ask_to_be_cached(hints, share):
    load = {"burst": 2, "turns": 2, "prompt_tokens": 2000, "turn_tokens": 1000, "hints": hints}
    given = scenario({"like": "anthropic"}, load)
    assert {call.session for call in given.calls(0)} == ({"0", "1"} if hints else {None})
    assert run_scenario(given, client=backoff_client).cached_share == share


@pytest.mark.parametrize(("room", "least", "most"), [(None, 0.85, 0.95), (5000, 0.15, 0.35)])
def test_documents_are_cached_as_far_as_there_is_room(room, least, most):
    server = {"like": "vllm", "first_token": 0.01, "per_prompt_token": 1e-6, "cache_tokens": room}
    load = {"rate": 1, "documents": 4, "document_tokens": 4096, "deadline": 9}
    result = run_scenario(scenario(server, load, duration=60), client=backoff_client)
    assert least < result.cached_share < most
    assert result.tokens == result.offered * (4096 + 50 + 100)


def test_a_random_failure_can_ask_for_a_wait():
    failing = {"fail_status": 429, "fail_retry_after": 7}
    given = scenario(failing | {"phases": [{"start": 0, "end": 1, "set": {"fail_share": 1}}]}, ONE)
    assert run_scenario(given, client=backoff_client).p50 == pytest.approx(7 + 1)


def test_headers_that_give_instants_leave_a_run_repeatable():
    given = scenario({"like": "anthropic", "rpm": 20}, {"rate": 1, "deadline": 10})
    real = time.time
    assert run_scenario(given) == run_scenario(given)
    assert time.time is real


def test_processes_take_calls_in_turn_and_tenants_are_drawn():
    seen = []

    @asynccontextmanager
    async def noting(stage):
        async def send(call):
            seen.append((stage.seed, call.tenant))

        yield send

    many = {"name": "many", "burst": 90, "tenant": "t", "tenants": 3}
    given = scenario({}, many, {"burst": 5, "process": 0}, processes=3)
    result = run_scenario(given, client=noting)
    seeds = [seed for seed, _ in seen]
    assert sorted(map(seeds.count, set(seeds))) == [30, 30, 35]
    assert {tenant for _, tenant in seen} == {"t-0", "t-1", "t-2", None}
    assert {name: part.answered for name, part in result.loads.items()} == {"many": 90}


def test_seawall_runs_a_scenario_with_tenants_and_a_limit_group():
    config = {"endpoints": {"primary": {"limit_group": "org"}}}
    given = scenario({}, {"burst": 4, "tenant": "t"}, processes=2, config=config)
    assert run_scenario(given).answered == 4


async def sends(*script, dialect="openai", stream=False, **options):
    """When the plain client sent each request, and whether it got an answer."""
    config = {"endpoints": {"primary": {"dialect": dialect}}}
    given = scenario({}, {"burst": 1, "stream": stream}, config=config)
    provider, answered = Provider(*script), True
    stage = Stage(given.config_at({"primary": "http://a"}), SimulatedTransport({"a": provider}), 0)
    async with backoff_client(stage, **options) as send:
        try:
            await send(given.calls(0)[0])
        except AgentError:
            answered = False
    assert provider.requests[0].path.endswith("messages") == (dialect == "anthropic")
    return provider.arrivals, answered


@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
async def test_the_plain_client_retries_as_the_sdk_does(virtual_time, dialect):
    play = partial(sends, dialect=dialect)
    times, answered = await play(*[Fail(529)] * 3)
    assert len(times) == 3 and not answered
    times, answered = await play(*[Fail(503)] * 10, retries=10)
    for n, longest in enumerate([0.5, 1, 2, 4, 8, 8, 8, 8, 8, 8]):
        assert 0.75 * longest <= times[n + 1] - times[n] <= longest
    assert answered
    hinted = Fail(429, retry_after=9, headers={"retry-after-ms": "250"}), Fail(429, retry_after=7)
    assert (await play(*hinted))[0] == pytest.approx([0, 0.25, 7.25])
    assert (await play(Hang()))[0] == pytest.approx([0, 600.4], abs=0.11)
    declined = Fail(503, headers={"x-should-retry": "false"})
    for final in Fail(400), Fail(429, retry_after=121), declined:
        assert await play(final) == ([0], False)
    assert await play(Answer("a", then=Reset()), stream=True) == ([0], False)
    assert await play(Answer(list("abc"), chunk_delay=500), stream=True) == ([0], True)
