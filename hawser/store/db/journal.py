"""Raises and clears alerts in the transaction that causes them, and lists alerts and audit entries."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

from hawser.core.apply.triggers import alert_for
from hawser.core.link.protocol import Alarm
from hawser.core.operator.alerts import Alert, Trouble
from hawser.core.operator.audit import AuditEntry, AuditQuery
from hawser.core.operator.operating import AlertQuery
from hawser.store.db import db_queries
from hawser.store.db.database import Session

AlertKind = Literal[
    "conflict_overdue",
    "delivery_overdue",
    "shore_capture",
    "binlog_expiring",
    "shore_change_rejected",
    "drift",
    "trigger_changed_row",
    "rule_halted",
    "dataset_window",
    "backlog_expiry",
]


async def set_alert(session: Session, kind: AlertKind, node: str | None, rule: str | None, message: str | None) -> None:
    """Raises an alert or updates its message. With no message, clears the alert."""
    if message:
        await db_queries.raise_alert(session, kind, node, rule, message)
    else:
        await db_queries.clear_alert(session, kind, node, rule)


async def note_altered_value(session: Session, node: str, rule: str, reason: str) -> None:
    """Raises the alert `trigger_changed_row` if an applier's reason says that a trigger has changed a synced value."""
    if message := alert_for(reason):
        await set_alert(session, "trigger_changed_row", node, rule, message)


async def set_alerts(
    session: Session, node: str | None, kind_pattern: str, conditions: Iterable[Trouble], only_shore: bool = False
) -> None:
    """Raises an alert for each condition, and clears the node's other alerts, or everyone's if `node` is None.

    Alerts and conditions whose kind does not match the regular expression `kind_pattern` are ignored. With
    `only_shore`, so are the alerts of all nodes.
    """
    stored = await db_queries.active_alerts(session, node, kind_pattern)
    active = {
        (alert.kind, alert.node, alert.rule): alert.message for alert in stored if not (only_shore and alert.node)
    }
    wanted = {
        (condition.kind, condition.node, condition.rule): condition.message
        for condition in conditions
        if re.match(kind_pattern, condition.kind)
    }
    for kind, alert_node, rule in active.keys() - wanted.keys():
        await db_queries.clear_alert(session, kind, alert_node, rule)
    for (kind, alert_node, rule), message in wanted.items() - active.items():
        await db_queries.raise_alert(session, kind, alert_node, rule, message)


async def set_alarms(
    session: Session, node: str | None, kind_pattern: str, alarms: Sequence[tuple[str, Alarm]]
) -> None:
    """Does the same as `set_alerts` for alarms, each of which is paired with the node that it is about."""
    conditions = (
        Trouble(kind=alarm.kind, node=alarm_node, rule=alarm.rule, message=alarm.message)
        for alarm_node, alarm in alarms
    )
    await set_alerts(session, node, kind_pattern, conditions)


async def audit_entries(session: Session, query: AuditQuery) -> list[AuditEntry]:
    return await db_queries.audit_entries(
        session, query.node, query.rule, query.actor, query.action, query.before, query.after, query.limit
    )


async def alerts(session: Session, query: AlertQuery) -> list[Alert]:
    return await db_queries.alerts(session, query.node, query.rule, query.kind, query.active, query.before, query.limit)
