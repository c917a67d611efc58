"""The activity of the Conflict workflow. Each transition commits alone, so a retry goes on where the last try ended."""

import logging
from contextlib import suppress
from datetime import UTC, datetime

from temporalio import activity

from activities.sync.peer_state import ShorePeerState
from hawser.core.apply import cascades
from hawser.core.apply.streams import VERDICT_PREFIX, ApplyBatch, Stream, without_key
from hawser.core.base.errors import HawserError, NotFoundError, full_stop
from hawser.core.conflicts.record import AUTOMATIC, ConflictRecord, Verdict
from hawser.core.conflicts.states import State, is_open
from hawser.core.rows.changes import BEFORE_PARENT, ApplyStatus, Change
from hawser.core.rules.plan import Plan
from hawser.logs import describe
from hawser.shore.shore_evidence import Examiner, shore_renames
from hawser.site.apply.applier import Applier
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.ledger import forget_ledger, has_ledger
from hawser.store.conflicts import ancestors, conflicts
from hawser.store.conflicts.catch_up_waits import review_catch_ups
from hawser.store.db.database import Database, StoreUnavailableError
from hawser.store.db.plans import Plans
from hawser.store.snapshots import snapshots
from workflows.signatures import ADVANCE_CONFLICT, Standing

log = logging.getLogger(__name__)
_LOOK_ANYWAY_SECONDS = 3600.0


