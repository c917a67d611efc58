"""Keeps the shore's side of a conflict's evidence current, for the workflow and for the person who decides."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from hawser.core.base.errors import UnfitTableError
from hawser.core.conflicts.evidence import Evidence, Postponed, Version
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.conflicts.states import State
from hawser.core.rows.changes import SHORE
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.renames import Renames
from hawser.site.apply.references import References, Relative, find_rival
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.markers import catch_up
from hawser.site.mysql.shapes import ReadRenames, Shape, Shapes
from hawser.site.mysql.statements import Target
from hawser.store.conflicts import conflicts
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.downlink import emission
from hawser.store.snapshots import chunk_requests

Sessions = Callable[[], AbstractAsyncContextManager[Session]]


async def catch_up_shore(sessions: Sessions, pool: MySQLPool) -> None:
    """Returns once the shore's intake knows every write that has committed, or raises."""

    async def passed() -> int:
        async with sessions() as session:
            return int(await session.value("shore_fence"))

    await catch_up(pool, passed)


def shore_renames(sessions: Sessions) -> ReadRenames:
    async def read() -> Renames:
        async with sessions() as session:
            return await emission.read_renames(session)

    return read


async def kept_by_ship(session: Session, node: str, rows: Sequence[Relative], gaps: bool) -> list[Relative]:
    """Gives the rows to whose keys the ship has made a change that waits for a catch-up, or with `gaps` may have."""
    rules, keys = [each.plan.rule.name for each in rows], chunk_requests.packed(each.key for each in rows)
    return [rows[number - 1] for (number,) in await session.all("kept_keys", node, rules, keys, gaps)]


class _Reading(NamedTuple):
    shore: Version
    foreign: bool = False
    fault: str | None = None
    parents: tuple[Relative, ...] = ()
    """Those of a postponed change."""
    has_parents: bool = False
    has_unsure_parent: bool = False
    """Both ends have written to its key, and the ship's change waits for a catch-up."""
    still_rivals: bool = True


@dataclass
class Examiner:
    """Each of its two sources of sessions may give the caller's own open transaction."""

    sessions: Sessions
    transactions: Sessions
    pool: MySQLPool
    plans: Plans
    shapes: dict[TableName, Shape]

    async def is_due(self, case: ConflictRecord) -> bool:
        """Whether the shore's row may differ from the evidence. Only a two-way rule's own key is tracked."""
        if not case.undecided:
            return False
        evidence = case.evidence
        if evidence.shore is None or evidence.rival or not case.plan.rule.two_way:
            return True
        if evidence.postponed and evidence.postponed.end == "ship" and not evidence.postponed.has_parents:
            # Another record may have taken the key of a missing parent.
            return True
        async with self.sessions() as session:
            return bool(await session.value("is_outdated", case.id))

    async def examine(self, case: ConflictRecord) -> bool:
        """Reads the shore's row into the evidence. Gives whether that has raised the revision."""
        try:
            reading = await self._read(case)
        except UnfitTableError:
            reading = await self._read(case := await self._follow_rule(case))
        async with self.transactions() as session:
            latest = await conflicts.lock(session, self.plans, case.id)
            before = latest.evidence
            # Whoever has changed these meanwhile has read later, or has asked for another reading.
            is_same = _basis(before) == _basis(case.evidence)
            if not (latest.undecided and latest.plan.columns == case.plan.columns and is_same):
                return False
            if not reading.still_rivals:
                await _separate(session, latest)
                return True
            is_news = _is_news(latest, reading.shore)
            latest.evidence = _with_reading(before, reading)
            latest.revision += is_news
            if latest.evidence != before:
                await conflicts.save(session, latest)
            return is_news

    async def _follow_rule(self, case: ConflictRecord) -> ConflictRecord:
        """Moves the conflict to the running version of its rule, since its own no longer suits the shore's table."""
        async with self.transactions() as session:
            latest = await conflicts.lock(session, self.plans, case.id)
            if latest.undecided and await conflicts.follow_rule(session, self.plans, latest):
                await conflicts.save(session, latest)
            return latest

    async def _read(self, case: ConflictRecord) -> _Reading:
        """Under the row's lock, so that the last write that intake then knows is the one that made the row."""
        plan, key, written = case.plan, case.shore_key, Version(None, SHORE)
        async with self.pool.connection() as mysql:
            await mysql.rows("BEGIN")
            shapes = Shapes(mysql, "shore", self.shapes, shore_renames(self.sessions))
            if isinstance(bound := await shapes.bind(plan), Target):
                rows = await bound.lock(mysql, [key])
                reading = _Reading(written._replace(row=next(iter(rows), None)), not await bound.in_scope(mysql, rows))
                reading = await self._with_relatives(reading, case, shapes, bound)
            else:
                row, fault = await bound.read(mysql, key)
                reading = _Reading(written._replace(row=row), fault=fault)
            if plan.rule.two_way:
                await catch_up_shore(self.sessions, self.pool)
                async with self.sessions() as session:
                    for _, seq, origin, at in await session.all("last_writes", case.node, [case.shore_identity]):
                        reading = reading._replace(shore=Version(reading.shore.row, origin, at, seq))
                    # A conflict from a healing waits for the parents' healing instead, which shows what the ship wrote.
                    gaps = not case.evidence.unseen
                    if kept := reading.parents and await kept_by_ship(session, case.node, reading.parents, gaps):
                        writes = await session.all("last_writes", case.node, [each.identity for each in kept])
                        reading = reading._replace(has_unsure_parent=bool(writes))
            # A missing row has no lock, so the last write may be an insert that came after it was read.
            is_missing = plan.rule.two_way and reading.shore.row is None
            has_appeared = is_missing and isinstance(bound, Target) and await bound.lock(mysql, [key])
            await mysql.rows("ROLLBACK")
        return await self._read(case) if has_appeared else reading

    async def _with_relatives(
        self, reading: _Reading, case: ConflictRecord, shapes: Shapes, target: Target
    ) -> _Reading:
        evidence = case.evidence
        ship: Row | None = evidence.ship and evidence.ship.row
        if evidence.rival:
            return reading._replace(
                still_rivals=bool(ship) and await find_rival(shapes, case.plan, ship or ()) == evidence.rival
            )
        postponed = evidence.postponed
        if not postponed or not (row := ship if postponed.end == "ship" else reading.shore.row):
            return reading
        async with self.sessions() as session:
            references = References(shapes, await self.plans.running(session, case.node))
        keys = [key for key in target.table.foreign_keys if references.plans_on(key.parent)]
        found = [await references.parents(target, key, [row]) for key in keys if target.spelled(key.columns, [row])]
        return reading._replace(parents=tuple(chain(*found)), has_parents=bool(found) and all(found))


