"""What a new version of a rule loads, and what its author is told."""

import pytest

from hawser.core.rules.versions import BoundVersion, consequences, differences, required_load
from tests.unit.samples import BOTH, LISTED, rule


def window(days, **more):
    return {"dataset_window": {"column": "due", "days": days, **more}}


@pytest.mark.parametrize(
    ("settings", "source"),
    [
        ({}, "ship"),
        ({"direction": "down"}, "shore"),
        (BOTH | {"initial_load": "ship"}, "ship"),
        ({"initial_load": "none"}, None),
    ],
)
def test_a_first_version_loads_from_its_source(settings, source):
    assert required_load(BoundVersion(rule(**settings)), None) == (source and (source, True, []))


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ({"filter": {"title": "a"}}, {}),
        ({"filter": {"title": "a"}}, {"filter": {"TITLE": ["a", "b"]}}),
        ({"filter": {"title": "a", "hours": 1}}, {"filter": {"hours": 1}}),
        (window(30), window(60)),
        (window(30), {}),
        (window(30, boundary="exclusive"), window(30)),
    ],
)
def test_a_wider_version_loads_rows_and_a_narrower_one_does_not(narrow, wide):
    narrow, wide = BoundVersion(rule(**narrow)), BoundVersion(rule(**wide))
    assert (required_load(wide, narrow), required_load(narrow, wide)) == (("ship", True, []), None)


def test_a_filter_that_excludes_fewer_values_loads_rows():
    more, fewer = (BoundVersion(rule(filter={"not": {"title": values}})) for values in (["a", "b"], ["a"]))
    assert required_load(fewer, more).new_rows


def test_a_new_column_is_filled_and_a_dropped_one_needs_nothing():
    short, long = BoundVersion(rule()), BoundVersion(rule(columns=[*LISTED, "due"]))
    assert (required_load(long, short), required_load(short, long)) == (("ship", False, ["due"]), None)


def test_a_changed_attribute_loads_the_rows_that_it_now_selects():
    before, after = (BoundVersion(rule(filter={"title": "$node.imo"}), {"imo": imo}) for imo in ("9001", "9002"))
    assert (required_load(before, before), required_load(after, before)) == (None, ("ship", True, []))


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ({}, {"priority": "high"}, "Loads nothing."),
        ({"nodes": ["a"]}, {}, "Loads its rows on the nodes that it adds."),
        ({}, {"filter": {"hours": 1}}, "They are not deleted"),
        ({}, window(30, on_slide="delete"), "are DELETED there"),
        ({}, {"direction": "down"}, "Loads the shore's rows of fleet.job"),
    ],
)
def test_a_dry_run_says_what_becomes_of_the_rows_that_exist(old, new, told):
    assert told in " ".join(consequences(rule(**old), rule(**new)))


def test_the_differences_name_each_setting_and_column_and_can_hide_a_filters_values():
    old, new = rule(), rule(priority="high", columns=["id", "title", "due"], filter={"title": "secret"})
    assert sorted(differences(old, new, literals=False)) == [
        "+ column due",
        "- column hours",
        "~ filter",
        "~ priority: normal -> high",
    ]
