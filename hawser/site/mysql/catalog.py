"""Reads the current shape of business tables (columns, keys and triggers) from MySQL's catalog."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from hawser.core.rows.schema import Column, ForeignKey, Table, TableName, Trigger, quote
from hawser.site.mysql.connection import MySQL, MySQLError
from hawser.site.mysql.sql import literal
from hawser.site.mysql.triggers import read_triggers

_ESCAPES = {"0": "\0", "n": "\n", "r": "\r", "t": "\t", "b": "\b", "Z": "\x1a", "%": "\\%", "_": "\\_"}
_LABEL = re.compile(r"x'[0-9a-f]*'|'(?:[^'\\]|''|\\.)*'", re.DOTALL)
_NO_TABLE_ERRORS = (1044, 1049, 1103, 1142, 1146, 1300)
_SYSTEM_SCHEMAS = "('mysql', 'sys', 'information_schema', 'performance_schema', 'hawser')"


def _parse_label(sql: str) -> str:
    """Converts the SQL literal of an ENUM or SET label to the label as MySQL's catalog would print it."""
    mark = sql[0]
    if mark not in "'\"":
        return "?"
    text = re.sub(
        rf"\\(.)|{mark}{mark}",
        lambda match: _ESCAPES.get(match[1], match[1]) if match[1] else mark,
        sql[1:-1],
        flags=re.DOTALL,
    )
    return printed_label(text)


def printed_label(text: str) -> str:
    """Returns a label as MySQL's catalog prints it: in utf8mb3, and without trailing spaces."""
    return re.sub("[\U00010000-\U0010ffff]", "?", text).rstrip(" ")


async def visible_tables(mysql: MySQL) -> list[TableName]:
    sql = f"SELECT table_schema, table_name FROM information_schema.tables WHERE table_schema NOT IN {_SYSTEM_SCHEMAS}"
    return [TableName(*row) for row in await mysql.texts(sql)]


async def read_definition(mysql: MySQL, name: TableName) -> bytes:
    """Returns a table's definition, which changes whenever its shape does and is much cheaper to read."""
    return re.sub(rb" AUTO_INCREMENT=\d+", b"", (await mysql.rows(f"SHOW CREATE TABLE {name.sql}"))[0][1] or b"")


class KeysAndTriggers(NamedTuple):
    """The foreign keys and triggers of the whole server. The more tables it has, the longer they take to read."""

    foreign_keys: list[ForeignKey]
    triggers: list[Trigger]


async def read_keys_and_triggers(mysql: MySQL) -> KeysAndTriggers:
    return KeysAndTriggers(await _read_foreign_keys(mysql), await read_triggers(mysql))


async def read_tables(
    mysql: MySQL, names: Collection[TableName], keys_and_triggers: KeysAndTriggers | None = None
) -> dict[TableName, Table]:
    """Reads the shapes of the named tables, leaving out any that does not exist or that the account cannot see."""
    foreign_keys, triggers = keys_and_triggers or await read_keys_and_triggers(mysql)
    tables = {}
    for name in names:
        # The catalog is in utf8mb3, so no table has such a character in its name.
        if max(name.database + name.table) > "\uffff":
            continue
        this_table = f"table_schema = {literal(name.database)} AND table_name = {literal(name.table)}"
        if not (engine := await mysql.texts(f"SELECT engine FROM information_schema.tables WHERE {this_table}")):
            continue
        indexes = await _read_indexes(mysql, this_table)
        table = Table(
            name,
            await _read_columns(mysql, this_table),
            key=indexes.primary_key,
            engine=engine[0][0] or "a view",
            has_unique_keys=bool(indexes.unique_columns),
            indexed=indexes.indexed_columns,
            triggers=tuple(trigger.name for trigger in triggers if trigger.table == name),
            trigger_effects=tuple(trigger for trigger in triggers if trigger.table == name or trigger.writes_to(name)),
            unique_keys=tuple(indexes.whole_unique_keys.values()),
            unique_names=tuple(indexes.whole_unique_keys),
            foreign_keys=tuple(key for key in foreign_keys if key.child == name),
            referrers=tuple(key for key in foreign_keys if key.parent == name),
        )
        tables[name] = _with_constrained_columns(_with_related_tables(table, foreign_keys), indexes.unique_columns)
    return tables


