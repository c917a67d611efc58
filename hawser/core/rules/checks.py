"""What is refused in a rule. The shore checks its table when a version is stored, and each ship its own."""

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
from hawser.core.rules.rules import NODE_PREFIX, End, Rule, names_node, resolve
from hawser.core.rules.transforms import converter, inverse, transformed


def missing_table(rule: Rule, name: TableName, site: str, visible: Iterable[TableName]) -> Problem:
    advice = suggest(str(name), map(str, visible), "Create it, or grant Hawser's account access to it.")
    return Problem(rule.name, ("table",), f"names the table {name}, which {site} does not have. {advice}")


def check_on_shore(rule: Rule, table: Table) -> list[Problem]:
    flaws = list(_table_flaws(table, "the shore"))
    flaws = flaws or list(_shore_column_flaws(rule, table))
    flaws = flaws or [*_shore_key_flaws(rule, table), *setting_flaws(rule, table)]
    if rule.sent_by("shore"):
        flaws = flaws or [*_shore_source_flaws(rule, table), *_cascade_flaws(rule, table, "the shore")]
    problems = [Problem(rule.name, path, message) for path, message in flaws]
    if table.triggers and rule.written_on("shore"):
        message = (
            f"writes to {table.name}, whose triggers ({', '.join(table.triggers)}) will fire for synced rows. "
            "If the ship has them too they act twice; a trigger can test @hawser_applying."
        )
        problems.append(Problem(rule.name, ("table",), message, warning=True))
    return problems


def check_on_ship(assignment: Assignment, table: Table, node: str, running: bool = False) -> list[Problem]:
    rule = assignment.rule
    flaws = list(_table_flaws(table, node))
    flaws = flaws or [*_binding_flaws(assignment, node), *_name_flaws(rule, table, node)]
    flaws = flaws or [*_mapping_flaws(assignment, table, node, running), *_ship_key_flaws(assignment, table, node)]
    flaws = flaws or list(_window_flaws(assignment, table, node))
    if rule.written_on("ship"):
        flaws = flaws or list(_coalescing_flaws(assignment, table, node))
        flaws = flaws or [*_ship_target_flaws(assignment, table, node), *_cascade_flaws(rule, table, node)]
    return [Problem(rule.name, path, message) for path, message in flaws]


def unfit_on_ship(assignment: Assignment, table: Table) -> str | None:
    """Why a table that once suited the rule no longer does."""
    if not all(map(table.find, table.key)):
        return "the primary key of the ship's table has changed"
    problems = check_on_ship(assignment, table, "this ship", running=True)
    return f"the ship's table has changed: {problems[0]}"[:900] if problems else None


def check_overlap(rule: Rule, others: Sequence[Rule], find_column: FindColumn) -> list[Problem]:
    problems = []
    for other in others:
        if other.name == rule.name or not (rule.nodes is None or any(map(other.covers, rule.nodes))):
            continue
        for end in get_args(End):
            if (
                rule.sent_by(end)
                and other.sent_by(end)
                and rule.table_on(end) == other.table_on(end)
                and could_overlap(rule.filter_on(end), other.filter_on(end), find_column)
            ):
                message = (
                    f'and rule "{other.name}" could both handle one row of {rule.table_on(end)}. '
                    "Give them filters or nodes that exclude each other, or make them one rule."
                )
                problems.append(Problem(rule.name, ("filter",) if rule.filter else ("table",), message))
                break
    return problems


def illegible_filter(rule: Rule, site: str) -> Problem:
    message = f"filters on text that the column's character set on {site} cannot hold. Change the filter."
    return Problem(rule.name, ("filter",), message)


def _table_flaws(table: Table, site: str) -> Iterator[Flaw]:
    if table.engine != "InnoDB":
        yield ("table",), f"names {table.name}, which on {site} is not an InnoDB table. Convert it with ENGINE=InnoDB."
    elif not table.key:
        yield ("table",), f"names {table.name}, which has no primary key on {site}. Add one."


def _absent(name: str, table: Table, site: str) -> str:
    advice = suggest(name, (column.name for column in table.columns), "Add it there, or take it out of the rule.")
    return f'column "{name}", which {table.name} on {site} does not have. {advice}'


