"""hawser nodes"""

import re
from collections.abc import Callable
from typing import Any, get_args
from urllib.parse import quote

import click

from hawser.cli.client import Api
from hawser.cli.output import print_table, reason_option, say
from hawser.cli.verbs.wait import polls, timeout_option
from hawser.core.base.errors import HawserError
from hawser.core.base.units import format_size, parse_rate
from hawser.core.link.node_config import MIN_LIMIT, NodeSettings
from hawser.core.operator.operating import (
    EnrolmentCode,
    NewNode,
    Node,
    NodeChange,
    Recovery,
    Retirement,
    RetirementWish,
    Rollback,
    SettingsVersion,
)
from hawser.core.rules.rules import QuotaAction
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
    pass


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
    found = list(Api().every("/nodes", list[Node], lambda node: node.id))
    if as_json:
        print_json(found)
        return
    print_table(
        ("NODE", "LINK", "LAST SEEN", "CLIENT", "UP", "DOWN", "TIME ZONE", "ATTRIBUTES"),
        [
            (
                node.id,
                ("online" if node.online else "offline") + ", paused" * node.paused,
                node.last_seen,
                node.client_version,
                *(limit and f"{format_size(limit)}/s" for limit in (node.settings.up_limit, node.settings.down_limit)),
                node.settings.timezone,
                " ".join(f"{name}={value}" for name, value in node.attributes.items()),
            )
            for node in found
        ],
        [
            node.reason or ("Its token rotates at its next contact." if node.rotation_pending else None)
            for node in found
        ],
    )


