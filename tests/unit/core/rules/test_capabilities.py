"""The shore offers a ship only what its client can run."""

import json
from contextlib import closing
from importlib.resources import files

import pytest

from hawser.core.rules import capabilities
from hawser.core.rules.capabilities import CLIENT_LEVEL, OfferableVersion, choose_versions, features, required_level
from hawser.core.rules.filters import OPERATORS
from hawser.core.rules.rules import MERGE_KEYS
from hawser.core.rules.versions import CandidateVersion
from ship_agent.storage import queries
from ship_agent.storage.state import Format, ShipState
from tests.samples import FOLDER, protocol_model
from tests.unit.core.capture.test_batching import TABLE, make_plan

RELEASED = json.loads((FOLDER / "client-schemas.json").read_text("utf-8"))
RULE_PATH = "rules.assignments.rule."


@pytest.fixture
def later_features(monkeypatch):
    """Pretends that two existing features need the clients of later releases."""
    monkeypatch.setattr(capabilities, "RULE_FEATURES", {"coalesce": 3, "quota.action: pause_low": 4})


def version(number, active=False, **settings):
    rule = make_plan(**settings).rule
    return OfferableVersion(number, CandidateVersion(rule, TABLE), required_level(rule), active)


def choose(level, published, had=()):
    """Returns the numbers of the chosen versions and the withheld rules, for a ship that had the versions `had`."""
    earlier = {}
    for offer in had:
        earlier.setdefault(offer.candidate.rule.name, []).append(offer)
    by_name = {offer.candidate.rule.name: offer for offer in published}
    chosen, withheld = choose_versions("ship-7", level, by_name, earlier)
    return {name: offer.number for name, offer in chosen.items()}, withheld


def closed_choices(schema):
    """Returns the keys and values that a JSON Schema lists in the places where it accepts no others."""

    entered = []

    def walk(part, path):
        if "$ref" in part and part["$ref"] not in entered:
            entered.append(part["$ref"])
            yield from walk(schema["$defs"][part["$ref"].rpartition("/")[2]], path)
            entered.pop()
        for key, inner in part.get("properties", {}).items():
            if part.get("additionalProperties") is False:
                yield f"{path}.{key}"[1:]
            yield from walk(inner, f"{path}.{key}")
        yield from (f"{path}: {value}"[1:] for value in (*part.get("enum", ()), *filter(None, [part.get("const")])))
        inners = (
            *part.get("anyOf", ()),
            *part.get("prefixItems", ()),
            part.get("items"),
            part.get("additionalProperties"),
        )
        for inner in inners:
            if isinstance(inner, dict):
                yield from walk(inner, path)

    return set(walk(schema, ""))


def test_whatever_the_released_client_would_refuse_is_a_rule_feature_with_a_level():
    """If this fails for a new rule key or value, give it a level in RULE_FEATURES.

    If it is not part of a rule, send it only to the clients whose level is high enough.
    """
    unknown = {f"filter: {operator}" for operator in OPERATORS if operator not in RELEASED["filter operators"]}
    for name in ("News", "Receipt", "Acknowledgement", "Identity"):
        model, released = protocol_model(name), closed_choices(RELEASED[name])
        closed = {word.rpartition(": ")[0] or word.rpartition(".")[0] for word in released}
        for word in closed_choices(model.model_json_schema()) - released:
            if (word.rpartition(": ")[0] or word.rpartition(".")[0]) in closed:
                unknown.add(word.removeprefix(RULE_PATH))
    # The merge keys are never sent to a ship, so they need no level.
    assert {word for word in unknown if word.partition(": ")[0].removeprefix("conflict.") not in MERGE_KEYS} == set(
        capabilities.RULE_FEATURES
    )
    assert all(1 < level <= CLIENT_LEVEL for level in capabilities.RULE_FEATURES.values())


def test_a_ship_is_sent_no_key_that_only_the_shore_reads():
    policy = {"merge": "none", "additive": ["hours"], "absolute": ["pay"], "together": [["title", "due"]]}
    rule = make_plan(direction="both", conflict={"strategy": "shore_wins"} | policy).rule
    assert rule.for_ship().model_dump(exclude_defaults=True)["conflict"] == {"strategy": "shore_wins"}
    assert (set(policy), capabilities.required_level(rule)) == (set(MERGE_KEYS), 1)


def test_features_are_spelled_as_the_released_schemas_keys_and_values_are():
    words = closed_choices(RELEASED["News"])
    rule = make_plan(
        quota={"warn": 1, "action": "pause_low"}, columns=[{"ship": "a", "shore": "b", "transform": {"trim": True}}]
    ).rule
    for feature in ("priority: low", "quota.action: pause_low", "columns.transform.trim"):
        assert (RULE_PATH + feature in words, feature in features(rule)) == (True, True)
    assert "governance.settings.quota.action: block" in words


