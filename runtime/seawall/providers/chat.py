"""One conversational API at one endpoint: writing its bodies, and reading its replies."""

from collections.abc import Mapping
from typing import Any

from seawall_machines.config import Dialect, EndpointConfig
from seawall_machines.failures.errors import ValidationError
from seawall_machines.ticket import Marks

from .apis.caching import MarkedRequest, add_marks
from .apis.codec import Json, plain
from .apis.conversation import ChatRequest, Reply, Untranslatable
from .apis.names import legalise_names
from .apis.reasoning import FIELDS as SWITCHES
from .apis.registry import APIS
from .apis.turn import Turn
from .client import Client
from .clouds.routes import route_of
from .draft import CHAT, MESSAGES
from .http.post import Send
from .profiles import profile_for

_OF_THE_CALL = frozenset(("model", "stream", "stream_options"))  # whatever a body says


class ChatClient(Client[Reply]):
    def __init__(self, config: EndpointConfig, dialect: Dialect, send: Send) -> None:
        route = route_of(config, dialect)
        api = self._api = route.api
        super().__init__(config, dialect, route, api, send)
        field = config.max_tokens_param or profile_for(config).output_limit_field
        self._limit_field = field if field in api.output_limit_fields else None
        own_limits = APIS[config.dialect].output_limit_fields
        self._sets_limit = any(name in config.params for name in own_limits)
        self._takes_marks = dialect in (CHAT, MESSAGES)
        self._known_params: Json | None = None

    def body(self, request: ChatRequest, stream: bool) -> Json:
        """Raises `Untranslatable` where this API cannot carry the request faithfully."""
        config, api = self._config, self._api
        body = {**request.body}
        # These are dropped before and after translation, so that either API's name will do.
        for name in config.drop_params:
            body.pop(name, None)
        marks = request.marks if type(request) is MarkedRequest and self._takes_marks else None
        if request.dialect != self.dialect or (marks and self.dialect == CHAT):
            body = self._translated(body, request.dialect, marks)
        api.restore(body, self._source.origin)
        if config.params:
            if self._sets_limit:
                self._pop_limit(body)
            body.update(self._params())
        if self._limit_field and (limit := self._pop_limit(body)) is not None:
            body[self._limit_field] = limit
        options = None if _OF_THE_CALL.isdisjoint(body) else _take_call_fields(body)
        body |= self._model
        if stream:
            body |= api.stream_fields
            if not isinstance(options := options or {}, Mapping):
                raise ValidationError("stream_options must be a mapping")
            if api.stream_options:
                body["stream_options"] = {**options, **api.stream_options}
        for name in config.drop_params:
            body.pop(name, None)
        return body

    def _translated(self, body: Json, dialect: Dialect, marks: Marks | None) -> Json:
        body = {name: each for name, each in body.items() if name not in ("model", "stream")}
        try:
            body = dict(plain(body))
            if dialect == self.dialect and marks:
                add_marks(body, marks)
                return body
            body = APIS[dialect].to_common(body)
            legalise_names(body)
            if marks:
                add_marks(body, marks)
            if self.dialect == MESSAGES and "thinking" in self._params():
                body["thinking"] = self._params()["thinking"]  # the limit must leave it room
            return self._api.from_common(body)
        except (LookupError, TypeError, AttributeError) as error:
            problem = f"{type(error).__name__}: {error}"
            raise Untranslatable(f"the request is malformed ({problem})") from None

    def _params(self) -> Json:
        """The endpoint's `params`, which are written in its own API, in this one."""
        if self._known_params is None:
            self._known_params = self._translated_params()
        return self._known_params

    def _translated_params(self) -> Json:
        own, params = APIS[self._config.dialect], self._config.params
        if self.dialect == self._config.dialect or not params:
            return params
        for name in sorted(SWITCHES.intersection(params) - {"reasoning", "reasoning_effort"}):
            # The server is known to heed its own switch, and may not heed the translation.
            raise Untranslatable(f"the endpoint's parameter {name!r} belongs to {own.title}")

        def translated(extra: Json) -> Json:
            least = own.from_common({"messages": [{"role": "user", "content": "."}]})
            return self._api.from_common(own.to_common(least | plain(extra)))

        bare = translated({})
        return {name: each for name, each in translated(params).items() if bare.get(name) != each}

    def _pop_limit(self, body: Json) -> Any:
        limit = None
        for name in self._api.output_limit_fields:
            value = body.pop(name, None)
            limit = value if limit is None else limit
        return limit

    def read(self, request: ChatRequest, turn: Turn, body: bytes) -> Reply:
        turn.take_whole(body)
        turn.check()
        return turn.reply(body)


def _take_call_fields(body: Json) -> Any:
    """Remove them, and give the stream's options."""
    body.pop("model", None)
    body.pop("stream", None)
    return body.pop("stream_options", None)
