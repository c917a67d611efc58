"""Notices that a ship or the shore has gone back in time, and leads either back after a disaster."""

import secrets

from hawser.core.apply.streams import Stream
from hawser.core.base.errors import HawserError, InvalidInputError, StaleRequestError
from hawser.core.capture.cursor import Cursor
from hawser.core.link.protocol import Heartbeat, HeartbeatNumber, HeartbeatResponse, PollRequest
from hawser.core.link.restore_detection import HeartbeatOrder, classify_heartbeat, classify_poll
from hawser.core.operator.operating import Recovery
from hawser.store.conflicts import conflicts
from hawser.store.db import db_queries
from hawser.store.db.database import Channel, Session
from hawser.store.downlink import emission
from hawser.store.nodes import identity, node_queries
from hawser.store.operator import operator_queries
from hawser.store.rules import rule_queries
from hawser.store.snapshots import snapshots

_UNUSED_IDS = 1_000_000
_UNUSED_SEQS = 1_000_000_000
"""Skipped, since a PostgreSQL that was restored has forgotten how many it gave out."""
_FORGOTTEN = "The shore has been restored to a time before this ship's last contact, and awaits `hawser shore recover`."


async def weigh_report(session: Session, node: str, report: Heartbeat, receipt: HeartbeatResponse) -> bool:
    """Gives whether the report counts, and fills in what the receipt must say."""
    (row,) = await node_queries.lock_lineage(session, node)
    fault, lineage = (
        row.fault,
        classify_heartbeat(HeartbeatNumber.model_validate(row.stamp), report.heartbeat_number),
    )
    receipt.late, receipt.behind = lineage is HeartbeatOrder.LATE, lineage is HeartbeatOrder.BEHIND
    if lineage is HeartbeatOrder.AHEAD:
        fault = "forgotten"
    elif report.state_is_copy:
        fault = fault or "copied"
    elif fault == "copied" and lineage is HeartbeatOrder.FOLLOWS:
        fault = "twins"
    recovering = row.recovering
    if recovering == "if_forgotten" and lineage is not HeartbeatOrder.LATE:
        recovering = "yes" if fault == "forgotten" else None
    if (fault, recovering) != (row.fault, row["recovering"]):
        await operator_queries.set_fault(session, node, fault, recovering)
    if recovering == "yes" and fault != "twins" and await operator_queries.may_start_epoch(session, node):
        receipt.recover = "now" if fault else "once_sent"
    return not (receipt.late or receipt.behind)


async def admit(session: Session, ship: identity.Calling, known: PollRequest | None = None) -> None:
    """Raises unless changes and commands may pass. Their numbers would mean something else to each end."""
    lineage = classify_poll(ship.stamp, known.acknowledged_heartbeats if known else None)
    if known and lineage is HeartbeatOrder.FOLLOWS and await _knows_more(session, ship, known):
        lineage = HeartbeatOrder.AHEAD
    if lineage is HeartbeatOrder.AHEAD:
        await operator_queries.mark_forgotten(session, ship.node)
    if lineage is HeartbeatOrder.AHEAD or ship.fault == "forgotten":
        raise HawserError(_FORGOTTEN)
    if lineage is HeartbeatOrder.BEHIND:
        raise StaleRequestError("This call is older than the ship's last heartbeat.")


async def _knows_more(session: Session, ship: identity.Calling, known: PollRequest) -> bool:
    """Whether the ship has heard something since its last report that the shore does not know it has said."""
    heard = known.results, known.received, known.commands, known.rules_revision, known.config_revision, known.barrier
    said = await operator_queries.said_to_ship(session, ship.node, ship.epoch)
    return said is not None and any(theirs > ours for theirs, ours in zip(heard, said, strict=True))


async def recover_node(session: Session, node: str, person: str) -> Recovery:
    await identity.require_node(session, node)
    (row,), code = await node_queries.lock_lineage(session, node), secrets.token_hex(16)
    if row.retired:
        raise InvalidInputError(f"{node} is retired. To bring the ship back, add it under another name.")
    if row.fault == "forgotten" and not row["recovering"]:
        raise InvalidInputError("The shore's PostgreSQL has been restored. First run: hawser shore recover")
    if row.fault == "twins":
        await identity.revoke(session, node, person)
    ((expires_at, by_itself),) = await operator_queries.recover(
        session, node, identity.hashed(code), identity.CODE_LIFETIME
    )
    await db_queries.audit(session, person, "node.recover", node, None, f"node {node}", f"from epoch {row.epoch}")
    await session.notify(Channel.POLLS, node)
    return Recovery(id=node, code=code, expires_at=expires_at, by_itself=by_itself, epoch=row.epoch)


async def lock_shore(session: Session) -> None:
    """Until the transaction ends, the shore's intake does not move its cursor."""
    await rule_queries.lock_rules(session)
    await operator_queries.shore_for_update(session)


async def current_streams(session: Session) -> dict[Stream, tuple[int, int]]:
    """Gives each one's turns received and settled."""
    return {Stream(*row[:3]): (row.received, row["settled"]) for row in await operator_queries.current_streams(session)}


async def restart_shore(session: Session, reason: str, person: str) -> None:
    """The shore's intake starts again at the end of its queue. The caller holds its lock, and every node's."""
    before, _ = await emission.read_cursor(session)
    seq = before.seq + _UNUSED_SEQS
    cursor = Cursor(seq=seq, boundary=seq, rules_generation=before.rules_generation + _UNUSED_IDS)
    await operator_queries.restart_shore(session, cursor.model_dump(mode="json"))
    await operator_queries.skip_ids(session, _UNUSED_IDS)
    await operator_queries.accept_store_clock(session)
    await operator_queries.restore_seen(session, seq)
    for (node,) in await operator_queries.expect_forgotten(session):
        await conflicts.expire_verdicts(session, node)
        await snapshots.unbind_all(session, node)
    await db_queries.audit(session, person, "shore.recover", None, None, "the shore", reason)
    await session.notify(Channel.POLLS, "")
    await session.notify(Channel.RULES, "")
