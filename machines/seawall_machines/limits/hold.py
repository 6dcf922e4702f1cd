"""Whom a provider's rejections hold back.

A provider may reject one tenant's requests and answer everyone else's. So what one tenant has met
holds only that tenant, and the rest are held for as long as two tenants' rejections agree. Calls
with no tenant count as the tenant "".
"""

from math import inf

from msgspec import Struct


class Hold(Struct, gc=False):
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
