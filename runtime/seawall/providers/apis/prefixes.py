"""The places at which another prompt may part from this one, each with a key for all before it.

Only what the model reads as text counts, so a conversation has the same places in every API.
"""

import re
from collections.abc import Iterator
from itertools import accumulate
from math import inf
from typing import Any
from zlib import crc32

from msgspec import Raw
from msgspec.json import decode

from seawall_machines.failures.billing import CHARACTERS_A_TOKEN
from seawall_machines.ticket import Outline, Prefix

from .codec import encode
from .conversation import ChatRequest
from .registry import APIS
from .sizes import MEDIA, MEDIA_TOKENS

_TURNS = ("messages", "input")  # the prompt's fields that come after its instructions
_INSTRUCTORS = ("system", "developer")
_HOLDERS = ("content", "text", "output", "tool_calls", "function", "arguments", "input")
_LONG = 2048  # characters, from which a text has places inside it too
_TAILS = {"\n\n": 3, "\n": 6}  # A question after a document seldom has more paragraphs or lines.
_NEAR = 16_384  # characters, within which one of those is looked for
_LAST_MESSAGES = 6  # Some programs rewrite their last turn or two in each prompt.
_ENDS = 12  # the places that are kept at each end of one message
_EXACT, _SAMPLED = 65_536, 512  # of more characters than the first, only the second are read
_BLANK = re.compile(r"\s*\n")


def outline_of(request: ChatRequest, is_exact: bool = False) -> Outline:
    """A prompt of any length has a few dozen places at most, closest together at its ends."""
    messages, exact = [*_messages(request)], inf if is_exact else _EXACT
    texts = plain_texts(messages, exact)
    spoke = [
        each.get("role") == "assistant" if text else _is_models(each)
        for each, text in zip(messages, texts, strict=True)
    ]
    turns = [at for at in range(1, len(messages)) if spoke[at] and not spoke[at - 1]]
    opening = next((at for at, each in enumerate(messages) if not _instructs(each)), len(messages))
    spoken = next((at for at in range(len(messages), 0, -1) if spoke[at - 1]), 0)
    # Counted in messages. The model's turns begin where the earlier prompts ended.
    ends = {opening, spoken, *turns[-2:], *range(len(messages) - _LAST_MESSAGES, len(messages) + 1)}
    ends.update(1 << power for power in range(len(messages).bit_length()))
    searched = {1, opening, opening + 1, len(messages)}
    ends |= searched
    others = () if all(texts) else (at for at, text in enumerate(texts, 1) if not text)

    tools = encode(tools) if (tools := request.body.get("tools")) else b""
    key, offset, beside = hash(tools), 0, len(tools)
    prefixes = [Prefix(key, beside // CHARACTERS_A_TOKEN)] if tools else []
    keys = {0: key}
    if stored := request.body.get("previous_response_id"):  # the provider has the earlier turns
        key, turns, spoken = hash((key, encode(stored))), [*turns, 0], spoken or len(messages)
    # A key is a sum over the texts so far, so that a run of plain messages needs no loop.
    done = 0
    for number in sorted(each for each in {*ends, *others} if 0 < each <= len(messages)):
        if run := texts[done : number - 1]:
            *starts, offset = accumulate(map(len, run), initial=offset)
            key += sum(map(hash, zip(starts, run, strict=True)))
        done = number
        inner: list[Prefix] = []
        for piece in pieces_of(texts[number - 1] or messages[number - 1]):
            if isinstance(piece, bytes):
                key, offset = key + hash((offset, piece)), offset + 1
                beside += MEDIA_TOKENS * CHARACTERS_A_TOKEN
            else:
                if number in searched and len(piece) >= _LONG:
                    inner += _inside(piece, key, offset, beside, exact)
                read = piece if len(piece) <= exact else _sample(piece, len(piece), _NEAR)
                key, offset = key + hash((offset, read)), offset + len(piece)
            if number in searched and piece:
                inner.append(Prefix(key, (offset + beside) // CHARACTERS_A_TOKEN, offset))
        prefixes += inner if len(inner) < 2 * _ENDS else inner[:_ENDS] + inner[-_ENDS:]
        if number in ends and offset and not (prefixes and prefixes[-1].key == key):
            prefixes.append(Prefix(key, (offset + beside) // CHARACTERS_A_TOKEN, offset))
        keys[number] = key
    history = keys[spoken] if turns else None
    return Outline(tuple(prefixes), keys[opening], len(turns), history, bool(tools))


def plain_texts(messages: list[Any], longest: float = inf) -> list[str]:
    """The text of each message that has only that and a role, as most do. It is "" for the rest."""
    return [
        text
        if type(each) is dict
        and len(each) == 2
        and type(text := each.get("content")) is str
        and len(text) <= longest
        else ""
        for each in messages
    ]


def _messages(request: ChatRequest) -> Iterator[Any]:
    for name in sorted(APIS[request.dialect].prompt_fields, key=_TURNS.__contains__):
        if not (value := request.body.get(name)):
            continue
        if name not in _TURNS:
            yield {"role": "system", "content": value}
        else:
            yield from value if isinstance(value, (list, tuple)) else (value,)


def _instructs(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in _INSTRUCTORS


def _is_models(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    kind = message.get("type")
    is_call = isinstance(kind, str) and (kind == "reasoning" or kind.endswith("_call"))
    return is_call or message.get("role") == "assistant"


def pieces_of(value: Any) -> Iterator[str | bytes]:
    """The texts of a message or a part, in order. An image or a file is given as bytes."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Raw):
        yield from pieces_of(decode(value))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from pieces_of(item)
    elif isinstance(value, dict):
        if value.get("type") in MEDIA or "source" in value:
            yield encode({name: each for name, each in value.items() if name != "cache_control"})
            return
        for name in _HOLDERS:
            if held := value.get(name):
                is_arguments = name == "input" and isinstance(held, dict)
                yield from (encode(held).decode(),) if is_arguments else pieces_of(held)


def _inside(text: str, before: int, offset: int, beside: int, exact: float) -> Iterator[Prefix]:
    """After its last paragraphs and lines, and after a line at each doubling of its length."""
    starts = set()
    for separator, count in _TAILS.items():
        end = len(text)
        for _ in range(count):
            starts.add(end := text.rfind(separator, max(end - _NEAR, 0), max(end - 1, 0)))
    for power in range((len(text) // _LONG).bit_length()):
        starts.add(max(start := _LONG << power, text.find("\n", start, start + _LONG)))
    cuts = {
        blank.end() if (blank := _BLANK.match(text, start, start + _LONG)) else start
        for start in starts
        if start >= _LONG
    }
    digest = done = 0
    for cut in sorted(cuts - {len(text)}):
        if cut <= exact:
            digest, done = crc32(text[done:cut].encode(errors="surrogatepass"), digest), cut
        key = hash((before, cut, digest if cut <= exact else _sample(text, cut, _LONG)))
        tokens = (offset + beside + cut) // CHARACTERS_A_TOKEN
        yield Prefix(key, tokens, offset + cut, text[cut - 1] == "\n", True)


def _sample(text: str, end: int, size: int) -> tuple[int, str, str, str]:
    """Reading all of a huge text would cost more than sending it. Its ends are what varies."""
    return end, text[:size], text[: end : end // _SAMPLED], text[end - size : end]
