"""The `hawser-ship` command. Each verb imports what it needs when it runs, so that the others start fast."""

from __future__ import annotations

import signal
from contextlib import AbstractContextManager, aclosing, closing, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hawser import __version__
from hawser.core.base.errors import HawserError
from hawser.core.base.findings import Finding
from hawser.granting import grants_command
from hawser.terminal import CommandGroup, config_option, json_option, print_findings, print_json, printable

if TYPE_CHECKING:
    from filelock import FileLock

    from hawser.core.link.protocol import Identity
    from hawser.settings import ShipSettings
    from ship_agent.storage.state import ShipState

_STALE_AFTER = timedelta(minutes=1)


@click.group(cls=CommandGroup, commands=[grants_command("ship")])
@click.version_option(__version__)
def main() -> None:
    """Hawser's ship client. Settings come from --config or from HAWSER_* variables."""


def _settings(config: Path | None) -> ShipSettings:
    from hawser.settings import ShipSettings

    return ShipSettings.load(config)


def _lock_file(settings: ShipSettings) -> FileLock:
    """Returns the lock file that a running client holds."""
    from filelock import FileLock

    return FileLock(settings.state_dir / "client.lock")


def _hold_lock(settings: ShipSettings) -> AbstractContextManager[object]:
    """Takes the client's lock, and raises if another process holds it."""
    from filelock import Timeout

    try:
        return _lock_file(settings).acquire(timeout=2)
    except Timeout:
        raise HawserError(f"Another ship client is running on {settings.state_dir}.") from None


def _is_running(settings: ShipSettings) -> bool:
    from filelock import Timeout

    with suppress(Timeout), _lock_file(settings).acquire(blocking=False):
        return False
    return True


def _open_state(settings: ShipSettings, create: bool = False, migrate: bool = True) -> ShipState:
    """Opens the state until the command ends."""
    from ship_agent.storage.state import ShipState

    return click.get_current_context().with_resource(closing(ShipState(settings.state_dir, create, migrate)))


def _open_enrolled(settings: ShipSettings, migrate: bool = False) -> ShipState:
    """Opens the state, and raises unless the ship is enrolled.

    By default it does not migrate, because a container's health check also runs during a release's trial.
    """
    from ship_agent.storage.records import Credentials

    state = _open_state(settings, migrate=migrate)
    if not state.get(Credentials).token:
        raise HawserError("This ship is not enrolled. Run: hawser-ship enroll CODE. If it was, see docs/recovery.md.")
    return state


@main.command()
@click.argument("code")
@config_option
@json_option
def enroll(code: str, config: Path | None, as_json: bool) -> None:
    """Join the fleet with the one-time code that `hawser nodes add` printed."""
    import asyncio

    from ship_agent.link.http import Link

    settings = _settings(config)

    async def enrol() -> Identity:
        async with aclosing(Link(settings, _open_state(settings, create=True))) as link:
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
    import asyncio

    from hawser.clock import Clock
    from hawser.logs import log_as_json
    from ship_agent import recovery
    from ship_agent.link.http import Link

    settings = _settings(config)
    log_as_json(settings.log_level)
    state = _open_enrolled(settings, migrate=True)
    state.check_integrity()

    async def serve() -> None:
        async with aclosing(Link(settings, state)) as link:
            client = asyncio.create_task(recovery.serve(settings, state, link, Clock()))
            for stop in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(stop, client.cancel)
            with suppress(asyncio.CancelledError):
                await client

    with _hold_lock(settings):
        asyncio.run(serve())


@main.command()
@click.argument("code")
@config_option
@json_option
def recover(code: str, config: Path | None, as_json: bool) -> None:
    """Start over with an empty state, with the code that `hawser nodes recover` printed. Stop the client first."""
    import asyncio

    from ship_agent import recovery
    from ship_agent.link.http import Link
    from ship_agent.storage.state import CorruptStateError

    settings = _settings(config)

    async def start_epoch(state: ShipState) -> Identity:
        async with aclosing(Link(settings, state)) as link:
            return await recovery.start_epoch(settings, state, link, code)

    with _hold_lock(settings):
        try:
            state = _open_state(settings, create=True)
            state.check_integrity()
        except CorruptStateError:
            for file in list(settings.state_dir.glob("state.sqlite*")):
                file.replace(file.with_name(f"corrupt-{file.name}"))
            state = _open_state(settings, create=True)
        identity = asyncio.run(start_epoch(state))
    if as_json:
        print_json(identity)
    else:
        click.echo(f"This ship is {identity.node}, in epoch {identity.epoch}. Next: hawser-ship run")


