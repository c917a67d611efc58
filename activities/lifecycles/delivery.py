"""The activities of the Delivery workflow. The applier records results as they arrive, and these follow them."""

from activities.lifecycles.definitions import implements
from hawser.core.base.errors import NotFoundError
from hawser.core.base.units import format_duration
from hawser.store.db import journal
from hawser.store.db.database import Database
from hawser.store.downlink import downlink_queries
from workflows.delivery import (
    ADVANCE_CHECKPOINT,
    DELETE_ANSWERED_COMMANDS,
    FINISH_DELIVERY,
    SET_OVERDUE_ALERT,
    DeliveryView,
    OverdueAlert,
)


class DeliveryActivities:
    """Each step commits alone. Of two ships that finish together, the later therefore sees both, and deletes."""

    def __init__(self, database: Database, overdue_seconds: float) -> None:
        self._database, self._overdue_seconds = database, overdue_seconds

    @implements(ADVANCE_CHECKPOINT)
    async def advance_checkpoint(self, node: str) -> DeliveryView:
        async with self._database.session() as session:
            row = await downlink_queries.advance_delivery(session, node)
        if row is None:
            raise NotFoundError(f"There is no node {node}.")
        waited_seconds = row.waited_seconds
        return DeliveryView(
            emitted=row.emitted or 0,
            received=row.received,
            checkpoint=row.checkpoint,
            overdue_in_seconds=None if waited_seconds is None else max(0.0, self._overdue_seconds - waited_seconds),
            is_alerted=row.is_alerted,
            emitted_at=row.emitted_at,
            received_at=row.received_at,
            answered_at=row.answered_at,
        )

    @implements(DELETE_ANSWERED_COMMANDS)
    async def delete_answered_commands(self, node: str) -> None:
        async with self._database.session() as session:
            await downlink_queries.clean_up_commands(session, node)

    @implements(SET_OVERDUE_ALERT)
    async def set_overdue_alert(self, alert: OverdueAlert) -> None:
        limit = format_duration(self._overdue_seconds)
        message = f"A command has had no result for over {limit}. It is kept until it has one."
        async with self._database.session() as session:
            await journal.set_alert(session, "delivery_overdue", alert.node, None, message if alert.is_active else None)

    @implements(FINISH_DELIVERY)
    async def finish_delivery(self, node: str) -> None:
        async with self._database.session() as session:
            await downlink_queries.stop_following(session, node)
