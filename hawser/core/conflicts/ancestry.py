"""Finds a conflict's ancestor: the last row that both ends had.

A ship's change names the row that it was made on only by a digest. The shore keeps each row that it replaces until
the ships have seen that write, and finds the ancestor among those. So it costs no bytes on the link, and it is
never a row that only the ship had, as after a rejected change.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from hawser.core.apply.tolerance import added_positions
from hawser.core.conflicts.evidence import Ancestry, Edit, Evidence, Unseen
from hawser.core.conflicts.merging import counted
from hawser.core.rows.values import Row, Value
from hawser.core.rules.conversion import (
    completions,
    convert,
    declared_default,
    initial_value,
    shared_positions,
    shared_values,
)
from hawser.core.rules.plan import Plan


class VersionedRow(NamedTuple):
    """A row in the columns of the rule version that it was written under."""

    plan: Plan
    row: Row
    replaced_seq: int = 0
    """Of the shore's write that replaced it."""


class Writes(NamedTuple):
    """The seqs of the shore's first and last write to a column."""

    first: int
    last: int


class _Match(NamedTuple):
    row: Row
    is_certain: bool
    """The initial values that it has been given are known to be right."""


@dataclass
class AncestorSearch:
    plan: Plan
    evidence: Evidence
    plans: Mapping[int, Plan]
    """Those of the evidence's edits."""
    replaced: Sequence[VersionedRow]
    """The rows that the shore's writes have replaced."""
    shore_changed: Mapping[int, Writes]
    """The columns that the shore has changed since the ship's first edit."""
    unfilled: Collection[str]
    """The columns that a load was filling, so that one end may not have had the other's value."""

    def find(self) -> Ancestry | None:
        plan, evidence = self.plan, self.evidence
        is_known = evidence.edits and evidence.unseen != Unseen.UNKNOWN
        if not (is_known and evidence.ship and evidence.shore) or (followed := self._follow()) is None:
            return None
        known, changed, seen = followed
        last, shore = self._written(evidence.edits[-1]), evidence.shore.row
        if not self._explains(evidence.ship.row, last):
            return None
        ship = last and convert(last.row, last.plan, plan, evidence.ship.row)
        if (ancestor := self._completed(known, ship, shore)) is None:
            return None
        if (filled := self._filled_on_shore(ancestor)) is None:
            return None
        ancestor, changed = _with(ancestor, filled), changed.difference(filled)
        if (written := (evidence.side(plan, "shore") or evidence.shore).row) and shore:
            # The ship's change may have replaced a write of the shore that the capture had not reported yet.
            for at in set(plan.differing(written, shore)) - plan.additive:
                ancestor, shore = _with(ancestor, {at: written[at]}), _with(shore, {at: written[at]})
        ship_changed = changed.union(plan.changed(ancestor, ship))
        shore_changed = {at for at, writes in self.shore_changed.items() if writes.last > seen[at]}.union(
            plan.changed(ancestor, shore)
        )
        return Ancestry(ancestor, ship, shore, tuple(sorted(ship_changed)), tuple(sorted(shore_changed)))

    def earlier_rows(self) -> tuple[Row, ...]:
        """Gives the results of the ship's edits that it has made no later change on, and that the shore has never had.

        A cascade on the ship removes a row with no change. The key may come back, and the crew may edit that row too.
        """
        edits, ship, found = self.evidence.edits, self.evidence.side(self.plan, "ship"), []
        for edit, later in zip_longest(edits, edits[1:]):
            if edit.counted or (written := self._written(edit)) is None:
                continue
            own = self.plans[later.assignment] if later else self.plan
            stands = self._find(own, later.baseline, later.first, [written]) if later else ship and ship.row
            if not (stands or self._find(written.plan, written.plan.digest(written.row), None, self._shores_rows())):
                found.append(convert(written.row, written.plan, self.plan))
        return tuple(filter(None, found))

    def _follow(self) -> tuple[dict[int, Value], set[int], list[int]] | None:
        """Goes through the ship's edits. Gives the ancestor, the columns changed since, and each one's shore seq."""
        ancestor: dict[int, Value] = {}
        changed: set[int] = set()
        previous: VersionedRow | None = None
        seen = [0] * len(self.plan.columns)
        for number, edit in enumerate(self.evidence.edits):
            own = self.plans[edit.assignment]
            before = edit.last if edit.counted else previous and self._match(own, edit.baseline, edit.first, [previous])
            if before and previous and not edit.counted:
                values = shared_values(before, own, self.plan)
                ancestor = values | ancestor
                for at in self._filled_on_ship(previous, values):
                    ancestor[at], seen[at] = values[at], max(seen[at], edit.seen)
            elif not number or edit.baseline or previous:
                # A command has applied on the ship between two of its edits, if this is not the first.
                if number and not before and self.evidence.unseen == Unseen.SHIP:
                    # A write in the gap may only have made the same row as that command would.
                    return None
                before = before or (None if number else self._before_gap(own, edit))
                if not (before := before or self._match(own, edit.baseline, edit.first, self._shores_rows())):
                    return None
                ancestor, changed = self._restarted(shared_values(before, own, self.plan), ancestor, previous), set()
                seen = [self._last_seq_before(own, edit)] * len(seen)
            places = shared_positions(own, self.plan)
            changed |= {places[at] for at in (*own.changed(before, edit.first), *edit.changed) if at in places}
            previous = self._written(edit)
        return ancestor, changed, seen

    def _before_gap(self, own: Plan, edit: Edit) -> Row | None:
        """Gives the row that the ship's first edit was made on, where one end's writes were not captured."""
        shore = self.evidence.shore and self.evidence.shore.row
        if not (edit.first and shore and own.columns == self.plan.columns):
            return None
        is_report = edit.baseline == own.digest(edit.first)
        if self.evidence.unseen == Unseen.SHIP and is_report:
            # The ship had applied every command before the one that it set aside.
            refused = next((it for it in self.replaced if it.replaced_seq == edit.seen + 1), None)
            return refused.row if refused and refused.plan.columns == own.columns else None
        if self.evidence.unseen == Unseen.SHORE and not is_report:
            # If no column was changed by both ends, one of the two rows still has each of its values.
            choices = {at: (edit.first[at], shore[at]) for at in own.differing(edit.first, shore)}
            return next((row for row in completions(shore, choices) if own.digest(row) == edit.baseline), None)
        return None

    def _filled_on_ship(self, previous: VersionedRow, before: Mapping[int, Value]) -> list[int]:
        """Gives the columns to which a load has given the shore's values between two of the ship's edits."""
        had = convert(previous.row, previous.plan, self.plan) or ()
        return [at for at, value in before.items() if value != had[at] == initial_value(self.plan.columns[at])]

    def _filled_on_shore(self, ancestor: Row) -> dict[int, Value] | None:
        """Gives the ship's values that a load has put into the shore's row. That leaves no record of a write.

        Nor does an entry from before the rule listed the column. This gives None where it matters which of the two it
        was: in a counter, and where the ship may have had the value in the middle of an edit.
        """
        edits, found = [(edit, self.plans[edit.assignment]) for edit in self.evidence.edits], {}
        ships = [shared_values(row, own, self.plan) for edit, own in edits for row in (edit.first, edit.last) if row]
        in_the_middle = {shared_positions(own, self.plan).get(at) for edit, own in edits for at in edit.changed}
        for at in added_positions(self.plan, self.unfilled):
            initial = initial_value(self.plan.columns[at])
            if ancestor[at] != initial or (value := self._before_writes(at).get(at, initial)) == initial:
                continue
            is_ships = any(each.get(at, initial) == value for each in ships)
            if is_ships and at not in self.plan.additive:
                found[at] = value
            elif is_ships or at in in_the_middle:
                return None
        return found

    def _before_writes(self, at: int) -> dict[int, Value]:
        """Gives the shore's row as it was before the shore changed that column."""
        if at not in self.shore_changed:
            return dict(enumerate((self.evidence.shore and self.evidence.shore.row) or ()))
        first = next((each for each in self.replaced if each.replaced_seq == self.shore_changed[at].first), None)
        return shared_values(first.row, first.plan, self.plan) if first else {}

    def _last_seq_before(self, own: Plan, edit: Edit) -> int:
        """Gives the shore's last write from before it had the row that the edit was made on.

        That is usually the last one that the ship had seen. But the ship's own change may have given the shore that
        row after later ones, such as the insert and the delete of another record, which changed the key too.
        """
        unseen = (each for each in self.replaced if each.replaced_seq > edit.seen)
        if first := next((it for it in unseen if self._match(own, edit.baseline, edit.first, [it])), None):
            return first.replaced_seq - 1
        return max(edit.seen, self.shore_changed.get(0, Writes(0, 0)).last)

    def _restarted(
        self, ancestor: dict[int, Value], earlier: Mapping[int, Value], written: VersionedRow | None
    ) -> dict[int, Value]:
        """Lowers a new ancestor's counters by the ship's earlier additions, which the shore has still not counted."""
        values = shared_values(written.row, written.plan, self.plan) if written else {}
        for at in self.plan.additive.intersection(ancestor, earlier, values):
            if None not in (ancestor[at], values[at], earlier[at]):
                ancestor[at] = counted(self.plan.columns[at], values[at], earlier[at], ancestor[at])
        return ancestor

    def _written(self, edit: Edit) -> VersionedRow | None:
        return VersionedRow(self.plans[edit.assignment], edit.last) if edit.last else None

    def _shores_rows(self) -> list[VersionedRow]:
        current = self.evidence.shore and self.evidence.shore.row
        own = (VersionedRow(self.plan, row) for row in (current, *self.evidence.superseded_rows) if row)
        return [*self.replaced, *own]

    def _explains(self, row: Row | None, last: VersionedRow | None) -> bool:
        """Whether the ship's row holds nothing that neither its edits nor the shore have written."""
        return row is None or bool(
            self._match(self.plan, self.plan.digest(row), row, [*filter(None, [last]), *self._shores_rows()])
        )

    def _match(self, own: Plan, baseline: bytes | None, after: Row | None, rows: Iterable[VersionedRow]) -> Row | None:
        found = self._find(own, baseline, after, rows)
        return found.row if found and found.is_certain else None

    def _find(
        self, own: Plan, baseline: bytes | None, after: Row | None, rows: Iterable[VersionedRow]
    ) -> _Match | None:
        """Gives the one of `rows` that has that digest, in the columns of `own`.

        A column that only one end may have filled gets its initial value, unless the shore has the ship's value too.
        """
        shore = convert(self.evidence.shore and self.evidence.shore.row, self.plan, own)
        for source, row, _ in rows if baseline else ():
            candidate, known = convert(row, source, own, shore) or (), shared_positions(source, own).values()
            open_places = set(range(len(candidate))).difference(known).union(added_positions(own, self.unfilled))
            choices = {
                at: (candidate[at], (shore or candidate)[at], initial_value(own.columns[at]), (after or candidate)[at])
                for at in sorted(open_places)
            }
            if found := next((each for each in completions(candidate, choices) if own.digest(each) == baseline), None):
                entered = {at: values[2] for at, values in choices.items() if found[at] not in values[:3]}
                certain = all(_is_certain(own, source, at, (shore or candidate)[at]) for at in entered)
                return _Match(_with(found, entered), certain)
        return None

    def _completed(self, known: Mapping[int, Value], ship: Row | None, shore: Row | None) -> Row | None:
        """Adds the columns that are newer than the ship's edits."""
        values, source = dict(known), self.plans[self.evidence.edits[-1].assignment]
        for at in set(range(len(self.plan.columns))).difference(known):
            if ship and shore and ship[at] != shore[at] and not _is_certain(self.plan, source, at, ship[at], shore[at]):
                return None
            values[at] = ship[at] if ship and shore and ship[at] == shore[at] else initial_value(self.plan.columns[at])
        return tuple(values[at] for at in sorted(values))


def _is_certain(plan: Plan, older: Plan, at: int, *values: Value) -> bool:
    """Whether a new column is known to have begun with its initial value.

    A migration may have dropped its default since. And if a column went away as this one came, it may be that one.
    """
    column = plan.columns[at]
    return initial_value(column) in values or (
        declared_default(column) is not None and len(shared_positions(older, plan)) == len(older.columns)
    )


def _with(row: Row, values: Mapping[int, Value]) -> Row:
    return tuple(values.get(at, value) for at, value in enumerate(row))
