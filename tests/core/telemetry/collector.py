"""A small OTLP/HTTP receiver on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _attributes(holder):
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes
    }


def _spans(body):
    for group in ExportTraceServiceRequest.FromString(body).resource_spans:
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield SimpleNamespace(
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                attributes=_attributes(span),
                resource=_attributes(group.resource),
            )


def _points(body):
    for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
        for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
            for point in getattr(metric, metric.WhichOneof("data")).data_points:
                yield SimpleNamespace(name=metric.name, attributes=_attributes(point))


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        got, body = self.server.got, self.rfile.read(int(self.headers["content-length"]))
        got.posts.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        got.answers.wait()
        if self.path == "/v1/traces":
            got.spans += _spans(body)
        else:
            got.points += _points(body)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def collecting():
    """Its `url`, and the `posts`, `spans` and `points` so far. Clear `answers`, and it hangs."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Receiver) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        got = SimpleNamespace(url=url, posts=[], spans=[], points=[], answers=threading.Event())
        server.got = got
        got.answers.set()
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield got
        finally:
            got.answers.set()
            server.shutdown()