@main.command()
@config_option
@json_option
def status(config: Path | None, as_json: bool) -> None:
    """Show the backlog and the positions. Needs no link."""
    from hawser.clock import Clock
    from ship_agent.status import describe_status, read_status

    settings = _settings(config)
    ship_status = read_status(_open_enrolled(settings), _is_running(settings), Clock().now())
    if as_json:
        print_json(ship_status)
    else:
        click.echo(printable(describe_status(ship_status, Clock().now())))


@main.command()
@config_option
def health(config: Path | None) -> None:
    """Exit with 1 unless the client is running and reads its capture. Needs no link."""
    from hawser.clock import Clock
    from ship_agent.storage.records import Health

    settings = _settings(config)
    saved = _open_enrolled(settings).get(Health)
    if not _is_running(settings) or not saved.as_of or abs(Clock().now() - saved.as_of) > _STALE_AFTER:
        raise HawserError("The ship client is not running, or is stuck.")
    if saved.capture.state != "streaming":
        raise HawserError(f"The capture is {saved.capture.state}. {saved.capture.reason or ''}".strip())
    click.echo("The ship client is running, and reads its capture.")


@main.command()
@click.option("--timeout", type=click.FloatRange(min=0), default=180, show_default=True, metavar="SECONDS")
@config_option
def trial(timeout: float, config: Path | None) -> None:
    """Try this release on a copy of the state, before an upgrade. Stop the client first."""
    import asyncio

    from hawser.logs import log_as_json
    from ship_agent.trial import try_release

    settings = _settings(config)
    log_as_json(settings.log_level)
    with _hold_lock(settings):
        asyncio.run(try_release(settings, timeout))
    click.echo("This release works on a copy of the ship's state.")


@main.command()
@config_option
@json_option
def doctor(config: Path | None, as_json: bool) -> None:
    """Check MySQL, Kafka, the capture and the link, changing nothing."""
    import asyncio

    from hawser.core.link.protocol import PollRequest
    from hawser.site.capture.preflight import check_intake, check_site, findings_or_error
    from ship_agent.link.http import Link, LinkError, RefusedError
    from ship_agent.status import AFTER_GAP
    from ship_agent.storage.outbox import rules_with_unreported_gap
    from ship_agent.storage.records import Credentials, Health
    from ship_agent.sync.keys import ship_key_findings

    settings = _settings(config)

    async def check_link() -> list[Finding]:
        state = _open_enrolled(settings)
        state.check_integrity()
        async with aclosing(Link(settings, state)) as link:
            try:
                await link.listen(PollRequest(wait=False))
            except RefusedError:
                raise
            except LinkError as error:
                fix = "Nothing, if the link is down. Otherwise check gateway_url and ca_file."
                return [Finding("link", "warning", str(error), fix)]
        return [Finding("link", "ok", f"The shore knows this ship as {state.get(Credentials).node}.")]

    async def check_state() -> list[Finding]:
        state = _open_enrolled(settings)
        gaps = [Finding("gap", "warning", AFTER_GAP, "Nothing.")] if rules_with_unreported_gap(state) else []
        keys = ship_key_findings(state, settings.mysql_dsn.get_secret_value())
        return check_intake(state.get(Health).capture) + gaps + await findings_or_error("keys", keys, "Start MySQL.")

    async def check() -> list[Finding]:
        return [
            *await check_site(settings.mysql_dsn.get_secret_value(), settings.kafka, settings.capture_url),
            *await findings_or_error("intake", check_state(), "Enrol this ship."),
            *await findings_or_error(
                "link", check_link(), "Get a code with `hawser nodes add` on the shore, and enrol."
            ),
        ]

    print_findings(asyncio.run(check()), as_json)
