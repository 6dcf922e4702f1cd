"""All that the rest of Seawall knows of a wire API. No other code asks which API it has."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from msgspec import Struct

from seawall_machines.config import EndpointConfig

from ..http.sse import event
from .codec import Json, encode
from .conversation import Delta, Reply, restore_messages
from .marks import Issued
from .state import host_of
from .wire import Wire


class Writer(Protocol):
    """Writes an answer that came in another API: `whole`, or each `delta` and then the `end`."""

    def whole(self, reply: Reply) -> bytes: ...
    def delta(self, delta: Delta) -> bytes: ...
    def end(self, reply: Reply) -> bytes: ...


class AccountAffinity(Struct, frozen=True):
    """For an API whose requests may refer to what one account issued. See `marks`."""

    holder_of: Callable[[Mapping[str, Any]], str | None]  # the account that a request needs
    issued: Issued
    may_issue: Callable[[bytes], bool]  # a quick test, which spares most events their decoding
    # The account of a request's reasoning. An API that has this checks accounts in its `restore`.
    issuer_of: Callable[[Mapping[str, Any]], str | None] | None = None
    asked_by: str | None = None  # a field without which a request is issued nothing


_COMMENT = b": ping\n\n"


class Api(Wire, frozen=True, kw_only=True):
    title: str  # its name in error messages
    count_path: str = ""  # where it counts a request's tokens, if it does
    key_header: str = "authorization"  # a provider's profile may name another
    caller_headers: tuple[str, ...] = ()  # passed on from a caller of the gateway

    # Requests. Each translation owns its argument, and raises `Untranslatable` rather than guess.
    # A message in the common form may hold `STATE`, which only its origin may be sent.
    prompt_fields: tuple[str, ...]
    output_limit_fields: tuple[str, ...]  # the first that is set counts; the last is the usual one
    stream_options: Mapping[str, Any] = {}  # what a stream must ask for to be told its usage
    to_common: Callable[[Json], Json]
    from_common: Callable[[Json], Json]

    # A provider's private state. Endpoints of one `origin` accept each other's, and `restore`
    # leaves in a request, already in this API, only the state of the origin that it is given.
    origin: Callable[[EndpointConfig], str] = host_of
    restore: Callable[[Json, str], None] = restore_messages
    affinity: AccountAffinity | None = None
    # Whether the provider may act for a request, and not only answer. If so, it is sent just once.
    may_act: Callable[[Mapping[str, Any]], bool] = lambda body: False

    # Answering a caller. `writer` and `relay` are also given the body of the caller's request.
    writer: Callable[[str, Json], Writer]  # takes the name of the model that answered
    relay: Callable[[Delta, Json], bytes]  # frames an event that came in this same API
    end_marker: bytes = b""  # follows the last relayed event
    # The writer of the rest, where relayed text broke off. It is also given the first and the
    # latest bytes sent. Events that would close that text are held until something follows them.
    take_over: Callable[[str, Json, bytes, bytes], Writer] | None = None
    closing_events: tuple[str, ...] = ()
    error_body: Callable[[Json], Json]  # wraps an error's `message`, `type`, `code` and so on
    # Its clients know an overflow only by one of these. The first is added if a message has none.
    overflow_words: tuple[str, ...] = ()
    # Ends a stream with such a body. It is also given the first and the latest bytes sent.
    error_event: Callable[[Json, bytes, bytes], bytes] = lambda body, *_: event(
        encode(body), "error"
    )
    ping: bytes = _COMMENT  # tells a caller that the stream is alive
    first_ping: bytes = _COMMENT  # the same, before the stream's first event
