"""The operator API's routes that show the fleet's present state and its history."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from api.operator.calls import NodeFilter, Store, new_router, require_names
from hawser.core.base.fields import Name
from hawser.core.operator.alerts import Alert
from hawser.core.operator.audit import AuditEntry, AuditQuery
from hawser.core.operator.operating import AlertQuery, Barriers, EventPage, EventQuery, Outstanding, Status, StatusQuery
from hawser.core.operator.overview import Fleet, FleetQuery, Rejected, RejectionQuery, RowQuery, Sample, Whereabouts
from hawser.site.mysql.markers import write_fence
from hawser.store.db import events, journal
from hawser.store.operator import fleet, metrics, row_lookup, status, waiting

router = new_router()
metrics_router = new_router(prefix="")


@router.get("/fleet")
async def read_fleet(store: Store, query: Annotated[FleetQuery, Query()]) -> Fleet:
    """Returns the fleet's totals, and one page of nodes with their backlogs and alert conditions."""
    return await fleet.overview(store, query)


@router.get("/status")
async def read_status(store: Store, query: Annotated[StatusQuery, Query()]) -> Status:
    """Returns the status of the shore's capture, and of one page of nodes with their flows."""
    await require_names(store, query.node, None)
    return await status.read_page(store, query)


@router.get("/nodes/{node}/history")
async def read_history(store: Store, node: Name, hours: Annotated[int, Query(ge=1, le=720)] = 1) -> list[Sample]:
    """Lists samples of a node's backlog, throughput and latency.

    It returns every sample for the last hour, one in five minutes for the last day, or else one an hour.
    """
    await require_names(store, node, None)
    return await fleet.history(store, node, timedelta(hours=hours))


@router.post("/barriers")
async def raise_barriers(store: Store, node: NodeFilter) -> Barriers:
    """Starts a wait: each node marks what it has committed so far. Send the response to `/v1/barriers/outstanding`."""
    return await waiting.raise_barriers(store, node)


@router.post("/barriers/outstanding")
async def outstanding(request: Request, store: Store, wait: Barriers, explain: bool = False) -> Outstanding:
    """Returns what a wait is still waiting for. Call again with `next` until `outstanding` is empty."""
    return await waiting.outstanding(store, wait, partial(write_fence, request.app.state.mysql), explain)


@router.get("/events")
async def list_events(request: Request, store: Store, query: Annotated[EventQuery, Query()]) -> EventPage:
    """Lists the changes and commands that have a result, newest first."""
    await require_names(store, query.node, query.rule)
    return await events.find(store, request.app.state.plans, query)


@router.get("/whereabouts")
async def find_row(request: Request, store: Store, query: Annotated[RowQuery, Query()]) -> Whereabouts:
    """Returns every change, command and conflict of one key, including those that have no result yet."""
    await require_names(store, query.node, query.rule)
    return await row_lookup.find(store, request.app.state.plans, query)


@router.get("/rejections")
async def list_rejections(request: Request, store: Store, query: Annotated[RejectionQuery, Query()]) -> list[Rejected]:
    """Lists rejected changes and commands, newest first."""
    await require_names(store, query.node, query.rule)
    return await events.rejections(store, request.app.state.plans, query)


@router.get("/audit")
async def list_audit(store: Store, query: Annotated[AuditQuery, Query()]) -> list[AuditEntry]:
    """Lists entries of the audit trail."""
    await require_names(store, query.node, query.rule)
    return await journal.audit_entries(store, query)


@router.get("/alerts")
async def list_alerts(store: Store, query: Annotated[AlertQuery, Query()]) -> list[Alert]:
    """Lists alerts, newest first."""
    await require_names(store, query.node, query.rule)
    return await journal.alerts(store, query)


@dataclass
class _FixedCollector:
    """A Prometheus collector of metrics that have been read already."""

    families: list[GaugeMetricFamily]

    def collect(self) -> list[GaugeMetricFamily]:
        return self.families


@metrics_router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def read_metrics(store: Store) -> Response:
    """Returns the metrics in Prometheus's text format. Every replica returns those of the whole shore."""
    return PlainTextResponse(generate_latest(_FixedCollector(await metrics.collect(store))))
