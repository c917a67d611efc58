"""Works out which tables hold rows that belong to one ship each, and warns of a rule that gives those to all ships."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hawser.core.base.errors import Problem
from hawser.core.rows.schema import ForeignKey, Table, TableName
from hawser.core.rules.filters import Condition, Filter, conditions
from hawser.core.rules.rules import NODE_PREFIX, Rule, refers_to_node
from hawser.core.rules.versions import CandidateVersion

_SHIP_TABLE = re.compile(r"(\w+_)?(vessel|ship)s?|船|船舶", re.IGNORECASE)
_SHIP_COLUMN = re.compile(
    r"(vessel|ship)_?(id|uuid|key|no|nr|number|code|name|imo)?|imo(_?(no|number))?|船舶?_?(id|号|名|编号)?",
    re.IGNORECASE,
)


def is_named_like_ship_table(name: TableName) -> bool:
    """Returns whether a table has a name such as `vessel`, `ships` or `fleet_vessel`."""
    return bool(_SHIP_TABLE.fullmatch(name.table))


def is_named_like_ship_column(name: str) -> bool:
    """Returns whether a column has a name such as `vessel`, `vessel_id` or `shipCode`."""
    return bool(_SHIP_COLUMN.fullmatch(name))


def selects_by_ship(rule: Rule) -> bool:
    """Returns whether a rule gives a ship only the rows that are its own, or that are no ship's."""
    return bool(rule.follows) or _limits_to_ship(rule.filter_on("shore"))


def _limits_to_ship(tree: Filter) -> bool:
    if isinstance(tree, Condition):
        return tree.operator in ("eq", "in") and any(text.startswith(NODE_PREFIX) for text in tree.literals)
    if tree.operator == "all":
        return any(map(_limits_to_ship, tree.parts))
    if tree.operator == "not" or not any(map(_limits_to_ship, tree.parts)):
        return False
    return all(_limits_to_ship(part) or _selects_shared_rows(part, _ship_columns(tree)) for part in tree.parts)


def _selects_shared_rows(tree: Filter, ship_columns: set[str]) -> bool:
    """Returns whether a filter wants a fixed value in a ship's column, such as NULL for the whole fleet's rows."""
    if isinstance(tree, Condition):
        return tree.column.lower() in ship_columns and tree.operator in ("eq", "in", "is_null")
    return tree.operator == "all" and any(_selects_shared_rows(part, ship_columns) for part in tree.parts)


def _ship_columns(tree: Filter) -> set[str]:
    return {condition.column.lower() for condition in conditions(tree) if refers_to_node(condition)}


