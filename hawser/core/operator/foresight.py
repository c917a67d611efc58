"""Finds the refusals that the shore can foresee before it offers a rule, from its own table and the ships' attributes.

A ship makes the same checks against its own table, in hawser/core/rules/checks.py. These are the ones whose answer does
not depend on that table.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from hawser.core.base.errors import Problem
from hawser.core.base.units import plural
from hawser.core.rows.fit import value_misfit
from hawser.core.rows.schema import Column, Kind, Table
from hawser.core.rows.values import parse_value
from hawser.core.rules.capabilities import missing_features, required_level
from hawser.core.rules.filters import ColumnTest, Condition, conditions
from hawser.core.rules.plan import bind_test
from hawser.core.rules.policies import Flaw
from hawser.core.rules.rules import NODE_PREFIX, Rule, refers_to_node, resolve
from hawser.core.rules.versions import CandidateVersion

_MAX_NAMED_SHIPS = 3


class EnrolledShip(NamedTuple):
    """What the shore knows of a ship before it offers that ship a rule."""

    id: str
    attributes: dict[str, str]
    client_level: int | None
    """None until the ship's client has polled."""

    @property
    def bindings(self) -> dict[str, str]:
        return {**self.attributes, "id": self.id}


def refusals_by_every_ship(candidate: CandidateVersion) -> list[Problem]:
    """Returns the errors that any ship would find in a rule that has passed the shore's own checks."""
    flaws = [*_fixed_literal_flaws(candidate), *_business_time_flaws(*candidate), *_map_flaws(*candidate)]
    return [Problem(candidate.rule.name, *flaw) for flaw in flaws]


def _compared_column(candidate: CandidateVersion, condition: Condition) -> Column | None:
    """Returns a column that can read every value that the source's column can, or None if the shore knows of none."""
    rule = candidate.rule
    if rule.source == "shore":
        return candidate.shore_table.find(condition.column)
    item = next((item for item in rule.columns if (item.ship or "").lower() == condition.column.lower()), None)
    if item is None or item.transform:
        return None
    column = candidate.shore_table[item.target]
    # The ship's column may be a TIMESTAMP, which can also read a time with a zone.
    return replace(column, type="timestamp") if column.kind is Kind.DATETIME and not rule.two_way else column


def _unreadable(text: str, column: Column) -> str | None:
    try:
        parse_value(text, column)
    except ValueError as error:
        return str(error)
    return None


def _fixed_literal_flaws(candidate: CandidateVersion) -> Iterator[Flaw]:
    for condition in conditions(candidate.rule.row_filter):
        column = _compared_column(candidate, condition)
        for text in (resolve(literal, {}) for literal in condition.literals if not literal.startswith(NODE_PREFIX)):
            if column and (why := _unreadable(text, column)):
                yield Flaw(condition.path, f'compares "{condition.column}" with "{text}", which {why}. Change it.')


def _business_time_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    item = rule.listed(rule.business_time) if rule.business_time else None
    if item and (rule.source == "shore" or not item.transform):
        column = table[item.target]
        if column.kind not in (Kind.DATE, Kind.DATETIME):
            message = f'takes its business time from "{column.name}", which is {column}. Name a date.'
            yield Flaw(("business_time",), message)


def _map_flaws(rule: Rule, table: Table) -> Iterator[Flaw]:
    for index, item in enumerate(rule.columns if rule.sent_by("ship") else ()):
        for text in (item.transform.map or {}).values() if item.transform else ():
            if why := value_misfit(text, table[item.target]):
                message = f'fills "{item.target}" on the shore: its map gives "{text}", which {why}. Change the map.'
                yield Flaw(("columns", index), message)


def attribute_flaws(candidate: CandidateVersion, ship: EnrolledShip) -> list[Flaw]:
    """Returns why a ship would refuse the rule because of its name or its attributes."""
    rule, bindings = candidate.rule, ship.bindings
    missing = [
        Flaw(path, f"uses $node.{name}, which {ship.id} does not have. {_advice(name, ship)}")
        for name, path in rule.node_references.items()
        if name not in bindings
    ]
    return missing or [*_bound_value_flaws(candidate, ship), *_bound_literal_flaws(candidate, ship)]


