"""What one endpoint's cache holds, as far as the prompts sent to it and their usage show.

A call is expected there from the moment that it is routed, so that others with its prefix follow
it. What it writes can be read once its answer begins.
"""

from math import exp, inf

from msgspec import Struct

from ..config import EndpointConfig, Price
from ..records import Usage
from ..ticket import Caching, Demand, Marks, Payload, Ticket
from ..tuning import Tuning
from .index import LIFETIME, RECENT, SHORTEST, Copy, Entry, Place, PrefixIndex, is_held
from .marks import document_of, worth_writing
from .odds import LONE, break_even, kind_of

_HIT = 0.5  # Reading less than this share of what was expected is a miss.
_WEIGHT = 0.2  # Of each hit or miss in their share,
_FORGIVEN = 0.01  # which each call also moves so far back, or marks once stopped would stay so.
_USUAL_PRICE = Price(input=1.0, output=5.0, cached_input=0.1, cache_write=1.25)  # in proportion


class Saving(Struct, frozen=True, gc=False):
    """What a call would take at an endpoint, as a share of what it would with nothing cached."""

    work: float = 1.0
    bill: float = 1.0
    share: float = 0.0  # of recent prompts, that had the same prefix
    written: float = 0.0  # the tokens lately sent to a server of one's own that has none of it


NO_SAVING = Saving()


