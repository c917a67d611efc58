"""Makes a standard change of a source row: filter, then columns, then transforms."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, cast

from hawser.core.base.errors import RowFaultError, UnfitTableError
from hawser.core.base.units import format_size
from hawser.core.rows.changes import ENTERING, MAX_CHANGE_BYTES, OUTSIDE, Operation
from hawser.core.rows.schema import Column, Kind, Table
from hawser.core.rows.values import Row, Value
from hawser.core.rules.filters import Condition, Group, Passing, RowFilter, Test, bind_filter, conditions
from hawser.core.rules.plan import Plan, bind_test
from hawser.core.rules.rules import ColumnRule, End, names_node
from hawser.core.rules.transforms import Convert, converter

_UNBOUNDED_KINDS = (Kind.JSON, Kind.GEOMETRY)
_MAX_KEY_BYTES = 3072


class Unavailable(NamedTuple):
    """Stands in a source row for a value that the capture could not deliver."""

    why: str


class Draft(NamedTuple):
    """A change that has no seq yet."""

    operation: int
    key: Row
    columns: tuple[int, ...] = ()
    values: Row = ()
    baseline: bytes | None = None
    business_time: str | None = None
    fault: str | None = None


class Stale(NamedTuple):
    """The target's copy of a row that is no longer kept up, because it left a filter or became faulty."""

    key: Row
    baseline: bytes


# Gives and forgets the baseline of the target's stale copy of a key, if there is one.
TakeStale = Callable[[Row], bytes | None]


