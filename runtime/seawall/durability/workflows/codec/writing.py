"""One walk over a value, which gives the JSON to store or the JSON to digest."""

import re
from collections import OrderedDict
from enum import Enum, Flag
from functools import cached_property
from hashlib import sha256
from math import isfinite
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import msgspec

from seawall_machines.failures.errors import AgentError
from seawall_machines.jobs.job import Job

from ....providers.apis.conversation import Reply, no_calls
from . import errors, records, simple, web
from .names import Classes, Unstorable, class_path
from .reading import unpack

MAX_DEPTH = 100
_encode = msgspec.json.Encoder().encode
_canonical = msgspec.json.Encoder(order="deterministic").encode
# Checking every string and integer is slow, so that waits until the encoder has refused one.
_CAREFUL = frozenset[type]((type(None), bool))
_HASTY = _CAREFUL | {str, int}
_LONGEST = 10**4300  # Python writes no more digits than this has zeros
_SURROGATE = re.compile("[\ud800-\udfff]")
_NAMED = (type, FunctionType, MethodType, BuiltinFunctionType)
_SECRETS = ("pydantic.types:_SecretBase", "pydantic.types:SecretStr", "pydantic.types:SecretBytes")


def pack(value: Any, classes: Classes) -> bytes:
    try:
        try:
            data = _encode((walk := _Walk(_HASTY)).node(value))
        except ValueError:
            data = _encode((walk := _Walk(_CAREFUL)).node(value))
    except _Refused as refused:
        where = f" at {refused.where}" if refused.where else ""
        where = where if len(where) < 200 else f"{where[:200]}..."
        raise Unstorable(f"it holds {refused.what}{where}{refused.advice}") from None
    except Exception as error:  # a thread is changing it, say
        raise Unstorable(f"a {type(value).__name__} cannot be stored: {error}") from error
    classes.update(walk.classes)
    for original, node in walk.errors:
        _compare(original, unpack(_encode(node), classes))
    return data


def digest(value: Any, opaque: list[object]) -> str:
    for atoms in (_HASTY, _CAREFUL):
        try:
            data = _canonical((walk := _Digest(atoms)).node(value))
        except Exception:
            continue
        opaque += walk.lost.values()
        break
    else:
        data = ascii(_name(value)).encode()
        opaque.append(value)
    return sha256(data).hexdigest()[:16]


def _compare(error: Any, rebuilt: Any) -> None:
    before, after = (web.scrub(errors.message_of(each) or "") for each in (error, rebuilt))
    if type(error) is not type(rebuilt) or before != after:
        name = type(error).__name__
        raise Unstorable(f"it holds a {name} whose message depends on what cannot be stored")
    if isinstance(error, BaseExceptionGroup):
        for pair in zip(error.exceptions, rebuilt.exceptions, strict=True):
            _compare(*pair)


def _name(value: Any) -> str:
    if type(value) is errors.StandIn:
        return str(value._name)
    named = value if issubclass(type(value), _NAMED) else type(value)
    return getattr(named, "__name__", "")


