"""Calls go where their prompts are cached, and ask for them to be where that pays."""

import gc
import weakref
from collections import Counter
from copy import deepcopy
from random import Random

import anyio
import pytest

import seawall
from seawall import ChatRequest, Usage
from seawall.lab import Answer, Behaviour, Fail, Hang, Provider
from tests.support import Stopwatch, read, running, together

MARK = {"type": "ephemeral"}
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]


class Messages(list):
    """Unlike a list, it can be watched by a weak reference."""


def document(number, tokens=4000):
    return f"Document {number}.".ljust(4 * tokens - 2, "x") + "\n\n"


def user(content):
    return {"role": "user", "content": content}


def conversation(number, turns):
    later = [{"role": "assistant", "content": "Yes."}, user("And?" * 200)]
    return [user(document(number) + "Well?"), *later * turns]


def replicas(count, like="vllm", **settings):
    providers = {f"r{n}": Provider(behaviour=Behaviour(like=like)) for n in range(count)}
    return providers, {name: {"model": "chat"} | settings for name in providers}


def claude(**settings):
    provider = Provider(behaviour=Behaviour(like="anthropic"))
    return provider, running({"a": provider}, endpoints={"a": {"dialect": "anthropic"} | settings})


def marks_in(request):
    return str(request.body).count("cache_control")


def written(provider):
    return sum(usage.cache_write_tokens for _, usage in provider.bills)


# Where a call goes.


@pytest.mark.parametrize("count", [2, 4, 12])
async def test_a_conversation_stays_on_its_replica_untold(virtual_time, count):
    providers, endpoints = replicas(count)
    async with running(providers, endpoints=endpoints) as runtime:
        homes = [set() for _ in range(8)]
        for turn in range(4):
            for number, home in enumerate(homes):
                home.add((await runtime.generate(conversation(number, turn))).endpoint)
    assert all(len(home) == 1 for home in homes) and len(set().union(*homes)) > 1


async def test_questions_that_come_at_once_follow_their_documents(virtual_time):
    providers, endpoints = replicas(4)
    numbers = iter(range(48))
    async with running(providers, endpoints=endpoints) as runtime:
        replies = await together(
            48, lambda: runtime.generate(document((n := next(numbers)) % 16) + f"Question {n}?")
        )
    assert sum(reply.usage.cached_tokens < 3000 for reply in replies) == 16
    assert min(Counter(reply.endpoint for reply in replies).values()) >= 9


async def test_a_prefix_that_every_call_has_is_spread_by_weight(virtual_time):
    providers, endpoints = replicas(2, "openai", hosted=True)
    endpoints["r1"]["weight"] = 3
    async with running(providers, endpoints=endpoints) as runtime:
        homes = [(await runtime.generate(document(0) + f"{n}?")).endpoint for n in range(200)]
    assert 0.15 < homes[100:].count("r0") / 100 < 0.35


@pytest.mark.parametrize(("wait", "stays"), [(0.5, True), (50, False)])
async def test_a_call_waits_for_its_cache_only_as_long_as_that_is_worth(virtual_time, wait, stays):
    providers, endpoints = replicas(2, "openai", hosted=True)
    async with running(providers, endpoints=endpoints) as runtime:
        home = (await runtime.generate(conversation(0, 0))).endpoint
        providers[home].script.append(Fail(429, retry_after=wait))
        assert ((await runtime.generate(conversation(0, 1))).endpoint == home) is stays


async def test_a_warm_replica_that_fails_is_left_at_once(virtual_time):
    providers, endpoints = replicas(2)
    async with running(providers, endpoints=endpoints) as runtime:
        home = (await runtime.generate(conversation(0, 0))).endpoint
        providers[home].script.append(Fail(500))
        assert (await runtime.generate(conversation(0, 1))).endpoint != home


# One call first.


@pytest.mark.parametrize("stream", [False, True])
async def test_one_call_writes_a_document_for_all_that_come_with_it(virtual_time, stream):
    provider, opened = claude()
    numbers = iter(range(30))

    def ask():
        prompt = document(0) + f"Question {next(numbers)}?"
        return read(runtime.stream(prompt)) if stream else runtime.generate(prompt)

    async with opened as runtime:
        await together(30, ask)
    assert sorted(usage.cached_tokens for _, usage in provider.bills) == [0] + [4000] * 29


