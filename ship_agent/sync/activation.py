"""Checks the rules that the shore has offered against the ship's live schema, and stages those that pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hawser.core.base.errors import Problem, UnfitTableError
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.checks import check_on_ship, check_overlap, missing_table, unencodable_filter
from hawser.core.rules.mapping import Mapper
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.policies import index_flaws
from hawser.core.rules.renames import ColumnRenames
from hawser.core.rules.row_keys import own_key_problems
from hawser.site.capture.connect import captures_database
from hawser.site.capture.key_checks import problems_on_ship
from hawser.site.mysql.catalog import lock_and_read_tables, visible_tables
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.parents import parent_scope
from hawser.site.mysql.text import can_compare
from ship_agent.storage.records import ActiveRule, ActiveRules, Credentials, GaugeReadings, LatestOffer, StagedRules
from ship_agent.storage.state import ShipState


@dataclass
class ShipRuleStager:
    """The ship's `RuleStager`. A version that the ship refuses leaves the rule's earlier version running."""

    state: ShipState
    capture_settings: Mapping[str, str]

    async def staged_note(self) -> str:
        return self.state.get(StagedRules).note

    async def stage(self, mysql: MySQL, note: str) -> bool:
        offer, active = self.state.get(LatestOffer), self.state.get(ActiveRules)
        running = {assignment.rule.name: assignment for assignment in map(self.state.assignment, active.rules)}
        wanted = list(map(self.state.assignment, offer.wanted))
        new = [assignment for assignment in wanted if assignment.id not in active.rules]
        live = await lock_and_read_tables(mysql, {name for assignment in new for name in _tables_of(assignment)})
        tables = {name: self.state.get(ColumnRenames).applied_to(table) for name, table in live.items()}
        problems = {item.id: await self._check(mysql, item, tables, item.rule.name in running) for item in new}
        refused = {assignment: found for assignment, found in problems.items() if found}
        staying = _refuse_dependents(new, running, tables, refused)
        if (offer.revision, refused) == (active.revision, active.refused):
            return False
        rules = {
            assignment.id: active.rules.get(assignment.id) or ActiveRule(source=tables[assignment.rule.ship_table])
            for assignment in (*wanted, *staying)
            if assignment.id not in refused
        }
        self.state.put(StagedRules(note=note, rules=ActiveRules(revision=offer.revision, rules=rules, refused=refused)))
        return True

    async def _check(
        self, mysql: MySQL, assignment: Assignment, tables: Mapping[TableName, Table], is_running: bool
    ) -> list[Problem]:
        """Returns why the ship cannot run a new version. `is_running` says whether it runs an earlier one."""
        rule, node = assignment.rule, self.state.get(Credentials).node
        alarms = [alarm for alarm in self.state.get(GaugeReadings).alarms if alarm.action == "refuse_rules"]
        if alarms and not is_running:
            return [Problem(rule.name, (), f"is new, and {node} takes no new rule. {alarms[0].message}")]
        if (table := tables.get(rule.ship_table)) is None:
            return [missing_table(rule, rule.ship_table, node, await visible_tables(mysql))]
        if rule.sent_by("ship") and not captures_database(self.capture_settings, rule.ship_table.database):
            message = f"reads {rule.ship_table}, which {node} does not capture. Add its database to HAWSER_DATABASES."
            return [Problem(rule.name, ("table",), message)]
        offered = (self.state.assignment(wanted).rule for wanted in self.state.get(LatestOffer).wanted)
        return (
            check_on_ship(assignment, table, node)
            or list(own_key_problems(rule, table, offered, "ship", node))
            or [Problem(rule.name, *flaw) for flaw in index_flaws(rule, table, "ship", node)]
            or _check_parents(assignment, table, tables, node)
            or await _check_filter(mysql, assignment, table, node)
            or await problems_on_ship(mysql, rule, table, node, self.state.get(LatestOffer).key_share)
        )


def _tables_of(assignment: Assignment) -> list[TableName]:
    return [assignment.rule.ship_table, *(link.table for link in assignment.parents.ship.links)]


def _check_parents(assignment: Assignment, table: Table, tables: Mapping[TableName, Table], node: str) -> list[Problem]:
    """Checks that the ship's tables have what a following rule needs in order to find its parents."""
    rule, (_, *names) = assignment.rule, _tables_of(assignment)
    try:
        if missing := [name for name in names if name not in tables]:
            raise UnfitTableError(f"There is no table {missing[0]}")
        parent_scope(Plan(assignment), table, "ship", [tables[name] for name in names])
    except UnfitTableError as error:
        return [Problem(rule.name, ("follows",), f"cannot follow its parents on {node}. {error}.")]
    return []


def _refuse_followers(new: Sequence[Assignment], refused: dict[int, list[Problem]]) -> None:
    """Also refuses each new version that follows a refused one, whose scope it would otherwise run ahead of."""
    names = {item.rule.name for item in new if item.id in refused}
    followers = {
        item.id: [Problem(item.rule.name, ("follows",), f'follows rule "{follows.rule}", which the ship has refused.')]
        for item in new
        if item.id not in refused and (follows := item.rule.follows) and follows.rule in names
    }
    if followers:
        refused |= followers
        _refuse_followers(new, refused)


async def _check_filter(mysql: MySQL, assignment: Assignment, table: Table, node: str) -> list[Problem]:
    tests = Mapper(Plan(assignment), table, "ship").filter.tests if assignment.rule.sent_by("ship") else ()
    return [] if await can_compare(mysql, tests) else [unencodable_filter(assignment.rule, node)]


def _refuse_dependents(
    new: Sequence[Assignment],
    running: Mapping[str, Assignment],
    tables: Mapping[TableName, Table],
    refused: dict[int, list[Problem]],
) -> list[Assignment]:
    """Returns the earlier versions that stay because of a refusal, and also refuses the new ones that overlap them.

    The shore has kept the wanted rules apart from each other, but not from such a version. Each refusal also extends
    to the rules that follow the refused one.
    """
    _refuse_followers(new, refused)
    staying = [running[item.rule.name] for item in new if item.id in refused and item.rule.name in running]
    staying_rules = [assignment.rule for assignment in staying]
    overlaps = {
        item.id: problems
        for item in new
        if item.id not in refused
        if (problems := check_overlap(item.rule, staying_rules, tables[item.rule.ship_table].find))
    }
    refused |= overlaps
    return _refuse_dependents(new, running, tables, refused) if overlaps else staying
