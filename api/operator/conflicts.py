"""The operator API's calls about conflicts. Only here does a person decide."""

from contextlib import nullcontext, suppress
from typing import Annotated, Literal

from fastapi import Query, Request

from api.operator.calls import Arbiter, Identifier, Store, new_router, require_names
from hawser.core.base.errors import HawserError
from hawser.core.operator.arbitration import BulkDecision, BulkResult, Conflict, ConflictDetail, ConflictQuery, Decision
from hawser.shore.shore_evidence import ShoreRowReader, catch_up_shore
from hawser.store.conflicts import arbitration, conflicts
from hawser.store.db.database import Session

router = new_router()
Verb = Literal["resolve", "cancel"]
_ACTS = {"resolve": arbitration.resolve, "cancel": arbitration.cancel}


@router.get("/conflicts")
async def list_conflicts(store: Store, query: Annotated[ConflictQuery, Query()]) -> list[Conflict]:
    """Open and closed."""
    await require_names(store, query.node, query.rule)
    return await arbitration.find(store, query)


async def _refresh(request: Request, store: Session, conflict: int) -> bool:
    """Gives whether the shore's row has changed. If it cannot be read now, the verdict's own check remains."""
    state, own = request.app.state, lambda: nullcontext(store)
    case = await conflicts.read(store, state.plans, conflict)
    with suppress(HawserError):
        reader = ShoreRowReader(own, own, state.mysql, state.plans, state.shapes)
        return case.undecided and bool(await reader.refresh([case]))
    return False


@router.get("/conflicts/{conflict}")
async def show_conflict(request: Request, store: Store, person: Arbiter, conflict: Identifier) -> ConflictDetail:
    """With both rows and their ancestor, so it is audited."""
    await _refresh(request, store, conflict)
    return await arbitration.show(store, request.app.state.plans, conflict, person)


@router.post("/conflicts/{conflict}/{verb}")
async def decide_conflict(
    request: Request, store: Store, person: Arbiter, conflict: Identifier, verb: Verb, decision: Decision
) -> ConflictDetail:
    """409 if it has been decided meanwhile, its evidence has passed `revision`, or the shore's row has just changed."""
    if await _refresh(request, store, conflict):
        raise arbitration.outdated(conflict)
    await arbitration.decide(store, request.app.state.plans, conflict, _ACTS[verb], decision, person)
    return await arbitration.show(store, request.app.state.plans, conflict, person if decision.dry_run else None)


@router.post("/conflicts/{verb}")
async def decide_conflicts(
    request: Request, store: Store, person: Arbiter, verb: Verb, decision: BulkDecision
) -> BulkResult:
    """Those that it names, or all the undecided ones of a rule, a node, or both."""
    await require_names(store, decision.node, decision.rule)
    with suppress(HawserError):
        await catch_up_shore(lambda: nullcontext(store), request.app.state.mysql)
    return await arbitration.decide_all(store, request.app.state.plans, _ACTS[verb], decision, person)
