"""How large a request is, and how large it lets its answer be."""

from typing import Any

import msgspec
from msgspec import Raw

from seawall_machines.failures.billing import CHARACTERS_A_TOKEN
from seawall_machines.failures.errors import ValidationError

from .codec import LARGEST_COUNT, encode
from .conversation import ChatRequest
from .registry import APIS

MEDIA = ("image", "image_url", "input_audio", "file", "base64", "input_image", "input_file")
MEDIA_TOKENS = 1000  # a flat guess, since the length of base64 says little about its tokens


def estimate_tokens(request: ChatRequest) -> int:
    """The prompt's rough size."""
    body, size = request.body, 0
    try:
        for name in APIS[request.dialect].prompt_fields:
            if name in body:
                size += _size(body[name])
    except RecursionError:
        raise ValidationError("the messages contain themselves") from None
    if tools := body.get("tools"):
        size += len(encode(tools))
    return size // CHARACTERS_A_TOKEN + 1


def _size(value: Any) -> int:
    if isinstance(value, dict):
        if value.get("type") in MEDIA:
            return MEDIA_TOKENS * CHARACTERS_A_TOKEN
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        if isinstance(value, (str, Raw)):
            return len(value)
        if isinstance(value, (bytes, bytearray)):  # JSON would carry them to the model as base64
            raise ValidationError("the messages hold bytes; decode them to text")
        return 0 if value is None else len(encode(value))
    size = 0
    for item in value:
        # Most messages and parts are these, which this spares a call.
        if type(item) is dict and ("type" not in item or item["type"] not in MEDIA):
            for field in item.values():
                if type(field) is str or type(field) is Raw:
                    size += len(field)
                elif field is not None:
                    size += _size(field)
        else:
            size += len(item) if type(item) is str else _size(item)
    return size


def output_limit(request: ChatRequest) -> int | None:
    for name in APIS[request.dialect].output_limit_fields:
        if limit := request.body.get(name):
            return min(limit, LARGEST_COUNT) if isinstance(limit, int) and limit > 0 else None
    return None


def with_output_limit(request: ChatRequest, limit: int) -> ChatRequest:
    fields = APIS[request.dialect].output_limit_fields
    names = [name for name in fields if request.body.get(name)] or fields[-1:]
    return msgspec.structs.replace(request, body={**request.body, **dict.fromkeys(names, limit)})
