"""What `follows` and `references` refuse, the parent chains that they make, and what a parent's new filter loads."""

from dataclasses import replace

import pytest
from pydantic import ValidationError

from hawser.core.base.errors import UnfitTableError
from hawser.core.rows.schema import ForeignKey, TableName
from hawser.core.rules.checks import check_on_shore, check_overlap
from hawser.core.rules.filters import conditions
from hawser.core.rules.related.chain import resolve_chains
from hawser.core.rules.related.checks import MAX_DEPTH, ambiguous_parent_problems, family_problems, reference_notices
from hawser.core.rules.related.parents import bind_parents
from hawser.core.rules.versions import BoundVersion, required_load
from tests.unit.core.rules.family import BY_SHIP, TABLES, child, family, stored
from tests.unit.samples import BOTH, table

UP, OPEN = {"direction": "up"}, {"state": 1}
WINDOW = {"dataset_window": {"column": "due", "days": 30}}
DATED_UNIT = {"unit": replace(table("unit", id="int", vessel="int", due="datetime"), indexed=("due",))}


def follows(column, rule):
    return {"follows": {"column": column, "rule": rule}}


def refusals(rules):
    """Returns what the shore says of the rules, which it checks alone and then together."""
    problems = [problem for own in rules.values() for problem in check_on_shore(*own)] or family_problems(stored(rules))
    return [str(problem) for problem in problems]


def test_a_family_whose_rules_differ_in_direction_priority_and_ships_is_accepted():
    job = BOTH | {"nodes": ["a", "b"], "references": {"person": "refuse"}}
    assert refusals(family(job=job, step=UP | {"priority": "low", "nodes": ["a"]})) == []


@pytest.mark.parametrize("names", [{}, {"column": "unit", "columns": ["unit"]}, {"columns": []}])
def test_follows_needs_either_column_or_columns(names):
    with pytest.raises(ValidationError, match="needs either column or columns"):
        family(job={"follows": {"rule": "unit", **names}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (follows("unti", "unit"), 'has "unti" under follows, but does not list it. Did you mean "unit"?'),
        ({"columns": ["id", "note"]}, 'has "unit" under follows, but does not list it. List it under columns.'),
        (
            {"columns": ["id", {"ship": "unit", "shore": "unit", "transform": {"map": {"1": "2"}}}]},
            'has "unit" under follows, and transforms it. Remove the transform.',
        ),
        (
            follows("note", "unit"),
            "follows note, but fleet.job has no such foreign key. Its foreign keys are on: unit; person.",
        ),
        (
            {"follows": {"columns": ["unit", "person"], "rule": "unit"}},
            "follows unit, person, but fleet.job has no such foreign key. Its foreign keys are on: unit; person.",
        ),
        (follows("unit", "units"), 'follows rule "units", which would not be running. Did you mean "unit"?'),
        (
            follows("unit", "gear"),
            'follows rule "gear", which would not be running. Publish the two together, or retire them together.',
        ),
        (follows("unit", "person"), 'follows rule "person", but unit does not refer to its table, fleet.person.'),
        (UP | {"references": {"person": "refuse"}}, "goes up, so no ship gets its rows. Remove references."),
        (
            {"references": {"persn": "refuse"}},
            'has "persn" under references, but does not list it. Did you mean "person"?',
        ),
        ({"references": {"unit": "id_only"}}, 'has "unit" under both follows and references. Keep one.'),
        (
            {"references": {"note": "id_only"}},
            'has "note" under references, which is in no foreign key of fleet.job. Remove it.',
        ),
    ],
)
def test_a_column_or_a_rule_that_cannot_be_followed_or_referred_to_is_refused(settings, message):
    assert refusals(family(job=settings)) == [f'rule "job" {message}']


def test_a_table_with_no_foreign_key_cannot_follow():
    assert refusals(family({"step": replace(TABLES["step"], foreign_keys=())})) == [
        'rule "step" follows job, but fleet.step has no such foreign key. Add one, or give the rule a filter.'
    ]


def job_referring_to(*referenced):
    key = ForeignKey(TABLES["job"].name, ("unit",), TABLES["unit"].name, referenced)
    return {"job": replace(TABLES["job"], foreign_keys=(key,))}


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        (
            family(job_referring_to("note"), unit={"columns": ["id", "vessel"]}),
            'does not sync "note" as it is, though the foreign key refers to it. List it there.',
        ),
        (
            family(job={"columns": ["id", {"shore": "unit", "value": "$node.vessel"}]}),
            "it is tied to only by fixed values. Follow a column that the ship has.",
        ),
        (
            family(DATED_UNIT, unit=WINDOW),
            "has a dataset_window. A window moves without a write, so no child can follow it. Use a filter.",
        ),
        (family(unit={"nodes": ["a", "b"]}), "runs only on a, b. Give this rule no other nodes."),
        (
            family(unit={"nodes": ["a"]}, job={"nodes": ["a", "b"]}, step={"nodes": ["a"]}),
            "runs only on a. Give this rule no other nodes.",
        ),
        (
            family(unit={"on_leave": "keep"}),
            "has on_leave: keep. A child goes where its parent goes, so give both the same.",
        ),
    ],
)
def test_a_parent_whose_rows_a_child_could_not_stay_with_is_refused(rules, reason):
    assert refusals(rules) == [f'rule "job" follows rule "unit", which {reason}']


