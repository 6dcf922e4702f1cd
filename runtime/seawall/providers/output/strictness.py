"""Whether OpenAI would enforce a schema. It refuses a request that calls any other strict."""

import re

from ..apis.codec import Json, encode, plain
from ..apis.formats import make_strict, subschemas

_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs", "definitions"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength", "$schema"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")
_MAX_FIELDS, _MAX_LABELS, _MAX_BYTES, _MAX_DEPTH = 5000, 1000, 120_000, 10
_MANY_LABELS, _MAX_BYTES_OF_MANY = 250, 15_000


def strict_form(schema: Json, has_defaults: bool) -> Json | None:
    """A copy that allows no answer which `schema` does not, or None if none can be strict.

    With `has_defaults`, a field that may be left out for its default is asked for all the same.
    """
    copy: Json = plain(schema)
    parts = [*subschemas(copy)]
    if not all(_may_require_all(each, has_defaults) for each in parts):
        return None
    for each in parts:
        make_strict(each)
        labels = [each["const"]] if "const" in each else each.get("enum", ())
        if len(kinds := {type(label) for label in labels}) == 1 and kinds <= _TYPES.keys():
            each.setdefault("type", _TYPES[kinds.pop()])
    return copy if all(map(_is_enforced, parts)) and _is_small(copy, parts) else None


def _may_require_all(schema: Json, has_defaults: bool) -> bool:
    """A model that had to give a field with no default would make a value up."""
    fields, required = schema.get("properties", {}), schema.get("required", ())
    if not all(isinstance(each, dict) for each in fields.values()):
        return False
    optional = (each for name, each in fields.items() if name not in required)
    return fields.keys() >= {*required} and all(
        has_defaults and ("default" in each or each.get("type") == "array") for each in optional
    )


def _is_enforced(schema: Json) -> bool:
    kinds = schema.get("type", ())
    labels = schema.get("enum", ())
    return bool(
        schema.keys() <= _KEYWORDS
        and (kinds or "anyOf" in schema or "$ref" in schema)
        and ("object" not in kinds or schema.get("additionalProperties") is False)
        and ("object" not in kinds or "properties" in schema)
        and ("array" not in kinds or isinstance(schema.get("items"), dict))
        and schema.get("format") in (None, *_FORMATS)
        and not _LOOKAROUND.search(schema.get("pattern", ""))
        and _REFERENCE.fullmatch(schema.get("$ref", "#"))
        and (len(labels) <= _MANY_LABELS or len(encode(labels)) <= _MAX_BYTES_OF_MANY)
    )


def _is_small(root: Json, parts: list[Json]) -> bool:
    return (
        sum(len(each.get("properties", ())) for each in parts) <= _MAX_FIELDS
        and sum(len(each.get("enum", ())) for each in parts) <= _MAX_LABELS
        and len(encode(root)) <= _MAX_BYTES
        and _depth(root, root, {}) <= _MAX_DEPTH
    )


def _depth(schema: Json, root: Json, known: dict[str, int]) -> int:
    if (reference := schema.get("$ref", "#")) != "#":
        if reference not in known:
            known[reference] = 0  # for one that holds itself
            _, holder, name = reference.split("/")
            known[reference] = _depth(root[holder].get(name, {}), root, known)
        return known[reference]
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ()), schema.get("items")]
    depths = (_depth(each, root, known) for each in inner if isinstance(each, dict))
    return ("properties" in schema or "items" in schema) + max(depths, default=0)
