"""The operator API's routes for snapshots: initial loads, verifications, repairs and resends."""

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
    """Lists loads, verifications, repairs and other snapshots, newest first."""
    await require_names(store, query.node, query.rule)
    return await loads.find(store, query)


@router.get("/snapshots/{snapshot}/keys")
async def list_differing_keys(
    request: Request, store: Store, snapshot: Identifier, paging: Annotated[NumberPaging, Query()]
) -> list[DifferingKey]:
    """Lists the keys of the rows that a snapshot found to differ."""
    return await loads.differing_keys(store, request.app.state.plans, snapshot, paging)


@router.get("/snapshots/{snapshot}/replaced")
async def list_replaced_values(
    request: Request, store: Store, person: Arbiter, snapshot: Identifier, paging: Annotated[NumberPaging, Query()]
) -> list[Replacement]:
    """Lists the target's values that a snapshot set out to replace or delete.

    The call is audited, since it shows row values.
    """
    return await loads.replacements(store, request.app.state.plans, snapshot, paging, person)


@router.post("/snapshots/{verb}")
async def steer_snapshots(
    store: Store, person: Approver, verb: SnapshotAction, selection: LoadSelection
) -> list[Snapshot]:
    """Pauses, resumes or retries the selected snapshots, and returns those that it has changed."""
    await require_names(store, selection.node, selection.rule)
    return await loads.apply_action(store, verb, selection, person)


@router.post("/verifications")
async def verify(store: Store, person: Arbiter, verification: Verification) -> list[Snapshot]:
    """Starts a verification or a repair for each selected rule, on each selected node where the rule is active."""
    await require_names(store, verification.node, verification.rule)
    return await loads.verify(store, verification, person)


@router.post("/events/resend")
async def resend(request: Request, store: Store, person: Arbiter, selection: Resending) -> list[Snapshot]:
    """Sends the current rows of rejected changes.

    With no key and no id, it selects the changes that have not been resent.
    """
    await require_names(store, selection.node, selection.rule)
    return await resending.resend(store, request.app.state.plans, selection, person)
