"""The OpenAI Agents SDK: in a workflow, an agent shows the runner a recording model and tools."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import agents
from agents import Agent, AgentHooks, Handoff, Model, MultiProvider, RunContextWrapper
from agents.sandbox import SandboxAgent

from ..codec import digest
from .openai_tools import Proxy, recorded
from .recording import Recording, mix_in, recorder

_recordings: WeakKeyDictionary[RunContextWrapper[Any], Recording] = WeakKeyDictionary()
# A model is not told its run. But each turn lists the tools, and then takes the model in that task.
_turn: ContextVar["_Turn | None"] = ContextVar("seawall_turn", default=None)


@dataclass
class _Turn:
    agent: Agent[Any]
    recording: Recording
    has_model: bool = False


def adapt(agent: Any) -> None:
    if not isinstance(agent, _Durable):
        mix_in(agent, _Durable)
        _adapt_handoffs(agent)


def _adapt_handoffs(agent: Agent[Any]) -> None:
    for each in agent.handoffs:
        if not isinstance(each, Handoff):
            adapt(each)
        elif getattr(each.on_invoke_handoff, "func", None) is not _hand_off:
            each.on_invoke_handoff = partial(_hand_off, each.on_invoke_handoff)


async def _hand_off(invoke: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """A `Handoff` shows its target only when it is taken."""
    adapt(target := await invoke(*args))
    return target


def _in_turn(name: str, wrap: Callable[[_Turn, Any], Any]) -> Any:
    """A field that reads as it was set, except in the agent's own turn in a workflow."""

    def get(agent: Any) -> Any:
        turn, own = _turn.get(), vars(agent)[name]
        is_in_turn = turn and turn.agent is agent and turn.recording.recorder is recorder()
        return wrap(turn, own) if turn and is_in_turn else own

    def set(agent: Any, value: Any) -> None:
        """`clone` passes on what it has read."""
        vars(agent)[name] = value.own if type(value) in (_Model, _Hooks) else value

    return property(get, set)


class _Model(Model):
    def __init__(self, turn: _Turn, own: Model | str | None) -> None:
        self.own, self._turn, turn.has_model = own, turn, True
        self._provider = MultiProvider()  # the run's own is not shown to an agent
        self._model = own if isinstance(own, Model) else self._provider.get_model(own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def get_retry_advice(self, request: Any) -> Any:
        return self._model.get_retry_advice(request)

    async def get_response(self, *args: Any, **options: Any) -> Any:
        return await self._step(self._model.get_response, *args, **options)

    async def stream_response(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        async def read(*args: Any, **options: Any) -> list[Any]:
            return [event async for event in self._model.stream_response(*args, **options)]

        for event in await self._step(read, *args, **options):
            yield event

    async def _step(
        self,
        send: Callable[..., Awaitable[Any]],
        system_instructions: str | None,
        input: Any,
        model_settings: agents.ModelSettings,
        tools: list[Any],
        *args: Any,
        **options: Any,
    ) -> Any:
        recording, agent = self._turn.recording, self._turn.agent
        items = [{"role": "user", "content": input}] if isinstance(input, str) else input
        answers = [each for each in items if each.get("role") == "assistant"]
        history = None if recording.answer else [len(items), digest(answers, [])]
        is_chat = isinstance(self._model, agents.OpenAIChatCompletionsModel)
        if self.own is not self._model and not (options.get("prompt") or (is_chat and tools)):
            # The runner applies a name's default settings only if it is given the name.
            own = agent.model_settings
            defaults = type(model_settings)(reasoning=own.reasoning, verbosity=own.verbosity)
            model_settings = defaults.resolve(model_settings)

        async def make() -> Any:
            async with aclosing(self._provider):
                given = system_instructions, input, model_settings, tools, *args
                return history, await send(*given, **options)

        described = [(each.name, getattr(each, "description", "")) for each in tools]
        # The runner puts a random cache key in `extra_args`.
        wording = system_instructions, described, replace(model_settings, extra_args=None)
        # The default model has no name here, since a new release of the SDK may change it.
        name = self.own and str(getattr(self._model, "model", type(self._model).__name__))
        before, answer = await recording.request(name or "", items, wording, make)
        if before != history:
            await recording.refuse(
                f"{agent.name!r} starts from another history than on the job's first run; a "
                "session that outlives a run cannot be replayed, so pass the history as input"
            )
        return answer


class _Hooks(Proxy):
    def __init__(self, turn: _Turn, own: AgentHooks[Any] | None) -> None:
        super().__init__(own or AgentHooks())
        self.own, self._turn = own, turn

    async def on_llm_start(self, *args: Any) -> None:
        if not self._turn.has_model:
            await self._turn.recording.refuse(
                "RunConfig(model=...) goes round a durable agent's recording; set the agent's model"
            )
        await self.wrapped.on_llm_start(*args)


class _Durable(Agent[Any]):
    model = _in_turn("model", _Model)
    hooks = _in_turn("hooks", _Hooks)

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[agents.Tool]:
        tools = await super().get_all_tools(run_context)
        if not (flow := recorder()):
            return tools
        if not (recording := _recordings.get(run_context)) or recording.recorder is not flow:
            recording = _recordings[run_context] = Recording(flow)
        if isinstance(self, SandboxAgent):
            await recording.refuse(f"{self.name!r} has a sandbox, which a replay cannot restore")
        _turn.set(_Turn(self, recording))
        _adapt_handoffs(self)  # some may have been added since
        is_named = not isinstance(vars(self)["model"], Model)
        return [await recorded(tool, recording, adapt, is_named) for tool in tools]
