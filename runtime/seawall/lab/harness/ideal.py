"""What is attainable: the same arrivals, sent by a client that knows every provider's behaviour.

That client never wastes a call. It sends the highest class first, at the first moment when any
endpoint that may answer is up and has room, and drops a call once it can't be in time. Faults that
strike at random cost it nothing, and there is no noise. It can't tell short answers from long, so
each call uses up the mean output and slot time of its load. It meets each limit as that provider
counts it, and what a prompt repeats is in the cache of an endpoint that has seen it, however
small that cache is.
"""

from bisect import bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from math import inf
from statistics import fmean

from msgspec import Struct

from seawall_machines.config import Config, policies

from ...providers.apis.messages.from_common import DEFAULT_MAX_TOKENS
from ..simulator.behaviour import Behaviour, Limit
from ..simulator.meters import Account, Charge, Meter, room
from ..simulator.prompts import CACHE_LIFETIME
from ..simulator.vendors import Tokens, vendor_of
from .loads import Call, Sessions
from .scenario import Scenario

SLOT_TIME = "slot time"


def _max_tokens(dialect: str, call: Call) -> int | None:
    given: int | None = call.load.params.get("max_completion_tokens") or call.max_tokens
    return given or (DEFAULT_MAX_TOKENS if dialect == "anthropic" else None)


def output_tokens(behaviour: Behaviour, dialect: str, call: Call) -> int:
    """The length of the call's answer, with its reasoning."""
    effort, quantile = call.load.params.get("reasoning_effort"), call.quantile
    wanted = call.output_tokens or behaviour.length(quantile) + behaviour.thinking(quantile, effort)
    return min(wanted, _max_tokens(dialect, call) or wanted)


class _Mean(Struct):
    """A load's mean call. Times are seconds on an idle server."""

    output: float
    work: float
    prefill: float

    @classmethod
    def of(cls, behaviour: Behaviour, dialect: str, calls: Sequence[Call]) -> "_Mean":
        output = fmean(output_tokens(behaviour, dialect, call) for call in calls)
        caches = vendor_of(behaviour).caching != "never"
        read = fmean(call.prompt_tokens - caches * call.repeated for call in calls)
        return cls(output, behaviour.work(read, output), behaviour.prefill(read))


def _slot_time(
    behaviour: Behaviour, own: _Mean, every: list[_Mean], allowed: float
) -> list[Charge]:
    """What a call takes from a server that runs only so many at once, or slows as more run."""
    running = min(behaviour.slots or inf, behaviour.max_concurrency or inf)
    if (each_more := own.prefill + own.work * behaviour.batch_slowdown) > 0:
        # The largest batch in which a mean answer is in time.
        running = min(running, max(1 + (allowed - own.work - own.prefill) / each_more, 1))
    if not own.work or running == inf:
        return []
    speed = running / behaviour.slowdown(running)  # seconds of work a second
    # All loads share one meter, so they must agree on its size.
    size = max(speed * (mean.work + mean.prefill * speed) for mean in every)
    cost = own.work + own.prefill * speed
    return [Charge(SLOT_TIME, Limit(speed, burst=max(size, cost)), cost, cost)]


