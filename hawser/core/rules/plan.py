"""A rule version bound to one node and to real tables: what the row path works from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import BaseModel, ConfigDict

from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.schema import Column, Kind, Table
from hawser.core.rows.values import Row, Value, digest, key_text, parse_value
from hawser.core.rules.dataset import Bounds, bounds
from hawser.core.rules.filters import Condition, RowFilter, Test, bind_filter, conditions
from hawser.core.rules.rules import NODE_PREFIX, ColumnRule, Rule, names_node, resolve
from hawser.core.rules.sensitive import MASK
from hawser.core.rules.transforms import transformed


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
    names = [item.target for item in rule.columns]
    names += [test.column for test in conditions(rule.row_filter) if rule.source == "shore"]
    columns = tuple(dict.fromkeys(table[name] for name in names))
    links = {name: getattr(table, name) for name in ("related", "parents", "referenced", "constrained")}
    return Table(table.name, columns, table.key, **links)


def bind_test(condition: Condition, column: Column, position: int, bindings: Mapping[str, str]) -> Test:
    literals = tuple(parse_value(resolve(text, bindings), column) for text in condition.literals)
    if condition.path[0] == "columns":
        # A fixed value must match as it is spelled, whatever the collation.
        column = replace(column, type="varbinary")
    return Test(column, position, condition.operator, literals)


@dataclass(frozen=True, eq=False)
class Plan:
    """Both ends derive the same plan from an assignment. A row is a tuple of its columns, the key first.

    These are the shore's columns in either direction, so that one command serves ships whose tables differ.
    """

    assignment: Assignment

    @property
    def rule(self) -> Rule:
        return self.assignment.rule

    @cached_property
    def items(self) -> tuple[ColumnRule, ...]:
        target = self.assignment.target
        by_target = {target[item.target].name: item for item in self.rule.columns}
        computed = {name for name in by_target if target[name].generated and self.rule.written_on("shore")}
        rest = (name for name in by_target if name not in target.key and name not in computed)
        return tuple(by_target[name] for name in (*target.key, *rest))

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """A rule that only goes down carries what its transforms give."""
        target, down = self.assignment.target, self.rule.source == "shore"
        return tuple(
            transformed(target[item.target], item.transform) if item.transform and down else target[item.target]
            for item in self.items
        )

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

    def baseline(self, row: Row | None) -> bytes | None:
        return None if row is None else self.digest(row)

    def differing(self, one: Row, other: Row) -> list[int]:
        """Zero and minus zero differ, and two spellings of one JSON document do not."""
        pairs = enumerate(zip(one, other, strict=True))
        found = [at for at, (this, that) in pairs if this != that or (this == 0 and repr(this) != repr(that))]
        spelled = self._json_positions
        return [at for at in found if at not in spelled or digest((one[at],), (0,)) != digest((other[at],), (0,))]

    def changed(self, before: Row | None, after: Row | None) -> list[int]:
        """An insert or a delete changes every column."""
        if before is None or after is None:
            return [] if before is after else list(range(len(self.columns)))
        return self.differing(before, after)

    def position(self, name: str) -> int | None:
        """Of a listed column in the row."""
        item = self.rule.listed(name)
        return self.items.index(item) if item in self.items else None

    def positions(self, names: Iterable[str]) -> frozenset[int]:
        return frozenset(at for name in names if (at := self.position(name)) is not None)

    @cached_property
    def sensitive(self) -> frozenset[int]:
        """The positions whose values are masked when shown, and encrypted when kept."""
        return self.positions(self.rule.sensitive)

    @cached_property
    def additive(self) -> frozenset[int]:
        """The positions of its counters. Only the shore knows them."""
        return self.positions(self.rule.policy.additive or ())

    @cached_property
    def tracks_writes(self) -> bool:
        """Whether the sending end remembers its writes until the peer has seen them.

        A rule that goes down does so for the rows that leave a ship, if rows of that ship could refer to them.
        """
        rule = self.rule
        return rule.two_way or bool(
            rule.source == "shore" and rule.node_references and self.assignment.target.referenced
        )

    def shown(self, values: Mapping[str, Value]) -> dict[str, str | None]:
        """Gives some columns' values as a person may see them."""
        masked = {self.columns[at].name for at in self.sensitive}
        texts = {name: f"0x{it.hex().upper()}" if isinstance(it, bytes) else it for name, it in values.items()}
        return {name: MASK if name in masked else None if it is None else str(it) for name, it in texts.items()}

    def shown_key(self, key: Row) -> str:
        return key_text([MASK if at in self.sensitive else part for at, part in enumerate(key)])

    def spellings(self, key: Row) -> set[str]:
        """A key is found as the shore has it, or without the parts that the rule adds, in any letter case."""
        found = {key_text(key).casefold()}
        if self.constants:
            found.add(key_text([part for at, part in enumerate(key) if at not in self.constants]).casefold())
        return found

    def has_key(self, keys: Sequence[Row], typed: str) -> bool:
        return any(typed.casefold() in self.spellings(key) for key in keys)

    @cached_property
    def window_position(self) -> int:
        return (self.position(self.rule.dataset_window.column) or 0) if self.rule.dataset_window else 0

    def window(self, now_seconds: float) -> Bounds | None:
        window = self.rule.dataset_window
        return bounds(window, self.columns[self.window_position].type, int(now_seconds)) if window else None

    @property
    def trims(self) -> bool:
        """Whether the target's rows outside the dataset window are deleted."""
        return self.rule.dataset_window is not None and self.rule.dataset_window.on_slide == "delete"

    @cached_property
    def constrained(self) -> frozenset[int]:
        """The positions whose values other rows can depend on."""
        target = self.assignment.target
        return frozenset(at for at, each in enumerate(self.columns) if each.name in (*target.key, *target.constrained))

    @cached_property
    def _identifying(self) -> frozenset[int]:
        target = self.assignment.target
        return frozenset(at for at, each in enumerate(self.columns) if each.name in (*target.key, *target.referenced))

    def frees_key(self, change: Change) -> bool:
        """Whether a key that other changes could take, or refer to, ends with it."""
        if change.operation == Operation.UPDATE:
            return not self._identifying.isdisjoint(change.columns)
        return change.operation == Operation.DELETE

    def keys(self, change: Change) -> list[Row]:
        """Its key, and the one that it gives the row, if that is another."""
        if change.operation != Operation.UPDATE or not change.columns or change.columns[0] >= self.key_width:
            return [change.key]
        moved = dict(zip(change.columns, change.values, strict=True))
        return list(dict.fromkeys([change.key, tuple(moved.get(at, part) for at, part in enumerate(change.key))]))

    def is_whole(self, change: Change) -> bool:
        """Whether it says all of the resulting row."""
        if change.operation != Operation.UPDATE:
            return True
        return change.columns[max(0, len(change.columns) - len(self.beyond_key)) :] == self.beyond_key

    def result(self, change: Change, before: Row | None = None) -> Row | None:
        """The row after a change. One that is not whole needs the row before."""
        if change.operation == Operation.INSERT:
            return change.key + change.values
        if change.operation != Operation.UPDATE:
            return change.values or None
        row = list(before or (*change.key, *[None] * len(self.beyond_key)))
        for at, value in zip(change.columns, change.values, strict=True):
            row[at] = value
        return tuple(row)

    def arrival_test(self, condition: Condition) -> Test | None:
        """A condition of the filter, if the target can check it: on a column that arrives unchanged."""
        names = [None if item.transform else (item.name_on(self.rule.source) or "").lower() for item in self.items]
        if condition.column.lower() not in names:
            return None
        column = self.columns[at := names.index(condition.column.lower())]
        if column.kind is Kind.FLOAT and condition.operator != "is_null":
            # A literal rounds to the source's column, which may be narrower.
            return None
        try:
            return bind_test(condition, column, at, self.assignment.bindings)
        except ValueError:
            # Only the source's type can read the literal, such as a time with a zone.
            return None

    @cached_property
    def scope(self) -> RowFilter:
        """The filter, as far as the target can check it."""
        return bind_filter(self.rule.row_filter, self.arrival_test)

    @cached_property
    def marks_node(self) -> bool:
        """Whether the target can tell this node's rows from those of others."""
        tested = (each for each in conditions(self.rule.row_filter) if names_node(each))
        return any(map(self.arrival_test, tested)) or any(
            (item.value or "").startswith(NODE_PREFIX) for item in self.items
        )

    @cached_property
    def marks_rule(self) -> bool:
        """Whether it can tell this rule's rows from those of another that fills the same table."""
        return bool(self.constants) or 0 < len(self.scope.tests) == len(list(conditions(self.rule.row_filter)))
