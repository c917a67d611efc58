"""Computes the status of each node and each flow, with a sentence that gives the reason for it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hawser.core.base.errors import Problem
from hawser.core.link.backlog_stats import BacklogStats, Direction
from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import Backlog, CaptureStatus, Heartbeat
from hawser.core.link.quotas import rule_alarms
from hawser.core.link.restore_detection import FAULT_REASONS
from hawser.core.operator.loads import Snapshot
from hawser.core.operator.operating import Flow, Node, Status, StatusQuery
from hawser.core.rules.rules import Rule
from hawser.core.snapshots.record import Purpose
from hawser.store.db.database import Session
from hawser.store.downlink import backlogs
from hawser.store.downlink.emission import capture_status
from hawser.store.nodes import identity
from hawser.store.operator import operator_queries
from hawser.store.operator.operator_queries import FlowStatusRow, NodeStatusRow
from hawser.store.rules import loads
from hawser.store.rules.assignments import OFFLINE_AFTER, absence_reason

_ALERT_KINDS_BESIDE_STATUS = (
    "drift",
    "dataset_window",
    "delivery_overdue",
    "shore_quota_warning",
    "state_copied",
    "shore_restored",
)
"""The kinds of a node's alerts that a status lists apart, because its nodes and flows do not show them."""
_NO_HEARTBEAT = Heartbeat(client_version="", capture=CaptureStatus())


async def read_nodes(session: Session, names: Sequence[str]) -> list[Node]:
    """Returns the status of these nodes, without their flows."""
    rows = await operator_queries.node_statuses(session, names, OFFLINE_AFTER)
    return [_node(row, last_heartbeat(row)) for row in rows]


async def read_page(session: Session, query: StatusQuery) -> Status:
    """Returns the status of one node, or of one page of nodes. The first page also has the shore's alerts."""
    names = [query.node] if query.node else await identity.node_ids(session, query.after, query.limit)
    status = await read_status(session, names)
    status.next = names[-1] if not query.node and len(names) == query.limit else None
    alerts = await operator_queries.alerts_beside_status(
        session, names, with_shore=not query.after, kinds=_ALERT_KINDS_BESIDE_STATUS
    )
    status.alerts = [alert for alert in alerts if alert.kind != "shore_capture"]
    if query.problems:
        status.nodes = list(filter(_node_needs_attention, status.nodes))
        status.flows = list(filter(_flow_needs_attention, status.flows))
    return status


def _node_needs_attention(node: Node) -> bool:
    return not node.revoked and bool(node.reason or node.alerts or node.capture.notices)


def _flow_needs_attention(flow: Flow) -> bool:
    return flow.state == "blocked" or flow.rejected > flow.resent or flow.open_conflicts > 0


async def read_status(session: Session, names: Sequence[str]) -> Status:
    """Returns the status of the shore's capture, and of these nodes and their flows."""
    only_node = names[0] if len(names) == 1 else None
    flow_rows = await operator_queries.flow_statuses(session, names)
    node_rows = {row.id: row for row in await operator_queries.node_statuses(session, names, OFFLINE_AFTER)}
    heartbeats = {node: last_heartbeat(row) for node, row in node_rows.items()}
    shore = await capture_status(session)
    kept_back = {row.rule: row.total for row in await operator_queries.count_kept_back_on_shore(session)}
    snapshots: defaultdict[tuple[str, str], list[Snapshot]] = defaultdict(list)
    for snapshot in await loads.current(session, only_node):
        snapshots[snapshot.node, snapshot.rule].append(snapshot)
    rule_versions = await _read_rule_versions(session, flow_rows)
    on_shore = await backlogs.on_shore(session, only_node)

    # The flows of one node in one direction share a link, so their figures are computed together.
    link_rules: defaultdict[tuple[str, Direction], dict[str, Rule]] = defaultdict(dict)
    link_backlogs: defaultdict[tuple[str, Direction], dict[str, Backlog]] = defaultdict(dict)
    for row in flow_rows:
        link = row.node, row.direction
        link_rules[link][row.rule] = rule_versions[row.rule, row.version]
        kept = kept_back.get(row.rule, 0) if _gets_kept_back_changes(row, snapshots[row.node, row.rule]) else 0
        link_backlogs[link][row.rule] = _backlog(row, on_shore.get((row.node, row.rule)), kept)
    link_stats = {
        (node, direction): _backlog_stats(
            direction, node_rows[node], heartbeats[node], rules, link_backlogs[node, direction]
        )
        for (node, direction), rules in link_rules.items()
    }
    flows = [
        _FlowStatusBuilder(
            row=row,
            node=node_rows[row.node],
            heartbeat=heartbeats[row.node],
            shore_capture=shore,
            snapshots=snapshots[row.node, row.rule],
            stats=link_stats[row.node, row.direction],
        ).build()
        for row in flow_rows
    ]
    return Status(shore=shore, nodes=[_node(row, heartbeats[row.id]) for row in node_rows.values()], flows=flows)


