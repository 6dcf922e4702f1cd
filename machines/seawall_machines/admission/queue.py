"""The calls that wait for an endpoint, and the order in which they go."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count, islice
from math import inf

from ..ticket import Demand, Ticket
from .fairness import Order, QueueTuning, Turns

Flow = OrderedDict[Ticket, None]  # one tenant's calls, oldest first


class Lane:
    """The calls of one rank."""

    def __init__(self, turns: Turns, spare: int) -> None:
        self.turns = turns
        self.size = 0
        self.flows: dict[str | None, Flow] = {}
        # Tags only grow, so an entry that is out of date is put right when it comes to the top.
        self._heap: list[tuple[float, int, str | None, Flow]] = []
        self._numbers = count()
        self._spare = spare

    def add(self, ticket: Ticket) -> None:
        tenant = ticket.demand.tenant
        if (flow := self.flows.get(tenant)) is None:
            if len(self._heap) > 2 * len(self.flows) + self._spare:
                self._heap = [entry for entry in self._heap if entry[3]]
                heapify(self._heap)
            flow = self.flows[tenant] = Flow()
            tag = self.turns.standings[tenant].tag
            heappush(self._heap, (tag, next(self._numbers), tenant, flow))
        flow[ticket] = None
        self.size += 1

    def remove(self, ticket: Ticket) -> None:
        flow = self.flows[ticket.demand.tenant]
        del flow[ticket]
        self.size -= 1
        if not flow:
            del self.flows[ticket.demand.tenant]

    def due(self) -> Flow:
        """The calls of the tenant whose turn it is."""
        while True:
            tag, _, tenant, flow = self._heap[0]
            if not flow:
                heappop(self._heap)
            elif len(self.flows) == 1 or (latest := self.turns.standings[tenant].tag) == tag:
                return flow
            else:
                heapreplace(self._heap, (latest, next(self._numbers), tenant, flow))

    def due_but(self, skipped: Collection[str]) -> Flow | None:
        passed = []
        try:
            for _ in self.flows:
                flow = self.due()
                if (self._heap[0][2] or "") not in skipped:
                    return flow
                passed.append(heappop(self._heap))
            return None
        finally:
            for entry in passed:
                heappush(self._heap, entry)


class Queue:
    """Highest priority first, and within one, each tenant in its turn.

    Of a tenant's calls the oldest goes first, until a standing queue makes those late.
    """

    def __init__(self, tuning: QueueTuning = QueueTuning(), order: Order | None = None) -> None:
        self.order = order or Order(tuning)
        self.size = 0
        self._lanes: dict[float, Lane] = {}
        # A plain dict is ever slower to give its first key as keys leave from the front.
        self._ranks: OrderedDict[Ticket, float] = OrderedDict()

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._ranks)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._ranks

    @property
    def tenants(self) -> int:
        """How many have a call waiting, where calls with no tenant count as one."""
        return len({tenant for lane in self._lanes.values() for tenant in lane.flows})

    def ahead_of(self, demand: Demand, skipped: Collection[str] = ()) -> int:
        """About how many calls would go before that one, if it passes those tenants'."""
        ahead = 0
        for rank, lane in self._lanes.items():
            size = lane.size
            for tenant in skipped:
                size -= len(lane.flows.get(tenant or None, ()))
            if rank > demand.priority:
                ahead += size
            elif rank == demand.priority:
                ahead += min(size, lane.turns.ahead_of(demand))
        return ahead

    def is_full(self, demand: Demand, limit: int, coming: int = 0, own_coming: int = 0) -> bool:
        """Whether that call's priority has no room for it, with `coming` more on their way in.

        Past the limit, a tenant that has less than an even share still gets in, up to twice the
        limit in all.
        """
        lane = self._lanes.get(demand.priority)
        size, flows = (lane.size + coming, lane.flows) if lane else (coming, {})
        if size < limit:
            return False
        own = len(flows.get(demand.tenant, ())) + own_coming
        return size >= 2 * limit or own >= limit // max(1, len(flows))

    def add(self, ticket: Ticket, rank: float | None = None) -> None:
        """Its `rank` is by default its priority."""
        self._ranks[ticket] = rank = ticket.rank if rank is None else rank
        turns = self.order.join(rank, ticket.demand)
        if (lane := self._lanes.get(rank)) is None:
            lane = self._lanes[rank] = Lane(turns, self.order.tuning.spare)
        lane.add(ticket)
        self.size += 1

    def discard(self, ticket: Ticket) -> None:
        if (rank := self._ranks.pop(ticket, None)) is not None:
            (lane := self._lanes[rank]).remove(ticket)
            self.order.leave(rank, ticket.demand)
            self.size -= 1
            if not lane.size:
                del self._lanes[rank]

    def ends(self, size: int) -> list[Ticket]:
        """That many of the oldest tickets, and then of the newest."""
        newest = islice(reversed(self._ranks), max(0, min(size, self.size - size)))
        return [*islice(self._ranks, size), *newest]

    def newest_like(self, ticket: Ticket) -> Iterator[Ticket]:
        """The latest tickets of the same rank and tenant, newest first."""
        flow = self._lanes[self._ranks[ticket]].flows[ticket.demand.tenant]
        return islice(reversed(flow), self.order.tuning.searched)

    def drain(self) -> list[Ticket]:
        tickets = list(self)
        for ticket in tickets:
            self.discard(ticket)
        return tickets

    def highest(self, newest: bool = False) -> tuple[float, Ticket]:
        """The highest rank, and the oldest or newest ticket of the tenant that is due there."""
        flow = self._lanes[rank := max(self._lanes)].due()
        return rank, next(reversed(flow) if newest else iter(flow))

    def first_but(self, skipped: Collection[str]) -> Ticket | None:
        """The oldest ticket of the tenant that is due, at the highest rank, without those."""
        flows = (self._lanes[rank].due_but(skipped) for rank in sorted(self._lanes, reverse=True))
        return next((next(iter(flow)) for flow in flows if flow), None)

    def serve(self, ticket: Ticket) -> None:
        self.order.charge(self._ranks[ticket], ticket.demand)
        self.discard(ticket)

    def head(self, latency: float, now: float, patience: float = inf) -> Ticket:
        """Whose turn it is, where an answer takes about `latency` and callers wait `patience`."""
        flow = self._lanes[self.order.rank_due(self._lanes)].due()
        oldest = next(iter(flow))
        deadline = oldest.demand.began + min(oldest.demand.timeout, patience)
        slack = deadline - latency - oldest.queued_at
        is_late = now - oldest.queued_at > slack * self.order.tuning.late
        return next(reversed(flow)) if is_late else oldest
