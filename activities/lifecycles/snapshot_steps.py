"""What each step of the Snapshot workflow does to the stored snapshot and its chunk requests."""

from datetime import UTC, datetime, timedelta
from typing import Self

from hawser.core.apply.tolerance import added_positions
from hawser.core.base.units import parse_seconds, plural
from hawser.core.messages.chunks import ChunkRequest, KeyRange, Mode
from hawser.core.rules.dataset import slide_seconds
from hawser.core.rules.plan import Plan
from hawser.core.rules.versions import RequiredLoad
from hawser.core.snapshots import range_diff
from hawser.core.snapshots.healing import Healing
from hawser.core.snapshots.phases import next_phase
from hawser.core.snapshots.precedence import awaited_by, healing_child, released_by
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord, SnapshotStatus
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.repairs import blocking, halts, repair_selection
from hawser.store.snapshots import chunk_requests, snapshot_queries, snapshots

_BETWEEN_PASSES = timedelta(seconds=2)
_KEYS_AT_ONCE = 10 * range_diff.KEYS_PER_REQUEST


class SnapshotSteps:
    """The steps of one snapshot under one plan, inside a transaction that holds the node's lock."""

    def __init__(self, session: Session, snapshot: SnapshotRecord, plan: Plan) -> None:
        self._session, self._snapshot, self._plan, self._now = session, snapshot, plan, datetime.now(UTC)
        self.must_wait = False

    @classmethod
    async def bind(cls, session: Session, plans: PlanCache, snapshot: SnapshotRecord) -> Self | None:
        """Binds the snapshot to the rule version that both ends run, and returns None if they have none in common.

        Under another version than before it starts over, which costs only digests.
        """
        row = await snapshot_queries.runnable(session, snapshot.node, snapshot.rule, snapshot.since)
        if snapshot.assignment not in (None, row and row.id):
            await snapshots.start_over(session, snapshot)
        is_newly_bound = row and snapshot.assignment != row.id
        snapshot.assignment = row.id if row else None
        if row is None:
            return None
        plan = await plans.one(session, row.id)
        if is_newly_bound and snapshot.purpose == Purpose.CATCH_UP:
            await blocking.allow_for_new_key(session, snapshot, await plans.one(session, snapshot.since), plan)
        snapshot.bound_to(plan.rule, plan.assignment.target)
        snapshot.start_position = row.ship_position if snapshot.source == "ship" else row.shore_position
        if snapshot.purpose == Purpose.LOAD:
            snapshot.new_rows &= plan.rule.initial_load != "none"
            snapshot.columns = [] if snapshot.new_rows else list(added_positions(plan, snapshot.added))
        needless = {
            Purpose.LOAD: not (snapshot.new_rows or snapshot.columns),
            Purpose.SLIDE: not plan.rule.dataset_window,
        }
        if not plan.rule.sent_by(snapshot.source) or needless.get(snapshot.purpose):
            reason = f"Version {plan.assignment.version} does not need it"
            snapshot.finish(SnapshotStatus.CANCELLED, datetime.now(UTC), reason)
        return cls(session, snapshot, plan)

    @staticmethod
    async def save_unbound(session: Session, snapshot: SnapshotRecord) -> None:
        """Saves an unfinished snapshot, and wakes those that wait for it if it no longer stands in their way."""
        await snapshots.save(session, snapshot)
        if not (snapshot.is_filling and snapshot.in_line):
            await snapshots.release_waiting(session, snapshot)

    async def save(self) -> None:
        """Saves the snapshot, with all that follows if it has just finished."""
        session, snapshot = self._session, self._snapshot
        await (snapshots.save_finished if snapshot.finished_at else self.save_unbound)(session, snapshot)
        if snapshot.healing and snapshot.is_probe and snapshot.state == SnapshotStatus.DONE:
            await halts.conclude_probe(session, snapshot, snapshot.healing, self._plan)

    async def retry_if_due(self) -> None:
        if self._snapshot.retry_in_seconds(self._now) == 0:
            self._snapshot.resume(self._now)

    async def may_leave_phase(self) -> bool:
        """Tells whether nothing keeps the snapshot in its phase. A phase with chunk requests issues the next ones."""
        if not self._snapshot.can_move:
            return False
        if self._snapshot.phase in (None, Phase.FILLED):
            self.must_wait = await self._waits_for_another()
        else:
            self.must_wait = await chunk_requests.issue(self._session, self._snapshot)
        return not self.must_wait

    async def end_phase(self) -> bool:
        """Tells whether the snapshot can go on to its next phase, and counts the differences that decide which."""
        if not await self.may_leave_phase():
            return False
        if self._snapshot.phase in (Phase.COMPARING, Phase.REPAIRING):
            await self._count_differences()
        return self._snapshot.can_move

    async def go_to(self, phase: Phase | None) -> None:
        """Starts that phase, or with None finishes the snapshot, if that is what follows the present phase."""
        if not await self.end_phase() or phase != next_phase(self._snapshot, self._plan.trims):
            return
        match phase:
            case Phase.RESUMING:
                await self._enter(Phase.RESUMING, ChunkRequest(Mode.CHECK, resumes=True))
            case Phase.TRIMMING:
                await self._start_trimming()
            case Phase.COMPARING:
                await self._start_comparing()
            case Phase.REPAIRING:
                await self._start_repair_round()
            case Phase.FILLED:
                self._snapshot.phase = Phase.FILLED
            case Phase.LINKING | Phase.RELINKING:
                await self._start_linking(phase)
            case None:
                await self._finish()

    async def _waits_for_another(self) -> bool:
        snapshot = self._snapshot
        unfinished = await snapshots.unfinished(self._session, snapshot.node)
        for released in released_by(snapshot, unfinished):
            released.waits_for = None
            await snapshots.save_and_signal(self._session, released, "unblocked")
        if other := awaited_by(snapshot, unfinished):
            purpose = other.purpose.replace("_", "-")
            snapshot.wait(f'Waiting for {purpose} {other.id}, of rule "{other.rule}".', other.id)
            return True
        snapshot.locks = any(
            other.follows_halt and (other.rule, other.source) == (snapshot.rule, snapshot.source)
            for other in unfinished
        )
        return False

    async def _count_differences(self) -> None:
        session, snapshot = self._session, self._snapshot
        has_compared = snapshot.phase == Phase.COMPARING
        if has_compared and snapshot.extras and not await self._can_tell_extras():
            snapshot.extras = False
            await snapshot_queries.forget_extras(session, snapshot.id)
        counts = await snapshot_queries.count_differences(session, snapshot.id)
        snapshot.unmended = counts.unmended
        if not has_compared:
            return
        snapshot.missing, snapshot.extra, snapshot.different = counts.missing, counts.extra, counts.different
        snapshot.rows_total = snapshot.rows_done
        await repair_selection.summarise_differences(session, snapshot)
        healing = snapshot.healing if snapshot.purpose == Purpose.CATCH_UP else None
        if healing and not await self._loads_empty_source(healing):
            child = snapshot.extra and healing_child(snapshot, await snapshots.unfinished(session, snapshot.node))
            healing.deletes_due = not child

    async def _loads_empty_source(self, healing: Healing) -> bool:
        """Replaces the healing by a load if its source was restored with an empty table, as a new ship would have."""
        session, snapshot = self._session, self._snapshot
        is_empty = snapshot.extra and not snapshot.rows_done
        if not (healing.restored and snapshot.two_way and is_empty and self._plan.rule.initial_load == snapshot.target):
            return False
        if assignment := await snapshots.running_assignment(session, snapshot.node, snapshot.rule):
            await snapshots.add(session, snapshots.loads_for(assignment, RequiredLoad(snapshot.target, True, [])))
        snapshot.finish(SnapshotStatus.CANCELLED, self._now, f"The {snapshot.source} has no rows, so it is loaded")
        return True

    async def _enter(self, phase: Phase, *first_requests: ChunkRequest) -> None:
        self._snapshot.phase = phase
        self._snapshot.resume(self._now)
        await chunk_requests.queue(self._session, self._snapshot, first_requests)

    async def _start_trimming(self) -> None:
        if await self._can_tell_own_rows():
            await self._enter(Phase.TRIMMING, ChunkRequest(Mode.TRIM, (KeyRange(),)))
        else:
            reason = (
                f"Another rule fills {self._snapshot.table} too, and no fixed value or filter tells their rows apart"
            )
            self._snapshot.fail(reason, self._now)

    async def _start_comparing(self) -> None:
        session, snapshot = self._session, self._snapshot
        is_slide = snapshot.purpose == Purpose.SLIDE
        snapshot.extras = not snapshot.columns and not is_slide and await self._can_tell_extras()
        if is_slide and (window := self._plan.rule.dataset_window):
            # The overlap allows for a source whose clock is behind.
            last = await snapshot_queries.last_slide(session, snapshot.node, snapshot.rule) or self._now
            snapshot.since_seconds = int(last.timestamp() + parse_seconds(window.future_skew) - slide_seconds(window))
        if not snapshot.two_way and snapshot.purpose != Purpose.CATCH_UP:
            snapshot.lost = await snapshot_queries.lost_columns(session, snapshot.node, snapshot.rule)
        snapshot.compared_at = self._now
        await self._enter(Phase.COMPARING)
        await self._request_comparisons()

    async def _request_comparisons(self) -> None:
        """Queues a check of each key that the snapshot was given, and then a comparison of the whole table."""
        session, snapshot = self._session, self._snapshot
        scope, last_hash = (snapshot.rule, snapshot.source, snapshot.purpose), b""
        while rows := await snapshot_queries.sought_keys(session, *scope, snapshot.node, last_hash, _KEYS_AT_ONCE):
            keys = [key for row in rows if (key := chunk_requests.unpack_row(row.key))]
            await chunk_requests.queue(session, snapshot, range_diff.check_requests(keys))
            last_hash = rows[-1].key_hash
        # A resend needs the whole table only for keys that are for any ship, since those may not be named to this one.
        if snapshot.purpose != Purpose.RESEND or await snapshot_queries.sought_keys(session, *scope, "", b"", 1):
            resumes = snapshot.compares_everything and snapshot.purpose != Purpose.VERIFY
            await chunk_requests.queue(session, snapshot, [range_diff.WHOLE_TABLE._replace(resumes=resumes)])

    async def _start_repair_round(self) -> None:
        snapshot = self._snapshot
        if snapshot.healing and snapshot.phase == Phase.FILLED:
            snapshot.healing.deletes_due = True
        await repair_selection.start_round(self._session, snapshot, self._plan, snapshot.phase == Phase.COMPARING)
        snapshot.unmended_before = snapshot.unmended
        await self._enter(Phase.REPAIRING)

    async def _start_linking(self, phase: Phase) -> None:
        snapshot = self._snapshot
        has_filled_from_ship = snapshot.phase == Phase.FILLED and snapshot.source == "ship"
        if snapshot.only_orphans:
            snapshot.extras, snapshot.written_before = await self._can_tell_extras(), snapshot.rows_written
        await self._enter(phase, ChunkRequest(Mode.ORPHANS))
        if has_filled_from_ship and snapshot.two_way and snapshot.added:
            # Until the ship has the commands from before the columns were filled, it must let them pass.
            await chunk_requests.queue(self._session, snapshot, [ChunkRequest(Mode.CHECK)], "shore")

    async def _finish(self) -> None:
        session, snapshot = self._session, self._snapshot
        if snapshot.phase == Phase.RELINKING and snapshot.orphans:
            snapshot.phase = Phase.FILLED
            snapshot.fail(
                f"On the {snapshot.target}, {snapshot.table} has {plural(snapshot.orphans, 'row')} whose foreign key "
                "has no parent. Sync the parents too, or fix those rows on the source",
                self._now,
            )
        elif snapshot.has_new_keys:
            await snapshots.start_over(session, snapshot)
            snapshot.retry_at = self._now + _BETWEEN_PASSES
            snapshot.reason = "Waiting to send the rows that have changed since."
        else:
            snapshot.unmended = (await snapshot_queries.count_differences(session, snapshot.id)).unmended
            snapshot.finish(SnapshotStatus.DONE, self._now)

    async def _can_tell_extras(self) -> bool:
        """Tells whether a row that only the target has is surely extra, and not another node's or another rule's."""
        plan, snapshot = self._plan, self._snapshot
        is_shared = plan.rule.direction == "up" and not plan.identifies_node
        if is_shared and await snapshot_queries.others_have_sent(self._session, snapshot.node, snapshot.rule):
            return False
        return await self._can_tell_own_rows()

    async def _can_tell_own_rows(self) -> bool:
        """Tells whether the target's rows of this rule can be told from those of other rules on the same table."""
        snapshot = self._snapshot
        place = snapshot.node, snapshot.rule, snapshot.target, snapshot.table
        return self._plan.identifies_rule or not await snapshot_queries.has_sibling(self._session, *place)
