"""One kind of request at one address: sending it, and reading its answer."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import httpx
from msgspec import Struct
from msgspec.structs import replace

from seawall_machines.config import Dialect, EndpointConfig
from seawall_machines.failures.errors import AgentError

from .apis.codec import Json, encode
from .apis.conversation import ChatRequest
from .apis.names import own_names
from .apis.reader import Body, Reader, error_body
from .apis.registry import APIS
from .apis.turn import Source, Turn
from .apis.wire import Wire
from .clouds.routes import Route
from .draft import Check
from .http.post import Post, Response, Send
from .profiles import profile_for
from .reconnecting import Reconnecting

T = TypeVar("T")
OnResponse = Callable[[Response], object]  # told as soon as the status and headers have come

_HEADERS = {
    "user-agent": "seawall",
    "accept": "application/json",
    "accept-encoding": "gzip",
    "content-type": "application/json",
}


_UNSENT = Post.to(httpx.URL("http://batch"), {})
_STORED = Response(status=200, is_success=True)


def key_headers(config: EndpointConfig, key: str) -> dict[str, str]:
    usual = profile_for(config).key_headers.get(config.dialect)
    name = (config.api_key_header or usual or APIS[config.dialect].key_header).lower()
    bare_token = name == "authorization" and " " not in key
    return {name: f"Bearer {key}" if bare_token else key}


def basic_login(base_url: str) -> str:
    url = httpx.URL(base_url)
    login = f"{url.username}:{url.password}" if url.userinfo else ""
    return base64.b64encode(login.encode()).decode()


class Prepared(Struct):
    """One attempt's request, and what was done to it."""

    client: "Client[Any]"
    asked: ChatRequest
    post: Post
    headers: Mapping[str, str]  # the caller's and the credentials', before any rewrite
    fixes: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    checks: Sequence[Check] = ()
    refusal: bytes = b""  # the body of an error response, which may name a fix
    may_reconnect: bool = False  # its provider keeps the stream


class Client(Generic[T]):
    """Each kind of request says how its `body` is written, and how to `read` its answer."""

    def __init__(
        self, config: EndpointConfig, dialect: Dialect, route: Route, wire: Wire, send: Send
    ) -> None:
        self.dialect = dialect  # of the requests that it takes as they are
        self._config, self._wire, self._send = config, wire, send
        self._model = wire.fields_for(route.model)
        own = APIS[config.dialect].path
        self._urls = [wire.url(route.base, route.model, stream, own) for stream in (False, True)]
        self.usual_headers = {**_HEADERS, **wire.headers}
        if login := basic_login(config.base_url):
            self.usual_headers["authorization"] = f"Basic {login}"
        profile = profile_for(config)
        self._source = Source(
            dialect if dialect in APIS else config.dialect,
            route.api.origin(config),
            profile.characters_a_token,
            profile.thinks_in_tags,
        )
        # Headers seldom change, so the last are kept, checked and encoded, for each URL.
        self._headers: Mapping[str, str] | None = None
        self._posts: list[Post] = []

    def body(self, request: ChatRequest, stream: bool) -> Json:
        raise NotImplementedError

    def read(self, request: ChatRequest, turn: Any, body: bytes) -> T:
        raise NotImplementedError

    def prepare(
        self,
        request: ChatRequest,
        body: Json,
        headers: Mapping[str, str],
        stream: bool,
        content: bytes = b"",
    ) -> Prepared:
        """`content` is the body, if it has been encoded already."""
        if request.headers and request.dialect == self.dialect:
            headers = {**{name.lower(): each for name, each in request.headers.items()}, **headers}
        sent = headers
        if rewrite := self._wire.rewrite:
            rewrite(body, sent := dict(headers))
            content = b""
        if sent != self._headers:
            self._posts = [Post.to(url, {**self.usual_headers, **sent}) for url in self._urls]
            self._headers = dict(sent)
        post = replace(self._posts[stream], content=content or encode(body))
        return Prepared(self, request, post, headers)

    async def complete(self, prepared: Prepared, on_response: OnResponse) -> T:
        response = await self._send(prepared.post)
        try:
            # Audio or a second choice counts as an answer here, as the caller gets the raw body.
            turn = self._turn(prepared, response, every_event=True)
            on_response(response)
            if not response.is_success:
                raise await self._refusal(prepared, turn)
            if (body := response.whole()) is None:
                body = await Body(turn, self._wire.most_reply_bytes).read_into([])
                await response.aclose()
        except BaseException:
            await response.aclose()
            raise
        return self.read(prepared.asked, turn, body)

    def read_stored(self, request: ChatRequest, body: bytes) -> T:
        """An answer that came in a batch's results."""
        prepared = Prepared(self, request, _UNSENT, {})
        return self.read(request, self._turn(prepared, _STORED, every_event=True), body)

    async def open(self, prepared: Prepared, on_response: OnResponse, every_event: bool) -> Reader:
        """Returns at the first model output, or at the proper end of an answer that has none."""
        response, turn = await self._send(prepared.post), None
        try:
            turn = self._turn(prepared, response, every_event)
            on_response(response)
            if not response.is_success:
                raise await self._refusal(prepared, turn)
            if prepared.may_reconnect:
                reader: Reader = Reconnecting(turn, self._wire, prepared.post, self._send)
            else:
                reader = Reader(turn, self._wire)
            await reader.read()
            reader.sample = reader.pending[-1].data if reader.pending else b""
        except BaseException:
            await (turn.response if turn else response).aclose()
            raise
        return reader

    def _turn(self, prepared: Prepared, response: Response, every_event: bool) -> Turn:
        turn = self._wire.turn(self._source, response, prepared.post.content, every_event)
        if prepared.asked.dialect != self.dialect:
            turn.own_names = own_names(prepared.asked.body)
        return turn

    async def _refusal(self, prepared: Prepared, turn: Turn) -> AgentError:
        prepared.refusal = await error_body(turn)
        return turn.reported(prepared.refusal, turn.response.status)
