"""An answer of the host's type, which the model gives by calling a tool.

Every API has tools, whereas many servers cannot hold an answer to a schema and call tools too.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from ...providers.apis.codec import UNREADABLE, encode
from ...providers.apis.conversation import ToolCall
from ...providers.shapes.answers import FIELD, Shape, as_json as as_json, shapes_of
from ..transcript import Json, arguments_of, safe_name

_NAME = "final_answer"
_DESCRIPTION = "Give your final answer. Call this alone, once you have all that you need."
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class Answer(Struct, frozen=True):
    value: Any
    text: str


class AnswerForm:
    def __init__(self, output: Any) -> None:
        shapes = shapes_of(output, "an agent's")
        self._shapes = {  # a tool for each
            safe_name(f"{_NAME}_{number}_{shape.name}") if shapes[1:] else _NAME: shape
            for number, shape in enumerate(shapes, 1)
        }
        self.functions = [
            {"name": name, "description": _DESCRIPTION, "parameters": shape.schema}
            for name, shape in self._shapes.items()
        ]
        self.instruction = f"Give your final answer by calling {' or '.join(self._shapes)}."

    def takes(self, call: ToolCall) -> bool:
        return call.name in self._shapes

    def read(self, text: str | None, calls: list[ToolCall], finish: str) -> Answer | str | None:
        """A turn's answer, or what is wrong with it. None if the turn only calls other tools."""
        if calls and not any(map(self.takes, calls)):
            return None
        if len(calls) > 1:  # it was written before their results were known
            return "a final answer must be the only call of its turn. Give it again."
        if finish in ("length", "content_filter"):
            return f"the answer was cut off. {self.instruction}"
        if not calls:
            return self._from_text(text or "")
        if (arguments := arguments_of(calls[0])) is None:
            return "the arguments are not a valid JSON object. Give the answer again."
        found = _fitted(self._shapes[calls[0].name], arguments)
        return found if isinstance(found, Answer) else f"{found}. Give the answer again."

    def _from_text(self, text: str) -> Answer | str:
        """Some models write the answer out, instead of calling the tool."""
        values: list[Any] = []
        if text := text.strip():
            fenced = _FENCED.fullmatch(text)
            with suppress(*UNREADABLE):
                values.append(msgspec.json.decode(fenced[1] if fenced else text))
            if values and isinstance(values[0], dict) and values[0].keys() == {FIELD}:
                values.insert(0, values[0][FIELD])
            values.append(text)
        problem = ""
        for arguments in ({FIELD: value} for value in values):
            # Where several types fit, nothing tells which one the model meant.
            found = [_fitted(shape, arguments) for shape in self._shapes.values()]
            fitting = [each for each in found if isinstance(each, Answer)]
            if len(fitting) == 1:
                return fitting[0]
            problem = problem or ("it fits more than one type" if fitting else str(found[0]))
        problem = problem or "it is empty"
        return f"that is not the answer that was asked for ({problem}). {self.instruction}"


def _fitted(shape: Shape, arguments: Json) -> Answer | str:
    value, problem = shape.fit(arguments)
    if problem:
        return problem
    given = arguments[FIELD]
    return Answer(value, given if isinstance(given, str) else encode(given).decode())
