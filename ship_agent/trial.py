"""Tries this release on a copy of the ship's state, before any migration touches the real one."""

import shutil
import sqlite3
from contextlib import aclosing, closing

from hawser.clock import Clock
from hawser.core.base.errors import HawserError
from hawser.settings import ShipSettings
from ship_agent.client import ShipClient
from ship_agent.link.http import Link
from ship_agent.status import read_status
from ship_agent.storage.state import ShipState


async def try_release(settings: ShipSettings, timeout_seconds: float) -> None:
    """Raises unless this release can migrate a copy of the state and read the capture. The client must be stopped."""
    folder = settings.state_dir / "trial"
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir(0o700)
        for file in settings.state_dir.glob("state.sqlite*"):
            shutil.copy(file, folder)
        with closing(ShipState(folder)) as state:
            state.check_integrity()
            read_status(state, running=True, now=Clock().now())
            async with aclosing(Link(settings, state)) as link:
                capture = await ShipClient(settings, state, link, Clock()).try_out(timeout_seconds)
    except (OSError, sqlite3.Error) as error:
        raise HawserError(f"This release cannot work on a copy of the ship's state: {error}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if capture.state != "streaming":
        raise HawserError(f"This release has read nothing from the capture. {capture.reason or ''}".strip())
