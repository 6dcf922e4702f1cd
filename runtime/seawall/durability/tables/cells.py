"""Any value as text or JSON. Nothing here raises, as by now the answers have been paid for."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from .libraries import is_a

_DEEPEST = 64


def is_missing(value: object) -> bool:
    """None, NaN, or pandas' NA or NaT."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    if isinstance(value, Decimal):
        return value.is_nan()
    return (isinstance(value, float) or is_a(value, "numpy", "generic")) and value != value


def as_text(value: Any) -> str:
    """A string as it is, a date in ISO form, bytes in base64, and the rest as JSON."""
    if type(value) is str:
        return value
    if type(value) is float:
        return repr(value) if value == value else ""
    data = as_json(value)
    if data.startswith(b'"'):
        return str(json.loads(data))
    return "" if data == b"null" else data.decode()


def as_json(value: Any) -> bytes:
    try:
        return _encode(value)
    except Exception:
        return _awkward(value, ())


def valid(text: str) -> str:
    """UTF-8 has no way to write half of a surrogate pair, so that is spelt out."""
    return text.encode(errors="backslashreplace").decode()


def _simpler(value: Any) -> Any:
    if is_missing(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if is_a(value, "numpy", "datetime64", "timedelta64"):  # `tolist` may give a bare number
        return str(value)
    for method in "tolist", "isoformat", "model_dump":
        if hasattr(value, method):
            return getattr(value, method)()
    return float(value) if isinstance(value, float) else str.__str__(str(value))


_encode = msgspec.json.Encoder(enc_hook=_simpler).encode


def _awkward(value: Any, within: tuple[int, ...]) -> bytes:
    """Piece by piece, so that one odd value does not spoil those around it."""
    if id(value) in within or len(within) > _DEEPEST:
        return b'"..."'
    within += (id(value),)
    if isinstance(value, dict):
        pairs = ((_quoted(as_text(key)), _awkward(each, within)) for key, each in value.items())
        return b"{%b}" % b",".join(map(b":".join, pairs))
    if isinstance(value, list | tuple):
        return b"[%b]" % b",".join(_awkward(each, within) for each in value)
    try:
        return _encode(value)
    except Exception:
        if isinstance(value, int):  # `str` has a limit on digits
            return f"{Decimal(value):f}".encode()
    try:
        return _quoted(str(value))
    except Exception:
        return _quoted(object.__repr__(value))


def _quoted(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace")
