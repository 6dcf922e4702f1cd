"""What a call for embeddings gives back."""

from array import array
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from seawall_machines.failures.errors import Attempt
from seawall_machines.records import Usage

if TYPE_CHECKING:  # `array` takes a parameter only from Python 3.12
    _Floats = array[float]
else:
    _Floats = array


class Vector(_Floats):
    """One text's embedding, as packed floats that compare equal to a list of the same numbers.

    A list would take eight times the memory, and building it would be most of a call's CPU.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return bool(self.tolist() == other if isinstance(other, list) else super().__eq__(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Vector(self.typecode, found) if isinstance(index, slice) else found


class Embeddings(Struct):
    """The result of `runtime.embed`: one vector for each text, in the texts' order."""

    vectors: list[Vector]
    usage: Usage  # of every attempt of every request
    model: str
    upstream_model: str
    attempts: tuple[Attempt, ...] = ()

    @property
    def cost(self) -> float | None:
        """The cost of all its requests in USD, or None if no price is known."""
        return self.usage.cost

    @property
    def endpoint(self) -> str:
        """The endpoint that answered last. Replicas may have shared the work."""
        return next((a.endpoint for a in reversed(self.attempts) if a.outcome == "success"), "")

    @property
    def request_id(self) -> str:
        """The call's id, which is also on its attempts, its events and its spans."""
        return self.attempts[-1].request_id if self.attempts else ""

    def tolist(self) -> list[list[float]]:
        """The vectors as plain lists of floats."""
        return [vector.tolist() for vector in self.vectors]

    def __repr__(self) -> str:
        return f"Embeddings({len(self.vectors)} vectors, model={self.model!r}, usage={self.usage})"
