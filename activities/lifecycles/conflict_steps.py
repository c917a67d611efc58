"""The steps of conflicts that need the shore's MySQL. Each takes one conflict, or a set of one rule and ship."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from activities.sync.peer_state import ShorePeerState
from hawser.core.apply import cascades
from hawser.core.apply.streams import VERDICT_PREFIX, ApplyBatch, Stream
from hawser.core.base.errors import HawserError
from hawser.core.conflicts.record import AUTOMATIC, ConflictRecord, Verdict
from hawser.core.conflicts.states import State, is_open
from hawser.core.messages import control
from hawser.core.rows.changes import BEFORE_PARENT, ApplyStatus, Change, Operation
from hawser.core.rules.plan import Plan
from hawser.shore.shore_evidence import ConflictFailedError, ShoreRowReader, blaming, shore_renames
from hawser.site.apply.applier import Applier
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.verdict_ledgers import (
    StaleVerdictError,
    VerdictLedgers,
    VerdictResult,
    delete_verdict_ledgers,
    read_verdict_results,
)
from hawser.store.conflicts import conflict_queries, conflicts
from hawser.store.db import journal
from hawser.store.db.database import Database, Session, StoreUnavailableError
from hawser.store.db.plans import PlanCache
from hawser.store.db.signals import signal_conflicts
from hawser.store.downlink import unread_messages
from hawser.store.snapshots import snapshots

_NOT_APPLIED = VerdictResult(ApplyStatus.EXPIRED, "")


class ConflictSteps:
    """Reads the shore's rows as evidence, and applies verdicts to them."""

    def __init__(self, database: Database, pool: MySQLPool) -> None:
        self.database, self.plans, self._pool = database, PlanCache(), pool
        self.reader = ShoreRowReader(database.session, database.transaction, pool, self.plans, {})
        self._applier = Applier("shore", shore_renames(database.session))

    async def read(self, identifiers: Sequence[int]) -> list[ConflictRecord]:
        async with self.database.session() as session:
            return await conflicts.read_all(session, self.plans, identifiers)

    @asynccontextmanager
    async def recording_failure(self) -> AsyncIterator[None]:
        """Stores a step's failure with the conflict that caused it, where operators see it.

        That conflict leaves its set, so that it holds up no other, and its own workflow tries it again.
        """
        try:
            yield
        except ConflictFailedError as error:
            with suppress(StoreUnavailableError):
                async with self.database.transaction() as session:
                    if await conflict_queries.set_conflict_failure(session, error.conflict, str(error)):
                        await signal_conflicts(session, "left_set", [error.conflict])
            raise

    async def read_shore_rows(self, undecided: Sequence[ConflictRecord]) -> None:
        """Reads the rows that may differ from their evidence."""
        try:
            await self.reader.refresh(await self.reader.outdated(undecided))
        except ConflictFailedError as error:
            (failed,) = (conflict for conflict in undecided if conflict.id == error.conflict)
            if failed.plan.rule.two_way or failed.evidence.shore is None:
                raise
            if not isinstance(error.__cause__, HawserError):
                raise
            # Nothing says that a one-way rule's row has changed, and its table may be gone for good.
            await self.read_shore_rows([conflict for conflict in undecided if conflict is not failed])

    async def apply_verdicts(self, identifiers: Sequence[int]) -> None:
        """Applies verdicts on the shore in one transaction, with their control messages for the ship.

        It stops before the first verdict that must wait, and fails if that is the first of all.
        """
        while pending := [
            it for it in await self.read(identifiers) if it.state == State.NOTIFIED and not it.applied_on_shore
        ]:
            with blaming(pending[0]), suppress(StaleVerdictError):
                async with self._pool.connection() as mysql:
                    results = await self._results_without_applying(mysql, pending) or await self._apply(mysql, pending)
                await self._record(results)
                return

    async def _results_without_applying(
        self, mysql: MySQL, pending: Sequence[ConflictRecord]
    ) -> dict[int, VerdictResult]:
        """Returns what an earlier try has made of verdicts, and expires the others that newer evidence has overtaken.

        A verdict that an earlier try has applied may be on its way, so only the ship's answer can end it.
        """
        stored = await read_verdict_results(mysql, list(map(_stream, pending)))
        return {
            conflict.id: stored.get(_stream(conflict), _NOT_APPLIED)
            for conflict in pending
            if _stream(conflict) in stored or conflict.is_verdict_outdated
        }

    async def _apply(self, mysql: MySQL, pending: Sequence[ConflictRecord]) -> dict[int, VerdictResult]:
        first = pending[0]
        together = [conflict for conflict in pending if _verdict(conflict).epoch == _verdict(first).epoch]
        messages = await self._verdict_messages(together)
        plans = {conflict.plan.assignment.id: conflict.plan for conflict in together}
        is_automatic = _verdict(first).decided_by == AUTOMATIC
        batch = ApplyBatch(_stream(first), 0, [messages], plans, automatic_verdict=is_automatic)
        peer = _VerdictPeerState(self.database, self._pool, self.plans, together)
        outcome = await self._applier.apply(mysql, batch, peer, VerdictLedgers(list(map(_stream, together))))
        if not outcome.offset:
            raise HawserError(next(iter(outcome.parked.values())).reason)
        applied = enumerate(together[: outcome.offset], 1)
        return {conflict.id: VerdictResult(*outcome.exceptions[seq]) for seq, conflict in applied}

    async def _verdict_messages(self, decided: Sequence[ConflictRecord]) -> list[Change]:
        """Numbers the verdicts from 1. A delete that may cascade says which of the shore's writes count as seen.

        Those are the ones that the ship has answered: it has applied them, or a conflict has them as evidence.
        """
        messages, answered = [], None
        for seq, conflict in enumerate(decided, 1):
            message = conflict.verdict_message(_verdict(conflict))._replace(seq=seq)
            if cascades.may_cascade(conflict.plan, message):
                if answered is None:
                    async with self.database.session() as session:
                        answered = dict(await conflict_queries.answered_through(session, conflict.node))
                message = cascades.with_seen_below(message, answered)
            messages.append(message)
        return messages

    async def _record(self, results: dict[int, VerdictResult]) -> None:
        async with self.database.transaction() as session:
            for conflict in await conflicts.lock_all(session, self.plans, list(results)):
                if conflict.state == State.NOTIFIED:
                    await self._record_one(session, conflict, results[conflict.id])

    async def _record_one(self, session: Session, conflict: ConflictRecord, result: VerdictResult) -> None:
        await journal.note_altered_value(session, conflict.node, conflict.plan.rule.name, result.reason)
        if result.reason == BEFORE_PARENT:
            await snapshots.check_orphans(session, conflict.node, conflict.plan.rule.name, "ship")
        if result.status not in (ApplyStatus.APPLIED, ApplyStatus.ALREADY):
            is_unlinked = result.status == ApplyStatus.UNLINKED
            await conflicts.expire(session, self.plans, conflict, False, result.reason or None, is_unlinked)
        elif conflict.plan.rule.written_on("ship"):
            conflict.applied_on_shore = True
            await conflicts.save(session, conflict)
        else:
            await conflicts.conclude(session, self.plans, conflict)

    async def delete_ledger_rows(self, candidates: Sequence[ConflictRecord]) -> None:
        """Deletes the ledger rows of the closed conflicts' verdicts, which nothing will apply again."""
        if streams := [_stream(it) for it in candidates if it.verdict and not is_open(it.state)]:
            async with self._pool.connection() as mysql:
                await delete_verdict_ledgers(mysql, streams)


