"""The activity of the Snapshot workflow: starts it when its turn has come, and takes it from phase to phase."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from temporalio import activity

from hawser.core.apply.tolerance import added_positions
from hawser.core.base.errors import HawserError, NotFoundError
from hawser.core.base.units import counted, parse_seconds
from hawser.core.messages.chunks import ChunkRequest, KeyRange, Mode
from hawser.core.rules.dataset import slide_seconds
from hawser.core.rules.plan import Plan
from hawser.core.rules.versions import Needs
from hawser.core.snapshots import range_diff
from hawser.core.snapshots.healing import Healing
from hawser.core.snapshots.precedence import awaited_by, healing_child, released_by
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord, SnapshotStatus
from hawser.logs import describe
from hawser.store.db.database import Database, Session
from hawser.store.db.plans import Plans
from hawser.store.repairs import halts, repair_selection
from hawser.store.snapshots import chunk_requests, snapshots
from workflows.signatures import ADVANCE_SNAPSHOT, Standing

_LOOK_ANYWAY_SECONDS = 3600.0
_SHOW_PROGRESS_SECONDS = 60.0
_BETWEEN_PASSES = timedelta(seconds=2)
_SEEDS_AT_ONCE = 10 * range_diff.KEYS_PER_REQUEST


class Snapshotting:
    def __init__(self, database: Database) -> None:
        self._database, self._plans = database, Plans()

    @activity.defn(name=ADVANCE_SNAPSHOT)
    async def advance(self, snapshot: str) -> Standing:
        try:
            async with self._database.transaction() as session:
                job = await snapshots.lock(session, int(snapshot))
                if not job.finished_at:
                    await _Turn(session, self._plans, job).take()
        except NotFoundError:
            return Standing("", [], "unknown", "The shore has no such snapshot.", None)
        except Exception as error:
            # An exception's own text can quote a key, and would go into the history.
            raise HawserError(describe(error)) from None
        return Standing(job.node, [job.rule], job.state, job.summary, _look_in_seconds(job, datetime.now(UTC)))


def _look_in_seconds(job: SnapshotRecord, now: datetime) -> float | None:
    if job.finished_at:
        return None
    if job.retry_at:
        return max(1, min(_LOOK_ANYWAY_SECONDS, (job.retry_at - now).total_seconds()))
    moving = job.state == SnapshotStatus.RUNNING and job.progress_at
    quiet_seconds = (now - job.progress_at).total_seconds() if moving and job.progress_at else _LOOK_ANYWAY_SECONDS
    return min(_LOOK_ANYWAY_SECONDS, max(_SHOW_PROGRESS_SECONDS, quiet_seconds))


class _Turn:
    """One transaction, which holds the node's lock."""

    def __init__(self, session: Session, plans: Plans, job: SnapshotRecord) -> None:
        self._session, self._plans, self._job, self._now = session, plans, job, datetime.now(UTC)

    async def take(self) -> None:
        session, job = self._session, self._job
        if plan := await self._bind():
            # A time far ahead was set while the clock was wrong.
            if job.retry_at and not 0 < (job.retry_at - self._now).total_seconds() < 86400:
                job.go_on(self._now)
            while job.in_line and job.state != SnapshotStatus.PAUSED and await self._move(plan):
                pass
        await (snapshots.end if job.finished_at else snapshots.save)(session, job)
        if plan and job.healing and job.is_probe and job.state == SnapshotStatus.DONE:
            await halts.conclude(session, job, job.healing, plan)
        if not job.finished_at and not (job.fills and job.in_line):
            await snapshots.release_waiting(session, job)

    async def _bind(self) -> Plan | None:
        """To the version that both ends run. Under another one it starts over, which costs only digests."""
        job = self._job
        row = await self._session.one("runnable", job.node, job.rule, job.since)
        if job.assignment not in (None, row and row["id"]):
            await snapshots.start_over(self._session, job)
        job.assignment = row["id"] if row else None
        if row is None:
            return None
        plan = await self._plans.one(self._session, row["id"])
        job.bound_to(plan.rule, plan.assignment.target).start_position = row[f"{job.source}_position"]
        if job.purpose == Purpose.LOAD:
            job.new_rows &= plan.rule.initial_load != "none"
            job.columns = [] if job.new_rows else list(added_positions(plan, job.added))
        needless = {Purpose.LOAD: not (job.new_rows or job.columns), Purpose.SLIDE: not plan.rule.dataset_window}
        if not plan.rule.sent_by(job.source) or needless.get(job.purpose):
            job.finish(SnapshotStatus.CANCELLED, self._now, f"Version {plan.assignment.version} does not need it")
        return plan

    async def _move(self, plan: Plan) -> bool:
        """Gives whether it may have more to do now."""
        session, job = self._session, self._job
        if job.phase in (None, Phase.FILLED):
            jobs = await snapshots.unfinished(session, job.node)
            for released in released_by(job, jobs):
                released.waits_for = None
                await snapshots.save_and_signal(session, released)
            if other := awaited_by(job, jobs):
                job.wait(f'Waiting for {other.purpose.replace("_", "-")} {other.id}, of rule "{other.rule}".', other.id)
                return False
            job.locks = any(
                other.follows_halt and (other.rule, other.source) == (job.rule, job.source) for other in jobs
            )
        elif await chunk_requests.issue(session, job):
            return False
        match job.phase:
            case None if job.purpose == Purpose.CATCH_UP:
                await self._enter(Phase.RESUMING, ChunkRequest(Mode.CHECK, resumes=True))
            case None | Phase.LINKING if job.only_orphans:
                await self._mend_orphans(plan)
            case None if job.purpose == Purpose.SLIDE and plan.trims:
                await self._trim(plan)
            case None | Phase.RESUMING | Phase.TRIMMING:
                await self._compare(plan)
            case Phase.COMPARING | Phase.MENDING:
                await self._mend(plan)
            case Phase.FILLED if job.healing:
                job.healing.deletes_due = True
                await self._start_round(plan, first=False)
            case Phase.FILLED:
                await self._enter(Phase.LINKING, ChunkRequest(Mode.LINKS))
                if job.two_way and job.added and job.source == "ship":
                    # Until the ship has the commands from before the columns were filled, it must let them pass.
                    await chunk_requests.queue(session, job, [ChunkRequest(Mode.CHECK)], "shore")
            case Phase.LINKING if job.orphans:
                await self._enter(Phase.RELINKING, ChunkRequest(Mode.LINKS))
            case Phase.RELINKING if job.orphans:
                job.phase = Phase.FILLED
                job.fail(
                    f"On the {job.target}, {job.table} has {counted(job.orphans, 'row')} whose foreign key has no "
                    "parent. Sync the parents too, or mend those rows on the source",
                    self._now,
                )
            case _:
                await self._finish()
        return True

    async def _enter(self, phase: Phase, *first: ChunkRequest) -> None:
        self._job.phase = phase
        self._job.go_on(self._now)
        await chunk_requests.queue(self._session, self._job, first)

    async def _mend_orphans(self, plan: Plan) -> None:
        """A round finds one page of them. One that the source has too is left as it is."""
        job = self._job
        if job.phase and job.rows_written == job.written_before:
            await self._finish()
        else:
            job.extras, job.written_before = await self._can_tell_extras(plan), job.rows_written
            await self._enter(Phase.LINKING, ChunkRequest(Mode.LINKS))

    async def _trim(self, plan: Plan) -> None:
        job = self._job
        if plan.marks_rule or not await self._session.value("has_sibling", job.node, job.rule, job.target, job.table):
            await self._enter(Phase.TRIMMING, ChunkRequest(Mode.TRIM, (KeyRange(),)))
        else:
            job.fail(
                f"Another rule fills {job.table} too, and no fixed value or filter tells their rows apart", self._now
            )

    async def _compare(self, plan: Plan) -> None:
        session, job = self._session, self._job
        job.extras = not job.columns and job.purpose != Purpose.SLIDE and await self._can_tell_extras(plan)
        if job.purpose == Purpose.SLIDE and (window := plan.rule.dataset_window):
            # The overlap allows for a source whose clock is behind.
            last = await session.value("last_slide", job.node, job.rule) or self._now
            job.since_seconds = int(last.timestamp() + parse_seconds(window.future_skew) - slide_seconds(window))
        if not job.two_way and job.purpose != Purpose.CATCH_UP:
            job.lost = [name for (name,) in await session.all("lost_columns", job.node, job.rule)]
        job.compared_at = self._now
        await self._enter(Phase.COMPARING)
        last = b""
        seeking = job.rule, job.source, job.purpose
        while rows := await session.all("sought_keys", *seeking, job.node, last, _SEEDS_AT_ONCE):
            await chunk_requests.queue(
                session, job, range_diff.checks([key for row in rows if (key := chunk_requests.unpacked(row["key"]))])
            )
            last = rows[-1]["key_hash"]
        # Keys that are for any ship are not named to one: a survey finds those that it selects.
        if job.purpose != Purpose.RESEND or await session.all("sought_keys", *seeking, "", b"", 1):
            resumes = job.is_whole and job.purpose != Purpose.VERIFY
            await chunk_requests.queue(session, job, [range_diff.WHOLE_TABLE._replace(resumes=resumes)])

    async def _can_tell_extras(self, plan: Plan) -> bool:
        """Whether a row that only the target has is not simply another node's, or another rule's."""
        session, job = self._session, self._job
        if (
            plan.rule.direction == "up"
            and not plan.marks_node
            and await session.value("others_have_sent", job.node, job.rule)
        ):
            return False
        return plan.marks_rule or not await session.value("has_sibling", job.node, job.rule, job.target, job.table)

    async def _mend(self, plan: Plan) -> None:
        """In rounds, since one row can stand in the way of another."""
        session, job = self._session, self._job
        first = job.phase == Phase.COMPARING
        if first and job.extras and not await self._can_tell_extras(plan):
            job.extras = False
            await session.run("forget_extras", job.id)
        (counts,) = await session.all("count_differences", job.id)
        job.unmended = counts["unmended"]
        if first:
            job.missing, job.extra, job.different, job.rows_total = *counts[:3], job.rows_done
            await repair_selection.describe(session, job)
        if first and job.healing and job.purpose == Purpose.CATCH_UP:
            if await self._loads_empty_source(plan, job.healing):
                return
            job.healing.deletes_due = not (
                job.extra and healing_child(job, await snapshots.unfinished(session, job.node))
            )
        if job.purpose != Purpose.VERIFY and job.unmended and (first or job.unmended < job.unmended_before):
            await self._start_round(plan, first)
        elif (job.purpose == Purpose.LOAD and (job.new_rows or job.two_way)) or job.has_postponed_deletes:
            job.phase = Phase.FILLED
        else:
            await self._finish()

    async def _start_round(self, plan: Plan, first: bool) -> None:
        await repair_selection.start_round(self._session, self._job, plan, first)
        self._job.unmended_before = self._job.unmended
        await self._enter(Phase.MENDING)

    async def _loads_empty_source(self, plan: Plan, healing: Healing) -> bool:
        """A ship that begins again with an empty table gets the shore's rows, as a new ship would."""
        session, job = self._session, self._job
        if not (
            healing.restored
            and job.two_way
            and job.extra
            and not job.rows_done
            and plan.rule.initial_load == job.target
        ):
            return False
        if assignment := await session.one("running_assignments", job.node, job.rule):
            await snapshots.add(session, snapshots.loads_for(assignment, Needs(job.target, True, [])))
        job.finish(SnapshotStatus.CANCELLED, self._now, f"The {job.source} has no rows, so it is loaded")
        return True

    async def _finish(self) -> None:
        session, job = self._session, self._job
        if job.has_new_keys:
            await snapshots.start_over(session, job)
            job.retry_at, job.reason = self._now + _BETWEEN_PASSES, "Waiting to send the rows that have changed since."
        else:
            job.unmended = (await session.all("count_differences", job.id))[0]["unmended"]
            job.finish(SnapshotStatus.DONE, self._now)