class _Indexes(NamedTuple):
    """One table's indexes. A part that is an expression has "" for its column."""

    primary_key: tuple[str, ...]
    unique_columns: set[str]
    """The columns of the other unique keys."""
    whole_unique_keys: dict[str, tuple[str, ...]]
    """The other unique keys that have no prefix and no expression, by name."""
    indexed_columns: tuple[str, ...]


async def _read_indexes(mysql: MySQL, this_table: str) -> _Indexes:
    rows = await mysql.texts(
        "SELECT index_name, column_name, non_unique, sub_part FROM information_schema.statistics"
        f" WHERE {this_table} ORDER BY seq_in_index"
    )
    unique: defaultdict[str, list[str]] = defaultdict(list)
    partial = set()
    for index, column, non_unique, prefix_length in rows:
        if non_unique == "0":
            unique[index].append(column)
        if prefix_length or not column:
            partial.add(index)
    primary_key = tuple(unique.pop("PRIMARY", ()))
    return _Indexes(
        primary_key,
        unique_columns={column for columns in unique.values() for column in columns},
        whole_unique_keys={index: tuple(unique[index]) for index in sorted(unique.keys() - partial)},
        indexed_columns=tuple(sorted({column for _, column, *_ in rows})),
    )


def _with_related_tables(table: Table, all_keys: list[ForeignKey]) -> Table:
    """Adds the tables that foreign keys tie to this one, directly or by cascades."""
    down = [(key.parent, key.child) for key in all_keys if key.cascades]
    up = [(child, parent) for parent, child in down]
    parents = {key.parent for key in table.foreign_keys}
    cascades_to = _reachable({table.name}, down)
    neighbours = {name for key in (*table.foreign_keys, *table.referrers) for name in (key.child, key.parent)}
    children_of_cascades = {key.child for key in all_keys if key.parent in cascades_to}
    return replace(
        table,
        related=tuple(sorted(neighbours | children_of_cascades | _reachable(parents, up))),
        parents=tuple(sorted(parents)),
        cascades_to=tuple(sorted(cascades_to)),
        cascades_from=tuple(sorted(_reachable({table.name}, up))),
        deleted_with=tuple(sorted({key.parent for key in table.foreign_keys if key.acts_on_delete})),
    )


def _with_constrained_columns(table: Table, unique_columns: set[str]) -> Table:
    """Adds the columns that foreign keys point to, and those on which a unique or foreign key may depend."""
    referenced = {column for key in table.referrers for column in key.referenced}
    in_keys = referenced | unique_columns | {column for key in table.foreign_keys for column in key.columns}
    # A key on an expression or on a generated column may depend on any column.
    depends_on_any = "" in in_keys or any(column.generated and column.name in in_keys for column in table.columns)
    constrained = tuple(column.name for column in table.columns if depends_on_any or column.name in in_keys)
    return replace(table, referenced=tuple(sorted(referenced)), constrained=constrained)


async def _read_foreign_keys(mysql: MySQL) -> list[ForeignKey]:
    """Reads all foreign keys. MySQL is slow to join the views of its catalog, so each view is read separately."""
    keys = await mysql.texts(
        "SELECT constraint_schema, table_name, constraint_name, unique_constraint_schema, referenced_table_name,"
        " delete_rule, update_rule FROM information_schema.referential_constraints"
    )
    if not keys:
        return []
    # In both views, the first three cells name the constraint.
    column_pairs: defaultdict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
    for row in await mysql.texts(
        "SELECT table_schema, table_name, constraint_name, column_name, referenced_column_name"
        " FROM information_schema.key_column_usage WHERE referenced_table_name IS NOT NULL ORDER BY ordinal_position"
    ):
        column_pairs[row[:3]].append(row[3:])
    foreign_keys = []
    for key in sorted(constraint for constraint in keys if constraint[:3] in column_pairs):
        columns, referenced = zip(*column_pairs[key[:3]], strict=True)
        child, parent = TableName(*key[:2]), TableName(*key[3:5])
        foreign_keys.append(ForeignKey(child, columns, parent, referenced, key[5], key[6], name=key[2]))
    return foreign_keys


