"""The `hawser-ship` command."""

import asyncio
import signal
from contextlib import aclosing, suppress
from pathlib import Path

import click
from filelock import FileLock, Timeout

from hawser import __version__
from hawser.core.errors import HawserError
from hawser.core.findings import Finding
from hawser.core.protocol import Identity, Known, News
from hawser.logs import log_as_json
from hawser.settings import ShipSettings
from hawser.site.preflight import attempt, check_site
from hawser.terminal import (
    Commands,
    config_option,
    json_option,
    print_findings,
    print_json,
    printable,
)
from ship_agent.client import ShipClient
from ship_agent.clock import Clock
from ship_agent.facts import Credentials
from ship_agent.link import Link, LinkError, RefusedError
from ship_agent.state import State
from ship_agent.status import describe_status, read_status


@click.group(cls=Commands)
@click.version_option(__version__)
def main() -> None:
    """Hawser's ship client. Settings come from --config or from HAWSER_* variables."""


def _lock(settings: ShipSettings) -> FileLock:
    """Held by the running client."""
    return FileLock(settings.state_dir / "client.lock")


def _enrolled(settings: ShipSettings) -> State:
    state = State(settings.state_dir)
    if not state.get(Credentials).token:
        raise HawserError("This ship is not enrolled. Run: hawser-ship enroll CODE")
    return state


@main.command()
@click.argument("code")
@config_option
@json_option
def enroll(code: str, config: Path | None, as_json: bool) -> None:
    """Join the fleet with the one-time code that `hawser nodes add` printed."""
    settings = ShipSettings.load(config)

    async def enrol() -> Identity:
        async with aclosing(Link(settings, State(settings.state_dir, create=True))) as link:
            return await link.enrol(code)

    identity = asyncio.run(enrol())
    if as_json:
        print_json(identity)
    else:
        click.echo(f"Enrolled as {identity.node}. Next: hawser-ship run")


@main.command()
@config_option
def run(config: Path | None) -> None:
    """Sync until stopped."""
    settings = ShipSettings.load(config)
    log_as_json(settings.log_level)
    state = _enrolled(settings)

    async def serve() -> None:
        async with aclosing(Link(settings, state)) as link:
            client = asyncio.create_task(ShipClient(settings, state, link, Clock()).run())
            for stop in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(stop, client.cancel)
            with suppress(asyncio.CancelledError):
                await client

    try:
        held = _lock(settings).acquire(timeout=2)
    except Timeout:
        raise HawserError(f"Another ship client is running on {settings.state_dir}.") from None
    with held:
        asyncio.run(serve())


@main.command()
@config_option
@json_option
def status(config: Path | None, as_json: bool) -> None:
    """Show the backlog and the positions. Needs no link."""
    settings = ShipSettings.load(config)
    state = _enrolled(settings)
    running = True
    with suppress(Timeout), _lock(settings).acquire(blocking=False):
        running = False
    found = read_status(state, running, Clock().now())
    if as_json:
        print_json(found)
    else:
        click.echo(printable(describe_status(found, Clock().now())))


@main.command()
@config_option
@json_option
def doctor(config: Path | None, as_json: bool) -> None:
    """Check MySQL, Kafka, the capture and the link, changing nothing."""
    settings = ShipSettings.load(config)

    async def check_link() -> list[Finding]:
        state = _enrolled(settings)
        async with aclosing(Link(settings, state)) as link:
            try:
                await link.call("news", Known(wait=False), News)
            except RefusedError:
                raise
            except LinkError as error:
                fix = "Nothing, if the link is down. Otherwise check gateway_url and ca_file."
                return [Finding("link", "warning", str(error), fix)]
        return [Finding("link", "ok", f"The shore knows this ship as {state.get(Credentials).node}.")]

    async def check() -> list[Finding]:
        return [
            *await check_site(settings.mysql_dsn.get_secret_value(), settings.kafka, settings.capture_url),
            *await attempt("link", check_link(), "Get a code with `hawser nodes add` on the shore, and enrol."),
        ]

    print_findings(asyncio.run(check()), as_json)
