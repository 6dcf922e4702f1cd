"""The one task that takes a runtime's spending to the store, and brings back budgets' credit.

A call only adds to some sums in memory. It waits for the store only when its tenant has a budget,
and this process holds too little of it.
"""

import logging
import secrets
import time
from datetime import UTC, date, datetime, timedelta
from functools import partial
from math import inf

import anyio

from seawall_machines.failures.errors import AgentError, Attempt, StoreError
from seawall_machines.money.balance import Balance
from seawall_machines.money.budget import BudgetState, Clearance
from seawall_machines.money.dollars import dollars
from seawall_machines.records import Usage

from ..stores import Store, open_store
from ..stores.places import make_room
from ..stores.spending import Report, Request, Spending, SpendingStore
from .actors.supervisor import Supervisor

logger = logging.getLogger("seawall")

_DAY = 86_400
_BUSY = 0.05  # between reports, unless a call waits for one
_IDLE = 0.5  # between reports that only show that this process still lives
_ROUND = 1.0  # between looks at idle budgets, which would show that the store has lost them
_AT_A_TIME = 50  # of those
_COVERING = 1.0  # the most that an answer waits for its cost to be stored
_RETRY = 0.5
_PATIENCE = 1.5  # a store that has not answered for this long is away
_SETTLING = 0.25  # at closing, for the attempts that were cut off
_LAST_REPORT = 5.0
_LOST = "the store had lost %s that the tenant %r spent in %s, which is being restored"


