"""An inbox chooses the changes of the next target transaction, and parks those that the transaction has left."""

import pytest

from hawser.core.apply.inbox import Settlement, choose_last_offset, decode_runs
from hawser.core.apply.streams import MAIN_STREAM, STILL_PARKED, ApplyBatch, ApplyOutcome, ParkedRule, Stream
from hawser.core.messages import wire
from hawser.core.rows.changes import ApplyStatus, Batch, Operation
from hawser.core.rules.mapping import ChangeDraft
from tests.unit.samples import plan

MAIN, PARKED = Stream("ship-1", 1, MAIN_STREAM), Stream("ship-1", 1, "held:jobs")
PLANS = {1: plan(name="jobs"), 2: plan(name="parts")}


def changes(*seqs, assignment=1):
    return [ChangeDraft(int(Operation.DELETE), (seq,)).to_change(seq, assignment, (1, seq, 0), 0) for seq in seqs]


def seqs_of(runs):
    return [[change.seq for change in run] for run in runs]


@pytest.mark.parametrize(("target_bytes", "expected"), [(1, 10), (100, 10), (101, 20), (1000, 30)])
def test_whole_stored_batches_are_taken_until_they_reach_the_target_size(target_bytes, expected):
    assert choose_last_offset([(10, 100), (20, 100), (30, 100)], target_bytes) == expected


def test_the_main_streams_offsets_count_the_changes_as_they_arrived():
    stored = [(1, wire.encode(Batch(1, changes(50, 51)))), (3, wire.encode(Batch(1, changes(7, 8, 9))))]
    assert seqs_of(decode_runs(ApplyBatch(MAIN, 1, [], {}), stored, 4)) == [[51], [7, 8]]
    assert seqs_of(decode_runs(ApplyBatch(MAIN, 2, [], {}), stored, 5)) == [[7, 8, 9]]


def test_a_parked_streams_offsets_are_seqs():
    stored = [(7, wire.encode(Batch(1, changes(7, 9, 12, 20))))]
    assert seqs_of(decode_runs(ApplyBatch(PARKED, 7, [], {}), stored, 19)) == [[9, 12]]


def test_parked_changes_move_to_their_rules_stream_and_only_a_new_failure_backs_off():
    batch = ApplyBatch(MAIN, 0, [changes(1, 2, 3), changes(4, assignment=2)], PLANS)
    settlement = Settlement(batch, ApplyOutcome(4, 0, {}, {"jobs": ParkedRule(2, "locked"), "parts": STILL_PARKED}))
    assert seqs_of([settlement.finished]) == [[1]]
    assert [(parked.stream.name, parked.offsets) for parked in settlement.parked_batches()] == [
        ("held:jobs", (2, 3)),
        ("held:parts", (4, 4)),
    ]
    assert (settlement.blocked, settlement.may_unblock) == ({PARKED: "locked"}, False)


def test_a_parked_rule_that_finishes_changes_may_unblock_the_others():
    assert Settlement(ApplyBatch(PARKED, 1, [changes(2)], PLANS), ApplyOutcome(2, 0, {}, {})).may_unblock


def test_a_key_is_delivered_if_its_last_change_that_took_effect_has_brought_a_row():
    insert, delete, verdict = int(Operation.INSERT), int(Operation.DELETE), int(Operation.VERDICT)
    drafts = [
        ChangeDraft(insert, (1,)),
        ChangeDraft(delete, (1,)),
        ChangeDraft(delete, (2,)),
        ChangeDraft(insert, (2,)),
        ChangeDraft(insert, (3,)),
        ChangeDraft(verdict, (4,), values=(4, "a", 1)),
        ChangeDraft(verdict, (5,)),
        ChangeDraft(int(Operation.CHUNK), ()),
        ChangeDraft(insert, (6,)),
    ]
    batch = ApplyBatch(MAIN, 0, [[draft.to_change(seq, 1, (), 0) for seq, draft in enumerate(drafts, 1)]], PLANS)
    outcome = ApplyOutcome(9, 0, {5: (int(ApplyStatus.CLASH), "")}, {"jobs": ParkedRule(9, "locked")})
    settlement = Settlement(batch, outcome)
    assert (settlement.delivered_keys(["jobs"]), settlement.delivered_keys([])) == ({"jobs": [(2,), (4,)]}, {})