@pytest.mark.parametrize(
    ("first", "timeout", "waits"), [(Hang(), 600, 7), (Hang(), 8, 1), (Fail(400), 600, 0)]
)
async def test_a_call_does_not_wait_long_for_a_writer_that_fails(
    virtual_time, first, timeout, waits
):
    provider = Provider(first)
    async with running({"a": provider}) as runtime, anyio.create_task_group() as tasks:
        tasks.start_soon(together, 1, lambda: runtime.generate(document(0) + "First?"))
        await anyio.sleep(0.001)
        elapsed = Stopwatch()
        await runtime.generate(document(0) + "Second?", timeout=timeout)
        assert round(elapsed()) == waits
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize(("tokens", "seconds", "timeout"), [(190_000, 120, 600), (50_000, 10, 13)])
async def test_no_call_is_lost_for_waiting_on_a_writer(virtual_time, tokens, seconds, timeout):
    provider, numbers = Provider(default=Answer("ok", delay=seconds), record=False), iter(range(10))
    prompt = document(0, tokens)
    async with running({"a": provider}) as runtime:
        for _ in range(2):
            replies = await together(
                5, lambda: runtime.generate(f"{prompt}{next(numbers)}?", timeout=timeout)
            )
            assert [reply.text for reply in replies] == ["ok"] * 5


async def test_writers_that_keep_failing_do_not_put_the_rest_in_single_file(virtual_time):
    provider, numbers = Provider(default=Fail(400, delay=3)), iter(range(20))
    async with running({"a": provider}) as runtime:
        await together(20, lambda: runtime.generate(document(0) + f"{next(numbers)}?"))
    assert round(provider.arrivals[-1]) == 6


async def test_a_hurried_call_does_not_wait_behind_a_patient_one(virtual_time):
    provider, timeouts = Provider(default=Answer("ok", delay=6)), iter([600, 600, 8])
    async with running({"a": provider}) as runtime:
        await together(3, lambda: runtime.generate(document(0), timeout=next(timeouts)), every=0.01)
    assert [round(at) for at in provider.arrivals] == [0, 1, 6]


async def test_those_that_wait_for_a_writer_hold_back_no_other_call(virtual_time):
    provider = Provider(default=Answer("ok", delay=3))
    prompts = iter([document(0) + "A?", document(0) + "B?", "Hi", document(1) + "C?"])
    async with running({"a": provider}) as runtime:
        await together(4, lambda: runtime.generate(next(prompts)), every=0.01)
    assert [round(at) for at in provider.arrivals] == [0, 0, 0, 3]


