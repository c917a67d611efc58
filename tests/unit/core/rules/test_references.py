"""The author and the approver are told of each foreign key whose row can arrive with the id alone by default."""

from dataclasses import replace

import pytest

from hawser.core.rows.schema import ForeignKey
from hawser.core.rules.related.checks import reference_notices, relation_flaws
from tests.unit.samples import rule, table

CREW, JOB = table("crew", id="int", vessel="int"), table("job", id="int", owner="int")
KEY = ForeignKey(JOB.name, ("owner",), CREW.name, ("id",))
OWN = {"filter": {"vessel": "$node.vessel"}}


def version(name, shore_table, **settings):
    columns = [column.name for column in shore_table.columns]
    fields = {"name": name, "table": str(shore_table.name), "direction": "down", "columns": columns}
    return {name: (rule(**fields | settings), shore_table)}


def notices(uploaded, published):
    return list(reference_notices(uploaded.keys(), published | uploaded, published, [KEY]))


@pytest.mark.parametrize(
    ("crew", "jobs", "warns"),
    [
        (OWN, {}, True),
        ({}, {}, False),
        (OWN, {"references": {"owner": "id_only"}}, False),
        (OWN, {"references": {"OWNER": "refuse"}}, False),
        (OWN, {"follows": {"column": "owner", "rule": "crew"}}, False),
        (OWN, {"columns": ["id"]}, False),
        (OWN, {"direction": "up"}, False),
    ],
)
def test_a_rule_that_states_no_policy_gets_a_warning_if_a_ship_may_lack_the_parent(crew, jobs, warns):
    found = notices(version("jobs", JOB, **jobs), version("crew", CREW, **crew))
    assert [(it.rule, "{owner: id_only}" in it.message) for it in found] == [("jobs", True)] * warns


def test_a_parents_first_filter_gets_the_warning_for_a_rule_that_is_running_already():
    jobs = version("jobs", JOB)
    (found,) = notices(version("crew", CREW, **OWN), jobs | version("crew", CREW))
    assert (found.rule, '"owner" of rule "jobs"' in found.message) == ("crew", True)
    assert notices(version("crew", CREW, **OWN, priority="low"), jobs | version("crew", CREW, **OWN)) == []


def test_a_column_has_only_one_policy_however_it_is_spelt():
    jobs, _ = version("jobs", JOB, references={"owner": "id_only", "Owner": "refuse"})["jobs"]
    ((_, message),) = relation_flaws(jobs, replace(JOB, foreign_keys=(KEY,)))
    assert "twice" in message
