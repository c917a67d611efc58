"""The backlogs that the shore holds for ships, and their quotas."""

from __future__ import annotations

from collections.abc import Sequence

from hawser.core.link.protocol import Backlog
from hawser.core.link.quotas import rule_alarms
from hawser.core.rules.rules import Rule
from hawser.store.db import journal
from hawser.store.db.database import Session
from hawser.store.downlink import downlink_queries


async def on_shore(
    session: Session, node: str | None, rules: Sequence[str] | None = None, unsent: bool = False
) -> dict[tuple[str, str], Backlog]:
    """By node and rule: the commands that have no result, or only those that are in no parcel."""
    rows = await downlink_queries.unfinished_backlogs(session, node, rules, unsent)
    return {(row.node, row["rule"]): Backlog.model_validate({**row, "ratio": round(row["ratio"], 4)}) for row in rows}


async def review_quotas(session: Session) -> None:
    rules = {
        rule.name: rule
        for (each,) in await downlink_queries.rules_with_quotas(session)
        for rule in [Rule.model_validate(each)]
    }
    found = await on_shore(session, None, list(rules)) if rules else {}
    alarms = [
        (node, it) for (node, rule), each in found.items() for it in rule_alarms(rules[rule], each.queue_bytes, "shore")
    ]
    await journal.set_alarms(session, None, "^shore_quota_", alarms)
