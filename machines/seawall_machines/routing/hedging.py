"""Whether an attempt that is still silent should be hedged, and where the hedge may go.

A hang looks just like a long answer, and a hedge of a long answer is paid for twice. Few answers
are long, but where they are uneven those few hold much of the bill. So until a hedge has shown that
calls do hang, a silence is suspect only once it is rare by both counts, of calls and of work. With
no answer to go by, it is suspect once the providers' own SDKs would have given up.
"""

from collections.abc import Sequence
from math import exp, inf, log
from statistics import NormalDist

from msgspec import Struct

from ..admission.endpoint import EndpointState
from ..ticket import Ticket

SHORTEST = 3.0  # seconds of silence; a hiccup of the network is no hang
_FIRST_WAIT = 25.0  # the least wait, which shrinks as answers of its kind come in
_QUANTILE = 0.98
_DEVIATIONS = NormalDist().inv_cdf(_QUANTILE)
# The OpenAI and Anthropic SDKs give an answer ten minutes. Anthropic's expects a long one to take
# an hour for 128,000 tokens.
_SDK_TIMEOUT, _SDK_SPEED = 600.0, 128_000 / 3600


class Advice(Struct, frozen=True, gc=False):
    is_hedged: bool
    look_in: float  # seconds until the question is worth asking again
    # None if the hedge must go elsewhere. Otherwise infinite if the endpoint is well.
    down_since: float | None


def advise(
    endpoint: EndpointState, ticket: Ticket, silence: float, is_late: bool, now: float
) -> Advice:
    """The attempt `is_late` once it has used half of the time that its call had left."""
    latency = endpoint.latency
    waits, longest = latency.known_waits(ticket), latency.longest_wait(ticket, unknown=0.0)
    allowed = max(_SDK_TIMEOUT, (ticket.demand.output_limit or 0) / _SDK_SPEED)
    if waits:
        is_doubted = endpoint.tuning.uneven_waits and not endpoint.hedges.has_rescued
        rare, costly = _tail(waits) if is_doubted else (0.0, 0.0)
        # A hedge costs money, so until the deadline is near it takes more answers to go by.
        wait = max(longest, min(costly, allowed), SHORTEST, _FIRST_WAIT * 10 / (10 + len(waits)))
        # It is late again when half of the rest has gone, which may still be soon enough.
        is_late &= silence >= costly or (ticket.demand.deadline - now) / 2 < rare
    elif ticket.is_hedge:  # Two silences suggest a long answer.
        wait = inf
    else:  # While others are answered, it may well be the one long request among them.
        wait = max(longest, allowed) + max(0.0, latency.answered_at - ticket.sent_at)

    is_overtaken = endpoint.health.blame.answered_last > ticket.number
    is_long = silence >= wait or (is_late and is_overtaken and silence >= longest)
    # A call that is about to be lost needs no budget, but only once while others are answered.
    is_hung = is_late and (
        (is_long and not ticket.is_hedge) or latency.is_hung(ticket, silence, now, rival=0.0)
    )
    can_pay = endpoint.hedges.can_pay
    is_hedged = (is_hung or ((is_long or is_late) and can_pay)) and endpoint.tuning.hedges

    down_since = None
    if is_long and is_overtaken and (can_pay or is_late):
        down_since = inf
    elif is_long and can_pay and waits:
        down_since = now - silence
    # What has been learned may change, so it looks again even before the wait is over.
    look_in = min(wait - silence, silence) if silence < wait else silence / 8
    return Advice(is_hedged, max(look_in, 0.05), down_since)


def _tail(waits: Sequence[float]) -> tuple[float, float]:
    """The wait that few calls outlast, and the wait whose outlasters hold as little of the work.

    Waits are about log-normal, and weighing each by its length moves that curve up by its variance.
    """
    ordered = sorted(waits)
    median, rare = ordered[len(ordered) // 2], ordered[int(_QUANTILE * len(ordered))]
    deviation = log(rare / median) / _DEVIATIONS if median > 0 else 0.0
    return rare, rare * exp(deviation**2)
