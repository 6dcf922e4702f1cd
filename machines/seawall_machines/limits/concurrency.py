"""Learning how many calls to keep open at a server that queues and never rejects.

Time is measured for each token, against the calls that met the lightest load. If `n` calls at once
each take `s` times that long, the server is doing `n / s` calls' worth of work, and the limit is
that capacity times the slowdown that its callers can bear.

A provider can also slow down for reasons of its own, and a batching server gets more done the more
it is given. So every deep cut is an experiment, and is undone if it did not help.

A server that is far behind answers almost nothing in time, which leaves no times to compare. That
shows instead in calls that near their deadlines while most older calls are still unanswered. One
tenant's calls may hang by their own fault, so a limit that only they showed holds no other tenant.

A limit holds only for calls like those that it was learned from. If the calls under it stay open
far longer than those did, it lapses, as no answer may come to raise it.
"""

from collections.abc import Sequence
from heapq import heappush, heapreplace
from math import inf, log, sqrt
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from ..records import Usage
from ..ticket import Ticket
from .hold import Hold
from .limiter import Claim, Limiter, Line
from .patience import Patience


class ConcurrencyTuning(Struct, frozen=True):
    reference: int = 12  # The lightest calls kept, enough to even out their differences.
    few: int = 3  # Fewer calls than this cannot stand in each other's way.
    round_size: tuple[int, int] = (6, 64)  # A round is a third of the load, within these bounds.
    work_weight: float = 0.2  # The usual work is a mean over about five rounds.
    congested: float = 1.5  # A slowdown that is too large to be chance, and so sets a limit,
    risky: float = 1.1  # A smaller one will do if the open calls would miss their deadlines,
    heavier: float = 1.3  # provided that the load has grown by this much as well.
    still_delayed: float = 0.1  # Under a limit, this much delay shows that it is still needed.
    least_slowdown: float = 1.2  # A short queue at the server keeps it busy.
    usual_slowdown: float = 4.0  # Callers bear this where no deadline is near,
    most_slowdown: float = 64.0  # and up to this where a heavier load gets more done.
    mixed_slowdown: float = 2.0  # Less where priorities differ, as the server's queue knows none.
    harmless: float = 1.0  # A busy client adds up to this many seconds itself.
    still_harmful: float = 0.5  # A limit is still needed while answers take this share of that.
    mean_share: float = 0.45  # A mean answer should fit in this share of the tightest timeout,
    slow_share: float = 0.75  # and the slowest tenth should begin within this share.
    timeout_lasts: float = 60.0  # After this long, the caller with that timeout has probably gone.
    calm_seconds: float = 30.0  # The limit is lifted after this long without congestion,
    calm_answers: float = 10.0  # and the time of this many answers, for a slow model.
    outlasted: float = 3.0  # Streams that begin promptly need only outlast this many answers.
    late: float = 0.4  # A call that has taken this share of its timeout can show a collapse,
    behind: float = 0.35  # if it saw fewer answers than this share of the calls before it,
    passed: float = 0.1  # and those that it passed are this share of the open calls.
    witnesses: int = 2  # After this many in a row,
    collapse_cut: float = 0.4  # only this share of the open calls is allowed.
    deep_cut: float = 0.9  # A cut to below this share of the load is judged as an experiment,
    lighter: float = 1.5  # by the calls that met a load this many times lighter,
    typical_work: float = 0.8  # once they are nearly as long as usual, as short ones return first.
    least_gain: float = 0.3  # It helped if speed rose by at least this power of the fall in load.
    lost_work: float = 0.85  # If less than this share now gets done, the server batches.


class Sample(NamedTuple):
    lightness: float  # Minus its load, so a heap drops the heaviest, and then the oldest.
    number: int
    seconds: float
    work: float
    ahead: int  # The open calls as it began.

    @property
    def load(self) -> float:
        """The mean of the open calls as it began and as it ended."""
        return -self.lightness


