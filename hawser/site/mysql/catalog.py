"""Reads the live shape of business tables."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from hawser.core.rows.schema import Column, ForeignKey, Table, TableName, quote
from hawser.site.mysql.connection import MySQL, MySQLError
from hawser.site.mysql.sql import literal

_ESCAPES = {"0": "\0", "n": "\n", "r": "\r", "t": "\t", "b": "\b", "Z": "\x1a", "%": "\\%", "_": "\\_"}
_LABEL = re.compile(r"x'[0-9a-f]*'|'(?:[^'\\]|''|\\.)*'", re.DOTALL)
_NO_TABLE_ERRORS = (1044, 1049, 1103, 1142, 1146, 1300)
_SYSTEM = "('mysql', 'sys', 'information_schema', 'performance_schema', 'hawser')"


def label(spelled: str) -> str:
    """An ENUM or SET label from its SQL literal, as MySQL's catalog would print it."""
    mark = spelled[0]
    if mark not in "'\"":
        return "?"
    text = re.sub(
        rf"\\(.)|{mark}{mark}", lambda m: _ESCAPES.get(m[1], m[1]) if m[1] else mark, spelled[1:-1], flags=re.DOTALL
    )
    return printed_label(text)


def printed_label(text: str) -> str:
    """MySQL's catalog is in utf8mb3."""
    return re.sub("[\U00010000-\U0010ffff]", "?", text).rstrip(" ")


async def visible_tables(mysql: MySQL) -> list[TableName]:
    sql = f"SELECT table_schema, table_name FROM information_schema.tables WHERE table_schema NOT IN {_SYSTEM}"
    return [TableName(*row) for row in await mysql.texts(sql)]


async def definition(mysql: MySQL, name: TableName) -> bytes:
    """Changes whenever the table's shape does, and is much cheaper to ask for."""
    return re.sub(rb" AUTO_INCREMENT=\d+", b"", (await mysql.rows(f"SHOW CREATE TABLE {name.sql}"))[0][1] or b"")


class Links(NamedTuple):
    """The whole server's foreign keys and triggers. The more tables it has, the longer they take to read."""

    references: list[ForeignKey]
    triggers: defaultdict[TableName, list[str]]


async def read_links(mysql: MySQL) -> Links:
    return Links(await _references(mysql), await read_triggers(mysql))


async def read_tables(mysql: MySQL, names: Collection[TableName], links: Links | None = None) -> dict[TableName, Table]:
    """Those that exist and that the account can see."""
    references, triggers = links or await read_links(mysql)
    down = [(link.parent, link.child) for link in references if link.cascades]
    up = [(child, parent) for parent, child in down]
    tables = {}
    for name in names:
        if max(name.database + name.table) > "\uffff":
            continue
        this = f"table_schema = {literal(name.database)} AND table_name = {literal(name.table)}"
        if not (engine := await mysql.texts(f"SELECT engine FROM information_schema.tables WHERE {this}")):
            continue
        every_index = await mysql.texts(
            "SELECT index_name, column_name, non_unique, sub_part FROM information_schema.statistics"
            f" WHERE {this} ORDER BY seq_in_index"
        )
        indexes = [(index, column) for index, column, repeats, _ in every_index if repeats == "0"]
        partial = {index for index, column, _, prefix in every_index if prefix or not column}
        whole = sorted({index for index, _ in indexes} - partial - {"PRIMARY"})
        own = tuple(link for link in references if link.child == name)
        referrers = tuple(link for link in references if link.parent == name)
        parents = {link.parent for link in own}
        cascades_to, cascades_from = _reach({name}, down), _reach({name}, up)
        neighbours = {table for link in (*own, *referrers) for table in (link.child, link.parent)}
        below = {link.child for link in references if link.parent in cascades_to}
        columns = await _columns(mysql, this)
        referenced = tuple(sorted({column for link in referrers for column in link.referenced}))
        tied = {*referenced, *(column for index, column in indexes if index != "PRIMARY")}
        tied |= {column for link in own for column in link.columns}
        # A key on an expression may depend on any column.
        opaque = "" in tied or any(column.generated and column.name in tied for column in columns)
        tables[name] = Table(
            name,
            columns,
            key=tuple(column for index, column in indexes if index == "PRIMARY"),
            engine=engine[0][0] or "a view",
            has_unique_keys=any(index != "PRIMARY" for index, _ in indexes),
            related=tuple(sorted(neighbours | below | _reach(parents, up))),
            parents=tuple(sorted(parents)),
            cascades_to=tuple(sorted(cascades_to)),
            cascades_from=tuple(sorted(cascades_from)),
            deleted_with=tuple(sorted({link.parent for link in own if link.acts_on_delete})),
            referenced=referenced,
            constrained=tuple(column.name for column in columns if opaque or column.name in tied),
            indexed=tuple(sorted({column for _, column, *_ in every_index})),
            triggers=tuple(triggers[name]),
            foreign_keys=own,
            referrers=referrers,
            unique_keys=tuple(tuple(column for index, column in indexes if index == each) for each in whole),
        )
    return tables


