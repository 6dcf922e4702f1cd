"""Turns a step into a response, in the dialect of the path that was asked."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...hosts.server import Head
from .dialects import Anthropic, OpenAI, Responses
from .embeddings import Embeddings
from .steps import Answer, Fail, Hang, Raw, Reset

Dialect = OpenAI | Anthropic | Responses
# A range stands for the time from one chunk, by number, to another.
Part = Head | bytes | range | Hang | Reset

_JSON = {"content-type": "application/json"}
_EVENTS = {"content-type": "text/event-stream"}
_PIECE = 1 << 16  # bytes, so a long body is cut in the middle of its lines
_DIALECTS: dict[str, type[Dialect]] = {
    "messages": Anthropic,
    "responses": Responses,
    "embeddings": Embeddings,
}


def dialect_of(path: str, chat: type[OpenAI] = OpenAI) -> type[Dialect]:
    return _DIALECTS.get(path.rpartition("/")[2], chat)


def other_parts(
    step: Fail | Hang | Reset | Raw, dialect: type[Dialect], streamed: bool = False
) -> Iterator[Head | bytes | Hang | Reset]:
    if isinstance(step, Hang | Reset):
        yield step
    elif isinstance(step, Raw):
        yield step.status, step.headers
        body = step.body.encode() if isinstance(step.body, str) else step.body
        yield from (body[at : at + _PIECE] for at in range(0, len(body) or 1, _PIECE))
    else:
        as_event = streamed and step.in_body
        headers = {**(_EVENTS if as_event else _JSON), **step.headers}
        if step.retry_after is not None:
            headers["retry-after"] = f"{step.retry_after:.10g}"
        yield 200 if step.in_body else step.status, headers
        yield dialect.error_event(step) if as_event else dialect.error(step)


def answer_parts(step: Answer, writer: Dialect, streamed: bool) -> Iterator[Part]:
    then = replace(step.then, in_body=True) if isinstance(step.then, Fail) else step.then
    if streamed:
        yield 200, {**_EVENTS, **step.headers}
        yield writer.opening()
        for number, chunk in enumerate(step.chunks):
            yield range(max(number - 1, 0), number)
            yield writer.chunk(chunk)
        calls = writer.tool_calls() if step.tool_calls or not then else b""  # it ends the text
        if isinstance(then, Fail):
            yield calls + writer.error_event(then)
        else:
            yield calls + (b"" if then else writer.ending())
    else:
        yield range(len(step.chunks) - 1)
        yield 200, {**_JSON, **step.headers}
        if isinstance(then, Fail):
            yield writer.error(then)
        else:
            whole = writer.whole()
            yield whole[: len(whole) // 2] if then else whole
    if isinstance(then, Hang | Reset):
        yield then
