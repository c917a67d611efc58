"""The operator API's routes for users, their tokens, and signing in to the console."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response

from api.operator.calls import CONSOLE_HEADER, COOKIE, FAILURES, Administrator, Anyone, Store, new_router
from hawser.core.base.errors import ForbiddenError
from hawser.core.base.fields import Name
from hawser.core.operator.operating import Paging
from hawser.core.operator.people import IssuedToken, Me, NewToken, NewUser, Revocation, Roles, SignIn, SignInLink, User
from hawser.store.operator import people

router = new_router()
public_router = APIRouter(responses=FAILURES)
"""The routes that need no authenticated caller."""


@public_router.post("/sign-in", status_code=204)
async def sign_in(request: Request, response: Response, store: Store, body: SignIn) -> None:
    """Signs in to the console. It sets a session cookie, which is accepted only with the header X-Hawser-Console."""
    if CONSOLE_HEADER not in request.headers:
        raise ForbiddenError("Only the console signs in. A program sends its token with each call.")
    lifetime = int(people.SESSION_LIFETIME.total_seconds())
    secret = await people.sign_in(store, body.secret)
    response.set_cookie(COOKIE, secret, lifetime, secure=True, httponly=True, samesite="strict")


@router.post("/sign-out", status_code=204)
async def sign_out(response: Response, store: Store, caller: Anyone) -> None:
    """Ends the console's session. A bearer token stays valid."""
    await people.sign_out(store, caller)
    response.delete_cookie(COOKIE, secure=True, httponly=True, samesite="strict")


@router.post("/sign-in-links")
async def add_sign_in_link(store: Store, caller: Anyone) -> SignInLink:
    """Returns a one-time code that signs the caller in to the console."""
    return await people.add_link(store, caller)


@router.get("/me")
async def show_caller(request: Request, caller: Anyone) -> Me:
    """Returns the user who makes the call."""
    settings = request.app.state.settings
    ui = settings.temporal_ui_url
    namespace = quote(settings.temporal_namespace, safe="")
    return Me(**dict(caller), workflows_url=ui and f"{ui.rstrip('/')}/namespaces/{namespace}/workflows/")


@router.get("/users")
async def list_users(store: Store, _: Administrator, paging: Annotated[Paging, Query()]) -> list[User]:
    """Lists users with their roles and tokens."""
    return await people.find(store, paging)


@router.post("/users")
async def add_user(store: Store, person: Administrator, user: NewUser) -> IssuedToken:
    """Adds a user, and returns the user's first token."""
    return await people.add(store, user, person)


@router.patch("/users/{name}")
async def set_roles(store: Store, person: Administrator, name: Name, body: Roles) -> User:
    """Replaces a user's roles."""
    return await people.set_roles(store, name, body.roles, person)


@router.delete("/users/{name}")
async def remove_user(store: Store, person: Administrator, name: Name) -> User:
    """Removes a user."""
    return await people.remove(store, name, person)


@router.post("/users/{name}/tokens")
async def add_token(store: Store, person: Administrator, name: Name, body: NewToken) -> IssuedToken:
    """Issues another token to a user."""
    return await people.issue_token(store, name, body.lifetime, person)


@router.post("/users/{name}/revoke")
async def revoke_tokens(store: Store, person: Administrator, name: Name, body: Revocation) -> User:
    """Revokes one or all of a user's tokens, and ends the console sessions that were opened with them."""
    return await people.revoke(store, name, body.token, person)