class Point(NamedTuple):
    load: float
    ahead: float  # The load as the calls began, which is all that counts in a queue.
    pace: float  # The seconds for each unit of work.

    @staticmethod
    def of(samples: Sequence[Sample]) -> "Point":
        lightness, _, seconds, work, ahead = map(sum, zip(*samples, strict=True))
        return Point(-lightness / len(samples), ahead / len(samples), seconds / work)


class Concurrency:
    def __init__(self, tuning: ConcurrencyTuning = ConcurrencyTuning()) -> None:
        self.limit = inf
        self.only: str | None = None  # The one tenant whose late calls set it.
        self.answers = 0
        self.patience = Patience()
        self._tuning = tuning
        self._reference: list[Sample] = []
        self._round: list[Sample] = []
        self._usual_work = 0.0
        self._usual_slowdown = tuning.usual_slowdown
        self._congested_at = self._collapsed_at = self._round_at = -inf
        self._witnesses = 0
        self._before_cut: Point | None = None
        self._after_cut: list[Sample] = []
        self._has_helped = False  # Whether the last cut that was judged made answers faster.
        self._tightest, self._tightest_at = inf, -inf
        self._slow = 0.0  # The seconds that a slow answer took, as the limit was last set.
        self._quiet_since = -inf  # Calls have been open since then, and none has ended.
        self._is_prompt = False  # Whether the latest content was of a stream that had not queued.

    @property
    def lapses_at(self) -> float:
        """When the limit lapses, unless a call is answered or runs out of time before then."""
        if self.limit == inf:
            return inf
        tuning = self._tuning
        if self._is_prompt:
            return self._quiet_since + tuning.outlasted * max(tuning.harmless, self._slow)
        return self._quiet_since + tuning.calm_seconds + tuning.calm_answers * self._slow

    def lapse(self) -> None:
        """Start afresh, as the times measured so far say nothing of the calls now open."""
        self.limit, self._before_cut, self._has_helped = inf, None, False
        self._reference, self._round, self._usual_work = [], [], 0.0

    def woke(self, now: float) -> None:
        """Take in a call that was sent while no other was open."""
        self._quiet_since = now

    def content(self, seconds: float, is_stream: bool) -> None:
        """Take in the first content of a call, which came after that long."""
        self._is_prompt = is_stream and seconds < max(self._tuning.harmless, self._slow / 2)

    def note_timeout(self, timeout: float, now: float) -> None:
        if timeout <= self._tightest or now - self._tightest_at > self._tuning.timeout_lasts:
            self._tightest, self._tightest_at = timeout, now

    def unanswered(self, ticket: Ticket, seconds: float, in_flight: int, now: float) -> None:
        """Take in a call that ran out of time, or whose caller left."""
        if seconds > self._tuning.slow_share * min(ticket.demand.timeout, self.patience.seconds):
            self._quiet_since = now
            self._witness(ticket, 0, in_flight, now)

    def answered(
        self,
        ticket: Ticket,
        seconds: float,
        usage: Usage,
        in_flight: int,
        is_mixed: bool,
        now: float,
    ) -> None:
        """Take in an answer. `is_mixed` says that priorities differ."""
        tuning, load = self._tuning, ticket.load
        self.answers += 1
        self._quiet_since = now
        self.patience.answered(now - ticket.demand.began, now)
        if seconds > tuning.late * min(ticket.demand.timeout, self.patience.seconds):
            # Any answer may pass a few calls that were sent just before it.
            self._witness(ticket, tuning.passed * in_flight, in_flight, now)
        else:
            self._witnesses = 0
        if seconds <= 0:
            return
        sample = Sample(-(load + in_flight + 1) / 2, self.answers, seconds, usage.work, load)
        if len(self._reference) < tuning.reference:
            heappush(self._reference, sample)
        elif sample > self._reference[0]:
            heapreplace(self._reference, sample)
        if (load < tuning.few and self.limit == inf) or ticket.sent_at < self._collapsed_at:
            return
        self._round.append(sample)
        least, most = tuning.round_size
        if (size := len(self._round)) >= least and (
            size >= min(most, load / 3) or now - self._round_at > seconds / 2 > tuning.harmless
        ):
            samples, self._round, self._round_at = self._round, [], now
            self._adjust(samples, in_flight, is_mixed, now)

    def _witness(self, ticket: Ticket, margin: float, in_flight: int, now: float) -> None:
        """Cut at once if late calls keep finding that few of those before them were answered."""
        tuning, answers = self._tuning, self.answers - ticket.answers_before
        is_behind = answers < tuning.behind * ticket.load and ticket.load - answers > margin
        self._witnesses = self._witnesses + 1 if is_behind else 0
        if is_behind and self.only != ticket.payload.tenant:
            is_first = self.limit == inf and self._witnesses == 1
            self.only = ticket.payload.tenant if is_first else None
        target = tuning.collapse_cut * in_flight
        is_new = ticket.sent_at > self._collapsed_at
        if self._witnesses >= tuning.witnesses and target >= tuning.few and is_new:
            self._collapsed_at = self._congested_at = now
            self._slow = now - ticket.sent_at
            self.limit, self._round, self._after_cut = min(self.limit, target), [], []
            self._before_cut = Point(in_flight, in_flight, self._late_pace())

    def _late_pace(self) -> float:
        """The pace of a usual call that is as late as the last witness. The rest are no faster."""
        if not (reference := self._reference):
            return inf
        work = fmean(sample.work for sample in reference)
        return max(Point.of(reference).pace, self._slow / work)

    def _adjust(self, samples: list[Sample], in_flight: int, is_mixed: bool, now: float) -> None:
        if self._undo_needless_cut(samples):
            return
        tuning, unloaded, current = self._tuning, self._unloaded(), Point.of(samples)
        work = sum(sample.work for sample in samples) / len(samples)
        weight = tuning.work_weight if self._usual_work else 1
        self._usual_work += (work - self._usual_work) * weight
        # Short answers come back first, and a wait in a queue is the same for short and long.
        latency = unloaded.pace * max(work, self._usual_work)
        delays = [(sample.seconds - unloaded.pace * sample.work) / latency for sample in samples]
        delay = sum(delays) / len(delays)
        doubt = sqrt(sum((each - delay) ** 2 for each in delays)) / len(delays)

        self._slow = slow = sorted(sample.seconds for sample in samples)[int(0.9 * len(samples))]
        share = min(tuning.mean_share / latency, tuning.slow_share * (1 + delay) / slow)
        timeout = min(self._tightest, self.patience.seconds)
        # The reference may itself have been slowed, so go below its load while cuts help.
        in_time = max(0.0 if self._has_helped else tuning.least_slowdown, timeout * share)
        has_time, capacity = in_time > 2, current.load / (1 + delay)
        wanted = tuning.mixed_slowdown if is_mixed else self._usual_slowdown
        bearable = min(max(wanted, tuning.harmless / latency), in_time)
        calm = tuning.calm_seconds + tuning.calm_answers * latency
        if self.limit == inf:
            enough = tuning.risky if in_flight > capacity * in_time else tuning.congested
            is_heavier = current.ahead > tuning.heavier * unloaded.ahead
            congested = 1 + delay - 2 * doubt > enough and is_heavier
        else:
            congested = delay > tuning.still_delayed or in_time < 1 + delay
        harmless = tuning.harmless * (1 if self.limit == inf else tuning.still_harmful)
        if congested and 1 + delay > min(harmless / latency, in_time / 2):
            self._congested_at = now
            target = max(2.0, capacity * bearable + 0.5)
            self.only = None if self.limit == inf else self.only
            self.limit = target if self.limit == inf else sqrt(self.limit * target)
            is_deep = self.limit < tuning.deep_cut * current.load or in_time < 1
            before = self._before_cut
            if is_deep and (before is None or current.load > tuning.deep_cut * before.load):
                self._before_cut, self._after_cut = current, []
            if self._before_cut and not self._has_helped:  # A timid cut would show nothing.
                self.limit = min(self.limit, self._light(self._before_cut))
        elif has_time and now - self._congested_at > calm:
            self.limit, self._before_cut, self._has_helped = inf, None, False
        else:
            self.limit = max(self.limit, current.load * min(2.0, bearable) + 1)

    def _unloaded(self) -> Point:
        # At a server with very few slots, most of the reference has itself queued.
        whole, lightest = Point.of(self._reference), Point.of(sorted(self._reference)[-3:])
        return lightest if whole.pace > self._tuning.congested * lightest.pace else whole

    def _light(self, before: Point) -> float:
        """The heaviest load by which a cut is judged."""
        return max(2.0, before.load / self._tuning.lighter)

    def _undo_needless_cut(self, samples: list[Sample]) -> bool:
        before, tuning = self._before_cut, self._tuning
        if before is None:
            return False
        light = self._light(before)
        self._after_cut += [each for each in samples if max(each.load, each.ahead) <= light]
        count, work = len(self._after_cut), sum(each.work for each in self._after_cut)
        if count < 2 * tuning.reference or work < tuning.typical_work * count * self._usual_work:
            return False
        after, latest = Point.of(self._after_cut), self._after_cut[-tuning.reference :]
        self._before_cut, self._after_cut = None, []
        if log(before.pace / after.pace) < tuning.least_gain * log(before.load / after.load):
            # Fewer calls were no faster, so this is simply how fast the endpoint now is.
            self._reference = sorted(latest)
            self.limit = max(self.limit, before.load) if self._has_helped else inf
            self._has_helped = False
            return True
        self._has_helped = True
        if after.load / after.pace < tuning.lost_work * before.load / before.pace:
            self._usual_slowdown = min(tuning.most_slowdown, 2 * self._usual_slowdown)
        return False


