"""Reads which tables a DDL statement touches, which columns it renames and drops, and which indexes it drops.

A column's position and type never come from here, but from the binlog's table maps and from MySQL's catalog.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from hawser.core.messages.control import DROPPED
from hawser.core.rows.schema import TableName
from hawser.core.rules.renames import ColumnChanges, ColumnRenames

ANSI_QUOTES, NO_BACKSLASH_ESCAPES = 1 << 2, 1 << 20
"""Bits of a statement's SQL mode, as the binlog has it."""

_NOT_A_COLUMN = {"PRIMARY", "FOREIGN", "CHECK", "PARTITION", "DEFAULT"}
"""The keywords after DROP which show that the thing dropped is not a column."""
_MAY_CHANGE_ROWS = {"RENAME", "CONVERT", "MODIFY", "CHANGE", "PARTITION", "IMPORT"}


@dataclass
class Ddl:
    """What one DDL statement does to tables."""

    words: frozenset[str] = frozenset()
    """Every word and name in the statement, in lower case. It can have changed only a table that is named here."""
    altered: TableName | None = None
    columns: ColumnChanges = field(default_factory=ColumnChanges)
    """The columns of the `altered` table that the statement renames or drops."""
    dropped_indexes: set[str] = field(default_factory=set)
    """The indexes of the `altered` table that the statement drops by name, in lower case."""
    moves: list[tuple[TableName, TableName]] = field(default_factory=list)
    """The old and the new name of each table that the statement renames."""
    rewritten: list[TableName] = field(default_factory=list)
    """The tables whose rows may have changed, as when a column is rounded or another table takes their name."""
    replaced: dict[TableName, str] = field(default_factory=dict)
    """The tables whose rows have certainly changed, each with the words that say how."""
    dropped_database: str | None = None

    def mentions(self, table: TableName) -> bool:
        return table.table.lower() in self.words or table.database == self.dropped_database

    def how_replaced(self, table: TableName) -> str | None:
        """Returns the words that say how the statement has changed the table's rows, if it certainly has."""
        return f"{DROPPED} with its database" if table.database == self.dropped_database else self.replaced.get(table)

    def record_renames(self, renames: ColumnRenames) -> None:
        """Records in `renames` the columns and tables that the statement renames."""
        if self.altered:
            renames.note(self.altered, self.columns.renamed)
        for old, new in self.moves:
            renames.note_move(old, new)


def read_ddl(sql: str, database: str, sql_mode: int = 0, folds_names: bool = False) -> Ddl:
    """Parses a DDL statement. `database` is the session's default, and `folds_names` puts table names in lower case."""
    return _DdlParser(sql, database, sql_mode, folds_names).read()


@cache
def _token_pattern(sql_mode: int) -> re.Pattern[str]:
    """Returns the pattern that splits a statement into words and comments. Quoting depends on the SQL mode."""

    def quoted(mark: str, has_escapes: bool) -> str:
        return rf"{mark}(?:[^{mark}\\]|{mark}{mark}|\\.)*+{mark}" if has_escapes else f"(?:{mark}[^{mark}]*+{mark})++"

    escapes = not sql_mode & NO_BACKSLASH_ESCAPES
    quotes = quoted("`", False), quoted('"', escapes and not sql_mode & ANSI_QUOTES), quoted("'", escapes)
    # MySQL runs the text inside /*! ... */. If it has skipped such a comment, the binlog has it without the "!".
    skipped = r"/\*!\d*|\*/|/\*.*?\*/|(?:--\s|\#)[^\n]*"
    return re.compile(rf"{skipped}|(?P<word>{'|'.join(quotes)}|[\w$\x80-\uffff]+|\S)", re.DOTALL)


def _unquoted(word: str) -> str:
    return word[1:-1].replace(word[0] * 2, word[0]) if word[0] in '`"' else word


def split_words(sql: str, sql_mode: int) -> tuple[list[str], list[str]]:
    """Splits SQL into words, without its comments. Returns each word as a name, and each as a keyword in capitals."""
    pattern = _token_pattern(sql_mode & (ANSI_QUOTES | NO_BACKSLASH_ESCAPES))
    words = [match["word"] for match in pattern.finditer(sql) if match["word"]]
    # After a dot, even a reserved word is a name.
    keywords = ["" if last == "." else word.upper() for last, word in zip(["", *words], words, strict=False)]
    return list(map(_unquoted, words)), keywords


