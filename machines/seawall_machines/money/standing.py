"""What a process asks the store about a budget, what it is told, and what the store has lost."""

from msgspec import Struct

DUST = 1e-12  # dollars, for rounding


class Ask(Struct, frozen=True, gc=False):
    """What a process asks the store for. The first three are credit, with what it has reserved."""

    keep: float  # It has this already, and may be using it.
    need: float  # Less than this would let no waiting call go.
    want: float
    forfeit: float  # what to count as spent, should it never report again
    restored: float  # what the store should have at least, in place of records that it has lost


class Standing(Struct, frozen=True, gc=False):
    """The store's answer. Sums are for the budget's period."""

    store: str  # a name that the store took when it was empty
    corrections: int  # that an operator has ever made in it
    booked: float
    restored: float  # of that
    forfeited: float  # by processes that died
    held: float  # by the other processes
    members: int  # the other processes that hold or want some
    credit: float
    refunds: int = 0  # the times that it has ever given a deposit back

    @property
    def spent(self) -> float:
        return self.booked + self.forfeited


def credit_for(ask: Ask, left: float, held: float) -> float:
    """What a store grants. A part of what is needed would only keep another process waiting."""
    if left - held >= ask.need - DUST or not held:
        return max(ask.keep, min(ask.want, left - held))
    return ask.keep


def to_restore(before: Standing, reported: float, after: Standing) -> float:
    """What `after.restored` should be, given one period's last answer and the spending since.

    Every process that works this out names the same sum or a staler one, so the store keeps the
    largest and adds none of them up.
    """
    if after.store != before.store:
        return before.spent
    missing = before.booked + reported - after.booked  # as when it starts from an older copy
    is_lowered = after.corrections > before.corrections or after.refunds > before.refunds
    is_lost = not is_lowered and missing > 1e-9 * (1 + before.booked)
    return after.restored + missing if is_lost else 0.0
