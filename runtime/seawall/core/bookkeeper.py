"""The one task that takes a runtime's spending to the store, and brings back budgets' credit.

A call only adds to some sums in memory. It waits for the store only when its tenant has a budget,
and this process holds too little of it.
"""

import logging
import secrets
import time
from collections.abc import Iterable
from datetime import date
from functools import partial
from math import ceil, inf

import anyio

from seawall_machines.failures.errors import AgentError, Attempt, StoreError
from seawall_machines.money.balance import Balance
from seawall_machines.money.budget import BudgetState, Clearance, Contact
from seawall_machines.money.dollars import dollars
from seawall_machines.money.labels import storable
from seawall_machines.money.periods import day_of, period_of
from seawall_machines.money.standing import Standing
from seawall_machines.money.tally import Tally
from seawall_machines.records import Usage

from ..stores import Store, open_store
from ..stores.chargeback import Query, Spending
from ..stores.places import make_room
from ..stores.spending import Report, Request, SpendingStore
from .actors.supervisor import Supervisor
from .actors.timers import Timer

logger = logging.getLogger("seawall")

_BUSY = 0.05  # between reports, unless a call waits for one
_IDLE = 0.5  # between reports that only show that this process still lives
_ROUND = 1.0  # between looks at idle budgets, which would show that the store has lost them
_AT_A_TIME = 50  # of those
_SHARES_AT_A_TIME = 500  # so that the backlog of an outage holds up no budget
_COVERING = 1.0  # the most that an answer waits for its cost to be stored
_RETRY = 0.25
# A store is away after this many beats with no answer. A stall of this process is only one beat.
_BEAT, _PATIENCE = 0.25, 6
_SETTLING = 0.25  # at closing, for the attempts that were cut off
_LAST_REPORT = 5.0
_LOST = "the store had lost %s that the tenant %r spent in %s, which is being restored"


