"""Where to ask for a prompt to be cached: what it can read, and what it pays to write."""

from math import inf

from ..config import Price
from ..ticket import Outline
from .index import Place
from .odds import LONE, SHARED, Odds, kind_of

_QUESTION = 512  # Tokens. So little after a long text may be a question on it.


def worth_writing(
    uncached: list[Place], outline: Outline, odds: Odds, price: Price, lone: int
) -> list[Place]:
    """Three places at most, of those beyond what it can read, which are given longest first.

    Tasks' turns come in step with their answers, but lone questions may all come at once. So those
    that are under way, `lone`, count against the next.
    """
    places = [(prefix, entry) for prefix, entry in uncached if prefix.is_break]
    shared = [(prefix, entry) for prefix, entry in places if entry.prompts > 1][:1]
    is_likely = odds.pays(SHARED, price)
    shared = [
        (prefix, entry)
        for prefix, entry in shared
        if entry.prompts > 2 or (entry.kind == SHARED and is_likely)
    ]
    kind = kind_of(outline)
    if not (places and odds.pays(kind, price, lone if kind == LONE else 0)):
        return shared
    # On the way to its end, other places cost nothing: its document, and its instructions.
    near = places[0][0].tokens - _QUESTION if kind == LONE else inf
    document = [(prefix, entry) for prefix, entry in places[1:] if prefix.tokens > near][-1:]
    opening = [(prefix, entry) for prefix, entry in places if prefix.key == outline.opening]
    return places[:1] + (shared or document) + opening
