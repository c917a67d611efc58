"""Lets intake catch up before children are applied, so that it has reported the parents' keys that were reused.

After a restart, the applier could otherwise be far ahead of intake. To wait before every child would cost each one the
capture's latency, and would stop them all while the capture is down. So the check is made only every few seconds, and
the applier goes on if it fails.
"""

import asyncio

from hawser.core.apply.streams import ApplyBatch
from hawser.core.base.errors import HawserError
from hawser.core.rows.changes import Operation
from hawser.core.rules.rules import End
from hawser.site.apply.peer_state import PeerState
from hawser.site.mysql.connection import MySQLError

_AFTER_SUCCESS_SECONDS = 2
_AFTER_FAILURE_SECONDS = 30


class IntakeCheck:
    """Remembers when the next check is due."""

    def __init__(self, end: End) -> None:
        self._end: End = end
        self._due_at: float | None = None

    async def before(self, batch: ApplyBatch, peer: PeerState) -> None:
        """Waits for intake if a check is due, and the batch may give a row a parent that this end writes."""
        now = asyncio.get_running_loop().time
        if self._due_at is not None and now() < self._due_at:
            return
        written = {change.assignment for change in batch.changes if change.operation < Operation.DELETE}
        parents = {name for assignment in written for name in batch.plans[assignment].assignment.target.parents}
        running = await peer.running_plans() if parents else ()
        if not any(
            plan.tracks_writes and plan.rule.sent_by(self._end) and plan.rule.shore_table in parents for plan in running
        ):
            return
        try:
            await peer.wait_for_intake()
            self._due_at = now() + _AFTER_SUCCESS_SECONDS
        except HawserError as error:
            if isinstance(error, MySQLError) and error.is_transient:
                raise
            self._due_at = now() + _AFTER_FAILURE_SECONDS