def _basis(evidence: Evidence) -> tuple[object, ...]:
    """Gives what a reading rests on. Whether two rows are still a pair also depends on the ship's."""
    return evidence.shore, evidence.rival, evidence.rival and evidence.ship_seq


def _is_news(case: ConflictRecord, read: Version) -> bool:
    """The first reading is news only if a person may have looked at the conflict without it."""
    if (known := case.evidence.shore) is None:
        return case.state == State.AWAITING_MANUAL
    return read.seq > case.evidence.shore_seq or bool(case.plan.changed(known.row, read.row))


def _with_reading(evidence: Evidence, reading: _Reading) -> Evidence:
    obstacle, postponed = evidence.obstacle, evidence.postponed
    if reading.fault:
        obstacle = f"The shore's row cannot be sent: {reading.fault}."
    if postponed:
        parents = tuple(sorted({*postponed.parents, *(it.identity for it in reading.parents)}))
        postponed = postponed._replace(parents=parents, has_parents=reading.has_parents)
        if postponed.end == "ship" and any(it.out_of_scope for it in reading.parents):
            obstacle = obstacle or "It refers to a row that is outside the ship's scope on the shore."
        if postponed.end == "ship" and reading.has_unsure_parent:
            obstacle = obstacle or conflicts.UNSURE_PARENT
    return evidence._replace(
        shore=reading.shore,
        shore_seq=reading.shore.seq,
        foreign_row=reading.foreign,
        obstacle=obstacle,
        postponed=postponed,
    )


async def _separate(session: Session, case: ConflictRecord) -> None:
    """The two rows no longer share a unique key. The ship has set the shore's aside, so that needs a conflict too."""
    if rival := await conflicts.unpair(session, case):
        evidence = Evidence(
            Version(None, case.node), ship_seq=case.evidence.ship_seq, postponed=Postponed("shore", None, True)
        )
        own = conflicts.new(case.node, case.epoch, case.plan, rival.identity, rival.key, evidence)
        await conflicts.add(session, own, await conflicts.raise_barrier(session, case.node))