def _rate(_context: click.Context, _option: click.Parameter, text: str | None) -> int | str | None:
    try:
        rate = text and parse_rate(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if isinstance(rate, int) and rate < MIN_LIMIT:
        raise click.BadParameter("must be at least 1KiB/s. To stop transfer, use `hawser nodes pause`")
    return "off" if text is not None and not rate else rate


wait_option = click.option("--wait", is_flag=True, help="Return once the ship has answered.")


def _answered(api: Api, found: Node, timeout_seconds: float | None) -> Node:
    for last in () if timeout_seconds is None else polls(timeout_seconds):
        if not (found.rules_pending or found.settings_pending):
            break
        if last:
            raise HawserError(f"Timed out: {found.id} has not answered. It takes the change at its next contact.")
        found = api.call("GET", f"/nodes/{quote(found.id, safe='')}", Node)
    return found


@nodes.command("set")
@click.argument("node")
@click.option("--up-limit", metavar="RATE", callback=_rate, help="Such as 64KiB/s, or off.")
@click.option("--down-limit", metavar="RATE", callback=_rate)
@click.option("--timezone", metavar="ZONE", help="Of its transfer windows, such as Asia/Singapore.")
@click.option("--transfer-window", metavar="HH:MM-HH:MM", help="For all its rules. Several with commas, or off.")
@click.option("--quota-warn", metavar="SIZE", help="For its whole backlog, such as 20GiB, or off.")
@click.option("--quota-hard", metavar="SIZE")
@click.option("--quota-action", type=click.Choice(get_args(QuotaAction), case_sensitive=False))
@click.option("--min-free-disk", metavar="SIZE", help="Default: 256MiB.")
@attribute_option
@click.option("--unset", multiple=True, metavar="K", help="Remove an attribute.")
@wait_option
@timeout_option
@json_option
def set_node(
    node: str,
    attributes: dict[str, str],
    unset: tuple[str, ...],
    wait: bool,
    timeout: float,
    as_json: bool,
    **given: Any,
) -> None:
    """Change a ship's settings, as a new version, and its attributes. Rules that use those switch at a marker."""
    settings = {
        name: None if str(each).strip().lower() == "off" else each for name, each in given.items() if each is not None
    }
    if quota := {name[6:]: settings.pop(name) for name in list(settings) if name.startswith("quota_")}:
        settings["quota"] = quota
    api, change = (
        Api(),
        NodeChange.model_construct(attributes={**attributes, **dict.fromkeys(unset)}, settings=settings),
    )
    found = _answered(api, api.call("PATCH", f"/nodes/{quote(node, safe='')}", Node, change), timeout if wait else None)
    _tell(found, as_json, f"Changed {node}.{f' {_settings(found)}' if settings else ''}")


def _settings(node: Node) -> str:
    return f"Settings {node.settings_version}: {node.settings}."


@nodes.command()
@click.argument("node")
@json_option
def show(node: str, as_json: bool) -> None:
    """Show the versions of a ship's settings."""
    found = list(Api().every(f"/nodes/{quote(node, safe='')}/settings", list[SettingsVersion], lambda it: it.version))
    if as_json:
        print_json(found)
        return
    rows = [(each.version, each.author, each.created_at, each.settings) for each in found]
    print_table(("VERSION", "AUTHOR", "STORED", "SETTINGS"), [(0, None, None, NodeSettings()), *rows])


def _governing_verb(verb: str, summary: str, done: Callable[[Node], str]) -> click.Command:
    @nodes.command(verb, help=summary)
    @click.argument("node")
    @wait_option
    @timeout_option
    @json_option
    def command(node: str, wait: bool, timeout: float, as_json: bool, to: int | None = None) -> None:
        api = Api()
        found = api.call(
            "POST", f"/nodes/{quote(node, safe='')}/{verb}", Node, None if to is None else Rollback(version=to)
        )
        _tell(found := _answered(api, found, timeout if wait else None), as_json, done(found))

    return command


_governing_verb("pause", "Stop a ship's transfer both ways. It keeps capturing.", lambda node: f"{node.id} is paused.")
_governing_verb("resume", "Let a paused ship transfer again.", lambda node: f"{node.id} goes on.")
click.option("--to", type=click.IntRange(0, 2**31 - 1), metavar="VERSION", help="Default: the one before.")(
    _governing_verb("rollback", "Give a ship its earlier settings again.", _settings)
)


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


@nodes.command()
@click.argument("node")
@click.option("--wait", is_flag=True, help="Return once the ship has started its new epoch and runs its rules.")
@timeout_option
@json_option
def recover(node: str, wait: bool, timeout: float, as_json: bool) -> None:
    """Start a ship afresh when its state is lost, corrupt or a copy."""
    api, path = Api(), f"/nodes/{quote(node, safe='')}"
    recovery = api.call("POST", f"{path}/recover", Recovery)
    on_board = f"stop its client, and before {recovery.expires_at:%Y-%m-%d} run there:"
    if recovery.by_itself:
        on_board = f"{node} starts afresh by itself at its next contact.\nIf its state is lost or corrupt, {on_board}"
    else:
        on_board = f"{node} is locked out. On the ship that is to have this name, {on_board}"
    after = f"Its rules then heal by themselves. To follow that: hawser loads list --node {node}"
    print_json(recovery) if as_json else say(f"{on_board}\n\n  hawser-ship recover {recovery.code}\n\n{after}")
    for last in polls(timeout) if wait else ():
        found = api.call("GET", path, Node)
        if found.epoch > recovery.epoch and found.capture.baseline == "established" and not found.rules_pending:
            break
        if last:
            raise HawserError(f"Timed out: {node} has not recovered yet. {found.reason or ''}".strip())


@nodes.command()
@click.argument("node")
@reason_option
@click.option("--abandon", is_flag=True, help="Give up what is unfinished, or not known.")
@click.option("--dry-run", is_flag=True, help="Only show what is unfinished.")
@json_option
def retire(node: str, reason: str, abandon: bool, dry_run: bool, as_json: bool) -> None:
    """Take a ship out of the fleet for good. Its rows and its records stay on the shore."""
    wish = RetirementWish.model_construct(reason=reason, abandon=abandon, dry_run=dry_run)
    account = Api().call("POST", f"/nodes/{quote(node, safe='')}/retire", Retirement, wish)
    print_json(account) if as_json else say(f"{account}{'' if dry_run else f' {node} is now retired.'}")
