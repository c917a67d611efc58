"""Who may call: people with tokens, and nodes from enrolment to revocation. Secrets are stored hashed."""

import secrets
from collections.abc import Mapping
from datetime import datetime, timedelta
from hashlib import sha256

from hawser.core.errors import HawserError, InvalidInputError, NotFoundError, suggest
from hawser.core.protocol import Enrolment, Identity
from hawser.store import assignments, conflicts
from hawser.store.database import Channel, Database, Session

CODE_LIFETIME = timedelta(days=30)


class NotAuthorisedError(HawserError):
    pass


def _hashed(secret: str) -> bytes:
    # Every secret is long and random, so a fast hash is enough.
    return sha256(secret.encode(errors="replace")).digest()


async def add_administrator(session: Session, replace: bool) -> str | None:
    """A new token, unless there is someone already and `replace` is false."""
    token = f"hawser_{secrets.token_urlsafe(32)}"
    added = await session.value("reset_person" if replace else "add_first_person", "admin", _hashed(token))
    return token if added else None


async def person(session: Session, token: str) -> str:
    if name := await session.value("person", _hashed(token)):
        return str(name)
    raise NotAuthorisedError("This needs a person's token. Set HAWSER_TOKEN to the one that `hawser shore init` made.")


async def require_node(session: Session, node: str) -> None:
    known = [row["id"] for row in await session.all("node_ids")]
    if node not in known:
        raise NotFoundError(f'There is no node "{node}". {suggest(node, known, "See `hawser nodes list`.")}')


async def add_node(session: Session, node: str, attributes: Mapping[str, str]) -> tuple[str, datetime]:
    """A one-time enrolment code, and when it expires. A node with no token gets a fresh one."""
    if node.lower() == "shore":
        raise InvalidInputError('"shore" is the name of the shore. Choose another.')
    code = secrets.token_hex(16)
    await session.run("lock_rules")
    expires_at = await session.value("add_node", node, attributes, _hashed(code), CODE_LIFETIME)
    if expires_at is None:
        raise InvalidInputError(f"{node} is already enrolled. To enrol it anew, first run: hawser nodes revoke {node}")
    await session.run("add_delivery", node)
    await assignments.offer(session, node)
    return code, expires_at


async def set_attributes(session: Session, node: str, attributes: Mapping[str, str | None]) -> None:
    await session.run("lock_rules")
    await _change(session, "set_attributes", node, attributes)
    await assignments.offer(session, node)


async def ask_rotation(session: Session, node: str) -> None:
    await _change(session, "ask_rotation", node)


async def revoke(session: Session, node: str) -> None:
    await _change(session, "revoke", node)
    await assignments.signal_publications(session)


async def _change(session: Session, query: str, node: str, *arguments: object) -> None:
    if not await session.value(query, node, *arguments):
        await require_node(session, node)
    await session.notify(Channel.NEWS, node)


async def enrol(database: Database, enrolment: Enrolment) -> Identity:
    token_hash = _hashed(enrolment.token)
    async with database.transaction() as session:
        row = await session.one("enrolling", _hashed(enrolment.code.lower()))
        # The same ship may ask twice, if the answer was lost.
        if row is None or row["token_hash"] not in (None, token_hash):
            raise NotAuthorisedError("The enrolment code is wrong, used or expired. Get one with `hawser nodes add`.")
        node, epoch = row["id"], row["epoch"]
        if row["state_id"] != enrolment.state_id:
            if enrolment.node:
                raise InvalidInputError(
                    f"This ship's state is from an earlier enrolment as {enrolment.node}, and cannot become {node}'s. "
                    "Move it away, and enrol again."
                )
            await session.run("drop_pieces", node)
            if await session.value("has_inbox", node):
                epoch = 0
            else:
                epoch += 1
                await session.run("start_epoch", node, epoch)
                await conflicts.outlive_epoch(session, node)
                if epoch > 1:
                    await assignments.compare_afresh(session, node)
        if epoch:
            await session.run("enrol", node, token_hash, enrolment.state_id, epoch)
            return Identity(node=node, epoch=epoch)
    raise HawserError(f"The shore is still applying {node}'s earlier changes. See `hawser status`, and try again.")


async def authenticate(session: Session, token: str) -> Identity:
    token_hash = _hashed(token)
    row = await session.one("authenticate", token_hash)
    if row is None:
        raise NotAuthorisedError(
            "This ship's token is unknown or revoked. Enrol it with a code from `hawser nodes add`."
        )
    if row["first_use"]:
        await session.run("finish_rotation", token_hash)
    return Identity(node=row["id"], epoch=row["epoch"])


async def offer_token(session: Session, node: str, token: str) -> None:
    await session.run("offer_token", node, _hashed(token))
