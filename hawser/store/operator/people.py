"""People, their roles, and what they sign in with: tokens, sign-in links and the console's sessions."""

import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import Literal

from hawser.core.base.errors import InvalidInputError, NotFoundError
from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.operator.operating import Paging
from hawser.core.operator.people import Caller, IssuedToken, NewUser, Role, SignInLink, User
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.nodes.identity import NotAuthorisedError, hashed
from hawser.store.operator import operator_queries

SESSION_LIFETIME = timedelta(hours=12)
_LINK_LIFETIME = timedelta(hours=1)
_FIRST_TOKEN_LIFETIME = timedelta(days=365)
_MAX_TOKENS = 100
Kind = Literal["token", "link", "session"]


async def _audit(session: Session, actor: str, verb: str, name: str, detail: str = "") -> None:
    await db_queries.audit(session, actor, f"user.{verb}", None, None, f"user {name}", detail)


def _new_secret() -> str:
    return f"hawser_{secrets.token_urlsafe(32)}"


async def caller(session: Session, secret: str, kind: Kind) -> Caller:
    row = await operator_queries.caller(session, hashed(secret), [kind])
    if row is None:
        raise NotAuthorisedError("This needs a person's token. Set HAWSER_TOKEN to one from `hawser users`.")
    if row.ended:
        raise NotAuthorisedError(f"This {kind} has {row.ended}. An administrator can run `hawser users token`.")
    return Caller.model_validate(dict(row))


async def add_administrator(session: Session, replace: bool) -> str | None:
    """A new token, unless an administrator has one that works and `replace` is false."""
    await operator_queries.lock_people(session)
    if not replace and await operator_queries.has_administrator(session):
        return None
    await operator_queries.make_administrator(session, "admin")
    await operator_queries.revoke_tokens(session, "admin", None)
    return (await issue(session, "admin", _FIRST_TOKEN_LIFETIME, AUTOMATIC)).token


async def find(session: Session, paging: Paging, name: str | None = None) -> list[User]:
    return [
        User.model_validate(dict(row))
        for row in await operator_queries.people(session, name, paging.after, paging.limit)
    ]


async def _require(session: Session, name: str) -> User:
    await operator_queries.lock_people(session)
    if not (found := await find(session, Paging(), name)):
        raise NotFoundError(f'There is no user "{name}". See `hawser users list`.')
    return found[0]


async def add(session: Session, user: NewUser, actor: str) -> IssuedToken:
    if user.name.lower() == AUTOMATIC or not await operator_queries.add_person(
        session, user.name, sorted(set(user.roles))
    ):
        raise InvalidInputError(f'The name "{user.name}" is taken. For another token, run `hawser users token`.')
    await _audit(session, actor, "add", user.name, ", ".join(user.roles))
    return await issue(session, user.name, user.lifetime, actor)


async def issue(session: Session, name: str, lifetime: timedelta, actor: str) -> IssuedToken:
    if len((await _require(session, name)).tokens) >= _MAX_TOKENS:
        raise InvalidInputError(f"{name} has {_MAX_TOKENS} tokens. Revoke some first.")
    ((identifier, expires_at),) = await operator_queries.add_token(
        session, name, hashed(secret := _new_secret()), lifetime
    )
    await _audit(session, actor, "token", name, f"token {identifier}, until {expires_at:%Y-%m-%d %H:%M} UTC")
    return IssuedToken(id=identifier, expires_at=expires_at, name=name, token=secret)


async def set_roles(session: Session, name: str, roles: Sequence[Role], actor: str) -> User:
    await _require(session, name)
    await operator_queries.set_roles(session, name, sorted(set(roles)))
    await _audit(session, actor, "set", name, ", ".join(roles))
    await _keep_an_administrator(session)
    return await _require(session, name)


async def revoke(session: Session, name: str, token: int | None, actor: str) -> User:
    """The sessions that were opened with it end too."""
    if token not in (None, *(each.id for each in (await _require(session, name)).tokens)):
        raise NotFoundError(f"{name} has no token {token} that works. See `hawser users list`.")
    await operator_queries.revoke_tokens(session, name, token)
    await _audit(session, actor, "revoke", name, f"token {token}" if token else "every token")
    return await _require(session, name)


async def remove(session: Session, name: str, actor: str) -> User:
    user = await _require(session, name)
    await operator_queries.remove_person(session, name)
    await _audit(session, actor, "remove", name)
    await _keep_an_administrator(session)
    return user


async def _keep_an_administrator(session: Session) -> None:
    if not await operator_queries.has_administrator(session):
        raise InvalidInputError("That would leave no administrator with a token that works. Add another first.")


async def add_link(session: Session, by: Caller) -> SignInLink:
    code = _new_secret()
    if (
        expires_at := await operator_queries.derive_token(session, by.token, "link", hashed(code), _LINK_LIFETIME)
    ) is None:
        raise InvalidInputError("Only a token can make a sign-in link. Run `hawser console`.")
    return SignInLink(code=code, expires_at=expires_at)


async def sign_in(session: Session, secret: str) -> str:
    """Gives the secret of a new session, which ends no later than the token behind it."""
    await operator_queries.lock_people(session)
    row = await operator_queries.caller(session, hashed(secret.strip()), ["token", "link"])
    if row is None or row.ended:
        raise NotAuthorisedError("That token or link is wrong, used, expired or revoked.")
    await operator_queries.drop_derived(session, row.token)
    await operator_queries.derive_token(session, row.root, "session", hashed(opened := _new_secret()), SESSION_LIFETIME)
    await _audit(session, row.name, "sign_in", row["name"], f"with token {row['root']}")
    return opened


async def sign_out(session: Session, by: Caller) -> None:
    await operator_queries.drop_derived(session, by.token)
