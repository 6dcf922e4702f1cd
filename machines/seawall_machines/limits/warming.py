"""Letting one call write a prefix to the cache, before the others that share it are sent."""

from ..audience import APART, Audience
from ..latency import Latency
from ..outcome import ANSWERED, Ending, Outcome
from ..prompts.cache import Cache
from ..prompts.index import SHORTEST
from ..ticket import Claim
from .limiter import Limiter

# A plain call shows nothing until its end, so the start of its answer has to be guessed.
_FIRST_TOKEN, _PROMPT_SPEED = 5.0, 2000.0
_FAILURES = 2  # After so many in a row, waiting for the next would only put calls in single file.
_WORTH = 0.25  # A call waits only to be spared this share of what it would have to send afresh.


class Warming(Limiter):
    def __init__(self, cache: Cache, latency: Latency) -> None:
        self._cache, self._latency = cache, latency
        self._failures = 0  # In a row.

    def wait(self, claim: Claim, now: float) -> float:
        demand, payload = claim.demand, claim.payload
        if demand.prompt_tokens < SHORTEST or not claim.in_flight or self._failures >= _FAILURES:
            return 0.0
        writer, tokens = self._cache.writer(demand, payload, now)
        if writer is None:
            return 0.0
        warm, _ = self._cache.warm(demand, payload, now)
        if tokens - warm < max(2 * SHORTEST, _WORTH * (demand.prompt_tokens - warm)):
            return 0.0
        written_by = writer.sent_at + _FIRST_TOKEN + writer.demand.prompt_tokens / _PROMPT_SPEED
        return min(written_by, demand.spare_until(self._latency.typical)) - now

    def observe(self, outcome: Outcome, now: float) -> None:
        if outcome.ending is ANSWERED:
            self._failures = 0
        elif outcome.ending is Ending.FAILED:
            self._failures += 1

    def audience(self, claim: Claim, now: float) -> Audience:
        return APART
