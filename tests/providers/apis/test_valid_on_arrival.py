"""A request that is valid in the caller's API is valid in the endpoint's, or else is refused."""

import base64
import json

import anthropic
import httpx
import pytest

import seawall
from seawall import ChatRequest
from tests.providers.apis.canned import (
    ANTHROPIC_STREAM,
    DONE,
    chunk,
    completion,
    endpoint,
    function_call,
    message,
    sse,
    text,
    tool_use,
)
from tests.providers.apis.canned_responses import called, response, said, sdk, thought
from tests.providers.strict import ask

both_ways = pytest.mark.parametrize("stream", [False, True])
HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
MARK = {"type": "ephemeral", "ttl": "1h"}
PNG, PDF, LINK = "iVBORw0K", "JVBERi0x", "https://example.com/a.pdf"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
ANSWERS = {"openai": completion(), "anthropic": message(text("ok")), "responses": response(said())}


def chat(**body):
    return ChatRequest({"messages": [HI], **body})


def claude(**body):
    return ChatRequest({"messages": [HI], "max_tokens": 99, **body}, "anthropic")


def responses(**body):
    return ChatRequest({"input": [HI], **body}, "responses")


def user(*parts):
    return {"role": "user", "content": [*parts]}


def assistant(*blocks):
    return {"role": "assistant", "content": [*blocks]}


