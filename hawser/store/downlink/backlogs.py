"""Measures the backlogs of commands that wait on the shore, and checks them against their rules' quotas."""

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
    """Returns the figures of the commands that have no result, by node and rule. None selects all nodes or rules.

    With `unsent`, it counts only the commands that are in no encoded batch yet.
    """
    return {
        (row.node, row.rule): Backlog.model_validate(row._asdict() | {"ratio": round(row.ratio, 4)})
        for row in await downlink_queries.command_backlogs(session, node, rules, unsent)
    }


async def review_quotas(session: Session) -> None:
    """Raises or clears the quota alerts of every ship's backlog on the shore."""
    definitions = await downlink_queries.rules_with_quotas(session)
    rules = {rule.name: rule for rule in map(Rule.model_validate, definitions)}
    backlogs = await on_shore(session, None, list(rules)) if rules else {}
    alarms = [
        (node, alarm)
        for (node, rule), backlog in backlogs.items()
        for alarm in rule_alarms(rules[rule], backlog.queue_bytes, "shore")
    ]
    await journal.set_alarms(session, None, "^shore_quota_", alarms)
