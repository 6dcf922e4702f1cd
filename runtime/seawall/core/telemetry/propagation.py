"""Carrying a trace from a caller to the gateway, and from a job's submitter to its worker.

Only the span's identity is carried. Baggage may hold anything, and a job is kept for long.
"""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from .otel import is_traced, tracer_provider

logger = logging.getLogger("seawall")

_LONGEST_HEADER = 512  # as much of a `tracestate` as W3C asks anyone to keep


def current_trace() -> dict[str, str]:
    """The caller's trace context, as headers. It is empty if there is none."""
    if not is_traced():
        return {}
    from opentelemetry import context, trace

    headers: dict[str, str] = {}
    if (span := trace.get_current_span()).get_span_context().is_valid:
        _find_propagator()().inject(headers, trace.set_span_in_context(span, context.Context()))
    return _carried(headers)


def join_trace(headers: Mapping[str, str]) -> object:
    """Make this task's spans part of that trace. What it gives, if true, is for `leave_trace`."""
    if not (is_traced() and tracer_provider()):
        return None
    from opentelemetry import context, trace

    try:
        remote = _find_propagator()().extract(_carried(headers), context.Context())
    except Exception:  # a propagator should not raise for a malformed header, but some do
        return None
    theirs = (span := trace.get_current_span(remote)).get_span_context()
    # A host's own middleware may have joined it already, with a span that is the nearer parent.
    is_joined = theirs.trace_id == trace.get_current_span().get_span_context().trace_id
    if is_joined or not theirs.is_valid:
        return None
    return context.attach(trace.set_span_in_context(span))


def leave_trace(token: Any) -> None:
    """Undo `join_trace`, in the same task."""
    from opentelemetry import context

    context.detach(token)


def _carried(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in headers.items()
        if name != "baggage" and len(value) <= _LONGEST_HEADER
    }


@cache
def _find_propagator() -> Callable[[], Any]:
    """What gives the host's propagator, which the host may replace at any time."""
    try:
        from opentelemetry.propagate import get_global_textmap
    except Exception as error:  # the import loads what OTEL_PROPAGATORS names
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        logger.warning("only `traceparent` is followed, as OTEL_PROPAGATORS failed: %s", error)
        return TraceContextTextMapPropagator
    return get_global_textmap