@pytest.mark.parametrize(
    ("key", "unique", "is_refused"),
    [(("ID",), (), False), (("note",), (("id",),), False), (("id", "vessel"), (), True), ((), (("note",),), True)],
)
def test_a_foreign_key_that_several_parent_rows_could_match_cannot_be_followed(key, unique, is_refused):
    unit = replace(TABLES["unit"], key=key, unique_keys=unique)
    refusal = (
        'rule "job" follows a foreign key to fleet.unit (id), which is not unique there. A row could have parents on '
        "several ships. Follow a foreign key to a primary key or a unique index."
    )
    problems = ambiguous_parent_problems(*family()["job"], {unit.name: unit})
    assert list(map(str, problems)) == ([refusal] if is_refused else [])


def test_a_table_that_follows_itself_directly_or_through_others_is_refused():
    advice = "which leads back to its own table. Give one of those rules a filter instead."
    tree = {"node": child("node", {"up": "node"})}
    assert refusals(family(tree, node=follows("up", "node"))) == [f'rule "node" follows rule "node", {advice}']
    by_another_rule = family(tree | {"root": tree["node"]}, node=follows("up", "root"))
    assert refusals(by_another_rule) == [f'rule "node" follows rule "root", {advice}']
    cycle = family({"unit": child("unit", {"step": "step"}, vessel="int")}, unit=follows("step", "step"))
    assert [message.endswith(advice) for message in refusals(cycle)] == [True] * 3


def test_a_chain_is_at_most_as_deep_as_mysqls_cascades():
    def levels(count):
        parents = dict(zip((f"t{n}" for n in range(count)), ["unit", *(f"t{n}" for n in range(count))], strict=False))
        tables = {name: child(name, {"up": parent}) for name, parent in parents.items()}
        return family(tables, **{name: follows("up", parent) for name, parent in parents.items()})

    assert refusals(levels(MAX_DEPTH)) == []
    assert refusals(levels(MAX_DEPTH + 1)) == [
        'rule "t15" has more than 15 rules above it. Give one of them a filter instead.'
    ]


def test_rows_go_down_under_a_parent_that_came_up_only_if_the_shore_can_tell_its_ship():
    anonymous, message = UP | {"filter": None}, 'follows rule "unit", whose rows on the shore do not say which ship'
    assert [message in refusal for refusal in refusals(family(unit=anonymous))] == [True, True]
    assert len(refusals(family(unit=UP | {"columns": ["id", "note"]}))) == 2
    fixed = anonymous | {"columns": ["id", {"shore": "vessel", "value": "$node.vessel"}]}
    one_ship = {"nodes": ["a"]}
    for rules in (
        family(unit=UP),
        family(unit=fixed),
        family(unit=anonymous, job=one_ship, step=one_ship),
        family(unit=anonymous, job=UP, step=UP),
    ):
        assert refusals(rules) == []


def test_two_rules_for_one_table_do_not_overlap_if_one_foreign_key_leads_them_to_two_rules():
    def overlaps(settings):
        (one, shore), (other, _) = family()["job"], family(job=settings | {"name": "other"})["job"]
        return bool(check_overlap(one, [other], shore.find))

    assert [overlaps(it) for it in (follows("unit", "spare"), {}, follows("person", "person"))] == [False, True, True]


def test_a_reference_to_a_table_that_follows_another_is_warned_of_unless_the_rules_filter_tests_it():
    def warned_columns(**settings):
        rules = stored(family({"remark": (remark := child("remark", {"step": "step"}))}, remark=settings))
        return [it.message.split('"')[1] for it in reference_notices(["remark"], rules, rules, remark.foreign_keys)]

    assert (warned_columns(), warned_columns(filter={"step": "$node.step"})) == (["step"], [])


def chains(name="step", tables=None, **overrides):
    return resolve_chains(name, stored(family(tables, **overrides)))


def described(chain):
    """Returns each link as its table, the child's columns, the referenced ones, and the columns that it tests."""
    return [
        (link.table.table, *link.columns, *link.referenced, [it.column for it in conditions(link.conditions)])
        for link in chain.links
    ]


def test_a_chain_ends_at_the_last_parent_that_has_a_condition():
    assert described(chains().shore) == [("job", "job", "id", []), ("unit", "unit", "id", ["vessel"])]
    assert described(chains(unit={"filter": None}, job={"filter": OPEN}).shore) == [("job", "job", "id", ["state"])]
    assert chains(unit={"filter": None}).shore.links == chains("unit").shore.links == ()


def test_a_rule_has_no_chain_where_a_rule_above_it_does_not_run():
    rules = stored(family())
    del rules["unit"]
    assert (resolve_chains("job", rules), resolve_chains("step", rules)) == (None, None)


