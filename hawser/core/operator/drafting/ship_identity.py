"""Finds how a schema says which ship a row belongs to: by a table of ships, by a column's name, or by both."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hawser.core.base.errors import InvalidInputError, suggest
from hawser.core.operator.drafting.table_choice import matching_tables
from hawser.core.operator.ownership import is_named_like_ship_column, is_named_like_ship_table
from hawser.core.operator.publishing import DraftRequest
from hawser.core.rows.schema import ForeignKey, Table, TableName

Tables = Mapping[TableName, Table]


@dataclass(frozen=True)
class ShipIdentity:
    """The table and the columns that mean the ship."""

    table: TableName | None = None
    """The table that has one row for each ship."""
    key: str = ""
    """The column of that table by which a ship's own row is found."""
    columns: tuple[str, ...] = ()
    """The names, in lower case, of the columns that name a ship even where they have no foreign key."""
    is_guessed: bool = False

    def __str__(self) -> str:
        if self.table:
            return f"the table {self.table}"
        return f"the column {' or '.join(self.columns)}"

    def foreign_keys(self, table: Table) -> list[ForeignKey]:
        """Returns the table's foreign keys that name a ship."""
        return [key for key in table.foreign_keys if key.parent == self.table != table.name and len(key.columns) == 1]

    def attribute(self, referenced: str) -> str:
        """Returns the name of the node attribute that holds a ship's value in a column of the ships' table."""
        if referenced.lower() == self.key.lower() and self.columns and self.columns[0] != "id":
            return attribute_name(self.columns[0])
        return attribute_name(f"{singular(self.table.table) if self.table else 'ship'}_{referenced}")


def attribute_name(text: str) -> str:
    name = re.sub(r"\W", "_", text.lower())[:63]
    return "ship_id" if name == "id" else name


def singular(name: str) -> str:
    """Returns a table's name as the names of foreign key columns have it: `work_orders` becomes `work_order`."""
    return re.sub(r"(?<!s)s$", "", re.sub(r"ies$", "y", name.lower()))


def find_ship(request: DraftRequest, tables: Tables) -> ShipIdentity | None:
    """Returns what the request says means the ship, or else what the names suggest. None if all rows are shared."""
    if request.shared and (request.ship_table or request.ship_columns):
        raise InvalidInputError(
            "--shared says that no row belongs to a ship. Leave out --ship-table and --ship-column."
        )
    if request.shared:
        return None
    if request.ship_table or request.ship_columns:
        return _named_ship(request, tables)
    guessed = _guessed_ship(tables)
    return guessed and replace(guessed, is_guessed=True)


def _named_ship(request: DraftRequest, tables: Tables) -> ShipIdentity:
    table = tables[_one_table(request.ship_table, tables)] if request.ship_table else None
    names, key = [], None
    for text in request.ship_columns:
        owner, name = _find_column(text, tables)
        if owner and (owner == table or (table is None and _is_ship_key(owner, name))):
            table, key = owner, name
        else:
            names.append(name.lower())
    return _identity(table or _table_behind(names, tables), names, tables, key)


def _one_table(text: str, tables: Tables) -> TableName:
    matches = matching_tables(text.strip(), list(tables))
    if len(matches) > 1:
        raise InvalidInputError(f'"{text}" stands for several tables. Name the one table that has a row for each ship.')
    return matches[0]


def _find_column(text: str, tables: Tables) -> tuple[Table | None, str]:
    """Returns the name in `column` or `table.column`, after the table if the text has one."""
    text = text.strip()
    if found := next((column for table in tables.values() if (column := table.find(text))), None):
        return None, found.name
    table_text, _, name = text.rpartition(".")
    owner = tables[_one_table(table_text, tables)] if table_text else None
    if owner and (found := owner.find(name)):
        return owner, found.name
    names = {column.name for table in ([owner] if owner else tables.values()) for column in table.columns}
    subject = f"{owner.name} has no" if owner else "None of the tables has a"
    raise InvalidInputError(f'{subject} column "{name}". {suggest(name, sorted(names))}'.strip())


def _is_ship_key(table: Table, name: str) -> bool:
    """Returns whether a column finds a row of the ships' table. One with a foreign key is in a table about a ship."""
    return (name,) in (table.key, *table.unique_keys) and all(key.columns != (name,) for key in table.foreign_keys)


def _table_behind(names: Sequence[str], tables: Tables) -> Table | None:
    """Returns the table that columns of these names refer to: by foreign keys, or else by its own name."""
    parents = Counter(
        key.parent
        for table in tables.values()
        for key in table.foreign_keys
        if len(key.columns) == 1 and key.columns[0].lower() in names and key.parent in tables
    )
    if parents:
        return tables[parents.most_common(1)[0][0]]
    stems = {re.sub(r"_?id$", "", name) for name in names if name.endswith("id")}
    return next((table for table in tables.values() if singular(table.name.table) in stems and table.key), None)


def _guessed_ship(tables: Tables) -> ShipIdentity | None:
    counts = Counter(
        column.name.lower()
        for table in tables.values()
        for column in table.columns
        if is_named_like_ship_column(column.name) and not is_named_like_ship_table(table.name)
    )
    names = [name for name, _ in counts.most_common(1)]
    named = [table for table in tables.values() if is_named_like_ship_table(table.name) and len(table.key) == 1]
    table = _table_behind(names, tables) or max(named, key=lambda each: len(each.referrers), default=None)
    if table is None:
        return ShipIdentity(columns=tuple(names)) if names else None
    return _identity(table, [], tables, None)


def _identity(table: Table | None, names: Sequence[str], tables: Tables, key: str | None) -> ShipIdentity:
    """Completes an identity with the commonest name among the foreign keys to the ships' table."""
    if table is None:
        return ShipIdentity(columns=tuple(names))
    pairs = Counter(
        (each.columns[0].lower(), each.referenced[0])
        for each in table.referrers
        if len(each.columns) == 1 and each.child != table.name and key in (None, each.referenced[0])
    )
    ranked = sorted(
        pairs, key=lambda pair: (pair[0] not in names, not is_named_like_ship_column(pair[0]), -pairs[pair])
    )
    if key is None and not ranked and len(table.key) != 1:
        raise InvalidInputError(
            f"{table.name} has no key of one column. Name the column that means the ship, with --ship-column."
        )
    key = key or (ranked[0][1] if ranked else table.key[0])
    usual = ranked[0][0] if ranked else _conventional_name(table, key, tables)
    return ShipIdentity(table.name, key, tuple(dict.fromkeys([*([usual] if ranked else ()), *names, usual])))


def _conventional_name(table: Table, key: str, tables: Tables) -> str:
    """Returns the name that a column has if it refers to the ships' table with no foreign key."""
    stem = singular(table.name.table)
    usual = key.lower() if is_named_like_ship_column(key) else f"{stem}_{key.lower()}"
    spellings = (usual, f"{stem}{key.lower()}")
    return next((name for name in spellings if any(each.find(name) for each in tables.values())), usual)