async def read_triggers(mysql: MySQL) -> defaultdict[TableName, list[str]]:
    """Through a procedure, since seeing triggers takes the privilege to drop them."""
    triggers = defaultdict(list)
    for database, table, trigger in await mysql.texts("CALL hawser.list_triggers()"):
        triggers[TableName(database, table)].append(trigger)
    return triggers


async def _references(mysql: MySQL) -> list[ForeignKey]:
    """MySQL is slow to join its catalog's views, so each is read by itself."""
    keys = await mysql.texts(
        "SELECT constraint_schema, table_name, constraint_name, unique_constraint_schema, referenced_table_name,"
        " delete_rule, update_rule FROM information_schema.referential_constraints"
    )
    if not keys:
        return []
    pairs: defaultdict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
    for row in await mysql.texts(
        "SELECT table_schema, table_name, constraint_name, column_name, referenced_column_name"
        " FROM information_schema.key_column_usage WHERE referenced_table_name IS NOT NULL ORDER BY ordinal_position"
    ):
        pairs[row[:3]].append(row[3:])
    found = []
    for key in sorted(each for each in keys if each[:3] in pairs):
        columns, referenced = zip(*pairs[key[:3]], strict=True)
        found.append(ForeignKey(TableName(*key[:2]), columns, TableName(*key[3:5]), referenced, *key[5:]))
    return found


def orphan_conditions(table: Table) -> Iterator[str]:
    """For each of its foreign keys, SQL that holds for a row that has no parent."""
    for key in table.foreign_keys:
        own = [f"{table.name.sql}.{quote(column)}" for column in key.columns]
        equal = (f"hawser_parent.{quote(other)} = {name}" for name, other in zip(own, key.referenced, strict=True))
        parent = f"SELECT 1 FROM {key.parent.sql} AS hawser_parent WHERE {' AND '.join(equal)}"
        yield "".join(f"{name} IS NOT NULL AND " for name in own) + f"NOT EXISTS ({parent})"


def _reach(frontier: set[TableName], steps: list[tuple[TableName, TableName]]) -> set[TableName]:
    reached: set[TableName] = set()
    while frontier := {to for start, to in steps if start in frontier} - reached:
        reached |= frontier
    return reached


async def _columns(mysql: MySQL, this_table: str) -> tuple[Column, ...]:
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
    return tuple(_column(*row) for row in rows)


def _column(*cells: str) -> Column:
    name, data_type, full_type, scale, length, charset, width, collation, nullable, no_default, extra, default = cells
    labelled = data_type in ("enum", "set")
    generated = "VIRTUAL GENERATED" in extra or "STORED GENERATED" in extra
    counter = "auto_increment" in extra
    return Column(
        name,
        data_type,
        length=0 if labelled else int(length),
        scale=int(scale),
        unsigned=not labelled and "unsigned" in full_type,
        charset="utf8mb3" if charset == "utf8" else charset,
        charset_width=int(width),
        collation=collation,
        labels=tuple(map(label, _LABEL.findall(full_type))) if labelled else (),
        nullable=nullable == "YES",
        required=nullable == "NO" and no_default == "1" and not generated and not counter,
        generated=generated,
        auto_increment=counter,
        auto_update="on update" in extra.lower(),
        default=None if no_default == "1" else default.replace("\0", ""),
    )


async def hold_shapes(mysql: MySQL, names: Collection[TableName]) -> dict[TableName, Table]:
    """Reads them under metadata locks, so that they hold until the open transaction ends."""
    for name in names:
        try:
            await mysql.rows(f"SELECT 1 FROM {name.sql} LIMIT 0")
        except MySQLError as error:
            if error.code not in _NO_TABLE_ERRORS:
                raise
    return await read_tables(mysql, names) if names else {}
