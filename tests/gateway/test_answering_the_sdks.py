"""The official SDKs and pydantic-ai, through `seawall.http_client`."""

import json
import subprocess
import sys
from contextlib import asynccontextmanager

import anthropic
import anyio
import httpx
import openai
import pytest
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import seawall
from seawall import ToolCall, Usage
from seawall.lab import Answer, Fail, Hang, Provider, SimulatedTransport
from tests.providers.apis import canned
from tests.providers.apis.canned import ANTHROPIC_STREAM, DONE, THINKING, chunk, endpoint, sse

HI = [{"role": "user", "content": "Hi"}]
CALL = ToolCall("call_1", "weather", '{"city":"Oslo"}')
DIALECTS = ["openai", "anthropic", "responses"]
SDKS = {"openai": openai, "anthropic": anthropic}


def client(sdk, runtime, options=None, **settings):
    http_client = seawall.http_client(runtime, **(options or {}))
    kind = openai.AsyncOpenAI if sdk == "openai" else anthropic.AsyncAnthropic
    made = kind(http_client=http_client, api_key="sdk-secret", base_url="http://unused", **settings)
    made._platform = "Linux"  # or the SDK asks a thread, which virtual time cannot wait for
    return made


def create(client, **options):
    api = client.chat.completions if isinstance(client, openai.AsyncOpenAI) else client.messages
    return api.create(**{"model": "a", "messages": HI, "max_tokens": 99, **options})


@asynccontextmanager
async def simulated(provider, dialect="openai", hooks=None, **config):
    transport = SimulatedTransport({"a": provider})
    endpoint = {"base_url": "http://a/v1", "dialect": dialect, "cache_marks": False}
    config["endpoints"] = {"a": endpoint}
    async with seawall.open_runtime(config, transport=transport, hooks=hooks) as runtime:
        yield runtime
        assert transport.open_responses == runtime.statistics()["a"].in_flight == 0


def answering():
    return Provider(default=Answer(["It ", "rains."], tool_calls=[CALL], usage=Usage(10, 4, 6)))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_openai_sdk(dialect, stream):
    async with simulated(answering(), dialect) as runtime:
        api = client("openai", runtime).chat.completions
        if stream:
            usage = {"include_usage": True}
            async with api.stream(model="a", messages=HI, stream_options=usage) as events:
                answer = await events.get_final_completion()
        else:
            answer = await api.create(model="a", messages=HI)
    [choice] = answer.choices
    [call] = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("It rains.", "tool_calls")
    assert (call.id, call.function.name) == ("call_1", "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert (answer.usage.total_tokens, answer.usage.prompt_tokens_details.cached_tokens) == (14, 6)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_anthropic_sdk(dialect, stream):
    async with simulated(answering(), dialect) as runtime:
        sdk = client("anthropic", runtime)
        if stream:
            async with sdk.messages.stream(model="a", messages=HI, max_tokens=99) as events:
                answer = await events.get_final_message()
        else:
            answer = await create(sdk)
    said, call = answer.content
    assert (said.text, answer.stop_reason) == ("It rains.", "tool_use")
    assert (call.id, call.name, call.input) == ("call_1", "weather", {"city": "Oslo"})
    usage = answer.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (4, 6, 4)


async def test_the_providers_own_bytes_come_back():
    body = b'{"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}],  "novel": 1}'
    events = sse(chunk("", role="assistant"), chunk("a"), chunk("B", index=1), DONE)
    async with endpoint(body, events) as (runtime, _):
        api = client("openai", runtime).chat.completions.with_streaming_response
        async with api.create(model="a", messages=HI) as response:
            assert await response.read() == body
            assert response.headers["x-seawall-endpoint"] == "a"
        async with api.create(model="a", messages=HI, stream=True) as response:
            assert await response.read() == events


async def test_anthropics_own_events_come_back():
    async with endpoint(ANTHROPIC_STREAM, dialect="anthropic") as (runtime, _):
        api = client("anthropic", runtime).messages
        async with api.stream(model="a", messages=HI, max_tokens=99) as events:
            answer = await events.get_final_message()
    assert (answer.id, answer.content[0].to_dict()) == ("msg_1", THINKING)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_every_chunk_has_a_choice_unless_usage_was_asked_for(dialect):
    async with simulated(answering(), dialect) as runtime:
        chunks = [each async for each in await create(client("openai", runtime), stream=True)]
        assert runtime.statistics()["a"].usage == Usage(10, 4, 6)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == "It rains."


async def test_a_server_that_cannot_stream_still_streams_to_the_sdk():
    async with endpoint(canned.completion("Hei")) as (runtime, _):
        chunks = [each async for each in await create(client("openai", runtime), stream=True)]
    seen = [(each.choices[0].delta.content, each.choices[0].finish_reason) for each in chunks]
    assert seen == [("Hei", None), (None, "stop")]


@pytest.mark.parametrize("padding", [0, 100_000])
@pytest.mark.parametrize("dialect", DIALECTS[:2])
async def test_an_sdk_message_carries_signed_thinking_to_anthropic_alone(dialect, padding):
    blocks = [THINKING, canned.text("Hei")]
    async with endpoint(canned.message(*blocks), dialect="anthropic") as (runtime, _):
        turn = (await create(client("openai", runtime))).choices[0].message
    provider = answering()
    async with simulated(provider, dialect) as runtime:
        more = {"role": "user", "content": "More" + "." * padding}
        await create(client("openai", runtime), messages=[*HI, turn, more])
    sent = provider.requests[0].body["messages"][1]
    assert sent["content"] == (blocks if dialect == "anthropic" else "Hei")
    assert "seawall" not in json.dumps(sent)


@pytest.mark.parametrize("sdk", SDKS)
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_long_prompt_arrives_whole(dialect, sdk):
    provider, prompt = answering(), "word " * 200_000
    async with simulated(provider, dialect) as runtime:
        await create(client(sdk, runtime), messages=[{"role": "user", "content": prompt}])
    assert prompt in provider.requests[0].prompt


@pytest.mark.parametrize("dialect", DIALECTS[:2])
async def test_a_long_request_is_sent_as_a_short_one_is(dialect):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    ]
    provider, long = answering(), 'é"' * 20_000
    async with simulated(provider, dialect) as runtime:
        for text in ("short", long):
            messages = [
                {"role": "system", "content": text},
                {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "c", "content": text},
            ]
            sdk = client("openai", runtime)
            await create(sdk, messages=messages, tools=tools, stop=["x"], temperature=0.5)
    short, sent = (json.dumps(request.body) for request in provider.requests)
    assert sent == short.replace('"short"', json.dumps(long))


