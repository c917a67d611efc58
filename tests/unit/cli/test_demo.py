"""The demo's checks can fail, and its files agree with each other and with the README."""

import re

import pytest

from hawser.core.base.errors import HawserError
from hawser.core.rules.rulefile import RuleSource
from hawser.sandbox.demo.driver import DemoDriver
from hawser.sandbox.demo.preparation import RULES_FILE
from hawser.sandbox.demo.rows import SCOPES, find_differences
from hawser.sandbox.sandbox import Sandbox
from tests import ROOT

RULES = RuleSource.read("rules.yaml", RULES_FILE.read_bytes()).rules


def test_the_readme_shows_rules_that_the_demo_runs():
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    shown = RuleSource.read("README.md", example.encode()).rules
    assert list(shown) == [rule for rule in RULES if rule.name in ("machine", "job")]


def test_each_table_has_a_rule_of_its_name_and_is_compared():
    tables = re.findall(r"CREATE TABLE IF NOT EXISTS (\w+)", RULES_FILE.with_name("tables.sql").read_text("utf-8"))
    assert tables == [rule.name for rule in RULES] == list(SCOPES)


def test_the_comparison_finds_missing_extra_and_different_rows():
    on_shore = {"job": [(1, "open"), (2, "open"), (3, "open")], "spare": [(1, 12)]}
    on_ship = {"job": [(4, "open"), (3, "open"), (2, "done")], "spare": [(1, 12)]}
    assert find_differences(on_ship, on_shore) == {"job": [1, 2, 4]}
    assert find_differences(on_shore, on_shore) == {}


def test_a_claim_that_does_not_hold_stops_the_demo_and_is_not_printed(tmp_path, capsys):
    driver = DemoDriver(Sandbox(tmp_path))
    driver.check("the counter adds up.", 12, 12)
    with pytest.raises(HawserError, match="expected 12, and found 15"):
        driver.check("it still does.", 15, 12)
    assert capsys.readouterr().out == "Checked: the counter adds up.\n"
