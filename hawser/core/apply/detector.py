"""Validates a peer's change, and decides what the target does with it: apply it, skip it, fetch its row, or conflict.

Two tests find a conflict. A change's *baseline* is a digest of the row that it was made on, and must equal the digest
of the target's row. On a two-way rule the change also has `seen`: the last of the target's changes that its origin had
processed. If the target has written the key after that, the change is *contested*. The digest alone would miss a row
that went from A to B and back to A. `seen` alone would miss a write that the target's capture has not reported yet.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import isfinite
from types import NoneType
from typing import NamedTuple, cast

import orjson

from hawser.core.apply.tolerance import DISPUTED, LoadTolerance
from hawser.core.base.errors import RowFaultError
from hawser.core.messages import control
from hawser.core.rows.changes import AFTER_EXPIRY, ENTERS_WINDOW, ApplyStatus, Change, Operation
from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Row, Value
from hawser.core.rules.conversion import initial_value
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End, Rule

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


def _value_test(column: Column) -> Callable[[Value], object]:
    """Returns a function that tests whether a value, other than NULL, has the column's type and spelling."""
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
    """What the target does with one change."""

    status: ApplyStatus
    result: Row | None = None
    """The row to write. None deletes the row."""
    write: bool = False
    fetch: bool = False
    """Whether the source must be asked for the whole row."""


