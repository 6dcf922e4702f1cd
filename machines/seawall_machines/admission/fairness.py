"""Whose turn it is: priorities first, and within one, tenants by weight.

This is start-time fair queueing. Each tenant has a tag on a virtual clock, the lowest tag goes
next, and a turn moves the tenant's tag on by the call's size over its weight.
"""

from collections.abc import Iterable
from math import ceil

from msgspec import Struct

from ..ticket import Demand


class QueueTuning(Struct, frozen=True):
    lower_turn: int = 20  # One turn in this many goes to a lower priority, so that none starves.
    turn_tokens: int = 1000  # A longer prompt costs more turns, as it uses more of a token limit.
    spare: int = 64  # Tenants that no longer wait are dropped once they outnumber the rest by this.


class Standing(Struct, gc=False):
    tag: float
    weight: float = 0.0
    waiting: int = 0


class Turns:
    """The tenants that wait at one priority."""

    def __init__(self, tuning: QueueTuning) -> None:
        self.size = 0  # calls
        self.tenants = 0  # those with a call waiting
        self.standings: dict[str | None, Standing] = {}
        self._tuning = tuning
        self._weight = 0.0  # of those tenants
        self.clock = 0.0  # A newcomer starts here. It moves with each turn, so nobody starves.
        self._front = 0.0  # the highest tag that has been served

    def join(self, demand: Demand) -> None:
        if (standing := self.standings.get(demand.tenant)) is None:
            if len(self.standings) > 2 * self.tenants + self._tuning.spare:
                self.standings = {name: s for name, s in self.standings.items() if s.waiting}
            standing = self.standings[demand.tenant] = Standing(self.clock)
        if standing.waiting:
            self._weight -= standing.weight
        else:
            standing.tag = max(standing.tag, self.clock)  # Idle time earns no credit.
            self.tenants += 1
        self._weight += demand.weight
        standing.weight = demand.weight
        standing.waiting += 1
        self.size += 1

    def leave(self, demand: Demand) -> None:
        standing = self.standings[demand.tenant]
        standing.waiting -= 1
        self.size -= 1
        if not standing.waiting:
            self.tenants -= 1
            self._weight -= standing.weight

    def charge(self, demand: Demand) -> None:
        standing = self.standings[demand.tenant]
        turns = max(1.0, demand.prompt_tokens / self._tuning.turn_tokens)
        # A tenant whose endpoint was down has fallen behind, and may not make that up.
        self._front = max(self._front, standing.tag)
        standing.tag = self._front + turns / standing.weight
        clock = max(self.clock, self._front) + turns / max(self._weight, standing.weight)
        self.clock = min(clock, standing.tag)  # A newcomer never waits for this tenant's next.

    def ahead_of(self, demand: Demand) -> int:
        """About how many of these calls would go before one more of that tenant's."""
        standing = self.standings.get(demand.tenant)
        own, weight = (standing.waiting, standing.weight) if standing else (0, 0.0)
        others = self._weight - weight if own else self._weight
        return min(self.size, own + max(0, ceil((own + 1) * others / demand.weight)))


class Order:
    """Every rank's turns, and which rank is due."""

    def __init__(self, tuning: QueueTuning = QueueTuning()) -> None:
        self.tuning = tuning
        self.ranks: dict[float, Turns] = {}
        self.size = 0
        self._served = 0  # while more than one rank was waiting

    def join(self, rank: float, demand: Demand) -> Turns:
        if (turns := self.ranks.get(rank)) is None:
            turns = self.ranks[rank] = Turns(self.tuning)
        turns.join(demand)
        self.size += 1
        return turns

    def leave(self, rank: float, demand: Demand) -> None:
        (turns := self.ranks[rank]).leave(demand)
        self.size -= 1
        if not turns.size:
            del self.ranks[rank]

    def charge(self, rank: float, demand: Demand) -> None:
        self._served += len(self.ranks) > 1
        self.ranks[rank].charge(demand)

    def rank_due(self, ranks: Iterable[float]) -> float:
        top, *lower = sorted(ranks, reverse=True)
        rounds, turn = divmod(self._served + 1, self.tuning.lower_turn)
        return lower[rounds % len(lower)] if lower and turn == 0 else top

    def has_above(self, priority: int) -> bool:
        return max(self.ranks, default=priority) >= priority + 1
