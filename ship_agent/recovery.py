"""Starts a new epoch after a disaster: the state is emptied, and the capture starts afresh at the binlog's end."""

import logging
import sqlite3
from contextlib import closing, suppress
from itertools import count
from random import Random

from hawser.clock import Clock
from hawser.core.base.errors import HawserError
from hawser.core.base.pacing import backoff_seconds, worth_logging
from hawser.core.link.protocol import CaptureStatus, Identity, MarkerCount
from hawser.settings import ShipSettings
from hawser.site.capture.connect import ConnectClient
from hawser.site.mysql.connection import MySQLError, MySQLPool
from hawser.site.mysql.ledger import clear_ledger
from hawser.site.mysql.markers import read_markers
from ship_agent.client import ShipClient
from ship_agent.link.http import Link, LockedOutError
from ship_agent.storage import plans
from ship_agent.storage.records import Credentials, Health, PendingRecovery
from ship_agent.storage.state import ShipState, explain_sqlite_error

log = logging.getLogger(__name__)


async def serve(settings: ShipSettings, state: ShipState, link: Link, clock: Clock) -> None:
    """Runs the client for ever. When the shore asks for a recovery, this carries it out and restarts the client."""
    requested = False
    while True:
        for failures in count(1):
            try:
                await _recover(settings, state, link, requested)
                break
            except (HawserError, sqlite3.Error) as error:
                if worth_logging(failures):
                    log.warning("the recovery waits (%d in a row): %s", failures, explain_sqlite_error(error))
                await clock.sleep(backoff_seconds(failures, settings.backoff_max_seconds, Random()))
                # From here on, the stored record says whether a recovery is under way.
                requested = False
        await ShipClient(settings, state, link, clock).run()
        requested = True


async def _recover(settings: ShipSettings, state: ShipState, link: Link, requested: bool) -> None:
    """Starts a recovery if one is `requested`, and finishes any that is under way."""
    if requested or state.get(PendingRecovery).state_id:
        await start_epoch(settings, state, link)
    if state.get(PendingRecovery).capture_due:
        await ConnectClient(settings.capture_url).restart_at_end()
        with closing(MySQLPool(settings.mysql_dsn.get_secret_value())) as pool:
            async with pool.connection() as mysql:
                await clear_ledger(mysql)
        state.put(PendingRecovery())
        log.info("the ship has recovered, in epoch %d", state.get(Credentials).epoch)


async def _count_markers(settings: ShipSettings) -> MarkerCount:
    """Returns MySQL's count of markers, which shows the shore that MySQL has not been restored to an earlier time.

    If MySQL does not answer, the count is empty, and the shore assumes that it may have been restored.
    """
    with suppress(MySQLError), closing(MySQLPool(settings.mysql_dsn.get_secret_value())) as pool:
        async with pool.connection() as mysql:
            counts, incarnation = await read_markers(mysql)
        return MarkerCount(total=sum(counts.values()), incarnation=incarnation)
    return MarkerCount()


async def start_epoch(settings: ShipSettings, state: ShipState, link: Link, code: str = "") -> Identity:
    """Gets a new epoch from the shore, and only then empties the state. With no code, the ship's token is used."""
    try:
        credentials = await link.enrol_for_new_epoch(code, await _count_markers(settings))
    except LockedOutError:
        # The shore will never accept this attempt, so it is not repeated.
        state.put(PendingRecovery(capture_due=state.get(PendingRecovery).capture_due))
        raise
    with state.transaction():
        state.delete_everything()
        state.put(credentials)
        state.put(PendingRecovery(capture_due=True))
        state.put(Health(capture=CaptureStatus(reason="Recovering: waiting for the capture to start afresh.")))
    plans.clear_cache()
    return Identity(node=credentials.node, epoch=credentials.epoch)
