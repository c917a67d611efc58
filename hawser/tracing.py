"""The shore's OpenTelemetry spans. A batch's trace id is that of its first change.

A ship sends no spans over its metered link, and needs no library for them: the shore makes the span `intake` from the
change's commit time. Every id derives from the change, so roles share a trace without passing any context.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from hawser.core.rows.changes import Change, change_id, trace_id


class TracedBatch(NamedTuple):
    """Identifies the batch that a span is about."""

    origin: str
    epoch: int
    first_seq: int
    changes: int
    """How many changes the batch has."""

    @property
    def first_change_id(self) -> str:
        return change_id(self.origin, self.epoch, self.first_seq)


class _RootIdGenerator(RandomIdGenerator):
    """Generates random ids, except for a root span, whose id is the upper half of `root_trace_id`."""

    root_trace_id: int | None = None

    def generate_trace_id(self) -> int:
        return self.root_trace_id or super().generate_trace_id()

    def generate_span_id(self) -> int:
        return (self.root_trace_id or 0) >> 64 or super().generate_span_id()


_IDS = _RootIdGenerator()


def export_traces(role: str, endpoint: str | None) -> None:
    """Starts exporting this process's spans to an OTLP endpoint, if there is one."""
    if endpoint:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        provider = TracerProvider(resource=Resource.create({"service.name": f"hawser-{role}"}), id_generator=_IDS)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint.rstrip('/')}/v1/traces")))
        trace.set_tracer_provider(provider)


def is_tracing() -> bool:
    return isinstance(trace.get_tracer_provider(), TracerProvider)


def _start(name: str, batch: TracedBatch, parent: Context, since_ns: int | None, ship: str | None = None) -> trace.Span:
    attributes: dict[str, str | int] = {"hawser.first_change": batch.first_change_id, "hawser.changes": batch.changes}
    attributes["hawser.node"] = ship or batch.origin
    return trace.get_tracer("hawser").start_span(name, parent, attributes=attributes, start_time=since_ns)


def trace_intake(batch: TracedBatch, committed_ms: int) -> None:
    """Records a batch's root span, from the commit on the source until now, when the shore has the batch."""
    _IDS.root_trace_id = int(trace_id(batch.first_change_id), 16)
    now_ns = time.time_ns()
    since_ns = min(now_ns, committed_ms * 10**6) or now_ns
    _start("intake", batch, Context(), since_ns).end()
    _IDS.root_trace_id = None


def start_span(name: str, batch: TracedBatch, since_ns: int | None = None, ship: str | None = None) -> trace.Span:
    """Starts a child of the batch's root span. The caller ends it."""
    identifier = int(trace_id(batch.first_change_id), 16)
    root = trace.SpanContext(identifier, identifier >> 64, True, trace.TraceFlags(trace.TraceFlags.SAMPLED))
    return _start(name, batch, trace.set_span_in_context(trace.NonRecordingSpan(root)), since_ns, ship)


@contextmanager
def trace_batches(name: str, batches: Sequence[TracedBatch], ship: str | None = None) -> Iterator[None]:
    """Records a span for each batch around the block, and marks the spans as failed if the block raises."""
    started = [start_span(name, batch, ship=ship) for batch in batches] if is_tracing() else []
    try:
        yield
    except Exception as error:
        # Only the type is recorded, because an exception's text can quote a row.
        for span in started:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        raise
    finally:
        for span in started:
            span.end()


@contextmanager
def trace_receive(node: str, epoch: int, changes: Sequence[Change]) -> Iterator[None]:
    """Records the root span of a ship's batch, and a span `receive` around the block."""
    batch = TracedBatch(node, epoch, changes[0].seq, len(changes))
    trace_intake(batch, changes[0].committed_ms)
    with trace_batches("receive", [batch]):
        yield
