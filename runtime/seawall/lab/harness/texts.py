"""Made-up prompts for a trace's rows, which repeat each other as the recorded ones did."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from ..simulator.steps import CHARACTERS_PER_TOKEN
from .links import REPLY_TOKENS
from .trace import Row

REPLY = "Go on..."  # what the model said in each earlier turn: two tokens


class Texts:
    """The prompts of one copy of a trace. They have nothing in common with another copy's."""

    def __init__(self, rows: Sequence[Row], name: str) -> None:
        self.name = name
        self.labels: dict[int, str] = {}  # by row, for those that this copy has
        self._rows = rows

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Texts) and self.name == other.name

    def prefixes(self, index: int) -> Iterator[tuple[object, int]]:
        """Those that it repeats or that others may, each with a name and its tokens."""
        row = self._rows[index]
        if row.links.base is not None:
            yield (self.name, row.links.base, row.links.shared), row.links.shared
        for tokens in *row.links.cuts, row.prompt_tokens:
            yield (self.name, index, tokens), tokens

    def messages(self, index: int) -> list[dict[str, Any]]:
        """A prompt that repeats all of another is its next turn. Other cuts divide a message."""
        turns: list[list[dict[str, str]]] = [[]]
        for source, end in reversed(list(self._sources(index))):
            links = self._rows[source].links
            start = links.shared
            if links.base is not None and start == self._rows[links.base].prompt_tokens:
                turns.append([])
                start += REPLY_TOKENS
            edges = start, *(cut for cut in links.cuts if cut < end), end
            turns[-1] += ({"type": "text", "text": self._text(source, *e)} for e in pairwise(edges))
        messages: list[dict[str, Any]] = []
        for parts in turns:
            messages += {"role": "assistant", "content": REPLY}, {"role": "user", "content": parts}
        return messages[1:]

    def _sources(self, index: int) -> Iterator[tuple[int, int]]:
        """From its end: each row whose own text it holds, and the tokens up to which it does."""
        source: int | None = index
        end = self._rows[index].prompt_tokens
        while source is not None:
            yield source, end
            links = self._rows[source].links
            source, end = links.base, links.shared

    def _text(self, source: int, start: int, end: int) -> str:
        is_last = end == self._rows[source].prompt_tokens
        label = "\n" + self.labels.get(source, "") if is_last else ""
        room = max((end - start) * CHARACTERS_PER_TOKEN - len(label), 0)
        return f"{source} of {self.name} ".ljust(room, ".")[:room] + label
