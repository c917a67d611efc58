"""What is refused in a rule. The shore checks its table when a version is stored, and each ship its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from hawser.core.errors import Problem, RulePath, suggest
from hawser.core.filters import Condition, conditions
from hawser.core.fit import value_misfit
from hawser.core.overlap import FindColumn, could_overlap
from hawser.core.plan import Assignment
from hawser.core.rules import NODE_PREFIX, Rule, resolve
from hawser.core.schema import Column, Kind, Table, TableName
from hawser.core.transforms import converter
from hawser.core.values import parse_value

_Finding = tuple[RulePath, str]


def missing_table(rule: Rule, name: TableName, site: str, visible: Iterable[TableName]) -> Problem:
    advice = suggest(str(name), map(str, visible), "Create it, or grant Hawser's account access to it.")
    return Problem(rule.name, ("table",), f"names the table {name}, which {site} does not have. {advice}")


def check_on_shore(rule: Rule, table: Table) -> list[Problem]:
    findings = list(_table_findings(table, "the shore"))
    if rule.direction == "down":
        findings = [_only_up(rule)]
    findings = findings or list(_shore_column_findings(rule, table))
    findings = findings or [*_shore_key_findings(rule, table), *_setting_findings(rule)]
    problems = [Problem(rule.name, path, message) for path, message in findings]
    if table.triggers:
        message = (
            f"writes to {table.name}, whose triggers ({', '.join(table.triggers)}) will fire for synced rows. "
            "If the ship has them too they act twice; a trigger can test @hawser_applying."
        )
        problems.append(Problem(rule.name, ("table",), message, warning=True))
    return problems


def check_on_ship(assignment: Assignment, table: Table, node: str) -> list[Problem]:
    rule = assignment.rule
    findings = list(_table_findings(table, node))
    findings = findings or [*_binding_findings(assignment, node), *_name_findings(rule, table, node)]
    findings = findings or [*_mapping_findings(assignment, table, node), *_ship_key_findings(assignment, table, node)]
    return [Problem(rule.name, path, message) for path, message in findings]


def check_overlap(rule: Rule, others: Sequence[Rule], find_column: FindColumn) -> list[Problem]:
    return [
        Problem(
            rule.name,
            ("filter",) if rule.filter else ("table",),
            f'and rule "{other.name}" could both handle one row of {rule.ship_table}. '
            "Give them filters or nodes that exclude each other, or make them one rule.",
        )
        for other in others
        if other.name != rule.name
        and other.ship_table == rule.ship_table
        and {other.direction, rule.direction} != {"up", "down"}
        and (rule.nodes is None or any(map(other.covers, rule.nodes)))
        and could_overlap(rule.row_filter, other.row_filter, find_column)
    ]


def _only_up(rule: Rule) -> _Finding:
    return ("direction",), f"has direction {rule.direction}, but this release syncs only from ship to shore. Use up."


def _table_findings(table: Table, site: str) -> Iterator[_Finding]:
    if table.engine != "InnoDB":
        yield ("table",), f"names {table.name}, which on {site} is not an InnoDB table. Convert it with ENGINE=InnoDB."
    elif not table.key:
        yield ("table",), f"names {table.name}, which has no primary key on {site}. Add one."


def _absent(name: str, table: Table, site: str) -> str:
    advice = suggest(name, (column.name for column in table.columns), "Add it there, or take it out of the rule.")
    return f'column "{name}", which {table.name} on {site} does not have. {advice}'


def _shore_column_findings(rule: Rule, table: Table) -> Iterator[_Finding]:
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
                yield from _value_findings(at, resolve(item.value, {}), column)
    for column in table.columns if complete else ():
        if column.name not in mapped and (column.required or column.name in table.key):
            need = "is part of its primary key" if column.name in table.key else "is NOT NULL with no default"
            yield (
                ("columns",),
                f'does not fill "{column.name}" of {table.name} on the shore, which {need}. '
                f"List it, or give it a value: {{shore: {column.name}, value: ...}}.",
            )


def _value_findings(at: int, text: str, column: Column) -> Iterator[_Finding]:
    if why := value_misfit(text, column):
        yield ("columns", at, "value"), f'gives "{column.name}" the value "{text}", which {why}. Change one of them.'


def _shore_key_findings(rule: Rule, table: Table) -> Iterator[_Finding]:
    for at, item in enumerate(rule.columns):
        if item.transform and table[item.target].name in table.key:
            message = f'transforms the key column "{item.target}", so two rows could become one. Remove the transform.'
            yield ("columns", at, "transform"), message
    yield from _counter_findings(rule, table, table, "the shore")


def _counter_findings(rule: Rule, counted: Table, target: Table, site: str) -> Iterator[_Finding]:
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
    if counter and not (one_writer or node_in_key or rule.keys_kept_apart):
        yield (
            ("table",),
            f'has the AUTO_INCREMENT key "{counter}" on {site}, so two sites would make the same key. '
            "Put the node in the shore's key with {shore: COLUMN, value: $node.id}, limit an up rule to one node, "
            "or say under keys_kept_apart how they differ.",
        )


def _setting_findings(rule: Rule) -> Iterator[_Finding]:
    if rule.direction != "up":
        yield _only_up(rule)
    elif rule.conflict:
        yield ("conflict",), 'uses "conflict", which this release does not support. Remove it.'
    elif rule.initial_load == "shore":
        yield ("initial_load",), "goes up, so it cannot start from the shore's rows. Use initial_load: none."
    listed = [item.ship for item in rule.columns if item.ship]
    if rule.business_time and rule.business_time.lower() not in map(str.lower, listed):
        advice = suggest(rule.business_time, listed, "List it under columns.")
        yield ("business_time",), f'takes its business time from "{rule.business_time}", which is not listed. {advice}'


def _binding_findings(assignment: Assignment, node: str) -> Iterator[_Finding]:
    for name, path in assignment.rule.node_references().items():
        if name not in assignment.bindings:
            fix = f"hawser nodes set {node} --attr {name}=VALUE"
            yield path, f"uses $node.{name}, which {node} does not have. Set it: {fix}"


def _name_findings(rule: Rule, table: Table, node: str) -> Iterator[_Finding]:
    for at, item in enumerate(rule.columns):
        if item.ship and not table.find(item.ship):
            yield ("columns", at), f"lists {_absent(item.ship, table, node)}"
    for condition in conditions(rule.row_filter):
        if not table.find(condition.column):
            yield condition.path, f"filters on {_absent(condition.column, table, node)}"


def _mapping_findings(assignment: Assignment, table: Table, node: str) -> Iterator[_Finding]:
    rule, bindings = assignment.rule, assignment.bindings
    for at, item in enumerate(rule.columns):
        target = assignment.target[item.target]
        if item.ship is None:
            yield from _value_findings(at, resolve(item.value or "", bindings), target)
            continue
        try:
            converter(table[item.ship], target, item.transform)
        except ValueError as error:
            yield ("columns", at), f'maps "{item.ship}" on {node} to "{target.name}" {target} on the shore: {error}.'
    for condition in conditions(rule.row_filter):
        yield from _literal_findings(condition, table[condition.column], bindings)
    if rule.business_time and table[rule.business_time].kind not in (Kind.DATE, Kind.DATETIME):
        column = table[rule.business_time]
        yield ("business_time",), f'takes its business time from "{column.name}", which is {column}. Name a date.'


def _literal_findings(condition: Condition, column: Column, bindings: Mapping[str, str]) -> Iterator[_Finding]:
    for text in (resolve(literal, bindings) for literal in condition.literals):
        try:
            parse_value(text, column)
        except ValueError as error:
            yield condition.path, f'compares "{column.name}" ({column}) with "{text}", which {error}. Change it.'


def _ship_key_findings(assignment: Assignment, table: Table, node: str) -> Iterator[_Finding]:
    rule, target = assignment.rule, assignment.target
    in_key = {table[item.ship].name for item in rule.columns if item.ship and target[item.target].name in target.key}
    for name in table.key:
        if name not in in_key:
            yield (
                ("columns",),
                f'does not map "{name}", part of the primary key on {node}, into the shore\'s primary key, '
                "so two rows could become one. Map it to a key column.",
            )
    yield from _counter_findings(rule, table, target, node)
