"""Decides, for each table, which of its rows are a ship's own, by following the foreign keys from the ship."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hawser.core.operator.drafting.ship_identity import ShipIdentity, Tables, attribute_name, singular
from hawser.core.operator.ownership import is_named_like_ship_column
from hawser.core.rows.schema import ForeignKey, Table, TableName

_AUTHOR_COLUMN = re.compile(r"(_by|By)(_?(id|Id|ID))?$")


@dataclass(frozen=True)
class ByColumn:
    """A row belongs to each ship that one of these columns names."""

    attributes: dict[str, str]
    """For each column, the node attribute that has a ship's value of it."""
    reason: str


@dataclass(frozen=True)
class ByParent:
    """A row belongs to the ship of the parent row that this foreign key names."""

    key: ForeignKey


@dataclass(frozen=True)
class UnclearScope:
    """A row seems to belong to one ship, but the schema does not say to which."""

    reason: str


TableScope = ByColumn | ByParent | UnclearScope


def find_scopes(tables: Tables, ship: ShipIdentity) -> dict[TableName, TableScope]:
    """Returns the scope of each table whose rows belong to single ships. The whole fleet shares the other tables."""
    scopes: dict[TableName, TableScope] = {}
    # The surest evidence comes first. Each find starts again from the top, since it may give other tables a parent.
    finders: list[Callable[[Table], TableScope | None]] = [
        lambda table: _by_ship_column(table, ship),
        lambda table: _by_parent(table, scopes, is_firm=True),
        lambda table: _by_likely_column(table, ship),
        lambda table: None if _is_catalog(table, scopes) else _by_parent(table, scopes, is_firm=False),
        lambda table: _by_undeclared_parent(table, scopes),
    ]
    while found := next(filter(None, (_found_by(finder, tables, scopes) for finder in finders)), None):
        scopes |= found
    for name in list(scopes):
        _choose_best_parent(tables[name], scopes)
    return scopes


def _found_by(
    finder: Callable[[Table], TableScope | None], tables: Tables, known: dict[TableName, TableScope]
) -> dict[TableName, TableScope]:
    return {name: scope for name, table in tables.items() if name not in known and (scope := finder(table))}


def _by_ship_column(table: Table, ship: ShipIdentity) -> ByColumn | None:
    if table.name == ship.table:
        return ByColumn({ship.key: ship.attribute(ship.key)}, "Each row is one ship, which gets only its own row.")
    keys = {key.columns[0]: key for key in ship.foreign_keys(table)}
    elsewhere = {key.columns for key in table.foreign_keys if ship.table and key.parent != ship.table}
    found = (column.name for name in ship.columns if (column := table.find(name)))
    named = next((name for name in found if name in keys or (name,) not in elsewhere), None)
    if named in keys:
        return _by_foreign_keys([keys[named]], ship)
    if named:
        return ByColumn({named: attribute_name(named)}, f"{named} names the ship that a row belongs to.")
    return _by_foreign_keys(list(keys.values()), ship) if any(_is_firm(table, key) for key in keys.values()) else None


def _by_foreign_keys(keys: list[ForeignKey], ship: ShipIdentity) -> ByColumn:
    attributes = {key.columns[0]: ship.attribute(key.referenced[0]) for key in keys}
    if len(keys) == 1:
        return ByColumn(attributes, f"{keys[0].columns[0]} refers to {ship.table}, so it names a row's ship.")
    return ByColumn(
        attributes, f"CHECK: {', '.join(attributes)} refer to {ship.table}. Each of those ships gets a row."
    )


def _by_likely_column(table: Table, ship: ShipIdentity) -> ByColumn | None:
    if keys := ship.foreign_keys(table):
        return _by_foreign_keys(keys, ship)
    name = next((column.name for column in table.columns if is_named_like_ship_column(column.name)), None)
    return ByColumn({name: attribute_name(name)}, f"CHECK: {name} is named as if it means a ship.") if name else None


def _is_firm(table: Table, key: ForeignKey) -> bool:
    """Returns whether a foreign key says whose row this is, and not only who wrote it or what it may concern."""
    is_required = not any(table[name].nullable for name in key.columns)
    return key.on_delete == "CASCADE" or (is_required and not _AUTHOR_COLUMN.search(key.columns[0]))


def _by_parent(table: Table, scopes: dict[TableName, TableScope], is_firm: bool) -> ByParent | None:
    keys = (key for key in table.foreign_keys if key.parent in scopes and _is_firm(table, key) == is_firm)
    return next(map(ByParent, keys), None)


def _is_catalog(table: Table, scopes: dict[TableName, TableScope]) -> bool:
    """Returns whether ships' rows refer to the table, as they do to a list of parts that the whole fleet uses."""
    return any(key.child in scopes for key in table.referrers)


def _by_undeclared_parent(table: Table, scopes: dict[TableName, TableScope]) -> UnclearScope | None:
    """Finds a column that is named as if it refers to a ship's row, and has no foreign key that could be followed."""
    declared = {name for key in table.foreign_keys for name in key.columns}
    for column in () if _is_catalog(table, scopes) else table.columns:
        match = re.fullmatch(r"(.+?)(_id|_ID|Id|ID)", column.name)
        if not match or column.name in declared or (column.name,) == table.key:
            continue
        stem = match[1].lower()
        if parent := next((name for name in scopes if _is_named_after(stem, name)), None):
            return UnclearScope(f"{column.name} seems to refer to one ship's row of {parent}, but has no foreign key")
        kinds = (f"{stem}_type", f"{stem}type", *(["content_type_id"] if stem == "object" else ()))
        if scopes and any(map(table.find, kinds)):
            return UnclearScope(f"{column.name} seems to refer to a row of any table, which may be one ship's")
    return None


def _is_named_after(stem: str, table: TableName) -> bool:
    """Returns whether `work_order` or `workOrder` stands for a table such as `work_orders` or `pms_workorder`."""
    words = singular(table.table).split("_")
    return stem.replace("_", "") in ("".join(words[start:]) for start in range(min(2, len(words))))


def _choose_best_parent(table: Table, scopes: dict[TableName, TableScope]) -> None:
    """Makes a table with several parents follow the one that it is most likely a part of, and never one of its own."""
    if not isinstance(scopes[table.name], ByParent):
        return

    def likelihood(key: ForeignKey) -> tuple[bool | int, ...]:
        chain = list(lineage(key.parent, scopes))
        return (
            _is_firm(table, key),
            not any(table[name].nullable for name in key.columns),
            not isinstance(scopes[chain[-1]], UnclearScope),
            key.on_delete == "CASCADE",
            table.name.table.lower().startswith(singular(key.parent.table)),
            _is_named_after(re.sub(r"_?id$", "", key.columns[0].lower()), key.parent),
            len(chain),
            -table.columns.index(table[key.columns[0]]),
        )

    keys = [key for key in table.foreign_keys if key.parent in scopes and table.name not in lineage(key.parent, scopes)]
    scopes[table.name] = ByParent(max(keys, key=likelihood))


def lineage(name: TableName, scopes: dict[TableName, TableScope]) -> Iterator[TableName]:
    """Yields a table, the table that it follows, and so on, up to the one that has the filter."""
    yield name
    while isinstance(scope := scopes.get(name), ByParent):
        name = scope.key.parent
        yield name
