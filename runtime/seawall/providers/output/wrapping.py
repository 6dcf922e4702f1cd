"""Providers want a schema's root to be an object with fields, so any other is put inside one."""

from collections.abc import Callable
from typing import Any

from ..apis.codec import Json, plain
from ..apis.formats import with_root_inline
from ..shapes.answers import FIELD

# It tells the wrapper from a class with that one field. A format's name is lost in translation.
_TITLE = "Wrapped answer"
_OF_THE_ROOT = ("$schema", "$id", "$defs", "definitions")
_DEFINED = ("#/$defs/", "#/definitions/")
_INSIDE = f"#/properties/{FIELD}"
_CHOICES = {"anyOf", "oneOf", "allOf", "not", "enum", "const"}


def needs_wrapper(schema: Json) -> bool:
    is_record = schema.get("type") == "object" and schema.get("properties")
    return not (is_record and _CHOICES.isdisjoint(schema))


def wrapped(schema: Json) -> Json:
    def moved(reference: str) -> str:
        is_pointer = reference == "#" or reference.startswith("#/")
        is_moved = is_pointer and not reference.startswith(_DEFINED)
        return _INSIDE + reference[1:] if is_moved else reference

    inner = _repointed(schema, moved)
    outer = {name: inner.pop(name) for name in _OF_THE_ROOT if name in inner}
    fields = {"properties": {FIELD: inner}, "required": [FIELD], "additionalProperties": False}
    return {"title": _TITLE, "type": "object", **fields, **outer}


def is_wrapper(schema: Json) -> bool:
    fields = schema.get("properties", {})
    return schema.get("title") == _TITLE and isinstance(fields.get(FIELD), dict)


def unwrapped(schema: Json) -> Json:
    outer = _repointed(schema, lambda reference: reference.replace(_INSIDE, "#", 1))
    kept = {name: outer[name] for name in _OF_THE_ROOT if name in outer}
    return with_root_inline(outer["properties"][FIELD] | kept)


def either(wrappers: list[Json]) -> Json:
    """The unwrapped schema of a union, from those of its members."""
    members, definitions = [], dict[str, Any]()
    for number, each in enumerate(wrappers):
        own = each.get("$defs", {})
        if any(definitions.get(name, schema) != schema for name, schema in own.items()):
            each = _renamed(each, f"_{number}")  # two classes have one name
        members.append(each["properties"][FIELD])
        definitions |= each.get("$defs", {})
    return {"anyOf": members} | ({"$defs": definitions} if definitions else {})


def _renamed(schema: Json, suffix: str) -> Json:
    copy = _repointed(schema, lambda reference: reference + suffix)
    return copy | {"$defs": {name + suffix: each for name, each in copy["$defs"].items()}}


def _repointed(schema: Json, moved: Callable[[str], str]) -> Json:
    copy: Json = plain(schema)
    found: list[Any] = [copy]
    for each in found:  # which grows as it is read
        if isinstance(each, dict) and isinstance(each.get("$ref"), str):
            each["$ref"] = moved(each["$ref"])
        if isinstance(each, dict | list):
            found += each.values() if isinstance(each, dict) else each
    return copy
