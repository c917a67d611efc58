"""The operator API's calls about snapshots: initial loads, and the ways back to equal ends."""

from __future__ import annotations

from typing import Annotated

from fastapi import Query, Request

from api.operator.calls import Approver, Arbiter, Identifier, Store, new_router, require_names
from hawser.core.operator.loads import (
    DifferingKey,
    LoadSelection,
    Replacement,
    Resending,
    Snapshot,
    SnapshotAction,
    SnapshotQuery,
    Verification,
)
from hawser.core.operator.operating import NumberPaging
from hawser.store.repairs import resending
from hawser.store.rules import loads

router = new_router()


@router.get("/snapshots")
async def list_snapshots(store: Store, query: Annotated[SnapshotQuery, Query()]) -> list[Snapshot]:
    await require_names(store, query.node, query.rule)
    return await loads.find(store, query)


@router.get("/snapshots/{snapshot}/keys")
async def list_differing_keys(
    request: Request, store: Store, snapshot: Identifier, paging: Annotated[NumberPaging, Query()]
) -> list[DifferingKey]:
    return await loads.differing_keys(store, request.app.state.plans, snapshot, paging)


@router.get("/snapshots/{snapshot}/replaced")
async def list_replaced_values(
    request: Request, store: Store, person: Arbiter, snapshot: Identifier, paging: Annotated[NumberPaging, Query()]
) -> list[Replacement]:
    """With row values, so it is audited."""
    return await loads.replacements(store, request.app.state.plans, snapshot, paging, person)


@router.post("/snapshots/{verb}")
async def steer_snapshots(
    store: Store, person: Approver, verb: SnapshotAction, selection: LoadSelection
) -> list[Snapshot]:
    """Gives those that it has changed."""
    await require_names(store, selection.node, selection.rule)
    return await loads.steer(store, verb, selection, person)


@router.post("/verifications")
async def verify(store: Store, person: Arbiter, wish: Verification) -> list[Snapshot]:
    """Starts one for each rule and node that it is active on."""
    await require_names(store, wish.node, wish.rule)
    return await loads.verify(store, wish, person)


@router.post("/events/resend")
async def resend(request: Request, store: Store, person: Arbiter, wish: Resending) -> list[Snapshot]:
    """Sends the current rows of rejected changes. Without a key or an id, those that have not been resent."""
    await require_names(store, wish.node, wish.rule)
    return await resending.resend(store, request.app.state.plans, wish, person)
