"""Adds, enrols, authenticates and revokes nodes.

An operator adds a node and gets a one-time code. The ship makes its own token, and registers it with that code. The
shore stores only hashes of codes and tokens.
"""

import secrets
from collections.abc import Mapping
from datetime import datetime, timedelta
from hashlib import sha256

from pydantic import Field

from hawser.core.base.errors import HawserError, InvalidInputError, NotFoundError, suggest
from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.link.protocol import Enrolment, HeartbeatNumber, Identity, MarkerCount
from hawser.core.link.restore_detection import may_have_gone_back
from hawser.core.snapshots.healing import Healing, with_timestamp
from hawser.store.conflicts import conflicts
from hawser.store.db import db_queries
from hawser.store.db.database import Channel, Database, Session
from hawser.store.nodes import node_queries
from hawser.store.nodes.node_queries import EnrollingNode
from hawser.store.repairs import healing
from hawser.store.rules import assignments, rule_queries
from hawser.store.snapshots import snapshots

CODE_LIFETIME = timedelta(days=30)


class NotAuthorisedError(HawserError):
    """The caller's token or code is not accepted, or a ship has sent something that it may not."""


class AuthenticatedShip(Identity):
    """A ship whose token has been verified, with the stored state that the gateway checks its calls against."""

    heartbeat_number: HeartbeatNumber = Field(exclude=True)
    """The number of the last heartbeat that the shore has stored."""
    fault: str | None = Field(exclude=True)
    """A key of `restore_detection.FAULT_REASONS`, if a restore or a clone has been detected."""
    client_level: int | None = Field(exclude=True)
    """None until the ship's client has polled."""


def hash_secret(secret: str) -> bytes:
    """Returns the hash under which a secret is stored. Every secret is long and random, so a fast hash is enough."""
    return sha256(secret.encode(errors="replace")).digest()


async def node_ids(
    session: Session, after: str | None = None, limit: int | None = None, revoked: bool = True
) -> list[str]:
    """Returns the nodes' ids in order. `revoked` says whether to include revoked nodes."""
    return await node_queries.node_ids(session, after, limit, revoked)


async def _audit(session: Session, person: str, verb: str, node: str, attributes: Mapping[str, str | None]) -> None:
    detail = ", ".join(f"no {name}" if value is None else f"{name}={value}" for name, value in attributes.items())
    await db_queries.audit(session, person, f"node.{verb}", node, None, f"node {node}", detail)


async def require_node(session: Session, node: str) -> None:
    """Raises `NotFoundError` if there is no such node, and suggests a similar name."""
    if not await node_queries.has_node(session, node):
        nodes = await node_ids(session)
        raise NotFoundError(f'There is no node "{node}". {suggest(node, nodes, "See `hawser nodes list`.")}')


async def add_node(session: Session, node: str, attributes: Mapping[str, str], person: str) -> tuple[str, datetime]:
    """Adds a node, and returns its one-time enrolment code and when that expires.

    A node that exists and has no token gets a new code.
    """
    if node.lower() == "shore":
        raise InvalidInputError('"shore" is the name of the shore. Choose another.')
    code = secrets.token_hex(16)
    await rule_queries.lock_rules(session)
    expires_at = await node_queries.add_node(session, node, attributes, hash_secret(code), CODE_LIFETIME)
    if expires_at is None:
        if (await node_queries.lock_recovery_state(session, node)).retired:
            raise InvalidInputError(f"{node} is retired, and its records keep that name. Choose another.")
        raise InvalidInputError(f"{node} is already enrolled. To enrol it anew, first run: hawser nodes revoke {node}")
    await node_queries.add_delivery(session, node)
    await assignments.offer(session, node)
    await _audit(session, person, "add", node, attributes)
    return code, expires_at


async def set_attributes(session: Session, node: str, attributes: Mapping[str, str | None], person: str) -> None:
    """Sets some of a node's attributes, and offers it the rules that then apply. None removes an attribute."""
    await rule_queries.lock_rules(session)
    await _announce_change(session, node, bool(await node_queries.set_attributes(session, node, attributes)))
    await assignments.offer(session, node)
    if attributes:
        await _audit(session, person, "attributes", node, attributes)


async def request_rotation(session: Session, node: str, person: str) -> None:
    """Asks a ship to replace its token."""
    await _announce_change(session, node, bool(await node_queries.request_rotation(session, node)))
    await _audit(session, person, "rotate", node, {})


