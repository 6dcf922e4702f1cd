"""Who goes next: one queue, and the limiters that a call must pass to leave it.

An endpoint, a limit group's endpoints together, and a tenant each wait behind one gate. A call is
granted once every limiter allows it, and only then is any of them charged.

The call whose turn it is blocks only those that would be held for the same reason. If that is a
limit of its own endpoint, a group's other endpoints go on. If it holds only some tenant, only
requests that have failed, or only calls that it picks out one by one, the rest go on. And if it
waits only for its tokens, much smaller calls may pass it, until they have used as many as it needs.
"""

from collections.abc import Iterable, Iterator
from math import inf
from typing import Protocol, cast

from msgspec.structs import replace

from ..audience import Audience
from ..limits.declared import Declared
from ..limits.limiter import EPSILON, Limiter, Line
from ..limits.share import Share
from ..outcome import Outcome
from ..prompts.counting import counts
from ..prompts.tasks import Tasks
from ..ticket import Claim, Cost, Demand, Ticket
from ..tuning import Tuning
from .queue import Lane, LaneKey, Queue

_RESERVE = 0.08  # Lower priorities leave this share of a limit, so that higher ones need not wait.
_MOST_FAILURES = 3  # Requests that have failed more often than this share its lane.
_ENOUGH = 3  # Where more calls come than it takes, so many waiting seldom leave an endpoint idle.
_RECENT = 60.0  # A priority that has been silent for longer needs no reserve.


class Member(Protocol):
    """An endpoint or a tenant, as its gate sees it."""

    declared: Declared
    limiters: list[Limiter]  # those that hold no other member's calls

    def claim(self, ticket: Ticket, now: float) -> Claim: ...

    def lateness(self, ticket: Ticket, now: float) -> float: ...

    def turns_away(self, ticket: Ticket, now: float) -> bool:
        """Asked of a call whose turn it is. If so, the member sees to what becomes of it."""

    def begin(self, ticket: Ticket, now: float) -> None:
        """The call has been granted."""


