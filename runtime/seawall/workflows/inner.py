"""The steps inside a step, for a framework's tool that calls `seawall.step` or runs an agent.

They matter only until the outer step ends, so they are kept as its parts, outside the timeline.
"""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NoReturn

import anyio
from msgspec import Raw
from msgspec.structs import replace

from seawall_machines.failures.errors import AgentError
from seawall_machines.jobs.matching import Ask, Matcher, difference

from ..agents.effects import result_of
from ..agents.journal import decoded
from ..agents.lookalikes import current_step_key
from ..agents.nesting import Step
from ..agents.tools.functions import current_key
from .flow import Flow
from .identity import Identities, kind_of, last_step
from .records import Record, changed, encode_record
from .slot import Slot

_PATIENCE = 10.0  # seconds with no record claimed, after which none will be

current_inner: ContextVar["Inner | None"] = ContextVar("seawall_inner", default=None)


class Inner:
    """The steps right inside the one of that name and key, which is `outer` or is a part of it."""

    def __init__(self, flow: Flow, outer: Step, name: str, key: str) -> None:
        self._flow, self._outer, self._prefix, self._key = flow, outer, f"{name}:step:", key
        # An error is stored once the code goes on from it. Until then a retry should try again.
        self._failed: list[Slot] = []
        self._unmatched: dict[Slot, Ask] = {}

    async def perform(
        self,
        what: str,
        given: object,
        call: Callable[[], Any],
        is_async: bool,
        hidden: Mapping[str, object] = {},
    ) -> Any:
        await self._flow.check()
        slot = Slot(await self._strictly(self._ask, what, given, hidden), given, hidden, None)
        try:
            while self._failed:
                await self._store(self._failed.pop(0))
            await self._place(slot)
            if not slot.is_replayed:
                await self._run(slot, call, is_async)
        finally:
            self._identities.ended(slot.ask)
            if slot.name and (slot.record.has_effect or slot.record.is_settled):
                last_step.set(slot.name)
        data = slot.record.error or slot.record.value
        outcome = await self._strictly(self._flow.history.value_of, slot, data)
        if slot.record.error:
            raise outcome
        return outcome

    async def refuse(self, error: AgentError) -> NoReturn:
        """End the job, even if the tool catches the error."""
        self._outer.abort(error)
        raise error

    def _ask(self, what: str, given: object, hidden: Mapping[str, object]) -> Ask:
        return self._identities.ask(what, given, hidden, is_cleanup=False)

    async def _place(self, slot: Slot) -> None:
        """Return once it has an outcome to replay, or else may run."""
        ask, matcher = slot.ask, self._matcher
        if not self._give(slot, matcher.claim(ask)):
            self._unmatched[slot] = ask
        while not (slot.is_replayed or await self._catch_up()):
            if slot.name or not self._give(slot, matcher.claim_moved(ask, matcher.left)):
                name, recorded = next(iter(matcher.left.items()))
                now = difference(recorded, self._unmatched.values())
                await self.refuse(changed(name, repr(recorded.what), now))
        self._unmatched.pop(slot, None)
        if not slot.name:
            slot.name, key = self._identities.new(ask)
            slot.record = Record(ask, key, (0, 0), self._flow.host.now())
            if slot.record.has_effect:  # so it is on record before it starts
                await self._store(slot)

    def _give(self, slot: Slot, name: str | None) -> bool:
        if name:
            slot.name, slot.record = name, self._records[name]
            slot.is_replayed = slot.record.is_settled
        return bool(name)

    async def _catch_up(self) -> bool:
        """Other tasks may be about to ask for the recorded steps. Say whether they have."""
        left = self._matcher.left
        while count := len(left):
            with anyio.move_on_after(_PATIENCE):
                while len(left) == count:
                    await anyio.sleep(0.01)
            if len(left) == count:
                return False
        return True

    async def _run(self, slot: Slot, call: Callable[[], Any], is_async: bool) -> None:
        history, key = self._flow.history, slot.record.idempotency_key
        inner = Inner(self._flow, self._outer, slot.name, key)
        tokens = current_key.set(key), current_step_key.set(key), current_inner.set(inner)
        try:
            value = await result_of(call, is_async, key, kind_of(self._key, slot.ask))
        except Exception as error:
            self._end(slot, error=await self._strictly(history.pack_error, slot, error))
            self._failed.append(slot)
        else:
            self._end(slot, value=await self._strictly(history.pack, slot, value))
            await self._store(slot)
        finally:
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]

    def _end(self, slot: Slot, **outcome: Raw) -> None:
        slot.record = replace(slot.record, ended=(0, 0), ended_at=self._flow.host.now(), **outcome)

    async def _store(self, slot: Slot) -> None:
        await self._outer.record(slot.name, encode_record(slot.record))

    async def _strictly(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except AgentError as error:
            await self.refuse(error)

    @cached_property
    def _records(self) -> dict[str, Record]:
        """Those of earlier runs, in the order that they began."""
        steps, own = self._flow.host.steps, re.compile(rf"{self._prefix}(\d+)")
        found = sorted((int(name[1]), name[0]) for name in map(own.fullmatch, [*steps]) if name)
        return {name: decoded(name, steps[name], Record) for _, name in found}

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher({name: record.ask for name, record in self._records.items()})

    @cached_property
    def _identities(self) -> Identities:
        return Identities(self._key, self._records, self._prefix)