def orphan_conditions(table: Table) -> Iterator[str]:
    """Yields, for each of the table's foreign keys, an SQL condition for the rows whose parent is missing."""
    for key in table.foreign_keys:
        own = [f"{table.name.sql}.{quote(column)}" for column in key.columns]
        equal = (f"hawser_parent.{quote(other)} = {name}" for name, other in zip(own, key.referenced, strict=True))
        parent = f"SELECT 1 FROM {key.parent.sql} AS hawser_parent WHERE {' AND '.join(equal)}"
        yield "".join(f"{name} IS NOT NULL AND " for name in own) + f"NOT EXISTS ({parent})"


def _reachable(frontier: set[TableName], edges: list[tuple[TableName, TableName]]) -> set[TableName]:
    """Returns the tables that can be reached from `frontier` along one or more of the edges."""
    reached: set[TableName] = set()
    while frontier := {end for start, end in edges if start in frontier} - reached:
        reached |= frontier
    return reached


async def _read_columns(mysql: MySQL, this_table: str) -> tuple[Column, ...]:
    rows = await mysql.texts(
        "SELECT column_name, data_type, column_type, COALESCE(numeric_scale, datetime_precision, 0),"
        " CASE WHEN data_type LIKE '%text' THEN character_octet_length"
        "  WHEN data_type IN ('decimal', 'bit') OR data_type IN ('float', 'double') AND numeric_scale IS NOT NULL"
        "  THEN numeric_precision ELSE COALESCE(character_maximum_length, 0) END,"
        " character_set_name, COALESCE(maxlen, 1), collation_name, is_nullable, column_default IS NULL, extra,"
        " column_default"
        " FROM information_schema.columns LEFT JOIN information_schema.character_sets USING (character_set_name)"
        f" WHERE {this_table} ORDER BY ordinal_position"
    )
    return tuple(_parse_column(*row) for row in rows)


def _parse_column(*cells: str) -> Column:
    name, data_type, full_type, scale, length, charset, width, collation, nullable, no_default, extra, default = cells
    labelled = data_type in ("enum", "set")
    generated = "VIRTUAL GENERATED" in extra or "STORED GENERATED" in extra
    auto_increment = "auto_increment" in extra
    return Column(
        name,
        data_type,
        length=0 if labelled else int(length),
        scale=int(scale),
        unsigned=not labelled and "unsigned" in full_type,
        charset="utf8mb3" if charset == "utf8" else charset,
        charset_width=int(width),
        collation=collation,
        labels=tuple(map(_parse_label, _LABEL.findall(full_type))) if labelled else (),
        nullable=nullable == "YES",
        required=nullable == "NO" and no_default == "1" and not generated and not auto_increment,
        generated=generated,
        auto_increment=auto_increment,
        auto_update="on update" in extra.lower(),
        default=None if no_default == "1" else default.replace("\0", ""),
    )


async def lock_and_read_tables(mysql: MySQL, names: Collection[TableName]) -> dict[TableName, Table]:
    """Takes metadata locks on tables and reads their shapes, which cannot change until the open transaction ends."""
    for name in names:
        try:
            await mysql.rows(f"SELECT 1 FROM {name.sql} LIMIT 0")
        except MySQLError as error:
            if error.code not in _NO_TABLE_ERRORS:
                raise
    return await read_tables(mysql, names) if names else {}
