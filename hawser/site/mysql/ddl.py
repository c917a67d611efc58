"""Reads which tables a DDL statement touches, and which columns it renames and drops.

No column's place or type is taken from here: those come from the binlog's table maps and from MySQL's catalog.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from hawser.core.messages.control import DROPPED
from hawser.core.rows.schema import TableName
from hawser.core.rules.renames import ColumnChanges, Renames

ANSI_QUOTES, NO_BACKSLASH_ESCAPES = 1 << 2, 1 << 20
"""Bits of a statement's SQL mode, as the binlog has it."""

_NO_COLUMN = {"INDEX", "KEY", "PRIMARY", "FOREIGN", "CHECK", "CONSTRAINT", "PARTITION", "DEFAULT"}
_MAY_CHANGE_ROWS = {"RENAME", "CONVERT", "MODIFY", "CHANGE", "PARTITION", "IMPORT"}


@dataclass
class Ddl:
    words: frozenset[str] = frozenset()
    """Every word and name in it, in lower case. It can have changed only a table whose name is among them."""
    altered: TableName | None = None
    columns: ColumnChanges = field(default_factory=ColumnChanges)
    """Of the altered table."""
    moves: list[tuple[TableName, TableName]] = field(default_factory=list)
    """Each table that it renames, with its new name."""
    rewritten: list[TableName] = field(default_factory=list)
    """Their rows may have changed, such as by rounding a column or by putting another table in their place."""
    replaced: dict[TableName, str] = field(default_factory=dict)
    """Their rows have changed for certain, and the text says how."""
    dropped_database: str | None = None

    def mentions(self, table: TableName) -> bool:
        return table.table.lower() in self.words or table.database == self.dropped_database

    def how_replaced(self, table: TableName) -> str | None:
        return f"{DROPPED} with its database" if table.database == self.dropped_database else self.replaced.get(table)

    def note_in(self, renames: Renames) -> None:
        if self.altered:
            renames.note(self.altered, self.columns.renamed)
        for old, new in self.moves:
            renames.note_move(old, new)


def read_ddl(sql: str, database: str, sql_mode: int = 0, folds_names: bool = False) -> Ddl:
    """`database` is the session's. A server that `folds_names` has the names of its tables in lower case."""
    return _Reader(sql, database, sql_mode, folds_names).read()


@cache
def _token_pattern(sql_mode: int) -> re.Pattern[str]:
    def quoted(mark: str, has_escapes: bool) -> str:
        return rf"{mark}(?:[^{mark}\\]|{mark}{mark}|\\.)*+{mark}" if has_escapes else f"(?:{mark}[^{mark}]*+{mark})++"

    escapes = not sql_mode & NO_BACKSLASH_ESCAPES
    quotes = quoted("`", False), quoted('"', escapes and not sql_mode & ANSI_QUOTES), quoted("'", escapes)
    # MySQL runs what a comment with an exclamation mark holds. It logs one that it has skipped without the mark.
    skipped = r"/\*!\d*|\*/|/\*.*?\*/|(?:--\s|\#)[^\n]*"
    return re.compile(rf"{skipped}|(?P<word>{'|'.join(quotes)}|[\w$\x80-\uffff]+|\S)", re.DOTALL)


def _unquoted(word: str) -> str:
    return word[1:-1].replace(word[0] * 2, word[0]) if word[0] in '`"' else word


class _Reader:
    def __init__(self, sql: str, database: str, sql_mode: int, folds_names: bool) -> None:
        pattern = _token_pattern(sql_mode & (ANSI_QUOTES | NO_BACKSLASH_ESCAPES))
        words = [match["word"] for match in pattern.finditer(sql) if match["word"]]
        self._names = list(map(_unquoted, words))
        # After a dot, even a reserved word is a name.
        self._keywords = ["" if last == "." else word.upper() for last, word in zip(["", *words], words, strict=False)]
        self._database, self._folds_names, self._at = database, folds_names, 0
        self._ddl = Ddl(frozenset(name.lower() for name in self._names))

    def read(self) -> Ddl:
        ddl = self._ddl
        if self._skip("ALTER", "TABLE"):
            self._alter()
        elif self._skip("RENAME", "TABLE") or self._skip("RENAME", "TABLES"):
            names = list(self._tables(",", "TO"))
            ddl.moves = list(zip(names[::2], names[1::2], strict=False))
        elif self._skip("TRUNCATE"):
            self._skip("TABLE")
            ddl.replaced[self._table()] = "was truncated"
        elif self._skip("DROP", "TABLE") or self._skip("DROP", "TABLES"):
            self._skip("IF", "EXISTS")
            ddl.replaced = dict.fromkeys(self._tables(","), DROPPED)
        elif self._skip("DROP", "DATABASE") or self._skip("DROP", "SCHEMA"):
            self._skip("IF", "EXISTS")
            ddl.dropped_database = self._table().table
        elif self._skip("CREATE", "TABLE") and not self._skip("IF", "NOT", "EXISTS"):
            ddl.rewritten.append(self._table())
        ddl.rewritten += [new for _, new in ddl.moves]
        return ddl

    def _skip(self, *keywords: str) -> bool:
        """Moves past those words if they come next."""
        found = tuple(self._keywords[self._at : self._at + len(keywords)]) == keywords
        self._at += len(keywords) * found
        return found

    def _name(self) -> str:
        self._at += 1
        return "".join(self._names[self._at - 1 : self._at])

    def _table(self) -> TableName:
        first = self._name()
        name = TableName(first, self._name()) if self._skip(".") else TableName(self._database, first)
        return name.folded if self._folds_names else name

    def _tables(self, *separators: str) -> Iterator[TableName]:
        yield self._table()
        while any(map(self._skip, separators)):
            yield self._table()

    def _alter(self) -> None:
        """CHANGE, RENAME, DROP and WITH are reserved words, so one that is not quoted is never a name."""
        ddl, table = self._ddl, self._table()
        renamed: dict[str, str] = {}
        dropped = set()
        if _MAY_CHANGE_ROWS.intersection(self._keywords[self._at :]):
            ddl.rewritten.append(table)
        while self._at < len(self._keywords):
            if self._skip("CHANGE", "COLUMN") or self._skip("CHANGE") or self._skip("RENAME", "COLUMN"):
                old = self._name().lower()
                self._skip("TO")
                renamed[old] = self._name()
            elif self._skip("RENAME") and not (self._skip("INDEX") or self._skip("KEY")):
                self._at += self._keywords[self._at : self._at + 1] in (["TO"], ["AS"], ["="])
                ddl.moves.append((table, self._table()))
            elif self._skip("TRUNCATE", "PARTITION"):
                ddl.replaced[table] = "had a partition truncated"
            elif self._skip("DROP", "COLUMN") or (self._skip("DROP") and not any(map(self._skip, _NO_COLUMN))):
                dropped.add(self._name().lower())
            elif self._skip("WITH", "TABLE"):
                ddl.replaced = dict.fromkeys((table, self._table()), "had its rows swapped by EXCHANGE PARTITION")
            else:
                self._at += 1
        ddl.altered = table
        ddl.columns = ColumnChanges({old: new for old, new in renamed.items() if old != new.lower()}, dropped)
