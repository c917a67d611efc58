"""The activity of the Delivery workflow. Results are recorded as they arrive; this moves the checkpoint past them."""

from temporalio import activity

from hawser.core.base.units import format_duration
from hawser.store.db import journal
from hawser.store.db.database import Database
from workflows.signatures import ADVANCE_DELIVERY, Standing

_LOOK_ANYWAY_SECONDS = 3600.0


class Delivering:
    def __init__(self, database: Database, overdue_seconds: float) -> None:
        self._database, self._overdue_seconds = database, overdue_seconds

    @activity.defn(name=ADVANCE_DELIVERY)
    async def advance(self, node: str) -> Standing:
        # Each statement commits alone: of two ships that finish together, the later then sees both and cleans up.
        async with self._database.session() as session:
            row = await session.one("advance_delivery", node)
            received, checkpoint, waited_seconds, emitted = row or (0, 0, None, 0)
            await session.run("clean_up_commands", node)
            overdue = waited_seconds is not None and waited_seconds >= self._overdue_seconds
            limit = format_duration(self._overdue_seconds)
            message = f"A command has had no result for over {limit}. It is kept until it has one."
            await journal.set_alert(session, "delivery_overdue", node, None, message if overdue else None)
            if waited_seconds is None:
                await session.run("stop_following", node)
                return Standing(node, [], "delivered", f"Every command up to {checkpoint:,} has its result.", None)
        state, verb = ("received", "answer") if received > checkpoint else ("emitted", "fetch")
        sentence = f"Waiting for {node} to {verb} its commands from {checkpoint + 1:,} on; the latest is {emitted:,}."
        due_in = _LOOK_ANYWAY_SECONDS if overdue else self._overdue_seconds - waited_seconds
        return Standing(node, [], "overdue" if overdue else state, sentence, max(1, min(_LOOK_ANYWAY_SECONDS, due_in)))
