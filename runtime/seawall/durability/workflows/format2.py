"""Jobs that were submitted in format 2, whose steps are known by their tasks and their order there.

That format kept no record of a step in flight, whose idempotency key came from its position. So
such a job keeps its way of naming steps until it ends or restarts. Its records are matched and
replayed like any others.
"""

import os
from array import array
from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from hashlib import sha256
from types import CodeType, FunctionType, MethodType
from typing import Any, get_type_hints
from uuid import UUID

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from seawall_machines.config import Dialect
from seawall_machines.failures.errors import AgentError, ValidationError
from seawall_machines.jobs.job import Job, JobResult
from seawall_machines.jobs.matching import Ask

from ...agents.tools.functions import scalar
from ...journal.steps import decoded
from ...providers.apis.conversation import Delta, Reply
from .codec import class_at
from .identity import Identities, name_of, text_of
from .records import NOTHING, Record, Streamed, changed
from .slot import Slot
from .tasks import Tasks

_UNWRITABLE = (TypeError, ValueError, RecursionError, OverflowError)
_NOT_JSON = (Struct, Enum, bytes, date, time, timedelta, Decimal, UUID)
_EDITABLE = ("generate", "stream", "agent")
_LAST = 2**40  # a turn after all the others


class _Packed(Struct, frozen=True, array_like=True):
    json: Raw
    kind: str = ""  # its class, if JSON would lose that; "[]" follows for a list of them


class _Raised(Struct, frozen=True):
    kinds: list[str]  # its class, and then that one's bases
    args: list[Any]
    fields: dict[str, _Packed]


class _Captured(Struct, frozen=True):
    digests: dict[str, str] = {}


class _Stored(Struct, frozen=True):
    what: str = ""  # empty in a record of format 3
    digest: str = ""
    order: int = 0
    value: Raw = NOTHING
    error: Raw = NOTHING
    cancelled_after: float | None = None
    captured: _Captured = _Captured()


class _Streamed(Struct, frozen=True):
    endpoint: str
    model: str
    dialect: Dialect
    deltas: list[Delta]
    reply: _Packed | None
    request_id: str = ""  # which it never had


def records_in(parts: Mapping[str, dict[str, bytes]], job_key: str) -> dict[str, Record]:
    """Every step's record, in either format, in the order that they began."""
    records, turn = {}, 0
    for name, own in parts.items():
        if data := own.get("") or own.get("begun"):
            is_old = not data.startswith(b'{"ask"')
            records[name] = (
                _upgraded(name, decoded(name, data, _Stored), "" in own, job_key)
                if is_old
                else decoded(name, data, Record)
            )
            turn = max(turn, (records[name].ended or (0,))[0] * is_old)
    for name, record in records.items():
        if record.began[0] == _LAST:
            ended = record.ended and (turn, 2)
            records[name] = replace(record, began=(turn, 1), ended=ended)
    return dict(sorted(records.items(), key=lambda each: (each[1].began, each[0])))


def _upgraded(name: str, old: _Stored, has_ended: bool, job_key: str) -> Record:
    """Only its outcome had a place, so it may begin as late as that, or else after all others."""
    ask, captured = _ask(old.what, old.digest, name), old.captured.digests
    record = Record(ask, _key(job_key, name, ask), (_LAST, 0), captured=captured, format=2)
    if not has_ended:
        is_wait = bool(old.value)
        return replace(record, until=_unpack(_packed(old.value)) if is_wait else None)
    if old.cancelled_after is not None:
        return replace(record, ended=(_LAST, 0), is_cancelled=True)
    places = {"began": (old.order - 1, 1), "ended": (old.order, 0)}
    return replace(record, value=old.value, error=old.error, **places)


