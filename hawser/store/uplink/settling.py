"""Records the results of an apply batch, once the shore's MySQL has committed it.

The batch has the ship's own changes, whose results follow from their apply status. It also has the ship's control
messages, which say among other things what the ship did with the shore's commands. Most changes are simply applied, and
get only a receipt. Any other change also gets a row in the table `exceptions`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256
from operator import attrgetter

from hawser.core.apply.detector import OUT_OF_SCOPE
from hawser.core.apply.streams import ApplyBatch, ApplyOutcome, last_seqs, without_key
from hawser.core.apply.triggers import alert_for
from hawser.core.base.errors import RowFaultError
from hawser.core.messages import control, skipping
from hawser.core.messages.control import (
    AnswerMessage,
    FetchMessage,
    NoticeKind,
    NoticeMessage,
    ProgressMessage,
    SkippedMessage,
    SnapshotPayload,
    is_control_message,
)
from hawser.core.messages.skipping import ExpiredBy
from hawser.core.rows.changes import (
    BEFORE_PARENT,
    KEY_ONLY,
    SET_ASIDE,
    SUPERSEDED,
    ApplyStatus,
    Change,
    Operation,
    Result,
)
from hawser.core.rows.leaving import RETAINED
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.store.conflicts import conflict_queries, conflicts
from hawser.store.conflicts.evidence import EvidenceRecorder
from hawser.store.db import db_queries, journal, results
from hawser.store.db.db_queries import NewResultException
from hawser.store.db.results import SHORE_RESULTS_EPOCH, datetime_from_ms
from hawser.store.repairs import blocking, repair_queries
from hawser.store.snapshots import chunk_requests, snapshots
from hawser.store.uplink import uplink_queries
from hawser.store.uplink.uplink_queries import FlowIncrement

_LATENCY_SAMPLES = 20
_SIMPLY_APPLIED = (ApplyStatus.APPLIED, "")
_COMMAND_RESULTS: dict[int, Result | None] = {
    ApplyStatus.APPLIED: Result.COMMAND_APPLIED,
    ApplyStatus.ALREADY: Result.COMMAND_ALREADY_APPLIED,
    ApplyStatus.REJECTED: Result.COMMAND_REJECTED,
    ApplyStatus.FETCHING: None,
}


def keys_to_look_up(batch: ApplyBatch, outcome: ApplyOutcome) -> Iterator[tuple[int, Row]]:
    """Yields the assignment and the key of each row whose identity `ResultRecorder` will need."""
    for change in batch.changes:
        status, reason = outcome.exceptions.get(change.seq, _SIMPLY_APPLIED)
        is_open = status in (*SET_ASIDE, ApplyStatus.FETCHING) or _may_collide(change, reason)
        if change.operation in (Operation.WHOLE, Operation.ANSWER) or is_open:
            plan = batch.plans[change.assignment]
            yield from ((change.assignment, key) for key in plan.keys(change) if len(key) == plan.key_width)


def _may_collide(change: Change, reason: str) -> bool:
    """Returns whether the change may have been rejected because its key is that of another ship's row."""
    return change.operation == Operation.INSERT and reason == OUT_OF_SCOPE and not change.fault


@dataclass
class _Tally:
    """Collects the figures of a `FlowIncrement`, for one rule and direction."""

    through: int = 0
    applied: int = 0
    rejected: int = 0
    conflicted: int = 0
    last_applied_at: datetime | None = None
    last_rejection: str | None = None
    latencies_ms: list[int] = field(default_factory=list)
    merged: int = 0
    expired: int = 0

    def count(self, result: Result | None, reason: str, changes: int = 1) -> None:
        if result in (Result.REJECTED, Result.COMMAND_REJECTED) and changes:
            self.rejected += changes
            # This goes into alerts, and so to webhooks. The change's own result has the key.
            self.last_rejection = without_key(reason)
        elif result in (Result.CONFLICT_RECORDED, Result.COMMAND_CONFLICT_REPORTED):
            self.conflicted += changes
        elif result:
            self.applied += changes


