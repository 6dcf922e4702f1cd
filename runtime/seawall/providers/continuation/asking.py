"""Which requests can be taken up part way, and the request for the rest of an answer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..apis.codec import Json, plain
from ..apis.conversation import STATE, ChatRequest
from ..apis.reasoning import FIELDS as SWITCHES
from ..apis.registry import APIS
from ..draft import CHAT, MESSAGES, RESPONSES, Draft
from ..fixes.table import Fix, Reach

_TURNS = {CHAT: "messages", MESSAGES: "messages", RESPONSES: "input"}
_ANCHOR = 40  # characters
_GO_ON = (
    "Your answer was cut off by a network fault. Go on with it, in the same language and format."
    " Begin by repeating its last words exactly, and add no remark. They were:\n\n"
)

# A field that is not listed may hold a grammar, which would begin again in the middle of the text.
_FREE = SWITCHES | {
    *("model", "stream", "stream_options", "messages", "input", "system", "instructions", STATE),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "stop_sequences"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "random_seed", "logit_bias", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_penalty"),
    *("repeat_last_n", "typical_p", "verbosity", "priority", "provider", "safe_prompt"),
    *("tools", "functions", "parallel_tool_calls", "include", "truncation", "context_management"),
    *("store", "metadata", "client_metadata", "user", "safety_identifier"),
    *("cache_control", "cache_prompt", "cache_salt", "id_slot", "keep_alive"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("service_tier", "speed", "inference_geo", "anthropic_version", "anthropic_beta"),
}
_UNFORCED = ("auto", "none")
# These are free with such a value, or with an object of that `type`.
_FREE_AS: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "modalities": (["text"],),
    "response_format": ("text",),
    "tool_choice": _UNFORCED,
    "function_call": _UNFORCED,
}
_HOLD_A_FORMAT = ("text", "output_config")


def is_free_text(fields: Mapping[str, Any]) -> bool:
    """Whether they ask for one answer, and put no constraint on its text."""
    for name in fields.keys() - _FREE:
        value, allowed = plain(fields[name]), _FREE_AS.get(name, ())
        if name in _HOLD_A_FORMAT and isinstance(value, dict):
            value, allowed = value.get("format"), _FREE_AS["response_format"]
        if value and (value.get("type") if isinstance(value, dict) else value) not in allowed:
            return False
    return True


def anchor_of(text: str) -> str:
    """The last words, which a model is asked to repeat so that the join can be found."""
    end = text.strip()[-_ANCHOR:]
    return end.split(None, 1)[-1] if len(end) == _ANCHOR else end


def rest_of(request: ChatRequest, text: str) -> ChatRequest | None:
    """The request with the text so far, and then a user's turn that asks for the rest."""
    if not (text := text.rstrip()):  # Anthropic refuses a final space, and it splits a token
        return request
    if (field := _TURNS.get(request.dialect)) is None:
        return None
    given = plain(request.body.get(field) or [])
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else [*given]
    if not (turns and isinstance(last := turns[-1], dict)):
        return None
    kind = {"type": "message"} if request.dialect == RESPONSES else {}
    if last.get("role") != "assistant":
        turns.append(kind | {"role": "assistant", "content": text})
    elif not (request.dialect == MESSAGES and _extend(last, text)):
        return None  # servers differ on whether the answer was part of that turn
    turns.append(kind | {"role": "user", "content": _GO_ON + anchor_of(text)})
    return replace(request, body={**request.body, field: turns})


def _extend(turn: Json, text: str) -> bool:
    """Add to the caller's own prefill."""
    match turn.get("content"):
        case str():
            turn["content"] += text
        case [*_, {"text": str()} as block]:
            block["text"] += text
        case _:
            return False
    return True


def lower_limit(spent: int) -> Fix:
    """As a fix, since the limit that is sent may be the endpoint's or a hook's."""
    return Fix("rest_of_limit", "", partial(_lower, spent), Reach.NONE)


def _lower(spent: int, draft: Draft, detail: str) -> bool:
    fields = APIS[draft.dialect].output_limit_fields
    limits = {name: n for name in fields if type(n := draft.body.get(name)) is int and n > 0}
    draft.body |= {name: max(limit - spent, 1) for name, limit in limits.items()}
    return bool(limits)
