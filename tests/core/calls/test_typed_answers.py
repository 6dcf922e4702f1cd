"""A call's `output`: what is asked for, what is accepted, and what goes back to the model."""

import json
import subprocess
import sys
from dataclasses import dataclass, field, make_dataclass
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import anyio
import msgspec
import pydantic
import pytest

import seawall
from seawall.lab import Answer, Fail, Provider, SimulatedTransport
from seawall.providers.output import OutputForm
from tests.durability.workflows.support import trial
from tests.providers.strict import PROVIDERS, TIDE, ask, serving
from tests.support import classes, config_for, outcome, running

Mood = Literal["good", "bad"]
Score = Annotated[int, msgspec.Meta(ge=1, le=5)]


class Colour(Enum):
    RED = "red"


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str
    tricks: list[str] = field(default_factory=list)


class Tree(msgspec.Struct):
    kids: "list[Tree]"


class Note(TypedDict):
    text: str
    day: NotRequired[date]


class Even(pydantic.BaseModel):
    answer: int

    @pydantic.field_validator("answer")
    @classmethod
    def check(cls, value):
        if 8 // value and value % 2:
            raise ValueError("it must be even")
        return value


NESTED = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/n"}]}}
NESTED["$defs"] = {"n": {"type": "integer"}}
NAMED = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
OTHER_CAT = make_dataclass("Cat", [("lives", int)])


def saying(*steps, **settings):
    left = [Answer(each, **settings) if isinstance(each, str) else each for each in steps]
    return Provider(default=lambda _: left.pop(0) if left[1:] else left[0])


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Dog, '{"name": "Rex"}', Dog("Rex")),
        (Cat, '```JSON\n{"name": "a```b"}\n```', Cat("a```b")),
        (Cat, 'Here:\r\n````jsonc\r\n{"name": "Tom"}\r\n````\r\nEnjoy.', Cat("Tom")),
        (Cat, '```json{"name": "Tom"}```', Cat("Tom")),
        (Tree, '{"kids": [{"kids": []}]}', Tree([Tree([])])),
        (Even, '{"answer": 2}', Even(answer=2)),
        (Note, '{"text": "", "day": "2027-01-31"}', {"text": "", "day": date(2027, 1, 31)}),
        (Mood, '{"answer": "good"}', "good"),
        (Mood, '"good"', "good"),
        (Mood, "```\ngood\n```", "good"),
        (Literal["1"], "1", "1"),
        (Colour, "red\n", Colour.RED),
        (list[Cat], '[{"name": "Tom"}]', [Cat("Tom")]),
        (dict[str, int], '{"answer": 3}', {"answer": 3}),
        (Cat | Dog, '{"name": "Rex", "tricks": []}', Dog("Rex")),
        (Dog | Cat, '{"answer": {"name": "Tom"}}', Cat("Tom")),
        (Cat | OTHER_CAT, '{"lives": 9}', OTHER_CAT(9)),
        (Score | None, "null", None),
        (str, "Run ```ls``` now.", "Run ```ls``` now."),
        (NAMED, '{"name": "Tom", "age": 1}', {"name": "Tom", "age": 1}),
        (NESTED, '{"answer": [1, [2]]}', [1, [2]]),
    ],
)
async def test_an_answer_that_fits_is_paid_for_once(output, text, value):
    async with running({"a": saying(text)}) as runtime:
        reply = await runtime.generate("Hi", output=output)
    assert (reply.output, reply.text, len(reply.attempts)) == (value, text, 1)


@pytest.mark.parametrize(
    ("output", "text", "reason"),
    [
        (Mood, "fine", "Invalid enum value 'fine'"),
        (Score, '{"answer": 6}', "<= 5"),
        (Cat, '{"name": 1}', "at `$.name`"),
        (Cat, "Tom", "not JSON"),
        (Cat, " ", "it is empty"),
        pytest.param(Tree, '{"kids":[' * 5000, "not JSON", id="deep"),
        (str, '{"answer": "cut', "not JSON"),
        (Even, '{"answer": 3}', "it must be even"),
        (Even, '{"answer": 0}', "ZeroDivisionError"),
        (Cat | Dog, "{}", "as Dog, Object missing required field `name`"),
        (NESTED, '[["x"]]', "at `$[0]`"),
    ],
)
async def test_a_misfit_goes_back_with_the_reason_a_few_times(output, text, reason):
    async with running({"a": (provider := saying(text))}) as runtime:
        error = await outcome(runtime.generate("Hi", output=output))
    assert isinstance(error, seawall.InvalidAnswerError) and reason in error.message
    assert (error.turns, len(error.attempts), len(error.messages)) == (3, 3, 7)
    _, said, told = provider.requests[1].body["messages"]
    assert said["content"].strip() and reason in told["content"]
    assert error.usage.input_tokens == sum(each.usage.input_tokens for each in error.attempts)


