"""A call whose request Seawall writes, and so can fix when an endpoint refuses it."""

from typing import TypeVar

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.failures.billing import may_be_billed
from seawall_machines.failures.errors import AgentError

from ...providers.apis.conversation import ChatRequest
from ...providers.client import Prepared
from ...providers.fixes.learned import CallFixes
from ..actors.lease import Lease
from .call import Call

T = TypeVar("T")


class Fixable(Call[T]):
    # From the first refusal on. Not by name, which a reload may give to another server.
    _fixes: dict[EndpointState, CallFixes] | None = None

    def with_fixes(self, lease: Lease, request: ChatRequest, stream: bool) -> Prepared:
        fixes = self._fixes.get(lease.actor.state) if self._fixes else None
        prepared = lease.prepared = lease.actor.upstream.prepare(
            request, self.headers(lease), stream=stream, fixes=fixes
        )
        return prepared

    def fix(self, lease: Lease, error: AgentError) -> bool:
        prepared, seconds = lease.prepared, self.now() - lease.sent_at
        if prepared is None or "usage" in error.metadata or error.status is None:
            return False
        is_server_error = error.subtype == "server_error"
        if is_server_error and may_be_billed(error, seconds, False, lease.is_accepted):
            return False  # what may have been paid for is never sent again for free
        return self.fixes_at(lease.actor.state).take(error, prepared)

    def fixes_at(self, endpoint: EndpointState) -> CallFixes:
        self._fixes = self._fixes or {}
        return self._fixes.setdefault(endpoint, CallFixes())

    def accepted(self, lease: Lease, prepared: Prepared) -> None:
        if self._fixes and (fixes := self._fixes.get(lease.actor.state)):
            lease.actor.upstream.learn(fixes, prepared)
