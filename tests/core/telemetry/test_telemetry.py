import json
import sys
from types import SimpleNamespace

import anyio
import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from seawall import Usage
from seawall.lab import Answer, Fail, Hang, Provider, Raw
from tests.cli.commands import finish
from tests.gateway.gateways import BODIES, CHAT, in_memory
from tests.providers.apis.canned import completion, endpoint, message, text
from tests.support import outcome, read, running, together

NO_RETRY = {"num_retries": 0}


@pytest.fixture
def otel(monkeypatch):
    exporter, reader, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(exporter))
    metering = MeterProvider([reader])
    # The real globals can be set only once in a process.
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: tracing)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: metering)

    def points():
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for metric in scope.metrics}

    return SimpleNamespace(
        tracer=tracing.get_tracer("host"), spans=exporter.get_finished_spans, points=points
    )


def seconds(span):
    return pytest.approx((span.end_time - span.start_time) / 1e9, abs=0.01)


async def test_a_call_is_a_span_under_the_callers_with_one_for_each_attempt(virtual_time, otel):
    providers = {
        "a": Provider(Fail(503, delay=1)),
        "b": Provider(Answer("Yes.", delay=2, usage=Usage(10, 5, 4, 3))),
    }
    endpoints = {"b": {"upstream_model": "big"}}
    async with running(providers, endpoints=endpoints, fallback=NO_RETRY) as runtime:
        with otel.tracer.start_as_current_span("request"):
            reply = await runtime.generate("Hi", model="a")
    failed, answered, call, request = otel.spans()
    assert call.parent == request.context and failed.parent == answered.parent == call.context
    assert [(span.name, seconds(span), span.status.is_ok) for span in (call, failed, answered)] == [
        ("chat a", 3, True),
        ("chat a", 1, False),
        ("chat big", 2, True),
    ]
    assert failed.attributes["error.type"] == "model_unavailable"
    assert call.attributes["gen_ai.response.finish_reasons"] == ("stop",)
    assert answered.kind is trace.SpanKind.CLIENT
    assert answered.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "big",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "gen_ai.usage.reasoning.output_tokens": 3,
        "server.address": "b",
        "server.port": 80,
        "seawall.endpoint": "b",
        "seawall.outcome": "success",
        "seawall.request_class": "foreground",
        "seawall.request_id": reply.request_id,
    }


async def test_a_stream_is_measured_under_the_conventions_names(virtual_time, otel):
    answer = Answer(["a", "b"], delay=1, chunk_delay=2, usage=Usage(10, 5))
    async with running({"a": Provider(answer)}) as runtime:
        await read(runtime.stream("Hi"))
        points = otel.points()
    inference = {
        name.removeprefix("gen_ai.client.inference."): each[0]
        for name, each in points.items()
        if name.startswith("gen_ai")
    }
    assert inference["usage.input_tokens"].attributes["gen_ai.token.modality"] == "unknown"
    assert {name: getattr(p, "sum", None) or p.value for name, p in inference.items()} == {
        "duration": pytest.approx(3),
        "time_to_first_chunk": pytest.approx(1),
        "operation.input_tokens": 10,
        "operation.output_tokens": 5,
        "usage.input_tokens": 10,
        "usage.output_tokens": 5,
    }
    used = {name for span in otel.spans() for name in span.attributes if name.startswith("gen_ai")}
    assert used <= {each for each in vars(gen_ai_attributes).values() if isinstance(each, str)}


async def test_tokens_written_to_the_cache_are_counted(otel):
    answer = Answer("a", usage=Usage(10, 5, cache_write_tokens=7))
    endpoints = {"a": {"dialect": "anthropic"}}
    async with running({"a": Provider(answer)}, endpoints=endpoints) as runtime:
        await runtime.generate("Hi")
        [point] = otel.points()["gen_ai.client.inference.usage.cache_write.input_tokens"]
    assert (point.value, point.attributes["gen_ai.provider.name"]) == (7, "anthropic")
    counts = {span.attributes.get("gen_ai.usage.cache_write.input_tokens") for span in otel.spans()}
    assert counts == {7, None}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"base_url": "https://bedrock-runtime.us-east-1.amazonaws.com"}, "aws.bedrock"),
        ({"base_url": "https://bedrock-mantle.us-east-1.api.aws/anthropic"}, "aws.bedrock"),
        ({"base_url": "https://mine.openai.azure.com"}, "azure.ai.openai"),
        ({"base_url": "https://a/v1/projects/p/locations/l", "cloud": "vertex"}, "gcp.vertex_ai"),
    ],
)
async def test_a_clouds_endpoint_goes_by_the_cloud(otel, monkeypatch, settings, name):
    monkeypatch.setenv("CLOUD_KEY", "made-up-key")
    answer = completion() | message(text("ok"))
    async with endpoint(answer, api_key_env="CLOUD_KEY", **settings) as (runtime, _):
        await runtime.generate("Hi")
    assert {span.attributes.get("gen_ai.provider.name") for span in otel.spans()} == {name, None}


