"""Write the reference for every public name from the source: `python docs/generate.py`.

Signatures come from the live objects, as `help` shows them, since some are built by decorators. A
field's note is the comment at the end of its line. Types are spelled here, because Python's own
spelling names modules and changes between versions.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec

import seawall
from seawall import lab

FOLDER = Path(__file__).parent / "reference/api"
COMMAND = "python docs/generate.py"
MODULES = {name: module for module in (lab, seawall) for name in module.__all__}
PUBLIC = {name: getattr(module, name) for name, module in MODULES.items()}
ALIASES = {name: each for name, each in PUBLIC.items() if get_origin(each)}

# Each page's title, and its names in the order for reading.
PAGES = {
    "calls": (
        "Calls",
        """open_runtime Runtime Stream open_runtime_sync BlockingRuntime BlockingStream http_client
        Gateway CallKeywords Prompt ChatRequest Image Reply ToolCall Citation Delta ToolCallDelta
        Join
        Rows Row RowError
        Embeddings Vector Usage Attempt Endpoint TokenSource Hooks Recovery FailureEvent
        DecisionEvent Event CallEnded StateChanged EndpointStatistics TenantStatistics Spending
        Balance""",
    ),
    "config": (
        "The config",
        """load_config ConfigSource Config EndpointConfig ProviderConfig Limits Price FallbackConfig
        RetryPolicy RequestClass ContextOverflow TenantConfig Budget""",
    ),
    "errors": (
        "Errors and the retry toolkit",
        """AgentError Classification ErrorKind RateLimitError QuotaError BudgetError ModelError
        TimeoutError TransportError AuthenticationError AuthorizationError ContextLengthError
        ContentPolicyError CircuitOpenError OverloadedError ValidationError ClosedError StoreError
        error_from_response wrap_error is_retryable get_user_message retry retry_with_backoff
        retry_if with_fallback try_operations create_circuit_breaker CircuitBreaker
        create_error_handler""",
    ),
    "agents": (
        "Agents",
        """create_agent Agent AgentResult AgentStream BlockingAgent BlockingAgentStream Tool
        MCPServerConfig run_context RunContext idempotency_key Journal ApprovalRequired RunState
        Decision AgentEvent TurnStarted TextDelta ReasoningDelta FellBack ToolStarted ToolEnded
        ApprovalNeeded OverflowEvent ToolFailureEvent MaxTurnsError MaxUsageError InvalidAnswerError
        ToolExecutionError MCPError MCPInputValidationError""",
    ),
    "jobs": (
        "Jobs and workflows",
        """open_queue JobQueue open_queue_sync BlockingQueue Worker Schedule JobRequest Job JobState
        JobResult JobFailure JobError JobEvent JobStep Wait Workflow step step_key receive sleep
        start_job job_result restart patched durable open_test_queue TestQueue""",
    ),
    "lab": (
        "The lab",
        """Provider SimulatedTransport serve Answer Fail Hang Reset Raw Received vector_for
        Behaviour Limit Phase Account Batches Flex BatchRequest load_scenario read_scenario
        BUILT_IN Scenario Load run_scenario Result seawall_client backoff_client Stage Call""",
    ),
}

# Members that only Seawall's own modules use. Any other that has no underscore is public.
INTERNAL = {
    "Agent": "__init__",
    "AgentError": "default_subtype failure fault wait_hint replace",
    "AgentStream": "__init__ arrived",
    "ApprovalRequired": "__init__",
    "Attempt": "fault is_billed",
    "BlockingAgent": "__init__",
    "BlockingAgentStream": "__init__",
    "BlockingQueue": "__init__",
    "BlockingRuntime": "__init__ loop_thread",
    "BlockingStream": "__init__",
    "ChatRequest": "is_marked",
    "Config": "names_for resolved",
    "EndpointConfig": "has_set_weight",
    "FallbackConfig": "has_set_retries chain reach for_call without renamed",
    "Gateway": "use_secrets access",
    "InvalidAnswerError": "__init__",
    "Job": """key token is_suspect is_alone wasted failing_since stalled_at calls format misfits
    batch_failures batch_fixes submission""",
    "JobRequest": "is_checked is_pack",
    "JobResult": "problem",
    "JobError": "__init__",
    "JobQueue": "__init__ store",
    "Limits": "has_limits",
    "MaxTurnsError": "__init__",
    "MaxUsageError": "__init__",
    "MCPServerConfig": "place",
    "Reply": "body",
    "Rows": "__init__ write",
    "RunContext": "__init__",
    "RunState": "__init__ is_in_memory record resumed key steps",
    "Runtime": "__init__ spawn resolve",
    "Schedule": "request timetable",
    "Stream": "__init__ arrived",
    "TenantConfig": "is_grant",
    "TestQueue": "store",
    "Usage": "work",
    "Worker": "wake hand_back route_of interrupts store_error calls tiers is_sole",
    "Account": "__init__",
    "Answer": "chunks",
    "Behaviour": "timeline length thinking prefill work slowdown",
    "Call": "quantile own_prompt_tokens own_max_tokens arrival earlier texts row pause repeated"
    " prefixes",
    "Limit": "size",
    "Load": "rows trace_end expected_calls scaled calls",
    "Provider": "bills tokens receive respond arrivals",
    "Scenario": "config_at calls expected_calls trace_files with_own_config",
    "SimulatedTransport": "handle_async_request",
}

MISSING = inspect.Parameter.empty
NO_DOCSTRING = "NO DOCSTRING: "


def pages() -> dict[Path, str]:
    placed = [name for _, names in PAGES.values() for name in names.split()]
    if odd := set(placed) ^ set(PUBLIC):
        raise LookupError(f"PAGES in docs/generate.py and the public names differ in {sorted(odd)}")
    return {FOLDER / f"{file}.md": page(*each) for file, each in PAGES.items()}


def page(title: str, listed: str) -> str:
    names = listed.split()
    parts = [
        f"<!-- Written by `{COMMAND}`. Edit the docstrings, and not this page. -->",
        f"# {title}",
        f"Import these names from `{MODULES[names[0]].__name__}`.",
        ", ".join(f"[`{name}`](#{name.lower()})" for name in names),
    ]
    for name in names:
        thing = PUBLIC[name]
        parts.append(f"## `{name}`")
        if name in ALIASES or not callable(thing):
            parts += value(name, thing)
        elif isinstance(thing, type):
            parts += kind(name, thing)
        else:
            parts += [signature(name, thing), docstring(name, thing.__doc__)]
    return "\n\n".join(parts) + "\n"


def value(name: str, thing: Any) -> Iterator[str]:
    """An alias or a constant keeps no docstring at run time, so it is read from the source."""
    package = MODULES[name]
    stub = ast.parse(Path(f"{package.__file__}i").read_text(encoding="utf-8"))
    [home] = [line.module for line in stub.body if name in (each.name for each in line.names)]
    source = inspect.getsource(import_module(f".{home}", package.__name__))
    if name in ALIASES:
        yield f"An alias of `{spelled(thing, is_alias=True)}`."
    yield docstring(name, dict(assignments(source, ast.parse(source).body))[name])


def kind(name: str, cls: type) -> Iterator[str]:
    parents = [each for each in cls.__mro__[1:] if PUBLIC.get(each.__name__) is each]
    hidden = {word for each in (cls, *parents) for word in INTERNAL.get(each.__name__, "").split()}
    # What it has from a base that is not public is shown as its own.
    owners = [
        each
        for each in reversed(cls.__mro__)
        if each.__module__.startswith("seawall") and not any(each in p.__mro__ for p in parents)
    ]
    members = {key: each for owner in owners for key, each in vars(owner).items()}

    is_built_by_users = "__init__" not in INTERNAL.get(name, "") and not is_protocol(cls)
    if is_built_by_users and inspect.isfunction(members.get("__init__")):
        yield signature(name, members["__init__"], is_class=True)
    yield docstring(name, cls.__doc__)
    if parents and issubclass(cls, seawall.AgentError):
        yield f"It extends `{parents[0].__name__}`, and its `code` is `{cls.code}`."
        hidden.add("code")
    elif parents:
        yield f"It extends `{parents[0].__name__}`."

    def public(named: dict[str, Any]) -> dict[str, Any]:
        return {key: each for key, each in named.items() if key[0] != "_" and key not in hidden}

    notes = dict.fromkeys(get_type_hints(cls), "") if is_typeddict(cls) else {}
    notes |= {key: note for owner in owners for key, note in attributes(owner)}
    yield from fields(cls, public(notes), public(members))
    yield from methods(name, public(members))


def fields(cls: type, notes: dict[str, str], members: dict[str, Any]) -> Iterator[str]:
    types, defaults = get_type_hints(cls), field_defaults(cls)
    for key, each in members.items():
        if isinstance(each, property | cached_property):
            getter = each.fget if isinstance(each, property) else each.func
            types[key] = get_type_hints(getter)["return"]
            notes[key] = docstring(f"{cls.__name__}.{key}", getter.__doc__)
    rows = [
        (f"`{key}`", code_of(spelled, types, key), code_of(shown, defaults, key), note)
        for key, note in notes.items()
        if not inspect.isroutine(members.get(key))
    ]
    if rows:
        last = "Value" if issubclass(cls, Enum) else "Default"
        yield table([("Field", "Type", last, "Notes"), *rows])


def methods(name: str, members: dict[str, Any]) -> Iterator[str]:
    own, twins = [], []
    for key, each in members.items():
        if not inspect.isfunction(function := getattr(each, "__func__", each)):
            continue
        inner = inspect.unwrap(function)
        if inner.__qualname__.partition(".")[0] in PUBLIC.keys() - {name}:
            twins.append(f"[`{key}`](#{inner.__qualname__.replace('.', '').lower()})")
        else:
            text = docstring(f"{name}.{key}", function.__doc__)
            own += [f"### `{name}.{key}`", signature(key, function), text]
    if twins:
        yield f"These are as in async code, with no `await`: {', '.join(twins)}."
    yield from own


def is_protocol(cls: type) -> bool:
    return any(base.__name__ == "Protocol" for base in cls.__bases__)


def attributes(cls: type) -> Iterator[tuple[str, str]]:
    """The names that a class's body or its `__init__` assigns, each with its comment."""
    source = inspect.getsource(sys.modules[cls.__module__])
    [body] = [
        node.body
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__
    ]
    yield from assignments(source, body)
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            for target, note in assignments(source, node.body):
                if target.startswith("self.") and target[5:].isidentifier():
                    yield target[5:], note