class Mapper:
    """For the end that sends. A source row here is a tuple of `source_columns`."""

    def __init__(self, plan: Plan, source: Table, end: End) -> None:
        self.plan, self._source, self._end = plan, source, end
        rule = plan.rule
        self.conditions = rule.filter_on(end)
        names = [name for item in rule.columns if (name := item.name_on(end))]
        names += [condition.column for condition in conditions(self.conditions)]
        self.source_columns = tuple(dict.fromkeys(source[name] for name in names))
        places = {column.name: at for at, column in enumerate(self.source_columns)}
        position = self._position = {name.lower(): places[source[name].name] for name in names}
        self._constants = plan.constants if end == "ship" else {}
        self._picks = [position.get((item.name_on(end) or "").lower(), 0) for item in plan.items]
        self._converters: list[tuple[int, Convert]] = [
            (at, convert)
            for at, (item, column) in enumerate(zip(plan.items, plan.columns, strict=True))
            if (name := item.name_on(end)) and (convert := self._converter(source[name], column, item))
        ]
        self._large = [
            at
            for at, column in enumerate(self.source_columns)
            if (column.kind in _UNBOUNDED_KINDS or column.length * 4 > min(rule.max_field_size, 1 << 16))
            and column.kind in (Kind.TEXT, Kind.BINARY, *_UNBOUNDED_KINDS)
            and at in self._picks
        ]
        self._floats = [at for at, column in enumerate(plan.columns) if column.kind is Kind.FLOAT]
        timed = rule.listed(rule.time_column) if rule.time_column else None
        self._business_time = position.get((timed.name_on(end) or "").lower()) if timed else None
        dated = rule.dataset_window and rule.listed(rule.dataset_window.column)
        self.window_position = position[(dated.name_on(end) or "").lower()] if dated else 0

    def _converter(self, live: Column, carried: Column, item: ColumnRule) -> Convert | None:
        """The column may have grown since the version began. The target refuses a value that outgrows its own."""
        if self._end == "ship" or (item.transform and not self.plan.rule.two_way):
            return converter(live, carried, item.transform, may_have_grown=True)
        try:
            return converter(live, carried, None, "ship", may_have_grown=True)
        except ValueError:
            raise ValueError(f'"{live.name}" is now {live}, where the rule has {carried}') from None

    def bind(self, condition: Condition, bindings: Mapping[str, str]) -> Test:
        return bind_test(condition, self._source[condition.column], self._position[condition.column.lower()], bindings)

    def bind_own(self, condition: Condition) -> Test:
        return self.bind(condition, self.plan.assignment.bindings)

    def _bound(self, root: Group) -> RowFilter:
        return bind_filter(root, self.bind_own)

    @cached_property
    def filter(self) -> RowFilter:
        """For the plan's own node."""
        return self._bound(self.conditions)

    @cached_property
    def own_rows(self) -> RowFilter:
        """On a two-way rule, the part of the filter that says whose row it is."""
        return self._bound(
            Group("all", tuple(filter(names_node, self.conditions.parts if self.plan.rule.two_way else ())))
        )

    def draft(
        self,
        before: Row | None,
        after: Row | None,
        was_in: bool,
        is_in: bool,
        take_stale: TakeStale,
        refusal: str = "",
        loading: bool = False,
        committed_ms: int = 0,
    ) -> tuple[Draft | None, Stale | None]:
        """The change that the target needs, if any, and the copy that it is left with, if that is now stale.

        `loading`: the target may not have the row yet.
        """
        if not (window := self.plan.window(committed_ms / 1000)) or not (was_in or is_in):
            return self._draft(before, after, was_in, is_in, take_stale, refusal, loading)
        held, holds = (
            row is not None and (window.holds(time := row[self.window_position]) or isinstance(time, Unavailable))
            for row in (before, after)
        )
        if not ((was_in and held) or (is_in and holds)):
            return Draft(operation_of(before, after), (), values=after or before or (), fault=OUTSIDE), None
        draft, stale = self._draft(before, after, was_in and held, is_in, take_stale, refusal, loading)
        if draft and before and not held and not draft.fault:
            # The target may have kept the row from an earlier time inside.
            row = draft.key + draft.values if draft.operation == Operation.INSERT else draft.values
            key = row[: self.plan.key_width]
            return Draft(Operation.UPDATE, key, tuple(range(len(row))), row, ENTERING, draft.business_time), stale
        if draft and draft.baseline and not holds and not draft.fault and self.plan.trims:
            return Draft(Operation.DELETE, draft.key, (), (), draft.baseline, draft.business_time), stale
        return draft, stale

    def _draft(
        self,
        before: Row | None,
        after: Row | None,
        was_in: bool,
        is_in: bool,
        take_stale: TakeStale,
        refusal: str,
        loading: bool,
    ) -> tuple[Draft | None, Stale | None]:
        old, _ = self.image(before if was_in else None)
        new, fault = (None, refusal) if refusal else self.image(after if is_in else None)
        old_key = baseline = None
        if old is not None:
            old_key, baseline = old[: self.plan.key_width], self.plan.digest(old)
        elif before is not None:
            old_key = self.key(before)
            baseline = take_stale(old_key)
        if baseline is None and new is not None:
            old_key = new[: self.plan.key_width]
            baseline = take_stale(old_key)
        held = Stale(old_key, baseline) if old_key is not None and baseline is not None else None
        latest = after or before or ()
        when = None if self._business_time is None else latest[self._business_time]
        when = when if isinstance(when, str) else None
        if fault:
            return Draft(
                operation_of(before, after), self.key(latest), (), (), held and held.baseline, when, fault
            ), held
        if new is not None:
            return self._write(old, new, held, when, loading or self.plan.rule.two_way), None
        if held is None:
            return None, None
        # A row outside the filter is no longer the rule's business, even when it is deleted.
        outside = after is not None or not was_in
        if outside and self.plan.rule.on_leave == "keep":
            return None, held
        return Draft(Operation.DELETE, held.key, baseline=held.baseline, business_time=when), None

    def _write(self, old: Row | None, new: Row, held: Stale | None, when: str | None, whole: bool) -> Draft | None:
        width = self.plan.key_width
        if held is None:
            return Draft(Operation.INSERT, new[:width], self.plan.beyond_key, new[width:], None, when)
        if old is None:
            return Draft(Operation.UPDATE, held.key, tuple(range(len(new))), new, held.baseline, when)
        changed = [at for at, value in enumerate(new) if value != old[at]]
        if self._floats:
            # Zero and minus zero are equal, but not the same.
            changed = sorted({*changed, *(at for at in self._floats if new[at] == 0 and str(new[at]) != str(old[at]))})
        if not changed:
            return None
        if whole:
            changed = sorted({*changed, *self.plan.beyond_key})
        return Draft(Operation.UPDATE, held.key, tuple(changed), tuple(new[at] for at in changed), held.baseline, when)

    def image(self, source: Row | None) -> tuple[Row | None, str | None]:
        """The target's row, or why there can be none."""
        if source is None:
            return None, None
        try:
            self._check(source)
            row = [source[at] for at in self._picks]
            for at, constant in self._constants.items():
                row[at] = constant
            for at, convert in self._converters:
                row[at] = convert(row[at])
        except RowFaultError as fault:
            return None, str(fault)
        return tuple(row), None

    def plain_images(self, selected: Sequence[Row]) -> list[Row] | None:
        """Of rows from a SELECT, if none needs a closer look."""
        if self._converters or self._large:
            return None
        columns: list[Sequence[Value]] = list(zip(*selected, strict=True))
        picked = (
            [self._constants[at]] * len(selected) if at in self._constants else columns[pick]
            for at, pick in enumerate(self._picks)
        )
        return list(zip(*picked, strict=True))

    def _check(self, source: Row) -> None:
        if Unavailable in map(type, source):
            at = list(map(type, source)).index(Unavailable)
            raise RowFaultError(f'column "{self.source_columns[at].name}" {cast("Unavailable", source[at]).why}')
        total, limit = 0, self.plan.rule.max_field_size
        for at in self._large:
            size = value_bytes(source[at])
            total += size
            if size > limit:
                raise RowFaultError(
                    f'column "{self.source_columns[at].name}" holds {size:,} bytes, '
                    f"over the rule's max_field_size of {format_size(limit)}"
                )
        if total > MAX_CHANGE_BYTES:
            raise RowFaultError(f"the row holds {total:,} bytes, over the limit of {format_size(MAX_CHANGE_BYTES)}")

    def key(self, source: Row) -> Row:
        """The target's key, also for a row that is faulty or not selected."""
        key = [self._constants.get(at, source[pick]) for at, pick in enumerate(self._picks[: self.plan.key_width])]
        key = [None if isinstance(part, Unavailable) else part for part in key]
        for at, convert in self._converters:
            if at < len(key):
                with suppress(RowFaultError):
                    key[at] = convert(key[at])
        return tuple(part[:_MAX_KEY_BYTES] if isinstance(part, str | bytes) else part for part in key)


def selects(row_filter: RowFilter, source: Row | None, passing: Passing) -> bool:
    """A row that the filter cannot read counts as selected, so that its fault is reported."""
    return source is not None and (
        not row_filter.tests
        or any(isinstance(source[test.position], Unavailable) for test in row_filter.tests)
        or row_filter.selects(source, passing)
    )


def operation_of(before: object, after: object) -> Operation:
    return Operation.DELETE if not after else Operation.UPDATE if before else Operation.INSERT


def value_bytes(value: Value) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode())
    return len(value) if isinstance(value, bytes) else 0


def shore_mapper(plan: Plan, table: Table) -> Mapper:
    """An UnfitTableError says how the table has changed since the version was stored."""
    try:
        return Mapper(plan, table, "shore")
    except KeyError as missing:
        raise UnfitTableError(f'The shore\'s {table.name} no longer has the column "{missing.args[0]}"') from None
    except ValueError as error:
        raise UnfitTableError(f"A column of the shore's {table.name} has changed: {error}") from None
