"""`hawser rules draft` divides a schema by ship, along its foreign keys."""

from dataclasses import replace
from random import Random

import pytest

from hawser.core.base.errors import InvalidInputError
from hawser.core.operator.ownership import sharing_warnings
from hawser.core.rows.schema import ForeignKey, Table, TableName, Trigger
from hawser.core.rules.related.checks import family_problems
from hawser.core.rules.rulefile import RuleSource
from hawser.core.rules.versions import CandidateVersion
from tests.unit.core.operator.test_drafting import drafted
from tests.unit.samples import column


def schema(**definitions):
    """Returns tables with an AUTO_INCREMENT `id`, each from its other columns, such as "title:text job_id>job".

    A column is a BIGINT unless a type follows `:`, and NOT NULL unless `?` ends it. `>` names the parent of a foreign
    key, and `>>` that of one that cascades.
    """
    columns, keys = {}, []
    for name, text in definitions.items():
        own = TableName("fleet", name)
        columns[own] = [column("bigint", "id", auto_increment=True, nullable=False)]
        for word in text.split():
            head, *_, parent = word.rstrip("?").split(">") if ">" in word else (word.rstrip("?"), None)
            title, _, kind = head.partition(":")
            columns[own].append(column(kind or "bigint", title, nullable="?" in word, required="?" not in word))
            if parent:
                action = "CASCADE" if ">>" in word else "RESTRICT"
                keys.append(ForeignKey(own, (title,), TableName("fleet", parent), ("id",), action))
    return [
        Table(
            name,
            tuple(own),
            ("id",),
            foreign_keys=tuple(key for key in keys if key.child == name),
            referrers=tuple(key for key in keys if key.parent == name),
            parents=tuple({key.parent: 1 for key in keys if key.child == name}),
            deleted_with=tuple(key.parent for key in keys if key.child == name and key.acts_on_delete),
        )
        for name, own in columns.items()
    ]


def scopes(rules):
    """Returns each rule's filter, or the column and the rule that it follows, or None."""
    written = {rule.name: rule.as_written() for rule in rules}
    return {
        name: rule.get("filter") or (rule.get("follows") and tuple(rule["follows"].values()))
        for name, rule in written.items()
    }


OWN = {"vessel_id": "$node.vessel_id"}
APPLICATION = schema(
    vessel="name:varchar(80)",
    account="login:varchar(80) password:varchar(128)",
    sailor="vessel_id>vessel? passport_no:varchar(20)?",
    article="name:varchar(80) checked_by>sailor?",
    machine="vessel_id>vessel running_hours parent_id>machine?",
    job="lead_id>sailor? machine_id>machine notes:longtext? updated_at:datetime",
    job_note="author_id>sailor job_id>job",
    job_item="job_id>>job article_id>article qty",
    photo="job_id>>job content:longblob",
    stock="vessel_id>vessel article_id>article quantity min_quantity",
    job_log="job_id vessel_id",
    django_migrations="name:varchar(80)",
)


@pytest.mark.parametrize(
    "options",
    [{}, {"ship_table": " VESSEL"}]
    + [{"ship_columns": [name]} for name in ("Vessel_ID", "vessel.id", "fleet.machine.vessel_id")],
)
def test_an_application_is_divided_by_ship_along_its_foreign_keys(options):
    result, rules = drafted(*APPLICATION, has_rows=True, ships=["a", "b"], **options)
    assert scopes(rules) == {
        "vessel": {"id": "$node.vessel_id"},
        "article": None,
        **dict.fromkeys(["sailor", "machine", "stock", "job_log"], OWN),
        "job": ("machine_id", "machine"),
        **dict.fromkeys(["job_note", "job_item", "photo"], ("job_id", "job")),
    }
    by_name = {rule.name: rule.as_written() for rule in rules}
    assert {name for name, rule in by_name.items() if rule["direction"] == "down"} == {"vessel", "article"}
    assert all(rule.keys == "interleaved" for rule in rules if rule.two_way)
    assert {name: list(rule["references"]) for name, rule in by_name.items() if "references" in rule} == {
        "article": ["checked_by"],
        "machine": ["parent_id"],
        "job": ["lead_id"],
        "job_note": ["author_id"],
    }
    assert {rule.name for rule in rules if rule.allow_cascade} == {"job_item", "photo"}
    assert {rule.name: rule.policy.additive for rule in rules if rule.policy.additive} == {"stock": ("quantity",)}
    assert {name for rule in rules for name in rule.policy.absolute or ()} == {"running_hours", "qty", "min_quantity"}
    assert ("notes" in by_name["job"]["columns"], "content" in by_name["photo"]["columns"]) == (True, True)
    assert (by_name["sailor"]["columns"], [rule for rule in rules if rule.sensitive]) == (["id", "vessel_id"], [])
    assert result.left_out.keys() == {"fleet.account", "fleet.django_migrations"}
    assert "cannot work without password" in result.left_out["fleet.account"]
    assert result.commands == [
        *(f"hawser nodes set {ship} --attr vessel_id=VALUE" for ship in "ab"),
        *(f"hawser nodes keys {site}" for site in ("shore", "a", "b")),
    ]


def test_a_rule_that_is_left_out_is_valid_once_its_comment_signs_are_removed():
    text = drafted(*APPLICATION)[0].text
    entry = text[text.index("  # - name: account") :].partition("\n\n")[0]
    uncommented = "\n".join(line.replace("# ", "", 1) for line in entry.splitlines())
    (rule,) = RuleSource.read("draft.yaml", f"rules:\n{uncommented}".encode()).rules
    assert [item.shore for item in rule.columns] == ["id", "login"]


