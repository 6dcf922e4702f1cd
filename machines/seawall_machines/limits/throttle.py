"""What a provider's rejections and headers say of an account: when to pause, and how fast to go.

`observe` decides whom a 429 pauses. If it is the request's own fault, or its sender's, nobody,
and nor if `pace` has found that pauses buy nothing. Its own call still waits as long as it asks.
Otherwise that wait holds the others too, and `pace` learns a rate from it.
"""

from collections.abc import Callable
from math import inf
from operator import add, attrgetter

from ..audience import Audience
from ..failures.errors import AgentError, Effect
from ..outcome import Outcome
from ..prompts.counting import NOTHING, Counts, Rule
from ..records import Allowance
from ..ticket import Claim, Ticket
from ..tuning import Tuning
from .advertised import Advertised
from .limiter import Limiter
from .overload import LONG_PAUSE, Overload, OverloadState
from .pace import Pace, Rejection
from .slots import names_open_calls

# In the order of `hints.allowances`: each limit's rule if that is known, and its margin.
# Anthropic rounds what remains, and its output is counted only as open calls write it.
_ADVERTISED = ((Rule.REQUESTS, 0.0), (None, 0.0), (Rule.INPUT, 0.01), (Rule.OUTPUT, 0.04))
_HEADERS_FRESH = 0.05  # Reading headers is dear, so while plenty is left, this often will do.
_SHORT_PAUSE = 2.0
_IS_LOW = attrgetter("is_low")
_SELDOM = 10  # Headers that let more than one call in this many be rejected are being misread.