def test_each_end_has_the_chain_in_its_own_names_and_with_the_conditions_that_it_can_check():
    unit = {
        "table": {"ship": "boat.Gear", "shore": "fleet.unit"},
        "columns": [{"ship": "no", "shore": "id"}, {"ship": "hull", "shore": "vessel"}],
        "filter": {"vessel": "$node.vessel", "state": 1, "any": [{"vessel": 1}, {"note": 1}]},
    }
    both = chains("job", unit=unit, job={"columns": ["id", {"ship": "gear", "shore": "unit"}]})
    assert described(both.shore) == [("unit", "unit", "id", ["vessel", "state", "vessel", "note"])]
    assert described(both.ship) == [("Gear", "gear", "no", ["hull"])]
    assert both.folded_on_ship().ship.links[0].table == TableName("boat", "gear")


@pytest.mark.parametrize(
    ("unit", "job", "step", "on_ship", "on_shore"),
    [
        ({}, {}, {}, 0, 2),
        ({}, BOTH, BOTH, 0, 2),
        (BOTH, BOTH, BOTH, 0, 2),
        ({}, BOTH | {"filter": OPEN}, BOTH, 1, 2),
        (BOTH | {"filter": BY_SHIP["filter"] | OPEN}, BOTH, UP, 2, 0),
        (UP, UP, UP, 2, 0),
        (UP, UP, {}, 0, 2),
        (UP, {}, UP, 0, 0),
    ],
)
def test_an_end_looks_up_only_the_parents_that_decide_what_it_sends(unit, job, step, on_ship, on_shore):
    both = chains(unit=unit, job=job, step=step)
    assert (both.ship.tracked, both.shore.tracked) == (on_ship, on_shore)


def test_ships_share_a_group_if_the_attributes_that_the_chain_uses_are_equal():
    chain = chains().shore
    ships = [{"vessel": "1", "id": "a"}, {"id": "b", "vessel": "1"}, {"vessel": "2", "id": "a"}]
    assert [chain.group_name(ship) == chain.group_name(ships[0]) for ship in ships] == [True, True, False]
    assert chain.name == chains(unit={"priority": "low"}).shore.name != chains(unit={"filter": OPEN}).shore.name


def test_a_bound_parent_has_its_key_the_next_parents_and_the_tested_columns():
    job, unit = bind_parents(chains(job={"filter": OPEN}).shore.links, [TABLES["job"], TABLES["unit"]])
    assert [[column.name for column in it.columns] for it in (job, unit)] == [["id", "unit", "state"], ["id", "vessel"]]
    assert (job.own_value((7, 3, 1)), job.parent_value((7, 3, 1)), unit.parent_value((3, 2))) == ((7,), (3,), ())
    test = unit.bind(unit.conditions.parts[0], {"vessel": "2"})
    assert (test.position, list(test.literals)) == (1, [2])


@pytest.mark.parametrize(
    ("job", "unit", "message"),
    [
        (TABLES["job"], table("unit", id="int"), 'fleet.unit has no column "vessel", which is needed to follow "unit"'),
        (table("job", id="int"), TABLES["unit"], 'fleet.job has no column "unit", which is needed to follow "job"'),
        (
            table("job", id="int", unit="varchar(9)"),
            TABLES["unit"],
            "fleet.job refers to fleet.unit by columns of another type",
        ),
    ],
)
def test_tables_that_no_longer_suit_a_chain_are_named(job, unit, message):
    with pytest.raises(UnfitTableError, match=f"^{message}$"):
        bind_parents(chains().shore.links, [job, unit])


def version(name="step", vessel="1", **overrides):
    rules = stored(family(**overrides))
    return BoundVersion(rules[name][0], {"vessel": vessel}, resolve_chains(name, rules))


@pytest.mark.parametrize("direction", ["down", "up"])
@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ({"unit": {"filter": BY_SHIP["filter"] | OPEN}}, {}),
        ({"unit": {"filter": OPEN}}, {"unit": {"filter": {"state": [1, 2]}}}),
        ({}, {"unit": {"filter": None}}),
        ({"job": {"filter": OPEN}}, {}),
        ({}, {"job": {"follows": None}}),
        ({}, {"step": {"follows": None}}),
    ],
)
def test_a_wider_scope_above_a_rule_loads_its_rows_and_a_narrower_one_does_not(narrow, wide, direction):
    narrow, wide = (
        version(**{name: {"direction": direction} | own.get(name, {}) for name in TABLES}) for own in (narrow, wide)
    )
    source = "shore" if direction == "down" else "ship"
    assert (required_load(wide, narrow), required_load(narrow, wide)) == ((source, True, []), None)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (version(), version(vessel="2")),
        (version(), version(job=follows("person", "person"))),
        (version(unit={"filter": OPEN}), version(unit={"filter": None}, job={"filter": OPEN})),
    ],
)
def test_another_attribute_another_parent_or_the_same_condition_on_another_table_loads_rows(one, other):
    assert required_load(one, other).new_rows and required_load(other, one).new_rows


def test_a_change_to_a_parent_that_leaves_its_filter_alone_loads_nothing_below_it():
    changed = version(unit={"priority": "low", "columns": ["id", "vessel"]})
    assert (required_load(changed, version()), required_load(version(), changed)) == (None, None)
