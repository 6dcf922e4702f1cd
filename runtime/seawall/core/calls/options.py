"""A call's arguments, checked before anything is queued or sent."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from inspect import Parameter, Signature, signature
from os import PathLike
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_type_hints

from msgspec.structs import replace

from seawall_machines.config import OnBreak
from seawall_machines.failures.errors import ValidationError

from ...providers.apis.conversation import ChatRequest, Prompt
from ...providers.apis.embeddings.inputs import Texts
from ...providers.apis.formats import MAX_ANSWER_ATTEMPTS
from ...providers.apis.images import with_image_parts
from ...providers.apis.registry import APIS
from ..config.keywords import body_of, check_body
from ..config.options import CALL_KEYWORDS, DataOptions, wrong_type
from .hooks import Hooks, check_hooks

P = ParamSpec("P")
R = TypeVar("R")

_SYSTEM_FIELDS = {"anthropic": "system", "responses": "instructions"}


def _hooks(name: str, value: object) -> object:
    check_hooks(value)
    return value


class CallKeywords(DataOptions, total=False):
    """The options that every kind of call takes, as a `TypedDict` of keywords."""

    hooks: Annotated[Hooks | None, _hooks]


_CHECKS = {name: hint.__metadata__[0] for name, hint in CallKeywords.__annotations__.items()}
_UNSET = dict.fromkeys(_CHECKS)


def pop_options(keywords: dict[str, Any]) -> CallKeywords:
    """Take a call's own options out of its keywords, which leaves the provider's.

    The result has every option, checked, with None for those that were not given.
    """
    options = _UNSET.copy()
    for name in CALL_KEYWORDS.intersection(keywords):
        if (value := keywords.pop(name)) is not None:
            options[name] = _CHECKS[name](name, value)
    return options  # type: ignore[return-value]


def only_options(**keywords: Any) -> CallKeywords:
    """As `pop_options`, for an interface that takes no other keywords."""
    options = pop_options(keywords)
    for name in keywords:
        raise TypeError(f"unexpected keyword argument {name!r}")
    return options


def open_keywords(
    *,
    model: str | None = None,
    request_class: str | None = None,
    timeout: float | None = None,
    session: str | None = None,
    tags: Mapping[str, Any] | None = None,
    fallbacks: Iterable[str] | None = None,
    tenant: str | None = None,
    on_break: OnBreak | None = None,
    hooks: Hooks | None = None,
    **params: Any,
) -> None:
    """`CallKeywords` beside a provider's keywords, for type checkers alone.

    It can go once mypy lets a `TypedDict` take other keys (PEP 728's `extra_items`).
    """


class Signatures(Generic[P]):
    """Each method is the signature of an interface, whose last parameters are those given here."""

    def __init__(self, keywords: Callable[P, None]) -> None: ...

    def chat(
        _, self: Any, /, prompt: Prompt | ChatRequest, *args: P.args, **params: P.kwargs
    ) -> None: ...

    def generate(
        _,
        self: Any,
        /,
        prompt: Prompt | ChatRequest,
        output: Any = None,
        max_answer_attempts: int = MAX_ANSWER_ATTEMPTS,
        *args: P.args,
        **params: P.kwargs,
    ) -> None: ...

    def map(
        _,
        self: Any,
        /,
        table: Any,
        prompt: str | Callable[[dict[str, Any]], Prompt],
        output: Any = None,
        embed: bool = False,
        resume: str | PathLike[str] | None = None,
        within: float | timedelta | None = None,
        concurrency: int = 256,
        progress: bool = True,
        max_answer_attempts: int = MAX_ANSWER_ATTEMPTS,
        *args: P.args,
        **params: P.kwargs,
    ) -> None: ...

    def embed(_, self: Any, /, texts: Texts, *args: P.args, **params: P.kwargs) -> None: ...


chat_signature = Signatures(open_keywords).chat
generate_signature = Signatures(open_keywords).generate
map_signature = Signatures(open_keywords).map
embed_signature = Signatures(open_keywords).embed


def takes(
    model: Callable[P, object], but: str = ""
) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Show type checkers and `help` the parameters of `model`. Calling costs nothing more."""

    def declare(method: Callable[..., R]) -> Callable[P, R]:
        shown = signature(model).replace(return_annotation=signature(method).return_annotation)
        has_options = isinstance(getattr(model, "__self__", None), Signatures)
        vars(method)["__signature__"] = with_options(shown, but) if has_options else shown
        return method

    return declare


def with_options(shown: Signature, but: str = "") -> Signature:
    """The signature with each option that it does not name, `but` one that it refuses."""
    keyword = Parameter.KEYWORD_ONLY
    own = [
        each if each.default is each.empty else each.replace(kind=keyword)
        for each in shown.parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    options = [
        Parameter(name, keyword, default=None, annotation=kind)
        for name, kind in get_type_hints(CallKeywords).items()
        if name != but and name not in shown.parameters
    ]
    others = Parameter("params", Parameter.VAR_KEYWORD, annotation=Any)
    return shown.replace(parameters=[*own, *options, others])


def chat_request(prompt: Prompt | ChatRequest, params: dict[str, Any]) -> ChatRequest:
    if params:
        if params.get("system") is not None:
            others = {name: value for name, value in params.items() if name != "system"}
            return _with_system(chat_request(prompt, others), params["system"])
        params = body_of(params)
        if params.pop("stream", None):
            raise ValidationError("there is no `stream` option; call `runtime.stream` to stream")
    if isinstance(prompt, ChatRequest):
        _check_request(prompt)
        return replace(prompt, body={**prompt.body, **params}) if params else prompt
    if "messages" in params:
        raise ValidationError("give the messages as the prompt, and not as `messages` too")
    if isinstance(prompt, str):
        params["messages"] = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, (list, tuple)) and prompt:
        params["messages"] = with_image_parts(prompt)  # a copy, as the caller may add to its own
    else:
        raise ValidationError("the prompt must be a string, or a list of one or more messages")
    return ChatRequest(params)


def _with_system(request: ChatRequest, system: object) -> ChatRequest:
    """Only Anthropic's API has a field of that name. Elsewhere it would be refused, or ignored."""
    if not isinstance(system, str | list | tuple):
        raise wrong_type("system", "a string, or a list of text parts", system)
    if not system:
        return request
    body = request.body
    if field := _SYSTEM_FIELDS.get(request.dialect):
        return replace(request, body={**body, field: system})
    if not isinstance(messages := body.get("messages"), list | tuple):
        raise wrong_type("a ChatRequest's messages", "a list", messages)
    first = {"role": "system", "content": system}
    return replace(request, body={**body, "messages": [first, *messages]})


def _check_request(request: ChatRequest) -> None:
    if request.dialect not in tuple(APIS):  # a tuple, because the value may not be hashable
        known = " or ".join(f'"{name}"' for name in APIS)
        raise ValidationError(f"a ChatRequest's dialect must be {known}")
    for name, part in (("body", request.body), ("headers", request.headers)):
        if not isinstance(part, Mapping):
            raise wrong_type(f"a ChatRequest's {name}", "a mapping", part)
        check_body(part)
