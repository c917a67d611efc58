"""The shore's routes, and how its rule versions change at a stop event. See hawser/site/capture/routes.py."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from hawser.core.capture.recipients import FilterGroups, Recipient
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.mapping import shore_mapper
from hawser.core.rules.plan import Plan
from hawser.core.snapshots.healing import MAX_TARGET_EDITS
from hawser.site.capture.debezium import RowEvent
from hawser.site.capture.routes import Route, Routes
from hawser.site.capture.scan import ActivationMarker
from hawser.site.capture.table_changes import TableChange, notice_for_rule, why_unfit
from hawser.site.capture.translator import EventDecoder, edited_keys
from hawser.site.mysql.catalog import lock_and_read_tables
from hawser.site.mysql.connection import MySQL
from hawser.store.db.database import Channel, Database, Session
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import downlink_queries, emission
from hawser.store.downlink.downlink_queries import EmittingAssignment
from hawser.store.repairs import blocking, repair_queries
from hawser.store.snapshots import chunk_requests, snapshots


class RunningVersion(NamedTuple):
    """A rule version that the shore makes commands under."""

    plan: Plan
    table: Table
    """Its source table as of the cursor."""
    rows: list[EmittingAssignment]
    """A row for each ship that runs it."""
    parents: list[Table]
    """The tables of its parent chain, as of the cursor."""


async def running_versions(session: Session, plans: PlanCache) -> list[RunningVersion]:
    sources, _ = await emission.read_rules(session)
    versions = []
    for _, group in groupby(await downlink_queries.emitting(session), attrgetter("rule", "version", "parents")):
        rows = list(group)
        plan = await plans.one(session, rows[0].id)
        # A table that was missing at the marker gets its true shape from the DDL that brings it back.
        table, links = sources.get(plan.rule.shore_table, plan.assignment.target), plan.assignment.parents.shore.links
        parents = [sources.get(link.table) or Table(link.table, (), ()) for link in links]
        versions.append(RunningVersion(plan, table, rows, parents))
    return versions


class ShoreRoutes(Routes):
    """The shore's routes. A version that is blocked for only some of its ships has two, of which one is blocked."""

    def __init__(self, versions: Sequence[RunningVersion]) -> None:
        super().__init__("shore")
        self.nodes = {row.id: row.node for version in versions for row in version.rows}
        """The ship of each assignment."""
        self.ships: dict[Route, FilterGroups] = {}
        """The ships of each route that is not blocked."""
        self.nodes_of: dict[str, list[str]] = defaultdict(list)
        """The ships of each rule."""
        for plan, table, rows, parents in versions:
            self.nodes_of[plan.rule.name] += [row.node for row in rows]
            self.tables |= {parent.name: parent for parent in parents if parent.name not in self.tables}
            self.bindings_by_rule[plan.rule.name] |= {row.node: row.bindings for row in rows}
            bindings = [row.bindings for row in rows]
            if unblocked := [row for row in rows if not (row.blocked or row.keeps_keys)]:
                mapper = shore_mapper(plan, table)
                ships = FilterGroups(
                    plan.rule.name, mapper, [(Recipient(row.node, row.id), row.bindings) for row in unblocked]
                )
                self.ships[self.add(plan, table, EventDecoder(mapper, ships.tests), bindings)] = ships
            if len(unblocked) < len(rows):
                self.add(plan, table, None, bindings)

    def is_blocked(self, plan: Plan) -> bool:
        """Returns whether any route of the plan's table is blocked."""
        return any(route.decoder is None for route in self.by_table[plan.rule.shore_table])


@dataclass
class ShoreRuleStager:
    """The shore's `RuleStager`."""

    database: Database

    async def staged_note(self) -> str:
        async with self.database.session() as session:
            return (await emission.read_rules(session)).staged.note

    async def stage(self, mysql: MySQL, note: str) -> bool:
        async with self.database.session() as session:
            due = await downlink_queries.due_to_emit(session)
            new = [row for row in due if not row.running]
            new_tables = {TableName.parse(row.source_table) for row in new}
            new_tables.update(TableName(*parent) for row in new for parent in row.parent_tables)
            sources = list((await lock_and_read_tables(mysql, new_tables)).values())
            staged = emission.StagedRoutes(note=note, assignments=[row.assignment for row in due], sources=sources)
            await downlink_queries.set_staged(session, staged.model_dump(mode="json"))
        return True


async def update_rules(session: Session, plans: PlanCache, event: TableChange | ActivationMarker) -> None:
    """Stores the rules and their tables as they are after the event. The caller holds every node's lock."""
    running = await running_versions(session, plans)
    old_tables = {table.name: table for version in running for table in (*version.parents, version.table)}
    renames = await emission.read_renames(session)
    change = await _switch(session, event) if isinstance(event, ActivationMarker) else event
    change.ddl.record_renames(renames)
    await downlink_queries.set_renames(session, renames.model_dump(mode="json"))
    await emission.set_sources(session, list(map(renames.applied_to, {**old_tables, **change.tables}.values())))
    for plan, table, rows, _ in await running_versions(session, plans):
        unfit, tables = why_unfit(plan, table, "shore"), (old_tables.get(table.name, table), table)
        if any(row.blocked != unfit for row in rows):
            await downlink_queries.block_emitting(session, [row.id for row in rows], unfit)
        for row in rows:
            if notice := notice_for_rule(change, plan, "shore", tables, bool(row.blocked), unfit):
                await blocking.handle_notice(session, row.node, row.rule, "shore", row.id, notice)


async def _switch(session: Session, marker: ActivationMarker) -> TableChange:
    """Starts the staged versions if the marker is theirs, and returns the shapes that were staged with them."""
    _, staged = await emission.read_rules(session)
    if not marker.note or staged.note != marker.note:
        return TableChange()
    await snapshots.unbind_stopped(session, staged.assignments)
    await downlink_queries.set_emitting(session, staged.assignments, marker.position)
    await unstage(session)
    await snapshots.wake(session, None)
    return TableChange({table.name: table for table in staged.sources})


async def unstage(session: Session) -> None:
    """Forgets the staged versions, and has the worker check whether others are due."""
    await downlink_queries.set_staged(session, None)
    await session.notify(Channel.RULES, "")


async def record_target_edits(
    session: Session, plans: PlanCache, writes: Mapping[TableName, Sequence[RowEvent]]
) -> None:
    """Records the application's writes to the targets of ship-to-shore rules, so that no healing replaces them."""
    rows = await repair_queries.shore_targets(session, [str(table).lower() for table in writes]) if writes else []
    for plan in (await plans.get(session, rows)).values():
        events = [event for table in writes if table.folded == plan.rule.shore_table.folded for event in writes[table]]
        if keys := edited_keys(plan, plan.assignment.target, "shore", events):
            await repair_queries.add_target_edits(
                session, plan.rule.name, chunk_requests.pack_keys(keys), MAX_TARGET_EDITS
            )