class Gate:
    def __init__(self, tuning: Tuning) -> None:
        self.queue = Queue()
        self.limiters: list[Limiter] = []  # those that hold every member's calls
        self.share: Share | None = None  # the one of them that needs the fleet's permits
        self.wake_at = inf  # when to dispatch again, if nothing happens sooner
        self._tuning = tuning
        self._passed: list[Ticket] = []  # the large calls that others are now passing
        self._sent_at: dict[int, float] = {}  # by priority
        self._formed_at: dict[float, float] = {}  # when each rank's queue last began
        self._tasks = Tasks()

    @property
    def waiting(self) -> int:
        return self.queue.order.size

    def lanes_of(self, member: Member) -> list[Lane]:
        return [*self.queue.members.get(member, {}).values()]

    def tickets_of(self, member: Member) -> Iterator[Ticket]:
        return (each for each, lane in self.queue.lane_of.items() if lane.key.member is member)

    def reserve(self, demand: Demand, now: float) -> float:
        """One whose turn has come before higher priorities may use it, or it would block them."""
        for priority, at in self._sent_at.items():
            if priority > demand.priority and now - at < _RECENT and self._tuning.reserve:
                return 0.0 if self.queue.order.has_above(demand.priority) else _RESERVE
        return 0.0

    def lateness(self, ticket: Ticket, due: float, now: float) -> float:
        """The share that it has waited, of the time until it must be sent."""
        waited, allowed = now - ticket.queued_at, due - ticket.queued_at
        return (waited / allowed if allowed > 0 else 1.0) * self._tuning.newest_when_late

    # The way in and out.

    def admit(self, member: Member, ticket: Ticket, claim: Claim, now: float) -> bool:
        """Grant a call at once if nothing stands in its way. If not, do nothing."""
        if self.queue.lanes:
            return False
        limiters = member.limiters + self.limiters
        for limiter in limiters:
            if limiter.wait(claim, now) > EPSILON:
                return False
        if member.declared.share or self.share:  # Permits are asked for in the queue.
            return False
        self._grant(member, ticket, claim, limiters, now)
        return True

    def enqueue(self, member: Member, ticket: Ticket, now: float) -> None:
        ticket.queued_at = now
        if ticket.rank not in self.queue.order.ranks:
            self._formed_at[ticket.rank] = now
        claim = member.claim(ticket, now)
        failures = min(claim.failures, _MOST_FAILURES)
        size_class = int(claim.cost.tokens).bit_length() // 2
        has_begun = self._tuning.begun_first and self._tasks.has_begun(ticket.payload)
        key = LaneKey(ticket.rank, member, failures, claim.is_retry, size_class, has_begun)
        self.queue.add(ticket, key)

    def observe(self, member: Member, outcome: Outcome, now: float) -> None:
        for limiter in member.limiters + self.limiters:
            limiter.observe(outcome, now)

    def dispatch(self, now: float, changed: Member | None = None) -> None:
        """Grant every call that is due. With `changed`, only that member has had news."""
        self.wake_at, is_again = inf, True
        while is_again:
            self._open_lanes(changed, now)
            is_again = False
            while not is_again and (found := self._next(now)):
                member, ticket, claim = found
                self.queue.serve(ticket)
                self._grant(member, ticket, claim, member.limiters + self.limiters, now)
                for large in self._passed:  # It may now have been passed for long enough.
                    large.passed_by, is_again = large.passed_by + claim.cost.tokens, True

    def _open_lanes(self, changed: Member | None, now: float) -> None:
        """But not those that a member's own limit is known to hold, as there may be many."""
        self._passed = []
        for lane in self.queue.lanes.values():
            if now + EPSILON < lane.held_until and changed not in (None, lane.key.member):
                self.wake_at = min(self.wake_at, lane.held_until)
            else:
                lane.is_passed, lane.held_until = False, -inf
                lane.skipped.clear()

    def _next(self, now: float) -> tuple[Member, Ticket, Claim] | None:
        """The first call that may go. The lanes of those that are held get closed."""
        queue = self.queue

        def lateness(ticket: Ticket) -> float:
            return _member_of(queue.lane_of[ticket]).lateness(ticket, now)

        while lanes := [each for each in queue.lanes.values() if each.is_open]:
            ticket = queue.head(lanes, lateness, now)
            member = _member_of(queue.lane_of[ticket])
            if member.turns_away(ticket, now):
                queue.discard(ticket)
                continue
            claim, limiters = member.claim(ticket, now), member.limiters + self.limiters
            waits = {each: wait for each in limiters if (wait := each.wait(claim, now)) > EPSILON}
            if not (holders := [*waits] or self._without_permit(member, claim)):
                return member, ticket, claim
            until = now + min(waits.values(), default=inf)
            self.wake_at = min(self.wake_at, until)
            # The narrowest reason counts, or a call that is held apart would block the rest.
            reasons = {
                each: (each.audience(claim, now), each in member.limiters) for each in holders
            }
            reason = audience, is_own = min(reasons.values(), key=lambda r: (r[0].breadth, -r[1]))
            if audience.only_failed:
                self._set_aside(ticket, audience)
                continue
            holders = [each for each in holders if reasons[each] == reason]
            if audience.is_apart:
                self._hold_apart(ticket, holders)
                continue
            scope = self.lanes_of(member) if is_own else lanes
            may_be_passed = self._close(scope, ticket, claim, audience, holders, now)
            for lane in scope if is_own and audience.tenant is None else ():
                if lane.is_passed:
                    lane.held_until = until if waits and not may_be_passed else now
        return None

    def _set_aside(self, ticket: Ticket, audience: Audience) -> None:
        """It is held as a request that has failed."""
        lane = self.queue.lane_of[ticket]
        if lane.key.failures:
            lane.close(audience, ticket)
        else:  # A copy of it has failed since it was queued.
            self.queue.discard(ticket)
            self.queue.add(ticket, lane.key._replace(failures=1))

    def _hold_apart(self, ticket: Ticket, holders: list[Limiter]) -> None:
        """It waits with the others that its limiter holds, in their order, and blocks no more."""
        key = self.queue.lane_of[ticket].key
        # A call with far less time to spare may be let go sooner, so it waits in another lane.
        spare = int(min(ticket.demand.spare_until(0) - ticket.demand.began, 1e9) * 4).bit_length()
        if key.holder not in [(each, spare) for each in holders]:
            return self.queue.move(ticket, key._replace(holder=(holders[0], spare)))
        for lane in self.queue.members[key.member].values():
            if lane.key.holder == key.holder and lane.key.rank <= key.rank:
                lane.is_passed = True

    def _close(
        self,
        lanes: Iterable[Lane],
        ticket: Ticket,
        claim: Claim,
        audience: Audience,
        holders: list[Limiter],
        now: float,
    ) -> bool:
        """Make that audience's calls wait with this one. Says if smaller ones may pass it."""
        key, smaller = self.queue.lane_of[ticket].key, 0
        if ticket.passed_by < claim.cost.tokens and self._is_held_for_size(claim, holders, now):
            smaller = key.size_class
            self._passed.append(ticket)
        for lane in lanes:
            if lane.key.size_class >= smaller or lane.key.rank < key.rank:
                lane.close(audience, ticket)
        return smaller > 0

    def _is_held_for_size(self, claim: Claim, holders: list[Limiter], now: float) -> bool:
        if len(self.queue.lanes) == 1 or not self._tuning.passing:
            return False
        demand = replace(claim.demand, prompt_tokens=0, output_limit=None)
        empty = replace(claim, cost=Cost(1), demand=demand, cached_tokens=0, counts=_NO_TOKENS)
        return all(each.wait(claim, now) > EPSILON >= each.wait(empty, now) for each in holders)

    def _without_permit(self, member: Member, claim: Claim) -> list[Limiter]:
        """The fleet's shares that have no permit for it. None are kept, so it asks all at once."""
        own, shared = member.declared.share, self.share
        if not [share for share in (own, shared) if share and not share.confirm(claim)]:
            return []
        # Until the store has refused its own, it keeps its turn among the other members' calls.
        return [own] if own and own.was_refused else [shared or Limiter()]

    def _grant(
        self, member: Member, ticket: Ticket, claim: Claim, limiters: list[Limiter], now: float
    ) -> None:
        ticket.claim, ticket.receipts = claim, {}
        ticket.sent_at = self._sent_at[claim.demand.priority] = now
        for limiter in limiters:
            limiter.take(ticket, now)
        member.begin(ticket, now)

    # What a call could expect.

    def forecast(
        self, member: Member, claim: Claim, coming: int, latency: float, now: float
    ) -> tuple[float, float]:
        """The likely wait, with `coming` more calls ahead, and the part that nothing shortens."""
        own = shared = coming
        if self.queue.lanes:
            own += self.ahead_of(member, claim, self.lanes_of(member))
            shared += self.ahead_of(member, claim, self.queue.lanes.values())
        likely = least = 0.0
        for limiters, ahead in ((member.limiters, own), (self.limiters, shared)):
            line = Line(ahead, latency)
            for limiter in limiters:
                if (wait := limiter.backlog(claim, line, now)) > 0:
                    likely, least = max(likely, wait), max(least, limiter.least_wait(claim, now))
        return likely, least

    def standing(self, member: Member, claim: Claim, now: float) -> float:
        """For how long its priority has had a queue, if that would not run dry without it."""
        rank = claim.demand.priority
        if rank not in self.queue.order.ranks or not self._tuning.standing_queues:
            return 0.0
        is_fed = self.ahead_of(member, claim, self.lanes_of(member)) >= _ENOUGH
        return now - self._formed_at.get(rank, now) if is_fed else 0.0

    def ahead_of(self, member: Member, claim: Claim, lanes: Iterable[Lane]) -> int:
        """Calls that are held for a reason that would not hold this one are not ahead of it."""

        def size(lane: Lane) -> int:
            is_alike = claim.failures > 0 or not lane.key.failures
            if lane.key.member is not member and lane.held_until > -inf:
                return 0
            if lane.is_passed:
                return lane.size * is_alike
            apart = lane.skipped - {claim.demand.tenant} if is_alike else lane.skipped
            return lane.size - sum(len(lane.flows.get(tenant, ())) for tenant in apart)

        return self.queue.ahead_of(claim.demand, ((lane.key.rank, size(lane)) for lane in lanes))


_NO_TOKENS = counts(0, 0, 0, 0)


def _member_of(lane: Lane) -> Member:
    return cast("Member", lane.key.member)