def _advice(attribute: str, ship: EnrolledShip) -> str:
    if attribute == "id":
        return (
            "$node.id is the ship's name. Use an attribute instead, such as $node.vessel_id, and set it: "
            f"hawser nodes set {ship.id} --attr vessel_id=VALUE"
        )
    return f"Set it: hawser nodes set {ship.id} --attr {attribute}=VALUE"


def _describe_value(reference: str, ship: EnrolledShip, why: str) -> str:
    name = reference.removeprefix(NODE_PREFIX)
    return f'{reference}. On {ship.id} that is "{ship.bindings[name]}", which {why}. {_advice(name, ship)}'


def _bound_value_flaws(candidate: CandidateVersion, ship: EnrolledShip) -> Iterator[Flaw]:
    for index, item in enumerate(candidate.rule.columns):
        column, reference = candidate.shore_table[item.target], item.value or ""
        if item.has_node_value and (why := value_misfit(resolve(reference, ship.bindings), column)):
            message = f'gives "{column.name}" ({column}) the value {_describe_value(reference, ship, why)}'
            yield Flaw(("columns", index, "value"), message)


def _bound_literal_flaws(candidate: CandidateVersion, ship: EnrolledShip) -> Iterator[Flaw]:
    for condition in filter(refers_to_node, conditions(candidate.rule.row_filter)):
        column = _compared_column(candidate, condition)
        for reference in (literal for literal in condition.literals if literal.startswith(NODE_PREFIX)):
            if column and (why := _unreadable(resolve(reference, ship.bindings), column)):
                message = f'compares "{condition.column}" ({column}) with {_describe_value(reference, ship, why)}'
                yield Flaw(condition.path, message)


def attribute_tests(candidate: CandidateVersion, ship: EnrolledShip) -> list[ColumnTest]:
    """Returns the shore's tests against a ship's attributes that only MySQL can check, since they may not encode."""
    rule, table = candidate
    tests = []
    for condition in filter(refers_to_node, conditions(rule.filter_on("shore")) if rule.sent_by("shore") else ()):
        with suppress(KeyError, ValueError):
            tests.append(bind_test(condition, table[condition.column], 0, ship.bindings))
    return [test for test in tests if test.collated and not all(str(text).isascii() for text in test.literals)]


def summarise(rule: Rule, flaws_by_ship: Mapping[str, Sequence[Flaw]], warning: bool) -> list[Problem]:
    """Returns a problem for each of the first few ships at each place in the rule, and counts the other ships."""
    by_place = defaultdict(list)
    for ship, flaws in flaws_by_ship.items():
        for flaw in flaws:
            by_place[flaw.path].append((ship, flaw.message))
    problems = []
    for path, found in by_place.items():
        problems += [Problem(rule.name, path, message, warning) for _, message in found[:_MAX_NAMED_SHIPS]]
        if others := list(dict.fromkeys(ship for ship, _ in found[_MAX_NAMED_SHIPS:])):
            message = f"has a flaw at the same place for {plural(len(others), 'more ship')}: {_some_of(others)}."
            problems.append(Problem(rule.name, path, message, warning))
    return problems


def _some_of(ships: Sequence[str]) -> str:
    return ", ".join([*ships[:10], "and others"] if len(ships) > 10 else ships)


def old_client_warnings(rule: Rule, ships: Iterable[EnrolledShip]) -> list[Problem]:
    """Returns a warning if some ships' clients cannot run the rule. It is no error, as ships upgrade one by one."""
    needed = required_level(rule)
    behind = {ship.id: ship.client_level for ship in ships if ship.client_level and ship.client_level < needed}
    if not behind:
        return []
    lacking = ", ".join(missing_features(rule, min(behind.values())))
    message = f"needs a newer client on {_some_of(list(behind))}, for {lacking}. Until then a ship keeps what it ran."
    return [Problem(rule.name, (), message, warning=True)]
