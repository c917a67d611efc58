"""Checks offered rules against the live schema, and switches to them at a marker."""

from collections.abc import Mapping
from uuid import uuid4

from hawser.core.base.errors import Problem
from hawser.core.capture.cursor import Cursor
from hawser.core.rows.schema import Table
from hawser.core.rules.checks import check_on_ship, check_overlap, missing_table, unencodable_filter
from hawser.core.rules.mapping import Mapper
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.policies import index_flaws
from hawser.core.rules.renames import ColumnRenames
from hawser.site.capture.connect import ConnectClient, captures_database
from hawser.site.mysql.catalog import lock_and_read_tables, visible_tables
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.markers import Marker, lock_and_read_note, write_marker
from hawser.site.mysql.text import can_compare
from ship_agent.storage.records import ActiveRule, ActiveRules, Credentials, GaugeReadings, LatestOffer, StagedRules
from ship_agent.storage.state import ShipState


async def activate(state: ShipState, pool: MySQLPool, connect: ConnectClient) -> None:
    """A refused version leaves the rule's earlier one running, and is tried again on each call."""
    offer, active = state.get(LatestOffer), state.get(ActiveRules)
    if offer.revision == active.revision and not active.refused:
        return
    if not state.get(Cursor).pulse:
        # A marker from before the capture's own start would never arrive.
        return
    capture = await connect.settings()
    async with pool.connection() as mysql:
        # Shapes are read under locks that last until the marker commits, so they hold at the marker.
        await mysql.rows("BEGIN")
        written = await lock_and_read_note(mysql, Marker.ACTIVATION)
        if not written or written != state.get(StagedRules).note:
            active = state.get(ActiveRules)
            chosen = await _choose(state, mysql, offer, active, capture)
            if (chosen.revision, chosen.refused) != (active.revision, active.refused):
                staged = StagedRules(note=uuid4().hex, rules=chosen)
                state.put(staged)
                await write_marker(mysql, Marker.ACTIVATION, staged.note)
        await mysql.rows("COMMIT")


async def _choose(
    state: ShipState, mysql: MySQL, offer: LatestOffer, active: ActiveRules, capture: Mapping[str, str]
) -> ActiveRules:
    node = state.get(Credentials).node
    running = {assignment.rule.name: assignment for assignment in map(state.assignment, active.rules)}
    wanted = [state.assignment(identifier) for identifier in offer.wanted]
    fresh = [assignment for assignment in wanted if assignment.id not in active.rules]
    live = await lock_and_read_tables(mysql, {assignment.rule.ship_table for assignment in fresh})
    tables = {name: state.get(ColumnRenames).applied_to(table) for name, table in live.items()}
    refused, full = {}, [alarm for alarm in state.get(GaugeReadings).alarms if alarm.action == "refuse_rules"]
    for assignment in fresh:
        rule = assignment.rule
        if full and rule.name not in running:
            problems = [Problem(rule.name, (), f"is new, and {node} takes no new rule. {full[0].message}")]
        elif rule.ship_table not in tables:
            problems = [missing_table(rule, rule.ship_table, node, await visible_tables(mysql))]
        elif rule.sent_by("ship") and not captures_database(capture, rule.ship_table.database):
            message = f"reads {rule.ship_table}, which {node} does not capture. Add its database to HAWSER_DATABASES."
            problems = [Problem(rule.name, ("table",), message)]
        else:
            table = tables[rule.ship_table]
            problems = check_on_ship(assignment, table, node)
            problems = problems or [Problem(rule.name, *each) for each in index_flaws(rule, table, "ship", node)]
            problems = problems or await _check_filter(mysql, assignment, table, node)
        if problems:
            refused[assignment.id] = problems
    # The shore has kept the wanted rules apart, but not from an earlier version that stays because of a refusal.
    while True:
        staying = [running[each.rule.name] for each in fresh if each.id in refused and each.rule.name in running]
        others = [assignment.rule for assignment in staying]
        clashes = {
            each.id: problems
            for each in fresh
            if each.id not in refused
            and (problems := check_overlap(each.rule, others, tables[each.rule.ship_table].find))
        }
        if not clashes:
            break
        refused |= clashes
    rules = {
        each.id: active.rules.get(each.id) or ActiveRule(source=tables[each.rule.ship_table])
        for each in (*wanted, *staying)
        if each.id not in refused
    }
    return ActiveRules(revision=offer.revision, rules=rules, refused=refused)


async def _check_filter(mysql: MySQL, assignment: Assignment, table: Table, node: str) -> list[Problem]:
    tests = Mapper(Plan(assignment), table, "ship").filter.tests if assignment.rule.sent_by("ship") else ()
    return [] if await can_compare(mysql, tests) else [unencodable_filter(assignment.rule, node)]
