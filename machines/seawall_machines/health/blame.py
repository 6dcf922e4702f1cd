"""Which requests have failed at an endpoint, which is the evidence for whose fault a failure is.

Some requests fail on a healthy endpoint every time that they are sent. Counted one by one, their
failures would shut the endpoint for everyone. So requests are told apart by a fingerprint, and
there are two rules.

A request that fails again while others are answered is singled out. It retries by itself, within a
bound, and its failures teach nothing.

Any other failure is a witness against the endpoint, and a request is only one witness. A tenant can
send any number of requests, so a call is held back only by witnesses that would still be enough
without any one other tenant's.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from itertools import islice
from math import inf

from msgspec import Struct

from ..audience import EVERYONE, Audience
from ..failures.errors import Effect, Failure
from ..ticket import Payload, Ticket

_REMEMBERED = 10_000  # failed requests
_MEMORY = 1800.0  # seconds, which is longer than any pause or open circuit
_RECENT = 30  # the latest outcomes, among which witnesses are counted,
_UNBROKEN = 60  # or this many if none was an answer, so that two tenants each have room
_SAMPLE = 40  # the first attempts over which the share that fails is measured
# A real limit also rejects some calls and answers others, so it takes more 429s to single one out:
_REJECTIONS = 3  # this many, times the most that a request lately had before it was answered,
_MOST_LUCK, _LUCK_LASTS = 10, 600.0  # counting up to this many, for these seconds

Request = tuple[str, int]  # a tenant and a fingerprint, as another tenant's copy proves nothing


def request_of(payload: Payload) -> Request:
    return payload.tenant, payload.fingerprint


def weight_against(tenant: str | None, witnesses: Iterable[str]) -> int:
    """How many witnesses are left without the other tenant that has most. None is any newcomer."""
    counts = Counter(witnesses)
    return counts.total() - max((n for name, n in counts.items() if name != tenant), default=0)


class Record(Struct, gc=False):
    """How a request has been failing. Order is kept by counting, as events share instants."""

    effect: Effect
    since: int  # the attempts that had been sent when it first failed in that way
    at: float
    failures: int


class Blame:
    def __init__(self) -> None:
        self.sent = 0  # the number of the latest attempt
        self.answered_last = 0  # and of the latest that was answered
        self.failed_last: Request = ("", 0)
        self._records: OrderedDict[Request, Record] = OrderedDict()
        self._recent: deque[tuple[Failure, Request] | None] = deque(maxlen=_UNBROKEN)
        self._unlucky: Request | None = None  # the latest to be answered after a 429
        self._unlucky_at, self._run = -inf, 1
        self._firsts: deque[tuple[int, bool]] = deque(maxlen=1000)  # number, and if it failed

    def failures_of(self, payload: Payload) -> int:
        """How often that request has failed here since it was last answered."""
        if not self._records:  # the usual case, which spares the fingerprint
            return 0
        record = self._records.get(request_of(payload))
        return record.failures if record else 0

    def is_singled_out(self, ticket: Ticket, effect: Effect, now: float) -> bool:
        """Whether it failed that way before, and a request sent after that has been answered."""
        record = self._records.get(request_of(ticket.payload))
        if record is None or record.effect is not effect or self.answered_last <= record.since:
            return False
        return effect is not Effect.SLOW_DOWN or record.failures >= _REJECTIONS * self._luck(now)

    def _luck(self, now: float) -> int:
        return self._run if now - self._unlucky_at < _LUCK_LASTS else 1

    def witnesses(self, failure: Failure, tenant: str | None, but: Request | None = None) -> int:
        """How many different requests, lately failed in that way, count against a tenant.

        A failure that needs more witnesses than this one does is none: two hangs prove no key bad.
        """
        latest = [*reversed(self._recent)]
        unbroken = latest.index(None) if None in latest else len(latest)
        requests = {
            request
            for met, request in filter(None, latest[: max(_RECENT, unbroken)])
            if met.effect is failure.effect and met.witnesses <= failure.witnesses
        }
        return weight_against(tenant, (sender for sender, _ in requests - {but}))

    def is_corroborated(self, failure: Failure, request: Request) -> bool:
        """Whether others have lately failed so, or a copy that did has since been answered."""
        return request == self._unlucky or self.witnesses(failure, request[0], but=request) > 0

    def audience(self, failure: Failure, tenant: str, enough: int = 0) -> Audience:
        """Whom the witnesses of that tenant's failure speak for. Its kind says how many suffice."""
        enough = enough or failure.witnesses
        if self.witnesses(failure, None) >= enough:
            return EVERYONE
        return Audience(tenant, self.witnesses(failure, tenant) < enough)

    def failure_share(self) -> float:
        """The share of first attempts that fail while the endpoint still answers.

        Those sent since its latest answer are left out. Failures come back sooner than answers, and
        in an outage they are all that comes back.
        """
        return self._failures(self.answered_last, _SAMPLE) / (_SAMPLE + 1)

    def fails_several(self, may_yet_answer: bool) -> bool:
        """Whether more than one request has lately failed among those that are answered."""
        return self._failures(inf if may_yet_answer else self.answered_last, 5 * _SAMPLE) > 1

    def _failures(self, up_to: float, sample: int) -> int:
        earlier = (failed for number, failed in reversed(self._firsts) if number <= up_to)
        return sum(islice(earlier, sample))

    def answered(self, ticket: Ticket, now: float) -> None:
        if ticket.number > self.answered_last:
            self.answered_last = ticket.number
        self._recent.append(None)
        if not ticket.claim.failures:
            self._firsts.append((ticket.number, False))
        if records := self._records:
            record = records.pop(request := request_of(ticket.payload), None)
            if record and record.effect is Effect.SLOW_DOWN:
                self._run = max(self._luck(now), min(record.failures, _MOST_LUCK))
                self._unlucky, self._unlucky_at = request, now
            if records and now - next(iter(records.values())).at > _MEMORY:
                records.popitem(last=False)

    def first_attempt_failed(self, ticket: Ticket) -> None:
        self._firsts.append((ticket.number, True))

    def failed(self, request: Request, failure: Failure, is_witness: bool, now: float) -> None:
        before, effect = self._records.pop(request, None), failure.effect
        since = before.since if before and before.effect is effect else self.sent
        self._records[request] = Record(effect, since, now, before.failures + 1 if before else 1)
        self.failed_last = request
        if len(self._records) > _REMEMBERED:
            self._records.popitem(last=False)
        if is_witness:
            self._recent.append((failure, request))

    def recovered(self) -> None:
        """The failures so far are no evidence about the endpoint as it is now."""
        self._recent.clear()
