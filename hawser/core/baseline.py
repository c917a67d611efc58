"""What the target does with a change, given the row that it holds."""

import re
from collections.abc import Callable
from math import isfinite

import orjson

from hawser.core.changes import Change, Operation
from hawser.core.errors import RowFaultError
from hawser.core.plan import Plan
from hawser.core.schema import Column, Kind
from hawser.core.values import Row, Value

OUT_OF_SCOPE = "the row is outside what the rule lets this node write"
_DIFFERS = "the target's row is not the one that this change was made on: someone else changed it"

_DATE = r"\d{4}-\d\d-\d\d"
_CLOCK = r":[0-5]\d:[0-5]\d(\.\d{6})?"
_SPELLINGS = {
    Kind.DECIMAL: r"-?\d{1,65}(\.\d{1,30})?",
    Kind.DATE: _DATE,
    Kind.DATETIME: rf"{_DATE} \d\d{_CLOCK}",
    Kind.TIME: rf"-?\d{{2,3}}{_CLOCK}",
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
        matches = re.compile(_SPELLINGS[column.kind], re.ASCII).fullmatch
        return lambda value: type(value) is str and matches(value)
    if column.kind is Kind.FLOAT:
        return lambda value: type(value) is float and isfinite(value)
    if column.kind is Kind.JSON:
        return _is_json
    types = _TYPES[column.kind]
    return lambda value: type(value) in types


class Judge:
    """Decides for one plan. It trusts nothing in a change."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._accepts = [_acceptor(column) for column in plan.columns]

    def admit(self, change: Change) -> None:
        """Raises unless the change is well formed for the plan."""
        if change.fault is not None:
            raise RowFaultError(change.fault)
        plan, inserts = self.plan, change.operation == Operation.INSERT
        if (
            len(change.key) != plan.key_width
            or None in change.key
            or inserts != (change.baseline is None)
            or (inserts and change.columns != plan.beyond_key)
            or (change.operation == Operation.UPDATE and not change.columns)
            or (change.columns and change.columns[-1] >= len(plan.columns))
        ):
            raise RowFaultError("the change does not have the rule's columns")
        accepts = self._accepts
        for at, value in (*enumerate(change.key), *zip(change.columns, change.values, strict=True)):
            if value is not None and not accepts[at](value):
                raise RowFaultError(f'column "{plan.columns[at].name}" is given a value of another type')
            if at in plan.constants and value != plan.constants[at]:
                raise RowFaultError(OUT_OF_SCOPE)

    def owns(self, row: Row) -> bool:
        return all(row[at] == constant for at, constant in self.plan.constants.items())

    def decide(self, change: Change, current: Row | None) -> tuple[Row | None, bool]:
        """The row after the change, and whether the target must write it."""
        if current is None:
            if change.operation == Operation.UPDATE:
                raise RowFaultError("the target has no row with this key")
            return (change.key + change.values, True) if change.operation == Operation.INSERT else (None, False)
        if change.operation == Operation.INSERT:
            if self.plan.digest(current) != self.plan.digest(change.key + change.values):
                raise RowFaultError("the target already has a different row with this key")
            return current, False
        expected = self.plan.digest(current) == change.baseline
        if change.operation == Operation.DELETE:
            if not expected:
                raise RowFaultError(_DIFFERS)
            return None, True
        result = list(current)
        for at, value in zip(change.columns, change.values, strict=True):
            result[at] = value
        if expected:
            return tuple(result), True
        if self.plan.digest(result) == self.plan.digest(current):
            return current, False
        raise RowFaultError(_DIFFERS)
