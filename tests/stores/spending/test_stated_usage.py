"""Whatever a provider says that an answer used is charged, under any name."""

import pytest

import seawall
from seawall import ChatRequest
from tests.stores.spending.support import PRICE, Host, ask, chat, config, message, opened, response
from tests.support import outcome, read

COUNTS = {"prompt_tokens": 1000, "completion_tokens": 100}
TOKENS = {"input_tokens": 1000, "output_tokens": 100}
BASE = 0.0045
SEARCH = {"type": "web_search_call", "status": "completed"}
HOUR = TOKENS | {
    "cache_creation_input_tokens": 5000,
    "cache_creation": {"ephemeral_1h_input_tokens": 4000, "ephemeral_5m_input_tokens": 1000},
}
PRIORITY = {"tiers": [{"service_tier": "priority", "input": 6, "output": 30}]}
AUDIO = COUNTS | {"prompt_tokens_details": {"audio_tokens": 900}}


def dialect_of(reply):
    return "openai" if "choices" in reply else "responses" if "output" in reply else "anthropic"


async def charged(reply, price=None, **settings):
    settings = config(dialect=dialect_of(reply), price=PRICE | (price or {})) | settings
    async with opened(Host(reply), settings) as runtime:
        answer = await ask(runtime)
        [row] = await runtime.spending()
    assert type(answer.usage) is seawall.Usage and row.cost == pytest.approx(answer.cost)
    assert row.estimated == (row.cost if answer.usage.estimated else 0)
    return answer, row