class _DdlParser:
    """Parses one statement, word by word, and ignores what it does not know."""

    def __init__(self, sql: str, database: str, sql_mode: int, folds_names: bool) -> None:
        self._names, self._keywords = split_words(sql, sql_mode)
        self._database, self._folds_names = database, folds_names
        self._index = 0
        self._ddl = Ddl(frozenset(name.lower() for name in self._names))

    def read(self) -> Ddl:
        ddl = self._ddl
        if self._accept("ALTER TABLE"):
            self._alter()
        elif self._accept("RENAME TABLE", "RENAME TABLES"):
            names = list(self._tables(",", "TO"))
            ddl.moves = list(zip(names[::2], names[1::2], strict=False))
        elif self._accept("TRUNCATE"):
            self._accept("TABLE")
            ddl.replaced[self._table()] = "was truncated"
        elif self._accept("DROP TABLE", "DROP TABLES"):
            self._accept("IF EXISTS")
            ddl.replaced = dict.fromkeys(self._tables(","), DROPPED)
        elif self._accept("DROP INDEX"):
            ddl.dropped_indexes.add(self._name().lower())
            ddl.altered = self._table() if self._accept("ON") else None
        elif self._accept("DROP DATABASE", "DROP SCHEMA"):
            self._accept("IF EXISTS")
            ddl.dropped_database = self._table().table
        elif self._accept("CREATE TABLE") and not self._accept("IF NOT EXISTS"):
            ddl.rewritten.append(self._table())
        ddl.rewritten += [new for _, new in ddl.moves]
        return ddl

    def _accept(self, *phrases: str) -> bool:
        """Moves past the first of the phrases that comes next in the statement. Returns whether one did."""
        for keywords in map(str.split, phrases):
            if self._keywords[self._index : self._index + len(keywords)] == keywords:
                self._index += len(keywords)
                return True
        return False

    def _name(self) -> str:
        """Reads the next word as a name. Returns "" if the statement has ended."""
        self._index += 1
        return "".join(self._names[self._index - 1 : self._index])

    def _table(self) -> TableName:
        first = self._name()
        name = TableName(first, self._name()) if self._accept(".") else TableName(self._database, first)
        return name.folded if self._folds_names else name

    def _tables(self, *separators: str) -> Iterator[TableName]:
        yield self._table()
        while self._accept(*separators):
            yield self._table()

    def _alter(self) -> None:
        """Reads an ALTER TABLE. CHANGE, RENAME, DROP and WITH are reserved words, so unquoted they are never names."""
        ddl, table = self._ddl, self._table()
        renamed: dict[str, str] = {}
        dropped = set()
        if _MAY_CHANGE_ROWS.intersection(self._keywords[self._index :]):
            ddl.rewritten.append(table)
        while self._index < len(self._keywords):
            if self._accept("CHANGE COLUMN", "CHANGE", "RENAME COLUMN"):
                old = self._name().lower()
                self._accept("TO")
                renamed[old] = self._name()
            elif self._accept("RENAME") and not self._accept("INDEX", "KEY"):
                self._accept("TO", "AS", "=")
                ddl.moves.append((table, self._table()))
            elif self._accept("TRUNCATE PARTITION"):
                ddl.replaced[table] = "had a partition truncated"
            elif self._accept("DROP INDEX", "DROP KEY", "DROP CONSTRAINT"):
                ddl.dropped_indexes.add(self._name().lower())
            elif self._accept("DROP COLUMN") or (self._accept("DROP") and not self._accept(*_NOT_A_COLUMN)):
                dropped.add(self._name().lower())
            elif self._accept("WITH TABLE"):
                ddl.replaced = dict.fromkeys((table, self._table()), "had its rows swapped by EXCHANGE PARTITION")
            else:
                self._index += 1
        ddl.altered = table
        ddl.columns = ColumnChanges({old: new for old, new in renamed.items() if old != new.lower()}, dropped)
