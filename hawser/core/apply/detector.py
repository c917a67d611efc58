"""What the target does with a change, given the row that it holds."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import isfinite
from types import NoneType
from typing import NamedTuple, cast

import orjson

from hawser.core.apply.tolerance import DISPUTED, LoadTolerance
from hawser.core.base.errors import RowFaultError
from hawser.core.messages import control
from hawser.core.rows.changes import ENTERING, LAPSED, ApplyStatus, Change, Operation
from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Row, Value
from hawser.core.rules.conversion import initial_value
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End

OUT_OF_SCOPE = "the row is outside what the rule lets this node write"
_MALFORMED = "the change does not have the rule's columns"

_DATE = r"\d{4}-\d\d-\d\d"
_CLOCK = r":[0-5]\d:[0-5]\d(\.\d{6})?"
_SPELLINGS = {
    Kind.DECIMAL: re.compile(r"-?\d{1,65}(\.\d{1,30})?", re.ASCII),
    Kind.DATE: re.compile(_DATE, re.ASCII),
    Kind.DATETIME: re.compile(rf"{_DATE} \d\d{_CLOCK}", re.ASCII),
    Kind.TIME: re.compile(rf"-?\d{{2,3}}{_CLOCK}", re.ASCII),
}
_TYPES: dict[Kind, tuple[type, ...]] = {
    Kind.TEXT: (str, bytes),
    Kind.ENUM: (str, int),
    Kind.SET: (str, int),
    **dict.fromkeys((Kind.INTEGER, Kind.BIT, Kind.YEAR), (int,)),
    **dict.fromkeys((Kind.BINARY, Kind.GEOMETRY), (bytes,)),
}


def _is_json(value: Value) -> bool:
    try:
        orjson.loads(value if isinstance(value, str) else "")
    except orjson.JSONDecodeError:
        return False
    return True


def _acceptor(column: Column) -> Callable[[Value], object]:
    if column.kind in _SPELLINGS:
        matches = _SPELLINGS[column.kind].fullmatch
        return lambda value: type(value) is str and matches(value)
    if column.kind is Kind.FLOAT:
        return lambda value: type(value) is float and isfinite(value)
    if column.kind is Kind.JSON:
        return _is_json
    types = _TYPES[column.kind]
    return lambda value: type(value) in types


class ApplyDecision(NamedTuple):
    status: ApplyStatus
    result: Row | None = None
    write: bool = False
    fetch: bool = False
    """The source must be asked for the whole row."""


class ConflictDetector:
    """Decides for one plan on one end. It trusts nothing in a change."""

    def __init__(self, plan: Plan, end: End, initial: Mapping[int, Value] = {}) -> None:
        """`initial` has what ADD COLUMN puts into this end's columns, where that is known."""
        self.plan, self._end = plan, end
        self.initial = {at: initial_value(column) for at, column in enumerate(plan.columns)} | dict(initial)
        self._accepts = [_acceptor(column) for column in plan.columns]
        rule = plan.rule
        self._overwrites = rule.on_drift == "overwrite"
        reports = {Operation.PROGRESS, Operation.ANSWER, Operation.NOTICE, Operation.COMPARISON}
        self._operations = {Operation.VERDICT} if end == "ship" else reports
        self._operations.add(Operation.SKIPPED)
        if rule.written_on(end):
            self._operations |= {Operation.INSERT, Operation.UPDATE, Operation.DELETE, Operation.CHUNK}
        if not rule.two_way:
            self._operations.add(Operation.WHOLE if rule.written_on(end) else Operation.FETCH)

    def admit(self, change: Change) -> None:
        """Raises unless the change is well formed for the plan."""
        operation, plan = change.operation, self.plan
        if operation not in self._operations:
            raise RowFaultError("the rule does not go this way")
        if operation > Operation.DELETE and not control.well_formed(change):
            raise RowFaultError(_MALFORMED)
        if change.fault is not None:
            raise RowFaultError(change.fault)
        if operation > Operation.DELETE:
            return self._admit_letter(change)
        inserts = operation == Operation.INSERT
        if (
            inserts != (change.baseline is None)
            or (inserts and change.columns != plan.beyond_key)
            or (operation != Operation.DELETE and plan.rule.two_way and not plan.is_whole(change))
            or (not inserts and (operation == Operation.UPDATE) != bool(change.columns))
            or (change.columns and change.columns[-1] >= len(plan.columns))
        ):
            raise RowFaultError(_MALFORMED)
        return self.check(change.key, zip(change.columns, change.values, strict=True))

    def _admit_letter(self, change: Change) -> None:
        operation, plan = change.operation, self.plan
        if operation >= Operation.PROGRESS or (operation == Operation.ANSWER and not change.key):
            return
        self.check(change.key, ())
        for row in (change.values, control.refused_row(change) if operation == Operation.ANSWER else None):
            if not row:
                continue
            if len(row) != len(plan.columns):
                raise RowFaultError(_MALFORMED)
            # A ship's wider column can hold what the plan's cannot. That is evidence, and is never written as it is.
            loose = plan.rule.source == "shore" and operation != Operation.WHOLE
            self.check(change.key, (it for it in enumerate(row) if not loose or plan.columns[it[0]].kind is Kind.JSON))

    def check(self, key: Row, values: Iterable[tuple[int, Value]]) -> None:
        plan, accepts = self.plan, self._accepts
        if len(key) != plan.key_width or None in key:
            raise RowFaultError(_MALFORMED)
        for at, value in (*enumerate(key), *values):
            if value is not None and not accepts[at](value):
                raise RowFaultError(f'column "{plan.columns[at].name}" is given a value of another type')
            if at in plan.constants and value != plan.constants[at]:
                raise RowFaultError(OUT_OF_SCOPE)

    def accepts(self, at: int, values: Sequence[Value]) -> bool:
        """Whether all are of that column's form, and so safe to spell."""
        kind, types = self.plan.columns[at].kind, set(map(type, values))
        if kind in _TYPES:
            return types.issubset((*_TYPES[kind], NoneType))
        if kind in _SPELLINGS and types == {str}:
            return all(map(_SPELLINGS[kind].fullmatch, cast("Sequence[str]", values)))
        return all(self._accepts[at](value) for value in values if value is not None)

    def accepts_key(self, positions: Sequence[int], values: Row) -> bool:
        return len(values) == len(positions) and all(
            value is not None and self._accepts[at](value) for at, value in zip(positions, values, strict=True)
        )

    def owns(self, row: Row) -> bool:
        return all(row[at] == constant for at, constant in self.plan.constants.items())

    def decide(
        self, change: Change, current: Row | None, contested: bool = False, loading: LoadTolerance | None = None
    ) -> ApplyDecision:
        """`contested`: this end has a write of its own to the key that the change's origin had not seen."""
        plan = self.plan
        if change.baseline == LAPSED:
            return ApplyDecision(ApplyStatus.FETCHING, fetch=True)
        if change.operation == Operation.WHOLE and not change.values and change.baseline is None:
            # The source has deleted the row since, and has said so in a change.
            return ApplyDecision(ApplyStatus.ALREADY)
        found, result = plan.baseline(current), plan.result(change, current)
        if found == change.baseline and not contested:
            return ApplyDecision(ApplyStatus.APPLIED, result, write=current is not None or result is not None)
        if change.operation == Operation.VERDICT:
            return ApplyDecision(
                ApplyStatus.ALREADY if found == plan.baseline(result) and not contested else ApplyStatus.EXPIRED
            )
        whole = plan.is_whole(change)
        # Two equal additions to a counter give equal rows, and must both count.
        if found == plan.baseline(result) and not (plan.additive and change.operation == Operation.UPDATE):
            # Only the whole row can show whether the other columns are equal too.
            return ApplyDecision(ApplyStatus.ALREADY, fetch=not whole)
        if loading and (change.baseline == DISPUTED or self._erases(loading.lost, current, result)):
            loading = None
        if plan.rule.two_way:
            return (
                self._while_loading(change, current, result, loading)
                if loading and not contested
                else ApplyDecision(ApplyStatus.CLASH)
            )
        if current is None and not (whole and len(plan.keys(change)) == 1):
            return ApplyDecision(ApplyStatus.FETCHING, fetch=True)
        if current is None or self._overwrites or loading or (change.baseline == ENTERING and plan.rule.dataset_window):
            return ApplyDecision(ApplyStatus.APPLIED, result, write=True, fetch=not whole)
        return self.set_aside(change)

    def _erases(self, positions: Iterable[int], current: Row | None, result: Row | None) -> bool:
        if current is None or result is None:
            return False
        return any(
            result[at] in (None, self.initial[at]) and current[at] not in (None, self.initial[at]) for at in positions
        )

    def _while_loading(
        self, change: Change, current: Row | None, result: Row | None, loading: LoadTolerance
    ) -> ApplyDecision:
        """The digest says little where the ends are known to differ, so `seen` decides."""
        if current is None:
            passes = loading.new_rows and not loading.keeps
        elif loading.added and change.baseline and result:
            result = loading.merged(self.plan, change.baseline, result, current, self.initial)
            passes = result is not None
        elif loading.added and change.baseline:
            # A delete must not remove a value that its origin has yet to get.
            passes = not loading.keeps and all(current[at] == self.initial[at] for at in loading.added)
        else:
            passes = loading.behind and not loading.keeps
        return ApplyDecision(ApplyStatus.APPLIED, result, write=True) if passes else ApplyDecision(ApplyStatus.CLASH)

    def set_aside(self, change: Change, fate: ApplyStatus = ApplyStatus.CLASH) -> ApplyDecision:
        """The shore needs the ship's whole row as evidence. It reads its own."""
        return ApplyDecision(fate, fetch=self._end == "shore" and not self.plan.is_whole(change))


def as_write(change: Change, current: Row | None, result: Row | None, key_width: int) -> Change:
    """The plain change that makes `result` of `current`. An update that would do nothing has no columns."""
    if result is None:
        return change._replace(operation=Operation.DELETE, columns=(), values=())
    columns = tuple(at for at, value in enumerate(result) if current is None or repr(value) != repr(current[at]))
    operation = Operation.INSERT if current is None else Operation.UPDATE
    key = (current or result)[:key_width]
    return change._replace(operation=operation, key=key, columns=columns, values=tuple(result[at] for at in columns))