@pytest.mark.parametrize("sdk", SDKS)
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_sdks_credentials_are_never_forwarded(dialect, sdk):
    provider = answering()
    names = ["openai-organization", "openai-project", "authorization", "x-api-key", "cookie"]
    headers = {**dict.fromkeys(names, "sdk-secret"), "anthropic-beta": "novel"}
    async with simulated(provider, dialect) as runtime:
        await create(client(sdk, runtime), extra_headers=headers)
    [request] = provider.requests
    assert "sdk-secret" not in repr(request)
    assert ("anthropic-beta" in request.headers) == (sdk == dialect)


@pytest.mark.parametrize("sdk", SDKS)
async def test_the_sdks_retries_do_not_stack_on_seawalls(sdk, virtual_time):
    provider, attempts = Provider(default=Fail(429, retry_after=1)), []

    async def note(attempt):
        attempts.append(attempt)

    policy = {"request_classes": {"foreground": {"max_consecutive_overload_retries": 2}}}
    hooks = seawall.Hooks(post_attempt=[note])
    async with simulated(provider, hooks=hooks, retry_policy=policy) as runtime:
        with pytest.raises(SDKS[sdk].RateLimitError) as caught:
            await create(client(sdk, runtime, max_retries=5))
    assert len(provider.requests) == len(attempts) == 3
    assert caught.value.response.headers["retry-after"] == "1"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", SDKS)
@pytest.mark.parametrize(
    ("fault", "raised", "subtype"),
    [
        (Fail(401), "AuthenticationError", "invalid_auth"),
        (Fail(403), "PermissionDeniedError", "forbidden"),
        (Fail(404), "NotFoundError", "model_not_found"),
        (Fail(429, code="insufficient_quota"), "RateLimitError", "quota_exhausted"),
        (Fail(400, "maximum context length"), "BadRequestError", "context_length"),
        (Fail(400, code="content_filter"), "BadRequestError", "content_policy"),
        (Fail(500, in_body=True), "InternalServerError", "server_error"),
    ],
)
async def test_failures_are_the_sdks_own_exceptions(fault, raised, subtype, sdk, stream):
    provider = Provider(default=fault)
    async with simulated(provider, fallback={"num_retries": 0}) as runtime:
        with pytest.raises(getattr(SDKS[sdk], raised)) as caught:
            await create(client(sdk, runtime), stream=stream)
    assert len(provider.requests) == 1
    assert seawall.wrap_error(caught.value).subtype == subtype


@pytest.mark.parametrize("sdk", SDKS)
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_stream_cut_short_raises_after_its_text(dialect, sdk):
    seen = []
    async with simulated(Provider(Answer(["Half"], then="close")), dialect) as runtime:
        with pytest.raises(SDKS[sdk].APIError, match="ended before"):
            raising = client(sdk, runtime, {"on_break": "raise"})
            async for event in await create(raising, stream=True):
                seen.append(event)
    assert "Half" in repr(seen)


@pytest.mark.parametrize("sdk", SDKS)
async def test_closing_a_stream_frees_its_endpoint(sdk):
    async with simulated(Provider(Answer(["Half"], then=Hang()))) as runtime:
        async with await create(client(sdk, runtime), stream=True) as stream:
            await anext(stream)
            assert runtime.statistics()["a"].in_flight == 1
        await anyio.wait_all_tasks_blocked()


