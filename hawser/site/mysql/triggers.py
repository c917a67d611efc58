"""Reads a server's triggers, and works out from each one's text what it does.

MySQL shows a trigger only to an account that may also drop it. So Hawser calls a procedure in its own schema, which
runs with the privileges of the administrator who created it.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from hawser.core.rows.schema import TableName, Trigger
from hawser.site.mysql.connection import MySQL, MySQLError
from hawser.site.mysql.ddl import ANSI_QUOTES, NO_BACKSLASH_ESCAPES, split_words

_NO_PROCEDURE_ERRORS = (1305, 1370)
_SQL_MODES = {"ANSI_QUOTES": ANSI_QUOTES, "NO_BACKSLASH_ESCAPES": NO_BACKSLASH_ESCAPES}
_WRITING_VERBS = ("INSERT", "REPLACE", "UPDATE", "DELETE")
_MODIFIERS = frozenset({"LOW_PRIORITY", "HIGH_PRIORITY", "DELAYED", "QUICK", "IGNORE", "INTO"})


async def read_triggers(mysql: MySQL) -> list[Trigger]:
    """Reads all triggers. With the `hawser` schema of release 0.1.0, only their names and tables are known."""
    try:
        rows = await mysql.texts("CALL hawser.list_triggers_with_text()")
    except MySQLError as error:
        if error.code not in _NO_PROCEDURE_ERRORS:
            raise
        listed = await mysql.texts("CALL hawser.list_triggers()")
        return [Trigger(name, TableName(database, table), is_known=False) for database, table, name in sorted(listed)]
    return [parse_trigger(row[2], TableName(*row[:2]), *row[3:]) for row in sorted(rows)]


@lru_cache(maxsize=4096)
def parse_trigger(name: str, table: TableName, body: str, sql_mode: str = "") -> Trigger:
    """Returns what a trigger's body does. It does not look into the procedures and functions that the body calls."""
    names, keywords = split_words(body, sum(_SQL_MODES.get(mode, 0) for mode in sql_mode.split(",")))
    words = _Body(names, keywords, table.database)
    assignments = list(words.assignments())
    return Trigger(
        name,
        table,
        sets=tuple(dict.fromkeys(column for column, _ in assignments)),
        overwrites=tuple(dict.fromkeys(column for column, only_fills in assignments if not only_fills)),
        writes=tuple(dict.fromkeys(words.written_tables())),
        only_inserts=words.only_inserts(),
        calls="CALL" in keywords,
        is_guarded=any(word == "@" and words.name(at + 1) == "hawser_applying" for at, word in enumerate(keywords)),
    )


class _Body(NamedTuple):
    """The words of a trigger's body, as `split_words` returns them."""

    names: Sequence[str]
    keywords: Sequence[str]
    database: str

    def name(self, at: int) -> str:
        return "".join(self.names[at : at + 1]).lower()

    def _has(self, at: int, phrase: str) -> bool:
        """Returns whether the phrase's words start at that place."""
        wanted = phrase.split()
        return at >= 0 and list(self.keywords[at : at + len(wanted)]) == wanted

    def _new_column(self, at: int) -> str | None:
        """Returns the column, if the words at that place are `NEW.column`."""
        return self.name(at + 2) if at >= 0 and self.name(at) == "new" and self._has(at + 1, ".") else None

    def _outer_places(self, start: int, *ends: str) -> Iterator[int]:
        """Yields the places outside any parentheses, from `start` up to one of the `ends` or the statement's end."""
        depth = 0
        for at in range(start, len(self.keywords)):
            word = self.keywords[at]
            if word == ";" or (depth == 0 and word in ends):
                return
            depth += (word == "(") - (word == ")")
            if depth == 0:
                yield at

    def assignments(self) -> Iterator[tuple[str, bool]]:
        """Yields each column that the body sets in the new row, and whether it does so only in place of a NULL."""
        for start in (at for at, word in enumerate(self.keywords) if word == "SET"):
            for at in (start, *(at for at in self._outer_places(start) if self.keywords[at] == ",")):
                if column := self._new_column(at + 1):
                    value = at + (6 if self._has(at + 4, ":") else 5)
                    is_default = self._has(value, "IFNULL (") or self._has(value, "COALESCE (")
                    keeps_value = is_default and self._new_column(value + 2) == column and self._has(value + 5, ",")
                    is_tested = self._has(start - 7, "IF") and self._has(start - 3, "IS NULL THEN")
                    yield column, keeps_value or (is_tested and self._new_column(start - 6) == column)

    def only_inserts(self) -> bool:
        """Returns whether the body inserts, and has no other write, not even ON DUPLICATE KEY UPDATE."""
        verbs = {
            verb
            for at, verb in enumerate(self.keywords)
            if verb in _WRITING_VERBS and not self._has(at + 1, "(") and not self._has(at - 1, "FOR")
        }
        return verbs == {"INSERT"}

    def written_tables(self) -> Iterator[TableName]:
        """Yields the tables that the body writes. Of a join in an UPDATE or a DELETE, it yields every table."""
        for at, verb in enumerate(self.keywords):
            # INSERT and REPLACE are also functions, and UPDATE is also a part of two clauses.
            is_clause = self._has(at - 1, "FOR") or self._has(at - 1, "KEY")
            if verb not in _WRITING_VERBS or self._has(at + 1, "(") or is_clause:
                continue
            if verb in ("INSERT", "REPLACE"):
                yield self._table(at + 1)
                continue
            places = list(self._outer_places(at, "SET", "WHERE", "ORDER"))
            start = next((place for place in places if self.keywords[place] == "FROM"), at)
            joins = (place for place in places if place > start and self.keywords[place] in ("JOIN", ","))
            yield from (self._table(place + 1) for place in (start, *joins) if not self._has(place + 1, "("))

    def _table(self, at: int) -> TableName:
        """Reads a table's name, after any modifiers of its statement."""
        while at < len(self.keywords) and self.keywords[at] in _MODIFIERS:
            at += 1
        first, dot, second = (*self.names[at : at + 3], "", "", "")[:3]
        return TableName(first, second) if dot == "." else TableName(self.database, first)