def test_a_draft_that_finds_no_ship_says_that_every_ship_gets_every_row():
    tables = schema(unit="name:text", pump="hull>unit")
    assert "every ship gets every row" in drafted(*tables, has_rows=True)[0].text
    assert "every row" not in drafted(*tables, has_rows=True, shared=True)[0].text
    expected = {"unit": {"id": "$node.hull"}, "pump": {"hull": "$node.hull"}}
    assert (
        scopes(drafted(*tables, ship_table="unit")[1]) == scopes(drafted(*tables, ship_columns=["hull"])[1]) == expected
    )
    assert set(scopes(drafted(*APPLICATION, shared=True)[1]).values()) == {None}


def test_a_text_column_that_holds_the_nodes_names_needs_no_attribute():
    (report,) = schema(report="vessel:varchar(20)")
    assert scopes(drafted(report)[1]) == {"report": {"vessel": "$node.vessel"}}
    result, rules = drafted(report, shore={"holds_ship_names": True})
    assert (scopes(rules), "nodes set" in result.text) == ({"report": {"vessel": "$node.id"}}, False)


def test_a_row_between_two_ships_goes_to_both():
    _, rules = drafted(*schema(ships="", transfer="from_id>ships to_id>ships", tank="ship_id>ships"))
    assert scopes(rules)["transfer"] == {"any": [{"from_id": "$node.ship_id"}, {"to_id": "$node.ship_id"}]}


def test_a_table_whose_ship_is_unclear_is_left_out_with_all_that_follow_it():
    tables = schema(
        vessels="",
        work_orders="vessel_id",
        lines="work_order_id",
        line_notes="line_id>lines",
        comments="commentable_id commentable_type:text",
        logins="vessel_id token:text",
        login_events="login_id>logins",
    )
    result, rules = drafted(*tables)
    assert scopes(rules) == {"vessels": {"id": "$node.vessel_id"}, "work_orders": OWN}
    assert ("no foreign key" in result.left_out["fleet.lines"], len(result.left_out)) == (True, 5)


def test_a_child_alone_follows_its_parents_published_rule_and_is_otherwise_refused():
    with pytest.raises(InvalidInputError, match="its rows follow those of"):
        drafted(*APPLICATION, only=["photo"])
    published = [rule.model_copy(update={"name": "jobs"}) for rule in drafted(*APPLICATION)[1] if rule.name == "job"]
    assert scopes(drafted(*APPLICATION, only=["photo"], shore={"rules": published})[1]) == {"photo": ("job_id", "jobs")}


def test_a_log_that_a_trigger_fills_is_left_to_each_site_and_another_of_its_targets_is_marked():
    job, log, stock = (TableName("fleet", name) for name in ("job", "job_log", "stock"))
    logging = Trigger("logging", job, writes=(log,), only_inserts=True)

    def with_triggers(*triggers):
        return (replace(each, trigger_effects=[t for t in triggers if t.writes_to(each.name)]) for each in APPLICATION)

    assert "job_log" in scopes(drafted(*with_triggers(replace(logging, is_guarded=True)))[1])
    result, rules = drafted(*with_triggers(logging, Trigger("withdrawing", job, writes=(stock,))))
    assert ("job_log" in scopes(rules), "stock" in scopes(rules)) == (False, True)
    assert ("logging" in result.left_out["fleet.job_log"], "CHECK: the trigger withdrawing" in result.text) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"ship_table": "vesel"}, 'mean "vessel"'),
        ({"ship_table": "fleet"}, "several tables"),
        ({"ship_columns": ["vesel_id"]}, 'mean "vessel_id"'),
        ({"ship_columns": ["job.vessel_id"]}, "fleet.job has no column"),
        ({"ship_table": "vessel", "shared": True}, "Leave out"),
    ],
)
def test_a_wrong_name_for_the_ship_is_refused_with_advice(options, advice):
    with pytest.raises(InvalidInputError, match=advice):
        drafted(*APPLICATION, **options)


@pytest.mark.parametrize("seed", range(30))
def test_in_any_graph_of_foreign_keys_each_rule_leads_to_a_filter_and_none_shares_a_ships_rows(seed):
    random = Random(seed)
    names = ["vessel", *(f"t{at}" for at in range(8))]

    def key(at):
        return f"c{at}{random.choice(['>', '>', '>>'])}{random.choice(names)}{random.choice(['', '?'])}"

    definitions = {name: " ".join(map(key, range(random.randrange(4)))) for name in names[1:]}
    tables = schema(vessel="master_id>t0?", **definitions)
    direction = [None, None, "up", "down"][seed % 4]
    result, rules = drafted(*tables, has_rows=True, ship_table="vessel", direction=direction)
    assert result.left_out == {}
    found = scopes(rules)
    for scope in filter(None, found.values()):
        for _ in names:
            scope = found[scope[1]] if isinstance(scope, tuple) else scope
        assert isinstance(scope, dict)
    candidates = [CandidateVersion(rule, tables[names.index(rule.name)]) for rule in rules]
    assert family_problems({candidate.rule.name: candidate for candidate in candidates}) == []
    assert list(sharing_warnings(candidates, [], [key for each in tables for key in each.foreign_keys])) == []
