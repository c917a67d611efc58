"""Packs pages of a backlog into one batch, just before it is sent. Only here are changes coalesced or expired.

Coalescing merges an update into the change of the same row before it, and cancels an insert against a later delete.
Expiry drops the changes that an approved order covers. A row whose changes have expired is *lapsed*: the target still
has an older form of it, so the row's next change must be rebased onto that form.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hawser.core.capture.expiry import expires
from hawser.core.link.node_config import ExpiryOrder
from hawser.core.messages import chunks, control, skipping
from hawser.core.messages.skipping import CancelledOut, ExpiredBy, MergedInto, SkippedGroup
from hawser.core.rows.changes import AFTER_EXPIRY, Change, Operation
from hawser.core.rows.schema import Table
from hawser.core.rows.values import Row, digest
from hawser.core.rules.mapping import value_bytes
from hawser.core.rules.plan import Plan

# A batch ends only after a whole transaction, which may add 10,000 changes to each of these.
_MAX_CARRIED = 9000
_MAX_READ = 30_000

Lapsed = dict[tuple[str, Row], bytes | None]
"""By rule and key, the digest of the target's row that has missed expired changes. None once that row has caught up."""


class LapsedRow(NamedTuple):
    """An entry of `Lapsed` as an end stores it. An entry with no baseline is deleted."""

    rule: str
    key_digest: bytes
    baseline: bytes | None


def _loaded_keys(plan: Plan, change: Change) -> Iterable[Row]:
    """Returns the keys of the rows that a chunk brings, or none for any other change."""
    if change.operation != Operation.CHUNK:
        return ()
    chunk = chunks.unpack(chunks.Chunk, control.read(control.SnapshotPayload, change).packed)
    return zip(*chunk.values[: plan.key_width], strict=True)


@dataclass
class _RowRun:
    """The carried changes of one row, since the last change that coalescing must not cross."""

    seqs: list[int]
    starts_with_insert: bool


