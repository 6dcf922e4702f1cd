"""What one process has spent of a budget with no credit for it, while the store did not answer."""

from ..ticket import Ticket


class Overdraft:
    """Money comes back to it only once the store has booked that money."""

    def __init__(self) -> None:
        self.open: dict[Ticket, float] = {}  # each attempt's ceiling
        self.spent = self.reserved = 0.0
        self._reported = 0.0  # of what is spent

    def take(self, attempt: Ticket, ceiling: float) -> None:
        self.open[attempt] = ceiling
        self.reserved += ceiling

    def settle(self, attempt: Ticket, cost: float) -> None:
        ceiling = self.open.pop(attempt)
        self.reserved = self.reserved - ceiling if self.open else 0.0
        self.spent += cost

    def was_reported(self) -> None:
        self._reported = self.spent

    def was_booked(self) -> None:
        self.spent, self._reported = self.spent - self._reported, 0.0
