"""The ways in which endpoints let a model go on writing a turn that has begun."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from seawall_machines.config import EndpointConfig

from ..draft import CHAT, MESSAGES, RESPONSES, Draft
from ..fixes.table import Fix, Reach
from ..http.post import Response
from ..profiles import profile_for

PREFILL = "prefill"  # its name among an attempt's fixes

_CLAUDE = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d\d?)(?!\d))?")
_LAST_CLAUDE = (4, 5)  # later ones refuse a final turn of their own
_OF_VLLM = b'"token_ids":null'  # in each choice of its streams


class Prefill(Struct, frozen=True):
    turn: Mapping[str, Any] = {}  # the fields that a chat request's last turn needs
    body: Mapping[str, Any] = {}  # and those of the request
    may_echo: bool = False  # the answer may open with that turn

    def fix(self) -> Fix:
        """It turns a request that asks for the rest in words into a prefill."""
        return Fix(PREFILL, "", self._leave_open, Reach.NONE)

    def _leave_open(self, draft: Draft, detail: str) -> bool:
        if draft.dialect == RESPONSES:
            return False
        turns = draft.own("messages")
        asking = turns.pop()["content"][-1]
        if draft.dialect == CHAT:
            turns[-1] |= self.turn
            draft.body |= self.body
        if isinstance(asking, dict) and "cache_control" in asking:  # or nothing would be read
            if isinstance(text := turns[-1]["content"], str):
                turns[-1]["content"] = [{"type": "text", "text": text}]
            turns[-1]["content"][-1]["cache_control"] = asking["cache_control"]
        return True


# Responses has no prefill, but a server that has one also serves chat completions.
TO_CHAT = Fix("chat_for_prefill", "", None, Reach.NONE, (RESPONSES,), moves_to=CHAT)

_LAST_TURN = Prefill()
# Every llama.cpp goes on from a last turn, and newer ones also heed vLLM's fields.
_OPEN_TURN = Prefill(body={"continue_final_message": True, "add_generation_prompt": False})
_NAMED = {
    "last_turn": _LAST_TURN,
    "continue_final_message": _OPEN_TURN,
    "prefix": Prefill(turn={"prefix": True}, may_echo=True),
    "none": None,
}


def prefill_of(config: EndpointConfig, otherwise: Prefill | None = None) -> Prefill | None:
    """A server of one's own has `otherwise`, if nothing in its config says what it is."""
    if name := config.prefill or profile_for(config).prefill:
        return _NAMED[name]
    if claude := _CLAUDE.search(config.upstream_model):
        is_old = (int(claude[1]), int(claude[2] or 0)) <= _LAST_CLAUDE
        return _LAST_TURN if is_old and config.dialect != RESPONSES else None
    if config.dialect == MESSAGES:  # by that API's rules, it goes on or it refuses
        return _LAST_TURN
    return None if config.hosted else otherwise


def prefill_shown(response: Response, events: Iterable[bytes]) -> Prefill | None:
    """By what a stream shows of its server."""
    is_llama = response.headers.get("server") == "llama.cpp"
    return _OPEN_TURN if is_llama or any(_OF_VLLM in each for each in events) else None
