"""Building an agent from the host's settings, for either kind of runtime."""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, Protocol, cast, overload

from seawall_machines.failures.errors import ValidationError

from ..core.calls.hooks import check_hooks
from ..core.calls.options import open_keywords, with_options
from ..core.calls.runtime import Runtime, check_runtime
from ..hosts.blocking import BlockingRuntime, awaited_hooks
from ..providers.apis.formats import MAX_ANSWER_ATTEMPTS
from .agent import Agent, Defaults, pop_run_options
from .blocking import BlockingAgent
from .loop.frame import MaxUsage, Settings
from .tools.answer import AnswerForm
from .tools.functions import Tool, Toolbox, check_limits, offer_of
from .tools.server_config import MCPServerConfig
from .tools.servers import Servers

P = ParamSpec("P")
Q = ParamSpec("Q")


class _AsyncCreator(Protocol[P]):
    def __call__(self, runtime: Runtime, *args: P.args, **kwargs: P.kwargs) -> Agent: ...


class _Creator(Protocol[P]):
    @overload
    def __call__(self, runtime: Runtime, *args: P.args, **kwargs: P.kwargs) -> Agent: ...
    @overload
    def __call__(
        self, runtime: BlockingRuntime, *args: P.args, **kwargs: P.kwargs
    ) -> BlockingAgent: ...


def _for_either_runtime(
    create: _AsyncCreator[P], options: Callable[Q, None]
) -> _Creator[P] | _Creator[Q]:
    """A type checker tries a call on each member of a union, and so knows both sets of keywords."""

    @wraps(create)
    def for_either(runtime: Any, *args: Any, **keywords: Any) -> Any:
        if not isinstance(runtime, BlockingRuntime):
            return create(runtime, *args, **keywords)
        keywords["hooks"] = awaited_hooks(keywords.get("hooks"))
        return BlockingAgent(create(runtime.async_runtime, *args, **keywords), runtime.loop_thread)

    for_either.__name__ = for_either.__qualname__ = "create_agent"
    vars(for_either)["__signature__"] = with_options(signature(create))
    return cast("_Creator[P]", for_either)


def _create_agent(
    runtime: Runtime,
    *,
    fallback_model: str | Iterable[str] | None = None,
    system: str | None = None,
    tools: Iterable[Tool | Callable[..., object]] = (),
    mcp_servers: Iterable[MCPServerConfig | str] = (),
    output: Any = None,
    max_answer_attempts: int = MAX_ANSWER_ATTEMPTS,
    max_turns: int = 50,
    max_inner_turns: int = 1000,
    max_usage: MaxUsage | None = None,
    tool_timeout: float | None = None,
    summarise_at: int | None = None,
    max_tool_output: int = 50_000,
    raise_tool_errors: bool = False,
    context: Any = None,
    **params: Any,
) -> Agent:
    """Make an `Agent`, or for a blocking runtime a `BlockingAgent`.

    It takes a call's options, as defaults for each run. Other keywords go to the provider on every
    turn.
    """
    check_runtime(runtime)
    hooks = params.pop("hooks", None)  # which no run may be given
    check_hooks(hooks)
    params["fallback_model"] = fallback_model
    options = pop_run_options(params, max_usage)
    check_limits(
        max_turns=max_turns or 0,
        max_inner_turns=max_inner_turns or 0,
        max_answer_attempts=max_answer_attempts or 0,
        tool_timeout=tool_timeout,
        summarise_at=summarise_at,
        max_tool_output=max_tool_output or 0,
    )
    for name, given in (("tools", tools), ("mcp_servers", mcp_servers)):
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            raise ValidationError(f"{name} must be a list, not a {type(given).__name__}")
    if answer := None if output is None else AnswerForm(output):
        system = f"{system}\n\n{answer.instruction}" if system else answer.instruction
    settings = Settings(
        [{"role": "system", "content": system}] if system else [],
        runtime.hooks + hooks if hooks else runtime.hooks,
        max_turns,
        max_inner_turns,
        tool_timeout,
        max_tool_output,
        raise_tool_errors,
        answer,
        max_answer_attempts,
        summarise_at,
    )
    functions = Toolbox([offer_of(tool) for tool in tools], answer.functions if answer else [])
    servers = Servers(runtime, mcp_servers, functions)
    options |= {"hooks": hooks, "tags": dict(options["tags"] or {})}
    return Agent(runtime, settings, servers, Defaults(options, params, context, max_usage))


create_agent = _for_either_runtime(_create_agent, open_keywords)
