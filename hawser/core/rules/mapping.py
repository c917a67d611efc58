"""Turns a write to a source table into the change that the target needs: filter, then columns, then transforms.

The change need not be the same operation as the write. A row that enters the filter is inserted on the target, and a
row that leaves it is deleted. If the target keeps a row that is no longer synced, the source remembers that stale
copy's baseline, so that it can update the copy without a conflict when the row returns.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, cast

from hawser.core.base.errors import RowFaultError, UnfitTableError
from hawser.core.base.units import format_size
from hawser.core.rows.changes import ENTERS_WINDOW, MAX_CHANGE_BYTES, OUTSIDE_WINDOW, Change, Operation
from hawser.core.rows.leaving import pack_update
from hawser.core.rows.schema import Column, Kind, Table
from hawser.core.rows.values import Row, Value
from hawser.core.rules.dataset import Bounds
from hawser.core.rules.filters import (
    ColumnTest,
    Condition,
    ConditionGroup,
    PassingValues,
    RowFilter,
    bind_filter,
    conditions,
)
from hawser.core.rules.plan import Plan, bind_test
from hawser.core.rules.row_keys import lost_key
from hawser.core.rules.rules import ColumnRule, End, refers_to_node
from hawser.core.rules.transforms import Convert, converter

_UNBOUNDED_KINDS = (Kind.JSON, Kind.GEOMETRY)
_STRING_KINDS = (Kind.TEXT, Kind.BINARY)
_MAX_KEY_BYTES = 3072


class Unavailable(NamedTuple):
    """A placeholder in a source row, for a value that the capture could not deliver."""

    why: str
    """The reason, which continues `column "name" ...`."""


class ChangeDraft(NamedTuple):
    """A change that has no seq or source position yet. Its fields mean what they do in `Change`."""

    operation: int
    key: Row
    columns: tuple[int, ...] = ()
    values: Row = ()
    baseline: bytes | None = None
    business_time: str | None = None
    fault: str | None = None
    leaving: bytes | None = None
    """If a delete only takes the row out of a ship's scope, the update that did so. See `rows/leaving.py`."""

    def to_change(
        self, seq: int, assignment: int, position: tuple[int, ...], committed_ms: int, seen: int = 0
    ) -> Change:
        operation, key, columns, values, baseline, time, fault, leaving = self
        details = () if leaving is None else (b"", 0, 0, leaving)
        return Change(
            seq,
            assignment,
            operation,
            key,
            columns,
            values,
            baseline,
            position,
            committed_ms,
            time,
            fault,
            seen,
            details,
        )


class TargetCopy(NamedTuple):
    """The key and baseline of the target's copy of a row.

    The copy is stale if it is no longer kept up to date, because the row left the filter or has a fault.
    """

    key: Row
    baseline: bytes


PopStale = Callable[[Row], bytes | None]
"""Returns and forgets the baseline of the target's stale copy of a key, if there is one."""


