"""Coalescing and expiry, against a model of a target with a unique key and a foreign key."""

from dataclasses import replace
from random import Random

import pytest

from hawser.core.apply.detector import ConflictDetector
from hawser.core.base.errors import RowFaultError
from hawser.core.capture.batching import BatchPacker, order_matters
from hawser.core.capture.expiry import add_to_count
from hawser.core.link.node_config import ExpiryOrder
from hawser.core.link.protocol import ExpiryCount
from hawser.core.messages import control, skipping, wire
from hawser.core.messages.skipping import CancelledOut, ExpiredBy, MergedInto
from hawser.core.rows.changes import AFTER_EXPIRY, ApplyStatus, Batch, Operation
from hawser.core.rows.schema import Column, Table, TableName
from hawser.core.rules.mapping import Mapper
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.rules import Rule

NAMES = ("id", "code", "up", "n", "at")
TABLE = Table(
    TableName("a", "t"),
    tuple(Column(name, "date" if name == "at" else "int") for name in NAMES),
    ("id",),
    constrained=("id", "code", "up"),
    referenced=("id",),
)


def make_plan(table=TABLE, **settings):
    rule = {"name": "r", "table": str(table.name), "direction": "up", "priority": "low", "columns": NAMES}
    rule["business_time"] = "at"
    return Plan(Assignment(id=1, version=1, rule=Rule.model_validate(rule | settings), target=table, bindings={}))


def is_valid(rows):
    """Returns whether the rows satisfy the unique key on `code` and the foreign key on `up`."""
    codes = [row[1] for row in rows.values() if row[1] is not None]
    return len(set(codes)) == len(codes) and all(row[2] in (None, *rows) for row in rows.values())


def changes_of(plan, writes):
    mapper = Mapper(plan, plan.assignment.target, "ship")
    drafts = (mapper.draft(old, new, bool(old), bool(new), lambda _: None)[0] for old, new in writes)
    return [draft.to_change(seq, 1, (1, seq, 0), 1) for seq, draft in enumerate(filter(None, drafts), 1)]


def history(random, rows, count):
    """Makes `count` random writes to `rows` that the table's keys allow, and yields each one's row before and after."""
    while count:
        key, after = random.randrange(6), dict(rows)
        old, new = after.pop(key, None), list(rows.get(key, (key, None, None, 0, "2026-01-01")))
        at = random.choice([0, 1, 2, 3, 3, 3, 3])
        new[at] = random.choice([*range(6), *[None] * 3 * (at > 0)])
        new = None if old and random.random() < 0.2 else tuple(new)
        if (
            new != old
            and (not new or new[0] not in after)
            and is_valid(after := after | ({new[0]: new} if new else {}))
        ):
            rows.clear()
            rows |= after
            count -= 1
            yield old, new


def apply(plan, rows, changes):
    """Applies the changes to `rows`, and asserts that each applies and breaks no key."""
    detector = ConflictDetector(plan, "shore")
    for change in changes:
        detector.validate(change)
        if not control.is_control_message(change):
            decision = detector.decide(change, rows.pop(change.key[0], None))
            assert decision.status == ApplyStatus.APPLIED
            rows |= {decision.result[0]: decision.result} if decision.result else {}
            assert is_valid(rows)


def test_coalescing_gives_the_same_rows_breaks_no_key_and_accounts_for_every_change():
    plan, merged, cancelled = make_plan(coalesce=True), 0, 0
    for seed in range(400):
        random, source, target = Random(seed), {}, {}
        changes = changes_of(plan, history(random, source, 60))
        cut = random.randrange(1, len(changes))
        for part in (changes[:cut], changes[cut:]):
            packer = BatchPacker(1 << 20)
            packer.add(plan, part, 100)
            sent = wire.decode(wire.encode(Batch(1, packer.changes(list_skipped=True)))).changes
            apply(plan, target, sent)
            groups = [
                group
                for change in filter(control.is_control_message, sent)
                for group in skipping.unpack(control.read(control.SkippedMessage, change).packed, change.seq)
            ]
            carried = {change.seq: change.key for change in sent if not control.is_control_message(change)}
            keys = carried | {seq: group.key for group in groups for seq in group.seqs}
            assert (keys, sent[-1].seq) == ({change.seq: change.key for change in part}, part[-1].seq)
            assert all(group.reason in (CancelledOut(), *map(MergedInto, carried)) for group in groups)
            merged += sum(len(group.seqs) for group in groups if isinstance(group.reason, MergedInto))
            cancelled += sum(group.reason == CancelledOut() for group in groups)
        assert target == source
    assert merged > 3000
    assert cancelled > 50


def test_nothing_merges_across_a_control_message_that_shows_the_table():
    plan, packer = make_plan(coalesce=True), BatchPacker(1 << 20)
    first, _, last = changes_of(plan, [((1, 1, 1, n, None), (1, 1, 1, n + 1, None)) for n in range(3)])
    whole = control.control_message(1, Operation.WHOLE, (1,), control.FetchMessage(1, 0), (1, 1, 1, 1, None))._replace(
        seq=2
    )
    packer.add(plan, [first, whole, last], 100)
    assert packer.changes(list_skipped=True) == [first, whole, last]


