"""Keeping other APIs' private state, which a caller has sent back, from Anthropic."""

from collections.abc import Sequence
from typing import Any

from ..codec import Json, plain
from ..conversation import restore_messages
from ..state import is_sealed


def restore(body: Json, origin: str) -> None:
    restore_messages(body, origin)
    messages = body.get("messages")
    if isinstance(messages, list | tuple) and _may_hold_sealed(messages):
        body["messages"] = [each for each in map(_without_sealed, messages) if each is not None]


def _may_hold_sealed(messages: Sequence[Any]) -> bool:
    """Every request is searched, so this makes no call for a block."""
    for message in messages:
        if type(message) is dict and message.get("role") == "assistant":
            content = message.get("content")
            for block in content if type(content) is list else ():
                if type(block) is not dict or "data" in block or "citations" in block:
                    return True
    return False


def _without_sealed(message: Any) -> Any:
    """None if nothing else is left of it."""
    content = message.get("content") if type(message) is dict else None
    if type(content) is not list or not content:
        return message
    blocks = (block if type(block) is dict else plain(block) for block in content)
    kept = [_without_sealed_citations(each) for each in blocks if not _is_sealed(each, "data")]
    return message | {"content": kept} if kept else None


def _without_sealed_citations(block: Any) -> Any:
    cited = block.get("citations") if type(block) is dict else None
    if type(cited) is list and any(_is_sealed(each, "encrypted_index") for each in cited):
        return {name: value for name, value in block.items() if name != "citations"}
    return block


def _is_sealed(part: Any, field: str) -> bool:
    return type(part) is dict and is_sealed(part.get(field))
