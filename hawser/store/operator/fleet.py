"""The fleet overview, and a node's figures over time. Neither computes any flow's status, so both stay fast."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta

from hawser.core.base.units import format_duration, plural
from hawser.core.operator.alerts import ALERT_CONDITIONS, SEVERITIES, Trouble, advice
from hawser.core.operator.overview import Fleet, FleetNode, FleetQuery, Sample
from hawser.store.db.database import Session
from hawser.store.operator import operator_queries
from hawser.store.operator.operator_queries import FleetNodeRow
from hawser.store.rules.assignments import OFFLINE_AFTER, absence_reason

_CONDITIONS_PER_NODE = 4
_NO_WORKER_AFTER = timedelta(minutes=1)
_NOTICE_RANK = SEVERITIES.index("notice")
_RETENTION_BY_STEP_SECONDS = {3600: timedelta(days=30), 300: timedelta(days=1), 1: timedelta(hours=1)}
"""How long the first sample of each hour, of each five minutes and of each second is kept."""


def _severity_rank(kinds: Iterable[str]) -> int:
    """Returns the rank of the most severe of these kinds of alert condition. A lower rank is more severe."""
    return min((SEVERITIES.index(advice(kind).severity) for kind in kinds), default=len(SEVERITIES))


def _overview_conditions(row: FleetNodeRow) -> Iterator[tuple[str, str]]:
    """Yields the kind and the message of each of a node's conditions that is not stored as an alert."""
    if row.awaiting_conflicts:
        yield "conflicts", f"{plural(row.awaiting_conflicts, 'conflict')} to decide."
    if row.paused:
        yield "paused", "Capture goes on."
    if not row.revoked and "silent_ship" not in row.alert_kinds and (reason := absence_reason(row)):
        yield "offline" if row.enrolled else "not_enrolled", reason


def _matches(row: FleetNodeRow, rank: int, query: FleetQuery) -> bool:
    search = query.search.strip().casefold()
    if not any(search in text.casefold() for text in (row.id, *row.attributes.values())):
        return False
    return {"all": True, "problems": rank < _NOTICE_RANK, "offline": not row.online}[query.show]


def _fleet_node(row: FleetNodeRow, alerts: list[Trouble], pending: Mapping[tuple[str, str], int]) -> FleetNode:
    """Builds a node's entry from its most severe alerts, and from the backlogs by node and direction."""
    others = [Trouble(kind=kind, node=row.id, message=message) for kind, message in _overview_conditions(row)]
    shown = sorted([*alerts, *others], key=lambda condition: _severity_rank([condition.kind]))[:_CONDITIONS_PER_NODE]
    return FleetNode(
        id=row.id,
        online=row.online,
        revoked=row.revoked,
        last_seen=row.last_seen,
        attributes=row.attributes,
        pending_up=pending.get((row.id, "up"), 0),
        pending_down=pending.get((row.id, "down"), 0),
        troubles=shown,
        more_troubles=max(0, row.alert_count + len(others) - len(shown)),
    )


async def overview(session: Session, query: FleetQuery) -> Fleet:
    """Returns the fleet's totals and one page of the matching nodes, with the most severe conditions first."""
    rows = await operator_queries.fleet_nodes(session, OFFLINE_AFTER)
    ranks = {row.id: _severity_rank([*row.alert_kinds, *dict(_overview_conditions(row))]) for row in rows}
    matching = [row for row in rows if _matches(row, ranks[row.id], query)]
    page = sorted(matching, key=lambda row: ranks[row.id])[query.offset : query.offset + query.limit]
    nodes = [row.id for row in page]

    kinds_by_severity = sorted(ALERT_CONDITIONS, key=lambda kind: _severity_rank([kind]))
    alerts: defaultdict[str | None, list[Trouble]] = defaultdict(list)
    for alert in await operator_queries.most_severe_alerts(session, nodes, kinds_by_severity, _CONDITIONS_PER_NODE):
        alerts[alert.node].append(alert)
    backlogs = await operator_queries.backlogs_of_nodes(session, nodes)
    pending: dict[tuple[str, str], int] = {(row.node, row.direction): row.pending_events for row in backlogs}
    idle = await operator_queries.time_since_alert_review(session)
    if idle > _NO_WORKER_AFTER:
        message = f"Nothing has been applied, and no alert reviewed, for {format_duration(idle.total_seconds())}."
        alerts[None].insert(0, Trouble(kind="no_worker", message=message))
    return Fleet(
        total=len(rows),
        online=sum(row.online for row in rows),
        with_problems=sum(rank < _NOTICE_RANK for rank in ranks.values()),
        awaiting_conflicts=sum(row.awaiting_conflicts for row in rows),
        shore=alerts[None],
        matching=len(matching),
        nodes=[_fleet_node(row, alerts[row.id], pending) for row in page],
    )


async def record_samples(session: Session, every: timedelta) -> None:
    """Stores a sample of every node's figures and deletes expired ones, unless another worker has just done so."""
    period = await operator_queries.claim_period(session, "samples", every)
    if period is None:
        return
    retentions = (
        retention
        for step, retention in _RETENTION_BY_STEP_SECONDS.items()
        if period.previous.timestamp() // step != period.now.timestamp() // step
    )
    await operator_queries.add_samples(session, period.previous, max(retentions, default=every))
    await operator_queries.delete_expired_samples(session)


async def history(session: Session, node: str, span: timedelta) -> list[Sample]:
    """Returns a node's samples of the last `span`, at the finest step that is kept for so long."""
    retentions = _RETENTION_BY_STEP_SECONDS.values()
    min_retention = min((retention for retention in retentions if retention >= span), default=max(retentions))
    return await operator_queries.node_samples(session, node, span, min_retention)
