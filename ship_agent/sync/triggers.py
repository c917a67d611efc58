"""Keeps the warnings about the ship's triggers current. The heartbeat takes them to the shore."""

from hawser.core.apply.triggers import trigger_warnings
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.triggers import read_triggers
from ship_agent.storage.records import ActiveRules, LatestOffer, TriggerWarnings
from ship_agent.storage.state import ShipState

CHECK_SECONDS = 15


async def review_triggers(state: ShipState, pool: MySQLPool) -> bool:
    """Checks the triggers against the rules that the ship runs or is offered. Returns whether a warning has changed."""
    assignments = {*state.get(ActiveRules).rules, *state.get(LatestOffer).wanted}
    rules = {assignment: state.assignment(assignment).rule for assignment in sorted(assignments)}
    triggers, running = [], list(rules.values())
    if any(rule.written_on("ship") for rule in running):
        async with pool.connection() as mysql:
            triggers = await read_triggers(mysql)
    found = {assignment: list(trigger_warnings(rule, running, triggers, "ship")) for assignment, rule in rules.items()}
    warnings = TriggerWarnings(by_assignment={assignment: own for assignment, own in found.items() if own})
    if has_changed := warnings != state.get(TriggerWarnings):
        state.put(warnings)
    return has_changed
