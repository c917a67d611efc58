"""Each packed record can gain a field, and a later release's format is refused with an explanation."""

import sqlite3
from contextlib import closing

import msgpack
import pytest
import zstandard

from hawser.core.apply.streams import ApplyOutcome, ParkedRule
from hawser.core.base.errors import RowFaultError
from hawser.core.base.formats import LaterFormatError
from hawser.core.capture.cursor import Cursor
from hawser.core.conflicts.evidence import Evidence, ObservedRow, PostponedChange
from hawser.core.conflicts.record import Verdict
from hawser.core.conflicts.ruling import Ruling
from hawser.core.link.node_config import NodeConfig
from hawser.core.messages import chunks, control, skipping
from hawser.core.messages.control import pack_messages, read_messages
from hawser.core.rows.changes import Operation
from hawser.site.mysql.ledger import pack_outcome, unpack_outcome
from hawser.store.db.results import ChangeReceipt, pack_receipts, unpack_receipts
from ship_agent.storage import outbox, records
from ship_agent.storage.state import Format, ShipState
from tests.unit.core.capture.test_batching import changes_of, make_plan

EVIDENCE = Evidence(ObservedRow((1, "a"), "ship-1", 5, 6), ship_seq=7, postponed=PostponedChange("ship", None))
VERDICT = Verdict(Ruling("ship", (1, "a"), "why"), "ada", 2, EVIDENCE, 1)
OUTCOME = ApplyOutcome(9, 1234, {4: (2, "why")}, {"r": ParkedRule(6, "why")})
RECEIPTS = [ChangeReceipt(1, 0, ((1,),), (1, 2, 3), 4, None, None)]
MESSAGE = control.control_message(7, Operation.NOTICE, (), control.NoticeMessage(2, "why"))
CHUNK_REQUEST = chunks.ChunkRequest(2, keys=((1,),), number=4)
GROUPS = [skipping.SkippedGroup(skipping.MergedInto(1), 7, (5,), [2, 3], bytearray([1, 1]))]
RECORDS = {
    "evidence": (EVIDENCE, EVIDENCE.pack(), Evidence.unpack),
    "verdict": (VERDICT, VERDICT.pack(), Verdict.unpack),
    "outcome": (OUTCOME, pack_outcome(OUTCOME), lambda packed: unpack_outcome(9, packed)),
    "results": (RECEIPTS, pack_receipts(RECEIPTS), unpack_receipts),
    "control message": (([MESSAGE], b""), pack_messages([MESSAGE]), read_messages),
    "chunk request": (
        CHUNK_REQUEST,
        chunks.pack(CHUNK_REQUEST),
        lambda packed: chunks.unpack(chunks.ChunkRequest, packed),
    ),
    "skipped changes": (GROUPS, skipping.pack(GROUPS), lambda packed: skipping.unpack(packed, 9)),
}


def edited(packed, edit):
    """Returns a packed record with `edit` applied to its list of fields."""
    compressed = packed.startswith(zstandard.FRAME_HEADER)
    fields = msgpack.unpackb(zstandard.decompress(packed) if compressed else packed, strict_map_key=False)
    assert fields[0] == 1
    packed = msgpack.packb(edit(fields))
    return zstandard.compress(packed) if compressed else packed


@pytest.mark.parametrize("name", RECORDS)
def test_a_field_that_a_later_release_added_is_ignored(name):
    record, packed, read = RECORDS[name]
    assert read(edited(packed, lambda fields: [*fields, "later"])) == record


@pytest.mark.parametrize("name", RECORDS)
def test_a_later_format_is_refused_with_an_explanation(name):
    _, packed, read = RECORDS[name]
    with pytest.raises((LaterFormatError, RowFaultError), match="later release"):
        read(edited(packed, lambda fields: [2, *fields[1:]]))


def test_a_field_that_an_earlier_release_lacked_takes_its_default():
    assert Evidence.unpack(edited(EVIDENCE.pack(), lambda fields: fields[:10])) == EVIDENCE._replace(postponed=None)
    earlier = MESSAGE._replace(details=(2,))
    assert (control.is_well_formed(earlier), control.read(control.NoticeMessage, earlier)) == (
        True,
        control.NoticeMessage(2, ""),
    )
    assert not control.is_well_formed(MESSAGE._replace(details=()))


def test_the_records_inside_a_record_can_gain_a_field_too():
    assert Evidence.unpack(edited(EVIDENCE.pack(), lambda fields: [1, [*fields[1], "later"], *fields[2:]])) == EVIDENCE
    assert unpack_receipts(edited(pack_receipts(RECEIPTS), lambda fields: [1, [[*fields[1][0], "later"]]])) == RECEIPTS
    assert (
        unpack_outcome(9, edited(pack_outcome(OUTCOME), lambda fields: [*fields[:3], {"r": [6, "why", "later"]}]))
        == OUTCOME
    )


@pytest.fixture
def state(tmp_path):
    with closing(ShipState(tmp_path, create=True)) as state:
        yield state


@pytest.fixture
def change(state):
    """A change that is stored as the only part in the ship's outbox."""
    plan = make_plan()
    state.put_assignment(plan.assignment)
    (change,) = changes_of(plan, [(None, (1, None, None, 0, None))])
    writer = outbox.OutboxWriter(state, 0, 0)
    writer.add(change, 0)
    writer.flush(1)
    return change


def edit_state(tmp_path, sql, *arguments):
    with closing(sqlite3.connect(tmp_path / "state.sqlite", isolation_level=None)) as other:
        return other.execute(sql, arguments).fetchall()


def test_a_change_in_the_outbox_can_gain_a_field(state, change, tmp_path):
    edit_state(tmp_path, "UPDATE outbox SET body = ?", msgpack.packb((*change, "later")))
    assert outbox.read_part(state, 1) == [change]


def test_a_part_of_the_outbox_in_a_later_format_is_refused_and_kept(state, change, tmp_path):
    assert edit_state(tmp_path, "UPDATE outbox_formats SET format = format + 1 RETURNING format") == [(2,)]
    with pytest.raises(LaterFormatError, match="outbox has format 2, from a later release"):
        outbox.read_part(state, change.seq)
    assert outbox.flows(state)["r"].pending_events == 1


def test_deleting_a_part_of_the_outbox_also_deletes_its_format_number(state, change, tmp_path):
    outbox.delete_finished(state, "r", change.seq)
    assert edit_state(tmp_path, "SELECT * FROM outbox_formats") == []


def test_an_earlier_release_can_still_open_a_ships_state_after_a_recovery(state):
    state.put(Cursor(seq=5))
    with state.transaction():
        state.delete_everything()
    assert (state.get(Cursor).seq, state.get(Format).oldest_reader) == (0, 1)


def test_a_record_is_found_again_after_its_class_is_renamed(state):
    class Renamed(records.ResultProgress):
        pass

    state.put(records.ResultProgress(results=7))
    assert state.get(Renamed).results == 7


def test_each_record_has_the_key_under_which_the_last_release_stored_it():
    released = [
        "ActiveRules",
        "Counted",
        "Credentials",
        "Cursor",
        "Format",
        "Governance",
        "Health",
        "Mailbox",
        "Offer",
        "Parcels",
        "Progress",
        "Readings",
        "Renewal",
        "Reported",
        "ShoreBacklogs",
        "Snapshots",
        "Staged",
        "Trimmed",
    ]
    keys = [record.KEY for record in (*vars(records).values(), Cursor, Format, NodeConfig) if hasattr(record, "KEY")]
    assert (len(keys) == len(set(keys)), set(released) - set(keys)) == (True, set())