class Slots(Limiter):
    """The least of a declared limit, a learned one, and a passing hold."""

    def __init__(self) -> None:
        self.declared = inf
        self.unlearn()

    def unlearn(self) -> None:
        self.learned = Concurrency()
        self._cap, self._held = inf, Hold()

    def hold(self, cap: float, until: float, tenant: str | None = None) -> None:
        self._cap = cap
        self._held.extend(tenant, until)

    def only(self, now: float) -> str | None:
        held = self._held.only(now)
        return self.learned.only if held is None and self.learned.limit < inf else held

    def limit(self, now: float, tenant: str | None = None) -> float:
        """For that tenant, or else the least for any."""
        learned, held = self.learned.limit, self._held
        if learned < inf:
            is_spared = tenant is not None and self.learned.only not in (None, tenant)
            learned = inf if is_spared or now >= self.learned.lapses_at else learned
        is_held = now < held.until and (tenant is None or now < held.until_for(tenant))
        return min(self.declared, learned, self._cap if is_held else inf)

    def wait(self, claim: Claim, now: float) -> float:
        tenant = claim.demand.tenant or ""
        if claim.in_flight + claim.cost.slots <= self.limit(now, tenant):
            return 0.0
        until = self._held.until_for(tenant)
        return until - now if now < until else inf

    def take(self, claim: Claim, now: float) -> None:
        learned = self.learned
        learned.note_timeout(claim.demand.timeout, now)
        if not claim.in_flight:
            learned.woke(now)
        elif learned.limit < inf and now >= learned.lapses_at:
            learned.lapse()

    def backlog(self, claim: Claim, line: Line, now: float) -> float:
        if (limit := max(1.0, self.limit(now, claim.demand.tenant or ""))) == inf:
            return 0.0
        return (claim.in_flight + line.ahead + 1 - limit) / limit * (line.latency or 1.0)
