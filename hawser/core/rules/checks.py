"""Checks a rule against real tables, and words the problems for the rule's author.

The shore checks its own table when a version is stored, and each ship checks its own before it runs the version. The
checks run in stages, and stop after the first stage that finds a flaw, because later stages rely on the earlier ones.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from hawser.core.base.errors import Problem, suggest
from hawser.core.rows.fit import value_misfit
from hawser.core.rows.schema import Column, Kind, Table, TableName
from hawser.core.rows.values import parse_value
from hawser.core.rules.binding import bind_on_ship
from hawser.core.rules.filters import Condition, conditions
from hawser.core.rules.overlap import FindColumn, could_overlap
from hawser.core.rules.plan import Assignment
from hawser.core.rules.policies import Flaw, setting_flaws
from hawser.core.rules.related.checks import relation_flaws
from hawser.core.rules.row_keys import has_one_value, key_advice, key_flaws, keyed
from hawser.core.rules.rules import NODE_PREFIX, End, Rule, refers_to_node, resolve
from hawser.core.rules.transforms import converter, inverse, transformed_column


def missing_table(rule: Rule, name: TableName, site: str, visible: Iterable[TableName]) -> Problem:
    """Returns the problem for a rule whose table is not among the tables that a site's account can see."""
    advice = suggest(str(name), map(str, visible), "Create it, or grant Hawser's account access to it.")
    return Problem(rule.name, ("table",), f"names the table {name}, which {site} does not have. {advice}")


def check_on_shore(rule: Rule, table: Table) -> list[Problem]:
    """Returns the errors of a rule, given the shore's table."""
    flaws = list(_table_flaws(rule, table, "the shore"))
    flaws = flaws or list(_shore_column_flaws(rule, table))
    flaws = flaws or list(key_flaws(rule, table, "shore", "the shore")) or list(_listed_id_flaws(rule, table))
    table = keyed(rule, table, "shore")
    flaws = flaws or [*_shore_key_flaws(rule, table), *setting_flaws(rule, table), *relation_flaws(rule, table)]
    if rule.sent_by("shore"):
        flaws = flaws or [*_shore_source_flaws(rule, table), *_cascade_flaws(rule, table, "the shore")]
    return [Problem(rule.name, path, message) for path, message in flaws]


def check_on_ship(assignment: Assignment, table: Table, node: str, running: bool = False) -> list[Problem]:
    """Returns the errors of an assignment, given the ship's table.

    `running` means that the version already runs, so a source column may have been widened since it started.
    """
    rule = assignment.rule
    flaws = list(_table_flaws(rule, table, node))
    flaws = flaws or [*_attribute_flaws(assignment, node), *_ship_column_flaws(rule, table, node)]
    flaws = flaws or list(key_flaws(rule, table, "ship", node))
    table = keyed(rule, table, "ship")
    flaws = flaws or [
        *_mapping_flaws(assignment, table, node, running),
        *_source_type_flaws(assignment, table),
        *_ship_key_flaws(assignment, table, node),
    ]
    flaws = flaws or list(_window_flaws(assignment, table, node))
    if rule.written_on("ship"):
        flaws = flaws or list(_coalescing_flaws(assignment, table, node))
        flaws = flaws or [*_ship_target_flaws(assignment, table, node), *_cascade_flaws(rule, table, node)]
    return [Problem(rule.name, path, message) for path, message in flaws]


def unfit_on_ship(assignment: Assignment, table: Table) -> str | None:
    """Returns why the ship's table no longer suits a version that it runs, or None if it still does."""
    if not assignment.rule.key and not all(map(table.find, table.key)):
        return "the primary key of the ship's table has changed"
    problems = check_on_ship(assignment, table, "this ship", running=True)
    return f"the ship's table has changed: {problems[0]}"[:900] if problems else None


def check_overlap(rule: Rule, others: Sequence[Rule], find_column: FindColumn) -> list[Problem]:
    """Returns a problem for each other rule that could send the same row as `rule` on some node."""
    problems = []
    for other in others:
        if other.name == rule.name or not (rule.nodes is None or any(map(other.covers, rule.nodes))):
            continue
        for end in get_args(End):
            if (
                rule.sent_by(end)
                and other.sent_by(end)
                and rule.table_on(end) == other.table_on(end)
                and not _follow_different_rules(rule, other)
                and could_overlap(rule.filter_on(end), other.filter_on(end), find_column)
            ):
                message = (
                    f'and rule "{other.name}" could both handle one row of {rule.table_on(end)}. '
                    "Give them filters or nodes that exclude each other, or make them one rule."
                )
                problems.append(Problem(rule.name, ("filter",) if rule.filter else ("table",), message))
                break
    return problems


