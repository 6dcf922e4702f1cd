"""What each failure costs a call: nothing, one of its retries, or all of them on that model."""

from math import inf

from msgspec import Struct

from ..config import ContextOverflow
from ..failures.errors import Again, AgentError, Fault
from ..outcome import Outcome

MOST_TRIES = 25  # in all, for a call that is shed and has nowhere else to go
_OWN_REJECTIONS = 12  # 429s of a request that is singled out, which use up no retry
_RECONNECTS = 2  # of a stale socket, which use up no retry


class Progress(Struct):
    """How a call has fared with one model."""

    failures: int = 0  # that used up a retry
    was_shed: bool = False  # the latest of those was a quick "overloaded", which cost nothing
    overloads: int = 0  # in a row
    own_rejections: int = 0  # 429s that were put down to the request
    reconnects: int = 0
    failing_since: float = inf  # when the first attempt that failed was sent
    was_own: bool = False  # its latest failure of any kind was the request's own fault
    is_spent: bool = False
    error: AgentError | None = None
    output_limit: int | None = None  # lowered after a context overflow

    def failed(self, outcome: Outcome, error: AgentError, now: float) -> Again:
        """Count a failure, and say where the call may go next."""
        self.error, self.failing_since = error, min(self.failing_since, now - outcome.seconds)
        self.overloads = self.overloads + 1 if error.failure.type == "overload" else 0
        self.was_own = outcome.fault is Fault.REQUEST
        again = self._again(outcome, error)
        if again is not Again.QUEUE:  # A place in the queue leaves its retries as they were.
            self.failures += outcome.is_billed or again is not Again.FALLBACK
            self.was_shed = error.subtype == "model_unavailable" and not outcome.is_billed
        return again

    def _again(self, outcome: Outcome, error: AgentError) -> Again:
        """What may have been paid for is never tried again for free."""
        again, is_free = error.failure.again, not outcome.is_billed
        if error.subtype == "stale_socket" and is_free and self.reconnects < _RECONNECTS:
            self.reconnects += 1
            return Again.QUEUE
        if error.retryable != (again in (Again.QUEUE, Again.RETRY)):  # the provider overrules
            return Again.RETRY if error.retryable else Again.REPLICA
        if again is not Again.QUEUE:
            return again
        if outcome.fault is Fault.TENANT:  # no queue waits for the limit on its own key
            return Again.REPLICA
        self.own_rejections += self.was_own
        return again if is_free and self.own_rejections <= _OWN_REJECTIONS else Again.RETRY

    def shrink(self, overflow: ContextOverflow | None, asked: int | None) -> bool:
        """Lower the output limit after a context overflow, if that is allowed and possible."""
        limit = self.output_limit or asked
        if not (self.error and self.error.failure.type == "context_overflow"):
            return False
        if overflow is None or limit is None:
            return False
        self.output_limit = max(overflow.min_max_tokens, int(limit * overflow.reduction_factor))
        return self.output_limit < limit
