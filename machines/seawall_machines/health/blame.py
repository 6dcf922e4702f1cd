"""Whose fault a failure is: the endpoint's, the tenant's or the request's.

Some requests fail on a healthy endpoint every time that they are sent. Counted one by one, their
failures would shut the endpoint for everyone. So requests are told apart by a fingerprint, and
what counts against an endpoint is how many different ones have failed.

A tenant can send any number of such requests. So a call is held back only by evidence that would
still stand without any one other tenant. A tenant that is alone has only its own, which all counts.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from itertools import islice
from math import inf

from msgspec import Struct

from ..failures.errors import Effect
from ..ticket import Payload, Ticket

_REMEMBERED = 10_000  # failed requests
_MEMORY = 1800.0  # seconds, which is longer than any pause or open circuit
_RECENT = 30  # the latest outcomes, among which failed requests are counted,
_UNBROKEN = 60  # or this many if none was an answer, so that two tenants each have room
_SAMPLE = 40  # the attempts over which the share that fails is measured
_PERSISTENT = 3  # failures, after which a request needs no other proof that it is at fault
_LIMIT_LASTS = 600.0  # seconds for which a rejected request's answer shows that a limit is real
_UNLUCKIER = 3  # under one, a request must be rejected this many times as often as any such,
_MOST_UNLUCKY = 10  # counting up to this many for them, as a longer run comes of an outage


Request = tuple[str, int]  # a tenant and a fingerprint, as another tenant's copy proves nothing


def request_of(payload: Payload) -> Request:
    return payload.tenant, payload.fingerprint


def weight_against(tenant: str | None, witnesses: Iterable[str]) -> int:
    """How many witnesses are left without the other tenant that has most. None is any newcomer."""
    counts = Counter(witnesses)
    return counts.total() - max((n for name, n in counts.items() if name != tenant), default=0)


class Record(Struct, gc=False):
    """A request's latest failure. Order is kept by counting, as many things share an instant."""

    failures: int = 0
    newcomers: int = 0  # requests that had failed for a first time by then
    at: float = 0.0
    first_sent_before: float = inf  # attempts sent by when it first failed in that way
    is_own: bool = False
    effect: Effect | None = None


class Blame:
    def __init__(self) -> None:
        self._records: OrderedDict[Request, Record] = OrderedDict()
        self._recent: deque[tuple[Effect, Request, int] | None] = deque(maxlen=_UNBROKEN)
        self.sent = 0  # the number of the latest attempt
        self.answered_last = 0  # and of the latest that was answered
        self._newcomers = 0
        self._bad_luck = 0  # the longest run of rejections that ended in an answer
        self._bad_luck_until = -inf
        self._unlucky: Request | None = None  # the latest request to be answered after a rejection
        self._outcomes: deque[tuple[int, bool]] = deque(maxlen=1000)  # number, and if it failed

    def failures_of(self, payload: Payload) -> int:
        """How often that request has failed here since it was last answered."""
        if not self._records:  # the usual case, which spares the fingerprint
            return 0
        record = self._records.get(request_of(payload))
        return record.failures if record else 0

    def failure_share(self) -> float:
        """The share of attempts that fail while the endpoint still answers.

        Those sent since its latest answer are left out. Failures come back sooner than answers, and
        in an outage they are all that comes back.
        """
        latest = self.answered_last
        earlier = (failed for number, failed in reversed(self._outcomes) if number <= latest)
        return sum(islice(earlier, _SAMPLE)) / (_SAMPLE + 1)

    def others_fail_too(self, payload: Payload, may_yet_answer: bool) -> bool:
        """Whether other requests have lately failed among those that are, or may be, answered."""
        latest = inf if may_yet_answer else self.answered_last
        earlier = (failed for number, failed in reversed(self._outcomes) if number <= latest)
        failures = filter(None, islice(earlier, 5 * _SAMPLE))
        return any(islice(failures, min(self.failures_of(payload), _PERSISTENT), None))

    def count(self, ticket: Ticket, has_failed: bool) -> None:
        # A request that has kept failing says more about itself than about the endpoint.
        if self.failures_of(ticket.payload) < _PERSISTENT:
            self._outcomes.append((ticket.mark.number, has_failed))

    def keeps_failing(self, payload: Payload) -> bool:
        """Whether that request keeps failing here while others are answered."""
        record = self._records.get(request_of(payload)) if self._records else None
        return record is not None and record.is_own and record.failures >= _PERSISTENT

    def is_repeat(self, ticket: Ticket) -> bool:
        """Whether that attempt was sent after the same request had first failed."""
        record = self._records.get(request_of(ticket.payload))
        return record is not None and record.first_sent_before < ticket.mark.number

    def is_only_unlucky(self, payload: Payload, now: float) -> bool:
        """Whether a copy of that request was lately answered, as where one prompt is sampled."""
        return now < self._bad_luck_until and request_of(payload) == self._unlucky

    def witnesses(self, effect: Effect, tenant: str | None, needed: float = inf) -> int:
        """How many different requests, lately failed with that effect, count against a tenant.

        A failure that needs more witnesses than `needed` is none: two hangs prove no key bad.
        """
        latest = [*reversed(self._recent)]
        unbroken = latest.index(None) if None in latest else len(latest)
        recent = filter(None, latest[: max(_RECENT, unbroken)])
        requests = {request for met, request, needs in recent if met is effect and needs <= needed}
        return weight_against(tenant, (sender for sender, _ in requests))

    def answered(self, ticket: Ticket, now: float) -> None:
        self.answered_last = max(self.answered_last, ticket.mark.number)
        self._recent.append(None)
        self.count(ticket, False)
        if records := self._records:
            record = records.pop(request := request_of(ticket.payload), None)
            if record and record.effect is Effect.SLOW_DOWN:
                self._bad_luck = max(self._run_by_luck(now), min(record.failures, _MOST_UNLUCKY))
                self._bad_luck_until, self._unlucky = now + _LIMIT_LASTS, request
            if records and now - next(iter(records.values())).at > _MEMORY:
                records.popitem(last=False)

    def _run_by_luck(self, now: float) -> int:
        return self._bad_luck if now < self._bad_luck_until else 0

    def failed(
        self, request: Request, effect: Effect, now: float, may_be_own: bool = True, needs: int = 0
    ) -> bool:
        """Note a failure, and say whether it is evidence against the endpoint.

        It is not if the request failed before, and the endpoint has answered others since. Under a
        real rate limit that is true of many, so a rejection also needs to stand alone or persist,
        and to far outlast those of the requests that were answered in the end.
        """
        record = self._records.pop(request, None) or Record()
        is_alone = effect is not Effect.SLOW_DOWN or self._newcomers == record.newcomers
        first = record.first_sent_before if record.effect is effect else self.sent
        is_own = self.answered_last > first and (is_alone or record.failures >= _PERSISTENT)
        is_own &= may_be_own
        if effect is Effect.SLOW_DOWN:
            is_own &= record.failures >= _UNLUCKIER * self._run_by_luck(now)
        self._newcomers += not record.failures
        if not is_own:
            self._recent.append((effect, request, needs))
        self._records[request] = Record(
            record.failures + 1, self._newcomers, now, first, is_own, effect
        )
        if len(self._records) > _REMEMBERED:
            self._records.popitem(last=False)
        return not is_own

    def recovered(self) -> None:
        """The failures so far are no evidence about the endpoint as it is now."""
        self._recent.clear()
