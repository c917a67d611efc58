"""The operator API's routes for recovering from a disaster, and for retiring a ship."""

from fastapi import Request

from api.operator.calls import Administrator, Store, new_router
from hawser.core.base.fields import Name
from hawser.core.operator.operating import Justification, Recovery, Retirement, RetirementWish
from hawser.shore import restore_recovery
from hawser.store.operator import recovery, retiring

router = new_router()


@router.post("/nodes/{node}/recover")
async def recover_node(store: Store, person: Administrator, node: Name) -> Recovery:
    """Orders a ship to start a new epoch, after which its rules heal."""
    return await recovery.recover_node(store, node, person)


@router.post("/nodes/{node}/retire")
async def retire_node(store: Store, person: Administrator, node: Name, body: RetirementWish) -> Retirement:
    """Retires a ship for good, and returns what it leaves unfinished."""
    return await retiring.retire(store, node, body, person)


@router.post("/shore/recover")
async def recover_shore(request: Request, store: Store, person: Administrator, why: Justification) -> Justification:
    """Starts the shore's capture afresh, makes its MySQL and its PostgreSQL agree again, and heals every rule."""
    async with request.app.state.mysql.connection() as mysql:
        await restore_recovery.recover_shore(store, mysql, request.app.state.capture, why.reason, person)
    return why