EXACT = {
    "OpenRouter's cost": (chat(COUNTS | {"cost": 0.02}), None, 0.02),
    "with the caller's own key": (
        chat(
            COUNTS
            | {"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}
        ),
        None,
        1.001,
    ),
    "Perplexity's": (
        chat(COUNTS | {"cost": {"request_cost": 0.005, "total_cost": 0.006}}),
        None,
        0.006,
    ),
    "xAI's": (response(TOKENS | {"cost_in_usd_ticks": 50_000_000}), None, 0.005),
    "a cost of nothing": (chat(COUNTS | {"cost": 0}), None, BASE),
    "a cost below nothing": (chat(COUNTS | {"cost": -5}), None, BASE),
    "another currency": (chat(COUNTS | {"cost": {"total_cost": 9, "currency": "JPY"}}), None, BASE),
    "a fee for each request": (chat(COUNTS), {"request": 0.005}, BASE + 0.005),
    "one-hour writes": (message(HOUR), {"cache_write": 3.75}, BASE + 0.024 + 0.00375),
    "Anthropic's searches": (
        message(TOKENS | {"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 9}}),
        {"web_search": 0.01},
        BASE + 0.03,
    ),
    "OpenAI's searches": (response(TOKENS, SEARCH, SEARCH), {"web_search": 0.01}, BASE + 0.02),
    "searches counted twice": (
        response(TOKENS | {"server_side_tool_usage_details": {"web_search_calls": 1}}, SEARCH),
        {"web_search": 0.01},
        BASE + 0.01,
    ),
    "a service tier": (chat(COUNTS, service_tier="priority"), PRIORITY, 2 * BASE),
    "the standard tier": (chat(COUNTS, service_tier="default"), PRIORITY, BASE),
    "one country": (message(TOKENS | {"inference_geo": "us"}), None, 1.1 * BASE),
    "audio": (chat(AUDIO), {"audio_input": 30}, BASE + 900 * 27e-6),
    "Mistral's cache": (chat(COUNTS | {"num_cached_tokens": 900}), {"cached_input": 0}, 0.0018),
    "DeepSeek's": (chat(COUNTS | {"prompt_cache_hit_tokens": 900}), {"cached_input": 0}, 0.0018),
    "another API's names": (chat(TOKENS), None, BASE),
    "Groq's place": (chat(None, x_groq={"usage": COUNTS}), None, BASE),
    "reasoning in neither count": (
        chat({"prompt_tokens": 1000, "completion_tokens": 5, "reasoning_tokens": 95}),
        None,
        BASE,
    ),
    "a tier with no rate for output": (
        chat(COUNTS),
        {"tiers": [{"above": 9, "input": 6}]},
        2 * BASE,
    ),
    "counts as text": (chat({"prompt_tokens": "1000", "completion_tokens": 100.0}), None, BASE),
}


@pytest.mark.parametrize(("reply", "price", "cost"), EXACT.values(), ids=EXACT)
async def test_what_is_stated_and_has_a_rate_is_exact(virtual_time, reply, price, cost):
    answer, _ = await charged(reply, price)
    assert (answer.cost, answer.usage.estimated) == (pytest.approx(cost), False)


GUESSED = {
    "a search": (response(TOKENS, SEARCH), BASE + 0.035),
    "an image": (response(TOKENS, {"type": "image_generation_call"}), BASE + 0.25),
    "a new tool's item": (response(TOKENS, {"type": "oracle_call"}), BASE + 0.05),
    "a new tool's count": (message(TOKENS | {"tools": {"oracle_requests": 2}}), BASE + 0.1),
    "a new kind of token": (chat(COUNTS | {"citation_tokens": 1000}), BASE + 0.015),
    "a new list of passes": (message(TOKENS | {"rounds": [TOKENS]}), 2 * BASE),
    "a tier": (chat(COUNTS, service_tier="warp"), 3 * BASE),
    "a cheaper tier": (chat(COUNTS, service_tier="flex"), BASE),
    "audio": (chat(AUDIO), BASE + 900 * 37e-6),
}


@pytest.mark.parametrize(("reply", "cost"), GUESSED.values(), ids=GUESSED)
async def test_what_has_no_rate_is_charged_high_and_marked(virtual_time, reply, cost):
    answer, _ = await charged(reply)
    assert (answer.cost, answer.usage.estimated) == (pytest.approx(cost), True)
    assert (await charged(reply, {"input": 0, "output": 0}))[0].cost == 0


def with_pass(kind, **fields):
    other = {"type": kind, "input_tokens": 99_195, "output_tokens": 100, **fields}
    return message(TOKENS | {"iterations": [other, {"type": "message", **TOKENS}]})


@pytest.mark.parametrize("kind", ["compaction", "a_new_kind"])
async def test_every_pass_is_charged_but_the_caller_sees_its_own_size(virtual_time, kind):
    answer, row = await charged(with_pass(kind))
    assert answer.cost == pytest.approx(BASE + 0.297585 + 0.0015)
    assert (answer.usage.input_tokens, row.input_tokens) == (1000, 100_195)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cost", "is_guess"),
    [("big", 0.99695, False), ("claude-opus-4-8", 0.498475, False), ("new", 2.99085, True)],
)
async def test_an_advisor_has_its_own_price(virtual_time, model, cost, is_guess):
    endpoints = config(dialect="anthropic")["endpoints"]
    endpoints["big"] = {"base_url": "http://b/v1", "price": {"input": 10, "output": 50}}
    answer, _ = await charged(with_pass("advisor_message", model=model), endpoints=endpoints)
    assert (answer.cost, answer.usage.estimated) == (pytest.approx(BASE + cost), is_guess)


async def test_a_streams_last_counts_replace_its_first(virtual_time):
    first = {"input_tokens": 100, "cache_read_input_tokens": 55_000, "output_tokens": 1}
    last = with_pass("compaction")["usage"] | {"cache_read_input_tokens": 0}
    events = [
        {"type": "message_start", "message": {"usage": first}},
        {"type": "content_block_start", "content_block": {"type": "text", "text": "Hello"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last},
        {"type": "message_stop"},
    ]
    async with opened(Host(events), config(dialect="anthropic")) as runtime:
        await read(stream := runtime.stream("Hi"))
    assert stream.reply.usage == seawall.Usage(1000, 100, cost=pytest.approx(0.303585))


EARLY = {"prompt_tokens": 10, "completion_tokens": 1, "cost": 0.00001}
BEGUN = [
    {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}},
    {"type": "content_block_start", "content_block": {"type": "text", "text": "Hi"}},
]


@pytest.mark.parametrize(
    ("dialect", "events"),
    [
        (
            "anthropic",
            [*BEGUN, 39, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}],
        ),
        ("openai", [{"choices": [{"delta": {"content": "Hi"}}], "usage": EARLY}, 39]),
        (
            "openai",
            [
                {"choices": [{"delta": {"content": "Hi"}}], "usage": EARLY},
                39,
                {"choices": [{"delta": {}, "finish_reason": "stop"}]},
            ],
        ),
    ],
)
async def test_a_streams_early_usage_is_not_its_last_word(virtual_time, dialect, events):
    async with opened(Host(events), config(dialect=dialect, attempt_timeout=60)) as runtime:
        await outcome(read(runtime.stream("Hi")))
        [row] = await runtime.spending()
    assert row.output_tokens >= 8000 and row.estimated == row.cost >= 0.12


@pytest.mark.parametrize("usage", [[], "x", 5, {"prompt_tokens": 9, "completion_tokens": True}])
@pytest.mark.parametrize("reply", [chat, message, response])
async def test_usage_that_makes_no_sense_loses_no_answer(virtual_time, reply, usage):
    answer, row = await charged(reply(usage))
    assert answer.text == "Hello" and answer.usage.estimated and row.attempts == 1


async def test_a_stated_cost_needs_no_price(virtual_time):
    async with opened(Host(chat(COUNTS | {"cost": 0.02})), config(price=None)) as runtime:
        assert (await ask(runtime)).cost == 0.02


async def test_an_embeddings_stated_cost_is_used(virtual_time):
    reply = {"data": [{"embedding": [1.0]}], "usage": {"total_tokens": 4, "cost": 0.001}}
    async with opened(Host(reply), config()) as runtime:
        assert (await runtime.embed(["text"])).usage == seawall.Usage(4, cost=0.001)


async def test_an_answer_with_no_usage_may_have_thought_for_all_its_time(virtual_time):
    async with opened(Host(chat(None), delay=50), config()) as runtime:
        answer = await ask(runtime)
        [row] = await runtime.spending()
    assert answer.cost == pytest.approx(10_000 * 15e-6, rel=0.01) and row.estimated == row.cost
    assert answer.usage.total_tokens < 10 and row.output_tokens == 10_000


async def test_a_background_response_is_charged_its_ceiling(virtual_time):
    request = ChatRequest(
        {"input": "Hi", "background": True, "max_output_tokens": 50_000}, "responses"
    )
    async with opened(Host({"status": "queued", "usage": None}), config()) as runtime:
        answer = await ask(runtime, request)
    assert answer.usage.estimated and 0.75 <= answer.cost < 0.76


@pytest.mark.slow
@pytest.mark.parametrize(
    ("url", "model", "listing"),
    [
        ("https://eu.api.openai.com/v1", "gpt-4o", "openai/gpt-4o"),
        (
            "https://bedrock-mantle.us-east-1.api.aws/v1",
            "openai.gpt-oss-120b",
            "aws/openai.gpt-oss-120b-1:0",
        ),
        (
            "https://aiplatform.googleapis.com/v1/projects/p/locations/global/endpoints/openapi",
            "google/gemini-2.5-flash",
            "google/gemini-2.5-flash",
        ),
    ],
)
def test_a_sellers_other_hosts_have_its_listed_price(url, model, listing):
    endpoints = {
        "found": {"base_url": url, "model": model},
        "named": {"base_url": "http://localhost/v1", "price": listing},
    }
    found, named = seawall.load_config({"endpoints": endpoints}).endpoints.values()
    assert found.price == named.price and found.price.input > 0


@pytest.mark.slow
async def test_a_listing_has_its_tiers_fees_and_window(virtual_time):
    settings = config(price="openai/gpt-5.4", dialect="responses")
    async with opened(Host(response(TOKENS, SEARCH, service_tier="priority")), settings) as runtime:
        answer = await ask(runtime)
        assert runtime.config.endpoints["a"].context_window == 1_050_000
    assert (answer.cost, answer.usage.estimated) == (pytest.approx(0.008 + 0.01), False)
