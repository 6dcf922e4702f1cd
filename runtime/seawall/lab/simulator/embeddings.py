"""The provider's side of the embeddings API, with OpenAI's limits."""

import struct
from hashlib import shake_128
from math import hypot
from typing import Any

from msgspec.json import encode

from seawall_machines.records import Usage

from .dialects import OpenAI
from .steps import Answer, Fail, count_tokens

DIMENSIONS = 8
_MOST_TEXTS, _MOST_TOKENS, _LONGEST = 2048, 300_000, 8192


def vector_for(text: str | list[int], model: str, dimensions: int = DIMENSIONS) -> list[float]:
    """The simulated provider's vector: of length 1, and fixed by the text and the model."""
    raw = [byte - 127.5 for byte in shake_128(encode([model, text])).digest(dimensions)]
    length = hypot(*raw)
    return [*struct.unpack(f"<{dimensions}f", _packed([each / length for each in raw]))]


def _packed(vector: list[float]) -> bytes:
    return struct.pack(f"<{len(vector)}f", *vector)


def texts_of(body: dict[str, Any]) -> list[Any]:
    given = body["input"]
    return given if isinstance(given, list) and given and type(given[0]) is not int else [given]


def _tokens(text: str | list[int]) -> int:
    return count_tokens(text) if isinstance(text, str) else len(text)


def refusal_of(body: dict[str, Any]) -> Fail | None:
    texts = texts_of(body)
    if len(texts) > _MOST_TEXTS or not all(t and isinstance(t, str | list) for t in texts):
        return Fail(400, "'$.input' is invalid.")
    sizes = [*map(_tokens, texts)]
    if max(sizes) > _LONGEST:
        return Fail(400, f"This model's maximum context length is {_LONGEST} tokens.")
    if sum(sizes) > _MOST_TOKENS:
        message = f"Requested {sum(sizes)} tokens, max {_MOST_TOKENS} tokens per request"
        return Fail(400, message, "max_tokens_per_request")
    return None


class Embeddings(OpenAI):
    """Any `Answer` stands for the right vectors."""

    def count(self, answer: Answer) -> Usage:
        return Usage(sum(map(_tokens, texts_of(self.request.body))))

    def whole(self) -> bytes:
        body = self.request.body
        texts, dimensions = texts_of(body), body.get("dimensions") or DIMENSIONS
        write = _packed if body.get("encoding_format") == "base64" else list
        vectors = (write(vector_for(text, self.model, dimensions)) for text in texts)
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
        tokens = self.usage.input_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return encode({"object": "list", "data": data, "model": self.model, "usage": usage})
