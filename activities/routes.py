"""Which rule versions the shore makes commands under, and how it switches between them at a marker."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from uuid import uuid4

from hawser.core.audience import Member, Parties
from hawser.core.errors import HawserError
from hawser.core.mapping import shore_mapper
from hawser.core.plan import Plan
from hawser.core.schema import TableName
from hawser.site import debezium
from hawser.site.catalog import hold_shapes
from hawser.site.debezium import Altered, RowDecoder
from hawser.site.markers import Marker, last_note, write_marker
from hawser.site.mysql import MySQLPool
from hawser.site.scan import Activation
from hawser.site.translator import Translator
from hawser.store import emission
from hawser.store.assignments import Plans
from hawser.store.database import Channel, Database, Session
from hawser.store.emission import Staged


@dataclass(frozen=True, eq=False)
class Route:
    """One version of a rule, for all the ships that run it."""

    plan: Plan
    translator: Translator
    parties: Parties


@dataclass(frozen=True, eq=False)
class BrokenRoute:
    """DDL has left the table unfit for the rule."""

    plan: Plan
    reason: str
    key: RowDecoder


Routes = dict[TableName, list[Route | BrokenRoute]]


async def load_routes(session: Session, plans: Plans) -> Routes:
    sources, _ = await emission.read_rules(session)
    routes: Routes = defaultdict(list)
    for _, group in groupby(await session.all("emitting"), itemgetter("rule", "version")):
        rows = list(group)
        plan, reason = await plans.one(session, rows[0]["id"]), None
        # A table that was missing at the marker gets its true shape from the DDL that brings it back.
        table = sources.get(plan.rule.shore_table, plan.assignment.target)
        try:
            mapper = shore_mapper(plan, table)
            parties = Parties(mapper, [(Member(row["node"], row["id"]), row["bindings"]) for row in rows])
            routes[table.name].append(Route(plan, Translator(mapper, parties.tests), parties))
        except HawserError as error:
            reason = str(error)[:900]
            key = RowDecoder([table[name] for name in table.key if table.find(name)])
            routes[table.name].append(BrokenRoute(plan, reason, key))
        if any(row["blocked"] != reason for row in rows):
            await session.run("block_emitting", [row["id"] for row in rows], reason)
    return dict(routes)


async def stage(database: Database, pool: MySQLPool) -> None:
    async with database.session() as session:
        cursor, _ = await emission.read_cursor(session)
        # A marker from before the capture's own start would never arrive.
        if not cursor.pulse or await session.value("shore_has_switched", None):
            return
    async with pool.connection() as mysql, database.session() as session:
        await mysql.rows("BEGIN")
        written = await last_note(mysql, Marker.ACTIVATION)
        _, waiting = await emission.read_rules(session)
        if not written or written != waiting.note:
            due = await session.all("due_to_emit")
            tables = await hold_shapes(mysql, {TableName.parse(row["source"]) for row in due if not row["running"]})
            staged = Staged(
                note=uuid4().hex, assignments=[row["assignment"] for row in due], sources=list(tables.values())
            )
            await session.run("stage", staged.model_dump(mode="json"))
            await write_marker(mysql, Marker.ACTIVATION, staged.note)
        await mysql.rows("COMMIT")


async def turn(session: Session, routes: Routes, event: Altered | Activation) -> None:
    sources, staged = await emission.read_rules(session)
    sources = {name: sources.get(name, each[0].plan.assignment.target) for name, each in routes.items()}
    if isinstance(event, Altered):
        sources |= {name: debezium.reshape(table, event) for name, table in sources.items() if name in event.tables}
    elif staged.note and staged.note == event.note:
        sources |= {table.name: table for table in staged.sources}
        await session.run("set_emitting", staged.assignments)
        await session.run("stage", None)
        await session.notify(Channel.RULES, "")
    await emission.set_sources(session, sources.values())
