"""The tables of the simulated MySQL servers, and what information_schema says about them."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple


class Parent(NamedTuple):
    """A foreign key to the `id` of another table."""

    column: str
    table: str
    cascades: bool


class Schema(NamedTuple):
    """The definition of a business table: column types and keys."""

    columns: dict[str, str]
    unique: tuple[str, ...] = ()
    parents: tuple[Parent, ...] = ()
    generates_keys: bool = False
    """Whether `id` is AUTO_INCREMENT."""
    key: tuple[str, ...] = ("id",)
    """The columns that identify a row. Any but `id` are a unique index of a table that has no primary key."""

    @property
    def has_primary_key(self):
        return self.key == ("id",)


@dataclass
class Table:
    """One table of a simulated server, with its rows and locks."""

    name: str
    key: list[str]
    defaults: dict
    schema: Schema = field(default_factory=lambda: Schema({}))
    committed: dict = field(default_factory=dict)
    """The committed rows, by key. A deleted row is None."""
    latest: dict = field(default_factory=dict)
    """The same, with the writes of open transactions."""
    locks: dict = field(default_factory=dict)
    """The connection that holds each row lock, by key."""
    users: dict = field(default_factory=dict)
    """The connections whose open transactions hold the table's metadata lock."""
    counter: int = 1
    """The lowest key that AUTO_INCREMENT could generate next."""
    denied: bool = False
    """Whether Hawser's account lacks its grant on the table."""

    def alter(self, added, renamed):
        """Adds the INT columns in `added`, which maps names to defaults, and renames those in `renamed`."""

        def reshaped(row, new):
            return row and {renamed.get(name, name): value for name, value in row.items()} | new

        self.schema = self.schema._replace(columns=reshaped(self.schema.columns, dict.fromkeys(added, "int")))
        self.defaults = reshaped(self.defaults, added)
        self.committed = {key: reshaped(row, added) for key, row in self.committed.items()}
        self.latest = dict(self.committed)


_FIXED_ANSWERS = {
    "DO 1": [],
    "SELECT @@server_id": [(1,)],
    "SHOW GLOBAL VARIABLES": [("binlog_expire_logs_seconds", 0)],
    "SHOW GLOBAL STATUS": [("Uptime", 10**6)],
    "CALL hawser.list_triggers": [],
    "SELECT engine FROM": [("InnoDB",)],
}


def describe(tables, sql):
    """Answers a query about the server or its tables' definitions. Returns None for any other statement."""
    if match := re.fullmatch(r"SHOW CREATE TABLE (\S+)", sql):
        table = tables[match[1].replace("`", "")]
        return [("", f"{table.schema!r}\n) ENGINE=InnoDB AUTO_INCREMENT={table.counter}")]
    if sql.startswith(("SELECT constraint_schema", "SELECT table_schema, table_name, constraint_name")):
        keys = [(name.split("."), key) for name, table in tables.items() for key in table.schema.parents]
        if "referential_constraints" not in sql:
            return [(*name, f"up_{key.column}", key.column, "id") for name, key in keys]
        return [
            (*name, f"up_{key.column}", "fleet", key.table, "CASCADE" if key.cascades else "RESTRICT", "RESTRICT")
            for name, key in keys
        ]
    if sql.startswith(("SELECT index_name", "SELECT column_name, data_type")):
        table = tables["fleet." + re.search(r"table_name = '(\w+)'", sql)[1]]
        if "statistics" in sql:
            indexes = {"PRIMARY" if table.schema.has_primary_key else "pair": table.key, "once": table.schema.unique}
            return [(index, name, 0, None) for index, names in indexes.items() for name in names]
        return [_describe_column(table, name, kind) for name, kind in table.schema.columns.items()]
    return next((rows for start, rows in _FIXED_ANSWERS.items() if sql.startswith(start)), None)


def _describe_column(table, name, kind):
    default, extra = table.defaults[name], "auto_increment" if name == "id" and table.schema.generates_keys else ""
    length, nullable = 2000 * (kind == "varbinary"), "NO" if name in table.key else "YES"
    return name, kind, kind, 0, length, None, 1, None, nullable, int(default is None), extra, default
