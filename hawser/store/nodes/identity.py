"""Nodes, from enrolment to revocation. Secrets are stored hashed."""

import secrets
from collections.abc import Mapping
from datetime import datetime, timedelta
from hashlib import sha256

from asyncpg import Record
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
from hawser.store.repairs import healing
from hawser.store.rules import assignments, rule_queries
from hawser.store.snapshots import snapshots

CODE_LIFETIME = timedelta(days=30)


class NotAuthorisedError(HawserError):
    pass


class Calling(Identity):
    """A ship, as its token finds it."""

    stamp: HeartbeatNumber = Field(exclude=True)
    fault: str | None = Field(exclude=True)
    client_level: int | None = Field(exclude=True)


def hashed(secret: str) -> bytes:
    # Every secret is long and random, so a fast hash is enough.
    return sha256(secret.encode(errors="replace")).digest()


async def node_ids(
    session: Session, after: str | None = None, limit: int | None = None, revoked: bool = True
) -> list[str]:
    return [row.id for row in await node_queries.node_ids(session, after, limit, revoked)]


async def _audit(session: Session, person: str, verb: str, node: str, attributes: Mapping[str, str | None]) -> None:
    detail = ", ".join(f"no {name}" if value is None else f"{name}={value}" for name, value in attributes.items())
    await db_queries.audit(session, person, f"node.{verb}", node, None, f"node {node}", detail)


async def require_node(session: Session, node: str) -> None:
    if not await node_queries.has_node(session, node):
        known = await node_ids(session)
        raise NotFoundError(f'There is no node "{node}". {suggest(node, known, "See `hawser nodes list`.")}')


async def add_node(session: Session, node: str, attributes: Mapping[str, str], person: str) -> tuple[str, datetime]:
    """A one-time enrolment code, and when it expires. A node with no token gets a fresh one."""
    if node.lower() == "shore":
        raise InvalidInputError('"shore" is the name of the shore. Choose another.')
    code = secrets.token_hex(16)
    await rule_queries.lock_rules(session)
    expires_at = await node_queries.add_node(session, node, attributes, hashed(code), CODE_LIFETIME)
    if expires_at is None:
        if (await node_queries.lock_lineage(session, node))[0].retired:
            raise InvalidInputError(f"{node} is retired, and its records keep that name. Choose another.")
        raise InvalidInputError(f"{node} is already enrolled. To enrol it anew, first run: hawser nodes revoke {node}")
    await node_queries.add_delivery(session, node)
    await assignments.offer(session, node)
    await _audit(session, person, "add", node, attributes)
    return code, expires_at


async def set_attributes(session: Session, node: str, attributes: Mapping[str, str | None], person: str) -> None:
    await rule_queries.lock_rules(session)
    await _announce_change(session, node, bool(await node_queries.set_attributes(session, node, attributes)))
    await assignments.offer(session, node)
    if attributes:
        await _audit(session, person, "attributes", node, attributes)


async def ask_rotation(session: Session, node: str, person: str) -> None:
    await _announce_change(session, node, bool(await node_queries.ask_rotation(session, node)))
    await _audit(session, person, "rotate", node, {})


async def revoke(session: Session, node: str, person: str) -> None:
    await _announce_change(session, node, bool(await node_queries.revoke(session, node)))
    await _audit(session, person, "revoke", node, {})
    await assignments.signal_open_publications(session)


async def _announce_change(session: Session, node: str, was_changed: bool) -> None:
    if not was_changed:
        await require_node(session, node)
    await session.notify(Channel.POLLS, node)


async def enrol(database: Database, enrolment: Enrolment, old_token: str = "") -> Identity:
    token_hash, code = hashed(enrolment.token), enrolment.code.lower()
    async with database.transaction() as session:
        proofs = hashed(code), None if code else hashed(old_token), token_hash, enrolment.state_id
        if (row := await node_queries.enrolling(session, *proofs)) is None:
            raise NotAuthorisedError("The enrolment code is wrong, used or expired. Get one with `hawser nodes add`.")
        node, epoch = row.id, row["epoch"]
        if row.state_id != enrolment.state_id:
            if enrolment.node:
                raise InvalidInputError(
                    f"This ship's state is from an earlier enrolment as {enrolment.node}, and cannot become {node}'s. "
                    "Move it away, and enrol again."
                )
            await node_queries.drop_pieces(session, node)
            if await node_queries.has_inbox(session, node):
                epoch = 0
            else:
                epoch = max(epoch, enrolment.epoch) + 1
                await node_queries.start_epoch(session, node, epoch)
                await conflicts.outlive_epoch(session, node)
                if epoch > 1:
                    await _heal_new_epoch(session, row, enrolment, epoch)
        if epoch:
            if row.token_hash != token_hash:
                await node_queries.enrol(session, node, token_hash, enrolment.state_id, epoch)
                await db_queries.audit(session, AUTOMATIC, "node.enrol", node, None, f"node {node}", f"epoch {epoch}")
            return Identity(node=node, epoch=epoch)
    raise HawserError(f"The shore is still applying {node}'s earlier changes. See `hawser status`, and try again.")


async def _heal_new_epoch(session: Session, before: Record, enrolment: Enrolment, epoch: int) -> None:
    """What the ship had not sent is gone with its state. A state that is a copy may have come with a copy of MySQL."""
    node, reported = before["id"], MarkerCount.model_validate(before["markers"] or {})
    restored = before["fault"] in ("copied", "twins") or may_have_gone_back(reported, enrolment.markers)
    reason = (
        f"The client began epoch {epoch} with an empty state." + " MySQL may have gone back in time too." * restored
    )
    await snapshots.unbind_all(session, node)
    cause = f"On {node}, {with_timestamp(reason)}"
    await healing.after_gap(session, node, "ship", Healing(cause=cause, restored=restored, replayed=True))


async def authenticate(session: Session, token: str) -> Calling:
    token_hash = hashed(token)
    row = await node_queries.authenticate(session, token_hash)
    if row is None:
        raise NotAuthorisedError(
            "This ship's token is unknown or revoked. Enrol it with a code from `hawser nodes add`."
        )
    if row.first_use:
        await node_queries.finish_rotation(session, token_hash)
    return Calling.model_validate(dict(row))


async def offer_token(session: Session, node: str, token: str) -> None:
    await node_queries.offer_token(session, node, hashed(token))
