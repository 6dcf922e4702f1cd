"""A frozen picture of one endpoint."""

from math import inf

from msgspec import Struct

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.failures.errors import AgentError
from seawall_machines.prompts.counting import Rule
from seawall_machines.records import Usage
from seawall_machines.ticket import Cost, Demand, Payload


class EndpointStatistics(Struct, frozen=True):
    """One endpoint's state, limits and counts, at one moment."""

    model: str
    state: str  # the circuit: closed, open or half-open; or else disabled
    overload: str  # normal, paused or paced
    in_flight: int
    queued: int
    rate_limit: float | None  # the tightest in force, declared or learned, in requests a second
    concurrency_limit: int | None
    retry_after: float  # until it takes every call
    new_request_wait: float  # until it takes a request that has not failed there
    cause: AgentError | None  # why it is open or paused
    since_answer: float  # seconds; infinite before the first
    consecutive_overloads: int
    usage: Usage
    requests: int = 0
    successes: int = 0
    failures: int = 0  # not counting rate limits
    rate_limited: int = 0
    shed: int = 0  # calls that failed without being sent anywhere
    restarts: int = 0
    limit_group: str | None = None
    queued_tenants: int = 0  # calls with no tenant count as one


class TenantStatistics(Struct, frozen=True):
    """One tenant's calls, at one moment."""

    in_flight: int  # past its limits: sent, or waiting for an endpoint
    queued: int  # waiting for its limits


def statistics_of(endpoint: EndpointState, now: float) -> EndpointStatistics:
    group, health, overload = endpoint.group, endpoint.health, endpoint.group.overload
    counted = group.throttle.counted
    size = max(1.0, counted[Rule.USED] / max(1, counted[Rule.REQUESTS]))
    output = min(size, endpoint.estimates.output)
    limiters = endpoint.limiters + group.limiters
    rate = min(limiter.rate(Cost(1, size - output, output)) for limiter in limiters)
    concurrency = min(endpoint.slots.limit(now), endpoint.config.max_concurrency or inf)
    pause = overload.failed.until - now
    paused_by = overload.cause if pause > 0 else None
    state, wait = health.circuit.state.value, max(health.circuit.wait(now), pause)
    new_wait = endpoint.outlook(Demand(0, now, inf), Payload(), now).blocked
    if not endpoint.config.enabled:
        state, wait, new_wait = "disabled", inf, inf
    return EndpointStatistics(
        endpoint.config.model,
        state,
        overload.state.value,
        endpoint.in_flight,
        endpoint.queued,
        None if rate == inf else rate,
        None if concurrency == inf else int(concurrency),
        wait,
        new_wait,
        health.cause if health.open_for else paused_by,
        now - endpoint.latency.answered_at,
        endpoint.overloads,
        endpoint.usage,
        **endpoint.counters,
        limit_group=endpoint.config.limit_group,
        queued_tenants=len({name for lane in group.lanes_of(endpoint) for name in lane.flows}),
    )