class ResultRecorder:
    """Records the results of one apply batch, in one transaction that holds the node's lock."""

    def __init__(self, evidence: EvidenceRecorder, batch: ApplyBatch, outcome: ApplyOutcome) -> None:
        self._evidence, self._batch, self._outcome = evidence, batch, outcome
        self._session = evidence.session
        self._node = batch.stream.origin
        self._tallies: defaultdict[tuple[str, str], _Tally] = defaultdict(_Tally)
        """The figures so far, by rule and direction."""
        self._exceptions: list[NewResultException] = []
        """The rows for the table `exceptions` that have not been written yet."""
        self._last_counted_command = 0
        self._catch_up_keys: dict[tuple[str, End], set[Row]] = {}
        """The keys that are left to a catch-up, by rule and source."""
        self._before_parents: set[tuple[str, End]] = set()
        """The rule and the source of each row that was applied before its parent."""
        self._retained: list[bytes] = []
        """The identities of the rows that the ship has retained outside its scope."""
        self._outside_parents: dict[bytes, tuple[str, Row]] = {}
        """By identity, the rule and the key of each row outside the scope to which the ship's rows refer."""
        self._altered: dict[str, str] = {}
        """The last reason that names a trigger which has changed a synced value, by rule."""
        self._has_follow_up = False
        """Whether the batch may have led to more work, such as a conflict or a fetch."""

    async def record(self, changes: Sequence[Change]) -> None:
        """Records the results of the batch's finished changes, and signals the workflows that wait for them."""
        exceptions, plans = self._outcome.exceptions, self._batch.plans
        writes: defaultdict[int, list[Change]] = defaultdict(list)
        for change in changes:
            is_message = is_control_message(change)
            if not is_message:
                writes[change.assignment].append(change)
            if is_message or change.seq in exceptions:
                await self._record_singly(plans[change.assignment], change)
        for assignment, run in writes.items():
            await self._record_receipts(plans[assignment], run)
        for change in changes:
            if change.operation == Operation.SKIPPED and change.seq not in exceptions:
                await self._record_skipped(plans[change.assignment], change)
        for rule, seq in last_seqs(changes, plans).items():
            self._tallies[rule, "up"].through = seq
        await self._finish()

    async def _record_receipts(self, plan: Plan, run: Sequence[Change]) -> None:
        """Stores the receipts of one assignment's writes, and counts those that were simply applied."""
        outcome = self._outcome
        await results.add_receipts(self._session, self._batch.stream, plan, run, outcome.applied_ms)
        tally = self._tallies[plan.rule.name, "up"]
        tally.applied += sum(change.seq not in outcome.exceptions for change in run)
        tally.last_applied_at = datetime_from_ms(outcome.applied_ms) if tally.applied else None
        sampled = run[:: len(run) // _LATENCY_SAMPLES + 1]
        tally.latencies_ms += [max(0, outcome.applied_ms - change.committed_ms) for change in sampled]

    async def _finish(self) -> None:
        """Writes what has been collected in memory, and signals the workflows."""
        session, node = self._session, self._node
        await self._write_exceptions()
        for (rule, source), keys in self._catch_up_keys.items():
            await blocking.keep_keys(session, node, rule, source, keys)
            if () in keys and await self._is_in_family(rule):
                await blocking.heal_unknown_move(session, node, rule, source)
        for rule, source in sorted(self._before_parents):
            await snapshots.check_orphans(session, node, rule, source)
        if self._retained:
            await conflict_queries.add_retained_rows(session, node, self._retained)
        if parents := self._outside_parents:
            rules, packed = (
                [rule for rule, _ in parents.values()],
                chunk_requests.pack_keys(key for _, key in parents.values()),
            )
            await repair_queries.add_outside_parents(session, node, rules, list(parents), packed)
        for rule, reason in self._altered.items():
            await journal.note_altered_value(session, node, rule, reason)
        flows = [FlowIncrement(node, rule, way, **vars(tally)) for (rule, way), tally in self._tallies.items()]
        await uplink_queries.add_to_flows(session, flows)
        if self._has_follow_up or any(flow.through for flow in flows if flow.direction == "down"):
            await uplink_queries.signal_delivery(session, node, int(self._has_follow_up))
        await self._evidence.send_signals()
        await conflicts.release_arrived(session, node)

    async def _is_in_family(self, rule: str) -> bool:
        """Returns whether the rule follows another, or another follows it."""
        running = (plan.rule for plan in await self._evidence.plans.running(self._session, self._node))
        return any(other.follows and rule in (other.name, other.follows.rule) for other in running)

    async def _record_singly(self, plan: Plan, change: Change) -> None:
        """Records a control message, or a write that was not simply applied."""
        code, reason = self._outcome.exceptions.get(change.seq, _SIMPLY_APPLIED)
        is_write = not is_control_message(change)
        needs_catch_up = is_write and (change.fault == KEY_ONLY or reason == SUPERSEDED)
        if needs_catch_up and await self._leave_to_catch_up(plan, "ship", change.seq, change):
            return
        status = ApplyStatus(code)
        self._note_trigger(plan, reason)
        self._has_follow_up |= change.operation < Operation.PROGRESS and status != ApplyStatus.REJECTED
        if reason == BEFORE_PARENT and status == ApplyStatus.APPLIED:
            self._before_parents.add((plan.rule.name, "ship"))
        if is_write:
            await self._record_write(plan, change, status, reason)
        elif change.operation == Operation.WHOLE and control.is_well_formed(change):
            await self._record_whole_row(plan, change, status, reason)
        elif change.operation == Operation.CHUNK and control.is_well_formed(change):
            await chunk_requests.mark_read(self._session, self._node, control.read(SnapshotPayload, change).request)
        elif status != ApplyStatus.REJECTED:
            await self._record_message(plan, change)

    def _note_trigger(self, plan: Plan, reason: str) -> None:
        if alert_for(reason):
            self._altered[plan.rule.name] = reason

    async def _leave_to_catch_up(self, plan: Plan, source: End, seq: int, change: Change) -> bool:
        """Leaves a change's keys, and its result, to a catch-up. Returns False if the rule does not run that way."""
        rule, keys = plan.rule.name, plan.keys(change)
        if (rule, source) not in self._catch_up_keys and not (
            plan.rule.sent_by(source)
            and await blocking.open_catch_up(self._session, self._node, rule, source, change.assignment)
        ):
            return False
        self._catch_up_keys.setdefault((rule, source), set()).update(keys)
        epoch = self._batch.stream.epoch if source == "ship" else SHORE_RESULTS_EPOCH
        key_hash = sha256(chunk_requests.pack_keys(keys)[-1]).digest()
        self._exceptions.append(NewResultException(self._node, epoch, seq, rule, None, KEY_ONLY, None, key_hash))
        return True

    async def _record_write(self, plan: Plan, change: Change, status: ApplyStatus, reason: str) -> None:
        result, conflict = await self._result_of_change(plan, change, status, reason)
        self._tallies[plan.rule.name, "up"].count(result, reason)
        if result != Result.APPLIED or alert_for(reason):
            self._add_exception(plan, change, self._batch.stream.epoch, change.seq, result, reason, conflict)

    async def _record_whole_row(self, plan: Plan, message: Change, status: ApplyStatus, reason: str) -> None:
        """Records the arrival of a row that the shore has fetched from the ship."""
        result, conflict = await self._result_of_change(plan, message, status, reason)
        if status == ApplyStatus.REJECTED:
            await self._evidence.record_unreadable(plan, message, reason)
        seq = control.read(FetchMessage, message).seq
        await self._finish_fetches(plan, message, "up", seq, result, reason, conflict)

    async def _result_of_change(
        self, plan: Plan, change: Change, status: ApplyStatus, reason: str
    ) -> tuple[Result | None, int | None]:
        """Returns a change's result, and the id of the conflict to whose evidence this adds it, if any.

        A change that waits for its whole row has no result yet.
        """
        if status in SET_ASIDE and (conflict := await self._evidence.record_change(plan, change, status, reason)):
            return Result.CONFLICT_RECORDED, conflict
        if status == ApplyStatus.FETCHING:
            return None, None
        return Result.APPLIED if status in (ApplyStatus.APPLIED, ApplyStatus.ALREADY) else Result.REJECTED, None

    async def _record_message(self, plan: Plan, message: Change) -> None:
        """Records an answer, a comparison, a notice or a progress message that the applier has accepted."""
        if message.operation == Operation.ANSWER:
            await self._record_answer(plan, message, control.read(AnswerMessage, message))
        elif message.operation == Operation.COMPARISON:
            await chunk_requests.record_comparison(self._session, self._node, control.read(SnapshotPayload, message))
        elif message.operation == Operation.NOTICE:
            notice = control.read(NoticeMessage, message)
            if plan.rule.sent_by("ship") or notice.kind == NoticeKind.RESTORED:
                await blocking.handle_notice(
                    self._session, self._node, plan.rule.name, "ship", message.assignment, notice
                )
        elif message.operation == Operation.PROGRESS:
            progress = control.read(ProgressMessage, message)
            tally = self._tallies[plan.rule.name, "down"]
            tally.through = max(tally.through, progress.seq)
            tally.applied += progress.changes
            if progress.changes:
                tally.last_applied_at = datetime_from_ms(message.committed_ms)
                tally.latencies_ms.append(progress.latency_ms)

    async def _record_answer(self, plan: Plan, message: Change, answer: AnswerMessage) -> None:
        """Records what the ship did with a command, a verdict or a whole row."""
        if answer.reason == BEFORE_PARENT and plan.rule.sent_by("shore"):
            self._before_parents.add((plan.rule.name, "shore"))
        if answer.reason == RETAINED or answer.names_outside_parent:
            self._note_outside_row(plan, message, answer)
        if answer.names_outside_parent:
            return
        self._note_trigger(plan, answer.reason)
        if answer.shows_rival:
            await self._evidence.record_rival(plan, message)
            return
        conflict = None
        if answer.operation == Operation.VERDICT:
            conflict = await self._evidence.record_verdict_answer(message, answer)
        elif answer.status in SET_ASIDE and message.key and plan.rule.sent_by("shore"):
            conflict = await self._evidence.record_answer(plan, message, answer)
        result = _COMMAND_RESULTS.get(
            answer.status, Result.COMMAND_CONFLICT_REPORTED if conflict else Result.COMMAND_REJECTED
        )
        if answer.operation == Operation.WHOLE:
            result = Result.COMMAND_APPLIED if answer.status == ApplyStatus.ALREADY else result
            await self._finish_fetches(plan, message, "down", answer.subject, result, answer.reason, conflict)
        else:
            await self._record_command_result(plan, message, answer, result, conflict)

    def _note_outside_row(self, plan: Plan, message: Change, answer: AnswerMessage) -> None:
        """Notes a row outside the ship's scope to which rows on the ship refer."""
        if identity := self._evidence.identities.get((message.assignment, message.key)):
            if answer.reason == RETAINED:
                self._retained.append(identity)
            self._outside_parents[identity] = (plan.rule.name, message.key)

    async def _record_command_result(
        self, plan: Plan, message: Change, answer: AnswerMessage, result: Result | None, conflict: int | None
    ) -> None:
        """Records an answered command's result, unless that is left to a catch-up, and corrects the flow's counts."""
        is_write = answer.operation <= Operation.DELETE
        needs_catch_up = is_write and answer.reason == SUPERSEDED
        if needs_catch_up and await self._leave_to_catch_up(plan, "shore", answer.seq, message):
            result = None
        else:
            self._add_exception(plan, message, SHORE_RESULTS_EPOCH, answer.seq, result, answer.reason, conflict)
        # A command that moves a row is answered once for each key, and must be counted only once.
        if is_write and answer.seq != self._last_counted_command:
            self._last_counted_command = answer.seq
            tally = self._tallies[plan.rule.name, "down"]
            # A progress message counts every command as applied.
            tally.applied -= 1
            tally.count(result, answer.reason)

    async def _record_skipped(self, plan: Plan, message: Change) -> None:
        """Stores receipts and results for the changes that the ship has merged, cancelled out or expired."""
        session, stream, rule = self._session, self._batch.stream, plan.rule.name
        try:
            groups = skipping.unpack(control.read(SkippedMessage, message).packed, message.seq)
        except RowFaultError:
            return
        allowed = await uplink_queries.allowed_skips(session, self._node, rule)
        # The shore ignores an expiry that it has not ordered.
        groups = [
            group
            for group in groups
            if group.assignment in allowed.assignments
            and (not isinstance(group.reason, ExpiredBy) or group.reason.order in allowed.expiries)
        ]
        plans = await self._evidence.plans.get(session, {group.assignment for group in groups})
        for assignment, own_plan in plans.items():
            stubs = [
                message._replace(seq=seq, operation=operation, key=group.key, details=())
                for group in groups
                if group.assignment == assignment
                for seq, operation in zip(group.seqs, group.operations, strict=True)
            ]
            stubs.sort(key=attrgetter("seq"))
            await results.add_receipts(session, stream, own_plan, stubs, self._outcome.applied_ms)
        merged, expired = await results.add_skipped(session, self._node, stream.epoch, rule, groups)
        self._tallies[rule, "up"].merged += merged
        self._tallies[rule, "up"].expired += expired

    def _add_exception(
        self, plan: Plan, change: Change, epoch: int, seq: int, result: Result | None, reason: str, conflict: int | None
    ) -> None:
        """Queues a row for `exceptions`. It has the key's identity if the change waits for its row or may collide."""
        needs_identity = not result or _may_collide(change, reason)
        identity = self._evidence.identities.get((change.assignment, plan.keys(change)[-1])) if needs_identity else None
        self._exceptions.append(
            NewResultException(self._node, epoch, seq, plan.rule.name, result, reason or None, conflict, identity)
        )

    async def _write_exceptions(self) -> None:
        if self._exceptions:
            await db_queries.add_exceptions(self._session, self._exceptions)
            self._exceptions = []

    async def _finish_fetches(
        self,
        plan: Plan,
        message: Change,
        direction: str,
        seq: int,
        result: Result | None,
        reason: str,
        conflict: int | None,
    ) -> None:
        """Records a whole row's result for each change, up to `seq`, that has waited for that row."""
        await self._write_exceptions()
        identity = self._evidence.identities.get((message.assignment, message.key))
        count = await uplink_queries.finish_fetches(
            self._session, self._node, identity, seq, result, reason or None, conflict
        )
        self._tallies[plan.rule.name, direction].count(result, reason, count)