@pytest.mark.parametrize("keeps_deletes", [False, True])
def test_expiry_takes_only_what_was_counted_and_a_later_change_fits_the_row_that_was_left(keeps_deletes):
    plan, old, new = make_plan(), "2020-01-01", "2026-01-01"

    def row(key, n, at):
        return key, None, None, n, at

    writes = [(row(1, 0, old), row(1, 1, old)), (row(1, 1, old), row(1, 2, new)), (row(2, 0, old), None)]
    writes += [(None, row(2, 5, new)), (None, row(3, 0, None)), (None, row(4, 0, old))]
    order = ExpiryOrder(id=7, rule="r", column="at", cutoff="2025-01-01", keeps_deletes=keeps_deletes, through=5)
    packer = BatchPacker(1 << 20, [order])
    packer.add(plan, changes_of(plan, writes), 100)
    expired = [(ExpiredBy(7), [seq]) for seq in ([1] if keeps_deletes else [1, 3])]
    assert [(group.reason, group.seqs) for group in packer.skipped()["r"]] == expired
    partial, *others = (
        change for change in packer.changes(list_skipped=True) if not control.is_control_message(change)
    )
    assert (partial.baseline, ConflictDetector(plan, "shore").decide(partial, row(1, 0, old)).fetch) == (
        AFTER_EXPIRY,
        True,
    )
    target = {1: row(1, 0, old), 2: row(2, 0, old)}
    apply(plan, target, others)
    assert list(target.values())[1:] == [row(2, 5, new), row(3, 0, None), row(4, 0, old)]


@pytest.mark.parametrize(("reason", "code"), [(MergedInto(7), 7), (CancelledOut(), 0), (ExpiredBy(7), -7)])
def test_a_reason_for_skipping_is_stored_as_the_integer_that_released_clients_use(reason, code):
    assert (skipping.pack_reason(reason), skipping.unpack_reason(code)) == (code, reason)


@pytest.mark.parametrize(
    "packed", [b"", b"\x90", skipping.pack([skipping.SkippedGroup(skipping.MergedInto(5), 1, (1,), [3], bytearray(1))])]
)
def test_a_damaged_list_of_skipped_changes_is_refused(packed):
    with pytest.raises(RowFaultError):
        skipping.unpack(packed, 9)


# Each table with its parents and its direct relatives. An order cascades to its lines.
FAMILY = {
    "order": ([], ["order", "line", "bill"]),
    "line": (["order"], ["order", "line", "note"]),
    "note": (["line"], ["line", "note"]),
    "bill": (["order"], ["order", "bill"]),
    "log": ([], []),
}


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("order", "line", True),
        ("order", "note", True),
        ("log", "log", True),
        ("line", "bill", False),
        ("note", "bill", False),
        ("order", "log", False),
    ],
)
def test_order_matters_between_rules_that_share_a_table_a_foreign_key_or_a_cascade(one, other, expected):
    def plan_of(name):
        parents, related = (tuple(TableName("a", relative) for relative in names) for names in FAMILY[name])
        table = replace(TABLE, name=TableName("a", name), parents=parents, related=related)
        return make_plan(table, name=name)

    assert order_matters(plan_of(one), plan_of(other)) == order_matters(plan_of(other), plan_of(one)) == expected


def inserts(plan, *dates):
    return changes_of(plan, [(None, (key, None, None, 0, date)) for key, date in enumerate(dates)])


def test_a_full_batch_takes_the_rest_of_its_transaction_and_no_more():
    plan, packer = make_plan(), BatchPacker(limit_bytes=1)
    assert packer.admit(page=5, previous_boundary=4, light=False)
    packer.add(plan, inserts(plan, None), 100)
    assert packer.admit(page=6, previous_boundary=4, light=False)
    assert not packer.admit(page=7, previous_boundary=6, light=False)
    assert packer.last_page == 6


def test_a_light_batch_takes_only_light_pages():
    packer = BatchPacker(1 << 20, light=True)
    assert (packer.admit(1, 0, light=True), packer.admit(2, 1, light=False)) == (True, False)


def test_an_expiry_counts_the_changes_that_the_batch_then_leaves_out_and_the_batch_ends_after_them():
    plan, count = make_plan(), ExpiryCount(through=0, changes=0, size_bytes=0)
    order = ExpiryOrder(id=1, rule="r", column="at", cutoff="2026-01-01", keeps_deletes=False)
    changes = inserts(plan, "2025-01-01", "2026-06-01", None, "2025-06-01")
    for part in (changes[:2], changes[2:]):
        add_to_count(count, order, plan, part, lambda change: 10 * change.seq)
    assert count == ExpiryCount(through=4, changes=2, size_bytes=50)
    packer = BatchPacker(1 << 20, [order.model_copy(update={"through": count.through})])
    packer.add(plan, changes, 100)
    assert [group.seqs for group in packer.skipped()["r"]] == [[1], [4]]
    assert packer.last_seqs == {"r": packer.changes(list_skipped=False)[-1].seq} == {"r": 4}
