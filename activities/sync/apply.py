"""The `apply` activity: moves one shard of the inbox into the shore's MySQL."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from random import Random

from temporalio import activity

from activities.sync.peer_state import ShorePeerState
from hawser.core.apply.streams import PARKED_PREFIX, ApplyBatch, ApplyOutcome, Stream, without_key
from hawser.core.base.errors import HawserError, full_stop
from hawser.core.base.pacing import backoff_seconds, worth_logging
from hawser.core.link.throttle import Throttle
from hawser.core.messages import control
from hawser.core.messages.control import AnswerMessage
from hawser.core.rows.changes import SHORE, SHORE_EPOCH, ApplyStatus, Operation
from hawser.core.rows.values import Row
from hawser.logs import describe_error
from hawser.shore.shore_evidence import shore_renames
from hawser.site.apply.applier import Applier
from hawser.site.apply.references import find_rival
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.text import identify
from hawser.store.conflicts.evidence import Lookups
from hawser.store.db.database import Database, Session, StoreUnavailableError
from hawser.store.db.plans import Plans
from hawser.store.uplink import inbox
from hawser.store.uplink.settling import keys_in_question
from hawser.tracing import TracedBatch, is_tracing, start_span, trace_batches
from workflows.signatures import APPLY, PumpRun

log = logging.getLogger(__name__)
_STREAMS_AT_ONCE = 4
_LOOK_ANYWAY_SECONDS = 2.0
_SHIPS_PER_LOOKING_SECOND = 1000
"""A look reads the streams of the whole fleet, so the more ships are sending, the longer the pause after it."""
_MAX_PAUSE_SECONDS = 0.25


class Applying:
    def __init__(self, database: Database, pool: MySQLPool, backoff_max_seconds: float) -> None:
        self._database, self._pool, self._backoff_max_seconds = database, pool, backoff_max_seconds
        self._applier, self._plans, self._random = Applier("shore", shore_renames(database.session)), Plans(), Random()
        self._wakes: set[asyncio.Event] = set()
        self._crowd = Throttle(_SHIPS_PER_LOOKING_SECOND)

    def wake(self, node: str | None) -> None:
        if node:
            self._crowd.record_call(node, asyncio.get_running_loop().time())
        for wake in self._wakes:
            wake.set()

    @activity.defn(name=APPLY)
    async def apply(self, shift: PumpRun) -> None:
        now = asyncio.get_running_loop().time
        end, wake = now() + shift.seconds, asyncio.Event()
        slots = asyncio.Semaphore(_STREAMS_AT_ONCE)
        turns: dict[Stream, asyncio.Task[None]] = {}

        async def turn(stream: Stream) -> None:
            async with slots:
                await self.take_turn(stream)
            del turns[stream]
            wake.set()

        self._wakes.add(wake)
        try:
            async with asyncio.TaskGroup() as tasks:
                while now() < end and not activity.is_worker_shutdown():
                    activity.heartbeat()
                    wake.clear()
                    due = await self._due(shift)
                    for stream, in_seconds in due.items():
                        if not in_seconds and stream not in turns:
                            turns[stream] = tasks.create_task(turn(stream))
                    await asyncio.sleep(min(_MAX_PAUSE_SECONDS, self._crowd.delay_seconds(now())))
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min([_LOOK_ANYWAY_SECONDS, *filter(None, due.values())])):
                            await wake.wait()
        finally:
            self._wakes.discard(wake)

    async def _due(self, shift: PumpRun) -> dict[Stream, float]:
        with suppress(StoreUnavailableError):
            async with self._database.session() as session:
                return await inbox.due(session, shift.shard, shift.shards)
        return {}

    async def take_turn(self, stream: Stream) -> None:
        """One target transaction. A failure delays this stream alone."""
        try:
            await self._apply_next(stream)
        except Exception as error:
            try:
                await self._delay(stream, describe_error(error), unexpected=not isinstance(error, HawserError))
            except StoreUnavailableError:
                await asyncio.sleep(1)

    async def _apply_next(self, stream: Stream) -> None:
        async with self._database.session() as session:
            load = await inbox.next_load(session, stream, self._plans)
            if load is None or not load.changes:
                return
            two_way = any(plan.rule.two_way for plan in load.plans.values())
            unstarted = [rule for (rule,) in await session.all("unstarted_rules", stream.origin)] if two_way else []
        from_seq = min(run[0].seq for run in load.runs if run)
        past = ShorePeerState(self._database, self._pool, self._plans, stream.origin, unstarted, from_seq)
        with trace_batches("apply", _batches(load)):
            async with self._pool.connection() as mysql:
                outcome = await self._applier.apply(mysql, load, past)
                async with self._database.session() as session:
                    load = await inbox.covered(session, load, outcome, self._plans)
                    answered = await _answered(session, load) if is_tracing() else {}
                lookups = await _look_up(self._applier.shapes(mysql), load, outcome)
        with trace_batches("result", [*_batches(load), *answered], stream.origin):
            async with self._database.transaction() as session:
                if not await inbox.settle(session, load, outcome, self._plans, lookups):
                    return
        for batch, emitted_at in answered.items():
            start_span("deliver", batch, int(emitted_at.timestamp() * 1e9), stream.origin).end()
        for rule, hold in outcome.parked.items():
            if hold.reason:
                await self._delay(stream._replace(name=PARKED_PREFIX + rule), hold.reason)

    async def _delay(self, stream: Stream, reason: str, unexpected: bool = False) -> None:
        async with self._database.session() as session:
            failures = await inbox.failures(session, stream) + 1
            delay = backoff_seconds(failures, self._backoff_max_seconds, self._random)
            await inbox.note_failure(session, stream, full_stop(reason), delay)
        if worth_logging(failures):
            place = {"node": stream.origin, "stream": stream.name}
            log.warning(
                "applying waits (%d in a row): %s", failures, without_key(reason), exc_info=unexpected, extra=place
            )


def _batches(load: ApplyBatch) -> list[TracedBatch]:
    return [TracedBatch(load.stream.origin, load.stream.epoch, run[0].seq, len(run)) for run in load.runs]


async def _answered(session: Session, load: ApplyBatch) -> dict[TracedBatch, datetime]:
    """The pages of commands that get their results from these changes, and when each was made."""
    reports = (each for each in load.changes if each.operation == Operation.PROGRESS and control.is_well_formed(each))
    through = {
        load.plans[each.assignment].rule.name: control.read(control.ProgressMessage, each).seq for each in reports
    }
    rows = await session.all("answered_pages", load.stream.origin, through) if through else []
    return {TracedBatch(SHORE, SHORE_EPOCH, seq, changes): emitted_at for seq, changes, emitted_at in rows}


async def _look_up(shapes: TableBinder, load: ApplyBatch, outcome: ApplyOutcome) -> Lookups:
    keys: defaultdict[int, list[Row]] = defaultdict(list)
    for assignment, key in keys_in_question(load, outcome):
        keys[assignment].append(key)
    found = Lookups()
    for assignment, wanted in keys.items():
        identities = await identify(shapes.mysql, load.plans[assignment], wanted)
        found.identities |= {(assignment, key): identity for key, identity in identities.items()}
    duplicates = {seq for seq, (fate, _) in outcome.exceptions.items() if fate == ApplyStatus.DUPLICATE}
    for change in (each for each in load.changes if each.seq in duplicates and each.operation == Operation.INSERT):
        if rival := await find_rival(shapes, load.plans[change.assignment], change.key + change.values):
            found.rivals[change.assignment, change.key] = rival
    answers = (it for it in load.changes if it.operation == Operation.ANSWER and it.seq not in outcome.exceptions)
    for letter in (each for each in answers if each.values and control.read(AnswerMessage, each).shows_rival):
        plan = load.plans[letter.assignment]
        if plan.rule.two_way and (rival := await find_rival(shapes, plan, letter.values, only_if_absent=True)):
            found.rivals[letter.assignment, letter.key] = rival
    return found
