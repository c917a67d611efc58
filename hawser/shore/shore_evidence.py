"""Keeps the shore's side of conflicts' evidence current, for their workflows and for the person who decides."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain

from hawser.core.base.errors import HawserError, UnfitTableError, full_stop
from hawser.core.conflicts.evidence import Evidence, ObservedRow, PostponedChange
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.conflicts.states import State
from hawser.core.rows.changes import SHORE
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.renames import ColumnRenames
from hawser.logs import describe_error
from hawser.site.apply.references import RelatedRow, RelatedRowFinder, find_rival
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.markers import wait_for_intake
from hawser.site.mysql.shapes import CachedShape, ReadRenames, TableBinder
from hawser.site.mysql.statements import TargetTable
from hawser.store.conflicts import conflict_queries, conflicts
from hawser.store.db.database import Session, StoreUnavailableError
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import downlink_queries, emission
from hawser.store.snapshots import chunk_requests

Sessions = Callable[[], AbstractAsyncContextManager[Session]]
_MAX_FAILURE_CHARS = 1000


class ConflictFailedError(HawserError):
    """A step has failed at one conflict. The original error is its `__cause__`."""

    def __init__(self, conflict: int, message: str) -> None:
        super().__init__(message)
        self.conflict = conflict


@contextmanager
def blaming(conflict: ConflictRecord) -> Iterator[None]:
    """Attributes a failure to this conflict, unless it is another's already, or PostgreSQL is down."""
    try:
        yield
    except (ConflictFailedError, StoreUnavailableError):
        raise
    except Exception as error:
        raise ConflictFailedError(conflict.id, full_stop(describe_error(error)[:_MAX_FAILURE_CHARS])) from error


async def wait_for_shore_intake(sessions: Sessions, pool: MySQLPool) -> None:
    """Returns once the shore's intake has read every write that has committed, or raises."""

    async def passed_fence() -> int:
        async with sessions() as session:
            return await downlink_queries.shore_fence(session)

    await wait_for_intake(pool, passed_fence)


def shore_renames(sessions: Sessions) -> ReadRenames:
    """Returns a function that reads the shore's record of its renamed columns."""

    async def read() -> ColumnRenames:
        async with sessions() as session:
            return await emission.read_renames(session)

    return read


async def kept_by_ship(session: Session, node: str, rows: Sequence[RelatedRow], gaps: bool) -> list[RelatedRow]:
    """Returns the rows to whose keys the ship has made a change that waits for a catch-up, or with `gaps` may have."""
    rules, keys = [row.plan.rule.name for row in rows], chunk_requests.pack_keys(row.key for row in rows)
    return [rows[number - 1] for number in await conflict_queries.kept_keys(session, node, rules, keys, gaps)]


@dataclass
class _ShoreReading:
    """What one reading of the shore's MySQL has found for one conflict."""

    conflict: ConflictRecord
    shore: ObservedRow
    target: TargetTable | None = None
    """None on a one-way rule from the shore, whose rows are read with no lock."""
    is_outside_scope: bool = False
    fault: str | None = None
    parents: tuple[RelatedRow, ...] = ()
    """The rows that a postponed change refers to."""
    shore_parents: tuple[bytes, ...] = ()
    has_parents: bool = False
    has_unsure_parent: bool = False
    """Both ends have written to a parent's key, and the ship's change waits for a catch-up."""
    still_rivals: bool = True
    """The two rows of a conflict over a unique key still have the same value in it."""