def _follow_different_rules(one: Rule, other: Rule) -> bool:
    """Returns whether the same foreign key leads to two rules. No parent is in both, so no child is."""
    columns = [{item.target.lower() for item in rule.followed_columns} for rule in (one, other)]
    return bool(one.follows and other.follows and one.follows.rule != other.follows.rule and columns[0] == columns[1])


def key_note_problems(rule: Rule, shore_table: Table) -> list[Problem]:
    """Returns the problem of a new version in which only the sentence `keys_kept_apart` keeps the keys apart."""
    table = keyed(rule, shore_table, "shore")
    flaws = _auto_increment_flaws(rule.without_key_note(), table, table, "the shore")
    return [Problem(rule.name, *flaw) for flaw in flaws]


def unencodable_filter(rule: Rule, site: str) -> Problem:
    """Returns the problem for a filter whose text does not exist in the character set of its column."""
    message = f"filters on text that the column's character set on {site} cannot hold. Change the filter."
    return Problem(rule.name, ("filter",), message)


def _table_flaws(rule: Rule, table: Table, site: str) -> Iterator[Flaw]:
    if table.engine != "InnoDB":
        yield Flaw(
            ("table",), f"names {table.name}, which on {site} is not an InnoDB table. Convert it with ENGINE=InnoDB."
        )
    elif not table.key and not rule.key:
        advice = key_advice(table) or "Add one."
        yield Flaw(("table",), f"names {table.name}, which has no primary key on {site}. {advice}")


def _describe_missing(name: str, table: Table, site: str) -> str:
    advice = suggest(name, (column.name for column in table.columns), "Add it there, or take it out of the rule.")
    return f'column "{name}", which {table.name} on {site} does not have. {advice}'


def _shore_column_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    """Checks that each listed shore column exists and is filled once, and that each required one is filled."""
    mapped: set[str] = set()
    all_exist = True
    for index, item in enumerate(rule.columns):
        column = table.find(item.target)
        if column is None:
            all_exist = False
            yield Flaw(("columns", index), f"lists {_describe_missing(item.target, table, 'the shore')}")
        elif column.name in mapped:
            yield Flaw(("columns", index), f'fills the shore\'s column "{column.name}" twice. Keep one.')
        else:
            mapped.add(column.name)
            if item.value is not None and not item.has_node_value:
                yield from _value_flaws(index, resolve(item.value, {}), column)
    if not all_exist:
        return
    for column in table.columns:
        in_key = column.name in table.key and not rule.key
        if column.name not in mapped and ((column.required and rule.written_on("shore")) or in_key):
            need = "is part of its primary key" if in_key else "is NOT NULL with no default"
            advice = key_advice(table) if in_key and column.auto_increment else ""
            yield Flaw(
                ("columns",),
                f'does not fill "{column.name}" of {table.name} on the shore, which {need}. '
                f"List it, or give it a value: {{shore: {column.name}, value: ...}}. {advice}".rstrip(),
            )


def _value_flaws(index: int, text: str, column: Column) -> Iterator[Flaw]:
    if why := value_misfit(text, column):
        yield Flaw(
            ("columns", index, "value"), f'gives "{column.name}" the value "{text}", which {why}. Change one of them.'
        )


def _shore_key_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    for index, item in enumerate(rule.columns):
        if item.transform and table[item.target].name in table.key:
            message = f'transforms the key column "{item.target}", so two rows could become one. Remove the transform.'
            yield Flaw(("columns", index, "transform"), message)
    yield from _auto_increment_flaws(rule, table, table, "the shore")


def _listed_id_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    """Checks the shore's primary key, if a rule with another key still brings the ships' values into it."""
    listed = {table[item.target].name for item in rule.columns}
    if rule.key and listed.issuperset(table.key) and keyed(rule, table, "shore").key != table.key:
        for path, message in _auto_increment_flaws(rule, table, table, "the shore"):
            yield Flaw(path, f"{message} To let each site keep its own values, take the column out of the rule.")