class _VerdictPeerState(ShorePeerState):
    """What the applier needs from PostgreSQL while it applies the verdicts of these conflicts."""

    def __init__(
        self, database: Database, pool: MySQLPool, plans: PlanCache, decided: Sequence[ConflictRecord]
    ) -> None:
        super().__init__(database, pool, plans, decided[0].node)
        self._streams = {conflict.id: _stream(conflict) for conflict in decided}
        self._is_by_person = decided[0].decided_by != AUTOMATIC

    async def later_offered_plan(self, plan: Plan, only_active: bool = False) -> Plan | None:
        """A conflict can show only the columns that the ship syncs, so only those stop a person's verdict."""
        return await super().later_offered_plan(plan, only_active=self._is_by_person)

    async def wait_for_intake(self) -> None:
        """Also checks that no verdict is outdated.

        The ledger rows are locked by now, so no other try can then expire a verdict as unapplied.
        """
        await super().wait_for_intake()
        async with self._database.session() as session:
            latest = await conflicts.read_all(session, self._plans, list(self._streams))
        if any(conflict.state != State.NOTIFIED or conflict.is_verdict_outdated for conflict in latest):
            raise StaleVerdictError

    async def keep_messages(self, batch: ApplyBatch, offset: int, messages: Sequence[Change]) -> None:
        """Keeps each message under its own verdict's stream, and drops the copies that a failed try has left."""
        by_stream: dict[Stream, list[Change]] = {stream: [] for stream in self._streams.values()}
        for message in messages:
            is_verdict = message.operation == Operation.VERDICT
            stream = (
                self._streams[control.read(control.VerdictMessage, message).conflict] if is_verdict else batch.stream
            )
            by_stream[stream].append(message)
        async with self._database.session() as session:
            await unread_messages.keep(session, by_stream, after_offset=0, offset=1)


def _verdict(conflict: ConflictRecord) -> Verdict:
    if conflict.verdict is None:
        raise ValueError(f"Conflict {conflict.id} has no verdict")
    return conflict.verdict


def _stream(conflict: ConflictRecord) -> Stream:
    """Returns the verdict's stream. It is in the ship's name, so that the write goes on only to the other ships."""
    return Stream(conflict.node, _verdict(conflict).epoch, f"{VERDICT_PREFIX}{conflict.id}")
