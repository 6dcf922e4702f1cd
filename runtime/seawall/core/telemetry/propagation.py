"""Carrying a trace from a caller to the gateway, and from a job's submitter to its worker."""

from collections.abc import Mapping


def current_trace() -> dict[str, str]:
    """The caller's trace context, as headers. It is empty if there is none."""
    return {}


def join_trace(headers: Mapping[str, str]) -> object:
    """Make this task's spans part of that trace. What it gives, if true, is for `leave_trace`."""
    return None


def leave_trace(token: object) -> None:
    """Undo `join_trace`, in the same task."""
