"""How many more jobs a model's endpoints have room for."""

from collections.abc import Callable, Mapping, Sequence
from math import inf

from ...core.telemetry.statistics import EndpointStatistics

_QUEUE = 8  # the runtime finds spare capacity only while a few calls wait for it
_SHORT_PAUSE = 1.0
_COLD = 32  # calls open at an endpoint that has yet to answer one

Tiers = list[list[EndpointStatistics]]  # a model's endpoints, and then each fallback's


def tiers_of(route: Sequence[str], statistics: Mapping[str, EndpointStatistics]) -> Tiers:
    return [[each for each in statistics.values() if each.model == model] for model in route]


def _is_up(endpoint: EndpointStatistics) -> bool:
    return endpoint.state == "closed" and endpoint.retry_after <= _SHORT_PAUSE


def is_down(tiers: Tiers) -> bool:
    return any(tiers) and not any(_is_up(each) for tier in tiers for each in tier)


def sends(tiers: Tiers) -> int:
    return sum(each.requests for tier in tiers for each in tier)


def needs_probe(tiers: Tiers, sends_at_last: int | None, has_canary: Callable[[], bool]) -> bool:
    """Whether a model that is down should get a new job, for its next probe.

    The calls that wait there came with those that failed, and may fail for the same reason. So a
    new job must be in the queue before the circuit picks its probe. With no queue, the first to
    come is the probe, and a canary that is due goes first.
    """
    endpoints = [each for tier in tiers for each in tier]
    soonest = min(each.new_request_wait for each in endpoints)
    if any(each.queued for each in endpoints):
        return soonest <= _SHORT_PAUSE and sends(tiers) != sends_at_last
    return soonest <= 0 and not has_canary()


def room(tiers: Tiers, starting: int, ended: int, retrying: int) -> int:
    """How many more jobs to claim for a model that is up.

    `starting` jobs have yet to make their calls, and `ended` have ended since the last claim.
    The calls of `retrying` jobs wait for the retry budget, which holds back no new call.
    """
    queued, in_flight, earned = 0, 0, inf
    for tier in tiers:
        queued += sum(each.queued for each in tier)
        if any(map(_is_up, tier)):
            in_flight = sum(each.in_flight for each in tier)
            earned = sum(map(_earned, filter(_is_up, tier)))
            break
    waiting = starting + max(0, queued - retrying)
    # Enough to last until the next claim, and to grow by if the endpoints take it all.
    return int(min(earned, max(_QUEUE, 2 * ended, in_flight // 4))) - waiting


def _earned(endpoint: EndpointStatistics) -> float:
    """A server with two slots accepts any number of calls, and only its answers show its size."""
    if endpoint.concurrency_limit is not None:
        return inf
    return _COLD + 3 * endpoint.successes - endpoint.in_flight


def share(free: int, held: int) -> int:
    """The free places that a model may take. It leaves one for every four that it holds.

    Calls to a model that hangs never end, and would otherwise take every place in time.
    """
    return min(free, (4 * free - held + 3) // 5)
