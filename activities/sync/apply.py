"""The `apply` activity: moves one shard of the inbox into the shore's MySQL."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from datetime import datetime

from temporalio import activity

from activities.sync.peer_state import ShorePeerState
from hawser.clock import Clock
from hawser.core.apply.inbox import Settlement
from hawser.core.apply.streams import ApplyBatch, ApplyOutcome, Stream, without_key
from hawser.core.base.errors import HawserError, full_stop
from hawser.core.base.pacing import worth_logging
from hawser.core.link.throttle import Throttle
from hawser.core.messages import control
from hawser.core.rows.changes import SHORE, SHORE_EPOCH, ApplyStatus, Change, Operation
from hawser.core.rows.values import Row
from hawser.logs import describe_error
from hawser.retry import exponential_backoff
from hawser.shore.shore_evidence import shore_renames
from hawser.site.apply.applier import Applier
from hawser.site.apply.references import find_rival
from hawser.site.apply.step import ApplyStep
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.text import identify
from hawser.store.conflicts.evidence import Lookups
from hawser.store.db.database import Database, StoreUnavailableError
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import downlink_queries
from hawser.store.uplink import inbox
from hawser.store.uplink.settling import keys_to_look_up
from hawser.tracing import TracedBatch, is_tracing, start_span, trace_batches
from workflows.signatures import APPLY, PumpRun

log = logging.getLogger(__name__)
_STREAMS_AT_ONCE = 4
_POLL_SECONDS = 2.0
_SHIPS_PER_SECOND_OF_PAUSE = 1000
"""The query for due streams reads the whole fleet's, so the more ships are sending, the longer the pause after it."""
_MAX_PAUSE_SECONDS = 0.25


class ApplyActivity:
    """Finds a shard's streams that are due, and runs a step for each of them, a few at a time."""

    def __init__(self, database: Database, pool: MySQLPool, backoff_max_seconds: float) -> None:
        self._database, self._clock = database, Clock()
        self._step = ShoreApplyStep(database, pool, backoff_max_seconds)
        self._wakes: set[asyncio.Event] = set()
        """The event that each running activity waits on."""
        self._throttle = Throttle(_SHIPS_PER_SECOND_OF_PAUSE)

    def wake(self, node: str | None) -> None:
        """Makes the running activities check their streams, because a batch of that node has arrived."""
        if node:
            self._throttle.record_call(node, self._clock.monotonic())
        for wake in self._wakes:
            wake.set()

    @activity.defn(name=APPLY)
    async def apply(self, run: PumpRun) -> None:
        """Applies the shard's changes until the run's time is over, or the worker shuts down."""
        now = self._clock.monotonic
        end, wake = now() + run.seconds, asyncio.Event()
        slots = asyncio.Semaphore(_STREAMS_AT_ONCE)
        steps: dict[Stream, asyncio.Task[None]] = {}

        async def step(stream: Stream) -> None:
            async with slots:
                await self._step.run_or_back_off(stream)
            del steps[stream]
            wake.set()

        self._wakes.add(wake)
        try:
            async with asyncio.TaskGroup() as tasks:
                while now() < end and not activity.is_worker_shutdown():
                    activity.heartbeat()
                    due = await self._due(run)
                    for stream, in_seconds in due.items():
                        if not in_seconds and stream not in steps:
                            steps[stream] = tasks.create_task(step(stream))
                    await asyncio.sleep(min(_MAX_PAUSE_SECONDS, self._throttle.delay_seconds(now())))
                    await self._clock.sleep(min([_POLL_SECONDS, *filter(None, due.values())]), wake)
        finally:
            self._wakes.discard(wake)

    async def _due(self, run: PumpRun) -> dict[Stream, float]:
        with suppress(StoreUnavailableError):
            async with self._database.session() as session:
                return await inbox.due(session, run.shard, run.shards)
        return {}


