"""Which active rules read which table, and how that changes at a turning point."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgpack

from hawser.core.messages.control import NoticeKind, NoticeMessage
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.checks import unfit_on_ship
from hawser.core.rules.mapping import Mapper
from hawser.core.rules.plan import Plan
from hawser.core.rules.renames import ColumnRenames
from hawser.core.snapshots.healing import MAX_TARGET_EDITS
from hawser.site.capture.debezium import RowEvent
from hawser.site.capture.scan import ActivationMarker
from hawser.site.capture.table_changes import TableChange, notice_for_rule, why_unreadable
from hawser.site.capture.translator import EventDecoder, KeyReader, edited_keys
from ship_agent.storage import queries
from ship_agent.storage.records import ActiveRules, StagedRules
from ship_agent.storage.state import ShipState


@dataclass(frozen=True, eq=False)
class Route:
    assignment: int
    rule: str
    translator: EventDecoder
    keeper: KeyReader


@dataclass(frozen=True, eq=False)
class BlockedRoute:
    """The table no longer suits the rule, or the rule is halted."""

    assignment: int
    rule: str
    keeper: KeyReader


@dataclass
class Routes:
    by_table: defaultdict[TableName, list[Route | BlockedRoute]] = field(default_factory=lambda: defaultdict(list))
    tables: dict[TableName, Table] = field(default_factory=dict)
    """Each as of the cursor."""
    targets: list[tuple[Plan, Table]] = field(default_factory=list)
    """Of the shore-to-ship rules."""


def _active_rules(state: ShipState) -> ActiveRules:
    """A rule may have started before the ship knew that its server has its table's name in lower case."""
    active = state.get(ActiveRules)
    for identifier, rule in active.rules.items():
        rule.source = replace(rule.source, name=state.assignment(identifier).rule.ship_table)
    return active


def load_routes(state: ShipState) -> Routes:
    routes, active = Routes(), _active_rules(state)
    for identifier, rule in sorted(active.rules.items()):
        plan, source = Plan(state.assignment(identifier)), rule.source
        if not plan.rule.sent_by("ship"):
            routes.targets.append((plan, source))
            continue
        routes.tables[source.name], keeper = source, KeyReader(plan, source, "ship")
        if identifier in active.blocked:
            routes.by_table[source.name].append(BlockedRoute(identifier, plan.rule.name, keeper))
        else:
            mapper = Mapper(plan, source, "ship")
            translator = EventDecoder(mapper, (*mapper.filter.tests, *mapper.owner_filter.tests))
            routes.by_table[source.name].append(Route(identifier, plan.rule.name, translator, keeper))
    return routes


def note_target_edits(state: ShipState, routes: Routes, writes: Sequence[RowEvent]) -> None:
    """Remembers the application's writes to the targets of shore-to-ship rules, so that no healing replaces them."""
    by_table = defaultdict(list)
    for event in writes:
        by_table[event.table].append(event)
    for plan, table in (each for each in routes.targets if each[1].name in by_table):
        for key in edited_keys(plan, table, "ship", by_table[table.name]):
            queries.put_target_edit(state, plan.rule.name, msgpack.packb(key))
        queries.delete_old_target_edits(state, MAX_TARGET_EDITS)


def turn(state: ShipState, point: TableChange | ActivationMarker) -> dict[int, NoticeMessage]:
    """Gives what the shore must be told, by assignment."""
    active = _active_rules(state)
    was_unfit = {state.assignment(each).rule.name for each in active.unfit}
    halts = {state.assignment(each).rule.name: reason for each, reason in active.halted.items()}
    renames, before = state.get(ColumnRenames), {identifier: rule.source for identifier, rule in active.rules.items()}
    if isinstance(point, ActivationMarker):
        active, point = _switch(state, active, point)
    point.ddl.record_renames(renames)
    state.put(renames)
    active.unfit, active.halted, notices = {}, {}, {}
    for identifier, rule in active.rules.items():
        assignment = state.assignment(identifier)
        rule.source = renames.applied_to(point.tables.get(rule.source.name, rule.source))
        if not assignment.rule.sent_by("ship"):
            continue
        name, tables = assignment.rule.name, (before.get(identifier, rule.source), rule.source)
        if reason := why_unreadable(rule.source) or unfit_on_ship(assignment, rule.source):
            active.unfit[identifier] = reason
        if notice := notice_for_rule(point, Plan(assignment), "ship", tables, name in was_unfit, reason):
            notices[identifier] = notice
        if notice and notice.kind == NoticeKind.HALTED:
            halts[name] = f"{notice.reason}. Its changes are kept back until the shore has compared the ends"
        if name in halts:
            active.halted[identifier] = halts[name]
    state.put(active)
    return notices


def _switch(state: ShipState, active: ActiveRules, marker: ActivationMarker) -> tuple[ActiveRules, TableChange]:
    """Gives the rules that run from that marker on. A new one brings its table's shape for all that read it."""
    if not marker.note or (staged := state.get(StagedRules)).note != marker.note:
        return active, TableChange()
    new = [rule for identifier, rule in staged.rules.rules.items() if identifier not in active.rules]
    for rule in new:
        rule.position = marker.position
    rules = {identifier: active.rules.get(identifier, rule) for identifier, rule in staged.rules.rules.items()}
    state.put(StagedRules())
    return staged.rules.model_copy(update={"rules": rules}), TableChange({it.source.name: it.source for it in new})


def resume(state: ShipState, assignment: int) -> bool:
    """Gives whether it was halted."""
    active = state.get(ActiveRules)
    if halted := assignment in active.halted:
        del active.halted[assignment]
        state.put(active)
    return halted
