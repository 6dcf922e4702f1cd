"""The error hierarchy, and the one table that says what each kind of failure means."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from enum import Enum, StrEnum, auto
from typing import Any, ClassVar, Literal, Self, TypeVar

from msgspec import Struct

from ..records import Usage

E = TypeVar("E", bound="AgentError")
Result = Literal["success", "failure", "cancelled", "skipped", "fixed"]


class ErrorKind(StrEnum):
    """The coarse kind of a failure, which picks the list of fallbacks."""

    RATE_LIMIT = auto()
    CONTEXT_WINDOW = auto()
    CONTENT_POLICY = auto()
    AUTH_ERROR = auto()
    SERVER_ERROR = auto()
    TIMEOUT = auto()
    OTHER = auto()

    # These need the classifier, which builds on this module, so `foreign.py` supplies them.
    from_status: ClassVar[Callable[..., ErrorKind]]
    classify: ClassVar[Callable[[BaseException], ErrorKind]]
    is_timeout: ClassVar[Callable[[BaseException], bool]]


class Fault(StrEnum):
    """Whose fault a failure is."""

    ENDPOINT = auto()  # any call might have met it there
    KEY = auto()  # the endpoint's key is refused, or its account is at a limit
    REQUEST = auto()  # other requests are answered, and this one is not
    TENANT = auto()  # its sender brought a key of its own, and that one is refused or at a limit
    OURS = auto()  # this process sent a stale key, ran short of something, or was not listening


class Attempt(Struct, frozen=True):
    """One try at one endpoint. A skipped attempt was never sent, and `error` says why.

    A fixed attempt was refused for a cause that the next one, as its `fixes` say, was sent without.
    """

    endpoint: str
    model: str
    outcome: Result
    request_class: str
    tags: Mapping[str, Any]
    started: float = 0.0  # seconds after the call began
    latency: float = 0.0
    usage: Usage = Usage()
    error: AgentError | None = None
    dialect: str = ""  # the API that it was sent in
    fixes: tuple[str, ...] = ()  # the changes that its request needed
    dropped: tuple[str, ...] = ()  # the parameters that it was sent without
    tenant: str | None = None
    key: str | None = None  # the name of the gateway's key that it came with
    user: str | None = None  # the end user whom its request named
    provider_request_id: str | None = None  # for the provider's support
    request_id: str = ""  # Seawall's own, which all of a call's attempts share

    @property
    def cost(self) -> float | None:
        """USD, or None if its endpoint has no price."""
        return self.usage.cost

    @property
    def fault(self) -> Fault | None:
        """Whose fault its failure was, if it failed."""
        return self.error.fault if self.error else None

    @property
    def is_billed(self) -> bool:
        """Whether the provider may have charged for it."""
        return self.outcome == "success" or self.usage.estimated or self.usage.total_tokens > 0

    def __str__(self) -> str:
        detail = f" ({self.error.message})" if self.error else ""
        return f"{self.endpoint}: {self.outcome}{detail}"


class Classification(Struct, frozen=True):
    """A failure's broad `type`, such as "overload", and its `subtype`, such as "rate_limit"."""

    type: str
    subtype: str


