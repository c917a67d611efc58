"""The shore's OpenTelemetry spans. A batch's trace id is that of its first change."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from hawser.core.changes import change_id, trace_id


def export_traces(role: str, endpoint: str | None) -> None:
    if endpoint:
        provider = TracerProvider(resource=Resource.create({"service.name": f"hawser-{role}"}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint.rstrip('/')}/v1/traces")))
        trace.set_tracer_provider(provider)


@contextmanager
def batch_span(name: str, node: str, epoch: int, first_seq: int, changes: int) -> Iterator[None]:
    first = change_id(node, epoch, first_seq)
    identifier = int(trace_id(first), 16)
    root = trace.SpanContext(identifier, identifier >> 64, True, trace.TraceFlags(trace.TraceFlags.SAMPLED))
    with trace.get_tracer("hawser").start_as_current_span(
        name,
        trace.set_span_in_context(trace.NonRecordingSpan(root)),
        attributes={"hawser.node": node, "hawser.first_change": first, "hawser.changes": changes},
        # An exception's text can quote a row.
        record_exception=False,
        set_status_on_exception=False,
    ):
        yield
