"""Setting up OpenTelemetry's SDK from the standard `OTEL_*` variables, for the commands.

Platforms put these variables into every program, so a fault in them is never fatal.
"""

import atexit
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import entry_points
from threading import Thread
from typing import Any

from .otel import meter_provider, report_levels, tracer_provider

logger = logging.getLogger("seawall")

FLUSH_SECONDS = 3.0
_SIGNALS = ("TRACES", "METRICS")
_GRPC_PORT = re.compile(r":4317/?$")
_PACKAGES = {
    "http/protobuf": "seawall's otel extra",
    "grpc": "opentelemetry-exporter-otlp-proto-grpc, or use"
    " OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf and the collector's HTTP port",
}


@contextmanager
def exporting(service: str) -> Iterator[None]:
    """Export traces and metrics where the variables say, unless the program has a provider."""
    if not _is_asked_for() or tracer_provider() or meter_provider():
        yield
        return
    try:
        _configure(service)
    except Exception as error:  # the SDK and its plug-ins raise all kinds
        logger.warning("the OTEL_* variables are set, but nothing is exported: %s", error)
    try:
        yield
    finally:
        _flush([each for each in (tracer_provider(), meter_provider()) if each])


def _is_asked_for() -> bool:
    if _get("OTEL_SDK_DISABLED").lower() == "true":
        return False
    return bool(_get("OTEL_CONFIG_FILE")) or any(_exporters(each) != "none" for each in _SIGNALS)


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp(signal: str, setting: str) -> str:
    return _get(f"OTEL_EXPORTER_OTLP_{signal}_{setting}") or _get(f"OTEL_EXPORTER_OTLP_{setting}")


def _exporters(signal: str) -> str:
    """The SDK's own default is none, even with an endpoint."""
    default = "otlp" if _otlp(signal, "ENDPOINT") else "none"
    return _get(f"OTEL_{signal}_EXPORTER").lower() or default


def _protocol(signal: str) -> str:
    """The standard's default is HTTP, and the SDK's is gRPC. The usual ports tell them apart."""
    default = "grpc" if _GRPC_PORT.search(_otlp(signal, "ENDPOINT")) else "http/protobuf"
    return _otlp(signal, "PROTOCOL") or default


def _configure(service: str) -> None:
    try:
        from opentelemetry.sdk._configuration import _OTelSDKConfigurator
        from opentelemetry.sdk.metrics.export import ConsoleMetricExporter
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter
    except ImportError:
        raise RuntimeError("install seawall's otel extra") from None

    resource = (f"service.name={service}", _get("OTEL_RESOURCE_ATTRIBUTES"))  # the later one wins
    settings = {
        "OTEL_RESOURCE_ATTRIBUTES": ",".join(filter(None, resource)),
        "OTEL_LOGS_EXPORTER": "none",
    }
    for signal in _SIGNALS:
        _check_exporter(signal)
        settings[f"OTEL_{signal}_EXPORTER"] = _exporters(signal)
        settings[f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL"] = _protocol(signal)
    # Standard output is the request log's.
    consoles = {each: {"out": sys.stderr} for each in (ConsoleSpanExporter, ConsoleMetricExporter)}
    with _environment(settings):
        _OTelSDKConfigurator().configure(exporter_args_map=consoles)  # type: ignore[no-untyped-call]
    report_levels()
    # Or any client could fill the log, with a malformed `tracestate`.
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)


def _check_exporter(signal: str) -> None:
    """The SDK would name only an entry point."""
    if "otlp" not in map(str.strip, _exporters(signal).split(",")):
        return
    if (protocol := _protocol(signal)) not in _PACKAGES:
        raise RuntimeError(f"the protocol must be {' or '.join(_PACKAGES)}, not {protocol!r}")
    name = f"otlp_proto_{protocol.partition('/')[0]}"
    if not entry_points(group=f"opentelemetry_{signal.lower()}_exporter", name=name):
        raise RuntimeError(f"for {protocol}, install {_PACKAGES[protocol]}")


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Only for a moment, as the programs that a job starts have defaults of their own."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _flush(providers: list[Any]) -> None:
    """The SDK's own shutdown would retry a collector that is away until the platform kills us."""
    threads = [Thread(target=each.shutdown, daemon=True) for each in providers]
    for provider, thread in zip(providers, threads, strict=True):
        atexit.unregister(provider.shutdown)
        thread.start()
    deadline = time.monotonic() + FLUSH_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    if any(thread.is_alive() for thread in threads):
        logger.warning("the collector did not take the last spans and metrics in time")