async def revoke(session: Session, node: str, person: str) -> None:
    """Invalidates a node's tokens and code, and signals the open publications, which may be waiting for the node."""
    await _announce_change(session, node, bool(await node_queries.revoke(session, node)))
    await _audit(session, person, "revoke", node, {})
    await assignments.signal_open_publications(session)


async def _announce_change(session: Session, node: str, was_changed: bool) -> None:
    """Wakes the ship's poll after an update of its row. Raises if the update found no such node."""
    if not was_changed:
        await require_node(session, node)
    await session.notify(Channel.POLLS, node)


async def enrol(database: Database, enrolment: Enrolment, old_token: str = "") -> Identity:
    """Registers a ship's token, and starts a new epoch if the ship's state is new. The ship may repeat the call.

    The ship proves who it is with a one-time code or, if it has been told to recover, with `old_token`.
    """
    token_hash, code = hash_secret(enrolment.token), enrolment.code.lower()
    old_token_hash = None if code else hash_secret(old_token)
    async with database.transaction() as session:
        before = await node_queries.lock_enrolling_node(
            session, hash_secret(code), old_token_hash, token_hash, enrolment.state_id
        )
        if before is None:
            raise NotAuthorisedError("The enrolment code is wrong, used or expired. Get one with `hawser nodes add`.")
        node = before.id
        has_same_state = before.state_id == enrolment.state_id
        epoch = before.epoch if has_same_state else await _start_epoch(session, before, enrolment)
        if epoch:
            if before.token_hash != token_hash:
                await node_queries.enrol(session, node, token_hash, enrolment.state_id, epoch)
                await db_queries.audit(session, AUTOMATIC, "node.enrol", node, None, f"node {node}", f"epoch {epoch}")
            return Identity(node=node, epoch=epoch)
    # This is raised after the commit, so that the old state's fragments stay deleted.
    raise HawserError(f"The shore is still applying {node}'s earlier changes. See `hawser status`, and try again.")


async def _start_epoch(session: Session, before: EnrollingNode, enrolment: Enrolment) -> int | None:
    """Starts and returns the epoch for a ship's new state. Returns None while the inbox has changes of the old one."""
    node = before.id
    if enrolment.node:
        raise InvalidInputError(
            f"This ship's state is from an earlier enrolment as {enrolment.node}, and cannot become {node}'s. "
            "Move it away, and enrol again."
        )
    await node_queries.drop_fragments(session, node)
    if await node_queries.has_inbox(session, node):
        return None
    epoch = max(before.epoch, enrolment.epoch) + 1
    await node_queries.start_epoch(session, node, epoch)
    await conflicts.carry_into_new_epoch(session, node)
    if epoch > 1:
        await _heal_new_epoch(session, before, enrolment, epoch)
    return epoch


async def _heal_new_epoch(session: Session, before: EnrollingNode, enrolment: Enrolment, epoch: int) -> None:
    """Starts healing the node's rules, because the changes that the ship had not sent are lost with its old state."""
    node = before.id
    reported = MarkerCount.model_validate(before.markers or {})
    # A state that was a copy may have come with a copy of MySQL.
    restored = before.fault in ("copied", "twins") or may_have_gone_back(reported, enrolment.markers)
    reason = f"The client began epoch {epoch} with an empty state."
    if restored:
        reason += " MySQL may have gone back in time too."
    await snapshots.unbind_all(session, node)
    cause = f"On {node}, {with_timestamp(reason)}"
    await healing.after_gap(session, node, "ship", Healing(cause=cause, restored=restored, replayed=True))


async def authenticate(session: Session, token: str) -> AuthenticatedShip:
    """Returns the ship that a token belongs to. The first use of a ship's next token ends its old token."""
    token_hash = hash_secret(token)
    owner = await node_queries.token_owner(session, token_hash)
    if owner is None:
        raise NotAuthorisedError(
            "This ship's token is unknown or revoked. Enrol it with a code from `hawser nodes add`."
        )
    if owner.is_next_token:
        await node_queries.finish_rotation(session, token_hash)
    return AuthenticatedShip(
        node=owner.node,
        epoch=owner.epoch,
        heartbeat_number=HeartbeatNumber.model_validate(owner.heartbeat_number),
        fault=owner.fault,
        client_level=owner.client_level,
    )


async def register_next_token(session: Session, node: str, token: str) -> None:
    """Registers a ship's next token. Its current token stays valid until the ship first uses the next."""
    await node_queries.set_next_token(session, node, hash_secret(token))
