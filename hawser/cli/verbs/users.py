"""`hawser users`, which manages people with their roles and tokens, and `hawser console`, which signs one in."""

from urllib.parse import quote

import click

from hawser.cli.client import Api
from hawser.cli.output import print_result, print_table
from hawser.core.operator.people import IssuedToken, NewToken, NewUser, Revocation, Role, Roles, SignInLink, User
from hawser.terminal import json_option, print_json

role_option = click.option(
    "--role",
    "roles",
    multiple=True,
    required=True,
    type=click.Choice([role.value for role in Role], case_sensitive=False),
    help="Repeat it for several.",
)
expiry_option = click.option("--expires-in", default="90d", show_default=True, metavar="DURATION")


def _path(name: str) -> str:
    return f"/users/{quote(name, safe='')}"


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def users(context: click.Context, as_json: bool) -> None:
    """With no subcommand, it lists the people."""
    if not context.invoked_subcommand:
        context.invoke(list_users, as_json=as_json)


@users.command("list")
@json_option
def list_users(as_json: bool) -> None:
    """List the people, and their valid tokens."""
    people = list(Api().iter_all("/users", list[User], lambda user: user.name))
    if as_json:
        print_json(people)
        return
    print_table(
        ("NAME", "ROLES", "TOKENS"), [(user.name, ", ".join(user.roles), _tokens_cell(user)) for user in people]
    )


def _tokens_cell(user: User) -> str:
    return ", ".join(f"{entry.id} until {entry.expires_at:%Y-%m-%d}" for entry in user.tokens)


def _print_token(issued: IssuedToken, as_json: bool) -> None:
    text = f"Token {issued.id} of {issued.name} works until {issued.expires_at:%Y-%m-%d}, and is shown only now:"
    print_result(issued, as_json, f"{text}\n\n  export HAWSER_TOKEN={issued.token}")


@users.command()
@click.argument("name")
@role_option
@expiry_option
@json_option
def add(name: str, roles: tuple[Role, ...], expires_in: str, as_json: bool) -> None:
    """Add a person, and print their first token."""
    user = NewUser.model_construct(name=name, roles=list(map(Role, roles)), expires_in=expires_in)
    _print_token(Api().call("POST", "/users", IssuedToken, user), as_json)


@users.command()
@click.argument("name")
@expiry_option
@json_option
def token(name: str, expires_in: str, as_json: bool) -> None:
    """Print a further token for a person."""
    request = NewToken.model_construct(expires_in=expires_in)
    _print_token(Api().call("POST", f"{_path(name)}/tokens", IssuedToken, request), as_json)


@users.command("set")
@click.argument("name")
@role_option
@json_option
def set_roles(name: str, roles: tuple[Role, ...], as_json: bool) -> None:
    """Replace a person's roles."""
    user = Api().call("PATCH", _path(name), User, Roles(roles=list(set(roles))))
    print_result(user, as_json, f"{name} is now {', '.join(user.roles)}.")


@users.command()
@click.argument("name")
@click.option("--token", "identifier", type=click.IntRange(0, 2**62 - 1), metavar="ID", help="Default: all of them.")
@json_option
def revoke(name: str, identifier: int | None, as_json: bool) -> None:
    """End a person's tokens at once, and the console sessions that were opened with them."""
    user = Api().call("POST", f"{_path(name)}/revoke", User, Revocation(token=identifier))
    print_result(user, as_json, f"Revoked {f'token {identifier}' if identifier else 'every token'} of {name}.")


@users.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Remove a person. The audit trail keeps their name."""
    user = Api().call("DELETE", _path(name), User)
    print_result(user, as_json, f"Removed {name}.")


@click.command()
@json_option
def console(as_json: bool) -> None:
    """The address works once, within an hour."""
    api = Api()
    link = api.call("POST", "/sign-in-links", SignInLink)
    url = f"{api.url}/console/#/sign-in?code={link.code}"
    print_result({"url": url, "expires_at": link.expires_at}, as_json, url)