def _shore_column_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    mapped: set[str] = set()
    complete = True
    for at, item in enumerate(rule.columns):
        column = table.find(item.target)
        if column is None:
            complete = False
            yield ("columns", at), f"lists {_absent(item.target, table, 'the shore')}"
        elif column.name in mapped:
            yield ("columns", at), f'fills the shore\'s column "{column.name}" twice. Keep one.'
        else:
            mapped.add(column.name)
            if item.value is not None and not item.value.startswith(NODE_PREFIX):
                yield from _value_flaws(at, resolve(item.value, {}), column)
    for column in table.columns if complete else ():
        if column.name not in mapped and ((column.required and rule.written_on("shore")) or column.name in table.key):
            need = "is part of its primary key" if column.name in table.key else "is NOT NULL with no default"
            yield (
                ("columns",),
                f'does not fill "{column.name}" of {table.name} on the shore, which {need}. '
                f"List it, or give it a value: {{shore: {column.name}, value: ...}}.",
            )


def _value_flaws(at: int, text: str, column: Column) -> Iterator[Flaw]:
    if why := value_misfit(text, column):
        yield ("columns", at, "value"), f'gives "{column.name}" the value "{text}", which {why}. Change one of them.'


def _shore_key_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    for at, item in enumerate(rule.columns):
        if item.transform and table[item.target].name in table.key:
            message = f'transforms the key column "{item.target}", so two rows could become one. Remove the transform.'
            yield ("columns", at, "transform"), message
    yield from _counter_flaws(rule, table, table, "the shore")


def _counter_flaws(rule: Rule, counted: Table, target: Table, site: str) -> Iterator[Flaw]:
    counter = next((name for name in counted.key if counted[name].auto_increment), None)
    one_writer = rule.direction == "up" and rule.nodes is not None and len(rule.nodes) == 1
    own = {
        part.column.lower()
        for part in rule.row_filter.parts
        if isinstance(part, Condition) and part.operator == "eq" and part.literals[0].startswith(NODE_PREFIX)
    }
    node_in_key = any(
        (item.value or "").startswith(NODE_PREFIX) or (item.ship or "").lower() in own
        for item in rule.columns
        if target[item.target].name in target.key
    )
    if counter and rule.direction != "down" and not (one_writer or node_in_key or rule.keys_kept_apart):
        yield (
            ("table",),
            f'has the AUTO_INCREMENT key "{counter}" on {site}, so two sites would make the same key. '
            "Put the node in the shore's key with {shore: COLUMN, value: $node.id}, limit an up rule to one node, "
            "or say under keys_kept_apart how they differ.",
        )


def _shore_source_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    for condition in conditions(rule.filter_on("shore")):
        if not (column := table.find(condition.column)):
            yield condition.path, f"filters on {_absent(condition.column, table, 'the shore')}"
        elif not names_node(condition):
            yield from _literal_flaws(condition, column, {})
    for at, item in enumerate(rule.columns):
        try:
            if item.transform:
                inverse(item.transform) if rule.two_way else transformed(table[item.target], item.transform)
        except ValueError as error:
            advice = ", so it cannot go both ways. Remove it" if rule.two_way else ""
            yield ("columns", at, "transform"), f'transforms "{item.target}": {error}{advice}.'


def _cascade_flaws(rule: Rule, table: Table, site: str) -> Iterator[Flaw]:
    if rule.two_way and table.deleted_with and not rule.allow_cascade:
        yield (
            ("table",),
            f"goes both ways, but on {site} a delete in {table.deleted_with[0]} cascades into {table.name}. "
            "Cascades are not in the binlog, so every site needs the same one. Make the foreign key RESTRICT, or "
            "confirm that with allow_cascade: true.",
        )


def _binding_flaws(assignment: Assignment, node: str) -> Iterator[Flaw]:
    for name, path in assignment.rule.node_references.items():
        if name not in assignment.bindings:
            fix = f"hawser nodes set {node} --attr {name}=VALUE"
            yield path, f"uses $node.{name}, which {node} does not have. Set it: {fix}"


def _name_flaws(rule: Rule, table: Table, node: str) -> Iterator[Flaw]:
    for at, item in enumerate(rule.columns):
        if item.ship and not table.find(item.ship):
            yield ("columns", at), f"lists {_absent(item.ship, table, node)}"
    for condition in conditions(rule.row_filter) if rule.sent_by("ship") else ():
        if not table.find(condition.column):
            yield condition.path, f"filters on {_absent(condition.column, table, node)}"


