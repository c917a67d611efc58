"""Which alerts a backlog raises, and which rules a quota pauses."""

import pytest

from hawser.core.link import quotas
from hawser.core.rules.rules import Quota
from tests.unit.samples import rule

GIB, MIB = 1 << 30, 1 << 20
PAUSING = {"hard": "1GiB", "action": "pause_low"}
RULES = {name: rule(name=name, priority=name.partition("-")[0], quota=PAUSING) for name in ("high", "low-1", "low-2")}


@pytest.mark.parametrize(("where", "prefix"), [("ship", ""), ("shore", "shore_")])
def test_a_rules_quota_warns_and_then_blocks(where, prefix):
    limited = rule(quota={"warn": "2GiB", "hard": "4GiB"})
    warning, hard = (f"{prefix}quota_warning", "jobs", None), (f"{prefix}quota_hard", "jobs", "block")
    assert [
        [(alarm.kind, alarm.rule, alarm.action) for alarm in quotas.rule_alarms(limited, used, where)]
        for used in (2 * GIB - 1, 2 * GIB, 4 * GIB - 1, 4 * GIB)
    ] == [[], [warning], [warning], [warning, hard]]


def test_an_alert_reads_the_same_while_the_backlog_grows():
    (first,), (later,) = (quotas.node_alarms(Quota(warn="1GiB"), used) for used in (2 * GIB, 3 * GIB))
    assert first == later


def test_the_disks_warning_comes_at_four_times_its_limit():
    assert [
        [alarm.kind for alarm in quotas.disk_alarms(256 * MIB, free)] for free in (GIB, GIB - 1, 256 * MIB - 1)
    ] == [[], ["disk_quota_warning"], ["disk_quota_warning", "disk_quota_hard"]]


def test_the_binlogs_alert_comes_after_half_its_retention_and_never_if_it_is_kept_for_ever():
    assert [len(list(quotas.binlog_alarms(*seconds))) for seconds in ((100, 50), (100, 51), (None, 10**9))] == [0, 1, 0]


def test_low_priority_rules_pause_except_the_one_that_is_over_its_quota():
    alarms = list(quotas.rule_alarms(RULES["low-1"], GIB, "ship"))
    assert quotas.paused_by_quota(alarms, RULES, {}) == {"low-2": 'Paused while rule "low-1" is over its hard quota.'}


@pytest.mark.parametrize(
    ("action", "urgent", "paused"), [("pause_low", 1, ["low-1", "low-2"]), ("pause_low", 0, []), ("block", 1, [])]
)
def test_a_nodes_quota_pauses_low_priority_rules_only_while_others_have_a_backlog(action, urgent, paused):
    alarms = list(quotas.node_alarms(Quota(hard="1GiB", action=action), GIB))
    assert list(quotas.paused_by_quota(alarms, RULES, {"high": urgent, "low-1": 9})) == paused
