"""The operator API's calls about people, and the console's sign-in."""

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
door = APIRouter(responses=FAILURES)


@door.post("/sign-in", status_code=204)
async def sign_in(request: Request, response: Response, store: Store, wish: SignIn) -> None:
    """For the console. Sets a cookie, which counts only beside the header X-Hawser-Console."""
    if CONSOLE_HEADER not in request.headers:
        raise ForbiddenError("Only the console signs in. A program sends its token with each call.")
    lifetime = int(people.SESSION_LIFETIME.total_seconds())
    secret = await people.sign_in(store, wish.secret)
    response.set_cookie(COOKIE, secret, lifetime, secure=True, httponly=True, samesite="strict")


@router.post("/sign-out", status_code=204)
async def sign_out(response: Response, store: Store, caller: Anyone) -> None:
    """Ends the console's session. A token stays as it is."""
    await people.sign_out(store, caller)
    response.delete_cookie(COOKIE, secure=True, httponly=True, samesite="strict")


@router.post("/sign-in-links")
async def add_sign_in_link(store: Store, caller: Anyone) -> SignInLink:
    return await people.add_link(store, caller)


@router.get("/me")
async def show_caller(request: Request, caller: Anyone) -> Me:
    settings = request.app.state.settings
    ui, namespace = settings.temporal_ui_url, quote(settings.temporal_namespace, safe="")
    return Me(**dict(caller), workflows_url=ui and f"{ui.rstrip('/')}/namespaces/{namespace}/workflows/")


@router.get("/users")
async def list_users(store: Store, _: Administrator, paging: Annotated[Paging, Query()]) -> list[User]:
    return await people.find(store, paging)


@router.post("/users")
async def add_user(store: Store, person: Administrator, user: NewUser) -> IssuedToken:
    return await people.add(store, user, person)


@router.patch("/users/{name}")
async def set_roles(store: Store, person: Administrator, name: Name, wish: Roles) -> User:
    return await people.set_roles(store, name, wish.roles, person)


@router.delete("/users/{name}")
async def remove_user(store: Store, person: Administrator, name: Name) -> User:
    return await people.remove(store, name, person)


@router.post("/users/{name}/tokens")
async def add_token(store: Store, person: Administrator, name: Name, wish: NewToken) -> IssuedToken:
    return await people.issue(store, name, wish.lifetime, person)


@router.post("/users/{name}/revoke")
async def revoke_tokens(store: Store, person: Administrator, name: Name, wish: Revocation) -> User:
    return await people.revoke(store, name, wish.token, person)
