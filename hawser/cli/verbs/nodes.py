"""`hawser nodes`: adds, configures, pauses, recovers and retires ships, and manages their tokens."""

import re
from collections.abc import Callable
from typing import Any, get_args
from urllib.parse import quote

import click

from hawser.cli.client import Api
from hawser.cli.output import print_result, print_table, reason_option
from hawser.cli.polling import polls, timeout_option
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
from hawser.core.operator.site_keys import SiteKeys
from hawser.core.rules.rules import QuotaAction
from hawser.terminal import json_option, print_json


def _parse_attributes(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if not re.match(r"\w+=", pair):
            raise click.BadParameter(f'"{pair}" is not NAME=VALUE')
    return dict(pair.split("=", 1) for pair in pairs)


attribute_option = click.option(
    "--attr", "attributes", multiple=True, metavar="K=V", callback=_parse_attributes, help="For $node.K in rules."
)


def _path(node: str) -> str:
    return f"/nodes/{quote(node, safe='')}"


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
    text = f"On {node}, before {code.expires_at:%Y-%m-%d}, run:\n\n  hawser-ship enroll {code.code}"
    print_result(code, as_json, text)


@nodes.command("list")
@json_option
def list_nodes(as_json: bool) -> None:
    """List the ships."""
    ships = list(Api().iter_all("/nodes", list[Node], lambda node: node.id))
    if as_json:
        print_json(ships)
        return
    print_table(
        ("NODE", "LINK", "LAST SEEN", "CLIENT", "UP", "DOWN", "TIME ZONE", "ATTRIBUTES"),
        [
            (
                node.id,
                ("online" if node.online else "offline") + (", paused" if node.paused else ""),
                node.last_seen,
                node.client_version,
                *(limit and f"{format_size(limit)}/s" for limit in (node.settings.up_limit, node.settings.down_limit)),
                node.settings.timezone,
                " ".join(f"{name}={value}" for name, value in node.attributes.items()),
            )
            for node in ships
        ],
        [
            node.reason or ("Its token rotates at its next contact." if node.rotation_pending else None)
            for node in ships
        ],
    )


@nodes.command()
@click.argument("node")
@json_option
def keys(node: str, as_json: bool) -> None:
    """Print the SQL that gives a ship, or shore, its step and offset for `keys: interleaved`."""
    site_keys = Api().call("GET", f"{_path(node)}/keys", SiteKeys)
    print_result(site_keys, as_json, site_keys.sql)


def _parse_limit(_context: click.Context, _option: click.Parameter, text: str | None) -> int | str | None:
    """Returns a rate limit in bytes a second, "off" for no limit, or None if the option was not given."""
    try:
        rate = text and parse_rate(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if isinstance(rate, int) and rate < MIN_LIMIT:
        raise click.BadParameter("must be at least 1KiB/s. To stop transfer, use `hawser nodes pause`")
    return "off" if text is not None and not rate else rate


wait_option = click.option("--wait", is_flag=True, help="Return once the ship has answered.")


def _await_answer(api: Api, node: Node, timeout_seconds: float | None) -> Node:
    """Polls until the ship has answered its new rules and settings, and returns it.

    With no timeout, it does not wait.
    """
    if timeout_seconds is None:
        return node
    for is_last in polls(timeout_seconds):
        if not (node.rules_pending or node.settings_pending):
            break
        if is_last:
            raise HawserError(f"Timed out: {node.id} has not answered. It takes the change at its next contact.")
        node = api.call("GET", _path(node.id), Node)
    return node


@nodes.command("set")
@click.argument("node")
@click.option("--up-limit", metavar="RATE", callback=_parse_limit, help="Such as 64KiB/s, or off.")
@click.option("--down-limit", metavar="RATE", callback=_parse_limit)
@click.option("--timezone", metavar="ZONE", help="The time zone of its transfer windows, such as Asia/Singapore.")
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
    """Change a ship's settings, as a new version, and its attributes.

    Rules that use an attribute switch at a marker.
    """
    settings = {
        name: None if str(value).strip().lower() == "off" else value
        for name, value in given.items()
        if value is not None
    }
    quota_options = [name for name in settings if name.startswith("quota_")]
    if quota_options:
        settings["quota"] = {name.removeprefix("quota_"): settings.pop(name) for name in quota_options}
    api = Api()
    change = NodeChange.model_construct(attributes={**attributes, **dict.fromkeys(unset)}, settings=settings)
    ship = _await_answer(api, api.call("PATCH", _path(node), Node, change), timeout if wait else None)
    print_result(ship, as_json, f"Changed {node}. {_describe_settings(ship)}" if settings else f"Changed {node}.")


def _describe_settings(node: Node) -> str:
    return f"Settings {node.settings_version}: {node.settings}."


@nodes.command()
@click.argument("node")
@json_option
def show(node: str, as_json: bool) -> None:
    """Show the versions of a ship's settings."""
    versions = list(Api().iter_all(f"{_path(node)}/settings", list[SettingsVersion], lambda entry: entry.version))
    if as_json:
        print_json(versions)
        return
    rows = [(entry.version, entry.author, entry.created_at, entry.settings) for entry in versions]
    print_table(("VERSION", "AUTHOR", "STORED", "SETTINGS"), [(0, None, None, NodeSettings()), *rows])


def _add_config_verb(verb: str, summary: str, describe_result: Callable[[Node], str]) -> click.Command:
    """Adds a subcommand that changes a node's config, and can wait for the ship's answer."""

    @nodes.command(verb, help=summary)
    @click.argument("node")
    @wait_option
    @timeout_option
    @json_option
    def command(node: str, wait: bool, timeout: float, as_json: bool, to: int | None = None) -> None:
        api = Api()
        ship = api.call("POST", f"{_path(node)}/{verb}", Node, None if to is None else Rollback(version=to))
        ship = _await_answer(api, ship, timeout if wait else None)
        print_result(ship, as_json, describe_result(ship))

    return command


_add_config_verb("pause", "Stop a ship's transfer both ways. It keeps capturing.", lambda node: f"{node.id} is paused.")
_add_config_verb("resume", "Let a paused ship transfer again.", lambda node: f"{node.id} goes on.")
click.option("--to", type=click.IntRange(0, 2**31 - 1), metavar="VERSION", help="Default: the one before.")(
    _add_config_verb("rollback", "Give a ship its earlier settings again.", _describe_settings)
)


@nodes.command()
@click.argument("node")
@json_option
def rotate(node: str, as_json: bool) -> None:
    """Have a ship replace its token. The old one works until the new one is first used."""
    ship = Api().call("POST", f"{_path(node)}/rotate", Node)
    print_result(ship, as_json, f"{node} replaces its token at its next contact.")


@nodes.command()
@click.argument("node")
@json_option
def revoke(node: str, as_json: bool) -> None:
    """Lock a ship out at once. It keeps its backlog."""
    ship = Api().call("POST", f"{_path(node)}/revoke", Node)
    print_result(ship, as_json, f"{node} is locked out. To let it back in: hawser nodes add {node}")


@nodes.command()
@click.argument("node")
@click.option("--wait", is_flag=True, help="Return once the ship has started its new epoch and runs its rules.")
@timeout_option
@json_option
def recover(node: str, wait: bool, timeout: float, as_json: bool) -> None:
    """Start a ship afresh when its state is lost, corrupt or a copy."""
    api = Api()
    recovery = api.call("POST", f"{_path(node)}/recover", Recovery)
    on_board = f"stop its client, and before {recovery.expires_at:%Y-%m-%d} run there:"
    if recovery.by_itself:
        on_board = f"{node} starts afresh by itself at its next contact.\nIf its state is lost or corrupt, {on_board}"
    else:
        on_board = f"{node} is locked out. On the ship that is to have this name, {on_board}"
    after = f"Its rules then heal by themselves. To follow that: hawser loads list --node {node}"
    print_result(recovery, as_json, f"{on_board}\n\n  hawser-ship recover {recovery.code}\n\n{after}")
    if not wait:
        return
    for is_last in polls(timeout):
        ship = api.call("GET", _path(node), Node)
        if ship.epoch > recovery.epoch and ship.capture.baseline == "established" and not ship.rules_pending:
            break
        if is_last:
            raise HawserError(f"Timed out: {node} has not recovered yet. {ship.reason or ''}".strip())


@nodes.command()
@click.argument("node")
@reason_option
@click.option("--abandon", is_flag=True, help="Give up what is unfinished, or not known.")
@click.option("--dry-run", is_flag=True, help="Only show what is unfinished.")
@json_option
def retire(node: str, reason: str, abandon: bool, dry_run: bool, as_json: bool) -> None:
    """Take a ship out of the fleet for good. Its rows and its records stay on the shore."""
    request = RetirementWish.model_construct(reason=reason, abandon=abandon, dry_run=dry_run)
    retirement = Api().call("POST", f"{_path(node)}/retire", Retirement, request)
    print_result(retirement, as_json, str(retirement) if dry_run else f"{retirement} {node} is now retired.")
