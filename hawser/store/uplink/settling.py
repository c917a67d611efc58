"""Makes results of what the shore did with a ship's changes, and of what the ship says it did with its commands."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256
from operator import itemgetter

from hawser.core.apply.detector import OUT_OF_SCOPE
from hawser.core.apply.streams import ApplyBatch, ApplyOutcome, last_seqs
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
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.store.conflicts import conflicts
from hawser.store.conflicts.evidence import EvidenceRecorder
from hawser.store.db import db_queries, results
from hawser.store.db.results import SHORE_RUN, moment
from hawser.store.repairs import blocking
from hawser.store.snapshots import chunk_requests, snapshots
from hawser.store.uplink import uplink_queries

_LATENCY_SAMPLES = 20
_USUAL = (ApplyStatus.APPLIED, "")
_COMMAND_RESULTS: dict[int, Result | None] = {
    ApplyStatus.APPLIED: Result.COMMAND_APPLIED,
    ApplyStatus.ALREADY: Result.COMMAND_ALREADY_APPLIED,
    ApplyStatus.REJECTED: Result.COMMAND_REJECTED,
    ApplyStatus.FETCHING: None,
}


def keys_in_question(load: ApplyBatch, outcome: ApplyOutcome) -> Iterator[tuple[int, Row]]:
    """By assignment, those that `Settling` needs the identities of."""
    for change in load.changes:
        fate, reason = outcome.exceptions.get(change.seq, _USUAL)
        is_open = fate in (*SET_ASIDE, ApplyStatus.FETCHING) or _collides(change, reason)
        if change.operation in (Operation.WHOLE, Operation.ANSWER) or is_open:
            plan = load.plans[change.assignment]
            yield from ((change.assignment, key) for key in plan.keys(change) if len(key) == plan.key_width)


def _collides(change: Change, reason: str) -> bool:
    """Whether it may have been rejected because its key is that of another ship's row."""
    return change.operation == Operation.INSERT and reason == OUT_OF_SCOPE and not change.fault


@dataclass
class _Tally:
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
            self.rejected, self.last_rejection = self.rejected + changes, reason
        elif result in (Result.CONFLICT_RECORDED, Result.COMMAND_CONFLICT_REPORTED):
            self.conflicted += changes
        elif result:
            self.applied += changes