class Arbitrating:
    def __init__(self, database: Database, pool: MySQLPool, retry_seconds: float) -> None:
        self._database, self._pool, self._retry_seconds = database, pool, retry_seconds
        self._applier, self._plans = Applier("shore", shore_renames(database.session)), Plans()
        self._examiner = Examiner(database.session, database.transaction, pool, self._plans, {})

    @activity.defn(name=ADVANCE_CONFLICT)
    async def advance(self, conflict: str) -> Standing:
        try:
            case, _ = await self._step(int(conflict), move=False)
        except NotFoundError:
            return Standing("", [], "UNKNOWN", "The shore has no such conflict.", None)
        except Exception as error:
            # An exception's own text can quote a row, and would go into the history.
            raise HawserError(describe(error)) from None
        failure, moved = None, True
        try:
            while moved:
                await self._act(case)
                acted_on = case.state
                case, moved = await self._step(case.id, move=True)
                # A try that Temporal has given up on may have moved it, and nobody hears how that one ends.
                moved |= case.state != acted_on
            if not is_open(case.state) and case.verdict:
                async with self._pool.connection() as mysql:
                    await forget_ledger(mysql, _stream(case, case.verdict))
        except Exception as error:
            failure = full_stop(describe(error)[:1000])
            if failure != case.failure:
                unexpected = not isinstance(error, HawserError)
                log.warning("conflict %d waits: %s", case.id, without_key(failure), exc_info=unexpected)
        if failure != case.failure:
            with suppress(StoreUnavailableError):
                async with self._database.session() as session:
                    await session.run("set_conflict_failure", case.id, failure)
        look_in, trouble = None, f" {full_stop(without_key(failure))} It is tried again." if failure else ""
        if failure:
            look_in = self._retry_seconds
        elif is_open(case.state):
            due_in = _LOOK_ANYWAY_SECONDS if case.overdue else case.overdue_in_seconds(datetime.now(UTC))
            look_in = max(1, min(_LOOK_ANYWAY_SECONDS, due_in))
        return Standing(case.node, [case.plan.rule.name], case.state, case.summary + trouble, look_in)

    async def _step(self, identifier: int, move: bool) -> tuple[ConflictRecord, bool]:
        """Escalates it if it is overdue, and makes at most one transition."""
        now = datetime.now(UTC)
        async with self._database.transaction() as session:
            case = await conflicts.lock(session, self._plans, identifier)
            state, before = case.state, case.summary
            escalates = is_open(state) and not case.overdue and case.overdue_in_seconds(now) <= 0
            case.overdue |= escalates
            if move and state == State.DETECTED and case.deferrals:
                await conflicts.review_wait(session, case)
            if move:
                await ancestors.trace(session, self._plans, case)
                if state == State.DETECTED and case.arrived:
                    await review_catch_ups(session, self._plans, case, now)
                case.step(now)
            if (case.state, case.summary) != (state, before):
                await conflicts.save(session, case)
            if case.state == State.DECIDED != state:
                await conflicts.audit(session, case)
            if escalates:
                await conflicts.review_overdue(session, case)
        return case, case.state != state

    async def _act(self, case: ConflictRecord) -> None:
        """Does what the state needs of the shore's MySQL."""
        if await self._examiner.is_due(case):
            try:
                await self._examiner.examine(case)
            except HawserError:
                # Nothing says that a one-way rule's row has changed, and its table may be gone for good.
                if case.plan.rule.two_way or case.evidence.shore is None:
                    raise
        elif case.state == State.NOTIFIED and case.verdict and not case.sent:
            await self._apply(case, case.verdict)

    async def _apply(self, case: ConflictRecord, verdict: Verdict) -> None:
        """On the shore. The letter for the ship commits with it."""
        stream, plan = _stream(case, verdict), case.plan
        fate, reason = int(ApplyStatus.EXPIRED), ""
        async with self._pool.connection() as mysql:
            # One that an earlier try has applied may be on its way, so only the ship's answer can end it.
            if not case.revision_passed or await has_ledger(mysql, stream):
                runs, automatic = [[await self._letter(case, verdict)]], verdict.decided_by == AUTOMATIC
                load = ApplyBatch(stream, 0, runs, {plan.assignment.id: plan}, automatic_verdict=automatic)
                outcome = await self._applier.apply(
                    mysql, load, _VerdictPast(self._database, self._pool, self._plans, case)
                )
                for hold in outcome.parked.values():
                    raise HawserError(hold.reason)
                fate, reason = outcome.exceptions[outcome.offset]
        async with self._database.transaction() as session:
            latest = await conflicts.lock(session, self._plans, case.id)
            if latest.state != State.NOTIFIED:
                return
            if reason == BEFORE_PARENT:
                await snapshots.check_orphans(session, case.node, plan.rule.name, "ship")
            if fate not in (ApplyStatus.APPLIED, ApplyStatus.ALREADY):
                await conflicts.expire(
                    session, self._plans, latest, False, reason or None, fate == ApplyStatus.UNLINKED
                )
            elif plan.rule.written_on("ship"):
                latest.sent = True
                await conflicts.save(session, latest)
            else:
                await conflicts.conclude(session, self._plans, latest)

    async def _letter(self, case: ConflictRecord, verdict: Verdict) -> Change:
        """A write of the shore counts as seen once the ship has answered it: it was applied, or a conflict holds it."""
        if not cascades.may_cascade(case.plan, letter := case.verdict_message(verdict)):
            return letter
        async with self._database.session() as session:
            return cascades.with_seen_below(letter, dict(map(tuple, await session.all("answered_through", case.node))))


class _VerdictPast(ShorePeerState):
    def __init__(self, database: Database, pool: MySQLPool, plans: Plans, case: ConflictRecord) -> None:
        super().__init__(database, pool, plans, case.node)
        self._conflict, self._by_person = case.id, case.decided_by != AUTOMATIC

    async def offered_after(self, plan: Plan, only_active: bool = False) -> Plan | None:
        """A conflict can show only the columns that the ship syncs, so only those stop a person's verdict."""
        return await super().offered_after(plan, only_active=self._by_person)

    async def catch_up(self) -> None:
        """The ledger row is locked by now. So no other try can expire the verdict as unapplied, and count it again."""
        await super().catch_up()
        async with self._database.session() as session:
            case = await conflicts.read(session, self._plans, self._conflict)
        if case.state != State.NOTIFIED or case.revision_passed:
            raise HawserError("The conflict has newer evidence than its verdict")


def _stream(case: ConflictRecord, verdict: Verdict) -> Stream:
    """In the ship's name: the write then goes on to the other ships, and to this one only as the verdict."""
    return Stream(case.node, verdict.epoch, f"{VERDICT_PREFIX}{case.id}")