@dataclass
class ShoreRowReader:
    """Reads the shore's rows into the evidence of one node's conflicts.

    Both sources of sessions may return the caller's own open transaction.
    """

    sessions: Sessions
    transactions: Sessions
    pool: MySQLPool
    plans: PlanCache
    shapes: dict[TableName, CachedShape]

    async def outdated(self, candidates: Sequence[ConflictRecord]) -> list[ConflictRecord]:
        """Returns the undecided conflicts whose evidence may differ from the shore's row."""
        undecided = [conflict for conflict in candidates if conflict.undecided]
        written: set[int] = set()
        if tracked := {conflict.id for conflict in undecided if _is_tracked(conflict)}:
            async with self.sessions() as session:
                written = set(await conflict_queries.outdated_among(session, sorted(tracked)))
        return [conflict for conflict in undecided if conflict.id in written or conflict.id not in tracked]

    async def refresh(self, undecided: Sequence[ConflictRecord]) -> set[int]:
        """Reads the rows into the evidence, and returns the ids of the conflicts whose revision that has raised."""
        if not undecided:
            return set()
        try:
            readings = await self._read(undecided)
        except ConflictFailedError as error:
            if not isinstance(error.__cause__, UnfitTableError):
                raise
            readings = await self._read(await self._follow_rule(undecided))
        async with self.transactions() as session:
            latest = await conflicts.lock_all(session, self.plans, list(readings))
            return {it.id for it in latest if await _record(session, it, readings[it.id])}

    async def _follow_rule(self, undecided: Sequence[ConflictRecord]) -> list[ConflictRecord]:
        """Moves conflicts to the running version of their rule, since their own no longer suits the shore's table."""
        async with self.transactions() as session:
            latest = await conflicts.lock_all(session, self.plans, [conflict.id for conflict in undecided])
            for conflict in latest:
                if conflict.undecided and await conflicts.follow_rule(session, self.plans, conflict):
                    await conflicts.save(session, conflict)
            return latest

    async def _read(self, undecided: Sequence[ConflictRecord]) -> dict[int, _ShoreReading]:
        """Reads under the rows' locks, so that the last write that intake then knows is the one that made each row."""
        with blaming(undecided[0]):
            async with self.pool.connection() as mysql:
                await mysql.rows("BEGIN")
                shapes = TableBinder(mysql, "shore", self.shapes, shore_renames(self.sessions))
                readings = {conflict.id: await self._lock_row(shapes, conflict) for conflict in undecided}
                two_way = [reading for reading in readings.values() if reading.conflict.plan.rule.two_way]
                await self._add_last_writes(two_way)
                # A missing row has no lock, so the last write may be an insert that came after it was read.
                appeared = [
                    it.conflict
                    for it in two_way
                    if it.shore.row is None and it.target and await it.target.lock(mysql, [it.conflict.shore_key])
                ]
                await mysql.rows("ROLLBACK")
        return readings | await self._read(appeared) if appeared else readings

    async def _lock_row(self, shapes: TableBinder, conflict: ConflictRecord) -> _ShoreReading:
        with blaming(conflict):
            table = await shapes.bind(conflict.plan)
            if not isinstance(table, TargetTable):
                row, fault = await table.read(shapes.mysql, conflict.shore_key)
                return _ShoreReading(conflict, ObservedRow(row, SHORE), fault=fault)
            rows = await table.lock(shapes.mysql, [conflict.shore_key])
            reading = _ShoreReading(conflict, ObservedRow(next(iter(rows), None), SHORE), table)
            reading.is_outside_scope = not await table.in_scope(shapes.mysql, rows)
            await self._add_relatives(reading, shapes, table)
            await self._add_shore_parents(reading, shapes, table)
            return reading

    async def _add_relatives(self, reading: _ShoreReading, shapes: TableBinder, target: TargetTable) -> None:
        conflict, evidence = reading.conflict, reading.conflict.evidence
        ship_row: Row | None = evidence.ship.row if evidence.ship else None
        if evidence.rival:
            rival = await find_rival(shapes, conflict.plan, ship_row) if ship_row else None
            reading.still_rivals = rival == evidence.rival
        elif evidence.postponed and (row := ship_row if evidence.postponed.end == "ship" else reading.shore.row):
            async with self.sessions() as session:
                references = RelatedRowFinder(shapes, await self.plans.running(session, conflict.node))
            keys = [key for key in target.table.foreign_keys if references.plans_on(key.parent)]
            found = [
                await references.parents(target, key, [row]) for key in keys if target.literals_of(key.columns, [row])
            ]
            reading.parents, reading.has_parents = tuple(chain(*found)), bool(found) and all(found)

    async def _add_shore_parents(self, reading: _ShoreReading, shapes: TableBinder, target: TargetTable) -> None:
        """Adds the parents of a shore's row that a verdict could send to the ship beside the ship's own record."""
        conflict, row = reading.conflict, reading.shore.row
        may_be_two = conflict.evidence._replace(shore=reading.shore).two_records
        if row and may_be_two and target.table.foreign_keys and not reading.is_outside_scope:
            async with self.sessions() as session:
                references = RelatedRowFinder(shapes, await self.plans.running(session, conflict.node))
            reading.shore_parents = tuple(await references.parent_identities(target, row))

    async def _add_last_writes(self, readings: Sequence[_ShoreReading]) -> None:
        """Adds who has last written each row of a two-way rule, and when, once intake has caught up."""
        if not readings:
            return
        node = readings[0].conflict.node
        await wait_for_shore_intake(self.sessions, self.pool)
        async with self.sessions() as session:
            rows = await conflict_queries.last_writes(
                session, node, [reading.conflict.shore_identity for reading in readings]
            )
            last_writes = {row.key: row for row in rows}
            for reading in readings:
                if write := last_writes.get(reading.conflict.shore_identity):
                    reading.shore = ObservedRow(reading.shore.row, write.origin, write.committed_ms, write.seq)
                # A conflict from a healing waits for the parents' healing instead, which shows what the ship wrote.
                gaps = not reading.conflict.evidence.uncaptured_on
                if kept := reading.parents and await kept_by_ship(session, node, reading.parents, gaps):
                    writes = await conflict_queries.last_writes(session, node, [parent.identity for parent in kept])
                    reading.has_unsure_parent = bool(writes)


