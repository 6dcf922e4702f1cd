"""The runtime as its host sees it."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import date
from functools import partial
from inspect import iscoroutinefunction
from random import Random
from threading import get_ident
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

import anyio
import anyio.lowlevel
import httpx
from msgspec.structs import replace

from seawall_machines.config import Config, EndpointConfig, OnBreak, Policy
from seawall_machines.failures.errors import ClosedError, ValidationError
from seawall_machines.fallback import ClosedList
from seawall_machines.money.balance import Balance
from seawall_machines.records import Usage
from seawall_machines.routing.plan import Plan
from seawall_machines.ticket import Demand
from seawall_machines.tuning import Tuning

from ...groups import ungrouped
from ...providers.apis.conversation import ChatRequest, Prompt, Reply
from ...providers.apis.embeddings.inputs import Texts, check_fields, checked
from ...providers.apis.embeddings.vectors import Embeddings
from ...providers.apis.formats import MAX_ANSWER_ATTEMPTS
from ...providers.apis.sizes import estimate_tokens, output_limit
from ...providers.auth.credentials import Endpoint
from ...providers.auth.keyring import check_token_sources
from ...providers.auth.tokens import TokenSource
from ...providers.http.transport import default_transport
from ...stores import open_store
from ...stores.places import default_store
from ...stores.spending import Spending, has_budgets
from ...suggestions import suggestion
from ..actors.endpoint import EndpointActor
from ..actors.supervisor import Supervisor
from ..bookkeeper import Bookkeeper
from ..config.keywords import body_of
from ..config.loading import ConfigSource, load_config
from ..config.options import wrong_type
from ..config.prices import library
from ..telemetry.events import Listener
from ..telemetry.recorder import TraceRecorder
from ..telemetry.statistics import EndpointStatistics, TenantStatistics, statistics_of
from .breaks import Resumable
from .chat import Generation
from .embedding import Batcher
from .errand import within_limits
from .hooks import Hooks, check_hooks
from .ledger import Ledger
from .operation import Operation
from .options import (
    CallKeywords,
    chat_request,
    chat_signature,
    embed_signature,
    generate_signature,
    map_signature,
    only_options,
    pop_options,
    takes,
)
from .scope import current_recorder, current_scope
from .standard import StandardModels
from .stream import Stream

if TYPE_CHECKING:
    from ...durability.tables.mapping import Rows, TableMap

T = TypeVar("T")


class Runtime:
    """What makes calls, made by `open_runtime`. Any task on its event loop may use it."""

    def __init__(
        self, supervisor: Supervisor, hooks: Hooks, has_config: bool, bookkeeper: Bookkeeper
    ) -> None:
        self._bookkeeper = bookkeeper
        self._hooks = hooks
        self._supervisor = supervisor
        self._standard = None if has_config else StandardModels(supervisor)
        self._thread = get_ident()

    @property
    def config(self) -> Config:
        """The config that is in force."""
        config = self._supervisor.directory.config
        # With no config, endpoints come and go under whoever is reading.
        return replace(config, endpoints=config.endpoints.copy()) if self._standard else config

    @property
    def hooks(self) -> Hooks:
        """The hooks that run for every call."""
        return self._hooks

    @hooks.setter
    def hooks(self, hooks: Hooks) -> None:
        check_hooks(hooks)
        self._hooks = hooks

    @takes(generate_signature)
    async def generate(self, prompt: Prompt | ChatRequest, **keywords: Any) -> Reply:
        """Answer a string or OpenAI-style messages. Other keywords go to the provider.

        `hooks` adds to the runtime's, and `fallbacks` replaces the general lists, for this call.
        With `output`, a type or a JSON Schema, the reply's `output` is a value that fits it. An
        answer that does not fit goes back to the model, which has `max_answer_attempts` in all.
        """
        if "output" in keywords or "max_answer_attempts" in keywords:
            return await self._generate_typed(prompt, **keywords)
        if recorder := current_recorder.get():
            make = partial(self.generate, prompt, **keywords)
            return await recorder.call("generate", _asked(prompt, keywords), make)
        options = pop_options(keywords)
        request = chat_request(prompt, keywords)
        ledger = self._ledger("generate", options, estimate_tokens(request), output_limit(request))
        call = Generation(ledger, request)
        lease, reply = await call.run()
        reply = call.signed(lease, reply)
        ledger.close("success", None, reply.finish_reason)
        return reply

    async def _generate_typed(
        self,
        prompt: Prompt | ChatRequest,
        output: Any = None,
        max_answer_attempts: int = MAX_ANSWER_ATTEMPTS,
        **keywords: Any,
    ) -> Reply:
        if output is None:
            return await self.generate(prompt, **keywords)
        from .typed import generate_typed  # a plain call needs none of it

        options = pop_options(keywords)
        request, policy = chat_request(prompt, keywords), _policy_of(self, options)
        timeout = options["timeout"] or (policy.timeout if policy else None)
        generate = partial(self.generate, **options)
        return await generate_typed(generate, request, output, max_answer_attempts, timeout)

    @takes(chat_signature)
    def stream(self, prompt: Prompt | ChatRequest, **keywords: Any) -> Stream:
        """As `generate`, a piece at a time. Nothing is sent until the stream is opened."""
        if "output" in keywords or "max_answer_attempts" in keywords:
            _refuse_output("stream", keywords)
        recorder = current_recorder.get()
        asked = recorder and _asked(prompt, keywords)
        options = pop_options(keywords)
        request = chat_request(prompt, keywords)

        def opening() -> Resumable:
            size, limit = estimate_tokens(request), output_limit(request)
            return Resumable(self._ledger("stream", options, size, limit), request)

        stream = Stream(opening)
        return recorder.stream(asked, stream) if recorder else stream

    @takes(embed_signature, but="fallbacks")
    async def embed(self, texts: Texts, **keywords: Any) -> Embeddings:
        """A vector for each of any number of texts. Other keywords go to the provider.

        Only replicas of the model stand in for one another, as another model's vectors are wrong.
        """
        _refuse_output("embed", keywords)
        if recorder := current_recorder.get():
            make = partial(self.embed, texts := checked(texts), **keywords)
            given = (pop_options(keywords)["model"], texts, keywords)
            return await recorder.call("embed", given, make)
        options = pop_options(keywords)
        if options["fallbacks"]:
            raise ValidationError("embeddings take no fallbacks: another model's vectors are wrong")
        if fields := keywords and body_of(keywords):
            check_fields(fields)
            fields.pop("encoding_format", None)  # the vectors are the same however they travel
        self._check_thread()
        if options["model"] not in self._supervisor.directory.replicas:
            options["model"] = self.resolve(options["model"])

        def new_ledger(options: CallKeywords, tokens: int) -> Ledger:
            return self._ledger("embed", options, tokens, 0)

        return await Batcher(self._supervisor, new_ledger, options, checked(texts), fields).run()

    @takes(map_signature)
    async def map(self, table: Any, prompt: Any, **keywords: Any) -> "Rows":
        """Answer a prompt for each row of a table. Other keywords are as for `generate`.

        The prompt is a template such as "Label this: {review}", or a function of the row. With
        `embed`, its text is embedded. Answers are kept in the folder `resume`, and no later call
        pays for them again. With `within`, in seconds, the cheapest tier that is in time answers.
        """
        mapping = mapping_of(self, table, prompt, keywords)
        for _ in mapping.reading():
            await anyio.lowlevel.checkpoint()
        return await mapping.answer()

    async def call(
        self,
        operation: Callable[[Endpoint], Awaitable[T]],
        *,
        tokens: int = 0,
        usage: Callable[[T], Usage] | None = None,
        **keywords: Unpack[CallKeywords],
    ) -> T:
        """Run any operation against one of the model's endpoints, with retries and fallbacks.

        `tokens` is its expected size, and `usage` reads what it really used from its result.
        """
        if recorder := current_recorder.get():
            make = partial(self.call, operation, tokens=tokens, usage=usage, **keywords)
            given = (keywords.get("model"), operation)
            return await recorder.call("call", given, make, {"": operation})
        await anyio.lowlevel.checkpoint()  # the operation may have none
        if not callable(operation):
            raise wrong_type("the operation", "a function that takes an endpoint", operation)
        if type(tokens) is not int or tokens < 0:
            raise ValidationError(f"tokens must be a whole number, at least 0, not {tokens!r}")
        if not (usage is None or callable(usage)) or iscoroutinefunction(usage):
            raise ValidationError("usage must be a plain function from the result to a Usage")
        ledger = self._ledger("call", only_options(**keywords), tokens, 0)
        _, result = await Operation(ledger, operation, usage).run()
        ledger.close("success")
        return result

    def statistics(self) -> dict[str, EndpointStatistics]:
        """A snapshot of each endpoint, by name."""
        now, actors = self._supervisor.timers.now(), self._supervisor.directory.actors
        return {name: statistics_of(actor.state, now) for name, actor in actors.items()}

    def tenant_statistics(self) -> dict[str, TenantStatistics]:
        """Of the tenants that have declared limits, and have made a call in the last minute."""
        states = (actor.state for actor in self._supervisor.tenants.actors.values())
        return {each.name: TenantStatistics(each.in_flight, each.waiting) for each in states}

    async def spending(
        self,
        since: str | date = "",
        *,
        until: str | date | None = None,
        by: str | Iterable[str] | None = None,
        tenant: str | None = None,
    ) -> list[Spending]:
        """What the store has, from every process. Both ends count, and each is a day or a month.

        `by` has any of day, tenant, model, endpoint, key, user, tag and tag:NAME. By default it has
        the first three.
        """
        self._check_open()
        return await self._bookkeeper.read(since, until=until, by=by, tenant=tenant)

    async def balance(self, tenant: str) -> Balance | None:
        """What a tenant has left, or None if it has no budget. Raises while the store is away."""
        self._check_open()
        return await self._bookkeeper.balance(tenant)

    async def reload(self, config: ConfigSource) -> None:
        """Switch to a new config with no call lost. A bad one raises, and changes nothing."""
        await anyio.lowlevel.checkpoint()
        self._check_open()
        loaded = load_config(config)
        if has_budgets(loaded):
            await self._bookkeeper.open()
            self._check_open()
        self._supervisor.configure(loaded)
        self._bookkeeper.hurry()  # to read any new budget
        self._standard = None

    def spawn(self, job: Callable[[], Awaitable[object]]) -> None:
        """Run a task until it ends or the runtime closes. Its failure is logged."""
        self._check_open()
        self._check_thread()
        self._supervisor.spawn(job)

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Hand every event to a plain function that never blocks. Gives the way to stop."""
        if not callable(listener) or iscoroutinefunction(listener):
            raise ValidationError("a listener must be a plain function; use a hook to await")
        supervisor = self._supervisor
        supervisor.listeners += (listener,)

        def unsubscribe() -> None:
            supervisor.listeners = tuple(each for each in supervisor.listeners if each != listener)

        return unsubscribe

    def _ledger(
        self,
        operation: Literal["generate", "stream", "embed", "call"],
        options: CallKeywords,
        prompt_tokens: int,
        output_tokens: int | None,
    ) -> Ledger:
        supervisor, directory = self._supervisor, self._supervisor.directory
        self._check_thread()
        request_class, session = options["request_class"], options["session"]
        scope, tenant, weight, is_granted = current_scope.get(), options["tenant"], 1.0, False
        if scope and tenant is None:
            tenant = scope.tenant
        if tenant and (listed := directory.config.tenants.get(tenant)):
            weight, is_granted = listed.weight, listed.is_grant
        if request_class is None:
            request_class = scope.request_class if scope else "foreground"
        policy = directory.policies.get(request_class)
        if policy is None:
            known = suggestion(request_class, directory.policies, "request classes")
            raise ValidationError(f"unknown request class {request_class!r}; {known}")
        model, targets = options["model"], None
        if self._standard or options["fallbacks"] is not None or model not in directory.replicas:
            model, targets = self._models(options)
        if operation == "embed":
            targets = []
        elif operation == "call" and targets != []:
            # The default fallbacks are chat models, and this may be an embedding.
            targets = ClosedList(targets or directory.fallback.fallbacks.get(model, []))
        timeout, now = options["timeout"] or policy.timeout, supervisor.timers.now()
        demand = Demand(
            policy.priority,
            now,
            timeout,
            prompt_tokens,
            output_tokens,
            tenant,
            weight,
            is_granted,
            policy.max_wait,
        )
        home = None if session is None else supervisor.sessions.home(model, session)
        plan = Plan(directory, model, policy, demand, targets, home, supervisor.rng)
        if self._standard:
            self._standard.hold([model, *(targets or ())], plan)
        return Ledger(supervisor, plan, operation, options, self)

    def _models(self, options: CallKeywords) -> tuple[str, list[str] | None]:
        fallbacks = None if options["fallbacks"] is None else list(options["fallbacks"])
        if self._standard:
            self._standard.trim(1 + len(fallbacks or ()))
        model = self._resolve(options["model"])
        return model, fallbacks and [*map(self._resolve, fallbacks)]

    def resolve(self, model: str | None) -> str:
        """The model that a call with this `model=` would ask for. Raises if there is none."""
        return self._models(only_options(model=model))[0]

    def _resolve(self, model: str | None) -> str:
        models = self._supervisor.directory.replicas
        if model in models:
            return model
        config = self._supervisor.directory.config
        if model in config.aliases:
            return config.model_of(model)
        if self._standard:
            self._check_open()
            self._standard.add(model := model or "")
            return model
        if model is None and len(models) == 1:
            return next(iter(models))
        problem = "name a model" if model is None else f"unknown model {model!r}"
        known = suggestion(model or "", [*models, *config.aliases], "models")
        raise ValidationError(f"{problem}; {known}")

    def _check_thread(self) -> None:
        if get_ident() != self._thread:
            raise ValidationError(
                "the runtime belongs to another thread's loop; threads share an open_runtime_sync"
            )

    def _check_open(self) -> None:
        if self._supervisor.is_closed:
            raise ClosedError("the runtime is closed")


