"""Stores a ship's heartbeat."""

from hawser.core.link.protocol import Heartbeat, Identity
from hawser.store.conflicts import conflicts
from hawser.store.db import journal
from hawser.store.db.database import Session
from hawser.store.downlink import expiring
from hawser.store.rules import assignments
from hawser.store.uplink import uplink_queries
from hawser.store.uplink.uplink_queries import ReportedUsage

_NOT_IN_NODE_REPORT = {"rules", "backlogs", "usage", "counted", "same_notices", "heartbeat_number"}
"""The fields of a heartbeat that are left out of the copy in the node's row."""
_SHIP_ALARM_KINDS = "^(clock|binlog_expiring|(disk_)?quota_.*|keys_.*)$"


async def save_heartbeat(session: Session, ship: Identity, heartbeat: Heartbeat) -> None:
    """Stores a heartbeat, and updates the conflicts, assignments, figures, alerts and expiries that it reports on."""
    node = ship.node
    saved = await uplink_queries.save_heartbeat(
        session,
        node,
        heartbeat.model_dump(mode="json", exclude=_NOT_IN_NODE_REPORT),
        heartbeat.same_notices,
        heartbeat.heartbeat_number.model_dump(),
    )
    await uplink_queries.set_conflict_backlogs(session, node, heartbeat.barrier, heartbeat.barrier_seqs)
    await conflicts.release_arrived(session, node)
    if heartbeat.rules:
        await assignments.save_answer(session, node, heartbeat.rules, saved.rules_revision)
    if heartbeat.backlogs:
        by_rule = heartbeat.model_dump(mode="json", include={"backlogs"})["backlogs"]
        await uplink_queries.save_backlogs(session, node, by_rule)
    if heartbeat.usage:
        rows = [ReportedUsage(node, used.day, used.rule, ship.epoch, used.up, used.down) for used in heartbeat.usage]
        await uplink_queries.save_usage(session, rows)
    if heartbeat.alarms or saved.has_alerts:
        await journal.set_alarms(session, node, _SHIP_ALARM_KINDS, [(node, alarm) for alarm in heartbeat.alarms])
    for expiry, count in heartbeat.counted.items():
        await expiring.confirm(session, node, expiry, count)
