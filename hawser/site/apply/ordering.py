"""Makes a change wait while an earlier change of a related rule is parked, or has been overtaken on the link."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from hawser.core.apply.renumbering import new_key_of
from hawser.core.apply.streams import ApplyBatch, OldestParked, OvertakenRule, ParkedRule
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.schema import TableName
from hawser.site.apply.relations import RelationGuard
from hawser.site.apply.writes import BoundChange
from hawser.site.mysql.statements import TargetTable


class MustWaitError(Exception):
    """A change cannot be applied now, so its rule must be parked from that change on."""

    def __init__(self, rule: str, parked: ParkedRule) -> None:
        self.rule, self.parked = rule, parked


def _wait_error(rule: str, bound: BoundChange) -> MustWaitError:
    reason = f'Waiting for earlier changes of rule "{rule}", tied to it by table or foreign key'
    return MustWaitError(bound.target.plan.rule.name, ParkedRule(bound.change.seq, reason))


@dataclass
class OrderGuard:
    """Checks the order of related rules in one attempt at a transaction. A check that fails raises MustWaitError."""

    batch: ApplyBatch
    oldest_parked: Sequence[OldestParked]
    changes: Sequence[Change]
    """The changes of the batch that are not parked."""

    def check(self, bound: BoundChange) -> None:
        """Checks a change that could succeed out of order, and then undo an earlier change or be undone by one."""
        target, change = bound
        table = target.table
        related = table.related if target.touches_children(change) else ()
        if self.oldest_parked:
            parents = table.parents if target.may_change_parent(change) else ()
            self.check_parked(bound, (table.name, *related, *table.cascades_from, *parents))
        if self.batch.overtaken:
            tied = (*related, table.name) if table.has_unique_keys else related
            self.check_overtaken(bound, tied, (table.name, *table.parents, *table.cascades_from))

    async def check_parents(self, changes: Sequence[BoundChange], relations: RelationGuard) -> None:
        """Lets a child overtake its parent's rule, unless the parent that is here could be another record."""
        for target, pairs in self._overtaking_children(changes).items():
            rows = [target.plan.result(bound.change) or () for bound, _ in pairs]
            # All the rows are checked at once, and one by one only if that finds something.
            if pairs and await relations.has_unsettled_parent(target, {other.table for _, other in pairs}, rows):
                for (bound, other), row in zip(pairs, rows, strict=True):
                    if await relations.has_unsettled_parent(target, [other.table], [row]):
                        raise _wait_error(other.rule, bound)

    def _overtaking_children(
        self, changes: Sequence[BoundChange]
    ) -> dict[TargetTable, list[tuple[BoundChange, OvertakenRule]]]:
        """Pairs each insert or update that may set a parent with each parent's rule that it has overtaken."""
        pairs: defaultdict[TargetTable, list[tuple[BoundChange, OvertakenRule]]] = defaultdict(list)
        if self.batch.overtaken:
            for bound in changes:
                target, change = bound
                adds_row = change.operation <= Operation.UPDATE or (change.values and new_key_of(change))
                if adds_row and target.may_change_parent(change):
                    pairs[target] += [(bound, other) for other in self._overtaken(bound, target.table.parents)]
        return pairs

    def check_parked(self, bound: BoundChange, tables: Sequence[TableName]) -> None:
        """Raises if an earlier change to one of the tables is parked."""
        for other in self.oldest_parked:
            if other.table in tables and other.seq < bound.change.seq:
                raise _wait_error(other.rule, bound)

    def check_overtaken(
        self, bound: BoundChange, tables: Sequence[TableName], freeing: Sequence[TableName] = ()
    ) -> None:
        """Raises if an earlier change is still on its way: any to `tables`, or one that frees a key in `freeing`."""
        for other in self._overtaken(bound, tables, freeing):
            raise _wait_error(other.rule, bound)

    def _overtaken(
        self, bound: BoundChange, tables: Sequence[TableName], freeing: Sequence[TableName] = ()
    ) -> Iterator[OvertakenRule]:
        """Yields the rules for which `check_overtaken` makes the change wait."""
        seq = bound.change.seq
        for other in self.batch.overtaken:
            if other.table not in tables and other.table not in freeing:
                continue
            needed_seq = min(seq, other.last_seq if other.table in tables else other.last_freeing_seq)
            if other.finished_seq >= needed_seq or other.rule == bound.target.plan.rule.name:
                continue
            # If the rule is parked at a later change, none of its earlier changes is outstanding.
            if any(parked.rule == other.rule and parked.seq > seq for parked in self.oldest_parked):
                continue
            # The needed changes may come before this one in the same transaction.
            indexes = self._indexes_by_rule[other.rule]
            earlier = bisect_left(indexes, self._index_by_seq[seq])
            if not earlier or self.changes[indexes[earlier - 1]].seq < needed_seq:
                yield other

    @cached_property
    def _index_by_seq(self) -> dict[int, int]:
        return {change.seq: index for index, change in enumerate(self.changes)}

    @cached_property
    def _indexes_by_rule(self) -> defaultdict[str, list[int]]:
        indexes: defaultdict[str, list[int]] = defaultdict(list)
        for index, change in enumerate(self.changes):
            indexes[self.batch.plans[change.assignment].rule.name].append(index)
        return indexes
