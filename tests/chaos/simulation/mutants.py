"""Hawser with one safeguard taken out, to show that the checker can fail."""

import asyncio
from contextlib import ExitStack, suppress
from unittest.mock import AsyncMock, patch

from hawser.core.apply.detector import ApplyDecision, ConflictDetector
from hawser.core.base.errors import HawserError
from hawser.core.rows.changes import ApplyStatus, Operation
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import Rule
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.apply.relations import RelationGuard
from hawser.site.apply.releasing import Releaser
from hawser.site.capture.following.history import WriteHistory
from hawser.site.capture.following.scopes import TrackedChain
from hawser.site.capture.scan import CapturedWrite
from hawser.store.conflicts import conflicts
from hawser.store.conflicts.evidence import EvidenceRecorder
from hawser.store.snapshots import snapshots
from hawser.store.uplink.receiving import UploadReceiver
from tests.chaos.simulation.world import current_process


def dedupe_before_commit():
    """The gateway remembers what it has had, even if storing it then fails."""
    append, remembered = UploadReceiver._append, {}

    def remembering(self, batch, body):
        marks = remembered.setdefault((current_process.get(), self._node), {})
        marks |= {rule: max(seq, marks.get(rule, 0)) for rule, seq in self._marks.items()}
        self._marks = marks
        return append(self, batch, body)

    return patch.object(UploadReceiver, "_append", remembering)


def acknowledgement_before_commit():
    take = UploadReceiver.receive

    async def store(self, *parcel):
        await asyncio.sleep(0.5)
        with suppress(HawserError):
            async with self._session.transaction():
                await take(self, *parcel)

    async def answering_first(self, *parcel):
        await self._session._connection.execute("SAVEPOINT unstored")
        answer = await take(self, *parcel)
        await self._session._connection.execute("ROLLBACK TO unstored")
        current_process.get().spawn(store(self, *parcel))
        return answer

    return patch.object(UploadReceiver, "receive", answering_first)


def baseline_without_seen():
    return patch.object(PeerStateCache, "contested", lambda *_: False)


def verdict_without_freshness():
    decide = ConflictDetector.decide

    def trusting(self, change, row, *rest, **named):
        if change.operation != Operation.VERDICT:
            return decide(self, change, row, *rest, **named)
        result = self.plan.result(change, row)
        return ApplyDecision(ApplyStatus.APPLIED, result, write=bool(row or result))

    return patch.object(ConflictDetector, "decide", trusting)


def dropped_loop_marker():
    return patch("hawser.site.capture.scan.CapturedWrite", lambda event, origin: CapturedWrite(event, None))


def fill_from_one_end():
    """A new column is loaded one way, and the strategy decides each row that then differs."""
    loads_for = snapshots.loads_for
    stack = ExitStack()
    stack.enter_context(whole_rows_win())
    stack.enter_context(patch.object(snapshots, "loads_for", lambda *arguments: loads_for(*arguments)[-1:]))
    return stack


def whole_rows_win():
    return patch.object(Rule, "merges", False)


def counters_as_values():
    return patch.object(Plan, "additive", frozenset())


def children_pass_their_parent():
    return patch.object(RelationGuard, "has_doubtful_parent", AsyncMock(return_value=False))


def cascades_unguarded():
    """Also, an edit is rejected if its row has left the ship, or its parent has gone."""
    stack = ExitStack()
    stack.enter_context(patch.object(RelationGuard, "would_lose_edits", AsyncMock(return_value=False)))
    stack.enter_context(patch("hawser.site.apply.writes._was_in_scope", AsyncMock(return_value=False)))
    stack.enter_context(
        patch.object(EvidenceRecorder, "_may_wait", lambda self, case, *_: conflicts.related(self.session, case))
    )
    return stack


def duplicates_rejected():
    return patch("hawser.site.apply.writes.DUPLICATE_ERRORS", ())


def parents_as_they_are_now():
    """Intake gives a child the scope that its parent has by now, and not the one that it had at the child's commit."""
    return patch.object(WriteHistory, "first_after", lambda *_: None)


def moves_without_descendants():
    return patch.object(TrackedChain, "descendants", AsyncMock(return_value=[]))


def retained_without_the_move():
    return patch("hawser.site.apply.retention.unpack_update", lambda *_: {})


def retained_for_ever():
    return patch.object(Releaser, "after", AsyncMock())


def healing_without_retained_work():
    """A ship's comparison reads only the rows whose parents are in its scope."""
    return patch("ship_agent.client.source_with_retained_work", lambda shapes, plan, *_: shapes.source(plan))


MUTANTS = {
    each.__name__: each
    for each in (
        dedupe_before_commit,
        acknowledgement_before_commit,
        baseline_without_seen,
        verdict_without_freshness,
        dropped_loop_marker,
        fill_from_one_end,
        whole_rows_win,
        counters_as_values,
        children_pass_their_parent,
        cascades_unguarded,
        duplicates_rejected,
        parents_as_they_are_now,
        moves_without_descendants,
        retained_without_the_move,
        retained_for_ever,
        healing_without_retained_work,
    )
}
