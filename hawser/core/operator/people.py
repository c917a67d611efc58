"""What the operator API takes and gives about people, and what each role may do."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from hawser.core.base.errors import ForbiddenError
from hawser.core.base.fields import AnyCase, Count, Name
from hawser.core.base.units import parse_seconds

_MAX_LIFETIME_DAYS = 730


class Role(StrEnum):
    """Each includes the viewer's rights, and the administrator has all."""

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
    expires_in: Annotated[str, AfterValidator(_lifetime)] = "90d"

    @property
    def lifetime(self) -> timedelta:
        return timedelta(seconds=parse_seconds(self.expires_in))


class Roles(BaseModel):
    roles: list[AnyCase[Role]] = Field(min_length=1, max_length=len(Role))


class NewUser(Roles, NewToken):
    name: Name


class Token(BaseModel):
    id: int
    expires_at: datetime


class IssuedToken(Token):
    name: str
    token: str = Field(description="Shown only now.")


class User(BaseModel):
    name: str
    roles: list[Role]
    tokens: list[Token] = Field(description="Those that work.")


class Revocation(BaseModel):
    token: Count | None = Field(None, description="Its id. Default: all of them.")


class Caller(BaseModel):
    name: str
    roles: list[Role]
    token: int = Field(description="The id of the token, or of the console's session.")
    expires_at: datetime

    def has(self, *roles: Role) -> bool:
        return Role.VIEWER in roles or not {Role.ADMINISTRATOR, *roles}.isdisjoint(self.roles)

    def require(self, *roles: Role) -> None:
        if not self.has(*roles):
            raise ForbiddenError(
                f"This needs the role {' or '.join(roles)}, and {self.name} has {', '.join(self.roles)}. "
                "An administrator can give it with `hawser users set`."
            )


class Me(Caller):
    workflows_url: str | None = Field(description="In Temporal's UI. A workflow's id, percent-encoded, follows it.")


class SignIn(BaseModel):
    secret: str = Field(max_length=200, description="A person's token, or the code of a sign-in link.")


class SignInLink(BaseModel):
    code: str = Field(description="It works once, as /console/#/sign-in?code=CODE.")
    expires_at: datetime
