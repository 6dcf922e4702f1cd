"""Prompts as a behaviour reads them, and the cache of their prefixes."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.json import encode

from .steps import CHARACTERS_PER_TOKEN, contents_of

CACHE_LIFETIME = 300  # seconds since a prefix was last used
MOST_MARKS = 4  # Anthropic's limit for one request
_LOOKBACK = 20  # the blocks before a mark in which Anthropic looks for an earlier one's entry
_STEP = 256 * CHARACTERS_PER_TOKEN  # a long text is cached in pieces of this many characters
_LABEL = re.compile(r"~(\d{6}),(\d{1,9})(?:,(\d{1,7}))? ")


def prompt_for(tokens: int, quantile: float, arrival: int, exactly: int | None = None) -> str:
    """A prompt that fixes its answer's length, so every client and every retry meets the same.

    It also names its arrival, so that the provider can say whom it worked for.
    """
    label = f"~{round(quantile * 10**6):06},{arrival}" + (f",{exactly} " if exactly else " ")
    return label.ljust(tokens * CHARACTERS_PER_TOKEN, ".")


def document_for(tokens: int, number: int) -> str:
    """A paragraph of that many tokens, which is the same wherever that number is given."""
    return f"Document {number} ".ljust(tokens * CHARACTERS_PER_TOKEN - 2, ".") + "\n\n"


Prefix = tuple[int, int]  # a hash, and the tokens up to there


class Prompt:
    """A request's tools, system prompt and messages, as blocks of text in that order."""

    def __init__(self, body: dict[str, Any]) -> None:
        self.quantile: float | None = None
        self.arrival: int | None = None
        self.exactly: int | None = None
        self.marks: list[int] = []  # the blocks that `cache_control` asks to have cached
        self._model, self._texts = str(body.get("model")), list[str]()
        for block in _blocks(body):
            text = block.get("text") if isinstance(block, dict) else block
            if isinstance(block, dict) and "cache_control" in block:
                self.marks.append(len(self._texts))
                block = {name: each for name, each in block.items() if name != "cache_control"}
            self._texts.append(text := text if isinstance(text, str) else encode(block).decode())
            if label := _LABEL.match(text, text.rfind("\n") + 1):  # it may follow a document
                self.quantile, self.arrival = int(label[1]) / 10**6, int(label[2])
                self.exactly = int(label[3] or 0) or None
        if body.get("cache_control") and self._texts:
            self.marks = sorted({*self.marks, len(self._texts) - 1})
        self.tokens = _tokens(sum(map(len, self._texts)))

    def pieces(self) -> list[Prefix]:
        """What a provider that always caches both looks for and keeps."""
        cut = (text[at : at + _STEP] for text in self._texts for at in range(0, len(text), _STEP))
        return self._prefixes(cut)

    def marked(self) -> tuple[list[Prefix], list[Prefix]]:
        """What a provider that caches when asked looks for, and what it keeps."""
        ends = self._prefixes(self._texts) if self.marks else []
        near = {at for mark in self.marks for at in range(max(mark - _LOOKBACK, 0), mark + 1)}
        return [ends[at] for at in sorted(near)], [ends[at] for at in self.marks]

    def _prefixes(self, texts: Iterable[str]) -> list[Prefix]:
        prefixes, digest, characters = [], hash(self._model), 0
        for text in texts:
            digest, characters = hash((digest, text)), characters + len(text)
            prefixes.append((digest, _tokens(characters)))
        return prefixes


def _tokens(characters: int) -> int:
    return -(-characters // CHARACTERS_PER_TOKEN)


def _blocks(body: dict[str, Any]) -> Iterator[object]:
    system = body.get("system") or body.get("instructions")
    for content in body.get("tools"), system, *contents_of(body):
        if content:
            yield from content if isinstance(content, list) else [content]


class PrefixCache:
    """The least recently used goes first, and of one prompt, its end."""

    def __init__(self) -> None:
        # By hash: when it was last used, and its tokens beyond the prefix before it.
        self._entries: OrderedDict[int, tuple[float, int]] = OrderedDict()
        self._tokens = 0

    def longest(self, prefixes: list[Prefix], now: float) -> int:
        """The tokens of the longest prefix that can be read."""
        entries = self._entries
        while entries and next(iter(entries.values()))[0] + CACHE_LIFETIME < now:
            self._evict()
        return next((tokens for digest, tokens in reversed(prefixes) if digest in entries), 0)

    def touch(self, prefixes: list[Prefix], now: float) -> None:
        for digest, _ in reversed(prefixes):
            if entry := self._entries.pop(digest, None):
                self._entries[digest] = now, entry[1]

    def write(self, prefixes: list[Prefix], now: float, capacity: int | None) -> None:
        before = 0
        for digest, tokens in prefixes:
            if digest not in self._entries:
                self._entries[digest] = now, tokens - before
                self._tokens += tokens - before
            before = tokens
        self.touch(prefixes, now)
        while capacity and self._tokens > capacity:
            self._evict()

    def _evict(self) -> None:
        self._tokens -= self._entries.popitem(last=False)[1][1]
