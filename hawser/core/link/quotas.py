"""Checks backlogs, free disk and the binlog's retention against their limits. No quota action deletes anything.

An alarm's message has no figure that keeps changing, so that the alarm is reported only once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal

from hawser.core.base.units import format_duration, format_size
from hawser.core.link.protocol import Alarm
from hawser.core.rules.rules import Quota, Rule

_ACTIONS = {
    "block": "It is blocked until that shrinks. Nothing is deleted, and transfer goes on.",
    "pause_low": "Low-priority transfer gives way until that shrinks. Nothing is deleted.",
    "refuse_rules": "New rules are refused until that shrinks. Nothing is deleted.",
}


def rule_alarms(rule: Rule, used_bytes: int, where: Literal["ship", "shore"]) -> Iterator[Alarm]:
    """Yields an alarm for each limit of the rule's quota that its backlog on that end has reached."""
    prefix = "shore_" if where == "shore" else ""
    for alarm in _alarms(rule.quota, used_bytes, f"The rule's backlog on the {where}"):
        yield alarm.model_copy(update={"rule": rule.name, "kind": prefix + alarm.kind})


def node_alarms(quota: Quota | None, used_bytes: int) -> Iterator[Alarm]:
    return _alarms(quota, used_bytes, "The ship's backlog")


def disk_alarms(min_free_bytes: int, free_bytes: int) -> Iterator[Alarm]:
    if free_bytes < 4 * min_free_bytes:
        yield Alarm(
            kind="disk_quota_warning", message=f"The ship has under {format_size(4 * min_free_bytes)} of free disk."
        )
    if free_bytes < min_free_bytes:
        message = f"The ship has under {format_size(min_free_bytes)} of free disk, and is blocked. Make room."
        yield Alarm(kind="disk_quota_hard", message=message, action="block")


def binlog_alarms(retention_seconds: int | None, behind_seconds: float) -> Iterator[Alarm]:
    """Yields an alarm if the capture lags by over half of the binlog's retention. None means for ever."""
    if retention_seconds and retention_seconds < 2 * behind_seconds:
        kept = format_duration(retention_seconds)
        message = f"The capture is behind by over half of the {kept} for which MySQL keeps its binlog."
        yield Alarm(kind="binlog_expiring", message=message)


def _alarms(quota: Quota | None, used_bytes: int, subject: str) -> Iterator[Alarm]:
    if quota and quota.warn and used_bytes >= quota.warn:
        yield Alarm(kind="quota_warning", message=f"{subject} is over its warning quota of {format_size(quota.warn)}.")
    if quota and quota.hard and used_bytes >= quota.hard:
        message = f"{subject} is over its hard quota of {format_size(quota.hard)}. {_ACTIONS[quota.action]}"
        yield Alarm(kind="quota_hard", message=message, action=quota.action)


def paused_by_quota(alarms: list[Alarm], rules: Mapping[str, Rule], pending: Mapping[str, int]) -> dict[str, str]:
    """Returns the reason for each low-priority rule that a `pause_low` quota pauses. `pending` counts changes by rule.

    A rule pauses only if other changes can then shrink the backlog. So the rule that is over its own quota goes on,
    and the node's quota pauses nothing unless a rule of a higher priority has a backlog.
    """
    urgent = any(count and rules[name].priority != "low" for name, count in pending.items() if name in rules)
    pausing = [alarm for alarm in alarms if alarm.action == "pause_low" and (alarm.rule or urgent)]
    over_quota = {alarm.rule for alarm in pausing}
    cause = f'rule "{pausing[0].rule}"' if pausing and pausing[0].rule else "the ship"
    return {
        name: f"Paused while {cause} is over its hard quota."
        for name, rule in rules.items()
        if pausing and rule.priority == "low" and name not in over_quota
    }