@pytest.mark.parametrize("arguments", ['{"city":', "[]"])
async def test_arguments_that_anthropic_cannot_carry_are_an_error(arguments):
    answer = canned.completion(None, tool_calls=[canned.function_call(arguments=arguments)])
    async with endpoint(answer) as (runtime, _):
        with pytest.raises(anthropic.InternalServerError, match="not a JSON object"):
            await create(client("anthropic", runtime))


@pytest.mark.parametrize("sdk", SDKS)
async def test_only_a_timeout_that_the_user_set_is_a_deadline(sdk, virtual_time):
    provider = Provider(Answer("late", delay=1200), default=Hang())
    async with simulated(provider) as runtime:
        await create(client(sdk, runtime, {"request_class": "background"}))
        for settings, options in [({"timeout": 3}, {}), ({}, {"timeout": 3})]:
            began = anyio.current_time()
            with pytest.raises(SDKS[sdk].APIStatusError) as caught:
                await create(client(sdk, runtime, **settings), **options)
            assert caught.value.status_code == 504
            assert anyio.current_time() - began == pytest.approx(3, abs=0.2)


async def test_a_header_picks_the_request_class_over_the_argument():
    seen = []

    async def note(attempt):
        seen.append((attempt.request_class, attempt.tags))

    hooks = seawall.Hooks(post_attempt=[note])
    options = {"request_class": "background", "tags": {"tenant": "t"}, "hooks": hooks}
    async with simulated(answering()) as runtime:
        sdk = client("openai", runtime, options)
        await create(sdk)
        await create(sdk, extra_headers={"X-Seawall-Request-Class": "foreground"})
    assert seen == [("background", {"tenant": "t"}), ("foreground", {"tenant": "t"})]


async def test_other_paths_and_unknown_models_are_refused_locally():
    provider = answering()
    async with simulated(provider) as runtime:
        gpt, claude = client("openai", runtime), client("anthropic", runtime)
        with pytest.raises(openai.BadRequestError, match=r"runtime\.call"):
            await gpt.moderations.create(model="a", input="Hi")
        with pytest.raises(openai.BadRequestError, match=r"runtime\.call"):
            await gpt.chat.completions.list()
        with pytest.raises(anthropic.BadRequestError, match=r"runtime\.call"):
            await claude.messages.count_tokens(model="a", messages=HI)
        with pytest.raises(openai.BadRequestError, match="nowhere"):
            await create(gpt, model="nowhere")
    assert not provider.requests


async def test_a_fallback_crosses_dialects_and_outlives_the_client():
    wire = canned.Canned(httpx.Response(503), canned.message(canned.text("Hei")))
    config = {
        "endpoints": {
            "a": {"base_url": "http://a"},
            "b": {"base_url": "http://b", "dialect": "anthropic"},
        },
        "fallback": {"fallbacks": {"a": ["b"]}, "num_retries": 0},
    }
    async with seawall.open_runtime(config, transport=wire) as runtime:
        async with client("openai", runtime) as sdk:
            answer = await create(sdk)
        assert (answer.model, answer.choices[0].message.content) == ("b", "Hei")
        assert (await runtime.generate("Hi", model="b")).text == "Hei"


@pytest.mark.only_on("asyncio")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_pydantic_ai_agent(dialect, stream):
    def weather(city: str) -> str:
        return f"rain in {city}"

    provider = Provider(Fail(429, retry_after=0), Answer(tool_calls=[CALL]), Answer("It rains."))
    async with simulated(provider, dialect) as runtime:
        through = OpenAIProvider(api_key="unused", http_client=seawall.http_client(runtime))
        agent = Agent(
            OpenAIChatModel("a", provider=through), tools=[weather], instructions="Be brief."
        )
        if stream:
            async with agent.run_stream("Rain?") as run:
                output = await run.get_output()
        else:
            output = (await agent.run("Rain?")).output
    assert output == "It rains."
    assert "rain in Oslo" in provider.requests[-1].prompt


async def test_anthropics_stream_reaches_the_openai_sdk_with_its_thinking():
    async with endpoint(ANTHROPIC_STREAM, dialect="anthropic") as (runtime, _):
        api = client("openai", runtime).chat.completions
        async with api.stream(model="a", messages=HI) as events:
            turn = (await events.get_final_completion()).choices[0].message
    calls = [(call.function.name, call.function.arguments) for call in turn.tool_calls]
    assert calls == [("weather", '{"city":"Oslo"}'), ("clock", "{}")]
    assert (turn.content, turn.reasoning_content) == ("Checking.", "Look it up.")
    assert turn.seawall_state["content"][0] == THINKING


@pytest.mark.slow
def test_every_public_name_imports_with_no_sdk_or_extra():
    program = """
import sys
sys.modules |= dict.fromkeys(["httpx2", "mcp", "jsonschema", "coredis", "opentelemetry"])
from seawall import *
http_client(None)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ValidationError: http_client needs a recent openai" in ran.stderr