async def test_calls_stop_waiting_at_a_server_that_caches_nothing(virtual_time):
    provider = Provider(default=Answer("ok", delay=3, usage=Usage(4000, 1)))
    numbers = iter(range(4))
    async with running({"a": provider}) as runtime:
        for _ in range(2):
            await together(
                2, lambda: runtime.generate(document((n := next(numbers)) // 2) + f"{n}?")
            )
    assert [round(at) for at in provider.arrivals] == [0, 3, 6, 6]


# Marks.


@pytest.mark.parametrize("dialect", ["openai", "responses"])
async def test_each_turn_on_claude_reads_the_last(virtual_time, dialect):
    provider, opened = claude()
    async with opened as runtime:
        for turn in range(12):
            body = {"messages" if dialect == "openai" else "input": conversation(0, turn)}
            await runtime.generate(ChatRequest(body, dialect))
    usages = [usage for _, usage in provider.bills]
    assert [each.cached_tokens for each in usages[1:]] == [
        each.input_tokens for each in usages[:-1]
    ]


@pytest.mark.parametrize("result", ["Found. " * 20, "", " "], ids=["text", "empty", "blank"])
async def test_an_agents_tool_results_are_cached(virtual_time, result):
    provider, opened = claude()
    messages = [{"role": "system", "content": document(0)}, user("Go.")]
    async with opened as runtime:
        for turn in range(5):
            reply = await runtime.generate(messages, tools=TOOLS)
            ids = [f"c{turn}-{n}" for n in range(30)]  # more blocks than Anthropic looks back over
            function = {"name": "search", "arguments": "{}"}
            calls = [{"id": id, "type": "function", "function": function} for id in ids]
            messages.append({"role": "assistant", "content": None, "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": id, "content": result} for id in ids]
            assert not turn or reply.usage.cached_tokens == provider.bills[-2][1].input_tokens


async def test_instructions_are_written_once_for_a_batch_whose_rows_differ(virtual_time):
    provider, opened = claude()
    async with opened as runtime:
        for row in range(40):
            await runtime.generate(
                [{"role": "system", "content": document(0)}, user(f"{row} " * 900)]
            )
    assert [usage.cached_tokens for _, usage in provider.bills] == [0] + [4000] * 39
    assert not any(usage.cache_write_tokens for _, usage in provider.bills[10:])


async def test_writes_that_are_never_read_stop_and_begin_again_with_conversations(virtual_time):
    provider, opened = claude()
    async with opened as runtime:
        for number in range(30):
            await runtime.generate(conversation(number, 0))
        assert 0 < written(provider) < 9 * 4010 and not marks_in(provider.requests[-1])
        for number in range(30, 50):
            await runtime.generate(conversation(number, 0))
            reply = await runtime.generate(conversation(number, 1))
    assert reply.usage.cached_tokens > 4000


def with_a_reminder(number):
    return [*conversation(0, number), user("Reminder: be brief.")]


def with_text_for_the_last_turn(number):
    *history, last = conversation(0, number + 1)
    return [*history, user(f"Found for {number}. " * 40 + last["content"])]


def with_a_late_instruction(number):  # which Anthropic's API has first
    return [*conversation(0, number), {"role": "system", "content": f"It is {number} o'clock."}]


def in_a_template(number):
    return document(0).rstrip() + f"\nQuestion {number}?\nBe brief.\nCite it.\nAnswer:"


def twice_each(number):
    return document(number // 2) + f"Question {number}?"


def with_a_changing_middle(number):
    return [{"role": "system", "content": f"{'a' * 40_001}{number:04}{'b' * 40_000}"}, user("Hi")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "most"),
    [
        (with_a_reminder, 0.2),
        (with_text_for_the_last_turn, 0.25),
        (with_a_late_instruction, 1.12),
        (in_a_template, 0.15),
        (twice_each, 0.7),
        (with_a_changing_middle, 1.05),
    ],
)
async def test_the_bill_of_common_prompts_as_a_share_of_the_uncached(virtual_time, prompt, most):
    provider, opened = claude()
    async with opened as runtime:
        for number in range(60):
            await runtime.generate(prompt(number))
    usage = sum((usage for _, usage in provider.bills), Usage())
    saved = 0.9 * usage.cached_tokens - 0.25 * usage.cache_write_tokens
    assert 1 - saved / usage.input_tokens < most


async def test_marks_change_neither_the_text_nor_the_callers_messages(virtual_time):
    provider, opened = claude()
    text = "é🌊 line\n" * 2000 + " \n\n\n" + "Question {}?\n\n  \n"
    async with opened as runtime:
        for number in range(4):
            messages = [user([{"type": "text", "text": text.format(number)}])]
            before = deepcopy(messages)
            await runtime.generate(messages)
            blocks = provider.requests[-1].body["messages"][0]["content"]
            assert messages == before and all(each["text"].strip() for each in blocks)
            assert "".join(each["text"] for each in blocks) == text.format(number)
    assert provider.bills[-1][1].cached_tokens > 3500


@pytest.mark.parametrize(
    ("request_", "settings", "marks"),
    [
        (ChatRequest({"messages": conversation(0, 1), "max_tokens": 9}, "anthropic"), {}, 0),
        (ChatRequest({"messages": conversation(0, 1), "cache_control": MARK}), {}, 1),
        (
            [user([{"type": "text", "text": document(0), "cache_control": MARK}]), user("Hm?")],
            {},
            1,
        ),
        (conversation(0, 1), {"cache_marks": False}, 0),
        (conversation(0, 1), {"params": {"cache_control": MARK}}, 1),
        (conversation(0, 1), {"drop_params": ["cache_control"]}, 0),
        (conversation(0, 1), {"dialect": "openai"}, 0),
        ("Hi", {}, 0),
    ],
)
async def test_none_are_added_where_someone_else_has_decided(
    virtual_time, request_, settings, marks
):
    provider, opened = claude(**settings)
    async with opened as runtime:
        await runtime.generate(request_)
    assert marks_in(provider.requests[0]) == marks


async def test_a_fallback_gets_no_marks_that_were_meant_for_claude(virtual_time):
    a, b = Provider(default=Fail(404)), Provider()
    async with running({"a": a, "b": b}, endpoints={"a": {"dialect": "anthropic"}}) as runtime:
        await runtime.generate(conversation(0, 1), model="a")
    assert marks_in(a.requests[0]) and b.requests[0].body["messages"] == conversation(0, 1)


async def test_a_server_that_refuses_marks_is_sent_none(virtual_time):
    def answer(request):
        refusal = Fail(400, "messages.0.content.0.cache_control: Extra inputs are not permitted")
        return refusal if marks_in(request) else Answer("ok")

    provider = Provider(default=answer)
    async with running({"a": provider}, endpoints={"a": {"dialect": "anthropic"}}) as runtime:
        for turn in range(3):
            await runtime.generate(conversation(0, turn))
    assert len(provider.requests) == 4


async def test_an_endpoint_of_chat_completions_can_ask_for_marks(virtual_time):
    provider, opened = claude(dialect="openai", cache_marks=True)
    async with opened as runtime:
        await runtime.generate(conversation(0, 1))
    [part] = provider.requests[0].body["messages"][-1]["content"]
    assert part == {"type": "text", "text": "And?" * 200, "cache_control": MARK}


@pytest.mark.parametrize(
    ("endpoint", "hosted", "cache_marks"),
    [
        ({"base_url": "https://api.openai.com/v1"}, True, None),
        ({"base_url": "https://api.openai.com/v1", "hosted": False}, False, None),
        ({"base_url": "https://openrouter.ai/api/v1", "upstream_model": "anthropic/x"}, True, True),
        ({"base_url": "https://openrouter.ai/api/v1", "upstream_model": "qwen/x"}, True, None),
        ({"base_url": "http://gpu:8000/v1"}, None, None),
        ({"base_url": "http://gpu:8000/v1", "price": {"input": 0, "output": 0}}, None, None),
        ({"base_url": "http://proxy/v1", "price": {"input": 1, "output": 2}}, True, None),
    ],
)
def test_what_an_endpoint_is_follows_from_its_address_and_price(endpoint, hosted, cache_marks):
    loaded = seawall.load_config({"endpoints": {"a": endpoint}}).endpoints["a"]
    assert (loaded.hosted, loaded.cache_marks) == (hosted, cache_marks)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
async def test_no_prompt_is_kept_however_its_call_ends(virtual_time, seed):
    rng, prompts = Random(seed), []
    troubled = Behaviour(like="anthropic", slots=3, fail_share=0.2, hang_share=0.05, cut_share=0.1)
    providers = {name: Provider(behaviour=troubled, record=False, seed=seed) for name in "abc"}
    endpoints = {name: {"model": "chat", "dialect": "anthropic"} for name in providers}

    async def call():
        messages = Messages(conversation(rng.randrange(6), rng.randrange(3)))
        messages.append(user(f"{rng.random()}?"))
        prompts.append(weakref.ref(messages))
        request = ChatRequest({"messages": messages})
        options = {"request_class": rng.choice(["foreground", "background"]), "timeout": 60}
        with anyio.move_on_after(rng.expovariate(0.2)):
            is_stream = rng.random() < 0.5
            await (
                read(runtime.stream(request, **options))
                if is_stream
                else runtime.generate(request, **options)
            )
            return True

    async with running(providers, endpoints=endpoints) as runtime:
        answered = (await together(200, call, every=0.05)).count(True)
        await anyio.sleep(100)  # Timers hold their calls until they are due.
        await runtime.generate("Hi")
        gc.collect()
        # An endpoint's last error may keep the call that met it.
        assert 20 < answered < 200 and sum(each() is not None for each in prompts) <= 3
