"""Whether it pays to ask for a prefix to be cached, where writing one costs extra.

A write is a bet that a later prompt will read it. The index shows whether one came, even if nothing
was written. So the odds of each kind of bet are known without placing it.
"""

from collections import defaultdict
from math import inf

from msgspec import Struct

from ..config import Price
from ..ticket import Outline

# The kinds: a prefix that several prompts have had, a lone question, and from 1 up, turns of tasks.
SHARED, LONE = -1, 0
_HOPE = 2.0  # Each kind starts as if this many had been read.
_MEMORY = 200.0  # Its odds rest on about this many.


class Record(Struct, gc=False):
    offered: float = _HOPE
    read: float = _HOPE


def kind_of(outline: Outline) -> int:
    """Of a whole prompt: a task's first turn, its second, its next two, its next four..."""
    return outline.turns.bit_length() + 1 if outline.turns or outline.has_tools else LONE


class Odds:
    def __init__(self) -> None:
        self._records: defaultdict[int, Record] = defaultdict(Record)

    def offered(self, kind: int) -> None:
        record = self._records[kind]
        record.offered += 1 - record.offered / _MEMORY
        record.read -= record.read / _MEMORY

    def read(self, kind: int) -> None:
        self._records[kind].read += 1

    def chance(self, kind: int, unsettled: int = 0) -> float:
        """With that many more under way, which nothing can have read yet."""
        record = self._records[kind]
        return record.read / (record.offered + unsettled)


def break_even(price: Price) -> float:
    """The chance of a read from which a write pays."""
    extra = (price.cache_write or price.input) - price.input
    saving = price.input - (price.input if price.cached_input is None else price.cached_input)
    return extra / saving if saving > 0 else inf
