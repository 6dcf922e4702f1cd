"""What the official SDKs make of a stream that broke on its way to Seawall."""

import openai
import pytest

from seawall import ToolCall, Usage
from seawall.lab import Answer, Provider, Raw, Reset
from seawall.lab.simulator.dialects import Anthropic, Responses
from seawall.lab.simulator.steps import Received
from tests.gateway.test_answering_the_sdks import DIALECTS, HI, client, simulated
from tests.support import classes, running

CONTINUE = classes(foreground={"on_break": "continue"})


async def assembled(runtime, api, **options):
    """The text as it came, and the SDK's own whole answer: its text and its output tokens."""
    sdk = client("anthropic" if api == "anthropic" else "openai", runtime, options)
    if api == "anthropic":
        async with sdk.messages.stream(model="a", messages=HI, max_tokens=99) as stream:
            events = [each async for each in stream]
            whole = await stream.get_final_message()
        kinds = [each.type for each in events]
        assert kinds.count("message_start") == 1
        assert kinds.count("content_block_stop") == len(whole.content)
        text = "".join(each.text for each in events if each.type == "text")
        return text, whole.content[0].text, whole.usage.output_tokens
    if api == "responses":
        async with sdk.responses.stream(model="a", input="Hi") as stream:
            events = [each async for each in stream]
            whole = await stream.get_final_response()
        numbers = [each.sequence_number for each in events]
        assert numbers == sorted(set(numbers))
        assert [each.type for each in events].count("response.output_text.done") == 1
        assert {each.item_id for each in events if "_text" in each.type} == {whole.output[0].id}
        text = "".join(each.delta for each in events if each.type.endswith("text.delta"))
        return text, whole.output_text, whole.usage.output_tokens
    asked = {"model": "a", "messages": HI, "stream_options": {"include_usage": True}}
    async with sdk.chat.completions.stream(**asked) as stream:
        events = [each async for each in stream]
        whole = await stream.get_final_completion()
    assert len({each.chunk.id for each in events if each.type == "chunk"}) == 1
    text = "".join(each.delta for each in events if each.type == "content.delta")
    return text, whole.choices[0].message.content, whole.usage.completion_tokens


@pytest.mark.parametrize("second", DIALECTS)
@pytest.mark.parametrize("first", DIALECTS)
@pytest.mark.parametrize("api", DIALECTS)
async def test_a_joined_stream_is_one_answer(virtual_time, api, first, second):
    a = Provider(Answer(["One ", "two "], then=Reset()), default=Reset())
    rest = Answer(" four.", [ToolCall("c", "f", "{}")], usage=Usage(9, 5))
    b = Provider(Answer(" three", then="close"), rest)
    endpoints = {"a": {"dialect": first}, "b": {"dialect": second}}
    async with running({"a": a, "b": b}, endpoints=endpoints, retry_policy=CONTINUE) as runtime:
        assert await assembled(runtime, api) == ("One two three four.",) * 2 + (2 + 1 + 5,)


@pytest.mark.parametrize(("api", "writing"), [("anthropic", Anthropic), ("responses", Responses)])
async def test_a_break_just_after_the_text_was_closed(virtual_time, api, writing):
    writer = writing(Received(0, "", {}, {}), Answer("One two"))
    closed = Raw(200, writer.opening() + writer.chunk("One two") + writer.tool_calls())
    async with simulated(Provider(closed, Answer(" three")), api) as runtime:
        text, whole, _ = await assembled(runtime, api, on_break="continue")
    assert text == whole == "One two three"


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("api", DIALECTS)
async def test_a_stream_that_may_restart_shows_only_its_last_answer(virtual_time, api, dialect):
    provider = Provider(Answer("Wrong", then=Reset()), Answer(["All ", "anew"]))
    async with simulated(provider, dialect) as runtime:
        assert await assembled(runtime, api, on_break="restart") == ("All anew", "All anew", 2)


@pytest.mark.parametrize("fields", [{"store": True}, {"previous_response_id": "resp_1"}])
async def test_a_response_that_its_caller_counts_on_being_stored_is_not_joined(
    virtual_time, fields
):
    provider = Provider(Answer("One", then=Reset()), Answer(" two"))
    async with simulated(provider, "responses", retry_policy=CONTINUE) as runtime:
        responses = client("openai", runtime).responses
        with pytest.raises(openai.APIError, match="reset"):
            async for _ in await responses.create(model="a", input="Hi", stream=True, **fields):
                pass
    assert len(provider.requests) == 1