class Throttle(Limiter):
    """As a limiter it is the pause. Its receipt is all that had been sent, with that call."""

    def __init__(self, tuning: Tuning, waiting: Callable[[], int], now: float) -> None:
        self._waiting = waiting
        self.overload = Overload()
        self.counted = NOTHING  # All that has been sent, in each way that a provider may count.
        self._tuning = tuning
        self.unlearn(now)

    def unlearn(self, now: float) -> None:
        self.pace = Pace(now, self._tuning)
        self.advertised: dict[int, Advertised] = {}
        self.counts_cache_reads: bool | None = None  # None until headers have shown it.
        self._explained_at = -inf  # The calls sent by the last rejection that headers explained.
        self._is_misread = False
        self._read, self._read_at = 0.0, -inf  # The latest call whose headers were read.

    @property
    def limiters(self) -> list[Limiter]:
        return [self, self.pace, *self.advertised.values()]

    # The pause.

    def wait(self, claim: Claim, now: float) -> float:
        overload = self.overload
        return 0.0 if overload.failed.until <= now else overload.wait(claim, now)

    def audience(self, claim: Claim, now: float) -> Audience:
        return self.overload.audience(claim, now)

    def take(self, ticket: Ticket, now: float) -> None:
        ticket.receipts[self] = self.counted = tuple(map(add, self.counted, ticket.claim.counts))

    def advance(self, now: float) -> None:
        self.overload.advance(now)
        if self.overload.state is OverloadState.NORMAL:
            self.pace.forget(now)

    def observe(self, outcome: Outcome, now: float) -> None:
        if (error := outcome.error) is None or outcome.fault is None:
            return
        if error.failure.effect is not Effect.SLOW_DOWN:
            self.pace.failed(int(self._counted_with(outcome.ticket)[Rule.REQUESTS]))
        pause: float | None = error.wait_hint or 0.0
        if outcome.effect is Effect.SLOW_DOWN:
            pause = self._slow_down(outcome, error, now)
            if pause is None or not (pause or self.overload.state is OverloadState.NORMAL):
                return
        elif error.failure.effect is Effect.SLOW_DOWN:  # A 429, but not the key's fault.
            return self.pace.disregard(outcome.ticket.claim.cost.tokens)
        elif error.failure.effect is Effect.HOLD:
            return self.pace.slow_start.restart(0.0, now)
        elif not (pause and outcome.effect is Effect.COUNT and error.failure.type == "overload"):
            return
        # One request cannot renew a pause for the rest, nor impose a long one by itself.
        is_doubtful = outcome.is_repeat or (pause > LONG_PAUSE and not outcome.is_corroborated)
        self.overload.pause(
            pause, error, Audience(outcome.ticket.payload.tenant, only_failed=is_doubtful), now
        )

    def _slow_down(self, outcome: Outcome, error: AgentError, now: float) -> float | None:
        """Learn from a rate limit, and say how long to pause, if at all."""
        ticket, hint, limit = outcome.ticket, error.wait_hint, error.metadata.get("limit")
        claim, tenant = ticket.claim, ticket.payload.tenant
        number, latest = self._counted_with(ticket)[Rule.REQUESTS], self.counted[Rule.REQUESTS]
        if names_open_calls(outcome) and self._tuning.open_call_cap:
            self.pace.met_by(tenant, now)
            self.pace.slow_start.restart(0.0, now)
            return hint or 0.0  # `Slots` holds the open calls down, so there is no rate to learn.
        of_tokens = [each for each in self.advertised.values() if each.rule is not Rule.REQUESTS]
        is_explained = any(each.explains(ticket) for each in of_tokens)
        if hint and is_explained and self._headers_suffice(number, latest):
            return hint  # The advertised limit now holds calls back.
        # An operation's size is unknown, so it can only be paced as a request.
        size = claim.cost.tokens if limit == "tokens" and claim.cost.tokens else None
        # Bedrock holds `max_tokens` for each open call and gives no hint. Its room then comes and
        # goes as calls end and begin, which looks like noise but is a real limit.
        unused = claim.counts[Rule.RESERVED] - claim.counts[Rule.USED]
        is_real = (
            size is not None and hint is None and unused > size and self._tuning.reserved_output
        )
        if size is not None:  # Nor is it noise if the headers show that tokens are running out.
            is_real |= any(each.is_low for each in of_tokens)
        # Beside others' rejections a repeat is only bad luck. But a rate that is measured across
        # long waits is so low that it takes a fresh request's word.
        is_doubtful = not outcome.is_corroborated or (hint or 0.0) > _SHORT_PAUSE
        may_be_own = outcome.is_repeat and is_doubtful
        rejection = Rejection(
            int(number), int(latest), size, hint, is_real, may_be_own, tenant, self._waiting()
        )
        return self.pace.reject(rejection, now)

    def _counted_with(self, ticket: Ticket) -> Counts:
        """A call that began under another account counts as the latest of this one's."""
        counted: Counts = ticket.receipts.get(self, self.counted)
        return counted

    # Headers.

    def wants_headers(self, ticket: Ticket) -> bool:
        if not self._tuning.advertised_limits or (counted := ticket.receipts.get(self)) is None:
            return False
        limits = self.advertised.values()
        if counted[0] < self._read:
            return any(each.is_low and each.can_learn(counted) for each in limits)
        if ticket.sent_at > self._read_at + _HEADERS_FRESH:
            return True
        return True in map(_IS_LOW, limits)

    def read_headers(
        self, ticket: Ticket, stated: tuple[Allowance | None, ...], is_accepted: bool, now: float
    ) -> None:
        """Take in what that call's response says of the limits on requests and on tokens."""
        counted = self._counted_with(ticket)
        if is_latest := counted[Rule.REQUESTS] >= self._read:
            self._read, self._read_at = counted[Rule.REQUESTS], ticket.sent_at
        for place, allowance in enumerate(stated):
            if allowance:
                if (limit := self.advertised.get(place)) is None:
                    limit = self.advertised[place] = Advertised(*_ADVERTISED[place])
                own = ticket.claim.counts if is_accepted else None
                limit.learn(allowance, own, counted, ticket.sent_at)
                if is_latest:
                    limit.read(allowance, counted, ticket.sent_at, self.counted, now)
                if limit.rule not in (Rule.REQUESTS, Rule.OUTPUT):
                    self.counts_cache_reads = limit.rule not in (Rule.INPUT, Rule.UNCACHED)

    def _headers_suffice(self, number: float, latest: float) -> bool:
        """Take in a rejection that the headers explain, and say if they can prevent the next.

        They cannot if they had explained another just before, and still let this call through.
        """
        if (run := number - self._explained_at) > 0:  # It went out after that one.
            self._explained_at, self._is_misread = latest, run < _SELDOM
        return not self._is_misread or not self._tuning.checked_headers