class AgentError(Exception):
    """The base of every error that Seawall raises."""

    code = "UNKNOWN"
    default_subtype: ClassVar[str] = "unknown"
    partial = ""  # the text that a stream had delivered before it failed
    usage = Usage()  # of all the failed call's attempts
    request_id = ""  # of the failed call, unless it was refused before it began
    _fault: Fault | None = None  # where settling its attempt found another than the usual one

    def __init__(
        self,
        message: str = "",
        *,
        subtype: str | None = None,
        code: str | None = None,
        cause: BaseException | None = None,
        retryable: bool | None = None,
        status: int | None = None,
        retry_after: float | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.subtype = subtype or self.default_subtype
        self.code = code or self.code
        self.cause = self.__cause__ = cause
        transient = self.failure.type in ("overload", "transport")
        self.retryable = transient if retryable is None else retryable
        self.status = status
        self.wait_hint = retry_after  # None where nobody said how long to wait
        self.metadata = dict(metadata or {})
        self.attempts: tuple[Attempt, ...] = ()

    @property
    def cost(self) -> float | None:
        """USD for all the failed call's attempts, or None if no price is known."""
        return self.usage.cost

    @property
    def failure(self) -> Failure:
        return FAILURES[self.subtype]

    @property
    def fault(self) -> Fault:
        """Whose fault it is: "endpoint", "key", "request", "tenant" or "ours"."""
        return self._fault or self.failure.fault

    @property
    def kind(self) -> ErrorKind:
        """The coarse kind, which picks the list of fallbacks."""
        return self.failure.kind

    @property
    def classification(self) -> Classification:
        """Its type and its subtype."""
        return Classification(self.failure.type, self.subtype)

    @property
    def retry_after(self) -> float | None:
        """Seconds to wait before another try, or None if nobody said."""
        return self.wait_hint

    @property
    def summary(self) -> str:
        """The kind of failure without the provider's words, which may quote a request."""
        return f"{self.subtype} (HTTP {self.status})" if self.status else self.subtype

    def replace(self, **fields: Any) -> Self:
        """A copy with some fields changed, so that callers never share one exception."""
        return _rebuild(type(self), self.__dict__ | fields)

    def __str__(self) -> str:
        lines = (f"\n  {number}. {attempt}" for number, attempt in enumerate(self.attempts, 1))
        return self.message + "".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another library's exception may hold the request, and with it the key.
        cause = self.cause if isinstance(self.cause, AgentError) else None
        return _rebuild, (type(self), self.__dict__ | {"cause": cause})


def _rebuild(cls: type[E], fields: dict[str, Any]) -> E:
    error = cls.__new__(cls)
    error.__dict__.update(fields)
    error.args = (error.message,)
    error.__cause__ = error.cause
    return error


class RateLimitError(AgentError):
    """The provider asks for less traffic. `metadata["limit"]` may be "tokens" or "concurrency"."""

    code = "RATE_LIMIT"
    default_subtype = "rate_limit"

    @property
    def retry_after(self) -> float:
        """Seconds to wait before another try, which is 1 if the provider did not say."""
        return 1.0 if self.wait_hint is None else self.wait_hint


class ModelError(AgentError):
    """The provider failed, lacks the model, or refused the request. `subtype` says which."""

    code = "MODEL_ERROR"
    default_subtype = "server_error"


class TimeoutError(AgentError, builtins.TimeoutError):
    """An attempt or a whole call ran out of time. It is also the builtin `TimeoutError`."""

    code = "TIMEOUT"
    default_subtype = "timeout"


class TransportError(AgentError):
    """A connection could not be made, or it broke."""

    code = "TRANSPORT"
    default_subtype = "network"


class QuotaError(AgentError):
    """The account's credit or quota is spent, so a retry will not help soon."""

    code = "QUOTA_EXHAUSTED"
    default_subtype = "quota_exhausted"


class BudgetError(QuotaError):
    """Never sent, as its tenant's budget is spent. `retry_after` is until the period ends."""

    code = "BUDGET_SPENT"


class AuthenticationError(AgentError):
    """The provider refused the key."""

    code = "AUTHENTICATION"
    default_subtype = "invalid_auth"


class AuthorizationError(AgentError):
    """The key, or the tenant, is not allowed to make this request."""

    code = "AUTHORIZATION"
    default_subtype = "forbidden"


class ContextLengthError(AgentError):
    """The prompt, or its `max_tokens`, is more than the model has room for."""

    code = "CONTEXT_LENGTH"
    default_subtype = "context_length"


class ContentPolicyError(AgentError):
    """The provider's filter refused the request or its answer."""

    code = "CONTENT_POLICY"
    default_subtype = "content_policy"


class ValidationError(AgentError, ValueError):
    """The caller's mistake: a wrong config, argument or input file."""

    code = "VALIDATION"
    default_subtype = "invalid_request"


class CircuitOpenError(AgentError):
    """Never sent, because the endpoint keeps failing. `cause` is its latest failure."""

    code = "CIRCUIT_OPEN"
    default_subtype = "model_unavailable"


class OverloadedError(AgentError):
    """Never sent, because its endpoint or its tenant's limits could not take it in time."""

    code = "OVERLOADED"
    default_subtype = "model_unavailable"


class ClosedError(AgentError):
    """The runtime closed before the call ended."""

    code = "CLOSED"


class StoreError(AgentError):
    """The store is out of reach, full or locked. A write may or may not have been made."""

    code = "STORE"


class ToolExecutionError(AgentError):
    """An agent's tool failed. Raise it in a tool to choose the words that the model is told."""

    code = "TOOL_EXECUTION"

    def __init__(
        self, message: str = "", *, tool_name: str = "", tool_input: Any = None, **fields: Any
    ) -> None:
        super().__init__(message, **fields)
        self.tool_name = tool_name
        self.tool_input = tool_input


class MCPError(ToolExecutionError):
    """An MCP server could not be reached, or a call to one of its tools failed."""

    code = "MCP_CONNECTION"
    default_subtype = "network"


class MCPInputValidationError(MCPError):
    """The arguments broke the schema of an MCP server's tool, and were not sent."""

    code = "MCP_VALIDATION"
    default_subtype = "invalid_request"


class Effect(Enum):
    """What a failure does to its endpoint."""

    NONE = auto()
    SLOW_DOWN = auto()  # pause and pace; the endpoint is well
    HOLD = auto()  # this process is short of something: open no more until some calls end
    COUNT = auto()  # one failure for the circuit
    OPEN = auto()  # open the circuit at once, for long


class Again(Enum):
    """Where a failed call may go next."""

    QUEUE = auto()  # the same endpoint; this is pacing and uses no retry
    RETRY = auto()  # a replica, or the same endpoint after a backoff
    REPLICA = auto()  # the fault is this endpoint's, and will not pass
    FALLBACK = auto()  # the fault is the request's, so only another model can help


class Failure(Struct, frozen=True):
    type: str
    kind: ErrorKind
    error: builtins.type[AgentError]
    fault: Fault  # unless the attempt's circumstances say otherwise
    effect: Effect
    again: Again

    @property
    def witnesses(self) -> int:
        """How many different requests must meet it before all others are held back."""
        if self.effect is Effect.OPEN or self.type == "authentication":
            return 2
        # A 403 or a 404 is often about something that a request names, and is cheap to risk.
        return 20 if self.again is Again.REPLICA else 5


_K, _F, _E, _A = ErrorKind, Fault, Effect, Again
# fmt: off
FAILURES: Mapping[str, Failure] = {subtype: Failure(*row) for subtype, row in {
    "rate_limit":        ("overload",         _K.RATE_LIMIT,     RateLimitError,      _F.KEY,      _E.SLOW_DOWN, _A.QUEUE),
    "model_unavailable": ("overload",         _K.SERVER_ERROR,   ModelError,          _F.ENDPOINT, _E.COUNT,     _A.RETRY),
    "server_error":      ("overload",         _K.SERVER_ERROR,   ModelError,          _F.ENDPOINT, _E.COUNT,     _A.RETRY),
    "timeout":           ("overload",         _K.TIMEOUT,        TimeoutError,        _F.ENDPOINT, _E.COUNT,     _A.RETRY),
    "network":           ("transport",        _K.OTHER,          TransportError,      _F.ENDPOINT, _E.COUNT,     _A.RETRY),
    "stale_socket":      ("transport",        _K.OTHER,          TransportError,      _F.OURS,     _E.NONE,      _A.RETRY),
    "no_descriptors":    ("transport",        _K.OTHER,          TransportError,      _F.OURS,     _E.HOLD,      _A.QUEUE),
    "quota_exhausted":   ("authorization",    _K.RATE_LIMIT,     QuotaError,          _F.KEY,      _E.OPEN,      _A.REPLICA),
    "invalid_auth":      ("authentication",   _K.AUTH_ERROR,     AuthenticationError, _F.KEY,      _E.COUNT,     _A.REPLICA),
    "forbidden":         ("authorization",    _K.AUTH_ERROR,     AuthorizationError,  _F.ENDPOINT, _E.COUNT,     _A.REPLICA),
    "model_not_found":   ("invalid_request",  _K.OTHER,          ModelError,          _F.ENDPOINT, _E.COUNT,     _A.REPLICA),
    "context_length":    ("context_overflow", _K.CONTEXT_WINDOW, ContextLengthError,  _F.REQUEST,  _E.NONE,      _A.FALLBACK),
    "max_tokens":        ("context_overflow", _K.CONTEXT_WINDOW, ContextLengthError,  _F.REQUEST,  _E.NONE,      _A.FALLBACK),
    "content_policy":    ("content_policy",   _K.CONTENT_POLICY, ContentPolicyError,  _F.REQUEST,  _E.NONE,      _A.FALLBACK),
    "invalid_request":   ("invalid_request",  _K.OTHER,          ModelError,          _F.REQUEST,  _E.NONE,      _A.FALLBACK),
    "request_too_large": ("invalid_request",  _K.OTHER,          ModelError,          _F.REQUEST,  _E.NONE,      _A.FALLBACK),
    "unknown":           ("unknown",          _K.OTHER,          AgentError,          _F.REQUEST,  _E.NONE,      _A.FALLBACK),
}.items()}
# fmt: on


def error_for(subtype: str, message: str, **fields: Any) -> AgentError:
    """The error of the class that the table gives `subtype`."""
    return FAILURES[subtype].error(message, subtype=subtype, **fields)


def first_of(error: BaseException) -> BaseException:
    """The error itself, or the first one in a group, however deep."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
