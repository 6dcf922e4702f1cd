"""People go ahead of a backlog, and tasks that have begun ahead of those that have not."""

import anyio
import msgspec
import pytest

from seawall import lab
from seawall.lab import Answer, Fail, Hang, Provider
from tests.support import classes, running, together

SERVER = {"like": "vllm", "first_token": 0.02, "output_tokens": 100, "noise": 0.15}
BACKLOG = {"name": "backlog", "request_class": "background"}
on_both = pytest.mark.parametrize("backend", ["trio", "asyncio"])
HEADERS = {"x-ratelimit-limit-requests": "9999", "x-ratelimit-remaining-requests": "9990"}


def play(backend, provider, *loads, duration=3000):
    given = {"duration": duration, "providers": {"a": provider}, "loads": loads}
    return lab.run_scenario(msgspec.convert(given, lab.Scenario), loop=backend)


def backlog(runtime, count):
    numbers = iter(range(count))
    return together(
        count, lambda: runtime.generate(f"{next(numbers)}" * 1600, request_class="background")
    )


def sent_by(provider, time):
    return sum(at < time for at in provider.arrivals)


@pytest.mark.slow
@on_both
def test_questions_are_answered_beside_a_backlog_of_long_prompts(backend):
    loads = (
        BACKLOG | {"burst": 100, "prompt_tokens": 6000},
        {"name": "questions", "rate": 1, "deadline": 30, "end": 60},
    )
    result = play(backend, SERVER, *loads)
    assert result.answered == result.offered and result.loads["questions"].mean < 4 * 1.04
    assert result.finish_time < 2 * 63


@pytest.mark.parametrize(
    ("settings", "first", "sent"),
    [
        ({}, Answer("ok", delay=2), [3, False]),
        ({"hosted": True}, Answer("ok", delay=2), [20, True]),
        ({"max_concurrency": 100}, Answer("ok", delay=2), [20, True]),
        ({}, Answer("ok", delay=2, headers=HEADERS), [3, True]),
    ],
)
async def test_only_an_unknown_server_makes_a_backlog_earn_its_place(
    virtual_time, settings, first, sent
):
    provider = Provider(default=first)
    async with running({"a": provider}, endpoints={"a": settings}) as runtime:
        await backlog(runtime, 20)
    assert [sent_by(provider, 1), sent_by(provider, 3) == 20] == sent


@pytest.mark.parametrize(("rejections", "later", "sent"), [(1, 0, 3), (3, 0, 9), (3, 400, 3)])
async def test_the_caution_rests_while_a_server_rejects_calls(
    virtual_time, rejections, later, sent
):
    provider = Provider(*[Fail(429)] * rejections, Answer("ok"), default=Answer("ok", delay=25))
    async with running({"a": provider}) as runtime:
        await runtime.generate("Hi")
        await anyio.sleep(later)
        began = anyio.current_time()
        await backlog(runtime, 9)
    assert (
        sum(began <= each.at < began + 20 for each in provider.requests[rejections + 1 :]) == sent
    )


@pytest.mark.parametrize(
    ("seconds", "settings"),
    [
        (12, {"timeout": 30}),
        (25, {"timeout": 30}),
        (12, {"timeout": 60}),
        (100, {}),
        (5, {"max_wait": 0}),
    ],
)
async def test_caution_costs_no_call_its_answer(virtual_time, seconds, settings):
    provider, policy = Provider(default=Answer("ok", delay=seconds)), {"priority": 50} | settings
    async with running({"a": provider}, retry_policy=classes(low=policy)) as runtime:
        count = 9 if settings.get("max_wait") == 0 else 100  # or it would wait for the slow start
        replies = await together(count, lambda: runtime.generate("Hi" * 800, request_class="low"))
    assert [reply.text for reply in replies] == ["ok"] * count


async def test_a_healthy_server_soon_has_all_of_a_backlog(virtual_time):
    provider = Provider(default=Answer("ok", delay=2))
    async with running({"a": provider}) as runtime:
        await backlog(runtime, 150)
    assert sent_by(provider, 11) == 150


async def test_first_calls_that_hang_do_not_stop_the_backlog(virtual_time):
    provider = Provider(Hang(), Hang(), Hang(), default=Answer("ok", delay=1))
    async with running({"a": provider}) as runtime:
        await backlog(runtime, 6)
    assert (sent_by(provider, 29), sent_by(provider, 31)) == (3, 6)


async def test_a_backlog_that_waits_holds_back_no_question(virtual_time):
    provider = Provider(default=Answer("ok", delay=10))
    async with running({"a": provider}) as runtime, anyio.create_task_group() as tasks:
        tasks.start_soon(backlog, runtime, 9)
        await anyio.sleep(1)
        await together(45, lambda: runtime.generate("Hi"))
    assert sent_by(provider, 5) == 3 + 45


@pytest.mark.slow
@pytest.mark.parametrize(("holds", "least"), [(6, 0.5), (60, 0.88)])
@on_both
def test_agents_take_turns_at_a_cache_that_cannot_hold_them_all(backend, holds, least):
    agents = BACKLOG | {"burst": 24, "prompt_tokens": 8000, "turns": 12, "hints": False}
    provider = SERVER | {"cache_tokens": holds * 11_000}
    result = play(backend, provider, agents)
    assert result.tasks_finished == 24 and result.cached_share > least


@pytest.mark.slow
@pytest.mark.parametrize(
    ("told", "waste"),
    [({"hints": False}, 0.08), ({}, 0.08), ({"tenant": "user", "tenants": 100_000}, 0.2)],
)
@on_both
def test_an_overload_refuses_tasks_at_their_first_turn(backend, told, waste):
    provider = {"like": "openai", "rpm": 300, "enforced_over": 1, "first_token": 1}
    tasks = {"rate": 2, "end": 200, "turns": 5, "turn_tokens": 20, "deadline": 15} | told
    result = play(backend, provider, tasks)
    assert result.answered > 1000 and result.wasted < waste * result.answered


@pytest.mark.slow
@on_both
def test_endless_agents_starve_no_newcomer(backend):
    provider = {"like": "openai", "rpm": 120, "enforced_over": 1}
    agents = {"burst": 14, "turns": 60, "turn_tokens": 8, "deadline": 15, "hints": False}
    newcomers = {"name": "new", "rate": 0.1, "start": 20, "end": 300, "deadline": 15}
    result = play(backend, provider, agents, newcomers)
    assert result.loads["new"].answered >= 0.9 * result.loads["new"].offered


@pytest.mark.slow
@on_both
def test_an_autoscaler_sees_the_backlog(backend):
    provider = {"slots": 2, "most_slots": 64, "first_token": 2}
    result = play(backend, provider, BACKLOG | {"burst": 1500})
    assert result.finish_time < 1.5 * 169  # It doubles in 30 s, so 169 s is the least.
