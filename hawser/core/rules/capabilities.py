"""What each release of the ship client can run, so that the shore offers a ship nothing else.

A client names its level in each poll. The level rises with each migration of the ship's state, and a release that
teaches the client a new rule feature adds such a migration. Release 0.1.0 names no level, and has level 1.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from hawser.core.base.errors import Problem
from hawser.core.rules.checks import check_overlap
from hawser.core.rules.filters import conditions
from hawser.core.rules.rules import Rule
from hawser.core.rules.versions import Candidate

FIRST_LEVEL = 1
CLIENT_LEVEL = 4

RULE_FEATURES: dict[str, int] = {}
"""The level that each feature needs, unless release 0.1.0 has it. `features` says how they are spelled."""


def features(rule: Rule) -> set[str]:
    """Names what a rule uses: keys such as "quota.warn", values such as "priority: low", and "filter: in".

    A key that has its default is not sent to the ship, so it does not count.
    """

    def walk(path: str, value: JsonValue) -> Iterator[str]:
        yield path
        if isinstance(value, dict):
            for key, item in value.items():
                yield from walk(f"{path}.{key}", item)
        elif isinstance(value, list):
            for item in value:
                yield from walk(path, item)
        elif isinstance(value, str):
            yield f"{path}: {value}"

    written = rule.for_ship().model_dump(mode="json", exclude_defaults=True, exclude={"filter"})
    operators = {f"filter: {condition.operator}" for condition in conditions(rule.row_filter)}
    return operators | {feature for key, value in written.items() for feature in walk(key, value)}


def missing_features(rule: Rule, level: int) -> list[str]:
    return sorted(feature for feature in features(rule) if RULE_FEATURES.get(feature, FIRST_LEVEL) > level)


def required_level(rule: Rule) -> int:
    return max(RULE_FEATURES.get(feature, FIRST_LEVEL) for feature in features(rule))


class OfferableVersion(NamedTuple):
    number: int
    candidate: Candidate
    level: int
    """Its `required_level`."""
    active: bool = False
    """The node runs it."""


class Withheld(NamedTuple):
    """Why a node is not offered a rule's published version."""

    features: list[str]
    """Those that its client lacks."""
    problems: list[Problem]


def choose_versions(
    node: str, level: int, published: Mapping[str, OfferableVersion], had: Mapping[str, Sequence[OfferableVersion]]
) -> tuple[dict[str, OfferableVersion], dict[str, Withheld]]:
    """Gives the versions that a node should run, and the published ones that are withheld from it, both by rule.

    `had` holds the versions that it runs or was last offered, newest first. In place of a withheld version it keeps
    one of those. The published rules were only checked against each other, so one that could handle the same row as a
    kept version is withheld too.
    """
    chosen, withheld = dict(published), dict[str, Withheld]()
    due = {}
    for name, version in published.items():
        if version.level > level:
            lacking = missing_features(version.candidate.rule, level)
            message = f"needs a newer client on {node}, for {', '.join(lacking)}. Upgrade that ship."
            due[name] = Withheld(lacking, [Problem(name, (), message)])
    while due:
        name, why = due.popitem()
        withheld[name], number = why, chosen.pop(name).number
        kept = next((each for each in had.get(name, ()) if each.level <= level and each.number != number), None)
        if kept is None:
            continue
        for other, version in chosen.items():
            if other not in withheld and other not in due and _clashes(version, kept, had.get(other, ())):
                message = (
                    f'could handle the same rows as version {kept.number} of rule "{name}", which {node} keeps '
                    f"until it has a newer client, for {', '.join(why.features)}. Upgrade that ship."
                )
                due[other] = Withheld(why.features, [Problem(other, (), message)])
        chosen[name] = kept
    return chosen, withheld


def _clashes(version: OfferableVersion, kept: OfferableVersion, had: Sequence[OfferableVersion]) -> bool:
    """A version that the node already runs is never taken from it."""
    runs = any(each.active and each.number == version.number for each in had)
    return not runs and bool(
        check_overlap(version.candidate.rule, [kept.candidate.rule], version.candidate.find_column)
    )