def _mapping_flaws(assignment: Assignment, table: Table, node: str, running: bool) -> Iterator[Flaw]:
    rule, bindings = assignment.rule, assignment.bindings
    for at, item in enumerate(rule.columns):
        target = assignment.target[item.target]
        if item.ship is None:
            yield from _value_flaws(at, resolve(item.value or "", bindings), target)
            continue
        column = table[item.ship]
        try:
            if rule.sent_by("ship"):
                converter(column, target, item.transform, may_have_grown=running)
        except ValueError as error:
            message = f'maps "{item.ship}" on {node} to "{target.name}" {target} on the shore: {error}.'
            yield ("columns", at), f"{message} Once the shore's column has changed, apply the rule again."
            continue
        try:
            if rule.written_on("ship"):
                carried = transformed(target, item.transform) if item.transform and not rule.two_way else target
                bind_on_ship(rule, item, carried, column)
        except ValueError as error:
            yield ("columns", at), f'maps "{target.name}" on the shore to "{item.ship}" {column} on {node}: {error}.'
    source = table if rule.source == "ship" else assignment.target
    for condition in conditions(rule.row_filter):
        yield from _literal_flaws(condition, source[condition.column], bindings)
    if timed := rule.business_time and rule.listed(rule.business_time):
        column = source.find(timed.name_on(rule.source) or "") or assignment.target[timed.target]
        if column.kind not in (Kind.DATE, Kind.DATETIME):
            yield ("business_time",), f'takes its business time from "{column.name}", which is {column}. Name a date.'


def _window_flaws(assignment: Assignment, table: Table, node: str) -> Iterator[Flaw]:
    rule = assignment.rule
    if item := rule.dataset_window and rule.listed(rule.dataset_window.column):
        own, shores = table[item.ship or ""], assignment.target[item.target]
        if own.type != shores.type:
            message = f'has its dataset_window on "{own.name}", which is {own} on {node} and {shores} on the shore.'
            yield ("dataset_window", "column"), f"{message} Give it one type."


def _coalescing_flaws(assignment: Assignment, table: Table, node: str) -> Iterator[Flaw]:
    """The shore merges commands by what it knows of its own table."""
    target = assignment.target
    for item in assignment.rule.columns if assignment.rule.coalesce else ():
        own, shores = item.ship and table[item.ship].name, target[item.target].name
        if (own in table.constrained and shores not in (*target.constrained, *target.key)) or (
            own in table.referenced and not target.referenced
        ):
            message = f'coalesces, but "{own}" is in a unique or foreign key on {node} and not on the shore.'
            yield ("coalesce",), f"{message} Give both the same keys, or remove coalesce."


def _ship_target_flaws(assignment: Assignment, table: Table, node: str) -> Iterator[Flaw]:
    rule, target = assignment.rule, assignment.target
    filled: set[str] = set()
    for at, item in enumerate(rule.columns):
        if not item.ship:
            continue
        column, shores = table[item.ship], target[item.target]
        if column.name in filled:
            yield ("columns", at), f'fills the column "{column.name}" on {node} twice. Keep one.'
        elif shores.name in target.key and column.name not in table.key:
            message = f'maps "{shores.name}", part of the shore\'s primary key, to a column outside that of {node}'
            yield ("columns", at), f"{message}, so two rows could become one. Give it a fixed value, or change a key."
        elif rule.two_way and column.generated != shores.generated:
            yield (
                ("columns", at),
                f'lists "{column.name}", which only one of {node} and the shore generates. Take it out.',
            )
        filled.add(column.name)
    for column in table.columns:
        if column.required and column.name not in filled:
            message = f'does not fill "{column.name}" of {table.name} on {node}, which is NOT NULL with no default.'
            yield ("columns",), f"{message} List it, or give the column a default."


def _literal_flaws(condition: Condition, column: Column, bindings: Mapping[str, str]) -> Iterator[Flaw]:
    for text in (resolve(literal, bindings) for literal in condition.literals):
        try:
            parse_value(text, column)
        except ValueError as error:
            yield condition.path, f'compares "{column.name}" ({column}) with "{text}", which {error}. Change it.'


def _ship_key_flaws(assignment: Assignment, table: Table, node: str) -> Iterator[Flaw]:
    rule, target = assignment.rule, assignment.target
    in_key = {table[item.ship].name for item in rule.columns if item.ship and target[item.target].name in target.key}
    for name in table.key:
        if name not in in_key:
            yield (
                ("columns",),
                f'does not map "{name}", part of the primary key on {node}, into the shore\'s primary key, '
                "so two rows could become one. Map it to a key column.",
            )
    yield from _counter_flaws(rule, table, target, node)
