"""Finds the foreign key that a write breaks, and words that for a person.

MySQL names the constraint only to an account with privileges on the parent table itself, which a grant on a whole
database does not give. It never names the key. So the applier looks for the missing parent or the remaining child.
"""

from collections.abc import AsyncIterator

from hawser.core.apply.streams import with_key
from hawser.core.rows.schema import ForeignKey, Table
from hawser.core.rows.values import Row
from hawser.site.mysql.connection import NO_PARENT_ERRORS, MySQL, MySQLError
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.sql import RowReader, any_of, literal_writer
from hawser.site.mysql.statements import TargetTable

_MAX_DEPTH = 15
"""MySQL's own limit on cascades."""
_MAX_FOLLOWED_ROWS = 1000


async def explain_key_error(
    shapes: TableBinder, target: TargetTable, error: MySQLError, current: Row | None, result: Row | None
) -> str:
    """Returns the reason for a write that failed on a foreign key, given its row before and after."""
    cause = None
    if error.code in NO_PARENT_ERRORS and result:
        cause = await missing_parent(shapes.mysql, target, result, current)
    elif current:
        cause = await _remaining_child(shapes, target, current, result)
    return f"{error.row_fault}: {cause or _with_values(_unknown_cause(target.table, error), target, current or result)}"


async def explain_failed_deletes(shapes: TableBinder, target: TargetTable, error: MySQLError, keys: list[Row]) -> str:
    """Returns the reason for a delete of many rows that failed on a foreign key. It has no row's key."""
    table = target.table
    async for key in _blocking_keys(shapes, table, target.where(keys), list(table.referrers), is_delete=True, depth=1):
        return f"{error.row_fault}: {_name(key)} has rows that refer to it"
    return f"{error.row_fault}: {_unknown_cause(table, error)}"


def _unknown_cause(table: Table, error: MySQLError) -> str:
    if error.constraint:
        return f'MySQL names the constraint "{error.constraint}"'
    hidden = "the constraint is on a table that Hawser's account cannot see"
    return f"{hidden}, or on one that a trigger of {table.name} writes" if table.triggers else hidden


def _name(key: ForeignKey) -> str:
    return f'constraint "{key.name}" of {key.child} ({", ".join(key.columns)})'


def _with_values(cause: str, target: TargetTable, row: Row | None, names: tuple[str, ...] = ()) -> str:
    """Adds the row's key, and its values in the named columns if the rule lists them. Sensitive ones are masked."""
    if row is None:
        return cause
    plan = target.plan
    others = {plan.columns[at].name: row[at] for at in target.positions(names) if at >= plan.key_width}
    shown = (f"{name} = {text}" for name, text in plan.display_values(others).items())
    return with_key(cause, ", and ".join([plan.display_key(row[: plan.key_width]), *shown]))


async def missing_parent(mysql: MySQL, target: TargetTable, row: Row, before: Row | None = None) -> str | None:
    """Says which foreign key of a row finds no parent. Returns None if each one does."""
    unchecked = []
    for key in target.table.foreign_keys:
        if not target.changes_parent(key, before, row):
            continue
        if not target.positions(key.columns):
            unchecked.append(key)
        elif literals := target.literals_of(key.columns, [row]):
            is_found = await exists(mysql, key.parent.sql, any_of(key.referenced, literals))
            if is_found is None:
                unchecked.insert(0, key)
            elif not is_found:
                return _with_values(f"{_name(key)} finds no row in {key.parent}", target, row, key.columns)
    if not unchecked:
        return None
    names = tuple(name for key in unchecked if target.positions(key.columns) for name in key.columns)
    cause = " or ".join(f"{_name(key)} may find no row in {key.parent}" for key in unchecked)
    return _with_values(cause, target, row, names)


async def exists(mysql: MySQL, table_sql: str, condition: str, lock: str = "") -> bool | None:
    """Returns whether a row meets the condition, or None if the account cannot read the table."""
    try:
        return bool(await mysql.rows(f"SELECT 1 FROM {table_sql} WHERE {condition} LIMIT 1{lock}"))
    except MySQLError as error:
        if error.is_transient or error.is_lock_wait:
            raise
        return None


async def _remaining_child(shapes: TableBinder, target: TargetTable, current: Row, result: Row | None) -> str | None:
    """Says which foreign key still refers to a row that is deleted or gets another key."""
    changed = set(target.plan.changed(current, result))
    keys = [
        key for key in target.table.referrers if not result or changed.intersection(target.positions(key.referenced))
    ]
    condition = target.where([current[: target.plan.key_width]])
    async for key in _blocking_keys(shapes, target.table, condition, keys, is_delete=result is None, depth=1):
        if key in keys:
            return _with_values(f"{_name(key)} has rows that refer to it", target, current, key.referenced)
        return _with_values(f"{_name(key)} has rows that refer to its rows in {key.parent}", target, current)
    return None


async def _blocking_keys(
    shapes: TableBinder, table: Table, condition: str, keys: list[ForeignKey], is_delete: bool, depth: int
) -> AsyncIterator[ForeignKey]:
    """Yields the foreign keys whose rows forbid a write to the rows that meet the condition. It follows deletes."""
    for key in keys:
        action = key.on_delete if is_delete else key.on_update
        is_followed = action == "CASCADE" and is_delete and depth < _MAX_DEPTH
        if action in ("CASCADE", "SET NULL") and not is_followed:
            continue
        literals = await _referenced_values(shapes.mysql, table, key, condition)
        if not literals or not await exists(shapes.mysql, key.child.sql, children := any_of(key.columns, literals)):
            continue
        if not is_followed:
            yield key
            continue
        child = await shapes.table(key.child)
        async for deeper in _blocking_keys(shapes, child, children, list(child.referrers), is_delete, depth + 1):
            yield deeper


async def _referenced_values(mysql: MySQL, table: Table, key: ForeignKey, condition: str) -> list[tuple[str, ...]]:
    """Returns, as SQL literals, the values that a foreign key points to in the rows that meet the condition."""
    columns = [table[name] for name in key.referenced]
    reader, writers = RowReader(columns), list(map(literal_writer, columns))
    sql = f"SELECT {reader.select_list} FROM {table.name.sql} WHERE {condition} LIMIT {_MAX_FOLLOWED_ROWS}"
    rows = reader.read_all(await mysql.rows(sql))
    return [tuple(write(value) for write, value in zip(writers, row, strict=True)) for row in rows if None not in row]
