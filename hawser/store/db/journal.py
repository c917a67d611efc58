"""Alerts and audit entries, which are written in the transaction that causes them."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

from hawser.core.link.protocol import Alarm
from hawser.core.operator.alerts import Alert, Trouble
from hawser.core.operator.audit import AuditEntry, AuditQuery
from hawser.core.operator.operating import AlertQuery
from hawser.store.db.database import Session

AlertKind = Literal[
    "conflict_overdue",
    "delivery_overdue",
    "shore_capture",
    "binlog_expiring",
    "shore_change_rejected",
    "drift",
    "rule_halted",
    "dataset_window",
    "backlog_expiry",
]


async def set_alert(session: Session, kind: AlertKind, node: str | None, rule: str | None, message: str | None) -> None:
    """With no message, clears it."""
    await (
        session.run("raise_alert", kind, node, rule, message)
        if message
        else session.run("clear_alert", kind, node, rule)
    )


async def set_alerts(session: Session, node: str | None, kinds: str, troubles: Iterable[Trouble]) -> None:
    """Of the kinds that match that pattern, on one node or all, exactly these are then active."""
    active = {tuple(row[:3]): row["message"] for row in await session.all("active_alerts", node, kinds)}
    wanted = {(each.kind, each.node, each.rule): each.message for each in troubles if re.match(kinds, each.kind)}
    await session.run_many("clear_alert", active.keys() - wanted.keys())
    await session.run_many("raise_alert", [(*place, message) for place, message in wanted.items() - active.items()])


async def set_alarms(session: Session, node: str | None, kinds: str, alarms: Sequence[tuple[str, Alarm]]) -> None:
    troubles = (Trouble(kind=it.kind, node=where, rule=it.rule, message=it.message) for where, it in alarms)
    await set_alerts(session, node, kinds, troubles)


async def audit_entries(session: Session, query: AuditQuery) -> list[AuditEntry]:
    filters = query.node, query.rule, query.actor, query.action, query.before, query.after, query.limit
    return [AuditEntry.model_validate(dict(row)) for row in await session.all("audit_entries", *filters)]


async def alerts(session: Session, query: AlertQuery) -> list[Alert]:
    rows = await session.all("alerts", query.node, query.rule, query.kind, query.active, query.before, query.limit)
    return [Alert.model_validate(dict(row)) for row in rows]
