"""People, their roles, and what they sign in with: tokens, sign-in links and the console's sessions."""

import secrets
from collections.abc import Sequence
from datetime import timedelta

from hawser.core.base.errors import InvalidInputError, NotFoundError
from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.operator.operating import Paging
from hawser.core.operator.people import Caller, IssuedToken, NewUser, Role, SignInLink, User
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.nodes.identity import NotAuthorisedError, hash_secret
from hawser.store.operator import people_queries
from hawser.store.operator.people_queries import CredentialKind

SESSION_LIFETIME = timedelta(hours=12)
_LINK_LIFETIME = timedelta(hours=1)
_FIRST_TOKEN_LIFETIME = timedelta(days=365)
_MAX_TOKENS = 100


async def _audit(session: Session, actor: str, verb: str, name: str, detail: str = "") -> None:
    await db_queries.audit(session, actor, f"user.{verb}", None, None, f"user {name}", detail)


def _new_secret() -> str:
    return f"hawser_{secrets.token_urlsafe(32)}"


async def authenticate(session: Session, secret: str, kind: CredentialKind) -> Caller:
    """Returns the user that a secret of this kind belongs to. Raises NotAuthorisedError unless the secret is valid."""
    credential = await people_queries.find_credential(session, hash_secret(secret), [kind])
    if credential is None:
        raise NotAuthorisedError("This needs a person's token. Set HAWSER_TOKEN to one from `hawser users`.")
    if credential.ended:
        raise NotAuthorisedError(f"This {kind} has {credential.ended}. An administrator can run `hawser users token`.")
    return Caller.model_validate(credential, from_attributes=True)


async def add_administrator(session: Session, replace: bool) -> str | None:
    """Makes the user "admin" an administrator, revokes its tokens, and returns the secret of a new one.

    Does nothing and returns None if some administrator has a valid token and `replace` is false.
    """
    await people_queries.lock_people(session)
    if not replace and await people_queries.has_administrator(session):
        return None
    await people_queries.make_administrator(session, "admin")
    await people_queries.revoke_tokens(session, "admin", None)
    return (await issue_token(session, "admin", _FIRST_TOKEN_LIFETIME, AUTOMATIC)).token


async def find(session: Session, paging: Paging) -> list[User]:
    return await people_queries.find_people(session, None, paging.after, paging.limit)


async def _lock_and_read(session: Session, name: str) -> User:
    """Takes the lock that guards all users, and returns this one. Raises NotFoundError if there is no such user."""
    await people_queries.lock_people(session)
    users = await people_queries.find_people(session, name, after=None, limit=1)
    if not users:
        raise NotFoundError(f'There is no user "{name}". See `hawser users list`.')
    return users[0]


async def add(session: Session, user: NewUser, actor: str) -> IssuedToken:
    """Adds a user, and returns the user's first token."""
    roles = sorted(set(user.roles))
    if user.name.lower() == AUTOMATIC or not await people_queries.add_person(session, user.name, roles):
        raise InvalidInputError(f'The name "{user.name}" is taken. For another token, run `hawser users token`.')
    await _audit(session, actor, "add", user.name, ", ".join(user.roles))
    return await issue_token(session, user.name, user.lifetime, actor)


async def issue_token(session: Session, name: str, lifetime: timedelta, actor: str) -> IssuedToken:
    """Returns a new token for a user. Only the hash of its secret is stored."""
    user = await _lock_and_read(session, name)
    if len(user.tokens) >= _MAX_TOKENS:
        raise InvalidInputError(f"{name} has {_MAX_TOKENS} tokens. Revoke some first.")
    secret = _new_secret()
    token = await people_queries.add_token(session, name, hash_secret(secret), lifetime)
    await _audit(session, actor, "token", name, f"token {token.id}, until {token.expires_at:%Y-%m-%d %H:%M} UTC")
    return IssuedToken(id=token.id, expires_at=token.expires_at, name=name, token=secret)


async def set_roles(session: Session, name: str, roles: Sequence[Role], actor: str) -> User:
    await _lock_and_read(session, name)
    await people_queries.set_roles(session, name, sorted(set(roles)))
    await _audit(session, actor, "set", name, ", ".join(roles))
    await _require_an_administrator(session)
    return await _lock_and_read(session, name)


async def revoke(session: Session, name: str, token: int | None, actor: str) -> User:
    """Revokes one of a user's tokens, or all of them if `token` is None. The sessions opened with them end too."""
    user = await _lock_and_read(session, name)
    if token is not None and token not in {valid.id for valid in user.tokens}:
        raise NotFoundError(f"{name} has no token {token} that works. See `hawser users list`.")
    await people_queries.revoke_tokens(session, name, token)
    await _audit(session, actor, "revoke", name, f"token {token}" if token else "every token")
    return await _lock_and_read(session, name)


async def remove(session: Session, name: str, actor: str) -> User:
    user = await _lock_and_read(session, name)
    await people_queries.remove_person(session, name)
    await _audit(session, actor, "remove", name)
    await _require_an_administrator(session)
    return user


async def _require_an_administrator(session: Session) -> None:
    if not await people_queries.has_administrator(session):
        raise InvalidInputError("That would leave no administrator with a token that works. Add another first.")


async def add_link(session: Session, by: Caller) -> SignInLink:
    """Returns a one-time code that signs the caller in to the console."""
    code = _new_secret()
    expires_at = await people_queries.derive_token(session, by.token, "link", hash_secret(code), _LINK_LIFETIME)
    if expires_at is None:
        raise InvalidInputError("Only a token can make a sign-in link. Run `hawser console`.")
    return SignInLink(code=code, expires_at=expires_at)


async def sign_in(session: Session, secret: str) -> str:
    """Opens a console session with a token or a sign-in link, and returns the session's secret.

    A link works only once. The session ends no later than the token behind it.
    """
    await people_queries.lock_people(session)
    credential = await people_queries.find_credential(session, hash_secret(secret.strip()), ["token", "link"])
    if credential is None or credential.ended:
        raise NotAuthorisedError("That token or link is wrong, used, expired or revoked.")
    await people_queries.delete_derived_token(session, credential.token)
    session_secret = _new_secret()
    await people_queries.derive_token(
        session, credential.root, "session", hash_secret(session_secret), SESSION_LIFETIME
    )
    await _audit(session, credential.name, "sign_in", credential.name, f"with token {credential.root}")
    return session_secret


async def sign_out(session: Session, by: Caller) -> None:
    await people_queries.delete_derived_token(session, by.token)
