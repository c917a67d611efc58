"""The schema of a business table: its name, columns and keys, and its relations to other tables."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Self


class Kind(Enum):
    """A family of MySQL column types whose values Hawser handles alike."""

    INTEGER = auto()
    DECIMAL = auto()
    FLOAT = auto()
    BIT = auto()
    YEAR = auto()
    DATE = auto()
    DATETIME = auto()
    TIME = auto()
    TEXT = auto()
    BINARY = auto()
    ENUM = auto()
    SET = auto()
    JSON = auto()
    GEOMETRY = auto()


MAX_COLUMNS = 1017
"""InnoDB's limit on the columns of a table."""
INTEGER_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
NUMBER_KINDS = (Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT)
UTF8_CHARSETS = frozenset({"utf8mb4", "utf8mb3"})
_KINDS = {
    **dict.fromkeys(INTEGER_BITS, Kind.INTEGER),
    **dict.fromkeys(("char", "varchar", "tinytext", "text", "mediumtext", "longtext"), Kind.TEXT),
    **dict.fromkeys(("binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob"), Kind.BINARY),
    **{kind.name.lower(): kind for kind in Kind if kind not in (Kind.INTEGER, Kind.TEXT, Kind.BINARY)},
    "double": Kind.FLOAT,
    "timestamp": Kind.DATETIME,
}
_NAME = r"(`(?:[^`]|``)+`|[^.`]+)"


def quote(name: str) -> str:
    """Returns a name as a MySQL identifier, in backticks."""
    return "`" + name.replace("`", "``") + "`"


def unquote(name: str) -> str:
    """Returns a name without its backticks, if it has them."""
    return name[1:-1].replace("``", "`") if re.fullmatch(r"`(?:[^`]|``)+`", name) else name


class TableName(NamedTuple):
    """A table's name, with its database."""

    database: str
    table: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses `database.table`. Either part may be in backticks."""
        match = re.fullmatch(rf"{_NAME}\.(.+)", text, re.DOTALL)
        if not match:
            raise ValueError(f'"{text}" does not name its database. Write it as database.table')
        return cls(unquote(match[1]), unquote(match[2]))

    @property
    def folded(self) -> "TableName":
        """The name in lower case, as a server with lower_case_table_names stores it."""
        return TableName(self.database.lower(), self.table.lower())

    @property
    def sql(self) -> str:
        return f"{quote(self.database)}.{quote(self.table)}"

    def __str__(self) -> str:
        return f"{self.database}.{self.table}"


@dataclass(frozen=True)
class Column:
    """The definition of one column of a MySQL table."""

    name: str
    type: str
    """MySQL's name for the type, as in information_schema's DATA_TYPE."""
    length: int = 0
    """In characters for CHAR and VARCHAR, bytes for other strings, bits for BIT, digits for DECIMAL and FLOAT(M,D)."""
    scale: int = 0
    """The digits after the point, in a number or in the seconds of a time."""
    unsigned: bool = False
    charset: str = ""
    charset_width: int = 1
    """The most bytes that a character takes."""
    collation: str = ""
    labels: tuple[str, ...] = ()
    """The members of an ENUM or a SET, in their declared order."""
    nullable: bool = True
    required: bool = False
    """Whether an insert must give the column a value."""
    generated: bool = False
    auto_increment: bool = False
    auto_update: bool = False
    """Whether the column has ON UPDATE CURRENT_TIMESTAMP."""
    default: str | None = None
    former_names: tuple[str, ...] = ()
    """The column's earlier names, in lower case. A rule version that is older than a rename still uses them."""

    @cached_property
    def kind(self) -> Kind:
        return _KINDS.get(self.type, Kind.GEOMETRY)

    @property
    def integer_range(self) -> tuple[int, int]:
        """The lowest and the highest value of an integer, BIT or YEAR column."""
        if self.kind is Kind.YEAR:
            return 0, 2155
        bits = INTEGER_BITS.get(self.type, self.length)
        if self.unsigned or self.kind is Kind.BIT:
            return 0, 2**bits - 1
        return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1

    def __str__(self) -> str:
        """Returns the column's type as a person would write it, such as `DECIMAL(5,2) UNSIGNED`."""
        size = ""
        if self.kind in (Kind.DECIMAL, Kind.FLOAT) and self.length:
            size = f"({self.length},{self.scale})"
        elif self.type in ("char", "varchar", "binary", "varbinary", "bit"):
            size = f"({self.length})"
        elif self.scale:
            size = f"({self.scale})"
        charset = f" in {self.charset}" if self.charset not in ("", "utf8mb4") else ""
        return f"{self.type.upper()}{size}{' UNSIGNED' if self.unsigned else ''}{charset}"


