"""The operator API's routes for conflicts. They are the only way for a person to decide one."""

from contextlib import nullcontext, suppress
from typing import Annotated, Literal

from fastapi import Query, Request

from api.operator.calls import Arbiter, Identifier, Store, new_router, require_names
from hawser.core.base.errors import HawserError
from hawser.core.operator.arbitration import BulkDecision, BulkResult, Conflict, ConflictDetail, ConflictQuery, Decision
from hawser.shore.new_keys import KeepBoth
from hawser.shore.shore_evidence import ShoreRowReader, wait_for_shore_intake
from hawser.store.conflicts import arbitration, conflicts
from hawser.store.db.database import Session

router = new_router()
Verb = Literal["resolve", "cancel"]


def _action(request: Request, store: Session, verb: Verb, decision: Decision) -> arbitration.OperatorAction:
    if verb == "cancel":
        return arbitration.cancel
    state = request.app.state
    return KeepBoth(store, state.mysql, state.shapes) if decision.keep_both else arbitration.resolve


@router.get("/conflicts")
async def list_conflicts(store: Store, query: Annotated[ConflictQuery, Query()]) -> list[Conflict]:
    """Lists conflicts, both open and closed."""
    await require_names(store, query.node, query.rule)
    return await arbitration.find(store, query)


async def _refresh_shore_row(request: Request, store: Session, conflict: int) -> bool:
    """Reads the shore's row into an undecided conflict's evidence again, and returns whether it has changed.

    A failure to read is ignored, because the row is also checked when the verdict is applied.
    """
    state = request.app.state
    record = await conflicts.read(store, state.plans, conflict)
    with suppress(HawserError):
        reader = ShoreRowReader(
            lambda: nullcontext(store), lambda: nullcontext(store), state.mysql, state.plans, state.shapes
        )
        return record.undecided and bool(await reader.refresh([record]))
    return False


@router.get("/conflicts/{conflict}")
async def show_conflict(request: Request, store: Store, person: Arbiter, conflict: Identifier) -> ConflictDetail:
    """Returns a conflict with both ends' rows and their ancestor. The call is audited, since it shows row values."""
    await _refresh_shore_row(request, store, conflict)
    return await arbitration.show(store, request.app.state.plans, conflict, person)


@router.post("/conflicts/{conflict}/{verb}")
async def decide_conflict(
    request: Request, store: Store, person: Arbiter, conflict: Identifier, verb: Verb, decision: Decision
) -> ConflictDetail:
    """Resolves or cancels one conflict.

    Fails with 409 if the conflict has been decided meanwhile, its evidence is newer than `revision`, or the shore's row
    has just changed.
    """
    if await _refresh_shore_row(request, store, conflict):
        raise arbitration.outdated(conflict)
    action = _action(request, store, verb, decision)
    await arbitration.decide(store, request.app.state.plans, conflict, action, decision, person)
    return await arbitration.show(store, request.app.state.plans, conflict, person if decision.dry_run else None)


@router.post("/conflicts/{verb}")
async def decide_conflicts(
    request: Request, store: Store, person: Arbiter, verb: Verb, decision: BulkDecision
) -> BulkResult:
    """Resolves or cancels the conflicts that the request names, or all undecided ones of a rule, a node, or both."""
    await require_names(store, decision.node, decision.rule)
    with suppress(HawserError):
        await wait_for_shore_intake(lambda: nullcontext(store), request.app.state.mysql)
    return await arbitration.decide_all(
        store, request.app.state.plans, _action(request, store, verb, decision), decision, person
    )