def _auto_increment_flaws(rule: Rule, table: Table, shore_table: Table, site: str) -> Iterator[Flaw]:
    """Checks that two sites cannot make the same key from an AUTO_INCREMENT column in `table`."""
    generated_key = next((name for name in table.key if table[name].auto_increment), None)
    if not generated_key or rule.direction == "down" or rule.keys or rule.keys_kept_apart:
        return
    has_one_writer = rule.direction == "up" and rule.nodes is not None and len(rule.nodes) == 1
    if not has_one_writer and not _key_identifies_node(rule, shore_table):
        yield Flaw(
            ("table",),
            f'has the AUTO_INCREMENT key "{generated_key}" on {site}, so two sites would make the same key. '
            "Add keys: interleaved, put the node in the shore's key with {shore: COLUMN, value: $node.id}, "
            "or limit an up rule to one node. Or let the shore keep an id of its own, and name a unique index of the "
            "ship and the ship's id under key. A sentence under keys_kept_apart is not enough.",
        )


def _key_identifies_node(rule: Rule, shore_table: Table) -> bool:
    """Returns whether a column of the shore's key is set to a `$node.` value, or filtered to equal one."""
    filtered_by_node = {
        part.column.lower()
        for part in rule.row_filter.parts
        if isinstance(part, Condition) and part.operator == "eq" and part.literals[0].startswith(NODE_PREFIX)
    }
    return any(
        item.has_node_value or (item.ship or "").lower() in filtered_by_node
        for item in rule.columns
        if shore_table[item.target].name in shore_table.key
    )


def _shore_source_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    """Checks the filter and the transforms of a rule under which the shore sends."""
    for condition in conditions(rule.filter_on("shore")):
        if not (column := table.find(condition.column)):
            yield Flaw(condition.path, f"filters on {_describe_missing(condition.column, table, 'the shore')}")
        elif not refers_to_node(condition):
            yield from _literal_flaws(condition, column, {})
    for index, item in enumerate(rule.columns):
        if not item.transform:
            continue
        try:
            if rule.two_way:
                inverse(item.transform)
            else:
                transformed_column(table[item.target], item.transform)
        except ValueError as error:
            advice = ", so it cannot go both ways. Remove it" if rule.two_way else ""
            yield Flaw(("columns", index, "transform"), f'transforms "{item.target}": {error}{advice}.')


def _cascade_flaws(rule: Rule, table: Table, site: str) -> Iterator[Flaw]:
    if rule.two_way and table.deleted_with and not rule.allow_cascade:
        yield Flaw(
            ("table",),
            f"goes both ways, but on {site} a delete in {table.deleted_with[0]} cascades into {table.name}. "
            "Cascades are not in the binlog, so every site needs the same one. Make the foreign key RESTRICT, or "
            "confirm that with allow_cascade: true.",
        )


def _attribute_flaws(assignment: Assignment, node: str) -> Iterator[Flaw]:
    """Checks that the node has each attribute that the rule refers to."""
    for name, path in assignment.rule.node_references.items():
        if name not in assignment.bindings:
            fix = f"hawser nodes set {node} --attr {name}=VALUE"
            yield Flaw(path, f"uses $node.{name}, which {node} does not have. Set it: {fix}")


def _ship_column_flaws(rule: Rule, table: Table, node: str) -> Iterator[Flaw]:
    """Checks that the ship's table has each column that the rule names."""
    for index, item in enumerate(rule.columns):
        if item.ship and not table.find(item.ship):
            yield Flaw(("columns", index), f"lists {_describe_missing(item.ship, table, node)}")
    if not rule.sent_by("ship"):
        return
    for condition in conditions(rule.row_filter):
        if not table.find(condition.column):
            yield Flaw(condition.path, f"filters on {_describe_missing(condition.column, table, node)}")


def _mapping_flaws(assignment: Assignment, table: Table, node: str, running: bool) -> Iterator[Flaw]:
    """Checks that each column's values survive the way between the ship and the shore, in each direction in use."""
    rule = assignment.rule
    for index, item in enumerate(rule.columns):
        target = assignment.target[item.target]
        if item.ship is None:
            yield from _value_flaws(index, resolve(item.value or "", assignment.bindings), target)
            continue
        column = table[item.ship]
        try:
            if rule.sent_by("ship"):
                converter(column, target, item.transform, may_have_grown=running)
        except ValueError as error:
            message = f'maps "{item.ship}" on {node} to "{target.name}" {target} on the shore: {error}.'
            yield Flaw(("columns", index), f"{message} Once the shore's column has changed, apply the rule again.")
            continue
        try:
            if rule.written_on("ship"):
                carried = transformed_column(target, item.transform) if item.transform and not rule.two_way else target
                bind_on_ship(rule, item, carried, column)
        except ValueError as error:
            yield Flaw(
                ("columns", index), f'maps "{target.name}" on the shore to "{item.ship}" {column} on {node}: {error}.'
            )


