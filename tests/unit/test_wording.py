"""The console's Chinese catalog and the runbook of alerts match the texts in the source."""

import json
import re
from typing import get_args

from hawser.core.link.protocol import CaptureState
from hawser.core.link.scheduler import WEIGHTS
from hawser.core.operator.alerts import ALERT_CONDITIONS, ALERTS, advice
from hawser.core.operator.operating import Flow
from hawser.core.operator.people import Role
from hawser.core.operator.publishing import RolloutEntry, RuleState
from hawser.core.snapshots import record
from hawser.store.db.journal import AlertKind
from hawser.store.operator.alerting import REVIEWED_KINDS
from tests import ROOT

CATALOG = json.loads((ROOT / "api/operator/console/zh.json").read_text("utf-8"))


def text_of(*patterns):
    """Returns the joined text of the repository's files that match the glob patterns."""
    return "\n".join(path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern))


def test_the_catalog_has_exactly_the_words_that_the_console_shows():
    own = re.findall(r'\bt\("([^"]*)"', text_of("api/operator/console/**/*.js"))
    advised = [text for kind in (*ALERT_CONDITIONS, "unknown") for text in advice(kind)[1:]]
    states = (RuleState, CaptureState, *(model.model_fields["state"].annotation for model in (Flow, RolloutEntry)))
    names = [*Role, *record.Purpose, *record.SnapshotStatus, *WEIGHTS, "insert", "update", "delete"]
    assert CATALOG["words"].keys() == {
        *own,
        *advised,
        *names,
        *(name for state_type in states for name in get_args(state_type)),
    }


def test_each_translation_has_the_placeholders_of_its_original():
    for english, chinese in (CATALOG["words"] | CATALOG["sentences"]).items():
        assert sorted(re.findall(r"\{\w+\}", english)) == sorted(re.findall(r"\{\w+\}", chinese)), english


def test_each_sentence_of_the_catalog_is_still_in_the_source():
    source = text_of("hawser/**/*.py", "activities/**/*.py", "ship_agent/**/*.py")
    source = re.sub(r'"\n +f?"', "", source)
    # The source builds some sentences from parts, so split them at those places and at each placeholder.
    separators = r"\{\w+\}|\(s\)| UTC|(?<=backlog on the) \w+|(?<=the rule is) |(?<=from) |(?<=confirmed in) "
    phrases = (phrase.strip(" .:,()") for sentence in CATALOG["sentences"] for phrase in re.split(separators, sentence))
    assert [phrase for phrase in phrases if phrase not in source] == []


def test_each_kind_of_alert_has_advice_and_a_runbook_entry():
    assert {*get_args(AlertKind), *REVIEWED_KINDS} <= ALERTS.keys()
    assert set(re.findall(r"^### (\w+)$", text_of("docs/alerts.md"), re.MULTILINE)) == ALERTS.keys()
