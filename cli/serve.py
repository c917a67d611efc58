"""hawser serve"""

import asyncio
import gc
import signal
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

import click

from hawser.terminal import config_option

_ROLES = {"gateway": "api.gateway:run_gateway", "api": "api.operator:run_api", "worker": "activities.worker:run_worker"}


@click.command()
@click.argument("role", type=click.Choice(list(_ROLES)))
@config_option
def serve(role: str, config: Path | None) -> None:
    """Run one of the shore's roles until stopped."""
    from hawser.logs import log_as_json
    from hawser.settings import ShoreSettings
    from hawser.tracing import export_traces

    settings = ShoreSettings.load(config)
    log_as_json(settings.log_level)
    export_traces(role, settings.otlp_endpoint)
    run = resolve_name(_ROLES[role])
    # Each row is a tuple, and by default the collector would walk them again and again.
    gc.freeze()
    gc.set_threshold(50_000)
    asyncio.run(_until_stopped(run(settings)))


async def _until_stopped(role: Awaitable[None]) -> None:
    task = asyncio.ensure_future(role)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    with suppress(asyncio.CancelledError):
        await task
