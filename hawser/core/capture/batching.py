"""Packs pages of a backlog into the batch of one parcel. Only here are changes coalesced or expired."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hawser.core.link.node_config import ExpiryOrder
from hawser.core.messages import chunks, control, skipping
from hawser.core.messages.skipping import CANCELLED, SkippedGroup
from hawser.core.rows.changes import LAPSED, Change, Operation
from hawser.core.rows.schema import Table
from hawser.core.rows.values import Row, digest
from hawser.core.rules.mapping import value_bytes
from hawser.core.rules.plan import Plan

# The last transaction may bring 10,000 more.
_MAX_CARRIED = 9000
_MAX_READ = 30_000

Lapsed = dict[tuple[str, Row], bytes | None]
"""By rule and key: the baseline of a target's row that has missed expired changes, or None once it has caught up."""


def expires(order: ExpiryOrder, plan: Plan, change: Change) -> bool:
    """A change that does not show its age stays."""
    if (
        control.is_control_message(change)
        or change.fault
        or (order.keeps_deletes and change.operation == Operation.DELETE)
    ):
        return False
    rule, time = plan.rule, change.business_time
    if rule.listed(rule.time_column or "") != rule.listed(order.column) or not rule.time_column:
        # It was made before the policy.
        at, values = (
            plan.position(order.column),
            dict([*enumerate(change.key), *zip(change.columns, change.values, strict=True)]),
        )
        time = None if at is None or values.get(at) is None else str(values[at])
    return time is not None and "0001" < time < order.cutoff


def _loaded_keys(plan: Plan, change: Change) -> Iterable[Row]:
    if change.operation != Operation.CHUNK:
        return ()
    return zip(
        *chunks.unpack(chunks.Chunk, control.read(control.SnapshotPayload, change).packed).values[: plan.key_width],
        strict=True,
    )


@dataclass
class _Life:
    """What the batch holds of one row since it was last interrupted."""

    seqs: list[int]
    from_insert: bool


