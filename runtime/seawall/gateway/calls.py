"""Answering an HTTP request from the runtime, whichever client or server carried it."""

from collections.abc import Mapping
from functools import lru_cache
from math import inf
from typing import Any
from urllib.parse import quote

import anyio.lowlevel
import msgspec

from seawall_machines.failures.errors import AgentError, ValidationError

from ..core.calls.runtime import Runtime, on_break_of
from ..core.calls.stream import Stream
from ..providers.apis import embeddings
from ..providers.apis.api import Api
from ..providers.apis.codec import UNREADABLE, Json, encode
from ..providers.apis.conversation import ChatRequest, Reply
from ..providers.apis.embeddings.inputs import parts_of
from ..providers.apis.embeddings.vectors import Embeddings
from ..providers.apis.embeddings.writing import pieces
from ..providers.apis.registry import APIS
from .error_responses import body_of, headers_of, status_of
from .event_stream import EventStream

EMBEDDINGS = "embeddings"
COST_DIGITS = 12
_COST = f"%.{COST_DIGITS}f"

_OPTION_HEADERS = {
    "request_class": "x-seawall-request-class",
    "session": "x-seawall-session",
    "tenant": "x-seawall-tenant",
}
_LARGE = 16 * 1024  # bytes; a shorter body is quicker to decode whole
_Scalar = str | int | float | bool | None
_Item = dict[str, msgspec.Raw] | list[Any] | _Scalar
_TEXTS, _QUOTE = ("content", "output"), ord('"')
_any = msgspec.json.Decoder().decode
_whole = msgspec.json.Decoder(Json).decode
_outline = msgspec.json.Decoder(dict[str, list[_Item] | dict[str, Any] | _Scalar]).decode


class Request(msgspec.Struct):
    method: str
    path: str
    headers: Mapping[str, str]  # the names are in lower case
    body: bytes


class Response(msgspec.Struct):
    status: int
    headers: dict[str, str]
    body: bytes | EventStream  # whoever sends `EventStream` on must close them


async def answer(runtime: Runtime, request: Request, options: Mapping[str, Any]) -> Response:
    """`options` are the call's keywords. A call that fails becomes a response with its error."""
    route = next((name for name, path in paths().items() if request.path.endswith(path)), None)
    try:
        if request.method != "POST" or route is None:
            served = ", ".join(api.title for api in APIS.values())
            raise ValidationError(
                f"seawall.http_client serves {served} and embeddings,"
                f" not {request.method} {request.path};"
                " make other calls inside runtime.call"
            )
        given = request.headers
        chosen = {name: given[h] for name, h in _OPTION_HEADERS.items() if h in given}
        body = read_body(request.body, route)
        return await respond(runtime, route, body, given, {**options, **chosen})
    except AgentError as error:
        return failure(error, request)


def paths() -> dict[str, str]:
    """The path of each route. A route is named by its dialect, or is `EMBEDDINGS`."""
    return {name: api.path for name, api in APIS.items()} | {EMBEDDINGS: embeddings.PATH}


def failure(error: AgentError, request: Request) -> Response:
    api = next((api for api in APIS.values() if request.path.endswith(api.path)), None)
    return error_response(error, api)


def error_response(error: AgentError, api: Api | None) -> Response:
    headers = headers_of(error)
    stamp(headers, error.request_id, error.cost)
    return Response(status_of(error), headers, encode(body_of(error, api)))


def stamp(headers: dict[str, str], request_id: str, cost: float | None = None) -> None:
    if request_id:
        headers["x-request-id"] = headers["request-id"] = request_id  # Anthropic's SDK reads that
    if cost is not None:
        headers["x-seawall-cost"] = (_COST % cost).rstrip("0").rstrip(".")


async def respond(
    runtime: Runtime,
    route: str,
    body: Json,
    headers: Mapping[str, str],
    options: Json,
    begin_after: float = inf,
    is_marked: bool = False,
) -> Response:
    """Make the call, or raise. A stream begins after `begin_after` seconds, content or not."""
    options["model"] = body.pop("model", None)
    if route == EMBEDDINGS:
        options.pop("fallbacks", None)  # a client's are for its conversations
        texts, fields = parts_of(body)
        result = await runtime.embed(texts, extra_body=fields, **options)
        written: list[bytes] = []
        for piece in pieces(result, fields.get("encoding_format")):
            if len(written) > 1:  # millions of floats take long, and other callers are waiting
                await anyio.lowlevel.checkpoint()
            written.append(piece)
        return _success("application/json", result, b"".join(written))
    streaming = bool(body.pop("stream", False))
    # Nothing else is forwarded: the caller's key, organisation and project belong to no endpoint.
    forwarded = {
        name: headers[name]
        for each in APIS.values()
        for name in each.caller_headers
        if name in headers
    }
    chat = ChatRequest(body, route, forwarded, every_event=streaming, is_marked=is_marked)
    if streaming:
        stream = runtime.stream(chat, **options)
        events = EventStream(stream, route, body, on_break_of(runtime, options) == "restart")
        await events.start(runtime, begin_after)
        if not events.is_open:  # it is not yet known who will answer
            return Response(200, {"content-type": "text/event-stream"}, events)
        return _success("text/event-stream", events.source, events)
    reply = await runtime.generate(chat, **options)
    is_own = reply.dialect == route
    content = reply.body if is_own else APIS[route].writer(reply.model, body).whole(reply)
    return _success("application/json", reply, content)


def read_body(content: bytes, route: str) -> Json:
    try:
        if len(content) <= _LARGE or route == EMBEDDINGS:
            return _whole(content)
        if not content.isascii():
            content.decode()  # the text that stays encoded would not be checked otherwise
        body: Json = _outline(content)
        for name, value in body.items():
            if isinstance(value, list):
                _decode_fields(value, _TEXTS if name in APIS[route].prompt_fields else ())
        return body
    except UNREADABLE as error:
        raise ValidationError(f"the request's body is not a JSON object: {error}") from None


def _decode_fields(items: list[Any], texts: tuple[str, ...]) -> None:
    """A message's text stays encoded, as most of a long request is text that is only sent on."""
    for item in items:
        if type(item) is dict:
            for name, raw in item.items():
                if name not in texts or memoryview(raw)[0] != _QUOTE:
                    item[name] = _any(raw)


@lru_cache(maxsize=1024)
def _header_value(name: str) -> str:
    return quote(name, "/:@")


def _success(kind: str, source: Reply | Stream | Embeddings, body: bytes | EventStream) -> Response:
    headers = {
        "content-type": kind,
        "x-seawall-model": _header_value(source.model),
        "x-seawall-endpoint": _header_value(source.endpoint),
    }
    stamp(
        headers, source.request_id, source.cost if isinstance(source, (Reply, Embeddings)) else None
    )
    return Response(200, headers, body)