async def test_embeddings_are_an_operation_of_their_own(virtual_time, otel):
    host = "api.mistral.ai"
    async with running({host: Provider(Answer(delay=2))}) as runtime:
        await runtime.embed(["tide", "wind"])
        points = otel.points()
    assert [span.name for span in otel.spans()] == [f"embeddings {host}"] * 2
    [duration] = points["gen_ai.client.operation.duration"]
    assert duration.sum == pytest.approx(2)
    assert duration.attributes["gen_ai.provider.name"] == "mistral_ai"
    assert points["seawall.operation.usage.input_tokens"][0].value == 2
    assert not any("inference" in name for name in points)


async def test_levels_are_live_while_calls_hang_in_any_runtime(virtual_time, otel):
    async with (
        running({"down": Provider(default=Fail(503))}, fallback=NO_RETRY) as other,
        running(
            {"a": Provider(default=Hang())}, endpoints={"a": {"max_concurrency": 2}}
        ) as runtime,
        anyio.create_task_group() as tasks,
    ):
        await together(5, lambda: other.generate("Hi"))
        tasks.start_soon(together, 5, lambda: runtime.generate("Hi"))
        await anyio.sleep(0.5)
        levels = {
            (
                name.removeprefix("seawall.endpoint."),
                each.attributes["seawall.endpoint"],
            ): each.value
            for name, points in otel.points().items()
            if name.startswith("seawall.endpoint.")
            for each in points
            if each.value
        }
        tasks.cancel_scope.cancel()
    assert levels == {
        ("in_flight", "a"): 2,
        ("queued", "a"): 3,
        ("circuit_open", "down"): 1,
        ("state_changes", "down"): 1,
    }
    cancelled = [span for span in otel.spans() if span.attributes["seawall.outcome"] == "cancelled"]
    assert len(cancelled) == 5 + 2 and all(span.status.is_ok for span in cancelled)


async def test_prompts_keys_and_tags_stay_out(virtual_time, otel, monkeypatch):
    monkeypatch.setenv("KEY", "sk-secret-key")
    provider = Provider(default=lambda request: Fail(400, f"{request.prompt} {request.headers}"))
    endpoint = {"api_key_env": "KEY", "base_url": "http://me:secret@a/v1?key=secret"}
    async with running({"a": provider}, endpoints={"a": endpoint}) as runtime:
        error = await outcome(runtime.generate("secret plan", tags={"user": "secret"}))
    exported = str([[span.to_json() for span in otel.spans()], otel.points()])
    assert "secret plan" in error.message
    assert "invalid_request" in exported and "secret" not in exported


LATE = """
import sys, seawall
from seawall.lab import Provider, SimulatedTransport

config = {"endpoints": {"a": {"base_url": "http://a/v1"}}}
runtime = seawall.open_runtime_sync(config, transport=SimulatedTransport({"a": Provider()}))
runtime.generate("Hi")
assert "opentelemetry" not in sys.modules

from opentelemetry import metrics, trace
from seawall.core.telemetry import otel as telemetry

runtime.generate("Hi")
assert telemetry._tracer.cache_info().misses == telemetry._instruments_of.cache_info().misses == 0

from opentelemetry.sdk.trace import TracerProvider, export

provider = TracerProvider()
names = export.ConsoleSpanExporter(formatter=lambda span: f"{span.name} {bool(span.parent)},")
provider.add_span_processor(export.SimpleSpanProcessor(names))
trace.set_tracer_provider(provider)
with provider.get_tracer("host").start_as_current_span("request"):
    runtime.generate("Hi")
"""


def test_nothing_is_imported_or_built_until_the_host_sets_a_provider(tmp_path):
    expected = "chat a True,chat a True,request False,"
    assert finish(tmp_path, sys.executable, "-c", LATE) == (0, expected, "")


async def test_an_attempt_has_the_providers_id_and_no_metric_does(otel):
    answer = Raw(200, json.dumps(completion()), headers={"x-request-id": "req_77"})
    async with running({"a": Provider(answer)}) as runtime:
        reply = await runtime.generate("Hi")
        points = str(otel.points())
    attempt, call = otel.spans()
    assert attempt.attributes["seawall.provider_request_id"] == "req_77"
    assert call.attributes["seawall.request_id"] == reply.request_id
    assert "req_77" not in points and reply.request_id not in points


async def test_a_mounted_gateway_keeps_the_span_of_a_host_that_has_joined_the_trace(otel):
    async with in_memory({"a": Provider()}) as client:
        with otel.tracer.start_as_current_span("server") as server:
            for trace_id in server.context.trace_id, 7:
                headers = {"traceparent": f"00-{trace_id:032x}-{9:016x}-01"}
                assert (await client.post(CHAT, json=BODIES[CHAT], headers=headers)).is_success
            assert trace.get_current_span() is server
    _, joined, _, other, _ = otel.spans()
    assert joined.parent == server.context
    assert (other.parent.trace_id, other.parent.span_id) == (7, 9)
