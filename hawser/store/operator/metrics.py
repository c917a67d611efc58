"""Prometheus metrics. A series is for a rule or for a node, never for both, so their number stays small."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prometheus_client.core import GaugeMetricFamily

from hawser.core.apply.streams import PARKED_PREFIX
from hawser.core.operator.alerts import ALERTS, advice
from hawser.store.db.database import Session
from hawser.store.operator import operator_queries
from hawser.store.operator.operator_queries import NodeMetricsRow
from hawser.store.rules.assignments import OFFLINE_AFTER

_RESULTS = ("applied", "rejected", "conflicted", "merged", "expired")


def _gauge(name: str, meaning: str, labels: str, series: Iterable[Sequence[Any]]) -> GaugeMetricFamily:
    """Builds a gauge whose label names are the words of `labels`.

    Each series is its labels' values and then its own value. A series whose value is None is left out.
    """
    family = GaugeMetricFamily(f"hawser_{name}", meaning, labels=labels.split())
    for *label_values, value in series:
        if value is not None:
            family.add_metric(label_values, value)
    return family


async def collect(session: Session) -> list[GaugeMetricFamily]:
    """Reads all of the metrics from PostgreSQL."""
    return [*await _rule_gauges(session), *await _node_gauges(session), *await _shore_gauges(session)]


async def _rule_gauges(session: Session) -> list[GaugeMetricFamily]:
    rows = await operator_queries.rule_metrics(session)
    rollouts = await operator_queries.rule_rollouts(session)
    latencies = await operator_queries.rule_latencies(session)
    retries = await operator_queries.rule_retries(session, PARKED_PREFIX)
    open_conflicts = await operator_queries.rule_conflicts(session)

    results = [(row.rule, row.direction, result, getattr(row, result)) for row in rows for result in _RESULTS]
    pending = [(row.rule, row.direction, row.pending_events) for row in rows]
    last_applied = [(row.rule, row.direction, row.last_applied) for row in rows]
    checkpoints = [(row.rule, row.direction, row.checkpoint) for row in rows]
    versions = [(row.rule, row.version) for row in rollouts]
    nodes_behind = [(row.rule, row.nodes_behind) for row in rollouts]
    labels = "rule direction"
    return [
        # This is not a counter, because the sum drops when a ship starts a new epoch.
        _gauge("rule_results", "Changes and commands by result.", "rule direction result", results),
        _gauge("rule_pending_events", "Changes and commands with no result.", labels, pending),
        _gauge("rule_last_applied_timestamp_seconds", "When a change was last applied.", labels, last_applied),
        _gauge("rule_checkpoint", "The furthest seq up to which a node has all its results.", labels, checkpoints),
        _gauge(
            "rule_latency_p95_seconds", "Recent seconds from commit to applied, 95th percentile.", labels, latencies
        ),
        _gauge("rule_retries", "Tries that failed while the rule was blocked.", "rule", retries),
        _gauge("rule_open_conflicts", "Conflicts that are not closed.", "rule", open_conflicts),
        _gauge("rule_version", "The published version.", "rule", versions),
        _gauge("rule_nodes_behind", "Nodes that do not run the published version.", "rule", nodes_behind),
    ]


async def _node_gauges(session: Session) -> list[GaugeMetricFamily]:
    rows = await operator_queries.node_metrics(session, OFFLINE_AFTER)
    backlogs = await operator_queries.node_backlogs(session)

    def per_node(name: str, meaning: str, value: Callable[[NodeMetricsRow], float | None]) -> GaugeMetricFamily:
        return _gauge(f"node_{name}", meaning, "node", [(row.id, value(row)) for row in rows])

    return [
        _gauge("node_pending_events", "Changes and commands with no result.", "node direction", backlogs),
        per_node("online", "1 if it has called lately.", lambda row: row.online),
        per_node("last_seen_timestamp_seconds", "When it last called.", lambda row: row.last_seen),
        per_node("checkpoint", "Its platform checkpoint.", lambda row: row.checkpoint),
        per_node(
            "delivery_checkpoint", "Every command up to this has its result.", lambda row: row.delivery_checkpoint
        ),
        per_node("retries", "Calls and tries to apply that failed.", lambda row: row.retries),
    ]


async def _shore_gauges(session: Session) -> list[GaugeMetricFamily]:
    counts = {(kind, ""): 0 for kind in ALERTS}
    for row in await operator_queries.alert_counts(session):
        # A ship can name kinds and rules that the shore does not know.
        labels = (row.kind, row.rule_label) if row.kind in ALERTS else ("other", "")
        counts[labels] = counts.get(labels, 0) + row.total
    alerts = [(kind, advice(kind).severity, rule, count) for (kind, rule), count in counts.items()]
    shore = await operator_queries.shore_metrics(session)
    return [
        _gauge("alerts_active", "Active alerts, which say why a rule fails.", "kind severity rule", alerts),
        _gauge("alerts_undelivered", "Alerts that the webhook has failed to take.", "", [[shore.undelivered]]),
        _gauge("review_age_seconds", "Seconds since a worker last reviewed the alerts.", "", [[shore.review_age]]),
        _gauge(
            "certificate_expiry_timestamp_seconds",
            "When the first certificate expires.",
            "",
            [[shore.certificate_expiry]],
        ),
    ]