async def test_the_reply_or_a_later_failure_counts_every_answer(virtual_time):
    usage = seawall.Usage(10, 2)
    provider = saying("fine", "good", "fine", Fail(400), usage=usage, delay=1)
    async with running({"a": provider}) as runtime:
        reply = await runtime.generate("Hi", output=Mood, system="Judge.", temperature=0)
        error = await outcome(runtime.generate("Hi", output=Mood))
    assert (reply.output, reply.usage.total_tokens) == ("good", 24)
    assert [each.started for each in reply.attempts] == pytest.approx([0, 1], abs=0.01)
    again = provider.requests[1].body
    assert (again["temperature"], len(again["messages"])) == (0, 4)
    assert (error.status, error.usage.total_tokens, len(error.attempts)) == (400, 12, 2)


@pytest.mark.parametrize("options", [{"timeout": 10}, {"request_class": "brief"}])
async def test_the_timeout_covers_all_the_answers(virtual_time, options):
    policy = classes(brief={"timeout": 10})
    async with running({"a": saying("fine", delay=4)}, retry_policy=policy) as runtime:
        began = anyio.current_time()
        error = await outcome(runtime.generate("Hi", output=Mood, **options))
        assert anyio.current_time() - began == pytest.approx(10, abs=0.1)
    assert isinstance(error, seawall.TimeoutError) and "its 10 s" in error.message


@pytest.mark.parametrize("reason", ["length", "content_filter"])
async def test_an_answer_that_was_cut_or_refused_is_not_asked_for_again(reason):
    async with running({"a": saying("12", finish_reason=reason)}) as runtime:
        error = await outcome(runtime.generate("Hi", output=int))
    assert isinstance(error, seawall.InvalidAnswerError) and len(error.attempts) == 1


async def test_a_call_of_a_tool_is_returned_with_no_output():
    async with serving("groq") as (runtime, _):
        reply = await runtime.generate("Hi", output=Cat, tools=[TIDE])
    assert (reply.output, reply.tool_calls[0].name) == (None, "tide")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"output": Cat, "response_format": Cat}, "only one"),
        ({"output": Cat, "n": 2}, "`n` must be 1"),
        ({"output": Cat, "max_answer_attempts": 0}, "positive whole number"),
        ({"output": "Cat"}, "not a type"),
        ({"output": [Cat]}, "not a type"),
        ({"output": Cat | make_dataclass("Rat", [("name", str)])}, "same fields"),
        ({"output": {"type": "cat"}}, "not valid"),
        ({"output": {"items": {"$ref": "#/$defs/cat"}}}, "does not hold"),
        ({"output": {"$ref": "other.json"}}, "does not hold"),
    ],
)
async def test_what_cannot_work_is_refused_before_it_is_sent(keywords, words):
    async with running({"a": (provider := saying("x"))}) as runtime:
        with pytest.raises(seawall.ValidationError, match=words):
            await runtime.generate("Hi", **keywords)
    assert not provider.requests


async def test_only_the_keyword_of_generate_is_the_option():
    async with running({"a": (provider := saying("x"))}) as runtime:
        with pytest.raises(seawall.ValidationError, match="takes no `output`"):
            runtime.stream("Hi", output=Cat)
        with pytest.raises(seawall.ValidationError, match="takes no `output`"):
            await runtime.embed(["Hi"], output=Cat)
        body = {"messages": [{"role": "user", "content": "Hi"}], "output": "theirs"}
        reply = await runtime.generate(seawall.ChatRequest(body), output=None)
        async with seawall.http_client(runtime) as client:
            await client.post("http://a/v1/chat/completions", json=body | {"model": "a"})
    assert reply.output is None
    assert [each.body["output"] for each in provider.requests] == ["theirs"] * 2


