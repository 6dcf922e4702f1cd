"""The choice among a model's replicas: the one that is expected to answer soonest.

Where one has more of the prompt in its cache, that is weighed against any wait for it. Where the
config states weights, those are shares that were asked for, and only a fault or a wait counts.
"""

from collections.abc import Sequence
from math import inf
from random import Random

from msgspec import Struct

from ..admission.outlook import Outlook
from .routes import Replica

_SLOWER = 1.5  # A smaller difference in speed is noise, and must not upset the weights.
_LEAST_SHARE = 0.01  # A slow replica keeps a few calls, or its recovery would go unnoticed.
_WARMER = 1.1  # A smaller saving must not upset the weights either.
_CROWD = 8.0  # This many calls are taken to halve the speed of a server of one's own.


class Option(Struct, frozen=True, gc=False):
    """An endpoint that could take a call."""

    endpoint: Replica
    outlook: Outlook
    is_down: bool = False
    delay: float = 0.0  # until it would be sent
    backoff: float = 0.0  # the part of that which it must sit out before it joins the queue
    give_up_at: float = inf
    down_since: float = inf


def choose(options: Sequence[Option], rng: Random, patience: float = inf) -> Option:
    """The first was drawn by weight, and keeps the call unless another is better.

    A cache is worth at most `patience` seconds of waiting.
    """
    best = options[0]
    for rival in options[1:]:
        mine, theirs = best.outlook, rival.outlook
        if mine.saving is not theirs.saving:
            if _is_worth_its_cache(best, rival, len(options), patience):
                continue
            if _is_worth_its_cache(rival, best, len(options), patience):
                best = rival
                continue
        gain = 0.0  # the seconds by which the rival's answer would be quicker
        if mine.pace and theirs.pace:
            ratio = theirs.pace / mine.pace
            is_faster = ratio * _SLOWER < 1 and rng.random() > max(_LEAST_SHARE, ratio**2)
            if is_faster or ratio > _SLOWER:
                gain = mine.seconds * (1 - ratio)
        if _standing(rival, gain) < _standing(best, 0.0):
            best = rival
    return best


def choose_in_order(options: Sequence[Option]) -> Option:
    """The first that is up and has room, or else the one that will have room soonest."""
    return min(options, key=lambda option: (option.is_down, option.delay))


def _standing(option: Option, gain: float) -> tuple[float, ...]:
    outlook = option.outlook
    written = outlook.saving.written and outlook.saving.written / option.endpoint.config.weight
    return option.is_down, option.delay - gain, outlook.load, written


def _is_worth_its_cache(warm: Option, cold: Option, replicas: int, patience: float) -> bool:
    """Whether its time and its bill, multiplied, are the less. So a tenth of each weighs alike."""
    mine, theirs = warm.outlook, cold.outlook
    # A prefix that is in a whole replica's share of the calls belongs on more than one.
    weight = max(0.0, 1 - mine.saving.share * replicas)
    work = 1 + weight * (theirs.saving.work / mine.saving.work - 1)
    bill = 1 + weight * (theirs.saving.bill / mine.saving.bill - 1)
    if max(work, bill) < _WARMER or warm.is_down or warm.backoff:
        return False
    if cold.delay and not cold.endpoint.config.hosted:
        return True  # A full server that reads the prompt afresh answers fewer in all.
    if cold.delay < patience <= warm.delay:
        return False
    seconds = mine.seconds or theirs.seconds or 1.0
    ratio = theirs.pace / mine.pace if mine.pace and theirs.pace else 1.0
    speed = ratio if ratio * _SLOWER < 1 else _crowding(cold) / _crowding(warm)
    return warm.delay + seconds < (cold.delay + seconds * speed * work) * bill


def _crowding(option: Option) -> float:
    config = option.endpoint.config
    return 1.0 if config.hosted else 1 + option.outlook.load * config.weight / _CROWD