class Bookkeeper:
    def __init__(self, supervisor: Supervisor, store: str, is_chosen: bool) -> None:
        self._supervisor, self._tenants = supervisor, supervisor.tenants
        self._url, self._is_chosen = store, is_chosen
        self._store: SpendingStore | None = None
        self._member, self._number = secrets.token_hex(8), 0
        self._rows: dict[tuple[int, str | None, str], Spending] = {}
        self._unsent: tuple[Report, list[BudgetState]] | None = None
        self._failure: AgentError | None = None
        self._opened: anyio.Event | None = None
        self._news, self._urgent = anyio.Event(), anyio.Event()
        self._reporting = anyio.Lock()
        self._scope = anyio.CancelScope()
        self._closed_at = inf
        self._reported = anyio.Event()
        self._unseen: list[BudgetState] = []  # in this round of the idle ones
        self._look_at, self._sees_all = 0.0, False
        self._wanted: set[BudgetState] = set()  # for their balances
        self._asked_at = inf
        self.known_as = ""  # by the store itself

    async def open(self) -> None:
        """Start to keep the books, if it has not yet. Raises if the store cannot be used now."""
        if self._store:
            return
        if self._opened is None:
            store = open_store(self._url)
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

    def record(self, attempt: Attempt, usage: Usage) -> None:
        self.add(time.time(), attempt.tenant, attempt.model, usage, 1)

    def add(self, at: float, tenant: str | None, model: str, usage: Usage, attempts: int) -> None:
        key = int(at) // _DAY, tenant, model
        if (row := self._rows.get(key)) is None:
            name = (tenant or "").encode(errors="backslashreplace").decode()
            row = self._rows[key] = Spending(day_of(at), name, model)
            self._news.set()
        row.attempts += attempts
        row.input_tokens += usage.input_tokens
        row.cached_tokens += usage.cached_tokens
        row.output_tokens += usage.output_tokens
        if usage.cost is None:
            row.unpriced += attempts
        else:
            row.cost = (row.cost or 0.0) + usage.cost
            row.estimated += usage.cost * usage.estimated

    @property
    def is_open(self) -> bool:
        return self._store is not None

    @property
    def is_well(self) -> bool:
        """False while the store fails or hangs."""
        return not self._failure and self._supervisor.timers.now() < self._asked_at + _PATIENCE

    async def balance(self, tenant: str) -> Balance | None:
        """None if it has no budget. Raises `StoreError` rather than give an old figure."""
        if (budget := self._budget_of(tenant)) is None:
            return None
        with anyio.move_on_after(2 * _PATIENCE):
            while not budget.is_fresh(self._supervisor.timers.now()) and self.is_well:
                self._wanted.add(budget)
                self.hurry()
                await self._reported.wait()
        if not budget.is_fresh(self._supervisor.timers.now()):
            raise StoreError("the store of spending does not answer", retry_after=1.0)
        return budget.balance()

    def balances(self) -> dict[str, Balance]:
        """As they were last heard, with no IO."""
        heard = ((name, each.balance()) for name, each in self._tenants.budgets.items())
        return {name: balance for name, balance in heard if balance and self._budget_of(name)}

    def _budget_of(self, tenant: str) -> BudgetState | None:
        listed = self._supervisor.directory.config.tenants.get(tenant)
        return self._tenants.budgets[tenant] if listed and listed.budget else None

    async def flush(self) -> None:
        if self._store:
            await self._report(self._store)

    async def read(self, since: str) -> list[Spending]:
        if not self._store:
            return []
        await self._report(self._store)
        return await self._store.read(since)

    def hurry(self) -> None:
        self._news.set()
        self._urgent.set()

    async def cover(self, budget: BudgetState) -> None:
        with anyio.move_on_after(_COVERING):
            while budget.is_uncovered and self._store and not self._failure:
                self.hurry()
                await self._reported.wait()

    async def _run(self, store: Store) -> None:
        opened = self._opened
        assert opened
        try:
            with anyio.CancelScope() as self._scope:
                async with store.spending() as books:
                    await books.exchange(Report(self._member, 0, "", [], []))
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
            if self._rows or (self._unsent and self._unsent[0].rows):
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
        await self._try_to_report(store)
        if (
            self._rows
            or self._unsent
            or any(each.credit > each.reserved for each in budgets.values())
        ):
            await self._try_to_report(store)

    def _active(self) -> list[BudgetState]:
        return [each for each in self._tenants.budgets.values() if each.is_active]

    async def _try_to_report(self, store: SpendingStore) -> None:
        try:
            await self._report(store)
        except StoreError as error:
            if not self._failure:
                logger.warning("%s; spending is kept in memory until it is back", error)
            self._failure = error
            for budget in self._tenants.budgets.values():
                budget.trouble = "the store of its budget does not answer"
            self._news.set()
            await anyio.sleep(_RETRY if self._closed_at == inf else 0)
        else:
            self._failure = None
        finally:
            self._reported.set()
            self._reported = anyio.Event()

    async def _report(self, store: SpendingStore) -> None:
        async with self._reporting:
            # One that failed may have been stored, so it goes again just as it was.
            report, budgets = self._unsent = self._unsent or self._next_report()
            self._asked_at = self._supervisor.timers.now()
            try:
                standings = await store.exchange(report) if report.rows or budgets else []
            finally:
                self._asked_at = inf
            self._unsent, now = None, self._supervisor.timers.now()
            for budget, request, standing in zip(budgets, report.requests, standings, strict=True):
                budget.ends_at = _end_of(request.period)
                if lost := budget.hear(standing, budget.ends_at - time.time(), now):
                    logger.error(_LOST, dollars(lost), budget.tenant, request.period)
                    self.hurry()
                if actor := self._tenants.actors.get(budget.tenant):
                    actor.tick()
            if standings and standings[0].store != self.known_as:
                if self.known_as:
                    logger.error("the store of spending has come back empty")
                self.known_as, self._sees_all = standings[0].store, True
                self.hurry()

    def _idle(self, now: float) -> list[BudgetState]:
        """Each in its turn, so that this process knows every budget, and soon sees a loss."""
        due: list[BudgetState] = []
        if self._sees_all:
            due, self._sees_all = [*self._tenants.budgets.values()], False
        elif now >= self._look_at and self._closed_at == inf:
            self._unseen = self._unseen or [*self._tenants.budgets.values()]
            due, self._unseen = self._unseen[:_AT_A_TIME], self._unseen[_AT_A_TIME:]
            self._look_at = now + _IDLE
        due, self._wanted = [*dict.fromkeys([*due, *self._wanted])], set()
        return [each for each in due if not each.is_active]

    def _next_report(self) -> tuple[Report, list[BudgetState]]:
        now = self._supervisor.timers.now()
        rows, self._rows, budgets = [*self._rows.values()], {}, self._active() + self._idle(now)
        day = day_of(time.time())
        periods = {"day": (day, day), "month": (day[:7], f"{day[:7]}-01")}
        requests = []
        for each in budgets:
            period, first_day = periods[each.budget.per]
            ask = each.ask(period, now)
            requests.append(Request(each.tenant, each.budget.usd, period, first_day, ask))
        self._number += 1
        return Report(self._member, self._number, day, rows, requests), budgets


def day_of(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).date().isoformat()


def _end_of(period: str) -> float:
    if len(period) > len("2027-01"):
        end = date.fromisoformat(period) + timedelta(days=1)
    else:
        end = (date.fromisoformat(f"{period}-28") + timedelta(days=4)).replace(day=1)
    return datetime(end.year, end.month, end.day, tzinfo=UTC).timestamp()