class Cache:
    def __init__(self, name: str, index: PrefixIndex, tuning: Tuning) -> None:
        self.is_read: bool | None = None  # Whether the last read that was expected happened.
        self.has_been_written = False  # Only a provider that caches when asked says so.
        self._name, self._index, self._tuning = name, index, tuning
        self._written, self._written_at = 0.0, -inf
        self._hits = 1.0  # Of the expected reads. A translation or a setting may spoil a prefix.
        self._lone: set[Ticket] = set()  # Lone questions under way whose ends are marked.

    def reconfigure(self, config: EndpointConfig) -> None:
        is_anthropic = config.dialect == "anthropic"
        self._may_mark = is_anthropic if config.cache_marks is None else config.cache_marks
        self._must_ask = is_anthropic or self._may_mark
        self._is_asked = "cache_control" in config.params  # for every prompt, by its operator
        self._may_mark &= self._tuning.cache_marks and "cache_control" not in config.drop_params
        self._index.is_exact |= self._may_mark
        price = config.price if isinstance(config.price, Price) and config.price.input else None
        self._price = price if price and price.cached_input is not None else _USUAL_PRICE
        self._is_own = not config.hosted

    @property
    def is_trusted(self) -> bool:
        """Whether a limit may count on a read."""
        return self.has_been_written if self.is_read is None else self.is_read

    # What a call can expect.

    def warm(self, demand: Demand, payload: Payload, now: float) -> tuple[int, float]:
        """The longest prefix that it can read now: its guessed tokens, and its real ones."""
        for prefix, entry in self._index.known(demand, payload, now):
            copy = entry.copies.get(self._name)
            if copy and copy.tokens and now - copy.used_at < LIFETIME:
                return prefix.tokens, copy.tokens
        return 0, 0

    def writer(self, demand: Demand, payload: Payload, now: float) -> tuple[Ticket | None, int]:
        """The attempt under way that is writing more of its prompt, and the prefix's tokens."""
        if self.is_read is not False:
            for prefix, entry in self._index.known(demand, payload, now):
                copy = entry.copies.get(self._name)
                is_sent = copy and (copy.writer is None or copy.writer.sent_at <= now)
                if copy and is_sent and is_held(copy, payload, now):
                    return copy.writer, prefix.tokens
        return None, 0

    def saving(self, demand: Demand, payload: Payload, output: float, now: float) -> Saving:
        held = (
            (prefix, entry)
            for prefix, entry in self._index.known(demand, payload, now)
            if (copy := entry.copies.get(self._name)) and is_held(copy, payload, now)
        )
        if not (self._tuning.affinity and (longest := next(held, None))):
            return Saving(written=self._written_by(now) * self._is_own)
        prefix, entry = longest
        size, price, output = demand.prompt_tokens, self._price, round(output)
        # A second copy costs money at a provider, so there it takes more to show that it is needed.
        share = (
            self._index.share(entry, RECENT // 5 if self._is_own else RECENT)
            * self._tuning.spreading
        )
        warm = min(size, prefix.tokens)
        work = Usage(size, output, warm).work / Usage(size, output).work
        if self._is_own and price is _USUAL_PRICE:
            return Saving(work, work, share)  # What it costs is the time that others then lack.
        saved = warm * (price.input - (price.cached_input or 0.0))
        bill = 1 - saved / ((size + 1) * price.input + output * (price.output or 0.0))
        return Saving(work, bill, share)

    def _written_by(self, now: float) -> float:
        return self._written * exp((self._written_at - now) / LIFETIME)

    # The life of an attempt.

    def expect(self, ticket: Ticket, now: float) -> None:
        if ticket.demand.prompt_tokens >= SHORTEST:
            for _, entry in self._index.add(ticket.payload, now):
                self._write(entry, ticket, now)

    def begin(self, ticket: Ticket, now: float) -> None:
        demand, payload = ticket.demand, ticket.payload
        if not (found := self._index.add(payload, now)):
            return
        read, ticket.expected_read = self.warm(demand, payload, now)
        self._written, self._written_at = self._written_by(now) + demand.prompt_tokens - read, now
        if self._must_ask and not self._is_asked and payload.caching is not Caching.CALLER:
            self.forget(ticket)
            if self._may_mark and payload.caching is Caching.SEAWALL:
                self._mark(ticket, found, now)
        else:
            for _, entry in found:
                self._write(entry, ticket, now)

    def _write(self, entry: Entry, ticket: Ticket, now: float) -> None:
        """Of those that will write it, the first to be sent does."""
        copy = entry.copies.get(self._name)
        if copy is None:
            entry.copies[self._name] = Copy(now, ticket)
        elif copy.writer and copy.writer.sent_at <= ticket.sent_at:
            return
        elif not copy.tokens or now - copy.used_at >= LIFETIME:
            copy.writer, copy.tokens = ticket, 0
        elif ticket.sent_at <= now:
            copy.used_at = now

    def _mark(self, ticket: Ticket, found: list[Place], now: float) -> None:
        outline, read, uncached = ticket.payload.outline, list[Place](), list[Place]()
        breaks = frozenset[int]()
        for prefix, entry in found:
            copy = entry.copies.get(self._name)
            if copy and copy.breaks is not None and is_held(copy, ticket.payload, now):
                read, breaks = [(prefix, entry)], copy.breaks
                break
            uncached.append((prefix, entry))
        self._hits += (1 - self._hits) * _FORGIVEN
        least = break_even(self._price) / self._hits
        written = worth_writing(uncached, outline, self._index.odds, least, len(self._lone))
        if written and written[0] == found[0] and kind_of(outline) == LONE:
            self._lone.add(ticket)
        breaks |= {prefix.offset for prefix, _ in written if prefix.is_inside}
        if ends := frozenset(prefix.offset for prefix, _ in read + written):
            ticket.marks = Marks(ends, breaks)
        for prefix, entry in read + written:
            self._write(entry, ticket, now)
            if (copy := entry.copies[self._name]).writer is ticket:
                copy.breaks = frozenset(each for each in breaks if each <= prefix.offset)

    def began(self, ticket: Ticket, scale: float, now: float) -> None:
        """Its answer has begun, so what it wrote can be read."""
        self._lone.discard(ticket)
        known = self._index.known(ticket.demand, ticket.payload, now)
        for prefix, entry in known:
            copy = entry.copies.get(self._name)
            if copy and copy.writer and (copy.writer is ticket or not self._must_ask):
                copy.used_at, copy.writer, copy.tokens = now, None, prefix.tokens * scale
        if new := [(prefix, entry) for prefix, entry in known if entry.prompts == 1]:
            outline, (_, whole) = ticket.payload.outline, new[0]
            if not whole.is_whole:
                whole.is_whole = True
                self._index.offer(document_of(new, outline)[1], kind_of(outline))

    def learn(self, ticket: Ticket, usage: Usage, now: float) -> None:
        read, written = usage.cached_tokens, usage.cache_write_tokens
        self.has_been_written |= written > 0
        if ticket.expected_read:
            self.is_read = read >= _HIT * ticket.expected_read
            self._hits += (self.is_read - self._hits) * _WEIGHT
        elif read:
            self.is_read = True
        known = self._index.known(ticket.demand, ticket.payload, now)
        if not known:
            return
        scale = usage.input_tokens / ticket.payload.outline.prefixes[-1].tokens
        # The counts show the two places at which a provider that must be asked had been.
        shown = {
            min(known, key=lambda each: abs(each[0].tokens * scale - size))[0]: size
            for size in (read, read + written)
            if size and self._must_ask
        }
        for prefix, entry in known:
            if (copy := entry.copies.get(self._name)) is None or copy.writer:
                continue
            is_asked = ticket.marks is not None and prefix.offset in ticket.marks.ends
            if prefix in shown or not self._must_ask or (is_asked and shown):
                copy.tokens = shown.get(prefix, prefix.tokens * scale)
            elif entry.prompts == 1 or prefix.tokens * scale > read + written:
                del entry.copies[self._name]

    def forget(self, ticket: Ticket, may_have_written: bool = False) -> None:
        """It has left, or failed. If it was only cut off, its prefixes still belong here."""
        self._lone.discard(ticket)
        if ticket.payload.is_indexed:
            for prefix in ticket.payload.outline.prefixes:
                entry = self._index.entries.get(prefix.key)
                if entry and (copy := entry.copies.get(self._name)) and copy.writer is ticket:
                    copy.writer = None
                    if not may_have_written:
                        del entry.copies[self._name]
