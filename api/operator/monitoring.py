"""The operator API's calls that say how things stand, and what has happened."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily

from api.operator.calls import OnlyNode, Store, new_router, require_names
from hawser.core.base.fields import Name
from hawser.core.operator.alerts import Alert
from hawser.core.operator.audit import AuditEntry, AuditQuery
from hawser.core.operator.operating import AlertQuery, Barriers, EventPage, EventQuery, Outstanding, Status, StatusQuery
from hawser.core.operator.overview import Fleet, FleetQuery, Rejected, RejectionQuery, RowQuery, Sample, Whereabouts
from hawser.site.mysql.markers import write_fence
from hawser.store.db import events, journal
from hawser.store.operator import fleet, metrics, row_lookup, status, waiting

router = new_router()
scraped = new_router(prefix="")


@router.get("/fleet")
async def read_fleet(store: Store, query: Annotated[FleetQuery, Query()]) -> Fleet:
    return await fleet.overview(store, query)


@router.get("/status")
async def read_status(store: Store, query: Annotated[StatusQuery, Query()]) -> Status:
    await require_names(store, query.node, None)
    return await status.read_page(store, query)


@router.get("/nodes/{node}/history")
async def read_history(store: Store, node: Name, hours: Annotated[int, Query(ge=1, le=720)] = 1) -> list[Sample]:
    """Every sample of the last hour, one in five minutes of the last day, or else one an hour."""
    await require_names(store, node, None)
    return await fleet.history(store, node, timedelta(hours=hours))


@router.post("/barriers")
async def raise_barriers(store: Store, node: OnlyNode) -> Barriers:
    """Starts a wait: each node marks what it has committed so far."""
    return await waiting.raise_barriers(store, node)


@router.post("/barriers/outstanding")
async def outstanding(request: Request, store: Store, wait: Barriers, explain: bool = False) -> Outstanding:
    return await waiting.outstanding(store, wait, partial(write_fence, request.app.state.mysql), explain)


@router.get("/events")
async def list_events(request: Request, store: Store, query: Annotated[EventQuery, Query()]) -> EventPage:
    """Changes and commands that have their result, newest first."""
    await require_names(store, query.node, query.rule)
    return await events.find(store, request.app.state.plans, query)


@router.get("/whereabouts")
async def find_row(request: Request, store: Store, query: Annotated[RowQuery, Query()]) -> Whereabouts:
    """Every change, command and conflict of one key, also those with no result yet."""
    await require_names(store, query.node, query.rule)
    return await row_lookup.find(store, request.app.state.plans, query)


@router.get("/rejections")
async def list_rejections(request: Request, store: Store, query: Annotated[RejectionQuery, Query()]) -> list[Rejected]:
    await require_names(store, query.node, query.rule)
    return await events.rejections(store, request.app.state.plans, query)


@router.get("/audit")
async def list_audit(store: Store, query: Annotated[AuditQuery, Query()]) -> list[AuditEntry]:
    await require_names(store, query.node, query.rule)
    return await journal.audit_entries(store, query)


@router.get("/alerts")
async def list_alerts(store: Store, query: Annotated[AlertQuery, Query()]) -> list[Alert]:
    await require_names(store, query.node, query.rule)
    return await journal.alerts(store, query)


@dataclass
class _Collected:
    families: list[GaugeMetricFamily]

    def collect(self) -> list[GaugeMetricFamily]:
        return self.families


@scraped.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def read_metrics(store: Store) -> Response:
    """In Prometheus's text format. Any replica gives those of the whole shore."""
    return PlainTextResponse(generate_latest(_Collected(await metrics.collect(store))))
