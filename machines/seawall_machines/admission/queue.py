"""The calls that wait at a gate, and the one order in which they go.

The highest priority goes first, and within one, each tenant in its turn. Of a tenant's calls the
oldest goes first. But oldest-first makes every call late in a queue that never drains, and bad
requests come in runs. So the newest goes first while the oldest is late or nothing gets through.

A task that loses a turn loses all that it has paid for. So calls that go on with a task pass those
that begin one, the more of them the longer they have waited, or if their prompts might otherwise
leave the cache. Some new task always gets a turn, so that endless ones starve nobody.

Calls that would be held for the same reasons share a lane. The order takes no notice of lanes. They
only let the gate pass over many calls at once.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from math import inf
from operator import itemgetter
from typing import NamedTuple

from ..audience import Audience
from ..ticket import Demand, Ticket
from .fairness import Order, QueueTuning, Turns

Flow = OrderedDict[Ticket, int]  # one tenant's calls, oldest first, with their places in the queue

_PLACE = itemgetter(1)
_EARLY, _LATE, _LOST = 0.25, 0.5, 0.8  # shares of the time that a call can wait
_STEEPNESS = 16  # For each new task, 1 early call of those begun goes, 16 late ones, or 450 lost.


class LaneKey(NamedTuple):
    rank: float
    member: object  # whom they wait for
    failures: int  # of their requests, up to a few
    is_retry: bool
    size_class: int
    has_begun: bool = False  # their tasks
    holder: object = None  # the limiter that holds these, and may not hold others


class Lane:
    def __init__(self, key: LaneKey, turns: Turns, spare: int) -> None:
        self.key = key
        self.turns = turns
        self.size = 0
        # What the gate has found in its latest dispatch.
        self.held_until = -inf  # set if its member's own limit holds it, which holds no other's
        self.is_passed = False  # all these calls are held
        self.skipped: set[str | None] = set()  # or these tenants' are
        self.flows: dict[str | None, Flow] = {}
        # Tags only grow, so an entry that is out of date is put right when it comes to the top.
        self._heap: list[tuple[float, int, str | None, Flow]] = []
        self._numbers = count()
        self._spare = spare

    def add(self, ticket: Ticket, place: int) -> None:
        tenant = ticket.demand.tenant
        if (flow := self.flows.get(tenant)) is None:
            if len(self._heap) > 2 * len(self.flows) + self._spare:
                self._heap = [entry for entry in self._heap if entry[3]]
                heapify(self._heap)
            flow = self.flows[tenant] = Flow()
            tag = self.turns.standings[tenant].tag
            heappush(self._heap, (tag, next(self._numbers), tenant, flow))
        flow[ticket] = place
        self.size += 1

    def remove(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.demand.tenant]
        del flow[ticket]
        self.size -= 1
        if not flow:
            del self.flows[ticket.demand.tenant]

    @property
    def is_open(self) -> bool:
        return not self.is_passed and any(tenant not in self.skipped for tenant in self.flows)

    def close(self, audience: Audience, like: Ticket) -> None:
        """To everyone, or if the audience is one tenant, to that ticket's."""
        if audience.tenant is None:
            self.is_passed = True
        else:
            self.skipped.add(like.demand.tenant)

    def due(self) -> tuple[float, Flow]:
        """The tag and the calls of the tenant whose turn it is. The lane must be open."""
        heap, aside = self._heap, []
        while True:
            tag, _, tenant, flow = heap[0]
            if not flow:
                heappop(heap)
            elif tenant in self.skipped:
                aside.append(heappop(heap))
            elif (latest := self.turns.standings[tenant].tag) != tag and len(self.flows) > 1:
                heapreplace(heap, (latest, next(self._numbers), tenant, flow))
            else:
                for entry in aside:
                    heappush(heap, entry)
                return latest, flow


