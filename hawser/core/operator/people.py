"""The operator API's models for users, their roles and their tokens."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from hawser.core.base.errors import ForbiddenError
from hawser.core.base.fields import AnyCase, Count, Name
from hawser.core.base.units import parse_seconds

_MAX_LIFETIME_DAYS = 730


class Role(StrEnum):
    """What a user may do. Each role includes the viewer's rights, and the administrator has all rights."""

    VIEWER = "viewer"
    ARBITER = "arbiter"
    AUTHOR = "author"
    APPROVER = "approver"
    ADMINISTRATOR = "administrator"


def _lifetime(text: str) -> str:
    if not 1 <= parse_seconds(text) <= _MAX_LIFETIME_DAYS * 86400:
        raise ValueError(f"must be between 1s and {_MAX_LIFETIME_DAYS}d")
    return text


class NewToken(BaseModel):
    """A request for a user's token, with how long it stays valid."""

    expires_in: Annotated[str, AfterValidator(_lifetime)] = "90d"

    @property
    def lifetime(self) -> timedelta:
        return timedelta(seconds=parse_seconds(self.expires_in))


class Roles(BaseModel):
    """The roles to give a user, in place of the current ones."""

    roles: list[AnyCase[Role]] = Field(min_length=1, max_length=len(Role))


class NewUser(Roles, NewToken):
    """A request to add a user, who gets a first token."""

    name: Name


class Token(BaseModel):
    """One of a user's tokens, without its secret."""

    id: int
    expires_at: datetime


class IssuedToken(Token):
    """A new token, with its secret and the name of its user."""

    name: str
    token: str = Field(description="The secret. It is shown only this once.")


class User(BaseModel):
    """A person or a program that may call the operator API."""

    name: str
    roles: list[Role]
    tokens: list[Token] = Field(description="The tokens that are still valid.")


class Revocation(BaseModel):
    """A request to revoke one of a user's tokens, or all of them."""

    token: Count | None = Field(None, description="The token's id. Default: all of the user's tokens.")


class Caller(BaseModel):
    """The authenticated user who makes a call."""

    name: str
    roles: list[Role]
    token: int = Field(description="The id of the token, or of the console's session.")
    expires_at: datetime

    def has(self, *roles: Role) -> bool:
        """Returns whether the caller has the rights of at least one of these roles."""
        return Role.VIEWER in roles or not {Role.ADMINISTRATOR, *roles}.isdisjoint(self.roles)

    def require(self, *roles: Role) -> None:
        """Raises ForbiddenError unless the caller has the rights of at least one of these roles."""
        if not self.has(*roles):
            raise ForbiddenError(
                f"This needs the role {' or '.join(roles)}, and {self.name} has {', '.join(self.roles)}. "
                "An administrator can give it with `hawser users set`."
            )


class Me(Caller):
    """The user who makes the call."""

    workflows_url: str | None = Field(
        description="The workflows' address in Temporal's UI. Append a percent-encoded workflow id."
    )


class SignIn(BaseModel):
    """A request to sign in to the console."""

    secret: str = Field(max_length=200, description="A person's token, or the code of a sign-in link.")


class SignInLink(BaseModel):
    """A one-time code that signs its user in to the console."""

    code: str = Field(description="The code works once, as /console/#/sign-in?code=CODE.")
    expires_at: datetime
