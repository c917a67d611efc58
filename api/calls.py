"""What every call of the operator API has: a transaction, a person, and names that must exist."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from hawser.core.operating import Failure
from hawser.core.rules import Name
from hawser.store import identity, rules
from hawser.store.database import Session


async def _transaction(request: Request) -> AsyncIterator[Session]:
    async with request.app.state.database.transaction() as session:
        yield session


# It commits before the answer is sent.
Store = Annotated[Session, Depends(_transaction, scope="function")]


async def _person(
    store: Store, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
) -> str:
    return await identity.person(store, bearer.credentials if bearer else "")


async def _node_filter(store: Store, node: Name | None = None) -> str | None:
    if node:
        await identity.require_node(store, node)
    return node


Person = Annotated[str, Depends(_person)]
OnlyNode = Annotated[str | None, Depends(_node_filter)]


def new_router() -> APIRouter:
    return APIRouter(prefix="/v1", dependencies=[Depends(_person)], responses={"4XX": {"model": Failure}})


async def require_names(store: Session, node: str | None, rule: str | None) -> None:
    await _node_filter(store, node)
    if rule:
        await rules.versions(store, rule)