class Mapper:
    """Applies one plan to the source table's rows, on the end that sends them.

    A source row here is a tuple of the values of `source_columns`: the listed columns, then those that only the filter
    names. A target row is a tuple of the plan's columns.
    """

    def __init__(self, plan: Plan, source: Table, end: End) -> None:
        self.plan, self._source, self._end = plan, source, end
        rule = plan.rule
        self.conditions, self.chain = rule.filter_on(end), plan.assignment.parents.on(end)
        names = [name for item in rule.columns if (name := item.name_on(end))]
        names += [condition.column for condition in conditions(self.conditions)]
        self.source_columns = tuple(dict.fromkeys(source[name] for name in names))
        by_current_name = {column.name: position for position, column in enumerate(self.source_columns)}
        # By the rule's name for a column, which may be a former one.
        self._positions = {name.lower(): by_current_name[source[name].name] for name in names}
        # For each position in the target row, the source position to copy. A fixed value then replaces the copy.
        self._picks = [self._position_of(item) or 0 for item in plan.column_rules]
        self._constants = plan.constants if end == "ship" else {}
        self._converters = self._make_converters()
        self._large_positions = self._find_large_positions()
        self._float_positions = plan.positions_of_kind(Kind.FLOAT)
        self._time_position = self._position_of(rule.listed(rule.time_column)) if rule.time_column else None
        # The source position of the dataset window's column. It has a meaning only if the rule has a window.
        self.window_position = 0
        if item := rule.window_column:
            self.window_position = self._positions[(item.name_on(end) or "").lower()]

    def _position_of(self, item: ColumnRule | None) -> int | None:
        """Returns a listed column's position in a source row, or None if this end has no such column."""
        return self._positions.get((item.name_on(self._end) or "").lower()) if item else None

    def _find_large_positions(self) -> list[int]:
        """Returns the source positions of the sent columns that could exceed a size limit, at 4 bytes a character."""
        safe_bytes = min(self.plan.rule.max_field_size, 1 << 16)
        return [
            position
            for position, column in enumerate(self.source_columns)
            if position in self._picks
            if column.kind in _UNBOUNDED_KINDS or (column.kind in _STRING_KINDS and column.length * 4 > safe_bytes)
        ]

    def _make_converters(self) -> list[tuple[int, Convert]]:
        """Returns each position in the target row whose value needs a conversion, with that conversion."""
        return [
            (position, convert)
            for position, (item, column) in enumerate(zip(self.plan.column_rules, self.plan.columns, strict=True))
            if (name := item.name_on(self._end)) and (convert := self._converter(self._source[name], column, item))
        ]

    def _converter(self, live: Column, carried: Column, item: ColumnRule) -> Convert | None:
        """Returns the conversion from the source's column as it is now (`live`) to the plan's column (`carried`).

        The source's column may have grown since the version began. The target refuses a value that is too large for it.
        """
        if self._end == "ship" or (item.transform and not self.plan.rule.two_way):
            return converter(live, carried, item.transform, may_have_grown=True)
        try:
            return converter(live, carried, None, "ship", may_have_grown=True)
        except ValueError:
            raise ValueError(f'"{live.name}" is now {live}, where the rule has {carried}') from None

    def bind(self, condition: Condition, bindings: Mapping[str, str]) -> ColumnTest:
        """Binds a condition to its place in a source row, with one node's values for its `$node.` references."""
        return bind_test(condition, self._source[condition.column], self._positions[condition.column.lower()], bindings)

    def bind_own(self, condition: Condition) -> ColumnTest:
        """Binds a condition with the values of the plan's own node."""
        return self.bind(condition, self.plan.assignment.bindings)

    @cached_property
    def filter(self) -> RowFilter:
        """The rule's filter, for the plan's own node."""
        return bind_filter(self.conditions, self.bind_own)

    @cached_property
    def owner_filter(self) -> RowFilter:
        """The part of a two-way rule's filter that says which node a row belongs to. On other rules it selects all."""
        parts = tuple(filter(refers_to_node, self.conditions.parts)) if self.plan.rule.two_way else ()
        return bind_filter(ConditionGroup("all", parts), self.bind_own)

    def draft(
        self,
        before: Row | None,
        after: Row | None,
        was_in: bool,
        is_in: bool,
        pop_stale: PopStale,
        refusal: str = "",
        loading: bool = False,
        committed_ms: int = 0,
    ) -> tuple[ChangeDraft | None, TargetCopy | None]:
        """Returns the change that the target needs for one write, if any, and the target's copy, if it is now stale.

        `was_in` and `is_in` say whether the filter selects the row before and after the write. `refusal` is a fault for
        which the caller wants the change rejected. `loading` means that the target may not have the row yet.
        """
        window = self.plan.window(committed_ms / 1000)
        if not window or not (was_in or is_in):
            return self._draft(before, after, was_in, is_in, pop_stale, refusal, loading)
        was_in_window = self._in_window(window, before)
        is_in_window = self._in_window(window, after)
        if not ((was_in and was_in_window) or (is_in and is_in_window)):
            return ChangeDraft(
                operation_of(before, after), (), values=after or before or (), fault=OUTSIDE_WINDOW
            ), None
        draft, stale = self._draft(before, after, was_in and was_in_window, is_in, pop_stale, refusal, loading)
        if draft and not (was_in_window and is_in_window):
            draft = self._cross_window_edge(draft, before, was_in_window, is_in_window)
        return draft, stale

    def _in_window(self, window: Bounds, row: Row | None) -> bool:
        """Returns whether a row is in the window. An unavailable date counts as in, so its fault is reported."""
        return row is not None and (window.contains(date := row[self.window_position]) or isinstance(date, Unavailable))

    def _cross_window_edge(
        self, draft: ChangeDraft, before: Row | None, was_in_window: bool, is_in_window: bool
    ) -> ChangeDraft:
        """Returns the draft as it must be if the write moved an existing row into or out of the dataset window."""
        if draft.fault:
            return draft
        if before and not was_in_window:
            # The target may have kept the row from an earlier time in the window, so this replaces whatever it has.
            row = draft.key + draft.values if draft.operation == Operation.INSERT else draft.values
            key = row[: self.plan.key_width]
            return ChangeDraft(Operation.UPDATE, key, tuple(range(len(row))), row, ENTERS_WINDOW, draft.business_time)
        if draft.baseline and not is_in_window and self.plan.trims:
            return ChangeDraft(Operation.DELETE, draft.key, (), (), draft.baseline, draft.business_time)
        return draft

    def _draft(
        self,
        before: Row | None,
        after: Row | None,
        was_in: bool,
        is_in: bool,
        pop_stale: PopStale,
        refusal: str,
        loading: bool,
    ) -> tuple[ChangeDraft | None, TargetCopy | None]:
        """Does the work of `draft`, apart from the dataset window."""
        old, _ = self.target_row(before if was_in else None)
        new, fault = (None, refusal) if refusal else self.target_row(after if is_in else None)
        if old is not None:
            copy: TargetCopy | None = TargetCopy(old[: self.plan.key_width], self.plan.digest(old))
        else:
            copy = self._pop_stale_copy(before, new, pop_stale)
        latest = after or before or ()
        time = None if self._time_position is None else latest[self._time_position]
        time = time if isinstance(time, str) else None
        if fault:
            baseline = copy.baseline if copy else None
            return ChangeDraft(operation_of(before, after), self.key(latest), (), (), baseline, time, fault), copy
        if new is not None:
            return self._upsert(old, new, copy, time, loading), None
        draft, stale = self._remove(copy, time, is_deleted=was_in and after is None)
        return draft and draft._replace(leaving=self.leaving_update(old, after)), stale

    def leaving_update(self, old: Row | None, after: Row | None) -> bytes | None:
        """Returns the update with which a ship retains a row that has left its scope, if other rows can refer to it.

        `after` is the source's row. Without the ship's row `old`, the update has only the columns that define a scope.
        """
        plan = self.plan
        if self._end == "ship" or not plan.assignment.target.referenced or not (new := self.target_row(after)[0]):
            return None
        positions = plan.differing(old, new) if old else plan.scope_positions
        return pack_update(new, (position for position in positions if position >= plan.key_width))

    def _pop_stale_copy(self, before: Row | None, new: Row | None, pop_stale: PopStale) -> TargetCopy | None:
        """Returns and forgets the stale copy that the target has under the row's old key, or else under its new key."""
        if before is not None:
            key = self.key(before)
            if (baseline := pop_stale(key)) is not None:
                return TargetCopy(key, baseline)
        if new is not None:
            key = new[: self.plan.key_width]
            if (baseline := pop_stale(key)) is not None:
                return TargetCopy(key, baseline)
        return None

    def _upsert(
        self, old: Row | None, new: Row, copy: TargetCopy | None, time: str | None, loading: bool
    ) -> ChangeDraft | None:
        """Returns the insert or update that gives the target the row `new`, or None if no listed column changed."""
        width = self.plan.key_width
        if copy is None:
            return ChangeDraft(Operation.INSERT, new[:width], self.plan.beyond_key, new[width:], None, time)
        if old is None:
            return ChangeDraft(Operation.UPDATE, copy.key, tuple(range(len(new))), new, copy.baseline, time)
        changed = [position for position, value in enumerate(new) if value != old[position]]
        if self._float_positions:
            # Zero and minus zero compare as equal, but are different values.
            zeros = (
                position
                for position in self._float_positions
                if new[position] == 0 and str(new[position]) != str(old[position])
            )
            changed = sorted({*changed, *zeros})
        if not changed:
            return None
        if loading or self.plan.rule.two_way:
            changed = sorted({*changed, *self.plan.beyond_key})
        values = tuple(new[position] for position in changed)
        return ChangeDraft(Operation.UPDATE, copy.key, tuple(changed), values, copy.baseline, time)

    def _remove(
        self, copy: TargetCopy | None, time: str | None, is_deleted: bool
    ) -> tuple[ChangeDraft | None, TargetCopy | None]:
        """Deletes or keeps the target's copy of a row that is outside the filter, or was deleted inside it."""
        if copy is None:
            return None, None
        # Once a kept row is outside the filter, the rule ignores it, even when the source deletes it.
        if not is_deleted and self.plan.rule.on_leave == "keep":
            return None, copy
        return ChangeDraft(Operation.DELETE, copy.key, baseline=copy.baseline, business_time=time), None

    def target_row(self, source: Row | None) -> tuple[Row | None, str | None]:
        """Maps a source row. Returns (target row, None), or (None, fault) if the row cannot be mapped."""
        if source is None:
            return None, None
        try:
            self._check(source)
            row = [source[position] for position in self._picks]
            for position, constant in self._constants.items():
                row[position] = constant
            for position, convert in self._converters:
                row[position] = convert(row[position])
        except RowFaultError as fault:
            return None, str(fault)
        return tuple(row), None

    def plain_target_rows(self, selected: Sequence[Row]) -> list[Row] | None:
        """Returns the target rows for rows from a SELECT, in bulk, or None if they need converting or a size check."""
        if self._converters or self._large_positions:
            return None
        columns: list[Sequence[Value]] = list(zip(*selected, strict=True))
        picked = (
            [self._constants[position]] * len(selected) if position in self._constants else columns[pick]
            for position, pick in enumerate(self._picks)
        )
        return list(zip(*picked, strict=True))

    def _check(self, source: Row) -> None:
        """Raises RowFaultError if a value is unavailable, or if a value or the whole row is too large."""
        if Unavailable in map(type, source):
            position = list(map(type, source)).index(Unavailable)
            why = cast("Unavailable", source[position]).why
            raise RowFaultError(f'column "{self.source_columns[position].name}" {why}')
        limit = self.plan.rule.max_field_size
        total = 0
        for position in self._large_positions:
            size = value_bytes(source[position])
            total += size
            if size > limit:
                raise RowFaultError(
                    f'column "{self.source_columns[position].name}" holds {size:,} bytes, '
                    f"over the rule's max_field_size of {format_size(limit)}"
                )
        if total > MAX_CHANGE_BYTES:
            raise RowFaultError(f"the row holds {total:,} bytes, over the limit of {format_size(MAX_CHANGE_BYTES)}")

    def key(self, source: Row) -> Row:
        """Returns the target's key for a source row, even if the row has a fault or the filter does not select it."""
        key = [
            self._constants.get(position, source[pick])
            for position, pick in enumerate(self._picks[: self.plan.key_width])
        ]
        key = [None if isinstance(part, Unavailable) else part for part in key]
        for position, convert in self._converters:
            if position < len(key):
                with suppress(RowFaultError):
                    key[position] = convert(key[position])
        return tuple(part[:_MAX_KEY_BYTES] if isinstance(part, str | bytes) else part for part in key)


