"""Reads a server's AUTO_INCREMENT settings and counters, and raises a counter with no privilege to alter its table."""

import re
from typing import NamedTuple

from hawser.core.rows.schema import INTEGER_BITS, Column, TableName, quote
from hawser.site.mysql.connection import MySQL, MySQLError

_COUNTER = re.compile(r"^\).*? ENGINE=\w+ AUTO_INCREMENT=(\d+)", re.MULTILINE)


class KeySettings(NamedTuple):
    """The step and the offset that a server gives new sessions, and the time on its clock when they were read."""

    step: int
    offset: int
    read_ms: int


class GeneratedColumn(NamedTuple):
    """An AUTO_INCREMENT column, with its table."""

    table: TableName
    column: Column

    def __str__(self) -> str:
        return f"{self.table}.{self.column.name} ({self.column})"


async def read_settings(mysql: MySQL) -> KeySettings:
    (row,) = await mysql.texts(
        "SELECT @@GLOBAL.auto_increment_increment, @@GLOBAL.auto_increment_offset, FLOOR(UNIX_TIMESTAMP(NOW(3)) * 1000)"
    )
    return KeySettings(*map(int, row))


async def read_counter(mysql: MySQL, table: TableName) -> int:
    """Returns the lowest value that the table could generate next. The catalog's own figure can be a day old."""
    ((_, definition, *_),) = await mysql.texts(f"SHOW CREATE TABLE {table.sql}")
    return int(match[1]) if (match := _COUNTER.search(definition)) else 1


async def highest_key(mysql: MySQL, table: TableName, column: str) -> int:
    ((highest,),) = await mysql.texts(f"SELECT MAX({quote(column)}) FROM {table.sql}")
    return int(highest or 0)


async def generated_columns(mysql: MySQL) -> list[GeneratedColumn]:
    """Returns every integer AUTO_INCREMENT column that the account can see, whether or not a rule syncs its table."""
    rows = await mysql.texts(
        "SELECT table_schema, table_name, column_name, data_type, column_type FROM information_schema.columns"
        " WHERE extra LIKE '%auto_increment%' AND table_schema NOT IN ('mysql', 'sys') ORDER BY 1, 2"
    )
    return [
        GeneratedColumn(TableName(database, table), Column(name, kind, unsigned="unsigned" in full_type))
        for database, table, name, kind, full_type in rows
        if kind in INTEGER_BITS
    ]


async def raise_counter(mysql: MySQL, generated: GeneratedColumn, floor: int) -> bool:
    """Makes the table generate only keys above `floor`, and returns whether it does. It needs an open transaction.

    InnoDB moves the counter past each key that is written, and leaves it there if the write is rolled back. So this
    writes the key `floor` and undoes that. It updates a row if there is one, since a new row may break a constraint.
    """
    table, column = generated.table, quote(generated.column.name)
    for write in (
        f"UPDATE {table.sql} SET {column} = {floor} LIMIT 1",
        f"INSERT IGNORE INTO {table.sql} ({column}) VALUES ({floor})",
    ):
        if await read_counter(mysql, table) > floor:
            return True
        await mysql.rows("SAVEPOINT hawser_counter")
        try:
            async with mysql.foreign_keys(checked=False):
                await mysql.rows(write)
        except MySQLError as error:
            if error.is_transient:
                raise
        await mysql.rows("ROLLBACK TO hawser_counter")
    return await read_counter(mysql, table) > floor
