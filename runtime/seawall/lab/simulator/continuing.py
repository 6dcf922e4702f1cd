"""Answers that can be taken up part way, and how each make of provider is asked to."""

import re
from string import ascii_lowercase
from typing import Any

from msgspec import Struct

from .behaviour import Behaviour
from .steps import Fail

_SENTENCE = 15  # words
_REPEATED = 3  # the words that a model says again, when a user asks it to go on
_OWN = re.compile(r"Aa\.(?: [a-z][a-z][a-z.])* ?")


def words(start: int, end: int) -> str:
    """Those tokens of an answer in which a gap or a repeat would show."""
    return "".join(map(_word, range(start, end))).replace("aa.", "Aa.", start == 0)


def _word(number: int) -> str:
    one, two, three = (ascii_lowercase[number // place % 26] for place in (1, 26, 676))
    return f"{one}{two}{three if number % _SENTENCE else '.'} "


class Start(Struct, frozen=True):
    """Where in its answer a request has the model begin."""

    token: int = 0
    lead: str = ""  # the space that a prefill left out


def start_of(body: dict[str, Any], behaviour: Behaviour) -> Start | Fail:
    like, turns = behaviour.like, body.get("messages") or body.get("input")
    is_open = body.get("continue_final_message")
    if is_open and like in ("openai", "azure"):
        return Fail(400, "Unknown parameter: 'continue_final_message'.", "unknown_parameter")
    if is_open and like == "vllm" and body.get("add_generation_prompt", True):
        both = "`continue_final_message` and `add_generation_prompt`"
        return Fail(400, f"Cannot set both {both} to True.")
    if not isinstance(turns, list) or len(turns) < 2:
        return Start()
    if (said := _said(turns[-1])) is None:
        said = _said(turns[-2]) or ""
        return Start(max(len(said.split()) - _REPEATED, 0) if _OWN.fullmatch(said) else 0)
    if like in ("anthropic", "bedrock"):
        if not behaviour.takes_prefill:
            advice = "The conversation must end with a user message."
            return Fail(400, f"This model does not support assistant message prefill. {advice}")
        if said != said.rstrip():
            return Fail(400, "final assistant content cannot end with trailing whitespace")
    elif not (like == "vllm" and is_open):
        return Start()  # it begins a new turn
    return Start(len(said.split()), " " * (said[-1] != " ")) if _OWN.fullmatch(said) else Start()


def _said(turn: Any) -> str | None:
    """The text of an assistant's turn."""
    if not isinstance(turn, dict) or turn.get("role") != "assistant":
        return None
    if isinstance(content := turn.get("content"), list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content or "")
