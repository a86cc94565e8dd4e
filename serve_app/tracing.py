"""OpenTelemetry spans, which are made from a request's record once it has ended."""

import os
import time
from collections.abc import Mapping

from serve_app.errors import SetupError
from serve_app.types import RequestRecord

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_PROTOCOL = "http/protobuf"
_NANOSECONDS = 10**9


class Tracer:
    """Sends spans over OTLP, from a thread. The SDK reads its usual variables."""

    def __init__(self) -> None:
        # Imported here, so that a server without traces does not pay for them.
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        named = Resource.create({"service.name": "tokenray"})
        provider = TracerProvider(resource=named.merge(OTELResourceDetector().detect()))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = provider.get_tracer("tokenray")

    def export(
        self,
        record: RequestRecord,
        route: str,
        status: int,
        phases: Mapping[str, float],
        headers: Mapping[str, str],
    ) -> None:
        """A span for a request that ends now, and a child for each phase that took any time."""
        from opentelemetry import propagate, trace

        lengths = {phase: round(seconds * _NANOSECONDS) for phase, seconds in phases.items()}
        start = time.time_ns() - sum(lengths.values())
        request = self._tracer.start_span(
            route if record.model else route.split()[0],  # any path may be asked for
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            _attributes(record, route, status),
            start_time=start,
        )
        if status >= 500:
            request.set_status(trace.StatusCode.ERROR)
        inside = trace.set_span_in_context(request)
        for phase, length in lengths.items():
            if length and record.sent_at:
                self._tracer.start_span(phase, inside, start_time=start).end(start + length)
            start += length
        request.end(start)


def configured_tracer() -> Tracer | None:
    """None unless the environment names an endpoint."""
    if not _first_set(_ENDPOINTS) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    if (protocol := _first_set(_PROTOCOLS) or _PROTOCOL) != _PROTOCOL:
        raise SetupError(
            f"traces are sent as {_PROTOCOL}, not {protocol!r}; set {_PROTOCOLS[0]} to that, and "
            f"{_ENDPOINTS[0]} to the collector's HTTP address"
        )
    return Tracer()


def _first_set(variables: tuple[str, ...]) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def _attributes(record: RequestRecord, route: str, status: int) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {
        "http.response.status_code": status,
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.completion_tokens,
        "tokenray.cached_tokens": record.cached_tokens,
        "tokenray.request_id": record.id,
        "tokenray.route": route,
        "tokenray.key": record.key,
        "tokenray.key_name": record.key_name,
        "tokenray.replica": record.replica,
        "tokenray.failovers": record.failovers,
    }
    return {name: value for name, value in attributes.items() if value != ""}