class Bookkeeper:
    def __init__(self, supervisor: Supervisor, store: str, is_chosen: bool) -> None:
        self._supervisor, self._tenants = supervisor, supervisor.tenants
        self._timers = supervisor.timers
        self.url, self._is_chosen = store, is_chosen
        self._store: SpendingStore | None = None
        self._member, self._number = secrets.token_hex(8), 0
        self._tally = Tally()
        self._unsent: tuple[Report, list[BudgetState]] | None = None
        self._failure: AgentError | None = None
        self._contact = Contact.WELL
        self._watch: Timer | None = None  # runs from a report's first sending to its answer
        self._opened: anyio.Event | None = None
        self._news, self._urgent = anyio.Event(), anyio.Event()
        self._reporting = anyio.Lock()
        self._scope = anyio.CancelScope()
        self._closed_at = inf
        self._reported = anyio.Event()  # or failed to
        self._unseen: list[BudgetState] = []  # in this round of the idle ones
        self._look_at, self._sees_all = 0.0, False
        self._wanted: dict[BudgetState, None] = {}  # for their balances
        self.known_as = ""  # by the store itself

    async def open(self) -> None:
        """Start to keep the books, if it has not yet. Raises if the store cannot be used now."""
        if self._store:
            return
        if self._opened is None:
            store = open_store(self.url)
            if not (self._is_chosen or store.exists()):
                make_room(store.url)
            self._opened, self._failure = anyio.Event(), None
            self._supervisor.spawn(partial(self._run, store))
        await self._opened.wait()
        if not self._store:
            raise self._failure or StoreError("the store of spending could not be opened")

    def close(self) -> None:
        """The task outlasts the runtime's others, for long enough to make its last report."""
        self._closed_at = anyio.current_time()
        self._scope.deadline = self._closed_at + _LAST_REPORT
        self.hurry()

    @property
    def is_open(self) -> bool:
        return self._store is not None

    @property
    def is_well(self) -> bool:
        """False while the store fails or hangs."""
        return self._contact is Contact.WELL

    # Writing.

    def record(self, attempt: Attempt, usage: Usage) -> None:
        self.add(day := day_of(time.time()), attempt.tenant, attempt.model, usage, 1)
        self._tally.attribute(day, attempt, usage)

    def add(
        self,
        day: str,
        tenant: str | None,
        model: str,
        usage: Usage,
        attempts: int,
        parts: Iterable[Attempt] = (),
    ) -> None:
        """`parts` are those of the attempts of which it is known whom they were for."""
        if not self._tally.totals:
            self._news.set()
        self._tally.add(day, tenant, model, usage, attempts)
        for attempt in parts:
            self._tally.attribute(day, attempt, attempt.usage)

    def hurry(self) -> None:
        self._news.set()
        self._urgent.set()

    async def flush(self) -> None:
        """Store all that has been spent so far."""
        for _ in range(self._reports_due()):
            if self._store:
                await self._report(self._store)

    async def cover(self, budget: BudgetState) -> None:
        with anyio.move_on_after(_COVERING):
            while budget.is_uncovered and self._store and self.is_well:
                self.hurry()
                await self._reported.wait()

    # Reading.

    async def read(
        self,
        since: str | date | None = None,
        *,
        until: str | date | None = None,
        by: str | Iterable[str] | None = None,
        tenant: str | None = None,
    ) -> list[Spending]:
        query = Query.of(since, until, by, tenant)
        await self.flush()
        return await self._store.read(query) if self._store else []

    async def balance(self, tenant: str) -> Balance | None:
        """None if it has no budget. Raises `StoreError` rather than give an old figure."""
        while (budget := self._budget_of(tenant)) and not budget.is_fresh(self._timers.now()):
            if self._contact is Contact.AWAY or not self._store:
                raise StoreError("the store of spending does not answer", retry_after=1.0)
            self._wanted[budget] = None
            self.hurry()
            await self._reported.wait()
        return budget.balance() if budget else None

    def balances(self) -> dict[str, Balance]:
        """As they were last heard, with no IO."""
        heard = ((name, each.balance()) for name, each in self._tenants.budgets.items())
        return {name: balance for name, balance in heard if balance and self._budget_of(name)}

    def _budget_of(self, tenant: str) -> BudgetState | None:
        listed = self._supervisor.directory.config.tenants.get(tenant)
        return self._tenants.budgets[tenant] if listed and listed.budget else None

    # The task.

    async def _run(self, store: Store) -> None:
        opened = self._opened
        assert opened
        try:
            with anyio.CancelScope() as self._scope:
                async with store.spending() as books:
                    await books.exchange(Report(self._member, 0, ""))
                    self._store, self._scope.shield = books, True
                    self._supervisor.record, self._tenants.books = self.record, self
                    opened.set()
                    self._news.set()
                    await self._keep(books, store.is_shared)
        except AgentError as error:
            self._failure = error
        finally:
            self._store = self._opened = None
            opened.set()
            self._reported.set()
            if self._tally or (self._unsent and self._unsent[0].has_sums):
                logger.error("the latest spending was not stored: %s", self._failure or "no answer")

    async def _keep(self, store: SpendingStore, is_shared: bool) -> None:
        budgets = self._tenants.budgets
        while self._closed_at == inf:
            is_waiting = any(each.clearance is not Clearance.GO for each in budgets.values())
            idle = _ROUND if budgets and is_shared else inf
            with anyio.move_on_after(_BUSY if is_waiting else _IDLE if self._active() else idle):
                await self._news.wait()
            self._news, self._urgent = anyio.Event(), anyio.Event()
            await self._try_to_report(store)
            with anyio.move_on_after(_BUSY if self._closed_at == inf else 0):
                await self._urgent.wait()
        while self._supervisor.has_leases and anyio.current_time() < self._closed_at + _SETTLING:
            await anyio.sleep(0.005)
        for budget in budgets.values():
            budget.leave()
        for _ in range(1 + self._reports_due()):
            await self._try_to_report(store)
            has_credit = any(each.credit > each.reserved for each in budgets.values())
            if not (self._tally or self._unsent or has_credit):
                break

    def _reports_due(self) -> int:
        return bool(self._unsent) + max(1, ceil(len(self._tally.shares) / _SHARES_AT_A_TIME))

    async def _try_to_report(self, store: SpendingStore) -> None:
        try:
            await self._report(store)
        except StoreError:
            await anyio.sleep(_RETRY if self._closed_at == inf else 0)

    async def _report(self, store: SpendingStore) -> None:
        async with self._reporting:
            # One that failed may have been stored, so it goes again just as it was.
            report, budgets = self._unsent = self._unsent or self._next_report()
            standings = await self._exchange(store, report) if report.has_sums or budgets else []
            self._unsent = None
            self._hear(report, budgets, standings)
            if self._tally.shares and len(report.shares) == _SHARES_AT_A_TIME:
                self.hurry()
            self._wake_readers()

    async def _exchange(self, store: SpendingStore, report: Report) -> list[Standing]:
        self._watch = self._watch or self._timers.at(self._timers.now() + _BEAT, self._beat, 1)
        try:
            standings = await store.exchange(report)
        except BaseException as error:
            self._news.set()  # for the task to send it again, if another was sending it
            if isinstance(error, StoreError):
                self._failure = error
                self._set_contact(max(self._contact, Contact.FAILING))
            raise
        self._timers.cancel(self._watch)
        self._watch = self._failure = None
        return standings

    def _hear(self, report: Report, budgets: list[BudgetState], standings: list[Standing]) -> None:
        now = self._timers.now()
        for budget, request, standing in zip(budgets, report.requests, standings, strict=True):
            if lost := budget.hear(standing, request.period.ends_at - time.time(), now):
                logger.error(_LOST, dollars(lost), budget.tenant, request.period)
                self.hurry()
        if not self.is_well:
            self._set_contact(Contact.WELL)
            self.hurry()  # with what has been spent meanwhile
        self._tick(budgets)
        if standings and standings[0].store != self.known_as:
            if self.known_as:
                logger.error("the store of spending has come back empty")
            self.known_as, self._sees_all = standings[0].store, True
            self.hurry()

    # A store that does not answer.

    def _beat(self, number: int) -> None:
        self._watch = self._timers.at(self._timers.now() + _BEAT, self._beat, number + 1)
        if number >= _PATIENCE:  # again and again, as a reload may add a budget
            self._set_contact(Contact.AWAY)

    def _set_contact(self, contact: Contact) -> None:
        if self.is_well:
            why = self._failure or "the store of spending does not answer"
            logger.warning("%s; spending is kept in memory until it is back", why)
        self._contact, budgets = contact, [*self._tenants.budgets.values()]
        for budget in budgets:
            budget.set_contact(contact)
        self._tick(budgets)
        self._wake_readers()

    def _tick(self, budgets: list[BudgetState]) -> None:
        for budget in budgets:
            if actor := self._tenants.actors.get(budget.tenant):
                actor.tick()

    def _wake_readers(self) -> None:
        self._reported.set()
        self._reported = anyio.Event()

    # What a report holds.

    def _active(self) -> list[BudgetState]:
        return [each for each in self._tenants.budgets.values() if each.is_active]

    def _idle(self, now: float) -> list[BudgetState]:
        """Each in its turn, so that this process knows every budget, and soon sees a loss."""
        due: list[BudgetState] = []
        if self._sees_all:
            due, self._sees_all = [*self._tenants.budgets.values()], False
        elif now >= self._look_at and self._closed_at == inf:
            self._unseen = self._unseen or [*self._tenants.budgets.values()]
            due, self._unseen = self._unseen[:_AT_A_TIME], self._unseen[_AT_A_TIME:]
            self._look_at = now + _IDLE
        wanted, self._wanted = self._wanted | dict.fromkeys(due), {}
        return [each for each in wanted if not each.is_active]

    def _next_report(self) -> tuple[Report, list[BudgetState]]:
        now, at = self._timers.now(), time.time()
        budgets, requests = self._active() + self._idle(now), []
        for each in budgets:
            ask = each.ask(period := period_of(each.budget.per, at), now)
            requests.append(Request(storable(each.tenant), each.budget.usd, period, ask))
        totals, shares = self._tally.take(_SHARES_AT_A_TIME)
        self._number += 1
        return Report(self._member, self._number, day_of(at), totals, shares, requests), budgets
