"""Detects that a ship or the shore has been restored or cloned, and carries out the recovery of either."""

import secrets
from typing import NamedTuple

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
from hawser.store.operator import recovery_queries
from hawser.store.rules import rule_queries
from hawser.store.snapshots import snapshots

_UNUSED_IDS = 1_000_000
_UNUSED_SEQS = 1_000_000_000
"""A recovery skips this many ids and seqs, because a restored PostgreSQL has forgotten how many it had used."""
_FORGOTTEN = "The shore has been restored to a time before this ship's last contact, and awaits `hawser shore recover`."


class StreamOffsets(NamedTuple):
    """The offsets up to which a stream's changes are stored in the inbox, and have results."""

    received: int
    settled: int


async def check_heartbeat(session: Session, node: str, heartbeat: Heartbeat, response: HeartbeatResponse) -> bool:
    """Checks a heartbeat for signs of a restore or a clone, and records any fault. Returns whether to store it.

    Sets the fields of `response` that tell the ship that the heartbeat was ignored, or that it must recover.
    """
    row = await node_queries.lock_recovery_state(session, node)
    order = classify_heartbeat(HeartbeatNumber.model_validate(row.stamp), heartbeat.heartbeat_number)
    response.late = order is HeartbeatOrder.LATE
    response.behind = order is HeartbeatOrder.BEHIND
    fault = _fault_after(heartbeat, order, row.fault)
    recovering = row.recovering
    if recovering == "if_forgotten" and order is not HeartbeatOrder.LATE:
        recovering = "yes" if fault == "forgotten" else None
    if (fault, recovering) != (row.fault, row.recovering):
        await recovery_queries.set_fault(session, node, fault, recovering)
    if recovering == "yes" and fault != "twins" and await recovery_queries.may_start_epoch(session, node):
        response.recover = "now" if fault else "once_sent"
    return not (response.late or response.behind)


def _fault_after(heartbeat: Heartbeat, order: HeartbeatOrder, fault: str | None) -> str | None:
    """Returns a node's fault after a heartbeat, given its fault before. `FAULT_REASONS` describes each fault."""
    if order is HeartbeatOrder.AHEAD:
        return "forgotten"
    if heartbeat.state_is_copy:
        return fault or "copied"
    if fault == "copied" and order is HeartbeatOrder.FOLLOWS:
        # One caller has found that it is a copy, and another goes on as usual.
        return "twins"
    return fault


async def admit(session: Session, ship: identity.AuthenticatedShip, poll: PollRequest | None = None) -> None:
    """Raises if either end has gone back in time, because a seq would then mean something different to each end."""
    order = classify_poll(ship.heartbeat_number, poll.acknowledged_heartbeats if poll else None)
    if poll and order is HeartbeatOrder.FOLLOWS and await _ship_is_ahead(session, ship, poll):
        order = HeartbeatOrder.AHEAD
    if order is HeartbeatOrder.AHEAD:
        await recovery_queries.mark_forgotten(session, ship.node)
    if order is HeartbeatOrder.AHEAD or ship.fault == "forgotten":
        raise HawserError(_FORGOTTEN)
    if order is HeartbeatOrder.BEHIND:
        raise StaleRequestError("This call is older than the ship's last heartbeat.")


async def _ship_is_ahead(session: Session, ship: identity.AuthenticatedShip, poll: PollRequest) -> bool:
    """Returns whether, since its last heartbeat, the ship has received something that the shore has no record of."""
    sent = await recovery_queries.progress_sent_to_ship(session, ship.node, ship.epoch)
    return sent is not None and (
        poll.results > sent.results
        or poll.received > sent.received
        or poll.commands > sent.commands
        or poll.rules_revision > sent.rules_revision
        or poll.config_revision > sent.config_revision
        or poll.barrier > sent.barrier
    )


async def recover_node(session: Session, node: str, person: str) -> Recovery:
    """Orders a ship to start a new epoch, and returns the code that it needs if it has lost its state or its token."""
    await identity.require_node(session, node)
    row = await node_queries.lock_recovery_state(session, node)
    code = secrets.token_hex(16)
    if row.retired:
        raise InvalidInputError(f"{node} is retired. To bring the ship back, add it under another name.")
    if row.fault == "forgotten" and not row.recovering:
        raise InvalidInputError("The shore's PostgreSQL has been restored. First run: hawser shore recover")
    if row.fault == "twins":
        await identity.revoke(session, node, person)
    ordered = await recovery_queries.order_recovery(session, node, identity.hash_secret(code), identity.CODE_LIFETIME)
    await db_queries.audit(session, person, "node.recover", node, None, f"node {node}", f"from epoch {row.epoch}")
    await session.notify(Channel.POLLS, node)
    return Recovery(
        id=node, code=code, expires_at=ordered.code_expires_at, by_itself=ordered.by_itself, epoch=row.epoch
    )


async def lock_shore(session: Session) -> None:
    """Locks the rules, and stops the shore's intake from moving its cursor until the transaction ends."""
    await rule_queries.lock_rules(session)
    await recovery_queries.lock_shore_cursor(session)


async def current_streams(session: Session) -> dict[Stream, StreamOffsets]:
    """Returns the offsets of every stream of each node's current epoch."""
    rows = await recovery_queries.current_streams(session)
    return {Stream(row.node, row.epoch, row.name): StreamOffsets(row.received, row.settled) for row in rows}


async def restart_shore(session: Session, reason: str, person: str) -> None:
    """Restarts the shore's intake at the end of its queue. The caller holds `lock_shore`, and every node's lock."""
    before, _ = await emission.read_cursor(session)
    seq = before.seq + _UNUSED_SEQS
    cursor = Cursor(seq=seq, boundary=seq, rules_generation=before.rules_generation + _UNUSED_IDS)
    await recovery_queries.restart_shore(session, cursor.model_dump(mode="json"))
    await recovery_queries.skip_ids(session, _UNUSED_IDS)
    await recovery_queries.clear_store_went_back(session)
    await recovery_queries.restore_seen(session, seq)
    for node in await recovery_queries.recover_nodes_if_forgotten(session):
        await conflicts.expire_verdicts(session, node)
        await snapshots.unbind_all(session, node)
    await db_queries.audit(session, person, "shore.recover", None, None, "the shore", reason)
    await session.notify(Channel.POLLS, "")
    await session.notify(Channel.RULES, "")
