"""A provider's embeddings, checked against what was asked for."""

import sys
from math import isfinite

import msgspec
from msgspec import Struct

from seawall_machines.failures.errors import AgentError
from seawall_machines.records import Usage

from ..codec import UNREADABLE, Json
from ..turn import Turn
from ..usage import read_usage
from .vectors import Vector


class _Item(Struct, gc=False):
    embedding: bytes | list[float]  # bytes come as base64
    index: int | None = None


class _Answer(Struct, gc=False):
    data: list[_Item] | None = None
    usage: Json | None = None


_decoder = msgspec.json.Decoder(_Answer)


class EmbeddingsTurn(Turn):
    decoder = _decoder

    def vectors(self, body: bytes, count: int) -> list[Vector]:
        """Raises unless there is one for each text, and all have one length."""
        try:
            answer = _decoder.decode(body)
        except UNREADABLE as error:
            raise self.failure(f"the reply is cut short or is not embeddings: {error}") from None
        if answer.usage:
            usage = read_usage(answer.usage)
            self.usage = Usage(usage.input_tokens or usage.total_tokens, cost=usage.cost)
        if (items := answer.data) is None:
            raise self.reported(body)
        if len(items) != count:
            raise self.failure(f"the reply has {len(items)} vectors for {count} texts")
        places = [item.index or 0 for item in items]
        if any(places):  # some servers number none of them, and some leave out only the 0
            if sorted(places) != [*range(count)]:
                raise self.failure("the reply's vectors are not numbered once each")
            items.sort(key=lambda item: item.index or 0)
        try:
            vectors = [*map(_vector, items)]
        except ValueError:
            raise self.failure("a vector's bytes are not a whole number of floats") from None
        for vector in vectors:
            if not 0 < len(vector) == len(vectors[0]):
                raise self.failure("the reply's vectors are empty, or differ in length")
            # A model that overflows spoils the whole vector, since it is normalised.
            if not isfinite(next(iter(vector))):
                raise self.failure("a vector in the reply is not made of finite numbers")
        return vectors

    def wrong_length(self, length: int, expected: int) -> AgentError:
        message = f"the reply's vectors have {length} dimensions, and not {expected}"
        return self.failure(message).replace(retryable=False)  # it would only be paid for again


def _vector(item: _Item) -> Vector:
    if isinstance(item.embedding, list):
        return Vector("d", item.embedding)
    vector = Vector("f", item.embedding)
    if sys.byteorder == "big":
        vector.byteswap()
    return vector


def stored_vectors(body: str) -> list[Vector]:
    """Of a body that `writing` made."""
    return [*map(_vector, _decoder.decode(body).data or ())]
