"""A streamed answer, from its first content to its end."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Self

from seawall_machines.config import ATTEMPT_TIMEOUT, Dialect
from seawall_machines.failures.errors import (
    AgentError,
    Attempt,
    ClosedError,
    TimeoutError,
    ValidationError,
)
from seawall_machines.latency import NOTICED
from seawall_machines.limits.limiter import EPSILON
from seawall_machines.outcome import ANSWERED, Ending, Outcome
from seawall_machines.records import Usage
from seawall_machines.routing.progress import CALL, LEASE, CallState, LeaseState

from ...providers.apis.conversation import Delta, Reply
from ...providers.apis.reader import Reader
from ...providers.continuation.joining import Repeats
from ...providers.continuation.unseen import has_streamed_a_call, may_work_unseen
from ..actors.lease import Lease
from .breaks import Resumable

_FORGOTTEN = 3600.0  # a stream with no deadline, left unread this long, loses its lease


class Stream:
    """A streamed answer. Opening it waits for content, and any task may then read or close it."""

    # Who began the answer, once it is open. After a break, `reply` says who ended it.
    endpoint: str
    model: str
    dialect: Dialect
    request_id: str

    def __init__(self, start: Callable[[], Resumable]) -> None:
        # The runtime refers only to the flow, so this object goes when its caller lets go of it.
        self._flow = _Flow(start)
        self.arrived = self._flow.arrived  # and not yet taken

    @property
    def reply(self) -> Reply:
        """The whole answer, once the stream has been read to its end."""
        if self._flow.reply is None:
            raise ValidationError("a stream has a reply only once it has been read to its end")
        return self._flow.reply

    async def open(self) -> Self:
        """Send the call, and wait for its first content. `async with` does this for you."""
        await (flow := self._flow).open()
        self.endpoint, self.model, self.dialect = flow.endpoint, flow.model, flow.dialect
        self.arrived, self.request_id = flow.arrived, flow._call.ledger.request_id
        return self

    async def aclose(self) -> None:
        """Stop reading. What the endpoint has not yet sent is given up."""
        await self._flow.aclose()

    __aenter__ = open

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while not self.arrived:
            await self._flow.read()
        return self.arrived.popleft()

    def __del__(self) -> None:
        self._flow.drop()


class _Flow:
    """A stream's call and its lease, which the runtime's timers watch."""

    endpoint: str
    model: str
    dialect: Dialect

    _call: Resumable
    _lease: Lease
    _reader: Reader

    def __init__(self, start: Callable[[], Resumable]) -> None:
        self._start: Callable[[], Resumable] | None = start
        self.arrived: deque[Delta] = deque()  # and not yet taken
        self.reply: Reply | None = None
        self._error: AgentError | None = None
        self._waited = 0.0  # on the endpoint, as against on the reader
        self._silence = 0.0  # of that, since the last output: pings do not end it
        self._is_paused = False  # its endpoint will learn how long this silence was
        self._read_at = 0.0

    @property
    def _state(self) -> CallState:
        return self._call.state if hasattr(self, "_call") else CallState.ENDED

    async def open(self) -> None:
        start, self._start = self._start, None
        if start is None:
            raise ValidationError("a stream can be opened only once, and not after it is closed")
        self._call = start()
        lease = await self._run()
        endpoint = lease.actor.state
        self.endpoint, self.model = endpoint.name, endpoint.config.model
        self.dialect, self.arrived = self._reader.dialect, self._reader.pending
        self._call.ledger.first_content = self._read_at - lease.demand.began
        await self._watch(lease)

    async def _run(self) -> Lease:
        call = self._call
        try:
            self._lease, self._reader = await call.run()
        except BaseException:
            if call.answer:  # cancelled between a hedge's answer and taking it
                await call.discard(*call.answer)
            raise
        self._read_at = call.now()
        self._waited = self._read_at - self._lease.sent_at
        return self._lease

    async def _watch(self, lease: Lease) -> None:
        lease.review, lease.stop_reading = self._review, self._reader.interrupt
        if lease.interruption:  # it or the runtime has closed, and no task may wind it up later
            await self._wind_up(self._cut(Ending.ABANDONED, lease.interruption[1]))
        self._review(lease)

    async def aclose(self) -> None:
        self.arrived.clear()
        self._start = None
        if self._state is CallState.STREAMING:
            error = ClosedError("the stream was closed before its end")
            if self._lease.state is LeaseState.UNREAD:
                await self._leave(error)
            else:  # the task that is reading will wind it up
                self._lease.interrupt(Ending.OUTRUN, error)
        elif self._state is not CallState.ENDED:
            self._call.abort(ClosedError("the stream was closed while it was opening"))

    async def _leave(self, error: ClosedError) -> None:
        """Many clients leave at the finish reason, just before the usage."""
        lease = self._lease
        lease.state, lease.silent_since = LEASE[lease.state, "read"], self._call.now()
        try:
            await self._reader.read_usage()
        finally:
            self.arrived.clear()
            lease.state = LEASE[lease.state, "receive"]
            await self._wind_up(self._cut(Ending.ABANDONED, error))

    def drop(self) -> None:
        """Nobody can read it any more. The collector may say so at any moment, in any thread."""
        if self._state is CallState.STREAMING:
            with suppress(RuntimeError):  # the loop has ended
                self._call.ledger.supervisor.timers.call_soon(self._dropped)

    def _dropped(self) -> None:
        self._lease.interrupt(Ending.OUTRUN, ClosedError("the stream was dropped before its end"))
        self._call.watch(self._lease, self._call.now())

    async def read(self) -> None:
        if self.reply:
            raise StopAsyncIteration
        if self._state is not CallState.STREAMING:
            if self._state is not CallState.ENDED and self._call.parts:
                raise _being_read()
            raise self._error or ValidationError("open the stream first, with `async with`")
        call, lease = self._call, self._lease
        if lease.state is LeaseState.READING:
            raise _being_read()
        began, outputs = call.now(), self._reader.outputs
        lease.state, lease.silent_since = LEASE[lease.state, "read"], began - self._silence
        has_more, error = True, None
        try:
            if lease.stop_reading:  # a scope for each chunk would be a fifth of its CPU
                has_more = await self._reader.read()
            else:
                with call.new_scope() as lease.scope:
                    has_more = await self._reader.read()
        except Exception as raised:
            error = call.classify(lease, raised)
        except BaseException:
            error = ClosedError("the stream was cancelled before its end")
            await self._wind_up(self._cut(Ending.ABANDONED, error))
            raise
        lease.state = LEASE[lease.state, "receive"]
        self._read_at = call.now()
        self._waited += self._read_at - began
        self._silence = self._read_at - lease.silent_since if self._reader.outputs == outputs else 0
        if self._is_paused and self._reader.outputs > outputs:
            self._is_paused, since = False, lease.silent_since
            pause = (
                self._read_at - since - call.ledger.supervisor.timers.stalled(since, self._read_at)
            )
            lease.actor.state.latency.pauses.ended(lease, pause)
        is_closed = lease.interruption and lease.interruption[0] is Ending.OUTRUN
        if call.parts and not is_closed:
            call.parts.pass_on(self._reader.pending, self.arrived, not has_more)
        if not (has_more or is_closed):
            reply = call.parts.whole(self._reader.reply()) if call.parts else self._reader.reply()
            call.state, self.reply = CALL[call.state, "end"], reply
            if reply.tool_calls:
                lease.actor.upstream.streams_calls = has_streamed_a_call(self._reader.turn)
            await self._wind_up(
                call.ledger.settle(lease, ANSWERED, None, self.reply.usage, self._waited)
            )
        elif lease.interruption:
            ending, error = lease.interruption
            await self._break(Ending.EXPIRED if ending is Ending.ABANDONED else ending, error)
        elif error:
            await self._break(Ending.FAILED, error)

    async def _break(self, ending: Ending, error: AgentError) -> None:
        call, lease, reader = self._call, self._lease, self._reader
        if ending is not Ending.FAILED or not call.can_go_on(lease, reader, error):
            return await self._wind_up(self._cut(ending, error))
        is_at_limit = call.is_at_limit(lease, reader)
        attempt, outcome = call.ledger.settle(lease, ending, error, reader.usage)
        parts = call.go_on(lease, reader)
        self._silence, self._is_paused = 0.0, False
        cancelled = ClosedError("the stream was cancelled before its end")
        self._error = cancelled.replace(partial=parts.text)
        try:
            try:
                await reader.aclose()
            finally:
                await call.ledger.announce(attempt)
            await call.report_failure(lease, outcome, is_final=is_at_limit)
        except BaseException:
            call.state = CALL[call.state, "end"]
            call.ledger.close("cancelled")
            raise
        if is_at_limit:
            return self._end_at_limit(attempt)
        try:
            lease = await self._run()
        except AgentError as last:
            if last.subtype == "invalid_request":  # of the request for the rest, not the caller's
                last = error.replace(attempts=last.attempts, usage=last.usage)
            self._error = last.replace(partial=parts.text)
            return
        self._error = None
        if call.on_break != "restart":
            parts.join(call.repeats(lease))
        parts.pass_on(self._reader.pending, self.arrived, False)
        await self._watch(lease)

    def _end_at_limit(self, attempt: Attempt) -> None:
        """It broke with no room left for more, so the answer is whole."""
        call, parts = self._call, self._call.parts
        assert parts
        parts.join(Repeats.NOTHING)
        parts.pass_on(deque(), self.arrived, True)
        nothing = Reply("", (), "length", Usage(), {"role": "assistant", "content": ""})
        nothing.dialect = self._reader.dialect
        call.state, self.reply = CALL[call.state, "end"], parts.whole(nothing)
        self._close_books(attempt)

    def _review(self, lease: Lease) -> None:
        if not lease.is_held:
            return
        call, now = self._call, self._call.now()
        is_unread = lease.state is LeaseState.UNREAD
        forgotten_at = self._read_at + _FORGOTTEN if lease.demand.timeout == inf else inf
        silence = call.silence(lease, now)
        expiry = lease.interruption or call.expiry(lease, silence, now)
        patience = self._patience(lease, silence, now)
        if not expiry and silence >= patience - EPSILON:
            lease.actor.state.latency.pauses.cut(lease)
            call.stalls += 1
            expiry = Ending.FAILED, call.gone_silent(lease)
        if not expiry and is_unread and now >= forgotten_at:
            expiry = Ending.ABANDONED, TimeoutError(f"the stream lay unread for {_FORGOTTEN:g} s")
        if not expiry:
            look_again_at = forgotten_at if is_unread else now + _FORGOTTEN
            due = min(patience, lease.actor.state.config.attempt_timeout)
            due = min(due, NOTICED if silence < NOTICED - EPSILON else silence + NOTICED)
            expires_at = now + due - silence
            call.watch(lease, min(expires_at, look_again_at))
        elif is_unread:
            wind_up = partial(self._wind_up, self._cut(Ending.ABANDONED, expiry[1]))
            call.context.run(call.ledger.supervisor.spawn, wind_up)
        else:
            lease.interrupt(*expiry)

    def _patience(self, lease: Lease, silence: float, now: float) -> float:
        """The silence after which the stream has stalled."""
        endpoint = lease.actor.state
        is_learned = endpoint.config.attempt_timeout == ATTEMPT_TIMEOUT
        if silence < NOTICED - EPSILON or not (is_learned and endpoint.tuning.stream_stalls):
            return inf
        call, turn, streams_calls = (
            self._call,
            self._reader.turn,
            lease.actor.upstream.streams_calls,
        )
        if may_work_unseen(turn, call.request, endpoint.config, streams_calls):
            self._is_paused = False
            pace = self._waited / (self._reader.usage.output_tokens or 1)
            return endpoint.latency.longest_work(lease, pace)
        self._is_paused, beside = True, None if endpoint.config.hosted else endpoint.leases
        return endpoint.latency.longest_pause(lease, silence, beside, call.stalls, now)

    def _cut(self, ending: Ending, error: AgentError) -> tuple[Attempt, Outcome]:
        self._call.state = CALL[self._call.state, "end"]
        parts = self._call.parts
        self._error = error.replace(
            partial=parts.so_far(self._reader) if parts else self._reader.text
        )
        usage, is_whole = self._reader.usage, self._reader.is_finished
        return self._call.ledger.settle(self._lease, ending, error, usage, is_whole=is_whole)

    async def _wind_up(self, settled: tuple[Attempt, Outcome]) -> None:
        """Do all that waits, now that the lease is settled."""
        attempt, outcome = settled
        try:
            try:
                if self.reply is None:
                    await self._reader.aclose()
            finally:
                await self._call.ledger.announce(attempt)
        finally:
            self._close_books(attempt)
        if attempt.error:
            await self._call.report_failure(self._lease, outcome, is_final=True)

    def _close_books(self, attempt: Attempt) -> None:
        ledger = self._call.ledger
        if self.reply:
            self._call.signed(self._lease, self.reply)
            ledger.close("success", None, self.reply.finish_reason)
        elif self._error and attempt.error:
            self._error = ledger.final_error(self._error, self._error.partial)
            ledger.close("failure", self._error)
        else:
            ledger.close("cancelled")


def _being_read() -> ValidationError:
    return ValidationError("another task is already reading this stream")
