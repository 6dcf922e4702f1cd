"""What came of one row of a table."""

from typing import Any

from msgspec import Struct

from seawall_machines.records import Usage

from ...providers.apis.embeddings.vectors import Vector


class RowError(Struct, frozen=True):
    """Why a row has no usable answer."""

    code: str  # such as "CONTEXT_LENGTH"
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" if self.message else self.code


class Row(Struct, frozen=True):
    """The answer to one row of a table."""

    status: str  # "whole", "cut", "refused", "failed" or "unanswered"
    text: str | None = None
    output: Any = None  # the typed answer, if one was asked for
    vector: Vector | None = None  # the embedding, if one was asked for
    error: RowError | None = None
    usage: Usage = Usage()
    model: str = ""
    data: Any = None  # `output` in its JSON form, of dicts and lists

    @property
    def cost(self) -> float | None:
        """The row's cost in USD, or None if no price is known."""
        return self.usage.cost
