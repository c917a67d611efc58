"""The console's Chinese and the runbook keep up with what the product says."""

import json
import re
from typing import get_args

from hawser.core.link.protocol import CaptureState
from hawser.core.link.scheduler import WEIGHTS
from hawser.core.operator.alerts import ALERT_CONDITIONS, ALERTS, advice
from hawser.core.operator.operating import Flow, RolloutEntry, RuleState
from hawser.core.operator.people import Role
from hawser.core.snapshots import record
from hawser.store.db.journal import AlertKind
from hawser.store.operator.alerting import STANDING
from tests import ROOT

CATALOG = json.loads((ROOT / "api/operator/console/zh.json").read_text("utf-8"))


def text_of(*patterns):
    return "\n".join(path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern))


def test_the_catalog_has_exactly_the_words_that_the_console_shows():
    own = re.findall(r'\bt\("([^"]*)"', text_of("api/operator/console/**/*.js"))
    advised = [text for kind in (*ALERT_CONDITIONS, "unknown") for text in advice(kind)[1:]]
    states = (RuleState, CaptureState, *(model.model_fields["state"].annotation for model in (Flow, RolloutEntry)))
    names = [*Role, *record.Purpose, *record.SnapshotStatus, *WEIGHTS, "insert", "update", "delete"]
    assert CATALOG["words"].keys() == {*own, *advised, *names, *(name for each in states for name in get_args(each))}


def test_each_translation_has_the_placeholders_of_its_original():
    for english, chinese in (CATALOG["words"] | CATALOG["sentences"]).items():
        assert sorted(re.findall(r"\{\w+\}", english)) == sorted(re.findall(r"\{\w+\}", chinese)), english


def test_the_shore_or_the_ship_still_says_each_sentence_of_the_catalog():
    source = text_of("hawser/**/*.py", "activities/**/*.py", "ship_agent/**/*.py")
    source = re.sub(r'"\n +f?"', "", source)
    # These are put together from parts.
    parts = r"\{\w+\}|\(s\)| UTC|(?<=backlog on the) \w+|(?<=the rule is) |(?<=from) |(?<=confirmed in) "
    pieces = (piece.strip(" .:,()") for sentence in CATALOG["sentences"] for piece in re.split(parts, sentence))
    assert [piece for piece in pieces if piece not in source] == []


def test_each_kind_of_alert_has_advice_and_a_runbook_entry():
    assert {*get_args(AlertKind), *STANDING} <= ALERTS.keys()
    assert set(re.findall(r"^### (\w+)$", text_of("docs/alerts.md"), re.MULTILINE)) == ALERTS.keys()
