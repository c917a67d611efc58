"""Applies a stream's changes in one target transaction, with its ledger row."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hawser.core.changes import Change
from hawser.core.errors import HawserError, RowFaultError
from hawser.core.plan import Plan
from hawser.core.schema import Table, TableName
from hawser.core.streams import MAIN, Hold, Outcome, Stream, Waiting
from hawser.site.catalog import Links, definition, read_links, read_tables
from hawser.site.ledger import commit_ledger, lock_ledger
from hawser.site.mysql import FOREIGN_KEY_ERRORS, MySQL, MySQLError
from hawser.site.statements import Target
from hawser.site.writes import NotAsExpectedError, Work, apply_one, apply_set

_SET_SIZE = 500
# A table's own definition is checked in every transaction. Other tables' foreign keys and its triggers are not.
_SHAPE_SECONDS = 10


class _HoldError(Exception):
    def __init__(self, rule: str, hold: Hold) -> None:
        self.rule, self.hold = rule, hold


@dataclass
class _Shape:
    definition: bytes
    table: Table
    read_at: float
    targets: dict[int, Target] = field(default_factory=dict)


class Applier:
    def __init__(self) -> None:
        self._shapes: dict[TableName, _Shape] = {}

    async def apply(
        self,
        mysql: MySQL,
        stream: Stream,
        after_seq: int,
        changes: Sequence[Change],
        plans: Mapping[int, Plan],
        waiting: Sequence[Waiting] = (),
    ) -> Outcome:
        """Applies the changes that follow `after_seq`, or gives the ledger's outcome if it stands elsewhere.

        A rule is held if it is `waiting`, or meets a failure that can be cured. The main stream goes on past it,
        and the rule's own stream stops there.
        """
        held = {item.rule: Hold(0, "") for item in waiting} if stream.name == MAIN else {}
        while True:
            last = await lock_ledger(mysql, stream)
            if last.seq != after_seq:
                await mysql.rows("ROLLBACK")
                return last
            attempt = _Attempt(mysql, self._shapes, plans, held, waiting)
            try:
                await attempt.run(changes)
            except _HoldError as error:
                await mysql.rows("ROLLBACK")
                held[error.rule] = error.hold
                continue
            stops = [hold.seq - 1 for hold in held.values() if stream.name != MAIN]
            outcome = Outcome(min(stops, default=changes[-1].seq), int(time.time() * 1000), attempt.rejected, held)
            await (commit_ledger(mysql, stream, outcome) if outcome.seq > after_seq else mysql.rows("ROLLBACK"))
            return outcome


@dataclass
class _Attempt:
    """One try at a transaction. If it fails, all that it noted goes with it."""

    mysql: MySQL
    shapes: dict[TableName, _Shape]
    plans: Mapping[int, Plan]
    held: Mapping[str, Hold]
    waiting: Sequence[Waiting]
    rejected: dict[int, str] = field(default_factory=dict)
    links: Links | None = None

    async def _target(self, plan: Plan) -> Target:
        name = plan.rule.shore_table
        # The read takes a metadata lock, so the shape holds until the commit.
        await self.mysql.rows(f"SELECT 1 FROM {name.sql} LIMIT 0")
        current = await definition(self.mysql, name)
        shape = self.shapes.get(name)
        if not shape or shape.definition != current or time.monotonic() - shape.read_at > _SHAPE_SECONDS:
            self.links = self.links or await read_links(self.mysql)
            table = (await read_tables(self.mysql, [name], self.links))[name]
            shape = self.shapes[name] = _Shape(current, table, time.monotonic())
        if plan.assignment.id not in shape.targets:
            shape.targets[plan.assignment.id] = Target(plan, shape.table)
        return shape.targets[plan.assignment.id]

    async def run(self, changes: Sequence[Change]) -> None:
        targets: dict[int, Target] = {}
        works = []
        waiting = {item.rule: item for item in self.waiting}
        for change in changes:
            plan = self.plans[change.assignment]
            rule = plan.rule
            if rule.name in self.held and change.seq >= self.held[rule.name].seq:
                if rule.name not in waiting:
                    waiting[rule.name] = Waiting(rule.name, rule.shore_table, change.seq)
                continue
            try:
                if change.assignment not in targets:
                    targets[change.assignment] = await self._target(plan)
                targets[change.assignment].admit(change)
                works.append(Work(targets[change.assignment], change))
            except RowFaultError as fault:
                self.rejected[change.seq] = str(fault)
            except HawserError as error:
                raise self._blocked(change, error) from None
        self.waiting = list(waiting.values())
        for group in self._sets(works):
            await self._apply(group)

    def _sets(self, works: Sequence[Work]) -> Iterator[list[Work]]:
        """A set ends where a row that was read ahead could have changed unseen."""
        group: list[Work] = []
        cascaded: set[TableName] = set()
        writers: dict[TableName, Target] = {}
        for work in works:
            table, touches_children = work.target.table, work.target.touches_children(work.change)
            if self.waiting:
                # Here a change could succeed out of turn, and undo or be undone by one that is held.
                self._wait_for(work, (table.name, *(table.related if touches_children else table.cascades_from)))
            previous = group[-1].target.table if group else table
            if (
                len(group) == _SET_SIZE
                or table.name in cascaded
                or (previous.triggers and previous.name != table.name)
                or writers.get(table.name, work.target) is not work.target
            ):
                yield group
                group, cascaded, writers = [], set(), {}
            if touches_children:
                cascaded.update(table.cascades_to)
            writers[table.name] = work.target
            group.append(work)
        if group:
            yield group

    async def _apply(self, group: Sequence[Work]) -> None:
        if len(group) > 1:
            await self.mysql.rows("SAVEPOINT hawser_set")
            try:
                return await apply_set(self.mysql, group)
            except (NotAsExpectedError, RowFaultError, HawserError) as error:
                if isinstance(error, MySQLError) and error.passing:
                    raise
                await self.mysql.rows("ROLLBACK TO hawser_set")
        for work in group:
            try:
                await apply_one(self.mysql, work)
            except RowFaultError as fault:
                self._wait_for(work, work.target.table.related)
                self.rejected[work.change.seq] = str(fault)
            except HawserError as error:
                if not isinstance(error, MySQLError) or not error.row_fault:
                    raise self._blocked(work.change, error) from None
                if error.code in FOREIGN_KEY_ERRORS:
                    self._wait_for(work, work.target.table.related)
                self.rejected[work.change.seq] = error.row_fault
        return None

    def _wait_for(self, work: Work, tables: Sequence[TableName]) -> None:
        """Holds a change that may depend on an earlier one that is held."""
        for other in self.waiting:
            if other.table in tables and other.seq < work.change.seq:
                reason = f'Waiting for earlier changes of rule "{other.rule}", tied to it by table or foreign key'
                raise _HoldError(work.target.plan.rule.name, Hold(work.change.seq, reason))

    def _blocked(self, change: Change, error: HawserError) -> Exception:
        if isinstance(error, MySQLError) and error.passing:
            return error
        return _HoldError(self.plans[change.assignment].rule.name, Hold(change.seq, str(error)))
