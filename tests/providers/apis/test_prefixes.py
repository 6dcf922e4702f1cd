import pytest
from msgspec import Raw
from msgspec.json import encode

from seawall import ChatRequest
from seawall.providers.apis.prefixes import outline_of

TEXT = "".join(f"Line {number} é.\n" for number in range(1000))


def outline(*contents, **body):
    roles = ["user", "assistant"] * len(contents)
    messages = [
        {"role": role, "content": each} for role, each in zip(roles, contents, strict=False)
    ]
    return outline_of(ChatRequest({"messages": messages, **body}))


def shared(one, other):
    keys = {each.key for each in other.prefixes}
    return max((each.offset for each in one.prefixes if each.key in keys), default=0)


@pytest.mark.parametrize("turns", [1, 2, 7, 300])
def test_a_turn_has_all_of_the_last_among_few_prefixes(turns):
    before, after = (outline(TEXT, *["Yes.", "And?"] * count) for count in (turns - 1, turns))
    assert shared(after, before) == before.prefixes[-1].offset
    assert after.turns == turns and len(after.prefixes) < 30


@pytest.mark.parametrize("times", [1, 100])
@pytest.mark.parametrize("between", ["\n", "\n\n", "\r\n\r\n", "\n\n \n"])
def test_questions_on_one_document_share_all_of_it(times, between):
    document = (TEXT * times).strip() + between
    assert shared(outline(document + "Why?"), outline(document + "How so?")) == len(document)


def test_texts_that_part_early_share_at_least_half_of_what_they_have_in_common():
    assert (
        len(TEXT) / 2 < shared(outline(TEXT + "a" + TEXT), outline(TEXT + "b" + TEXT)) <= len(TEXT)
    )


@pytest.mark.parametrize(
    "body", [{"tools": [{"name": "a"}]}, {"previous_response_id": "resp_1"}], ids=str
)
def test_what_comes_before_the_messages_sets_them_apart(body):
    assert shared(outline(TEXT), outline(TEXT, **body)) == 0


def test_prompts_that_differ_only_in_an_image_part_there():
    def showing(url):
        image = {"type": "image_url", "image_url": {"url": url}}
        return outline([{"type": "text", "text": TEXT}, image, {"type": "text", "text": TEXT}])

    assert shared(showing("data:a"), showing("data:b")) == len(TEXT)


def test_a_prompt_is_the_same_however_it_is_written():
    system, part = {"role": "system", "content": TEXT}, {"type": "text", "text": "Hi"}
    requests = [
        ChatRequest({"messages": [system, {"role": "user", "content": "Hi"}]}),
        ChatRequest({"messages": [system, {"role": "user", "content": Raw(encode([part]))}]}),
        ChatRequest(
            {"system": TEXT, "messages": [{"role": "user", "content": [part]}]}, "anthropic"
        ),
        ChatRequest({"instructions": TEXT, "input": "Hi"}, "responses"),
    ]
    assert len({outline_of(each) for each in requests}) == 1
