"""Why an endpoint would not take a call, as the error that its caller gets.

The cause was another call's failure, whose words may quote that call. Only its kind is passed on.
"""

from ..admission.outlook import Outlook
from ..failures.errors import AgentError, CircuitOpenError, OverloadedError, error_for


def refusal(name: str, outlook: Outlook) -> AgentError:
    blocked = outlook.blocked
    if outlook.is_disabled:
        return OverloadedError(f"not sent to {name!r}, as it is disabled in the config")
    if outlook.too_large:
        return error_for("request_too_large", f"the request needs {outlook.too_large}")
    if outlook.circuit_wait and outlook.circuit_cause:
        cause = _told(outlook.circuit_cause, name, blocked)
        if not cause.retryable:  # callers handle a bad key or a spent quota by its own type
            return cause
        message = f"the circuit of {name!r} is open for {blocked:.1f} s more, after {cause.summary}"
        return CircuitOpenError(message, cause=cause, retry_after=blocked)
    if blocked and outlook.pause_cause:
        return _told(outlook.pause_cause, name, blocked)
    reason = "its queue is full" if outlook.is_full else "it could not answer in time"
    return OverloadedError(
        f"not sent to {name!r}, as {reason} "
        f"({outlook.in_flight} calls in flight, {outlook.queued} waiting)",
        retry_after=outlook.backlog or None,
    )


def _told(cause: AgentError, name: str, wait: float) -> AgentError:
    if cause.subtype == "unknown":  # the runtime's own words, about an actor that keeps crashing
        return cause.replace(wait_hint=wait)
    message = f"not sent to {name!r}, where earlier calls met {cause.summary}"
    metadata = {key: value for key, value in cause.metadata.items() if key == "limit"}
    return cause.replace(message=message, wait_hint=wait, metadata=metadata, cause=None)
