"""What one attempt does, for a plain call and for a stream."""

from collections.abc import Awaitable, Mapping
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import asdict, replace

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.failures.errors import AgentError
from seawall_machines.outcome import ANSWERED, Ending
from seawall_machines.routing.progress import LEASE

from ...providers.apis.caching import MarkedRequest
from ...providers.apis.conversation import STATE, ChatRequest, Reply
from ...providers.apis.reader import Reader
from ...providers.apis.registry import APIS
from ...providers.apis.sizes import with_output_limit
from ...providers.client import Prepared
from ...providers.upstream import check_answer
from ..actors.lease import Lease
from .call import Call
from .fixing import Fixable
from .ledger import Ledger
from .payload import ChatPayload
from .pinning import may_act, pin

T = TypeVar("T")


class Chat(Fixable[T]):
    def __init__(self, ledger: Ledger, request: ChatRequest) -> None:
        request, self.pin = pin(request, ledger.plan, ledger.supervisor.directory)
        Call.__init__(self, ledger, ChatPayload(request, ledger, self.after_answer == "stream"))
        self.request = request
        ledger.note_user(request.body)

    def may_act(self, lease: Lease) -> bool:
        return may_act(self.request, lease.actor.state.config)

    def options(self) -> Mapping[str, Any]:
        prompt = (*APIS[self.request.dialect].prompt_fields, STATE)
        return {name: value for name, value in self.request.body.items() if name not in prompt}

    def prepare(self, lease: Lease, stream: bool) -> Prepared:
        request = self.request
        if self.pin:
            self.pin.check(lease.actor.state.config)
        if recovery := self.recovery:
            request = replace(request, body={**request.body, **recovery.changed_options})
            progress = self.ledger.plan.progress.get(lease.actor.state.config.model)
            if progress and progress.output_limit:
                request = with_output_limit(request, progress.output_limit)
        if lease.marks:
            request = MarkedRequest(**asdict(request), marks=lease.marks)
        return self.with_fixes(lease, request, stream)

    async def check(self, prepared: Prepared, reply: Reply) -> None:
        """A slow check takes one of a few processes, which no tenant may have all of."""
        if prepared.checks:
            async with self.ledger.supervisor.tenants.turn_of(self.ledger.plan.demand.tenant):
                await check_answer(prepared, reply)

    def signed(self, lease: Lease, reply: Reply) -> Reply:
        endpoint = lease.actor.state
        reply.model, reply.endpoint = endpoint.config.model, endpoint.name
        reply.attempts = tuple(self.ledger.attempts)
        reply.usage = self.ledger.usage
        if self.pin and reply.body and (marked := self.pin.marker(endpoint.config, reply.dialect)):
            reply.body = marked(reply.body)
        return reply


class Generation(Chat[Reply]):
    def attempt(self, lease: Lease) -> Awaitable[Reply]:
        prepared = self.prepare(lease, False)
        if prepared.fixes:
            return self._attempt_fixed(lease, prepared)
        return prepared.client.complete(prepared, partial(self.observe, lease))

    async def _attempt_fixed(self, lease: Lease, prepared: Prepared) -> Reply:
        reply: Reply = await prepared.client.complete(prepared, partial(self.observe, lease))
        self.accepted(lease, prepared)
        await self.check(prepared, reply)
        return reply

    def take(self, lease: Lease, result: Reply, is_answer: bool) -> Awaitable[None]:
        return self.ledger.announce(self.ledger.settle(lease, ANSWERED, None, result.usage)[0])


class Opening(Chat[Reader]):
    """A stream up to its first content. The answer's lease stays held, for `Stream` to settle."""

    after_answer = "stream"

    def attempt(self, lease: Lease) -> Awaitable[Reader]:
        prepared = self.prepare(lease, True)
        return (self._open_fixed if prepared.fixes else self._open)(lease, prepared)

    def _open(self, lease: Lease, prepared: Prepared) -> Awaitable[Reader]:
        observe = partial(self.observe, lease)
        return prepared.client.open(prepared, observe, self.request.every_event)

    async def _open_fixed(self, lease: Lease, prepared: Prepared) -> Reader:
        reader = await self._open(lease, prepared)
        self.accepted(lease, prepared)
        # Nothing is shown until it has passed, so that another model can still answer.
        if prepared.checks:
            try:
                outputs = reader.outputs
                while await reader.read():
                    if reader.outputs > outputs:
                        outputs, lease.silent_since = reader.outputs, self.now()
            except BaseException:
                await reader.aclose()
                raise
            await self.check(prepared, reader.reply())
        return reader

    async def take(self, lease: Lease, result: Reader, is_answer: bool) -> None:
        now = self.now()
        waited = now - lease.sent_at - self.ledger.supervisor.timers.stalled(lease.sent_at, now)
        lease.state = LEASE[lease.state, "receive"]
        lease.actor.credentials.accepted(lease.key_version)
        lease.actor.handle(EndpointState.content, lease, waited)
        if self.pin and (marked := self.pin.marker(lease.actor.state.config, result.dialect)):
            result.mark_events(marked)
        if not is_answer:
            await self.discard(lease, result)

    async def discard(self, lease: Lease, reader: Reader) -> None:
        attempt, _ = self.ledger.settle(
            lease, Ending.ABANDONED, AgentError(), reader.usage, is_whole=reader.is_finished
        )
        try:
            await reader.aclose()
        finally:
            await self.ledger.announce(attempt)
