"""The tokens that an endpoint's callers may pay for twice.

A call that hangs looks like a call with a long answer, and a hedge of the second is paid for twice.
So hedges draw on a budget. One that turns out to have rescued a call from a hang costs the budget
nothing, and adds to it.
"""

from ..latency import Latency
from ..outcome import ANSWERED, Ending, Outcome
from ..ticket import Ticket
from ..tuning import Tuning

_SHARE = 0.02  # of the tokens answered
_RESERVE = 100.0  # usual answers' worth that the budget can hold, and more under load
_UNHEDGED = 0.0, 0.0  # the silence after which an attempt was hedged, and the tokens set aside


class HedgeBudget:
    def __init__(self, tuning: Tuning = Tuning()) -> None:
        self._tuning = tuning
        self.has_rescued = False  # The latest hedge to be judged did, so calls do hang here.
        self._balance = 0.0
        self._usual_tokens = 0.0

    @property
    def can_pay(self) -> bool:
        return self._balance >= 0 or not self._tuning.hedge_budget

    def reserve(self, ticket: Ticket, silence: float, latency: Latency) -> None:
        """Set aside what the attempt has cost so far, if it is in truth a long answer."""
        answers = max(1.0, silence / latency.typical) if latency.typical else 1.0
        tokens = max(self._usual_tokens, ticket.demand.prompt_tokens, 1.0) * answers
        ticket.receipts[self] = silence, ticket.receipts.get(self, _UNHEDGED)[1] + tokens
        self._balance -= tokens

    def observe(self, outcome: Outcome) -> None:
        ticket = outcome.ticket
        hedged_after, at_stake = ticket.receipts.get(self, _UNHEDGED)
        if outcome.ending is ANSWERED:
            tokens, usual = outcome.usage.total_tokens, self._usual_tokens
            self._usual_tokens = usual + (tokens - usual) * 0.1 if usual else tokens
            # If it was hedged, it was only slow, and its hedge was wasted.
            earned = _SHARE * tokens + (at_stake and at_stake - tokens)
            self.has_rescued &= not at_stake
        elif outcome.outrun_in < hedged_after:  # an ordinary answer, so the silence was a hang
            earned = 2 * at_stake * self._tuning.rescue_credit
            self.has_rescued = True
        elif at_stake and outcome.ending is Ending.FAILED:
            earned = at_stake
        elif outcome.seconds > hedged_after > 0:  # It was cut off, and is at least this long.
            earned = at_stake * (1 - outcome.seconds / hedged_after)
        else:
            return
        # The cap keeps a long healthy spell from paying for a storm of hedges.
        cap = (_RESERVE + 4 * (ticket.claim.in_flight + 1)) * (self._usual_tokens or at_stake)
        balance = self._balance + earned
        self._balance = cap if balance > cap else balance
