"""Where each API's request says what form its answer takes, and where it holds its turns."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from seawall_machines.failures.errors import ValidationError

from ..apis.codec import Json
from ..apis.conversation import ChatRequest
from ..draft import CHAT, MESSAGES, RESPONSES

_HOLDERS = {RESPONSES: "text", MESSAGES: "output_config"}


def format_in(params: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The part of a body that asks for JSON, in any API's words. It may hold a `schema`."""
    holders = map(params.get, _HOLDERS.values())
    formats = [each.get("format") for each in holders if isinstance(each, dict)]
    for each in (params.get("response_format"), params.get("output_format"), *formats):
        if isinstance(each, dict) and each.get("type") in ("json_object", "json_schema"):
            return inner if isinstance(inner := each.get("json_schema"), dict) else each
    return None


def with_format(request: ChatRequest, response_format: Json) -> ChatRequest:
    """The request that asks for this in its own API, and whose caller checks the answer."""
    body, dialect = request.body, request.dialect
    if body.get("response_format") is not None or format_in(body):
        raise ValidationError("`output` sets the response_format; give only one of the two")
    if body.get("n") not in (None, 1):
        raise ValidationError("`output` reads one answer, so `n` must be 1")
    if dialect == CHAT:
        return replace(request, body={**body, "response_format": response_format}, is_checked=True)
    shape, name = response_format["json_schema"], _HOLDERS[dialect]
    if dialect == MESSAGES:
        shape = {"schema": shape["schema"]}
    if not isinstance(holder := body.get(name) or {}, Mapping):
        raise ValidationError(f"{name} must be a mapping")
    holder = {**holder, "format": {"type": "json_schema", **shape}}
    return replace(request, body={**body, name: holder}, is_checked=True)


def turns_of(request: ChatRequest) -> list[Any]:
    turns = request.body.get(_turns_field(request)) or ()
    return [{"role": "user", "content": turns}] if isinstance(turns, str) else [*turns]


def with_correction(request: ChatRequest, text: str, problem: str) -> ChatRequest:
    """The request, followed by the model's answer and what is wrong with it."""
    said = text if text and not text.isspace() else "[no answer]"  # an empty turn is refused
    told = f"Error: that answer does not fit: {problem}. Give it again, as JSON alone."
    turns = [{"role": "assistant", "content": said}, {"role": "user", "content": told}]
    return replace(request, body={**request.body, _turns_field(request): turns_of(request) + turns})


def _turns_field(request: ChatRequest) -> str:
    return "input" if request.dialect == RESPONSES else "messages"