def selects(row_filter: RowFilter, source: Row | None, passing: PassingValues) -> bool:
    """Returns whether a filter selects a row. An unreadable row counts as selected, so that its fault is reported."""
    return source is not None and (
        not row_filter.tests
        or any(isinstance(source[test.position], Unavailable) for test in row_filter.tests)
        or row_filter.selects(source, passing)
    )


def operation_of(before: object, after: object) -> Operation:
    """Returns the operation of a write, given its rows before and after."""
    if not after:
        return Operation.DELETE
    return Operation.UPDATE if before else Operation.INSERT


def value_bytes(value: Value) -> int:
    """Returns the size of a string in bytes, with text in UTF-8. Other values count as 0."""
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode())
    return len(value) if isinstance(value, bytes) else 0


def shore_mapper(plan: Plan, table: Table) -> Mapper:
    """Returns the shore's mapper. An UnfitTableError says how the table has changed since the version was stored."""
    if problem := lost_key(plan.rule, table):
        raise UnfitTableError(problem)
    try:
        return Mapper(plan, table, "shore")
    except KeyError as missing:
        raise UnfitTableError(f'The shore\'s {table.name} no longer has the column "{missing.args[0]}"') from None
    except ValueError as error:
        raise UnfitTableError(f"A column of the shore's {table.name} has changed: {error}") from None
