"""The FastAPI dependencies that the operator API's routes share: a transaction, the caller, and checks of names."""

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
"""The session cookie is accepted only with this header, which no other site can make a browser send."""
FAILURES: dict[int | str, dict[str, Any]] = {"4XX": {"model": Failure}, 503: {"model": Failure}}


async def _transaction(request: Request) -> AsyncIterator[Session]:
    async with request.app.state.database.transaction() as session:
        yield session
    if request.method != "GET":
        request.app.state.written.set()


Store = Annotated[Session, Depends(_transaction, scope="function")]
"""The call's PostgreSQL transaction. It commits before the response is sent."""


async def _authenticate(
    request: Request,
    store: Store,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> Caller:
    """Returns the user who has the bearer token or, for the console, the session cookie."""
    if bearer is None and CONSOLE_HEADER in request.headers:
        caller = await people.authenticate(store, request.cookies.get(COOKIE, ""), "session")
    else:
        caller = await people.authenticate(store, bearer.credentials if bearer else "", "token")
    admission.mark_authenticated(request)
    return caller


Anyone = Annotated[Caller, Depends(_authenticate)]
"""An authenticated caller with any role."""


def needs(*roles: Role) -> Any:
    """Returns a dependency that requires one of the roles, and provides the caller's name."""

    async def check(caller: Anyone) -> str:
        caller.require(*roles)
        return caller.name

    return Depends(check)


async def _node_filter(store: Store, node: Name | None = None) -> str | None:
    if node:
        await identity.require_node(store, node)
    return node


# Each of these four is the name of a caller who has that role.
Arbiter = Annotated[str, needs(Role.ARBITER)]
Author = Annotated[str, needs(Role.AUTHOR)]
Approver = Annotated[str, needs(Role.APPROVER)]
Administrator = Annotated[str, needs(Role.ADMINISTRATOR)]

NodeFilter = Annotated[str | None, Depends(_node_filter)]
"""The optional query parameter `node`, which must name an existing node."""
Identifier = Annotated[int, Path(ge=0, lt=2**62)]


def new_router(prefix: str = "/v1") -> APIRouter:
    """Returns a router whose routes all require an authenticated caller."""
    return APIRouter(prefix=prefix, dependencies=[Depends(_authenticate)], responses=FAILURES)


async def require_names(store: Session, node: str | None, rule: str | None) -> None:
    """Raises if a node or a rule is named and does not exist."""
    await _node_filter(store, node)
    if rule:
        await rules.require(store, rule)
