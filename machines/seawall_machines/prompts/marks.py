"""Where to ask for a prompt to be cached: what it can read, and what it pays to write."""

from ..ticket import Outline
from .index import Place
from .odds import LONE, SHARED, Odds, kind_of

_QUESTION = 512  # Tokens. So little after a long text may be a question on it.


def document_of(places: list[Place], outline: Outline) -> Place:
    """Of a prompt's new places, longest first: the one that the next like it would have too."""
    near = places[0][0].tokens - (_QUESTION if kind_of(outline) == LONE else 0)
    inner = [
        (prefix, entry) for prefix, entry in places if prefix.is_break and prefix.tokens > near
    ]
    return inner[-1] if inner else places[0]


def worth_writing(
    uncached: list[Place], outline: Outline, odds: Odds, least: float, lone: int
) -> list[Place]:
    """Three places at most, of those beyond what it can read, which are given longest first.

    Each has at least that chance of a read. Tasks' turns come in step with their answers, but lone
    questions may all come at once. So those that are under way, `lone`, count against the next.
    """
    places = [(prefix, entry) for prefix, entry in uncached if prefix.is_break and least <= 1]
    longest = [(prefix, entry) for prefix, entry in places if entry.prompts > 1][:1]
    shared = [
        (prefix, entry)
        for prefix, entry in longest
        if entry.prompts > 2 or (entry.bet == SHARED and odds.chance(SHARED) >= least)
    ]
    kind = kind_of(outline)
    if not (places and odds.chance(kind, lone if kind == LONE else 0) >= least):
        return shared
    # On the way to its end, other places cost nothing: its document, and its instructions.
    document = [document_of(places, outline)]
    opening = [(prefix, entry) for prefix, entry in places if prefix.key == outline.opening]
    return places[:1] + (shared or document) + opening
