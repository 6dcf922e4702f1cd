"""The days that a budget covers. Days are by UTC, and written as "2027-01-31", so they sort."""

from datetime import date, timedelta
from functools import lru_cache
from typing import Literal

from msgspec import Struct

Per = Literal["day", "week", "month"]

_DAY = 86_400
_EPOCH = date(1970, 1, 1)


class Period(Struct, frozen=True):
    per: Per
    days: tuple[str, ...]
    ends_at: float  # seconds since the epoch

    @property
    def first(self) -> str:
        return self.days[0]

    @property
    def last(self) -> str:
        return self.days[-1]

    def __str__(self) -> str:
        return f"the {self.per} from {self.first}"


def day_of(at: float) -> str:
    return _period("day", int(at) // _DAY).days[0]


def period_of(per: Per, at: float) -> Period:
    return _period(per, int(at) // _DAY)


@lru_cache(maxsize=64)
def _period(per: Per, day_number: int) -> Period:
    first = _EPOCH + timedelta(day_number)
    if per == "day":
        length = 1
    elif per == "week":
        first, length = first - timedelta(first.weekday()), 7
    else:
        first = first.replace(day=1)
        length = ((first + timedelta(31)).replace(day=1) - first).days
    days = tuple((first + timedelta(each)).isoformat() for each in range(length))
    return Period(per, days, float(((first - _EPOCH).days + length) * _DAY))
