"""What is written with the fact that causes it: signals for workflows, audit entries and alerts."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

from hawser.core.operating import Alert, AuditEntry, ListQuery
from hawser.core.protocol import Alarm
from hawser.store.database import Channel, Session

Workflow = Literal["publication", "conflict", "delivery", "snapshot"]
AlertKind = Literal[
    "conflict_overdue",
    "delivery_overdue",
    "shore_capture",
    "shore_change_rejected",
    "drift",
    "rule_halted",
    "dataset_window",
    "backlog_expiry",
]


async def signal(session: Session, kind: Workflow, subjects: Iterable[object]) -> None:
    """Has each workflow look at the database, and starts it if it is not running."""
    if names := list(map(str, subjects)):
        await session.run("signal", kind, names)
        await session.notify(Channel.WORKFLOWS, "")


async def set_alert(session: Session, kind: AlertKind, node: str | None, rule: str | None, message: str | None) -> None:
    """With no message, clears it."""
    await (
        session.run("raise_alert", kind, node, rule, message)
        if message
        else session.run("clear_alert", kind, node, rule)
    )


async def set_alarms(session: Session, node: str | None, kinds: str, alarms: Sequence[tuple[str, Alarm]]) -> None:
    """Of the kinds that match that pattern, on one node or all, exactly these are then active."""
    active = {tuple(row[:3]): row["message"] for row in await session.all("active_alerts", node, kinds)}
    wanted = {(alarm.kind, where, alarm.rule): alarm.message for where, alarm in alarms if re.match(kinds, alarm.kind)}
    for place in active.keys() - wanted.keys():
        await session.run("clear_alert", *place)
    for place, message in wanted.items() - active.items():
        await session.run("raise_alert", *place, message)


async def audit_entries(session: Session, query: ListQuery) -> list[AuditEntry]:
    rows = await session.all("audit_entries", query.node, query.rule, query.before, query.limit)
    return [AuditEntry.model_validate(dict(row)) for row in rows]


async def alerts(session: Session, query: ListQuery) -> list[Alert]:
    rows = await session.all("alerts", query.node, query.rule, query.before, query.limit)
    return [Alert.model_validate(dict(row)) for row in rows]