async def run_errand(
    runtime: Runtime, options: CallKeywords, errand: Callable[[], Awaitable[T]]
) -> T:
    return await within_limits(runtime._ledger("call", options, 0, 0), errand)


def mapping_of(runtime: Runtime, table: Any, prompt: Any, keywords: dict[str, Any]) -> "TableMap":
    from ...durability.tables.mapping import TableMap  # it is built on the runtime

    runtime._check_open()
    runtime._check_thread()
    return TableMap(runtime, table, prompt, **keywords)


def actors_of(runtime: Runtime, model: str) -> list[EndpointActor]:
    """For a request to a provider that is no call, and so waits in no queue: the enabled ones."""
    directory = runtime._supervisor.directory
    replicas = directory.replicas.get(directory.config.model_of(model), ())
    return [directory.actors[each.name] for each in replicas if each.config.enabled]


def endpoints_of(runtime: Runtime, model: str) -> list[EndpointConfig]:
    """Also those that are disabled, which leave the model's accounts and vectors as they were."""
    return [each.config for each in runtime._supervisor.directory.replicas.get(model, ())]


def on_break_of(runtime: Runtime, options: Mapping[str, Any]) -> OnBreak | None:
    """What a stream with these options would do, if it were opened here."""
    policy = _policy_of(runtime, options)
    return options.get("on_break") or (policy.on_break if policy else None)