class ConflictDetector:
    """Validates and decides the changes of one plan on one end. It trusts nothing in a change."""

    def __init__(self, plan: Plan, end: End, initial: Mapping[int, Value] = {}) -> None:
        """`initial` has the value that ADD COLUMN puts into each of this end's columns, where that is known."""
        self.plan, self._end = plan, end
        self.initial = {at: initial_value(column) for at, column in enumerate(plan.columns)} | dict(initial)
        self._value_tests = [_value_test(column) for column in plan.columns]
        self._overwrites = plan.rule.on_drift == "overwrite"
        self._operations = _allowed_operations(plan.rule, end)

    def validate(self, change: Change) -> None:
        """Raises `RowFaultError` unless the change is allowed on this end and is well formed for the plan."""
        if change.operation not in self._operations:
            raise RowFaultError("the rule does not go this way")
        is_message = change.operation > Operation.DELETE
        if is_message and not control.is_well_formed(change):
            raise RowFaultError(_MALFORMED)
        if change.fault is not None:
            raise RowFaultError(change.fault)
        if is_message:
            self._validate_message(change)
        elif self._has_valid_shape(change):
            self.validate_values(change.key, zip(change.columns, change.values, strict=True))
        else:
            raise RowFaultError(_MALFORMED)

    def _has_valid_shape(self, change: Change) -> bool:
        """Returns whether a plain change has the baseline and the columns that its operation calls for."""
        plan, columns = self.plan, change.columns
        if change.operation == Operation.INSERT:
            return change.baseline is None and columns == plan.beyond_key
        if change.baseline is None:
            return False
        if change.operation == Operation.DELETE:
            return not columns
        return bool(columns) and columns[-1] < len(plan.columns) and (not plan.rule.two_way or plan.is_whole(change))

    def _validate_message(self, message: Change) -> None:
        """Validates the key and the rows of a control message that carries any."""
        operation, plan = message.operation, self.plan
        if operation >= Operation.PROGRESS or (operation == Operation.ANSWER and not message.key):
            return
        self.validate_values(message.key, ())
        # A ship's wider column can hold a value that the plan's cannot. That is only evidence, never written as it is.
        only_json = plan.rule.source == "shore" and operation != Operation.WHOLE
        refused = control.command_row(message) if operation == Operation.ANSWER else None
        for row in filter(None, (message.values, refused)):
            if len(row) != len(plan.columns):
                raise RowFaultError(_MALFORMED)
            positions = (at for at in range(len(row)) if not only_json or plan.columns[at].kind is Kind.JSON)
            self.validate_values(message.key, ((at, row[at]) for at in positions))

    def validate_values(self, key: Row, values: Iterable[tuple[int, Value]]) -> None:
        """Raises `RowFaultError` unless the key and the values suit their columns, and equal any fixed value there."""
        plan, value_tests = self.plan, self._value_tests
        if len(key) != plan.key_width or None in key:
            raise RowFaultError(_MALFORMED)
        for at, value in (*enumerate(key), *values):
            if value is not None and not value_tests[at](value):
                raise RowFaultError(f'column "{plan.columns[at].name}" is given a value of another type')
            if at in plan.constants and value != plan.constants[at]:
                raise RowFaultError(OUT_OF_SCOPE)

    def accepts(self, at: int, values: Sequence[Value]) -> bool:
        """Returns whether all the values suit the column at that position, and so are safe to write into SQL."""
        kind, types = self.plan.columns[at].kind, set(map(type, values))
        if kind in _TYPES:
            return types.issubset((*_TYPES[kind], NoneType))
        if kind in _SPELLINGS and types == {str}:
            return all(map(_SPELLINGS[kind].fullmatch, cast("Sequence[str]", values)))
        return all(self._value_tests[at](value) for value in values if value is not None)

    def accepts_key(self, positions: Sequence[int], values: Row) -> bool:
        """Returns whether there is one value for each position, which suits that column and is not NULL."""
        return len(values) == len(positions) and all(
            value is not None and self._value_tests[at](value) for at, value in zip(positions, values, strict=True)
        )

    def owns(self, row: Row) -> bool:
        """Returns whether the row has all the fixed values that the rule gives this node's rows."""
        return all(row[at] == constant for at, constant in self.plan.constants.items())

    def decide(
        self, change: Change, current: Row | None, contested: bool = False, tolerance: LoadTolerance | None = None
    ) -> ApplyDecision:
        """Decides a validated change, given the target's `current` row. The caller holds that row's lock.

        `contested` says that this end has a write of its own to the key which the change's origin had not seen.
        """
        plan = self.plan
        if change.baseline == AFTER_EXPIRY:
            return ApplyDecision(ApplyStatus.FETCHING, fetch=True)
        if change.operation == Operation.WHOLE and not change.values and change.baseline is None:
            # The source has deleted the row since it was asked for, and has sent that delete as a change.
            return ApplyDecision(ApplyStatus.ALREADY)
        current_digest, result = plan.baseline(current), plan.result(change, current)
        if current_digest == change.baseline and not contested:
            return ApplyDecision(ApplyStatus.APPLIED, result, write=current is not None or result is not None)
        has_result = current_digest == plan.baseline(result)
        if change.operation == Operation.VERDICT:
            return ApplyDecision(ApplyStatus.ALREADY if has_result and not contested else ApplyStatus.EXPIRED)
        # Two equal additions to a counter give equal rows, and must both count.
        if has_result and not (plan.additive and change.operation == Operation.UPDATE):
            # Only the whole row can show whether the other columns are equal too.
            return ApplyDecision(ApplyStatus.ALREADY, fetch=not plan.is_whole(change))
        return self._decide_mismatch(change, current, result, contested, tolerance)

    def _decide_mismatch(
        self, change: Change, current: Row | None, result: Row | None, contested: bool, tolerance: LoadTolerance | None
    ) -> ApplyDecision:
        """Decides a change that is contested, or that was not made on the target's row."""
        if tolerance and (change.baseline == DISPUTED or self._erases(tolerance.lost, current, result)):
            tolerance = None
        if not self.plan.rule.two_way:
            return self._decide_drift(change, current, result, is_loading=tolerance is not None)
        if tolerance and not contested:
            return self._decide_while_loading(change, current, result, tolerance)
        return ApplyDecision(ApplyStatus.CLASH)

    def _erases(self, positions: Iterable[int], current: Row | None, result: Row | None) -> bool:
        """Returns whether the result would replace a value in one of those columns by NULL or its initial value."""
        if current is None or result is None:
            return False
        return any(
            result[at] in (None, self.initial[at]) and current[at] not in (None, self.initial[at]) for at in positions
        )

    def _decide_drift(self, change: Change, current: Row | None, result: Row | None, is_loading: bool) -> ApplyDecision:
        """Decides a one-way rule's change when the target's row is missing, or is not the one that it was made on."""
        plan = self.plan
        is_whole = plan.is_whole(change)
        if current is None and not (is_whole and len(plan.keys(change)) == 1):
            return ApplyDecision(ApplyStatus.FETCHING, fetch=True)
        enters_window = change.baseline == ENTERS_WINDOW and plan.rule.dataset_window
        if current is None or self._overwrites or is_loading or enters_window:
            return ApplyDecision(ApplyStatus.APPLIED, result, write=True, fetch=not is_whole)
        return self.set_aside(change)

    def _decide_while_loading(
        self, change: Change, current: Row | None, result: Row | None, tolerance: LoadTolerance
    ) -> ApplyDecision:
        """Decides a two-way rule's uncontested change while the ends are known to differ.

        The digest says little then, so the change passes on its `seen` if the load explains the difference.
        """
        if current is None:
            passes = tolerance.new_rows and not tolerance.self_behind
        elif tolerance.added and change.baseline and result:
            result = tolerance.merged(self.plan, change.baseline, result, current, self.initial)
            passes = result is not None
        elif tolerance.added and change.baseline:
            # A delete must not remove a value that its origin has yet to get.
            passes = not tolerance.self_behind and all(current[at] == self.initial[at] for at in tolerance.added)
        else:
            passes = tolerance.peer_behind and not tolerance.self_behind
        return ApplyDecision(ApplyStatus.APPLIED, result, write=True) if passes else ApplyDecision(ApplyStatus.CLASH)

    def set_aside(self, change: Change, status: ApplyStatus = ApplyStatus.CLASH) -> ApplyDecision:
        """Returns the decision not to apply a change, but to keep it as evidence for a conflict.

        The shore needs both whole rows for that. It can read its own, but must fetch the ship's.
        """
        return ApplyDecision(status, fetch=self._end == "shore" and not self.plan.is_whole(change))


def _allowed_operations(rule: Rule, end: End) -> set[Operation]:
    """Returns the operations that this end may receive under the rule."""
    from_ship = {Operation.PROGRESS, Operation.ANSWER, Operation.NOTICE, Operation.COMPARISON}
    operations = {Operation.SKIPPED, *([Operation.VERDICT] if end == "ship" else from_ship)}
    if rule.written_on(end):
        operations |= {Operation.INSERT, Operation.UPDATE, Operation.DELETE, Operation.CHUNK}
    if not rule.two_way:
        operations.add(Operation.WHOLE if rule.written_on(end) else Operation.FETCH)
    return operations


def as_write(change: Change, current: Row | None, result: Row | None, key_width: int) -> Change:
    """Returns the plain change that turns `current` into `result`. An update that would do nothing has no columns."""
    if result is None:
        return change._replace(operation=Operation.DELETE, columns=(), values=())
    # Values are compared by repr, since 0.0 equals -0.0.
    columns = tuple(at for at, value in enumerate(result) if current is None or repr(value) != repr(current[at]))
    operation = Operation.INSERT if current is None else Operation.UPDATE
    key = (current or result)[:key_width]
    return change._replace(operation=operation, key=key, columns=columns, values=tuple(result[at] for at in columns))
