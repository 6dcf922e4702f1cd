"""A chat request, as the machines see it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import ref
from zlib import crc32

from seawall_machines.failures.errors import AgentError, ValidationError
from seawall_machines.records import Extent
from seawall_machines.ticket import Caching, Outline, Payload

from ...providers.apis.caching import has_marks
from ...providers.apis.codec import encode
from ...providers.apis.conversation import ChatRequest
from ...providers.apis.extent import choices_of, extent_of
from ...providers.apis.prefixes import outline_of
from ...providers.apis.sizes import output_limit
from ...providers.draft import MESSAGES
from .ledger import Ledger

_EFFORTS = ("reasoning_effort", "reasoning", "thinking", "output_config", "service_tier")


class ChatPayload(Payload):
    is_text = True

    def __init__(self, request: ChatRequest, ledger: Ledger, is_stream: bool) -> None:
        self._request = request
        self.is_stream = is_stream
        # Each fourfold step in the output limit is a kind of its own.
        size = (ledger.plan.demand.output_limit or 0).bit_length() // 2
        self.kind = (is_stream, size)
        if not request.body.keys().isdisjoint(_EFFORTS):
            self.kind = (is_stream, size, *_efforts(request.body))
        self._ledger = ref(ledger)  # a cycle would keep the prompt until the next collection

    @property
    def choices(self) -> int:
        return choices_of(self._request.body)

    @cached_property
    def extent(self) -> Extent:
        try:
            return extent_of(self._request.body, output_limit(self._request))
        except ValidationError:  # it cannot be encoded, unless an endpoint drops the field at fault
            return Extent(is_open=True)

    @cached_property
    def outline(self) -> Outline:
        try:
            ledger = self._ledger()
            is_exact = ledger is not None and ledger.supervisor.index.is_exact
            return outline_of(self._request, is_exact and self._request.dialect != MESSAGES)
        except (ValidationError, ValueError, RecursionError):  # its attempt will say what is wrong
            return Outline()

    @cached_property
    def caching(self) -> Caching:
        if has_marks(self._request.body):
            return Caching.CALLER
        return Caching.NOBODY if self._request.dialect == MESSAGES else Caching.SEAWALL

    @cached_property
    def fingerprint(self) -> int:
        try:
            return crc32(encode(self._request.body))
        except ValidationError:  # a request that cannot be encoded is never sent
            return 0

    def fault_at(self, endpoint: str) -> AgentError | None:
        if ledger := self._ledger():
            actor = ledger.supervisor.directory_of(ledger.plan).actors[endpoint]
            try:
                actor.upstream.prepare(self._request, actor.credentials.headers, stream=False)
            except ValidationError as error:
                ledger.skip(actor.state, error)
                return error
        return None


def _efforts(body: Mapping[str, Any]) -> list[int]:
    """As digests, since an endpoint keeps them and a caller chooses their size."""
    return [hash(repr(body[name])) for name in _EFFORTS if name in body]