def result(*content, id="toolu_1", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": [*content], **fields}


def function(name="weather", **fields):
    return {"type": "function", "function": {"name": name, "parameters": SCHEMA}, **fields}


def claude_tool(name="weather", **fields):
    return {"name": name, "input_schema": SCHEMA, **fields}


async def arriving(request, dialect, **settings):
    """The body that a server of that API alone is sent."""
    needs_moving = (request.dialect, dialect) == ("responses", "openai")
    answers = [httpx.Response(404)] * needs_moving + [ANSWERS[dialect]]
    async with endpoint(*answers, dialect=dialect, cache_marks=False, **settings) as (
        runtime,
        wire,
    ):
        await runtime.generate(request)
    return wire.sent


# Limits on values.


@pytest.mark.parametrize("dialect", ["openai", "responses"])
async def test_a_long_user_id_becomes_a_short_one_that_still_tells_users_apart(dialect):
    first, again, other = [
        (await arriving(claude(metadata={"user_id": "u" * 149 + end}), dialect))["user"]
        for end in "aab"
    ]
    assert len(first) == 64 and first == again != other


@pytest.mark.parametrize("id", ["ada@example.com", "u" * 300])
async def test_anthropic_gets_an_opaque_user_id(id):
    sent = (await arriving(chat(user=id), "anthropic"))["metadata"]["user_id"]
    assert len(sent) == 64 and sent.isalnum()


@pytest.mark.parametrize(("tier", "sent"), [("flex", "flex"), ("on_demand", None)])
async def test_responses_gets_only_a_service_tier_that_it_has(tier, sent):
    assert (await arriving(chat(service_tier=tier), "responses")).get("service_tier") == sent


async def test_an_image_is_labelled_for_anthropic_as_what_it_is():
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,/9j/4AAQ"}}
    sent = await arriving(chat(messages=[user(part)]), "anthropic")
    assert sent["messages"][0]["content"][0]["source"]["media_type"] == "image/jpeg"


@both_ways
@pytest.mark.parametrize("name", ["mcp__" + "x" * 70, "met.weather"])
async def test_a_tool_is_renamed_for_the_provider_alone(name, stream):
    def answer(request):
        body = json.loads(request.content)
        sent = body["tools"][0]["function"]["name"]
        assert len(sent) <= 64 and sent.replace("_", "").isalnum()
        assert body["tool_choice"]["function"]["name"] == sent
        assert body["messages"][1]["tool_calls"][0]["function"]["name"] == sent
        calls = [function_call(name=sent) | {"index": 0}]
        if stream:
            return httpx.Response(
                200, content=sse(chunk(None, "tool_calls", tool_calls=calls), DONE)
            )
        return httpx.Response(200, json=completion(None, "tool_calls", tool_calls=calls))

    request = claude(
        messages=[HI, assistant(tool_use(name=name)), user(result(text("Rain")))],
        tools=[claude_tool(name)],
        tool_choice={"type": "tool", "name": name},
    )
    config = {"endpoints": {"a": {"base_url": "http://a/v1"}}}
    async with seawall.open_runtime(config, transport=httpx.MockTransport(answer)) as runtime:
        assert (await ask(runtime, request, stream)).tool_calls[0].name == name


async def test_a_long_call_id_does_not_cost_a_messages_caller_its_reasoning():
    output = [thought(), called() | {"call_id": "c" * 43}]
    async with endpoint(response(*output), dialect="responses") as (runtime, wire):
        api = sdk(runtime, anthropic.AsyncAnthropic).messages
        answer = await api.create(model="a", messages=[HI], max_tokens=99)
        history = [HI, assistant(*answer.content), user(result(text("Rain"), id="c" * 43))]
        await api.create(model="a", messages=history, max_tokens=99)
    assert wire.sent["input"][1:3] == output


# Reasoning.

OFF, ADAPTIVE = {"type": "disabled"}, {"type": "adaptive"}
BUDGET = {"type": "enabled", "budget_tokens": 2000}
GOOGLE = {"google": {"thinking_config": {"thinking_budget": 2000, "include_thoughts": True}}}


@pytest.mark.parametrize(
    ("switch", "effort", "thinking"),
    [
        ({"thinking": {"type": "enabled"}}, "medium", ADAPTIVE),
        ({"thinking": {"type": "enabled", "clear_thinking": False}}, "medium", ADAPTIVE),
        ({"thinking": {"clear_thinking": False}}, None, None),
        ({"thinking": OFF}, "none", OFF),
        ({"thinking": BUDGET}, "low", BUDGET),
        ({"enable_thinking": True}, "medium", ADAPTIVE),
        ({"enable_thinking": True, "thinking_budget": 2000}, "low", BUDGET),
        ({"enable_thinking": False, "thinking_budget": 2000}, "none", OFF),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "none", OFF),
        ({"reasoning": {"enabled": True, "exclude": True}}, "medium", ADAPTIVE),
        ({"reasoning": {"enabled": True, "effort": "high"}}, "high", ADAPTIVE),
        ({"reasoning": {"max_tokens": 2000}}, "low", BUDGET),
        ({"reasoning": {"effort": "none"}}, "none", OFF),
        ({"reasoning_effort": "default", "reasoning_format": "parsed"}, "medium", ADAPTIVE),
        ({"disable_reasoning": True}, "none", OFF),
        ({"think": False}, "none", OFF),
        ({"prompt_mode": "reasoning"}, "medium", ADAPTIVE),
        ({"extra_body": GOOGLE}, "low", BUDGET),
    ],
    ids=str,
)
async def test_each_providers_switch_for_reasoning_is_translated(switch, effort, thinking):
    sent = await arriving(chat(**switch), "responses")
    assert sent.pop("reasoning", None) == (effort and {"effort": effort})
    assert sent.keys() == {"model", "input", "store"}
    sent = await arriving(chat(**switch), "anthropic")
    assert sent.pop("thinking", None) == thinking
    assert sent.pop("output_config", None) == ({"effort": "high"} if effort == "high" else None)
    assert sent.keys() == {"model", "messages", "max_tokens"}


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"thinking": OFF}, "none"),
        ({"thinking": ADAPTIVE}, "medium"),
        ({"thinking": ADAPTIVE, "output_config": {"effort": "max"}}, "max"),
    ],
)
async def test_anthropics_thinking_becomes_an_effort(fields, effort):
    assert (await arriving(claude(**fields), "openai"))["reasoning_effort"] == effort


