"""The operator API's calls for after a disaster, and for a ship that leaves the fleet."""

import time

from fastapi import Request

from api.calls import Administrator, Store, new_router
from hawser.core.fields import Name
from hawser.core.operating import Justification, Recovery, Retirement, RetirementWish
from hawser.core.streams import Outcome
from hawser.site.ledger import commit_ledger, lock_ledger
from hawser.store import recovery, retiring

router = new_router()


@router.post("/nodes/{node}/recover")
async def recover_node(store: Store, person: Administrator, node: Name) -> Recovery:
    """Has the ship start a new epoch, after which its rules are compared."""
    return await recovery.recover_node(store, node, person)


@router.post("/nodes/{node}/retire")
async def retire_node(store: Store, person: Administrator, node: Name, wish: RetirementWish) -> Retirement:
    return await retiring.retire(store, node, wish, person)


@router.post("/shore/recover")
async def recover_shore(request: Request, store: Store, person: Administrator, why: Justification) -> Justification:
    """Starts the shore's capture afresh, brings its MySQL and its PostgreSQL into line, and verifies every rule."""
    await recovery.lock_shore(store)
    await request.app.state.capture.start_afresh()
    applied_already = []
    async with request.app.state.mysql.connection() as mysql:
        for stream, (received, settled) in (await recovery.streams_to_align(store)).items():
            turn = (await lock_ledger(mysql, stream)).turn
            if turn < settled:
                await commit_ledger(mysql, stream, Outcome(settled, int(time.time() * 1000), {}, {}), ())
            await mysql.rows("ROLLBACK")
            applied_already += [stream] if turn > received else []
    await recovery.recover_shore(store, applied_already, why.reason, person)
    return why
