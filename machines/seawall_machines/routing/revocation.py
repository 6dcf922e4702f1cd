"""Taking back the right on which a call was let in."""

from msgspec import Struct

from ..failures.errors import AgentError


class Revocation(Struct):
    """Once `error` is set, its calls make no further attempt. One that was sent may finish."""

    error: AgentError | None = None
