"""Reading a client's body, and refusing one that is malformed or dear to handle."""

from collections.abc import Mapping
from functools import lru_cache
from types import NoneType
from typing import Any

from msgspec import Raw

from seawall_machines.config import GatewayConfig
from seawall_machines.failures.errors import ValidationError

from ..core.config.keywords import is_client_setting
from ..providers.apis.codec import Json
from ..providers.apis.registry import APIS
from .calls import read_body
from .refusals import Refusal

SMALL = 4096  # bytes; a body of this size is as quick to handle as the rest of its request
MAX_DEPTH = 100
MAX_MARKS = 1_000_000  # commas and opening brackets, which bound the values that a body holds
MAX_VALUES = 250_000  # besides the token ids of texts to embed
MAX_FIELDS = 256  # at the top of a body; it is also the most characters in the name of one

_NOT_MARKS = bytes(set(range(256)) - set(b",[{\\"))
_JSON = "application/json"
_ESCAPED_MARKS = (b"\\u002c", b"\\u002C", b"\\u005", b"\\u007")
_CONTENT = (str, Raw, list, NoneType)
_STORED_TURNS = ("previous_response_id", "conversation", "prompt")
_NUMBER = ((int, float), "a number")
_COUNT = ((int,), "a whole number")
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "stream": ((bool,), "true or false"),
    "stream_options": ((dict,), "an object"),
    "response_format": ((dict,), "an object"),
    "tool_choice": ((str, dict), "a string or an object"),
    "input": ((str, list), "a string or a list"),
    "system": ((str, list), "a string or a list"),
    "instructions": ((str, list), "a string or a list"),
    "previous_response_id": ((str,), "a string"),
    "messages": ((list,), "a list"),
    "tools": ((list,), "a list"),
    **dict.fromkeys(("temperature", "top_p"), _NUMBER),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "n"), _COUNT),
}
# A router behind the gateway would take these as leave to use other models or settings.
_ROUTING = frozenset(("models", "fallbacks"))


def check_content_type(headers: Mapping[str, str]) -> None:
    kind = headers.get("content-type", "")
    if kind != _JSON and kind.partition(";")[0].strip().lower() != _JSON:
        raise Refusal(415, f"the content type must be {_JSON}")
    if headers.get("content-encoding", "identity") != "identity":
        raise Refusal(415, "the body must not be compressed")


def checked_body(content: bytes, route: str, settings: GatewayConfig) -> tuple[Json, int]:
    """The body, and how many values it holds. Those of a `SMALL` one may go uncounted."""
    check_marks(content)
    try:
        body = read_body(content, route)
    except ValidationError as error:
        raise Refusal(400, error.message) from None
    if len(body) > MAX_FIELDS:
        raise Refusal(400, f"the body has more than {MAX_FIELDS} fields")
    _check_fields(tuple(body), tuple(map(type, body.values())))
    # It is for Gemini's own settings. A router would merge any others in.
    if "extra_body" in body and (
        type(extra := body["extra_body"]) is not dict or extra.keys() - {"google"}
    ):
        raise Refusal(400, "`extra_body` may hold only `google`; move the rest to the top")
    if api := APIS.get(route):
        values = 0 if _is_slight(content) else check_shape(body)
        _check_conversation(body, api.prompt_fields[0])
        return body, values
    if body.get("stream"):
        raise Refusal(400, "embeddings cannot be streamed")
    if type(given := body.get("input")) is list and dict in map(type, given):
        raise Refusal(400, "each of `input` must be a text, or a list of token ids")
    if texts_in(body) > (most := settings.max_embedding_inputs):
        raise Refusal(
            413,
            f"`input` has more than {most:,} texts; send them in several requests,"
            " or raise `max_embedding_inputs` under [gateway]",
        )
    return body, check_shape(body | {"input": None}) + content.count(b",") // 8  # ids are cheap


@lru_cache(128)  # a client sends the same fields each time
def _check_fields(names: tuple[str, ...], kinds: tuple[type, ...]) -> None:
    for name, kind in zip(names, kinds, strict=True):
        if expected := _TYPES.get(name):
            if kind is not NoneType and kind not in expected[0]:
                raise Refusal(400, f"`{name}` must be {expected[1]}")
        elif len(name) > MAX_FIELDS:
            raise Refusal(400, f"a field's name has more than {MAX_FIELDS} characters")
        elif name in _ROUTING or is_client_setting(name):
            raise Refusal(400, f"`{name}` is for the gateway's config, not a request")


def texts_in(body: Json) -> int:
    given = body.get("input")
    return len(given) if type(given) is list and given and type(given[0]) is not int else 1


def check_marks(content: bytes) -> None:
    """Escaped ones count too, as a tool call's arguments are decoded twice."""
    if len(content) <= 2 * MAX_MARKS:  # nearly each needs a byte beside it
        return
    kept = content.translate(None, _NOT_MARKS)  # with the backslashes, as any may escape one
    if len(kept) > MAX_MARKS:
        escaped = sum(map(content.count, _ESCAPED_MARKS))
        if len(kept) - kept.count(b"\\") + escaped > MAX_MARKS:
            raise Refusal(413, f"the body has more than {MAX_MARKS:,} commas and opening brackets")


def _is_slight(content: bytes) -> bool:
    """Whether it is too short to hold too many values, and has too few brackets to be too deep."""
    if len(content) > SMALL:
        return False
    rest = content.replace(b"{", b"").replace(b"[", b"")  # quicker than `count`
    return len(content) - len(rest) <= MAX_DEPTH


def check_shape(body: Json) -> int:
    """Gives the number of its values."""
    level: list[Any] = [body]
    values = 0
    for _ in range(MAX_DEPTH):
        if (values := values + sum(map(len, level))) > MAX_VALUES:
            raise Refusal(413, f"the body holds more than {MAX_VALUES:,} values")
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return values
    raise Refusal(400, f"the body is nested more than {MAX_DEPTH} deep")


def _check_conversation(body: Json, field: str) -> None:
    turns, has_roles = body.get(field), field == "messages"
    if not turns and (has_roles or body.keys().isdisjoint(_STORED_TURNS)):
        raise Refusal(400, f"`{field}` is missing or empty")
    for turn in turns if type(turns) is list else ():
        if type(turn) is not dict:
            raise Refusal(400, f"each of `{field}` must be an object")
        if has_roles and type(turn.get("role")) is not str:
            raise Refusal(400, "each message needs a `role`")
        if has_roles and type(turn.get("content")) not in _CONTENT:
            raise Refusal(400, "a message's `content` must be a string or a list")
    if (tools := body.get("tools")) and {*map(type, tools)} != {dict}:
        raise Refusal(400, "each of `tools` must be an object")
