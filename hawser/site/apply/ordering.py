"""Holds a change back while an earlier one of a related rule is held, or has been overtaken on the link."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from hawser.core.apply.streams import ApplyBatch, Behind, ParkedRule, Waiting
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.schema import TableName
from hawser.site.apply.relations import Relations
from hawser.site.apply.writes import Work
from hawser.site.mysql.statements import Target


class MustWaitError(Exception):
    def __init__(self, rule: str, hold: ParkedRule) -> None:
        self.rule, self.parked = rule, hold


def _held_for(rule: str, work: Work) -> MustWaitError:
    reason = f'Waiting for earlier changes of rule "{rule}", tied to it by table or foreign key'
    return MustWaitError(work.target.plan.rule.name, ParkedRule(work.change.seq, reason))


@dataclass
class Ordering:
    """For one try at a transaction. Each check raises a HoldError for a change that must wait."""

    load: ApplyBatch
    waiting: Sequence[Waiting]
    taken: Sequence[Change]
    """The changes that are not held."""

    def check(self, work: Work) -> None:
        table, touches_children = work.target.table, work.target.touches_children(work.change)
        if self.waiting:
            # Here a change could succeed out of turn, and undo or be undone by one that is held.
            parents = table.parents * work.target.may_take_parent(work.change)
            self.wait_for_parked(work, (table.name, *table.related * touches_children, *table.cascades_from, *parents))
        if self.load.behind:
            tied = (*table.related * touches_children, *[table.name] * table.has_unique_keys)
            self.wait_for_overtaken(work, tied, (table.name, *table.parents, *table.cascades_from))

    async def check_parents(self, works: Sequence[Work], relations: Relations) -> None:
        """A child may pass its parent's rule if the parent is there already, unless that could be another record."""
        passing: defaultdict[Target, list[tuple[Work, Behind]]] = defaultdict(list)
        for work in (each for each in works if self.load.behind and each.change.operation <= Operation.UPDATE):
            if work.target.may_take_parent(work.change):
                passing[work.target] += [(work, it) for it in self._overtaken(work, work.target.table.parents)]
        for target, pairs in passing.items():
            rows = [target.plan.result(work.change) or () for work, _ in pairs]
            if pairs and await relations.has_unsettled_parent(target, {other.table for _, other in pairs}, rows):
                for (work, other), row in zip(pairs, rows, strict=True):
                    if await relations.has_unsettled_parent(target, [other.table], [row]):
                        raise _held_for(other.rule, work)

    def wait_for_parked(self, work: Work, tables: Sequence[TableName]) -> None:
        """Holds a change that may depend on an earlier one that is held."""
        for other in self.waiting:
            if other.table in tables and other.seq < work.change.seq:
                raise _held_for(other.rule, work)

    def wait_for_overtaken(self, work: Work, tables: Sequence[TableName], freeing: Sequence[TableName] = ()) -> None:
        """The same for one that is still on its way: any in `tables`, or one that frees a key in `freeing`."""
        for other in self._overtaken(work, tables, freeing):
            raise _held_for(other.rule, work)

    def _overtaken(
        self, work: Work, tables: Sequence[TableName], freeing: Sequence[TableName] = ()
    ) -> Iterator[Behind]:
        seq = work.change.seq
        for other in self.load.behind:
            needed = other.last_seq if other.table in tables else other.last_freeing_seq * (other.table in freeing)
            if other.finished_seq >= min(needed, seq) or other.rule == work.target.plan.rule.name:
                continue
            # A rule that is held at a later change has none that is earlier.
            if any(held.rule == other.rule and held.seq > seq for held in self.waiting):
                continue
            places, seqs = self._taken_by_rule[other.rule]
            before = bisect_left(places, self._places[seq])
            if not before or seqs[before - 1] < min(needed, seq):
                yield other

    @cached_property
    def _places(self) -> dict[int, int]:
        return {change.seq: at for at, change in enumerate(self.taken)}

    @cached_property
    def _taken_by_rule(self) -> defaultdict[str, tuple[list[int], list[int]]]:
        """Their places in the transaction, and their seqs."""
        found: defaultdict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for at, change in enumerate(self.taken):
            places, seqs = found[self.load.plans[change.assignment].rule.name]
            places.append(at)
            seqs.append(change.seq)
        return found
