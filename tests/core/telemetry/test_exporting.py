"""`seawall serve` and `seawall worker` as processes, under the `OTEL_*` variables."""

import sys
import time
from contextlib import contextmanager

import httpx
import pytest
from opentelemetry import baggage, context, trace

from seawall import Usage, open_queue
from seawall.lab import Answer, Provider
from tests.cli.commands import SEAWALL, serving, start, write_config
from tests.core.telemetry.collector import collecting
from tests.durability.workers.support import reaches
from tests.gateway.gateways import BODIES, CHAT, KEYED, KEYS, NORTH, bearer, said

pytestmark = [pytest.mark.slow, pytest.mark.only_on("trio")]

PARENT = "b7ad6b7169203331"
SERVE = ("serve", "--port", "0")
WORKER = ("worker", "app:agents", "--store", "jobs.db")
APP = """
import seawall

def agents(runtime):
    async def flow(job):
        await runtime.generate("Before")
        await seawall.receive()
        await runtime.generate("After")
        await seawall.job_result(await seawall.start_job("Child"))

    return {"helper": seawall.create_agent(runtime), "flow": seawall.Workflow(flow)}
"""
OWN_PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export

def agents(runtime):
    provider = TracerProvider()
    names = export.ConsoleSpanExporter(formatter=lambda span: f"{span.name},")
    provider.add_span_processor(export.SimpleSpanProcessor(names))
    trace.set_tracer_provider(provider)
    return {}
