"""Which rule versions the shore makes commands under, and how it switches between them at a marker."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from uuid import uuid4

from asyncpg import Record

from hawser.core.base.errors import HawserError
from hawser.core.capture.recipients import FilterGroups, Recipient
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.mapping import shore_mapper
from hawser.core.rules.plan import Plan
from hawser.core.snapshots.healing import MAX_TARGET_EDITS
from hawser.site.capture.debezium import RowEvent
from hawser.site.capture.scan import ActivationMarker
from hawser.site.capture.table_changes import TableChange, notice_for_rule, why_unreadable
from hawser.site.capture.translator import EventDecoder, KeyReader, edited_keys
from hawser.site.mysql.catalog import lock_and_read_tables
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.markers import Marker, lock_and_read_note, write_marker
from hawser.store.db.database import Channel, Database, Session
from hawser.store.db.plans import Plans
from hawser.store.downlink import emission
from hawser.store.downlink.emission import StagedRoutes
from hawser.store.repairs import blocking
from hawser.store.snapshots import chunk_requests, snapshots


@dataclass(frozen=True, eq=False)
class Route:
    """One version of a rule, for all the ships that run it."""

    plan: Plan
    translator: EventDecoder
    parties: FilterGroups
    members: list[Recipient]
    keeper: KeyReader


@dataclass(frozen=True, eq=False)
class BlockedRoute:
    """The table no longer suits the rule, or the rule is halted for some of its ships."""

    plan: Plan
    keeper: KeyReader


@dataclass
class Routes:
    by_table: dict[TableName, list[Route | BlockedRoute]] = field(default_factory=dict)
    tables: dict[TableName, Table] = field(default_factory=dict)
    """Each as of the cursor."""
    nodes: dict[int, str] = field(default_factory=dict)
    """By assignment."""

    def is_blocked(self, plan: Plan) -> bool:
        return any(isinstance(route, BlockedRoute) for route in self.by_table.get(plan.rule.shore_table, ()))


async def _versions(session: Session, plans: Plans) -> list[tuple[Plan, Table, list[Record]]]:
    """Each that the shore runs, with its table as of the cursor and its assignments."""
    sources, _ = await emission.read_rules(session)
    found = []
    for _, group in groupby(await session.all("emitting"), itemgetter("rule", "version")):
        rows = list(group)
        plan = await plans.one(session, rows[0]["id"])
        # A table that was missing at the marker gets its true shape from the DDL that brings it back.
        found.append((plan, sources.get(plan.rule.shore_table, plan.assignment.target), rows))
    return found


async def load_routes(session: Session, plans: Plans) -> Routes:
    routes = Routes()
    for plan, table, rows in await _versions(session, plans):
        own, keeper = routes.by_table.setdefault(table.name, []), KeyReader(plan, table, "shore")
        routes.tables[table.name] = table
        routes.nodes |= {row["id"]: row["node"] for row in rows}
        ships = [
            (Recipient(row["node"], row["id"]), row["bindings"]) for row in rows if not (row["blocked"] or row["keeps"])
        ]
        if ships:
            mapper = shore_mapper(plan, table)
            parties = FilterGroups(mapper, ships)
            own.append(Route(plan, EventDecoder(mapper, parties.tests), parties, [each for each, _ in ships], keeper))
        if len(ships) < len(rows):
            own.append(BlockedRoute(plan, keeper))
    return routes


async def stage(database: Database, pool: MySQLPool) -> None:
    async with database.session() as session:
        cursor, _ = await emission.read_cursor(session)
        # A marker from before the capture's own start would never arrive.
        if not cursor.pulse or await session.value("shore_has_switched", None):
            return
    async with pool.connection() as mysql, database.session() as session:
        await mysql.rows("BEGIN")
        written = await lock_and_read_note(mysql, Marker.ACTIVATION)
        _, waiting = await emission.read_rules(session)
        if not written or written != waiting.note:
            due = await session.all("due_to_emit")
            tables = await lock_and_read_tables(
                mysql, {TableName.parse(row["source"]) for row in due if not row["running"]}
            )
            staged = StagedRoutes(
                note=uuid4().hex, assignments=[row["assignment"] for row in due], sources=list(tables.values())
            )
            await session.run("stage", staged.model_dump(mode="json"))
            await write_marker(mysql, Marker.ACTIVATION, staged.note)
        await mysql.rows("COMMIT")


async def turn(session: Session, plans: Plans, point: TableChange | ActivationMarker) -> None:
    """The caller holds every node's lock."""
    _, staged = await emission.read_rules(session)
    before = {table.name: table for _, table, _ in await _versions(session, plans)}
    renames = await emission.read_renames(session)
    change = point if isinstance(point, TableChange) else TableChange()
    if isinstance(point, TableChange):
        point.ddl.record_renames(renames)
        await session.run("set_renames", renames.model_dump(mode="json"))
    elif staged.note and staged.note == point.note:
        change = TableChange({table.name: table for table in staged.sources})
        await snapshots.unbind_stopped(session, staged.assignments)
        await session.run("set_emitting", staged.assignments, point.position)
        await session.run("stage", None)
        await session.notify(Channel.RULES, "")
        await snapshots.wake(session, None)
    await emission.set_sources(session, list(map(renames.applied_to, {**before, **change.tables}.values())))
    for plan, table, rows in await _versions(session, plans):
        reason = why_unreadable(table) or _unfit(plan, table)
        if any(row["blocked"] != reason for row in rows):
            await session.run("block_emitting", [row["id"] for row in rows], reason)
        tables = before.get(table.name, table), table
        for row in rows:
            if notice := notice_for_rule(change, plan, "shore", tables, bool(row["blocked"]), reason):
                await blocking.take_notice(session, row["node"], row["rule"], "shore", row["id"], notice)


async def note_target_edits(session: Session, plans: Plans, writes: Sequence[RowEvent]) -> None:
    """Remembers the application's writes to the targets of ship-to-shore rules, so that no healing replaces them."""
    by_table = defaultdict(list)
    for event in writes:
        by_table[str(event.table).lower()].append(event)
    rows = await session.all("shore_targets", list(by_table)) if by_table else []
    for plan in (await plans.get(session, [row["id"] for row in rows])).values():
        events = by_table[plan.rule.table.shore.lower()]
        if keys := edited_keys(plan, plan.assignment.target, "shore", events):
            await session.run("add_target_edits", plan.rule.name, chunk_requests.packed(keys), MAX_TARGET_EDITS)


def _unfit(plan: Plan, table: Table) -> str | None:
    try:
        shore_mapper(plan, table)
    except HawserError as error:
        return str(error)[:900]
    return None
