"""A replica gets the share that its weight says, while it is healthy and has room."""

from collections import Counter
from itertools import count

import pytest

from seawall.lab import Behaviour, Fail, Provider
from tests.core.calls.test_caches import conversation, document, user
from tests.support import read, running, together

CALLS = 600


def canary(slowness=1.0, settings=None, own=None, sections=None, **behaviour):
    providers = {
        "main": Provider(behaviour=Behaviour()),
        "canary": Provider(behaviour=Behaviour(slowness=slowness, **behaviour)),
    }
    shared = {"model": "m"} | (settings or {})
    endpoints = {"main": shared | {"weight": 95}, "canary": shared | {"weight": 5} | (own or {})}
    return running(providers, endpoints=endpoints, **sections or {})


def check_share(runtime, name="canary", share=0.05, draws=CALLS):
    """Within three standard deviations of a fair draw."""
    answers = {key: each.successes for key, each in runtime.statistics().items()}
    deviation = (share * (1 - share) / draws) ** 0.5
    assert answers[name] / sum(answers.values()) == pytest.approx(share, abs=3 * deviation)


KINDS = {
    "plain": lambda runtime, n: runtime.generate(f"Question {n}?"),
    "stream": lambda runtime, n: read(runtime.stream(f"Question {n}?")),
    "embed": lambda runtime, n: runtime.embed([f"Text {n}"]),
}


async def send(runtime, call, every, calls=CALLS):
    numbers = count()
    results = await together(calls, lambda: call(runtime, next(numbers)), every)
    assert not [each for each in results if isinstance(each, Exception)]


@pytest.mark.parametrize("slowness", [0.2, 5], ids=["fast", "slow"])
@pytest.mark.parametrize(
    ("kind", "every"), [("plain", 3), ("plain", 0.01), ("stream", 0.05), ("embed", 0.05)]
)
async def test_a_canary_gets_its_share_whatever_its_speed(virtual_time, slowness, kind, every):
    async with canary(slowness, {"hosted": True}) as runtime:
        await send(runtime, KINDS[kind], every)
        check_share(runtime)


async def test_and_so_does_a_server_of_ones_own(virtual_time):
    async with canary(0.2) as runtime:
        await send(runtime, KINDS["plain"], 0.02)
        check_share(runtime)


async def test_calls_that_waited_for_their_tenant_are_divided_alike(virtual_time):
    async with canary(0.2, sections={"tenants": {"t": {"max_concurrency": 20}}}) as runtime:
        await send(runtime, lambda runtime, n: runtime.generate(f"{n}?", tenant="t"), 0.01)
        check_share(runtime)


@pytest.mark.parametrize("prompts", [1, 5, 40])
async def test_shared_system_prompts_and_examples_do_not_move_it(virtual_time, prompts):
    def call(runtime, n):
        system = {"role": "system", "content": document(n % prompts, 2000)}
        example = [user("Like so?"), {"role": "assistant", "content": "Yes."}]
        return runtime.generate([system, *example, user(f"Question {n}?")])

    async with canary(settings={"hosted": True}) as runtime:
        await send(runtime, call, 0.1)
        check_share(runtime)


@pytest.mark.parametrize("is_named", [True, False])
async def test_conversations_stay_put_and_new_ones_are_divided(virtual_time, is_named):
    async def talk(runtime, n):
        session = str(n) if is_named else None
        turns = [await runtime.generate(conversation(n, t), session=session) for t in range(3)]
        assert len({reply.endpoint for reply in turns}) == 1

    async with canary(0.2, {"hosted": True}, {"weight": 25}) as runtime:
        await send(runtime, talk, 0.1, 300)
        check_share(runtime, share=25 / 120, draws=300)


@pytest.mark.parametrize("trouble", [{"fail_share": 1}, {"rpm": 10}, {"hang_share": 1}], ids=str)
async def test_one_that_fails_or_is_throttled_sheds_its_share(virtual_time, trouble):
    async with canary(own={"weight": 95}, **trouble) as runtime:
        await send(runtime, KINDS["plain"], 0.1, 500)
        assert runtime.statistics()["canary"].requests < 500 / 5


async def test_one_that_is_full_keeps_no_call_waiting(virtual_time):
    async with canary(5, own={"weight": 95, "max_concurrency": 1}) as runtime:
        replies = await together(200, lambda: runtime.generate("Hi"), 0.1)
    assert max(reply.attempts[0].started for reply in replies) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("spares", [0, 6])
async def test_the_share_of_one_that_is_down_is_divided_by_the_weights(virtual_time, spares):
    weights = {"down": 100, "canary": 5, "main": 95} | {f"s{n}": 1e-3 for n in range(spares)}
    providers = {name: Provider() for name in weights} | {"down": Provider(default=Fail(500))}
    endpoints = {name: {"model": "m", "weight": weight} for name, weight in weights.items()}
    async with running(providers, endpoints=endpoints) as runtime:
        await send(runtime, KINDS["plain"], 0.1)
        check_share(runtime)


@pytest.mark.parametrize(("stated", "is_even"), [({"weight": 1}, True), ({}, False)])
async def test_only_stated_weights_keep_calls_at_a_slow_replica(virtual_time, stated, is_even):
    providers = {n: Provider(behaviour=Behaviour(slowness=s)) for n, s in (("a", 1), ("b", 5))}
    async with running(providers, endpoints={"a": stated, "b": {"model": "a"}}) as runtime:
        await runtime.reload(runtime.config)
        homes = Counter([(await runtime.generate("Hi")).endpoint for _ in range(200)])
    assert (homes["b"] > 75) is is_even