class BatchPacker:
    """Collects the changes of one batch. Each end offers its pages in order to `admit`, and adds those admitted."""

    def __init__(self, limit_bytes: int, orders: Sequence[ExpiryOrder] = (), light: bool = False) -> None:
        self._limit_bytes, self._orders, self._takes_only_light = limit_bytes, orders, light
        self.last_page = self._previous_boundary = 0
        self.last_seqs: dict[str, int] = {}
        """The seq of each rule's last change that was added, whether the batch carries it or not."""
        self.lapsed: Lapsed = {}
        """Before it adds a part, the caller puts in what is stored for `unknown_keys`. See also `lapsed_rows`."""
        self.plans: dict[int, Plan] = {}
        self.read_bytes = Counter[str]()
        """The stored size of all the changes that were added, by rule."""
        self._size_bytes = self._read_changes = 0
        self._carried: dict[int, Change] = {}
        """The changes that the batch will carry, by seq."""
        self._runs: defaultdict[str, dict[tuple[int, Row], _RowRun]] = defaultdict(dict)
        """The runs that a later change may join: by rule, and then by assignment and key."""
        self._merged: dict[int, SkippedGroup] = {}
        """The updates that were merged, by the seq of the change that they were merged into."""
        self._dropped: list[SkippedGroup] = []
        """The changes that expired or cancelled out."""

    def admit(self, page: int, previous_boundary: int, light: bool) -> bool:
        """Returns whether the batch takes the next page, or part of a page. If not, the batch ends before it.

        A full batch goes on to the end of its transaction. The pages of one transaction have the same boundary before
        them. A light batch takes only what is light.
        """
        is_full = (
            self._size_bytes >= self._limit_bytes
            or len(self._carried) >= _MAX_CARRIED
            or self._read_changes >= _MAX_READ
        )
        if (is_full and previous_boundary != self._previous_boundary) or (self._takes_only_light and not light):
            return False
        self.last_page, self._previous_boundary = page, previous_boundary
        return True

    def unknown_keys(self, plan: Plan, changes: Sequence[Change]) -> dict[bytes, tuple[str, Row]]:
        """Returns the rule and key of each row that `lapsed` has no entry for, by the digest under which it is kept."""
        rule = plan.rule.name
        keys = (key for change in changes for key in (change.key, *_loaded_keys(plan, change)))
        return {digest(key): (rule, key) for key in keys if (rule, key) not in self.lapsed}

    def add(self, plan: Plan, changes: Sequence[Change], size_bytes: int) -> None:
        """Adds one assignment's part of a page. A rule's parts must be added in order."""
        rule, carried_before = plan.rule, len(self._carried)
        self.plans[plan.assignment.id], self.last_seqs[rule.name] = plan, changes[-1].seq
        orders = [order for order in self._orders if order.rule == rule.name]
        if rule.coalesce or orders or self.lapsed:
            for change in changes:
                counted = (order for order in orders if change.seq <= (order.through or 0))
                if expiry := next((order for order in counted if expires(order, plan, change)), None):
                    self._expire(plan, change, expiry)
                else:
                    self._carry(plan, self._rebase(plan, change))
        else:
            self._runs.pop(rule.name, None)
            self._carried.update((change.seq, change) for change in changes)
        self._read_changes += len(changes)
        self.read_bytes[rule.name] += size_bytes
        # The size is an estimate: the carried share of the part, plus two bytes for every change, carried or not.
        carried = max(0, len(self._carried) - carried_before)
        self._size_bytes += size_bytes * carried // len(changes) + 2 * len(changes)

    def _expire(self, plan: Plan, change: Change, order: ExpiryOrder) -> None:
        """Drops the change, and remembers the row that the target is left with."""
        reason = ExpiredBy(order.id)
        self._dropped.append(
            SkippedGroup(reason, change.assignment, change.key, [change.seq], bytearray([change.operation]))
        )
        self._size_bytes += sum(map(value_bytes, change.key)) + 8
        for key in plan.keys(change):
            self._runs[plan.rule.name].pop((change.assignment, key), None)
        # An expired insert needs no entry: the target fetches a row that it lacks anyway.
        if change.baseline and not self.lapsed.get((plan.rule.name, change.key)):
            self.lapsed[plan.rule.name, change.key] = change.baseline

    def _rebase(self, plan: Plan, change: Change) -> Change:
        """Makes a change of a lapsed row fit the row that the target was left with. Other changes stay as they are."""
        rule = plan.rule.name
        for key in _loaded_keys(plan, change):
            if self.lapsed.get((rule, key)):
                self.lapsed[rule, key] = None
        baseline = self.lapsed.get((rule, change.key))
        if not baseline or change.fault or change.operation > Operation.WHOLE:
            return change
        if not plan.is_whole(change):
            return change._replace(baseline=AFTER_EXPIRY)
        self.lapsed[rule, change.key] = None
        if change.operation == Operation.INSERT:
            # The row's delete has expired, so the target still has a row under this key.
            row = change.key + change.values
            change = change._replace(operation=int(Operation.UPDATE), columns=tuple(range(len(row))), values=row)
        return change._replace(baseline=baseline)

    def _carry(self, plan: Plan, change: Change) -> None:
        """Puts the change into the batch, and coalesces it with the row's earlier changes where that is allowed."""
        self._carried[change.seq] = change
        runs, row = self._runs[plan.rule.name], (change.assignment, change.key)
        run = runs.pop(row, None)
        if control.is_control_message(change) or not plan.rule.coalesce:
            # A chunk or a whole row shows the table as it is at its place in the stream, so nothing merges across it.
            runs.clear()
        elif change.fault or change.baseline == AFTER_EXPIRY or len(plan.keys(change)) > 1:
            runs.pop((change.assignment, plan.keys(change)[-1]), None)
        elif change.operation == Operation.DELETE:
            if run and run.starts_with_insert and self._may_cancel(plan, [*run.seqs, change.seq]):
                self._cancel([*run.seqs, change.seq])
        elif change.operation == Operation.INSERT or run is None:
            runs[row] = _RowRun([change.seq], change.operation == Operation.INSERT)
        else:
            runs[row] = run
            if not self._merge(plan, self._carried[run.seqs[-1]], change):
                run.seqs.append(change.seq)

    def _merge(self, plan: Plan, earlier: Change, update: Change) -> bool:
        """Merges the update into the earlier change, and returns whether it did.

        It does not if the update changes a column of a unique or foreign key: other rows could depend on the order.
        """
        old = dict(zip(earlier.columns, earlier.values, strict=True))
        new = dict(zip(update.columns, update.values, strict=True))
        if any(at in plan.constrained and (at not in old or old[at] != value) for at, value in new.items()):
            return False
        self._size_bytes += max(0, sum(value_bytes(value) - value_bytes(old.get(at)) for at, value in new.items()))
        columns, values = zip(*sorted((old | new).items()), strict=True)
        self._carried[earlier.seq] = earlier._replace(
            columns=columns, values=values, business_time=update.business_time
        )
        del self._carried[update.seq]
        if earlier.seq not in self._merged:
            reason = MergedInto(earlier.seq)
            self._merged[earlier.seq] = SkippedGroup(reason, update.assignment, update.key, [], bytearray())
        group = self._merged[earlier.seq]
        group.seqs.append(update.seq)
        group.operations.append(update.operation)
        return True

    def _may_cancel(self, plan: Plan, seqs: Sequence[int]) -> bool:
        """Returns whether no child row can have referred to the row: no table does, or no change came in between."""
        own_changes = len(seqs) + sum(len(self._merged[seq].seqs) for seq in seqs if seq in self._merged)
        return not plan.assignment.target.referenced or seqs[-1] - seqs[0] + 1 == own_changes

    def _cancel(self, seqs: Iterable[int]) -> None:
        """Drops a row's changes from its insert to its delete, with the updates that were merged into them."""
        changes = [self._carried.pop(seq) for seq in seqs]
        pairs = [(change.seq, change.operation) for change in changes]
        for change in changes:
            if group := self._merged.pop(change.seq, None):
                pairs += zip(group.seqs, group.operations, strict=True)
        all_seqs, operations = zip(*sorted(pairs), strict=True)
        insert, reason = changes[0], CancelledOut()
        self._dropped.append(SkippedGroup(reason, insert.assignment, insert.key, list(all_seqs), bytearray(operations)))

    def skipped(self) -> dict[str, list[SkippedGroup]]:
        """Returns the changes that the batch does not carry, by rule."""
        by_rule = defaultdict(list)
        for group in sorted((*self._merged.values(), *self._dropped), key=lambda group: group.seqs[0]):
            by_rule[self.plans[group.assignment].rule.name].append(group)
        return by_rule

    def changes(self, list_skipped: bool) -> list[Change]:
        """Returns the batch's changes in order.

        A SKIPPED message takes the seq of each rule's last skipped change, so that the receiver acknowledges that seq.
        With `list_skipped`, the message also lists those changes.
        """
        changes = list(self._carried.values())
        for groups in self.skipped().values():
            last = max(groups, key=lambda group: group.seqs[-1])
            about = control.SkippedMessage(skipping.pack(groups) if list_skipped else b"")
            message = control.control_message(last.assignment, Operation.SKIPPED, (), about)
            changes.append(message._replace(seq=last.seqs[-1]))
        return sorted(changes, key=lambda change: change.seq)

    def required_seqs(self, sent_seqs: Mapping[str, int]) -> tuple[tuple[int, int], ...]:
        """Returns `Batch.after`, given the last seq that each rule had sent before this batch."""
        by_rule = {plan.rule.name: assignment for assignment, plan in self.plans.items()}
        return tuple((assignment, sent_seqs[rule]) for rule, assignment in by_rule.items() if sent_seqs.get(rule))

    def may_overtake(self, other: Plan) -> bool:
        """Returns whether a rule is not in the batch, but is related to one that is. See `Batch.overtaken`."""
        return other.rule.name not in self.last_seqs and any(order_matters(other, plan) for plan in self.plans.values())

    def lapsed_rows(self) -> list[LapsedRow]:
        """Returns what the caller must store of `lapsed`, in the same transaction as the batch."""
        return [LapsedRow(rule, digest(key), baseline) for (rule, key), baseline in self.lapsed.items()]


def order_matters(one: Plan, other: Plan) -> bool:
    """Returns whether the order between two rules' changes can matter: they share a table or a foreign key chain."""
    share_table = any(one.rule.table_on(end) == other.rule.table_on(end) for end in ("ship", "shore"))
    first, second = one.assignment.target, other.assignment.target
    return share_table or _is_related(first, second) or _is_related(second, first)


def _is_related(table: Table, other: Table) -> bool:
    """Returns whether `other` is related to `table`, or is a child of a related table that is not a parent.

    The second case is for versions that release 0.1.0 stored. They list what a table cascades to, but not its children.
    """
    return other.name in table.related or any(
        parent in table.related and parent not in table.parents for parent in other.parents
    )
