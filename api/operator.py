"""The api role: all that people can call. Sync goes on without it."""

from functools import partial
from typing import Annotated

from fastapi import FastAPI, Query, Request

from api import conflicts, link, loads, rules
from api.calls import OnlyNode, Person, Store, new_router, require_names
from api.web import new_app, serve
from hawser.core.errors import InvalidInputError
from hawser.core.operating import (
    Alert,
    AuditEntry,
    Barriers,
    EnrolmentCode,
    EventPage,
    EventQuery,
    Justification,
    ListQuery,
    NewNode,
    Node,
    NodeChange,
    Outstanding,
    Status,
)
from hawser.core.rules import Name
from hawser.settings import ShoreSettings
from hawser.site.connect import Connect
from hawser.site.markers import write_fence
from hawser.site.mysql import MySQLPool
from hawser.store import assignments, governing, identity, journal, results, status, waiting
from hawser.store.database import Database

_MAX_REQUEST_BYTES = 8 << 20

router = new_router()


@router.get("/status")
async def read_status(store: Store, node: OnlyNode) -> Status:
    return await status.read_status(store, node)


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
    return await results.find(store, request.app.state.plans, query)


@router.get("/nodes")
async def list_nodes(store: Store) -> list[Node]:
    return await status.nodes(store)


@router.post("/nodes")
async def add_node(store: Store, node: NewNode) -> EnrolmentCode:
    code, expires_at = await identity.add_node(store, node.id, node.attributes)
    return EnrolmentCode(id=node.id, code=code, expires_at=expires_at)


@router.patch("/nodes/{node}")
async def change_node(store: Store, person: Person, node: Name, change: NodeChange) -> Node:
    if "id" in change.attributes:
        raise InvalidInputError("A node's id is its name, and cannot be set as an attribute.")
    await identity.set_attributes(store, node, change.attributes)
    await governing.change(store, node, change.settings, person)
    return (await status.nodes(store, node))[0]


@router.post("/nodes/{node}/rotate")
async def rotate_token(store: Store, node: Name) -> Node:
    await identity.ask_rotation(store, node)
    return (await status.nodes(store, node))[0]


@router.post("/nodes/{node}/revoke")
async def revoke_node(store: Store, node: Name) -> Node:
    await identity.revoke(store, node)
    return (await status.nodes(store, node))[0]


@router.get("/audit")
async def list_audit(store: Store, query: Annotated[ListQuery, Query()]) -> list[AuditEntry]:
    await require_names(store, query.node, query.rule)
    return await journal.audit_entries(store, query)


@router.get("/alerts")
async def list_alerts(store: Store, query: Annotated[ListQuery, Query()]) -> list[Alert]:
    await require_names(store, query.node, query.rule)
    return await journal.alerts(store, query)


@router.post("/shore/accept-gap")
async def accept_gap(store: Store, person: Person, why: Justification) -> Justification:
    """Lets the shore's intake go on past a gap in its capture. What it missed is not sent."""
    if not await store.value("accept_gap"):
        raise InvalidInputError("The shore's capture has no gap. See `hawser status`.")
    await store.run("audit", person, "shore.accept_gap", None, None, "the shore's capture", why.reason)
    return why


def operator_app(database: Database, settings: ShoreSettings) -> FastAPI:
    app = new_app("Hawser operator API", database, _MAX_REQUEST_BYTES, openapi_url="/openapi.json")
    app.state.database, app.state.plans = database, assignments.Plans()
    app.state.mysql, app.state.capture = MySQLPool(settings.mysql_dsn.get_secret_value()), Connect(settings.capture_url)
    for each in (router, rules.router, conflicts.router, loads.router, link.router):
        app.include_router(each)
    return app


async def run_api(settings: ShoreSettings) -> None:
    async with Database.open(settings.postgres_dsn.get_secret_value()) as database:
        await serve(operator_app(database, settings), settings, settings.api_port)
