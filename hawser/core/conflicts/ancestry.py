"""Finds a conflict's ancestor: the last row that both ends had.

A ship's change names the row that it was made on only by a digest, its baseline. The shore keeps each row that it
replaces until the ships have seen that write, and finds the ancestor among those rows by the digest. So the ancestor
costs no bytes on the link, and is never a row that only the ship had, as after a rejected change.

The search follows the ship's edits in order. An edit that was made on the result of the one before keeps the ancestor.
Any other edit was made on a row from the shore, which becomes the new ancestor. Much of the rest deals with columns
that were added meanwhile, which a load fills without a change. Where anything is in doubt, there is no ancestor.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from hawser.core.apply.tolerance import added_positions, completion_with_digest
from hawser.core.conflicts.evidence import Ancestry, Evidence, ObservedRow, ShipEdit, UncapturedOn
from hawser.core.conflicts.merging import add_differences
from hawser.core.rows.values import Row, Value
from hawser.core.rules.conversion import (
    convert_row,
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
    """The seq of the shore's write that replaced the row, if one did."""


class ColumnWrites(NamedTuple):
    """The seqs of the shore's first and last write to a column."""

    first: int
    last: int


class _Match(NamedTuple):
    """A row that was found by its digest."""

    row: Row
    is_certain: bool
    """Whether the initial values that it was given for new columns are known to be right."""


@dataclass
class _Trace:
    """What the ship's edits have shown so far. Positions are those of the conflict's plan."""

    ancestor: dict[int, Value]
    """The ancestor's values. Columns that are newer than the edits are missing."""
    ship_changed: set[int]
    """The columns that the ship has changed since the ancestor."""
    shore_seqs: list[int]
    """For each column, the shore's last write that the ancestor already includes."""


