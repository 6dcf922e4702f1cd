"""Tools as the model sees them, and how a Python function becomes one."""

import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from enum import Enum
from functools import partial
from hashlib import sha256
from pathlib import PurePath
from typing import Any
from uuid import UUID

from msgspec import Struct

from seawall_machines.failures.errors import ValidationError

from ...journal.effects import result_of
from ...providers.apis.codec import encode
from ...providers.shapes.arguments import Arguments
from ..transcript import MAX_NAME, Json, safe_name

current_key: ContextVar[str] = ContextVar("seawall_idempotency_key")


def idempotency_key() -> str:
    """A key for the present call of a tool or step, the same if a resumed job repeats it."""
    if key := current_key.get(None):
        return key
    raise ValidationError(
        "idempotency_key() works only inside a tool that an agent is running, or a step"
    )


class Tool(Struct, frozen=True):
    """A function for an agent to call, with settings of its own.

    What is left out comes from the function, or from the agent.
    """

    function: Callable[..., object]
    name: str | None = None
    description: str | None = None
    timeout: float | None = None
    max_output: int | None = None
    needs_approval: bool = False

    def __post_init__(self) -> None:
        check_limits(timeout=self.timeout, max_output=self.max_output)
        if not isinstance(self.needs_approval, bool):
            raise ValidationError(f"needs_approval is True or False, not {self.needs_approval!r}")


class Offer(Struct, frozen=True):
    """A tool that is ready for the model, whether a function or an MCP server's."""

    name: str
    description: str
    schema: Json
    check: Callable[[Json], object]  # raises for arguments that `run` would refuse
    run: Callable[[Json], Awaitable[object]]
    timeout: float | None
    max_output: int | None
    needs_approval: bool
    source: str = ""  # tells it from a tool that looks the same to the model, in any process
    function: object = None


class Toolbox:
    def __init__(self, offers: list[Offer], answers: Sequence[Json] = ()) -> None:
        """`answers` are the functions that take a typed answer. They are shown, and never run."""
        self.offers = {offer.name: offer for offer in offers}
        self.answers = answers
        functions = [*map(_function, offers), *answers]
        self.definitions = [{"type": "function", "function": each} for each in functions]
        self.names = [each["name"] for each in functions]
        for name, uses in Counter(self.names).items():
            if uses > 1:
                advice = "rename one with Tool(function, name=...)"
                raise ValidationError(f"two tools are named {name!r}; {advice}")
        self._digests: dict[str, str] = {}

    def digest(self, name: str) -> str | None:
        """Of a tool's schema, if there is such a tool."""
        if name not in self._digests and (offer := self.offers.get(name)):
            self._digests[name] = sha256(encode(offer.schema)).hexdigest()[:16]
        return self._digests.get(name)


def _function(offer: Offer) -> Json:
    described = {"description": offer.description} if offer.description else {}
    return {"name": offer.name, **described, "parameters": offer.schema}


def scalar(value: object) -> object:
    """The value if it is a simple one. An object may change as it is used, or hold its address."""
    return value if isinstance(value, str | int | float | PurePath | UUID | Enum) else None


def check_limits(**limits: float | None) -> None:
    for name, value in limits.items():
        kind = int if name.startswith(("max_", "summarise_")) else int | float
        if value is not None and not (isinstance(value, kind) and value > 0):
            unit = "whole number" if kind is int else "number of seconds"
            raise ValidationError(f"{name} must be a positive {unit}, not {value!r}")


def offer_of(given: Tool | Callable[..., object]) -> Offer:
    tool = given if isinstance(given, Tool) else Tool(given)
    inner: Any = tool.function
    bound: set[str] = set()  # a partial's keywords are the host's, and not the model's to change
    values: list[object] = []
    while isinstance(inner, partial):
        values += (*inner.args, *inner.keywords.values())
        bound.update(inner.keywords)
        inner = inner.func
    name = tool.name or getattr(inner, "__name__", type(inner).__name__)
    try:
        if not callable(inner) or inspect.isclass(inner):
            raise TypeError("it is not a function")
        code = inspect.unwrap(inner if inspect.isroutine(inner) else inner.__call__)
        if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
            raise TypeError("it is a generator; return its result instead")
        if name != safe_name(name):
            rule = f"up to {MAX_NAME} ASCII letters, digits, _ and -"
            raise TypeError(f"providers take names of {rule}; use Tool(function, name=...)")
        signature = inspect.signature(tool.function)
        parameters = [each for each in signature.parameters.values() if each.name not in bound]
        shape = Arguments(parameters, getattr(code, "__globals__", {}))
    except (TypeError, ValueError, NameError, AttributeError, SyntaxError) as error:
        raise ValidationError(f"{name!r} cannot be a tool: {error}") from None
    description = tool.description or inspect.getdoc(inner) or ""
    run = partial(_run, tool.function, shape, parameters)
    source = repr((getattr(code, "__qualname__", ""), *map(scalar, values)))
    settings = (tool.timeout, tool.max_output, tool.needs_approval, source, tool.function)
    return Offer(name, description, shape.schema, shape.convert, run, *settings)


async def _run(
    function: Callable[..., object],
    shape: Arguments,
    parameters: list[inspect.Parameter],
    arguments: Json,
) -> object:
    named = shape.convert(arguments)
    placed = [named.pop(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_ONLY]
    call, key = partial(function, *placed, **named), current_key.get()
    return await result_of(call, None if inspect.iscoroutinefunction(function) else (key, key))
