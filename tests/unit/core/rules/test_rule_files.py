"""Rule files are read as people really save and type them, and each mistake is explained with its line."""

import json
import re

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from hawser.core.base.errors import InvalidInputError
from hawser.core.rules.rulefile import MAX_FILE_BYTES, RuleSource
from hawser.core.rules.rules import Rule, RuleFile
from tests import ROOT
from tests.unit.core.messages.test_wire import seeded

CLEAN = """\
rules:
  - name: 工单
    table: fleet.work_order
    direction: up
    priority: high
    columns: [id, 标题, {shore: vessel, value: $node.id}]
    filter:
      status: {in: [open, no, 007]}
    max_field_size: 2MiB
"""


def read(content):
    return RuleSource.read("rules.yaml", content if isinstance(content, bytes) else content.encode()).rules


def refusal(content):
    with pytest.raises(InvalidInputError) as caught:
        read(content)
    return str(caught.value)


def test_values_stay_text_exactly_as_they_were_typed():
    (rule,) = read(CLEAN)
    assert rule.row_filter.parts[0].literals == ("open", "no", "007")
    assert (rule.name, rule.max_field_size, rule.columns[1].ship) == ("工单", 2 << 20, "标题")


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.rstrip(),
        "---\n# Ours\n" + CLEAN,
        CLEAN.replace("direction: up", "Direction: UP").replace("rules", "Rules").replace("2MiB", "2 mib"),
        CLEAN.replace("fleet.work_order", "{ship: fleet.work_order, shore: fleet.work_order}"),
        CLEAN.replace("direction: up", "<<: {direction: up, priority: low}"),
        "format: 1\n" + CLEAN,
    ],
)
def test_another_encoding_or_spelling_reads_as_the_same_rules(variant):
    assert read(variant) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("priority", "priorty", ':5: rule "工单" has the unknown key "priorty". Did you mean "priority"?'),
        ("value:", "valeu:", ':6: rule "工单" has the unknown key "valeu". Did you mean "value"?'),
        ("{in:", "{inn:", ':8: rule "工单" has a filter that has the unknown operator "inn". Did you mean "in"?'),
        ("rules:", "rule:", ':1: the file has the unknown key "rule". Did you mean "rules"?'),
        ("    priority: high\n", "", ':2: rule "工单" lacks the key "priority". Add it.'),
        (
            "direction: up",
            "direction: upward",
            """:4: rule "工单" has direction "upward". Use 'up', 'down' or 'both'.""",
        ),
        ("fleet.work_order", "work_order", "Write it as database.table"),
        ("fleet.work_order", "hawser.ledger", "Hawser's own schema"),
        ("priority: high", "priority: high\n    priority: low", ':6: the key "priority" appears twice'),
        ("    priority", "\tpriority", ":5: this is not valid YAML"),
        ("table: ", "table:\N{NO-BREAK SPACE}", "has no-break spaces"),
        ("direction: up", "direction:", 'has direction "". Use'),
        ("2MiB", "9MiB", "between 1 B and 8 MiB"),
        ("2MiB", "big", "not a size such as"),
        ("{in: [open, no, 007]}", "null", "Use {is_null: true}"),
        ("[open, no, 007]", "[]", "needs a list of 1 to"),
        (
            "max_field_size: 2MiB",
            "transfer_window: [22-06]",
            ':9: rule "工单" has an invalid "transfer_window": "22-06"',
        ),
        ("max_field_size: 2MiB", "quota: {warn: 2GiB, hard: 1 gib}", "has warn above hard"),
        ("max_field_size: 2MiB", "dataset_window: {column: id}", "needs either days or length"),
        ("max_field_size: 2MiB", "expiry: {column: id, after: 30d, target: keep}", 'lacks the key "owner"'),
        ("[id, 标题, {shore: vessel, value: $node.id}]", "id, title", 'needs a list under "columns"'),
        ("max_field_size: 2MiB", "follows: orders", "such as {column: order_id, rule: orders}"),
        ("max_field_size: 2MiB", "follows: {column: [a, b], rule: orders}", 'go under "columns"'),
        ("max_field_size: 2MiB", "references: id_only", "such as {assignee_id: id_only}"),
        ("max_field_size: 2MiB", "references: {owner: id-only}", 'has the policy "id-only" for "owner". Use'),
        ("max_field_size: 2MiB", "keys: [a, b]", 'go under "key"'),
        ("rules:", "format: 2\nrules:", '"format"'),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    assert message in refusal(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("- a", 'must start with "rules:"'),
        (CLEAN.encode("gbk"), "rules.yaml:2: the file is not UTF-8"),
        (CLEAN + "\x1a", "rules.yaml:10: delete the control character U+001A"),
        (CLEAN + CLEAN.removeprefix("rules:\n"), 'rules.yaml:10: rule "工单" is defined twice'),
        (b"#" * (MAX_FILE_BYTES + 1), "larger than 2 MiB"),
        ("[" * 5000, "nests deeper"),
        ("a: &a [*a]", "exceeds 64 levels"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "500,000 items"),
        (CLEAN.replace("{in: [open, no, 007]}", "x\n      " + "not: {" * 20 + "a: 1" + "}" * 20), "deeper than 16"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_file_that_cannot_be_used_says_why(content, message):
    assert message in refusal(content)


def test_a_stored_version_reads_back_the_same():
    (rule,) = read(CLEAN)
    assert Rule.model_validate_json(rule.model_dump_json()) == rule == Rule.model_validate(rule.as_written())


def test_the_published_schema_is_current_and_takes_the_documented_files():
    schema = json.loads((ROOT / "docs/rule-file.schema.json").read_text())
    assert schema == RuleFile.model_json_schema(), "run: ./dev hawser rules schema > docs/rule-file.schema.json"
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    examples = re.findall(r"```yaml\n(rules:.*?)```", pages, re.DOTALL)
    assert examples
    for example in examples:
        assert read(example)
        jsonschema.validate(yaml.safe_load(example), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(CLEAN.replace("priority", "priorty")), schema)


SETTINGS = sorted({*Rule.model_fields, "ship", "shore", "value", "transform", "in", "any", "not", "column", "strategy"})
anything = st.recursive(
    st.none()
    | st.text(max_size=8)
    | st.sampled_from(["id", "up", "both", "$node.id", "1e999", "-1", "2MiB", "22:00-06:00"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(SETTINGS), inner, max_size=3),
    max_leaves=6,
)


@settings(seeded, max_examples=600)
@given(st.sampled_from(list(Rule.model_fields)), anything)
def test_any_value_of_a_setting_is_either_stored_faithfully_or_refused_with_its_line(name, value):
    (rule,) = yaml.load(CLEAN, yaml.BaseLoader)["rules"]
    try:
        (parsed,) = read(yaml.safe_dump({"rules": [rule | {name: value}]}))
    except InvalidInputError as error:
        assert re.match(r"rules.yaml:\d+: ", str(error))
    else:
        assert Rule.model_validate(parsed.model_dump(mode="json", exclude_none=True)) == parsed


@settings(seeded, max_examples=400)
@given(
    st.integers(0, len(CLEAN)), st.binary(max_size=4) | st.sampled_from([b"&a ", b"*a", b"!!x ", b"\t", b"<<: ", b"? "])
)
def test_a_damaged_file_is_read_or_refused_with_its_line(place, noise):
    try:
        assert read(CLEAN.encode()[:place] + noise + CLEAN.encode()[place:])
    except InvalidInputError as error:
        assert re.match(r"rules.yaml:\d+: ", str(error))
