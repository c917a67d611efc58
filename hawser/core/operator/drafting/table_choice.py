"""Finds the tables that a user has named, and the other tables that a draft of those must look at."""

from collections.abc import Collection, Sequence

from hawser.core.base.errors import InvalidInputError, suggest
from hawser.core.operator.publishing import DraftRequest
from hawser.core.rows.schema import ForeignKey, TableName
from hawser.core.rules.rules import MAX_RULES


def choose_tables(wanted: Sequence[str], visible: Sequence[TableName]) -> list[TableName]:
    """Returns the tables that the user named, each as db.table, db.*, a database or a bare table name."""
    chosen: list[TableName] = []
    for text in wanted:
        chosen += matching_tables(text, visible)
    chosen = list(dict.fromkeys(chosen))
    if len(chosen) > MAX_RULES:
        raise InvalidInputError(f"A rule file holds at most {MAX_RULES:,} rules. Name fewer tables.")
    return chosen


def matching_tables(text: str, visible: Sequence[TableName]) -> list[TableName]:
    """Returns the tables that one name stands for. Letter case is ignored only if nothing matches exactly."""
    spellings = [
        (name, {str(name), name.sql, f"{name.database}.*", name.database, name.table}) for name in sorted(visible)
    ]
    matches = [name for name, texts in spellings if text in texts]
    matches = matches or [name for name, texts in spellings if text.lower() in map(str.lower, texts)]
    if not matches:
        known = (str(name) if "." in text else name.table for name in visible)
        advice = suggest(text, known, "Create it, or grant Hawser's account access to it.")
        raise InvalidInputError(f'The shore has no table "{text}". {advice}')
    if len({name.database for name in matches}) > 1:
        raise InvalidInputError(f'"{text}" could be {" or ".join(map(str, matches[:5]))}. Name its database.')
    return matches


def named_ship_tables(
    request: DraftRequest, chosen: Sequence[TableName], visible: Sequence[TableName]
) -> list[TableName]:
    """Returns the tables that the request's options for the ship name. A bare name is first sought beside `chosen`."""
    databases = {name.database for name in chosen}
    nearby = [name for name in visible if name.database in databases]
    found = []
    for text in (request.ship_table or "", *(column.rpartition(".")[0] for column in request.ship_columns)):
        if text := text.strip():
            is_nearby = any(name.table.lower() == text.lower() for name in nearby)
            found += matching_tables(text, nearby if is_nearby else visible)
    return found


def with_ancestors(chosen: Collection[TableName], foreign_keys: Sequence[ForeignKey]) -> list[TableName]:
    """Returns the tables, and after them all that they refer to, however indirectly."""
    found = dict.fromkeys(chosen)
    while parents := [key.parent for key in foreign_keys if key.child in found and key.parent not in found]:
        found |= dict.fromkeys(parents)
    return list(found)
