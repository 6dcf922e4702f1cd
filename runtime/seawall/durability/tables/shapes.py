"""A column's type, from the answer's JSON Schema or from all of an input's values.

A shape is a Python type, `[shape]` for a list, or `{name: shape}` for a struct. `TEXT` takes any
value, and `None` is the shape of a column that has had none yet.
"""

from datetime import UTC, date, datetime, time, timedelta
from typing import Any
from urllib.parse import unquote

from .cells import as_text, is_missing, valid
from .libraries import is_a

Shape = Any
TEXT = object
ZONED = UTC  # the shape of a datetime with a time zone
_JSON = {"string": str, "integer": int, "number": float, "boolean": bool, "null": None}
_SCALARS = {str, int, float, bool, bytes, date, time, timedelta}
_DEEPEST = 16
_WIDEST = 256  # a dict with more keys than this has data for keys


class Misfit(Exception):
    """A value that its column's type cannot hold unchanged."""


def of_schema(schema: Any, root: Any, within: tuple[str, ...] = ()) -> Shape:
    if not isinstance(schema, dict):
        return TEXT
    if isinstance(ref := schema.get("$ref"), str):
        return TEXT if ref in within else of_schema(_target(ref, root), root, (*within, ref))
    shape, kinds = None, schema.get("type")
    if "enum" in schema or "const" in schema:
        for value in schema.get("enum") or [schema.get("const")]:
            shape = widened(shape, value)
    elif isinstance(kinds, list):
        for kind in kinds:
            shape = _either(shape, of_schema(schema | {"type": kind}, root, within))
    elif fields := schema.get("properties") if kinds in ("object", None) else None:
        shape = {name: of_schema(field, root, within) for name, field in fields.items()}
    elif options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        for option in options:
            shape = _either(shape, of_schema(option, root, within))
    elif kinds == "array":
        items = [*schema.get("prefixItems", ()), schema.get("items")]
        for item in filter(None, items):
            shape = _either(shape, of_schema(item, root, within))
        shape = [shape or TEXT]
    else:
        shape = _JSON.get(str(kinds), TEXT)
    return shape


def widened(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The shape that holds this value too."""
    if type(value) is shape and shape is not datetime:
        return shape
    value = _plain(value)
    if value is None or shape is TEXT:
        return shape
    if depth > _DEEPEST:
        return TEXT
    if isinstance(value, list):
        item = None
        for each in value:
            item = widened(item, each, depth + 1)
        return _either(shape, [item])
    if isinstance(value, dict) and all(type(key) is str and key == valid(key) for key in value):
        return _either(shape, {key: widened(None, each, depth + 1) for key, each in value.items()})
    if isinstance(value, datetime) and not getattr(value, "nanosecond", 0):
        return _either(shape, ZONED if value.tzinfo else datetime)
    is_scalar = type(value) in _SCALARS and not getattr(value, "tzinfo", None)
    return _either(shape, type(value) if is_scalar else TEXT)


def fitted(value: Any, shape: Shape) -> Any:
    """The value as Arrow should get it. Left alone, Arrow would drop keys and round numbers."""
    if type(value) is shape and shape is not TEXT:
        return value if shape is not str or value.isascii() else valid(value)
    if (plain := _plain(value)) is None:
        return None
    if not shape or shape is TEXT:  # Parquet has no struct without fields
        return valid(as_text(value))
    kind = type(plain)
    if type(shape) is list and isinstance(plain, list):
        return [fitted(each, shape[0]) for each in plain]
    if type(shape) is dict and isinstance(plain, dict) and plain.keys() <= shape.keys():
        return {key: fitted(each, shape[key]) for key, each in plain.items()}
    if kind is shape or (shape is float and kind is int):
        return plain
    if shape is int and kind is float and plain.is_integer():
        return int(plain)
    if shape in (datetime, ZONED) and isinstance(plain, datetime):
        return plain
    raise Misfit


def _plain(value: Any) -> Any:
    if is_missing(value):
        return None
    if is_a(value, "numpy", "ndarray", "generic") and value.dtype.kind not in "mM":
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _either(one: Shape, other: Shape) -> Shape:
    if one is None or other is None or one == other:
        return other if one is None else one
    if type(one) is type(other) is list:
        return [_either(one[0], other[0])]
    if type(one) is type(other) is dict and len(keys := one | other) <= _WIDEST:
        return {key: _either(one.get(key), other.get(key)) for key in keys}
    return float if (one, other) in ((int, float), (float, int)) else TEXT


def _target(ref: str, root: Any) -> Any:
    for step in ref.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root if ref.partition("/")[0] == "#" else None