@dataclass
class AncestorSearch:
    """The search for one conflict's ancestor, with all that it needs from the shore's history."""

    plan: Plan
    """The conflict's plan, whose columns the results have."""
    evidence: Evidence
    plans: Mapping[int, Plan]
    """The plans of the evidence's edits, by assignment."""
    replaced: Sequence[VersionedRow]
    """The rows that the shore's writes have replaced."""
    shore_changed: Mapping[int, ColumnWrites]
    """The columns that the shore has changed since the ship's first edit."""
    unfilled: Collection[str]
    """The columns that a load was filling, so that one end may not have had the other's value."""

    def find(self) -> Ancestry | None:
        """Returns the ancestor and what each end has changed since, or None if the ancestor cannot be proved."""
        evidence = self.evidence
        if not (evidence.edits and evidence.ship and evidence.shore) or evidence.uncaptured_on == UncapturedOn.UNKNOWN:
            return None
        if (trace := self._follow_edits()) is None:
            return None
        last = self._result_of(evidence.edits[-1])
        if not self._explains(evidence.ship.row, last):
            return None
        ship = last and convert_row(last.row, last.plan, self.plan, evidence.ship.row)
        ancestor = self._add_newer_columns(trace.ancestor, ship, evidence.shore.row)
        if ancestor is None or (filled := self._filled_on_shore(ancestor)) is None:
            return None
        trace.ship_changed.difference_update(filled)
        return self._compare(_with_values(ancestor, filled), ship, evidence.shore, trace)

    def _compare(self, ancestor: Row, ship: Row | None, stored: ObservedRow, trace: _Trace) -> Ancestry:
        """Works out which columns each end has changed since the ancestor. `stored` is the shore's row."""
        plan, shore = self.plan, stored.row
        written = (self.evidence.last_written(plan, "shore") or stored).row
        if written and shore:
            # The ship's change may have replaced a write of the shore that the capture had not reported yet.
            overwritten = {at: written[at] for at in plan.differing(written, shore) if at not in plan.additive}
            ancestor, shore = _with_values(ancestor, overwritten), _with_values(shore, overwritten)
        ship_changed = trace.ship_changed.union(plan.changed(ancestor, ship))
        shore_changed = {at for at, writes in self.shore_changed.items() if writes.last > trace.shore_seqs[at]}
        shore_changed.update(plan.changed(ancestor, shore))
        return Ancestry(ancestor, ship, shore, tuple(sorted(ship_changed)), tuple(sorted(shore_changed)))

    def earlier_rows(self) -> tuple[Row, ...]:
        """Returns the results of the ship's edits that no later change was made on, and that the shore has never had.

        A cascade on the ship removes a row without a change. The key may come back, and that row may be edited too.
        """
        edits, ship = self.evidence.edits, self.evidence.last_written(self.plan, "ship")
        rows = []
        for edit, later in zip_longest(edits, edits[1:]):
            if edit.counted or (result := self._result_of(edit)) is None:
                continue
            if later:
                survives = bool(self._match(self.plans[later.assignment], later.baseline, later.first, [result]))
            else:
                survives = bool(ship and ship.row)
            if not (survives or self._match(result.plan, result.plan.digest(result.row), None, self._shore_rows())):
                rows.append(convert_row(result.row, result.plan, self.plan))
        return tuple(filter(None, rows))

    def _follow_edits(self) -> _Trace | None:
        """Goes through the ship's edits in order. Returns None if the row that one was made on cannot be found."""
        trace = _Trace({}, set(), [0] * len(self.plan.columns))
        previous: VersionedRow | None = None
        for number, edit in enumerate(self.evidence.edits):
            edit_plan = self.plans[edit.assignment]
            before = edit.last if edit.counted else previous and self._row_before(edit, [previous])
            if before and previous and not edit.counted:
                self._continue_trace(trace, edit, before, previous)
            elif number == 0 or edit.baseline or previous:
                # The ancestor is found anew, except for an insert after the ship's own delete.
                before = before or self._starting_row(edit, is_first=number == 0)
                if not before:
                    return None
                trace = self._restart_trace(trace, edit, before, previous)
            positions = shared_positions(edit_plan, self.plan)
            changed = (*edit_plan.changed(before, edit.first), *edit.changed)
            trace.ship_changed.update(positions[at] for at in changed if at in positions)
            previous = self._result_of(edit)
        return trace

    def _continue_trace(self, trace: _Trace, edit: ShipEdit, before: Row, previous: VersionedRow) -> None:
        """Follows an edit that was made on the previous edit's result, so that the ancestor stays.

        A load may have filled a new column on the ship between the two. The ancestor then gets that value too.
        """
        values = shared_values(before, self.plans[edit.assignment], self.plan)
        trace.ancestor = values | trace.ancestor
        left_by_previous = convert_row(previous.row, previous.plan, self.plan) or ()
        for at, value in values.items():
            if value != left_by_previous[at] == initial_value(self.plan.columns[at]):
                trace.ancestor[at] = value
                trace.shore_seqs[at] = max(trace.shore_seqs[at], edit.seen)

    def _restart_trace(self, trace: _Trace, edit: ShipEdit, before: Row, previous: VersionedRow | None) -> _Trace:
        """Returns a new trace whose ancestor is `before`, the row that the edit was made on.

        Its counters are lowered by the ship's earlier additions, which the shore has still not counted.
        """
        ancestor = shared_values(before, self.plans[edit.assignment], self.plan)
        written = shared_values(previous.row, previous.plan, self.plan) if previous else {}
        for at in self.plan.additive.intersection(ancestor, trace.ancestor, written):
            if None not in (ancestor[at], written[at], trace.ancestor[at]):
                ancestor[at] = add_differences(self.plan.columns[at], written[at], trace.ancestor[at], ancestor[at])
        return _Trace(ancestor, set(), [self._last_seq_before(edit)] * len(self.plan.columns))

    def _starting_row(self, edit: ShipEdit, is_first: bool) -> Row | None:
        """Returns the shore's row that the edit was made on. A later edit has one if a command applied before it."""
        if is_first:
            return self._row_before_gap(edit) or self._row_before(edit, self._shore_rows())
        if self.evidence.uncaptured_on == UncapturedOn.SHIP:
            # A write in the ship's gap may have made the same row that such a command would.
            return None
        return self._row_before(edit, self._shore_rows())

    def _row_before_gap(self, edit: ShipEdit) -> Row | None:
        """Returns the row that the ship's first edit was made on, if one end has writes that were not captured."""
        edit_plan = self.plans[edit.assignment]
        shore = self.evidence.shore and self.evidence.shore.row
        if not (edit.first and shore and edit_plan.columns == self.plan.columns):
            return None
        # An edit that changes nothing is no captured write. It is the row that a command found on the ship.
        is_found_row = edit.baseline == edit_plan.digest(edit.first)
        if self.evidence.uncaptured_on == UncapturedOn.SHIP and is_found_row:
            # The ship had applied every command before the one that it set aside.
            replaced = self._replaced_by(edit.seen + 1)
            return replaced.row if replaced and replaced.plan.columns == edit_plan.columns else None
        if self.evidence.uncaptured_on == UncapturedOn.SHORE and not is_found_row:
            # If no column was changed by both ends, each of the ancestor's values is still in one of the two rows.
            choices = {at: (edit.first[at], shore[at]) for at in edit_plan.differing(edit.first, shore)}
            return completion_with_digest(edit_plan, edit.baseline, shore, choices)
        return None

    def _last_seq_before(self, edit: ShipEdit) -> int:
        """Returns the shore's last write from before it had the row that the edit was made on.

        That is usually the last write that the ship had seen. But the ship's own change may have given the shore that
        row after later writes, such as the insert and the delete of another record, which changed the key too.
        """
        for replaced in self.replaced:
            if replaced.replaced_seq > edit.seen and self._row_before(edit, [replaced]):
                return replaced.replaced_seq - 1
        key_writes = self.shore_changed.get(0)
        return max(edit.seen, key_writes.last if key_writes else 0)

    def _explains(self, ship: Row | None, last: VersionedRow | None) -> bool:
        """Returns whether the ship's row is the result of its last edit, or a row that the shore has had."""
        if ship is None:
            return True
        match = self._match(self.plan, self.plan.digest(ship), ship, [*filter(None, [last]), *self._shore_rows()])
        return match is not None and match.is_certain

    def _add_newer_columns(self, ancestor: Mapping[int, Value], ship: Row | None, shore: Row | None) -> Row | None:
        """Completes the ancestor with the columns that are newer than the ship's edits, or returns None if in doubt."""
        values, older = dict(ancestor), self.plans[self.evidence.edits[-1].assignment]
        for at in set(range(len(self.plan.columns))).difference(ancestor):
            if ship and shore and ship[at] == shore[at]:
                values[at] = ship[at]
            elif ship and shore and not _began_with_initial_value(self.plan, older, at, ship[at], shore[at]):
                return None
            else:
                values[at] = initial_value(self.plan.columns[at])
        return tuple(values[at] for at in sorted(values))

    def _filled_on_shore(self, ancestor: Row) -> dict[int, Value] | None:
        """Returns the ship's values that a load has put into the shore's row, which leaves no record of a write.

        A value that the shore had before the rule listed the column leaves none either. Returns None where it matters
        which of the two it was: in a counter, and where the ship may have had the value in the middle of an edit.
        """
        ship_rows: list[dict[int, Value]] = []
        changed_mid_edit: set[int | None] = set()
        for edit in self.evidence.edits:
            edit_plan = self.plans[edit.assignment]
            ship_rows += [shared_values(row, edit_plan, self.plan) for row in (edit.first, edit.last) if row]
            changed_mid_edit.update(map(shared_positions(edit_plan, self.plan).get, edit.changed))
        filled = {}
        for at in added_positions(self.plan, self.unfilled):
            initial = initial_value(self.plan.columns[at])
            if ancestor[at] != initial or (value := self._shore_before_changing(at).get(at, initial)) == initial:
                continue
            is_from_ship = any(row.get(at, initial) == value for row in ship_rows)
            if is_from_ship and at not in self.plan.additive:
                filled[at] = value
            elif is_from_ship or at in changed_mid_edit:
                return None
        return filled

    def _shore_before_changing(self, at: int) -> dict[int, Value]:
        """Returns the values of the shore's row as it was before the shore changed that column."""
        if at not in self.shore_changed:
            return dict(enumerate((self.evidence.shore and self.evidence.shore.row) or ()))
        replaced = self._replaced_by(self.shore_changed[at].first)
        return shared_values(replaced.row, replaced.plan, self.plan) if replaced else {}

    def _replaced_by(self, seq: int) -> VersionedRow | None:
        return next((replaced for replaced in self.replaced if replaced.replaced_seq == seq), None)

    def _result_of(self, edit: ShipEdit) -> VersionedRow | None:
        return VersionedRow(self.plans[edit.assignment], edit.last) if edit.last else None

    def _shore_rows(self) -> list[VersionedRow]:
        """Returns the rows that may be an ancestor: the shore's past and current rows, and those before a verdict."""
        current = self.evidence.shore and self.evidence.shore.row
        rows = (VersionedRow(self.plan, row) for row in (current, *self.evidence.superseded_rows) if row)
        return [*self.replaced, *rows]

    def _row_before(self, edit: ShipEdit, rows: Iterable[VersionedRow]) -> Row | None:
        """Returns the one of `rows` that the edit was certainly made on, in the edit's columns."""
        match = self._match(self.plans[edit.assignment], edit.baseline, edit.first, rows)
        return match.row if match and match.is_certain else None

    def _match(
        self, plan: Plan, digest: bytes | None, after: Row | None, rows: Iterable[VersionedRow]
    ) -> _Match | None:
        """Returns the first of `rows` that has the digest in the columns of `plan`.

        A row's value is not known in a column that is newer than the row, or that a load was filling. So the likely
        values are tried there, among them that of `after`, the ship's next row. If only that one fits, the ship entered
        it before the ends shared the column, and the match gets the column's initial value instead.
        """
        if not digest:
            return None
        shore = convert_row(self.evidence.shore and self.evidence.shore.row, self.plan, plan)
        for source, row, _ in rows:
            candidate = convert_row(row, source, plan, shore) or ()
            on_shore, on_ship = shore or candidate, after or candidate
            initial = {at: initial_value(plan.columns[at]) for at in self._unknown_positions(source, plan)}
            choices = {at: (candidate[at], on_shore[at], initial[at], on_ship[at]) for at in initial}
            if found := completion_with_digest(plan, digest, candidate, choices):
                entered = {at: initial[at] for at in initial if found[at] not in choices[at][:-1]}
                is_certain = all(_began_with_initial_value(plan, source, at, on_shore[at]) for at in entered)
                return _Match(_with_values(found, entered), is_certain)
        return None

    def _unknown_positions(self, source: Plan, plan: Plan) -> list[int]:
        """Returns the positions in `plan` of the columns that `source` lacks, or that a load was filling."""
        newer = set(range(len(plan.columns))).difference(shared_positions(source, plan).values())
        return sorted(newer.union(added_positions(plan, self.unfilled)))


def _began_with_initial_value(plan: Plan, older: Plan, at: int, *values: Value) -> bool:
    """Returns whether a new column is known to have begun with its initial value, given the `values` that it has now.

    A migration may have dropped its default since. And if another column went away as this one came, they may be one.
    """
    column = plan.columns[at]
    return initial_value(column) in values or (
        declared_default(column) is not None and len(shared_positions(older, plan)) == len(older.columns)
    )


def _with_values(row: Row, values: Mapping[int, Value]) -> Row:
    return tuple(values.get(at, value) for at, value in enumerate(row))