def test_the_clients_level_is_the_format_of_its_state(tmp_path):
    with closing(ShipState(tmp_path, create=True)) as state:
        assert (
            state.get(Format).version
            == CLIENT_LEVEL
            == len(list(files("ship_agent.storage").joinpath("migrations").iterdir()))
        )


def test_a_filter_counts_by_its_operators_and_not_by_its_columns_or_values():
    used = features(make_plan(filter={"any": [{"coalesce": {"ge": 1}}, {"n": ["a", "b"]}]}).rule)
    assert {each for each in used if "filter" in each or "coalesce" in each} == {"filter: ge", "filter: in"}


@pytest.mark.usefixtures("later_features")
@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ({}, 1),
        ({"coalesce": False}, 1),
        ({"coalesce": True}, 3),
        ({"quota": {"warn": 1, "action": "refuse_rules"}}, 1),
        ({"coalesce": True, "quota": {"warn": 1, "action": "pause_low"}}, 4),
    ],
)
def test_a_rule_needs_the_highest_level_of_the_features_that_it_uses(settings, level):
    assert required_level(make_plan(**settings).rule) == level


@pytest.mark.usefixtures("later_features")
class TestChoosingVersions:
    def test_a_client_that_is_new_enough_gets_the_published_version(self):
        assert choose(3, [version(2, coalesce=True)], [version(1, active=True)]) == ({"r": 2}, {})

    def test_an_older_client_keeps_its_version_and_gets_the_other_rules(self):
        published = [version(2, coalesce=True), version(1, name="s", direction="down")]
        chosen, withheld = choose(2, published, [version(1, active=True)])
        assert (chosen, withheld.keys()) == ({"r": 1, "s": 1}, {"r"})
        assert list(map(str, withheld["r"].problems)) == [
            'rule "r" needs a newer client on ship-7, for coalesce. Upgrade that ship.'
        ]

    def test_only_the_features_that_the_client_lacks_are_named(self):
        published = [version(1, coalesce=True, quota={"warn": 1, "action": "pause_low"})]
        assert choose(1, published)[1]["r"].features == ["coalesce", "quota.action: pause_low"]
        assert choose(3, published)[1]["r"].features == ["quota.action: pause_low"]

    def test_a_ship_that_never_had_the_rule_does_not_start_it(self):
        assert choose(1, [version(2, coalesce=True)])[0] == {}

    def test_a_ship_keeps_the_last_version_that_it_was_offered_though_it_has_not_answered(self):
        assert choose(1, [version(3, coalesce=True)], [version(2), version(1, active=True)])[0] == {"r": 2}

    def test_a_client_that_was_rolled_back_returns_to_the_version_that_it_runs(self):
        had = [version(2, coalesce=True), version(1, active=True)]
        assert choose(1, [version(3, coalesce=True)], had)[0] == {"r": 1}

    def test_a_rule_that_could_handle_the_same_rows_as_a_kept_version_waits_too(self):
        published = [version(2, coalesce=True, filter={"n": 1}), version(1, name="s", filter={"n": 2})]
        chosen, withheld = choose(1, published, [version(1, active=True)])
        assert (chosen, withheld["s"].features) == ({"r": 1}, ["coalesce"])
        assert 'same rows as version 1 of rule "r"' in str(withheld["s"].problems[0])
        assert choose(1, published, [version(1, active=True, filter={"n": 3})])[0] == {"r": 1, "s": 1}

    def test_the_version_that_a_waiting_rule_keeps_can_make_a_third_rule_wait(self):
        names = {"r": {"coalesce": True, "filter": {"n": 1}}, "s": {"filter": {"n": 2}}, "t": {"filter": {"n": 3}}}
        published = [version(2, name=name, **settings) for name, settings in names.items()]
        had = [version(1, True, name=name, filter={"n": n}) for name, n in (("r", 2), ("s", 3), ("t", 4))]
        chosen, withheld = choose(1, published, had)
        assert (chosen, withheld.keys()) == (dict.fromkeys(names, 1), names.keys())

    def test_a_version_that_the_ship_runs_is_not_taken_from_it(self):
        had = [version(1, active=True), version(1, active=True, name="s", filter={"n": 2})]
        assert choose(1, [version(2, coalesce=True, filter={"n": 1}), had[1]], had)[0] == {"r": 1, "s": 1}


@pytest.mark.usefixtures("later_features")
def test_a_state_that_holds_a_later_feature_cannot_be_opened_by_a_release_that_lacks_it(tmp_path):
    with closing(ShipState(tmp_path, create=True)) as state:
        state.put_assignment(make_plan().assignment)
        assert state.get(Format).admits(CLIENT_LEVEL, reader=1)
        assert "coalesce" not in queries.get_assignment(state, 1)
        state.put_assignment(make_plan(coalesce=True).assignment.model_copy(update={"id": 2}))
        assert [state.get(Format).admits(CLIENT_LEVEL, reader) for reader in (1, 2, 3)] == [False, False, True]
