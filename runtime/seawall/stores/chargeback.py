"""Dividing stored spending by its labels, so that every division has the same total."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from seawall_machines.failures.errors import ValidationError
from seawall_machines.money.labels import NO_TAGS, OTHERS, Labels, label_of, storable
from seawall_machines.money.tally import Sums, Total

DEPOSITED = "(in batches)"  # the model of the most that the batches under way can cost
USUAL = ("day", "tenant", "model")
LABELS = (*USUAL, "endpoint", "key", "user", "tag")
TAG = "tag:"

_MOST_LABELS = 64
_DUST, _ROUNDING = 1e-9, 1e-11  # dollars, and the part of a long sum that floats may lose


class Spending(Struct):
    """One row of spending. A label is blank if the spending had none, or is not divided by it."""

    day: str  # by UTC
    tenant: str | None
    model: str
    attempts: int = 0  # that may have been billed
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    unpriced: int = 0  # of the attempts; the cost leaves them out
    cost: float | None = 0.0  # USD; None if no attempt had a price
    estimated: float = 0.0  # the part of the cost that no provider's figures gave
    endpoint: str | None = None
    key: str | None = None  # the name of the gateway's key
    user: str | None = None  # the end user
    tags: dict[str, str] = {}  # those that it is divided by


class Query(Struct, frozen=True):
    """Days are compared as text, in ASCII's order."""

    first: str = ""
    last: str = "~"
    by: tuple[str, ...] = USUAL
    tenant: str | None = None

    @classmethod
    def of(
        cls,
        since: str | date | None = None,
        until: str | date | None = None,
        by: str | Iterable[str] | None = None,
        tenant: str | None = None,
    ) -> Self:
        """From a user's words. Both ends count, and either may be a whole month or year."""
        first, last = _days("since", since), _days("until", until)
        if first > f"{last}~":
            raise ValidationError(f"the range ends ({last}) before it begins ({first})")
        names = USUAL if by is None else (by,) if isinstance(by, str) else tuple(by)
        if len(names) > _MOST_LABELS:
            raise ValidationError(f"spending can be divided by at most {_MOST_LABELS} labels")
        labels = tuple(dict.fromkeys(map(_label, names)))
        return cls(first, f"{last}~", labels, tenant and storable(tenant))

    @property
    def needs_shares(self) -> bool:
        return any(each not in USUAL for each in self.by)

    @property
    def tag_names(self) -> list[str]:
        return [each.removeprefix(TAG) for each in self.by if each.startswith(TAG)]

    def has_day(self, day: str) -> bool:
        return self.first <= day <= self.last


class Division:
    """A query's answer as it is gathered. What no share accounts for is left under blanks."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._is_kept = [name in query.by for name in LABELS]
        self._rows = defaultdict[tuple[str, ...], Sums](Sums)
        self._tags: dict[str, str] = {}  # what is kept of each
        self._usd = 0.0

    def add_total(self, total: Total, sums: Sums) -> None:
        self._rows[self._kept(Labels(*total))].add(sums)
        self._usd += abs(sums.cost)

    def add_share(self, labels: Labels, sums: Sums) -> None:
        kept = self._kept(labels)
        if kept != (blank := (*kept[:3], "", "", "", NO_TAGS)):
            self._rows[kept].add(sums)
            self._rows[blank].add(sums, -1)

    def rows(self) -> list[Spending]:
        dust = _DUST + _ROUNDING * self._usd
        found = []
        for (day, tenant, model, *rest, tags), sums in sorted(self._rows.items(), key=_place):
            is_free = abs(sums.cost) <= dust
            is_empty = is_free and not any(astuple(sums)[:5]) and abs(sums.estimated) <= dust
            # A row that was corrected to nothing stays, so that it can be corrected again.
            if is_empty and (self._query.needs_shares or model in ("", DEPOSITED)):
                continue
            row = Spending(day, tenant or None, model, *astuple(sums))
            row.endpoint, row.key, row.user = (each or None for each in rest)
            row.tags = msgspec.json.decode(tags)
            if is_free and 0 < row.attempts == row.unpriced:
                row.cost = None
            found.append(row)
        return found

    def _kept(self, labels: Labels) -> tuple[str, ...]:
        pairs = zip(labels[:-1], self._is_kept, strict=False)
        return *[label if is_kept else "" for label, is_kept in pairs], self._tags_of(labels.tags)

    def _tags_of(self, text: str) -> str:
        if "tag" in self._query.by:
            return text
        if not (names := self._query.tag_names):
            return NO_TAGS
        if text not in self._tags:
            tags = msgspec.json.decode(text)
            kept = {name: it for name in names if (it := tags.get(name) or tags.get(OTHERS))}
            self._tags[text] = msgspec.json.encode(kept).decode()
        return self._tags[text]


def _place(row: tuple[tuple[str, ...], Sums]) -> tuple[str, ...]:
    return *row[0][:-1], row[0][-1].removesuffix("}")  # so that no tags come first


def _days(name: str, given: str | date | None) -> str:
    text = given.isoformat()[:10] if isinstance(given, date) else given or ""
    if not text:
        return ""
    if isinstance(text, str) and re.fullmatch(r"\d{4}(-\d\d){0,2}", text, re.ASCII):
        with suppress(ValueError):
            date.fromisoformat(f"{text}-01-01"[:10])
            return text
    raise ValidationError(
        f"`{name}` must be a day such as 2027-01-31, or a month such as 2027-01, not {given!r:.60}"
    )


def _label(name: str) -> str:
    if name in LABELS:
        return name
    if isinstance(name, str) and name.startswith(TAG) and name != TAG:
        return TAG + label_of(name.removeprefix(TAG))
    raise ValidationError(
        f"spending can be divided by {', '.join(LABELS)} and {TAG}NAME, not by {name!r:.60}"
    )
