"""What a tenant has left of its budget."""

from msgspec import Struct

from .periods import Per


class Balance(Struct, frozen=True):
    """A tenant's budget in its present period, over all the processes on one store."""

    usd: float  # the budget
    per: Per  # "day", "week" or "month"
    spent: float  # USD; calls that are under way are not in it
    left: float  # USD, and never below zero
    resets_at: float  # seconds since the epoch
