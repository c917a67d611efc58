"""Makes a standard change of a source row: filter, then columns, then transforms."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, cast

from hawser.core.changes import MAX_CHANGE_BYTES, Operation
from hawser.core.errors import RowFaultError
from hawser.core.filters import Passing, bind_filter, conditions
from hawser.core.plan import Plan, bind_test
from hawser.core.schema import Kind, Table
from hawser.core.transforms import Convert, converter
from hawser.core.units import format_size
from hawser.core.values import Row, Value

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
    """A source row here is a tuple of `source_columns`."""

    def __init__(self, plan: Plan, source: Table) -> None:
        self.plan = plan
        rule = plan.rule
        names = [item.ship for item in rule.columns if item.ship]
        names += [condition.column for condition in conditions(rule.row_filter)]
        self.source_columns = tuple(dict.fromkeys(source[name] for name in names))
        position = {column.name.lower(): at for at, column in enumerate(self.source_columns)}
        self.filter = bind_filter(
            rule.row_filter,
            lambda test: bind_test(test, source[test.column], position[test.column.lower()], plan.assignment.bindings),
        )
        self._picks = [position[item.ship.lower()] if item.ship else 0 for item in plan.items]
        self._converters: list[tuple[int, Convert]] = [
            (at, convert)
            for at, (item, column) in enumerate(zip(plan.items, plan.columns, strict=True))
            if item.ship and (convert := converter(source[item.ship], column, item.transform))
        ]
        self._large = [
            at
            for at, column in enumerate(self.source_columns)
            if (column.kind in _UNBOUNDED_KINDS or column.length * 4 > min(rule.max_field_size, 1 << 16))
            and column.kind in (Kind.TEXT, Kind.BINARY, *_UNBOUNDED_KINDS)
            and at in self._picks
        ]
        self._floats = [at for at, column in enumerate(plan.columns) if column.kind is Kind.FLOAT]
        self._business_time = position[rule.business_time.lower()] if rule.business_time else None

    def draft(
        self, before: Row | None, after: Row | None, passing: Passing, take_stale: TakeStale
    ) -> tuple[Draft | None, Stale | None]:
        """The change that the target needs, if any, and the copy that it is left with, if that is now stale."""
        old, _ = self._image(before, passing)
        new, fault = self._image(after, passing)
        old_key = baseline = None
        if old is not None:
            old_key, baseline = old[: self.plan.key_width], self.plan.digest(old)
        elif before is not None:
            old_key = self._key(before)
            baseline = take_stale(old_key)
        if baseline is None and new is not None:
            old_key = new[: self.plan.key_width]
            baseline = take_stale(old_key)
        held = Stale(old_key, baseline) if old_key is not None and baseline is not None else None
        latest = after or before or ()
        when = None if self._business_time is None else latest[self._business_time]
        when = when if isinstance(when, str) else None
        if fault:
            operation = Operation.UPDATE if before else Operation.INSERT
            return Draft(operation, self._key(latest), business_time=when, fault=fault), held
        if new is not None:
            return self._write(old, new, held, when), None
        if held is None:
            return None, None
        # A row outside the filter is no longer the rule's business, even when it is deleted.
        outside = after is not None or (old is None and not self._selected(latest, passing))
        if outside and self.plan.rule.on_leave == "keep":
            return None, held
        return Draft(Operation.DELETE, held.key, baseline=held.baseline, business_time=when), None

    def _write(self, old: Row | None, new: Row, held: Stale | None, when: str | None) -> Draft | None:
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
        return Draft(Operation.UPDATE, held.key, tuple(changed), tuple(new[at] for at in changed), held.baseline, when)

    def _selected(self, source: Row, passing: Passing) -> bool:
        """A row that the filter cannot read counts as selected, so that its fault is reported."""
        tests = self.filter.tests
        return (
            not tests
            or any(isinstance(source[test.position], Unavailable) for test in tests)
            or self.filter.selects(source, passing)
        )

    def _image(self, source: Row | None, passing: Passing) -> tuple[Row | None, str | None]:
        """The target's row, or why there can be none. Neither if the filter leaves it out."""
        if source is None or not self._selected(source, passing):
            return None, None
        try:
            self._check(source)
            row = [source[at] for at in self._picks]
            for at, constant in self.plan.constants.items():
                row[at] = constant
            for at, convert in self._converters:
                row[at] = convert(row[at])
        except RowFaultError as fault:
            return None, str(fault)
        return tuple(row), None

    def _check(self, source: Row) -> None:
        if Unavailable in map(type, source):
            at = list(map(type, source)).index(Unavailable)
            raise RowFaultError(f'column "{self.source_columns[at].name}" {cast("Unavailable", source[at]).why}')
        total, limit = 0, self.plan.rule.max_field_size
        for at in self._large:
            size = _size(source[at])
            total += size
            if size > limit:
                raise RowFaultError(
                    f'column "{self.source_columns[at].name}" holds {size:,} bytes, '
                    f"over the rule's max_field_size of {format_size(limit)}"
                )
        if total > MAX_CHANGE_BYTES:
            raise RowFaultError(f"the row holds {total:,} bytes, over the limit of {format_size(MAX_CHANGE_BYTES)}")

    def _key(self, source: Row) -> Row:
        """The target's key, also for a row that is faulty or not selected."""
        key = [self.plan.constants.get(at, source[pick]) for at, pick in enumerate(self._picks[: self.plan.key_width])]
        key = [None if isinstance(part, Unavailable) else part for part in key]
        for at, convert in self._converters:
            if at < len(key):
                with suppress(RowFaultError):
                    key[at] = convert(key[at])
        return tuple(part[:_MAX_KEY_BYTES] if isinstance(part, str | bytes) else part for part in key)


def _size(value: Value) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode())
    return len(value) if isinstance(value, bytes) else 0
