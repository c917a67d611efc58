"""hawser nodes"""

import re
from urllib.parse import quote

import click

from cli.client import Api
from cli.output import print_table, say
from cli.wait import polls, timeout_option
from hawser.core.errors import HawserError
from hawser.core.operating import EnrolmentCode, NewNode, Node, NodeChange
from hawser.terminal import json_option, print_json


def _attributes(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if not re.match(r"\w+=", pair):
            raise click.BadParameter(f'"{pair}" is not NAME=VALUE')
    return dict(pair.split("=", 1) for pair in pairs)


attribute_option = click.option(
    "--attr", "attributes", multiple=True, metavar="K=V", callback=_attributes, help="For $node.K in rules."
)


def _tell(node: Node, as_json: bool, text: str) -> None:
    print_json(node) if as_json else say(text)


@click.group()
def nodes() -> None:
    """Add ships, and look after their identity."""


@nodes.command()
@click.argument("node")
@attribute_option
@json_option
def add(node: str, attributes: dict[str, str], as_json: bool) -> None:
    """Add a ship, and print its one-time enrolment code."""
    code = Api().call("POST", "/nodes", EnrolmentCode, NewNode.model_construct(id=node, attributes=attributes))
    if as_json:
        print_json(code)
    else:
        say(f"On {node}, before {code.expires_at:%Y-%m-%d}, run:\n\n  hawser-ship enroll {code.code}")


@nodes.command("list")
@json_option
def list_nodes(as_json: bool) -> None:
    """List the ships."""
    found = Api().call("GET", "/nodes", list[Node])
    if as_json:
        print_json(found)
        return
    print_table(
        ("NODE", "LINK", "LAST SEEN", "CLIENT", "ATTRIBUTES"),
        [
            (
                node.id,
                "online" if node.online else "offline",
                node.last_seen,
                node.client_version,
                " ".join(f"{name}={value}" for name, value in node.attributes.items()),
            )
            for node in found
        ],
        [
            node.reason or ("Its token rotates at its next contact." if node.rotation_pending else None)
            for node in found
        ],
    )


@nodes.command("set")
@click.argument("node")
@attribute_option
@click.option("--unset", multiple=True, metavar="K", help="Remove an attribute.")
@click.option("--wait", is_flag=True, help="Return once the ship has answered.")
@timeout_option
@json_option
def set_node(
    node: str, attributes: dict[str, str], unset: tuple[str, ...], wait: bool, timeout: float, as_json: bool
) -> None:
    """Change a ship's attributes. Rules that use them switch at a marker."""
    api = Api()
    change = NodeChange.model_construct(attributes={**attributes, **dict.fromkeys(unset)})
    found = api.call("PATCH", f"/nodes/{quote(node, safe='')}", Node, change)
    for last in polls(timeout) if wait else ():
        if not found.rules_pending:
            break
        if last:
            raise HawserError(f"Timed out: {node} has not answered. It takes the change at its next contact.")
        found = next(each for each in api.call("GET", "/nodes", list[Node]) if each.id == node)
    _tell(found, as_json, f"Changed {node}.")


@nodes.command()
@click.argument("node")
@json_option
def rotate(node: str, as_json: bool) -> None:
    """Have a ship replace its token. The old one works until the new one is first used."""
    found = Api().call("POST", f"/nodes/{quote(node, safe='')}/rotate", Node)
    _tell(found, as_json, f"{node} replaces its token at its next contact.")


@nodes.command()
@click.argument("node")
@json_option
def revoke(node: str, as_json: bool) -> None:
    """Lock a ship out at once. It keeps its backlog."""
    found = Api().call("POST", f"/nodes/{quote(node, safe='')}/revoke", Node)
    _tell(found, as_json, f"{node} is locked out. To let it back in: hawser nodes add {node}")
