"""Alerts and audit entries, which are written in the transaction that causes them."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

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
    "rule_halted",
    "dataset_window",
    "backlog_expiry",
]


async def set_alert(session: Session, kind: AlertKind, node: str | None, rule: str | None, message: str | None) -> None:
    """With no message, clears it."""
    await (
        db_queries.raise_alert(session, kind, node, rule, message)
        if message
        else db_queries.clear_alert(session, kind, node, rule)
    )


async def set_alerts(session: Session, node: str | None, kinds: str, troubles: Iterable[Trouble]) -> None:
    """Of the kinds that match that pattern, on one node or all, exactly these are then active."""
    active = {tuple(row[:3]): row.message for row in await db_queries.active_alerts(session, node, kinds)}
    wanted = {(each.kind, each.node, each.rule): each.message for each in troubles if re.match(kinds, each.kind)}
    for place in active.keys() - wanted.keys():
        await db_queries.clear_alert(session, *place)
    for place, message in wanted.items() - active.items():
        await db_queries.raise_alert(session, *place, message)


async def set_alarms(session: Session, node: str | None, kinds: str, alarms: Sequence[tuple[str, Alarm]]) -> None:
    troubles = (Trouble(kind=it.kind, node=where, rule=it.rule, message=it.message) for where, it in alarms)
    await set_alerts(session, node, kinds, troubles)


async def audit_entries(session: Session, query: AuditQuery) -> list[AuditEntry]:
    filters = query.node, query.rule, query.actor, query.action, query.before, query.after, query.limit
    return [AuditEntry.model_validate(dict(row)) for row in await db_queries.audit_entries(session, *filters)]


async def alerts(session: Session, query: AlertQuery) -> list[Alert]:
    rows = await db_queries.alerts(session, query.node, query.rule, query.kind, query.active, query.before, query.limit)
    return [Alert.model_validate(dict(row)) for row in rows]
