"""The prefixes of recent prompts, and which endpoints have each in their caches.

It holds keys and sizes, and no text. All of a runtime's endpoints share one, so its bound does not
grow with their number.
"""

from collections import OrderedDict
from math import exp

from msgspec import Struct

from ..ticket import Demand, Payload, Prefix, Ticket
from .odds import SHARED, Odds

SHORTEST = 512  # Tokens. A shorter prompt gains too little from a cache to be looked up.
LIFETIME = 300.0  # The shortest that providers promise, from the last use.
_MOST_ENTRIES = 50_000
RECENT = 100  # A prefix's readers are counted among about this many of the latest prompts.


class Copy(Struct):
    """A prefix in one endpoint's cache, or on its way there."""

    used_at: float
    writer: Ticket | None  # The attempt that will put it there, until its answer begins.
    tokens: float = 0  # As that endpoint counts them.
    breaks: frozenset[int] | None = None  # If Seawall marked it: where its text was divided.


class Entry(Struct):
    used_at: float
    copies: dict[str, Copy]  # By endpoint.
    prompts: int = 0  # That have begun with it.
    readers: float = 0.0  # The recent ones of those,
    counted_at: int = 0  # as of that prompt.
    bet: int | None = None  # The kind of bet that writing it is, until a prompt comes for it.
    is_whole: bool = False  # It was all of a prompt that was answered.


Place = tuple[Prefix, Entry]


class PrefixIndex:
    def __init__(self, most: int = _MOST_ENTRIES) -> None:
        self.entries: OrderedDict[int, Entry] = OrderedDict()  # The least recently used is first.
        self.odds = Odds()
        self.is_exact = False  # Money is staked on its keys, so they must cover every character.
        self._most = most
        self._prompts = 0

    def known(self, demand: Demand, payload: Payload, now: float) -> list[Place]:
        """Its prefixes that have been seen lately, longest first."""
        if demand.prompt_tokens < SHORTEST:
            return []
        entries, since = self.entries, now - LIFETIME
        return [
            (prefix, entry)
            for prefix in reversed(payload.outline.prefixes)
            if (entry := entries.get(prefix.key)) and entry.used_at > since
        ]

    def add(self, payload: Payload, now: float) -> list[Place]:
        """All its prefixes, longest first. A call counts once, however many attempts it makes."""
        entries, since = self.entries, now - LIFETIME
        is_new, payload.is_indexed = not payload.is_indexed, True
        self._prompts += is_new
        found = []
        for prefix in reversed(payload.outline.prefixes):
            if prefix.tokens < SHORTEST:
                break
            entry = entries.pop(prefix.key, None)
            if entry is None or entry.used_at <= since:
                entry = Entry(now, {})
            if is_new or not entry.prompts:
                entry.prompts += 1
                entry.readers, entry.counted_at = self._readers(entry) + 1, self._prompts
            entries[prefix.key], entry.used_at = entry, now
            found.append((prefix, entry))
        if is_new:
            self._settle_bets([entry for _, entry in found if entry.prompts > 1])
        while len(entries) > self._most or (
            entries and next(iter(entries.values())).used_at <= since
        ):
            entries.popitem(last=False)
        return found

    def _settle_bets(self, shared: list[Entry]) -> None:
        """A new prompt has those prefixes of earlier ones, longest first."""
        won = next((entry for entry in shared if entry.bet is not None), None)
        if won and won.bet is not None:
            self.odds.read(won.bet)
            won.bet = None
        if shared and shared[0].prompts == 2 and not shared[0].is_whole:
            self.offer(shared[0], SHARED)

    def offer(self, entry: Entry, kind: int) -> None:
        entry.bet = kind
        self.odds.offered(kind)

    def share(self, entry: Entry, fewest: int) -> float:
        """Of the recent prompts, those that began with it, besides the first.

        At the start, it is as if there had been `fewest` others before.
        """
        return max(0.0, self._readers(entry) - 1) / min(RECENT, self._prompts + fewest)

    def _readers(self, entry: Entry) -> float:
        return entry.readers * exp((entry.counted_at - self._prompts) / RECENT)

    def homes(self, demand: Demand, payload: Payload, now: float) -> list[str]:
        """The endpoints that have the most of that prompt."""
        for _, entry in self.known(demand, payload, now):
            if homes := [
                name for name, copy in entry.copies.items() if is_held(copy, payload, now)
            ]:
                return homes
        return []

    def is_next_turn(self, demand: Demand, payload: Payload, now: float) -> bool:
        """Whether it goes on from a whole earlier prompt, rather than only beginning alike."""
        for prefix, entry in self.known(demand, payload, now)[:1]:
            outline = payload.outline
            return entry.is_whole and outline.turns > 0 and prefix != outline.prefixes[-1]
        return False


def is_held(copy: Copy, payload: Payload, now: float) -> bool:
    """Whether it is there or soon will be, by some other call's doing."""
    return copy.writer.payload is not payload if copy.writer else now - copy.used_at < LIFETIME
