"""Reading a TOML file into structs, with errors that name the key and the mend."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from seawall_machines.failures.errors import ValidationError

from ...suggestions import suggestion

T = TypeVar("T")
_MAX_BYTES = 16 * 2**20


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValidationError(f"{path}: the file is larger than the limit of 16 MiB")
        return tomllib.loads(text := content.decode("utf-8-sig"))
    except OSError as error:
        raise ValidationError(f"{path}: cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValidationError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValidationError(f"{path}: not valid TOML: {error}{_pasted(text, error)}") from None


def _pasted(text: str, error: Exception) -> str:
    """A curly quote or a no-break space from a web page looks right, so it is named."""
    if place := re.search(r"line (\d+), column (\d+)\)$", str(error)):
        line, column = (int(number) - 1 for number in place.groups())
        found = text.split("\n")[line][column : column + 1]
        if found == "`" or not found.isascii():
            return f"; the character there is {unicodedata.name(found, ascii(found))}"
    return ""


def convert(data: Any, shape: type[T], where: str) -> T:
    """`data` as a `shape`. An error never repeats a value, which might be a key."""
    try:
        return msgspec.convert(data, shape)
    except msgspec.ValidationError:
        key, problem = _fault(data, shape, "") or ("", "not valid")
        raise ValidationError(": ".join(filter(None, (where, key.lstrip("."), problem)))) from None


def _after_dots(value: Any, shape: Any) -> str:
    """The rest of a name such as gpt-4.1, if TOML has made it a table around a `shape`."""
    fields = getattr(shape, "__struct_fields__", ())
    plain = get_origin(shape) or shape
    if not isinstance(value, Mapping) or not (fields or plain in (list, str)):
        return ""
    for name, inner in value.items():
        if name not in fields and (str(name)[:1].isdigit() or value.keys().isdisjoint(fields)):
            is_table = isinstance(inner, Mapping) and any(each in fields for each in inner)
            is_found = is_table if fields else isinstance(inner, plain)
            if (rest := "" if is_found else _after_dots(inner, shape)) or is_found:
                return f".{name}{rest}"
    return ""


def _fault(value: Any, shape: Any, key: str) -> tuple[str, str] | None:
    """The innermost key at fault. msgspec's own path leaves out the keys of tables."""
    try:
        msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem = str(error).partition(" - at `")[0].replace("`", "").replace(" | null", "")
    else:
        return None
    while get_origin(shape) in (Union, UnionType, Annotated):
        shape = get_args(shape)[0]
    parts: list[tuple[Any, Any, str]] = []
    if get_origin(shape) is Literal:
        return key, f"must be one of {', '.join(map(repr, get_args(shape)))}"
    if isinstance(value, Mapping) and hasattr(shape, "__struct_fields__"):
        fields = {field.encode_name: field for field in msgspec.structs.fields(shape)}
        for name in (name for name in value if name not in fields):
            return f"{key}.{name}", f"unknown key; {suggestion(name, fields, 'keys')}"
        for name in (name for name, field in fields.items() if field.required):
            if name not in value:
                return f"{key}.{name}", "missing; add it"
        parts = [(item, fields[name].type, f"{key}.{name}") for name, item in value.items()]
    elif isinstance(value, Mapping) and get_origin(shape) in (dict, Mapping):
        for name, item in value.items():
            if rest := _after_dots(item, get_args(shape)[1]):
                whole = f"{name}{rest}"
                return f"{key}.{whole}", f'a dot splits a name, so quote it: {key[1:]}."{whole}"'
        parts = [(item, get_args(shape)[1], f"{key}.{name}") for name, item in value.items()]
    elif isinstance(value, list) and get_origin(shape) in (list, tuple):
        parts = [(item, get_args(shape)[0], f"{key}[{at}]") for at, item in enumerate(value)]
    inner = next(filter(None, (_fault(*part) for part in parts)), None)
    return inner or (key, problem[:1].lower() + problem[1:].replace("object", "table"))
