"""The runtime's events as OpenTelemetry spans and metrics, under the GenAI conventions.

A host that has set a provider has already imported OpenTelemetry, so it is never imported first
here. Spans are written when their call ends. Errors appear by subtype only, since a provider's
message may echo the prompt.
"""

from __future__ import annotations

import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from seawall_machines.admission.endpoint import EndpointState
from seawall_machines.changes import StateChanged
from seawall_machines.config import Config, EndpointConfig
from seawall_machines.failures.errors import Attempt
from seawall_machines.records import Usage

from ...providers.clouds.addresses import cloud_of
from ...providers.profiles import profile_for
from .events import CallEnded, Event

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider, Observation
    from opentelemetry.trace import Tracer, TracerProvider

Attributes = dict[str, Any]

_SECONDS = [0.01 * 2**power for power in range(18)]
_TOKENS = [4**power for power in range(14)]
_OPERATIONS = {"generate": "chat", "stream": "chat", "embed": "embeddings", "call": "call"}
# The conventions' names for providers, where they are not those of the clouds and the profiles.
_PROVIDERS = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai"}
_PROVIDERS |= {"vertex": "gcp.vertex_ai", "azure": "azure.ai.openai"}
_PROVIDERS |= {"bedrock": "aws.bedrock", "bedrock-mantle": "aws.bedrock"}
_COUNTS: dict[str, Callable[[Usage], int]] = {
    "input_tokens": lambda usage: usage.input_tokens,
    "output_tokens": lambda usage: usage.output_tokens,
    "cache_read.input_tokens": lambda usage: usage.cached_tokens,
    "cache_write.input_tokens": lambda usage: usage.cache_write_tokens,
    "reasoning.output_tokens": lambda usage: usage.reasoning_tokens,
}
_TOTALS = ("input_tokens", "output_tokens")
_LEVELS: dict[str, Callable[[EndpointState], int]] = {
    "in_flight": lambda state: len(state.leases),
    "queued": lambda state: state.queued,
    "circuit_open": lambda state: state.health.circuit.state != "closed",
}
# A meter keeps only the first callback of a name, so each callback covers every runtime.
_runtimes: set[weakref.ref[Telemetry]] = set()


def is_traced() -> bool:
    """Whether the host may have set up OpenTelemetry."""
    return "opentelemetry" in sys.modules


def tracer_provider() -> Any:
    return _provider("opentelemetry.trace", "get_tracer_provider")


def meter_provider() -> Any:
    return _provider("opentelemetry.metrics", "get_meter_provider")


def report_levels() -> None:
    """Without this, the gauges would begin only when the first call ends."""
    _instruments()


class Telemetry:
    def __init__(
        self, config: Callable[[], Config], states: Callable[[], list[EndpointState]]
    ) -> None:
        self._config, self.states = config, states
        _runtimes.add(weakref.ref(self, _runtimes.discard))
        report_levels()

    def hear(self, event: Event) -> None:
        if type(event) is Attempt or not is_traced():
            return
        instruments = _instruments()
        if isinstance(event, CallEnded):
            provider = tracer_provider()
            if provider or instruments:
                call = _call_attributes(event)
                sent = [each for each in event.attempts if each.outcome != "skipped"]
                attempts = [(each, self._attempt_attributes(event, each)) for each in sent]
                if provider:
                    _trace(_tracer(provider), event, call, attempts)
                if instruments:
                    instruments.record(event, call, attempts)
        elif instruments and isinstance(event, StateChanged):
            moved = {"seawall.machine": event.machine, "seawall.state": str(event.new)}
            instruments.changes.add(1, {"seawall.endpoint": event.endpoint, **moved})

    def _attempt_attributes(self, call: CallEnded, attempt: Attempt) -> Attributes:
        attributes = _call_attributes(call, attempt) | {"seawall.endpoint": attempt.endpoint}
        # A reload may have removed it.
        if config := self._config().endpoints.get(attempt.endpoint):
            url, dialect = urlsplit(config.base_url), attempt.dialect or config.dialect
            attributes |= {
                "gen_ai.provider.name": _provider_name(config, dialect),
                "gen_ai.request.model": config.upstream_model,
                "server.address": url.hostname,
                "server.port": url.port or (443 if url.scheme == "https" else 80),
            }
        return attributes


def _provider_name(config: EndpointConfig, dialect: str) -> str:
    """An unknown host goes by the maker of the API that it speaks."""
    maker = "anthropic" if dialect == "anthropic" else "openai"
    name = cloud_of(config) or profile_for(config).name or maker
    return _PROVIDERS.get(name, name)


def _call_attributes(call: CallEnded, attempt: Attempt | None = None) -> Attributes:
    subject = attempt or call
    return {
        "gen_ai.operation.name": _OPERATIONS[call.operation],
        "gen_ai.request.model": subject.model,
        "seawall.request_class": subject.request_class,
        "seawall.outcome": subject.outcome,
        **({"error.type": subject.error.subtype} if subject.error else {}),
    }


