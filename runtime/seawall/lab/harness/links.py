"""What the calls of a trace have to do with each other: whose turn follows whose, and which text
each prompt repeats.

A recorded prompt is a list of keys, one for each place at which another might part from it. From
them, each prompt becomes the beginning of one earlier prompt, followed by text of its own.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from msgspec import Struct

from ..simulator.prompts import CACHE_LIFETIME
from .cells import Column

LABEL_TOKENS = 8  # A replayed prompt ends with these, which tell the provider whose it is.
REPLY_TOKENS = 2  # of the model's, between two turns
_LONGEST_PAUSE = CACHE_LIFETIME  # after it, a conversation's next turn is a task of its own
_CLOCK_ERROR = 0.01  # seconds
_PLACE = r"[^\s:/]{1,64}:(?:100|\d\d?)"
_PLACES = re.compile(rf"(?:{_PLACE}(?:/{_PLACE})*)?")


class Clues(Struct, frozen=True, gc=False):
    """What a row says of its call."""

    at: float
    tokens: int
    answer_ms: int | None
    model: str
    sender: tuple[str, str]  # its class and tenant
    session: str
    prefixes: str

    def places(self) -> Iterator[tuple[str, int]]:
        """Each prefix's key and its tokens, shortest first."""
        for place in self.prefixes.split("/") if self.prefixes else ():
            key, _, percent = place.partition(":")
            yield f"{key}:{self.model}", round(self.tokens * int(percent) / 100)


class Links(Struct, gc=False):
    """One row's ties to the others, which are given by their places in the trace."""

    session: str = ""
    next_turn: int | None = None
    pause: float | None = None  # since the answer to the turn before, if there is one
    base: int | None = None  # whose prompt its own begins as
    shared: int = 0  # for this many tokens
    cuts: tuple[int, ...] = ()  # the tokens after which later prompts part from its own text


def checked_prefixes(column: Column) -> Sequence[str]:
    for index, cell in enumerate(column.cells):
        if cell and not _PLACES.fullmatch(cell):
            column.refuse(index, "it must be keys with their percentages, such as abc:40/def:100")
    return column.cells


def links_of(calls: Sequence[Clues]) -> list[Links]:
    """The calls are in order of time."""
    links = [Links(call.session) for call in calls]
    _join_turns(calls, links)
    _share_texts(calls, links)
    return links


def _join_turns(calls: Sequence[Clues], links: list[Links]) -> None:
    """A turn follows an answer in its session, or else one to a prompt that its own extends."""
    # The answers that no turn has followed yet: a heap of their times and rows for each name.
    answers: dict[tuple[object, ...], list[tuple[float, int]]] = defaultdict(list)
    for index, call in enumerate(calls):
        keys = [key for key, _ in call.places()]
        names = [(call.sender, key) for key in keys]
        if call.session:
            names = [(call.sender, f"{call.session}/{call.model}")] * 2
        for name in reversed(names[:-1]):
            waiting = answers.get(name, [])
            while waiting and waiting[0][0] + _LONGEST_PAUSE < call.at:
                heappop(waiting)
            if waiting and waiting[0][0] <= call.at + _CLOCK_ERROR:
                answered, before = heappop(waiting)
                links[before].next_turn = index
                links[index].pause = max(call.at - answered, 0)
                break
        if names and call.answer_ms is not None:
            heappush(answers[names[-1]], (call.at + call.answer_ms / 1000, index))


def _share_texts(calls: Sequence[Clues], links: list[Links]) -> None:
    # A place is a percentage of its prompt, so the shortest prompt that has it measures it best.
    sizes: dict[str, int] = {}
    for call in sorted(calls, key=lambda call: call.tokens):
        for key, tokens in call.places():
            sizes.setdefault(key, tokens)
    authors: dict[str, int] = {}
    for index, (call, own) in enumerate(zip(calls, links, strict=True)):
        known = [key for key, _ in call.places() if authors.setdefault(key, index) != index]
        if known:
            shared = min(sizes[known[-1]], call.tokens - REPLY_TOKENS - LABEL_TOKENS)
            own.base, own.shared = _part_from(authors[known[-1]], shared, calls, links)


def _part_from(
    row: int | None, tokens: int, calls: Sequence[Clues], links: list[Links]
) -> tuple[int | None, int]:
    """The row in whose own text a prompt's first `tokens` end, and where it can be cut."""
    while row is not None:
        whole, theirs = calls[row].tokens, links[row]
        if tokens >= whole:
            return row, whole
        if (tokens := min(tokens, whole - LABEL_TOKENS)) > theirs.shared + REPLY_TOKENS:
            if tokens not in theirs.cuts:
                theirs.cuts = tuple(sorted((*theirs.cuts, tokens)))
            return row, tokens
        row, tokens = theirs.base, min(tokens, theirs.shared)
    return None, 0
