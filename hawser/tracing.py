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


class Traced(NamedTuple):
    """A batch."""

    origin: str
    epoch: int
    first_seq: int
    changes: int

    @property
    def first(self) -> str:
        return change_id(*self[:3])


class _Ids(RandomIdGenerator):
    """Gives the next span the ids of that root, if one is set."""

    root = 0

    def generate_trace_id(self) -> int:
        return self.root or super().generate_trace_id()

    def generate_span_id(self) -> int:
        return self.root >> 64 or super().generate_span_id()


_IDS = _Ids()


def export_traces(role: str, endpoint: str | None) -> None:
    if endpoint:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        provider = TracerProvider(resource=Resource.create({"service.name": f"hawser-{role}"}), id_generator=_IDS)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint.rstrip('/')}/v1/traces")))
        trace.set_tracer_provider(provider)


def is_tracing() -> bool:
    return isinstance(trace.get_tracer_provider(), TracerProvider)


def _start(name: str, batch: Traced, parent: Context, since_ns: int | None, ship: str | None = None) -> trace.Span:
    attributes: dict[str, str | int] = {"hawser.first_change": batch.first, "hawser.changes": batch.changes}
    attributes["hawser.node"] = ship or batch.origin
    return trace.get_tracer("hawser").start_span(name, parent, attributes=attributes, start_time=since_ns)


def trace_intake(batch: Traced, committed_ms: int) -> None:
    """The root: from the commit on the source until now, when the shore has the batch."""
    _IDS.root = int(trace_id(batch.first), 16)
    now_ns = time.time_ns()
    _start("intake", batch, Context(), min(now_ns, committed_ms * 10**6) or now_ns).end()
    _IDS.root = 0


def start_span(name: str, batch: Traced, since_ns: int | None = None, ship: str | None = None) -> trace.Span:
    identifier = int(trace_id(batch.first), 16)
    root = trace.SpanContext(identifier, identifier >> 64, True, trace.TraceFlags(trace.TraceFlags.SAMPLED))
    return _start(name, batch, trace.set_span_in_context(trace.NonRecordingSpan(root)), since_ns, ship)


@contextmanager
def spans(name: str, batches: Sequence[Traced], ship: str | None = None) -> Iterator[None]:
    started = [start_span(name, batch, ship=ship) for batch in batches] if is_tracing() else []
    try:
        yield
    except Exception as error:
        # An exception's text can quote a row.
        for span in started:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        raise
    finally:
        for span in started:
            span.end()


@contextmanager
def receiving(node: str, epoch: int, changes: Sequence[Change]) -> Iterator[None]:
    batch = Traced(node, epoch, changes[0].seq, len(changes))
    trace_intake(batch, changes[0].committed_ms)
    with spans("receive", [batch]):
        yield
