"""Prometheus metrics. A series is for a rule or for a node, never for both, so their number stays small."""

from collections.abc import Iterable, Sequence
from typing import Any

from prometheus_client.core import GaugeMetricFamily

from hawser.core.apply.streams import PARKED_PREFIX
from hawser.core.operator.alerts import ALERTS, advice
from hawser.store.db.database import Session
from hawser.store.operator import operator_queries
from hawser.store.rules.assignments import OFFLINE_AFTER

_RESULTS = ("applied", "rejected", "conflicted", "merged", "expired")


def _gauge(name: str, meaning: str, labels: str, rows: Iterable[Sequence[Any]]) -> GaugeMetricFamily:
    """Each row is its labels, and then its value."""
    family = GaugeMetricFamily(f"hawser_{name}", meaning, labels=labels.split())
    for *values, value in rows:
        if value is not None:
            family.add_metric(values, value)
    return family


async def collect(session: Session) -> list[GaugeMetricFamily]:
    return [*await _of_rules(session), *await _of_nodes(session), *await _of_the_shore(session)]


async def _of_rules(session: Session) -> list[GaugeMetricFamily]:
    rows, rollouts = (
        await operator_queries.rule_metrics(session),
        list(map(tuple, await operator_queries.rule_rollouts(session))),
    )

    def by_way(name: str, meaning: str, column: str) -> GaugeMetricFamily:
        return _gauge(name, meaning, "rule direction", ((row.rule, row["direction"], row[column]) for row in rows))

    results = ((row.rule, row["direction"], result, row[result]) for row in rows for result in _RESULTS)
    return [
        # Not a counter: a ship's new epoch takes its share out of the sum.
        _gauge("rule_results", "Changes and commands by result.", "rule direction result", results),
        by_way("rule_pending_events", "Changes and commands with no result.", "pending_events"),
        by_way("rule_last_applied_timestamp_seconds", "When a change was last applied.", "last_applied"),
        by_way("rule_checkpoint", "The furthest seq up to which a node has all its results.", "checkpoint"),
        _gauge(
            "rule_latency_p95_seconds",
            "Commit to applied, lately.",
            "rule direction",
            await operator_queries.rule_latencies(session),
        ),
        _gauge(
            "rule_retries",
            "Tries that failed while it was blocked.",
            "rule",
            await operator_queries.rule_retries(session, PARKED_PREFIX),
        ),
        _gauge(
            "rule_open_conflicts",
            "Conflicts that are not closed.",
            "rule",
            await operator_queries.rule_conflicts(session),
        ),
        _gauge("rule_version", "The published version.", "rule", (row[:2] for row in rollouts)),
        _gauge("rule_nodes_behind", "Nodes that do not run that version.", "rule", (row[::2] for row in rollouts)),
    ]


async def _of_nodes(session: Session) -> list[GaugeMetricFamily]:
    rows, backlogs = (
        await operator_queries.node_metrics(session, OFFLINE_AFTER),
        map(tuple, await operator_queries.node_backlogs(session)),
    )
    return [
        _gauge("node_pending_events", "Changes and commands with no result.", "node direction", backlogs),
        *(
            _gauge(f"node_{name}", meaning, "node", ((row.id, row[column]) for row in rows))
            for name, column, meaning in (
                ("online", "online", "1 if it has called lately."),
                ("last_seen_timestamp_seconds", "last_seen", "When it last called."),
                ("checkpoint", "checkpoint", "Its platform checkpoint."),
                ("delivery_checkpoint", "delivery_checkpoint", "Every command up to this has its result."),
                ("retries", "retries", "Calls and tries to apply that failed."),
            )
        ),
    ]


async def _of_the_shore(session: Session) -> list[GaugeMetricFamily]:
    counts = {(kind, ""): 0 for kind in ALERTS}
    for kind, rule, count in await operator_queries.alert_counts(session):
        # A ship can name kinds and rules that the shore does not know.
        place = (kind, rule) if kind in ALERTS else ("other", "")
        counts[place] = counts.get(place, 0) + count
    alerts = ((kind, advice(kind).severity, rule, count) for (kind, rule), count in counts.items())
    ((review_age, certificate_expiry, undelivered),) = await operator_queries.shore_metrics(session)
    return [
        _gauge("alerts_active", "Active alerts, which say why a rule fails.", "kind severity rule", alerts),
        _gauge("alerts_undelivered", "Alerts that the webhook has failed to take.", "", [[undelivered]]),
        _gauge("review_age_seconds", "Since a worker last reviewed the alerts.", "", [[review_age]]),
        _gauge("certificate_expiry_timestamp_seconds", "Of the first to expire.", "", [[certificate_expiry]]),
    ]