def _provider(module: str, getter: str) -> Any:
    """The host's global provider, or None while the API's placeholder stands in for it."""
    get = getattr(sys.modules.get(module), getter, None)
    provider = get and get()
    return None if type(provider).__module__.startswith(module) else provider


@lru_cache(1)
def _tracer(provider: TracerProvider) -> Tracer:
    return provider.get_tracer("seawall")


def _trace(
    tracer: Tracer, call: CallEnded, shared: Attributes, attempts: list[tuple[Attempt, Attributes]]
) -> None:
    from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context

    ended = time.time_ns()
    began = ended - int(call.latency * 1e9)
    key = call.attempts[0].key if call.attempts else None
    whose = _present(  # on spans alone, as a metric's labels must be few
        {"seawall.tenant": call.tenant, "seawall.key": key, "seawall.request_id": call.request_id}
    )

    def start(attributes: Attributes, at: float, **options: Any) -> Span:
        name = f"{attributes['gen_ai.operation.name']} {attributes['gen_ai.request.model']}"
        attributes, start_time = attributes | whose, began + int(at * 1e9)
        span = tracer.start_span(name, attributes=attributes, start_time=start_time, **options)
        if "error.type" in attributes:
            span.set_status(StatusCode.ERROR)
        return span

    parent = start(shared | {"gen_ai.request.stream": call.operation == "stream"}, 0)
    if call.finish_reason:
        parent.set_attribute("gen_ai.response.finish_reasons", [call.finish_reason])
    if call.first_content is not None:
        parent.set_attribute("gen_ai.response.time_to_first_chunk", call.first_content)
    context = set_span_in_context(parent)
    for attempt, attributes in attempts:
        span = start(attributes, attempt.started, context=context, kind=SpanKind.CLIENT)
        details = {  # tokens and cost are on attempts alone, so that a sum over spans is right
            **{f"gen_ai.usage.{name}": count(attempt.usage) for name, count in _COUNTS.items()},
            "http.response.status_code": attempt.error.status if attempt.error else None,
            "seawall.fixes": attempt.fixes,
            "seawall.dropped": attempt.dropped,
            "seawall.provider_request_id": attempt.provider_request_id,
        }
        span.set_attributes(_present(details))
        if attempt.cost is not None:
            span.set_attribute("seawall.cost_usd", attempt.cost)
        span.end(min(ended, began + int((attempt.started + attempt.latency) * 1e9)))
    parent.end(ended)


def _present(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value}


def _instruments() -> _Instruments | None:
    provider = meter_provider()
    return _instruments_of(provider) if provider else None


class _Instruments:
    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("seawall")
        timer = partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self.calls = timer("seawall.call.duration")
        self.chats = timer("gen_ai.client.inference.duration")
        self.others = timer("gen_ai.client.operation.duration")
        self.first_chunk = timer("gen_ai.client.inference.time_to_first_chunk")
        counter = partial(meter.create_counter, unit="{token}")
        sizes = partial(
            meter.create_histogram, unit="{token}", explicit_bucket_boundaries_advisory=_TOKENS
        )
        self.chat_tokens = {n: counter(f"gen_ai.client.inference.usage.{n}") for n in _COUNTS}
        self.chat_sizes = {n: sizes(f"gen_ai.client.inference.operation.{n}") for n in _TOTALS}
        # The conventions count the tokens of no other operation.
        self.other_tokens = {n: counter(f"seawall.operation.usage.{n}") for n in _COUNTS}
        self.changes = meter.create_counter("seawall.endpoint.state_changes")
        for name, level in _LEVELS.items():
            meter.create_observable_gauge(f"seawall.endpoint.{name}", [partial(_observe, level)])

    def record(
        self, call: CallEnded, shared: Attributes, attempts: list[tuple[Attempt, Attributes]]
    ) -> None:
        self.calls.record(call.latency, shared)
        for attempt, attributes in attempts:
            is_chat = _OPERATIONS[call.operation] == "chat"
            (self.chats if is_chat else self.others).record(attempt.latency, attributes)
            for name, count_of in _COUNTS.items():
                if count := count_of(attempt.usage):
                    counter = (self.chat_tokens if is_chat else self.other_tokens)[name]
                    counter.add(count, attributes | {"gen_ai.token.modality": "unknown"})
                if is_chat and name in _TOTALS:
                    self.chat_sizes[name].record(count, attributes)
        if call.first_content is not None:  # the stream's own attempt is the last to end
            attempt, attributes = attempts[-1]
            self.first_chunk.record(max(0, call.first_content - attempt.started), attributes)


_instruments_of = lru_cache(1)(_Instruments)


def _observe(level: Callable[[EndpointState], int], options: object) -> Iterator[Observation]:
    """Runs in the exporter's thread, so it only reads."""
    from opentelemetry.metrics import Observation

    totals: Counter[str] = Counter()
    for reference in _runtimes.copy():
        for state in telemetry.states() if (telemetry := reference()) else ():
            totals[state.name] += level(state)
    return (Observation(total, {"seawall.endpoint": name}) for name, total in totals.items())
