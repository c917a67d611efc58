"""What a business table looks like."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Self


class Kind(Enum):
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
"""InnoDB's limit."""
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
    return "`" + name.replace("`", "``") + "`"


def unquote(name: str) -> str:
    return name[1:-1].replace("``", "`") if re.fullmatch(r"`(?:[^`]|``)+`", name) else name


class TableName(NamedTuple):
    database: str
    table: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(rf"{_NAME}\.(.+)", text, re.DOTALL)
        if not match:
            raise ValueError(f'"{text}" does not name its database. Write it as database.table')
        return cls(unquote(match[1]), unquote(match[2]))

    @property
    def folded(self) -> "TableName":
        """As a server with lower_case_table_names has it."""
        return TableName(self.database.lower(), self.table.lower())

    @property
    def sql(self) -> str:
        return f"{quote(self.database)}.{quote(self.table)}"

    def __str__(self) -> str:
        return f"{self.database}.{self.table}"


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    """MySQL's own name for it, as in information_schema's DATA_TYPE."""
    length: int = 0
    """Characters of CHAR and VARCHAR, bytes of other strings, bits of BIT, digits of DECIMAL and FLOAT(M,D)."""
    scale: int = 0
    """Digits after the point, also of seconds."""
    unsigned: bool = False
    charset: str = ""
    charset_width: int = 1
    """The most bytes that a character takes."""
    collation: str = ""
    labels: tuple[str, ...] = ()
    nullable: bool = True
    required: bool = False
    """An insert must give it a value."""
    generated: bool = False
    auto_increment: bool = False
    auto_update: bool = False
    default: str | None = None
    former_names: tuple[str, ...] = ()
    """What it was called before it was renamed. A rule version that is older than the rename still uses those."""

    @cached_property
    def kind(self) -> Kind:
        return _KINDS.get(self.type, Kind.GEOMETRY)

    @property
    def integer_range(self) -> tuple[int, int]:
        if self.kind is Kind.YEAR:
            return 0, 2155
        bits = INTEGER_BITS.get(self.type, self.length)
        if self.unsigned or self.kind is Kind.BIT:
            return 0, 2**bits - 1
        return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1

    def __str__(self) -> str:
        """The type as a person would write it."""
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
    child: TableName
    columns: tuple[str, ...]
    parent: TableName
    referenced: tuple[str, ...]
    on_delete: str = "RESTRICT"
    on_update: str = "RESTRICT"

    @property
    def acts_on_delete(self) -> bool:
        return self.on_delete in ("CASCADE", "SET NULL")

    @property
    def cascades(self) -> bool:
        """Whether a write to the parent can change the child."""
        return self.acts_on_delete or self.on_update in ("CASCADE", "SET NULL")


@dataclass(frozen=True)
class Table:
    name: TableName
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    engine: str = "InnoDB"
    has_unique_keys: bool = False
    """Beside the primary key."""
    related: tuple[TableName, ...] = ()
    """Its parents and children, the children of what it cascades to, and what cascades to its parents."""
    parents: tuple[TableName, ...] = ()
    cascades_to: tuple[TableName, ...] = ()
    """The tables whose rows a delete or an update here can change, however indirectly."""
    cascades_from: tuple[TableName, ...] = ()
    deleted_with: tuple[TableName, ...] = ()
    """Its parents, if a delete there deletes or changes rows here."""
    referenced: tuple[str, ...] = ()
    """Its columns that foreign keys point to."""
    constrained: tuple[str, ...] = ()
    """Its columns that a unique or foreign key may depend on, beside the primary key."""
    indexed: tuple[str, ...] = ()
    triggers: tuple[str, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()
    referrers: tuple[ForeignKey, ...] = ()
    """The foreign keys that point to it."""
    unique_keys: tuple[tuple[str, ...], ...] = ()
    """Beside the primary key, those that consist of whole columns."""
    outdated: bool = False
    """It has been altered in a way that is not known, so its rows cannot be read by it."""

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        former = {name.lower(): column for column in self.columns for name in column.former_names}
        return former | {column.name.lower(): column for column in self.columns}

    def find(self, name: str) -> Column | None:
        """MySQL's column names ignore letter case."""
        return self._by_name.get(name.lower())

    def __getitem__(self, name: str) -> Column:
        return self._by_name[name.lower()]

    @property
    def order_matters(self) -> bool:
        """Whether changes to different rows must keep their order."""
        return bool(self.has_unique_keys or self.related or self.triggers)
