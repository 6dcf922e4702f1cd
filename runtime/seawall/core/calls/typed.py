"""A call with an `output`: ordinary calls, one after another, until an answer fits."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from msgspec.structs import asdict, replace

from seawall_machines.failures.errors import AgentError, Attempt, ValidationError
from seawall_machines.records import Usage

from ...providers.apis.conversation import ChatRequest, Reply
from ...providers.output import Answer, OutputForm, with_correction, with_format
from ...providers.output.requests import turns_of
from .unfinished import InvalidAnswerError

# Asking again would only end the same way.
_FINAL = {"length": "was cut off at the output limit", "content_filter": "was refused"}


class TypedReply(Reply, omit_defaults=True):
    """The field is not `Reply`'s, as every journal would then store it."""

    output: Any = None


class _Spent:
    """What the calls so far have used, as if they were one."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.attempts: tuple[Attempt, ...] = ()

    def include(self, result: Reply | AgentError) -> None:
        """Count it, and make it tell the total."""
        # It is reckoned from the attempts, and not the clock, so that a replay gives the same.
        offset = max((each.started + each.latency for each in self.attempts), default=0.0)
        self.attempts += tuple(replace(e, started=e.started + offset) for e in result.attempts)
        self.usage += result.usage
        result.usage, result.attempts = self.usage, self.attempts


async def generate_typed(
    generate: Callable[..., Awaitable[Reply]],
    request: ChatRequest,
    output: Any,
    most: int,
    timeout: float | None,
) -> Reply:
    if type(most) is not int or most < 1:
        raise ValidationError(f"max_answer_attempts must be a positive whole number, not {most!r}")
    form = OutputForm.of(output)
    request = with_format(request, form.response_format)
    spent, began, left = _Spent(), anyio.current_time(), timeout
    for number in range(1, most + 1):
        try:
            reply = TypedReply(**asdict(await generate(request, timeout=left)))
        except AgentError as error:
            if number > 1:
                spent.include(error)
                error.message = error.message.replace(f"its {left:g} s", f"its {timeout:g} s")
            raise
        spent.include(reply)
        if reply.tool_calls:
            return reply
        flaw = _FINAL.get(reply.finish_reason)
        answer = f"it {flaw}" if flaw else form.read(reply.text)
        if isinstance(answer, Answer):
            reply.output = answer.value
            return reply
        request = with_correction(request, reply.text, answer)
        why = f"none of the model's {number} answers fitted; the last was told: {answer}"
        if flaw:
            why = f"the model's answer {flaw}"
            break
        left = timeout and max(began + timeout - anyio.current_time(), 1e-9)
    invalid = InvalidAnswerError(why, turns_of(request), spent.usage, number)
    invalid.attempts, invalid.request_id = spent.attempts, reply.request_id
    raise invalid