@pytest.mark.parametrize(
    ("budget", "limit", "sent"), [(100, 9000, 1024), (8000, 4000, 2000), (8000, 500, None)]
)
async def test_a_budget_fits_between_anthropics_least_and_the_output_limit(budget, limit, sent):
    body = await arriving(chat(thinking_budget=budget, max_tokens=limit), "anthropic")
    assert (body["thinking"].get("budget_tokens"), body["max_tokens"]) == (sent, limit)


async def test_an_endpoints_own_switch_reaches_it_as_written():
    params = {"chat_template_kwargs": {"enable_thinking": False}}
    async with endpoint(completion(), params=params) as (runtime, wire):
        await runtime.generate(responses())
    assert wire.sent == {"model": "a", "messages": [HI], **params}


# Content.


async def test_cache_marks_on_tools_and_messages_reach_anthropic():
    calls = [function_call("a"), function_call("b") | {"cache_control": MARK}]
    messages = [
        {"role": "system", "content": "Be brief.", "cache_control": MARK},
        HI,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Rain", "cache_control": MARK},
        {"role": "tool", "tool_call_id": "b", "content": [text("Sun") | {"cache_control": MARK}]},
    ]
    tools = [function(cache_control=MARK)]
    sent = await arriving(chat(messages=messages, tools=tools), "anthropic")
    assert sent["tools"] == [claude_tool(cache_control=MARK)]
    assert sent["system"] == [text("Be brief.") | {"cache_control": MARK}]
    assert [each.get("cache_control") for each in sent["messages"][1]["content"]] == [None, MARK]
    assert sent["messages"][2] == user(
        result(text("Rain"), id="a", cache_control=MARK),
        result(text("Sun"), id="b", cache_control=MARK),
    )


async def test_an_image_in_a_tools_result_stays_there_where_the_api_allows():
    url = f"data:image/png;base64,{PNG}"
    request = claude(
        messages=[HI, assistant(tool_use()), user(result(text("Map"), IMAGE), text("Well?"))],
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert (await arriving(request, "openai"))["messages"][2:] == [
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Map"},
        user(text("From the call toolu_1:"), {"type": "image_url", "image_url": {"url": url}}),
        {"role": "user", "content": "Well?"},
    ]
    output = (await arriving(request, "responses"))["input"][2]["output"]
    assert [part.get("image_url") for part in output] == [None, url]
    back = responses(
        input=[
            HI,
            called(),
            {"type": "function_call_output", "call_id": "call_1", "output": output},
        ]
    )
    sent = await arriving(back, "anthropic")
    assert sent["messages"][2] == user(result(text("Map"), IMAGE, id="call_1"))


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ({"type": "document_url", "document_url": LINK}, {"type": "url", "url": LINK}),
        ({"type": "file", "file": {"file_data": LINK}}, {"type": "url", "url": LINK}),
        (
            {"type": "file_url", "file_url": {"url": PDF}},
            {"type": "base64", "media_type": "application/pdf", "data": PDF},
        ),
        (
            {"type": "file", "file": {"file_data": "data:text/csv;base64,YSxi"}},
            {"type": "text", "media_type": "text/plain", "data": "a,b"},
        ),
    ],
)
async def test_each_providers_form_of_a_file_becomes_a_document(part, source):
    sent = await arriving(chat(messages=[user(part)]), "anthropic")
    assert sent["messages"] == [user({"type": "document", "source": source})]


async def test_a_document_keeps_its_link_and_its_context():
    document = {"type": "document", "source": {"type": "url", "url": LINK}, "context": "From 1990"}
    sent = await arriving(claude(messages=[user(document)]), "responses")
    assert sent["input"][0]["content"] == [
        {"type": "input_text", "text": "From 1990"},
        {"type": "input_file", "file_url": LINK},
    ]