async def _read_rule_versions(session: Session, flows: Sequence[FlowStatusRow]) -> dict[tuple[str, int], Rule]:
    """Returns the rules of these flows, by name and version."""
    versions = list({(flow.rule, flow.version) for flow in flows})
    rows = await operator_queries.rule_definitions(
        session, [rule for rule, _ in versions], [version for _, version in versions]
    )
    return {(row.rule, row.version): Rule.model_validate(row.definition) for row in rows}


def last_heartbeat(row: NodeStatusRow) -> Heartbeat:
    """Returns a node's last heartbeat, or an empty one if none is stored."""
    return Heartbeat.model_validate(row.heartbeat) if row.heartbeat else _NO_HEARTBEAT


def _checkpoint(row: NodeStatusRow, heartbeat: Heartbeat) -> int:
    """Returns the seq up to which all of a ship's changes have results.

    Only the ship knows which changes are still to come, so this is the checkpoint that it has reported. But the shore
    can tell by itself when every change before the ship's barrier has its result.
    """
    return heartbeat.checkpoint if row.short_of_barrier else max(heartbeat.checkpoint, heartbeat.barrier_seq)


def _fault_reason(row: NodeStatusRow) -> str | None:
    return FAULT_REASONS.get(row.fault) if row.fault else None


def _node(row: NodeStatusRow, heartbeat: Heartbeat) -> Node:
    checkpoint = _checkpoint(row, heartbeat)
    return Node.model_validate(
        {
            **row._asdict(),
            "reason": _fault_reason(row) or absence_reason(row) or heartbeat.capture.reason,
            "checkpoint": checkpoint,
            "received": max(heartbeat.received, checkpoint),
            "settings_pending": heartbeat.config_revision != row.config_revision,
            "alerts": [alarm.message for alarm in heartbeat.alarms],
            "queue_bytes": heartbeat.queue_bytes,
            "free_disk_bytes": heartbeat.free_disk_bytes,
            "client_version": heartbeat.client_version or None,
            "capture": heartbeat.capture,
            "source_position": heartbeat.capture.source_position,
            "consumer_offset": heartbeat.capture.consumer_offset,
        }
    )


def _gets_kept_back_changes(row: FlowStatusRow, snapshots: Sequence[Snapshot]) -> bool:
    """Returns whether a catch-up is still to bring the ship the changes that the shore has kept back."""
    return row.direction == "down" and any(snapshot.purpose == Purpose.CATCH_UP for snapshot in snapshots)


def _backlog(row: FlowStatusRow, on_shore: Backlog | None, kept_back: int) -> Backlog:
    """Returns a flow's backlog. Its counts are current, and its bytes are scaled from the source's last sample."""
    sample = Backlog.model_validate(row.backlog) if row.direction == "up" else on_shore or Backlog()
    pending = row.pending_events + kept_back
    scale = pending / sample.pending_events if sample.pending_events else 0
    current: dict[str, int | None] = {
        "pending_events": pending,
        "merged": row.merged,
        "expired": row.expired,
        "pending_bytes": round(sample.pending_bytes * scale),
        "queue_bytes": round(sample.queue_bytes * scale),
    }
    if row.direction == "down":
        current.update(outside_events=row.outside_events, outside_bytes=row.outside_bytes)
    if not pending:
        current.update(oldest_business_time=None, newest_business_time=None)
    return sample.model_copy(update=current)


def _backlog_stats(
    direction: Direction,
    node: NodeStatusRow,
    heartbeat: Heartbeat,
    rules: Mapping[str, Rule],
    backlogs: Mapping[str, Backlog],
) -> BacklogStats:
    up = direction == "up"
    shore_alarms = [
        alarm for name, rule in rules.items() for alarm in rule_alarms(rule, backlogs[name].queue_bytes, "shore")
    ]
    return BacklogStats(
        direction,
        rules,
        backlogs,
        NodeConfig.model_validate({"settings": node.settings, "paused": node.paused}),
        heartbeat.throughput_up if up else heartbeat.throughput_down,
        now=node.now,
        as_of=node.reported_at if up else node.now,
        offline=not node.online,
        alarms=heartbeat.alarms if up else shore_alarms,
        paused_by_quota=heartbeat.paused_by_quota,
    )


