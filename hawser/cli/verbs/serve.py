"""`hawser serve`: runs one of the shore's roles until a signal stops it."""

import asyncio
import gc
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import click

from hawser.terminal import config_option

if TYPE_CHECKING:
    from hawser.settings import ShoreSettings

_ROLES = {
    "gateway": "api.gateway.app:run_gateway",
    "api": "api.operator.app:run_api",
    "worker": "activities.worker.worker:run_worker",
}
_COLLECT_SECONDS = 60


@click.command()
@click.argument("role", type=click.Choice(list(_ROLES)))
@config_option
def serve(role: str, config: Path | None) -> None:
    """On SIGTERM, the role finishes what it has begun."""
    import uvloop

    from hawser.logs import log_as_json
    from hawser.settings import ShoreSettings
    from hawser.tracing import export_traces

    settings = ShoreSettings.load(config)
    log_as_json(settings.log_level)
    export_traces(role, settings.otlp_endpoint)
    run = resolve_name(_ROLES[role])
    # Each row is a tuple, and at its default threshold the garbage collector would scan the rows again and again.
    gc.freeze()
    gc.set_threshold(50_000)
    uvloop.run(_run_until_stopped(run, settings, keeps_plans=role != "api"))


def collect_every(seconds: float) -> None:
    """Collects garbage now, and then at each interval.

    A quiet role seldom reaches the raised threshold, and would keep finished workflows in memory until then.
    """
    gc.collect()
    asyncio.get_running_loop().call_later(seconds, collect_every, seconds)


async def _run_until_stopped(run: Callable[..., Awaitable[None]], settings: "ShoreSettings", keeps_plans: bool) -> None:
    from hawser.store.db.database import Database

    collect_every(_COLLECT_SECONDS)
    stopping = asyncio.Event()
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop_signal, stopping.set)
    async with Database.open(*settings.database_arguments, keeps_plans) as database, AsyncExitStack() as stack:
        if port := settings.health_port:
            from api.http.serving import serve_health

            await stack.enter_async_context(serve_health(database, settings.listen_host, port, stopping))
        await run(settings, database, stopping)
