"""`hawser rules draft` writes a valid rule file for a schema, and explains what it leaves out."""

from dataclasses import replace

import pytest

from hawser.core.base.errors import InvalidInputError
from hawser.core.operator.drafting.context import DraftContext, DraftSchema
from hawser.core.operator.drafting.rule_file import draft_rule_file
from hawser.core.operator.drafting.table_choice import choose_tables
from hawser.core.operator.publishing import DraftRequest
from hawser.core.rows.schema import TableName
from hawser.core.rules.rulefile import RuleSource
from hawser.core.rules.sensitive import SensitivePolicy
from tests.unit.samples import JOB, column, table

VISIBLE = [TableName("fleet", "job"), TableName("fleet", "crew"), TableName("office", "job")]


def drafted(*tables, has_rows=False, ships=(), only=None, shore=None, **options):
    """Returns the draft for the tables, or for `only` those named, and the rules that its text reads back as."""
    by_name = {each.name: each for each in tables}
    context = DraftContext(by_name if has_rows else (), {ship: {} for ship in ships}, [], [], SensitivePolicy())
    chosen = [name for name in by_name if only is None or name.table in only]
    schema = DraftSchema(DraftRequest(tables=["fleet"], **options), chosen, by_name)
    result = draft_rule_file(schema, context._replace(**shore or {}))
    return result, RuleSource.read("draft.yaml", result.text.encode()).rules


def test_rules_go_down_if_the_shore_has_rows_and_else_up():
    assert [drafted(JOB, has_rows=has_rows)[1][0].direction for has_rows in (True, False)] == ["down", "up"]


def test_sensitive_binary_and_generated_columns_are_commented_out_and_long_text_is_kept():
    crew = table("crew", id="int", password="char(9)", pwdHash="char(9)", photo="blob", notes="mediumtext")
    more = column("int", "age", generated=True), column("blob", "scan", required=True)
    result, (rule,) = drafted(replace(crew, columns=(*crew.columns, *more)))
    assert ([item.shore for item in rule.columns], rule.sensitive) == (["id", "notes", "scan"], ())
    assert (result.text.count("# - "), result.text.count("APPROVE")) == (4, 1)


def test_names_that_yaml_would_take_for_something_else_read_back_as_they_are():
    names = ["null", "007", "a: b", "#x", "- y", "船名", "two\nlines"]
    odd = replace(table(id="int", **dict.fromkeys(names, "int")), name=TableName("my.fleet", "a`b c"))
    (rule,) = drafted(odd)[1]
    assert (rule.shore_table, [item.shore for item in rule.columns]) == (odd.name, ["id", *names])


@pytest.mark.parametrize(("fault", "why"), [({"key": ()}, "no primary key"), ({"engine": "MyISAM"}, "MyISAM")])
def test_a_table_that_cannot_be_synced_is_left_out_with_the_reason(fault, why):
    result, rules = drafted(JOB, replace(table("log", id="int"), **fault))
    assert ([rule.name for rule in rules], why in result.left_out["fleet.log"]) == (["job"], True)


def test_an_auto_increment_key_goes_up_from_a_single_ship_and_is_interleaved_for_two():
    auto_keyed = replace(JOB, columns=(column("int", "id", auto_increment=True),))
    assert drafted(auto_keyed, ships=["a"])[1][0].nodes == ("a",)
    assert drafted(auto_keyed, ships=["a", "b"])[1][0].keys == "interleaved"


def test_parents_come_before_their_children():
    assert [rule.name for rule in drafted(replace(table("a", id="int"), parents=(JOB.name,)), JOB)[1]] == ["job", "a"]


def test_a_table_is_chosen_once_by_its_name_or_its_database():
    assert list(map(str, choose_tables(["CREW", "fleet.*"], VISIBLE))) == ["fleet.crew", "fleet.job"]


@pytest.mark.parametrize(("wanted", "advice"), [("job", "Name its database"), ("fleet.crow", 'mean "fleet.crew"')])
def test_an_ambiguous_or_unknown_table_is_refused_with_advice(wanted, advice):
    with pytest.raises(InvalidInputError, match=advice):
        choose_tables([wanted], VISIBLE)
