"""`hawser sandbox`, which runs a local fleet, and `hawser demo`, which shows that fleet syncing."""

import os
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from hawser.cli.output import echo, print_table
from hawser.core.base.errors import HawserError, InvalidInputError
from hawser.core.base.units import format_size, parse_rate, parse_seconds
from hawser.sandbox.location import sandbox_folder
from hawser.terminal import json_option, print_json

if TYPE_CHECKING:
    from hawser.sandbox.sandbox import Sandbox


def _open_sandbox() -> "Sandbox":
    """Returns the sandbox in HAWSER_SANDBOX. Raises if the libraries that a sandbox needs are not installed."""
    if not find_spec("rattler"):
        raise HawserError('The sandbox needs the extra "all". In a clone of Hawser, run: pip install ".[all]"')
    from hawser.sandbox.sandbox import Sandbox

    return Sandbox(sandbox_folder())


def _matching(pattern: str, advice: str) -> Callable[[click.Context, click.Parameter, Sequence[str]], list[str]]:
    """Returns an option callback that refuses, with `advice`, any value that does not match `pattern`."""

    def check(_context: click.Context, _parameter: click.Parameter, values: Sequence[str]) -> list[str]:
        for value in values:
            if not re.fullmatch(pattern, value.strip()):
                raise click.BadParameter(f'"{value}" is not of that form. Write {advice}.')
        return [value.strip() for value in values]

    return check


@click.command()
def demo() -> None:
    local_sandbox = _open_sandbox()
    from hawser.sandbox.demo.script import run_demo

    run_demo(local_sandbox)


@click.group()
def sandbox() -> None:
    """Its files are in the folder HAWSER_SANDBOX."""


@sandbox.command()
@click.option("--ships", type=click.IntRange(1, 16), help="Default: as many as before, or 1.")
@click.option(
    "--mysql",
    multiple=True,
    metavar="[SITE=]8.0|8.4",
    callback=_matching(r"((shore|ship-\d+)=)?8\.[04]", "8.0, 8.4, or for one site such as ship-1=8.4"),
    help="Default: 8.0.",
)
@click.option(
    "--mysql-option",
    "mysql_options",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_matching(r"[\w-]+=.*", "such as gtid_mode=ON"),
    help="For every site's MySQL.",
)
@json_option
def up(ships: int | None, mysql: list[str], mysql_options: list[str], as_json: bool) -> None:
    """Start or resume the shore and the ships. MySQL's release and options are fixed when they are first made."""
    local_sandbox = _open_sandbox()
    series_by_site = {site: series for site, _, series in (value.rpartition("=") for value in mysql)}
    local_sandbox.up(ships, mysql_options, series_by_site)
    layout = local_sandbox.layout
    if as_json:
        print_json(layout.description())
    else:
        echo(f"The shore and {', '.join(layout.ships)} are up. Addresses and accounts: {layout.description_file}")


@sandbox.command()
@click.option("--wipe", is_flag=True, help="Also delete the data.")
def down(wipe: bool) -> None:
    """Stop every process of the sandbox."""
    _open_sandbox().down(wipe)


@sandbox.command()
@json_option
def ps(as_json: bool) -> None:
    """List the processes."""
    pids = _open_sandbox().pids()
    if as_json:
        print_json([{"name": name, "pid": pid, "running": pid is not None} for name, pid in pids.items()])
    else:
        rows = [(name, str(pid or ""), "stopped" if pid is None else "running") for name, pid in pids.items()]
        print_table(("NAME", "PID", "STATE"), rows)


@sandbox.command()
@click.argument("name")
def kill(name: str) -> None:
    """Send SIGKILL to a process, such as ship-1/kafka. It stays down."""
    _open_sandbox().kill(name)


@sandbox.command()
@click.argument("name")
def start(name: str) -> None:
    """Start a process again, and return when it serves."""
    _open_sandbox().start(name)


@sandbox.command()
@click.argument("ship")
@click.argument("state", type=click.Choice(["up", "down"], case_sensitive=False), required=False)
@click.option("--rate", help="Each way, such as 128KiB/s, or off.")
@click.option("--rtt", help="The round trip, such as 600ms.")
@json_option
def link(ship: str, state: str | None, rate: str | None, rtt: str | None, as_json: bool) -> None:
    """Set a ship's emulated link, and report the bytes that have crossed it."""
    changes: dict[str, float | None] = {} if state is None else {"up": state == "up"}
    try:
        if rate is not None:
            changes["rate"] = parse_rate(rate)
        if rtt is not None:
            changes["rtt"] = parse_seconds(rtt)
    except ValueError as error:
        raise InvalidInputError(f"{error}.") from None
    status = _open_sandbox().link(ship, **changes)
    if as_json:
        print_json(status)
    else:
        speed = f"{format_size(status.rate)}/s" if status.rate else "no rate limit"
        echo(
            f"The link of {ship} is {'up' if status.up else 'down'}: {speed}, round trip {status.rtt * 1000:.0f} ms. "
            f"So far {format_size(status.bytes_up)} up and {format_size(status.bytes_down)} down."
        )


@sandbox.command(context_settings={"ignore_unknown_options": True})
@click.argument("site")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def sql(site: str, arguments: tuple[str, ...]) -> None:
    """Open a MySQL prompt on a site. Further arguments, such as -e "SELECT 1", go to mysql."""
    command, password = _open_sandbox().mysql_prompt(site)
    os.execve(command[0], [*command, *arguments], {**os.environ, "MYSQL_PWD": password})
