"""The steps inside a step, for a framework's tool that calls `seawall.step` or runs an agent.

They matter only until the outer step ends, so they are kept as its parts, outside the timeline.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cached_property
from inspect import isawaitable
from typing import Any, NoReturn

import anyio

from seawall_machines.failures.errors import AgentError

from ..agents.effects import in_thread
from ..agents.lookalikes import current_step_key
from ..agents.nesting import Step
from ..agents.tools.functions import current_key
from .flow import Flow
from .identity import Identities, kind_of, last_step
from .records import changed
from .slot import Slot

_PATIENCE = 10.0

current_inner: ContextVar["Inner | None"] = ContextVar("seawall_inner", default=None)


class Inner:
    def __init__(self, flow: Flow, outer: Step) -> None:
        self._flow, self._outer = flow, outer
        self._identities = Identities(outer.key, {})
        # An error is stored once the code goes on from it. Until then a retry should try again.
        self._errors: dict[str, bytes] = {}

    async def perform(
        self,
        what: str,
        given: object,
        call: Callable[[], Any],
        is_async: bool,
        hidden: Mapping[str, object] = {},
    ) -> Any:
        history, outer = self._flow.history, self._outer
        await self._flow.check()
        try:
            ask = self._identities.ask(what, given, hidden, False)
        except AgentError as error:
            await self.refuse(error)
        slot, (_, key) = Slot(ask, given, hidden, None), self._identities.new(ask)
        name = f"{outer.name}:step:0{key[:16]}"
        tokens = current_key.set(key), current_step_key.set(key)
        try:
            while self._errors:
                await outer.record(*self._errors.popitem())
            self._left.discard(name)
            if not (data := self._flow.host.steps.get(name)):
                await self._catch_up(what)
                try:
                    kind = kind_of(outer.key, ask)
                    value = call() if is_async else await in_thread(call, key, kind)
                    value = await value if isawaitable(value) else value
                except Exception as error:
                    data = self._errors[name] = await self._pack(history.pack_error, slot, error)
                else:
                    data = b"[%b]" % await self._pack(history.pack, slot, value)
                    await outer.record(name, data)
        finally:
            current_key.reset(tokens[0])
            current_step_key.reset(tokens[1])
            self._identities.ended(ask)
            last_step.set(name)
        if isinstance(outcome := history.unpack(data), Exception):
            raise outcome
        return outcome[0]

    async def _catch_up(self, what: str) -> None:
        """Other tasks may be about to ask for the recorded steps. If not, the code has changed."""
        with anyio.move_on_after(_PATIENCE):
            while self._left:
                await anyio.sleep(0.01)
        if self._left:
            await self.refuse(changed(min(self._left), "a step in a tool", f"asks for {what!r}"))

    @cached_property
    def _left(self) -> set[str]:
        prefix = f"{self._outer.name}:step:"
        return {name for name in self._flow.host.steps if name.startswith(prefix)}

    async def refuse(self, error: AgentError) -> NoReturn:
        """End the job, even if the tool catches the error."""
        self._outer.abort(error)
        raise error

    async def _pack(self, pack: Callable[[Slot, Any], Any], slot: Slot, outcome: object) -> bytes:
        try:
            return bytes(pack(slot, outcome))
        except AgentError as error:
            await self.refuse(error)
