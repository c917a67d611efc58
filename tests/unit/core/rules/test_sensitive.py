"""Which columns are sensitive, and what a rule must say to list one."""

import pytest

from hawser.core.rows.schema import TableName
from hawser.core.rules.sensitive import SensitivePolicy
from tests.unit.samples import plan, rule, table

CREW = TableName("fleet", "crew")


@pytest.mark.parametrize(
    ("sensitive", "harmless"),
    [("PasswordHash", "passage"), ("stripeApiKey", "rapid_key"), ("ID-CARD", "paidCard"), ("船员护照号", "船员")],
)
def test_a_name_that_holds_a_pattern_is_sensitive_in_any_spelling(sensitive, harmless):
    assert (SensitivePolicy().is_sensitive(CREW, sensitive), SensitivePolicy().is_sensitive(CREW, harmless)) == (
        True,
        False,
    )


def test_a_listed_column_is_sensitive_in_the_tables_that_its_entry_names():
    entries = ("pay", "crew.PAY", "fleet.crew.pay", "job.pay", "office.crew.pay")
    assert [SensitivePolicy(columns=[entry]).is_sensitive(CREW, "pay") for entry in entries] == [
        True,
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "item", ["passport", {"ship": "passport", "shore": "doc"}, {"ship": "doc", "shore": "passport"}]
)
def test_a_rule_must_name_a_column_that_is_sensitive_on_either_end(item):
    (problem,) = SensitivePolicy().problems(rule(columns=["id", item]))
    assert (problem.path, 'lists "passport"' in problem.message) == (("columns", 1), True)
    assert list(SensitivePolicy().problems(rule(columns=["id", item], sensitive=["PASSPORT"]))) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sensitive": ["titel"]}, 'Did you mean "title"?'),
        ({"columns": ["id", "due"], "sensitive": ["due"], "business_time": "due"}, "which the status shows"),
    ],
)
def test_a_column_that_would_not_be_masked_cannot_be_called_sensitive(settings, message):
    (problem,) = SensitivePolicy().problems(rule(**settings))
    assert message in problem.message


def test_a_column_with_a_fixed_value_can_be_sensitive_in_a_rule_with_no_business_time():
    fixed = rule(direction="up", columns=["id", {"shore": "title", "value": "x"}], sensitive=["title"])
    assert list(SensitivePolicy().problems(fixed)) == []


def test_a_sensitive_part_of_a_key_is_masked():
    crew = table(key=("id", "passport"), id="int", passport="char(9)")
    assert plan(crew, columns=["passport", "id"], sensitive=["passport"]).display_key((7, "E1234")) == "7,••••"
