"""The operator API's calls that govern a node's link and its backlog."""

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
    await identity.require_node(store, node)
    return await config.versions(store, node, paging.after, paging.limit)


@router.post("/nodes/{node}/rollback")
async def roll_back_settings(store: Store, person: Administrator, node: Name, to: Rollback | None = None) -> Node:
    await identity.require_node(store, node)
    await config.roll_back(store, node, to.version if to else None, person)
    return await show_node(store, node)


@router.post("/nodes/{node}/pause")
async def pause_node(store: Store, person: Administrator, node: Name) -> Node:
    """Stops its transfer both ways. Its capture and its heartbeat go on."""
    await identity.require_node(store, node)
    await config.set_paused(store, node, True, person)
    return await show_node(store, node)


@router.post("/nodes/{node}/resume")
async def resume_node(store: Store, person: Administrator, node: Name) -> Node:
    await identity.require_node(store, node)
    await config.set_paused(store, node, False, person)
    return await show_node(store, node)


@router.get("/usage")
async def read_usage(store: Store, query: Annotated[UsageQuery, Query()]) -> list[UsageEntry]:
    """Bytes on the TCP stream, as each ship has counted and reported them."""
    await require_names(store, query.node, query.rule)
    return await config.usage(store, query)


@router.get("/expiries")
async def list_expiries(store: Store, query: Annotated[ExpiryQuery, Query()]) -> list[Expiry]:
    await require_names(store, query.node, query.rule)
    return await expiring.find(store, query)


@router.post("/expiries")
async def expire_backlog(request: Request, store: Store, person: Approver, wish: Expiring) -> list[Expiry]:
    """Starts one for each node that the rule is published for."""
    await require_names(store, wish.node, wish.rule)
    return await expiring.order(store, request.app.state.plans, wish, person)