@dataclass(frozen=True)
class ForeignKey:
    """A foreign key from `columns` of the child table to the `referenced` columns of the parent table."""

    child: TableName
    columns: tuple[str, ...]
    parent: TableName
    referenced: tuple[str, ...]
    on_delete: str = "RESTRICT"
    on_update: str = "RESTRICT"
    name: str = ""
    """The name of the constraint."""

    @property
    def acts_on_delete(self) -> bool:
        """Whether deleting a parent row deletes or changes its child rows."""
        return self.on_delete in ("CASCADE", "SET NULL")

    @property
    def cascades(self) -> bool:
        """Whether a write to the parent can change the child."""
        return self.acts_on_delete or self.on_update in ("CASCADE", "SET NULL")


@dataclass(frozen=True)
class Trigger:
    """A trigger, and what its text shows that it does. The names of columns are in lower case."""

    name: str
    table: TableName
    sets: tuple[str, ...] = ()
    """The columns that it sets in the row that is being written."""
    overwrites: tuple[str, ...] = ()
    """Those of them that it also sets if they are not NULL."""
    writes: tuple[TableName, ...] = ()
    only_inserts: bool = False
    """Whether it adds rows to those tables, and changes none."""
    calls: bool = False
    """Whether it calls a procedure."""
    is_guarded: bool = False
    """Whether it tests @hawser_applying."""
    is_known: bool = True
    """False if its text could not be read."""

    def writes_to(self, table: TableName) -> bool:
        return any(name.folded == table.folded for name in self.writes)


@dataclass(frozen=True)
class Table:
    """The definition of a MySQL table, and its relations to other tables through foreign keys."""

    name: TableName
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    """The columns of the primary key. In a table that is bound to a rule, those of the index that its `key` names."""
    engine: str = "InnoDB"
    has_unique_keys: bool = False
    """Whether the table has a unique key other than its primary key."""
    related: tuple[TableName, ...] = ()
    """The table's parents and children, the children of the tables it cascades to, and all that cascade to a parent."""
    parents: tuple[TableName, ...] = ()
    cascades_to: tuple[TableName, ...] = ()
    """The tables whose rows a delete or an update here can change, however indirectly."""
    cascades_from: tuple[TableName, ...] = ()
    """The tables in which a delete or an update can change rows here, however indirectly."""
    deleted_with: tuple[TableName, ...] = ()
    """The parent tables in which a delete also deletes or changes rows here."""
    referenced: tuple[str, ...] = ()
    """The columns that foreign keys point to."""
    constrained: tuple[str, ...] = ()
    """The columns that a foreign key, or a unique key other than the primary key, may depend on."""
    indexed: tuple[str, ...] = ()
    triggers: tuple[str, ...] = ()
    """The names of the table's own triggers."""
    trigger_effects: tuple[Trigger, ...] = ()
    """The table's own triggers, and those of other tables that write to it."""
    foreign_keys: tuple[ForeignKey, ...] = ()
    referrers: tuple[ForeignKey, ...] = ()
    """The foreign keys that point to this table."""
    unique_keys: tuple[tuple[str, ...], ...] = ()
    """The unique keys, other than the primary key, that consist of whole columns."""
    unique_names: tuple[str, ...] = ()
    """The name of each of the `unique_keys`, as the catalog has them."""
    outdated: bool = False
    """Whether the table has been altered in an unknown way, so that its rows cannot be read with this definition."""

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        former = {name.lower(): column for column in self.columns for name in column.former_names}
        return former | {column.name.lower(): column for column in self.columns}

    def find(self, name: str) -> Column | None:
        """Returns the column that has or once had this name. As in MySQL, letter case is ignored."""
        return self._by_name.get(name.lower())

    def __getitem__(self, name: str) -> Column:
        return self._by_name[name.lower()]

    @property
    def order_matters(self) -> bool:
        """Whether changes to different rows must keep their order."""
        return bool(self.has_unique_keys or self.related or self.triggers)
