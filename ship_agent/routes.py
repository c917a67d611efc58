"""Which active rules read which table."""

from collections import defaultdict
from dataclasses import dataclass

from hawser.core.checks import check_on_ship
from hawser.core.plan import Assignment, Plan
from hawser.core.schema import Table, TableName
from hawser.site.debezium import RowDecoder
from hawser.site.translator import Translator
from ship_agent.facts import ActiveRules
from ship_agent.state import State


@dataclass(frozen=True, eq=False)
class Route:
    assignment: int
    rule: str
    translator: Translator


@dataclass(frozen=True, eq=False)
class BrokenRoute:
    """DDL has left the table unfit for the rule."""

    assignment: int
    rule: str
    reason: str
    key: RowDecoder


Routes = dict[TableName, list[Route | BrokenRoute]]


def unfit(assignment: Assignment, source: Table) -> str | None:
    if not all(map(source.find, source.key)):
        return "the primary key of the ship's table has changed"
    problems = check_on_ship(assignment, source, "this ship")
    return f"the ship's table has changed: {problems[0]}"[:900] if problems else None


def load_routes(state: State) -> Routes:
    routes: Routes = defaultdict(list)
    active = state.get(ActiveRules)
    for identifier, rule in active.rules.items():
        assignment, source = state.assignment(identifier), rule.source
        name = assignment.rule.name
        if reason := active.blocked.get(identifier):
            key = RowDecoder([source[column] for column in source.key if source.find(column)])
            routes[source.name].append(BrokenRoute(identifier, name, reason, key))
        else:
            routes[source.name].append(Route(identifier, name, Translator(Plan(assignment), source)))
    return dict(routes)
