"""The errors of a conversation that ended at a limit, which hand back what it had come to."""

from typing import Any

from seawall_machines.failures.errors import AgentError
from seawall_machines.records import Usage


class UnfinishedError(AgentError):
    """A limit ended the run. A new one can go on from `messages`."""

    def __init__(
        self, message: str, messages: list[dict[str, Any]], usage: Usage, turns: int
    ) -> None:
        super().__init__(message)
        self.messages = messages
        self.usage = usage
        self.turns = turns


class InvalidAnswerError(UnfinishedError):
    """The model gave no answer of the `output` type in `max_answer_attempts`."""

    code = "INVALID_ANSWER"
