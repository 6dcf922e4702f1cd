"""The decision of one call: where it goes next, and when it gives up.

A call's models are the one it asked for, that model's fallbacks, and then theirs. It goes to the
first that can take it soon, and failing that waits at the one that can take it soonest. A model
drops out when its retries are spent, or when it fails in a way that no retry mends. A fallback that
the call's tenant may not use is passed over, and its own fallbacks still count.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from math import inf
from random import Random

from msgspec import Struct

from ..admission.outlook import Outlook
from ..backoff import backoff
from ..config import Policy
from ..failures.errors import Again, AgentError, ErrorKind
from ..fallback import FallbackConfig
from ..health.health import PROBE_GAP
from ..limits.limiter import EPSILON
from ..limits.overload import LONG_PAUSE, LONGEST_WAIT
from ..outcome import Outcome
from ..ticket import Demand, Payload
from .choice import Option, choose, choose_in_order
from .refusals import refusal
from .retries import MOST_TRIES, Progress
from .revocation import Revocation
from .routes import FEW, Replica, Routes

_FALLBACK_DELAY = 60.0  # background work waits this long for its own model to get over an outage
_STAY_HOME = 2.0  # a session waits this long for its own replica
_MOMENT = 0.25  # an endpoint that looks free has this long to take a call that has waited enough
_REVIEW_GAP = 0.03  # for each call in a queue, so that a longer one is reviewed at no higher rate


class Route(Struct, frozen=True):
    endpoint: Replica
    delay: float  # expected, in all
    backoff: float  # to sit out before joining the queue
    is_retry: bool
    has_choice: bool
    review_at: float  # route again then, if still waiting
    leave_at: float


class Plan:
    revocation: Revocation | None = None
    withheld: Collection[str] = ()  # models whose general fallbacks it may not use, for now
    _allowed: list[str] | None = None  # its tenant's `models`
    _lots: dict[str, float] | None = None  # by endpoint, where weights are stated

    def __init__(
        self,
        routes: Routes,
        model: str,
        policy: Policy,
        demand: Demand,
        fallbacks: list[str] | None,
        home: str | None,
        rng: Random,
    ) -> None:
        self.routes = routes
        self.model = self._asked = model
        self.policy = policy
        self.demand = demand
        self.payload: Payload  # set by the call
        self.home = home
        self.progress: defaultdict[str, Progress] = defaultdict(Progress)
        self.refusals: dict[Replica, AgentError] = {}  # why each was ruled out, at the end
        self.running: list[Replica] = []  # with an attempt that it has not heard the end of
        # Those of them that may take a hedge too, each with when it went down.
        self.repeatable: dict[Replica, float] = {}
        self._fallbacks = fallbacks
        self._rng = rng
        self._not_before: dict[str, float] = {}  # by endpoint, after a failure that used a retry
        self._rejected_until: dict[str, float] = {}  # and after a 429
        self._waiting_since = demand.began
        if demand.tenant:
            self._allowed_models()

    # What the call may use.

    @property
    def revoked(self) -> AgentError | None:
        return self.revocation.error if self.revocation else None

    def may_use(self, model: str) -> bool:
        """Whoever made the call has checked the model that it asked for."""
        if model == self._asked:
            return True
        allowed = self._allowed_models()
        return allowed is None or model in allowed

    def _allowed_models(self) -> list[str] | None:
        """A tenant that has left the config keeps its last list, or leaving would widen it."""
        if (tenant := self.routes.tenants.get(self.demand.tenant or "")) is not None:
            self._allowed = tenant.models
        return self._allowed

    # Where the call belongs.

    def prefer(self, endpoints: list[Replica]) -> None:
        """Stay with one of these replicas as a session would, unless that is so already."""
        endpoints = [each for each in endpoints if each.config.enabled] or endpoints
        if endpoints and all(each.name != self.home for each in endpoints):
            is_weighted = endpoints[0].config.model in self.routes.weighted
            chosen = min(endpoints, key=self._lot) if is_weighted else self._rng.choice(endpoints)
            self.home = chosen.name

    def _lot(self, endpoint: Replica) -> float:
        """Among any replicas, each has the lowest with a chance in proportion to its weight.

        It is drawn once, or a call that is routed again would favour those that never make it wait.
        """
        lots = self._lots = self._lots or {}
        if endpoint.name not in lots:
            lots[endpoint.name] = self._rng.expovariate(endpoint.config.weight)
        return lots[endpoint.name] if endpoint.config.enabled else inf

    def _by_lot(self, model: str, now: float) -> list[Replica]:
        """Only a conversation follows its cache. A shared prefix would take all its calls along."""
        replicas, index = self.routes.replicas[model], self.routes.index
        if not (self.home or self._lots) and index.is_next_turn(self.demand, self.payload, now):
            homes = index.homes(self.demand, self.payload, now)
            self.prefer([each for each in replicas if each.name in homes])
        # Load counts for nothing here, so it would not lead calls away from one that hangs.
        return sorted(replicas, key=lambda each: (each.is_silent(now), self._lot(each)))

    @property
    def reach_key(self) -> tuple[object, ...]:
        """The same for the plans that have the same `reach`."""
        allowed, own = self._allowed_models(), self._fallbacks
        confined = None if allowed is None else (self._asked, *allowed)
        return self.routes, self.model, confined, type(own), *(own or ())

    def reach(self) -> list[Replica]:
        """Every endpoint that any failure could send the call to, with its own model's first."""
        models = filter(self.may_use, self._fallback().reach(self.model))
        return [each for model in models for each in self.routes.replicas.get(model, ())]

    def keep_to(self, is_allowed: Callable[[Replica], bool]) -> None:
        """Use only these endpoints, starting at the first of the call's models that has one."""
        replicas = self.reach()
        if allowed := [each for each in replicas if is_allowed(each)]:
            self.model = allowed[0].config.model
            self.prefer([each for each in allowed if each.config.model == self.model])
            self._not_before |= {each.name: inf for each in replicas if each not in allowed}

    # What happened.

    def failed(self, endpoint: Replica, outcome: Outcome, error: AgentError, now: float) -> None:
        progress, name = self.progress[endpoint.config.model], endpoint.name
        again = progress.failed(outcome, error, now)
        # The endpoint may see no reason to pause, and then the call waits by itself.
        asked = min(error.wait_hint or 0.0, LONGEST_WAIT)
        if again is Again.FALLBACK:
            overflow = self.routes.config.retry_policy.context_overflow
            progress.is_spent |= not progress.shrink(overflow, self.demand.output_limit)
        elif again is not Again.QUEUE:
            self._waiting_since = now
            wait = max(asked * progress.was_own, self._backoff(endpoint, progress.failures, now))
            self._not_before[name] = now + wait if again is Again.RETRY else inf
        elif progress.was_own:
            wait = backoff(progress.own_rejections, 0.25, 15.0, rng=self._rng)
            self._rejected_until[name] = now + max(asked, wait)
        elif asked:
            self._rejected_until[name] = now + asked
        progress.is_spent |= progress.overloads > self.policy.max_consecutive_overload_retries

    def _backoff(self, endpoint: Replica, failures: int, now: float) -> float:
        left = self.routes.fallback.num_retries - failures
        wait = backoff(failures, 0.25, 8.0 if left >= 0 else 2.0, rng=self._rng)
        is_waited_for = self.fallback_delay and endpoint.config.model == self.model
        if is_waited_for and left >= 0 and len(self._models(now)) > 1:
            # The retries are spread over that time, or a short outage would use them all.
            return max(wait, 0.75 * self.fallback_delay * 0.25**left)
        return wait

    @property
    def fallback_delay(self) -> float:
        """How long the call's own model may be down before a fallback answers for it."""
        can_wait = self.policy.spill_after >= _FALLBACK_DELAY
        return min(_FALLBACK_DELAY, self.demand.timeout / 4) if can_wait else 0.0

    def mended(self, endpoint: Replica, error: AgentError) -> None:
        """A hook has dealt with the failure, which earns another try even if no retry is left."""
        progress = self.progress[endpoint.config.model]
        progress.error, progress.overloads = error, 0
        progress.failures = min(progress.failures + 1, self.routes.fallback.num_retries)

    def fixed(self, endpoint: Replica) -> None:
        """The request has been changed to suit the endpoint, so it goes back there at no cost."""
        self.running.remove(endpoint)
        self.home = endpoint.name
        self.progress.setdefault(endpoint.config.model, Progress())  # it counts as a fallback tried

    def waited_elsewhere(self, seconds: float) -> None:
        """A wait for its tenant's limits is no reason to leave a model."""
        self._waiting_since += seconds

    def rule_out(self, endpoint: Replica, error: AgentError) -> None:
        self._not_before[endpoint.name] = inf
        self.progress[endpoint.config.model].error = error

    def hedge_after(self, now: float, suspect_silence: float = inf) -> float:
        """The silence from now on, after which to start the next route beside an attempt.

        A probe's endpoint is suspect already, so there `suspect_silence` is long enough.
        """
        silence = self.policy.hedge_after or (self.demand.deadline - now) / 2
        if suspect_silence < silence < inf and self.routes.tuning.probe_hedges:
            silence = suspect_silence
        return silence if silence > 0.01 else 0.01

    def is_last_resort(self, endpoint: Replica, now: float) -> bool:
        """Whether no other endpoint that may take the call is healthy."""
        others = (
            each for model in self._models(now) for each in self.routes.replicas.get(model, ())
        )
        return not any(
            each is not endpoint and each.is_healthy and self._not_before.get(each.name) != inf
            for each in others
        )

    # What next.

    def first_choice(self, now: float) -> Replica:
        """Where a first attempt tries to go at once. Only if it cannot are the waits worked out."""
        routes, demand, payload = self.routes, self.demand, self.payload
        replicas = routes.replicas[self.model]
        if len(replicas) == 1:
            return replicas[0]
        drawn = self._by_lot(self.model, now) if self.model in routes.weighted else None
        if self.home and (home := routes.by_name.get(self.home)) in replicas:
            return home
        if drawn:
            return drawn[0]
        some = routes.candidates(self.model, demand, payload, self._rng, now)
        options = [Option(each, each.glance(demand, payload, now)) for each in some]
        return choose(options, self._rng).endpoint

    def route(self, now: float, current: Replica | None = None) -> Route | AgentError:
        """Where the call should wait now, given that it waits at `current`, or why it fails."""
        route = self.revoked or self._route(now, current)
        while isinstance(route, Route) and route.delay and route.endpoint is not current:
            if (fault := self.payload.fault_at(route.endpoint.name)) is None:
                break
            self.rule_out(route.endpoint, fault)  # now, and not at the end of a wait
            route = self._route(now, current)
        return route

    def _route(self, now: float, current: Replica | None) -> Route | AgentError:
        spill_in = min(
            self.policy.spill_after - (now - self._waiting_since), (self.demand.deadline - now) / 4
        )
        models = self._models(now)
        # A wait for a warm replica must not send the call to a fallback.
        patience = spill_in if len(models) > 1 else self.demand.deadline - now
        choices: list[Option] = []
        stays_until = inf
        for model in models:
            if best := self._best_of(model, current, patience, now):
                # To join a queue that never drains would only send some later call to the fallback.
                stood = 0.0 if best.endpoint is current else best.outlook.standing
                prompt = best.delay - best.backoff < max(spill_in - stood, EPSILON)
                is_down = best.is_down
                if is_down and self.fallback_delay and best.down_since > -inf:
                    # It also waits for one probe, as the failures may have been others' own.
                    probed_by = self.demand.began + PROBE_GAP + _MOMENT
                    until = max(best.down_since + self.fallback_delay, probed_by)
                    is_down, stays_until = now >= until, until if now < until else stays_until
                if prompt and not is_down and best.backoff < (self.demand.deadline - now) / 4:
                    choices = [best]
                    break
                choices.append(best)
        if not (choices or self.running or self.routes.fallback.has_set_retries):
            # With nowhere else to go, an endpoint that sheds some calls is worth more tries.
            shed = (each for each in models if self.progress.get(each, _FRESH).was_shed)
            choices += filter(None, (self._best_of(each, current, 0.0, now, True) for each in shed))
        if not choices:
            return self._give_up(models, now)
        best = choose_in_order(choices)
        endpoint = best.endpoint
        has_choice = len(models) > 1 or len(self.routes.replicas[endpoint.config.model]) > 1
        review_at = leave_at = best.give_up_at
        if has_choice:
            # Ever less often, so that a long queue costs little, and spread so that it trickles.
            span = max(1.0, now - self._waiting_since, best.outlook.queued * _REVIEW_GAP)
            later = span * self._rng.uniform(0.1, 0.5)
            is_one_of_many = len(self.routes.replicas[endpoint.config.model]) > FEW
            if is_one_of_many and (len(models) == 1 or spill_in == inf):  # their queues even out
                later, spill_in = max(3 * later, min(best.delay, LONG_PAUSE)), inf
            review_at = min(
                review_at, stays_until, now + (spill_in if 0 < spill_in < inf else later)
            )
            leave_at = min(leave_at, now + min(max(spill_in, best.delay), LONG_PAUSE))
        # The retry budget protects a failing endpoint. A doomed request must not drain it.
        is_retry = endpoint.name in self._not_before or endpoint in self.running
        progress = self.progress.get(endpoint.config.model, _FRESH)
        own_wait = self._rejected_until.get(endpoint.name, now) - now
        if own_wait <= best.outlook.pause_wait + EPSILON:  # It can sit that out in the queue.
            own_wait = 0.0
        return Route(
            endpoint,
            best.delay,
            max(best.backoff, own_wait),
            is_retry and (progress.was_shed or not progress.was_own),
            has_choice,
            max(review_at, now + 0.001),
            leave_at,
        )

    def _fallback(self) -> FallbackConfig:
        fallback, own = self.routes.fallback, self._fallbacks
        return fallback if own is None else fallback.for_call(self.model, own)

    def _models(self, now: float) -> list[str]:
        fallback, models = self._fallback().without(self.withheld), [self.model]
        for model in models:
            error = self.progress[model].error if model in self.progress else None
            if not self._may_leave(model, error, now) and self.may_use(model):
                continue
            targets = fallback.get_fallbacks(model, error.kind if error else ErrorKind.OTHER)
            models += (target for target in dict.fromkeys(targets) if target not in models)
        models = [*filter(self.may_use, models)]
        tried = {self.model, *self.progress, *(each.config.model for each in self.running)}
        if len(tried) > fallback.max_fallbacks:
            return [model for model in models if model in tried]
        return models

    def _may_leave(self, model: str, error: AgentError | None, now: float) -> bool:
        """A class that may be dropped under overload leaves a model only for other faults."""
        if self.policy.fallback_on_overload_exhaustion:
            return True
        if error:
            return error.failure.type != "overload"
        outlooks = self._outlooks(model, now).values()
        causes = (each.circuit_cause for each in outlooks if not each.is_disabled)
        return all(cause and cause.failure.type != "overload" for cause in causes)

    def _outlooks(self, model: str, now: float) -> dict[Replica, Outlook]:
        replicas = self.routes.replicas.get(model, ())
        return {each: each.outlook(self.demand, self.payload, now) for each in replicas}

    def _best_of(
        self,
        model: str,
        current: Replica | None,
        patience: float,
        now: float,
        is_extra: bool = False,
    ) -> Option | None:
        progress = self.progress.get(model, _FRESH)
        tries = progress.failures + sum(each.config.model == model for each in self.running)
        if progress.is_spent or (tries > self.routes.fallback.num_retries and not is_extra):
            return None
        if is_extra and (tries >= MOST_TRIES or not self.routes.tuning.extra_tries):
            return None
        replicas, is_weighted = self.routes.replicas.get(model, []), model in self.routes.weighted

        def best_of(some: Iterable[Replica]) -> Option | None:
            options = []
            for each in dict.fromkeys(some):
                option = self._option(each, progress, each is current, now)
                if option is None or (is_extra and not option.outlook.sheds_others):
                    continue
                is_home = each.name == self.home and not (option.is_down or option.backoff)
                if is_home and option.delay < _STAY_HOME - (now - self._waiting_since):
                    return option
                options.append(option)
            if not options:
                return None
            return choose_in_order(options) if is_weighted else choose(options, self._rng, patience)

        if len(replicas) < 2:
            return best_of(replicas)
        if is_weighted:
            drawn = (replicas := self._by_lot(model, now))[:FEW]
        else:
            drawn = self.routes.candidates(model, self.demand, self.payload, self._rng, now)
        known = (self.routes.by_name.get(self.home or ""), current)
        some = [each for each in known if each in replicas] + drawn
        best = best_of(some) if len(replicas) > FEW else None
        # Their queues even out. But one that waits with no queue is a sign that another is idle.
        if best and not (best.is_down or best.backoff) and (best.outlook.queued or not best.delay):
            return best
        return best_of(some + replicas)

    def _option(
        self, endpoint: Replica, progress: Progress, is_current: bool, now: float
    ) -> Option | None:
        outlook = endpoint.outlook(self.demand, self.payload, now)
        rest = max(0.0, self._not_before.get(endpoint.name, now) - now)
        is_racing = endpoint in self.running
        if rest == inf or outlook.is_disabled or outlook.too_large:
            return None
        if outlook.is_full and not is_current:
            return None
        if is_racing and endpoint not in self.repeatable:
            return None
        models = (each.config.model for each in self.running if not is_racing)
        if endpoint.config.model in models and endpoint.is_behind((self._waiting_since + now) / 2):
            return None  # a hedge would only slow it further

        pause = max(outlook.pause_wait, self._rejected_until.get(endpoint.name, now) - now)
        blocked, is_open = max(pause, outlook.circuit_wait), outlook.circuit_wait > 0
        cause = outlook.circuit_cause if is_open and not outlook.is_probing else None
        if cause and not cause.retryable:
            return None  # no wait fixes a bad key or a spent quota
        delay = max(blocked, outlook.backlog)
        last_start = self.demand.last_start(outlook.latency)
        # Calls that are under way and not yet late count as answering.
        heard_at = outlook.answered_at + outlook.latency * bool(outlook.in_flight)
        give_up_at = min(last_start, max(self._waiting_since, heard_at) + self.policy.max_wait)
        soonest = now + max(blocked if cause else pause, outlook.least_wait)
        if max(soonest, now + rest) > last_start:
            return None
        if soonest >= give_up_at:
            if delay > 0 or is_current:
                return None
            give_up_at = min(last_start, now + rest + _MOMENT)

        timed_out_here = endpoint.name in self._not_before and (
            progress.error is not None and progress.error.subtype == "timeout"
        )
        down_since = min(
            outlook.down_since,
            progress.failing_since if timed_out_here else inf,
            self.repeatable[endpoint] if is_racing else inf,
            -inf if pause > LONG_PAUSE else inf,
        )
        if is_current:  # on average it is half-way through the queue, and would lose its place
            delay = max(blocked, delay / 2)
        is_down = down_since < inf or blocked > LONG_PAUSE
        delay, down_since = max(delay, rest), min(down_since, now)
        return Option(endpoint, outlook, is_down, delay, rest, give_up_at, down_since)

    def _give_up(self, models: list[str], now: float) -> AgentError:
        """The requested model's error: its own last failure, or why it could not be tried."""
        self.refusals = {
            endpoint: refusal(endpoint.name, outlook)
            for model in models
            if self.progress.get(model, _FRESH).error is None
            for endpoint, outlook in self._outlooks(model, now).items()
        }
        own = self._outlooks(self.model, now)
        error = self.progress.get(self.model, _FRESH).error
        # With no failure, any that are ruled out are those that `keep_to` left out.
        kept = [each for each in own if error or self._not_before.get(each.name) != inf]
        soonest = min(kept or own, key=lambda each: (own[each].is_disabled, own[each].blocked))
        if error is None:
            return refusal(soonest.name, own[soonest])
        return error.replace(wait_hint=error.wait_hint or own[soonest].blocked or None)


_FRESH = Progress()
