"""One run of an agent: the loop of model turns, each taken from the journal if it is there."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, TypeVar

import anyio
from msgspec import Struct

from seawall_machines.failures.errors import AgentError, ClosedError
from seawall_machines.records import Usage

from ...core.calls.hooks import OverflowEvent
from ...core.calls.runtime import Runtime, on_break_of
from ...core.calls.scope import call_scope
from ...core.calls.unfinished import InvalidAnswerError, UnfinishedError
from ...journal.steps import Turn, keep, keep_paid, recall, recall_paid, refusal_of
from ...providers.apis.codec import encode
from ...providers.apis.conversation import Reply
from .. import transcript
from ..approvals import ApprovalRequired
from ..events import AgentListener, FellBack, ReasoningDelta, TextDelta, TurnStarted
from ..nesting import Step, enter_step
from ..results import AgentResult, MaxTurnsError, MaxUsageError
from ..summary import summarised, tokens_in
from ..tools.answer import Answer
from ..tools.functions import Toolbox
from ..transcript import Edit, Json
from .frame import Frame, timed_out
from .tool_calls import ToolCalls, key_of

T = TypeVar("T")

_MAX_SHORTENINGS, _MAX_PAID_SHORTENINGS = 100, 10  # in one turn
_TOO_LONG = ("context_length", "max_tokens", "request_too_large")


class Model(Struct, frozen=True):
    """Whom a run asks, and with what keywords."""

    runtime: Runtime
    keywords: dict[str, Any]


class Run:
    def __init__(self, frame: Frame, model: Model, toolbox: Toolbox, prompt: list[Json]) -> None:
        self._frame, self._settings = frame, frame.settings
        self._runtime, self._keywords = model.runtime, model.keywords
        if toolbox.definitions:
            self._keywords = model.keywords | {"tools": toolbox.definitions}
        self._toolbox = toolbox
        self._messages = list(prompt)
        self._shortenings = 0  # of the present turn, in the journal
        self._counted = (0, 0)  # the messages of the last request, and the provider's tokens for it

    async def finish(self) -> AgentResult:
        settings, form, misses = self._settings, self._settings.answer, 0
        recalled: Turn | None = None
        last = settings.max_turns
        for number in count(1):
            if await self._hear(number):  # a new request has turns of its own
                last = number - 1 + settings.max_turns
            if number > last:
                break
            recalled = self._recall_turn(number) if number == 1 or recalled else None
            turn = recalled or await self._turn(number)
            self._shortenings, self._counted = 0, (len(self._messages), turn.usage.input_tokens)
            message, calls = transcript.split(turn.message)
            self._messages.append(message)
            answer = form.read(message["content"], calls, turn.finish_reason) if form else None
            if isinstance(answer, Answer):
                self._messages += [transcript.tool_result(call.id, "Accepted.") for call in calls]
                if recalled and await self._said(number + 1):
                    continue
                return self._result(answer.text, number, turn, answer.value)
            if calls:
                told = {call.id: f"Error: {answer}" for call in calls if form and form.takes(call)}
                work = ToolCalls(self._frame, self._toolbox, turn, recalled is not None)
                self._messages += await work.results(number, calls, told)
            elif answer:
                self._messages.append({"role": "user", "content": f"Error: {answer}"})
            elif not (recalled and await self._said(number + 1)):
                return self._result(message["content"], number, turn)
            if answer and (misses := misses + 1) == settings.max_answer_attempts:
                why = f"none of the model's {misses} answers fitted; the last was told: {answer}"
                raise self._unfinished(InvalidAnswerError, number, why)
        raise self._out_of_turns(last, "max_turns")

    async def _hear(self, number: int) -> bool:
        said = await self._said(number)
        self._messages += [{"role": "user", "content": text} for text in said]
        return bool(said)

    async def _said(self, number: int) -> list[str]:
        """The messages to its job that come before that turn.

        A job cannot succeed with one unread. It runs again, and so asks after its last turn.
        """
        frame = self._frame
        if frame.outer or (inbox := frame.approvals.inbox) is None:
            return []
        steps = frame.journal.steps
        has_begun = f"turn:{number}" in steps or f"shorten:{number}:0" in steps
        return await inbox.hear(f"said:{number}", not has_begun)

    def _result(self, text: str, turns: int, last: Turn, output: object = None) -> AgentResult:
        ending = (last.model, last.endpoint, last.finish_reason, output)
        return AgentResult(text, self._messages, self._frame.usage, turns, *ending)

    def _unfinished(self, kind: type[UnfinishedError], turns: int, why: str) -> AgentError:
        return kind(why, self._messages, self._frame.usage, turns)

    def _out_of_turns(self, turns: int, limit: str) -> AgentError:
        why = f"the agent had not finished after {turns} turns; raise {limit}"
        return self._unfinished(MaxTurnsError, turns, why)

    def _recall_turn(self, number: int) -> Turn | None:
        frame = self._frame
        for each in count():
            if not (edit := recall_paid(frame.journal, f"shorten:{number}:{each}", Edit)):
                break
            self._messages = transcript.edited(self._messages, edit.value)
            frame.count_recalled(edit.usage)
        self._shortenings = each
        if turn := recall(frame.journal, f"turn:{number}", Turn):
            frame.count_recalled(turn.usage)
        return turn

    async def _turn(self, number: int) -> Turn:
        frame, tried, paid = self._frame, 0, 0
        if refusal := refusal_of(frame.journal):
            raise refusal
        if self._settings.summarise_at and not self._shortenings:
            await self._summarise(number, self._settings.summarise_at)
        while True:
            with call_scope({}) as scope:
                try:
                    reply = await self._ask(number)
                    break
                except AgentError as error:
                    if tried == _MAX_SHORTENINGS or paid == _MAX_PAID_SHORTENINGS:
                        raise
                    name = f"shorten:{number}:{self._shortenings + tried}"
                    hook, key = "on_context_overflow", key_of(frame.journal, name)
                    with enter_step(name, hook, key, frame.journal, frame.budget) as step:
                        edit = await self._shorten(error, step, number)
                    if not edit:
                        raise
            await keep_paid(frame.journal, name, edit, scope.usage + step.recalled)
            self._messages = transcript.edited(self._messages, edit)
            tried, paid = tried + 1, paid + (scope.usage != Usage())
        box, names = self._toolbox, [call.name for call in reply.tool_calls]
        schemas = {name: digest for name in names if (digest := box.digest(name))}
        guarded = [name for name in schemas if box.offers[name].needs_approval]
        ending = (reply.model, reply.endpoint, schemas, guarded)
        turn = Turn(reply.message, reply.finish_reason, scope.usage, *ending)
        await keep(frame.journal, f"turn:{number}", turn)
        return turn

    async def _summarise(self, number: int, size: int) -> None:
        frame, old, (sent, counted) = self._frame, self._messages, self._counted
        size = int(size / max(1, counted / tokens_in(old[:sent])))  # some text has more tokens
        with call_scope({}) as scope:
            new = await summarised(old, size, partial(self._write_summary, number))
        if new:
            edit = transcript.edit_between(old, new)
            await keep_paid(frame.journal, f"shorten:{number}:0", edit, scope.usage)
            self._messages, self._shortenings = transcript.edited(old, edit), 1

    async def _write_summary(self, number: int, prompt: str) -> str:
        self._check_limits(number)
        routing = {name: self._keywords[name] for name in ("model", "fallbacks", "hooks")}
        return (await self._runtime.generate(prompt, timeout=self._time_left(), **routing)).text

    async def _ask(self, number: int) -> Reply:
        frame = self._frame
        self._check_limits(number)
        if frame.outer:
            if frame.budget.spent >= frame.budget.limit:
                raise self._out_of_turns(number - 1, "the outermost agent's max_inner_turns")
            frame.budget.spent += 1
        if frame.listener:
            return await self._ask_aloud(number, frame.listener)
        return await self._send(self._runtime.generate)

    def _check_limits(self, number: int) -> None:
        if anyio.current_time() >= self._frame.deadline:
            raise timed_out(self._frame.timeout)
        if reached := self._frame.reached_limit():
            why = f"the agent had not finished when {reached}; raise max_usage"
            raise self._unfinished(MaxUsageError, number - 1, why)

    def _send(self, method: Callable[..., T]) -> T:
        messages = self._settings.system + self._messages
        return method(messages, timeout=self._time_left(), **self._keywords)

    def _time_left(self) -> float | None:
        frame = self._frame
        return frame.timeout and max(frame.deadline - anyio.current_time(), 1e-9)

    async def _ask_aloud(self, number: int, listener: AgentListener) -> Reply:
        def announce(model: str) -> None:
            if model != (asked := self._runtime.resolve(self._keywords["model"])):
                listener(FellBack(asked, model))

        def say(reasoning: str, text: str) -> None:
            if reasoning:
                listener(ReasoningDelta(reasoning))
            if text:
                listener(TextDelta(text))

        listener(TurnStarted(number))
        async with self._send(self._runtime.stream) as stream:
            announce(stream.model)
            try:
                model = stream.model
                async for delta in stream:
                    if delta.is_restart:
                        listener(TurnStarted(number))
                        model = ""
                    say(delta.reasoning, delta.text)
                if stream.reply.model != model:
                    announce(stream.reply.model)
                return stream.reply
            except ClosedError:
                raise
            except AgentError:
                self._check_limits(number)
                if on_break_of(self._runtime, self._keywords) == "raise":
                    raise
        # Nothing of the turn has been acted on, and a plain call has every retry and fallback.
        listener(TurnStarted(number))
        reply = await self._send(self._runtime.generate)
        announce(reply.model)
        say(reply.reasoning, reply.text)
        return reply

    async def _shorten(self, error: AgentError, step: Step, number: int) -> Edit | None:
        """The host's way to shorten a transcript that does not fit, or else a summary."""
        hook, old = self._settings.hooks.on_context_overflow, self._messages
        if not hook and self._settings.summarise_at:
            write = partial(self._write_summary, number)
            hook = lambda _: summarised(old, tokens_in(old) // 2, write)  # noqa: E731
        # The requested model may be down, and its fallback the one that has no room.
        errors = (error, *(attempt.error for attempt in error.attempts))
        if not (hook and any(each and each.subtype in _TOO_LONG for each in errors)):
            return None
        event = OverflowEvent(transcript.messages_of(old, ""), error, self._frame.scope.tags)
        offered = None
        with anyio.CancelScope(deadline=self._frame.deadline):
            offered = await hook(event)
        if step.fatal:
            raise step.fatal
        if step.pending:
            raise ApprovalRequired(step.pending)
        if not offered:
            return None
        new = list(transcript.paired(transcript.messages_of(offered, "a shortened transcript")))
        return transcript.edit_between(old, new) if len(encode(new)) < len(encode(old)) else None