@dataclass(frozen=True)
class _FlowStatusBuilder:
    """Works out one flow's state, and picks the most important of the reasons why it may not be moving."""

    row: FlowStatusRow
    node: NodeStatusRow
    heartbeat: Heartbeat
    shore_capture: CaptureStatus
    snapshots: Sequence[Snapshot]
    """The rule's current snapshots on this node."""
    stats: BacklogStats

    def build(self) -> Flow:
        row, capture = self.row, self._source_capture
        load, catch_up = self._find_load(), self._find_catch_up()
        blocker = self._blocker(load, catch_up)
        # A hard quota blocks the flow, but its backlog still has an ETA.
        figures = self.stats.figures(row.rule, blocked=bool(blocker))
        state, reason = self._state_and_reason(blocker or self.stats.quota_reason(row.rule), load, catch_up)
        return Flow.model_validate(
            {
                **row._asdict(),
                **dict(figures),
                "state": state,
                "load": load,
                "reason": reason,
                "checkpoint": _checkpoint(self.node, self.heartbeat) if row.direction == "up" else row.through,
                "source_position": capture.source_position,
                "consumer_offset": capture.consumer_offset,
                "latency_p95": None if row.latency_ms is None else row.latency_ms / 1000,
                "retries": row.retries + self.heartbeat.retries,
                "last_error": self._last_error(),
            }
        )

    @property
    def _source_capture(self) -> CaptureStatus:
        return self.heartbeat.capture if self.row.direction == "up" else self.shore_capture

    @property
    def _refusal(self) -> str:
        """Why the node has refused the version that it should run. It is empty if the node has not."""
        return " ".join(str(Problem(**problem)) for problem in self.row.problems or ())

    def _find_load(self) -> Snapshot | None:
        for snapshot in self.snapshots:
            if snapshot.purpose == Purpose.LOAD and snapshot.since <= self.row.assignment:
                return snapshot
        return None

    def _find_catch_up(self) -> Snapshot | None:
        for snapshot in self.snapshots:
            if snapshot.purpose == Purpose.CATCH_UP and snapshot.direction == self.row.direction:
                return snapshot
        return None

    def _blocker(self, load: Snapshot | None, catch_up: Snapshot | None) -> str | None:
        """Returns the most important reason, other than a quota, why the flow is blocked, or None if it is not."""
        row, capture = self.row, self._source_capture
        # On a two-way rule, what the ship has parked belongs to the flow down.
        parked = None if row.direction == "up" and row.two_way else self.heartbeat.parked.get(row.rule)
        reasons = (
            catch_up.halt if catch_up else None,
            row.failure,
            row.blocked,
            self._refusal if row.state == "refused" else None,
            parked,
            _fault_reason(self.node),
            capture.reason if capture.state in ("blocked", "failed") else None,
            load.summary if load and load.state == "failed" else None,
        )
        return next(filter(None, reasons), None)

    def _state_and_reason(
        self, blocker: str | None, load: Snapshot | None, catch_up: Snapshot | None
    ) -> tuple[str, str | None]:
        if blocker:
            return "blocked", blocker
        if load and load.state == "paused":
            return "paused", f"Its load is paused. To go on: hawser loads resume {load.id}"
        if pause_reason := self.stats.pause_reason(self.row.rule):
            return "paused", pause_reason
        state = "initializing" if load or self.row.state == "waiting" else "active"
        reason = absence_reason(self.node) or self._source_capture.reason or self.heartbeat.capture.reason
        return state, reason or self._progress_reason(load, catch_up)

    def _progress_reason(self, load: Snapshot | None, catch_up: Snapshot | None) -> str | None:
        """Returns what a flow is waiting for or working on when its link and its capture are healthy."""
        row = self.row
        if row.state == "waiting":
            return f"Waiting for {row.node} to check and activate this version."
        reason = self.stats.window_reason(row.rule)
        if not reason and load:
            reason = load.summary
        elif not reason and catch_up:
            reason = catch_up.summary if catch_up.cause else f"Catching up on what was kept back. {catch_up.summary}"
        if not reason and self._refusal:
            reason = f"Still on version {row.version}, because the node refused the next: {self._refusal}"
        return reason

    def _last_error(self) -> str | None:
        """Returns the later of the shore's last error and the ship's."""
        shore_at, ship_at = self.row.last_error_at, self.heartbeat.last_error_at
        ship_failed_last = shore_at is None or (ship_at is not None and ship_at > shore_at)
        return self.heartbeat.last_error if ship_failed_last else self.row.last_error