TURNS = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("name", PROVIDERS)
@pytest.mark.parametrize(
    "prompt",
    [
        "Hi",
        seawall.ChatRequest({"messages": TURNS, "max_tokens": 9}, "anthropic"),
        seawall.ChatRequest({"input": "Hi", "store": False}, "responses"),
    ],
)
async def test_any_api_is_asked_and_corrected_at_any_provider(name, prompt):
    async with serving(name) as (runtime, provider):
        provider.words = '{"answer": 5}'
        assert (await runtime.generate(prompt, output=Score)).output == 5
        assert "maximum" in json.dumps(provider.sent)
        provider.words = '{"answer": 6}'
        error = await outcome(runtime.generate(prompt, output=Score, max_answer_attempts=2))
    assert (type(error), error.turns) == (seawall.InvalidAnswerError, 2)
    assert "<= 5" in json.dumps(provider.sent)


@pytest.mark.parametrize("name", ["anthropic", "groq"])
async def test_a_fixs_own_check_takes_a_fence_off(name):
    asked = {"response_format": OutputForm.of(Score).response_format}
    async with serving(name) as (runtime, provider):
        provider.words = '```json\n{"answer": 5}\n```'
        reply = await runtime.generate("Hi", **asked)
        streamed = await outcome(ask(runtime, "Hi", True, **asked))
    assert reply.text == reply.message["content"] == '{"answer": 5}'
    assert b"```" not in reply.body and "not JSON" in streamed.message


@pytest.mark.parametrize(
    ("output", "is_strict"),
    [
        *((each, True) for each in (Dog, Tree, Even, Mood, Score, Cat | Dog, NAMED)),
        *((each, False) for each in (Note, dict[str, int], Any, set[int], tuple[int, str])),
        (NAMED | {"required": []}, False),
        ({"type": "string", "pattern": "(?!a)"}, False),
        ({"enum": [*range(1001)]}, False),
    ],
)
def test_a_schema_is_strict_only_where_it_can_be_enforced(output, is_strict):
    shape = OutputForm.of(output).response_format["json_schema"]
    assert (shape["strict"], shape["schema"]["type"]) == (is_strict, "object")


def test_a_requests_own_form_is_found_in_any_apis_words():
    for output, text, data in [(NESTED, '{"answer":[[1]]}', [[1]]), (Even, '{"answer":2}', None)]:
        chat = OutputForm.of(output).response_format
        flat = {"type": "json_schema", "schema": chat["json_schema"]["schema"]}
        held = [{name: {"format": flat}} for name in ("text", "output_config")]
        for params in ({"response_format": chat}, {"output_format": flat}, *held):
            form = OutputForm.asked_by(params)
            assert form.read(text).data == (data or json.loads(text))
            assert isinstance(form.read('{"answer": ["x"]}'), str)
    assert OutputForm.asked_by({"response_format": {"type": "text"}, "text": 1}) is None
    for shape in ({"type": "json_object"}, {"type": "json_schema", "schema": {"type": 1}}):
        form = OutputForm.asked_by({"output_format": shape})
        assert form.read("```\n[1]\n```").text == "[1]" and "not JSON" in form.read("one")
    assert OutputForm.of(Dog).read('{"name": "Rex"}').data == {"name": "Rex", "tricks": []}
    assert isinstance(OutputForm.of(str).read("\ud800"), str)


async def test_a_workflow_replays_each_answer_and_has_the_value_again():
    texts, seen = iter(["Tom", '{"name": "Tom"}']), []

    async def flow(job):
        reply = await t.runtime.generate("Hi", output=Cat)
        kept = await seawall.step(anyio.to_thread.run_sync, lambda: reply)
        seen.append((reply.output, kept.output, reply.usage, len(reply.attempts)))
        return await seawall.receive()

    async with trial(flow, lambda _: Answer(next(texts))) as t:
        await t.reply("done")
        assert (await t.states())[:2] == [("generate", "finished")] * 2
    assert len(seen) == 2 and seen[0] == seen[1] and seen[0][:2] == (Cat("Tom"), Cat("Tom"))


def test_what_journals_know_a_request_and_a_reply_by_is_unchanged():
    assert "output" not in seawall.Reply.__struct_fields__
    assert b"is_checked" not in msgspec.json.encode(seawall.ChatRequest({}))


def test_blocking_code_gets_the_value_too():
    transport = SimulatedTransport({"a": saying("fine", "bad")})
    with seawall.open_runtime_sync(config_for(["a"]), transport=transport) as runtime:
        assert runtime.generate("Hi", output=Mood).output == "bad"


def test_a_plain_call_imports_none_of_it():
    unwanted = "{'seawall.providers.output', 'seawall.providers.shapes', 'jsonschema'}"
    code = f"import seawall, sys; seawall.open_runtime; assert not {unwanted} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