class Ownership:
    """The evidence that a table's rows belong to single ships: other rules, foreign keys, and names."""

    def __init__(self, rules: Sequence[Rule], tables: Sequence[Table], foreign_keys: Sequence[ForeignKey]) -> None:
        """`rules` are all those that would run, and `foreign_keys` all those of the shore."""
        self._rules = rules
        self._columns = {rule.shore_table: _ship_columns(rule.filter_on("shore")) for rule in rules}
        self._reasons: dict[TableName, str] = {}
        self._remedies: dict[TableName, str] = {}
        for rule in filter(selects_by_ship, rules):
            self._reasons.setdefault(rule.shore_table, f'rule "{rule.name}" divides them by ship')
        self._add_ship_tables(foreign_keys)
        # A name such as `id` or `code` means the ship only in the ships' own table.
        names = {
            column
            for table, columns in self._columns.items()
            for column in columns
            if not any(key.parent == table and column in map(str.lower, key.referenced) for key in foreign_keys)
        } - {"id", "code", "name"}
        for table in tables:
            # A column with a foreign key means whatever that key refers to.
            declared = {key.columns for key in table.foreign_keys}
            for column in (column for column in table.columns if (column.name,) not in declared):
                if column.name.lower() in names or is_named_like_ship_column(column.name):
                    self._reasons.setdefault(table.name, f'its column "{column.name}" seems to name a ship')
                    self._remedies.setdefault(table.name, _filter_advice(column.name, column.name))
        self._add_descendants({table.name: table for table in tables}, foreign_keys)

    def _add_ship_tables(self, foreign_keys: Sequence[ForeignKey]) -> None:
        for key in foreign_keys:
            column = key.columns[0]
            names_ship = column.lower() in self._columns.get(key.child, ()) or is_named_like_ship_column(column)
            if len(key.columns) == 1 and (names_ship or is_named_like_ship_table(key.parent)):
                self._reasons.setdefault(key.parent, "each of its rows seems to be one ship")
                self._reasons.setdefault(key.child, f'its column "{column}" names a ship')
                self._remedies.setdefault(key.parent, _filter_advice(key.referenced[0], column))
                self._remedies.setdefault(key.child, _filter_advice(column, column))

    def _add_descendants(self, tables: dict[TableName, Table], foreign_keys: Sequence[ForeignKey]) -> None:
        children = defaultdict(list)
        for key in foreign_keys:
            children[key.parent].append(key)
        owned = list(self._reasons)
        for parent in owned:
            for key in children[parent]:
                if key.child not in self._reasons and not _is_optional(key, tables.get(key.child)):
                    self._reasons[key.child] = f'its column "{key.columns[0]}" refers to one ship\'s row of {parent}'
                    self._remedies[key.child] = self._follows_advice(key)
                    owned.append(key.child)

    def _follows_advice(self, key: ForeignKey) -> str:
        parent = next((rule.name for rule in self._rules if rule.shore_table == key.parent), "RULE")
        columns = f"column: {key.columns[0]}" if len(key.columns) == 1 else f"columns: [{', '.join(key.columns)}]"
        return f"follows: {{{columns}, rule: {parent}}}"

    def remedy(self, table: TableName) -> str:
        """Returns what a rule can add in order to give each ship only its own rows of a table."""
        return self._remedies.get(table, "a filter such as {vessel_id: $node.vessel_id}, or follows")

    def reason(self, table: TableName) -> str | None:
        """Returns why each of a table's rows seems to belong to one ship, or None if nothing says so."""
        return self._reasons.get(table)

    def filled_by(self, table: TableName) -> str | None:
        """Returns the name of a rule under which ships write to the shore's table, if there is one."""
        return next((rule.name for rule in self._rules if rule.sent_by("ship") and rule.shore_table == table), None)


def _filter_advice(column: str, attribute: str) -> str:
    return f"a filter such as {{{column}: {NODE_PREFIX}{attribute}}}"


def _is_optional(key: ForeignKey, child: Table | None) -> bool:
    """Returns whether a row only mentions its parent, as `last_edited_by` does, and may well be the whole fleet's."""
    return child is not None and key.on_delete != "CASCADE" and all(child[name].nullable for name in key.columns)


def sharing_warnings(
    candidates: Sequence[CandidateVersion], others: Sequence[Rule], foreign_keys: Sequence[ForeignKey]
) -> Iterator[Problem]:
    """Yields a warning for each candidate that gives one ship's rows to all. `others` would run beside them."""
    rules = [candidate.rule for candidate in candidates]
    ownership = Ownership([*rules, *others], [candidate.shore_table for candidate in candidates], foreign_keys)
    for rule in rules:
        if not rule.sent_by("shore") or selects_by_ship(rule) or (rule.nodes and len(set(rule.nodes)) == 1):
            continue
        why = ownership.reason(rule.shore_table)
        if not why and rule.two_way:
            why = "it goes both ways, so what one ship writes reaches the others"
        elif not why and (filling := ownership.filled_by(rule.shore_table)):
            why = f'the ships write them under rule "{filling}"'
        if why:
            whom = "all of its ships" if rule.nodes else "all ships"
            message = (
                f"gives one ship's rows of {rule.shore_table} to {whom}: {why}. Unless every ship may see them, "
                f"add {ownership.remedy(rule.shore_table)}."
            )
            yield Problem(rule.name, ("filter",) if rule.filter else ("table",), message, warning=True)
