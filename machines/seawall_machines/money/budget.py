"""A tenant's budget, as one process sees it.

An attempt reserves its ceiling, and settles for what it cost. A process reserves only out of its
credit: a part of the budget that the store has first written down as held. So processes cannot
spend the same dollar.

A ceiling is far above a usual cost, so a process that is killed does not lose its credit. It loses
its forfeit, which the store has also written down first: the estimate of all that it has under way,
and of the calls that it may begin before its next report.

While the store does not answer, attempts may reserve out of an overdraft instead.
"""

from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from math import inf

from msgspec import Struct
from msgspec.structs import astuple

from ..config import Budget
from ..failures.errors import BudgetError
from ..ticket import Ticket
from .balance import Balance
from .meter import Meter, Quote
from .overdraft import Overdraft
from .periods import Period
from .standing import DUST, Ask, Standing, to_restore

_NO_QUOTE = Quote(0.0, 0.0, 0.0, 0.0)


class BudgetTuning(Struct, frozen=True):
    overbooked: int = 16  # The most attempts at once that have reserved less than their ceiling.
    memory: float = 0.999  # What the largest cost above a ceiling fades by, at each attempt.
    spare: float = 0.01  # The most of the budget that is held, or forfeit, for calls to come.
    fresh: float = 1.0  # An older reading refuses no call, as the period may have ended.
    rejoining: float = 2.0  # for other processes to tell a store that is back what they hold


class Reservation(Struct, gc=False):
    quote: Quote
    forfeit: float  # its part of the process's


class Clearance(Enum):
    """What a budget lets a waiting call do."""

    GO = auto()
    WAIT = auto()  # for an attempt to settle, here or elsewhere
    ASK = auto()  # the store
    SPENT = auto()
    CUT_OFF = auto()  # only the store could let it go, and that is away


class Contact(IntEnum):
    """With the store, from best to worst."""

    WELL = auto()
    FAILING = auto()  # it may be back before a caller would notice
    AWAY = auto()


GO, ASK = Clearance.GO, Clearance.ASK  # Every call asks, and Python 3.11 is slow to find them.


