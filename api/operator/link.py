"""The operator API's routes for a node's link: its settings, pauses, usage, and the expiry of its backlog."""

from __future__ import annotations

from typing import Annotated

from fastapi import Query, Request

from api.operator.calls import Administrator, Approver, Store, new_router, require_names
from api.operator.nodes import show_node
from hawser.core.base.fields import Name
from hawser.core.operator.operating import (
    Expiring,
    Expiry,
    ExpiryQuery,
    Node,
    NumberPaging,
    Rollback,
    SettingsVersion,
    UsageEntry,
    UsageQuery,
)
from hawser.store.downlink import expiring
from hawser.store.nodes import config, identity

router = new_router()


@router.get("/nodes/{node}/settings")
async def list_settings(store: Store, node: Name, paging: Annotated[NumberPaging, Query()]) -> list[SettingsVersion]:
    """Lists the versions of a node's settings."""
    await identity.require_node(store, node)
    return await config.versions(store, node, paging.after, paging.limit)


@router.post("/nodes/{node}/rollback")
async def roll_back_settings(store: Store, person: Administrator, node: Name, to: Rollback | None = None) -> Node:
    """Stores earlier settings of a node as a new version. A second rollback goes further back."""
    await identity.require_node(store, node)
    await config.roll_back(store, node, to.version if to else None, person)
    return await show_node(store, node)


@router.post("/nodes/{node}/pause")
async def pause_node(store: Store, person: Administrator, node: Name) -> Node:
    """Stops a node's transfer in both directions. Its capture and its heartbeat go on."""
    await identity.require_node(store, node)
    await config.set_paused(store, node, True, person)
    return await show_node(store, node)


@router.post("/nodes/{node}/resume")
async def resume_node(store: Store, person: Administrator, node: Name) -> Node:
    """Lets a paused node transfer again."""
    await identity.require_node(store, node)
    await config.set_paused(store, node, False, person)
    return await show_node(store, node)


@router.get("/usage")
async def read_usage(store: Store, query: Annotated[UsageQuery, Query()]) -> list[UsageEntry]:
    """Lists the bytes on the TCP stream by day, node and rule, as each ship has counted and reported them."""
    await require_names(store, query.node, query.rule)
    return await config.usage(store, query)


@router.get("/expiries")
async def list_expiries(store: Store, query: Annotated[ExpiryQuery, Query()]) -> list[Expiry]:
    """Lists expiries of backlogs, with their progress."""
    await require_names(store, query.node, query.rule)
    return await expiring.find(store, query)


@router.post("/expiries")
async def expire_backlog(request: Request, store: Store, person: Approver, order: Expiring) -> list[Expiry]:
    """Starts an expiry of a rule's old unsent changes on each selected node that the rule is published for."""
    await require_names(store, order.node, order.rule)
    return await expiring.order(store, request.app.state.plans, order, person)