class Settling:
    """For one transaction, which holds the node's lock."""

    def __init__(self, testimony: EvidenceRecorder, load: ApplyBatch, outcome: ApplyOutcome) -> None:
        self._testimony, self._session, self._load, self._outcome = testimony, testimony.session, load, outcome
        self._node = load.stream.origin
        self._tallies: defaultdict[tuple[str, str], _Tally] = defaultdict(_Tally)
        self._exceptions: list[tuple[object, ...]] = []
        self._counted = 0
        self._kept: dict[tuple[str, End], set[Row]] = {}
        self._before_parents: set[tuple[str, End]] = set()

    async def record(self, changes: Sequence[Change]) -> None:
        session, outcome, plans = self._session, self._outcome, self._load.plans
        plain: defaultdict[int, list[Change]] = defaultdict(list)
        follows = False
        for change in changes:
            if not is_control_message(change):
                plain[change.assignment].append(change)
            if is_control_message(change) or change.seq in outcome.exceptions:
                fate, reason = outcome.exceptions.get(change.seq, _USUAL)
                is_kept = not is_control_message(change) and (change.fault == KEY_ONLY or reason == SUPERSEDED)
                if is_kept and await self._keep(plans[change.assignment], "ship", change.seq, change):
                    continue
                follows |= change.operation < Operation.PROGRESS and fate != ApplyStatus.REJECTED
                await self._take(plans[change.assignment], change, ApplyStatus(fate), reason)
        for assignment, run in plain.items():
            await results.add_receipts(session, self._load.stream, plans[assignment], run, outcome.applied_ms)
            tally = self._tallies[plans[assignment].rule.name, "up"]
            tally.applied += sum(change.seq not in outcome.exceptions for change in run)
            tally.last_applied_at = moment(outcome.applied_ms) if tally.applied else None
            sampled = run[:: len(run) // _LATENCY_SAMPLES + 1]
            tally.latencies_ms += [max(0, outcome.applied_ms - change.committed_ms) for change in sampled]
        for change in changes:
            if change.operation == Operation.SKIPPED and change.seq not in outcome.exceptions:
                await self._take_spared(plans[change.assignment], change)
        for rule, seq in last_seqs(changes, plans).items():
            self._tallies[rule, "up"].through = seq
        await self._write_exceptions()
        for (rule, source), keys in self._kept.items():
            await blocking.keep(session, self._node, rule, source, keys)
        for rule, source in sorted(self._before_parents):
            await snapshots.check_orphans(session, self._node, rule, source)
        flows = [(self._node, *flow, *vars(tally).values()) for flow, tally in self._tallies.items()]
        await uplink_queries.count_in_flow(session, flows)
        if follows or any(tally.through for (_, way), tally in self._tallies.items() if way == "down"):
            await uplink_queries.note_answers(session, self._node, int(follows))
        await self._testimony.send_signals()
        await conflicts.note_arrivals(session, self._node)

    async def _keep(self, plan: Plan, source: End, seq: int, change: Change) -> bool:
        """Notes the keys of a change that gets its result from a catch-up."""
        rule, keys = plan.rule.name, plan.keys(change)
        if (rule, source) not in self._kept and not (
            plan.rule.sent_by(source)
            and await blocking.open_catch_up(self._session, self._node, rule, source, change.assignment)
        ):
            return False
        self._kept.setdefault((rule, source), set()).update(keys)
        epoch, key_hash = (
            self._load.stream.epoch if source == "ship" else SHORE_RUN,
            sha256(chunk_requests.packed(keys)[-1]).digest(),
        )
        self._exceptions.append((self._node, epoch, seq, rule, None, KEY_ONLY, None, key_hash))
        return True

    async def _take(self, plan: Plan, change: Change, fate: ApplyStatus, reason: str) -> None:
        if reason == BEFORE_PARENT and fate == ApplyStatus.APPLIED:
            self._before_parents.add((plan.rule.name, "ship"))
        if change.operation == Operation.WHOLE and control.is_well_formed(change):
            result, conflict = await self._result_up(plan, change, fate, reason)
            if fate == ApplyStatus.REJECTED:
                await self._testimony.unreadable(plan, change, reason)
            await self._finish_fetches(
                plan, change, "up", control.read(FetchMessage, change).seq, result, reason, conflict
            )
        elif not is_control_message(change):
            result, conflict = await self._result_up(plan, change, fate, reason)
            self._tallies[plan.rule.name, "up"].count(result, reason)
            if result != Result.APPLIED:
                self._except(plan, change, self._load.stream.epoch, change.seq, result, reason, conflict)
        elif fate != ApplyStatus.REJECTED and change.operation == Operation.ANSWER:
            await self._take_answer(plan, change, control.read(AnswerMessage, change))
        elif change.operation == Operation.CHUNK and control.is_well_formed(change):
            await chunk_requests.note_read(self._session, self._node, control.read(SnapshotPayload, change).request)
        elif fate != ApplyStatus.REJECTED and change.operation == Operation.COMPARISON:
            await chunk_requests.take_comparison(self._session, self._node, control.read(SnapshotPayload, change))
        elif fate != ApplyStatus.REJECTED and change.operation == Operation.NOTICE:
            notice = control.read(NoticeMessage, change)
            if plan.rule.sent_by("ship") or notice.kind == NoticeKind.RESTORED:
                await blocking.take_notice(self._session, self._node, plan.rule.name, "ship", change.assignment, notice)
        elif fate != ApplyStatus.REJECTED and change.operation == Operation.PROGRESS:
            progress, tally = control.read(ProgressMessage, change), self._tallies[plan.rule.name, "down"]
            tally.through, tally.applied = max(tally.through, progress.seq), tally.applied + progress.changes
            if progress.changes:
                tally.last_applied_at = moment(change.committed_ms)
                tally.latencies_ms.append(progress.latency_ms)

    async def _take_spared(self, plan: Plan, letter: Change) -> None:
        """The shore takes no ship's word for an expiry that it has not ordered."""
        session, stream, rule = self._session, self._load.stream, plan.rule.name
        try:
            groups = skipping.unpack(control.read(SkippedMessage, letter).packed, letter.seq)
        except RowFaultError:
            return
        ((assignments, expiries),) = await uplink_queries.may_spare(session, self._node, rule)
        groups = [
            each
            for each in groups
            if each.assignment in assignments
            and (not isinstance(each.reason, ExpiredBy) or each.reason.order in expiries)
        ]
        for assignment, own in (await self._testimony.plans.get(session, {each.assignment for each in groups})).items():
            stubs = [
                letter._replace(seq=seq, operation=operation, key=group.key, details=())
                for group in groups
                if group.assignment == assignment
                for seq, operation in zip(group.seqs, group.operations, strict=True)
            ]
            await results.add_receipts(session, stream, own, sorted(stubs, key=itemgetter(0)), self._outcome.applied_ms)
        merged, expired = await results.add_skipped(session, self._node, stream.epoch, rule, groups)
        self._tallies[rule, "up"].merged += merged
        self._tallies[rule, "up"].expired += expired

    async def _result_up(
        self, plan: Plan, change: Change, fate: ApplyStatus, reason: str
    ) -> tuple[Result | None, int | None]:
        if fate in SET_ASIDE and (conflict := await self._testimony.change(plan, change, fate, reason)):
            return Result.CONFLICT_RECORDED, conflict
        if fate == ApplyStatus.FETCHING:
            return None, None
        return Result.APPLIED if fate in (ApplyStatus.APPLIED, ApplyStatus.ALREADY) else Result.REJECTED, None

    async def _take_answer(self, plan: Plan, letter: Change, answer: AnswerMessage) -> None:
        conflict = None
        if answer.reason == BEFORE_PARENT and plan.rule.sent_by("shore"):
            self._before_parents.add((plan.rule.name, "shore"))
        if answer.shows_rival:
            await self._testimony.row_in_the_way(plan, letter)
            return
        if answer.operation == Operation.VERDICT:
            conflict = await self._testimony.verdict_result(letter, answer)
        elif answer.status in SET_ASIDE and letter.key and plan.rule.sent_by("shore"):
            conflict = await self._testimony.report(plan, letter, answer)
        result = _COMMAND_RESULTS.get(
            answer.status, Result.COMMAND_CONFLICT_REPORTED if conflict else Result.COMMAND_REJECTED
        )
        if answer.operation == Operation.WHOLE:
            result = Result.COMMAND_APPLIED if answer.status == ApplyStatus.ALREADY else result
            await self._finish_fetches(plan, letter, "down", answer.subject, result, answer.reason, conflict)
            return
        is_kept = answer.operation <= Operation.DELETE and answer.reason == SUPERSEDED
        if is_kept and await self._keep(plan, "shore", answer.seq, letter):
            result = None
        else:
            self._except(plan, letter, SHORE_RUN, answer.seq, result, answer.reason, conflict)
        # A command that moves a row is answered once for each key. Progress counts every command as applied.
        if answer.operation <= Operation.DELETE and answer.seq != self._counted:
            tally, self._counted = self._tallies[plan.rule.name, "down"], answer.seq
            tally.applied -= 1
            tally.count(result, answer.reason)

    def _except(
        self, plan: Plan, change: Change, epoch: int, seq: int, result: Result | None, reason: str, conflict: int | None
    ) -> None:
        is_sought = not result or _collides(change, reason)
        fetching = self._testimony.identities.get((change.assignment, plan.keys(change)[-1])) if is_sought else None
        self._exceptions.append((self._node, epoch, seq, plan.rule.name, result, reason or None, conflict, fetching))

    async def _write_exceptions(self) -> None:
        if self._exceptions:
            await db_queries.add_exception(self._session, self._exceptions)
            self._exceptions = []

    async def _finish_fetches(
        self, plan: Plan, letter: Change, way: str, seq: int, result: Result | None, reason: str, conflict: int | None
    ) -> None:
        """The changes that waited for a whole row share its result."""
        await self._write_exceptions()
        identity = self._testimony.identities.get((letter.assignment, letter.key))
        count = await uplink_queries.finish_fetches(
            self._session, self._node, identity, seq, result, reason or None, conflict
        )
        self._tallies[plan.rule.name, way].count(result, reason, count)
