"""Raises and clears the alerts that follow from how things stand, and keeps track of what the webhook has heard."""

from datetime import timedelta

from asyncpg import Record

from hawser.core.apply.streams import PARKED_PREFIX
from hawser.core.base.errors import Problem, full_stop
from hawser.core.base.units import plural
from hawser.core.link.restore_detection import FAULT_REASONS
from hawser.core.operator.alerts import Notification, Trouble
from hawser.store.db import journal
from hawser.store.db.database import Session
from hawser.store.operator import operator_queries

REVIEW_SECONDS = 5
STANDING = (
    "silent_ship",
    "capture_stalled",
    "rule_blocked",
    "rejections",
    "certificate_expiring",
    "state_copied",
    "shore_restored",
)
_CERTIFICATE_NOTICE = timedelta(days=30)
_CLEARED_KEPT = timedelta(days=90)
_FAILURES_IN_A_ROW = 3
_AT_ONCE = 100


def _message(row: Record) -> str:
    text = row["text"]
    match row["kind"]:
        case "silent_ship":
            return f"Last seen {row['at']:%Y-%m-%d %H:%M} UTC."
        case "state_copied" | "shore_restored":
            return FAULT_REASONS[text]
        case "rejections":
            return full_stop(f"{plural(row['count'], 'change')} rejected, the last because {text}")
        case "certificate_expiring":
            return f"The certificate of the {text} expires {row['at']:%Y-%m-%d %H:%M} UTC."
    return full_stop(text or " ".join(str(Problem(**each)) for each in row["problems"] or ()) or "No reason is known")


async def review(session: Session, silent_after: timedelta) -> None:
    if await operator_queries.take_turn(session, "alerts", timedelta(seconds=REVIEW_SECONDS - 1)):
        rows = await operator_queries.standing_troubles(
            session, silent_after, _CERTIFICATE_NOTICE, _FAILURES_IN_A_ROW, PARKED_PREFIX
        )
        troubles = [Trouble(kind=it.kind, node=it["node"], rule=it["rule"], message=_message(it)) for it in rows]
        await journal.set_alerts(session, None, f"^({'|'.join(STANDING)})$", troubles)
        await operator_queries.drop_old_alerts(session, _CLEARED_KEPT)


async def claim(session: Session, longest_wait: timedelta) -> list[Notification]:
    """Those that are due. Unless `confirm` follows, they come due again, later each time."""
    rows = await operator_queries.claim_alerts(session, longest_wait, _AT_ONCE)
    return sorted((Notification.model_validate(dict(row)) for row in rows), key=lambda each: each.id)


async def confirm(session: Session, told: Notification, repeat_after: timedelta) -> None:
    await operator_queries.confirm_alert(session, told.id, told.active, repeat_after)