class BudgetState:
    def __init__(self, tenant: str, budget: Budget, tuning: BudgetTuning = BudgetTuning()) -> None:
        self.tenant = tenant
        self.budget = budget
        self.spent = self.reserved = self.credit = 0.0
        self.open: dict[Ticket, Reservation] = {}
        self.clearance = GO  # on the first call that waits
        self.contact = Contact.WELL
        self._tuning = tuning
        self._standing: Standing | None = None
        self._period: Period | None = None
        self._asked_period: Period | None = None
        self._has_missed = False  # an answer, since it last heard one
        self._overdraft = Overdraft()
        self._overdraws = False  # the call that it has just let go
        self._heard_at, self._resets_at, self._resumes_at = -inf, inf, -inf
        self._first, self._waiting = _NO_QUOTE, 0.0  # the first waiting call, and how many may go
        self._taken = self._taken_likely = self._settled = 0.0  # since it last asked
        self._reported = 0.0  # what it had settled by then
        self._cover = 0.0  # the forfeit that no attempt has taken
        self._more_cover = 0.0  # what it has asked to add to that
        self._restoring = 0.0
        self._excess = 0.0  # the most that an attempt has cost above its ceiling

    @property
    def is_active(self) -> bool:
        """Whether the store has, or should have, something written down for it."""
        is_owed = self.open or self.credit or self._settled or self._restoring
        return bool(is_owed) or self.clearance is not GO

    @property
    def has_waiting(self) -> bool:
        return self._waiting > 0

    @property
    def is_uncovered(self) -> bool:
        """Whether a kill would now lose spending that has been settled."""
        return self._cover < -DUST

    def is_fresh(self, now: float) -> bool:
        return now - self._heard_at <= self._tuning.fresh

    def balance(self) -> Balance | None:
        """As the store last told it, with what this process has spent since."""
        if not (period := self._period) or period.per != self.budget.per:
            return None
        usd, left = self.budget.usd, self.budget.usd - self.spent
        return Balance(usd, period.per, self.spent, left if left > DUST else 0.0, period.ends_at)

    def change(self, budget: Budget) -> None:
        if budget != self.budget:
            self.budget = budget
            self._distrust_reading()

    def _distrust_reading(self) -> None:
        self._heard_at, self.credit = -inf, min(self.credit, self.reserved)

    def set_contact(self, contact: Contact) -> None:
        self.contact = contact
        self._has_missed |= contact is not Contact.WELL

    def quote(self, ticket: Ticket, meters: Sequence[Meter]) -> Quote:
        """At the dearest of the meters. The first is that of the model which the call names."""
        extent = ticket.payload.extent
        assert extent
        first = dearest = meters[0].quote(extent, ticket.demand)
        for meter in meters[1:]:
            dearest = Quote(
                *map(max, astuple(dearest), astuple(meter.quote(extent, ticket.demand)))
            )
        ceiling, reserve, _, likely, per_second = astuple(dearest)
        # With no limit on output, a whole ceiling would make the calls of a small budget go singly.
        # Holding a share of what is left bounds how many can overrun at once, in all processes.
        share = (self.budget.usd - self.spent) / self._tuning.overbooked
        reserve, excess = max(reserve, min(ceiling, share)), self._excess
        return Quote(ceiling + excess, reserve + excess, first.least, likely + excess, per_second)

    def judge(self, quote: Quote | None, waiting: float, now: float) -> Clearance:
        """Say what becomes of the first of the waiting calls. There is none if `quote` is None."""
        self._first, self._waiting, self._overdraws = quote or _NO_QUOTE, waiting, False
        self.clearance = self._judge(quote, now) if quote else GO
        return self.clearance

    def _judge(self, quote: Quote, now: float) -> Clearance:
        if now < self._resumes_at:
            return Clearance.WAIT
        left, needed = self.budget.usd - self.spent, self.reserved + quote.reserve - DUST
        is_covered = quote.likely <= self._cover + DUST
        if needed <= min(self.credit, left) and left > DUST and is_covered:
            return GO
        if self.contact is not Contact.WELL:
            return self._judge_without_store(quote, now)
        if self._standing is None or not self.is_fresh(now):
            return ASK
        if left <= DUST or quote.least > left + DUST:
            return Clearance.SPENT
        if needed <= left - self._standing.held:
            return ASK
        if self.open or self._standing.held:
            return Clearance.WAIT
        # Its ceiling will never fit, so it goes alone, with all that is left.
        return GO if self.credit >= left - DUST and is_covered else ASK

    def _judge_without_store(self, quote: Quote, now: float) -> Clearance:
        """An overdraft is a small budget of this process's own, within what it knows to be left."""
        overdraft, left, held = self._overdraft, self.budget.usd - self.spent, 0.0
        if not self._standing or now >= self._resets_at:
            left = self.budget.usd - overdraft.spent  # it knows nothing of this period
        elif left <= DUST or quote.least > left + DUST:
            return Clearance.SPENT
        else:
            held = self._standing.held
        allowed = self.budget.overdraft - overdraft.spent
        room = min(allowed - overdraft.reserved, left - held - self.reserved)
        # As with a budget, one whose ceiling will never fit goes alone.
        if room > DUST and (quote.ceiling if overdraft.open else quote.least) <= room + DUST:
            self._overdraws = True
            return GO
        if overdraft.open and allowed > DUST and quote.least <= allowed + DUST:
            return Clearance.WAIT
        return Clearance.CUT_OFF if self.contact is Contact.AWAY else ASK

    def take(self, attempt: Ticket, quote: Quote) -> None:
        if self._overdraws:
            self._overdraft.take(attempt, quote.ceiling)
            self._overdraws = False
        self.open[attempt] = Reservation(quote, quote.likely)
        self.reserved += quote.reserve
        self._taken += quote.reserve
        self._taken_likely += quote.likely
        self._cover -= quote.likely

    def settle(self, attempt: Ticket, cost: float) -> None:
        reservation = self.open.pop(attempt)
        quote = reservation.quote
        if attempt in self._overdraft.open:
            self._overdraft.settle(attempt, cost)
        self.reserved = self.reserved - quote.reserve if self.open else 0.0
        self.spent += cost
        self.credit -= cost
        self._settled += cost
        self._cover += reservation.forfeit - cost
        if cost > quote.ceiling + DUST:
            self._excess += cost - quote.ceiling
        elif cost:
            self._excess *= self._tuning.memory

    def adjust(self, usd: float, day: str) -> None:
        """Spending that no attempt had reserved, or a refund, which was booked on that day."""
        if not self._period or day in self._period.days:
            self.spent += usd
            self._settled += usd
            self.credit -= max(0.0, usd)

    def room_for_deposit(self, spent: float, deposited: float) -> float:
        """A deposit is far above the cost and lasts for hours, so calls keep half of the room."""
        held = self.reserved + (self._standing.held if self._standing else 0.0)
        return (self.budget.usd - max(spent, self.spent) - held - deposited) / 2

    def ask(self, period: Period, now: float) -> Ask:
        """It goes to the store with all the spending so far. `hear` must come before the next."""
        usd, first, most_spare = self.budget.usd, self._first, self._tuning.spare * self.budget.usd
        need = self.reserved + first.reserve
        share = (usd - self.spent) / (self._standing.members + 1 if self._standing else 1)
        wish = self.reserved + first.reserve * self._waiting + min(2 * self._taken, most_spare)
        want = max(need, min(wish, share))
        keep = max(self.reserved, min(self.credit, want)) if self.credit >= need else self.reserved

        starting = (
            min(self._waiting, (want - self.reserved) / first.reserve) if first.reserve else 0
        )
        starting = max(1, starting) if self.clearance is ASK else 1
        cover = first.likely * starting + min(2 * self._taken_likely, most_spare)
        self._cover = min(self._cover, cover)  # until it hears, the store may have either forfeit
        self._more_cover = cover - self._cover
        for attempt, each in self.open.items():
            quote, seconds = each.quote, max(0.0, now - attempt.sent_at)
            each.forfeit = min(quote.ceiling, quote.likely + quote.per_second * seconds)
        forfeit = cover + sum(each.forfeit for each in self.open.values())

        self.credit, self._reported, self._asked_period = keep, self._settled, period
        self._taken = self._taken_likely = self._settled = 0.0
        self._overdraft.was_reported()
        return Ask(keep, need, want, forfeit, self._restoring if period == self._period else 0.0)

    def leave(self) -> None:
        """The process is closing, or the budget is gone. It wants only what is reserved."""
        self._taken = self._taken_likely = 0.0
        self.judge(None, 0, 0.0)

    def hear(self, standing: Standing, resets_in: float, now: float) -> float:
        """Gives the spending that the store is found to have lost, if any."""
        before, lost = self._standing, 0.0
        if before and self._asked_period == self._period:
            lost = to_restore(before, self._reported, standing)
            self._restoring = max(self._restoring, lost)
        if self._asked_period != self._period or self._restoring <= standing.restored + DUST:
            self._restoring = 0.0
        if before and standing.corrections > before.corrections:
            self._excess = 0.0  # it may have come of the figure that was wrong
        is_back = self._has_missed or (before and before.store != standing.store) or lost
        if before and is_back and standing.members < before.members:
            self._resumes_at = now + self._tuning.rejoining
        self.spent = standing.spent + max(0.0, self._restoring - standing.restored) + self._settled
        self.credit = standing.credit - self._settled
        self._cover, self._more_cover = self._cover + self._more_cover, 0.0
        self._standing, self._period = standing, self._asked_period
        self._heard_at, self._resets_at, self._has_missed = now, now + resets_in, False
        self._overdraft.was_booked()
        if resets_in <= 0 or (self._period and self._period.per != self.budget.per):
            self._distrust_reading()  # the period changed while it was being asked about
        return lost

    @property
    def hindrance(self) -> str:
        """Why a call that it holds is not sent."""
        if self.contact is Contact.WELL:
            return "must wait: other calls have reserved its budget"
        why = "has a budget, and the store that keeps it does not answer"
        if overdraft := self.budget.overdraft:
            why += f", and its overdraft of ${overdraft:g} has no room for this call"
        return why

    def refusal(self, quote: Quote, now: float) -> BudgetError:
        usd, per = self.budget.usd, self.budget.per
        message = f"the tenant {self.tenant!r} has spent ${self.spent:g} of its ${usd:g} a {per}"
        if usd - self.spent > DUST:
            message += f", and this call may cost ${quote.least:g}"
        return BudgetError(message, retry_after=max(0.0, self._resets_at - now))
