"""What a job does: one model call, one run of an agent, or a workflow."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from typing import Any

import anyio
import msgspec
from msgspec.structs import replace

from seawall_machines.failures.errors import StoreError, ValidationError
from seawall_machines.fallback import model_names
from seawall_machines.jobs import job as life
from seawall_machines.jobs.job import Job, JobResult, Move
from seawall_machines.jobs.submission import AGENT
from seawall_machines.records import Usage

from ...agents.agent import Agent
from ...agents.events import current_listener
from ...agents.results import AgentResult
from ...agents.tools.answer import as_json
from ...core.calls.runtime import Runtime
from ...core.calls.scope import current_scope
from ...core.telemetry.propagation import join_trace, leave_trace
from ...journal.steps import Turn, current_inbox, recall
from ...providers.apis.conversation import Reply
from ...stores.jobs import write_of
from ...suggestions import suggestion
from ..workflows.api import Restart, Workflow
from ..workflows.flow import Flow
from ..workflows.records import MAX_RESULT, changed
from ..workflows.run import Run
from .calls import Calls
from .held import Held, Route
from .inbox import JobInbox
from .queue import JobQueue, stored_form
from .tiers.dispatch import Tiers

Builder = Callable[[Job], Agent | Awaitable[Agent] | AbstractAsyncContextManager[Agent]]
AgentSource = Agent | Builder | Workflow  # a builder makes an agent for each job

_RECONNECT = 0.25


class Runner:
    def __init__(
        self,
        runtime: Runtime,
        agents: Mapping[str, AgentSource],
        queue: JobQueue,
        report: Callable[[Job], None],
    ) -> None:
        for name, source in agents.items():
            if not (isinstance(source, Agent | Workflow) or callable(source)):
                raise ValidationError(
                    f"{name!r} must be an agent, or a function that builds one, or a Workflow"
                )
        self._runtime, self._queue, self._store = runtime, queue, queue.store
        self.calls = Calls(runtime)
        self.tiers = Tiers(runtime, queue.store, self.calls, report)
        self._agents = dict(agents)
        self._shared = {name: each for name, each in agents.items() if isinstance(each, Agent)}
        self._built: dict[str, Route] = {}  # the route of each builder's last agent
        for agent in self._shared.values():
            self._agents_route(agent)

    async def connect(self, stack: AsyncExitStack) -> None:
        """Keep the shared agents' MCP servers connected between jobs."""
        for agent in self._shared.values():
            await stack.enter_async_context(agent)

    def route_of(self, agent: str | None, model: str | None) -> Route:
        """Raises for a job that this worker cannot run. A builder is judged by its last agent."""
        if agent is None:
            return self._route(model, self.calls.options.get("fallbacks"))
        if agent == AGENT and model:
            self._runtime.resolve(model)
            return ()
        if agent not in self._agents:
            known = suggestion(agent, self._agents, "agents")
            raise ValidationError(f"unknown agent {agent!r}; {known}")
        if shared := self._shared.get(agent):
            return self._agents_route(shared)
        return self._built.get(agent, ())

    async def run(self, held: Held) -> Move:
        trace = join_trace(held.job.trace)
        try:
            return await self._run(held)
        finally:
            if trace:
                leave_trace(trace)

    async def _run(self, held: Held) -> Move:
        if held.feed and held.job.request.stream:
            current_listener.set(held.feed.hear)
        workflow = self._agents.get(held.job.request.agent or "")
        if not isinstance(workflow, Workflow):
            if held.job.is_cancelled:
                return life.cancel(held.job)
            if held.job.request.agent is None:
                held.is_starting = False
                is_tiered = held.job.request.within or held.job.batch
                return await (self.tiers.answer if is_tiered else self.calls.run)(held)
            inbox = JobInbox(held)
            result = await self._answer(held, inbox)
            return life.release(held.job) if inbox.unheard() else life.succeed(held.job, result)
        held.is_starting = False
        flow = Flow(held, JobInbox(held), self._submit, workflow.max_calls)
        has_begun_cleanup = any(each.ask.is_cleanup for each in flow.history.records.values())
        if held.job.cancels_children and not has_begun_cleanup:  # one may have been on its way
            await _despite_outages(partial(self._queue._cancel_children, held.job.id))
        value = await Run(flow, workflow.function).finish()
        if held.job.is_cancelled:
            return life.cancel(held.job)
        if isinstance(value, Restart):
            return life.restart(held.job, stored_form(value.request), flow.calls)
        text, output = _outcome(value)
        result = JobResult(text, "", "", held.job.usage, "stop", output=output)
        return life.succeed(held.job, result)

    async def _submit(self, child: Job) -> None:
        write = write_of(Move(replace(child, request=stored_form(child.request))))
        await _despite_outages(partial(self._store.write, [write]))

    async def _answer(self, held: Held, inbox: JobInbox) -> JobResult:
        request, options = held.job.request, self.calls.keywords(held.job)
        assert request.agent is not None
        for step in (step for step in held.steps if step.startswith("flow:")):
            raise changed(step, "a step of a workflow", "is an agent")
        if held.job.usage == Usage():  # the first release kept it only in the steps
            for step in held.steps:
                if step.startswith("turn:") and (turn := recall(held, step, Turn)):
                    held.job = life.charge(held.job, turn.usage)
        held.must_read = True
        current_inbox.set(inbox)  # the job's task has a context of its own
        async with AsyncExitStack() as stack:
            agent = self._shared.get(request.agent) or await self._build(request.agent, held, stack)
            held.is_starting = False
            run = await agent.generate(request.prompt, journal=held, **options)
        return JobResult(
            run.text,
            run.model,
            run.endpoint,
            held.job.usage,
            run.finish_reason,
            [],
            [*run.messages],
            output=as_json(run.output),
        )

    async def _build(self, name: str, held: Held, stack: AsyncExitStack) -> Agent:
        builder: Any = self._agents[name]
        built = builder(held.job)
        agent = await built if inspect.isawaitable(built) else built
        if isinstance(agent, AbstractAsyncContextManager):
            agent = await stack.enter_async_context(agent)
        if not isinstance(agent, Agent):
            raise ValidationError(f"the builder of {name!r} gave a {type(agent).__name__}")
        held.route = self._built[name] = self._agents_route(agent)
        return agent

    def _agents_route(self, agent: Agent) -> Route:
        return self._route(agent.model, agent.fallback_model)

    def _route(self, model: str | None, fallbacks: str | list[str] | None) -> Route:
        model, config = self._runtime.resolve(model), self._runtime.config
        fallback = config.resolved.fallback
        if fallbacks is not None:
            fallback = fallback.for_call(model, [*map(config.model_of, model_names(fallbacks))])
        scope = current_scope.get()
        return tuple(fallback.without(scope.withheld if scope else ()).chain(model))


async def _despite_outages(operation: Callable[[], Awaitable[object]]) -> None:
    while True:
        with suppress(StoreError):  # an outage of the store is no fault of the job's
            await operation()
            return
        await anyio.sleep(_RECONNECT)


def _outcome(value: object) -> tuple[str, Any]:
    """What a workflow returned, as its job's text and output."""
    if isinstance(value, Reply | AgentResult | JobResult):
        return value.text, as_json(getattr(value, "output", None))
    try:
        output = None if isinstance(value, str) else as_json(value)
        text = value if isinstance(value, str) else msgspec.json.encode(output).decode()
    except (TypeError, ValueError, OverflowError, RuntimeError, ImportError) as error:
        raise ValidationError(f"the workflow's result cannot be stored as JSON: {error}") from None
    if len(text) > MAX_RESULT:
        raise ValidationError(f"the workflow's result is larger than {MAX_RESULT >> 20} MiB")
    return "" if value is None else text, output