"""


@pytest.fixture
def collector(tmp_path):
    provider = Provider(default=Answer("A private answer", usage=Usage(1_000_000, 0)))
    with serving(provider) as [url], collecting() as collector:
        endpoints = {"a": {"base_url": url, "price": {"input": 2, "output": 0}}}
        write_config(tmp_path, {}, endpoints=endpoints, **KEYED)
        (tmp_path / "app.py").write_text(APP)
        yield collector


@contextmanager
def command(folder, arguments, program=SEAWALL, **variables):
    """It is stopped at the end, and then has all its `out` and `err`."""
    with start(folder, *program, *arguments, **KEYS, **variables) as process:
        try:
            process.err = ""
            while not any(each in process.err for each in ("serving on", "waiting for jobs")):
                process.err += said(process, "") or pytest.fail(process.err)
            process.url = process.err.split()[-1]
            yield process
            process.terminate()
            process.err += process.stderr.read().decode()
            process.out = process.stdout.read().decode()
            assert process.wait() == 0 and "Traceback" not in process.err, process.err
        finally:
            process.kill()


def call(gateway, headers=None, **change):
    body = BODIES[CHAT] | {"messages": [{"role": "user", "content": "A private prompt"}]} | change
    headers = bearer(NORTH) | (headers or {})
    return httpx.post(gateway.url + CHAT, json=body, headers=headers, trust_env=False, timeout=30)


def traced(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{PARENT}-{flags}"}


def without(module):
    hidden = f"import sys, seawall.cli as c; sys.modules[{module!r}] = None; c.main()"
    return sys.executable, "-c", hidden


def test_the_gateway_continues_a_trace_with_the_tenant_and_the_cost(tmp_path, collector):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=platform",
        "OTEL_RESOURCE_ATTRIBUTES": "region=north",
    }
    malformed = [{"traceparent": "00-no"}, traced(0), {"baggage": "private" * 2000}]
    with command(tmp_path, SERVE, **variables) as gateway:
        assert call(gateway, traced(1) | {"tracestate": "private, ="}).is_success
        assert call(gateway, traced(2), stream=True).is_success
        assert call(gateway, traced(3, flags="00")).is_success
        assert all(call(gateway, headers).is_success for headers in malformed)
        assert call(gateway, model="private").status_code == 404

    for number in 1, 2:
        attempt, whole = (span for span in collector.spans if span.trace == f"{number:032x}")
        assert (attempt.parent, whole.parent) == (whole.id, PARENT)
        assert attempt.attributes["seawall.request_id"] == whole.attributes["seawall.request_id"]
    assert len([span for span in collector.spans if not span.parent]) == len(malformed)
    assert sum(span.attributes.get("seawall.cost_usd", 0) for span in collector.spans) == 5 * 2
    assert {span.attributes["seawall.tenant"] for span in collector.spans} == {"north"}
    assert whole.resource.items() >= {"service.name": "seawall-gateway", "region": "north"}.items()

    assert "seawall.call.duration" in {point.name for point in collector.points}
    labels = {label for point in collector.points for label in point.attributes}
    assert not labels & {"seawall.tenant", "seawall.key", "seawall.request_id"}
    for post in collector.posts:
        assert post.headers["x-team"] == "platform"
        assert b"private" not in post.body and NORTH.encode() not in post.body
    assert "private" not in gateway.err


def test_the_sampler_propagators_name_and_signals_are_the_variables(tmp_path, collector):
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/v1/traces",
        "OTEL_SERVICE_NAME": "llm",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
        "OTEL_PROPAGATORS": "tracecontext,absent",
        "OTEL_METRICS_EXPORTER": "console",
    }
    with command(tmp_path, SERVE, **variables) as gateway:
        assert call(gateway, traced(1)).is_success and call(gateway).is_success
    seen = {(span.trace, span.resource["service.name"]) for span in collector.spans}
    assert seen == {(f"{1:032x}", "llm")} and gateway.err.count("Propagator absent") == 1
    assert "resource_metrics" in gateway.err and "resource_metrics" not in gateway.out


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_SERVICE_NAME": "llm"},
        {"OTEL_SDK_DISABLED": "True", "OTEL_TRACES_EXPORTER": "console"},
    ],
)
def test_nothing_is_imported_unless_it_is_asked_for(tmp_path, collector, variables):
    checked = "import sys, atexit, seawall.cli as c; atexit.register(lambda: print(*sys.modules))"
    program = sys.executable, "-c", f"{checked}; c.main()"
    with command(tmp_path, SERVE, program, **variables) as gateway:
        assert call(gateway, traced(1)).is_success
    assert "seawall.gateway" in gateway.out and "opentelemetry" not in gateway.out


@pytest.mark.parametrize(
    ("program", "variables", "advice"),
    [
        (without("opentelemetry.sdk"), {}, "install seawall's otel extra"),
        (SEAWALL, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "exporter-otlp-proto-grpc"),
        (SEAWALL, {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "not 'http/json'"),
        (SEAWALL, {"OTEL_TRACES_EXPORTER": "pigeon"}, "'pigeon' not found"),
    ],
)
def test_what_cannot_be_exported_is_said_and_calls_go_on(
    tmp_path, collector, program, variables, advice
):
    where = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    with command(tmp_path, SERVE, program, **where, **variables) as gateway:
        assert call(gateway, traced(1)).is_success
    assert advice in gateway.err and not collector.posts


def test_a_collector_that_hangs_holds_up_neither_calls_nor_the_exit(tmp_path, collector):
    collector.answers.clear()
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
        "OTEL_BSP_SCHEDULE_DELAY": "1",
    }
    with command(tmp_path, SERVE, **variables) as gateway:
        assert call(gateway).is_success
        while not collector.posts:
            time.sleep(0.01)
        assert all(call(gateway).is_success for _ in range(5))
    assert "did not take the last spans" in gateway.err


@contextmanager
def in_trace(number):
    identity = trace.SpanContext(number, int(PARENT, 16), False, trace.TraceFlags(1))
    laden = baggage.set_baggage("customer", "private")
    token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(identity), laden))
    yield
    context.detach(token)


@pytest.mark.parametrize("its_loop", ["asyncio", "trio"])
async def test_jobs_continue_their_submitters_traces_across_workers(tmp_path, collector, its_loop):
    arguments, where = (*WORKER, "--loop", its_loop), {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    async with open_queue(tmp_path / "jobs.db") as queue:
        ids = [await queue.submit("Hi")]
        for number, agent in enumerate([None, "helper", "flow"], 1):
            with in_trace(number):
                ids.append(await queue.submit("Hi", agent=agent, tenant="north"))
        *others, flow = ids
        assert (await queue.get(flow)).trace == traced(3)
        with command(tmp_path, arguments, **where):
            for id in others:
                await queue.result(id)
            await reaches(queue, flow, "waiting")
        with command(tmp_path, arguments, **where):
            await queue.send(flow, "Go on", id="1")
            await queue.result(flow)

    calls = [span for span in collector.spans if span.parent == PARENT]
    assert sorted(int(span.trace, 16) for span in calls) == [1, 2, 3, 3, 3]
    assert {span.attributes["seawall.tenant"] for span in calls} == {"north"}
    [untraced] = (span for span in collector.spans if not span.parent)
    assert untraced.resource["service.name"] == "seawall-worker"


async def test_a_workers_module_keeps_its_own_provider(tmp_path, collector):
    (tmp_path / "app.py").write_text(OWN_PROVIDER)
    async with open_queue(tmp_path / "jobs.db") as queue:
        with command(tmp_path, WORKER, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url) as worker:
            await queue.result(await queue.submit("Hi"))
    assert worker.out == "chat a,chat a," and not collector.posts and "WARNING" not in worker.err