class _Endpoint:
    def __init__(
        self,
        behaviour: Behaviour,
        dialect: str,
        account: Account,
        loads: Sequence[Sequence[Call]],
        known_means: dict[str, list[_Mean]],
    ) -> None:
        self._edges, behaviours = zip(*behaviour.timeline(), strict=True)
        self._vendors = [vendor_of(each) for each in behaviours]
        self._dialect = dialect
        self.account = account
        self._slots = Meter()
        self._cache: dict[object, tuple[int, float]] = {}  # by prefix: tokens, and when
        self._by_load: list[list[tuple[_Mean, list[Charge]]]] = []  # for each phase
        for each in behaviours:
            if (key := f"{dialect} {each}") not in known_means:  # replicas are alike
                known_means[key] = [_Mean.of(each, dialect, calls) for calls in loads]
            means = known_means[key]
            allowed = (calls[0].due - calls[0].at - each.round_trip for calls in loads)
            self._by_load.append(
                [(m, _slot_time(each, m, means, a)) for m, a in zip(means, allowed, strict=True)]
            )

    def quickest(self, call: Call) -> float:
        """The least time that the call can take here, in any phase."""
        return min(self._latency(phase, call, -inf) for phase in range(len(self._edges)))

    def wait(self, load: int, call: Call, now: float) -> float:
        """Seconds until the call could be sent here, or until that should be asked again."""
        phase = bisect_right(self._edges, now) - 1
        change = self._edges[phase + 1] - now if phase + 1 < len(self._edges) else inf
        behaviour = self._vendors[phase].behaviour
        down = behaviour.fail_share + behaviour.hang_share >= 1
        if down or now + self._latency(phase, call, now) > call.due:
            return max(change, 1e-6)
        wait = 0.0
        for charge, meter in self._charges(phase, load, call, now):
            if meter.remaining(charge.limit, now) < charge.need - 1e-6:
                refill = inf
                if charge.need <= room(charge.limit):
                    refill = min(meter.wait(charge.limit, charge.need), meter.next_change - now)
                # Output that is still being written keeps its meter just short, for many steps.
                wait = max(wait, min(refill, change), 0.01 if charge.produced else 1e-6)
        return wait

    def send(self, load: int, call: Call, now: float) -> float:
        """The time of the answer."""
        phase = bisect_right(self._edges, now) - 1
        behaviour = self._vendors[phase].behaviour
        end = now + self._latency(phase, call, now)
        for charge, meter in self._charges(phase, load, call, now):
            meter.take(charge.cost)
            if charge.settlement:
                meter.spread(charge.settlement, end, end)
            if charge.produced:
                output = output_tokens(behaviour, self._dialect, call)
                writing = behaviour.work(0, output) - behaviour.work(0, 0)
                meter.spread(output, end - writing, end)
        for name, tokens in call.prefixes():
            self._cache[name] = tokens, now
        return end

    def _cached(self, phase: int, call: Call, now: float) -> int:
        longest = 0
        for name, _ in call.prefixes():
            tokens, used = self._cache.get(name, (0, 0))
            if now <= used + CACHE_LIFETIME:
                longest = max(longest, tokens)
        return self._vendors[phase].cache_read(longest)

    def _latency(self, phase: int, call: Call, now: float) -> float:
        behaviour = self._vendors[phase].behaviour
        read = call.prompt_tokens - self._cached(phase, call, now)
        work = behaviour.work(read, output_tokens(behaviour, self._dialect, call))
        return behaviour.round_trip + behaviour.prefill(read) + work

    def _charges(self, phase: int, load: int, call: Call, now: float) -> list[tuple[Charge, Meter]]:
        mean, slot_time = self._by_load[phase][load]
        cached, most = self._cached(phase, call, now), _max_tokens(self._dialect, call)
        charges = self._vendors[phase].charges(
            Tokens(call.prompt_tokens, cached, mean.output, most)
        )
        limits = [(charge, self.account[charge.unit]) for charge in charges]
        return limits + [(charge, self._slots) for charge in slot_time]


def _routes(
    scenario: Scenario, config: Config, loads: Sequence[Sequence[Call]]
) -> list[list[_Endpoint]]:
    """For each load, the endpoints that may answer: its model's first, and the quickest first."""
    accounts: dict[str, Account] = defaultdict(Account)
    means: dict[str, list[_Mean]] = {}
    by_model: dict[str, list[_Endpoint]] = defaultdict(list)
    for name, endpoint in config.endpoints.items():
        if not endpoint.enabled:
            continue
        behaviour = scenario.providers[name]
        account = accounts[behaviour.account] if behaviour.account else Account()
        by_model[endpoint.model] += [_Endpoint(behaviour, endpoint.dialect, account, loads, means)]
    return [
        [
            way
            for model in config.fallback.chain(config.model_of(calls[0].load.model))
            for way in sorted(by_model[model], key=lambda way: way.quickest(calls[0]))
        ]
        for calls in loads
    ]


def ideal_answers(
    scenario: Scenario, config: Config, calls: Sequence[Call]
) -> Iterator[tuple[Call, float]]:
    """Each call that can be answered in time, and when."""
    classes, sessions = policies(config.retry_policy), Sessions(calls, scenario.duration)
    by_load: dict[int, list[Call]] = {}
    for call in sorted(calls, key=lambda call: -classes[call.load.request_class].priority):
        by_load.setdefault(id(call.load), []).append(call)
    loads = list(by_load.values())
    routes = _routes(scenario, config, loads)
    queues = [deque(call for call in each if not call.turn) for each in loads]
    now = 0.0
    while now < inf:
        wake = inf
        awaited: dict[int, float] = {}  # accounts kept for a priority, or a cheaper call would win
        for load, (queue, ways) in enumerate(zip(queues, routes, strict=True)):
            priority = classes[loads[load][0].load.request_class].priority
            while queue and (call := queue[0]).at <= now:
                wait, best = inf, ways[0]
                for way in ways:
                    kept = awaited.get(id(way.account), priority) > priority
                    if (here := max(way.wait(load, call, now), wake - now if kept else 0)) < wait:
                        wait, best = here, way
                        if not wait:
                            break
                if wait and any(now + wait + way.quickest(call) <= call.due for way in ways):
                    wake = min(wake, now + wait)
                    awaited.setdefault(id(best.account), priority)
                    break
                queue.popleft()
                if not wait:
                    yield call, (answered := best.send(load, call, now))
                    if turn := sessions.after(call, answered):
                        insort(queue, turn, key=lambda call: call.at)
            if queue and queue[0].at > now:
                wake = min(wake, queue[0].at)
        now = wake
