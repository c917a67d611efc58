"""Assignments and plans: a rule version bound to one node and to the shore's table.

An assignment is what the shore stores and sends to a ship. A plan is what each end derives from it, and what capture
and apply work from: the layout of a row, its key, its baseline, and the positions of its special columns.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import BaseModel, ConfigDict

from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.schema import Column, Kind, Table
from hawser.core.rows.values import Row, Value, digest, key_text, parse_value
from hawser.core.rules.dataset import Bounds, window_bounds
from hawser.core.rules.filters import ColumnTest, Condition, RowFilter, bind_filter, conditions
from hawser.core.rules.related.chain import ParentChains, followed_keys
from hawser.core.rules.row_keys import keyed
from hawser.core.rules.rules import ColumnRule, Rule, refers_to_node, resolve
from hawser.core.rules.sensitive import MASK
from hawser.core.rules.transforms import transformed_column


class Assignment(BaseModel):
    """One rule version as one node runs it. It never changes, because each change names the assignment that made it."""

    model_config = ConfigDict(frozen=True)

    id: int
    version: int
    rule: Rule
    target: Table
    """The shore's table as it was when the version was stored. It is the shore's in either direction."""
    bindings: dict[str, str]
    """This node's values for the `$node.` references of the rule, and of the rules that it follows."""
    parents: ParentChains = ParentChains()


def mapped_part(rule: Rule, table: Table) -> Table:
    """Returns the part of the shore's table that a ship needs to know in order to run the rule.

    Its key is the rule's `key`, in the rule's order, or else the primary key.
    """
    table = keyed(rule, table, "shore")
    key = tuple(table[item.target].name for item in map(rule.key_column, rule.key or ()) if item)
    names = [item.target for item in rule.columns]
    names += [condition.column for condition in conditions(rule.row_filter) if rule.source == "shore"]
    columns = tuple(dict.fromkeys(table[name] for name in names))
    return Table(
        table.name,
        columns,
        key or table.key,
        related=table.related,
        parents=table.parents,
        referenced=table.referenced,
        constrained=table.constrained,
        foreign_keys=followed_keys(rule, table),
    )


def bind_test(condition: Condition, column: Column, position: int, bindings: Mapping[str, str]) -> ColumnTest:
    """Binds a condition to a column, and parses its values as that column's type. A bad value raises ValueError."""
    literals = tuple(parse_value(resolve(text, bindings), column) for text in condition.literals)
    if condition.path[0] == "columns":
        # The condition stands for a fixed value, which must match as it is spelled, whatever the collation.
        column = replace(column, type="varbinary")
    return ColumnTest(column, position, condition.operator, literals)


