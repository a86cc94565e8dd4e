import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from serve_app.config import Config
from serve_app.errors import SetupError
from serve_app.protocols.gate import Gate
from serve_app.service import Service
from serve_app.tracing import configured_tracer
from tests.support.server import wait_for

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def spans(monkeypatch):
    """What a collector on loopback has received."""
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                received.extend(span for scope in resource.scope_spans for span in scope.spans)

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield received
        server.shutdown()


def test_spans_continue_the_clients_trace_and_divide_the_request(spans):
    gate = Gate(Service([], None), Config(models=[{"source": "unused"}]))
    with gate.request("unsampled", "POST /a", {"traceparent": f"00-{TRACE}-{PARENT}-00"}):
        pass
    with gate.request("one", "POST /a", {"traceparent": f"00-{TRACE}-{PARENT}-01"}) as context:
        record = context.record
        record.model, record.replica, record.completion_tokens = "m", "r1", 9
        record.arrived_at -= 100
        record.sent_at, record.first_token_at = record.arrived_at + 1, record.arrived_at + 15
        record.cold_start_s, record.prefill_s = 8, 2
        context.end(503)
    with gate.request("two", "GET /any/path", {"traceparent": "nonsense"}):
        pass
    wait_for(lambda: len(spans) >= 7)
    *phases, request, other = spans
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert (request.name, request.status.code) == ("POST /a", request.status.STATUS_CODE_ERROR)
    attributes = {it.key: it.value.string_value or it.value.int_value for it in request.attributes}
    assert attributes.items() >= {("tokenray.replica", "r1"), ("gen_ai.usage.output_tokens", 9)}
    assert {span.parent_span_id for span in phases} == {request.span_id}
    start = request.start_time_unix_nano
    starts = [(span.name, round((span.start_time_unix_nano - start) / 1e9)) for span in phases]
    assert starts == [
        ("prepare", 0),
        ("cold_start", 1),
        ("queue", 9),
        ("prefill", 13),
        ("decode", 15),
    ]
    assert phases[-1].end_time_unix_nano == request.end_time_unix_nano
    assert (other.name, other.parent_span_id) == ("GET", b"") and other.trace_id.hex() != TRACE


def test_there_is_no_tracer_without_an_endpoint_and_another_protocol_is_named(monkeypatch):
    assert configured_tracer() is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4317")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(SetupError, match="http/protobuf, not 'grpc'"):
        configured_tracer()
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    assert configured_tracer() is None
