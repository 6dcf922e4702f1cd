"""What a member of a fleet tells its store about each party, and what it is told in return.

A party is whatever can declare limits: an endpoint, a limit group or a tenant.
"""

from msgspec import Struct

from .share import Grant, Sizes


class News(Struct, frozen=True):
    """A pause or an open circuit. The provider's own words stay out of the store."""

    id: str
    wait: float  # zero withdraws earlier news
    subtype: str
    status: int | None
    suspect: int | None = None  # the fingerprint of the one request that has met it
    tenant: str | None = None  # the one tenant that has


class Ask(Struct, frozen=True, kw_only=True):
    """A party's declared limits, what this member uses of them, and the permits that it wants."""

    max_concurrency: int | None
    requests_per_minute: int | None
    token_limits: tuple[int | None, ...]  # in the order of `TOKEN_LIMITS`
    group: str | None  # the key of an earlier report, whose permits these calls need too
    is_member: bool  # the store has counted this member before
    open: int
    corrections: list[tuple[float, ...]]  # a second, and the requests and tokens to add to it
    count: int
    priority: int
    tokens: Sizes  # for each permit


class Report(Struct, frozen=True):
    key: str
    pause: News | None = None
    open: News | None = None
    ask: Ask | None = None


class Answer(Struct, frozen=True):
    pause: News | None
    open: News | None
    grant: Grant | None = None
    members: int = 0
