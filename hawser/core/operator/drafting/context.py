"""What a draft knows of the shore and of the schema, and the choices that hold for all of its rules."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from typing import Literal, NamedTuple

from hawser.core.operator.drafting.scopes import ByColumn, TableScope, find_scopes
from hawser.core.operator.drafting.ship_identity import ShipIdentity, Tables, find_ship
from hawser.core.operator.publishing import DraftRequest
from hawser.core.rows.schema import Kind, TableName
from hawser.core.rules import counters
from hawser.core.rules.rules import Rule
from hawser.core.rules.sensitive import SensitivePolicy


class DraftContext(NamedTuple):
    """What a draft needs to know about the shore, apart from the tables' definitions."""

    filled: Collection[TableName]
    """The tables that have rows."""
    ships: Mapping[str, Mapping[str, str]]
    """The attributes of each ship."""
    rules: Sequence[Rule]
    """The published rules."""
    uncaptured: Collection[str]
    """The databases that the shore does not capture."""
    policy: SensitivePolicy
    counter_patterns: Sequence[str] = counters.PATTERNS
    holds_ship_names: bool = False
    """Whether the `name_columns` of the draft have the name of a node in them."""


class DraftDirection(NamedTuple):
    """The direction of a drafted rule. The reason is empty if the whole file has the same one."""

    way: Literal["up", "down", "both"]
    reason: str = ""


@dataclass(frozen=True)
class DraftSchema:
    """The tables to draft, with what the foreign keys say of whose rows they have."""

    request: DraftRequest
    chosen: Sequence[TableName]
    tables: Tables
    """The chosen tables, those that they refer to, and the ships' table."""

    @cached_property
    def ship(self) -> ShipIdentity | None:
        return find_ship(self.request, self.tables)

    @cached_property
    def scopes(self) -> dict[TableName, TableScope]:
        return find_scopes(self.tables, self.ship) if self.ship else {}

    @cached_property
    def name_columns(self) -> list[tuple[TableName, str]]:
        """The text columns that name a ship by its main attribute, and so may hold the name of its node."""
        if not self.ship:
            return []
        return [
            (name, column)
            for name, scope in self.scopes.items()
            for column, attribute in (scope.attributes.items() if isinstance(scope, ByColumn) else ())
            if attribute == self.ship.attribute(self.ship.key) and self.tables[name][column].kind is Kind.TEXT
        ]


@dataclass(frozen=True)
class Drafter:
    """The choices that the rules of one draft share."""

    schema: DraftSchema
    shore: DraftContext

    @cached_property
    def ships(self) -> Mapping[str, Mapping[str, str]]:
        """The attributes of each ship that would run the rules."""
        nodes = self.schema.request.nodes
        return {node: self.shore.ships.get(node, {}) for node in nodes} if nodes else self.shore.ships

    @cached_property
    def rule_names(self) -> dict[TableName, str]:
        """The name of each table's published rule, or else a free name that is made from the table's name."""
        names = {rule.shore_table: rule.name for rule in reversed(self.shore.rules)}
        taken = {rule.name for rule in self.shore.rules}
        for table in self.schema.tables:
            if table not in names:
                stem = re.sub(r"[^\w.-]+", "-", table.table).lstrip(".-")[:58] or "table"
                numbered = (f"{stem}-{number}" for number in count(2))
                names[table] = next(name for name in chain([stem], numbered) if name not in taken)
                taken.add(names[table])
        return names

    @cached_property
    def starts_on_shore(self) -> bool:
        """Whether the shore has rows in the tables that ships would write, or else in any chosen table."""
        ship = self.schema.ship
        own = [name for name in self.schema.chosen if name in self.schema.scopes and ship and name != ship.table]
        return any(name in self.shore.filled for name in own or self.schema.chosen)

    def reference(self, attribute: str) -> str:
        """Returns the attribute to use after `$node.`. It is `id` if the column holds the names of the nodes."""
        ship = self.schema.ship
        is_name = ship and self.schema.name_columns and attribute == ship.attribute(ship.key)
        is_set = any(attribute in attributes for attributes in self.ships.values())
        return "id" if is_name and self.shore.holds_ship_names and not is_set else attribute

    def direction(self, table: TableName) -> DraftDirection:
        ship = self.schema.ship
        if self.schema.request.direction:
            return DraftDirection(self.schema.request.direction)
        if ship is None:
            return DraftDirection("down" if self.starts_on_shore else "up")
        if table == ship.table:
            return DraftDirection("down", "The office keeps the list of ships.")
        if table not in self.schema.scopes:
            reason = "No row belongs to one ship, so the office keeps the table, and every ship gets all of it."
            return DraftDirection("down", reason)
        reason = "A ship's crew and the office may both write its rows. If only one of them does, say up or down."
        return DraftDirection("both", reason)
