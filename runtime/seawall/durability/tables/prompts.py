"""A row's prompt, from a template or a function.

A ValidationError is a mistake that every row would repeat. Any other ValueError is one row's.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any

from seawall_machines.failures.errors import ValidationError

from ...suggestions import suggestion
from .cells import is_missing

Prompt = str | list[dict[str, Any]]

_BRACES = "write {{ and }} for braces that are part of the text"
_NOT_ASYNC = "the prompt's function must not be async; fetch what it needs into the table first"
_FOR_NUMBERS = re.compile(r"[bdeEfFgGnoxX%,_]$|^[+ -]?0\d")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMATTER = Formatter()


class _NoColumn(KeyError):
    """Unlike a KeyError from any other dict that a function looks in."""


class _Cells(dict[str, Any]):
    def __missing__(self, key: object) -> Any:
        if not isinstance(key, str) and str(key) in self:  # a heading such as 2024
            return self[str(key)]
        raise _NoColumn(key)


def prompter(prompt: str | Callable[[dict[str, Any]], Any]) -> Callable[[dict[str, Any]], Prompt]:
    make = _template(prompt) if isinstance(prompt, str) else _function(prompt)
    is_first = True

    def prompt_of(row: dict[str, Any]) -> Prompt:
        nonlocal is_first
        was_first, is_first = is_first, False
        try:
            made = make(row)
            if isinstance(made, str) and not made.isascii():
                made.encode()
        except _NoColumn as error:
            [name] = error.args
            # Two spellings that differ only in case may have no letter in common.
            like = next((each for each in row if each.lower() == str(name).lower()), name)
            known = suggestion(like, row, "columns")
            if not was_first:
                raise ValueError(f"has no {name!r}, which the prompt uses; {known}") from None
            problem = f"the prompt uses the column {name!r}, which the table's first row lacks"
            is_title = len(row) == 1 and not known.startswith("did you")
            title = "; if that is a title, remove the rows above the headings" * is_title
            raise ValidationError(f"{problem}; {known}{title}") from None
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise ValueError(f"holds {half!r}, half of a character; mend the text") from None
        return made

    return prompt_of


def _template(template: str) -> Callable[[dict[str, Any]], Prompt]:
    try:
        parts = list(_FORMATTER.parse(template))
    except ValueError as error:
        raise ValidationError(f"the prompt is not a valid template: {error}; {_BRACES}") from None
    fields = [(name, spec or "", how) for _, name, spec, how in parts if name is not None]
    if not fields:
        raise ValidationError(
            "the prompt names no column, so every row would get the same one; "
            "put a heading in single braces, as in {review}"
        )
    cells = [_field(*field) for field in fields]
    frame = "".join(text.replace("%", "%%") + "%s" * (name is not None) for text, name, *_ in parts)
    return lambda row: frame % tuple([cell(row) for cell in cells])


def _field(name: str, spec: str, conversion: str | None) -> Callable[[dict[str, Any]], str]:
    whole = name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")
    bare = name.strip()
    if not bare or (len(bare) == 1 and bare.isdigit()):  # {2024} is a heading
        raise ValidationError(
            f"the prompt's {{{whole}}} names no column; put a heading in it, as in {{review}}, "
            f"or {_BRACES}"
        )
    if bare.startswith(('"', "'")) or "{" in spec:
        raise ValidationError(f"the prompt's {{{whole}}} looks like JSON, not a column; {_BRACES}")
    if conversion not in (None, "r", "s", "a"):
        raise ValidationError(f"the prompt's {{{whole}}} can have only !r, !s or !a; {_BRACES}")
    is_numeric = not conversion and _FOR_NUMBERS.search(spec)

    def cell(row: dict[str, Any]) -> str:
        if whole in row:  # even a heading such as "Q1: Why?"
            return format(_filled(row[whole], whole))
        value = _filled(row[bare] if bare in row else _inside(row, bare), bare)
        try:
            if is_numeric and isinstance(value, str):
                return format(_number(value.strip()), spec)
            return format(_FORMATTER.convert_field(value, conversion), spec)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{{{whole}}} cannot show {value!r:.40}: {error}") from None

    return cell


def _inside(row: dict[str, Any], name: str) -> Any:
    """The value of a field such as {user[name]} or {date.year}."""
    column = re.split(r"[.\[]", name)[0]
    if column not in row or column.isdigit():
        raise _NoColumn(name)
    _filled(row[column], column)
    try:
        return _FORMATTER.get_field(name, (), row)[0]
    except (LookupError, AttributeError, TypeError):
        fix = f"a key inside it is written {{{column}[key]}}"
        raise ValueError(f"the column {column!r} has nothing at {{{name}}}; {fix}") from None


def _filled(value: Any, column: str) -> Any:
    if not value.strip() if isinstance(value, str) else is_missing(value):
        raise ValueError(f"the column {column!r} is empty")
    return value


def _number(text: str) -> float:
    if not _NUMBER.fullmatch(text):
        raise ValueError("it is not a number such as 1234.5")
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _function(function: Callable[[dict[str, Any]], Any]) -> Callable[[dict[str, Any]], Prompt]:
    if not callable(function):
        kind = type(function).__name__
        raise ValidationError(f"the prompt must be a template or a function of the row, not {kind}")
    if inspect.iscoroutinefunction(function):
        raise ValidationError(_NOT_ASYNC)
    return lambda row: _checked(function(_Cells(row)))


def _checked(made: Any) -> Prompt:
    if isinstance(made, str) and made.strip():
        return made
    if isinstance(made, list | tuple) and made and all(map(_is_message, made)):
        messages = [dict(message) for message in made]
        if any(str(message.get("content") or "").strip() for message in messages):
            return messages
    if inspect.iscoroutine(made):
        made.close()
        raise ValidationError(_NOT_ASYNC)
    raise ValueError(
        f"the prompt's function returned {made!r:.60}; it must return some text, "
        'or messages such as [{"role": "user", "content": "Hi"}]'
    )


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if message["role"] != "user":  # an assistant's may have only tool calls
        return isinstance(content, str | list | None)
    return bool(content.strip() if isinstance(content, str) else isinstance(content, list))
