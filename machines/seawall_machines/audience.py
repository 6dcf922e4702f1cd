"""Whom a pause, a learned limit or an open circuit holds back.

A provider may fail one request, or one tenant's requests, and answer everyone else's. So evidence
holds back only those whom it speaks for. Calls with no tenant count as the tenant "".
"""

from math import inf

from msgspec import Struct

from .ticket import Claim


class Audience(Struct, frozen=True, gc=False):
    tenant: str | None = None  # only this one's calls
    only_failed: bool = False  # only requests that have failed there since their last answer
    is_apart: bool = False  # only those that the limiter itself is found to hold

    def covers(self, claim: Claim) -> bool:
        is_spared = self.only_failed and not claim.failures
        return not is_spared and self.tenant in (None, claim.payload.tenant)

    @property
    def breadth(self) -> int:
        return 0 if self.only_failed or self.is_apart else 2 if self.tenant is None else 1


EVERYONE, FAILED, APART = Audience(), Audience(only_failed=True), Audience(is_apart=True)


class Hold(Struct, gc=False):
    """What one tenant has met holds it alone. The rest are held for as long as two agree."""

    tenant: str = ""  # whose hold is the longest
    until: float = -inf
    all_until: float = -inf

    def until_for(self, tenant: str) -> float:
        return self.until if tenant == self.tenant else self.all_until

    def only(self, now: float) -> str | None:
        """The tenant that is held while the rest are not."""
        return self.tenant if self.all_until <= now < self.until else None

    def extend(self, tenant: str | None, until: float) -> bool:
        """Take in that tenant's word, or with None everyone's. Says if anyone is held longer."""
        if until <= (self.all_until if tenant is None else self.until_for(tenant)):
            return False
        if tenant != self.tenant:
            self.all_until = until if tenant is None else min(until, self.until)
        if until > self.until:
            self.tenant, self.until = tenant or "", until
        return True