def assignments(source: str, body: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    """Each assigned name, with the string that follows it, or else the comment at its end."""
    lines = source.splitlines()
    for node, following in zip_longest(body, body[1:]):
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        match following:
            case ast.Expr(ast.Constant(str(text))):
                note = text
            case _:
                comment = lines[node.end_lineno - 1].encode()[node.end_col_offset :].decode()
                note = "" if "# type:" in comment else comment.strip(" #")
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for each in getattr(target, "elts", [target]):
                yield ast.unparse(each), note


def field_defaults(cls: type) -> dict[str, Any]:
    if issubclass(cls, Enum):
        return {each.name: each.value for each in cls}
    if not issubclass(cls, msgspec.Struct):
        return {}
    return {
        each.name: each.default_factory() if each.default is msgspec.NODEFAULT else each.default
        for each in msgspec.structs.fields(cls)
        if not each.required
    }


def signature(name: str, function: Callable[..., Any], is_class: bool = False) -> str:
    given = inspect.signature(function)
    parts = []
    for each in given.parameters.values():
        if each.name in ("self", "cls") or each.name.startswith("_"):
            continue
        if each.kind is each.KEYWORD_ONLY and not any(part[0] == "*" for part in parts):
            parts.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        hint = "" if each.annotation is MISSING else f": {spelled(each.annotation)}"
        default = "" if each.default is MISSING else f" = {shown(each.default)}"
        parts.append(f"{stars}{each.name}{hint}{default}")

    result, head = given.return_annotation, name
    inner = inspect.unwrap(function)
    if inspect.iscoroutinefunction(function):
        head = f"await {name}"
    elif inner is not function and inspect.isasyncgenfunction(inner):
        head, result = f"async with {name}", get_args(result)[0]
    elif inner is not function and inspect.isgeneratorfunction(inner):
        head, result = f"with {name}", get_args(result)[0]
    tail = "" if is_class or result is MISSING else f" -> {spelled(result)}"
    text = f"{head}({', '.join(parts)}){tail}"
    if len(text) > 100:
        text = "".join([f"{head}(\n", *(f"    {part},\n" for part in parts), f"){tail}"])
    return f"```py\n{text}\n```"


def spelled(hint: Any, is_alias: bool = False) -> str:
    """A type, with no module's name, and with public aliases by their own names."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        parts = [spelled(each) for each in arguments]
        for name, alias in {} if is_alias else ALIASES.items():
            if get_origin(alias) in (Union, UnionType) and {*get_args(alias)} <= {*arguments}:
                own = [spelled(each) for each in get_args(alias)]
                parts = [name if part in own else part for part in parts]
        return " | ".join(sorted(set(parts), key=lambda part: (part == "None", part)))
    if not is_alias and (names := [name for name, each in ALIASES.items() if each == hint]):
        return names[0]
    if origin is Annotated:
        return spelled(arguments[0])
    if origin is Literal:
        return f"Literal[{', '.join(map(shown, arguments))}]"
    if isinstance(hint, list):
        return f"[{', '.join(map(spelled, hint))}]"
    if origin and arguments:
        return f"{spelled(origin)}[{', '.join(map(spelled, arguments))}]"
    if origin:  # the arguments or the keywords of a `ParamSpec`
        return repr(hint)
    if hint is None or hint is NoneType:
        return "None"
    if hint is Ellipsis:
        return "..."
    return hint if isinstance(hint, str) else getattr(hint, "__forward_arg__", "") or hint.__name__


def shown(default: Any) -> str:
    if isinstance(default, Enum):
        name = type(default).__name__
        return f"{name}.{default.name}" if name in PUBLIC else shown(default.value)
    if isinstance(default, msgspec.Struct):
        return f"{type(default).__name__}(...)"
    if isinstance(default, dict):
        return f"{{{', '.join(f'{shown(key)}: {shown(each)}' for key, each in default.items())}}}"
    if callable(default):
        return default.__name__.replace("<lambda>", "...")
    return repr(default).replace("'", '"')


def docstring(name: str, text: str | None) -> str:
    return inspect.cleandoc(text) if text else NO_DOCSTRING + name


def code_of(spell: Callable[[Any], str], known: dict[str, Any], key: str) -> str:
    return f"`{spell(known[key])}`" if key in known else ""


def table(rows: list[tuple[str, ...]]) -> str:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    cells = [
        [" ".join(cell.split()).replace("|", r"\|") for cell in row]
        for row in zip(*columns, strict=True)
    ]
    cells.insert(1, ["---"] * len(columns))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
