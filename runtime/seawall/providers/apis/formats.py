"""A class given as `response_format`, as the JSON schema that it stands for."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, get_origin

import msgspec

from seawall_machines.failures.errors import ValidationError

from .codec import Json, encode, plain
from .names import legal_name

MAX_ANSWER_ATTEMPTS = 3  # for an answer that fits an `output`, unless the caller says otherwise


def with_output_schema(params: dict[str, Any]) -> dict[str, Any]:
    given = params.get("response_format")
    if given is None or isinstance(given, Mapping):
        return params
    if not (isinstance(given, type) or get_origin(given)):
        return params
    return params | {"response_format": plain(_format_of(given))}


@lru_cache(64)
def _format_of(kind: Any) -> Json:
    try:
        write = getattr(kind, "model_json_schema", None)  # pydantic's
        schema = write() if write else msgspec.json.schema(kind)
    except Exception as error:  # each library has its own
        raise ValidationError(f"{kind!r} cannot be a response_format: {error}") from None
    schema = with_root_inline(schema)
    if schema.get("type") != "object" or "properties" not in schema:
        raise ValidationError(
            f"{kind!r} cannot be a response_format, which must be a class with fields, such as a"
            " pydantic model or a dataclass"
        )
    for each in [*subschemas(schema)]:
        make_strict(each)
    shape = {"name": legal_name(kind.__name__), "schema": schema, "strict": True}
    return {"type": "json_schema", "json_schema": shape}


def with_root_inline(schema: Json) -> Json:
    """Providers want the root itself to be an object, and not a reference to one. It edits."""
    reference, definitions = schema.get("$ref", ""), schema.get("$defs", {})
    name = reference.removeprefix("#/$defs/")
    if isinstance(definitions.get(name), dict):
        del schema["$ref"]
        schema |= plain(definitions[name])
        if not re.search(re.escape(reference) + '["/]', encode(schema).decode()):
            del definitions[name]
    if not definitions:
        schema.pop("$defs", None)
    return schema


def make_strict(schema: Json) -> None:
    """OpenAI enforces a schema only if it requires every key, and allows no other."""
    if "properties" in schema:
        schema["required"] = list(schema["properties"])
        schema.setdefault("additionalProperties", False)
    if "default" in schema:
        default = msgspec.json.encode(schema.pop("default")).decode()
        schema["description"] = f"{schema.get('description', '')} Default: {default}".lstrip()
    if "$ref" in schema and len(schema) > 1:  # it allows nothing beside a reference
        schema["anyOf"] = [{"$ref": schema.pop("$ref")}]


def subschemas(schema: Any) -> Iterator[Json]:
    """A schema, and each one inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for name in ("properties", "$defs", "definitions"):
            yield from subschemas(list((schema.get(name) or {}).values()))
        for name in ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"):
            yield from subschemas(schema.get(name))