async def test_audio_passes_between_openais_two_apis():
    data = base64.b64encode(b"ID3").decode()
    part = {"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}}
    items = (await arriving(chat(messages=[user(part)]), "responses"))["input"]
    assert items[0]["content"][0]["audio_url"] == f"data:audio/mpeg;base64,{data}"
    assert (await arriving(responses(input=items), "openai"))["messages"] == [user(part)]


async def test_a_summary_stands_for_what_came_before_it():
    def compacted(summary):
        turn = assistant({"type": "compaction", "content": summary}, text("Go on."))
        return claude(messages=[HI, turn, HI], system="Be brief.")

    said = [each["content"] for each in (await arriving(compacted("Tides"), "openai"))["messages"]]
    assert said == ["Be brief.", "A summary of the conversation so far:\n\nTides", "Go on.", "Hi"]
    said = [each["content"] for each in (await arriving(compacted(None), "openai"))["messages"]]
    assert said == ["Be brief.", "Hi", "Go on.", "Hi"]


async def test_a_system_message_for_one_turn_is_gone_after_it():
    def note(words):
        return {"role": "system", "content": words, "clear_at": "next_user_message"}

    messages = [HI, note("Old"), assistant(text("Yes")), HI, note("New")]
    sent = await arriving(claude(messages=messages), "openai")
    assert [each["content"] for each in sent["messages"]] == ["Hi", "Yes", "Hi", "New"]


# Tools.


async def test_anthropics_deferred_tools_are_all_offered_until_one_is_withdrawn():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    search = {"type": "server_tool_use", "id": "s", "name": "tool_search_tool_bm25", "input": {}}
    found = {"type": "tool_search_tool_result", "tool_use_id": "s", "content": {}}
    request = claude(
        tools=[
            {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
            *(claude_tool(name, defer_loading=True) for name in ("weather", "tide", "refund")),
        ],
        messages=[
            HI,
            assistant(search, found, tool_use()),
            user(result({"type": "tool_reference", "tool_name": "tide"})),
            change("tool_addition", type="tool_definition", definition=claude_tool("clock")),
            change("tool_removal", type="tool_reference", name="refund"),
        ],
    )
    sent = await arriving(request, "openai")
    assert sent["tools"] == [function("weather"), function("tide"), function("clock")]
    assert [each["content"] for each in sent["messages"][1:]] == [
        None,
        "The tool `tide` is now available.",
        "The tool `clock` is now available.",
        "The tool `refund` is no longer available.",
    ]


async def test_the_tools_that_responses_items_loaded_are_offered_and_called_as_declared():
    weather = {"type": "function", "name": "weather", "parameters": SCHEMA, "defer_loading": True}
    search = {"call_id": "s", "execution": "client"}
    history = [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [{"type": "custom", "name": "sh"}],
        },
        HI,
        {"type": "tool_search_call", "execution": "server", "arguments": {}},
        {"type": "tool_search_output", "execution": "server", "tools": [weather]},
        called() | {"namespace": "weather"},
        {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
        {"type": "tool_search_call", "arguments": {"for": "tides"}, **search},
        {"type": "tool_search_output", "tools": [], **search},
    ]
    answer = message(tool_use(name="sh", input="ls"), stop_reason="tool_use")
    async with endpoint(answer, dialect="anthropic") as (runtime, wire):
        tools = [{"type": "tool_search"}, weather]
        [call] = (await sdk(runtime).responses.create(model="a", input=history, tools=tools)).output
    assert (call.type, call.input) == ("custom_tool_call", "ls")
    assert [each["name"] for each in wire.sent["tools"]] == ["weather", "sh"]
    uses = [each["content"][0]["name"] for each in wire.sent["messages"][1::2]]
    assert uses == ["weather", "tool_search"]


async def test_only_the_allowed_tools_are_offered_to_anthropic():
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "tide"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    sent = await arriving(
        chat(tools=[function(), function("tide")], tool_choice=choice), "anthropic"
    )
    assert (sent["tools"], sent["tool_choice"]) == ([claude_tool("tide")], {"type": "any"})


async def test_mistrals_ways_are_understood():
    thinking = {"type": "thinking", "thinking": [text("Hm.")]}
    messages = [HI, assistant(thinking, text("Yes")) | {"prefix": False}, HI]
    tools = [{"function": function()["function"]}]
    request = chat(messages=messages, tools=tools, tool_choice="any", random_seed=1)
    sent = await arriving(request, "anthropic")
    assert (sent["tools"], sent["tool_choice"]) == ([claude_tool()], {"type": "any"})
    assert sent["messages"][1] == assistant(text("Yes"))


@both_ways
async def test_a_caller_of_the_older_functions_is_answered_in_their_form(stream):
    whole = message(tool_use(city="Oslo"), stop_reason="tool_use")
    first = ANTHROPIC_STREAM if stream else whole
    async with endpoint(first, whole, dialect="anthropic") as (runtime, wire):
        api = sdk(runtime).chat.completions
        options = {"model": "a", "functions": [function()["function"]], "function_call": "auto"}
        if stream:
            async with api.stream(messages=[HI], **options) as events:
                [choice] = (await events.get_final_completion()).choices
        else:
            [choice] = (await api.create(messages=[HI], **options)).choices
        outcome = {"role": "function", "name": "weather", "content": "Rain"}
        await api.create(messages=[HI, choice.message, outcome], **options)
    call = choice.message.function_call
    assert (call.name, call.arguments) == ("weather", '{"city":"Oslo"}')
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert wire.sent["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}
    use, [answer] = wire.sent["messages"][1]["content"][-1], wire.sent["messages"][2]["content"]
    assert answer == result(text("Rain"), id=use["id"])


# What has no equivalent.

CITED = {"type": "document", "source": {"type": "url", "url": LINK}}


@pytest.mark.parametrize(
    ("request_", "dialect", "why"),
    [
        (chat(messages=[HI, assistant(text("{")) | {"prefix": True}]), "responses", "continue"),
        (chat(chat_template_kwargs={"thinking": True, "x": 1}), "responses", "chat_template"),
        (chat(reasoning={"mode": "pro"}), "anthropic", "reasoning.mode"),
        (chat(provider={"only": ["xai"]}), "anthropic", "provider"),
        (chat(tool_choice="required"), "responses", "forces a call"),
        (claude(max_tokens=0), "responses", "fills the cache"),
        (claude(messages=[user(CITED)]), "openai", "by its URL"),
        (claude(messages=[user(CITED | {"citations": {"enabled": True}})]), "responses", "cita"),
        (claude(messages=[user(result(status="running"))]), "openai", "running"),
        (responses(prompt_cache_options={"prewarm": True}), "anthropic", "prewarm"),
        (responses(tools=[{"type": "tool_search", "execution": "client"}]), "anthropic", "search"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_carried_over_is_refused_by_name(request_, dialect, why):
    async with endpoint(ANSWERS[dialect], dialect=dialect) as (runtime, wire):
        with pytest.raises(seawall.ValidationError, match=why):
            await runtime.generate(request_)
    assert not wire.requests


async def test_a_files_name_reaches_anthropic():
    file = {"filename": "old.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}
    sent = await arriving(chat(messages=[user({"type": "file", "file": file})]), "anthropic")
    assert sent["messages"][0]["content"][0]["title"] == "old.pdf"


async def test_a_blank_stop_sequence_skips_anthropic():
    with pytest.raises(seawall.ValidationError, match="only white space"):
        await arriving(chat(stop=["END", "\n"]), "anthropic")


async def test_adjacent_items_are_one_message():
    items = [{"role": role, "content": n} for role in ("developer", "assistant") for n in "abc"]
    sent = await arriving(responses(input=[*items, HI]), "openai")
    assert [each["content"] for each in sent["messages"]] == ["a\n\nb\n\nc"] * 2 + ["Hi"]
