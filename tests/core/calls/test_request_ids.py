"""A call's id, its end user, and the provider's own id for each attempt."""

import random

import anthropic
import openai
import pytest

import seawall
from seawall.lab import Answer, Fail, Provider
from tests.support import outcome, read, running


async def test_a_reply_its_attempts_and_its_event_share_an_id(virtual_time):
    failure = Fail(500, headers={"x-request-id": "first"})
    provider, events = Provider(failure, Answer("Hi", headers={"x-request-id": "second"})), []
    async with running({"a": provider}) as runtime:
        runtime.subscribe(events.append)
        reply = await runtime.generate("Hi")
    assert reply.request_id.startswith("req_")
    assert [each.request_id for each in events] == [reply.request_id] * 3
    assert [each.provider_request_id for each in reply.attempts] == ["first", "second"]


async def test_every_kind_of_result_has_an_id_of_its_own(virtual_time):
    async with running({"a": Provider(Fail(400))}) as runtime:
        results = [await outcome(runtime.generate("Hi")), stream := runtime.stream("Hi")]
        await read(stream)
        for _ in range(2):
            random.seed(0)
            results.append(await runtime.generate("Hi"))
        results.append(embedded := await runtime.embed(["a"] * 5000))
        results.append(await outcome(runtime.generate("Hi", output=int, max_answer_attempts=1)))
    assert len({each.request_id for each in results} - {""}) == len(results)
    assert stream.reply.request_id == stream.request_id
    assert len(embedded.attempts) > 1 == len({each.request_id for each in embedded.attempts})


async def test_a_call_that_is_never_sent_has_its_own_id(virtual_time):
    async with running({"a": Provider(default=Fail(401))}) as runtime:
        errors = [await outcome(runtime.generate("Hi")) for _ in range(8)]
    assert not errors[-1].attempts and len({each.request_id for each in errors} - {""}) == 8


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"request-id": "req_011"}, "req_011"),
        ({"X-Request-Id": "a-b"}, "a-b"),
        ({"x-amzn-RequestId": "c"}, "c"),
        ({"apim-request-id": "d"}, "d"),
        ({"x-request-id": "e" * 999}, "e" * 128),
        ({"x-client-request-id": "f"}, None),
    ],
)
async def test_each_providers_header_is_read(virtual_time, headers, expected):
    async with running({"a": Provider(default=Answer("Hi", headers=headers))}) as runtime:
        await read(stream := runtime.stream("Hi"))
        for reply in (stream.reply, await runtime.generate("Hi")):
            assert reply.attempts[0].provider_request_id == expected


@pytest.mark.parametrize(
    ("keywords", "user"),
    [
        ({"user": "u1"}, "u1"),
        ({"safety_identifier": "u2"}, "u2"),
        ({"metadata": {"user_id": "u3"}}, "u3"),
        ({"user": "u" * 999}, "u" * 256),
        ({"user": 7, "metadata": "no"}, None),
    ],
)
async def test_an_attempt_has_its_end_user(virtual_time, keywords, user):
    async with running({"a": Provider()}) as runtime:
        assert (await runtime.generate("Hi", **keywords)).attempts[0].user == user


async def test_the_sdks_find_the_id():
    hi, events = [{"role": "user", "content": "Hi"}], []
    async with running({"a": Provider(Fail(400))}) as runtime:
        runtime.subscribe(events.append)
        client = openai.AsyncOpenAI(api_key="-", http_client=seawall.http_client(runtime))
        with pytest.raises(openai.BadRequestError) as raised:
            await client.chat.completions.create(model="a", messages=hi)
        completion = await client.chat.completions.create(model="a", messages=hi)
        client = anthropic.AsyncAnthropic(api_key="-", http_client=seawall.http_client(runtime))
        message = await client.messages.create(model="a", messages=hi, max_tokens=9)
    ids = [each.request_id for each in events if isinstance(each, seawall.CallEnded)]
    assert [raised.value.request_id, completion._request_id, message._request_id] == ids