def _policy_of(runtime: Runtime, options: Mapping[str, Any]) -> Policy | None:
    scope, policies = current_scope.get(), runtime._supervisor.directory.policies
    name = options.get("request_class") or (scope.request_class if scope else "foreground")
    return policies.get(name)


def _refuse_output(operation: str, keywords: dict[str, Any]) -> None:
    for name in ("output", "max_answer_attempts"):
        if keywords.pop(name, None) is not None:
            raise ValidationError(f"`{operation}` takes no `{name}`; that is for `generate`")


def accounts_of(runtime: Runtime) -> frozenset[str]:
    return runtime._supervisor.directory.accounts


def bookkeeper_of(runtime: Runtime) -> Bookkeeper:
    return runtime._bookkeeper


def after_reload(runtime: Runtime, callback: Callable[[], None]) -> None:
    """Call a plain function at each reload, before any waiting call can be sent."""
    runtime._supervisor.after_reload.append(callback)


def check_runtime(runtime: object) -> None:
    if not isinstance(runtime, Runtime):
        raise ValidationError(
            f"expected what `async with open_runtime()` gives, not a {type(runtime).__name__}; "
            "a blocking runtime has one as `async_runtime`, for use inside its `run`"
        )


def _asked(prompt: Prompt | ChatRequest, keywords: dict[str, Any]) -> object:
    """What a call asks, less how it is sent, which may change from one run to the next."""
    options = pop_options(params := keywords.copy())
    # A `system` is taken as it was written, which is how stored journals know it.
    system = {} if params.get("system") is None else {"system": params.pop("system")}
    return options["model"], {**chat_request(prompt, params).body, **system}, options["tenant"]


