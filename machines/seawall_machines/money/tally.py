"""A process's spending that no report has yet taken to the store.

Money is counted once, in the totals by day, tenant and model, on which budgets rest. Shares only
say whom parts of a total were for. So a share that is pooled, late or lost never changes a total.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from ..failures.errors import Attempt
from ..records import Usage
from .labels import MOST_SHARES, NO_TAGS, Labels, label_of, storable, tags_of

Total = tuple[str, str, str]  # its day, tenant and model


class Sums(Struct, array_like=True, gc=False):
    attempts: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    unpriced: int = 0
    cost: float = 0.0
    estimated: float = 0.0

    @classmethod
    def of(cls, figures: Sequence[float]) -> "Sums":
        """From a store, whose counts may not be integers."""
        attempts, input, cached, output, unpriced = map(int, figures[:5])
        return cls(attempts, input, cached, output, unpriced, float(figures[5]), float(figures[6]))

    def charge(self, usage: Usage, attempts: int) -> None:
        self.attempts += attempts
        self.input_tokens += usage.input_tokens
        self.cached_tokens += usage.cached_tokens
        self.output_tokens += usage.output_tokens
        if usage.cost is None:
            self.unpriced += attempts
        else:
            self.cost += usage.cost
            self.estimated += usage.cost * usage.estimated

    def add(self, other: "Sums", sign: int = 1) -> None:
        self.attempts += sign * other.attempts
        self.input_tokens += sign * other.input_tokens
        self.cached_tokens += sign * other.cached_tokens
        self.output_tokens += sign * other.output_tokens
        self.unpriced += sign * other.unpriced
        self.cost += sign * other.cost
        self.estimated += sign * other.estimated


SUMS = Sums.__struct_fields__


class Tally:
    def __init__(self) -> None:
        self.totals: dict[Total, Sums] = {}
        self.shares: dict[Labels, Sums] = {}
        self._room_used = Counter[tuple[str, str]]()  # by day and tenant

    def __bool__(self) -> bool:
        return bool(self.totals or self.shares)

    def add(self, day: str, tenant: str | None, model: str, usage: Usage, attempts: int) -> None:
        if (sums := self.totals.get((day, tenant or "", model))) is None:
            sums = self.totals.setdefault((day, storable(tenant or ""), storable(model)), Sums())
        sums.charge(usage, attempts)

    def attribute(self, day: str, attempt: Attempt, usage: Usage) -> None:
        """Say whom an attempt was for, whose cost has been added."""
        names = attempt.tenant or "", attempt.model, attempt.endpoint, attempt.key or ""
        user = attempt.user or ""
        tags = tags_of(attempt.tags, attempt.key is not None) if attempt.tags else NO_TAGS
        # A plain tuple is equal to its `Labels`, and is made far faster.
        if (sums := self.shares.get((day, *names, user, tags))) is None:  # type: ignore[call-overload]
            sums = self._share(Labels._make((day, *map(storable, names), label_of(user), tags)))
        sums.charge(usage, 1)

    def take(self, most_shares: int) -> tuple[dict[Total, Sums], dict[Labels, Sums]]:
        """Every total, as budgets count on that, and the oldest shares."""
        totals, self.totals = self.totals, {}
        if len(self.shares) <= most_shares:
            shares, self.shares = self.shares, {}
            self._room_used.clear()
        else:
            shares = {each: self.shares.pop(each) for each in [*islice(self.shares, most_shares)]}
            self._room_used -= Counter(each[:2] for each in shares if each != each.pooled())
        return totals, shares

    def _share(self, labels: Labels) -> Sums:
        if labels not in self.shares and labels != (pooled := labels.pooled()):
            if self._room_used[labels[:2]] < MOST_SHARES:
                self._room_used[labels[:2]] += 1
            else:
                labels = pooled
        return self.shares.setdefault(labels, Sums())