class BatchPacker:
    def __init__(self, limit_bytes: int, orders: Sequence[ExpiryOrder] = ()) -> None:
        self._limit_bytes, self._orders = limit_bytes, orders
        self.lapsed: Lapsed = {}
        """The caller adds what is stored for the keys of each part, and stores what it holds at the end."""
        self.plans: dict[int, Plan] = {}
        self.read_bytes = self._size_bytes = self._read = 0
        self._carried: dict[int, Change] = {}
        self._lives: defaultdict[str, dict[tuple[int, Row], _Life]] = defaultdict(dict)
        self._absorbed: dict[int, SkippedGroup] = {}
        self._dropped: list[SkippedGroup] = []

    @property
    def is_full(self) -> bool:
        return self._size_bytes >= self._limit_bytes or len(self._carried) >= _MAX_CARRIED or self._read >= _MAX_READ

    def unknown_keys(self, plan: Plan, changes: Sequence[Change]) -> dict[bytes, tuple[str, Row]]:
        """Those of a part that `lapsed` says nothing of, by the digest that they are stored under."""
        places = ((plan.rule.name, key) for change in changes for key in (change.key, *_loaded_keys(plan, change)))
        return {digest(place[1]): place for place in places if place not in self.lapsed}

    def add(self, plan: Plan, changes: Sequence[Change], size_bytes: int) -> None:
        """One version's part of a page. A rule's parts must come in order."""
        rule, before = plan.rule, len(self._carried)
        self.plans[plan.assignment.id] = plan
        orders = [order for order in self._orders if order.rule == rule.name]
        if not (rule.coalesce or orders or self.lapsed):
            self._lives.pop(rule.name, None)
            self._carried.update((change.seq, change) for change in changes)
        else:
            for change in changes:
                order = next(
                    (it for it in orders if change.seq <= (it.through or 0) and expires(it, plan, change)), None
                )
                self._expire(plan, change, order) if order else self._take(plan, self._rebased(plan, change))
        self._read, self.read_bytes = self._read + len(changes), self.read_bytes + size_bytes
        self._size_bytes += size_bytes * max(0, len(self._carried) - before) // len(changes) + 2 * len(changes)

    def _expire(self, plan: Plan, change: Change, order: ExpiryOrder) -> None:
        self._dropped.append(
            SkippedGroup(-order.id, change.assignment, change.key, [change.seq], bytearray([change.operation]))
        )
        self._size_bytes += sum(map(value_bytes, change.key)) + 8
        for key in plan.keys(change):
            self._lives[plan.rule.name].pop((change.assignment, key), None)
        # A row that the target lacks is fetched anyway.
        if change.baseline and not self.lapsed.get((plan.rule.name, change.key)):
            self.lapsed[plan.rule.name, change.key] = change.baseline

    def _rebased(self, plan: Plan, change: Change) -> Change:
        """Onto the row that the target was left with."""
        place = plan.rule.name, change.key
        for key in _loaded_keys(plan, change):
            if self.lapsed.get((plan.rule.name, key)):
                self.lapsed[plan.rule.name, key] = None
        if not (baseline := self.lapsed.get(place)) or change.fault or change.operation > Operation.WHOLE:
            return change
        if not plan.is_whole(change):
            return change._replace(baseline=LAPSED)
        self.lapsed[place] = None
        if change.operation == Operation.INSERT:
            row = change.key + change.values
            change = change._replace(operation=int(Operation.UPDATE), columns=tuple(range(len(row))), values=row)
        return change._replace(baseline=baseline)

    def _take(self, plan: Plan, change: Change) -> None:
        lives, place = self._lives[plan.rule.name], (change.assignment, change.key)
        life, self._carried[change.seq] = lives.pop(place, None), change
        if control.is_control_message(change) or not plan.rule.coalesce:
            # A chunk or a whole row shows the table as it is at its place.
            lives.clear()
        elif change.fault or change.baseline == LAPSED or len(plan.keys(change)) > 1:
            lives.pop((change.assignment, plan.keys(change)[-1]), None)
        elif change.operation == Operation.DELETE:
            if life and life.from_insert and self._may_cancel(plan, [*life.seqs, change.seq]):
                self._cancel([*life.seqs, change.seq])
        elif change.operation == Operation.INSERT or life is None:
            lives[place] = _Life([change.seq], change.operation == Operation.INSERT)
        else:
            lives[place] = life
            if not self._absorb(plan, self._carried[life.seqs[-1]], change):
                life.seqs.append(change.seq)

    def _absorb(self, plan: Plan, earlier: Change, update: Change) -> bool:
        """The update takes the earlier change's place, unless another row could depend on when it happens."""
        values = dict(zip(earlier.columns, earlier.values, strict=True))
        given = dict(zip(update.columns, update.values, strict=True))
        if any(at in plan.constrained and (at not in values or values[at] != value) for at, value in given.items()):
            return False
        self._size_bytes += max(0, sum(value_bytes(value) - value_bytes(values.get(at)) for at, value in given.items()))
        columns, merged = zip(*sorted((values | given).items()), strict=True)
        self._carried[earlier.seq] = earlier._replace(
            columns=columns, values=merged, business_time=update.business_time
        )
        del self._carried[update.seq]
        group = self._absorbed.setdefault(
            earlier.seq, SkippedGroup(earlier.seq, update.assignment, update.key, [], bytearray())
        )
        group.seqs.append(update.seq)
        group.operations.append(update.operation)
        return True

    def _may_cancel(self, plan: Plan, seqs: Sequence[int]) -> bool:
        """Not if a child could have referred to the row meanwhile."""
        own = len(seqs) + sum(len(self._absorbed[seq].seqs) for seq in seqs if seq in self._absorbed)
        return not plan.assignment.target.referenced or seqs[-1] - seqs[0] + 1 == own

    def _cancel(self, seqs: Iterable[int]) -> None:
        changes = [self._carried.pop(seq) for seq in seqs]
        pairs = [(change.seq, change.operation) for change in changes]
        for change in changes:
            if group := self._absorbed.pop(change.seq, None):
                pairs += zip(group.seqs, group.operations, strict=True)
        numbers, operations = zip(*sorted(pairs), strict=True)
        self._dropped.append(
            SkippedGroup(CANCELLED, changes[0].assignment, changes[0].key, list(numbers), bytearray(operations))
        )

    def skipped(self) -> dict[str, list[SkippedGroup]]:
        """By rule."""
        by_rule = defaultdict(list)
        for group in sorted((*self._absorbed.values(), *self._dropped), key=lambda group: group.seqs[0]):
            by_rule[self.plans[group.assignment].rule.name].append(group)
        return by_rule

    def changes(self, tell_spared: bool) -> list[Change]:
        """A letter takes the place of each rule's last spared change, so that the receiver's marks pass it."""
        changes = list(self._carried.values())
        for groups in self.skipped().values():
            last = max(groups, key=lambda group: group.seqs[-1])
            about = control.SkippedMessage(skipping.pack(groups) if tell_spared else b"")
            changes.append(
                control.control_message(last.assignment, Operation.SKIPPED, (), about)._replace(seq=last.seqs[-1])
            )
        return sorted(changes, key=lambda change: change.seq)


def are_tied(one: Plan, other: Plan) -> bool:
    """Whether the order between their changes can matter."""
    same = any(one.rule.table_on(end) == other.rule.table_on(end) for end in ("ship", "shore"))
    first, second = one.assignment.target, other.assignment.target
    return same or _reaches(first, second) or _reaches(second, first)


def _reaches(table: Table, other: Table) -> bool:
    """A version that release 0.1.0 stored lists what it cascades to, but not the children of those."""
    return other.name in table.related or any(it in table.related and it not in table.parents for it in other.parents)


def first_marks(plans: Mapping[int, Plan], marks: Mapping[str, int]) -> dict[int, int]:
    """For `Batch.after`: each rule's mark, under one of its assignments."""
    by_rule = {plan.rule.name: identifier for identifier, plan in plans.items()}
    return {identifier: marks[rule] for rule, identifier in by_rule.items() if marks.get(rule)}