def _is_text(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


class _Refused(Exception):
    def __init__(self, what: str, advice: str = "", cycle: object = None) -> None:
        self.what, self.advice, self.where = what, advice, ""
        self.cycle = cycle  # where it starts: all of it is lost, and not just the last link


class _Walk:
    def __init__(self, atoms: frozenset[type]) -> None:
        self.atoms = atoms  # the types that are written unseen
        self.classes: Classes = {}
        self.errors: list[tuple[BaseException, Any]] = []  # the outermost ones
        self.lost: dict[int, object] = {}  # by id, as the next two are
        self.cycles: dict[int, object] = {}  # to walk each one again could take for ever
        self.inside: set[int] = set()
        self.in_error = self.scrubs = False

    def node(self, value: Any) -> Any:
        cls = type(value)
        if cls in self.atoms or (cls is int and abs(value) < _LONGEST):
            return value
        if cls is float and isfinite(value):
            return self.number(value)
        if cls is str and _is_text(value := web.scrub(value) if self.scrubs else value):
            return value
        key = id(value)
        if key in self.inside or key in self.cycles:
            loop = _Refused(f"a {cls.__name__} that contains itself", cycle=value)
            if key in self.cycles or isinstance(value, BaseException):
                return self.lose(value, loop)
            self.cycles[key] = value
            raise loop
        if len(self.inside) >= MAX_DEPTH:
            return self.lose(value, _Refused(f"a {cls.__name__} over {MAX_DEPTH} levels deep"))
        self.inside.add(key)
        try:
            if cls is dict:
                return self.mapping(value)
            return self.items(value) if cls is list else self.tagged(value, cls)
        except _Refused as refused:
            if refused.cycle is not None and refused.cycle is not value:
                raise
            return self.lose(value, refused)
        finally:
            self.inside.remove(key)

    def number(self, value: float) -> Any:
        return value

    def lose(self, value: Any, refused: _Refused) -> Any:
        if not self.in_error:
            raise refused
        numbers = errors.numbers_of(value)
        return {"$": "stand-in", "v": self.mapping(numbers), "with": [_name(value)]}

    def items(self, value: list[Any]) -> list[Any]:
        atoms, nodes = self.atoms, value.copy()
        try:
            for index, each in enumerate(value):
                if type(each) not in atoms:
                    nodes[index] = self.node(each)
        except _Refused as refused:
            refused.where = f"[{index}]{refused.where}"
            raise
        return nodes

    def mapping(self, value: dict[Any, Any], place: str = "[{!r}]") -> Any:
        if self.scrubs:
            value = web.without_credentials(value)
        atoms, nodes = self.atoms, value.copy()
        for key in value:
            if type(key) is not str or key == "$" or (atoms is _CAREFUL and not _is_text(key)):
                return self.pairs(value)
        try:
            for key, each in value.items():
                if type(each) not in atoms:
                    nodes[key] = self.node(each)
        except _Refused as refused:
            refused.where = place.format(key) + refused.where
            raise
        return nodes

    def pairs(self, value: dict[Any, Any]) -> Any:
        nodes = []
        try:
            for key, each in value.items():
                nodes.append([self.node(key), self.node(each)])
        except _Refused as refused:
            refused.where = f"[{key!r}]{refused.where}"
            raise
        is_ordered = type(value) is OrderedDict
        return {"$": type(value).__name__, "v": nodes if is_ordered else self.unordered(nodes)}

    def unordered(self, nodes: list[Any]) -> list[Any]:
        return nodes

    def tagged(self, value: Any, cls: Any) -> Any:
        if value is records.ABSENT:
            return {"$": "absent", "v": None}
        if issubclass(cls, dict) and getattr(value, "__dict__", None):
            raise _Refused(f"a {cls.__name__} with attributes")
        if cls is OrderedDict:
            return self.pairs(value)
        if row := simple.WRITERS.get(cls):
            return self.simple(value, *row)
        if issubclass(cls, BaseException) and errors.can_rebuild(cls):
            return self.error(value)
        if issubclass(cls, Enum):
            return self.enum(value)
        if (declared := records.fields_of(cls)) is not None:
            return self.record(value, declared)
        path = class_path(cls)
        if row := simple.WRITERS.get(path) or (web.WRITERS.get(path) if self.in_error else None):
            return self.simple(value, *row)
        if any(class_path(base) in _SECRETS for base in cls.__mro__):
            advice = "; secrets do not belong in a journal, so read it in the step that uses it"
            raise _Refused(f"a {cls.__name__}", advice)
        raise _Refused(f"a {cls.__name__}")

    def simple(self, value: Any, tag: str, write: Any) -> Any:
        try:
            shown, *more = write(value)
        except Unstorable as error:
            raise _Refused(str(error)) from None
        shown = self.items(shown) if type(shown) is list else self.node(shown)
        node = {"$": tag, "v": self.unordered(shown) if tag in ("set", "frozenset") else shown}
        return node | {"with": [*map(self.node, more)]} if more else node

    def named(self, tag: str, cls: type, bases: Any = ()) -> dict[str, Any]:
        """`bases` are to be used, in order, if the class itself is not found."""
        path = class_path(cls)
        if self.classes.setdefault(path, cls) is not cls:
            raise _Refused(f"a second class with the name {path}")
        return {"$": tag, "class": path} | ({"bases": [*map(class_path, bases)]} if bases else {})

    def enum(self, value: Enum) -> Any:
        cls, name = type(value), value._name_
        if not (isinstance(value, Flag) or cls.__members__.get(name) is value):
            raise _Refused(f"a {cls.__name__} that is not one of its members")
        shown = value._value_ if type(value._value_) in (str, int) else name
        return self.named("enum", cls) | {"name": name, "v": self.node(shown)}

    def record(self, value: Any, declared: dict[str, records.Default]) -> Any:
        fields, rest = records.take_apart(value, declared)
        # `Page[int]` exists only once some code has named it, which may be the step.
        origin = getattr(type(value), "__pydantic_generic_metadata__", {}).get("origin")
        node = self.named("record", type(value), [origin] if origin else ())
        node["v"] = self.mapping(fields, ".{}")
        return node | {"rest": self.mapping(rest, ".{}")} if rest else node

    def error(self, error: BaseException) -> Any:
        bases = [each for each in type(error).__mro__[1:] if issubclass(each, BaseException)]
        node = self.named("error", type(error), bases)
        if not self.in_error:
            self.errors.append((error, node))
        before = self.atoms, self.in_error, self.scrubs
        # Seawall has redacted its own errors, and the transcript in one must stay whole.
        self.atoms, self.in_error, self.scrubs = _CAREFUL, True, not isinstance(error, AgentError)
        try:
            node["message"] = self.node(errors.message_of(error))
            node["v"] = self.mapping(errors.take_apart(error), ".{}")
        finally:
            self.atoms, self.in_error, self.scrubs = before
        if node["v"].get("__cause__", node)["$"] != "error":  # a stand-in cannot be a cause
            del node["v"]["__cause__"]
        return node


class _Digest(_Walk):
    """Leaves out whatever may differ between two runs with the same data."""

    def number(self, value: float) -> Any:
        return {"$": value.hex()}  # versions of msgspec write exponents differently

    def lose(self, value: Any, refused: _Refused) -> Any:
        self.lost[id(value)] = value
        return {"$": "opaque", "v": _name(value)}

    def unordered(self, nodes: list[Any]) -> list[Any]:
        return sorted(nodes, key=_canonical)

    def named(self, tag: str, cls: type, bases: Any = ()) -> dict[str, Any]:
        return {"$": tag, "class": cls.__name__.partition("[")[0]}

    def error(self, error: BaseException) -> Any:
        return super().error(error) | {"message": None}  # it may show an object's address

    def record(self, value: Any, declared: dict[str, records.Default]) -> Any:
        cls = type(value)
        if isinstance(value, Job):  # its record changes, and it is still the same job
            return self.named("record", cls) | {"v": value.id}
        fields, rest = records.take_apart(value, declared)
        nodes = {}
        for name, each in fields.items():
            if each is records.ABSENT or (name == "attempts" and isinstance(value, Reply)):
                continue
            node = self.node(each)
            default, factory, _ = declared[name]
            default = factory() if factory in (*simple.EMPTY, no_calls) else default
            # A field at its default is left out, so that a deploy may add one.
            if type(each) is not type(default) or not (
                each is default or _canonical(node) == _canonical(_Digest(_CAREFUL).node(default))
            ):
                nodes[name] = node
        extra = rest.get(records.EXTRA) or {}
        rest = {
            name: each
            for name, each in rest.items()
            # A step may fill a cache, and a replay does not run the step.
            if not (name in records.BOOKKEEPING or type(getattr(cls, name, 0)) is cached_property)
        }
        return self.named("record", cls) | {"v": [nodes, self.mapping(rest), self.mapping(extra)]}
