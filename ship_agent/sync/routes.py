"""The ship's routes, and how its active rules change at a stop event. See hawser/site/capture/routes.py."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import msgpack

from hawser.core.apply import cascades
from hawser.core.messages.control import NoticeKind, NoticeMessage
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.mapping import Mapper
from hawser.core.rules.plan import Plan
from hawser.core.rules.renames import ColumnRenames
from hawser.core.snapshots.healing import MAX_TARGET_EDITS
from hawser.site.capture.debezium import RowEvent
from hawser.site.capture.routes import Routes
from hawser.site.capture.scan import ActivationMarker
from hawser.site.capture.table_changes import TableChange, notice_for_rule, why_unfit
from hawser.site.capture.translator import EventDecoder, edited_keys
from ship_agent.storage import plans, queries
from ship_agent.storage.records import ActiveRules, StagedRules
from ship_agent.storage.state import ShipState


class ShipRoutes(Routes):
    """The routes of the ship's active rules, loaded from its state."""

    def __init__(self, state: ShipState) -> None:
        super().__init__("ship")
        self._state, self.related_rules = state, cache(self._find_related_rules)
        self._targets: list[tuple[Plan, Table]] = []
        """The shore-to-ship rules, each with its table."""
        active = _active_rules(state)
        for assignment, rule in sorted(active.rules.items()):
            plan = plans.plan(state, assignment)
            if not plan.rule.sent_by("ship"):
                self._targets.append((plan, rule.source))
            elif assignment in active.blocked:
                self.add(plan, rule.source, decoder=None)
            else:
                mapper = Mapper(plan, rule.source, "ship")
                self.add(plan, rule.source, EventDecoder(mapper, (*mapper.filter.tests, *mapper.owner_filter.tests)))

    def _find_related_rules(self, assignment: int, operation: int) -> list[str]:
        """Returns the rules whose `seen` a change of that assignment and operation carries."""
        plan = plans.plan(self._state, assignment)
        return cascades.related_rules(plan, operation, plans.current(self._state).values())

    def record_target_edits(self, writes: Mapping[TableName, Sequence[RowEvent]]) -> None:
        """Records the application's writes to the targets of shore-to-ship rules, so that no healing replaces them."""
        for plan, table in ((plan, table) for plan, table in self._targets if table.name in writes):
            for key in edited_keys(plan, table, "ship", writes[table.name]):
                queries.put_target_edit(self._state, plan.rule.name, msgpack.packb(key))
            queries.delete_old_target_edits(self._state, MAX_TARGET_EDITS)


def _active_rules(state: ShipState) -> ActiveRules:
    """Returns the active rules, with their tables named as the server does. A rule may be older than that knowledge."""
    active = state.get(ActiveRules)
    for assignment, rule in active.rules.items():
        rule.source = replace(rule.source, name=plans.plan(state, assignment).rule.ship_table)
    return active


def update_rules(state: ShipState, event: TableChange | ActivationMarker) -> dict[int, NoticeMessage]:
    """Stores the rules and their tables as they are after the event. Returns the shore's notices, by assignment."""
    old, renames = _active_rules(state), state.get(ColumnRenames)
    active, change = _switch(state, event) if isinstance(event, ActivationMarker) else (_active_rules(state), event)
    change.ddl.record_renames(renames)
    # A new version inherits these from the version that it replaces, so they go by the rule's name.
    was_unfit = {plans.plan(state, assignment).rule.name for assignment in old.unfit}
    halts = {plans.plan(state, assignment).rule.name: reason for assignment, reason in old.halted.items()}
    active.unfit, active.halted, notices = {}, {}, {}
    for assignment, rule in active.rules.items():
        plan = plans.plan(state, assignment)
        rule.source = renames.applied_to(change.tables.get(rule.source.name, rule.source))
        if not plan.rule.sent_by("ship"):
            continue
        name, tables = plan.rule.name, (old.rules.get(assignment, rule).source, rule.source)
        if unfit := why_unfit(plan, rule.source, "ship"):
            active.unfit[assignment] = unfit
        if notice := notice_for_rule(change, plan, "ship", tables, name in was_unfit, unfit):
            notices[assignment] = notice
        if notice and notice.kind == NoticeKind.HALTED:
            halts[name] = f"{notice.reason}. Its changes are kept back until the shore has compared the ends"
        if name in halts:
            active.halted[assignment] = halts[name]
    state.put(renames)
    state.put(active)
    return notices


def _switch(state: ShipState, marker: ActivationMarker) -> tuple[ActiveRules, TableChange]:
    """Returns the rules that run from the marker on. A new one brings its table's shape for all that read the table."""
    active, staged = _active_rules(state), state.get(StagedRules)
    if not marker.note or staged.note != marker.note:
        return active, TableChange()
    new = [rule for assignment, rule in staged.rules.rules.items() if assignment not in active.rules]
    for rule in new:
        rule.position = marker.position
    staged.rules.rules = {key: active.rules.get(key, rule) for key, rule in staged.rules.rules.items()}
    state.put(StagedRules())
    return staged.rules, TableChange({rule.source.name: rule.source for rule in new})


def end_halt(state: ShipState, assignment: int) -> bool:
    """Lets an assignment run again, and returns whether it was halted."""
    active = state.get(ActiveRules)
    if was_halted := active.halted.pop(assignment, None) is not None:
        state.put(active)
    return was_halted
