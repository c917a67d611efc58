"""`hawser audit verify` finds each way of tampering with the trail."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from hawser.core.operator.audit import AuditEntry, ChainHead, check_chain

AT = datetime(2026, 3, 31, 8, tzinfo=UTC)


def trail(actor="ann"):
    entries, previous = [], ""
    for id in range(1, 6):
        fields = {"actor": actor, "action": "rule.publish", "node": None, "rule": "jobs", "subject": "a", "detail": "b"}
        entries.append(entry := AuditEntry(id=id, at=AT, hash="", **fields))
        entry.hash = previous = entry.hash_after(previous)
    return entries


HEAD = ChainHead(5, trail()[-1].hash)


def test_an_intact_trail_has_no_fault_in_any_time_zone():
    entries = [entry.model_copy(update={"at": AT.astimezone(timezone(timedelta(hours=8)))}) for entry in trail()]
    assert dict(check_chain(entries, HEAD)) == {"entries": 5, "head": f"5:{HEAD.hash}", "faults": []}


def test_an_edit_of_any_field_is_found():
    edits = [{name: "x"} for name in ("actor", "action", "node", "rule", "subject", "detail")]
    edits += [{"at": AT + timedelta(microseconds=1)}, {"node": ""}, {"node": "-"}, {"subject": "", "detail": "ab"}]
    for edit in edits:
        entries = trail()
        entries[2] = entries[2].model_copy(update=edit)
        assert [fault[:22] for fault in check_chain(entries, None).faults] == ["Entry 3 does not match"], edit


def test_an_edit_with_a_fresh_hash_shows_in_the_next_entry():
    entries = trail()
    entries[2].actor = "bob"
    entries[2].hash = entries[2].hash_after(entries[1].hash)
    assert [fault[:22] for fault in check_chain(entries, None).faults] == ["Entry 4 does not match"]


@pytest.mark.parametrize(("removed", "fault"), [({1}, "Entry 1 is missing."), ({2, 3}, "Entries 2 to 3 are missing.")])
def test_removed_entries_are_named(removed, fault):
    assert check_chain([entry for entry in trail() if entry.id not in removed], None).faults == [fault]


@pytest.mark.parametrize(("entries", "fault"), [(trail()[:3], "tail was cut"), (trail("bob"), "was rewritten")])
def test_only_a_saved_head_reveals_a_cut_tail_or_a_rewritten_chain(entries, fault):
    assert check_chain(entries, None).faults == []
    (found,) = check_chain(entries, HEAD).faults
    assert fault in found
