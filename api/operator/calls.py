"""What every call of the operator API has: a transaction, a person with roles, and names that must exist."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from api.http import admission
from hawser.core.base.fields import Name
from hawser.core.operator.operating import Failure
from hawser.core.operator.people import Caller, Role
from hawser.store.db.database import Session
from hawser.store.nodes import identity
from hawser.store.operator import people
from hawser.store.rules import rules

COOKIE = "__Host-hawser"
CONSOLE_HEADER = "x-hawser-console"
"""No other site can make a browser send it, so the cookie counts only beside it."""
FAILURES: dict[int | str, dict[str, Any]] = {"4XX": {"model": Failure}, 503: {"model": Failure}}


async def _transaction(request: Request) -> AsyncIterator[Session]:
    async with request.app.state.database.transaction() as session:
        yield session
    if request.method != "GET":
        request.app.state.written.set()


# It commits before the answer is sent.
Store = Annotated[Session, Depends(_transaction, scope="function")]


async def _caller(
    request: Request,
    store: Store,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> Caller:
    if bearer is None and CONSOLE_HEADER in request.headers:
        caller = await people.caller(store, request.cookies.get(COOKIE, ""), "session")
    else:
        caller = await people.caller(store, bearer.credentials if bearer else "", "token")
    admission.vouch(request)
    return caller


Anyone = Annotated[Caller, Depends(_caller)]


def needs(*roles: Role) -> Any:
    """Gives the name of a caller who has one of them."""

    async def check(caller: Anyone) -> str:
        caller.require(*roles)
        return caller.name

    return Depends(check)


async def _node_filter(store: Store, node: Name | None = None) -> str | None:
    if node:
        await identity.require_node(store, node)
    return node


Arbiter = Annotated[str, needs(Role.ARBITER)]
Author = Annotated[str, needs(Role.AUTHOR)]
Approver = Annotated[str, needs(Role.APPROVER)]
Administrator = Annotated[str, needs(Role.ADMINISTRATOR)]
OnlyNode = Annotated[str | None, Depends(_node_filter)]
Identifier = Annotated[int, Path(ge=0, lt=2**62)]


def new_router(prefix: str = "/v1") -> APIRouter:
    return APIRouter(prefix=prefix, dependencies=[Depends(_caller)], responses=FAILURES)


async def require_names(store: Session, node: str | None, rule: str | None) -> None:
    await _node_filter(store, node)
    if rule:
        await rules.require(store, rule)