class Positions(Identities):
    """A position is the path of a task, and a count."""

    def __init__(self, job_key: str, records: Mapping[str, Record]) -> None:
        self._job_key, self._records = job_key, records
        self._steps = Counter[Any]()
        self._digests: dict[int, tuple[object, str]] = {}  # as each object was first seen
        self._first: dict[tuple[Ask, str], object] = {}
        self._varying: set[tuple[Ask, str]] = set()
        self._differed: dict[tuple[Ask, str], str] = {}  # with the name of the record

    def watch(self, tasks: Tasks) -> None:
        self._paths, self._current = tasks.paths, tasks.current

    def ask(self, what: str, given: Any, hidden: Mapping[str, object], is_cleanup: bool) -> Ask:
        task = self._current()
        name = f"flow:{self._paths.get(task, '0-')}{self._steps[task]}"
        self._steps[task] += 1
        ask = _ask(what, _digest(_as_it_was(what, given)), name)
        return replace(ask, is_cleanup=is_cleanup)

    def check(self, slot: Slot) -> ValidationError | None:
        """What like steps have captured must be as it was, if it varies from one to the next."""
        kind, then = slot.ask.kind, slot.record.captured if slot.name else {}
        slot.captured = {}
        for key, value in (pair for each in _hidden(slot).items() for pair in _variables(*each)):
            slot.captured[key] = now = self._outlined(value)
            if self._first.setdefault((kind, key), value) is not value:
                self._varying.add((kind, key))
            if then.get(key, now) != now:
                self._differed.setdefault((kind, key), slot.name)
        for each in self._differed.keys() & self._varying:
            return changed(self._differed[each], repr(kind.what), "has other values in it")
        return None

    def ended(self, ask: Ask) -> None:
        pass

    def new(self, ask: Ask) -> tuple[str, str]:
        name = ask.after.removeprefix("@")
        while name in self._records:
            name += "+"
        return name, _key(self._job_key, name, ask)

    def _outlined(self, value: object) -> str:
        if id(value) not in self._digests:
            try:
                data = _outline(value)
            except _UNWRITABLE:
                data = type(value).__name__.encode()
            digest = sha256(self._job_key.encode() + data).hexdigest()[:16]
            self._digests[id(value)] = value, digest
        return self._digests[id(value)][1]


def _ask(what: str, digest: str, position: str) -> Ask:
    ask = Ask(what, after=f"@{position}")
    if what in _EDITABLE:
        return replace(ask, subject=digest, wording=digest)
    return replace(ask, arguments=(("argument", digest),))


def _key(job_key: str, name: str, ask: Ask) -> str:
    digest = ask.subject or ask.arguments[0][1]
    return sha256(msgspec.json.encode((job_key, name, ask.what, digest))).hexdigest()


def _as_it_was(what: str, given: Any) -> object:
    """What was digested for a step."""
    if what.startswith("step "):
        function, args, kwargs = given
        return function, {key: _stable(each) for key, each in kwargs.items()}, *map(_stable, args)
    if what == "agent":
        return given[1]
    return given[:2] if what in _EDITABLE else None if what == "sleep" else given


def _hidden(slot: Slot) -> Mapping[str, object]:
    """The objects whose variables were compared."""
    if not slot.ask.what.startswith("step "):
        return slot.hidden if slot.ask.what == "agent" else {}
    function, args, kwargs = slot.given
    arguments = (*enumerate(args), *kwargs.items())
    return {"": function} | {str(key): each for key, each in arguments if _is_opaque(each)}


def _digest(given: object) -> str:
    try:
        return sha256(_canonical(given)).hexdigest()[:24]
    except _UNWRITABLE:
        parts = given if isinstance(given, tuple) else ()
        return sha256(" ".join(map(_digest, parts)).encode()).hexdigest()[:24]


def _stable(argument: object) -> object:
    return argument.id if isinstance(argument, Job) else argument


def _is_opaque(argument: object) -> bool:
    return (hasattr(argument, "__dict__") and not _is_named(type(argument))) or callable(argument)


def _stand_in(value: Any) -> Any:
    if isinstance(value, partial):
        return [value.func, [*map(_stable, value.args)], value.keywords]
    if isinstance(code := getattr(value, "__code__", None), CodeType):
        is_lambda = code.co_name == "<lambda>"
        return text_of(value, str | int | float) if is_lambda else name_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(type(value), "model_validate_json"):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, array):
        return [value.typecode, value.tobytes()]
    return dict(value) if isinstance(value, Mapping) else name_of(value)