class ShoreApplyStep(ApplyStep):
    """Applies the ships' changes from the inbox in PostgreSQL, and traces them."""

    def __init__(self, database: Database, pool: MySQLPool, backoff_max_seconds: float) -> None:
        super().__init__(pool, Applier("shore", shore_renames(database.session)))
        self._database, self._plans, self._backoff = database, PlanCache(), exponential_backoff(backoff_max_seconds)

    async def run_or_back_off(self, stream: Stream) -> None:
        """Runs one step. A failure delays this stream alone."""
        try:
            await self.run(stream)
        except Exception as error:
            try:
                await self._back_off(stream, describe_error(error), unexpected=not isinstance(error, HawserError))
            except StoreUnavailableError:
                await asyncio.sleep(1)

    async def _next_batch(self, stream: Stream) -> ApplyBatch | None:
        async with self._database.session() as session:
            return await inbox.next_batch(session, stream, self._plans)

    async def _peer_state(self, batch: ApplyBatch) -> ShorePeerState:
        node, unstarted = batch.stream.origin, []
        if any(plan.rule.two_way for plan in batch.plans.values()):
            async with self._database.session() as session:
                unstarted = await downlink_queries.unstarted_rules(session, node)
        first_seq = min(run[0].seq for run in batch.runs)
        return ShorePeerState(self._database, self._pool, self._plans, node, unstarted, first_seq)

    async def _apply(self, batch: ApplyBatch) -> ApplyOutcome:
        with trace_batches("apply", _traced(batch)):
            return await super()._apply(batch)

    async def _read_through(self, batch: ApplyBatch, offset: int) -> ApplyBatch:
        async with self._database.session() as session:
            return await inbox.read_through(session, batch, offset, self._plans)

    async def _settle(self, settlement: Settlement) -> bool:
        batch, node = settlement.batch, settlement.batch.stream.origin
        answered = await self._answered_pages(batch) if is_tracing() else {}
        async with self._pool.connection() as mysql:
            lookups = await _look_up(self._applier.shapes(mysql), batch, settlement.outcome)
        with trace_batches("result", [*_traced(batch), *answered], node):
            async with self._database.transaction() as session:
                if not await inbox.settle(session, settlement, self._plans, lookups):
                    return False
        for page, emitted_at in answered.items():
            start_span("deliver", page, int(emitted_at.timestamp() * 1e9), node).end()
        return True

    async def _back_off(self, stream: Stream, reason: str, unexpected: bool = False) -> None:
        async with self._database.session() as session:
            failures = await inbox.record_failure(session, stream, full_stop(reason), self._backoff)
        if worth_logging(failures):
            extra = {"node": stream.origin, "stream": stream.name}
            log.warning(
                "applying waits (%d in a row): %s", failures, without_key(reason), exc_info=unexpected, extra=extra
            )

    async def _answered_pages(self, batch: ApplyBatch) -> dict[TracedBatch, datetime]:
        """Returns the pages of commands that get their results from this batch, and when each page was made."""
        answered_seqs = {
            batch.plans[change.assignment].rule.name: control.read(control.ProgressMessage, change).seq
            for change in batch.changes
            if change.operation == Operation.PROGRESS and control.is_well_formed(change)
        }
        async with self._database.session() as session:
            rows = (
                await downlink_queries.answered_parts(session, batch.stream.origin, answered_seqs)
                if answered_seqs
                else []
            )
        return {TracedBatch(SHORE, SHORE_EPOCH, seq, changes): emitted_at for seq, changes, emitted_at in rows}


def _traced(batch: ApplyBatch) -> list[TracedBatch]:
    return [TracedBatch(batch.stream.origin, batch.stream.epoch, run[0].seq, len(run)) for run in batch.runs]


async def _look_up(shapes: TableBinder, batch: ApplyBatch, outcome: ApplyOutcome) -> Lookups:
    """Asks MySQL for the identities and the rival rows that are needed to record the batch's conflicts."""
    keys_by_assignment: defaultdict[int, list[Row]] = defaultdict(list)
    for assignment, key in keys_to_look_up(batch, outcome):
        keys_by_assignment[assignment].append(key)
    lookups = Lookups()
    for assignment, keys in keys_by_assignment.items():
        identities = await identify(shapes.mysql, batch.plans[assignment], keys)
        lookups.identities |= {(assignment, key): identity for key, identity in identities.items()}
    for change in _duplicate_inserts(batch, outcome):
        if rival := await find_rival(shapes, batch.plans[change.assignment], change.key + change.values):
            lookups.rivals[change.assignment, change.key] = rival
    for answer in _answers_with_rival(batch, outcome):
        if rival := await find_rival(shapes, batch.plans[answer.assignment], answer.values, only_if_absent=True):
            lookups.rivals[answer.assignment, answer.key] = rival
    return lookups


def _duplicate_inserts(batch: ApplyBatch, outcome: ApplyOutcome) -> list[Change]:
    """Returns the inserts that have failed because another row on the shore has one of their unique keys."""
    seqs = {seq for seq, (status, _) in outcome.exceptions.items() if status == ApplyStatus.DUPLICATE}
    return [change for change in batch.changes if change.seq in seqs and change.operation == Operation.INSERT]


def _answers_with_rival(batch: ApplyBatch, outcome: ApplyOutcome) -> list[Change]:
    """Returns the answers, under two-way rules, in which the ship shows the row that has a command's unique key."""
    return [
        change
        for change in batch.changes
        if change.operation == Operation.ANSWER and change.seq not in outcome.exceptions and change.values
        if control.read(control.AnswerMessage, change).shows_rival and batch.plans[change.assignment].rule.two_way
    ]