@dataclass(frozen=True, eq=False)
class Plan:
    """The layout of an assignment's rows. Both ends derive the same plan from the same assignment.

    A row is a tuple of the plan's columns, with the key first, and a position is an index in that tuple. The columns
    are the shore's in both directions, so that one command serves ships whose tables differ.
    """

    assignment: Assignment

    @property
    def rule(self) -> Rule:
        return self.assignment.rule

    @cached_property
    def column_rules(self) -> tuple[ColumnRule, ...]:
        """The rule's entry for each position. Columns that the shore generates are left out if the shore is written."""
        target = self.assignment.target
        by_target = {target[item.target].name: item for item in self.rule.columns}
        generated = {name for name in by_target if target[name].generated and self.rule.written_on("shore")}
        others = (name for name in by_target if name not in target.key and name not in generated)
        return tuple(by_target[name] for name in (*target.key, *others))

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The column at each position. On a rule that only goes down, it has the type that its transform produces."""
        target = self.assignment.target
        down = self.rule.source == "shore"
        return tuple(
            transformed_column(target[item.target], item.transform) if item.transform and down else target[item.target]
            for item in self.column_rules
        )

    @cached_property
    def key_width(self) -> int:
        """The number of key columns."""
        return len(self.assignment.target.key)

    @cached_property
    def beyond_key(self) -> tuple[int, ...]:
        """The positions of the columns that are not in the key."""
        return tuple(range(self.key_width, len(self.column_rules)))

    @cached_property
    def constants(self) -> dict[int, Value]:
        """The rule's fixed values for this node, by position."""
        return {
            position: parse_value(resolve(item.value, self.assignment.bindings), self.columns[position])
            for position, item in enumerate(self.column_rules)
            if item.value is not None
        }

    def positions_of_kind(self, kind: Kind) -> tuple[int, ...]:
        return tuple(position for position, column in enumerate(self.columns) if column.kind is kind)

    @cached_property
    def _json_positions(self) -> tuple[int, ...]:
        return self.positions_of_kind(Kind.JSON)

    def digest(self, row: Sequence[Value]) -> bytes:
        return digest(row, self._json_positions)

    def baseline(self, row: Row | None) -> bytes | None:
        return None if row is None else self.digest(row)

    def differing(self, one: Row, other: Row) -> list[int]:
        """Returns the positions where two rows differ. Minus zero is not zero, and JSON's spelling is ignored."""
        pairs = enumerate(zip(one, other, strict=True))
        unequal = [
            position for position, (this, that) in pairs if this != that or (this == 0 and repr(this) != repr(that))
        ]
        return [
            position
            for position in unequal
            if position not in self._json_positions or not _same_json(one[position], other[position])
        ]

    def changed(self, before: Row | None, after: Row | None) -> list[int]:
        """Returns the positions that a write changed. An insert or a delete changes all of them."""
        if before is None or after is None:
            return [] if before is after else list(range(len(self.columns)))
        return self.differing(before, after)

    def position(self, name: str) -> int | None:
        """Returns the position of a listed column, by either end's name for it, or None if the row lacks it."""
        item = self.rule.listed(name)
        return self.column_rules.index(item) if item in self.column_rules else None

    def positions(self, names: Iterable[str]) -> frozenset[int]:
        return frozenset(position for name in names if (position := self.position(name)) is not None)

    @cached_property
    def sensitive(self) -> frozenset[int]:
        """The positions whose values are masked when shown, and encrypted when stored."""
        return self.positions(self.rule.sensitive)

    @cached_property
    def additive(self) -> frozenset[int]:
        """The positions of the counters. A ship's copy of the rule does not name them, so this is empty on a ship."""
        return self.positions(self.rule.policy.additive or ())

    @cached_property
    def tracks_writes(self) -> bool:
        """Whether the sending end remembers its writes until the peer has seen them.

        A two-way rule does. So does a rule that goes down, if other rows of a ship could refer to a row that is deleted
        or leaves that ship.
        """
        rule = self.rule
        return rule.two_way or bool(rule.source == "shore" and self.assignment.target.referenced)

    def display_values(self, values: Mapping[str, Value]) -> dict[str, str | None]:
        """Returns values, by column name, as text that a person may see. Sensitive ones are masked."""
        masked = {self.columns[position].name for position in self.sensitive}
        return {name: MASK if name in masked else _value_text(value) for name, value in values.items()}

    def display_key(self, key: Row) -> str:
        """Returns a key as a person may see it, with its sensitive parts masked."""
        return key_text([MASK if position in self.sensitive else part for position, part in enumerate(key)])

    def key_spellings(self, key: Row) -> set[str]:
        """Returns the texts that find a key, case-folded: the shore's whole key, and the key without fixed values."""
        texts = {key_text(key).casefold()}
        if self.constants:
            texts.add(
                key_text([part for position, part in enumerate(key) if position not in self.constants]).casefold()
            )
        return texts

    def has_key(self, keys: Sequence[Row], typed: str) -> bool:
        """Returns whether a key that a person typed is a spelling of one of `keys`."""
        return any(typed.casefold() in self.key_spellings(key) for key in keys)

    @cached_property
    def window_position(self) -> int:
        """The position of the dataset window's column. It has a meaning only if the rule has a window."""
        return (self.position(self.rule.dataset_window.column) or 0) if self.rule.dataset_window else 0

    def window(self, now_seconds: float) -> Bounds | None:
        """Returns the bounds of the dataset window at a moment, or None if the rule has no window."""
        window = self.rule.dataset_window
        return window_bounds(window, self.columns[self.window_position].type, int(now_seconds)) if window else None

    @property
    def trims(self) -> bool:
        """Whether the target's rows outside the dataset window are deleted."""
        return self.rule.dataset_window is not None and self.rule.dataset_window.on_slide == "delete"

    @cached_property
    def constrained(self) -> frozenset[int]:
        """The positions of the columns in a primary, unique or foreign key, on which other rows can depend."""
        return self._key_positions_and(self.assignment.target.constrained)

    @cached_property
    def _identifying(self) -> frozenset[int]:
        """The positions of the primary key, and of the columns that foreign keys point to."""
        return self._key_positions_and(self.assignment.target.referenced)

    def _key_positions_and(self, shore_names: Iterable[str]) -> frozenset[int]:
        names = {*self.assignment.target.key, *shore_names}
        return frozenset(position for position, column in enumerate(self.columns) if column.name in names)

    def frees_key(self, change: Change) -> bool:
        """Returns whether a change may give up a key that other changes could take, or refer to."""
        if change.operation == Operation.UPDATE:
            return not self._identifying.isdisjoint(change.columns)
        return change.operation == Operation.DELETE

    def keys(self, change: Change) -> list[Row]:
        """Returns the change's key, and after it the row's new key if the change gives it another one."""
        if change.operation != Operation.UPDATE or not change.columns or change.columns[0] >= self.key_width:
            return [change.key]
        written = dict(zip(change.columns, change.values, strict=True))
        new_key = tuple(written.get(position, part) for position, part in enumerate(change.key))
        return [change.key] if new_key == change.key else [change.key, new_key]

    def is_whole(self, change: Change) -> bool:
        """Returns whether a change alone determines the resulting row. An update must have every non-key column."""
        if change.operation != Operation.UPDATE:
            return True
        return change.columns[max(0, len(change.columns) - len(self.beyond_key)) :] == self.beyond_key

    def result(self, change: Change, before: Row | None = None) -> Row | None:
        """Returns the row after a change, or None if there is none. A change that is not whole needs `before`."""
        if change.operation == Operation.INSERT:
            return change.key + change.values
        if change.operation != Operation.UPDATE:
            return change.values or None
        row = list(before or (*change.key, *[None] * len(self.beyond_key)))
        for position, value in zip(change.columns, change.values, strict=True):
            row[position] = value
        return tuple(row)

    def target_test(self, condition: Condition) -> ColumnTest | None:
        """Binds a filter's condition for the target, which can only check columns that arrive unchanged. Else None."""
        names = [
            None if item.transform else (item.name_on(self.rule.source) or "").lower() for item in self.column_rules
        ]
        if condition.column.lower() not in names:
            return None
        position = names.index(condition.column.lower())
        column = self.columns[position]
        if column.kind is Kind.FLOAT and condition.operator != "is_null":
            # The source rounds the literal to the precision of its own column, which may be lower.
            return None
        try:
            return bind_test(condition, column, position, self.assignment.bindings)
        except ValueError:
            # Only the source's type can read the literal, such as a time with a zone.
            return None

    @cached_property
    def scope(self) -> RowFilter:
        """The rule's filter, as far as the target can check it."""
        return bind_filter(self.rule.row_filter, self.target_test)

    @cached_property
    def scope_positions(self) -> list[int]:
        """The positions of the columns that decide whose scope a row is in."""
        followed = (self.column_rules.index(item) for item in self.rule.followed_columns if item in self.column_rules)
        return sorted({*followed, *(test.position for test in self.scope.tests)})

    @property
    def selects_by_node(self) -> bool:
        """Whether the rule, or one that it follows, gives each ship other rows."""
        return bool(self.rule.node_references or self.assignment.parents.attributes)

    @cached_property
    def identifies_node(self) -> bool:
        """Whether the target can tell this node's rows from those of other nodes.

        A parent that the shore sends can move to another ship, with rows below it that came from the first.
        """
        if (parents := self.assignment.parents).comes_from_ship and parents.shore.attributes:
            return True
        by_node = filter(refers_to_node, conditions(self.rule.row_filter))
        return any(map(self.target_test, by_node)) or any(item.has_node_value for item in self.column_rules)

    @cached_property
    def identifies_rule(self) -> bool:
        """Whether the target can tell this rule's rows from those of another rule that fills the same table."""
        if self.constants or self.assignment.parents.on("ship" if self.rule.source == "shore" else "shore").links:
            return True
        checked = len(self.scope.tests)
        return checked > 0 and checked == len(list(conditions(self.rule.row_filter)))


def _same_json(one: Value, other: Value) -> bool:
    return digest((one,), json_positions=(0,)) == digest((other,), json_positions=(0,))


def _value_text(value: Value) -> str | None:
    if isinstance(value, bytes):
        return f"0x{value.hex().upper()}"
    return None if value is None else str(value)
