"""Routes say which rule versions read which source table. This module has them, and the way in which they switch.

To switch, an end *stages* its next rules under a random note, and writes that note to the activation marker. The staged
rules take effect when intake reads the marker, so each write is read under exactly one set of rules.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol
from uuid import uuid4

from hawser.core.rows.interleaving import SHORE_OFFSET, KeyShare
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.plan import Plan
from hawser.core.rules.related.chain import ParentChain
from hawser.core.rules.rules import End
from hawser.site.capture.key_checks import generated_key
from hawser.site.capture.translator import EventDecoder, KeyReader
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.markers import Marker, lock_and_read_note, write_marker


@dataclass(frozen=True, eq=False)
class Route:
    """One rule version that reads a source table. On the shore, it serves all the ships that run that version."""

    plan: Plan
    rule: str
    assignment: int
    """The assignment that its changes name. The shore's have 0, since each ship's own is put in when they are sent."""
    key_reader: KeyReader
    decoder: EventDecoder | None
    """None while the route is *blocked*: the table no longer suits the rule, or it is halted. Only keys are read."""
    chain: ParentChain
    bindings: Sequence[Mapping[str, str]]
    """The attributes of each ship that the route serves."""
    interleaved: int | None = None
    """The position in the key of the AUTO_INCREMENT column that this end must keep within its share, if any."""


class Routes:
    """The routes of one end, as of intake's cursor. Each end adds what else it needs to know about its rules."""

    def __init__(self, end: End) -> None:
        self.end: End = end
        self.relays = end == "shore"
        """Whether the applier's writes make changes too. The shore passes one ship's changes on to the others."""
        self.by_table: defaultdict[TableName, list[Route]] = defaultdict(list)
        self.tables: dict[TableName, Table] = {}
        self.bindings_by_rule: defaultdict[str, dict[str, Mapping[str, str]]] = defaultdict(dict)
        """On the shore, the attributes of each ship that runs a rule, by its name."""
        self.key_share: KeyShare | None = KeyShare(offset=SHORE_OFFSET) if end == "shore" else None

    def add(
        self, plan: Plan, table: Table, decoder: EventDecoder | None, bindings: Sequence[Mapping[str, str]] = ()
    ) -> Route:
        """Adds a route, by default for the plan's own ship. The caller adds its tracked parents to `tables`."""
        self.tables[table.name] = table
        assignment = plan.assignment.id if self.end == "ship" else 0
        generated = generated_key(plan.rule, table, self.end)
        names = (item.name_on(self.end) or "" for item in plan.column_rules[: plan.key_width])
        positions = (at for at, name in enumerate(names) if generated and table.find(name) == generated.column)
        interleaved = next(positions, None)
        key_reader, chain = KeyReader(plan, table, self.end), plan.assignment.parents.on(self.end)
        ships = bindings or [plan.assignment.bindings]
        route = Route(plan, plan.rule.name, assignment, key_reader, decoder, chain, ships, interleaved)
        self.by_table[table.name].append(route)
        return route


class RuleStager(Protocol):
    """Stores the rules that an end is to run next."""

    async def staged_note(self) -> str:
        """Returns the note of the rules that are staged, or "" if none are."""

    async def stage(self, mysql: MySQL, note: str) -> bool:
        """Locks and reads the new rules' tables, and stages the rules. Returns False if nothing would change."""


async def request_switch(pool: MySQLPool, stager: RuleStager) -> None:
    """Stages the next rules and writes their marker, unless intake has yet to read the marker of earlier ones.

    The tables stay locked until the marker commits, so their staged shapes are valid at its place in the binlog.
    """
    async with pool.connection() as mysql:
        await mysql.rows("BEGIN")
        written = await lock_and_read_note(mysql, Marker.ACTIVATION)
        is_pending = written and written == await stager.staged_note()
        if not is_pending and await stager.stage(mysql, note := uuid4().hex):
            await write_marker(mysql, Marker.ACTIVATION, note)
        await mysql.rows("COMMIT")
