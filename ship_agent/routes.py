"""Which active rules read which table."""

from collections import defaultdict
from dataclasses import dataclass

from hawser.core.mapping import Mapper
from hawser.core.plan import Plan
from hawser.core.schema import TableName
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


def load_routes(state: State) -> Routes:
    routes: Routes = defaultdict(list)
    active = state.get(ActiveRules)
    for identifier, rule in active.rules.items():
        assignment, source = state.assignment(identifier), rule.source
        name = assignment.rule.name
        if not assignment.rule.sent_by("ship"):
            continue
        if reason := active.blocked.get(identifier):
            key = RowDecoder([source[column] for column in source.key if source.find(column)])
            routes[source.name].append(BrokenRoute(identifier, name, reason, key))
        else:
            mapper = Mapper(Plan(assignment), source, "ship")
            translator = Translator(mapper, (*mapper.filter.tests, *mapper.own_rows.tests))
            routes[source.name].append(Route(identifier, name, translator))
    return dict(routes)