def _source_type_flaws(assignment: Assignment, table: Table) -> Iterator[Flaw]:
    """Checks the filter's values and the business time against the types of the source's columns."""
    rule = assignment.rule
    source = table if rule.source == "ship" else assignment.target
    for condition in conditions(rule.row_filter):
        yield from _literal_flaws(condition, source[condition.column], assignment.bindings)
    if rule.business_time and (item := rule.listed(rule.business_time)):
        column = source.find(item.name_on(rule.source) or "") or assignment.target[item.target]
        if column.kind not in (Kind.DATE, Kind.DATETIME):
            yield Flaw(
                ("business_time",), f'takes its business time from "{column.name}", which is {column}. Name a date.'
            )


def _window_flaws(assignment: Assignment, table: Table, node: str) -> Iterator[Flaw]:
    rule = assignment.rule
    if item := rule.window_column:
        on_ship, on_shore = table[item.ship or ""], assignment.target[item.target]
        if on_ship.type != on_shore.type:
            message = (
                f'has its dataset_window on "{on_ship.name}", which is {on_ship} on {node} and {on_shore} on the shore.'
            )
            yield Flaw(("dataset_window", "column"), f"{message} Give it one type.")


def _coalescing_flaws(assignment: Assignment, table: Table, node: str) -> Iterator[Flaw]:
    """Checks that the shore has the ship's keys too, because it merges commands by what it knows of its own table."""
    if not assignment.rule.coalesce:
        return
    target = assignment.target
    for item in assignment.rule.columns:
        if not item.ship:
            continue
        ship_name, shore_name = table[item.ship].name, target[item.target].name
        constrained_on_ship_only = ship_name in table.constrained and shore_name not in (
            *target.constrained,
            *target.key,
        )
        referenced_on_ship_only = ship_name in table.referenced and not target.referenced
        if constrained_on_ship_only or referenced_on_ship_only:
            message = f'coalesces, but "{ship_name}" is in a unique or foreign key on {node} and not on the shore.'
            yield Flaw(("coalesce",), f"{message} Give both the same keys, or remove coalesce.")


def _ship_target_flaws(assignment: Assignment, table: Table, node: str) -> Iterator[Flaw]:
    """Checks that the ship's table can take the rows of a rule that writes on the ship."""
    rule, target = assignment.rule, assignment.target
    filled: set[str] = set()
    for index, item in enumerate(rule.columns):
        if not item.ship:
            continue
        column, on_shore = table[item.ship], target[item.target]
        if column.name in filled:
            yield Flaw(("columns", index), f'fills the column "{column.name}" on {node} twice. Keep one.')
        elif on_shore.name in target.key and column.name not in table.key and not has_one_value(rule, item):
            which = "key" if rule.key else "primary key"
            yield Flaw(
                ("columns", index),
                f'maps "{on_shore.name}", part of the shore\'s {which}, to a column outside that of {node}, so two '
                "rows could become one. Give it a fixed value, filter it to one value, or change a key.",
            )
        elif rule.two_way and column.generated != on_shore.generated:
            yield Flaw(
                ("columns", index),
                f'lists "{column.name}", which only one of {node} and the shore generates. Take it out.',
            )
        filled.add(column.name)
    for column in table.columns:
        if column.required and column.name not in filled:
            message = f'does not fill "{column.name}" of {table.name} on {node}, which is NOT NULL with no default.'
            yield Flaw(("columns",), f"{message} List it, or give the column a default.")


def _literal_flaws(condition: Condition, column: Column, bindings: Mapping[str, str]) -> Iterator[Flaw]:
    """Checks that each value in a condition can be read as the column's type."""
    for text in (resolve(literal, bindings) for literal in condition.literals):
        try:
            parse_value(text, column)
        except ValueError as error:
            yield Flaw(condition.path, f'compares "{column.name}" ({column}) with "{text}", which {error}. Change it.')


def _ship_key_flaws(assignment: Assignment, table: Table, node: str) -> Iterator[Flaw]:
    """Checks that two different rows of ships cannot become one row on the shore."""
    rule, target = assignment.rule, assignment.target
    in_key = {table[item.ship].name for item in rule.columns if item.ship and target[item.target].name in target.key}
    for name in table.key:
        if name not in in_key:
            yield Flaw(
                ("columns",),
                f'does not map "{name}", part of the primary key on {node}, into the shore\'s primary key, '
                "so two rows could become one. Map it to a key column.",
            )
    yield from _auto_increment_flaws(rule, table, target, node)
