"""Edits that ask less of the provider, each with the check that Seawall makes in its place."""

import json
from collections.abc import Iterator
from functools import partial

from ..apis.codec import UNREADABLE, Json, decode, encode, replaced, unfenced
from ..apis.conversation import Reply, Untranslatable
from ..apis.formats import subschemas
from ..draft import CHAT, MESSAGES, RESPONSES, Draft
from .roots import with_plain_root
from .schemas import breach, first_look

# Claude's structured outputs take none of these.
_LIMITS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
    *("contains", "minContains", "maxContains", "minProperties", "maxProperties"),
    *("propertyNames", "dependentRequired", "not"),
)
_STRICT_TOOLS = 20  # the most that Claude takes


def ask_for_call(draft: Draft, _: str) -> bool:
    choice = draft.own("tool_choice")
    kind = choice.get("type") if isinstance(choice, dict) else choice
    if kind not in ("required", "any", "function", "tool"):
        return False
    name = choice.get("function", choice)["name"] if kind in ("function", "tool") else None
    draft.check(partial(_missing_call, name))
    tool = f"the tool `{name}`" if name else "one of the tools"
    draft.instruct(f"Respond by calling {tool}. Do not answer in words alone.")
    if draft.dialect == MESSAGES:
        choice["type"] = "auto"
        choice.pop("name", None)
    else:
        draft.body["tool_choice"] = "auto"
    return True


def offer_only_the_named_tool(draft: Draft, _: str) -> bool:
    choice = draft.own("tool_choice")
    if not isinstance(choice, dict) or choice["type"] != "function":
        return False
    name = choice["function"]["name"]
    if not (named := [each for each in draft.own("tools") if each["function"]["name"] == name]):
        return False
    draft.check(partial(_missing_call, name))
    draft.body |= {"tools": named, "tool_choice": "required"}
    return True


async def _missing_call(name: str | None, reply: Reply) -> str | None:
    if reply.tool_calls and all(name in (None, call.name) for call in reply.tool_calls):
        return None
    return "the model did not make the tool call that the request requires"


def describe_limits(draft: Draft, _: str) -> bool:
    """The limits move into descriptions, where the model still reads them."""
    has_changed = False
    for holder, key, tool in _enforced(draft):
        original = encode(holder[key])
        for schema in subschemas(holder[key]):
            _loosen(schema)
        if encode(holder[key]) != original:
            _check_against(draft, original, tool)
            has_changed = True
    return has_changed


def _loosen(schema: Json) -> None:
    names = [name for name in _LIMITS if name in schema]
    if schema.get("minItems") in (0, 1):
        names.remove("minItems")
    if limits := {name: schema.pop(name) for name in names}:
        words = f"It must satisfy {encode(limits).decode()}."
        schema["description"] = f"{schema.get('description', '')} {words}".lstrip()
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
        schema.pop("discriminator", None)
    if schema.get("properties"):  # to close an object that lists no keys would leave it empty
        schema.setdefault("additionalProperties", False)


def describe_choices(draft: Draft, _: str) -> bool:
    """One tool with a choice at its root would take all the others down with it."""
    has_changed = False
    for definition, key in draft.tools():
        if (plain := with_plain_root(definition[key])) is not definition[key]:
            if definition.get("strict"):
                _check_against(draft, encode(definition[key]), definition["name"])
                definition["strict"] = False
            definition[key], has_changed = plain | {"type": "object"}, True
    return has_changed


def relax_strictness(draft: Draft, _: str) -> bool:
    """OpenAI enforces only schemas in which every key is required."""
    strict = [each for each in _enforced(draft) if each[0].get("strict")]
    for holder, key, tool in strict:
        _check_against(draft, encode(holder[key]), tool)
        holder["strict"] = False
    return bool(strict)


def relax_extra_tools(draft: Draft, most: str) -> bool:
    return _relax_tools(draft, int(most or _STRICT_TOOLS))


def relax_tools(draft: Draft, _: str) -> bool:
    return _relax_tools(draft, 0)


def _relax_tools(draft: Draft, kept: int) -> bool:
    """There may be hundreds, so a schema is not looked at until its tool is called."""
    relaxed = [each for each in draft.tools() if each[0].get("strict")][kept:]
    for definition, key in relaxed:
        draft.check(partial(_breach, encode(definition[key]), definition["name"]))
        definition["strict"] = False
    if kept or draft.dialect != MESSAGES:
        return bool(relaxed)
    # Some clouds do not know the field at all.
    return bool([each.pop("strict") for each, _ in draft.tools() if "strict" in each])


def describe_schema(draft: Draft, _: str) -> bool:
    if draft.dialect == RESPONSES or not (shape := draft.output_format()):
        return False
    schema = encode(shape["schema"])
    _check_against(draft, schema, None)
    words = f"Answer with JSON alone, which satisfies this JSON Schema: {schema.decode()}"
    if draft.dialect == CHAT:
        draft.instruct(words)
        draft.body["response_format"] = {"type": "json_object"}
        return True
    draft.instruct(f"{words}\nDo not put it in a code block.")
    del draft.body["output_config"]["format"]
    if not draft.body["output_config"]:
        del draft.body["output_config"]
    return True


def _enforced(draft: Draft) -> Iterator[tuple[Json, str, str | None]]:
    """Where each schema is, and the tool that it belongs to. The output's has none."""
    if shape := draft.output_format():
        yield shape, "schema", None
    for definition, key in draft.tools():
        if definition.get("strict"):
            yield definition, key, definition["name"]


def _check_against(draft: Draft, schema: bytes, tool: str | None) -> None:
    if draft.is_checked and not tool:  # the caller can tell the model what is wrong
        return
    if fault := first_look(schema)[0]:
        raise Untranslatable(f"the answer could not be checked, as {fault}")
    draft.check(partial(_breach, schema, tool))


async def _breach(schema: bytes, tool: str | None, reply: Reply) -> str | None:
    if tool:
        texts = [call.arguments for call in reply.tool_calls if call.name == tool]
    else:
        texts = [] if reply.tool_calls else [_take_fence_off(reply)]
    what = f"the model's call of {tool!r}" if tool else "the model's answer"
    for text in texts:
        if problem := await breach(schema, text):
            return f"{what} {problem}"
    return None


def _take_fence_off(reply: Reply) -> str:
    """The caller was promised bare JSON. A stream has no body, and its pieces keep the fence."""
    if reply.body and (bare := unfenced(reply.text)) != reply.text and not _is_json(reply.text):
        body = decode(reply.body)
        if (edited := replaced(body, reply.text, bare)) != body:
            reply.message = replaced(reply.message, reply.text, bare)
            reply.text, reply.body = bare, json.dumps(edited).encode()
    return reply.text


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except UNREADABLE:
        return False
    return True
