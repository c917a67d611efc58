"""Raises and clears the alerts that follow from the stored state, and tracks which alerts the webhook has received."""

from datetime import timedelta

from hawser.core.apply.streams import PARKED_PREFIX
from hawser.core.base.errors import Problem, full_stop
from hawser.core.base.units import plural
from hawser.core.link.restore_detection import FAULT_REASONS
from hawser.core.operator.alerts import Notification, Trouble
from hawser.store.db import journal
from hawser.store.db.database import Session
from hawser.store.operator import operator_queries
from hawser.store.operator.operator_queries import AlertConditionRow

REVIEW_SECONDS = 5
REVIEWED_KINDS = (
    "silent_ship",
    "capture_stalled",
    "rule_blocked",
    "rejections",
    "certificate_expiring",
    "state_copied",
    "shore_restored",
)
"""The kinds of alert that `review` raises and clears."""
_CERTIFICATE_NOTICE = timedelta(days=30)
_CLEARED_RETENTION = timedelta(days=90)
_FAILURES_TO_ALERT = 3
"""A stream counts as blocked after this many failures in a row."""
_MAX_NOTIFICATIONS = 100


def _message(row: AlertConditionRow) -> str:
    match row.kind:
        case "silent_ship":
            return f"Last seen {row.at:%Y-%m-%d %H:%M} UTC."
        case "state_copied" | "shore_restored":
            assert row.text is not None
            return FAULT_REASONS[row.text]
        case "rejections":
            return full_stop(f"{plural(row.rejected, 'change')} rejected, the last because {row.text}")
        case "certificate_expiring":
            return f"The certificate of the {row.text} expires {row.at:%Y-%m-%d %H:%M} UTC."
    reason = row.text or " ".join(str(Problem(**problem)) for problem in row.problems or ())
    return full_stop(reason or "No reason is known")


async def review(session: Session, silent_after: timedelta) -> None:
    """Updates the alerts of `REVIEWED_KINDS` and deletes old alerts, unless another worker has just done so."""
    if not await operator_queries.claim_period(session, "alerts", timedelta(seconds=REVIEW_SECONDS - 1)):
        return
    rows = await operator_queries.current_alert_conditions(
        session, silent_after, _CERTIFICATE_NOTICE, _FAILURES_TO_ALERT, PARKED_PREFIX
    )
    conditions = [Trouble(kind=row.kind, node=row.node, rule=row.rule, message=_message(row)) for row in rows]
    await journal.set_alerts(session, None, f"^({'|'.join(REVIEWED_KINDS)})$", conditions)
    await operator_queries.delete_old_alerts(session, _CLEARED_RETENTION)


async def claim_notifications(session: Session, longest_wait: timedelta) -> list[Notification]:
    """Returns the notifications that are due. Until it is confirmed, each comes due again after a growing wait."""
    due = await operator_queries.claim_due_alerts(session, longest_wait, _MAX_NOTIFICATIONS)
    return sorted(due, key=lambda notification: notification.id)


async def confirm_notification(session: Session, notification: Notification, repeat_after: timedelta) -> None:
    """Records that the webhook has received a notification, and schedules a reminder if the alert is still active."""
    await operator_queries.mark_alert_notified(session, notification.id, notification.active, repeat_after)
