"""Decides which rule versions a ship's client can run, so that the shore offers the ship no others.

Each rule feature needs a client level, and a client reports its level in each poll. The level rises with each migration
of the ship's state, and a release that teaches the client a new rule feature adds such a migration. Release 0.1.0
reports no level, and has level 1.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import JsonValue

from hawser.core.base.errors import Problem
from hawser.core.rules.checks import check_overlap
from hawser.core.rules.filters import conditions
from hawser.core.rules.rules import Rule
from hawser.core.rules.versions import CandidateVersion

FIRST_LEVEL = 1
CLIENT_LEVEL = 5
"""The level of this release's ship client."""

RULE_FEATURES: dict[str, int] = {
    "follows": 5,
    "references": 5,
    "key": 5,
    "keys": 5,
}
"""The level that each feature needs, unless release 0.1.0 has it. Features are spelled as `features` returns them."""


def features(rule: Rule) -> set[str]:
    """Returns the features that a rule uses: keys ("quota.warn"), values ("priority: low"), operators ("filter: in").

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
    """Returns the rule's features that a client of this level lacks."""
    return sorted(feature for feature in features(rule) if RULE_FEATURES.get(feature, FIRST_LEVEL) > level)


def required_level(rule: Rule) -> int:
    return max(RULE_FEATURES.get(feature, FIRST_LEVEL) for feature in features(rule))


class OfferableVersion(NamedTuple):
    """A rule version that the shore could offer to a node."""

    number: int
    candidate: CandidateVersion
    level: int
    """The client level that the version needs."""
    active: bool = False
    """Whether the node runs this version now."""


class Withheld(NamedTuple):
    """The reason why a node is not offered a rule's published version."""

    features: list[str]
    """The features that the node's client lacks."""
    problems: list[Problem]


class VersionChoice(NamedTuple):
    """The versions that a node should run, and the published versions that are withheld from it, both by rule name."""

    chosen: dict[str, OfferableVersion]
    withheld: dict[str, Withheld]


def choose_versions(
    node: str, level: int, published: Mapping[str, OfferableVersion], earlier: Mapping[str, Sequence[OfferableVersion]]
) -> VersionChoice:
    """Chooses the version of each published rule that a node with a client of this level should run.

    `earlier` holds the versions that the node runs or was last offered, newest first. In place of a withheld version,
    the node keeps one of those. The published rules were only checked against each other, so a rule that could handle
    the same row as a kept version is withheld too.
    """
    chosen = dict(published)
    withheld: dict[str, Withheld] = {}
    to_withhold = {
        name: _too_new(node, level, name, version) for name, version in published.items() if version.level > level
    }
    while to_withhold:
        name, why = to_withhold.popitem()
        withheld[name] = why
        number = chosen.pop(name).number
        kept = next((old for old in earlier.get(name, ()) if old.level <= level and old.number != number), None)
        if kept is None:
            continue
        for other, version in chosen.items():
            if other not in withheld and other not in to_withhold and _overlaps(version, kept, earlier.get(other, ())):
                message = (
                    f'could handle the same rows as version {kept.number} of rule "{name}", which {node} keeps '
                    f"until it has a newer client, for {', '.join(why.features)}. Upgrade that ship."
                )
                to_withhold[other] = Withheld(why.features, [Problem(other, (), message)])
        chosen[name] = kept
    return VersionChoice(chosen, withheld)


def _too_new(node: str, level: int, name: str, version: OfferableVersion) -> Withheld:
    lacking = missing_features(version.candidate.rule, level)
    message = f"needs a newer client on {node}, for {', '.join(lacking)}. Upgrade that ship."
    return Withheld(lacking, [Problem(name, (), message)])


def _overlaps(version: OfferableVersion, kept: OfferableVersion, earlier: Sequence[OfferableVersion]) -> bool:
    """Returns whether `version` must be withheld because of `kept`. A version that the node runs is never withheld."""
    if any(old.active and old.number == version.number for old in earlier):
        return False
    return bool(check_overlap(version.candidate.rule, [kept.candidate.rule], version.candidate.find_column))
