"""A stream in a workflow: passed on as it comes the first time, and replayed after that."""

from collections import deque
from contextvars import ContextVar
from typing import Any, Self

import anyio

from seawall_machines.config import Dialect
from seawall_machines.failures.errors import ValidationError

from ...core.calls.stream import Stream
from ...providers.apis.conversation import Delta, Reply
from .records import NOTHING, Streamed, storable
from .slot import Slot

# A step may depend on what its task has read so far, so the stream is first read and recorded.
open_streams: ContextVar[tuple["RecordedStream", ...]] = ContextVar("seawall_streams", default=())


class RecordedStream:
    """Its `flow` is the run that it belongs to."""

    endpoint: str
    model: str
    dialect: Dialect
    request_id: str

    def __init__(self, flow: Any, given: object, stream: Stream) -> None:
        self._flow, self._given, self._stream = flow, given, stream
        self.arrived: deque[Delta] = deque()  # and not yet taken
        self._deltas: list[Delta] = []
        self._slot: Slot | None = None  # until its outcome has had its turn
        self._reading = anyio.Lock(fast_acquire=True)
        self._is_open = self._was_left = False
        self._reply: Reply | None = None
        self._error: Exception | None = None
        earlier = (each for each in open_streams.get() if each._slot or not each._is_open)
        open_streams.set((*earlier, self))

    @property
    def reply(self) -> Reply:
        return self._reply or self._stream.reply  # which says why there is none

    async def open(self) -> Self:
        if self._is_open:
            raise ValidationError("a stream can be opened only once")
        self._is_open, flow = True, self._flow
        slot = await flow.begin("stream", self._given)
        record = slot.record
        try:
            source: Streamed | Stream
            if not slot.is_replayed:
                source = await self._connect(slot)
            elif kept := record.value or record.partial:
                source = streamed = flow.history.value_of(slot, kept)
                self.arrived.extend(streamed.deltas())
                self._was_left = bool(record.value) and streamed.reply is None
            else:  # it did not open
                source = await flow.recall(slot)
        except BaseException as error:
            flow.leave(slot, error)
            raise
        self.endpoint, self.model, self.dialect = source.endpoint, source.model, source.dialect
        self.request_id = source.request_id
        self._slot = slot
        return self

    async def _connect(self, slot: Slot) -> Stream:
        try:
            with self._flow.unrecorded(slot):
                return await self._stream.open()
        except Exception as error:
            await self._flow.fail(slot, error)
            raise

    async def aclose(self) -> None:
        self.arrived.clear()
        await self._end(None)

    __aenter__ = open

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # What the reader's own code raised is no outcome of the stream, and comes again by itself.
        await self._end(None if isinstance(error, Exception) else error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._is_open:
            raise ValidationError("open the stream first, with `async with`")
        while self._slot and not self.arrived:
            if self._was_left:  # here, so there is no more to give
                await self._flow.turns.block(anyio.Event())
                await self._flow.check()
            await self._read()
        if self.arrived:
            return self.arrived.popleft()
        raise self._error or StopAsyncIteration

    async def read_all(self) -> None:
        while self._slot:
            await self._read()

    async def _read(self) -> None:
        count = len(self._deltas)
        async with self._reading:
            if (slot := self._slot) is None or count < len(self._deltas):
                return
            if slot.is_replayed:
                return await self._end(None)
            try:
                with self._flow.unrecorded(slot):
                    delta = await anext(self._stream, None)
            except BaseException as error:
                await self._end(error)
                if isinstance(error, Exception):
                    return
                raise
            if delta is None:
                self._reply = self._stream.reply
                return await self._end(None)
            self._deltas += (more := [delta, *self._stream.arrived])
            self.arrived += more
            self._stream.arrived.clear()

    async def _end(self, error: BaseException | None) -> None:
        """Record how it ended, or replay that. An error is raised once the reader gets to it."""
        slot, self._slot, flow = self._slot, None, self._flow
        if slot is None:
            return
        partial = NOTHING
        try:
            if slot.is_replayed:
                self._reply = None if error else (await flow.recall(slot)).reply
                return
            with flow.unrecorded(slot):
                await self._stream.aclose()
            kept = Streamed.of(self, self._deltas, self._reply and storable(self._reply))
            if error is None:
                self._reply = (await flow.keep(slot, kept)).reply
                return
            partial = flow.history.pack(slot, kept)
            if isinstance(error, Exception):
                await flow.fail(slot, error, partial)
        except Exception as raised:
            self._error = raised
        except BaseException as raised:
            error = raised
            raise
        finally:
            flow.leave(slot, error, partial)