def _is_tracked(conflict: ConflictRecord) -> bool:
    """Tells whether intake reports every write that could outdate the evidence. It tracks a two-way rule's own key."""
    evidence = conflict.evidence
    if evidence.shore is None or evidence.rival or not conflict.plan.rule.two_way:
        return False
    # Another record may have taken the key of a missing parent.
    return not (evidence.postponed and evidence.postponed.end == "ship" and not evidence.postponed.has_parents)


async def _record(session: Session, latest: ConflictRecord, reading: _ShoreReading) -> bool:
    """Saves a reading as the conflict's evidence, and tells whether that has raised its revision."""
    before = latest.evidence
    # Whoever has changed these meanwhile has read later, or has asked for another reading.
    is_same = _basis(before) == _basis(reading.conflict.evidence)
    if not (latest.undecided and latest.plan.columns == reading.conflict.plan.columns and is_same):
        return False
    if not reading.still_rivals:
        await _separate(session, latest)
        return True
    is_new = _is_new(latest, reading.shore)
    latest.evidence = _with_reading(before, reading)
    latest.revision += is_new
    if latest.evidence != before:
        await conflicts.save(session, latest)
    return is_new


def _basis(evidence: Evidence) -> tuple[object, ...]:
    """Returns what a reading rests on. Whether two rows are still a pair also depends on the ship's."""
    return evidence.shore, evidence.rival, evidence.rival and evidence.ship_seq, evidence.parent_resets


def _is_new(conflict: ConflictRecord, read: ObservedRow) -> bool:
    """Tells whether a reading is new evidence. The first is, only if a person may have looked without it."""
    if (earlier := conflict.evidence.shore) is None:
        return conflict.state == State.AWAITING_MANUAL
    return read.seq > conflict.evidence.shore_seq or bool(conflict.plan.changed(earlier.row, read.row))


def _with_reading(evidence: Evidence, reading: _ShoreReading) -> Evidence:
    obstacle, postponed = evidence.obstacle, evidence.postponed
    if reading.fault:
        obstacle = f"The shore's row cannot be sent: {reading.fault}."
    if postponed:
        parents = tuple(sorted({*postponed.parents, *(parent.identity for parent in reading.parents)}))
        postponed = postponed._replace(parents=parents, has_parents=reading.has_parents)
        if postponed.end == "ship" and any(parent.out_of_scope for parent in reading.parents):
            obstacle = obstacle or conflicts.OUTSIDE_PARENT
        if postponed.end == "ship" and reading.has_unsure_parent:
            obstacle = obstacle or conflicts.UNSURE_PARENT
    return evidence._replace(
        shore=reading.shore,
        shore_seq=reading.shore.seq,
        outside_scope=reading.is_outside_scope,
        shore_parents=reading.shore_parents,
        obstacle=obstacle,
        postponed=postponed,
    )


async def _separate(session: Session, conflict: ConflictRecord) -> None:
    """Splits a conflict whose two rows no longer share a unique key.

    The ship has set the shore's row aside, so that row needs a conflict of its own.
    """
    if rival := await conflicts.unpair(session, conflict):
        postponed = PostponedChange("shore", None, duplicate=True)
        evidence = Evidence(ObservedRow(None, conflict.node), ship_seq=conflict.evidence.ship_seq, postponed=postponed)
        own = conflicts.new(conflict.node, conflict.epoch, conflict.plan, rival.identity, rival.key, evidence)
        await conflicts.add(session, own, await conflicts.raise_barrier(session, conflict.node))