def open_runtime(
    config: ConfigSource | None = None,
    *,
    hooks: Hooks | None = None,
    transport: httpx.AsyncBaseTransport | None = None,
    store: str | os.PathLike[str] | None = None,
    trace: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    token_sources: Mapping[str, TokenSource] = {},
    tuning: Tuning | None = None,
) -> AbstractAsyncContextManager[Runtime]:
    """Run the endpoints' actors for as long as the block lasts.

    With no config, a model such as "openai/NAME" works from its provider's usual variables.
    A `transport` replaces the network, and stays its owner's to close. Spending is kept in
    `store`, a SQLite file or a Redis or Postgres URL. A URL also shares pauses, open circuits and
    declared limits with a fleet. Each call's time and size are added to `trace`, a CSV file that a
    scenario can replay. `seed` fixes the jitter.
    `token_sources` gives endpoints, by name, a function that returns a bearer token.
    `tuning` is for Seawall's own benchmarks, which switch mechanisms off with it.
    """
    # The default is found now, while the program that asks is on the stack.
    url = default_store(config) if store is None else os.fspath(store)
    return _opened(
        config, hooks, transport, url, store is not None, trace, seed, token_sources, tuning
    )


@asynccontextmanager
async def _opened(
    config: ConfigSource | None,
    hooks: Hooks | None,
    transport: httpx.AsyncBaseTransport | None,
    store: str,
    is_named: bool,
    trace: str | os.PathLike[str] | None,
    seed: int | None,
    token_sources: Mapping[str, TokenSource],
    tuning: Tuning | None,
) -> AsyncIterator[Runtime]:
    check_hooks(hooks)
    loaded = Config() if config is None else load_config(config)
    check_token_sources(token_sources, loaded.endpoints)
    if config is None:
        library()  # or the first call would wait while it loads
    tracer = None if trace is None else TraceRecorder(trace)
    wire = transport or default_transport()
    try:
        async with ungrouped(anyio.create_task_group()) as tasks:
            supervisor = Supervisor(tasks, wire, Random(seed), token_sources, tuning or Tuning())
            supervisor.tracer = tracer
            bookkeeper = Bookkeeper(supervisor, store, is_named)
            try:
                fleet = None
                if is_named and (limits := open_store(store).limits()):
                    from ..fleet import Fleet  # most programs have none

                    fleet = Fleet(supervisor, limits)
                supervisor.configure(loaded)
                if fleet:
                    await fleet.join()
                if is_named or has_budgets(loaded):
                    await bookkeeper.open()
                yield Runtime(supervisor, hooks or Hooks(), config is not None, bookkeeper)
                if fleet:
                    await fleet.leave()
            finally:
                bookkeeper.close()
                supervisor.close()
                tasks.cancel_scope.cancel()
    finally:
        if tracer:
            tracer.flush()
        if transport is None:
            with anyio.CancelScope(shield=True):
                await wire.aclose()
