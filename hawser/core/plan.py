"""A rule version bound to one node and to real tables: what the row path works from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel, ConfigDict

from hawser.core.filters import Condition, RowFilter, Test, bind_filter
from hawser.core.rules import ColumnRule, Rule, resolve
from hawser.core.schema import Column, Kind, Table
from hawser.core.values import Value, digest, parse_value


class Assignment(BaseModel):
    """One rule version as one node runs it. Immutable: a change names the assignment that it was made under."""

    model_config = ConfigDict(frozen=True)

    id: int
    version: int
    rule: Rule
    target: Table
    """The shore's table when the version was stored."""
    bindings: dict[str, str]
    """The values of the rule's `$node.` references."""


def mapped_part(rule: Rule, table: Table) -> Table:
    """What a ship needs to know of the shore's table."""
    return Table(table.name, tuple(table[item.target] for item in rule.columns), table.key)


def bind_test(condition: Condition, column: Column, position: int, bindings: Mapping[str, str]) -> Test:
    literals = tuple(parse_value(resolve(text, bindings), column) for text in condition.literals)
    return Test(column, position, condition.operator, literals)


@dataclass(frozen=True, eq=False)
class Plan:
    """Both ends derive the same plan from an assignment. A row is a tuple of its columns, the key first."""

    assignment: Assignment

    @property
    def rule(self) -> Rule:
        return self.assignment.rule

    @cached_property
    def items(self) -> tuple[ColumnRule, ...]:
        target = self.assignment.target
        by_target = {target[item.target].name: item for item in self.rule.columns}
        rest = (name for name in by_target if name not in target.key and not target[name].generated)
        return tuple(by_target[name] for name in (*target.key, *rest))

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(self.assignment.target[item.target] for item in self.items)

    @cached_property
    def key_width(self) -> int:
        return len(self.assignment.target.key)

    @cached_property
    def beyond_key(self) -> tuple[int, ...]:
        return tuple(range(self.key_width, len(self.items)))

    @cached_property
    def constants(self) -> dict[int, Value]:
        return {
            at: parse_value(resolve(item.value, self.assignment.bindings), self.columns[at])
            for at, item in enumerate(self.items)
            if item.value is not None
        }

    @cached_property
    def _json_positions(self) -> tuple[int, ...]:
        return tuple(at for at, column in enumerate(self.columns) if column.kind is Kind.JSON)

    def digest(self, row: Sequence[Value]) -> bytes:
        return digest(row, self._json_positions)

    @cached_property
    def scope(self) -> RowFilter:
        """The filter, as far as the target can check it: on the columns that arrive unchanged."""
        arriving = {item.ship.lower(): at for at, item in enumerate(self.items) if item.ship and not item.transform}

        def bind(condition: Condition) -> Test | None:
            at = arriving.get(condition.column.lower())
            if at is None:
                return None
            column = self.columns[at]
            if column.kind is Kind.FLOAT and condition.operator != "is_null":
                # A literal rounds to the ship's column, which may be narrower.
                return None
            try:
                return bind_test(condition, column, at, self.assignment.bindings)
            except ValueError:
                # Only the ship's type can read the literal, such as a time with a zone.
                return None

        return bind_filter(self.rule.row_filter, bind)
