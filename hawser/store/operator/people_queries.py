"""One typed function for each query in people_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from hawser.core.operator.people import Role, Token, User
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query

CredentialKind = Literal["token", "link", "session"]


class Credential(NamedTuple):
    """A token, a sign-in link or a session, with the name and the roles of its user."""

    name: str
    roles: list[str]
    token: int
    expires_at: datetime
    root: int
    """The id of the token that the link or the session was made with. A token is its own root."""
    ended: Literal["been revoked", "expired"] | None


@query
async def lock_people(session: Session) -> None: ...
@query
async def find_credential(
    session: Session, secret_hash: bytes, kinds: Sequence[CredentialKind]
) -> Credential | None: ...
@query
async def has_administrator(session: Session) -> bool: ...
@query
async def make_administrator(session: Session, name: str) -> None: ...
@query
async def find_people(session: Session, name: str | None, after: str | None, limit: int) -> list[User]: ...
@query
async def add_person(session: Session, name: str, roles: Sequence[Role]) -> str | None: ...
@query
async def set_roles(session: Session, name: str, roles: Sequence[Role]) -> None: ...
@query
async def remove_person(session: Session, name: str) -> None: ...
@query
async def add_token(session: Session, name: str, secret_hash: bytes, lifetime: timedelta) -> Token: ...
@query
async def derive_token(
    session: Session, root: int, kind: CredentialKind, secret_hash: bytes, lifetime: timedelta
) -> datetime | None: ...
@query
async def delete_derived_token(session: Session, token: int) -> None: ...
@query
async def revoke_tokens(session: Session, name: str, token: int | None) -> None: ...