class Queue:
    def __init__(self, tuning: QueueTuning = QueueTuning()) -> None:
        self.order = Order(tuning)
        self.lanes: dict[LaneKey, Lane] = {}
        self.members: dict[object, dict[LaneKey, Lane]] = {}  # the same lanes
        self.lane_of: dict[Ticket, Lane] = {}
        self._places = count()
        self._begun_in_a_row = 0

    def add(self, ticket: Ticket, key: LaneKey, place: int | None = None) -> None:
        turns = self.order.join(key.rank, ticket.demand)
        if (lane := self.lanes.get(key)) is None:
            lane = self.lanes[key] = Lane(key, turns, self.order.tuning.spare)
            self.members.setdefault(key.member, {})[key] = lane
        lane.add(ticket, next(self._places) if place is None else place)
        self.lane_of[ticket] = lane

    def discard(self, ticket: Ticket) -> None:
        if lane := self.lane_of.pop(ticket, None):
            lane.remove(ticket)
            self.order.leave(lane.key.rank, ticket.demand)
            if not lane.size:
                del self.lanes[lane.key], (own := self.members[lane.key.member])[lane.key]
                if not own:
                    del self.members[lane.key.member]

    def move(self, ticket: Ticket, key: LaneKey) -> None:
        """To another lane, where it keeps its place in the order."""
        place = self.lane_of[ticket].flows[ticket.demand.tenant][ticket]
        self.order.join(key.rank, ticket.demand)  # or its tenant would lose its turn
        self.discard(ticket)
        self.add(ticket, key, place)
        self.order.leave(key.rank, ticket.demand)

    def serve(self, ticket: Ticket) -> None:
        key = self.lane_of[ticket].key
        self._begun_in_a_row = (self._begun_in_a_row + 1) * key.has_begun
        self.order.charge(key.rank, ticket.demand)
        self.discard(ticket)

    def head(
        self, lanes: Sequence[Lane], lateness: Callable[[Ticket], float], now: float = 0.0
    ) -> Ticket:
        """Whose turn it is, of the calls in those lanes.

        `lateness` is the share of its time that a call has waited, or `inf` if none gets through.
        """
        rank = self.order.rank_due({lane.key.rank for lane in lanes})
        tags = [(*lane.due(), lane.key) for lane in lanes if lane.key.rank == rank]
        due = min(tag for tag, _, _ in tags)
        offers = [(flow, key) for tag, flow, key in tags if tag == due]
        # Any tenant's may pass that has had no more than its share.
        fair = max(due, self.order.ranks[rank].clock)
        begun = [(flow, key) for tag, flow, key in tags if key.has_begun and tag <= fair]
        if begun:
            late = lateness(oldest := _oldest(begun))
            run = 2 ** (_STEEPNESS * (min(late, 1.0) - _EARLY)) if _EARLY < late < inf else 0
            if now >= oldest.cools_at:
                run = max(run, self.order.tuning.lower_turn - 1)
            new = [offer for offer in offers if not offer[1].has_begun]
            if run and (self._begun_in_a_row < run or not new):
                return oldest if late < _LOST else _newest(begun)
            offers = new if run else offers
        return _newest(offers) if lateness(oldest := _oldest(offers)) > _LATE else oldest

    def ahead_of(self, demand: Demand, calls: Iterable[tuple[float, int]]) -> int:
        """About how many would go before that call, of so many calls at each rank."""
        above = beside = 0
        for rank, size in calls:
            above += size * (rank > demand.priority)
            beside += size * (rank == demand.priority)
        return above + (beside and min(beside, self.order.ranks[demand.priority].ahead_of(demand)))


def _oldest(offers: list[tuple[Flow, LaneKey]]) -> Ticket:
    return min((next(iter(flow.items())) for flow, _ in offers), key=_PLACE)[0]


def _newest(offers: list[tuple[Flow, LaneKey]]) -> Ticket:
    """A request that has just failed is only newly queued, so those that failed least go first."""
    least = min(key.failures for _, key in offers)
    flows = (flow for flow, key in offers if key.failures == least)
    return max((next(reversed(flow.items())) for flow in flows), key=_PLACE)[0]


def is_full(lanes: Sequence[Lane], demand: Demand, limit: int, coming: int, own: int) -> bool:
    """Whether that call's priority has no room for it. More are `coming`, some its tenant's `own`.

    Past the limit, a tenant that has less than an even share still gets in, up to twice the limit.
    """
    lanes = [lane for lane in lanes if lane.key.rank == demand.priority]
    if (size := coming + sum(lane.size for lane in lanes)) < limit:
        return False
    own += sum(len(lane.flows.get(demand.tenant, ())) for lane in lanes)
    tenants = len({tenant for lane in lanes for tenant in lane.flows}) or 1
    return size >= 2 * limit or own >= limit // tenants
