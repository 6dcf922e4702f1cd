"""What a worker should claim next: from which lanes, and how many jobs from each."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection
from math import inf

import anyio

from seawall_machines.config import policies
from seawall_machines.failures.errors import ValidationError
from seawall_machines.jobs.submission import AGENT

from ...core.calls.runtime import Runtime
from ...stores.jobs import Claim, DeadlineLane, Lane, TenantLane, lane_named, new_token, share_of
from .held import Held, Route
from .probe import Prober
from .room import Tiers, is_down, needs_probe, room, sends, share, tiers_of
from .runner import Runner

logger = logging.getLogger("seawall.workers")

_BATCHES: Route = (AGENT,)
_FOLLOWED = 32  # providers' batches that are polled at once
_BETWEEN_PROBES = 1.0
_PROBED_LANES = 8  # a draw reads thousands of jobs in each


class Claimer:
    def __init__(
        self, runtime: Runtime, runner: Runner, prober: Prober, concurrency: int, lease: float
    ) -> None:
        self.routes: dict[tuple[str | None, str | None], Route] = {}  # by agent and model
        self._runtime, self._runner, self._prober = runtime, runner, prober
        self._concurrency, self._lease = concurrency, lease
        self._planner, self._has_batches = runner.tiers.planner, False
        self._lanes: dict[str, Lane] = {}
        self._unserved: set[str] = set()  # lanes that it cannot run, and has warned of
        self._probed_at: dict[Route, tuple[float, int]] = {}  # the time, and the sends by then

    def claims(self, ready: list[str], jobs: Collection[Held]) -> list[Claim]:
        """`ready` are the lanes with jobs due, and `jobs` are those that the worker holds."""
        statistics = self._runtime.statistics()
        holding, starting, ended = Counter[Route](), Counter[Route](), Counter[Route]()
        retrying = Counter[Route]()
        followed = sum(bool(held.job.submission) for held in jobs) if self._has_batches else 0
        if followed:  # a provider's batch takes no call's place, and must never wait for one
            jobs = [held for held in jobs if not held.job.submission]
        for held in jobs:
            (ended if held.ending else holding)[held.route] += 1
            starting[held.route] += held.is_starting
            retrying[held.route] += held.is_retrying and not held.ending
        free = self._concurrency - holding.total()
        has_rivals = len({each.model for each in self._runtime.config.endpoints.values()}) > 1
        claims = []
        for route, lanes in self._wanted(ready, self._full_shares(jobs, free)).items():
            if route is _BATCHES:
                if followed < _FOLLOWED:
                    claims.append(Claim(lanes, _FOLLOWED - followed, new_token(), self._lease))
                continue
            tiers = tiers_of(route, statistics)
            if is_probe := is_down(tiers):
                limit = int(not starting[route] and self._may_probe(route, tiers, jobs))
            else:
                limit = room(tiers, starting[route], ended[route], retrying[route])
            limit = min(limit, share(free, holding[route]) if has_rivals else free)
            if limit <= 0:
                continue
            for name in (name for name in lanes if self._lanes[name].is_suspect):
                return [Claim([name], 1, new_token(), self._lease)]
            claims.append(
                Claim(
                    lanes[:_PROBED_LANES] if is_probe else lanes,
                    limit,
                    new_token(),
                    self._lease,
                    is_probe,
                )
            )
            free -= limit
        for claim in reversed(claims):  # lanes of one priority take turns
            self._lanes[claim.lanes[0]] = self._lanes.pop(claim.lanes[0])
        return claims

    def _full_shares(self, jobs: Collection[Held], free: int) -> set[int]:
        """Jobs that wait for their tenant's own limits must not take every place."""
        held = Counter(each.job.request.tenant for each in jobs)
        tenants = self._runtime.tenant_statistics() if any(held) else {}
        waiting = (name for name, each in tenants.items() if each.queued and held[name])
        return {share_of(name) for name in waiting if share(free, held[name]) <= 0}

    def _may_probe(self, route: Route, tiers: Tiers, jobs: Collection[Held]) -> bool:
        def has_canary() -> bool:
            running = {held.job.id for held in jobs}
            return any(self._prober.is_next(model, running) for model in route)

        now, (then, sent) = anyio.current_time(), self._probed_at.get(route, (-inf, None))
        if may := now >= then + _BETWEEN_PROBES and needs_probe(tiers, sent, has_canary):
            self._probed_at[route] = (now, sends(tiers))
        return may

    def _wanted(self, lanes: list[str], full_shares: set[int]) -> dict[Route, list[str]]:
        """The lanes with jobs due that this worker can run, by route, the most urgent first."""
        known, ready = self._lanes, set(lanes)
        self._lanes = {name: lane for name, lane in known.items() if name in ready}
        self._lanes |= {name: lane_named(name) for name in ready - known.keys()}
        self._unserved &= ready
        classes = policies(self._runtime.config.retry_policy)
        served = []
        for name, lane in self._lanes.items():
            if isinstance(lane, TenantLane) and lane.share in full_shares:
                continue
            try:
                if lane.request_class not in classes:
                    raise ValidationError(f"unknown request class {lane.request_class!r}")
                target = (lane.agent, lane.model)
                route = self.routes[target] = self._runner.route_of(*target)
                if lane.agent == AGENT and lane.model:
                    route, self._has_batches = _BATCHES, True
                elif isinstance(lane, DeadlineLane) and not self._planner.is_for_calls(name):
                    continue
                served.append((classes[lane.request_class].priority, route, name))
            except ValidationError as error:
                if name not in self._unserved:
                    logger.warning("some jobs are left for another worker: %s", error)
                self._unserved.add(name)
        wanted = defaultdict(list)
        for _, route, name in sorted(served, key=lambda each: -each[0]):
            wanted[route].append(name)
        return wanted
