"""Which ships get a row of the shore."""

import pytest

from hawser.core.capture.recipients import FilterGroups, Recipient
from hawser.core.rules.mapping import Mapper, Unavailable
from tests.unit.samples import JOB, plan

ATTRIBUTES = {"a": {"n": "1"}, "b": {"n": "2"}, "c": {"n": "02"}, "unset": {}, "odd": {"n": "two"}}


def recipients(row_filter, hours):
    mapper = Mapper(plan(direction="down", filter=row_filter), JOB, "shore")
    groups = FilterGroups(
        "jobs", mapper, [(Recipient(node, at), values) for at, (node, values) in enumerate(ATTRIBUTES.items())]
    )
    return [member.node for member in groups.recipient_group(groups.selector({})((9, "pump", hours))).members]


@pytest.mark.parametrize(
    ("row_filter", "expected"),
    [
        ({"hours": "$node.n"}, [["a"], ["b", "c"], [], []]),
        ({"hours": ["$node.n", 3]}, [["a"], ["b", "c"], ["a", "b", "c"], []]),
        ({"hours": "$node.n", "id": 8}, [[], [], [], []]),
        ({"not": {"hours": "$node.n"}}, [["b", "c"], ["a"], ["a", "b", "c"], []]),
    ],
)
def test_a_row_goes_to_the_ships_that_select_it_and_never_to_one_with_no_usable_attribute(row_filter, expected):
    assert [recipients(row_filter, hours) for hours in (1, 2, 3, None)] == expected


def test_a_rule_with_no_filter_reaches_every_ship():
    assert recipients(None, 1) == sorted(ATTRIBUTES)


def test_a_row_that_the_filter_cannot_read_goes_to_no_ship():
    assert recipients({"not": {"hours": "$node.n"}}, Unavailable("is lost")) == []