def _variables(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, object]]:
    parts: dict[Any, object] = {}
    if isinstance(value, partial):
        parts = {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    elif isinstance(value, MethodType):
        parts = {"self": value.__self__, "func": value.__func__}
    elif isinstance(value, FunctionType):
        parts = dict(enumerate(value.__defaults__ or ()))
        parts |= value.__kwdefaults__ or {}
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                parts[variable] = cell.cell_contents
    else:
        yield name, value
    for key, part in parts.items() if depth < 4 else ():
        yield from _variables(f"{name}.{key}", part, depth + 1)


def _outline_of(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(type(value), "model_dump"):
        return vars(value)
    fields = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    public = {name: scalar(each) for name, each in fields.items() if not name.startswith("_")}
    return type(value).__name__, public


_GAINED = b',"key":null,"user":null,"provider_request_id":null,"request_id":""}'


def _written(hook: Callable[[Any], object], value: object) -> bytes:
    """Without the fields that an attempt has gained since."""
    data = msgspec.json.encode(value, enc_hook=hook, order="deterministic")
    return data.replace(_GAINED, b"}")


_canonical, _outline = partial(_written, _stand_in), partial(_written, _outline_of)
_packed = msgspec.json.Decoder(_Packed).decode


def value_of(record: Record, given: Any) -> Any:
    packed, what = _packed(record.value), record.ask.what
    if what == "stream":
        old = _unpack(packed, _Streamed)
        reply = old.reply and _unpack(old.reply, Reply)
        return Streamed.of(old, old.deltas, reply)
    if what == "job_result":
        return [{"result": _unpack(packed, JobResult)}]
    return _unpack(packed, _result_type(given[0]) if what.startswith("step ") else None)


def error_of(record: Record) -> Exception:
    return _error_from(msgspec.json.decode(record.error, type=_Raised))


def readable(data: bytes) -> Any:
    match msgspec.json.decode(data):
        case {"kinds": [kind, *_], "args": args}:
            return {"type": kind.rpartition(":")[2], "message": " ".join(map(str, args))}
        case packed:
            return packed[0]


def _unpack(packed: _Packed, shape: Any = None) -> Any:
    """As its own class, or else as `shape`, or else as plain JSON."""
    for each in (packed.kind and _type_at(packed.kind), shape):
        if each:
            with suppress(*_UNWRITABLE, NameError):
                return msgspec.json.decode(packed.json, type=each, dec_hook=_from_builtin)
    return msgspec.json.decode(packed.json)


def _from_builtin(shape: Any, value: Any) -> Any:
    if hasattr(shape, "model_validate_json"):
        return shape.model_validate_json(msgspec.json.encode(value))
    if isinstance(shape, type) and issubclass(shape, array):
        return shape(value[0], b64decode(value[1]))
    raise TypeError(f"a {shape} cannot be read from JSON")


def _result_type(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    with suppress(NameError, TypeError):
        return get_type_hints(function).get("return") if hasattr(function, "__code__") else None


def _is_named(kind: Any) -> bool:
    return isinstance(kind, type) and (
        issubclass(kind, _NOT_JSON) or is_dataclass(kind) or hasattr(kind, "model_validate_json")
    )


def _type_at(path: str) -> Any:
    found: Any = class_at(path.removesuffix("[]"), _is_named)
    if not _is_named(found):
        return None
    return list[found] if path.endswith("[]") else found


def _error_from(raised: _Raised) -> Exception:
    known = {f"{kind.__module__}:{kind.__qualname__}": kind for kind in _family(Exception)}
    found = (known.get(path) or class_at(path, _is_exception) for path in raised.kinds)
    kind: type[Exception] = next(filter(_is_exception, found), None) or Exception
    if issubclass(kind, ExceptionGroup):
        members = msgspec.json.decode(msgspec.json.encode(raised.args[1]), type=list[_Raised])
        return ExceptionGroup(raised.args[0], [*map(_error_from, members)])
    # A class's own constructor may take anything, so that of its nearest known base is used.
    base = next(k for k in kind.__mro__ if k is AgentError or k.__module__ == "builtins")
    error = kind.__new__(kind, *raised.args)
    with suppress(TypeError):
        base.__init__(error, *raised.args)  # type: ignore[misc]
    vars(error).update({name: _unpack(value) for name, value in raised.fields.items()})
    if isinstance(error, AgentError):
        error.attempts = ()
    return error


def _is_exception(kind: type | None) -> bool:
    return kind is not None and issubclass(kind, Exception)


def _family(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for each in type.__subclasses__(kind):
        yield from _family(each)
