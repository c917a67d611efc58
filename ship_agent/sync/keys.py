"""Keeps checking that the ship generates only its own keys. See hawser/site/capture/key_checks.py."""

from hawser.core.base.findings import Finding
from hawser.core.capture.cursor import Cursor
from hawser.core.link.key_report import KeyReport
from hawser.site.capture import key_checks
from hawser.site.capture.key_checks import generated_key, interleaves
from hawser.site.mysql.connection import MySQLPool
from ship_agent.storage import plans
from ship_agent.storage.records import ActiveRules, Credentials, LatestOffer
from ship_agent.storage.state import ShipState


async def review_keys(state: ShipState, pool: MySQLPool) -> bool:
    """Checks the ship's MySQL and stores the result. Returns whether the alarms have changed."""
    share, last, report = state.get(LatestOffer).key_share, state.get(KeyReport), KeyReport()
    running = [(plans.plan(state, it).rule, rule.source) for it, rule in state.get(ActiveRules).rules.items() if share]
    columns = {rule.name: generated for rule, table in running if (generated := generated_key(rule, table, "ship"))}
    if share and columns:
        node, strays = state.get(Credentials).node, state.get(Cursor).stray_keys
        async with pool.connection() as mysql:
            report = await key_checks.review(mysql, node, share, columns, strays, last)
    if report != last:
        state.put(report)
    return report.alarms != last.alarms


async def ship_key_findings(state: ShipState, mysql_dsn: str) -> list[Finding]:
    """Returns `doctor`'s findings on the ship's keys, if it runs or is offered a rule that needs them interleaved."""
    offer = state.get(LatestOffer)
    rules = (state.assignment(it).rule for it in (*offer.wanted, *state.get(ActiveRules).rules))
    if not (offer.key_share and any(map(interleaves, rules))):
        return []
    node = state.get(Credentials).node
    return await key_checks.key_findings(mysql_dsn, node, offer.key_share, state.get(KeyReport).alarms)
